"""Statistics of a scan in one candidate frame, and the samples on which estimates are verified."""

from typing import NamedTuple

import numpy as np

from pointserve.cloud import Array, Cloud
from pointserve.geometry.ground import INLIER_DISTANCE_M, LOWEST_POINT_BIAS_M, GroundPlane, fit_ground_plane
from pointserve.geometry.transforms import transform_points
from pointserve.runtime.compute_pool import ComputePool
from pointserve_segmentation.preprocessing import kernels
from pointserve_segmentation.preprocessing.device_cloud import DeviceCloud

TILT_TOLERANCE_DEG = 4.0  # a smaller tilt is not corrected: it may be road camber or the start of a hill
MIN_GROUND_SUPPORT = 0.4  # a tilted plane with a lower `GroundPlane.inlier_fraction` is rejected
MAX_THREAD_COUNT = 4  # with more, wake-up latency exceeds the time saved


class ScanStatistics(NamedTuple):
    ground: GroundPlane | None
    ground_area_m2: int  # cells of 1 m² whose lowest point is on `ground`
    point_count: int  # within `kernels.STATISTICS_RADIUS_M`
    centre: Array
    variance: Array
    intensity_scale: float | None  # None if intensity is missing, constant or signed
    intensity_count: int  # finite values
    is_intensity_zero: bool  # or missing, so that every scale gives the same input

    @property
    def is_upright(self) -> bool:
        """Whether there is a ground plane, and the centroid is above it."""
        return bool(self.ground and self.ground.normal @ self.centre + self.ground.height > -2 * LOWEST_POINT_BIAS_M)


def compute_scan_statistics(cloud: Cloud, transform: Array, pool: ComputePool) -> ScanStatistics:
    """Compute the statistics in the candidate frame that `transform` (3×4, output in metres) maps `cloud` to."""
    part_count, transform = min(pool.available_thread_count, MAX_THREAD_COUNT), np.ascontiguousarray(transform)
    part_count = 1 if isinstance(cloud, DeviceCloud) else part_count
    lowest_by_part = np.full((part_count, (2 * kernels.GROUND_RADIUS_M) ** 2 + 1, 3), np.inf, np.float32)

    def accumulate_part(part: int) -> tuple[Array, Array, float]:
        if isinstance(cloud, DeviceCloud):
            return cloud.accumulate_statistics(transform, lowest_by_part[part])
        rows = slice(len(cloud) * part // part_count, len(cloud) * (part + 1) // part_count)
        return kernels.accumulate_statistics(kernels.to_scan_arrays(cloud, rows), transform, lowest_by_part[part])

    moments, intensity_counts, first_intensities = zip(*pool.map(accumulate_part, range(part_count)), strict=True)
    counts, sums, squared_sums = np.sum(moments, 0)
    finite_count, differing_count, negative_count, above_one_count, above_byte_count = np.sum(intensity_counts, 0)
    first_values = {first for first in first_intensities if not np.isnan(first)}
    centre, intensity_varies = sums / max(counts[0], 1), differing_count or len(first_values) > 1
    lowest_points = kernels.merge_lowest_points(lowest_by_part)
    ground = fit_ground_plane(lowest_points)
    if ground and ground.tilt_deg > TILT_TOLERANCE_DEG and ground.inlier_fraction < MIN_GROUND_SUPPORT:
        ground = None
    # Fractions, not the maximum, so that a few outliers do not set the scale.
    intensity_scale = (
        65535.0 if above_byte_count > 0.01 * finite_count else 255.0 if above_one_count > 0.01 * finite_count else 1.0
    )
    return ScanStatistics(
        ground,
        _count_ground_cells(lowest_points, ground) if ground else 0,
        int(counts[0]),
        centre,
        squared_sums / max(counts[0], 1) - centre**2,
        intensity_scale if intensity_varies and negative_count < 0.05 * finite_count else None,
        int(finite_count),
        not intensity_varies and not any(first_values),
    )


def _count_ground_cells(lowest_points: Array, ground: GroundPlane) -> int:
    return int(
        np.sum(np.abs(lowest_points @ ground.normal + ground.height + LOWEST_POINT_BIAS_M) < 2 * INLIER_DISTANCE_M)
    )


def sample_cloud(cloud: Cloud, max_count: int) -> Cloud:
    """Return the cloud, or about `max_count` of its valid points, chosen independently of their order."""
    if len(cloud) <= max_count:
        return cloud
    indices = kernels.sample_indices_in_radius(
        kernels.to_scan_arrays(cloud), np.eye(3, 4), np.inf, max_count / len(cloud)
    )
    return Cloud(cloud.xyz[indices], None if cloud.intensity is None else cloud.intensity[indices])


def sample_near_origin(cloud: Cloud, transform: Array, fraction: float) -> Array:
    """Return `fraction` of the transformed points within the statistics radius, independently of their order."""
    indices = kernels.sample_indices_in_radius(
        kernels.to_scan_arrays(cloud), np.ascontiguousarray(transform), kernels.STATISTICS_RADIUS_M, fraction
    )
    xyz = transform_points(cloud.xyz[indices], transform)
    return xyz[np.lexsort(xyz.T)]
