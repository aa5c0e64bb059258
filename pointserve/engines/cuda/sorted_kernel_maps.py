"""The GPU version of `pointserve.sparse.sorted_kernel_maps`, for a batch of clouds.

A key packs a cloud's index and three 20-bit coordinates. No voxel has the largest coordinate, so a step off one edge of
the grid never finds a voxel on another.
"""

from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor

from pointserve.engines.cuda import ops
from pointserve.engines.cuda.ops import RowCount
from pointserve.sparse.grid_spec import STRIDED_KERNEL_VOLUME

AXIS_SHIFTS, CLOUD_SHIFT = (40, 20, 0), 60
COORDINATE_MASK = (1 << 20) - 1
# The parent of every voxel that `extents` excludes. It links to no real voxel, and keeps its level non-empty.
PADDING_KEY = (1 << 63) - 1


class BatchTables(NamedTuple):
    tables: dict[str, Tensor]
    row_counts: dict[int, RowCount]
    voxel_indices: Tensor  # of each point. The voxels are sorted by cloud


class CudaSortedKernelMapBuilder:
    def __init__(self, level_count: int, device: torch.device) -> None:
        self.level_count = level_count
        self._shifts, self._kernel_strides = (torch.tensor(row, device=device) for row in (AXIS_SHIFTS, (4, 2, 1)))
        steps = torch.tensor(list(product((-1, 0, 1), repeat=3)), device=device)
        self._neighbour_offsets = (steps * (1 << self._shifts)).sum(1, keepdim=True)

    def build_tables(
        self, coordinates: Tensor, features: Tensor, cloud_indices: Tensor, extents: Tensor | None
    ) -> BatchTables:
        """The points are as in `UNetInputs`. `cloud_indices` is (N,) and `extents` (clouds, 3), both int64."""
        point_keys = self._pack_keys(coordinates.clamp(0, COORDINATE_MASK - 1).long(), cloud_indices)
        keys, voxel_indices = torch.unique(point_keys, return_inverse=True)
        voxel_indices, row_counts = voxel_indices.int(), {0: RowCount(len(keys))}
        tables = {"features": ops.run_scatter_mean(features, voxel_indices, RowCount(len(features)), row_counts[0])}
        for level in range(self.level_count):
            tables[f"neighbours_{level}"] = self._find_neighbours(keys)
            if (next_level := level + 1) < self.level_count:
                extents = None if extents is None else extents >> 1
                keys, down, up = self._halve_level(keys, extents)
                tables |= {f"down_{level}_{next_level}": down, f"up_{next_level}_{level}": up}
                row_counts[next_level] = RowCount(len(keys))
        return BatchTables(tables, row_counts, voxel_indices)

    def _pack_keys(self, coordinates: Tensor, cloud_indices: Tensor) -> Tensor:
        return (coordinates << self._shifts).sum(1) + (cloud_indices << CLOUD_SHIFT)

    def _find_neighbours(self, keys: Tensor) -> Tensor:
        queries = keys + self._neighbour_offsets
        indices = torch.searchsorted(keys, queries, out_int32=True).clamp_(max=len(keys) - 1)
        return indices.masked_fill_(keys.index_select(0, indices.view(-1)).view_as(queries) != queries, -1)

    def _halve_level(self, keys: Tensor, parent_extents: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        """Return the next level's keys, and the `down` and `up` tables."""
        coordinates, cloud_indices = keys[:, None] >> self._shifts & COORDINATE_MASK, keys >> CLOUD_SHIFT
        kernel_indices, parent_coordinates = ((coordinates & 1) * self._kernel_strides).sum(1), coordinates >> 1
        parent_keys, is_excluded = self._pack_keys(parent_coordinates, cloud_indices), None
        if parent_extents is not None:
            limits = parent_extents.index_select(0, cloud_indices.clamp(max=len(parent_extents) - 1))
            is_excluded = (parent_coordinates >= limits).any(1)
            parent_keys.masked_fill_(is_excluded, PADDING_KEY)
        parent_keys, parents = torch.unique(parent_keys, return_inverse=True)
        rows = torch.arange(len(keys), dtype=torch.int32, device=keys.device)

        def build_table(column_count: int, columns: Tensor, values: Tensor) -> Tensor:
            table = rows.new_full((STRIDED_KERNEL_VOLUME * column_count,), -1)
            values = values if is_excluded is None else values.masked_fill(is_excluded, -1)
            return table.scatter_(0, kernel_indices * column_count + columns, values).view(-1, column_count)

        return parent_keys, build_table(len(parent_keys), parents, rows), build_table(len(keys), rows, parents.int())
