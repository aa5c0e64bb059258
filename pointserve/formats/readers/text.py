"""Reader for delimited text: XYZ, PTS and CSV, as scanners, scripts and spreadsheets save them."""

import csv
import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

import numpy as np
from numpy.lib.recfunctions import structured_to_unstructured

from pointserve.cloud import Array, Cloud
from pointserve.errors import InvalidInput, TooLarge, quote_truncated
from pointserve.formats.colours import CHANNELS
from pointserve.formats.readers.headers import get_bom_length
from pointserve.formats.readers.numeric_rows import RowReader
from pointserve.formats.readers.source import Source
from pointserve.formats.structured_arrays import INTENSITY_NAMES, build_cloud_from_records, make_record_dtype
from pointserve.formats.unnamed_columns import SAMPLE_ROW_COUNT, infer_column_names

HEAD_BYTES = 1 << 16  # bytes in which the first point must lie
MAX_SCAN_COUNT = 10_000
_SEPARATORS = (";", "|", "\t", ",", "")
_NUMBER = re.compile(r"(?i)[-+]?((\d+([.,]\d*)?|[.,]\d+)(e[-+]?\d+)?|nan(\(ind\))?|inf(inity)?)")
_COMMENT = re.compile(r"\s*(//|#(?![A-Z][A-Z/0]+[!?]?[,;|\t]))")  # but not a spreadsheet's #N/A
_AXIS_SYNONYMS = {
    "easting": "x",
    "east": "x",
    "northing": "y",
    "north": "y",
    "elevation": "z",
    "height": "z",
    "elev": "z",
}
_GEOGRAPHIC_AXES = {"lon": "x", "long": "x", "longitude": "x", "lat": "y", "latitude": "y", "alt": "z", "altitude": "z"}
# An axis with qualifiers, as in ouster-cli's X1, pos_x and x_m; or by index, as in VeloView's Points_m_XYZ:0.
_QUALIFIER = (
    r"(?:p|pt|pos|position|points?|coords?|coordinates?|xyz|cartesian|world|global|local|lidar|sensor|mm?|cm|ft)"
)
_QUALIFIED_AXIS = re.compile(rf"(?:{_QUALIFIER}[._: ]*){{0,3}}([xyz])(?:[._: ]*(?:1|{_QUALIFIER})){{0,2}}")
_INDEXED_AXIS = re.compile(rf"(?:{_QUALIFIER}[._: ]+){{1,3}}([012])")
_NOT_COORDINATE = re.compile(
    r"(?i)(t|(gps_?)?time(stamp)?|id|index|frame|row|col(umn)?|ring|laser_?id|intensity|range|distance|azimuth)\b"
)


class TextLayout(NamedTuple):
    start: int  # byte offset of the first row, or of the point count before it
    separator: str
    cells: list[str]  # of the first row
    column_titles: list[str] | None
    has_scan_counts: bool  # whether a point count precedes each scan, as in PTS


def is_point_table(data: bytes | memoryview) -> bool:
    """Return whether `data` is clearly a text table of points."""
    try:
        return not re.search(rb"[\0-\x08\x0e-\x1f]", data[:256]) and bool(_detect_layout(data))
    except InvalidInput:
        return False


def has_axis_header(data: bytes) -> bool:
    """Return whether one of the first eight lines is a header that names x, y and z."""
    return any(
        _parse_header(line, separator)
        for _, line in islice(_iter_head_lines(data), 8)
        for separator in (";", "\t", "|")
    )


