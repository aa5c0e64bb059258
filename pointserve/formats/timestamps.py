"""The timestamps of a directory's scans: from a file of times, or else from their names."""

import json
import math
import re
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path

import numpy as np

from pointserve.errors import InvalidInput, quote_truncated
from pointserve.formats.ordering import parse_file_numbers, parse_timestamps
from pointserve.sessions import DEFAULT_FRAME_RATE_HZ, MAX_TIMESTAMP_S

TIMES_FILENAMES = ("times.txt", "timestamps.txt")  # of KITTI's odometry and raw sets
POSE_FILENAMES = ("poses.txt", "calib.txt")
SCAN_DIRECTORY_NAMES = ("velodyne", "data", "points", "scans")  # a drive's other files are beside such a directory
MAX_FRAME_NUMBER_STEP = 20
MAX_INTERVAL_S = 5.0  # a longer median interval is in a smaller unit
_DATE_DIGITS = re.compile(r"(?<!\d)20[0-2]\d(0[1-9]|1[0-2])[0-3]\d\d{6}")  # YYYYMMDDhhmmss, which is not linear in time


def get_drive_directory(scan_path: Path) -> Path:
    """Return the directory that holds the times and poses of `scan_path`."""
    directory = scan_path.absolute().parent
    has_own_files = any((directory / name).is_file() for name in (*TIMES_FILENAMES, POSE_FILENAMES[0]))
    return directory.parent if directory.name in SCAN_DIRECTORY_NAMES and not has_own_files else directory


def read_timestamps(paths: Sequence[Path]) -> list[float]:
    """Return the seconds of each of `paths`, which are naturally sorted and in one directory."""
    numbers = parse_file_numbers(paths)
    for times_path in (get_drive_directory(paths[0]) / name for name in TIMES_FILENAMES):
        if times_path.is_file():
            return _select_times(times_path, len(paths), numbers)
    for reading in () if _DATE_DIGITS.search(paths[0].stem) else parse_timestamps(paths):
        if (times := _convert_to_seconds(reading)) and (np.diff(times) > 0).all():
            return times
    # A missing frame number is a dropped frame.
    has_frame_numbers = numbers and 0 < min(np.diff(numbers), default=0) <= MAX_FRAME_NUMBER_STEP and max(numbers) < 1e7
    return [
        number / DEFAULT_FRAME_RATE_HZ for number in (numbers if numbers and has_frame_numbers else range(len(paths)))
    ]


def _select_times(times_path: Path, file_count: int, file_numbers: list[int] | None) -> list[float]:
    if (times := _convert_to_seconds(_read_times(times_path))) is None:
        raise InvalidInput(f"the values of {times_path} are too large to be times; give seconds")
    if len(times) == file_count:
        return times
    if file_numbers and max(file_numbers) < len(times):
        return [times[number] for number in file_numbers]
    raise InvalidInput(
        f"{times_path} has {len(times):,} times for {file_count:,} scans, whose names are not its line numbers; "
        "give one time for each scan"
    )


def _read_times(path: Path) -> list[float]:
    content, times = path.read_bytes(), list[float]()
    for line_number, line in enumerate(content.decode(json.detect_encoding(content), "replace").splitlines(), 1):
        text = line.partition("#")[0].strip().strip("\"',;")
        if not text or not (times or any(map(str.isdigit, text))):  # a blank line or a header
            continue
        if not math.isfinite(time := _parse_time(text)):
            raise InvalidInput(f"{path}, line {line_number}: expected seconds or a date, got {quote_truncated(text)}")
        times.append(time)
    return times


def _parse_time(text: str) -> float:
    try:
        return float(text.replace(",", "."))
    except ValueError:
        try:
            date = datetime.fromisoformat(text)
        except ValueError:
            return math.nan
    return date.replace(tzinfo=date.tzinfo or UTC).timestamp()


def _convert_to_seconds(values: list[float]) -> list[float] | None:
    """Infer the unit from the median interval. Return None if the values are then too large to be seconds."""
    interval = float(np.median(np.diff(values))) if len(values) > 1 else 0.0
    divisor = next((divisor for divisor in (1, 1e3, 1e6) if interval / divisor < MAX_INTERVAL_S), 1e9)
    if max(map(abs, values), default=0) / divisor > MAX_TIMESTAMP_S:
        return None if interval else [0.0] * len(values)
    return [value / divisor for value in values]
