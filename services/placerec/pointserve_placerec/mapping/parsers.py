"""Parsers of poses.txt, calib.txt and positions.csv. Each raises ValueError with the invalid line."""

import csv
import json
import re
from collections.abc import Iterator
from pathlib import Path, PureWindowsPath
from typing import NamedTuple

import numpy as np

from pointserve.cloud import Array
from pointserve.geometry.poses import parse_pose
from pointserve.geometry.transforms import make_rigid_transform

W_FIRST = "quaternions with w first"
# By value count: the column order that converts each layout for `parse_pose`. "" is the documented layout.
_LAYOUTS = {
    8: {"": list(range(8)), W_FIRST: [0, 1, 2, 3, 5, 6, 7, 4]},
    12: {
        "": list(range(12)),
        "column-major matrices": [0, 3, 6, 9, 1, 4, 7, 10, 2, 5, 8, 11],
        "a row-major rotation before the position": [0, 1, 2, 9, 3, 4, 5, 10, 6, 7, 8, 11],
    },
    16: {"": list(range(16)), "column-major matrices": [0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15]},
}
_EXTRINSIC_KEYS = ("tr", "tr_velo_to_cam", "tr_velo_cam", "tr_velo_to_cam0", "tr_lidar_to_cam")
_POSITION_COLUMNS = ("file", "northing", "easting")


class Trajectory(NamedTuple):
    layouts: dict[str, Array]  # (N, 4, 4) poses under each layout that gives rigid matrices, likeliest first
    times: Array | None


class Calibration(NamedTuple):
    lidar_to_camera: Array | None
    projections: dict[str, Array]  # 3×4, by camera number


def read_text(path: Path) -> str:
    content = path.read_bytes()
    return content.decode(json.detect_encoding(content), "replace")


def read_trajectory(path: Path) -> Trajectory:
    header, rows = "", dict[int, list[float]]()
    for line_number, line in enumerate(read_text(path).splitlines(), 1):
        try:
            if values := _parse_numbers(line.partition("#")[0]):
                rows[line_number] = values
        except ValueError as error:
            # A damaged first pose must not be skipped as a header, which would shift every later pose.
            if rows or len(re.findall(r"(?<![\w.])\d[\d.]*", line)) >= 7:
                raise ValueError(f"{path.name}, line {line_number}: {error}") from None
        if not rows:
            header += line.lower()
    if not rows:
        raise ValueError(f"{path.name} has no line of numbers")
    layouts, errors = {}, []
    for name in dict.fromkeys(name for item in _LAYOUTS.values() for name in item):
        try:
            layouts[name] = np.array(list(_convert_rows(rows, name)))
        except KeyError:
            continue
        except ValueError as error:
            errors.append(f"{path.name}, {error}")
    if not layouts:
        raise ValueError(errors[0])
    if W_FIRST in layouts and (order := re.findall(r"(?:q|quat\w*?|orientation)[._]?([wx])\b", header)):
        declared = W_FIRST if order[0] == "w" else ""
        layouts = {declared: layouts[declared]} | layouts
    return Trajectory(layouts, np.array([row[0] for row in rows.values()]) if W_FIRST in layouts else None)


def _convert_rows(rows: dict[int, list[float]], layout: str) -> Iterator[Array]:
    """Raises KeyError if `layout` does not exist for a row's value count."""
    for line_number, row in rows.items():
        try:
            yield parse_pose([row[column] for column in _LAYOUTS[len(row)][layout]] if layout else row)
        except ValueError as error:
            raise ValueError(f"line {line_number}: {error}") from None


def _parse_numbers(text: str) -> list[float]:
    """Parse a line of numbers. A comma is a decimal mark only if semicolons or whitespace separate the values."""
    fields = re.sub(r"[;|\"']", " ", text).split()
    has_decimal_commas = len(fields) >= 8 and not any(field.strip(",") != field for field in fields)
    joined = " ".join(fields).replace(",", "." if has_decimal_commas else " ").replace("−", "-")
    return [float(field) for field in joined.split()]


def read_calibration(path: Path) -> Calibration:
    """Read the keys of KITTI's odometry, object and tracking sets, in any case."""
    lines = read_text(path).splitlines() if path.is_file() else []
    entries = {match[1].lower(): match[2] for line in lines if (match := re.match(r"\s*(\w+)\s*[:=]?(.*)", line))}
    key = ""
    try:
        projections = {}
        for key in entries.keys() & {"p0", "p2"}:
            projections[key[1]] = np.reshape(_parse_numbers(entries[key]), (3, 4))
        if not (key := next((key for key in _EXTRINSIC_KEYS if key in entries), "")):
            return Calibration(None, projections)
        extrinsic = parse_pose(_parse_numbers(entries[key]))
        # The odometry set's Tr includes the rectification; the other sets give it separately.
        if key != "tr" and (key := next((key for key in ("r0_rect", "r_rect") if key in entries), "")):
            extrinsic = make_rigid_transform(np.reshape(_parse_numbers(entries[key]), (3, 3))) @ extrinsic
        return Calibration(extrinsic, projections)
    except ValueError as error:
        raise ValueError(f"{path.name}, {key.capitalize()}: {error}") from None


def read_positions(path: Path) -> dict[str, Array]:
    """Return (northing, easting, 0) by file name."""
    lines = read_text(path).splitlines()
    for index, line in enumerate(lines):
        for delimiter in ",;\t| ":
            header = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            names = [name.strip(" #").lower() for name in header]
            if set(_POSITION_COLUMNS) <= set(names):
                return _parse_positions(lines, index + 1, delimiter, [names.index(name) for name in _POSITION_COLUMNS])
    raise ValueError(f"{path.name} has no header with the columns {', '.join(_POSITION_COLUMNS)}")


def _parse_positions(lines: list[str], start: int, delimiter: str, columns: list[int]) -> dict[str, Array]:
    positions: dict[str, Array] = {}
    for line_number, row in enumerate(csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True), start + 1):
        if not "".join(row).strip() or row[0].startswith("#"):
            continue
        try:
            name, *coordinates = (row[column].strip() for column in columns)
            position = np.array([*(float(text.replace(",", ".")) for text in coordinates), 0])
        except (IndexError, ValueError):
            position = np.full(3, np.nan)
        if not np.isfinite(position).all():
            raise ValueError(f"positions.csv, line {line_number}: expected a file, a northing and an easting: {row}")
        if (positions.setdefault(PureWindowsPath(name).name, position) != position).any():
            raise ValueError(f"positions.csv, line {line_number}: {name} already has a different position")
    return positions
