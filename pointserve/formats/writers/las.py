"""Writer for LAS and LAZ. A LAS input keeps its records, header and CRS."""

import io
import json
import struct
from collections.abc import Mapping
from typing import Any, BinaryIO

import laspy
import numpy as np

from pointserve.cloud import Array, Cloud
from pointserve.errors import InvalidInput
from pointserve.formats.columns import Columns, compute_checksums, convert_dtype
from pointserve.formats.readers.las import METADATA_RECORD_ID, UNDOCUMENTED, VLR_USER_ID, WAVEFORM_OFFSET_POSITION
from pointserve.formats.structured_arrays import fill_records
from pointserve.formats.writers.las_copy import (
    SPEC_USER_ID,
    RecordSummary,
    copy_header,
    copy_table,
    is_waveform_record,
)
from pointserve.formats.writers.las_table import LasTable, add_record, create_table
from pointserve.models.asprs_codes import GROUND, UNCLASSIFIED, get_standard_code
from pointserve.models.card import Card
from pointserve.result import Result

DIMENSION_NAMES = {"labels": "label", "height_above_ground": "HeightAboveGround"}  # by the name in `Result.arrays`
# Point formats 0 to 5 reserve these codes. A road surface is ground there, and a bridge deck is not.
_LEGACY_CODES = {10: UNCLASSIFIED, 11: GROUND, 14: UNCLASSIFIED, 17: UNCLASSIFIED}
MAX_LEGACY_CODE = 31  # the byte's other three bits are flags
_EXTRA_BYTES_DTYPES = ("u1", "i1", "u2", "i2", "u4", "i4", "u8", "i8", "f4", "f8")
EXTRA_BYTES_RECORD_ID = 4
_DESCRIPTOR = struct.Struct("<2xBB32s156x")  # data type; options, or the size if the type is 0; name
_GLOBAL_ENCODING_POSITION = 6  # byte offset in the header


def encode_las(result: Result, cloud: Cloud, compress: bool, card: Card) -> bytes:
    file = io.BytesIO()
    if cloud.original:
        header, rows = cloud.original
        summary = RecordSummary(header)
        summary.add_records(rows)
        writer = LasWriter(file, summary, card, result, compress, cloud.source.waveform_record)
        writer.write_records(rows, result.arrays)
        writer.close()
    else:
        predictions = _PredictionLayout(card, result, is_legacy_format=False)
        table = create_table(cloud, list(predictions.dimension_names.values()))
        table_writer = _TableWriter(file, table.header, table, predictions, compress)
        table_writer.write_table(table, result.arrays)
        table_writer.close()
    return file.getvalue()


class LasWriter:
    """Writes a LAS input's records with their predictions to the seekable `file`, one chunk at a time.

    `result` gives the model, the classes, and the names and dtypes of the arrays, which may be empty.
    """

    def __init__(
        self,
        file: BinaryIO,
        summary: RecordSummary,
        card: Card,
        result: Result,
        compress: bool,
        waveform_record: Array | None = None,
    ) -> None:
        self._file, self._summary, self._waveform_record = file, summary, waveform_record
        self._predictions = _PredictionLayout(card, result, is_legacy_format=summary.header.point_format.id < 6)
        template = self._copy_table(np.zeros(0, summary.header.point_format.dtype()))
        self._writer = _TableWriter(file, copy_header(summary.header), template, self._predictions, compress)

    def write_records(self, rows: Array, arrays: Mapping[str, Array]) -> None:
        """Append the input's next `rows`, with their entries of each of the result's `arrays`."""
        self._writer.write_table(self._copy_table(rows), arrays)

    def close(self) -> None:
        """Complete the file, and leave it open."""
        self._writer.close()
        if self._waveform_record is not None:
            start = self._file.seek(0, io.SEEK_END)
            self._file.write(self._waveform_record.data)
            self._file.seek(_GLOBAL_ENCODING_POSITION)
            self._file.write(struct.pack("<H", self._summary.header.global_encoding.value | 0b10))  # internal waveforms
            self._file.seek(WAVEFORM_OFFSET_POSITION)
            self._file.write(struct.pack("<Q", start))

    def _copy_table(self, rows: Array) -> LasTable:
        names = self._predictions.dimension_names
        return copy_table(self._summary, rows, list(names.values()), keeps_empty_classes="labels" in names)


