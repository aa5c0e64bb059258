"""A small file in each format and encoding, for test_every_format.py and as the fuzzer's seed corpus."""

import io
import json
import struct
import tempfile
from functools import partial
from pathlib import Path

import DracoPy
import laspy
import lzf
import numpy as np
import pye57
import trimesh
from laspy.vlrs.known import WktCoordinateSystemVlr
from laspy.vlrs.vlrlist import VLRList

from pointserve.cloud import Cloud
from pointserve.formats.readers import bags
from pointserve.formats.writers import ply
from pointserve.v1 import compact
from tests.formats.recordings import (
    build_cloud_message,
    build_compressed_message,
    build_livox_message,
    encode_unindexed_mcap,
    write_bag,
)

METRE_WKT = 'PROJCRS["UTM",BASEGEOGCRS["W",ANGLEUNIT["degree",0.01745]],AXIS["x",east,LENGTHUNIT["metre",1]]]'


def generate_points(count, seed=0):
    """Return `count` rows of x, y, z and intensity, in multiples of 0.25, which every format stores exactly.

    `count` must be a multiple of 6.
    """
    return (np.random.default_rng(seed).integers([-240, -240, -12, 1], [240, 240, 0, 5], (count, 4)) / 4).astype("f4")


def encode_text(rows, header="", separator=" "):
    return (header + "".join(separator.join(map(repr, row)) + "\n" for row in rows.tolist())).encode()


def encode_ascii_ply(rows):
    return _build_ply_header("ascii", len(rows)) + encode_text(rows)


def encode_big_endian_ply(rows):
    preceding_elements = "element camera 1\nproperty uchar k\n"
    return _build_ply_header("binary_big_endian", len(rows), preceding_elements) + b"\n" + rows.astype(">f4").tobytes()


def _build_ply_header(encoding, count, preceding_elements=""):
    fields = "".join(f"property float {name}\n" for name in ("x", "y", "z", "scalar_Intensity"))
    return f"ply\nformat {encoding} 1.0\n{preceding_elements}element vertex {count}\n{fields}end_header\n".encode()


def build_pcd_header(encoding, count):
    fields = "FIELDS x y z intensity\nSIZE 4 4 4 4\nTYPE F F F F\nCOUNT 1 1 1 1"
    return f"# .PCD v0.7\nVERSION 0.7\n{fields}\nWIDTH {count}\nHEIGHT 1\nDATA {encoding}\n".encode()


def encode_compressed_pcd(rows):
    packed = lzf.compress(rows.T.tobytes(), 2 * rows.nbytes)
    return build_pcd_header("binary_compressed", len(rows)) + struct.pack("<II", len(packed), rows.nbytes) + packed


