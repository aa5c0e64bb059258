"""The messages between the gateway and a Triton model: a JSON header, and a body of packed arrays.

The body travels in the message or, between processes on one machine, through a shared-memory region.
"""

import json
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.format import descr_to_dtype, dtype_to_descr

from pointserve.cloud import Array
from pointserve.errors import PointserveError, Unavailable, create_error
from pointserve.schemas import Options
from pointserve.task import Method, Task
from pointserve_gateway.backends.triton.serialization import deserialize_value, serialize_value
from pointserve_gateway.backends.triton.shared_memory import SharedRegion, map_region, open_peer_region

Message = tuple[Array, Array]
Header = dict[str, Any]
TENSOR_NAMES = ("header", "body")
ALIGNMENT_BYTES = 8
VERSION_MISMATCH = "the gateway and Triton run different versions of pointserve; retry once both are upgraded"


class SharedMemoryUnavailable(Exception):
    """The model could not open the region that holds its arguments."""


def encode_message(header: Header, body: Array | None = None) -> Message:
    if body is None or not len(body):
        body = np.zeros(1, np.uint8)  # Triton accepts no empty tensor
    return np.frombuffer(json.dumps(header).encode(), np.uint8), body


# The model runs a small generated input, and responds with its card and engine.
PROBE = encode_message({"probe": True})


def encode_error(error: PointserveError) -> Message:
    return encode_message({"error": [error.code, str(error)]})


def decode_header(tensor: Array) -> Header:
    """Parse a header tensor, raising the error that it holds, if any. Triton's all-zero warm-up gives {}."""
    header: Header = json.loads(tensor.tobytes()) if tensor.any() else {}
    if "error" in header:
        raise create_error(*header["error"])
    return header


class Payload:
    """A serialized value whose arrays are not yet copied into a body."""

    def __init__(self, value_type: type, value: object, **header: Any) -> None:
        self._arrays: list[Array] = []
        header["value"] = serialize_value(value_type, value, self._arrays)
        header["arrays"] = [(dtype_to_descr(array.dtype), array.shape) for array in self._arrays]
        self.header, self.byte_count = header, sum(map(_get_padded_size, self._arrays))

    def encode_inline(self) -> Message:
        return encode_message(self.header, self.pack_body())

    def encode_shared(self, region: SharedRegion) -> Message:
        self._copy_arrays(region.bytes)
        return encode_message(self.header | {"region": region.address, "byte_count": self.byte_count})

    def pack_body(self) -> Array:
        if len(self._arrays) == 1 and self.byte_count:  # no copy
            return np.ascontiguousarray(self._arrays[0]).reshape(-1).view(np.uint8)
        return self._copy_arrays(np.zeros(self.byte_count, np.uint8))

    def _copy_arrays(self, body: Array) -> Array:
        for destination, array in zip(_view_arrays(self.header, body), self._arrays, strict=True):
            np.copyto(destination, array)
        return body


def _get_padded_size(array: Array) -> int:
    return array.nbytes + -array.nbytes % ALIGNMENT_BYTES


def _view_arrays(header: Header, body: Array) -> list[Array]:
    arrays: list[Array] = []
    offset = 0
    for descr, shape in header["arrays"]:
        arrays.append(np.ndarray(shape, descr_to_dtype(descr), body, offset))
        offset += _get_padded_size(arrays[-1])
    return arrays


def serialize_arguments[A](method: Method[A, Any], arguments: A) -> Payload:
    return Payload(method.argument_type, arguments, method=method.name)


def handle_call(
    task: Task, header: Header, body: Array, call_method: Callable[[Method[Any, Any], Any], Any]
) -> Message:
    """In the model's process: decode a call, pass it to `call_method`, and encode the result."""

    def call_with_body(method: Method[Any, Any], body: Array) -> Payload:
        arguments = deserialize_value(method.argument_type, header["value"], _view_arrays(header, body), task.options)
        return Payload(method.result_type, call_method(method, arguments))

    method = next((method for method in task.methods if method.name == header.get("method")), None)
    if method is None:
        raise Unavailable(VERSION_MISMATCH)
    if "region" not in header:
        return call_with_body(method, body).encode_inline()
    if (file := open_peer_region(header["region"])) is None:
        return encode_message({})
    with file:
        payload = call_with_body(method, map_region(file, header["byte_count"]))
        file.seek(header["byte_count"])
        result_byte_count = file.write(payload.pack_body().data)
    return encode_message(payload.header | {"offset": header["byte_count"], "byte_count": result_byte_count})


def decode_result[R](method: Method[Any, R], message: Message, region: SharedRegion | None = None) -> R:
    header = decode_header(message[0])
    if "value" not in header:
        raise SharedMemoryUnavailable() if region else Unavailable(VERSION_MISMATCH)
    body = region.read_bytes(header["offset"], header["byte_count"]) if region else message[1].copy()  # writable
    result: R = deserialize_value(method.result_type, header["value"], _view_arrays(header, body), Options)
    return result