class _PredictionLayout:
    """How a result is stored: each class's code, and each array's extra dimension."""

    def __init__(self, card: Card, result: Result, is_legacy_format: bool) -> None:
        self.result = result
        card_codes = (card.asprs_codes or []) if card.is_prefix_of(result.classes) else []
        substitutes = _LEGACY_CODES if is_legacy_format else {}
        codes = [*card_codes]
        codes += (substitutes.get(code, code) for code in map(get_standard_code, result.classes[len(codes) :]))
        self.codes = [UNCLASSIFIED if is_legacy_format and code > MAX_LEGACY_CODE else code for code in codes]
        self.dimension_names = {name: DIMENSION_NAMES.get(name, name) for name in result.arrays}
        if self.codes != codes:
            warning = (
                f"the input's LAS point format stores classification codes up to {MAX_LEGACY_CODE}, so the classes "
                f"with a higher code are written as {UNCLASSIFIED}; the `label` dimension distinguishes them"
            )
            result.warnings += [warning] * (warning not in result.warnings)
        elif "airborne" in card.scene_types and card_codes and len(set(codes)) == len(codes):
            del self.dimension_names["labels"]  # `classification` determines it, and a survey keeps its record layout

    def get_columns(self, arrays: Mapping[str, Array]) -> Columns:
        return {dimension: convert_dtype(arrays[name]) for name, dimension in self.dimension_names.items()}


class _TableWriter:
    """Writes tables that have the columns of `template`. It modifies `header`."""

    def __init__(
        self, file: BinaryIO, header: Any, template: LasTable, predictions: _PredictionLayout, compress: bool
    ) -> None:
        self._predictions, result = predictions, predictions.result
        prediction_columns = predictions.get_columns(result.arrays)
        self._record_dtype = _declare_extra_dimensions(
            header, template.columns | prediction_columns, template.descriptors
        )
        self._metadata = {"model": result.model, "classes": result.classes, "codes": predictions.codes}
        self._metadata |= template.metadata | {"columns": template.storage}
        # Before LAS 1.4 a record holds 64 kB, and a longer one would be omitted with its class names.
        if (instances := result.details.get("instances")) and (
            header.version.minor >= 4 or len(json.dumps(instances)) < 2**15
        ):
            self._metadata["instances"] = instances
        checksum_names = [*sorted({"classification", *template.generated_names}), *prediction_columns]
        self._checksums = dict.fromkeys(checksum_names, 0)
        # The record precedes the points, so it reserves room for the longest checksums.
        placeholder = self._serialize_metadata(dict.fromkeys(checksum_names, 2**32 - 1))
        add_record(header, laspy.VLR(VLR_USER_ID, METADATA_RECORD_ID, "the classes of label, as JSON", placeholder))
        self._has_waveforms = bool(header.evlrs) and is_waveform_record(header.evlrs[0])
        header.global_encoding.waveform_data_packets_internal = self._has_waveforms
        header.start_of_waveform_data_packet_record = 0
        self._evlrs = header.evlrs
        # Real headers can contain non-ASCII bytes, which are preserved.
        self._writer = laspy.LasWriter(file, header, compress, closefd=False, encoding_errors="ignore")

    def write_table(self, table: LasTable, arrays: Mapping[str, Array]) -> None:
        header, labels, predictions = self._writer.header, arrays["labels"], self._predictions.get_columns(arrays)
        if len(labels) == 0:
            return
        rows = _pack_rows(len(labels), self._record_dtype, table.columns | predictions, table.input_rows)
        points = laspy.ScaleAwarePointRecord(
            rows.view(header.point_format.dtype()), header.point_format, header.scales, header.offsets
        )
        for name, values in table.bit_fields.items():
            points[name] = values
        classes = np.array([*self._predictions.codes, UNCLASSIFIED], np.uint8).take(labels)
        if table.withheld is not None and table.withheld.any():
            classes[table.withheld] = np.asarray(points.classification)[table.withheld]
        points.classification = classes
        columns = {name: rows[name] if name in predictions else np.asarray(points[name]) for name in self._checksums}
        self._checksums = compute_checksums(columns, self._checksums)
        _update_header_statistics(header, points)
        self._writer.point_writer.write_points(points)

    def close(self) -> None:
        header = self._writer.header
        for record in (*header.vlrs, *(self._evlrs or ())):
            if record.user_id == VLR_USER_ID:
                record.record_data = self._serialize_metadata(self._checksums).ljust(len(record.record_data))
        if self._evlrs:
            self._writer.write_evlrs(self._evlrs)
            header.start_of_waveform_data_packet_record = header.start_of_first_evlr * self._has_waveforms
        self._writer.close()

    def _serialize_metadata(self, checksums: dict[str, int]) -> bytes:
        return json.dumps(self._metadata | {"checksums": checksums}).encode()


