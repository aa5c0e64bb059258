"""Decoders for the ROS 1 and ROS 2 message types that hold one cloud each."""

import re
import struct
from collections.abc import Callable
from contextlib import closing
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from pointserve.cloud import Array, Cloud
from pointserve.errors import InvalidInput, quote_truncated
from pointserve.formats.readers import draco
from pointserve.formats.readers.bags.compression import decompress_bounded, inflate_bounded
from pointserve.formats.readers.source import LimitCheck, check_default_limits, wrap_library_errors
from pointserve.formats.structured_arrays import MAX_FIELD_COUNT, build_cloud_from_records

POINT_CLOUD_TYPE = "sensor_msgs/msg/PointCloud2"
_POINT_FIELD_DTYPES = dict(enumerate(("i1", "u1", "i2", "u2", "i4", "u4", "f4", "f8", "i8", "u8", "u1"), 1))
_LIVOX_FIELDS = {"offset_time": "u4", "x": "f4", "y": "f4", "z": "f4", "reflectivity": "u1", "tag": "u1", "line": "u1"}


class Message(NamedTuple):
    content: bytes
    encoding: str
    message_type: str

    def deserialize_as(self, definition: str) -> Any:
        from pointserve.formats.readers.bags.decoders import DECODERS

        self._check_encoding()
        return DECODERS[self.encoding](self.content, definition)

    def decode_cloud(self, check_limits: LimitCheck = check_default_limits) -> Cloud:
        self._check_encoding()
        read_rows = find_row_reader(self.message_type)
        assert read_rows  # `_select_topic` accepts no other message type
        with wrap_library_errors("bag"):
            rows = read_rows(self, check_limits)
        return build_cloud_from_records(rows, "bag")

    def read_header(self) -> tuple[float, str]:
        """Return the stamp in seconds and the frame id, or 0 and "" if the message is too short to have them."""
        byte_order = ">" if self.encoding == "cdr" and self.content[1:2] == b"\0" else "<"
        if len(self.content) < 16:
            return 0.0, ""
        # The stamp follows 4 bytes: CDR's encapsulation header, or ROS 1's sequence number.
        seconds, nanoseconds, length = struct.unpack_from(byte_order + "III", self.content, 4)
        frame_id = self.content[16 : 16 + min(length, 256)].rstrip(b"\0").decode(errors="replace")
        return seconds + nanoseconds * 1e-9, frame_id

    def _check_encoding(self) -> None:
        if self.encoding not in ("cdr", "ros1"):
            raise InvalidInput(
                f"the bag's messages are encoded as {quote_truncated(self.encoding)}; only cdr and ros1 are supported"
            )


def normalize_message_type(message_type: str) -> str:
    """Return `message_type` in ROS 2's form, `package/msg/Name`."""
    return message_type if "/msg/" in message_type else message_type.replace("/", "/msg/", 1)


def find_row_reader(message_type: str) -> Callable[[Message, LimitCheck], Array] | None:
    """Return the function that decodes `message_type` to a structured array, or None if the type holds no cloud."""
    if message_type == POINT_CLOUD_TYPE:
        return _read_point_cloud
    if message_type.endswith("/msg/CompressedPointCloud2"):
        return _read_compressed_cloud
    return _read_livox if re.fullmatch(r"\w*livox\w*/msg/CustomMsg", message_type) else None


def _read_point_cloud(message: Message, check_limits: LimitCheck) -> Array:
    cloud = message.deserialize_as(POINT_CLOUD_TYPE)
    check_limits(cloud.width * cloud.height)
    return _view_rows(cloud, cloud.data)


def _build_dtype(cloud: Any) -> np.dtype[Any]:
    byte_order = ">" if cloud.is_bigendian else "<"
    fields = {field.name: field for field in cloud.fields[:MAX_FIELD_COUNT] if field.datatype in _POINT_FIELD_DTYPES}
    formats = [
        (byte_order + _POINT_FIELD_DTYPES[field.datatype], (field.count,) * (field.count > 1))
        for field in fields.values()
    ]
    layout: Any = {"names": [*fields], "formats": formats, "offsets": [field.offset for field in fields.values()]}
    dtype: np.dtype[Any] = np.dtype(layout | {"itemsize": cloud.point_step})
    return dtype


