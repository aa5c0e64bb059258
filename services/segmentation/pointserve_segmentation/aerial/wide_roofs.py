"""Finds the middle of a roof that is wider than the network's context, which the network labels as ground.

Adjacent cells whose lowest points have similar heights form a surface. A surface is a roof if, nearly everywhere that
it steps down, the network found a building and the step is a wall's height.
"""

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from pointserve.cloud import Array
from pointserve.runtime.jit import jit
from pointserve_segmentation.aerial.blocks import CellIndex

MAX_SURFACE_STEP_M, MIN_WALL_HEIGHT_M = 1.2, 2.5  # between adjacent cells
MIN_WALL_COUNT, MIN_WALL_FRACTION = 8, 0.9  # of a surface's downward steps
MIN_BUILDING_FRACTION = 0.9  # of the points of the cell above a wall
MAX_OBJECT_FRACTION = 0.1  # of a roof's points that are neither ground nor building


def find_wide_roof_points(
    index: CellIndex, labels: Array, ground_label: int, building_label: int, noise_label: int
) -> Array:
    """Return the indices of the points that have `ground_label` and are on a roof. The label -1 is ignored."""
    lows, counts = _summarize_cells(index.xyz, index.cell_indices, labels, len(index.counts), noise_label)
    totals = counts.sum(axis=1)
    upper, lower = _find_adjacent_cells(index.coordinates, np.flatnonzero(totals))
    steps = lows[upper] - lows[lower]
    is_level, is_down = np.abs(steps) <= MAX_SURFACE_STEP_M, steps > MAX_SURFACE_STEP_M
    graph = coo_array((is_level[is_level], (upper[is_level], lower[is_level])), shape=(len(lows), len(lows)))
    surface_count, surfaces = connected_components(graph, directed=False)

    def sum_by_surface(cells: Array | slice, values: Array) -> Array:
        return np.bincount(surfaces[cells], values, surface_count)

    is_wall = (steps > MIN_WALL_HEIGHT_M) & (surfaces[upper] != surfaces[lower])
    is_wall &= (counts[:, building_label] >= MIN_BUILDING_FRACTION * totals)[upper]
    min_wall_counts = np.maximum(MIN_WALL_FRACTION * sum_by_surface(upper, is_down), MIN_WALL_COUNT)
    excess_objects = (1 - MAX_OBJECT_FRACTION) * totals - counts[:, ground_label] - counts[:, building_label]
    is_roof = (sum_by_surface(upper, is_wall) >= min_wall_counts) & (sum_by_surface(slice(None), excess_objects) <= 0)
    cells = np.flatnonzero(is_roof[surfaces] & (counts[:, ground_label] > 0))
    indices = index.get_point_indices(cells) if len(cells) else cells
    return np.asarray(indices[labels[indices] == ground_label])


def _find_adjacent_cells(coordinates: Array, cells: Array) -> tuple[Array, Array]:
    """Return the pairs of `cells` that share a side, in both orders. `coordinates` are sorted by x, then y."""
    keys, firsts, seconds = coordinates[cells] @ [1 << 32, 1], [], []
    for offset in (1, 1 << 32):
        positions = np.searchsorted(keys, keys + offset).clip(max=len(keys) - 1)
        is_adjacent = keys[positions] == keys + offset
        firsts.append(cells[is_adjacent])
        seconds.append(cells[positions[is_adjacent]])
    return np.concatenate(firsts + seconds), np.concatenate(seconds + firsts)


@jit
def _summarize_cells(
    xyz: Array, cell_indices: Array, labels: Array, cell_count: int, noise_label: int
) -> tuple[Array, Array]:
    """Return each cell's lowest z and its point count by label, without noise, whose label is the last."""
    lows, counts = np.full(cell_count, np.inf), np.zeros((cell_count, noise_label), np.int64)
    for index in range(len(labels)):
        if 0 <= labels[index] < noise_label:
            cell = cell_indices[index]
            lows[cell] = min(lows[cell], xyz[index, 2])
            counts[cell, labels[index]] += 1
    return lows, counts
