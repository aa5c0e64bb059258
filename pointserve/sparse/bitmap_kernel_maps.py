"""Builds the index tables of a grid spec on the CPU. `pointserve.geometry.voxels.build_tables` is the entry point.

Each level is an occupancy bitmap with one bit per cell. A cell's key is its bit index, and a voxel's index is its rank,
the number of set bits before its own, so nothing is sorted or hashed. Only the words that have a set bit are stored,
and a bitmap with one bit per word locates them, so a small scan does not pay for the whole box.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from pointserve.cloud import Array
from pointserve.runtime.jit import jit, popcount
from pointserve.sparse.grid_spec import POINT_FEATURE_COUNT, SUBMANIFOLD_KERNEL_VOLUME, GridSpec

ONE = np.uint64(1)


class RankedBitmap(NamedTuple):
    words: Array
    word_ranks: Array  # the number of set bits before each word


@dataclass(frozen=True)
class PointGroups:
    """A partition of the points. One point represents each group on any grid that does not split the groups."""

    voxel_indices: Array  # (N,), each point's group
    point_indices: Array  # (V,), one point of each group
    point_counts: Array  # (V,)

    @classmethod
    def create_singletons(cls, point_count: int) -> "PointGroups":
        indices = np.arange(point_count, dtype=np.int32)
        return cls(indices, indices, np.ones(point_count, np.int32))


@dataclass(frozen=True)
class VoxelLevel(PointGroups):
    keys: Array  # (V + 1,), of each voxel, and then -1
    word_bitmap: RankedBitmap  # the words of the occupancy bitmap that have a set bit
    cell_bitmap: RankedBitmap  # those words


def build_level(
    grid_spec: GridSpec, points: Array, batch_indices: Array, level: int, groups: PointGroups
) -> VoxelLevel:
    """Voxelize `points`. Each of `groups` must lie inside one voxel of `level`."""
    shape, cell_counts = grid_spec.shapes[level], grid_spec.cell_counts[level]
    group_keys = np.empty(len(groups.point_indices), np.int64)
    _compute_keys(points, batch_indices, groups.point_indices, grid_spec.box, cell_counts, shape, group_keys)
    cell_count = (int(batch_indices.max()) + 1) * int(shape.prod())
    word_bitmap, word_indices = _build_bitmap(group_keys >> 6, cell_count // 64)
    cell_bitmap, ranks = _build_bitmap(word_indices << 6 | group_keys & 63, 64 * int(word_bitmap.word_ranks[-1]))
    voxel_count = int(cell_bitmap.word_ranks[-1])
    keys, (point_indices, point_counts) = np.full(voxel_count + 1, -1, np.int64), np.zeros((2, voxel_count), np.int32)
    _merge_groups(ranks, group_keys, groups.point_indices, groups.point_counts, keys, point_indices, point_counts)
    voxel_indices = _gather_indices(ranks.astype(np.int32), groups.voxel_indices)
    return VoxelLevel(voxel_indices, point_indices, point_counts, keys, word_bitmap, cell_bitmap)


def build_neighbour_table(grid_spec: GridSpec, levels: list[VoxelLevel], level: int) -> dict[str, Array]:
    voxels = levels[level]
    table = np.empty((SUBMANIFOLD_KERNEL_VOLUME, len(voxels.point_indices)), np.int32)
    _find_neighbours(voxels.keys, grid_spec.shapes[level], *voxels.word_bitmap, *voxels.cell_bitmap, table)
    return {f"neighbours_{level}": table}


def build_point_features(grid_spec: GridSpec, points: Array, finest: VoxelLevel) -> dict[str, Array]:
    features, sums = np.empty((len(points), POINT_FEATURE_COUNT), np.float32), np.zeros((len(finest.point_indices), 4))
    _compute_point_features(points, finest.voxel_indices, grid_spec.box, grid_spec.cell_counts[0], sums, features)
    return {"features": features}


def build_pooling_tables(grid_spec: GridSpec, levels: list[VoxelLevel], a: int, b: int) -> dict[str, Array]:
    """Return the `children` and `counts` tables from level `a` to level `b`."""
    source, target = levels[a], levels[b]
    children = np.full((grid_spec.get_slot_count(f"children_{a}_{b}") or 0, len(target.point_indices)), -1, np.int32)
    counts, slots = np.zeros_like(children), np.empty(len(source.point_indices), np.int32)
    _assign_slots(source.keys[:-1], grid_spec.shapes[a], grid_spec.get_child_spans(a, b), slots)
    groups = source if grid_spec.is_refinement(a, b) else PointGroups.create_singletons(len(source.voxel_indices))
    source_voxels, target_voxels = (
        _gather_indices(item.voxel_indices, groups.point_indices) for item in (source, target)
    )
    _link_children(source_voxels, target_voxels, groups.point_counts, slots, children, counts)
    return {f"children_{a}_{b}": children, f"counts_{a}_{b}": counts}


def build_parent_table(levels: list[VoxelLevel], a: int, b: int) -> dict[str, Array]:
    return {f"parent_{a}_{b}": _gather_indices(levels[b].voxel_indices, levels[a].point_indices)}


def _build_bitmap(bit_indices: Array, max_index: int) -> tuple[RankedBitmap, Array]:
    """Return the bitmap of `bit_indices`, whose last word is empty, and the rank of each index."""
    word_count, ranks = max_index // 64 + 2, np.empty_like(bit_indices)
    bitmap = RankedBitmap(np.zeros(word_count, np.uint64), np.empty(word_count, np.int32))
    _rank_bits(bit_indices, *bitmap, ranks)
    return bitmap, ranks


def _gather_indices(values: Array, indices: Array) -> Array:
    """Return `values[indices]`, without NumPy's conversion of int32 indices."""
    out = np.empty_like(indices)
    _gather_values(values, indices, out)
    return out


