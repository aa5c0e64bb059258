"""Reader for E57. Each scan is transformed by its pose, and a point marked invalid becomes a row of NaN."""

import tempfile
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any
from xml.parsers import expat

import numpy as np

from pointserve.cloud import Array, Cloud, SourceData
from pointserve.errors import InvalidInput, TooLarge
from pointserve.formats.colours import CHANNELS, convert_to_rgb8
from pointserve.formats.crs import read_crs_text
from pointserve.formats.readers.source import Source, import_extra, wrap_library_errors
from pointserve.formats.structured_arrays import build_cloud_from_fields

_CARTESIAN = ("cartesianX", "cartesianY", "cartesianZ")
_SPHERICAL = ("sphericalRange", "sphericalAzimuth", "sphericalElevation")
_COLOURS = ("colorRed", "colorGreen", "colorBlue")
_INVALID_STATES = ("cartesianInvalidState", "sphericalInvalidState")
PAGE_BYTES, CHECKSUM_BYTES = 1024, 4
MAX_XML_BYTES, MAX_XML_DEPTH = 32 << 20, 64


def read_e57(source: Source) -> Cloud:
    pye57 = import_extra("pye57", "e57", "E57")
    if len(source.data) < (size := int.from_bytes(source.data[16:24], "little")):
        raise InvalidInput(f"the E57 file is truncated: expected {size:,} bytes, got {len(source.data):,}")
    with wrap_library_errors("E57"):
        _check_xml(source.data)
    with tempfile.TemporaryDirectory() as directory:  # pye57 cannot read from memory
        (path := Path(directory, "scan.e57")).write_bytes(source.data)
        with wrap_library_errors("E57"), pye57.E57(str(path)) as file:
            crs_text = file.root["coordinateMetadata"].value() if file.root.isDefined("coordinateMetadata") else ""
            return read_crs_text(crs_text).apply_to(_read_scans(file, source))


