"""The table of input formats, format detection, and discovery of cloud files in a directory."""

import re
from collections.abc import Callable
from importlib import import_module
from pathlib import Path, PurePath
from typing import NamedTuple

import numpy as np

from pointserve.cloud import Cloud, check_byte_count
from pointserve.errors import InvalidInput, NotFound, quote_truncated
from pointserve.formats.readers import bags, e57, glb, las, meshes, npy, pcd, ply, ptx, raw_floats, text
from pointserve.formats.readers.bags.ouster import find_metadata_files
from pointserve.formats.readers.source import LimitCheck, Source, check_default_limits
from pointserve.v1 import compact


class Format(NamedTuple):
    name: str
    suffixes: tuple[str, ...]
    read: Callable[[Source], Cloud]
    signature: bytes | None = None  # regular expression that matches the first bytes
    sniff: Callable[[bytes | memoryview], bool] | None = None  # detects the format with no signature or filename
    lazy_imports: tuple[str, ...] = ()  # slow modules that `read` imports on first use; see `preload_modules`


_BOM = rb"(\xef\xbb\xbf)?\s*"
_COMMENTS = _BOM + rb"(#[^\r\n]*[\r\n]\s*)*"
_TEXT_SUFFIXES = (".xyz", ".pts", ".xyzrgb", ".xyzn", ".asc", ".csv", ".tsv", ".txt")
_BAG_IMPORTS = ("pointserve.formats.readers.bags.decoders", "lz4.frame", "zstandard")
FORMATS = (
    Format("PLY", (".ply",), ply.read_ply, _BOM + rb"(?i:ply)[ \t]*[\r\n]"),
    Format("PCD", (".pcd",), pcd.read_pcd, _COMMENTS + rb"(?i:VERSION|FIELDS)[ \t]"),
    Format("NumPy", (".npy",), npy.read_npy, rb"\x93NUMPY"),
    Format(
        "compact", (".psz",), lambda source: compact.decode_cloud(source.data, source.check_limits), compact.SIGNATURE
    ),
    Format("KITTI or nuScenes", (".bin",), raw_floats.read_raw_floats, sniff=raw_floats.is_raw_floats),
    Format(
        "LAS",
        (".las", ".laz"),
        las.read_las,
        b"LASF",
        lazy_imports=("laspy", "pyproj", "pointserve.formats.readers.kernels"),
    ),
    Format("E57", (".e57",), e57.read_e57, b"ASTM-E57"),
    Format("PTX", (".ptx",), ptx.read_ptx, _BOM + ptx.SIGNATURE),
    Format("ROS 1 bag", (".bag",), bags.read_bag, b"#ROSBAG", lazy_imports=(*_BAG_IMPORTS, "rosbags.rosbag1")),
    Format("MCAP", (".mcap",), bags.read_bag, b"\x89MCAP", lazy_imports=(*_BAG_IMPORTS, "mcap.reader")),
    Format("ROS 2 bag", (".db3",), bags.read_bag, b"SQLite format 3", lazy_imports=(*_BAG_IMPORTS, "sqlite3")),
    Format("GLB", (".glb",), glb.read_glb, b"glTF", lazy_imports=("PIL.Image", "scipy.spatial.transform")),
    Format("OFF", (".off",), meshes.read_off, _COMMENTS + rb"(?i:(ST)?C?N?OFF)[\s0-9]"),
    Format("STL", (".stl",), meshes.read_stl, sniff=meshes.is_stl),
    Format("OBJ", (".obj",), meshes.read_obj, sniff=meshes.is_obj),
    Format(
        "text",
        _TEXT_SUFFIXES,
        text.read_text,
        sniff=text.is_point_table,
        lazy_imports=("pointserve.formats.readers.text_tokenizer",),
    ),
)
SUFFIXES = tuple(suffix for input_format in FORMATS for suffix in input_format.suffixes)

# Detected so that the error can name them, and so that none is mistaken for raw floats.
_UNSUPPORTED_SIGNATURES = {
    b"PK\x03\x04": "a zip archive or a spreadsheet",
    b"\x1f\x8b\x08\x00": "gzip",
    b"\x1f\x8b\x08\x08": "gzip",
    b"\x28\xb5\x2f\xfd": "zstd",
    b"\x89PNG": "a PNG image",
}
# pcap in either byte order, with microsecond or nanosecond times; and pcapng.
_CAPTURE_SIGNATURE = re.compile(
    rb"(\xd4\xc3|\x4d\x3c)\xb2\xa1\x02\0|\xa1\xb2(\xc3\xd4|\x3c\x4d)\0\x02|\n\r\r\n.{4}(\x1a\x2b<M|M<\x2b\x1a)",
    re.DOTALL,
)
# In a directory, files with these suffixes are often not clouds. Numeric files with a sidecar stem never are.
GENERIC_TEXT_SUFFIXES = (".txt", ".csv", ".tsv", ".asc")
_SIDECAR_STEM = re.compile(r"(?i)(.*[-_.])?(poses?|positions?|calib\w*|times\w*|trajectory|odom\w*|gps|imu)([-_.]\D*)?")


def preload_modules() -> None:
    """Import the modules that readers and writers import on first use, so that no request waits for them.

    Their numba kernels have fixed signatures that accept any file layout, so the import compiles all of them.
    """
    from pointserve.formats.writers import OUTPUT_FORMATS

    for module_names in [row.lazy_imports for row in FORMATS] + [row.lazy_imports for row in OUTPUT_FORMATS.values()]:
        for module_name in module_names:
            import_module(module_name)


