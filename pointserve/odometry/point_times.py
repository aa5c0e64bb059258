"""Reading each point's capture time from a cloud's fields."""

from collections.abc import Mapping

import numpy as np

from pointserve.cloud import POINT_TIME_FIELDS, Array

# The bounds differ by less than a factor of 1000, so at most one of the units fits.
MIN_SWEEP_DURATION_S, MAX_SWEEP_DURATION_S = 0.002, 0.5
_SECONDS_PER_UNIT = (1.0, 1e-3, 1e-6, 1e-9)


def find_point_times(fields: Mapping[str, Array], timestamp: float | None = None) -> Array | None:
    """Return each point's time in seconds after the scan's `timestamp`, as float32, or None if no field holds them.

    Drivers disagree on the unit of one field name, so it is the one that gives a plausible sweep duration. Absolute
    times are measured from the first point if `timestamp` is None or on another clock. An unknown time is NaN.
    """
    for name in POINT_TIME_FIELDS:
        if name in fields and fields[name].ndim == 1 and fields[name].size:
            point_times = _convert_to_offsets(fields[name].astype(np.float64), timestamp)
            if point_times is not None:
                return point_times.astype(np.float32)
    return None


def _convert_to_offsets(values: Array, timestamp: float | None) -> Array | None:
    values[np.isinf(values)] = np.nan
    end = np.fmax.reduce(values)
    if np.fmin.reduce(values) == 0 and np.fmin.reduce(values, where=values != 0, initial=end) > end / 2:
        values[values == 0] = np.nan  # among absolute times, 0 marks a missing return
    start = np.fmin.reduce(values)
    for unit in _SECONDS_PER_UNIT:
        if MIN_SWEEP_DURATION_S <= (end - start) * unit <= MAX_SWEEP_DURATION_S:
            # The first origin within one sweep of the points: the scan's timestamp, zero, or the first point.
            origins = [0.0, start * unit] if timestamp is None else [timestamp, 0.0, start * unit]
            margin = (end - start) * unit / 2
            if start * unit - margin <= 0 <= end * unit + margin:
                origins = [0.0]
            origin = next(time for time in origins if start * unit - margin <= time <= end * unit + margin)
            offsets: Array = values * unit - origin
            return offsets
    return None
