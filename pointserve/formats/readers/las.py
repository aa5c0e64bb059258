"""Reader for LAS, LAZ and COPC. laspy parses the header, and uncompressed records are viewed in place."""

import io
import json
import struct
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
from numpy.lib.recfunctions import structured_to_unstructured

from pointserve.cloud import Array, Cloud, SourceData
from pointserve.formats import crs
from pointserve.formats.colours import CHANNELS
from pointserve.formats.metadata import Metadata, apply_metadata
from pointserve.formats.readers import laz
from pointserve.formats.readers.source import ByteRanges, Source, wrap_library_errors
from pointserve.formats.structured_arrays import build_cloud_from_fields, normalize_field_name, view_records

_PACKED_FIELDS = ("X", "Y", "Z", "bit_fields", "raw_classification", "classification_flags")
_MIN_HEADER_BYTES, _MAX_HEADER_BYTES, MAX_VLR_COUNT = 227, 375, 1 << 16
VLR_USER_ID, METADATA_RECORD_ID = "pointserve", 1
UNDOCUMENTED = "ExtraBytes"  # laspy's name for extra bytes that have no descriptor
WAVEFORM_OFFSET_POSITION = 227  # byte offset in the header


def read_las(source: Source) -> Cloud:
    with wrap_library_errors("LAS"):
        header, points_range = read_header(source.data)
        point_count, dtype = header.point_count, header.point_format.dtype()
        source.check_limits(point_count, point_count * dtype.itemsize if header.are_points_compressed else 0)
        if header.are_points_compressed:
            rows = laz.decompress_points(source.data, header).view(dtype)
        else:
            rows = view_records(source.data[points_range], dtype, point_count, "LAS")
        return build_cloud(header, rows, compute_withheld_mask(header, rows), read_waveform_record(source.data, header))


def build_cloud(
    header: Any,
    rows: Array,
    withheld: Array,
    waveform_record: Array | None = None,
    field_names: Collection[str] | None = None,
) -> Cloud:
    """Return the cloud of the point records `rows`. The points in the mask `withheld` get NaN coordinates."""
    xyz, colours = _unpack_records(rows, header, needs_colour=field_names is None)
    cloud, warnings = build_cloud_from_fields(xyz, _read_fields(rows, header, field_names) | colours), []
    if withheld.any():
        xyz[withheld] = np.nan
        warnings.append(format_withheld_warning(int(np.count_nonzero(withheld))))
    has_colour = cloud.rgb is not None and cloud.rgb.max(initial=0)  # the colour fields may exist but be all zero
    cloud = replace(cloud, rgb=cloud.rgb if has_colour else None, warnings=tuple(warnings), original=(header, rows))
    source_data = SourceData("LAS", partial(_load_columns, header, rows), waveform_record=waveform_record)
    return apply_metadata(
        read_declared_crs(header).apply_to(replace(cloud, source=source_data)), _read_metadata(header)
    )


def format_withheld_warning(point_count: int) -> str:
    return f"the file marks {point_count:,} points as withheld, and they get no label"


def read_declared_crs(header: Any) -> crs.DeclaredCrs:
    return crs.read_las_crs([*header.vlrs, *(header.evlrs or ())], header.global_encoding.wkt)


def _read_metadata(header: Any) -> Metadata:
    for record in (*header.vlrs, *(header.evlrs or ())):
        if (record.user_id, record.record_id) == (VLR_USER_ID, METADATA_RECORD_ID):
            with suppress(ValueError, TypeError, RecursionError):
                return {**json.loads(record.record_data)}
    return {}


def read_waveform_record(data: ByteRanges, header: Any) -> Array | None:
    """Return the record after the points in which LAS 1.3 stores waveforms. laspy does not read it."""
    start = header.start_of_waveform_data_packet_record
    if (
        header.version.minor != 3
        or start < header.offset_to_point_data
        or bytes(data[start + 18 : start + 20]) != b"\xff\xff"
    ):
        return None
    return np.frombuffer(data[start : start + 60 + int.from_bytes(data[start + 20 : start + 28], "little")], np.uint8)


def _load_columns(header: Any, rows: Array) -> dict[str, Array]:
    """Return every dimension by name. The coordinates are included only where they differ from the cloud's."""
    with np.errstate(all="ignore"):
        columns = _read_dimensions(
            rows, header, [name for name in header.point_format.dimension_names if name not in _PACKED_FIELDS]
        )
        if (withheld := compute_withheld_mask(header, rows)).any():
            xyz, _ = _unpack_records(rows, header)
            xyz[withheld & (rows["X"] | rows["Y"] | rows["Z"] == 0)] = np.nan  # how `writers.las` stores NaN
            columns |= dict(zip("xyz", xyz.T, strict=True))
    return columns


def compute_withheld_mask(header: Any, rows: Array) -> Array:
    """Return the mask of withheld points. LAS 1.0 has no such flag, and a flag set on every point is a writer's bug."""
    marked = read_withheld_flags(header, rows)
    return np.zeros_like(marked) if header.version.minor == 0 or marked.all() else marked


def read_withheld_flags(header: Any, rows: Array) -> Array:
    name, bit = ("raw_classification", 0x80) if header.point_format.id < 6 else ("classification_flags", 0x04)
    marked: Array = rows[name] & bit != 0
    return marked


def get_extra_descriptors(header: Any) -> dict[str, Any]:
    """Return the descriptors of the extra dimensions, by name."""
    return {
        descriptor.format_name(): descriptor
        for vlr in header.vlrs.get("ExtraBytesVlr")[:1]
        for descriptor in vlr.extra_bytes_structs
    }