@jit
def _gather_values(values: Array, indices: Array, out: Array) -> None:
    for i in range(len(indices)):
        out[i] = values[np.uint64(indices[i])]


@jit
def _compute_keys(
    points: Array, batch_indices: Array, point_indices: Array, box: Array, cell_counts: Array, shape: Array, keys: Array
) -> None:
    for i in range(len(keys)):
        keys[i] = batch_indices[np.uint64(point_indices[i])]
    for axis in range(3):
        low, extent, size = box[0, axis], box[1, axis], shape[axis]
        for i in range(len(keys)):
            keys[i] = keys[i] * size + 1
        for cell_count in cell_counts[axis]:
            if cell_count:
                for i in range(len(keys)):
                    keys[i] += np.int32(cell_count * (points[np.uint64(point_indices[i]), axis] - low) / extent)


@jit
def _rank_bits(bit_indices: Array, words: Array, word_ranks: Array, ranks: Array) -> None:
    for i in range(len(bit_indices)):
        words[np.uint64(bit_indices[i] >> 6)] |= ONE << np.uint64(bit_indices[i] & 63)
    bit_count = 0
    for word in range(len(words)):
        word_ranks[word] = bit_count
        bit_count += popcount(words[word])
    for i in range(len(bit_indices)):
        ranks[i] = _get_rank(bit_indices[i], words, word_ranks)


@jit
def _get_rank(bit_index: int, words: Array, word_ranks: Array) -> int:
    word = np.uint64(bit_index >> 6)
    rank: int = word_ranks[word] + popcount(words[word] & ((ONE << np.uint64(bit_index & 63)) - ONE))
    return rank


@jit
def _merge_groups(
    ranks: Array,
    group_keys: Array,
    group_points: Array,
    group_counts: Array,
    keys: Array,
    point_indices: Array,
    point_counts: Array,
) -> None:
    for i in range(len(ranks)):
        voxel = np.uint64(ranks[i])
        keys[voxel], point_indices[voxel] = group_keys[i], group_points[i]
        point_counts[voxel] += group_counts[i]


@jit
def _find_neighbours(
    keys: Array, shape: Array, index_words: Array, index_ranks: Array, words: Array, word_ranks: Array, table: Array
) -> None:
    """Fill `table`. The `index` arrays are those of `VoxelLevel.word_bitmap`."""
    for column in range(9):
        key_offset = ((column // 3 - 1) * shape[1] + column % 3 - 1) * shape[2] - 1
        for v in range(table.shape[1]):
            key = keys[v] + key_offset
            is_stored = np.int64((index_words[np.uint64(key >> 12)] >> np.uint64(key >> 6 & 63)) & ONE)
            stored_key = _get_rank(key >> 6, index_words, index_ranks) << 6 | key & 63 & -is_stored
            rank = _get_rank(stored_key, words, word_ranks)  # of the first voxel whose key is at least `key`
            for c in range(3):  # the three cells of a column have consecutive keys
                is_present = int(keys[np.uint64(rank)] == key + c)
                table[3 * column + c, v] = rank | is_present - 1
                rank += is_present


@jit
def _assign_slots(keys: Array, shape: Array, spans: tuple[int, int, int], slots: Array) -> None:
    # Unsigned division needs no correction for negative operands.
    size_x, size_y, size_z = np.uint64(shape[0]), np.uint64(shape[1]), np.uint64(shape[2])
    span_x, span_y, span_z = np.uint64(spans[0]), np.uint64(spans[1]), np.uint64(spans[2])
    for v in range(len(keys)):
        column, z = np.uint64(keys[v]) // size_z, np.uint64(keys[v]) % size_z
        x, y = column // size_y % size_x, column % size_y
        slots[v] = (x % span_x * span_y + y % span_y) * span_z + z % span_z


@jit
def _link_children(
    source_voxels: Array, target_voxels: Array, point_counts: Array, slots: Array, children: Array, counts: Array
) -> None:
    for i in range(len(source_voxels)):
        slot, row = np.uint64(slots[np.uint64(source_voxels[i])]), np.uint64(target_voxels[i])
        children[slot, row] = source_voxels[i]
        counts[slot, row] += point_counts[i]


@jit
def _compute_point_features(
    points: Array, voxel_indices: Array, box: Array, cell_counts: Array, sums: Array, features: Array
) -> None:
    for i in range(len(points)):
        v = np.uint64(voxel_indices[i])
        for axis in range(3):
            sums[v, axis] += points[i, axis]
        sums[v, 3] += 1
    for i in range(len(points)):
        v = np.uint64(voxel_indices[i])
        features[i, 3] = points[i, 3]
        for axis in range(3):
            p = points[i, axis]
            cell = np.trunc(cell_counts[axis, 0] * (p - box[0, axis]) / box[1, axis])
            features[i, axis] = p
            features[i, 4 + axis] = p - sums[v, axis] / sums[v, 3]
            features[i, 7 + axis] = p - (cell * box[2, axis] + box[0, axis])
