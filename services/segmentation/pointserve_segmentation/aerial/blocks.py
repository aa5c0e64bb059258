"""Splits a cloud into blocks of bounded size, each with a margin for the network and a wider one for the terrain."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from pointserve.cloud import Array
from pointserve.geometry.voxel_grid import group_indices, pillarize, voxelize
from pointserve.runtime.jit import jit
from pointserve_segmentation.aerial.config import CELL_SIZE_M, GRID_PERIOD_M, POINTS_PER_M2_OF_AREA, TERRAIN_CONTEXT_M

NETWORK_MARGIN_CELLS, TERRAIN_MARGIN_CELLS = 1, TERRAIN_CONTEXT_M // CELL_SIZE_M
MAX_BLOCK_CELLS = 44  # along each side of a core
MAX_DENSITY, THINNING_VOXEL_M = 150, 0.2  # a cell with more points per square metre than any in training is thinned
# LAS coordinates are round numbers. This moves them off the cell boundaries, where rounding would decide the cell.
BOUNDARY_OFFSET_M = 4e-4


class Block(NamedTuple):
    """`indices` lists the points of the core, then of the network's margin, then of the terrain's."""

    indices: Array
    core_count: int
    network_count: int  # including the core
    origin: Array  # (3,), a multiple of `GRID_PERIOD_M`, below the x and y of every point


class CellIndex:
    """The points of each square cell of `CELL_SIZE_M`."""

    def __init__(self, xyz: Array, centre: Array) -> None:
        self.xyz, self.origin = xyz, centre // GRID_PERIOD_M * GRID_PERIOD_M
        grid = pillarize(select_local_points(xyz, np.arange(len(xyz), dtype=np.int32), self.origin), CELL_SIZE_M)
        self.coordinates = grid.get_coordinates()[:, :2]
        self.order, self.starts = group_indices(grid.inverse_indices, len(grid))
        self.counts, self.cell_indices = np.diff(self.starts), grid.inverse_indices

    def get_point_indices(self, cells: Array) -> Array:
        return np.concatenate([self.order[self.starts[cell] : self.starts[cell + 1]] for cell in cells])

    def split_into_blocks(self, max_size: int, targets: Array | None = None) -> Iterator[Block]:
        """Halve the cloud until each part's point count, with `POINTS_PER_M2_OF_AREA`, is at most `max_size`.

        With `targets`, a mask or indices, the cores need cover only the cells that hold one of those points.
        """
        cells = core = np.arange(len(self.counts))
        if targets is not None:
            core = np.flatnonzero(np.bincount(self.cell_indices[targets]))
        pending = [(core, cells)] if len(core) else []
        sizes = self.counts + POINTS_PER_M2_OF_AREA * CELL_SIZE_M**2
        while pending:
            core, context = pending.pop()
            low, high = self.coordinates[core].min(axis=0), self.coordinates[core].max(axis=0)
            distances = np.maximum(low - self.coordinates[context], self.coordinates[context] - high).max(axis=1)
            context, distances = (values[distances <= TERRAIN_MARGIN_CELLS] for values in (context, distances))
            is_network = distances <= NETWORK_MARGIN_CELLS
            axis = int(np.argmax(high - low))
            part_count = max(
                -(-sizes[context[is_network]].sum() // max_size), (high - low)[axis] // MAX_BLOCK_CELLS + 1
            )
            if part_count > 1 and len(core) > 1:
                split = low[axis] + max(((high - low)[axis] + 1) * (part_count // 2) // part_count, 1)
                is_first = self.coordinates[core, axis] < split
                pending += [(core[~is_first], context), (core[is_first], context)]
                continue
            indices = self.get_point_indices(context[np.argsort(distances.clip(min=0), kind="stable")])
            # One cell lower, since float32 may have rounded a distant point into the next cell.
            corner = np.append((self.coordinates[context].min(axis=0) - 1) * CELL_SIZE_M, 0)
            origin = self.origin + corner // GRID_PERIOD_M * GRID_PERIOD_M
            core_count, network_count = (int(self.counts[context[mask]].sum()) for mask in (distances <= 0, is_network))
            yield Block(indices, core_count, network_count, origin)


def thin_dense_cells(index: CellIndex, return_types: Array) -> tuple[Array, Array, Array] | None:
    """Replace the points of each cell over `MAX_DENSITY` by voxel centroids, or return None if there is no such cell.

    Return the new points, their return types, and the new index of each original point.
    """
    dense_cells = np.flatnonzero(index.counts > MAX_DENSITY * CELL_SIZE_M**2)
    if not len(dense_cells):
        return None
    parts, is_kept, new_indices = [], np.ones(len(index.xyz), bool), np.empty(len(index.xyz), np.int32)
    point_count = 0
    for cell in dense_cells:
        indices = index.get_point_indices(np.array([cell]))
        origin = index.origin + np.append(index.coordinates[cell] * CELL_SIZE_M, 0)
        points = select_local_points(index.xyz, indices, origin)
        voxels = voxelize(points, THINNING_VOXEL_M)
        types = np.zeros(len(voxels), np.uint8)
        np.maximum.at(types, voxels.inverse_indices, return_types[indices])
        parts.append((voxels.compute_means(points) + origin, types))
        is_kept[indices], new_indices[indices] = False, voxels.inverse_indices + point_count
        point_count += len(voxels)
    new_indices[is_kept] = point_count + np.arange(np.count_nonzero(is_kept))
    xyz, return_types = map(np.concatenate, zip(*parts, (index.xyz[is_kept], return_types[is_kept]), strict=True))
    return xyz, return_types, new_indices


@jit
def select_local_points(xyz: Array, indices: Array, origin: Array) -> Array:
    """Return `xyz[indices] - origin` as float32."""
    points = np.empty((len(indices), 3), np.float32)
    for row in range(len(indices)):
        for axis in range(3):
            points[row, axis] = xyz[indices[row], axis] - origin[axis] + BOUNDARY_OFFSET_M
    return points
