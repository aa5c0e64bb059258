"""Lowers to the ONNX graph of a model directory, which has dynamic shapes and multiplies only present neighbours."""

from collections.abc import Mapping

import numpy as np
from onnx import TensorProto

from pointserve.cloud import Array
from pointserve.engines.onnx.graph import Lowering, StoredWeights
from pointserve.sparse.grid_spec import POINT_LEVEL
from pointserve.sparse.operator_graph import Node, OperatorGraph, compute_fold_factors


class DynamicLowering(Lowering):
    """Weights stay in the safetensors file as external data. ONNX Runtime folds the batch norms in at load time."""

    def __init__(
        self, operator_graph: OperatorGraph, weights: Mapping[str, Array], stored_weights: StoredWeights
    ) -> None:
        super().__init__(operator_graph, weights)
        self.stored_weights = stored_weights

    def get_row_count(self, level: int) -> str:
        return "points" if level == POINT_LEVEL else f"voxels_{level}"

    def lower_conv(self, node: Node, x: str) -> str:
        input_scale, output_scale, bias = compute_fold_factors(node, self.weights)
        self.constants.append(self.stored_weights.make_external_tensor(name := f"{node.name}.weight", name))
        matrices = self.add_node("Mul", self.add_node("Mul", name, input_scale), output_scale)
        kernel_volume = len(self.weights[name])
        centre = kernel_volume // 2 if kernel_volume % 2 else None  # every voxel is its own centre neighbour
        if centre is None:
            out = self.add_node(
                "Concat", self.add_node("Shape", self.add_table_input(node.table), start=1), [node.width], axis=0
            )
            out = self.add_node("Expand", bias, out)
        else:
            out = self.add_node("Gemm", x, self.add_node("Gather", matrices, centre), bias)
        for kernel_index in range(kernel_volume):
            if kernel_index != centre:
                sources = self.add_node("Gather", self.add_table_input(node.table), kernel_index)
                targets = self.add_node("Transpose", self._find_present_entries(sources))
                gathered = self.add_node("Gather", x, self.add_node("GatherND", sources, targets))
                products = self.add_node("MatMul", gathered, self.add_node("Gather", matrices, kernel_index))
                out = self.add_node("ScatterND", out, targets, products, reduction="add")
        return out

    def lower_average_pool(self, node: Node, x: str) -> str:
        table = self.add_table_input(node.table)
        present = self._find_present_entries(table)
        entries = self.add_node("Transpose", present)
        pool_weights = self.add_node(
            "Unsqueeze", self.add_node("GatherND", self.compute_pool_weights(node), entries), [1]
        )
        weighted = self.add_node(
            "Mul", self.add_node("Gather", x, self.add_node("GatherND", table, entries)), pool_weights
        )
        return self._scatter_add(
            self.add_node("Shape", table, start=1), self.add_node("Gather", present, 1), weighted, node.width
        )

    def lower_scatter_mean(self, node: Node, x: str) -> str:
        voxel_indices = self.add_node("Cast", self.add_table_input(node.table), to=TensorProto.INT64)
        voxel_count = self.add_node("Add", self.add_node("ReduceMax", voxel_indices), [1])
        ones = self.add_node(
            "Expand", np.ones(1, np.float32), self.add_node("Shape", self.add_node("Unsqueeze", voxel_indices, [1]))
        )
        return self.add_node(
            "Div",
            self._scatter_add(voxel_count, voxel_indices, x, node.width),
            self._scatter_add(voxel_count, voxel_indices, ones, 1),
        )

    def _find_present_entries(self, table: str) -> str:
        return self.add_node("NonZero", self.add_node("Greater", table, np.array(-1, np.int32)))

    def _scatter_add(self, row_count: str, targets: str, values: str, width: int) -> str:
        # ONNX Runtime multithreads ScatterND, which races on repeated indices, so this uses ScatterElements.
        zeros = self.add_node("ConstantOfShape", self.add_node("Concat", row_count, [width], axis=0))
        indices = self.add_node("Expand", self.add_node("Unsqueeze", targets, [1]), self.add_node("Shape", values))
        return self.add_node("ScatterElements", zeros, indices, values, reduction="add")
