"""Mapping a LAS input's header and records to a LAS output, one chunk of records at a time."""

import copy
from typing import Any

import laspy
import numpy as np
from laspy.vlrs.vlrlist import VLRList

from pointserve.cloud import Array
from pointserve.formats.columns import NameAllocator, compute_checksums
from pointserve.formats.metadata import CLOUD_KEYS
from pointserve.formats.readers.las import VLR_USER_ID, _read_metadata, get_extra_descriptors
from pointserve.formats.structured_arrays import normalize_field_name
from pointserve.formats.writers.las_table import LIMITS, LasTable
from pointserve.models.asprs_codes import UNCLASSIFIED

SPEC_USER_ID, WAVEFORM_RECORD_ID = "LASF_Spec", 65535
_DESCRIPTOR_NAME = slice(4, 36)


class RecordSummary:
    """The properties of a whole LAS input that determine its output's dimensions. Add every record, in file order."""

    def __init__(self, header: Any) -> None:
        self.header, self.metadata = header, _read_metadata(header)
        self.is_classified = False
        self.is_withheld_flag_valid = False  # as in `compute_withheld_mask`, but over all chunks
        dimension_names = set(header.point_format.dimension_names)
        self._checksums = {name: 0 for name in self.get_metadata_object("checksums") if name in dimension_names}

    def add_records(self, rows: Array) -> None:
        classes, withheld = _unpack_classification(self.header, rows)
        self.is_classified |= bool(classes.max(initial=0) > UNCLASSIFIED)
        self.is_withheld_flag_valid |= self.header.version.minor > 0 and not withheld.all()
        points = laspy.PackedPointRecord(rows, self.header.point_format)
        columns = {name: np.asarray(points[name]) for name in self._checksums}
        self._checksums = compute_checksums(columns, self._checksums)

    def get_metadata_object(self, key: str) -> dict[str, Any]:
        value = self.metadata.get(key)
        return value if isinstance(value, dict) else {}

    def find_generated_names(self) -> set[str]:
        """Return the dimensions that an earlier run generated and that are unchanged since."""
        recorded = self.get_metadata_object("checksums")
        return {name for name, checksum in self._checksums.items() if checksum == recorded[name]}


def _unpack_classification(header: Any, rows: Array) -> tuple[Array, Array]:
    """Return the class codes and the withheld flags."""
    if header.point_format.id < 6:
        return rows["raw_classification"] & 0x1F, rows["raw_classification"] & 0x80 != 0
    return rows["classification"], rows["classification_flags"] & 0x04 != 0


def copy_table(summary: RecordSummary, rows: Array, prediction_names: list[str], keeps_empty_classes: bool) -> LasTable:
    """Return `rows` without an earlier run's predictions. Dimensions with reserved names are renamed.

    Unless `keeps_empty_classes`, an input with only the codes 0 and 1 gets no `original_classification`.
    """
    header, generated_names = summary.header, summary.find_generated_names()
    columns = {name: rows[name] for name in rows.dtype.names or ()}
    extras = {name: columns.pop(name) for name in header.point_format.extra_dimension_names}
    classes, withheld = _unpack_classification(header, rows)
    if keeps_empty_classes or summary.is_classified:
        extras["classification"] = classes
    extras = {name: values for name, values in extras.items() if name not in generated_names}
    table = LasTable(header, columns, storage=dict(summary.get_metadata_object("columns")), input_rows=rows)
    table.metadata = {key: summary.metadata[key] for key in CLOUD_KEYS if key != "crs" and key in summary.metadata}
    table.withheld = withheld if summary.is_withheld_flag_valid else None
    table.generated_names = generated_names & {*header.point_format.standard_dimension_names}
    reserved_keys, input_descriptors = {"classification", *prediction_names}, get_extra_descriptors(header)
    allocator = NameAllocator(extras, reserved_keys, LIMITS)
    for name, values in extras.items():
        output_name = allocator.get_name(name) if normalize_field_name(name) in reserved_keys else name
        table.columns[output_name] = values
        if output_name != name:
            table.storage.setdefault(name, {"names": [output_name]})
        if name in input_descriptors:
            descriptor = bytearray(input_descriptors[name])
            descriptor[_DESCRIPTOR_NAME] = output_name.encode().ljust(32, b"\0")
            table.descriptors[output_name] = bytes(descriptor)
    return table


def copy_header(input_header: Any) -> Any:
    header = copy.deepcopy(input_header)
    # LAS 1.0 has the layout of later versions, and some writers declare a version that lacks their point format.
    if header.point_format.id not in laspy.point.dims.VERSION_TO_POINT_FMT.get(str(header.version), ()):
        header.version = laspy.header.Version(1, 2 if header.point_format.id < 4 and not header.evlrs else 4)
    header.vlrs[:] = filter(_should_copy_record, header.vlrs)
    # Put the waveforms first, since the header's waveform offset is set to the first EVLR.
    evlrs = sorted(filter(_should_copy_record, header.evlrs or ()), key=is_waveform_record, reverse=True)
    header.evlrs = VLRList(map(_to_ascii_record, evlrs))
    return header


def _should_copy_record(record: Any) -> bool:
    """Exclude pointserve's metadata, non-ASCII user ids, and COPC's index, whose offsets refer to the input file."""
    return record.user_id not in ("copc", VLR_USER_ID) and record.user_id.isascii()


def _to_ascii_record(record: Any) -> Any:
    """Return `record` without a non-ASCII description, which laspy cannot write in an EVLR."""
    description = record.description if isinstance(record.description, str) else ""
    return laspy.VLR(record.user_id, record.record_id, description, record.record_data_bytes())


def is_waveform_record(record: Any) -> bool:
    return (record.user_id, record.record_id) == (SPEC_USER_ID, WAVEFORM_RECORD_ID)