def encode_npy(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


def build_las(rows, point_format=7, wkt=METRE_WKT, version=None, origin=(0, 0, 0)):
    las = laspy.create(point_format=point_format, file_version=version)
    las.header.scales, las.header.offsets = np.full(3, 0.001), np.array(origin, float)
    las.add_extra_dim(laspy.ExtraBytesParams("Height", "i2", scales=[0.5], offsets=[0], no_data=[-9999]))
    las.x, las.y, las.z = (rows[:, :3] + las.header.offsets).T
    las.classification, las.Height = np.arange(len(rows)) % 20, np.full(len(rows), 1.5)
    if point_format > 5:
        las.evlrs, las.header.global_encoding.wkt = VLRList([WktCoordinateSystemVlr(wkt)]), True
    return las


def serialize_las(las, compress=False):
    las.write(file := io.BytesIO(), do_compress=compress)
    return file.getvalue()


def encode_e57(rows):
    with tempfile.TemporaryDirectory() as directory:
        with pye57.E57(str(path := Path(directory, "a.e57")), "w") as file:
            names = "cartesianX", "cartesianY", "cartesianZ", "intensity"
            file.write_scan_raw(dict(zip(names, rows.T.astype(float).copy(), strict=True)))
        return path.read_bytes()


def encode_bag(container, rows, build_message=build_cloud_message):
    with tempfile.TemporaryDirectory() as directory:
        (file,) = bags.list_bag_files(write_bag(Path(directory, container), {"/points": [rows]}, build_message))
        return file.read_bytes()


def encode_mesh(file_type, rows, **options):
    colours = (rows[:, :3] * 4).astype(int) % 256
    mesh = trimesh.Trimesh(rows[:, :3], np.arange(len(rows)).reshape(-1, 3), vertex_colors=colours, process=False)
    content = mesh.export(file_type=file_type, **options)
    return content.encode() if isinstance(content, str) else content


def encode_ptx(rows, pose=None):
    """Encode one scan of two grid columns. `pose` maps column vectors, and is written transposed."""
    matrix = (np.eye(4) if pose is None else pose).T
    counts = f"2\n{len(rows) // 2}\n"
    return encode_text(matrix[[3, 0, 1, 2], :3], counts) + encode_text(matrix) + encode_text(rows)


def encode_draco_glb(xyz, faces, attributes=None, **options):
    """Encode a mesh. `attributes` maps a glTF attribute name to its accessor and values. `options` go to DracoPy."""
    attributes = attributes or {}
    generic = {5 + index: values for index, (_, values) in enumerate(attributes.values())}
    stream = DracoPy.encode(xyz, faces, generic_attributes=generic or None, **options)
    position_id = next(
        attribute["unique_id"] for attribute in DracoPy.decode(stream).attributes if not attribute["attribute_type"]
    )
    names = ["POSITION", *attributes]
    accessors = [{"componentType": 5126, "type": "VEC3"}, *(accessor for accessor, _ in attributes.values())]
    extension = {"bufferView": 0, "attributes": dict(zip(names, [position_id, *generic], strict=True))}
    primitive = {"attributes": {name: index for index, name in enumerate(names)}, "indices": len(names)}
    gltf = {
        "asset": {"version": "2.0"},
        "extensionsRequired": ["KHR_draco_mesh_compression"],
        "meshes": [{"primitives": [primitive | {"extensions": {"KHR_draco_mesh_compression": extension}}]}],
        "accessors": [
            *(accessor | {"count": len(xyz)} for accessor in accessors),
            {"componentType": 5125, "type": "SCALAR", "count": faces.size},
        ],
        "bufferViews": [{"buffer": 0, "byteLength": len(stream)}],
        "buffers": [{"byteLength": len(stream)}],
    }
    text = json.dumps(gltf).encode()
    body = struct.pack("<I4s", len(text), b"JSON") + text + struct.pack("<I4s", len(stream), b"BIN") + stream
    return struct.pack("<4sII", b"glTF", 2, 12 + len(body)) + body


def encode_exact_draco_glb(rows):
    """Encode with a quantisation step of 1/64, which represents the output of `generate_points` exactly."""
    grid = {"quantization_bits": 14, "quantization_range": (2**14 - 1) / 64, "quantization_origin": [-64] * 3}
    return encode_draco_glb(rows[:, :3], np.arange(len(rows)).reshape(-1, 3), preserve_order=True, **grid)


# Each function takes the output of `generate_points`.
SAMPLES = {
    "ascii.ply": encode_ascii_ply,
    "little.ply": lambda rows: ply.encode_ply(dict(zip([*"xyz", "intensity"], rows.T, strict=True)), ["é\nend_header"]),
    "big.ply": encode_big_endian_ply,
    "mesh.ply": partial(encode_mesh, "ply"),
    "ascii-mesh.ply": partial(encode_mesh, "ply", encoding="ascii"),
    "ascii.pcd": lambda rows: build_pcd_header("ascii", len(rows)) + encode_text(rows),
    "binary.pcd": lambda rows: build_pcd_header("binary", len(rows)) + rows.tobytes(),
    "compressed.pcd": encode_compressed_pcd,
    "plain.npy": encode_npy,
    "columns.npy": lambda rows: encode_npy(np.asfortranarray(rows.astype(">f8"))),
    "organised.npy": lambda rows: encode_npy(rows[None]),
    "named.npy": lambda rows: encode_npy(np.rec.fromarrays(rows.T, names="X,Y,Z,Reflectivity")),
    "a.psz": lambda rows: compact.encode_cloud(Cloud.from_array(rows), step=0.25),
    "a.bin": np.ndarray.tobytes,
    "float64.bin": lambda rows: rows.astype("<f8").tobytes(),
    "old.las": lambda rows: serialize_las(build_las(rows, 3)),
    "new.las": lambda rows: serialize_las(build_las(rows, 7)),
    "old.laz": lambda rows: serialize_las(build_las(rows, 3), compress=True),
    "new.laz": lambda rows: serialize_las(build_las(rows, 7), compress=True),
    "a.e57": encode_e57,
    "plain.bag": partial(encode_bag, "plain.bag"),
    "bz2.bag": partial(encode_bag, "bz2.bag"),
    "lz4.bag": partial(encode_bag, "lz4.bag"),
    "indexed.mcap": partial(encode_bag, "mcap"),
    "bare.mcap": encode_unindexed_mcap,
    "plain.db3": partial(encode_bag, "sqlite"),
    "zstd.db3": partial(encode_bag, "sqlite-zstd"),
    "livox.bag": partial(encode_bag, "plain.bag", build_message=build_livox_message),
    **{
        f"{codec}-cloud.mcap": partial(encode_bag, "mcap", build_message=partial(build_compressed_message, codec=codec))
        for codec in ("zstd", "zlib", "draco")
    },
    "a.ptx": encode_ptx,
    "draco.glb": encode_exact_draco_glb,
    "a.glb": partial(encode_mesh, "glb"),
    "a.off": partial(encode_mesh, "off"),
    "a.obj": partial(encode_mesh, "obj"),
    "binary.stl": partial(encode_mesh, "stl"),
    "ascii.stl": partial(encode_mesh, "stl_ascii"),
    "a.xyz": encode_text,
    "a.pts": lambda rows: encode_text(rows, f"{len(rows)}\n"),
    "a.csv": lambda rows: encode_text(rows, '"X (m)";Y;Z;intensity\r\n', ";").replace(b".", b","),
}
# These have no point count and no end marker, so a truncated file may be valid.
UNDETECTABLE_TRUNCATION = {"a.bin", "float64.bin", "a.obj", "a.xyz", "a.csv"}
