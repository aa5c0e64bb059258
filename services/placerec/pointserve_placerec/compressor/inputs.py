"""The encoder's inputs: each block's subsampled points, their neighbours and the KPConv influence weights."""

from collections.abc import Iterator

import numpy as np

from pointserve.cloud import Array
from pointserve.errors import TooLarge
from pointserve.geometry.voxel_grid import voxelize
from pointserve.runtime.jit import jit
from pointserve_placerec.compressor.config import CompressorConfig

MAX_CODES = 2**15
MAX_ROWS = (16 * MAX_CODES, 4 * MAX_CODES, MAX_CODES)  # per encoder block
CHUNK_CODE_COUNT = 1024
SEARCH_WINDOW_ROWS = 63
DEPOCO_POINT_COUNT = 30_000  # its first block sums over neighbours, so it needs its training density
# In units of the kernel radius; y varies slowest, then x, then z.
KERNEL_POINTS = (np.array([(x, y, z) for y in (-1, 0, 1) for x in (-1, 0, 1) for z in (-1, 0, 1)]) / 3**0.5).astype(
    "f4"
)
# Padded to 32 columns, a multiple of the SIMD width.
_PADDED_KERNEL_POINTS = np.pad(KERNEL_POINTS.T, ((0, 0), (0, 5))).copy()


def build_encoder_inputs(xyz: Array, config: CompressorConfig) -> tuple[Array, dict[str, Array]]:
    """Return the code positions, and the encoder's inputs by ONNX input name."""
    if not config.levels and len(xyz) > DEPOCO_POINT_COUNT:
        xyz = xyz[np.random.default_rng(0).choice(len(xyz), DEPOCO_POINT_COUNT, replace=False)]
    inputs: dict[str, Array] = {}
    for block, (voxel_m, radius, max_neighbours) in enumerate(
        zip(config.cells, config.radii, config.caps, strict=True)
    ):
        voxels = voxelize(xyz, voxel_m)
        if len(voxels) > MAX_ROWS[block]:
            raise TooLarge(
                f"the submap fills {len(voxels):,} cells of {voxel_m:g} m and the limit is {MAX_ROWS[block]:,}; "
                "cut it into submaps about 80 m across"
            )
        corners = voxels.get_coordinates() * voxel_m
        centres = voxels.compute_means(xyz) if config.levels else corners + voxel_m / 2
        nearest_indices = _find_nearest_in_voxels(xyz, voxels.inverse_indices, centres.astype(np.float32))
        if not config.levels:
            centres = xyz[nearest_indices]
        elif block == 2:  # quantized before the convolution, so that the features compensate
            subcell_size = voxel_m / np.array(config.subcells)
            centres = (
                corners
                + (np.floor((centres - corners) / subcell_size).clip(0, np.array(config.subcells) - 1) + 0.5)
                * subcell_size
            )
        centres = centres.astype(np.float32)
        neighbours, influence = _build_kpconv_inputs(
            centres / np.float32(radius), xyz / np.float32(radius), max_neighbours, block == 0
        )
        if block:
            inputs |= {
                f"influence{block}": influence,
                f"neighbours{block}": neighbours,
                f"kept{block}": nearest_indices,
            }
        else:
            inputs["influence0"] = influence[..., 0]
        xyz = centres
    return xyz, inputs


def iter_input_chunks(inputs: dict[str, Array]) -> Iterator[dict[str, Array]]:
    """Yield the inputs for CHUNK_CODE_COUNT codes at a time, each with only the rows in their receptive field."""
    for start in range(0, len(inputs["kept2"]), CHUNK_CODE_COUNT):
        chunk, rows = dict[str, Array](), np.arange(start, min(start + CHUNK_CODE_COUNT, len(inputs["kept2"])))
        for block in (2, 1):
            names = [f"{name}{block}" for name in ("influence", "neighbours", "kept")]
            influence, neighbours, nearest_indices = (inputs[name].take(rows, axis=0) for name in names)
            is_used = np.zeros(len(inputs[f"influence{block - 1}"]), bool)
            is_used[neighbours] = is_used[nearest_indices] = True
            rows, new_indices = np.flatnonzero(is_used), is_used.cumsum(dtype=np.int32) - 1
            chunk |= zip(names, (influence, new_indices[neighbours], new_indices[nearest_indices]), strict=True)
        yield chunk | {"influence0": inputs["influence0"].take(rows, axis=0)}


