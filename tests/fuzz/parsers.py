"""Fuzz the readers of every format and of exported maps, and the writers with each cloud that was read.

    python tests/fuzz/parsers.py DIRECTORY [libFuzzer's flags]
    python tests/fuzz/parsers.py DIRECTORY DIRECTORY/crash-...      # reproduce one input

DIRECTORY holds the corpus, which is seeded with the tests' samples, and any failing inputs. A failure is an exception
other than PointserveError, a crash, 10 s on one input, or 1.5 GB of memory. The default -max_total_time is ten minutes.

An input is a file followed by two bytes, which select its filename and the output format. The text tokenizer reads by
address without bounds checks, so each file is placed directly before an unreadable guard page.
"""

# ruff: noqa: E402
import ctypes
import hashlib
import json
import logging
import mmap
import os
import random
import struct
import sys
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any

ROOT, WORK_DIRECTORY = Path(__file__).parents[2], Path(sys.argv[1])
sys.path.insert(0, str(ROOT))
os.environ |= {"NUMBA_BOUNDSCHECK": "1", "NUMBA_CACHE_DIR": str(WORK_DIRECTORY / "numba"), "RAYON_NUM_THREADS": "1"}

import atheris
import numpy as np

# numba cannot compile instrumented code, so modules with kernels are imported first or excluded.
import pointserve.geometry.transforms
import pointserve.task  # noqa: F401

_KERNEL_MODULES = ["pointserve.formats.readers.text_tokenizer", "pointserve.formats.readers.kernels"]
with atheris.instrument_imports(
    include=["pointserve", "pointserve_placerec", "laspy", "mcap", "rosbags"], exclude=_KERNEL_MODULES
):
    from pointserve.formats import SUFFIXES, preload_modules, read_cloud
    from pointserve.formats.writers import OUTPUT_FORMATS, png
    from pointserve_placerec.store import archive

    preload_modules()

from pointserve.cloud import Cloud, check_byte_count, check_point_count
from pointserve.errors import PointserveError
from pointserve.runtime.jit import jit
from pointserve_placerec.store.base import encode_pose
from tests.formats import samples
from tests.formats.readers import test_meshes, test_text
from tests.formats.results import CARD, encode_output, make_result

MAX_INPUT_BYTES, MAX_POINT_COUNT, MAX_DECODED_BYTES = 48 << 10, 20_000, 4 << 20
FILENAMES = ["", "a.pcd.bin", *(f"a{suffix}" for suffix in SUFFIXES)]
EDGE_CASE_VALUES = [
    -1,
    0,
    1,
    2,
    5,
    6,
    255,
    5121,
    2**31,
    10**30,
    1e308,
    0.5,
    None,
    True,
    "",
    "VEC4",
    [],
    {},
    [0],
    [0, 0, 0, 0],
]
DICTIONARY_TOKENS = """
    nan inf -nan(ind) 1e999 1e-999 99999999999 4294967295 #N/A // \\" x y z rgb rgba red green blue intensity label
    classification confidence f_dc_0 lat lon (mm) element property list vertex face vertex_indices uchar char double
    uint64 binary_big_endian ascii COUNT POINTS HEIGHT COFF NOFF mtllib COLOR= '<f2' '<c8' '|b1' '<U3' '<M8' '<f16' True
    LASF_Projection LASF_Spec VERT_CS[ UNIT[ copc DRACO zlib X1 Points_m_XYZ:0 reflectivity
"""

_pages = mmap.mmap(-1, MAX_INPUT_BYTES + mmap.PAGESIZE)
_guard = ctypes.addressof(ctypes.c_char.from_buffer(_pages, MAX_INPUT_BYTES))
assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(_guard), mmap.PAGESIZE, 0) == 0


def check_limits(points: int, size: int = 0) -> None:
    check_point_count(points, MAX_POINT_COUNT)
    check_byte_count(size, MAX_DECODED_BYTES)


def fuzz_input(data: bytes) -> None:
    content, (name, output) = data[:-2], data[-2:].rjust(2)
    if content.startswith(archive.SIGNATURE):
        return fuzz_map_archive(content, chunk_units=name + 1)
    guarded = memoryview(_pages)[MAX_INPUT_BYTES - len(content) : MAX_INPUT_BYTES]
    guarded[:] = content
    try:
        cloud = read_cloud(
            guarded, FILENAMES[name % len(FILENAMES)], 3 + output % 5 if output > 230 else None, check_limits
        )
    except PointserveError:
        return None
    check_cloud(cloud)
    if np.isfinite(cloud.xyz).all(axis=1).any():  # every task rejects a cloud with no finite point
        fuzz_output(cloud, list(OUTPUT_FORMATS)[output % len(OUTPUT_FORMATS)])
    return None


def fuzz_map_archive(content: bytes, chunk_units: int) -> None:
    with suppress(PointserveError):
        reader = archive.ArchiveReader()
        for start in range(0, len(content), 16 * chunk_units):
            reader.feed(content[start : start + 16 * chunk_units])
        reader.finish()


def check_cloud(cloud: Cloud) -> None:
    count = len(cloud)
    assert count <= MAX_POINT_COUNT and cloud.xyz.shape == (count, 3) and cloud.xyz.dtype in (np.float32, np.float64)
    assert cloud.intensity is None or (cloud.intensity.shape, cloud.intensity.dtype) == ((count,), np.float32)
    assert cloud.rgb is None or (cloud.rgb.shape, cloud.rgb.dtype) == ((count, 3), np.uint8)
    assert cloud.faces is None or 0 <= cloud.faces.min() <= cloud.faces.max() < count
    assert all(values.shape == (count,) and values.dtype.kind in "fiub" for values in cloud.fields.values())
    json.dumps([*cloud.fields, *cloud.warnings], ensure_ascii=False).encode()


