"""Converts a dense graph to mixed precision, with ONNX Runtime's converter."""

import re

import onnx
from onnxruntime.transformers.float16 import convert_float_to_float16
from onnxruntime.transformers.onnx_model import OnnxModel

DATA_MOVEMENT_OPERATORS = {"Flatten", "Gather", "Reshape", "Slice", "Transpose", "Unsqueeze"}


def convert_to_float16(model: onnx.ModelProto, float32_pattern: str) -> onnx.ModelProto:
    """Return `model` in float16, with float32 inputs and outputs.

    A node stays in float32 if it reads raw input values, if it is constant, or if its name matches `float32_pattern`.
    """
    raw_names = {spec.name for spec in model.graph.input if spec.type.tensor_type.elem_type == onnx.TensorProto.FLOAT}
    constant_names = {tensor.name for tensor in model.graph.initializer}
    float32_nodes = []
    for node in model.graph.node:
        reads_raw_values, is_constant = not raw_names.isdisjoint(node.input), constant_names.issuperset(node.input)
        if reads_raw_values and node.op_type in DATA_MOVEMENT_OPERATORS:
            raw_names.update(node.output)
        if is_constant:
            constant_names.update(node.output)
        if reads_raw_values or is_constant or re.search(float32_pattern, node.name):
            float32_nodes.append(node.name)
    converted = OnnxModel(convert_float_to_float16(model, keep_io_types=True, node_block_list=float32_nodes))
    converted.remove_cascaded_cast_nodes()  # the converter rounds to float16 even between two float32 nodes
    converted.topological_sort()
    result: onnx.ModelProto = converted.model
    return result