def _build_kpconv_inputs(centres: Array, xyz: Array, max_neighbours: int, is_summed: bool) -> tuple[Array, Array]:
    """Return the neighbour indices and influence weights. Coordinates are in units of the kernel radius.

    `is_summed` sums the weights over the neighbours, for a block whose input features are all 1.
    """
    origin = np.floor(xyz.min(axis=0)) - 2
    quarter_cells = ((xyz - origin) * 4).astype(np.int64)
    keys = (quarter_cells >> 2) @ [1 << 36, 1 << 18, 1]
    # Morton order within a cell, so that a strided subsample of the neighbours covers the ball evenly.
    order = np.argsort(keys << 6 | (quarter_cells & 2) @ [4, 8, 16] | (quarter_cells & 1) @ [1, 2, 4], kind="stable")
    neighbours = np.zeros((len(centres), max_neighbours), np.int32)
    influence = np.zeros((len(centres), len(KERNEL_POINTS), 1 if is_summed else max_neighbours), np.float32)
    centre_keys = (centres - origin).astype(np.int64) @ [1 << 36, 1 << 18, 1]
    _compute_influence(centres, centre_keys, xyz[order], keys[order], _PADDED_KERNEL_POINTS, neighbours, influence)
    return order.astype(np.int32)[neighbours], influence


@jit
def _compute_influence(
    centres: Array, centre_keys: Array, xyz: Array, keys: Array, kernel_points: Array, neighbours: Array, out: Array
) -> None:
    """Fill `neighbours` and `out`. Unsigned indices and a contiguous weight buffer let LLVM vectorize the loops."""
    candidates, max_neighbours, starts = np.empty(len(xyz) + 1, np.int32), neighbours.shape[1], np.zeros(9, np.int64)
    weights, is_summed = np.zeros(kernel_points.shape[1], np.float32), out.shape[2] == 1
    for i in range(len(centres)):
        x, y, z, count = centres[i, 0], centres[i, 1], centres[i, 2], 0
        for column in range(9):
            key = centre_keys[i] + ((column // 3 - 1) << 36) + ((column % 3 - 1) << 18)
            starts[column] = _find_lower_bound(keys, key - 1, starts[column])
            for j in range(np.uint64(starts[column]), np.uint64(len(keys))):
                if keys[j] > key + 1:
                    break
                candidates[np.uint64(count)] = j
                count += (xyz[j, 0] - x) ** 2 + (xyz[j, 1] - y) ** 2 + (xyz[j, 2] - z) ** 2 < 1
        slot_count = min(count, max_neighbours)
        for slot in range(slot_count):
            j = neighbours[i, slot] = candidates[slot * count // max_neighbours if count > max_neighbours else slot]
            a, b, c = xyz[j, 0] - x, xyz[j, 1] - y, xyz[j, 2] - z
            for k in range(len(weights)):
                distance = np.sqrt(
                    (a - kernel_points[0, k]) ** 2 + (b - kernel_points[1, k]) ** 2 + (c - kernel_points[2, k]) ** 2
                )
                weights[k] += max(np.float32(1) - distance * np.float32(1 / 0.75), np.float32(0))
            if not is_summed or slot == slot_count - 1:
                for k in range(out.shape[1]):
                    out[i, k, np.uint64(0 if is_summed else slot)] = weights[k]
                weights[:] = 0


@jit
def _find_lower_bound(keys: Array, key: int, hint: int) -> int:
    """Return the first index with keys[index] >= `key`. It is nearly always close to `hint`, the previous result."""
    low, high = max(hint - SEARCH_WINDOW_ROWS, 0), min(hint + SEARCH_WINDOW_ROWS, len(keys) - 1)
    if not keys[low] < key <= keys[high]:
        low, high = -1, len(keys)
    while high - low > 1:
        middle = (low + high) >> 1
        low, high = (middle, high) if keys[np.uint64(middle)] < key else (low, middle)
    return high


@jit
def _find_nearest_in_voxels(xyz: Array, voxel_indices: Array, targets: Array) -> Array:
    """Return the index of the point nearest each voxel's target."""
    nearest_indices, min_squared_distances = np.zeros(len(targets), np.int32), np.full(len(targets), np.inf)
    for i in range(len(xyz)):
        voxel, squared_distance = voxel_indices[i], 0.0
        for axis in range(3):
            squared_distance += (xyz[i, axis] - targets[voxel, axis]) ** 2
        if squared_distance < min_squared_distances[voxel]:
            nearest_indices[voxel], min_squared_distances[voxel] = i, squared_distance
    return nearest_indices
