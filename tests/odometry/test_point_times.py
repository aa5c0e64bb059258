import numpy as np
import pytest

from pointserve.odometry import find_point_times

OFFSETS = np.linspace(0, 0.1, 50)
STAMP = 1_700_000_000.25


@pytest.mark.parametrize(
    ("fields", "timestamp", "expected"),
    [
        ({"time": OFFSETS.astype("f4")}, STAMP, OFFSETS),
        ({"time": (OFFSETS - 0.1).astype("f4")}, STAMP, OFFSETS - 0.1),
        ({"time": OFFSETS.astype("f4")}, 0.1, OFFSETS),
        ({"t": (OFFSETS * 1e9).astype("u4")}, STAMP, OFFSETS),
        ({"offset_time": (OFFSETS * 1e9).astype("u4")}, None, OFFSETS),
        ({"timestamp": STAMP + OFFSETS}, STAMP + 0.1, OFFSETS - 0.1),
        ({"timestamp": STAMP + OFFSETS}, 3.0, OFFSETS),
        ({"timestamp": (STAMP + OFFSETS) * 1e9}, STAMP, OFFSETS),
        ({"timestamp": np.r_[0, STAMP + OFFSETS]}, STAMP, np.r_[np.nan, OFFSETS]),
    ],
    ids=["velodyne", "end-stamp", "early-stamp", "ouster", "livox", "hesai", "other-clock", "livox2", "missing-return"],
)
def test_point_times_are_seconds_after_the_timestamp(fields, timestamp, expected):
    np.testing.assert_allclose(find_point_times(fields, timestamp), expected, atol=1e-5)


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"t": np.zeros(5)},
        {"t": np.zeros(0)},
        {"time": np.full(5, np.nan)},
        {"t": np.ones((5, 2))},
        {"t": OFFSETS * 10},
    ],
)
def test_fields_without_a_sweep_give_no_point_times(fields):
    assert find_point_times(fields, STAMP) is None
