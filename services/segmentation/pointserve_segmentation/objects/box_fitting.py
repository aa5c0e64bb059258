"""Fits a gravity-aligned box to each object.

A sensor sees at most two sides of a vehicle, and the rectangle of least area around such an L is often diagonal to it.
The yaw is therefore the one whose sides lie closest to the points, as in Zhang et al.'s L-shape fitting.
"""

import numpy as np

from pointserve.cloud import Array
from pointserve.runtime.jit import jit

YAW_COUNT = 64  # per quarter turn
CLOSENESS_SCALE_M = 0.1  # a cell at this distance from the nearest side has half the weight of one on it
_YAWS = np.arange(YAW_COUNT) * np.pi / (2 * YAW_COUNT)
_COSINES, _SINES = np.cos(_YAWS).astype(np.float32), np.sin(_YAWS).astype(np.float32)


@jit
def fit_boxes(
    xyz: Array, object_ids: Array, cell_xy: Array, cell_weights: Array, cell_object_ids: Array, object_count: int
) -> tuple[Array, Array, Array]:
    """Return the fields of `GravityAlignedBox`, with one row per object. The cells set the yaw, and `xyz` the size."""
    directions = _estimate_directions(cell_xy, cell_weights, cell_object_ids, object_count)
    low, high = np.full((object_count, 3), np.inf), np.full((object_count, 3), -np.inf)
    for point in range(len(xyz)):
        i, x, y = object_ids[point], xyz[point, 0], xyz[point, 1]
        cos, sin = directions[i, 0], directions[i, 1]
        for axis, value in enumerate((x * cos + y * sin, y * cos - x * sin, np.float64(xyz[point, 2]))):
            low[i, axis], high[i, axis] = min(low[i, axis], value), max(high[i, axis], value)
    centres, sizes, axes = (low + high) / 2, high - low, np.zeros((object_count, 3, 3))
    for i in range(object_count):
        cos, sin, along, across = directions[i, 0], directions[i, 1], centres[i, 0], centres[i, 1]
        centres[i, 0], centres[i, 1] = along * cos - across * sin, along * sin + across * cos
        if sizes[i, 1] > sizes[i, 0]:
            sizes[i, 0], sizes[i, 1], cos, sin = sizes[i, 1], sizes[i, 0], -sin, cos
        axes[i, 0, 0], axes[i, 0, 1], axes[i, 1, 0], axes[i, 1, 1], axes[i, 2, 2] = cos, sin, -sin, cos, 1
    return centres, sizes, axes


@jit
def _estimate_directions(xy: Array, weights: Array, object_ids: Array, object_count: int) -> Array:
    """Return the cosine and sine of each object's yaw, modulo a quarter turn."""
    bounds = np.full((object_count, 4, YAW_COUNT), -np.inf, np.float32)  # along, -along, across, -across
    for cell in range(len(xy)):
        x, y, sides = xy[cell, 0], xy[cell, 1], bounds[object_ids[cell]]
        for i in range(YAW_COUNT):
            along, across = x * _COSINES[i] + y * _SINES[i], y * _COSINES[i] - x * _SINES[i]
            sides[0, i], sides[1, i] = max(sides[0, i], along), max(sides[1, i], -along)
            sides[2, i], sides[3, i] = max(sides[2, i], across), max(sides[3, i], -across)
    closeness = np.zeros((object_count, YAW_COUNT), np.float32)
    for cell in range(len(xy)):
        x, y, weight = xy[cell, 0], xy[cell, 1], weights[cell]
        sides, sums = bounds[object_ids[cell]], closeness[object_ids[cell]]
        for i in range(YAW_COUNT):
            along, across = x * _COSINES[i] + y * _SINES[i], y * _COSINES[i] - x * _SINES[i]
            distance = min(sides[0, i] - along, sides[1, i] + along, sides[2, i] - across, sides[3, i] + across)
            sums[i] += weight / (distance + np.float32(CLOSENESS_SCALE_M))
    directions = np.empty((object_count, 2))
    for i in range(object_count):
        yaw = _YAWS[closeness[i].argmax()]
        directions[i, 0], directions[i, 1] = np.cos(yaw), np.sin(yaw)
    return directions
