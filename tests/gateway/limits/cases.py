"""Each documented request limit, with an input just beyond it. A header may declare more than its file contains."""

import io
import json
import sqlite3
import struct
from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import NamedTuple

import lzf
import numpy as np
import zstandard
from mcap.writer import CompressionType
from mcap.writer import Writer as McapWriter
from PIL import Image

from pointserve.cloud import MAX_POINTS
from pointserve.v1 import compact
from pointserve_placerec.store.archive import SIGNATURE
from tests.formats import samples
from tests.formats.recordings import POINT_CLOUD_TYPE
from tests.formats.samples import build_pcd_header, encode_npy

MAX_BYTES = 40 << 20  # the server's --max-bytes; the default would take seconds to send
MAP_NAME = "town"
POSE_OPTIONS = {"pose": "1,0,0,0,0,1,0,0,0,0,1,0"}
CAMERA_OPTIONS = {"intrinsics": "400,400,320,240", "camera_height": "1.6"}
METRIC_Z_UP = {"units": "m", "up": "z"}
POINT_LIMIT_TEXT, BYTE_LIMIT_TEXT = "limit is 16,000,000", f"limit is {MAX_BYTES:,}"


def encode_noise(count, *size):
    return encode_npy(((np.random.default_rng(0).random((count, 3), np.float32) - 0.5) * size).astype(np.float32))


def encode_column(count):
    """Encode noise that fills 2 × 2 × 300 m, too narrow for a second storey, over a floor that keeps it level."""
    rng = np.random.default_rng(0)
    floor = rng.uniform((-6, -6, 0), (6, 6, 0), (50_000, 3))
    return encode_npy(np.concatenate([floor, rng.uniform((-1, -1, 0), (1, 1, 300), (count, 3))]).astype(np.float32))


class Case(NamedTuple):
    rpc: str  # the RPC's name
    code: str
    message: str  # a substring of the error's detail
    body: Callable[[], bytes | list[bytes]] = lambda: encode_noise(200, 1, 1, 1)  # a file, or a clip's images
    options: Mapping[str, str] = MappingProxyType({})
    names: tuple[str, str] = MAP_NAME, "new"  # the map and the submap


def expect_too_large(rpc, message, *args, **kwargs):
    return Case(rpc, "too_large", message, *args, **kwargs)


def expect_invalid(rpc, message, *args, **kwargs):
    return Case(rpc, "invalid_input", message, *args, **kwargs)


def patch_bytes(content, offset, layout, value):
    struct.pack_into(layout, content := bytearray(content), offset, value)
    return bytes(content)


def encode_ply_header(count, before="", fields="xyz"):
    properties = "".join(f"property float {name}\n" for name in fields)
    return f"ply\nformat binary_little_endian 1.0\n{before}element vertex {count}\n{properties}end_header\n".encode()


def encode_npy_header(*shape):
    np.lib.format.write_array_header_1_0(file := io.BytesIO(), {"descr": "<f4", "fortran_order": False, "shape": shape})
    return file.getvalue()


def encode_las(count, compress):
    return patch_bytes(
        samples.serialize_las(samples.build_las(samples.generate_points(60)), compress), 247, "<Q", count
    )


def encode_compressed_pcd(count):
    compressed = lzf.compress(bytes(16 * count))
    return build_pcd_header("binary_compressed", count) + struct.pack("<II", len(compressed), 16 * count) + compressed


def encode_compressed_mcap(size):
    writer = McapWriter(file := io.BytesIO(), compression=CompressionType.ZSTD)
    writer.start("ros2")
    channel = writer.register_channel("/points", "cdr", writer.register_schema(POINT_CLOUD_TYPE, "ros2msg", b""))
    writer.add_message(channel, 1, bytes(size), 1)
    writer.finish()
    return file.getvalue()


def encode_compressed_bag(size):
    """Encode a ROS 2 bag whose only cloud is replaced with `size` compressed zeros."""
    database = sqlite3.connect(":memory:", autocommit=True)
    database.deserialize(samples.encode_bag("sqlite-zstd", samples.generate_points(6)))
    database.execute("update messages set data = ?", [zstandard.compress(bytes(size))])
    return database.serialize()


