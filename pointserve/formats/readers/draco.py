"""Draco-compressed meshes and point clouds, as embedded in GLB files and ROS messages.

DracoPy allocates whatever a stream declares, so the declared counts are parsed and checked first. A mesh declares
its attributes only after its compressed connectivity, so one that could be large is decoded under a memory limit.
"""

import io
import pickle
import struct
import subprocess
import sys
from subprocess import DEVNULL, PIPE
from typing import Any, NamedTuple

import numpy as np

from pointserve.cloud import Array
from pointserve.formats.readers import draco_worker
from pointserve.formats.readers.source import LimitCheck, import_extra

SIGNATURE = b"DRACO"
_HEADER = struct.Struct("<5sBBBBH")
_POINT_CLOUD, _SEQUENTIAL, _METADATA_FLAG = 0, 0, 0x8000
_UINT8, _FLOAT64 = 2, 10
_ITEM_SIZES = {1: 1, 2: 1, 3: 2, 4: 2, 5: 4, 6: 4, 7: 8, 8: 8, 9: 4, 10: 8, 11: 1}
_MAX_EXPANSION = 408  # bytes per point per stream byte: 5 bytes declare an attribute of 255 doubles
_BASE_MEMORY_BYTES, _BYTES_PER_ELEMENT = 64 << 20, 512  # an element is a vertex or a face
_MAX_METADATA_DEPTH = 8
_MAX_LIST_LENGTH = 256  # of attributes, and of metadata entries


class DracoGeometry(NamedTuple):
    attributes: dict[int, Array]  # (N, components) by unique id, in the stream's order
    faces: Array | None


class DracoDecoder:
    """Decodes Draco streams. Use it inside `wrap_library_errors`, and close it to stop its worker process."""

    def __init__(self) -> None:
        self._worker: subprocess.Popen[bytes] | None = None

    def decode_geometry(self, content: bytes, check_limits: LimitCheck) -> DracoGeometry:
        library = import_extra("DracoPy", "draco", "Draco compression")
        stream = io.BytesIO(content)
        geometry_type, method = _read_header(stream)
        if geometry_type == _POINT_CLOUD:
            point_count = int.from_bytes(stream.read(4), "little")
            point_size, float64_ids = _rewrite_attribute_table(stream)
            check_limits(point_count, point_count * point_size)
            attributes = _index_attributes(library.decode(stream.getvalue()).attributes)
            return DracoGeometry(attributes | {key: attributes[key].view("<f8") for key in float64_ids}, None)
        point_count, face_count = _read_mesh_counts(stream, method)
        check_limits(point_count, 12 * (point_count + face_count))
        if max(point_count, 3 * face_count) * len(content) * _MAX_EXPANSION <= _BASE_MEMORY_BYTES:
            mesh = library.decode(content)
            return DracoGeometry(_index_attributes(mesh.attributes), mesh.faces)
        return self._decode_in_worker(content, _BASE_MEMORY_BYTES + _BYTES_PER_ELEMENT * (point_count + face_count))

    def close(self) -> None:
        if self._worker:
            self._worker.kill()
            self._worker.communicate()

    def _decode_in_worker(self, content: bytes, memory_limit_bytes: int) -> DracoGeometry:
        command = sys.executable, "-P", draco_worker.__file__
        self._worker = self._worker or subprocess.Popen(command, stdin=PIPE, stdout=PIPE, stderr=DEVNULL)
        assert self._worker.stdin and self._worker.stdout
        try:
            pickle.dump((content, memory_limit_bytes), self._worker.stdin)
            self._worker.stdin.flush()
            attributes, faces = pickle.load(self._worker.stdout)
        except (EOFError, BrokenPipeError, pickle.UnpicklingError):
            raise ValueError(f"a Draco mesh is invalid, or needs over {memory_limit_bytes >> 20} MiB") from None
        return DracoGeometry(_index_attributes(attributes), faces)


def _index_attributes(attributes: list[dict[str, Any]]) -> dict[int, Array]:
    return {attribute["unique_id"]: np.ascontiguousarray(attribute["data"]) for attribute in attributes}


def _read_header(stream: io.BytesIO) -> tuple[int, int]:
    """Return the geometry type and the encoding method, and skip any metadata."""
    signature, major, minor, geometry_type, method, flags = _HEADER.unpack(stream.read(_HEADER.size))
    if signature != SIGNATURE or (major, minor) < (2, 2):
        raise ValueError("the data is not a Draco stream of version 2.2 or later")
    if flags & _METADATA_FLAG:
        for _ in range(_read_list_length(stream)):
            _read_varint(stream)
            _skip_metadata(stream)
        _skip_metadata(stream)
    return geometry_type, method


def _read_mesh_counts(stream: io.BytesIO, method: int) -> tuple[int, int]:
    """Return the vertex count and the face count."""
    if method == _SEQUENTIAL:
        face_count = _read_varint(stream)
        return _read_varint(stream), face_count
    stream.read(1)  # Edgebreaker's traversal type
    return _read_varint(stream), _read_varint(stream)


def _rewrite_attribute_table(stream: io.BytesIO) -> tuple[int, set[int]]:
    """Return a point's size in bytes, and the ids of the float64 attributes, which are redeclared as bytes.

    DracoPy rounds float64, such as a timestamp, to float32. Draco stores it uncompressed, so its bytes decode alike.
    """
    if stream.read(1) != b"\1":
        raise ValueError("a Draco point cloud must have exactly one attribute decoder")
    point_size, float64_ids = 0, set()
    for _ in range(_read_list_length(stream)):
        offset = stream.tell()
        _, data_type, component_count, _ = stream.read(4)
        unique_id, attribute_size = _read_varint(stream), component_count * _ITEM_SIZES[data_type]
        point_size += attribute_size
        if data_type == _FLOAT64:
            stream.getbuffer()[offset + 1 : offset + 3] = bytes([_UINT8, attribute_size])
            float64_ids.add(unique_id)
    return point_size, float64_ids


def _skip_metadata(stream: io.BytesIO, depth: int = 0) -> None:
    if depth > _MAX_METADATA_DEPTH:
        raise ValueError(f"Draco metadata is nested more than {_MAX_METADATA_DEPTH} levels deep")
    for _ in range(_read_list_length(stream)):
        stream.seek(ord(stream.read(1)), io.SEEK_CUR)
        stream.seek(_read_varint(stream), io.SEEK_CUR)
    for _ in range(_read_list_length(stream)):
        stream.seek(ord(stream.read(1)), io.SEEK_CUR)
        _skip_metadata(stream, depth + 1)


def _read_list_length(stream: io.BytesIO) -> int:
    if (length := _read_varint(stream)) > _MAX_LIST_LENGTH:
        raise ValueError(f"a Draco header lists {length:,} entries and the limit is {_MAX_LIST_LENGTH}")
    return length


def _read_varint(stream: io.BytesIO) -> int:
    value = 0
    for shift in range(0, 35, 7):
        if not (byte := stream.read(1)):
            break
        value |= (byte[0] & 0x7F) << shift
        if byte[0] < 0x80:
            return value
    raise ValueError("the Draco header is truncated")
