"""Reader for PCL's PCD: ascii, binary and binary_compressed, organised or not."""

from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any

import lzf
import numpy as np

from pointserve.cloud import Array, Cloud, SourceData
from pointserve.errors import InvalidInput, quote_truncated
from pointserve.formats.columns import Columns
from pointserve.formats.metadata import apply_comments, parse_grid_shape, parse_viewpoint
from pointserve.formats.readers.headers import parse_count, read_header_lines, split_header
from pointserve.formats.readers.numeric_rows import RowReader
from pointserve.formats.readers.source import Source
from pointserve.formats.structured_arrays import (
    MAX_FIELD_COUNT,
    build_cloud_from_records,
    make_record_dtype,
    view_records,
)

_DTYPE_CODES = {"f4", "f8", *(letter + size for letter in "iu" for size in "1248")}
_MAX_LZF_RATIO = 88


def read_pcd(source: Source) -> Cloud:
    header_words, body = split_header(source.data, rb"DATA[ \t]+\w+", "PCD")
    header = {key: values for key, *values in header_words if values}
    try:
        names, type_letters, sizes = header["fields"], header["type"], header["size"]
        if "points" in header:
            point_count = parse_count(header["points"][0], "POINTS")
        else:
            point_count = parse_count(header["width"][0], "WIDTH") * parse_count(header.get("height", "1")[0], "HEIGHT")
    except KeyError as error:
        raise InvalidInput(f"the PCD header has no {error.args[0].upper()} line") from None
    value_counts = [parse_count(word, "COUNT") for word in header.get("count", "1" * len(names))]
    if not len(names) == len(type_letters) == len(sizes) == len(value_counts):
        raise InvalidInput("the PCD header's FIELDS, SIZE, TYPE and COUNT lines differ in length")
    codes = [letter + size for letter, size in zip(type_letters, sizes, strict=True)]
    if not set(codes) <= _DTYPE_CODES or sum(value_counts) > MAX_FIELD_COUNT:
        raise InvalidInput(f"the PCD header's types {quote_truncated(' '.join(codes))} or their counts are not valid")
    fields = [(name, "<" + code) for name, code, n in zip(names, codes, value_counts, strict=True) for _ in range(n)]
    dtype = make_record_dtype(fields, "PCD")
    encoding = header_words[-1][-1]
    source.check_limits(point_count, point_count * dtype.itemsize if encoding == "binary_compressed" else 0)
    match encoding:
        case "ascii":
            rows = RowReader(source, "PCD", len(source.data) - len(body)).read_table(
                _infer_ascii_dtype(dtype, body), point_count
            )
        case "binary":
            rows = view_records(body, dtype, point_count, "PCD")
        case "binary_compressed":
            rows = _decompress_rows(body, dtype, point_count, value_counts)
        case other:
            raise InvalidInput(f"the PCD encoding {quote_truncated(other)} is not ascii, binary or binary_compressed")
    text_lines = read_header_lines(source.data, body)
    original_names = [
        line.split()[1:] for line, words in zip(text_lines, header_words, strict=True) if words == ["fields", *names]
    ]
    cloud = replace(
        build_cloud_from_records(rows, "PCD"),
        grid_shape=parse_grid_shape(header.get("height", [])[:1] + header.get("width", [])[:1], point_count),
        viewpoint=parse_viewpoint(header.get("viewpoint", [])[:7]),
        source=SourceData("PCD", partial(_group_columns, rows, original_names[-1], value_counts)),
    )
    comments = [line[1:].removeprefix(" ") for line in text_lines if line.startswith("#")]
    return apply_comments(cloud, [comment for comment in comments if not comment.startswith(".PCD v")])


def _group_columns(rows: Array, names: list[str], counts: list[int]) -> Columns:
    """Regroup `rows`, which has one field per value, into PCD fields, whose COUNT may exceed 1."""
    columns, row_names = Columns(), iter(rows.dtype.names or ())
    for index, (name, count) in enumerate(zip(names, counts, strict=True)):
        parts = [rows[row_name] for row_name in islice(row_names, count)]
        if parts and name != "_":  # PCL's padding
            columns[f"{name} {index}" if name in columns else name] = np.column_stack(parts) if count > 1 else parts[0]
    return columns


def _infer_ascii_dtype(dtype: np.dtype[Any], body: memoryview) -> np.dtype[Any]:
    """Correct the dtype of packed colour: some writers print an integer although the header declares a float."""
    first_row = dict(zip(dtype.names or (), bytes(body[:4096]).split(), strict=False))
    integer_names = [name for name in ("rgb", "rgba") if first_row.get(name, b"").isdigit() and dtype[name].kind == "f"]
    return np.dtype([(name, "u4" if name in integer_names else dtype[name]) for name in dtype.names or ()])


def _decompress_rows(body: memoryview, dtype: np.dtype[Any], point_count: int, value_counts: list[int]) -> Array:
    byte_count = point_count * dtype.itemsize
    if not point_count:
        return np.empty(0, dtype)
    compressed_bytes = int(view_records(body, np.dtype("<u4"), 2, "PCD")[0])
    content = view_records(body[8:], np.dtype("u1"), compressed_bytes, "PCD")
    try:
        decompressed = (
            lzf.decompress(content.tobytes(), byte_count) if byte_count <= compressed_bytes * _MAX_LZF_RATIO else None
        )
    except ValueError:
        decompressed = None
    if decompressed is None or len(decompressed) != byte_count:
        raise InvalidInput("the PCD file's compressed points are damaged, or do not match its header")
    rows, names, offset = np.empty(point_count, dtype), iter(dtype.names or ()), 0
    for value_count in value_counts:  # stored one field after another
        for i in range(value_count):
            name = next(names)
            rows[name] = np.frombuffer(decompressed, dtype[name], point_count * value_count, offset)[i::value_count]
        offset += point_count * value_count * dtype[name].itemsize if value_count else 0
    return rows
