"""Conversions between `Result` and protobuf messages, and zero-copy access to large message fields."""

import json
from typing import Any

import numpy as np

from pointserve.errors import create_error
from pointserve.result import Result
from pointserve.v1 import pointserve_pb2 as pb

SERVICE = "pointserve.v1.PointServe"
CODE_TRAILER = "pointserve-code"
SIZE_HEADER = "pointserve-bytes"  # like Content-Length: lets a saturated server reject a message before it is sent
MAX_FIELD_COUNT = 2000
MessageParts = list[bytes | memoryview]  # concatenated, they form a serialized message


def encode_field(field_number: int, content: MessageParts) -> MessageParts:
    """Serialize `content` as a length-delimited field, avoiding the three copies that protobuf would make.

    A message is the concatenation of its fields, in any order.
    """
    size, prefix = sum(map(len, content)), [field_number << 3 | 2]
    while size > 127:
        prefix.append(size & 127 | 128)
        size >>= 7
    return [bytes([*prefix, size]), *content]


def split_fields(message: bytes | memoryview, *field_numbers: int) -> tuple[dict[int, list[memoryview]], bytes]:
    """Return views of the content of `field_numbers`, and `message` without them. This inverts `encode_field`.

    Parsing stops after `MAX_FIELD_COUNT` fields, or at the first one that is not a varint or length-delimited field
    with a one-byte tag. The remainder stays in the message, for protobuf to validate.
    """
    view, offset, other_fields = memoryview(message), 0, MessageParts()
    contents: dict[int, list[memoryview]] = {field_number: [] for field_number in field_numbers}
    for _ in range(MAX_FIELD_COUNT):
        header = view[offset : offset + 6]  # the tag, then a varint value or length
        varint_size = next((i for i in range(1, len(header)) if header[i] < 128), 0)
        if not varint_size or header[0] & 0x87 not in (0, 2):
            break
        has_length, start = header[0] & 2, offset + 1 + varint_size
        end = start + (sum((header[1 + i] & 127) << 7 * i for i in range(varint_size)) if has_length else 0)
        if end > len(view):
            break
        if has_length and header[0] >> 3 in contents:
            contents[header[0] >> 3].append(view[start:end])
        else:
            other_fields.append(view[offset:end])
        offset = end
    return contents, b"".join([*other_fields, view[offset:]])


def encode_result(result: Result, message: pb.Answer) -> pb.Answer:
    """Write `result` into `message`, and return `message`."""
    details = dict(result.details)
    message.model = result.model
    message.classes.extend(details.pop("classes", ()))
    message.details_json = json.dumps(details)
    message.warnings.extend(result.warnings)
    message.timings_ms.update(result.timings_ms)
    for instance in details.get("instances") or ():
        _encode_instance(instance, message.instances.add())
    if details.get("pose") is not None:
        message.pose.matrix.extend(np.ravel(details["pose"]).tolist())
    message.located, message.restarted = bool(details.get("located")), bool(details.get("restarted"))
    message.tracking_state = details.get("tracking_state") or ""
    for match in details.get("matches") or ():
        _encode_match(match, message.matches.add())
    for name, values in result.arrays.items():
        message.arrays[name].dtype, message.arrays[name].data = values.dtype.str, values.tobytes()
    return message


def _encode_instance(instance: dict[str, Any], message: pb.Instance) -> None:
    message.id, message.class_name = instance["id"], instance["class"]
    message.score, message.points = instance["score"], instance["points"]
    box, centre, size = instance["box"], message.box.centre, message.box.size
    centre.x, centre.y, centre.z = box["centre"]
    size.x, size.y, size.z = box["size"]
    for x, y, z in box["axes"]:
        message.box.axes.add(x=x, y=y, z=z)
    if instance.get("velocity") is not None:
        message.velocity.x, message.velocity.y, message.velocity.z = instance["velocity"]
    message.moving = bool(instance.get("moving"))


def _encode_match(match: dict[str, Any], message: pb.Match) -> None:
    message.submap, message.score = match["submap"], match["score"]
    message.pose.matrix.extend(np.ravel(match["pose"]).tolist())
    message.covariance.extend(np.ravel(match.get("covariance") or ()).tolist())


def decode_result(message: pb.Answer) -> Result:
    arrays = {name: np.frombuffer(bytearray(array.data), array.dtype) for name, array in sorted(message.arrays.items())}
    details = {"classes": list(message.classes), **json.loads(message.details_json)}
    return Result(message.model, arrays, details, list(message.warnings), dict(message.timings_ms))


def decode_analysis(analysis: pb.Analysis) -> dict[str, Result]:
    failures = {task: Result(error=create_error(error.code, error.detail)) for task, error in analysis.errors.items()}
    return {task: decode_result(message) for task, message in analysis.answers.items()} | failures