def _update_header_statistics(header: Any, points: Any) -> None:
    """Add `points` to the bounds and the counts. laspy's `write_points` takes several times as long for this."""
    bounds = np.array([(column.min(), column.max()) for column in (points[axis].copy() for axis in "XYZ")])
    low, high = bounds.T * header.scales + header.offsets
    header.mins, header.maxs = np.minimum(header.mins, low), np.maximum(header.maxs, high)
    return_counts = np.bincount(np.asarray(points.return_number), minlength=16)[1:]
    header.number_of_points_by_return += return_counts.astype(header.number_of_points_by_return.dtype)
    header.point_count += len(points)


def _pack_rows(row_count: int, dtype: np.dtype[Any], columns: Columns, input_rows: Array | None) -> Array:
    """Return records of `columns`. The leading columns that have the same layout in `input_rows` are copied as one."""
    rows, prefix_size, remaining = np.zeros(row_count, dtype), 0, dict(columns)
    if input_rows is not None and input_rows.flags.c_contiguous:
        for name in dtype.names or ():
            values = columns[name]
            if values.ctypes.data != input_rows.ctypes.data + prefix_size or values.dtype != dtype[name].base:
                break
            prefix_size += dtype[name].itemsize
            del remaining[name]
        output_bytes, input_bytes = (records.view(np.uint8).reshape(row_count, -1) for records in (rows, input_rows))
        output_bytes[:, :prefix_size] = input_bytes[:, :prefix_size]
    return fill_records(rows, remaining)


def _declare_extra_dimensions(header: Any, columns: Columns, input_descriptors: dict[str, bytes]) -> np.dtype[Any]:
    """Declare the extra dimensions in `header`, and return the records' dtype. laspy gets them as one byte array.

    laspy's own descriptors lose the no-data value, and report the first point's value as the minimum and maximum.
    """
    point_format = laspy.PointFormat(header.point_format.id)
    standard = point_format.dtype()
    extras = [(name, values.dtype, values.shape[1:]) for name, values in columns.items() if name not in standard.names]
    record_dtype = np.dtype([*standard.descr, *extras]).newbyteorder("<")
    descriptor_bytes = b"".join(
        input_descriptors.get(name) or _build_descriptor(name, record_dtype[name]) for name, *_ in extras
    )
    if len(descriptor_bytes) >= 2**16:
        raise InvalidInput(
            f"the output needs {len(descriptor_bytes) // _DESCRIPTOR.size} extra dimensions and LAS can describe "
            f"{2**16 // _DESCRIPTOR.size}; choose ply or pcd, which keep every field"
        )
    extra_size = record_dtype.itemsize - standard.itemsize
    if extras:
        point_format.add_extra_dimension(laspy.ExtraBytesParams("extra", f"{extra_size}u1" if extra_size > 1 else "u1"))
    header.point_format = point_format
    header.vlrs.extract("ExtraBytesVlr")
    if extras:
        header.vlrs.append(laspy.VLR(SPEC_USER_ID, EXTRA_BYTES_RECORD_ID, "Extra Bytes Record", descriptor_bytes))
    return record_dtype


def _build_descriptor(name: str, dtype: np.dtype[Any]) -> bytes:
    if name != UNDOCUMENTED:
        return _DESCRIPTOR.pack(_EXTRA_BYTES_DTYPES.index(dtype.str[1:]) + 1, 0, name.encode())
    offsets = range(0, dtype.itemsize, 7)  # laspy interprets a larger size as option flags
    return b"".join(
        _DESCRIPTOR.pack(0, min(dtype.itemsize - offset, 7), b"undocumented[%d]" % offset) for offset in offsets
    )
