"""Builds a training batch's index tables on the device that holds its points."""

from typing import Any

import torch
from torch import Tensor

from pointserve.geometry.voxels import build_tables
from pointserve.sparse.grid_spec import GridSpec


class TableBuilder:
    def __init__(self, grid_spec: GridSpec) -> None:
        self.grid_spec = grid_spec
        self._cuda_builders: dict[int, Any] = {}  # by batch size

    def __call__(self, points: Tensor, batch_indices: Tensor) -> dict[str, Tensor]:
        if not points.is_cuda:
            tables = build_tables(self.grid_spec, points.numpy(), batch_indices.numpy())
            return {name: torch.from_numpy(table) for name, table in tables.items()}
        from pointserve.engines.cuda.kernel_maps import CudaKernelMapBuilder

        batch_size = int(batch_indices.max()) + 1
        if batch_size not in self._cuda_builders:
            self._cuda_builders[batch_size] = CudaKernelMapBuilder(self.grid_spec, points.device, batch_size)
        cuda_tables: dict[str, Tensor] = self._cuda_builders[batch_size].build_tables(points, batch_indices)[0]
        return cuda_tables
