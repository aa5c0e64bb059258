"""Builds the kernel maps of a sparse U-Net from sorted voxel keys, so the cloud may have any extent.

Each level halves the resolution of the one before. Tables are int32, with -1 for an absent voxel:

    neighbours_L    (27, V)   as in `grid_spec`
    down_A_B        (8, Vb)   row 4a + 2b + c holds the level-A voxel at (2x + a, 2y + b, 2z + c)
    up_B_A          (8, Va)   each level-A voxel's parent, in the row where `down_A_B` has that voxel
"""

from functools import partial

import numpy as np

from pointserve.cloud import Array
from pointserve.geometry.voxel_grid import MAX_VOXEL_COORDINATE, X_KEY_STRIDE, Y_KEY_STRIDE, VoxelGrid, voxelize
from pointserve.runtime.compute_pool import ComputePool
from pointserve.runtime.jit import jit
from pointserve.sparse.grid_spec import STRIDED_KERNEL_VOLUME, SUBMANIFOLD_KERNEL_VOLUME


def build_unet_kernel_maps(
    voxels: VoxelGrid, level_count: int, extent: Array | None = None, pool: ComputePool | None = None
) -> dict[str, Array]:
    """Return the tables of `level_count` levels, of which `voxels` is level 0.

    If `extent` (level 0's shape in voxels) is given, halving rounds it down as spconv does, so the last layer of voxels
    along an odd axis has no parent.
    """
    pool, tables, neighbour_tables = pool or ComputePool(), dict[str, Array](), []
    for level in range(level_count):
        neighbour_tables.append(pool.submit_or_defer(partial(build_neighbour_table, voxels.keys)))
        if level + 1 < level_count:
            extent = None if extent is None else extent // 2
            voxels, tables[f"down_{level}_{level + 1}"], tables[f"up_{level + 1}_{level}"] = _halve_level(
                voxels.keys, extent
            )
    return tables | {f"neighbours_{level}": wait_for_table() for level, wait_for_table in enumerate(neighbour_tables)}


def _halve_level(keys: Array, parent_extent: Array | None) -> tuple[VoxelGrid, Array, Array]:
    """Return the parents of the voxels at `keys`, and the `down` and `up` tables."""
    limits = np.full(3, MAX_VOXEL_COORDINATE) if parent_extent is None else parent_extent.astype(np.int64)
    coordinates, rows = np.zeros((max(len(keys), 1), 3), np.float32), np.empty(len(keys), np.int32)
    row_count = _find_parent_coordinates(keys, limits, coordinates, rows)
    parents = voxelize(coordinates[: max(row_count, 1)], 1)  # no level may be empty
    down, up = (np.full((STRIDED_KERNEL_VOLUME, size), -1, np.int32) for size in (len(parents), len(keys)))
    _link_parents(keys, rows[:row_count], parents.inverse_indices, down, up)
    return parents, down, up


def build_neighbour_table(keys: Array) -> Array:
    """Return the (27, V) submanifold kernel map for the sorted `keys` of a `VoxelGrid`."""
    table = np.empty((SUBMANIFOLD_KERNEL_VOLUME, len(keys)), np.int32)
    _fill_neighbour_table(np.append(keys, np.iinfo(np.int64).max), table)
    return table


@jit
def _find_parent_coordinates(keys: Array, limits: Array, coordinates: Array, rows: Array) -> int:
    """Write the parent's coordinates and the row of each voxel whose parent is below `limits`. Returns the count."""
    row_count = 0
    for v in range(len(keys)):
        x = (keys[v] // X_KEY_STRIDE - MAX_VOXEL_COORDINATE) >> 1
        y = (keys[v] % X_KEY_STRIDE // Y_KEY_STRIDE - MAX_VOXEL_COORDINATE) >> 1
        z = (keys[v] % Y_KEY_STRIDE - MAX_VOXEL_COORDINATE) >> 1
        if x < limits[0] and y < limits[1] and z < limits[2]:
            coordinates[row_count, 0], coordinates[row_count, 1], coordinates[row_count, 2] = x, y, z
            rows[row_count] = v
            row_count += 1
    return row_count


@jit
def _link_parents(keys: Array, rows: Array, parents: Array, down: Array, up: Array) -> None:
    for i in range(len(rows)):
        key = keys[rows[i]]
        kernel_index = 4 * (key // X_KEY_STRIDE & 1) + 2 * (key // Y_KEY_STRIDE & 1) + (key & 1)
        down[kernel_index, parents[i]], up[kernel_index, rows[i]] = rows[i], parents[i]


@jit
def _fill_neighbour_table(keys: Array, table: Array) -> None:
    """Adding an offset keeps `keys` sorted, so one merge pass finds the three neighbours in each (dx, dy) column."""
    for column in range(9):
        key_offset, cursor = (column // 3 - 1) * X_KEY_STRIDE + (column % 3 - 1) * Y_KEY_STRIDE - 1, 0
        for v in range(table.shape[1]):
            while keys[cursor] < keys[v] + key_offset:
                cursor += 1
            candidate = cursor
            for c in range(3):
                is_present = int(keys[candidate] == keys[v] + key_offset + c)
                table[3 * column + c, v] = is_present * (candidate + 1) - 1
                candidate += is_present
