"""Conversion between file records, structured arrays and clouds."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.recfunctions import structured_to_unstructured

from pointserve.cloud import (
    Array,
    Cloud,
    SourceData,
    as_coordinates,
    as_intensity,
    get_grid_shape,
    split_columns,
)
from pointserve.errors import InvalidInput, quote_truncated
from pointserve.formats.colours import find_rgb
from pointserve.formats.unnamed_columns import infer_column_names

MAX_FIELD_COUNT = 4096
_BLOCK_ROWS = 1 << 13
_CALIBRATED_NAMES = ("reflectivity", "calibrated_reflectivity")
INTENSITY_NAMES = ("intensity", "reflectance", "remission", *_CALIBRATED_NAMES, "i")


def make_record_dtype(fields: list[tuple[str, str]], format_name: str) -> np.dtype[Any]:
    """Return the dtype of (name, type code) `fields`. A repeated name, such as PCL's padding `_`, is made unique."""
    if not 0 < len(fields) <= MAX_FIELD_COUNT:
        raise InvalidInput(
            f"the {format_name} header lists {len(fields)} fields per point; expected 3 to {MAX_FIELD_COUNT}"
        )
    first_indices = {name: i for i, (name, _) in reversed(list(enumerate(fields)))}
    return np.dtype(
        [(name if first_indices[name] == i else f"{name} {i}", code) for i, (name, code) in enumerate(fields)]
    )


def view_records(body: memoryview, dtype: np.dtype[Any], count: int, format_name: str) -> Array:
    """View `count` records of `body` without a copy. Raise `InvalidInput` if it is too short."""
    if len(body) < count * dtype.itemsize:
        raise InvalidInput(
            f"the {format_name} file is truncated: its header declares {count * dtype.itemsize:,} bytes "
            f"of points and it has {len(body):,}"
        )
    return np.frombuffer(body, dtype, count)


def normalize_field_name(name: str) -> str:
    """Return `name` in lower case, without CloudCompare's prefix, and valid as UTF-8."""
    return name.lower().removeprefix("scalar_").encode(errors="replace").decode()


def build_cloud_from_records(rows: Array, format_name: str) -> Cloud:
    """Build a cloud from the structured array `rows`, shaped (N,) or (height, width)."""
    grid_shape, rows = get_grid_shape(rows.shape), rows.reshape(-1)
    names = {normalize_field_name(name): name for name in rows.dtype.names or ()}
    if not all(axis in names and rows.dtype[names[axis]].kind in "fiub" for axis in "xyz"):
        raise InvalidInput(
            f"the {format_name} file needs number fields x, y and z, and has {quote_truncated(' '.join(names))}"
        )
    xyz = as_coordinates(structured_to_unstructured(rows[[names[axis] for axis in "xyz"]]))
    fields = {}
    for key, name in names.items():
        if key in ("x", "y", "z") or key.split(" ")[0] == "_" or (dtype := rows.dtype[name]).base.kind not in "fiub":
            continue
        if not dtype.shape:
            fields[key] = rows[name]
        elif len(dtype.shape) == 1 and len(fields) + dtype.shape[0] <= MAX_FIELD_COUNT:
            fields |= {f"{key}_{index}": values for index, values in enumerate(rows[name].T)}
    source = SourceData(format_name, partial(split_columns, rows))
    return replace(build_cloud_from_fields(xyz, fields), grid_shape=grid_shape, source=source)


def build_cloud_from_fields(xyz: Array, columns: Mapping[str, Array]) -> Cloud:
    """Build a cloud. Every column stays in `fields` with its dtype, including the source of the intensity."""
    name = _choose_intensity_field(columns)
    return Cloud(xyz, as_intensity(columns[name]) if name else None, dict(columns), rgb=find_rgb(columns))


def _choose_intensity_field(fields: Mapping[str, Array]) -> str | None:
    """Return the intensity field's name.

    A calibrated `reflectivity` is preferred, since Ouster's `intensity` is a photon count, which falls with range.
    """
    present_names = [name for name in INTENSITY_NAMES if name in fields]
    for name in present_names[1:]:
        if name in _CALIBRATED_NAMES and len(values := fields[name]):
            minimum, maximum = np.fmin.reduce(values), np.fmax.reduce(values)
            if 0 <= minimum < maximum <= 255:  # before firmware 2.1, it had 16 bits and no calibration
                return name
    return present_names[0] if present_names else None


def build_cloud_from_array(rows: Array, warnings: tuple[str, ...] = ()) -> Cloud:
    """Build a cloud from (N, C) `rows` with unnamed columns.

    The fourth column is the intensity, even in x, y, z, r, g, b, unless C >= 6 and another is inferred to be.
    """
    cloud = Cloud.from_array(rows, warnings)
    if rows.shape[1] < 6:
        return replace(cloud, fields={"column5": rows[:, 4]}) if rows.shape[1] == 5 else cloud
    names = infer_column_names(rows)[0]
    fields = dict(zip(names[3:], rows.T[3:], strict=True))
    if names[3] != "column4" and "intensity" in names[4:]:
        fields[f"column{names.index('intensity') + 1}"] = fields.pop("intensity")
    intensity = as_intensity(fields["intensity"]) if "intensity" in fields else cloud.intensity
    return replace(
        cloud, intensity=intensity, fields=fields, rgb=find_rgb(fields), source=SourceData("array", fields.copy)
    )


def pack_records(columns: Mapping[str, Array]) -> Array:
    """Pack `columns` into a little-endian structured array."""
    types = [(name, values.dtype.newbyteorder("<"), values.shape[1:]) for name, values in columns.items()]
    return fill_records(np.empty(len(next(iter(columns.values()))), types), columns)


def fill_records(rows: Array, columns: Mapping[str, Array]) -> Array:
    """Copy `columns` into `rows` in blocks, so that the rows stay in the CPU cache from one column to the next."""
    for start in range(0, len(rows), _BLOCK_ROWS):
        block = rows[start : start + _BLOCK_ROWS]
        for name, values in columns.items():
            block[name] = values[start : start + _BLOCK_ROWS]
    return rows
