"""A morphological ground filter, whose surfaces and intermediate rasters are inputs of the network."""

from typing import NamedTuple

import numpy as np

from pointserve.cloud import Array
from pointserve_segmentation.aerial import rasters, surface
from pointserve_segmentation.aerial.config import TERRAIN_CONTEXT_M

PIT_PASS_COUNT = 3  # removing a pit can expose another in its cell, or remove another's support
OPENING_RADII, MIN_WIDE_RADIUS = (1, 2, 4, 8, 16, 32), 16
OBJECT_HEIGHT_M, OBJECT_SLOPE = 0.2, 0.2  # an opening that lowers a cell by more than this has removed an object
WIDE_OBJECT_HEIGHT_M, MIN_WIDE_OBJECT_DROP = 2.0, 0.15  # a wide opening also lowers hilltops, which have no drop
RESIDUAL_SCALE_M, MAX_RESIDUAL_M = 0.2, 0.3


class Terrain(NamedTuple):
    """float32 values for each occupied 1 m cell."""

    cell_rows: Array  # the raster of row indices into the other arrays; -1 for an empty cell
    anchors: Array  # (cells, 3): each cell's lowest point, at which its planes are given
    planes: Array  # (cells, 3, 3): the height and two slopes of the fine, coarse and unrefined ground surfaces
    # (cells, 8): the heights of the cell's lowest and highest points, of the openings of radius 1, 4, 16 and 32 m, and
    # of the minima within 4 m and `TERRAIN_CONTEXT_M`
    references: Array
    cell_features: Array  # (cells, 5): the ground's support and slope, and the three drops


def compute_terrain(xyz: Array) -> tuple[Terrain, Array]:
    """Filter float32 `xyz`, in metres with x and y from 0. Also return the mask of the pits that it excluded."""
    shape = int(xyz[:, 0].max()) + 1, int(xyz[:, 1].max()) + 1
    is_pit, lowest_indices = np.zeros(len(xyz), bool), np.empty(shape, np.int32)
    low, high = np.empty(shape, np.float32), np.empty(shape, np.float32)
    rasters.find_cell_extremes(xyz, is_pit, lowest_indices, low, high)
    cells = np.flatnonzero(lowest_indices >= 0)
    anchor_indices = lowest_indices.take(cells)
    for _ in range(PIT_PASS_COUNT):
        if not rasters.mark_pit_points(xyz, low, is_pit):
            break
        rasters.find_cell_extremes(xyz, is_pit, lowest_indices, low, high)
    has_surface = lowest_indices.take(cells) >= 0  # false if a cell has only pits
    anchors = xyz.take(np.where(has_surface, lowest_indices.take(cells), anchor_indices), axis=0).astype(float)
    cell_rows = np.full(shape, -1, np.int32)
    cell_rows.put(cells, np.arange(len(cells)))

    block_i, block_j = anchors[:, :2].T.astype(int) // rasters.DROP_CELL_SIZE
    drops = rasters.compute_drops(low)[block_i, block_j]
    minima, openings = _compute_openings(low, cells, anchors[:, 2])
    is_ground, previous = has_surface.copy(), anchors[:, 2]
    for radius, opening in openings.items():
        if radius < MIN_WIDE_RADIUS:
            is_ground &= previous - opening < OBJECT_HEIGHT_M + OBJECT_SLOPE * radius
        else:
            is_ground &= (previous - opening < WIDE_OBJECT_HEIGHT_M) | (drops[:, 0] < MIN_WIDE_OBJECT_DROP)
        previous = opening

    planes, support = _fit_ground_planes(anchors, is_ground, has_surface, cell_rows)
    highest = np.where(has_surface, high.take(cells), anchors[:, 2])
    references = [anchors[:, 2], highest, *(openings[radius] for radius in (1, 4, 16, 32)), *minima]
    slopes = np.hypot(planes[:, 1, 1], planes[:, 1, 2])
    cell_features = [support / (support + 3), slopes / (slopes + 0.5), drops[:, 0], *(drops / (drops + 4)).T[1:]]
    tables = (np.array(columns, np.float32).T.copy() for columns in (references, cell_features))
    return Terrain(cell_rows, anchors.astype(np.float32), planes, *tables), is_pit


def _compute_openings(low: Array, cells: Array, default_heights: Array) -> tuple[list[Array], dict[int, Array]]:
    """Return, at `cells`, the minima within 4 m and `TERRAIN_CONTEXT_M`, and the openings by radius."""

    def sample_cells(raster: Array) -> Array:
        values = raster.take(cells)
        return np.where(np.isfinite(values), values, default_heights)

    # Windows are centred only near points, so that a building on the border of the data is removed too.
    is_covered = rasters.erode_raster(low, 2) < np.inf
    eroded, previous_radius, minima, openings = low, 0, [], {}
    for radius in OPENING_RADII:
        eroded, previous_radius = rasters.erode_raster(eroded, radius, previous_radius), radius
        openings[radius] = sample_cells(-rasters.erode_raster(np.where(is_covered, -eroded, np.inf), radius))
        if radius == 4:
            minima.append(sample_cells(eroded))
    return [*minima, sample_cells(rasters.erode_raster(eroded, TERRAIN_CONTEXT_M, previous_radius))], openings


def _fit_ground_planes(anchors: Array, is_ground: Array, has_surface: Array, cell_rows: Array) -> tuple[Array, Array]:
    """Fit a surface, and refit it with less weight on the cells above it (Kraus and Pfeifer, 1998)."""
    pyramid = surface.build_moment_pyramid(anchors, is_ground.astype(float), cell_rows.shape)
    unrefined = surface.fit_coarse_planes(anchors, pyramid[0], 1)
    residuals = (anchors[:, 2] - unrefined[:, 0]).clip(min=0)
    is_used = is_ground | (has_surface & (residuals < MAX_RESIDUAL_M))
    weights = is_used / (1 + np.square(np.square(residuals / RESIDUAL_SCALE_M)))
    pyramid = surface.build_moment_pyramid(anchors, weights, cell_rows.shape)
    fine = surface.fit_fine_planes(anchors, weights, cell_rows, pyramid[0])
    planes = fine[:, :3], surface.fit_coarse_planes(anchors, pyramid[1], 2), unrefined
    return np.stack(planes, axis=1, dtype=np.float32), fine[:, 3]
