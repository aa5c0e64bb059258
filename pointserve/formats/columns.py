"""Copying an input's columns to an output, and restoring them when that output is read again.

An output's metadata has two keys for this. `checksums` has the CRC-32 of each column that pointserve generated, so a
later run replaces that column only if nobody has edited it. `columns` says how each input column that had to be
renamed or split is stored.
"""

import re
import zlib
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from pointserve.cloud import Array, Cloud, as_intensity
from pointserve.formats.colours import CHANNELS, SPLAT_CHANNELS
from pointserve.formats.structured_arrays import INTENSITY_NAMES, normalize_field_name

Columns = dict[str, Array]  # each (N,), or (N, count) for a field with several values
PACKED_COLOUR_NAMES = ("rgb", "rgba")


class ColumnLimits(NamedTuple):
    """The column types and names that an output format can store."""

    has_arrays: bool
    has_int64: bool
    invalid_characters: str = r"[\s\0-\x1f\x7f]"
    max_name_bytes: int = 200


class NameAllocator:
    """Gives each input column a valid name that no other column of the output has."""

    def __init__(self, input_names: Iterable[str], reserved_names: Iterable[str], limits: ColumnLimits) -> None:
        self._limits, self._reserved_keys = limits, set(map(normalize_field_name, reserved_names))
        self._used_keys = self._reserved_keys | set(map(normalize_field_name, input_names))

    def get_name(self, input_name: str) -> str:
        """Return `input_name` itself if the output can use it."""
        if normalize_field_name(input_name) in self._reserved_keys:
            return self.create_name("original_" + re.sub("(?i)^scalar_", "", input_name))
        return input_name if self._sanitize_name(input_name) == input_name else self.create_name(input_name)

    def create_name(self, stem: str, suffix: str = "") -> str:
        name, number = self._sanitize_name(stem, suffix), 1
        while normalize_field_name(name) in self._used_keys:
            name = self._sanitize_name(stem, f"{suffix}_{(number := number + 1)}")
        self._used_keys.add(normalize_field_name(name))
        return name

    def _sanitize_name(self, stem: str, suffix: str = "") -> str:
        encoded = re.sub(self._limits.invalid_characters, "_", stem or "unnamed").encode(errors="replace")
        return encoded[: self._limits.max_name_bytes - len(suffix)].decode(errors="ignore") + suffix


def compute_checksums(columns: Mapping[str, Array], initial: Mapping[str, int] = {}) -> dict[str, int]:
    """Return each column's CRC-32. `initial` has those of the columns' preceding chunks."""
    return {
        name: zlib.crc32(np.ascontiguousarray(values, values.dtype.newbyteorder("<")).data, initial.get(name, 0))
        for name, values in columns.items()
    }


def get_metadata_object(cloud: Cloud, key: str) -> dict[str, Any]:
    value = cloud.source.metadata.get(key)
    return value if isinstance(value, dict) else {}


def find_generated_columns(cloud: Cloud, columns: Columns) -> set[str]:
    """Return the names of the `columns` that an earlier run generated and that are unchanged since."""
    recorded = get_metadata_object(cloud, "checksums")
    actual = compute_checksums({name: columns[name] for name in recorded if name in columns})
    return {name for name, checksum in actual.items() if checksum == recorded[name]}


def load_input_columns(cloud: Cloud) -> Columns:
    """Return the input's columns with their own names and types, as they were before any earlier run."""
    if cloud.source.load_columns is None:
        candidates = (as_intensity(cloud.fields[name]) for name in INTENSITY_NAMES if name in cloud.fields)
        if cloud.intensity is None or any(
            np.array_equal(field, cloud.intensity, equal_nan=True) for field in candidates
        ):
            return dict(cloud.fields)
        return {"intensity": cloud.intensity} | cloud.fields
    columns = cloud.source.load_columns()
    for name in find_generated_columns(cloud, columns):
        del columns[name]
    positions = {name: index for index, name in enumerate(columns)}
    for name, storage in get_metadata_object(cloud, "columns").items():
        with suppress(KeyError, TypeError, ValueError, IndexError):  # another program may have removed a column
            stored_names = list(dict.fromkeys(storage["names"]))
            if name not in columns or name in stored_names:
                joined = _join_parts([columns[part] for part in stored_names], storage.get("dtype"))
                positions[name] = positions[stored_names[0]]
                for part in stored_names:
                    del columns[part]
                columns[name] = joined
    return {name: columns[name] for name in sorted(columns, key=positions.__getitem__)}


def pop_coordinates(columns: Columns) -> Columns:
    """Remove x, y and z from `columns`, in any spelling, and return those that were present."""
    names = {normalize_field_name(name): name for name in columns}
    return {axis: columns.pop(names[axis]) for axis in "xyz" if axis in names}


def has_colour_columns(names: Iterable[str]) -> bool:
    keys = set(map(normalize_field_name, names))
    return not keys.isdisjoint(PACKED_COLOUR_NAMES) or any(keys >= set(group) for group in (*CHANNELS, SPLAT_CHANNELS))


def encode_columns(
    columns: Columns, reserved_names: Iterable[str], limits: ColumnLimits
) -> tuple[Columns, dict[str, Any]]:
    """Convert `columns` for a format with `limits`. Also return the `columns` metadata that reverses this."""
    allocator, encoded, metadata = NameAllocator(columns, reserved_names, limits), Columns(), {}
    for name, values in columns.items():
        values, storage = convert_dtype(values), dict[str, Any]()
        suffixes = [f"_{index}" for index in range(values.shape[1])] if values.ndim > 1 else [""]
        if values.dtype.kind in "iu" and values.itemsize == 8 and not limits.has_int64:
            storage["dtype"] = values.dtype.name
            if values.min(initial=0) >= -(2**53) and values.max(initial=0) <= 2**53:  # a double holds these exactly
                values = values.astype(float)
            else:
                values = np.ascontiguousarray(values, values.dtype.newbyteorder("<")).view("<u4")
                values = values.reshape(-1, 2 * len(suffixes))
                suffixes = [suffix + half for suffix in suffixes for half in ("_low", "_high")]
        if values.ndim > 1 and not limits.has_arrays:
            parts = {allocator.create_name(name, suffix): part for suffix, part in zip(suffixes, values.T, strict=True)}
        else:
            parts = {allocator.get_name(name): values}
        encoded |= parts
        if storage or name not in parts:
            metadata[name] = storage | {"names": list(parts)}
    return encoded, metadata


def convert_dtype(values: Array) -> Array:
    """Convert booleans, half floats and long doubles, and flatten multidimensional fields: no output stores them."""
    dtypes = {"b": "u1", "f": "f8" if values.itemsize > 4 else "f4"}
    values = values.reshape(len(values), -1) if values.ndim > 2 else values
    return values.astype(dtypes.get(values.dtype.kind, values.dtype), copy=False)


def _join_parts(parts: list[Array], dtype: str | None) -> Array:
    values = parts[0] if len(parts) == 1 else np.column_stack(parts)
    if dtype in ("int64", "uint64") and values.dtype == np.uint32 and len(parts) % 2 == 0:
        values = values.view(dtype)
    elif dtype in ("int64", "uint64"):
        with np.errstate(invalid="ignore"):
            integers = values.astype(dtype)
        values = integers if np.array_equal(integers, values) else values
    return values[:, 0] if values.shape[1:] == (1,) else values