def read_header(data: ByteRanges) -> tuple[Any, slice]:
    """Return the header and the byte range that can hold points.

    The record counts are validated first, since laspy trusts them and reads past the end of the data.
    """
    import laspy

    head = data[:_MAX_HEADER_BYTES]
    points_offset, vlr_count, legacy_count = struct.unpack_from("<II3xI", head, 96)
    evlr_offset, evlr_count = struct.unpack_from("<QI", head, 235) if head[25] >= 4 else (0, 0)
    if (
        vlr_count > points_offset // 54
        or max(vlr_count, evlr_count) > MAX_VLR_COUNT
        or not _MIN_HEADER_BYTES <= points_offset <= len(data)
    ):
        raise ValueError("its header runs past its end")
    evlr_end = evlr_offset
    for _ in range(evlr_count):
        evlr_end += 60 + int.from_bytes(data[evlr_end + 20 : evlr_end + 28], "little")
        if evlr_end > len(data):
            raise ValueError("its EVLRs run past its end")
    header = laspy.LasHeader.read_from(io.BytesIO(data[:points_offset]))
    if not (np.isfinite([header.scales, header.offsets]).all() and header.scales.all()):
        raise ValueError("a scale is zero, or a scale or offset is not finite")
    header.point_count = legacy_count or header.point_count  # the specification prefers the legacy count
    if evlr_count:
        header.evlrs = laspy.vlrs.vlrlist.VLRList.read_from(
            io.BytesIO(data[evlr_offset:evlr_end]), evlr_count, extended=True
        )
    _merge_extra_bytes_records(header)
    return header, slice(points_offset, evlr_offset if evlr_count else len(data))


def _merge_extra_bytes_records(header: Any) -> None:
    """laspy reads only the first Extra Bytes record, but some writers append another for each new dimension."""
    import laspy

    records = [*header.vlrs.get("ExtraBytesVlr"), *(header.evlrs.extract("ExtraBytesVlr") if header.evlrs else ())]
    if len(records) == len(header.vlrs.get("ExtraBytesVlr")) <= 1:
        return
    point_size, point_format = header.point_format.size, laspy.PointFormat(header.point_format.id)
    merged, names, size = laspy.vlrs.known.ExtraBytesVlr(), set(point_format.dimension_names), point_format.size
    for descriptor in chain.from_iterable(record.extra_bytes_structs for record in records):
        if descriptor.format_name() not in names:  # a later record may repeat an earlier one
            if size + descriptor.dtype().itemsize > point_size:
                break
            merged.extra_bytes_structs.append(descriptor)
            names.add(descriptor.format_name())
            size += descriptor.dtype().itemsize
    for parameters in merged.type_of_extra_dims():
        point_format.add_extra_dimension(parameters)
    if size < point_size:
        point_format.add_extra_dimension(laspy.ExtraBytesParams(UNDOCUMENTED, f"{point_size - size}u1"))
    header.point_format = point_format  # which also replaces the records, and loses their no-data values
    header.vlrs.extract("ExtraBytesVlr")
    header.vlrs.append(merged)


def _read_dimensions(rows: Array, header: Any, names: list[str]) -> dict[str, Array]:
    """Return the scaled values of the dimensions in `names`. An extra dimension's no-data value becomes NaN."""
    import laspy

    points = laspy.ScaleAwarePointRecord(rows, header.point_format, header.scales, header.offsets)
    columns = {name: np.asarray(points[name]) for name in names}
    for name, descriptor in get_extra_descriptors(header).items():
        if name in names and descriptor.data_type and descriptor.no_data is not None:
            missing = rows[name] == descriptor.no_data
            columns[name] = np.where(missing, np.nan, columns[name]) if missing.any() else columns[name]
    return columns


def _read_fields(rows: Array, header: Any, field_names: Collection[str] | None) -> dict[str, Array]:
    """Return the scalar dimensions, except the coordinates and the flags; or only those in `field_names`."""
    names = [name for name in rows.dtype.names or () if name not in _PACKED_FIELDS and not rows.dtype[name].shape]
    names = [
        name for name in (*names, "classification") if field_names is None or normalize_field_name(name) in field_names
    ]
    fields = _read_dimensions(rows, header, names)
    if field_names is None or "return_number" in field_names or "number_of_returns" in field_names:
        returns, bits = rows["bit_fields"].copy(), 3 if header.point_format.id < 6 else 4
        fields |= {"return_number": returns & (2**bits - 1), "number_of_returns": returns >> bits & (2**bits - 1)}
    return {normalize_field_name(name): values for name, values in fields.items()}


def _unpack_records(rows: Array, header: Any, needs_colour: bool = False) -> tuple[Array, dict[str, Array]]:
    """Return the (N, 3) coordinates, and the colour channels if `needs_colour` and the point format has them."""
    from pointserve.formats.readers.kernels import unpack_las

    names = CHANNELS[0] if needs_colour and "red" in header.point_format.standard_dimension_names else ()
    xyz, channels = np.empty((len(rows), 3)), np.empty((len(names), len(rows)), np.uint16)
    colours = structured_to_unstructured(rows[list(names)]) if names else channels
    unpack_las(structured_to_unstructured(rows[[*"XYZ"]]), colours, header.scales, header.offsets, xyz, channels)
    return xyz, dict(zip(names, channels, strict=True))
