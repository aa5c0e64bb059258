"""Fits a plane to the points in the 3 x 3 x 3 neighbourhood of each voxel, on the first levels of the U-Net."""

from typing import NamedTuple

import numpy as np

from pointserve.cloud import Array
from pointserve.runtime.jit import jit

SHAPE_LEVEL_COUNT = 3
MOMENT_COUNT = 10  # 1, x, y, z, xx, yy, zz, xy, xz, yz
PLANE_VALUE_COUNT = 7
_BATCH_SIZE = 136  # voxels; not a power of two, so that the columns of a batch do not share cache sets


class LocalPlanes(NamedTuple):
    point_counts: Array  # (V,) of each level-0 voxel
    mean_heights: Array  # (V,)
    plane_rows: Array  # (V, SHAPE_LEVEL_COUNT): the row of `planes` at each level
    # The upward unit normal and the offset, then the thickness in metres and features of the tilt and the point count.
    planes: Array


def fit_local_planes(xyz: Array, voxel_indices: Array, tables: dict[str, Array]) -> LocalPlanes:
    neighbour_tables = [tables[f"neighbours_{level}"] for level in range(SHAPE_LEVEL_COUNT)]
    starts = np.cumsum([0, *(table.shape[1] for table in neighbour_tables)])
    moments, rows = _sum_point_moments(xyz, voxel_indices, starts[1]), np.arange(starts[1])
    point_counts, mean_heights = np.array([moments[:, 0], moments[:, 3] / moments[:, 0]], np.float32)
    planes = np.empty((starts[-1], PLANE_VALUE_COUNT), np.float32)
    plane_rows = np.empty((starts[1], SHAPE_LEVEL_COUNT), np.uint32)
    for level, neighbours in enumerate(neighbour_tables):
        if level:
            parents = tables[f"up_{level}_{level - 1}"].max(axis=0)
            moments, rows = _sum_child_moments(moments, parents, neighbours.shape[1]), parents.take(rows)
        _fit_planes(moments, neighbours, level, planes[starts[level] :])
        plane_rows[:, level] = rows + starts[level]
    return LocalPlanes(point_counts, mean_heights, plane_rows, planes)


@jit
def _sum_point_moments(xyz: Array, voxel_indices: Array, voxel_count: int) -> Array:
    moments = np.zeros((voxel_count, MOMENT_COUNT))
    for index in range(len(xyz)):
        x, y, z = np.float64(xyz[index, 0]), np.float64(xyz[index, 1]), np.float64(xyz[index, 2])
        terms, voxel = (1.0, x, y, z, x * x, y * y, z * z, x * y, x * z, y * z), np.uint32(voxel_indices[index])
        for k in range(MOMENT_COUNT):
            moments[voxel, k] += terms[k]
    return moments


@jit
def _sum_child_moments(moments: Array, parents: Array, parent_count: int) -> Array:
    sums = np.zeros((parent_count, MOMENT_COUNT))
    for row in range(len(moments)):
        for k in range(MOMENT_COUNT):
            sums[np.uint32(parents[row]), k] += moments[row, k]
    return sums


@jit
def _fit_planes(moments: Array, neighbours: Array, level: int, planes: Array) -> None:
    """A batch is stored by columns, so that `_solve_planes` is vectorised across its voxels."""
    batch, sources = np.ones(MOMENT_COUNT * _BATCH_SIZE), np.empty(len(neighbours), np.uint32)
    for start in range(0, len(moments), _BATCH_SIZE):
        row_count = min(_BATCH_SIZE, len(moments) - start)
        for row in range(row_count):
            source_count = 0
            for slot in range(len(neighbours)):  # compacted without a branch, which would be unpredictable
                source = neighbours[slot, np.uint32(start + row)]
                sources[np.uint32(source_count)] = source
                source_count += source >= 0
            count = x = y = z = xx = yy = zz = xy = xz = yz = 0.0
            for slot in range(source_count):
                i = sources[slot]
                count, x, y, z = count + moments[i, 0], x + moments[i, 1], y + moments[i, 2], z + moments[i, 3]
                xx, yy, zz = xx + moments[i, 4], yy + moments[i, 5], zz + moments[i, 6]
                xy, xz, yz = xy + moments[i, 7], xz + moments[i, 8], yz + moments[i, 9]
            sums = count, x, y, z, xx, yy, zz, xy, xz, yz
            for k in range(MOMENT_COUNT):
                batch[k * _BATCH_SIZE + row] = sums[k]
        _solve_planes(batch)
        for row in range(row_count):
            for k in range(PLANE_VALUE_COUNT - 1):
                planes[np.uint32(start + row), k] = batch[(k + 1) * _BATCH_SIZE + row]
            planes[np.uint32(start + row), PLANE_VALUE_COUNT - 1] = np.log(np.float32(batch[row])) / 4 - level / 3


@jit
def _solve_planes(batch: Array) -> None:
    """Replace the columns 1 to 6 of `batch` by the normal, the offset, the thickness and the tilt feature."""
    n = _BATCH_SIZE
    for row in range(n):
        scale = 1 / batch[row]
        x, y, z = batch[n + row] * scale, batch[2 * n + row] * scale, batch[3 * n + row] * scale
        # The small variances added make the plane of fewer than three points as level as possible.
        xx, yy = batch[4 * n + row] * scale - x * x + 2e-3, batch[5 * n + row] * scale - y * y + 2e-3
        zz, xy = batch[6 * n + row] * scale - z * z + 1e-4, batch[7 * n + row] * scale - x * y
        xz, yz = batch[8 * n + row] * scale - x * z, batch[9 * n + row] * scale - y * z
        # The normal is the dominant eigenvector of the covariance's adjugate, which repeated squaring isolates.
        a, b, c = yy * zz - yz * yz, xx * zz - xz * xz, xx * yy - xy * xy
        d, e, f = xz * yz - xy * zz, xy * yz - xz * yy, xy * xz - xx * yz
        for _ in range(3):
            a, b, c, d, e, f = (
                a * a + d * d + e * e,
                d * d + b * b + f * f,
                e * e + f * f + c * c,
                a * d + d * b + e * f,
                a * e + d * f + e * c,
                d * e + b * f + f * c,
            )
        u, v, w = (e, f, c) if c >= max(a, b) else (a, d, e) if a >= b else (d, b, f)
        scale = (1.0 if w >= 0 else -1.0) / max(np.sqrt(u * u + v * v + w * w), 1e-300)
        u, v, w = u * scale, v * scale, w * scale
        variance = u * u * xx + v * v * yy + w * w * zz + 2 * (u * v * xy + u * w * xz + v * w * yz)
        batch[n + row], batch[2 * n + row], batch[3 * n + row] = u, v, w
        batch[4 * n + row], batch[5 * n + row] = u * x + v * y + w * z, np.sqrt(max(variance, 0.0))
        batch[6 * n + row] = w * w
