"""The compressor as a map stores it: its configuration, and three ONNX graphs with embedded weights.

These bytes can come from an imported file, so the graphs are validated before they run.
"""

import json
import math

import numpy as np
import onnx
import safetensors.numpy

from pointserve.cloud import Array
from pointserve.engines.onnx.dense import BUCKETS_METADATA_KEY
from pointserve.engines.onnx.graph import load_onnx_with_weights
from pointserve.errors import InvalidInput
from pointserve.models.folder import MAIN_NETWORK, Model
from pointserve_placerec.compressor.config import CompressorConfig
from pointserve_placerec.compressor.inputs import MAX_ROWS

FORMAT_VERSION = 1
MAX_COMPRESSOR_BYTES = 2**20
# Stored key -> graph name in the model directory. "sketch" is the coarse decoder, and "detail" the full one.
GRAPH_NAMES = {"encoder": MAIN_NETWORK, "sketch": "sketch", "detail": "detail"}
DECODER_BATCH_SIZE = 512  # codes per decoder call, so that the activations fit the CPU cache
ENCODER_BUCKETS = [{f"rows{i}": rows // divisor for i, rows in enumerate(MAX_ROWS)} for divisor in (4, 1)]
DECODER_BUCKETS = [{"codes": DECODER_BATCH_SIZE}]

_ALLOWED_OPERATORS = {"Add", "Constant", "Div", "Flatten", "Gather", "Identity", "LeakyRelu", "MatMul"}
_ALLOWED_OPERATORS |= {"Mul", "Reshape", "Sqrt", "Sub", "Tanh"}
_MAX_NODE_COUNT = 400
# Summed over a graph's nodes, at the maximum input size.
_MAX_ACTIVATION_COUNTS = {"encoder": 2**30, "sketch": 2**26, "detail": 2**28}


def serialize_compressor(model: Model) -> bytes:
    parts = {
        name: load_onnx_with_weights(model.get_onnx_path(graph_name)).SerializeToString()
        for name, graph_name in GRAPH_NAMES.items()
    }
    parts["shape"] = CompressorConfig.model_validate(model.card.network["compressor"]).model_dump_json().encode()
    return bytes([FORMAT_VERSION]) + safetensors.numpy.save(
        {key: np.frombuffer(value, np.uint8) for key, value in parts.items()}
    )


def deserialize_compressor(content: bytes) -> tuple[CompressorConfig, dict[str, bytes]]:
    """Return the configuration and the validated graphs. Raises InvalidInput if `content` is not a valid compressor."""
    if content[:1] > bytes([FORMAT_VERSION]):
        raise InvalidInput(
            f"the map's compressor has format {content[0]}, newer than {FORMAT_VERSION}; upgrade pointserve"
        )
    if len(content) > MAX_COMPRESSOR_BYTES:
        raise InvalidInput(f"the compressor has {len(content):,} bytes, and the limit is {MAX_COMPRESSOR_BYTES:,}")
    try:
        parts: dict[str, Array] = safetensors.numpy.load(content[1:])
        config = CompressorConfig.model_validate_json(parts["shape"].tobytes())
        return config, {name: _validate_graph(name, parts[name].tobytes()) for name in GRAPH_NAMES}
    except Exception as error:  # safetensors, pydantic and ONNX each raise their own types
        raise InvalidInput("the map's compressor is damaged, or is not one that pointserve wrote") from error


def _validate_graph(name: str, content: bytes) -> bytes:
    """Return the graph with its size buckets set. Reject control flow, external data and unbounded activations."""
    model, sizes = onnx.load_from_string(content), ENCODER_BUCKETS if name == "encoder" else DECODER_BUCKETS
    graph = model.graph
    attributes = [attribute for node in graph.node for attribute in node.attribute]
    if (
        len(graph.node) > _MAX_NODE_COUNT
        or model.functions
        or graph.sparse_initializer
        or any(node.domain or node.op_type not in _ALLOWED_OPERATORS for node in graph.node)
        or any(attribute.name not in ("alpha", "axis", "allowzero", "value") for attribute in attributes)
        or any(
            tensor.data_location or tensor.external_data for tensor in (*graph.initializer, *(a.t for a in attributes))
        )
    ):
        raise ValueError("the graph has too many nodes, or a forbidden operator, attribute or external tensor")
    del graph.value_info[:]
    onnx.helper.set_model_props(model, {BUCKETS_METADATA_KEY: json.dumps(sizes)})
    validated: bytes = model.SerializeToString()
    for divisor in (1, DECODER_BATCH_SIZE // 4):  # the bound must also hold, scaled down, for a small input
        if (
            _count_activations(validated, {key: size // divisor for key, size in sizes[-1].items()})
            > _MAX_ACTIVATION_COUNTS[name] // divisor + MAX_COMPRESSOR_BYTES
        ):
            raise ValueError("the graph's activations exceed the size limit")
    return validated


def _count_activations(content: bytes, sizes: dict[str, int]) -> int:
    """Return the total element count of all node outputs, for the dynamic dimensions `sizes`."""
    model = onnx.load_from_string(content)
    for dimension in (d for tensor in model.graph.input for d in tensor.type.tensor_type.shape.dim if d.dim_param):
        dimension.dim_value = sizes[dimension.dim_param]
    del model.graph.output[:]
    value_infos = onnx.shape_inference.infer_shapes(model, strict_mode=True).graph.value_info
    shapes = {
        tensor.name: tensor.type.tensor_type.shape
        for tensor in value_infos
        if tensor.type.tensor_type.HasField("shape")
    }
    dimensions = [[d.dim_value for d in shapes[output].dim] for node in model.graph.node for output in node.output]
    if any(size <= 0 for shape in dimensions for size in shape):
        raise ValueError("a node's output shape cannot be inferred")
    return sum(map(math.prod, dimensions))
