"""Splitting a cloud into overlapping tiles in x and y, in time linear in its point count."""

from collections.abc import Callable, Iterator
from itertools import product
from typing import NamedTuple

import numpy as np

from pointserve.cloud import Array
from pointserve.geometry.transforms import compute_bounds, transform_points
from pointserve.geometry.voxel_grid import group_indices, voxelize


class Tile(NamedTuple):
    indices: Array  # of the points in the tile's core and its margin, ascending
    core_mask: Array  # over `indices`. Every point is in exactly one tile's core
    centre: Array  # of the core, at z = 0


def split_into_tiles(
    xyz: Array, max_size: float, margin: float, check_cancelled: Callable[[], object] = bool
) -> Iterator[Tile]:
    """Yield equal tiles whose cores are at most `max_size` wide. `margin` must be under `max_size / 2`.

    `check_cancelled` is called between passes over the points, and may raise.
    """
    low, high = (corner.astype(float) * [1, 1, 0] for corner in compute_bounds(xyz))
    extent = (high - low)[:2] + 1e-3 * max_size
    width, depth = tile_size = extent / np.ceil(extent / max_size)
    if extent.max() <= max_size:
        centre = low + np.array([width / 2, depth / 2, 0])
        yield Tile(np.arange(len(xyz), dtype=np.int32), np.ones(len(xyz), bool), centre.astype(np.float32))
        return
    offsets = transform_points(xyz, np.eye(3), low)
    check_cancelled()
    grid = voxelize(offsets, (width, depth, np.inf))
    del offsets
    check_cancelled()
    order, starts = group_indices(grid.inverse_indices, len(grid))
    core_indices = dict(
        zip(map(tuple, grid.get_coordinates()[:, :2].tolist()), np.split(order, starts[1:-1]), strict=True)
    )
    for tile_index, (i, j) in enumerate(core_indices):
        centre = low + np.array([(i + 0.5) * width, (j + 0.5) * depth, 0])
        index_chunks = [core_indices[i, j]]
        for neighbour in core_indices.keys() & set(product((i - 1, i, i + 1), (j - 1, j, j + 1))) - {(i, j)}:
            check_cancelled()
            neighbour_indices = core_indices[neighbour]
            x, y = (
                np.abs(xyz[neighbour_indices, axis] - centre[axis]) <= tile_size[axis] / 2 + margin for axis in range(2)
            )
            index_chunks.append(neighbour_indices[x & y])
        indices = np.sort(np.concatenate(index_chunks))
        yield Tile(indices, grid.inverse_indices[indices] == tile_index, centre.astype(np.float32))
