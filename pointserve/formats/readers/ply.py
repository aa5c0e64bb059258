"""Reader for PLY in all three encodings: the vertices, and the faces of a mesh."""

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from pointserve.cloud import Array, Cloud, SourceData, split_columns
from pointserve.errors import InvalidInput, quote_truncated
from pointserve.formats.colours import CHANNELS, find_rgb
from pointserve.formats.metadata import apply_comments, parse_grid_shape
from pointserve.formats.readers.headers import parse_count, read_header_lines, split_header
from pointserve.formats.readers.numeric_rows import RowReader
from pointserve.formats.readers.polygons import Polygons, expand_ranges, parse_counted_polygons
from pointserve.formats.readers.source import Source, check_default_limits
from pointserve.formats.structured_arrays import (
    MAX_FIELD_COUNT,
    build_cloud_from_records,
    make_record_dtype,
    view_records,
)

TYPE_NAMES = {
    "i1": "char",
    "u1": "uchar",
    "i2": "short",
    "u2": "ushort",
    "i4": "int",
    "u4": "uint",
    "f4": "float",
    "f8": "double",
}
_DTYPE_CODES = {name: code for code, name in TYPE_NAMES.items()} | {
    np.dtype(code).name: code for code in (*TYPE_NAMES, "i8", "u8")
}
_COUNT_TYPE_NAMES = {name for name, code in _DTYPE_CODES.items() if code[0] != "f" and code[1] != "8"}
_BYTE_ORDERS = {"ascii": "=", "binary_little_endian": "<", "binary_big_endian": ">"}
_VERTEX_INDEX_NAMES = ("vertex_indices", "vertex_index")
_FACE_FIELDS = (*_VERTEX_INDEX_NAMES, "red", "green", "blue")
GRID_KEYS = ("num_rows", "num_cols")  # of `obj_info` lines, as PCL reads and writes them


class _Property(NamedTuple):
    name: str
    code: str
    count_code: str = ""  # set only for a list property
    original_name: str = ""  # `name` is in lower case


class _Element(NamedTuple):
    name: str
    size: int
    properties: list[_Property]
    original_name: str


# The values of an element's selected properties, by name. A scalar property has lists of length 1.
_PropertyValues = dict[str, Polygons]


def read_ply(source: Source) -> Cloud:
    header, body = split_header(source.data, b"end_header", "PLY")
    text_lines = read_header_lines(source.data, body)
    (encoding, elements), vertices, faces = _parse_header(header, text_lines), None, _PropertyValues()
    other_elements = list[tuple[_Element, Array]]()
    point_count = next((element.size for element in elements if element.name == "vertex"), 0)
    source.check_limits(point_count, 12 * (sum(element.size for element in elements) - point_count))
    reader = RowReader(source, "PLY", len(source.data) - len(body)) if encoding == "ascii" else None
    for element in elements:
        name, row_count, properties, _ = element
        has_lists = any(prop.count_code for prop in properties)
        if name == "vertex" and vertices is None:
            if has_lists and row_count:
                raise InvalidInput("the PLY element 'vertex' has a list property, which is not supported")
            dtype = make_record_dtype([(prop.name, prop.code) for prop in properties], "PLY")
            vertices = reader.read_table(dtype, row_count) if reader else view_records(body, dtype, row_count, "PLY")
            body = body[vertices.nbytes :]
            original_names = (
                make_record_dtype([(prop.original_name, prop.code) for prop in properties], "PLY").names or ()
            )
        elif row_count and properties:
            selected_names = _FACE_FIELDS if name == "face" else ()
            if reader:
                start = reader.offset
                faces |= _read_ascii_lists(reader, row_count, properties, selected_names)
                content = source.data[start : reader.offset]
            else:
                lists, size = _read_binary_lists(body, row_count, properties, selected_names, source)
                faces, content, body = faces | lists, body[:size], body[size:]
            other_elements.append((element, np.frombuffer(content, np.uint8)))
    if vertices is None:
        raise InvalidInput("the PLY file has no vertex element")
    original_rows = vertices.view([(original, vertices.dtype[i]) for i, original in enumerate(original_names)])
    info_lines = [line for line in text_lines if line.startswith("obj_info")]
    info = {words[1]: words[2] for words in map(str.split, info_lines) if len(words) == 3}
    grid_shape = parse_grid_shape([info.get(key) for key in GRID_KEYS], len(vertices))
    info_lines = [line for line in info_lines if not (grid_shape and set(line.split()[1:2]) & set(GRID_KEYS))]
    cloud = replace(
        build_cloud_from_records(vertices, "PLY"),
        grid_shape=grid_shape,
        source=SourceData("PLY", partial(split_columns, original_rows)),
    )
    cloud = apply_comments(cloud, [line[len("comment ") :] for line in text_lines if line.startswith("comment")])
    cloud = _attach_faces(cloud, faces)
    if any(name in faces and not faces[name].has_valid_indices(len(cloud)) for name in _VERTEX_INDEX_NAMES):
        other_elements = [entry for entry in other_elements if entry[0].name != "face"]
    load_elements = partial(_encode_elements, encoding, info_lines, other_elements)
    return replace(cloud, source=replace(cloud.source, load_ply_elements=load_elements))