def encode_glb(copies, vertices, primitives=1):
    """Encode one mesh that `copies` nodes instantiate."""
    tree = {
        "scenes": [{"nodes": [*range(copies)]}],
        "nodes": [{"mesh": 0}] * copies,
        "meshes": [{"primitives": [{"attributes": {"POSITION": 0}, "mode": 0}] * primitives}],
        "accessors": [{"bufferView": 0, "componentType": 5126, "type": "VEC3", "count": vertices}],
        "bufferViews": [{"buffer": 0, "byteLength": 12 * vertices}],
        "buffers": [{"byteLength": 12 * vertices}],
    }
    text, points = json.dumps(tree).encode(), bytes(12 * vertices)
    body = struct.pack("<I4s", len(text), b"JSON") + text + struct.pack("<I4s", len(points), b"BIN") + points
    return struct.pack("<4sII", b"glTF", 2, 12 + len(body)) + body


def encode_clip(frame_count, width, height):
    Image.new("1", (width, height)).save(file := io.BytesIO(), "PNG")
    return [file.getvalue()] * frame_count


def encode_shell(radius):
    """Encode points that are all at `radius` from the sensor."""
    return encode_npy(np.concatenate([np.eye(3), -np.eye(3)]).repeat(10, axis=0) * radius)


def encode_map_archive(*lengths):
    header = json.dumps({"format": 1, "digests": []}).encode()
    return SIGNATURE + struct.pack("<I", len(header)) + header + struct.pack(f"<{len(lengths)}I", *lengths)


def make_prompt_options(count, length):
    return {"prompt": ",".join(f"{number:x>{length}}" for number in range(count))}


