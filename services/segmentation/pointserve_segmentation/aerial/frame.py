"""Converts a cloud to level metres, in a frame that does not depend on which part of a survey the cloud is."""

from typing import NamedTuple

import numpy as np

from pointserve.cloud import Array, Cloud
from pointserve.geometry.coordinate_frame import DeclaredFrame, estimate_centre, resolve_declared_frame
from pointserve.geometry.transforms import TO_Z_UP
from pointserve.runtime.jit import jit

MAX_DISTANCE_M, MAX_HEIGHT_DIFFERENCE_M = 1e7, 1e4  # from the centre; a point beyond either is out of range


class MetricCloud(NamedTuple):
    xyz: Array  # float64 metres with z up, of the points in `is_in_range`
    is_in_range: Array
    invalid_count: int
    centre: Array
    frame: DeclaredFrame
    height_unit_m: float  # of the input


def convert_to_metres(cloud: Cloud, units: str | None = None, up: str | None = None) -> MetricCloud:
    frame, centre = resolve_declared_frame(cloud, units, up), estimate_centre(cloud.xyz)
    transform = TO_Z_UP[frame.up or "z"] @ frame.compute_transform(centre)
    with np.errstate(all="ignore"):
        xyz = cloud.xyz if np.array_equal(transform, np.eye(3)) else cloud.xyz @ transform.T
        xyz = np.require(xyz, float, ["C", "A", "W"])
        centre = transform @ centre
    is_in_range = np.empty(len(xyz), bool)
    invalid_count = _mark_points_in_range(xyz, centre, is_in_range)
    xyz = xyz if is_in_range.all() else xyz[is_in_range]
    return MetricCloud(xyz, is_in_range, invalid_count, centre, frame, float(np.linalg.norm(transform[2])))


@jit
def _mark_points_in_range(xyz: Array, centre: Array, is_in_range: Array) -> int:
    """Return the number of invalid points: those that are not finite, or are (0, 0, 0)."""
    invalid_count = 0
    for index in range(len(xyz)):
        x, y, z = xyz[index, 0], xyz[index, 1], xyz[index, 2]
        is_valid = 0 < abs(x) + abs(y) + abs(z) < np.inf
        is_near = max(abs(x - centre[0]), abs(y - centre[1])) < MAX_DISTANCE_M
        is_in_range[index] = is_valid and is_near and abs(z - centre[2]) < MAX_HEIGHT_DIFFERENCE_M
        invalid_count += not is_valid
    return invalid_count