def _attach_faces(cloud: Cloud, faces: _PropertyValues) -> Cloud:
    polygons = next((faces[name] for name in _VERTEX_INDEX_NAMES if name in faces), None)
    if polygons is None:
        return cloud
    if not polygons.has_valid_indices(len(cloud)):
        return replace(cloud, warnings=("the PLY file's faces have vertex indices out of range, and were ignored",))
    colours = {name: values.vertex_indices for name, values in faces.items() if (values.sizes == 1).all()}
    if cloud.rgb is None and (rgb := find_rgb(colours)) is not None:
        cloud = replace(cloud, rgb=polygons.compute_vertex_colours(rgb, len(cloud)))
    return replace(cloud, faces=polygons.triangulate_fans(len(cloud), "PLY"))


def _read_ascii_lists(
    reader: RowReader, row_count: int, properties: list[_Property], selected_names: tuple[str, ...]
) -> _PropertyValues:
    values, lengths, _ = reader.read_ragged(row_count)
    ends, lists = lengths.cumsum(), {}
    offsets = ends - lengths
    for prop in properties if selected_names else ():
        if prop.count_code:
            items = parse_counted_polygons(values, offsets, ends, "PLY")
        elif (offsets < ends).all():
            items = Polygons(values[offsets], np.ones(row_count, np.int64))
        else:
            raise InvalidInput("the PLY file is truncated, or a face lacks a value")
        offsets = offsets + items.sizes + bool(prop.count_code)
        if prop.name in selected_names:
            lists[prop.name] = items
    return lists


def _read_binary_lists(
    body: memoryview, row_count: int, properties: list[_Property], selected_names: tuple[str, ...], source: Source
) -> tuple[_PropertyValues, int]:
    """Return the selected properties and the rows' size in bytes. Rows of equal list lengths are viewed in place."""
    layout, row_bytes = [], 0
    for i, prop in enumerate(properties):
        length = 1
        if prop.count_code:
            length = max(int(view_records(body[row_bytes:], np.dtype(prop.count_code), 1, "PLY")[0]), 0)
            layout.append((f"count {i}", prop.count_code, (1,)))
            row_bytes += np.dtype(prop.count_code).itemsize
        layout.append((str(i), prop.code, (length,)))
        row_bytes += length * np.dtype(prop.code).itemsize
    if row_bytes * row_count <= len(body):
        rows = np.frombuffer(body, layout, row_count)
        if all((rows[name] == rows[name][0]).all() for name, *_ in layout if name.startswith("count")):
            selected = {prop.name: rows[str(i)] for i, prop in enumerate(properties) if prop.name in selected_names}
            return {
                name: Polygons(values.ravel(), np.full(row_count, values.shape[1])) for name, values in selected.items()
            }, row_bytes * row_count
    return _read_ragged_lists(body, row_count, properties, selected_names, source)


def _read_ragged_lists(
    body: memoryview, row_count: int, properties: list[_Property], selected_names: tuple[str, ...], source: Source
) -> tuple[_PropertyValues, int]:
    from pointserve.formats.readers.kernels import scan_list_rows

    def gather_values(starts: Array, code: str) -> Array:
        unaligned_view: Array = np.ndarray(len(body) - np.dtype(code).itemsize + 1, code, body, 0, (1,))
        return unaligned_view[starts]

    count_sizes = np.array([np.dtype(prop.count_code).itemsize if prop.count_code else 0 for prop in properties])
    item_sizes = np.array([np.dtype(prop.code).itemsize for prop in properties])
    starts, lists, end = np.empty(min(row_count, len(body) + 1), np.int64), {}, 0
    content, big_endian = np.frombuffer(body.toreadonly(), np.uint8), properties[0].code[0] == ">"
    for i in {prop.name: i for i, prop in enumerate(properties) if prop.name in selected_names}.values() or [0]:
        if (end := scan_list_rows(content, count_sizes, item_sizes, i, big_endian, starts)) > len(body):
            raise InvalidInput("the PLY file is truncated: it ends before the rows that its header declares")
        name, code, count_code, _ = properties[i]
        if name in selected_names:
            sizes = (
                gather_values(starts, count_code.replace("i", "u")).astype(np.int64)
                if count_code
                else np.ones_like(starts)
            )
            source.count_bytes(8 * int(sizes.sum()))
            lists[name] = Polygons(
                gather_values(expand_ranges(starts + count_sizes[i], sizes, item_sizes[i]), code), sizes
            )
    return lists, end


