"""Grouping points by voxel, at any extent. Voxel indices do not depend on the point order."""

from typing import NamedTuple

import numpy as np
from numba import float32, float64, int32, int64, types, uint64

from pointserve.cloud import Array
from pointserve.runtime.jit import jit, jit_with_signatures, popcount

MAX_VOXEL_COORDINATE = 1 << 20  # along each axis; points beyond it are clamped to the outermost voxels
X_KEY_STRIDE, Y_KEY_STRIDE = 1 << 42, 1 << 21  # key difference between adjacent voxels; 1 along z
# Up to these cell counts of the bounding grid, a bitmap ranks the voxels faster than a hash table and a sort.
MAX_BITMAP_CELLS_PER_POINT, MAX_BITMAP_CELLS = 256, 1 << 26
_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
# Uploads are read-only arrays, and must not trigger a second compilation.
_READONLY_MATRIX = types.Array(float32, 2, "C", readonly=True)


class VoxelGrid(NamedTuple):
    """The occupied voxels, sorted by x, then y, then z."""

    inverse_indices: Array  # (N,) int32: each point's voxel index
    keys: Array  # (V,) int64: each voxel's packed coordinates

    def __len__(self) -> int:
        return len(self.keys)

    def get_coordinates(self) -> Array:
        """Return the (V, 3) integer coordinates, floor(position / voxel size)."""
        return np.column_stack(
            [(self.keys >> shift & 2 * MAX_VOXEL_COORDINATE - 1) - MAX_VOXEL_COORDINATE for shift in (42, 21, 0)]
        )

    def count_points(self) -> Array:
        return np.bincount(self.inverse_indices, minlength=len(self))

    def get_last_point_indices(self) -> Array:
        """Return the index of the last point in each voxel."""
        point_indices = np.empty(len(self), np.int64)
        point_indices[self.inverse_indices] = np.arange(len(self.inverse_indices))
        return point_indices

    def compute_means(self, values: Array) -> Array:
        return compute_group_means(values, self.inverse_indices, len(self))