def fuzz_output(cloud: Cloud, output: str) -> None:
    result = make_result(cloud, instances=len(cloud) % 2)
    if output == "png":
        png.render_png(result, CARD, cloud, size=(png.LEGEND_WIDTH_PX + 48, 128))
        return
    try:
        written = encode_output(output, cloud, result)
    except PointserveError:
        return
    if output in ("ply", "pcd", "las", "laz"):
        assert np.array_equal(read_cloud(written).fields["label"], result.labels)


def mutate_input(data: bytes, max_size: int, seed: int) -> bytes:
    """Mutate `data`, keeping GLB JSON and E57 checksums valid, which random byte changes rarely do."""
    rng = random.Random(seed)
    if data.startswith(b"glTF") and rng.random() < 0.7:
        with suppress(ValueError, TypeError, IndexError, RecursionError, struct.error):
            return (test_meshes.edit_glb(data[:-2], lambda gltf: mutate_json(gltf, rng)) + data[-2:])[:max_size]
    mutated: bytes = atheris.Mutate(data, max_size)
    if data.startswith(b"ASTM-E57") and len(mutated) == len(data):
        update_page_checksums(pages := np.frombuffer(mutated, np.uint8).copy())
        return pages.tobytes()
    return mutated


def mutate_json(node: Any, rng: random.Random) -> None:
    key = rng.choice(list(node) if isinstance(node, dict) else range(len(node)))
    if isinstance(node[key], dict | list) and node[key] and rng.random() < 0.9:
        mutate_json(node[key], rng)
    elif rng.random() < 0.1:
        del node[key]
    else:
        node[key] = rng.choice(EDGE_CASE_VALUES)


@jit
def update_page_checksums(content: Any) -> None:
    """Write the CRC-32C at the end of each 1,024-byte E57 page."""
    for start in range(0, len(content) - 1023, 1024):
        crc = 0xFFFFFFFF
        for byte in content[start : start + 1020]:
            crc ^= byte
            for _ in range(8):
                crc = crc >> 1 ^ 0x82F63B78 * (crc & 1)
        for i in range(4):
            content[start + 1020 + i] = ~crc >> 24 - 8 * i & 255


def add_optional_gltf_features(gltf: Any) -> None:
    gltf["nodes"][-1] |= {"rotation": [0, 0, 0, 1], "scale": [1, 2, 3], "translation": [1, 2, 3], "children": []}
    gltf["accessors"][1]["sparse"] = {
        "count": 1,
        "indices": {"bufferView": 0, "componentType": 5125},
        "values": {"bufferView": 1},
    }
    gltf["samplers"], gltf["textures"][0]["sampler"] = [{"wrapS": 33071, "wrapT": 33648}], 0


def build_seed_corpus() -> dict[str, bytes]:
    rows = samples.generate_points(12)
    files = {name: encode(rows) for name, encode in samples.SAMPLES.items()}
    files |= {f"{encoding}.ply": test_meshes.encode_house_ply(encoding) for encoding in ("ascii", "binary_big_endian")}
    files |= {f"{i}.csv": text.encode() for i, text in enumerate(test_text.TEXT_VARIANTS)}
    files |= {f"{i}.laz": samples.serialize_las(samples.build_las(rows, i), compress=True) for i in (0, 5, 8, 10)}
    files["textured.glb"] = test_meshes.edit_glb(test_meshes.encode_textured_glb(), add_optional_gltf_features)
    files["two-scans.ptx"] = samples.encode_ptx(rows) * 2
    files["wide.xyz"] = samples.encode_text(np.hstack([rows, np.abs(rows * 4)]))
    files["long.bin"] = samples.generate_points(240).tobytes()
    choices = {name: FILENAMES.index(f"a{Path(name).suffix}") for name in files}
    inputs = {
        f"{name}-{i}": files[name] + bytes([choices[name], i]) for name in files for i in range(3, len(OUTPUT_FORMATS))
    }
    return inputs | {"map": _build_map_archive() + b"\0\0"}


def _build_map_archive() -> bytes:
    record = encode_pose(np.eye(4))
    parts = [b'{"format": 1, "digests": ["a"]}', b"compressor", b"first", record, b"codes", b"descriptor", b""]
    body = archive.SIGNATURE + b"".join(len(part).to_bytes(4, "little") + part for part in parts)
    return body + b"\x20\0\0\0" + hashlib.sha256(body).digest()


def main() -> None:
    (corpus := WORK_DIRECTORY / "corpus").mkdir(parents=True, exist_ok=True)
    for name, content in build_seed_corpus().items():
        (corpus / name).write_bytes(content)
    (dictionary_path := WORK_DIRECTORY / "words").write_text(
        "".join(f'"{word}"\n' for word in DICTIONARY_TOKENS.split())
    )
    png.MESH_SAMPLE_COUNT = 1000
    logging.disable()
    warnings.simplefilter("ignore")
    limits = (
        "-max_total_time=600",
        "-timeout=10",
        "-rss_limit_mb=1500",
        f"-max_len={MAX_INPUT_BYTES}",
        "-print_final_stats=1",
    )
    arguments = sys.argv[2:]
    inputs = [] if any(not argument.startswith("-") for argument in arguments) else [str(corpus)]
    flags = [
        sys.argv[0],
        *limits,
        f"-dict={dictionary_path}",
        f"-artifact_prefix={WORK_DIRECTORY}/",
        *arguments,
        *inputs,
    ]
    atheris.Setup(flags, fuzz_input, custom_mutator=mutate_input)
    atheris.Fuzz()


if __name__ == "__main__":
    main()
