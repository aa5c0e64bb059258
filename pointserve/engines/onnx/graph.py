"""The base class of the two ONNX lowerings, and access to weights that are stored as external data."""

import json
from abc import ABC, abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import ModelProto, NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper

from pointserve.cloud import Array
from pointserve.sparse.grid_spec import POINT_LEVEL, get_table_level
from pointserve.sparse.operator_graph import Node, Op, OperatorGraph, fold_batch_norm

OPSET, IR_VERSION = 18, 9


class StoredWeights:
    """Makes ONNX tensors whose external data is in a safetensors file in the graph's directory."""

    def __init__(self, path: Path) -> None:
        with path.open("rb") as file:
            length = int.from_bytes(file.read(8), "little")
            self._index = json.loads(file.read(length))
        self._file, self._data_start = path.name, 8 + length

    def make_external_tensor(self, key: str, name: str) -> TensorProto:
        start, end = self._index[key]["data_offsets"]
        tensor = TensorProto(name=name, data_type=TensorProto.FLOAT, dims=self._index[key]["shape"])
        tensor.data_location = TensorProto.EXTERNAL
        for field, value in (("location", self._file), ("offset", self._data_start + start), ("length", end - start)):
            tensor.external_data.add(key=field, value=str(value))
        return tensor


def load_external_data(tensor: TensorProto, directory: Path) -> TensorProto:
    """Embed the external data of `tensor`, if any. onnx's loader rejects the links that installers and caches make."""
    if tensor.data_location == TensorProto.EXTERNAL:
        external_data = {entry.key: entry.value for entry in tensor.external_data}
        with (directory / Path(external_data["location"]).name).open("rb") as file:
            file.seek(int(external_data["offset"]))
            tensor.raw_data = file.read(int(external_data["length"]))
        tensor.data_location = TensorProto.DEFAULT
        del tensor.external_data[:]
    return tensor


def load_onnx_with_weights(graph: Path) -> ModelProto:
    model = onnx.load(graph, load_external_data=False)
    for tensor in model.graph.initializer:
        load_external_data(tensor, graph.parent)
    return model


def list_output_names(operator_graph: OperatorGraph) -> list[str]:
    return [f"output_{i}" if i else "logits" for i in range(len(operator_graph.outputs))]


class Lowering(ABC):
    """Builds one ONNX graph. Its inputs are `features` and the index tables, and its first output is `logits`."""

    dtype = "float32"  # of per-voxel activations

    def __init__(self, operator_graph: OperatorGraph, weights: Mapping[str, Array]) -> None:
        self.operator_graph, self.weights = operator_graph, weights
        self.constants: list[TensorProto] = []
        self.inputs: list[ValueInfoProto] = []
        self._nodes: list[NodeProto] = []
        self._names_by_key: dict[object, str] = {}

    @abstractmethod
    def get_row_count(self, level: int) -> int | str:
        """Return the number of rows on `level`, or the name of that dimension if it is dynamic."""

    @abstractmethod
    def lower_conv(self, node: Node, x: str) -> str: ...

    @abstractmethod
    def lower_average_pool(self, node: Node, x: str) -> str: ...

    @abstractmethod
    def lower_scatter_mean(self, node: Node, x: str) -> str: ...

    def build_model(self) -> ModelProto:
        input_level = self.operator_graph.kernel_map_builder.input_level
        self.add_input(
            "features", [self.get_row_count(input_level), self.operator_graph.feature_count], TensorProto.FLOAT
        )
        features, outputs = "features", []
        if input_level != POINT_LEVEL and self.dtype == "float16":  # per-voxel features, not raw coordinates
            features = self.add_node("Cast", features, to=TensorProto.FLOAT16)
        values = self.operator_graph.evaluate_nodes(features, self._lower_node)
        names = list_output_names(self.operator_graph)
        for name, node, value in zip(names, self.operator_graph.outputs, values, strict=True):
            self._nodes.append(helper.make_node("Cast", [value], [name], to=TensorProto.FLOAT))
            outputs.append(
                helper.make_tensor_value_info(name, TensorProto.FLOAT, [self.get_row_count(node.level), node.width])
            )
        graph = helper.make_graph(self._nodes, "pointserve", self.inputs, outputs, self.constants)
        opsets = [helper.make_opsetid("", OPSET)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=IR_VERSION, producer_name="pointserve")

    def _lower_node(self, node: Node, x: str, residual: str | None) -> str:
        if node.op == Op.GATHER:
            out = self.add_node("Gather", x, self.add_table_input(node.table)) if node.table else x
        elif node.op == Op.BATCH_NORM_RELU:
            scale, shift = (factor.astype(self.dtype) for factor in fold_batch_norm(node, self.weights))
            out = self.add_node("Add", self.add_node("Mul", x, scale), shift)
        else:
            lowerings = {
                Op.CONV: self.lower_conv,
                Op.AVERAGE_POOL: self.lower_average_pool,
                Op.SCATTER_MEAN: self.lower_scatter_mean,
            }
            out = lowerings[node.op](node, x)
        if residual:
            if node.residual_indices:
                residual = self.add_node("Gather", residual, self.add_table_input(node.residual_indices))
            if self.dtype == "float16" and node.op == Op.CONV and node in self.operator_graph.outputs:
                residual = self.add_node("Cast", residual, to=TensorProto.FLOAT)  # such a convolution is float32
            out = self.add_node("Add", out, residual)
        return out if node.negative_slope == 1 else self.add_node("LeakyRelu", out, alpha=node.negative_slope)

    def add_node(self, operator: str, *inputs: str | Array | list[int] | int, **attributes: Any) -> str:
        """Add an ONNX node, or reuse an identical one, and return its output. Lists and ints become int64 constants."""
        names = [value if isinstance(value, str) else self.add_constant(value) for value in inputs]
        key = operator, *names, repr(attributes)
        if key not in self._names_by_key:
            self._names_by_key[key] = name = f"{operator}_{len(self._nodes)}"
            self._nodes.append(helper.make_node(operator, names, [name], name, **attributes))
        return self._names_by_key[key]

    def add_constant(self, value: Array | list[int] | int) -> str:
        array = value if isinstance(value, np.ndarray) else np.array(value, np.int64)
        key = array.dtype, array.shape, array.tobytes()
        if key not in self._names_by_key:
            self._names_by_key[key] = f"constant_{len(self.constants)}"
            self.constants.append(numpy_helper.from_array(array, self._names_by_key[key]))
        return self._names_by_key[key]

    def add_input(self, name: str, shape: list[int | str], element_type: int = TensorProto.INT32) -> str:
        if all(existing.name != name for existing in self.inputs):
            self.inputs.append(helper.make_tensor_value_info(name, element_type, shape))
        return name

    def add_table_input(self, name: str | None) -> str:
        assert name
        slot_count = self.operator_graph.kernel_map_builder.get_slot_count(name)
        row_count = self.get_row_count(get_table_level(name))
        return self.add_input(name, [slot_count, row_count] if slot_count else [row_count])

    def compute_pool_weights(self, node: Node) -> str:
        """Return each child's weight in its parent's mean, as (slots, rows) float32."""
        counts = (
            self.add_table_input(node.counts)
            if node.counts
            else self.add_node("Greater", self.add_table_input(node.table), np.array(-1, np.int32))
        )
        weights = self.add_node("Cast", counts, to=TensorProto.FLOAT)
        return self.add_node(
            "Div", weights, self.add_node("Max", self.add_node("ReduceSum", weights, [0]), np.array(1, np.float32))
        )
