"""Exact nearest neighbours within a cloud that is sorted by x.

The search sweeps outwards along x, one SIMD vector at a time. On a sparse scan, that is several times faster than
building and querying a k-d tree.
"""

import numpy as np

from pointserve.cloud import Array
from pointserve.runtime.jit import jit, popcount
from pointserve.runtime.simd import (
    LANES,
    broadcast_scalar,
    compare_less_equal,
    load_vector,
    multiply_add,
    store_vector,
)


def find_neighbours(
    xyz: Array, neighbour_count: int, max_distance: float = np.inf, query_stride: int = 1
) -> tuple[Array, Array]:
    """Return the indices of, and distances to, the nearest other points of each point in `xyz[::query_stride]`.

    Both are (queries, neighbour_count), nearest first. Only points nearer than `max_distance` are found; the remaining
    entries have the index -1 and the distance `max_distance`.
    """
    columns = np.full((3, -(-len(xyz) // LANES) * LANES), np.inf, np.float32)
    columns[:, : len(xyz)] = xyz.T
    indices = np.full((-(-len(xyz) // query_stride), neighbour_count), -1, np.int32)
    squared_distances = np.full(indices.shape, max_distance**2, np.float32)
    _sweep_blocks(
        columns[0], columns[1], columns[2], query_stride, indices, squared_distances, np.empty(LANES, np.float32)
    )
    return indices, np.sqrt(squared_distances)


@jit
def _sweep_blocks(
    x: Array, y: Array, z: Array, query_stride: int, indices: Array, squared_distances: Array, candidates: Array
) -> None:
    """Fill `indices` and `squared_distances`. `candidates` is scratch memory for one block's squared distances."""
    last_rank, minus_one = indices.shape[1] - 1, broadcast_scalar(-1)
    for row in range(len(indices)):
        query = row * query_stride
        query_x, query_y, query_z, bound = x[query], y[query], z[query], squared_distances[row, last_rank]
        right_start = query // LANES * LANES
        left_start, is_searching = right_start - LANES, True
        while is_searching:
            is_searching = False
            for start in (right_start, left_start):
                if start < 0 or start >= len(x):
                    continue
                gap = max(x[start] - query_x, query_x - x[start + LANES - 1], np.float32(0))
                if gap * gap >= bound:
                    continue
                dx = multiply_add(minus_one, load_vector(x, start), broadcast_scalar(query_x))
                dy = multiply_add(minus_one, load_vector(y, start), broadcast_scalar(query_y))
                dz = multiply_add(minus_one, load_vector(z, start), broadcast_scalar(query_z))
                block = multiply_add(dx, dx, multiply_add(dy, dy, multiply_add(dz, dz, broadcast_scalar(0))))
                store_vector(candidates, 0, block)
                mask, is_searching = compare_less_equal(block, bound), True
                while mask:
                    lane, mask = popcount(np.uint64((mask & -mask) - 1)), mask & (mask - 1)
                    if candidates[lane] < bound and start + lane != query:
                        rank = last_rank
                        while rank and squared_distances[row, rank - 1] > candidates[lane]:
                            indices[row, rank] = indices[row, rank - 1]
                            squared_distances[row, rank] = squared_distances[row, rank - 1]
                            rank -= 1
                        indices[row, rank], squared_distances[row, rank] = start + lane, candidates[lane]
                        bound = squared_distances[row, last_rank]
            left_start, right_start = left_start - LANES, right_start + LANES
