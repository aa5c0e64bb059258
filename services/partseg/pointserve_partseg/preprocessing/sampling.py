"""Voxel downsampling and farthest-point sampling, both independent of point order."""

from typing import NamedTuple

import numpy as np

from pointserve.cloud import Array
from pointserve.geometry.sampling import sample_farthest_points
from pointserve.geometry.transforms import transform_points
from pointserve.geometry.voxel_grid import voxelize
from pointserve.runtime.jit import jit

DENSE_POINT_COUNT = 4096  # a larger object is voxel-downsampled before it is sampled


class DownsampledShape(NamedTuple):
    xyz: Array  # the voxel centroids, sorted by grid coordinates
    inverse_indices: Array  # each input point's voxel


def downsample_shape(xyz: Array, pose: Array, voxel_size: float) -> DownsampledShape:
    """Transform `xyz` into the unit ball by the 3×4 `pose`, and voxel-downsample it.

    A large object uses a dense grid, which is three times as fast to fill as the hash table of `voxelize`.
    """
    if len(xyz) <= DENSE_POINT_COUNT:
        voxels = voxelize(posed_xyz := transform_points(xyz, pose), voxel_size)
        return DownsampledShape(voxels.compute_means(posed_xyz), voxels.inverse_indices)
    half_side = int(1 / voxel_size) + 1
    to_grid = (pose / voxel_size + [0, 0, 0, half_side]).astype(np.float32)
    is_occupied, indices = np.zeros((2 * half_side) ** 3, bool), np.empty(len(xyz), np.int32)
    _compute_grid_indices(xyz, to_grid, 2 * half_side, indices, is_occupied)
    occupied, voxel_ids = np.flatnonzero(is_occupied), np.empty(len(is_occupied), np.int32)
    voxel_ids[occupied], sums = np.arange(len(occupied)), np.zeros((len(occupied), 4))
    _accumulate_voxel_sums(xyz, voxel_ids, indices, sums)
    return DownsampledShape(transform_points(sums[:, :3] / sums[:, 3:], pose), indices)


def sample_farthest_indices(xyz: Array, count: int) -> Array:
    """Return `count` farthest-point indices, starting at the outermost point and repeating if there are too few.

    Every prefix of the result is itself a farthest-point sample.
    """
    return np.resize(sample_farthest_points(xyz, min(count, len(xyz)), find_outermost_index(xyz)), count)


def find_outermost_index(xyz: Array) -> int:
    return int(np.square(xyz - xyz.mean(axis=0, dtype=float)).sum(axis=1).argmax())


@jit
def _compute_grid_indices(xyz: Array, matrix: Array, side: int, grid_indices: Array, is_occupied: Array) -> None:
    """Write each point's linear index in a `side`³ grid to `grid_indices`, and set `is_occupied` there."""
    flat, m, low, high = xyz.ravel(), matrix.copy(), np.float32(0), np.float32(side - 1)
    for i in range(len(grid_indices)):
        x, y, z, index = flat[3 * i], flat[3 * i + 1], flat[3 * i + 2], np.int32(0)
        for k in range(3):
            coordinate = m[k, 0] * x + m[k, 1] * y + m[k, 2] * z + m[k, 3]
            coordinate = coordinate if coordinate > low else low
            index = np.int32(index * np.int32(side) + np.int32(coordinate if coordinate < high else high))
        grid_indices[i] = index
    for i in range(len(grid_indices)):
        is_occupied[grid_indices[i]] = True


@jit
def _accumulate_voxel_sums(xyz: Array, voxel_ids: Array, indices: Array, sums: Array) -> None:
    """Add each point's (x, y, z, 1) to `sums`, and map `indices` in place from grid indices to `voxel_ids`."""
    for i in range(len(indices)):
        voxel_id = indices[i] = voxel_ids[indices[i]]
        for k in range(3):
            sums[voxel_id, k] += xyz[i, k]
        sums[voxel_id, 3] += 1
