"""Runs an operator graph on the numba kernels."""

from collections.abc import Mapping
from typing import Literal

import numpy as np

from pointserve.cloud import Array
from pointserve.engines.base import SparseEngine
from pointserve.engines.cpu import int16_dot_product, int16_ops, ops
from pointserve.engines.cpu.int16_ops import Activations, Int16Epilogue, Int16Weights
from pointserve.engines.cpu.ops import NO_INDICES, NO_TABLE, NO_VALUES, Epilogue, KernelMap, PackedWeights
from pointserve.runtime.compute_pool import ComputePool
from pointserve.sparse.grid_spec import POINT_LEVEL
from pointserve.sparse.operator_graph import Node, Op, OperatorGraph, fold_batch_norm

_IDENTITY_MAP = KernelMap()


class CpuEngine(SparseEngine):
    """With the name `cpu`, the per-voxel operations run in int16 if the processor has the instructions for it.

    Per-point layers, and layers that read the input features, are always float32, since they see raw coordinates.
    """

    def __init__(
        self,
        graph: OperatorGraph,
        weights: Mapping[str, Array],
        pool: ComputePool,
        name: Literal["cpu", "cpu-float32"] = "cpu-float32",
    ) -> None:
        self.operator_graph, self.pool, self.name = graph, pool, name
        uses_int16 = name == "cpu" and int16_dot_product.IS_SUPPORTED
        self.float32_weights: dict[str, PackedWeights] = {}
        self.int16_weights: dict[str, Int16Weights] = {}
        self.norm_affines: dict[str, Array] = {}
        for node in graph.nodes:
            if uses_int16 and _accepts_int16(node):
                self.int16_weights[node.name] = _quantize_weights(node, weights)
            elif node.op == Op.BATCH_NORM_RELU:
                self.norm_affines[node.name] = ops.pad_channels(np.array(fold_batch_norm(node, weights)))
            elif node.op == Op.CONV:
                self.float32_weights[node.name] = PackedWeights.from_dense(*fold_batch_norm(node, weights))
        # The nodes whose outputs are read in each form.
        self.quantized_names: set[str | None] = set()
        self.float32_names: set[str | None] = {node.name for node in graph.outputs}
        for node in graph.nodes:
            names = self.quantized_names if node.name in self.int16_weights else self.float32_names
            names.update((node.source, node.residual))
        self.kernel_map_names = sorted(
            {node.table for node in graph.nodes if node.op in (Op.CONV, Op.AVERAGE_POOL) and node.table}
        )
        # The scatter mean runs the linear layer before it, so that no (points, width) array is allocated.
        mean_sources = {node.source for node in graph.nodes if node.op == Op.SCATTER_MEAN}
        self.fused_layers = {
            node.name: node
            for node in graph.nodes
            if node.name in mean_sources and node.op == Op.CONV and not node.residual
        }
        # Only the convolution kernel accepts input rows that are not padded to whole vectors.
        self.pads_features = any(
            "features" in (node.residual, node.op != Op.CONV and node.source) for node in graph.nodes
        )

    def run_network(self, tables: dict[str, Array]) -> list[Array]:
        graph, names = self.operator_graph, self.kernel_map_names
        kernel_maps = dict(
            zip(names, self.pool.map(lambda name: KernelMap.from_table(tables.pop(name)), names), strict=True)
        )

        def evaluate_node(node: Node, x: Activations, residual: Activations | None) -> Activations:
            if node.name in self.fused_layers:
                return x
            residual_indices = tables.get(node.residual_indices or "", NO_INDICES)
            kernel_map = kernel_maps.get(node.table or "", _IDENTITY_MAP)
            has_values, has_quantized = node.name in self.float32_names, node.name in self.quantized_names
            if weights := self.int16_weights.get(node.name):
                if node.op == Op.GATHER and node.table:
                    kernel_map = KernelMap.from_table(tables[node.table][None])
                counts = tables.get(node.counts or "", NO_TABLE)
                negative_slope = 0.0 if node.op == Op.BATCH_NORM_RELU else node.negative_slope
                int16_epilogue = Int16Epilogue(residual or Activations(), residual_indices, negative_slope)
                return int16_ops.run_operation(
                    x, weights, kernel_map, int16_epilogue, self.pool, counts, has_values, has_quantized
                )
            epilogue = Epilogue(residual.values if residual else NO_VALUES, residual_indices, node.negative_slope)
            values = self._run_float32_node(node, x.values, kernel_map, epilogue, tables)
            return (
                int16_ops.quantize_activations(values, has_values, self.pool) if has_quantized else Activations(values)
            )

        if self.pads_features:
            tables["features"] = ops.pad_channels(tables["features"])
        outputs = graph.evaluate_nodes(Activations(tables.pop("features")), evaluate_node)
        return [output.values[:, : node.width] for output, node in zip(outputs, graph.outputs, strict=True)]

    def _run_float32_node(
        self, node: Node, x: Array, kernel_map: KernelMap, epilogue: Epilogue, tables: dict[str, Array]
    ) -> Array:
        if node.op == Op.CONV:
            return ops.run_conv(x, self.float32_weights[node.name], kernel_map, epilogue, self.pool)
        if node.op == Op.BATCH_NORM_RELU:
            return ops.run_batch_norm_relu(x, self.norm_affines[node.name], self.pool)
        if node.op == Op.SCATTER_MEAN:
            if layer := self.fused_layers.get(node.source):
                weights, negative_slope = self.float32_weights[layer.name], layer.negative_slope
            else:
                weights, negative_slope = PackedWeights.create_identity(node.width), 1.0
            return ops.run_scatter_mean(x, tables[str(node.table)], weights, negative_slope, self.pool)
        if node.op == Op.GATHER:
            return ops.run_gather(x, tables.get(node.table or "", NO_INDICES), epilogue, self.pool)
        return ops.run_average_pool(x, kernel_map, tables.get(node.counts or "", NO_TABLE), epilogue, self.pool)


def _accepts_int16(node: Node) -> bool:
    return node.level != POINT_LEVEL and node.op != Op.SCATTER_MEAN and "features" not in (node.source, node.residual)


def _quantize_weights(node: Node, weights: Mapping[str, Array]) -> Int16Weights:
    if node.op == Op.CONV:
        return Int16Weights.from_dense(*fold_batch_norm(node, weights))
    if node.op == Op.BATCH_NORM_RELU:
        return Int16Weights.from_affine(*fold_batch_norm(node, weights))
    return Int16Weights.from_affine(np.ones(node.width, np.float32), np.zeros(node.width, np.float32))
