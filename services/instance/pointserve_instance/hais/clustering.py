"""Exact connected components of the fixed-radius neighbour graph, without listing any point's neighbours.

A voxel's diagonal is within the radius, so all its points are connected. Only pairs of voxels are tested, and only
until union-find puts them in one set. A cluster of thousands of points then costs no more than voxelizing it.
"""

from itertools import pairwise
from typing import Protocol

import numpy as np

from pointserve.cloud import Array
from pointserve.geometry.voxel_grid import X_KEY_STRIDE, Y_KEY_STRIDE, group_indices, voxelize
from pointserve.runtime.compute_pool import ComputePool
from pointserve.runtime.jit import jit

BATCH_VOXEL_COUNT = 512  # voxels whose pairs are listed at a time
SENTINEL_COUNT = 5  # keys after the last, which a search may read
MAX_KEY_DISTANCE = 2 * X_KEY_STRIDE + 3 * Y_KEY_STRIDE  # above that of any two voxels within the radius
MIN_SLAB_VOXEL_COUNT, MAX_SLAB_COUNT = 4096, 8  # of the slabs along x that are linked in parallel


class ClusteringEngine(Protocol):
    """An engine that finds the components of all classes on its own device."""

    def find_class_components(self, xyz: Array, labels: Array, radius: float) -> Array:
        """Return the ids that `find_connected_components` gives each label's points, plus a constant for each label."""