def is_cheap_to_read(data: bytes | memoryview, filename: str) -> bool:
    """Return whether `data` is small and needs no parsing, so that decoding it costs less than a thread switch."""
    return len(data) <= 4 << 20 and (filename.endswith(".bin") or data[:6] == b"\x93NUMPY")


def read_cloud(
    data: bytes | memoryview,
    filename: str = "",
    columns: int | None = None,
    check_limits: LimitCheck = check_default_limits,
    topic: str | None = None,
) -> Cloud:
    """Decode `data`, without a copy where possible. `columns` is the number of values per point of a raw .bin."""
    if not len(data):
        raise InvalidInput("the cloud is empty: received 0 bytes")
    with np.errstate(all="ignore"):  # the floats may be any bit pattern
        input_format = _detect_format(data, filename, columns)
        return input_format.read(Source(memoryview(data), filename, columns, topic, check_limits))


def _detect_format(data: bytes | memoryview, filename: str, columns: int | None) -> Format:
    head, remedy = bytes(data[:4096]), f"send one of {', '.join(SUFFIXES)}"
    for signature, name in _UNSUPPORTED_SIGNATURES.items():
        if head.startswith(signature):
            raise InvalidInput(f"the content is {name}, which is not supported; {remedy}")
    if _CAPTURE_SIGNATURE.match(head):
        raise InvalidInput(
            "the content is a packet capture, which cannot be decoded without its sensor's metadata; save an Ouster "
            "capture as NAME.pcap beside NAME.json and run `pointserve segment NAME.pcap -o DIRECTORY`, with or "
            "without --server, or convert it to a bag or to PCD with the sensor maker's tools"
        )
    by_signature = next((row for row in FORMATS if row.signature and re.match(row.signature, head)), None)
    suffix = PurePath(filename).suffix.lower() or (".bin" if columns and not by_signature else "")
    by_suffix = next((row for row in FORMATS if suffix in row.suffixes), None)
    if by_signature and by_suffix and by_suffix.name == "text":  # browsers and editors give any text file such a suffix
        return by_signature
    if by_suffix and by_suffix is not by_signature and (by_signature or by_suffix.signature):
        mismatch = f"does not start as a {by_suffix.name} file does"
        mismatch = f"is {by_signature.name}; rename it to {by_signature.suffixes[0]}" if by_signature else mismatch
        raise InvalidInput(f"{quote_truncated(filename)} is named {suffix} but its content {mismatch}")
    # Raw floats are tried last, since part of a binary STL can look like them.
    candidates = sorted((row for row in FORMATS if not suffix), key=lambda row: ".bin" in row.suffixes)
    by_content = (row for row in candidates if row.sniff and row.sniff(data))
    if detected := by_signature or by_suffix or next(by_content, None):
        return detected
    subject = (
        f"{quote_truncated(filename)} is in no known format"
        if filename
        else "the format cannot be detected from the content"
    )
    raise InvalidInput(f"{subject}; {remedy}, and name a headerless scan, as in filename=scan.bin")


def read_file(path: Path, columns: int | None = None, topic: str | None = None) -> Cloud:
    """Read the cloud at `path`. For a bag, read its first cloud."""
    if bags.list_bag_files(path):
        return bags.read_first_cloud(path, topic)
    if not path.is_file():
        raise NotFound(f"there is no file at {path}")
    check_byte_count(path.stat().st_size)
    content = np.fromfile(path, np.uint8).data  # NumPy requests huge pages, which makes a large read 4× faster
    return read_cloud(content.toreadonly(), path.name, columns, topic=topic)


def list_cloud_files(directory: Path) -> list[Path]:
    """Return every cloud file under `directory`, sorted by path."""
    return partition_cloud_files(directory)[0]


def partition_cloud_files(directory: Path) -> tuple[list[Path], list[Path]]:
    """Return the cloud files under `directory`, and the text files that do not appear to be clouds.

    Hidden files, such as macOS's `._scan.bin`, are in neither list. Datasets store poses and calibration as plain
    numbers beside their scans, so if other formats are present, a text file is a cloud only if its header names the
    axes.
    """
    candidates = (path for path in directory.rglob("*") if _has_cloud_suffix(path) and path.is_file())
    visible = (
        path for path in candidates if not any(part.startswith(".") for part in path.relative_to(directory).parts)
    )
    files = sorted(path for path in visible if not path.name.endswith("_lidarseg.bin"))
    text_files = [path for path in files if path.suffix.lower() in GENERIC_TEXT_SUFFIXES]
    non_clouds = {path for path in text_files if not _is_text_cloud(path, is_text_only=len(text_files) == len(files))}
    return [path for path in files if path not in non_clouds], sorted(non_clouds)


def _has_cloud_suffix(path: Path) -> bool:
    """Return whether `path` has an input format's suffix. A packet capture also needs Ouster metadata beside it."""
    return path.suffix.lower() in SUFFIXES or (bags.is_capture(path) and bool(find_metadata_files(path)))


def _is_text_cloud(path: Path, is_text_only: bool) -> bool:
    if _SIDECAR_STEM.fullmatch(path.stem):
        return False
    try:
        with path.open("rb") as file:
            head = file.read(text.HEAD_BYTES)
    except OSError:
        return is_text_only  # keep it, so that reading it reports the error
    return text.has_axis_header(head) or (is_text_only and text.is_point_table(head))
