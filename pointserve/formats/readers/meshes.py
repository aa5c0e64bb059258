"""Readers for OBJ, OFF and STL. The cloud is the file's vertices, in file order."""

import re

import numpy as np

from pointserve.cloud import Array, Cloud
from pointserve.errors import InvalidInput
from pointserve.formats.colours import convert_to_rgb8
from pointserve.formats.readers.headers import get_bom_length
from pointserve.formats.readers.numeric_rows import RaggedRows, RowReader
from pointserve.formats.readers.polygons import Polygons, parse_counted_polygons
from pointserve.formats.readers.source import Source
from pointserve.formats.structured_arrays import view_records

# ModelNet's files have no separator between OFF and the counts.
OFF_HEADER = re.compile(rb"(?i)(?:\s|#[^\r\n]*[\r\n])*(ST)?(C)?(N)?OFF(?=[\s0-9])")
_STL_TRIANGLE = np.dtype([("normal", "<f4", 3), ("corners", "<f4", (3, 3)), ("colour", "<u2")])


def read_obj(source: Source) -> Cloud:
    reader, face_reader = (
        RowReader(source, "OBJ", get_bom_length(source.data), keyword=keyword) for keyword in (b"v", b"f")
    )
    vertex_count, face_count = reader.count_rows(), face_reader.count_rows()
    if not vertex_count:
        raise InvalidInput("the OBJ file has no vertices: no line starts with v")
    source.check_limits(vertex_count)
    vertices, faces = reader.read_ragged(vertex_count), face_reader.read_ragged(face_count)
    if len(short_rows := np.flatnonzero(faces.lengths < 3)):
        raise face_reader.make_line_error(
            faces.file_offsets[short_rows[0]], "has fewer than 3 vertices: the file is truncated or damaged"
        )
    # Indices start at 1. A negative index counts back from the last preceding vertex.
    preceding_counts = np.searchsorted(vertices.file_offsets, faces.file_offsets).repeat(faces.lengths)
    polygons = Polygons(faces.values + np.where(faces.values < 0, preceding_counts, -1), faces.lengths)
    rgb = convert_to_rgb8(list(_get_triples(reader, vertices, 3).T)) if vertices.lengths.min() >= 6 else None
    has_external_material = rgb is None and re.search(rb"[\r\n]mtllib\s", b"\n" + source.data[:4096])
    warnings = ("the OBJ file's materials are in another file, which is never opened; for colour, send a GLB",)
    xyz, triangles = _get_triples(reader, vertices, 0), polygons.triangulate_fans(vertex_count, "OBJ")
    return Cloud(xyz, warnings=warnings if has_external_material else (), rgb=rgb, faces=triangles)


def read_off(source: Source) -> Cloud:
    header = OFF_HEADER.match(source.data, get_bom_length(source.data))
    assert header  # format detection matched the same pattern
    reader = RowReader(source, "OFF", header.end())
    counts = reader.read_ragged(1).values[:2]
    if len(counts) < 2 or not ((counts >= 0) & (counts < 2**40)).all():
        raise InvalidInput("the OFF header does not give the numbers of vertices and faces; it is truncated or damaged")
    vertex_count, face_count = map(int, counts)
    source.check_limits(vertex_count)
    vertices, faces = reader.read_ragged(vertex_count), reader.read_ragged(face_count)
    xyz, ends, rgb = _get_triples(reader, vertices, 0), faces.lengths.cumsum(), None
    polygons = parse_counted_polygons(faces.values, ends - faces.lengths, ends, "OFF")
    triangles = polygons.triangulate_fans(vertex_count, "OFF")
    if header[2]:
        rgb = convert_to_rgb8(list(_get_triples(reader, vertices, 6 if header[3] else 3).T))
    elif face_count and (faces.lengths - polygons.sizes).min() >= 4:
        rgb = polygons.compute_vertex_colours(
            convert_to_rgb8(list(_get_triples(reader, faces, polygons.sizes + 1).T)), vertex_count
        )
    return Cloud(xyz, rgb=rgb, faces=triangles)


def is_obj(data: bytes | memoryview) -> bool:
    return 0 not in (head := bytes(data[:4096])) and bool(re.search(rb"(?m)^v([ \t]+[-+.0-9eE]+){3}", head))


def is_stl(data: bytes | memoryview) -> bool:
    return _is_binary_stl(data) or bool(re.match(rb"(?i)\s*solid[^\r\n]*[\r\n]\s*facet", data[:4096]))


def _is_binary_stl(data: bytes | memoryview) -> bool:
    """Detect binary STL by its size, since its header is free text and may start with `solid`."""
    return len(data) > 84 and len(data) == 84 + _STL_TRIANGLE.itemsize * int.from_bytes(data[80:84], "little")


def read_stl(source: Source) -> Cloud:
    """Read three points per triangle, since STL has no shared vertices."""
    data, rgb = source.data, None
    if re.match(rb"(?i)\s*solid", data[get_bom_length(data) :]) and not _is_binary_stl(data) and 0 not in data[:512]:
        reader = RowReader(source, "STL", keyword=b"vertex")
        if (count := reader.count_rows()) % 3 or b"endsolid" not in bytes(data[-1024:]).lower().rpartition(b"endfacet")[
            2
        ]:
            raise InvalidInput("the STL file is truncated: it does not end with a complete triangle and endsolid")
        source.check_limits(count)
        xyz = _get_triples(reader, reader.read_ragged(count), 0)
    else:
        count = int(view_records(data[80:], np.dtype("<u4"), 1, "STL")[0])
        triangles = view_records(data[84:], _STL_TRIANGLE, count, "STL")
        source.check_limits(3 * count)
        xyz, rgb = triangles["corners"].reshape(-1, 3), _decode_stl_colours(bytes(data[:80]), triangles["colour"])
    return Cloud(xyz, rgb=rgb, faces=np.arange(len(xyz), dtype=np.int32).reshape(-1, 3) if len(xyz) else None)


def _decode_stl_colours(header: bytes, words: Array) -> Array | None:
    """Decode the attribute words, with 5 bits per channel, to vertex colours.

    Magics puts red in the low bits, and sets bit 15 to select the default colour. VisCAM puts blue in the low bits, and
    sets bit 15 if the colour is valid.
    """
    _, magics, default = header.partition(b"COLOR=")
    flagged = words >= 0x8000
    if not magics and not (len(words) and flagged.all()):
        return None
    rgb = convert_to_rgb8([(words >> shift & 31) * 255 // 31 for shift in ((0, 5, 10) if magics else (10, 5, 0))])
    if magics:
        rgb[flagged] = list(default[:3].ljust(3))
    return rgb.repeat(3, axis=0)


def _get_triples(reader: RowReader, rows: RaggedRows, first_column: int | Array) -> Array:
    """Return three consecutive values of each row, starting at `first_column`."""
    if len(short_rows := np.flatnonzero(rows.lengths < first_column + 3)):
        raise reader.make_line_error(
            rows.file_offsets[short_rows[0]], "has too few values: the file is truncated or damaged"
        )
    if len(rows.values) == 3 * len(rows.lengths):
        return rows.values.reshape(-1, 3)
    start = rows.lengths.cumsum() - rows.lengths + first_column
    return np.column_stack([rows.values[start + i] for i in range(3)])
