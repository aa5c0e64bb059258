"""The GPU version of the searches in `pointserve.geometry.sampling`, for a batch of clouds of different sizes.

A key is a squared distance's bits above an index, so that one reduction also breaks ties as the CPU does. Launch with
`enable_fp_fusion=False`, since a fused multiply-add rounds differently from the CPU.
"""

import triton
import triton.language as tl

MAX_INDEX = tl.constexpr(0x7FFFFFFF)  # an exclusive or with it reverses the order of indices
EMPTY_KEY = tl.constexpr(0x7F800000 << 32)  # an infinite distance and index 0


@triton.jit
def _compute_squared_distances(
    first: tl.tensor, first_mask: tl.tensor, second: tl.tensor, mask: tl.tensor
) -> tl.tensor:
    x = tl.load(second, mask, 0.0) - tl.load(first, first_mask, 0.0)
    y = tl.load(second + 1, mask, 0.0) - tl.load(first + 1, first_mask, 0.0)
    z = tl.load(second + 2, mask, 0.0) - tl.load(first + 2, first_mask, 0.0)
    return x * x + y * y + z * z


@triton.jit
def _pack_key(squared_distance: tl.tensor, index: tl.tensor) -> tl.tensor:
    return (squared_distance.to(tl.int32, bitcast=True).to(tl.int64) << 32) | index.to(tl.int64)


@triton.jit
def sample_farthest(
    indices: tl.tensor,
    squared_distances: tl.tensor,
    xyz: tl.tensor,
    clouds: tl.tensor,
    sample_count: int,
    BLOCK: tl.constexpr,
) -> None:
    """One program per row of `clouds`: its first row in `xyz`, its point count and its first sample's index.

    `squared_distances` is a buffer with one value for each row of `xyz`, initially infinite.
    """
    cloud = clouds + 3 * tl.program_id(0)
    start, point_count, index = tl.load(cloud), tl.load(cloud + 1), tl.load(cloud + 2)
    points, minima = xyz + 3 * start, squared_distances + start
    for step in range(sample_count):
        tl.store(indices + tl.program_id(0) * sample_count + step, index)
        max_keys = tl.zeros([BLOCK], tl.int64)
        for block_start in range(0, point_count, BLOCK):
            rows = block_start + tl.arange(0, BLOCK)
            mask = rows < point_count
            distances = _compute_squared_distances(points + 3 * index, index < point_count, points + 3 * rows, mask)
            distances = tl.minimum(distances, tl.load(minima + rows, mask, 0.0))
            tl.store(minima + rows, distances, mask)
            max_keys = tl.maximum(max_keys, tl.where(mask, _pack_key(distances, rows ^ MAX_INDEX), 0))
        index = tl.max(max_keys, 0).to(tl.int32) ^ MAX_INDEX
        tl.debug_barrier()  # the next step reads `minima`


@triton.jit
def find_nearest(keys: tl.tensor, xyz: tl.tensor, searches: tl.tensor, ROWS: tl.constexpr, BLOCK: tl.constexpr) -> None:
    """Write each query's smallest keys, in order. One program per `ROWS` queries and row of `searches`.

    That row holds the first row in `xyz` and the count of the queries, the same for the points (at most `BLOCK`), the
    offset in `keys`, and the neighbour count.
    """
    search = searches + 6 * tl.program_id(1)
    query_count, neighbour_count = tl.load(search + 1), tl.load(search + 5)
    if tl.program_id(0) * ROWS < query_count:
        rows, columns = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, BLOCK)[None, :]
        is_query, is_point = rows < query_count, columns < tl.load(search + 3)
        queries, points = xyz + 3 * (tl.load(search) + rows), xyz + 3 * (tl.load(search + 2) + columns)
        distances = _compute_squared_distances(queries, is_query, points, is_point)
        candidates = tl.where(is_point, _pack_key(distances, columns), EMPTY_KEY)
        outputs = keys + tl.load(search + 4) + rows * neighbour_count
        for rank in range(neighbour_count):
            nearest = tl.min(candidates, 1, keep_dims=True)
            tl.store(outputs + rank, nearest, is_query)
            candidates = tl.where(candidates == nearest, EMPTY_KEY, candidates)