def _view_rows(cloud: Any, data: Array) -> Array:
    dtype, row_bytes = _build_dtype(cloud), cloud.width * cloud.point_step
    if not cloud.width * cloud.height:
        return np.empty(0, dtype)
    # Some drivers set row_step to 0 or to the size of the whole cloud, so the data's size takes precedence.
    if len(data) == row_bytes * cloud.height or cloud.row_step < row_bytes:
        row_step = row_bytes
    elif cloud.row_step == len(data) and not len(data) % cloud.height:
        row_step = len(data) // cloud.height
    else:
        row_step = cloud.row_step
    if not 0 < row_bytes <= row_step or row_step * (cloud.height - 1) + row_bytes > len(data):
        raise ValueError("a message is too short for its points")
    shape = cloud.height, cloud.width
    return np.ndarray(shape, dtype, data, 0, (row_step, cloud.point_step))


def _read_compressed_cloud(message: Message, check_limits: LimitCheck) -> Array:
    # ROS 1's Draco plugin has its own message type, with no `format`.
    has_format = not message.message_type.startswith("draco_point_cloud_transport/")
    cloud = message.deserialize_as(f"pointserve/msg/{'Compressed' if has_format else 'Draco'}PointCloud2")
    codec, content = cloud.format.lower() if has_format else "draco", cloud.compressed_data.tobytes()
    if content.startswith(draco.SIGNATURE):
        return _read_draco_rows(cloud, content, check_limits)
    check_limits(point_count := cloud.width * cloud.height)
    count_bytes = partial(check_limits, point_count)
    data = (
        inflate_bounded(content, count_bytes) if codec in ("zlib", "gzip") else decompress_bounded(content, count_bytes)
    )
    if data is content and point_count:
        raise InvalidInput(
            f"a CompressedPointCloud2 with format {quote_truncated(codec)} holds no zstd, zlib or Draco data; "
            "republish the topic as sensor_msgs/PointCloud2"
        )
    return _view_rows(cloud, np.frombuffer(data, np.uint8))


def _read_draco_rows(cloud: Any, content: bytes, check_limits: LimitCheck) -> Array:
    """Decode one Draco attribute per field. The encoder may have reordered the points and removed duplicates."""
    with closing(draco.DracoDecoder()) as decoder:
        attributes = list(decoder.decode_geometry(content, check_limits).attributes.values())
    if len(attributes) != len(cloud.fields):
        raise ValueError(f"a cloud has {len(cloud.fields)} fields and {len(attributes)} Draco attributes")
    dtype, point_count = _build_dtype(cloud), len(attributes[0])
    check_limits(point_count, point_count * dtype.itemsize)
    rows = np.zeros(point_count, dtype)
    for field, values in zip(cloud.fields, attributes, strict=True):
        column = rows[field.name]
        if values.size == 4 * column.size:  # packed colour is encoded as four channels
            values = values.view(column.dtype)
        column[...] = values.reshape(column.shape)
    return rows


def _read_livox(message: Message, check_limits: LimitCheck) -> Array:
    """View a Livox CustomMsg's points in place, since rosbags would build one Python object per point."""
    content, is_cdr = message.content, message.encoding == "cdr"
    byte_order = ">" if is_cdr and not content[1] & 1 else "<"
    # The frame id follows the stamp and 4 bytes: CDR's encapsulation header, or ROS 1's sequence number.
    offset = 16 + struct.unpack_from(byte_order + "I", content, 12)[0]
    offset += -(offset - 4) % 8 if is_cdr else 0
    # The fields are timebase, point_num, lidar_id and rsvd.
    *_, point_count = struct.unpack_from(byte_order + "QI4sI", content, offset)
    dtype = np.dtype([(name, byte_order + code) for name, code in _LIVOX_FIELDS.items()])
    point_step = dtype.itemsize + is_cdr  # CDR aligns each point to 4 bytes
    check_limits(point_count)
    if point_count and offset + 20 + point_step * (point_count - 1) + dtype.itemsize > len(content):
        raise ValueError("a message is too short for its points")
    return np.ndarray(point_count, dtype, content, offset + 20, (point_step,))