def find_connected_components(xyz: Array, radius: float, pool: ComputePool | None = None) -> tuple[Array, int]:
    """Return each point's component id, and the component count. Ids depend on neither the point order nor `pool`."""
    pool, voxels = pool or ComputePool(), voxelize(xyz, radius / 1.7321)
    indices, starts = group_indices(voxels.inverse_indices, len(voxels))
    parents, boxes = np.arange(len(voxels), dtype=np.int32), np.empty((len(voxels), 6), np.float32)
    sorted_xyz = xyz.take(indices, axis=0).astype(np.float32, copy=False)

    def link_range(first: int, source_end: int, end: int) -> None:
        keys = np.append(voxels.keys[first:end], [np.iinfo(np.int64).max] * SENTINEL_COUNT)
        _link_voxels(keys, first, source_end - first, starts, sorted_xyz, radius**2, boxes, parents)

    # A slab's sets have their roots inside it, so threads share nothing until the slabs' boundaries are linked.
    slab_count = max(min(pool.available_thread_count, len(voxels) // MIN_SLAB_VOXEL_COUNT, MAX_SLAB_COUNT), 1)
    boundaries = [len(voxels) * index // slab_count for index in range(slab_count + 1)]
    pool.map(lambda slab: link_range(slab[0], slab[1], slab[1]), list(pairwise(boundaries)))
    for boundary in boundaries[1:-1]:
        first, end = voxels.keys.searchsorted(voxels.keys[boundary] + np.array([-1, 1]) * MAX_KEY_DISTANCE).tolist()
        link_range(first, boundary, end)
    component_count = _label_components(parents)
    return parents.take(voxels.inverse_indices), component_count


@jit
def _link_voxels(
    keys: Array,
    first: int,
    source_count: int,
    starts: Array,
    xyz: Array,
    squared_radius: float,
    boxes: Array,
    parents: Array,
) -> None:
    """Run union-find between the first `source_count` of `keys` and the later ones. `keys[0]` is voxel `first`'s.

    `boxes` receives the minimum and maximum of each of those voxels' points.
    """
    end = first + len(keys) - SENTINEL_COUNT
    for voxel in range(first, end):
        for axis in range(3):
            low = high = xyz[starts[voxel], axis]
            for i in range(starts[voxel] + 1, starts[voxel + 1]):
                low, high = min(low, xyz[i, axis]), max(high, xyz[i, axis])
            boxes[voxel, axis], boxes[voxel, 3 + axis] = low, high
    pairs = np.empty((BATCH_VOXEL_COUNT * 5, 2), np.int32)
    # In dense clusters, adjacent voxels go first: they merge at once, so most farther pairs are already in one set.
    for max_offset in range(1 if len(xyz) > 2 * len(parents) else 2, 3):
        for dx in range(max_offset + 1):
            for dy in range(-max_offset if dx else 0, max_offset + 1):
                cursor = 0
                for start in range(0, source_count, BATCH_VOXEL_COUNT):
                    batch_end, key_offset = (
                        min(start + BATCH_VOXEL_COUNT, source_count),
                        dx * X_KEY_STRIDE + dy * Y_KEY_STRIDE,
                    )
                    cursor, pair_count = _list_pairs(
                        keys, first, start, batch_end, cursor, key_offset, max_offset, pairs
                    )
                    _merge_pairs(pairs[:pair_count], xyz, starts, boxes, squared_radius, parents)


@jit
def _label_components(parents: Array) -> int:
    """Replace `parents` with component ids, and return the component count."""
    component_count = 0
    for voxel in range(len(parents)):  # a parent precedes its child, so it already has its component id
        is_root = parents[voxel] == voxel
        parents[voxel] = component_count if is_root else parents[parents[voxel]]
        component_count += is_root
    return component_count


@jit
def _list_pairs(
    keys: Array, first: int, start: int, end: int, cursor: int, key_offset: int, max_offset: int, pairs: Array
) -> tuple[int, int]:
    """Pair each voxel of a batch with the later voxels in the column at `key_offset`, branch-free.

    Returns the updated `cursor` into `keys`, and the pair count.
    """
    pair_count = 0
    for a in range(start, end):
        min_key = keys[a] + key_offset - max_offset
        cursor += (keys[cursor] < min_key) + (keys[cursor + 1] < min_key) + (keys[cursor + 2] < min_key)
        while keys[cursor] < min_key:
            cursor += 1
        b = max(cursor, a + 1)
        for i in range(5):
            pairs[pair_count, 0], pairs[pair_count, 1] = first + a, first + b + i
            pair_count += keys[b + i] <= min_key + 2 * max_offset
    return cursor, pair_count


@jit
def _merge_pairs(pairs: Array, xyz: Array, starts: Array, boxes: Array, squared_radius: float, parents: Array) -> None:
    candidate_count = 0
    for i in range(len(pairs)):
        a, b, squared_gap = pairs[i, 0], pairs[i, 1], 0.0
        for axis in range(3):
            squared_gap += max(boxes[b, axis] - boxes[a, 3 + axis], boxes[a, axis] - boxes[b, 3 + axis], 0.0) ** 2
        pairs[candidate_count, 0], pairs[candidate_count, 1] = a, b
        candidate_count += (squared_gap < squared_radius) & (parents[a] != parents[b])
    for i in range(candidate_count):
        a, b = root_a, root_b = pairs[i, 0], pairs[i, 1]
        while parents[root_a] != root_a:
            parents[root_a] = parents[parents[root_a]]
            root_a = parents[root_a]
        while parents[root_b] != root_b:
            parents[root_b] = parents[parents[root_b]]
            root_b = parents[root_b]
        # For two single-point voxels, the box test was exact.
        are_singletons = starts[a + 1] - starts[a] + starts[b + 1] - starts[b] == 2
        if root_a != root_b and (are_singletons or _has_close_pair(xyz, starts, boxes, a, b, squared_radius)):
            parents[a] = parents[b] = parents[root_a] = parents[root_b] = min(root_a, root_b)


@jit
def _has_close_pair(xyz: Array, starts: Array, boxes: Array, a: int, b: int, squared_radius: float) -> bool:
    for i in range(starts[a], starts[a + 1]):
        x, y, z, squared_gap = xyz[i, 0], xyz[i, 1], xyz[i, 2], 0.0
        for axis in range(3):
            squared_gap += max(boxes[b, axis] - xyz[i, axis], xyz[i, axis] - boxes[b, 3 + axis], 0) ** 2
        if squared_gap < squared_radius:
            for j in range(starts[b], starts[b + 1]):
                if (xyz[j, 0] - x) ** 2 + (xyz[j, 1] - y) ** 2 + (xyz[j, 2] - z) ** 2 < squared_radius:
                    return True
    return False
