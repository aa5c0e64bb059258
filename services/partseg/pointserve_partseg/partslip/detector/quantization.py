"""Int8 quantization of a transformer's matrix products, which a CPU then runs up to three times as fast."""

from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

from pointserve.cloud import Array
from pointserve.engines.onnx.graph import load_external_data

# Without VNNI, x86 sums two byte products in 16 bits. Weights up to this magnitude cannot overflow that sum.
MAX_QUANTIZED_WEIGHT = 63


def quantize_graph(path: Path) -> bytes:
    """Return the quantized ONNX model. Activations are scaled per row, since a few patches' are 100 times larger."""
    model = onnx.load(path, load_external_data=False)
    graph = model.graph
    initializers = {tensor.name: tensor for tensor in graph.initializer}
    constants, nodes, scaled_inputs = [numpy_helper.from_array(np.array([1]), "columns")], [], set()

    def pop_initializer(name: str) -> Array:
        tensor = onnx.TensorProto()  # a copy, so that its data is freed on return
        tensor.CopyFrom(initializers.pop(name))
        return numpy_helper.to_array(load_external_data(tensor, path.parent))

    for node in graph.node:
        if node.op_type != "Gemm" or ".layers." not in node.input[1]:
            nodes.append(node)
            continue
        (x, name, bias), y = node.input, node.output[0]
        weights = pop_initializer(name)
        scales = np.abs(weights).max(axis=1) / np.float32(MAX_QUANTIZED_WEIGHT) + np.float32(1e-12)
        constants += [
            numpy_helper.from_array(np.rint(weights / scales[:, None]).astype(np.int8).T.copy(), name),
            numpy_helper.from_array(scales, f"{name}.scales"),
        ]
        if x not in scaled_inputs:
            scaled_inputs.add(x)
            nodes += [
                helper.make_node("Abs", [x], [f"{x}.size"]),
                helper.make_node("ReduceMax", [f"{x}.size", "columns"], [f"{x}.largest"]),
                helper.make_node("Div", [x, f"{x}.largest"], [f"{x}.unit"]),
            ]
        operands = [f"{x}.unit", name, f"{name}.scales"]
        nodes += [
            helper.make_node("DynamicQuantizeMatMul", operands, [f"{y}.raw"], domain="com.microsoft"),
            helper.make_node("Mul", [f"{y}.raw", f"{x}.largest"], [f"{y}.product"]),
            helper.make_node("Add", [f"{y}.product", bias], [y]),
        ]
    constants += [numpy_helper.from_array(pop_initializer(name), name) for name in list(initializers)]
    opsets = [*model.opset_import, helper.make_opsetid("com.microsoft", 1)]
    quantized_graph = helper.make_graph(nodes, graph.name, graph.input, graph.output, constants)
    return bytes(
        helper.make_model(quantized_graph, opset_imports=opsets, ir_version=model.ir_version).SerializeToString()
    )
