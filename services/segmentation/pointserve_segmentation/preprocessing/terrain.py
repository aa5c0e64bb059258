"""Estimates a map's terrain model: its ground surface without roofs and canopy. Points have z up.

The cells of a minimum-height raster form connected regions wherever there is no height step between them. A region
that mostly steps down to its neighbours is a roof or canopy. Slopes and embankments have no steps, so they are ground.
"""

from typing import NamedTuple

import numpy as np
from numba import float32, float64
from scipy import ndimage

from pointserve.cloud import Array
from pointserve.runtime.jit import jit_with_signatures, make_strided_array_type

CELL_SIZE_M = 2.0
MAX_STEP_M = 1.6  # between adjacent cells of one region: a slope of 39°
MIN_REGION_CELLS = 8  # a smaller region is noise below the ground, or too small to classify
MAX_DOWNWARD_FRACTION = 0.3  # of the steps from a ground region to other regions
SMOOTHING_STD_CELLS = 1.0


class Terrain(NamedTuple):
    heights: Array  # of the ground at each cell's centre
    corner: Array  # the minimum x and y of the raster

    def interpolate_heights(self, xyz: Array) -> Array:
        coordinates = [(xyz[:, axis] - self.corner[axis]) / CELL_SIZE_M - 0.5 for axis in range(2)]
        heights: Array = ndimage.map_coordinates(self.heights, coordinates, order=1, mode="nearest")
        return heights


@jit_with_signatures((make_strided_array_type(float32, 2), float64[::1], float32[:, ::1]))
def rasterize_min_height(xyz: Array, corner: Array, min_heights: Array) -> None:
    """Update `min_heights`, a raster that starts at `corner`, with the minimum z of `xyz` in each cell."""
    for row in range(len(xyz)):
        i, j = (xyz[row, 0] - corner[0]) / CELL_SIZE_M, (xyz[row, 1] - corner[1]) / CELL_SIZE_M
        if 0 <= i < min_heights.shape[0] and 0 <= j < min_heights.shape[1]:
            min_heights[int(i), int(j)] = min(min_heights[int(i), int(j)], xyz[row, 2])


def estimate_terrain(min_heights: Array, corner: Array) -> Terrain:
    """Estimate the terrain from `min_heights`, which is infinite in empty cells and has at least one finite cell."""
    is_occupied = np.isfinite(min_heights)
    heights = _fill_from_nearest(min_heights, is_occupied)
    x_steps, y_steps = np.diff(heights, axis=0), np.diff(heights, axis=1)
    # Cells are at the even indices, and the links between them at the odd ones.
    links = np.zeros((2 * heights.shape[0] - 1, 2 * heights.shape[1] - 1), bool)
    links[::2, ::2], links[1::2, ::2], links[::2, 1::2] = True, abs(x_steps) < MAX_STEP_M, abs(y_steps) < MAX_STEP_M
    regions = ndimage.label(links)[0][::2, ::2]
    region_sizes = np.bincount(regions[is_occupied], minlength=regions.max() + 1)
    first = np.concatenate([regions[:-1].ravel(), regions[:, :-1].ravel()])
    second = np.concatenate([regions[1:].ravel(), regions[:, 1:].ravel()])
    is_rising = np.concatenate([x_steps.ravel(), y_steps.ravel()]) > 0
    upper, lower = np.where(is_rising, second, first), np.where(is_rising, first, second)
    is_step = (upper != lower) & (region_sizes[lower] >= MIN_REGION_CELLS)
    downward_counts, upward_counts = (
        np.bincount(side[is_step], minlength=len(region_sizes)) for side in (upper, lower)
    )
    is_ground = (region_sizes >= MIN_REGION_CELLS) & (
        downward_counts <= MAX_DOWNWARD_FRACTION * (downward_counts + upward_counts)
    )
    if not is_ground.any():
        is_ground[region_sizes.argmax()] = True
    ground = _fill_from_nearest(min_heights, is_occupied & is_ground[regions])
    return Terrain(ndimage.gaussian_filter(ground, SMOOTHING_STD_CELLS, mode="nearest"), corner)


def _fill_from_nearest(values: Array, is_known: Array) -> Array:
    i, j = ndimage.distance_transform_edt(~is_known, return_distances=False, return_indices=True)
    filled: Array = values[i, j]
    return filled
