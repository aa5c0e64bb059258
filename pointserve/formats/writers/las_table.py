"""Mapping a cloud from another format to a LAS 1.4 header and its dimensions."""

from dataclasses import dataclass, field
from typing import Any

import laspy
import numpy as np
from laspy.vlrs.known import WktCoordinateSystemVlr
from laspy.vlrs.vlrlist import VLRList

from pointserve.cloud import Array, Cloud, as_intensity
from pointserve.errors import InvalidInput
from pointserve.formats.colours import CHANNELS
from pointserve.formats.columns import (
    PACKED_COLOUR_NAMES,
    ColumnLimits,
    Columns,
    encode_columns,
    load_input_columns,
    pop_coordinates,
)
from pointserve.formats.metadata import get_cloud_metadata
from pointserve.formats.readers.las import UNDOCUMENTED, VLR_USER_ID
from pointserve.formats.structured_arrays import normalize_field_name
from pointserve.geometry.transforms import compute_bounds, compute_finite_mask

LIMITS = ColumnLimits(has_arrays=False, has_int64=True, invalid_characters=r"\x00", max_name_bytes=31)


@dataclass
class LasTable:
    """The header and columns of a LAS output, before the predictions are added."""

    header: Any
    columns: Columns  # fields of the point format's dtype, and extra dimensions
    bit_fields: Columns = field(default_factory=dict)  # dimensions that share a byte
    descriptors: dict[str, bytes] = field(default_factory=dict)  # of the extra dimensions that have one already
    generated_names: set[str] = field(default_factory=set)  # standard dimensions that displace an input column
    storage: dict[str, Any] = field(default_factory=dict)  # the `columns` metadata: see formats.columns
    metadata: dict[str, Any] = field(default_factory=dict)  # the `CLOUD_KEYS` that LAS has no field for
    withheld: Array | None = None  # the mask of points that keep their input class
    input_rows: Array | None = None  # the records of a LAS input, of which most `columns` are views


def add_record(header: Any, record: Any) -> None:
    """Add `record` to the header, or after the points if it exceeds 64 kB and the version allows that."""
    if len(record.record_data_bytes()) < 2**16:
        header.vlrs.append(record)
    elif header.version.minor >= 4:
        header.evlrs = VLRList([*(header.evlrs or ()), record])


def create_table(cloud: Cloud, prediction_names: list[str]) -> LasTable:
    """Build the table for a cloud that was not read from LAS.

    An input column goes in the standard dimension of the same name if that holds it exactly, or else in an extra
    dimension.
    """
    header = laspy.LasHeader(version="1.4", point_format=6 if cloud.rgb is None else 7)
    finite = compute_finite_mask(cloud.xyz)
    header.global_encoding.wkt, header.generating_software = True, VLR_USER_ID
    if cloud.crs:
        add_record(header, WktCoordinateSystemVlr(cloud.crs))
    table, point_format = LasTable(header, _quantize_coordinates(header, cloud, finite)), header.point_format
    table.metadata = get_cloud_metadata(cloud, omit=("crs",))
    table.columns["bit_fields"] = np.full(len(cloud), 0x11, np.uint8)  # return 1 of 1
    table.columns["classification_flags"] = ~finite * np.uint8(4)  # LAS has no NaN, so such rows are withheld
    extras = load_input_columns(cloud)
    pop_coordinates(extras)
    names = {normalize_field_name(name): name for name, values in extras.items() if values.ndim == 1}
    converted = _convert_intensity(extras[names["intensity"]] if "intensity" in names else cloud.intensity)
    if cloud.rgb is not None:
        converted |= _convert_colour(cloud.rgb, extras, names)
    for key, values in converted.items():
        if key in names and np.array_equal(values, extras[names[key]]):
            del extras[names.pop(key)]
    table.columns |= converted
    if "withheld" in names and not extras[names["withheld"]][~finite].all():
        del names["withheld"]  # the standard dimension must mark the rows of NaN
    for key in (names.keys() & point_format.standard_dimension_names) - {*converted, "classification"}:
        if _can_store_exactly(extras[names[key]], point_format.dimension_by_name(key)):
            values = extras.pop(names[key])
            if key in point_format.dtype().names:
                table.columns[key] = values
            else:
                table.bit_fields[key] = values.astype(np.uint8)
    reserved_names = [*point_format.dtype().names, *point_format.dimension_names, *laspy.point.dims.OLD_LASPY_NAMES]
    reserved_names += ["raw_classification", UNDOCUMENTED, *prediction_names]
    extras, table.storage = encode_columns(extras, reserved_names, LIMITS)
    table.columns |= extras
    table.generated_names = {*map(normalize_field_name, table.storage)} & {*point_format.standard_dimension_names}
    return table


def _quantize_coordinates(header: Any, cloud: Cloud, finite: Array) -> Columns:
    """Set the header's scales and offsets, and return X, Y and Z."""
    low, high = np.array(compute_bounds(cloud.xyz if finite.all() else cloud.xyz[finite]), float)
    if (extent := 2 * float((high / 2 - low / 2).max())) > 4e7:
        raise InvalidInput(f"LAS cannot hold points that are {extent:.3g} apart; choose another output format")
    # The finest power of ten at which every coordinate fits 32 bits.
    header.scales = 10.0 ** np.ceil(np.log10(np.maximum(high - low, 1) / 4e9))
    header.offsets = np.array([round(centre, 1) for centre in (low / 2 + high / 2).tolist()])
    columns = {}
    for axis, column, offset, scale in zip("XYZ", cloud.xyz.T, header.offsets, header.scales, strict=True):
        steps = np.subtract(column, offset, out=np.zeros(len(cloud)), where=finite, dtype=float)
        columns[axis] = np.rint(np.divide(steps, scale, out=steps), out=steps).astype(np.int32)
    return columns


def _convert_intensity(intensity: Array | None) -> Columns:
    if intensity is None:
        return {}
    clipped = np.nan_to_num(as_intensity(intensity), posinf=0).clip(0, 65535)
    return {"intensity": np.rint(clipped * (65535 if clipped.max() <= 1 else 1)).astype(np.uint16)}


def _convert_colour(rgb: Array, extras: Columns, names: dict[str, str]) -> Columns:
    """Return 16-bit red, green and blue. Removes from `extras` and `names` the 8-bit colours that these hold."""
    for keys in CHANNELS[:2]:
        if names.keys() >= set(keys):
            channels = [extras[names[key]] for key in keys]
            if all(map(np.array_equal, channels, rgb.T)):
                for key in keys:
                    del extras[names.pop(key)]
            elif keys == CHANNELS[0] and all(channel.dtype == np.uint16 for channel in channels):
                return dict(zip(keys, channels, strict=True))
            break
    else:
        key = next((key for key in PACKED_COLOUR_NAMES if key in names), "")
        if key and (packed := extras[names[key]]).itemsize == 4:
            alpha = packed.view(packed.dtype.byteorder + "u4") >> 24
            if not alpha.any() or (alpha == 255).all():
                del extras[names.pop(key)]
    return {name: channel.astype(np.uint16) * np.uint16(257) for name, channel in zip(CHANNELS[0], rgb.T, strict=True)}


def _can_store_exactly(values: Array, dimension: Any) -> bool:
    with np.errstate(all="ignore"):
        stored = values.astype(dimension.dtype or np.uint8)
        is_exact = np.array_equal(stored, values) and np.array_equal(stored.astype(values.dtype), values)
    return bool(is_exact and stored.max() <= dimension.max)