def _check_xml(data: memoryview) -> None:
    """Reject XML with a document type or schema location, which libE57's parser would fetch. E57 needs neither."""
    start, size = (int.from_bytes(data[offset : offset + 8], "little") for offset in (24, 32))
    if size > MAX_XML_BYTES:
        raise TooLarge(f"the E57 file's XML has {size:,} bytes and the limit is {MAX_XML_BYTES:,}")
    pages = np.frombuffer(data, np.uint8, len(data) // PAGE_BYTES * PAGE_BYTES).reshape(-1, PAGE_BYTES)[
        start // PAGE_BYTES :, :-CHECKSUM_BYTES
    ]
    parser, depth = expat.ParserCreate(), 0

    def reject_reference(*_: object) -> None:
        raise InvalidInput("the E57 file's XML refers to another document, which is never followed")

    def handle_element(depth_change: int, _: str, attributes: Iterable[str] = ()) -> None:
        nonlocal depth
        if any(name.lower().endswith("schemalocation") for name in attributes):
            reject_reference()
        if (depth := depth + depth_change) > MAX_XML_DEPTH:
            raise ValueError(f"its XML is nested over {MAX_XML_DEPTH} levels deep")

    parser.StartDoctypeDeclHandler = reject_reference
    parser.StartElementHandler, parser.EndElementHandler = partial(handle_element, 1), partial(handle_element, -1)
    page_offset = min(start % PAGE_BYTES, PAGE_BYTES - CHECKSUM_BYTES)
    parser.Parse(pages[: size // (PAGE_BYTES - CHECKSUM_BYTES) + 2].tobytes()[page_offset : page_offset + size], True)


def _read_scans(file: Any, source: Source) -> Cloud:
    scans = [scan for scan in map(file.get_header, range(file.scan_count)) if scan.point_count]
    point_count = sum(scan.point_count for scan in scans)
    names = dict.fromkeys(n for s in scans for n in s.point_fields)
    field_names = [name for name in names if name not in (*_CARTESIAN, *_SPHERICAL, *_INVALID_STATES)]
    dtypes = {name: _get_dtype(scans, name) for name in field_names}
    source.check_limits(point_count, point_count * (24 + 8 * len({*field_names} - {*_COLOURS})))
    xyz = np.empty((point_count, 3))
    fields = {name: np.zeros(point_count, dtypes[name]) for name in field_names}
    offset = 0
    rgb = np.zeros((point_count, 3), np.uint8) if names.keys() >= set(_COLOURS) else None
    for scan in scans:
        columns, rows = _read_columns(file, scan), slice(offset, offset + scan.point_count)
        xyz[rows], offset = _compute_coordinates(columns, scan), rows.stop
        if rgb is not None and columns.keys() >= set(_COLOURS):
            rgb[rows] = convert_to_rgb8([columns[name] for name in _COLOURS])
        for name in fields.keys() & columns.keys():
            fields[name][rows] = columns[name]
    cloud = build_cloud_from_fields(
        xyz, {name.lower().split(":")[-1]: values for name, values in fields.items() if name not in _COLOURS}
    )
    colour_names = dict(zip(_COLOURS, CHANNELS[0], strict=True))
    input_columns = {colour_names.get(name, name): values for name, values in fields.items()}
    return replace(cloud, rgb=rgb, source=SourceData("E57", input_columns.copy))


def _get_dtype(scans: list[Any], name: str) -> np.dtype[Any]:
    """Return the narrowest type that holds the field `name` of every scan."""
    from pye57 import libe57

    dtypes = []
    for node in (libe57.StructureNode(scan.points.prototype())[name] for scan in scans if name in scan.point_fields):
        if isinstance(node, libe57.IntegerNode):
            codes = ("u1", "i1", "u2", "i2", "u4", "i4", "i8")
            dtypes.append(
                next(c for c in codes if np.iinfo(c).min <= node.minimum() and node.maximum() <= np.iinfo(c).max)
            )
        else:
            dtypes.append(
                "f4" if isinstance(node, libe57.FloatNode) and node.precision() == libe57.E57_SINGLE else "f8"
            )
    return np.result_type(*dtypes)


def _read_columns(file: Any, scan: Any) -> dict[str, Array]:
    """Read a scan's numeric fields as float64. pye57's own buffers hold colour as uint8 and reject other fields."""
    from pye57 import libe57

    prototype, buffers = libe57.StructureNode(scan.points.prototype()), libe57.VectorSourceDestBuffer()
    numeric = (libe57.FloatNode, libe57.IntegerNode, libe57.ScaledIntegerNode)
    columns = {name: np.empty(scan.point_count) for name in scan.point_fields if isinstance(prototype[name], numeric)}
    for name, values in columns.items():
        buffers.append(libe57.SourceDestBuffer(file.image_file, name, values, len(values), True, True))
    reader = scan.points.reader(buffers)
    try:
        if reader.read() != scan.point_count:
            raise ValueError("a scan has fewer points than it declares")
    finally:
        reader.close()
    return columns


def _compute_coordinates(columns: dict[str, Array], scan: Any) -> Array:
    if columns.keys() >= set(_CARTESIAN):
        xyz, invalid_state = np.column_stack([columns[name] for name in _CARTESIAN]), columns.get(_INVALID_STATES[0])
    else:
        distance, azimuth, elevation = (columns[name] for name in _SPHERICAL)
        planar_range, invalid_state = distance * np.cos(elevation), columns.get(_INVALID_STATES[1])
        xyz = np.column_stack(
            [planar_range * np.cos(azimuth), planar_range * np.sin(azimuth), distance * np.sin(elevation)]
        )
    if invalid_state is not None:
        xyz[invalid_state != 0] = np.nan
    if scan.node.isDefined("pose"):
        from scipy.spatial.transform import Rotation

        pose = scan.node["pose"]
        if pose.isDefined("rotation") and any(
            quaternion := [pose["rotation"][component].value() for component in "xyzw"]
        ):
            xyz = xyz @ Rotation.from_quat(quaternion).as_matrix().T
        if pose.isDefined("translation"):
            xyz += [pose["translation"][axis].value() for axis in "xyz"]
    return xyz
