"""Height above a surface interpolated from ground points.

The surface is a pyramid of grids, refined from the coarsest. Each node fits a plane to the ground points of its four
cells, with the coarser level's plane as a prior. A gap under a building is therefore bridged by the levels whose cells
span it, and a uniform slope is exact. Cells are aligned with the origin, so tiling does not change heights.
"""

import numpy as np

from pointserve.cloud import Array
from pointserve.runtime.jit import jit

MAX_EXTENT_M = 1024.0  # of one pyramid, which bounds its memory; a wider cloud is split
SPLIT_MARGIN_M = 128.0
MAX_CELLS_PER_POINT = 64  # a sparser cloud gets cells larger than 1 m
SLOPE_PRIOR_SPREAD = 0.3  # in cells; ground points with a smaller standard deviation mostly keep the coarser slope
MOMENT_COUNT = 9  # weight, x, y, z, xx, xy, yy, xz, yz


def compute_height_above_ground(xyz: Array, is_ground: Array) -> Array:
    """Return each point's float32 height: 0 for a ground point, and NaN if there is no ground to interpolate.

    `xyz` is finite and in metres, with z up.
    """
    if not is_ground.any():
        return np.full(len(xyz), np.nan, np.float32)
    xyz, is_ground = np.require(xyz, float, ["C", "A", "W"]), np.require(is_ground, bool, ["C", "A", "W"])
    low, high = _compute_xy_bounds(xyz)
    axis = int(np.argmax(high - low))
    if high[axis] - low[axis] > MAX_EXTENT_M:
        return _compute_heights_in_halves(xyz, is_ground, xyz[:, axis], low[axis] / 2 + high[axis] / 2)
    cell_m = 1.0
    while np.prod(high - low) > MAX_CELLS_PER_POINT * len(xyz) * cell_m**2:
        cell_m *= 2
    # Coordinates are in cells from `origin`, which is a node of every level.
    origin = low // MAX_EXTENT_M * MAX_EXTENT_M
    first, last = (np.floor((bound - origin) / cell_m).astype(np.int64) for bound in (low, high))
    levels = [_accumulate_moments(xyz, is_ground, origin, cell_m, first, last)]
    while cell_m * 2 ** len(levels) <= MAX_EXTENT_M:
        levels.append(_downsample_moments(levels[-1], first >> len(levels) - 1))
    planes = _fit_overall_plane(levels[-1].sum(axis=(0, 1)), 2.0 ** len(levels))
    for level in reversed(range(len(levels))):
        planes = _refine_planes(planes, levels.pop(), first >> level, 2.0**level)
    return _subtract_surface(xyz, is_ground, origin, cell_m, first, planes)


def _compute_heights_in_halves(xyz: Array, is_ground: Array, coordinates: Array, middle: float) -> Array:
    heights = np.empty(len(xyz), np.float32)
    offsets = coordinates - middle
    if not (offsets.min() < -SPLIT_MARGIN_M and offsets.max() > SPLIT_MARGIN_M):  # `middle` was rounded to a bound
        return np.full(len(xyz), np.nan, np.float32)
    for distances in (offsets, -offsets):
        indices = np.flatnonzero(distances <= SPLIT_MARGIN_M)
        is_inside = distances[indices] <= 0
        heights[indices[is_inside]] = compute_height_above_ground(xyz[indices], is_ground[indices])[is_inside]
    return heights


def _fit_overall_plane(moments: Array, node_spacing: float) -> Array:
    """Return 2×2 nodes (z, x slope, y slope) of the plane through all ground points: the coarsest level's prior."""
    x, y, z, xx, xy, yy, xz, yz = moments[1:] / moments[0]
    covariance = np.array([[xx - x * x, xy - x * y], [xy - x * y, yy - y * y]]) + 0.01 * np.eye(2)
    slope = np.linalg.solve(covariance, [xz - x * z, yz - y * z])
    offsets = np.moveaxis(np.indices((2, 2)), 0, -1) * node_spacing - (x, y)
    return np.dstack([z + offsets @ slope, np.broadcast_to(slope, (2, 2, 2))])


@jit
def _compute_xy_bounds(xyz: Array) -> tuple[Array, Array]:
    low_x, low_y, high_x, high_y = xyz[0, 0], xyz[0, 1], xyz[0, 0], xyz[0, 1]
    for i in range(len(xyz)):
        low_x, high_x = min(low_x, xyz[i, 0]), max(high_x, xyz[i, 0])
        low_y, high_y = min(low_y, xyz[i, 1]), max(high_y, xyz[i, 1])
    return np.array([low_x, low_y]), np.array([high_x, high_y])


