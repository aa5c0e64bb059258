"""Kernel-map construction and an operator graph as one sequence of launches, in float16 with float32 accumulation."""

from collections.abc import Mapping, Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from pointserve.cloud import Array
from pointserve.engines.cuda import ops
from pointserve.engines.cuda.kernel_maps import CudaKernelMapBuilder
from pointserve.engines.cuda.scan_batches import MAX_BATCH_SIZE
from pointserve.engines.cuda.sorted_kernel_maps import CudaSortedKernelMapBuilder
from pointserve.engines.unet import UNetInputs, UNetOutputs
from pointserve.sparse.builders import BitmapKernelMapBuilder, SortedKernelMapBuilder
from pointserve.sparse.grid_spec import POINT_LEVEL
from pointserve.sparse.operator_graph import Node, Op, OperatorGraph, fold_batch_norm


class FusedNetwork:
    def __init__(self, graph: OperatorGraph, weights: Mapping[str, Array], device: torch.device) -> None:
        self.operator_graph, self.device, builder = graph, device, graph.kernel_map_builder
        self.kernel_map_builder = (
            CudaKernelMapBuilder(builder.grid_spec, device) if isinstance(builder, BitmapKernelMapBuilder) else None
        )
        self.unet_builder = (
            CudaSortedKernelMapBuilder(builder.level_count, device)
            if isinstance(builder, SortedKernelMapBuilder)
            else None
        )
        self.parameters = {}
        for node in graph.nodes:
            if node.op in (Op.CONV, Op.BATCH_NORM_RELU):
                weight, bias = (torch.tensor(array, device=device) for array in fold_batch_norm(node, weights))
                # Float16 would round a coordinate of 50 m to 3 cm.
                self.parameters[node.name] = (
                    weight if node.source == "features" or node.op == Op.BATCH_NORM_RELU else weight.half(),
                    bias,
                )

    @cached_property
    def _batch_builder(self) -> CudaKernelMapBuilder:
        return CudaKernelMapBuilder(self.operator_graph.layout, self.device, MAX_BATCH_SIZE)

    def __call__(
        self, points: Tensor, count: Tensor | None = None, batch_indices: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Return float32 voxel logits and each point's voxel index. For `count`, see `CudaKernelMapBuilder`."""
        builder = self.kernel_map_builder if batch_indices is None else self._batch_builder
        assert builder
        tables, row_counts = builder.build_tables(points, batch_indices, count)
        return self.run_graph(tables, row_counts)[0], tables[f"voxel_{self.operator_graph.output.level}"]

    def run_unet_batch(self, batch: Sequence[UNetInputs]) -> list[UNetOutputs]:
        """Build the tables of all clouds in `batch`, run the graph once, and split its level-0 outputs by cloud."""
        assert self.unet_builder
        point_counts = [len(inputs.features) for inputs in batch]
        cloud_indices = torch.cat([torch.full((n,), i, device=self.device) for i, n in enumerate(point_counts)])
        extents = [inputs.extent[None] for inputs in batch if inputs.extent is not None]
        tables, row_counts, voxel_indices = self.unet_builder.build_tables(
            self._upload_rows([inputs.coordinates for inputs in batch]),
            self._upload_rows([inputs.features for inputs in batch]),
            cloud_indices,
            self._upload_rows(extents) if extents else None,
        )
        outputs = [value.float().to("cpu", non_blocking=True) for value in self.run_graph(tables, row_counts)]
        results, first_voxel = [], 0
        for indices in voxel_indices.cpu().split(point_counts):  # this blocking copy also waits for `outputs`
            end_voxel = int(indices.numpy().max()) + 1
            values = [output.numpy()[first_voxel:end_voxel] for output in outputs]
            results.append(UNetOutputs(values, indices.numpy() - first_voxel))
            first_voxel = end_voxel
        return results

    def _upload_rows(self, arrays: list[Array]) -> Tensor:
        return torch.from_numpy(arrays[0] if len(arrays) == 1 else np.concatenate(arrays)).to(self.device)

    def run_graph(self, tables: dict[str, Tensor], row_counts: dict[int, ops.RowCount]) -> list[Tensor]:
        def evaluate_node(node: Node, x: Tensor, residual: Tensor | None) -> Tensor:
            table, counts, residual_indices = (
                tables.get(name or "") for name in (node.table, node.counts, node.residual_indices)
            )
            epilogue = ops.Epilogue(residual, residual_indices, node.negative_slope)
            if node.op == Op.CONV:
                weight, bias = self.parameters[node.name]
                dtype = torch.float32 if node in self.operator_graph.outputs else torch.float16
                return ops.run_conv(x, weight, table, bias, epilogue, row_counts[node.level], dtype)
            if node.op == Op.BATCH_NORM_RELU:
                scale, shift = self.parameters[node.name]
                # Float16 even if `x` is the float32 input, since the next convolution's weight is float16.
                return torch.addcmul(shift, x, scale, out=torch.empty_like(x, dtype=torch.float16)).relu_()
            if node.op == Op.SCATTER_MEAN:
                return ops.run_scatter_mean(x, tables[str(node.table)], row_counts[POINT_LEVEL], row_counts[node.level])
            return ops.run_average_pool(x, table, counts, epilogue, row_counts[node.level])

        return self.operator_graph.evaluate_nodes(tables["features"], evaluate_node)