def read_text(source: Source) -> Cloud:
    layout = _detect_layout(source.data)
    reader, width = RowReader(source, "text", layout.start, layout.separator), len(layout.cells)
    row_count, column_titles = reader.count_rows(), layout.column_titles or [""] * width
    source.check_limits(row_count - layout.has_scan_counts)
    names, units = _parse_column_names(column_titles) if layout.column_titles else ([], None)
    # Text cells, and the empty cell after a trailing separator, are not fields.
    required = [
        i for i, name in enumerate(names) if name in ("x", "y", "z", *INTENSITY_NAMES, *CHANNELS[0], *CHANNELS[1])
    ]
    non_numeric = [
        i for i, cell in enumerate(layout.cells) if not _NUMBER.fullmatch(cell) and (cell or not column_titles[i])
    ]
    ignored = tuple(i for i in non_numeric if i not in required)
    field_names = {
        i: names[i] if names else [*"xyz", f"column{i + 1}"][min(i, 3)] for i in range(width) if i not in ignored
    }
    # Colours and labels need an eighth of the memory as uint8. A column that overflows is widened.
    uint8_columns = [
        i
        for i, name in field_names.items()
        if name not in ("x", "y", "z") and re.fullmatch(r"\d{1,3}", layout.cells[i])
    ]
    dtype = make_record_dtype([(name, "u1" if i in uint8_columns else "f8") for i, name in field_names.items()], "text")
    rows = (
        _read_counted_scans(reader, dtype, ignored, row_count)
        if layout.has_scan_counts
        else reader.read_table(dtype, row_count, ignored)
    )
    if layout.separator and source.data[-1] == ord(layout.separator) and layout.cells[-1] and width - 1 not in ignored:
        raise InvalidInput("the text file is truncated: its last row ends at a separator")
    is_ambiguous = False
    if not names and layout.has_scan_counts and len(field_names) == 7:
        rows.dtype.names = "x", "y", "z", "intensity", *CHANNELS[0]
    elif not names:
        _check_first_column(rows)
        names, is_ambiguous = infer_column_names(structured_to_unstructured(rows[:: len(rows) // SAMPLE_ROW_COUNT + 1]))
        rows.dtype.names = tuple(names)
    spellings = {(spelling := "_".join(title.split())).lower(): spelling for title in column_titles}
    rows.dtype.names = tuple(spellings.get(name, name) for name in rows.dtype.names or ())
    cloud = build_cloud_from_records(rows, "text")
    warning = f"the columns have no names and were read as {' '.join(names)}; a header row overrides this"
    rgb = cloud.rgb * np.uint8(255) if cloud.rgb is not None and cloud.rgb.max(initial=0) == 1 else cloud.rgb
    return replace(cloud, rgb=rgb, units=units, warnings=(warning,) if is_ambiguous else ())


def _check_first_column(rows: Array) -> None:
    first = rows["x"][:SAMPLE_ROW_COUNT]
    if len(rows.dtype.names or ()) > 3 and len(first) > 9 and first[0] in (0, 1) and (np.diff(first) == 1).all():
        raise InvalidInput("the first column is a row index, and no column has a name; add a header such as id,x,y,z")
    if (
        len(rows.dtype.names or ()) > 3
        and len(first)
        and first.min() > 1e9
        and np.abs(rows["y"][:SAMPLE_ROW_COUNT]).max() < 1e6
    ):
        raise InvalidInput(
            f"the first column, starting {first[0]:.0f}, is a timestamp, and no column has a name; "
            "add a header such as time,x,y,z"
        )


def _read_counted_scans(
    reader: RowReader, dtype: np.dtype[np.void], ignored: tuple[int, ...], remaining_rows: int
) -> Array:
    """Read the scans of a PTS file, each preceded by its point count."""
    scans: list[Array] = []
    while remaining_rows > 0:
        if len(scans) == MAX_SCAN_COUNT:
            raise TooLarge(f"the text file has more than {MAX_SCAN_COUNT:,} scans; split the file")
        count, _, (start,) = reader.read_ragged(1)
        if len(count) > 1 and not np.isnan(count[1:]).all():
            raise reader.make_line_error(start, "comes after all the points that the preceding count declares")
        if not 0 <= count[0] < remaining_rows:
            raise reader.make_line_error(
                start, f"declares more points than the {remaining_rows - 1:,} after it: the file is truncated"
            )
        scans.append(reader.read_table(dtype, int(count[0]), ignored))
        remaining_rows -= 1 + int(count[0])
    return scans[0] if len(scans) == 1 else np.concatenate(scans)


def _iter_head_lines(data: bytes | memoryview) -> Iterator[tuple[int, str]]:
    for line in re.compile(rb"[^\r\n]+").finditer(data, get_bom_length(data), HEAD_BYTES):
        if (text := line[0].decode("utf-8", "replace")).strip(' \t,;|"'):
            yield line.start(), text


def _split_cells(line: str, separator: str) -> list[str]:
    line = line.replace("\0", "?") if separator else " ".join(line.replace("\0", "?").split())
    return [cell.strip() for cell in next(csv.reader([line], delimiter=separator or " ", skipinitialspace=True), [])]


def _parse_point_row(line: str) -> tuple[str, list[str]] | None:
    """Return the separator and cells of `line` if it has three or more numbers, or else None."""
    if not _COMMENT.match(line):
        for separator in _SEPARATORS:
            cells = _split_cells(line, separator)
            number_count = sum(bool(_NUMBER.fullmatch(cell)) for cell in cells)
            # Cells such as `5 2` result from splitting at decimal commas, or at tabs that are mixed with spaces.
            is_fully_split = not any(
                len(words := cell.split()) > 1 and all(map(_NUMBER.fullmatch, words)) for cell in cells
            )
            if number_count >= 3 and is_fully_split and not (separator == "\t" and "" in cells[:-1]):
                return separator, cells
    return None


def _detect_layout(data: bytes | memoryview) -> TextLayout:
    if bytes(data[:2]) in (b"\xff\xfe", b"\xfe\xff"):
        raise InvalidInput("the text is UTF-16; save it as UTF-8")
    preamble: list[tuple[int, str]] = []
    for start, line in _iter_head_lines(data):
        if point_row := _parse_point_row(line):
            separator, cells = point_row
            if (
                header_end := next(
                    (i for i in reversed(range(len(preamble))) if _parse_header(preamble[i][1], separator)), -1
                )
                + 1
            ):
                return _build_layout_from_header(
                    preamble[header_end - 1][1], preamble[header_end:], start, separator, cells
                )
            if not all(map(_NUMBER.fullmatch, cells[:3])):
                _check_preamble(preamble, separator, cells)
                raise InvalidInput(
                    f"the row {quote_truncated(line)} does not start with three plain numbers; "
                    "add a header row if x, y and z come later"
                )
            last_line = preamble[-1][1].strip(' \t,;|"') if preamble else ""
            if last_line.isdigit():
                return TextLayout(preamble[-1][0], separator, cells, None, True)
            _check_preamble(preamble, separator, cells)
            return TextLayout(start, separator, cells, None, False)
        preamble.append((start, line))
    context = f", ending {quote_truncated(preamble[-1][1])}" if preamble else ""
    raise InvalidInput(
        f"the text has no row of three or more plain numbers{context}; "
        "send rows of x, y and z, with no unit and no thousands separator"
    )


def _parse_header(line: str, separator: str) -> list[str] | None:
    """Return the cells of `line` if they name x, y and z, or else None."""
    for candidate in (separator, ",", ""):
        cells = _split_cells(line.lstrip("#/% "), candidate)
        if set(_parse_column_names(cells)[0]) >= set("xyz"):
            return cells
    return None


def _build_layout_from_header(
    header: str, following_lines: list[tuple[int, str]], start: int, separator: str, cells: list[str]
) -> TextLayout:
    column_titles = _parse_header(header, separator) or []
    if separator == "," and len(cells) > len(column_titles) + 1:
        raise InvalidInput(
            f"the header has {len(column_titles)} names and the first row {len(cells)} values; "
            "with decimal commas, separate the columns by semicolons"
        )
    if len(column_titles) != len(cells) and (any(column_titles[len(cells) :]) or any(cells[len(column_titles) :])):
        raise InvalidInput(
            f"the header has {len(column_titles)} names and the first row {len(cells)} values: "
            f"{quote_truncated(' '.join(cells))}"
        )
    # A point count, as CloudCompare writes, or a row of units may follow the header. Any other row is a point.
    rows = [
        (offset, line.strip(' \t,;|"'))
        for offset, line in following_lines
        if re.search(r"\d", line) and not _COMMENT.match(line)
    ]
    column_titles = [*column_titles, *[""] * len(cells)][: len(cells)]
    return TextLayout(
        rows[0][0] if rows else start, separator, cells, column_titles, bool(rows) and rows[0][1].isdigit()
    )


def _check_preamble(preamble: list[tuple[int, str]], separator: str, cells: list[str]) -> None:
    """Reject a line above the first point that is a malformed point, or a header that does not name x, y and z."""
    for _, line in preamble:
        if _is_header(line, separator, len(cells)):
            raise InvalidInput(f"the header {quote_truncated(line)} does not name columns x, y and z; rename them")
        words = [cell for cell in _split_cells(line, separator) if cell]
        if _COMMENT.match(line) or len(words) < 2:
            continue
        is_number = [bool(re.match(r"[-+.]?\d", word)) for word in words]
        if all(is_number[:2]) or (len(words) == len(cells) and sum(is_number) >= 2):
            raise InvalidInput(f"the row {quote_truncated(line)} is not three or more plain numbers")
        if separator and len(words) == len(cells):
            raise InvalidInput(f"the header {quote_truncated(line)} does not name columns x, y and z; rename them")
    if separator == "," and len(cells) >= 6 and all(re.fullmatch(r"-?\d+", cell) for cell in cells):
        raise InvalidInput(
            f"the row {quote_truncated(','.join(cells))} could be integers or have decimal commas; "
            "add a header row, or separate the columns by semicolons"
        )


def _is_header(line: str, separator: str, column_count: int) -> bool:
    """Return whether `line` names every column. A space-separated line could be prose, so it needs a known name."""
    for candidate in {separator, ","} - {""}:
        column_titles = _split_cells(line.lstrip("#/% "), candidate)
        if len(column_titles) == column_count and all(title[:1].isalpha() for title in column_titles):
            return True
    column_titles = re.sub(r"\s*[(\[].{0,20}?[)\]]", "", line.lstrip("#/% ")).split()
    return len(column_titles) == column_count and any(_NOT_COORDINATE.match(title) for title in column_titles[:3])


def _parse_qualified_axis(name: str) -> str | None:
    if match := _INDEXED_AXIS.fullmatch(name):
        return "xyz"[int(match[1])]
    return match[1] if (match := _QUALIFIED_AXIS.fullmatch(name)) else None


def _parse_column_names(column_titles: list[str]) -> tuple[list[str], str | None]:
    """Return the field name for each title, and the unit of the axes if a title gives it, as `X (mm)` does."""
    names, units, qualified_axes = [], {}, {}
    for i, title in enumerate(column_titles):
        name, _, unit = re.sub(r"\s*[(\[]", "(", title[:200].lower().lstrip("#/ ")).partition("(")
        name = re.sub(r"\s+", "_", name.strip())
        if axis := _parse_qualified_axis(name):
            qualified_axes[i] = axis
            unit = unit or next((word for word in name.split("_") if word in ("m", "cm", "mm", "ft")), "")
        else:
            name = re.sub(r"^(points?|pos|position)[._:]+", "", name)
        names.append(name or f"column{i + 1}")
        units[i] = "degrees" if name in _GEOGRAPHIC_AXES else unit.strip(")] ")
    synonyms = {i: axis for i, name in enumerate(names) if (axis := (_AXIS_SYNONYMS | _GEOGRAPHIC_AXES).get(name))}
    for i, axis in (qualified_axes | synonyms).items():  # `elevation` is an angle beside a qualified z
        if axis not in names:
            names[i] = axis
    unit = units[names.index("x")] if "x" in names else ""
    return names, unit if unit in ("m", "cm", "mm", "ft", "degrees") else None