def voxelize(xyz: Array, voxel_size: float | tuple[float, float, float]) -> VoxelGrid:
    """Group `xyz` by voxel. They must be finite, and near enough to the origin for float32."""
    keys = np.empty(len(xyz), np.int64)
    _pack_keys(np.ascontiguousarray(xyz, np.float32), 1 / (np.zeros(3) + voxel_size), keys)
    low, shape = _measure_grid(keys)
    cell_count = shape[0] * shape[1] * shape[2]
    max_cell_count = min(MAX_BITMAP_CELLS_PER_POINT * len(keys), MAX_BITMAP_CELLS)
    if low < 0 or not 0 < cell_count <= max_cell_count:  # only NaN gives a negative key
        return group_by_key(keys)
    bitmap, inverse_indices = np.zeros(cell_count // 64 + 1, np.uint64), np.empty(len(keys), np.int32)
    word_ranks = np.empty(len(bitmap), np.int32)
    unique_keys = np.empty(_mark_cells(keys, low, shape, inverse_indices, bitmap, word_ranks), np.int64)
    _rank_cells(keys, bitmap, word_ranks, inverse_indices, unique_keys)
    return VoxelGrid(inverse_indices, unique_keys)


def group_by_key(keys: Array) -> VoxelGrid:
    """Return the distinct values of the contiguous int64 `keys`, which are overwritten, and each entry's index."""
    inverse_indices = np.empty(len(keys), np.int32)
    unique_keys = keys[: _deduplicate_keys(keys, inverse_indices)]
    order = np.argsort(unique_keys)
    ranks = np.empty(len(order), np.int32)
    ranks[order] = np.arange(len(order), dtype=np.int32)
    return VoxelGrid(ranks.take(inverse_indices), unique_keys[order])


def pillarize(xyz: Array, pillar_size: float) -> VoxelGrid:
    """Group `xyz` by pillar: a square cell in x and y, of unbounded height."""
    return voxelize(xyz, (pillar_size, pillar_size, np.inf))


def voxel_downsample(xyz: Array, voxel_size: float) -> Array:
    """Return the centroid of each voxel's points."""
    return voxelize(xyz, voxel_size).compute_means(xyz)


def compute_group_means(values: Array, group_ids: Array, group_count: int) -> Array:
    """Return the float32 mean of the (N, C) `values` in each group. An empty group's mean is zero."""
    sums = np.zeros((group_count, values.shape[1] + 1))
    _accumulate_sums(np.ascontiguousarray(values, np.float32), np.ascontiguousarray(group_ids, np.int32), sums)
    means: Array = (sums[:, :-1] / np.maximum(sums[:, -1:], 1)).astype(np.float32)
    return means


def group_indices(group_ids: Array, group_count: int) -> tuple[Array, Array]:
    """Return `indices, starts`, where group i is `indices[starts[i] : starts[i + 1]]`, ascending.

    Entries whose group id is -1 are omitted.
    """
    starts = np.zeros(group_count + 1, np.int64)
    np.cumsum(np.bincount(group_ids + 1, minlength=group_count + 1)[1:], out=starts[1:])
    indices = np.empty(starts[-1], np.int32)
    _scatter_indices(np.ascontiguousarray(group_ids, np.int32), starts.copy(), indices)
    return indices, starts


@jit_with_signatures((_READONLY_MATRIX, float64[::1], int64[::1]))
def _pack_keys(xyz: Array, inverse_voxel_size: Array, keys: Array) -> None:
    for i in range(len(xyz)):
        key = 0
        for axis in range(3):
            coordinate = np.floor(xyz[i, axis] * inverse_voxel_size[axis])
            clamped = min(max(coordinate, 2 - MAX_VOXEL_COORDINATE), MAX_VOXEL_COORDINATE - 2)
            key = key << 21 | int(clamped) + MAX_VOXEL_COORDINATE
        keys[i] = key


# The input selects the bitmap or the hash table, so both are compiled at import and never in a request.
@jit_with_signatures((int64[::1],))
def _measure_grid(keys: Array) -> tuple[int, tuple[int, int, int]]:
    """Return the key of the bounding grid's lowest corner, and the grid's shape."""
    min_x = min_y = min_z = mask = Y_KEY_STRIDE - 1
    max_x = max_y = max_z = 0
    for i in range(len(keys)):
        x, y, z = keys[i] >> 42, keys[i] >> 21 & mask, keys[i] & mask
        min_x, min_y, min_z = min(min_x, x), min(min_y, y), min(min_z, z)
        max_x, max_y, max_z = max(max_x, x), max(max_y, y), max(max_z, z)
    return min_x << 42 | min_y << 21 | min_z, (max_x - min_x + 1, max_y - min_y + 1, max_z - min_z + 1)


@jit_with_signatures((int64[::1], int64, types.UniTuple(int64, 3), int32[::1], uint64[::1], int32[::1]))
def _mark_cells(
    keys: Array, low: int, shape: tuple[int, int, int], cells: Array, bitmap: Array, word_ranks: Array
) -> int:
    """Write each key's cell, set its bit, and count the set bits before each word. Returns the total."""
    mask, total = Y_KEY_STRIDE - 1, 0
    for i in range(len(keys)):
        offset = keys[i] - low
        cells[i] = ((offset >> 42) * shape[1] + (offset >> 21 & mask)) * shape[2] + (offset & mask)
    for i in range(len(keys)):
        bitmap[np.uint32(cells[i] >> 6)] |= np.uint64(1) << np.uint64(cells[i] & 63)
    for word in range(len(bitmap)):
        word_ranks[word] = total
        total += popcount(bitmap[word])
    return total


@jit_with_signatures((int64[::1], uint64[::1], int32[::1], int32[::1], int64[::1]))
def _rank_cells(keys: Array, bitmap: Array, word_ranks: Array, indices: Array, unique_keys: Array) -> None:
    """Map `indices` in place from cells to their ranks among the set bits, and store each rank's key."""
    for i in range(len(keys)):
        word, lower_bits = np.uint32(indices[i] >> 6), (np.uint64(1) << np.uint64(indices[i] & 63)) - np.uint64(1)
        indices[i] = rank = word_ranks[word] + popcount(bitmap[word] & lower_bits)
        unique_keys[np.uint32(rank)] = keys[i]


@jit
def find_slot(slots: Array, keys: Array, key: int, table_bits: int) -> int:
    """Return the index of the hash table slot that points to `key` in `keys`, or else of the empty slot for it."""
    slot: int = np.int64(np.uint64(key) * _HASH_MULTIPLIER >> np.uint64(64 - table_bits))  # type: ignore[assignment]
    while slots[slot] >= 0 and keys[slots[slot]] != key:
        slot = (slot + 1) & (len(slots) - 1)
    return slot


@jit_with_signatures((int64[::1], int32[::1]))
def _deduplicate_keys(keys: Array, inverse_indices: Array) -> int:
    """Move the distinct `keys` to the front in order of first occurrence, and return their count.

    `inverse_indices` receives the new index of each original key.
    """
    table_bits, unique_count = 12, 0
    slots = np.full(1 << table_bits, -1, np.int32)
    for i in range(len(keys)):
        slot = find_slot(slots, keys, keys[i], table_bits)
        if slots[slot] < 0:
            slots[slot], keys[unique_count] = unique_count, keys[i]
            unique_count += 1
        inverse_indices[i] = slots[slot]
        if 3 * unique_count > len(slots):  # grown on demand, so that a dense cloud's table fits in the CPU cache
            table_bits += 2
            slots = np.full(1 << table_bits, -1, np.int32)
            for key_index in range(unique_count):
                slots[find_slot(slots, keys, keys[key_index], table_bits)] = key_index
    return unique_count


@jit_with_signatures((_READONLY_MATRIX, int32[::1], float64[:, ::1]))
def _accumulate_sums(values: Array, group_ids: Array, sums: Array) -> None:
    column_count = values.shape[1]
    for i in range(len(group_ids)):
        for column in range(column_count):
            sums[group_ids[i], column] += values[i, column]
        sums[group_ids[i], column_count] += 1


@jit
def _scatter_indices(group_ids: Array, write_offsets: Array, indices: Array) -> None:
    for i in range(len(group_ids)):
        if group_ids[i] >= 0:
            indices[write_offsets[group_ids[i]]] = i
            write_offsets[group_ids[i]] += 1
