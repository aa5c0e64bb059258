"""Reducing a scan to the few thousand surface points that registration uses."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from pointserve.cloud import Array
from pointserve.geometry.transforms import transform_points
from pointserve.odometry.moment_grid import NORMAL
from pointserve.odometry.motion import deskew_points
from pointserve.odometry.surfel_map import SurfelMap
from pointserve.runtime.jit import jit

MAX_SAMPLE_COUNT = 24_000
MAX_KEYPOINT_COUNT = 2000
MIN_RANGE_M, MAX_RANGE_M = 0.3, 100.0
MIN_VOXEL_SIZE_M, MAX_VOXEL_SIZE_M = 0.1, 0.6
VEHICLE_RADIUS_VOXELS = 5  # nearer returns may be from the vehicle or the person that carries the sensor
LEVER_ARM_VOXELS = 30.0  # the range of a typical point, which converts a rotation to a displacement
_GOLDEN_RATIO = (5**0.5 - 1) / 2


def select_evenly(row_count: int, max_count: int) -> Array:
    """Return up to `max_count` indices. A constant stride could select the same few beams in every column."""
    if row_count <= max_count:
        return np.arange(row_count)
    positions = np.arange(max_count)
    return ((positions + np.modf(positions * _GOLDEN_RATIO)[0]) * (row_count / max_count)).astype(np.intp)


@dataclass(frozen=True)
class ScanSample:
    """A subset of a scan's valid points."""

    xyz: Array  # (N, 3) float32
    ranges: Array
    point_times: Array | None  # seconds after `centre_time`
    centre_time: float  # the middle of the sweep, in seconds after the scan's timestamp
    voxel_size: float  # in proportion to the scene, so that a room has as many voxels as a street


def sample_scan(xyz: Array, point_times: Array | None = None) -> ScanSample:
    xyz = transform_points(xyz, np.eye(3))
    ranges = _compute_valid_ranges(xyz)
    if point_times is not None and (has_time := np.isfinite(point_times)).any():
        ranges *= has_time
    else:
        point_times = None
    probe = ranges[select_evenly(len(ranges), 1000)]
    probe = np.sort(probe[probe > 0] if np.count_nonzero(probe) > 100 else ranges[ranges > 0])
    if not len(probe):
        return ScanSample(xyz[:0], ranges[:0], None, 0.0, MAX_VOXEL_SIZE_M)
    scene_radius = float(probe[int(0.9 * len(probe))])
    voxel_size = min(max(scene_radius / LEVER_ARM_VOXELS, MIN_VOXEL_SIZE_M), MAX_VOXEL_SIZE_M)
    indices, centre_time = _sample_by_range(ranges, scene_radius), 0.0
    if point_times is not None:
        point_times = point_times[indices]
        centre_time = float(point_times.min() + point_times.max()) / 2
        point_times = point_times - centre_time
    return ScanSample(xyz.take(indices, axis=0), ranges[indices], point_times, centre_time, voxel_size)


class PreparedScan:
    """A scan in the sensor's frame at the middle of its sweep. `velocity` deskews it."""

    def __init__(self, sample: ScanSample, voxel_size: float, velocity: Array | None = None) -> None:
        self.sample, self.voxel_size, xyz = sample, voxel_size, sample.xyz
        if sample.point_times is not None and velocity is not None:
            xyz = deskew_points(xyz, sample.point_times, velocity)
        self.xyz = xyz.compress(sample.ranges > VEHICLE_RADIUS_VOXELS * voxel_size, axis=0)
        self.surfel_map = SurfelMap(voxel_size)
        self.surfel_map.fine.insert_points(self.xyz, np.eye(4))
        self.centroids = self.surfel_map.fine.compute_centroids()
        self.surfel_map.coarse.insert_points(self.centroids, np.eye(4))
        self.keypoints = self.centroids.take(select_evenly(len(self.centroids), MAX_KEYPOINT_COUNT), axis=0)

    @cached_property
    def surfels(self) -> Array:
        """The scan's own surface at each keypoint."""
        return self.surfel_map.find_surfels(self.keypoints, np.eye(4))

    @property
    def normals(self) -> Array:
        return self.surfels[:, NORMAL]


@jit
def _compute_valid_ranges(xyz: Array) -> Array:
    """Return each point's range, or 0 if it is out of range or not finite."""
    ranges = np.empty(len(xyz), np.float32)
    for i in range(len(xyz)):
        distance = np.sqrt(xyz[i, 0] * xyz[i, 0] + xyz[i, 1] * xyz[i, 1] + xyz[i, 2] * xyz[i, 2])
        ranges[i] = distance if MIN_RANGE_M < distance < MAX_RANGE_M else 0
    return ranges


@jit
def _sample_by_range(ranges: Array, scene_radius: float) -> Array:
    """Return up to MAX_SAMPLE_COUNT indices. Near points are dense, so a point's weight is its squared range."""
    total_weight, valid_count = 0.0, 0
    for distance in ranges:
        total_weight += min(distance, scene_radius) ** 2
        valid_count += distance > 0
    scale = MAX_SAMPLE_COUNT / total_weight if valid_count > MAX_SAMPLE_COUNT else 1 / MIN_RANGE_M**2
    indices, sample_count = np.empty(MAX_SAMPLE_COUNT + 1, np.int64), 0
    for i in range(len(ranges)):
        indices[sample_count] = i
        threshold = (i * 0x9E3779B9 & 0xFFFFFFFF) / 2**32  # a low-discrepancy sequence
        is_selected = threshold < min(ranges[i], scene_radius) ** 2 * scale
        sample_count = min(sample_count + is_selected, MAX_SAMPLE_COUNT)
    return indices[:sample_count]
