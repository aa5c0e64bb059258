"""The candidate assignments of a sequence's files to the rows of its poses.txt."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from pointserve.cloud import Array
from pointserve.formats.ordering import parse_file_numbers, parse_timestamps
from pointserve.geometry.trajectory import MAX_INTERPOLATION_GAP_S, TIME_TOLERANCE_S

FROM_ZERO, FROM_ONE = "file numbers that count from 0", "file numbers that count from 1"


class Pairing(NamedTuple):
    description: str
    rows: Array  # each file's pose row: fractional between two rows, NaN if it has no pose


def list_pairings(paths: Sequence[Path], pose_count: int, times: Array | None) -> list[Pairing]:
    """Return the distinct candidates for naturally sorted `paths`, likeliest first. Raises ValueError if none."""
    candidates = []
    time_rows = _match_timestamps(paths, times) if times is not None else None
    if time_rows is not None:
        candidates.append(Pairing("timestamps in the file names", time_rows))
        if np.mean(time_rows % 1 == 0) >= 0.8:
            return candidates
    if len(paths) == pose_count:
        order = np.arange(pose_count, dtype=float)
        candidates.insert(0, Pairing("poses in file order", order))
        candidates += [
            Pairing("poses in reverse order", order[::-1]),
            Pairing("each scan's pose one line later", order + 1),
            Pairing("each scan's pose one line earlier", order - 1),
            Pairing(
                "poses in the file names' text order", np.argsort(sorted(range(pose_count), key=paths.__getitem__))
            ),
        ]
    if len(paths) <= pose_count and (numbers := parse_file_numbers(paths)):
        if times is not None and set(numbers) <= set(times) and (np.diff(times) >= 1).all():
            candidates.append(Pairing("file numbers in the time column", np.searchsorted(times, numbers)))
        for base, description in enumerate((FROM_ZERO, FROM_ONE)):
            if base <= min(numbers) and max(numbers) - base < pose_count + (len(paths) == pose_count):
                candidates.append(Pairing(description, np.array(numbers) - base))
    if not candidates:
        raise ValueError(
            f"there are {len(paths):,} files and {pose_count:,} poses, and the file names are neither line numbers "
            "nor the poses' timestamps; give one pose for each file"
        )
    distinct: dict[bytes, Pairing] = {}
    for description, rows in candidates:
        rows = np.where((rows >= 0) & (rows < pose_count), rows, np.nan)
        distinct.setdefault(rows.tobytes(), Pairing(description, rows))
    return list(distinct.values())


def _match_timestamps(paths: Sequence[Path], times: Array) -> Array | None:
    """Return the rows under the reading and unit of the names that match most times, or None if too few match."""
    times, rows = np.unique(times, return_index=True)
    # Frame intervals are under 1,000 s, so a larger interval is in microseconds or nanoseconds.
    while np.abs(times).max() > 1e11 or (len(times) > 1 and np.median(np.diff(times)) > 1000):
        times = times / 1000
    candidates = []
    for reading in parse_timestamps(paths):
        for unit_s in (1, 1e-3, 1e-6, 1e-9):
            stamps = np.array(reading) * unit_s
            after = np.searchsorted(times, stamps).clip(max=len(times) - 1)
            before = (after - 1).clip(min=0)
            nearest = np.where(stamps - times[before] < times[after] - stamps, before, after)
            is_exact = np.abs(times[nearest] - stamps) <= TIME_TOLERANCE_S
            is_bracketed = (times[after] - times[before] <= MAX_INTERPOLATION_GAP_S) & (rows[after] - rows[before] == 1)
            interpolated = np.where(is_bracketed, np.interp(stamps, times, rows, np.nan, np.nan), np.nan)
            matched = np.where(is_exact, rows[nearest], interpolated)
            # Distinct rows are counted, since too small a unit puts every file on the pose at time 0.
            match_count = len(np.unique(matched[np.isfinite(matched)].round()))
            if match_count >= min(len(paths), len(times)) / 2:
                candidates.append(((match_count, is_exact.mean() >= 0.8), matched))
    return max(candidates, key=lambda candidate: candidate[0])[1] if candidates else None
