"""Inferring the meaning of columns that have no names, in rows that start x, y, z."""

import numpy as np

from pointserve.cloud import Array
from pointserve.formats.colours import CHANNELS

SAMPLE_ROW_COUNT = 4096
_MIN_ROWS = 64  # below this, a column's relation to the coordinates cannot be measured
_MAX_RESIDUAL = 0.15  # independent values give 1 or more, and real intensity over 0.5
_MAX_CLASS_COUNT = 32


def infer_column_names(rows: Array) -> tuple[list[str], bool]:
    """Return a name for each column of `rows`, and whether the choice was ambiguous."""
    names = ["x", "y", "z", *(f"column{i + 1}" for i in range(3, rows.shape[1]))]
    with np.errstate(all="ignore"):
        sample = rows[:: len(rows) // SAMPLE_ROW_COUNT + 1, :16].astype(float)
        sample = sample[np.isfinite(sample[:, :3]).all(axis=1)]
        nonzero_sample = sample[sample[:, :3].any(axis=1)]
        derived = _find_derived_columns(nonzero_sample)
        triples = {i: sample[:, i : i + 3] for i in range(3, sample.shape[1] - 2) if len(sample)}
        if normal := next((i for i, triple in triples.items() if _is_normal(triple)), None):
            names[normal : normal + 3] = "nx", "ny", "nz"
        colours = [i for i, triple in triples.items() if _is_colour(triple) and not (normal and abs(i - normal) < 3)]
        # A colour ramp by height or range has only derived channels. Intensity, ring and time are partly derived.
        colours = [i for i in colours if len({j in derived for j in range(i, i + 3) if np.ptp(sample[:, j])}) < 2]
        if len(colours) > 1 and np.isin(alpha := sample[:, colours[0] + 3], (1, 255)).all() and not np.ptp(alpha):
            names[colours[0] + 3], colours = "alpha", colours[:1]
        if colours:
            first = max(colours, key=lambda i: _compute_min_correlation(triples[i]))
            names[first : first + 3] = CHANNELS[0]
        candidates = [i for i in range(3, sample.shape[1]) if names[i].startswith("column") and i not in derived]
        if candidates:
            names[_choose_intensity(nonzero_sample, candidates)] = "intensity"
    return names, len(colours) > 1 or len(candidates) > 1


def _find_derived_columns(sample: Array) -> set[int]:
    """Return the indices of time columns, and of functions of a point's direction or range, such as ring."""
    if len(sample) < _MIN_ROWS or sample.shape[1] == 3:
        return set()
    (x, y, z), values = sample.T[:3], np.nan_to_num(sample[:, 3:])
    planar_range = np.hypot(x, y)
    deviation = np.abs(values - np.median(values, axis=0)).mean(axis=0)
    steps = np.diff(values, axis=0)
    is_derived = (steps >= 0).all(axis=0) & (np.count_nonzero(steps, axis=0) > _MAX_CLASS_COUNT)
    is_derived |= np.median(values, axis=0) > 65535  # a timestamp
    for key in (np.arctan2(y, x), np.arctan2(z, planar_range), planar_range, np.hypot(planar_range, z)):
        residual = np.abs(np.diff(values[np.argsort(key)], axis=0)).mean(axis=0)
        is_derived |= residual < _MAX_RESIDUAL * deviation
    return {3 + int(index) for index in np.flatnonzero(is_derived)}


def _choose_intensity(sample: Array, candidates: list[int]) -> int:
    """Return the first of `candidates`, unless it is a class id or a photon count and a later one is not."""
    distinct_counts = {index: len(np.unique(sample[:, index])) for index in candidates}
    continuous = [index for index in candidates if distinct_counts[index] > _MAX_CLASS_COUNT]
    continuous = [index for index in continuous if np.nanmin(sample[:, index]) >= 0]
    first = candidates[0]
    if continuous and 1 < distinct_counts[first] <= _MAX_CLASS_COUNT and not (sample[:, first] % 1).any():
        first = continuous[0]
    return next((index for index in continuous if index > first and _is_calibration_of(sample, index, first)), first)


def _is_calibration_of(sample: Array, reflectivity: int, signal: int) -> bool:
    """Return whether column `signal` over column `reflectivity` falls with range, as it does for a photon count."""
    positive = sample[(sample[:, [reflectivity, signal]] > 0).all(axis=1)]
    if len(positive) < _MIN_ROWS or positive[:, reflectivity].max() > 255 or positive[:, signal].max() <= 255:
        return False
    ratio, distance = positive[:, signal] / positive[:, reflectivity], np.linalg.norm(positive[:, :3], axis=1)
    return bool(np.corrcoef(np.log(ratio), np.log(distance))[0, 1] < -0.8)


def _compute_min_correlation(triple: Array) -> float:
    """Return the minimum correlation of three columns: high for real colour, and -1 if a column is constant."""
    return float(np.nan_to_num(np.corrcoef(triple.T), nan=-1).min()) if len(triple) > 1 else 0


def _is_normal(triple: Array) -> bool:
    lengths = np.linalg.norm(triple, axis=1)
    lengths = lengths[lengths > 0]  # where there is no normal, tools write zeros or NaN
    return len(lengths) > 0 and bool((np.abs(lengths - 1) < 0.02).mean() > 0.99)


def _is_colour(triple: Array) -> bool:
    """Return whether three columns are non-negative and share a scale, which intensity, ring and time do not."""
    is_integer, maxima = (triple == np.rint(triple)).all(axis=0), triple.max(axis=0)
    if not (triple.min() >= 0 and 0 < maxima.max() <= (65535 if is_integer.all() else 255)):
        return False
    return bool(maxima.max() <= 1.001 or is_integer.all() or (not is_integer.any() and maxima.min() > 1))
