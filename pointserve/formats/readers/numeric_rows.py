"""Parsing of rows of numbers, for every text format."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from pointserve.cloud import Array
from pointserve.errors import InvalidInput, quote_truncated
from pointserve.formats.readers.source import Source

BLOCK_LENGTH = 1 << 16  # values parsed per block, so that only the result grows with the file
_AXES = ("x", "y", "z")
_MAX_FLOAT32_COORDINATE_M = 2.0**14  # beyond this, float32 resolution is coarser than 1 mm


class RaggedRows(NamedTuple):
    values: Array  # of all rows, concatenated
    lengths: Array  # value count of each row
    file_offsets: Array


class RowReader:
    """A cursor over the rows of a file from byte `start`. With a `keyword`, only lines that begin with it are rows."""

    def __init__(
        self, source: Source, format_name: str, start: int = 0, separator: str = "", keyword: bytes = b""
    ) -> None:
        from pointserve.formats.readers import text_tokenizer  # imports numba

        self.tokenizer = text_tokenizer
        self.count_bytes = source.count_bytes
        self.format_name = format_name
        self.offset = start
        self.data = source.data.toreadonly()
        self.text, self.decimal_marks = np.frombuffer(self.data, np.uint8), set[int]()
        self.dialect = np.frombuffer(keyword, np.uint8), ord(separator or "\0")

    def count_rows(self) -> int:
        """Return the number of remaining rows."""
        return int(self.tokenizer.count_rows(self.text, self.offset, *self.dialect))

    def read_ragged(self, row_count: int) -> RaggedRows:
        """Read the next `row_count` rows, which may differ in length."""
        parts = [RaggedRows(np.empty(0), np.empty(0, np.int64), np.empty(0, np.int64))]
        for rows in self.iter_blocks(row_count):
            self.count_bytes(rows.values.nbytes)
            parts.append(RaggedRows(*(array.copy() for array in rows)))
        return RaggedRows(*map(np.concatenate, zip(*parts, strict=True)))

    def iter_blocks(self, row_count: int) -> Iterator[RaggedRows]:
        """Yield the next `row_count` rows in blocks. Each block's arrays are overwritten by the next."""
        for rows, cell_types in self._scan_blocks(row_count):
            self._check_cells(rows, cell_types)
            yield rows

    def read_table(self, dtype: np.dtype[Any], row_count: int, ignored: tuple[int, ...] = ()) -> Array:
        """Read `row_count` rows into a structured array. Each row has one cell per field and per `ignored` column.

        A field that cannot hold its values is widened to float64.
        """
        names = dtype.names or ()
        width, filled_count = len(names) + len(ignored), 0
        field_columns = [column for column in range(width) if column not in ignored]
        table = np.empty(min(row_count, (len(self.text) - self.offset) // width + 1), dtype)
        for rows, cell_types in self._scan_blocks(row_count):
            if len(mismatches := np.flatnonzero(rows.lengths != width)):
                problem = (
                    f"has {rows.lengths[mismatches[0]]} values, not {width}: the file is truncated, or has a bad row"
                )
                raise self.make_line_error(rows.file_offsets[mismatches[0]], problem)
            if ignored:
                cell_types.reshape(-1, width)[:, list(ignored)] = self.tokenizer.INTEGER
            self._check_cells(rows, cell_types)
            cells, block_rows = rows.values.reshape(-1, width), slice(filled_count, filled_count + len(rows.lengths))
            while unfit_names := _store_cells(table[block_rows], cells, field_columns):
                # On the second overflow, widen every field that could need it, so that there are at most two copies.
                widened = (
                    unfit_names if table.dtype == dtype else {n for n in names if dtype[n].kind != "f" or n in _AXES}
                )
                filled = table[:filled_count]
                table = np.empty(len(table), [(name, "f8" if name in widened else dtype[name]) for name in names])
                table[:filled_count] = filled
            filled_count = block_rows.stop
        return table

    def make_line_error(self, offset: int, problem: str) -> InvalidInput:
        before = bytes(self.data[:offset])
        line_number = 1 + max(before.count(b"\n"), before.count(b"\r"))
        line = re.split(rb"[\r\n]", bytes(self.data[offset : offset + 80]).lstrip())[0].decode("utf-8", "replace")
        return InvalidInput(f"line {line_number:,} of the {self.format_name} file, {quote_truncated(line)}, {problem}")

    def _scan_blocks(self, row_count: int) -> Iterator[tuple[RaggedRows, Array]]:
        values, cell_types, remaining = np.empty(BLOCK_LENGTH), np.empty(BLOCK_LENGTH, np.uint8), row_count
        lengths, starts = np.empty((2, BLOCK_LENGTH), np.int64)
        while remaining:
            block_lengths = lengths[: min(remaining, BLOCK_LENGTH)]
            scanned_count, self.offset = self.tokenizer.scan_rows(
                self.text, self.offset, *self.dialect, values, cell_types, block_lengths, starts
            )
            if not scanned_count and self.offset < len(self.text):
                raise self.make_line_error(starts[0], f"has more than {BLOCK_LENGTH:,} values")
            if not scanned_count:
                raise InvalidInput(
                    f"the {self.format_name} file is truncated: its header declares {row_count:,} rows "
                    f"and it has {row_count - remaining:,}"
                )
            value_count, remaining = lengths[:scanned_count].sum(), remaining - scanned_count
            yield (
                RaggedRows(values[:value_count], lengths[:scanned_count], starts[:scanned_count]),
                cell_types[:value_count],
            )

    def _check_cells(self, rows: RaggedRows, cell_types: Array) -> None:
        def make_cell_error(is_invalid: Array, problem: str) -> InvalidInput:
            ends, cell = rows.lengths.cumsum(), is_invalid.argmax()
            row = np.searchsorted(ends, cell, "right")
            return self.make_line_error(
                rows.file_offsets[row], f"has in column {cell - ends[row] + rows.lengths[row] + 1} {problem}"
            )

        if (is_invalid := cell_types == self.tokenizer.TEXT).any():
            raise make_cell_error(
                is_invalid, "something other than a plain number, with no unit and no thousands separator"
            )
        self.decimal_marks |= {
            mark for mark in (self.tokenizer.DECIMAL_POINT, self.tokenizer.DECIMAL_COMMA) if (cell_types == mark).any()
        }
        if len(self.decimal_marks) > 1:
            commas = cell_types == self.tokenizer.DECIMAL_COMMA
            is_invalid = commas if commas.any() else cell_types == self.tokenizer.DECIMAL_POINT
            raise make_cell_error(
                is_invalid, "another decimal mark than the rest: use one decimal mark, with no thousands separator"
            )


def _store_cells(rows: Array, cells: Array, columns: list[int]) -> set[str]:
    """Copy the `columns` of `cells` to the fields of `rows`. Return the names of fields that cannot hold their values.

    These include float32 axes with large values, since scripts print map coordinates under a header that says float.
    """
    from pointserve.formats.readers.kernels import store_column

    unfit_names = set()
    for name, column in zip(rows.dtype.names or (), columns, strict=True):
        field = rows[name]
        bounds = (0, 0) if field.dtype.kind == "f" else (np.iinfo(field.dtype).min, np.iinfo(field.dtype).max + 1)
        needs_float64 = (
            name in _AXES
            and field.dtype == np.float32
            and (np.abs(cells[::64, column]) > _MAX_FLOAT32_COORDINATE_M).any()
        )
        if needs_float64 or not store_column(cells[:, column], field, *map(float, bounds)):
            unfit_names.add(name)
    return unfit_names
