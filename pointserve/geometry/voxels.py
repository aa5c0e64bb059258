"""Voxelizes points into the index tables that `pointserve.sparse.grid_spec` describes."""

from functools import partial

import numpy as np

from pointserve.cloud import Array
from pointserve.runtime.compute_pool import ComputePool
from pointserve.sparse.bitmap_kernel_maps import (
    PointGroups,
    VoxelLevel,
    build_level,
    build_neighbour_table,
    build_parent_table,
    build_point_features,
    build_pooling_tables,
)
from pointserve.sparse.grid_spec import GridSpec, get_table_level


def build_tables(
    grid_spec: GridSpec, points: Array, batch_indices: Array | None = None, pool: ComputePool | None = None
) -> dict[str, Array]:
    """Return the features and index tables of (N, 4) float32 `points` strictly inside the box of `grid_spec`.

    For a batch of scans, `batch_indices` is the (N,) int32 index of each point's scan.
    """
    pool = pool or ComputePool()
    batch_indices = np.zeros(len(points), np.int32) if batch_indices is None else batch_indices
    levels: list[VoxelLevel] = []
    singletons = PointGroups.create_singletons(len(points))
    for level in range(len(grid_spec.grids)):
        candidates = [singletons, *(voxels for i, voxels in enumerate(levels) if grid_spec.is_refinement(i, level))]
        groups = min(candidates, key=lambda candidate: len(candidate.point_indices))
        levels.append(build_level(grid_spec, points, batch_indices, level, groups))
    tables = {f"voxel_{i}": level.voxel_indices for i, level in enumerate(levels)}
    tasks = [
        partial(build_point_features, grid_spec, points, levels[0]),
        *(partial(build_neighbour_table, grid_spec, levels, level) for level in grid_spec.convolved),
        *(partial(build_pooling_tables, grid_spec, levels, a, b) for a, b in grid_spec.pools),
        *(partial(build_parent_table, levels, a, b) for a, b in grid_spec.parents),
    ]
    for task_tables in pool.map(lambda task: task(), tasks):
        tables |= task_tables
    return tables


def get_level_sizes(tables: dict[str, Array]) -> dict[int, int]:
    """Return each level's row count, including `POINT_LEVEL` if the tables are per point."""
    if tables.keys() == {"features"}:  # a network of linear layers only
        return {0: len(tables["features"])}
    sizes = {get_table_level(name): table.shape[-1] for name, table in tables.items() if name != "features"}
    voxel_tables = (name for name in tables if name.startswith("voxel_"))
    return sizes | {int(name.removeprefix("voxel_")): int(tables[name].max()) + 1 for name in voxel_tables}
