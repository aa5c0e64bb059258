"""Lowers to ONNX graphs for TensorRT and the CUDA provider: fixed shapes, no scatter, and float16 where it is safe."""

from collections.abc import Mapping

import numpy as np
from onnx import TensorProto

from pointserve.cloud import Array
from pointserve.engines.onnx.graph import Lowering
from pointserve.sparse.grid_spec import POINT_LEVEL
from pointserve.sparse.operator_graph import Node, OperatorGraph, fold_batch_norm

BUCKET_POINT_COUNTS = (32_768, 131_072, 524_288)


def pad_inputs(
    operator_graph: OperatorGraph, tables: Mapping[str, Array], capacities: Mapping[int, int]
) -> dict[str, Array]:
    """Return a fixed-shape graph's inputs. `capacities` are from the kernel-map builder's `compute_capacities`."""
    return operator_graph.kernel_map_builder.pad_tables(tables, operator_graph.table_names, capacities)


class PaddedLowering(Lowering):
    """The layer on raw coordinates, the sums over points and the classifier stay in float32."""

    def __init__(
        self,
        operator_graph: OperatorGraph,
        weights: Mapping[str, Array],
        capacities: Mapping[int, int],
        use_float16: bool = True,
    ) -> None:
        super().__init__(operator_graph, weights)
        self.capacities = capacities
        self.dtype = "float16" if use_float16 else "float32"
        self.element_type = TensorProto.FLOAT16 if use_float16 else TensorProto.FLOAT

    def get_row_count(self, level: int) -> int:
        return self.capacities[level]

    def lower_conv(self, node: Node, x: str) -> str:
        weight, bias = fold_batch_norm(node, self.weights)
        kernel_volume, in_channels, width = weight.shape
        dtype = "float32" if node.level == POINT_LEVEL or node in self.operator_graph.outputs else self.dtype
        if node in self.operator_graph.outputs:
            x = self.add_node("Cast", x, to=TensorProto.FLOAT)
        if node.table:
            # Row 0 is all zeros, and absent neighbours gather it.
            shifted = self.add_node(
                "Add", self.add_node("Transpose", self.add_table_input(node.table)), np.array(1, np.int32)
            )
            gathered = self.add_node(
                "Gather", self.add_node("Concat", np.zeros((1, in_channels), dtype), x, axis=0), shifted
            )
            x = self.add_node("Reshape", gathered, [self.get_row_count(node.level), kernel_volume * in_channels])
        return self.add_node(
            "Add", self.add_node("MatMul", x, weight.reshape(-1, width).astype(dtype)), bias.astype(dtype)
        )

    def lower_average_pool(self, node: Node, x: str) -> str:
        children = self.add_node(
            "Gather", x, self.add_node("Max", self.add_table_input(node.table), np.array(0, np.int32))
        )
        pool_weights = self.add_node(
            "Cast", self.add_node("Unsqueeze", self.compute_pool_weights(node), [2]), to=self.element_type
        )
        return self.add_node("ReduceSum", self.add_node("Mul", children, pool_weights), [0], keepdims=0)

    def lower_scatter_mean(self, node: Node, x: str) -> str:
        """A segmented prefix sum (Hillis-Steele) over points sorted by voxel leaves each total at the last point."""
        point_capacity = self.get_row_count(POINT_LEVEL)
        index_in_voxel = self.add_node("Cast", self.add_input("place_in_voxel", [point_capacity]), to=TensorProto.FLOAT)
        index_in_voxel = self.add_node("Unsqueeze", index_in_voxel, [1])
        for stride in (2**i for i in range((point_capacity - 1).bit_length())):
            earlier = self.add_node(
                "Pad", self.add_node("Slice", x, [0], [point_capacity - stride], [0]), [stride, 0, 0, 0]
            )
            same_voxel = self.add_node("Greater", index_in_voxel, np.array(stride - 0.5, np.float32))
            x = self.add_node("Add", x, self.add_node("Where", same_voxel, earlier, np.array(0, np.float32)))
        means = self.add_node("Div", x, self.add_node("Add", index_in_voxel, np.array(1, np.float32)))
        return self.add_node(
            "Cast",
            self.add_node("Gather", means, self.add_input("last_point", [self.get_row_count(node.level)])),
            to=self.element_type,
        )
