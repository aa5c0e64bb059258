"""Reader for Leica's PTX: gridded scans in text, each transformed by its pose. A cell with no return is NaN."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from pointserve.cloud import Array, Cloud, get_grid_shape
from pointserve.errors import InvalidInput, TooLarge
from pointserve.formats.colours import CHANNELS
from pointserve.formats.readers.headers import get_bom_length
from pointserve.formats.readers.numeric_rows import RowReader
from pointserve.formats.readers.source import Source
from pointserve.formats.readers.text import MAX_SCAN_COUNT
from pointserve.formats.structured_arrays import build_cloud_from_fields

_NUMBER, _LINE_END = rb"[-+.,0-9eE]+", rb"[ \t]*[\r\n]\s*"
# The column and row counts, the scanner's position and three axes, and the first row of the pose.
SIGNATURE = rb"(\d+%(end)b){2}((%(n)b[ \t]+){2}%(n)b%(end)b){4}(%(n)b[ \t]+){3}%(n)b%(end)b" % {
    b"n": _NUMBER,
    b"end": _LINE_END,
}
_HEADER_LENGTHS = [1, 1, 3, 3, 3, 3, 4, 4, 4, 4]
_FIELD_NAMES = ("intensity", *CHANNELS[0], "nx", "ny", "nz")
_ROW_LENGTHS = (4, 7, 10)


def read_ptx(source: Source) -> Cloud:
    reader = RowReader(source, "PTX", get_bom_length(source.data))
    remaining_rows = reader.count_rows()
    capacity = max(remaining_rows - len(_HEADER_LENGTHS), 0)
    source.check_limits(capacity)
    xyz, fields, scan_sizes, end = np.empty((capacity, 3)), dict[str, Array](), list[int](), 0
    grid_shape = None
    while remaining_rows:
        if len(scan_sizes) == MAX_SCAN_COUNT:
            raise TooLarge(f"the PTX file has more than {MAX_SCAN_COUNT:,} scans; split the file")
        shape, pose = _read_header(reader, remaining_rows)
        point_count, grid_shape = shape[0] * shape[1], None if scan_sizes else get_grid_shape(shape)
        for cells in _read_points(reader, point_count):
            rows, end = slice(end, end + len(cells)), end + len(cells)
            local = np.where(cells[:, :3].any(axis=1, keepdims=True), cells[:, :3], np.nan)
            xyz[rows] = local @ pose[:3, :3] + pose[3, :3]  # the matrix multiplies row vectors
            if cells.shape[1] == 10:
                cells[:, 7:] = cells[:, 7:] @ pose[:3, :3]
            for name, values in zip(_FIELD_NAMES, cells.T[3:], strict=False):
                if name not in fields:
                    fields[name] = np.zeros(capacity, np.float32)
                fields[name][rows] = values
        scan_sizes.append(point_count)
        remaining_rows -= len(_HEADER_LENGTHS) + point_count
    fields = {name: values[:end] for name, values in fields.items()}
    if len(scan_sizes) > 1:
        fields["scan_index"] = np.arange(len(scan_sizes), dtype=np.uint16).repeat(scan_sizes)
    return replace(build_cloud_from_fields(xyz[:end], fields), grid_shape=grid_shape)


def _read_header(reader: RowReader, remaining_rows: int) -> tuple[tuple[int, int], Array]:
    """Return a scan's column and row counts, and its 4 × 4 pose."""
    header = reader.read_ragged(len(_HEADER_LENGTHS))
    if len(mismatches := np.flatnonzero(header.lengths != _HEADER_LENGTHS)):
        problem = f"should have {_HEADER_LENGTHS[mismatches[0]]} values, as part of a scan's header"
        raise reader.make_line_error(header.file_offsets[mismatches[0]], problem)
    shape, pose = header.values[:2], header.values[-16:].reshape(4, 4)
    if not ((shape >= 0) & (shape == np.rint(shape))).all() or not np.isfinite(header.values).all():
        raise reader.make_line_error(
            header.file_offsets[0], "starts a header whose counts or pose are not valid numbers"
        )
    if shape.prod() > remaining_rows - len(_HEADER_LENGTHS):
        raise reader.make_line_error(
            header.file_offsets[0], f"declares {shape.prod():,.0f} points: the file is truncated"
        )
    if pose[:3, 3].any():
        raise InvalidInput(f"a PTX pose has {pose[:3, 3].tolist()} in its last column; the translation goes in row 4")
    return (int(shape[0]), int(shape[1])), pose


def _read_points(reader: RowReader, point_count: int) -> Iterator[Array]:
    """Yield blocks of rows, padded with zeros: some exporters omit the colour of a cell with no return."""
    scan_width = 0
    for values, lengths, starts in reader.iter_blocks(point_count):
        width = min(int(lengths.max()), _ROW_LENGTHS[-1])
        is_valid = np.isin(lengths, _ROW_LENGTHS)
        if is_valid.all():
            cells = np.zeros((len(lengths), width))
            cells[np.arange(width) < lengths[:, None]] = values
            has_return = cells[:, :3].any(axis=1)
            scan_width = scan_width or int(lengths[has_return][:1].sum())
            is_valid = ~has_return | (lengths == scan_width)
        if not is_valid.all():
            index = int(is_valid.argmin())
            problem = f"has {lengths[index]} values, not {scan_width or '4, 7 or 10'}: the file is truncated or damaged"
            raise reader.make_line_error(starts[index], problem)
        yield cells