def _parse_header(header: list[list[str]], text_lines: list[str]) -> tuple[str, list[_Element]]:
    encoding, elements, byte_order = "", list[_Element](), ""
    for words, original_words in zip(header, map(str.split, text_lines), strict=True):
        match words:
            case ["format", name, *_] if name in _BYTE_ORDERS:
                encoding, byte_order = name, _BYTE_ORDERS[name]
            case ["element", name, count] if encoding:
                elements.append(
                    _Element(name, parse_count(count, f"the size of {quote_truncated(name)}"), [], original_words[1])
                )
            case ["property", "list", count, type_name, name] if (
                elements and count in _COUNT_TYPE_NAMES and type_name in _DTYPE_CODES
            ):
                codes = byte_order + _DTYPE_CODES[type_name], byte_order + _DTYPE_CODES[count]
                elements[-1].properties.append(_Property(name, *codes, original_words[-1]))
            case ["property", type_name, name, *rest] if elements and type_name in _DTYPE_CODES:
                name, original_name = "_".join([name, *rest]), "_".join(original_words[2:])
                elements[-1].properties.append(_Property(name, byte_order + _DTYPE_CODES[type_name], "", original_name))
            case ["format" | "element" | "property", *_]:
                raise InvalidInput(f"the PLY header line {quote_truncated(' '.join(words))} is not valid there")
    if len(elements) > 64 or any(len(element.properties) > MAX_FIELD_COUNT for element in elements):
        raise InvalidInput(f"the PLY header has more than 64 elements, or one with over {MAX_FIELD_COUNT} properties")
    return encoding, elements


def _encode_elements(
    encoding: str, info_lines: list[str], elements: list[tuple[_Element, Array]]
) -> tuple[list[str], list[Array]]:
    """Return the header lines and the little-endian rows of an input's elements other than its vertices."""
    header, bodies = list(info_lines), []
    for (name, count, properties, original_name), content in elements:
        if encoding != "binary_little_endian":
            properties, content = _convert_rows(encoding, count, properties, content)
        header.append(f"element {original_name} {count}")
        for prop in properties:
            types = [TYPE_NAMES.get(code[1:], np.dtype(code).name) for code in (prop.count_code, prop.code) if code]
            # Viewers would show the faces' colours in place of the vertices' class colours.
            prefix = "original_" if name == "face" and prop.name in CHANNELS[0] else ""
            header.append(f"property {'list ' * bool(prop.count_code)}{' '.join(types)} {prefix}{prop.original_name}")
        bodies.append(content)
    return header, bodies


def _convert_rows(
    encoding: str, count: int, properties: list[_Property], content: Array
) -> tuple[list[_Property], Array]:
    """Convert ASCII or big-endian rows to little-endian. A list's count type widens if an ASCII row exceeds it."""
    source = Source(content.data, "", None, None, check_default_limits)
    numbered = [prop._replace(name=str(index)) for index, prop in enumerate(properties)]  # names may repeat
    names = tuple(prop.name for prop in numbered)
    if encoding == "ascii":
        lists = _read_ascii_lists(RowReader(source, "PLY"), count, numbered, names)
    else:
        lists, _ = _read_binary_lists(source.data, count, numbered, names, source)
    converted, runs_per_row = [], list[tuple[Array, Array, np.dtype[Any]]]()
    for prop, (values, sizes) in zip(properties, map(lists.__getitem__, names), strict=True):
        if prop.count_code:
            prop = prop if sizes.max() <= np.iinfo(prop.count_code).max else prop._replace(count_code="<u4")
            runs_per_row.append((sizes, np.ones(count, np.int64), np.dtype(prop.count_code).newbyteorder("<")))
        runs_per_row.append((values, sizes, np.dtype(prop.code).newbyteorder("<")))
        converted.append(prop)
    row_sizes = np.sum([sizes * dtype.itemsize for _, sizes, dtype in runs_per_row], axis=0)
    offsets, byte_count = row_sizes.cumsum() - row_sizes, int(row_sizes.sum())
    rows = np.empty(byte_count + 8, np.uint8)
    for values, sizes, dtype in runs_per_row:
        with np.errstate(all="ignore"):  # the view has an item at every byte offset
            np.ndarray(byte_count, dtype, rows, 0, (1,))[expand_ranges(offsets, sizes, dtype.itemsize)] = values
        offsets += sizes * dtype.itemsize
    return converted, rows[:byte_count]