CASES = {
    "bytes": expect_too_large("Segment", BYTE_LIMIT_TEXT, lambda: bytes(MAX_BYTES + 1)),
    "bytes to inspect": expect_too_large("Inspect", BYTE_LIMIT_TEXT, lambda: bytes(MAX_BYTES + 1)),
    "bytes to analyze": expect_too_large(
        "Analyze", BYTE_LIMIT_TEXT, lambda: bytes(MAX_BYTES + 1), {"tasks": "segment"}
    ),
    "bytes of a submap": expect_too_large("PutSubmap", BYTE_LIMIT_TEXT, lambda: bytes(MAX_BYTES + 1), POSE_OPTIONS),
    "bytes of a clip": expect_too_large(
        "Locate", BYTE_LIMIT_TEXT, lambda: [bytes(MAX_BYTES // 5 + 1)] * 5, CAMERA_OPTIONS
    ),
    "points in PLY": expect_too_large("Segment", POINT_LIMIT_TEXT, lambda: encode_ply_header(MAX_POINTS + 1)),
    "points in PCD": expect_too_large("Instances", POINT_LIMIT_TEXT, lambda: build_pcd_header("ascii", MAX_POINTS + 1)),
    "points in NumPy": expect_too_large("Classify", POINT_LIMIT_TEXT, lambda: encode_npy_header(4001, 4000, 3)),
    "points in LAS": expect_too_large("Parts", POINT_LIMIT_TEXT, lambda: encode_las(MAX_POINTS + 1, False)),
    "points in OFF": expect_too_large("Inspect", POINT_LIMIT_TEXT, lambda: b"OFF\n%d 0 0\n" % (MAX_POINTS + 1)),
    "points, compact": expect_too_large(
        "Locate", POINT_LIMIT_TEXT, lambda: compact.HEADER.pack(compact.SIGNATURE, 2**32 - 1, 0.01, 0)
    ),
    "points in a GLB's scene": expect_too_large("Inspect", POINT_LIMIT_TEXT, lambda: encode_glb(4001, 4000)),
    "expanded LAZ": expect_too_large("Segment", BYTE_LIMIT_TEXT, lambda: encode_las(MAX_BYTES // 30, True)),
    "expanded PCD": expect_too_large("Segment", BYTE_LIMIT_TEXT, lambda: encode_compressed_pcd(MAX_BYTES // 16 + 1)),
    "expanded chunk": expect_too_large("Segment", BYTE_LIMIT_TEXT, lambda: encode_compressed_mcap(MAX_BYTES + 1)),
    "expanded message": expect_too_large("Segment", BYTE_LIMIT_TEXT, lambda: encode_compressed_bag(MAX_BYTES + 1)),
    "E57's XML": expect_too_large(
        "Inspect", "33,554,432", lambda: patch_bytes(samples.encode_e57(samples.generate_points(6)), 32, "<Q", 2**26)
    ),
    "GLB's JSON": expect_too_large("Inspect", "33,554,432", lambda: patch_bytes(encode_glb(1, 3), 12, "<I", 2**26)),
    "GLB's primitives": expect_too_large("Inspect", "100,000 primitives", lambda: encode_glb(1001, 3, primitives=100)),
    "GLB's nodes": expect_invalid("Inspect", "100,000", lambda: encode_glb(100_001, 3)),
    "PTS's scans": expect_too_large("Inspect", "10,000 scans", lambda: b"1\n1 2 3\n" * 10_001),
    "a header's bytes": expect_invalid(
        "Inspect", "header", lambda: encode_ply_header(1, "comment a\n" * 2**17) + bytes(12)
    ),
    "a header's fields": expect_invalid(
        "Inspect", "4096", lambda: encode_ply_header(1, fields=[*"xyz", *range(4094)]) + bytes(2**15)
    ),
    "an array's columns": expect_invalid("Inspect", "shape (2, 65)", lambda: encode_npy(np.zeros((2, 65)))),
    "columns": expect_invalid("Segment", "64", options={"columns": "65"}),
    "topic": expect_invalid("Segment", "256", options={"topic": "a" * 257}),
    "segment's votes": expect_invalid("Segment", "32", options={"votes": "33"}),
    "tiles": expect_too_large(
        "Segment", "limit is 10,000", lambda: encode_noise(30_000, 6e3, 6e3, 3), METRIC_Z_UP | {"frame": "world"}
    ),
    "instances' votes": expect_invalid("Instances", "8", options={"votes": "9"}),
    "a storey's width": expect_invalid(
        "Instances", "exceeds 2000 m", lambda: encode_noise(9000, 2200, 5, 3), METRIC_Z_UP
    ),
    "a storey's density": expect_invalid(
        "Instances", "minimum is 20", lambda: encode_noise(9000, 40, 40, 3), METRIC_Z_UP
    ),
    "points in a tile": expect_too_large(
        "Instances", "1,000,000", lambda: encode_column(1_300_000), METRIC_Z_UP | {"model": "hais-starter"}
    ),
    "an object's points": expect_invalid("Classify", "minimum is 64", lambda: encode_noise(63, 1, 1, 1)),
    "a prompt's names": expect_invalid("Parts", "limit is 32", options=make_prompt_options(33, 2)),
    "a prompt's name": expect_invalid("Parts", "limit is 64", options=make_prompt_options(1, 65)),
    "a prompt's length": expect_invalid("Parts", "limit is 4,096", options={"prompt": "a," * 2049}),
    "category": expect_invalid("Parts", "256", options={"category": "a" * 257}),
    "tasks": expect_invalid("Analyze", "name some of", options={"tasks": ",".join("abcdefghi")}),
    "matches": expect_invalid("Locate", "25", options={"top": "26"}),
    "a query's centre": expect_invalid(
        "Locate", "from its origin", lambda: encode_npy(samples.generate_points(600) + 100)
    ),
    "a submap's range": expect_invalid("PutSubmap", "500 m", lambda: encode_shell(600), POSE_OPTIONS | METRIC_Z_UP),
    "a submap's cells": expect_too_large(
        "PutSubmap", "limit is 32,768", lambda: encode_noise(40_000, 150, 150, 50), POSE_OPTIONS | METRIC_Z_UP
    ),
    "a map's name": expect_invalid("PutSubmap", "1 to 200", options=POSE_OPTIONS, names=("a" * 201, "a")),
    "a submap's id": expect_invalid("PutSubmap", "1 to 200", options=POSE_OPTIONS, names=(MAP_NAME, "a" * 201)),
    "a page of submaps": expect_invalid("ListSubmaps", "10000", bytes, {"limit": "10001"}),
    "a map file's part": expect_invalid(
        "ImportMap", "16,777,216", lambda: encode_map_archive(2**24 + 1), names=("other", "")
    ),
    "too few frames": expect_invalid("Locate", "at least 5", lambda: encode_clip(4, 640, 480), CAMERA_OPTIONS),
    "too many frames": expect_too_large("Locate", "limit is 200", lambda: encode_clip(201, 640, 480), CAMERA_OPTIONS),
    "an image's side": expect_invalid("Locate", "at least 96", lambda: encode_clip(5, 640, 95), CAMERA_OPTIONS),
    "an image's pixels": expect_too_large("Locate", "50,000,000", lambda: encode_clip(5, 10_000, 5001), CAMERA_OPTIONS),
    "a clip's pixels": expect_too_large(
        "Locate", "1,000,000,000", lambda: encode_clip(200, 2500, 2001), CAMERA_OPTIONS
    ),
    "the field of view": expect_invalid(
        "Locate", "150°", lambda: encode_clip(5, 640, 480), CAMERA_OPTIONS | {"intrinsics": "50,50,320,240"}
    ),
}
