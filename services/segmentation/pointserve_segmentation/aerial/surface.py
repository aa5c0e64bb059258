"""Interpolates a surface through weighted points, as one least-squares plane for each raster cell.

A pyramid holds the points' moments (1, x, y, z, xx, xy, yy, xz, yz) in cells of 2 to 32 m. Each level adds a little of
the coarser one, which therefore decides the plane wherever there are no points.
"""

import numpy as np

from pointserve.cloud import Array
from pointserve.runtime.jit import jit

LEVEL_COUNT, MOMENT_COUNT = 5, 9
PARENT_WEIGHT = 0.05  # of the coarser level, where one point has a weight of up to 4
SLOPE_DAMPING_M2 = 0.01


def build_moment_pyramid(points: Array, weights: Array, shape: tuple[int, ...]) -> list[Array]:
    """Return the smoothed moments by level, finest first. `shape` is that of the 1 m raster."""
    levels = [
        np.zeros((-(-shape[0] >> level), -(-shape[1] >> level), MOMENT_COUNT)) for level in range(1, LEVEL_COUNT + 1)
    ]
    parent = np.zeros((*levels[-1].shape[:2], MOMENT_COUNT))
    for level in reversed(range(LEVEL_COUNT)):
        _accumulate_moments(points, weights, level + 1, levels[level])
        levels[level] = parent = _smooth_moments(levels[level], parent)
    return levels


@jit
def _add_point(moments: Array, x: float, y: float, z: float, weight: float) -> None:
    for index, value in enumerate((1.0, x, y, z, x * x, x * y, y * y, x * z, y * z)):
        moments[index] += weight * value


@jit
def _accumulate_moments(points: Array, weights: Array, shift: int, moments: Array) -> None:
    for index in range(len(points)):
        if weights[index] > 0:
            x, y, z = points[index, 0], points[index, 1], points[index, 2]
            _add_point(moments[int(x) >> shift, int(y) >> shift], x, y, z, weights[index])


@jit
def _smooth_moments(moments: Array, parent: Array) -> Array:
    smoothed = np.empty_like(moments)
    for i in range(moments.shape[0]):
        for j in range(moments.shape[1]):
            scale = PARENT_WEIGHT / max(parent[i >> 1, j >> 1, 0], 1e-9)
            for k in range(MOMENT_COUNT):
                smoothed[i, j, k] = scale * parent[i >> 1, j >> 1, k]
            for a in range(max(i - 1, 0), min(i + 2, moments.shape[0])):
                for b in range(max(j - 1, 0), min(j + 2, moments.shape[1])):
                    weight = (2.0 - abs(a - i)) * (2.0 - abs(b - j))
                    for k in range(MOMENT_COUNT):
                        smoothed[i, j, k] += weight * moments[a, b, k]
    return smoothed


@jit
def _solve_plane(moments: Array, x: float, y: float, z: float, plane: Array) -> None:
    """Write the height at (x, y) and the two slopes to `plane`. Without any weight, the plane is level at `z`."""
    if moments[0] < 1e-9:
        plane[0], plane[1], plane[2] = z, 0, 0
        return
    scale = 1 / moments[0]
    mean_x, mean_y, mean_z = moments[1] * scale, moments[2] * scale, moments[3] * scale
    xx, yy = moments[4] * scale - mean_x**2 + SLOPE_DAMPING_M2, moments[6] * scale - mean_y**2 + SLOPE_DAMPING_M2
    xy, xz = moments[5] * scale - mean_x * mean_y, moments[7] * scale - mean_x * mean_z
    yz, determinant = moments[8] * scale - mean_y * mean_z, xx * yy - xy * xy
    slope_x, slope_y = (xz * yy - yz * xy) / determinant, (yz * xx - xz * xy) / determinant
    plane[0], plane[1], plane[2] = mean_z + slope_x * (x - mean_x) + slope_y * (y - mean_y), slope_x, slope_y


@jit
def fit_coarse_planes(points: Array, moments: Array, shift: int) -> Array:
    """Return the plane at each of `points`, from the pyramid level whose cells are 2 ** `shift` metres wide."""
    planes = np.empty((len(points), 3))
    for index in range(len(points)):
        x, y, z = points[index, 0], points[index, 1], points[index, 2]
        _solve_plane(moments[int(x) >> shift, int(y) >> shift], x, y, z, planes[index])
    return planes


@jit
def fit_fine_planes(points: Array, weights: Array, cell_rows: Array, finest_level: Array) -> Array:
    """Return the plane at each of `points` through those of the adjacent 1 m cells, and then their total weight.

    `cell_rows` is the raster of indices into `points`, with -1 for an empty cell.
    """
    planes, moments = np.empty((len(points), 4)), np.empty(MOMENT_COUNT)
    for index in range(len(points)):
        x, y, z = points[index, 0], points[index, 1], points[index, 2]
        i, j = int(x), int(y)
        scale = PARENT_WEIGHT / max(finest_level[i >> 1, j >> 1, 0], 1e-9)
        for k in range(MOMENT_COUNT):
            moments[k] = scale * finest_level[i >> 1, j >> 1, k]
        for a in range(max(i - 1, 0), min(i + 2, cell_rows.shape[0])):
            for b in range(max(j - 1, 0), min(j + 2, cell_rows.shape[1])):
                row = cell_rows[a, b]
                if row >= 0:
                    _add_point(moments, points[row, 0], points[row, 1], points[row, 2], weights[row])
        _solve_plane(moments, x, y, z, planes[index])
        planes[index, 3] = moments[0]
    return planes