@jit
def _accumulate_moments(xyz: Array, is_ground: Array, origin: Array, cell_m: float, first: Array, last: Array) -> Array:
    """Return the moments of the ground points in each cell from `first` to `last`."""
    moments = np.zeros((last[0] - first[0] + 1, last[1] - first[1] + 1, MOMENT_COUNT))
    for i in range(len(xyz)):
        if is_ground[i]:
            x, y, z = (xyz[i, 0] - origin[0]) / cell_m, (xyz[i, 1] - origin[1]) / cell_m, xyz[i, 2]
            row, column = int(x) - first[0], int(y) - first[1]
            terms = (1.0, x, y, z, x * x, x * y, y * y, x * z, y * z)
            for k in range(MOMENT_COUNT):
                moments[row, column, k] += terms[k]
    return moments


@jit
def _downsample_moments(moments: Array, first: Array) -> Array:
    """Sum 2×2 cells. Each weighs at most 1, so that a dense patch does not outweigh a large area."""
    row_shift, column_shift = first[0] & 1, first[1] & 1
    row_count, column_count = moments.shape[:2]
    coarse = np.zeros(((row_count + row_shift + 1) // 2, (column_count + column_shift + 1) // 2, MOMENT_COUNT))
    for row in range(row_count):
        for column in range(column_count):
            if moments[row, column, 0] > 0:
                weight = 0.25 / max(moments[row, column, 0], 1.0)
                for k in range(MOMENT_COUNT):
                    coarse[(row + row_shift) // 2, (column + column_shift) // 2, k] += weight * moments[row, column, k]
    return coarse


@jit
def _refine_planes(coarse: Array, moments: Array, first: Array, spacing: float) -> Array:
    """Return (z, x slope, y slope) at the corners of the cells of `moments`, given those of the next coarser level."""
    row_count, column_count = moments.shape[:2]
    planes, ridge = np.empty((row_count + 1, column_count + 1, 3)), (SLOPE_PRIOR_SPREAD * spacing) ** 2
    for row in range(row_count + 1):
        r0, r1 = (row + (first[0] & 1)) // 2, (row + (first[0] & 1) + 1) // 2
        for column in range(column_count + 1):
            c0, c1 = (column + (first[1] & 1)) // 2, (column + (first[1] & 1) + 1) // 2
            for k in range(3):
                total = coarse[r0, c0, k] + coarse[r0, c1, k] + coarse[r1, c0, k] + coarse[r1, c1, k]
                planes[row, column, k] = total / 4
            weight = x = y = z = xx = xy = yy = xz = yz = 0.0
            for i in range(max(row - 1, 0), min(row + 1, row_count)):
                for j in range(max(column - 1, 0), min(column + 1, column_count)):
                    weight += moments[i, j, 0]
                    x, y, z = x + moments[i, j, 1], y + moments[i, j, 2], z + moments[i, j, 3]
                    xx, xy, yy = xx + moments[i, j, 4], xy + moments[i, j, 5], yy + moments[i, j, 6]
                    xz, yz = xz + moments[i, j, 7], yz + moments[i, j, 8]
            if weight == 0:
                continue
            scale = 1 / weight
            x, y, z = x * scale, y * scale, z * scale
            xx, xy, yy = xx * scale - x * x + ridge, xy * scale - x * y, yy * scale - y * y + ridge
            xz = xz * scale - x * z + ridge * planes[row, column, 1]
            yz = yz * scale - y * z + ridge * planes[row, column, 2]
            scale = 1 / (xx * yy - xy * xy)
            x_slope, y_slope = (yy * xz - xy * yz) * scale, (xx * yz - xy * xz) * scale
            dx, dy = (first[0] + row) * spacing - x, (first[1] + column) * spacing - y
            # The fit's weight falls to 0 as the points' centroid nears the edge of the four cells.
            blend = 1 - max(dx * dx, dy * dy) / spacing**2
            fitted = (z + x_slope * dx + y_slope * dy, x_slope, y_slope)
            for k in range(3):
                planes[row, column, k] += blend * (fitted[k] - planes[row, column, k])
    return planes


@jit
def _subtract_surface(xyz: Array, is_ground: Array, origin: Array, cell_m: float, first: Array, planes: Array) -> Array:
    heights = np.zeros(len(xyz), np.float32)
    for i in range(len(xyz)):
        if not is_ground[i]:
            x, y = (xyz[i, 0] - origin[0]) / cell_m, (xyz[i, 1] - origin[1]) / cell_m
            row, column, u, v = int(x) - first[0], int(y) - first[1], x - int(x), y - int(y)
            near = (1 - v) * planes[row, column, 0] + v * planes[row, column + 1, 0]
            far = (1 - v) * planes[row + 1, column, 0] + v * planes[row + 1, column + 1, 0]
            heights[i] = xyz[i, 2] - ((1 - u) * near + u * far)
    return heights
