"""Filters on rasters of the lowest point in each 1 m cell. An empty cell holds infinity."""

import numpy as np

from pointserve.cloud import Array
from pointserve.runtime.jit import jit
from pointserve_segmentation.aerial.config import TERRAIN_CONTEXT_M

PIT_TOLERANCE_M, PIT_TOLERANCE_SLOPE = 0.4, 0.12  # a cell within this height of another supports it
MIN_SUPPORT_COUNT, MAX_LOWER_COUNT, MIN_HIGHER_COUNT = 3, 14, 8
PIT_CELL_COUNT, MAX_PIT_RADIUS = 100, 10  # the search stops after this many occupied cells, or at this radius
DROP_CELL_SIZE, MIN_STEP_M, STEP_SLOPE = 3, 1.1, 0.3
_DIRECTIONS = ((1, 0), (1, 1), (0, 1), (-1, 1))


@jit
def find_cell_extremes(xyz: Array, is_excluded: Array, lowest_indices: Array, low: Array, high: Array) -> None:
    """Fill in each cell's lowest point and its height range. Ties are broken by position, not by point order."""
    lowest_indices[:], low[:], high[:] = -1, np.inf, -np.inf
    for index in range(len(xyz)):
        if not is_excluded[index]:
            x, y, z = xyz[index, 0], xyz[index, 1], xyz[index, 2]
            i, j = int(x), int(y)
            high[i, j], other = max(high[i, j], z), lowest_indices[i, j]
            if z < low[i, j] or (z == low[i, j] and (x, y) < (xyz[other, 0], xyz[other, 1])):
                lowest_indices[i, j], low[i, j] = index, z


@jit
def mark_pit_points(xyz: Array, low: Array, is_pit: Array) -> int:
    """Set `is_pit` for the lowest points of each cell that is far below its surroundings. Return the cell count."""
    limits, pit_count = np.full(low.shape, -np.inf, np.float32), 0
    for i in range(low.shape[0]):
        for j in range(low.shape[1]):
            if low[i, j] < np.inf and _is_pit(low, i, j):
                limits[i, j] = low[i, j] + PIT_TOLERANCE_M
                pit_count += 1
    for index in range(len(xyz) if pit_count else 0):
        is_pit[index] |= xyz[index, 2] <= limits[int(xyz[index, 0]), int(xyz[index, 1])]
    return pit_count


@jit
def _is_pit(low: Array, i: int, j: int) -> bool:
    support_count = lower_count = higher_count = 0
    for radius in range(1, MAX_PIT_RADIUS + 1):
        tolerance = PIT_TOLERANCE_M + PIT_TOLERANCE_SLOPE * radius
        for a in range(max(i - radius, 0), min(i + radius + 1, low.shape[0])):
            for b in range(j - radius, j + radius + 1, 1 if abs(a - i) == radius else 2 * radius):
                if 0 <= b < low.shape[1] and low[a, b] < np.inf:
                    difference = low[a, b] - low[i, j]
                    support_count += abs(difference) <= tolerance
                    lower_count += difference < -tolerance
                    higher_count += difference > tolerance
        if support_count >= MIN_SUPPORT_COUNT or lower_count > MAX_LOWER_COUNT:
            return False
        if higher_count + lower_count >= PIT_CELL_COUNT:
            break
    return higher_count >= MIN_HIGHER_COUNT * max(lower_count, 1)


def erode_raster(raster: Array, radius: int, initial_radius: int = 0) -> Array:
    """Return the minimum over a square of `radius` cells. `raster` is already eroded by `initial_radius`."""
    while initial_radius < radius:
        shift = min(max(initial_radius, 1), radius - initial_radius)
        for _ in range(2):
            eroded = raster.copy(order="K")
            np.minimum(eroded[shift:], raster[:-shift], out=eroded[shift:])
            np.minimum(eroded[:-shift], raster[shift:], out=eroded[:-shift])
            raster = eroded.T
        initial_radius += shift
    return raster


@jit
def compute_drops(low: Array) -> Array:
    """Return, for each block of `DROP_CELL_SIZE` cells, how far the surface steps down along eight directions.

    Gradual slopes do not count, so a wide roof has a drop and a hilltop has none. The channels are the mean of
    drop / (drop + 3 m), the largest drop in metres that two opposite directions share, and the largest drop.
    """
    blocks = np.full((-(-low.shape[0] // DROP_CELL_SIZE), -(-low.shape[1] // DROP_CELL_SIZE)), np.inf, np.float32)
    for i in range(low.shape[0]):
        for j in range(low.shape[1]):
            a, b = i // DROP_CELL_SIZE, j // DROP_CELL_SIZE
            blocks[a, b] = min(blocks[a, b], low[i, j])
    drops = np.zeros((blocks.shape[0], blocks.shape[1], 3), np.float32)
    for i in range(blocks.shape[0]):
        for j in range(blocks.shape[1]):
            if blocks[i, j] < np.inf:
                for di, dj in _DIRECTIONS:
                    forward, backward = _measure_drop(blocks, i, j, di, dj), _measure_drop(blocks, i, j, -di, -dj)
                    drops[i, j, 0] += (forward / (forward + 3) + backward / (backward + 3)) / 8
                    drops[i, j, 1] = max(drops[i, j, 1], min(forward, backward))
                    drops[i, j, 2] = max(drops[i, j, 2], forward, backward)
    return drops


@jit
def _measure_drop(blocks: Array, i: int, j: int, di: int, dj: int) -> float:
    stride_m = DROP_CELL_SIZE * (1.414 if di and dj else 1.0)
    previous, total, drop, threshold = blocks[i, j], 0.0, 0.0, MIN_STEP_M
    for _ in range(int(TERRAIN_CONTEXT_M / stride_m)):
        i, j, threshold = i + di, j + dj, threshold + STEP_SLOPE * stride_m
        if not (0 <= i < blocks.shape[0] and 0 <= j < blocks.shape[1]):
            break
        if blocks[i, j] < np.inf:
            if abs(previous - blocks[i, j]) > threshold:
                total += previous - blocks[i, j]
                drop = max(drop, total)
            previous, threshold = blocks[i, j], MIN_STEP_M
    return drop
