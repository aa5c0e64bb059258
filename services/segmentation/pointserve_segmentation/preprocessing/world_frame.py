"""Detects clouds whose origin is not their sensor, and re-centres them."""

from collections.abc import Iterator

import numpy as np

from pointserve.cloud import Array, Cloud
from pointserve.errors import InvalidInput
from pointserve.geometry.coordinate_frame import DeclaredFrame
from pointserve.geometry.transforms import transform_points
from pointserve.geometry.voxel_grid import voxelize
from pointserve.task import RequestContext
from pointserve_segmentation.preprocessing.scan_statistics import sample_cloud
from pointserve_segmentation.preprocessing.sensor import CroppedScan

MAX_CENTRE_OFFSET_M = 12  # from the origin to the median of a sensor-frame scan that is sparse at the origin
MIN_WORLD_POINT_COUNT = 1000  # fewer points, all out of range, are more likely an error than a world-frame cloud
MIN_MAP_COORDINATE_M = 10_000  # unless they are at least this far from the origin
ORIGIN_STEP_M = 4.0  # the coarsest voxel size; the new origin is a multiple of it, so an outlier seldom moves it
MAX_COORDINATE_M = 1e5  # from the new origin; beyond it, float32 loses centimetres
DEFAULT_SPACING_M = 0.03  # KITTI's median nearest-neighbour distance
ESTIMATION_SAMPLE_SIZE = 1_500_000  # points from which a larger cloud's frame and extrinsics are estimated
BATCH_SIZE = 500_000  # points processed between two cancellation checks


def is_sensor_frame(scan: CroppedScan, has_extrinsics: bool) -> bool:
    """Return whether the origin is at the sensor. In an odometry frame, it is only for a stream's first few scans."""
    if not (has_extrinsics or _is_single_scan(scan)):
        return False
    if is_dense_at_origin(scan):
        return True
    xy = np.concatenate([scan.inside_points[:, :2], scan.outside_points[:, :2]])
    return bool(np.hypot(*np.median(xy, axis=0)) < MAX_CENTRE_OFFSET_M)


def _is_single_scan(scan: CroppedScan) -> bool:
    """Return whether the points outside the bounds are few or sparse: unlike a map's, a scan's density decays."""
    if is_mostly_in_bounds(scan) or scan.outside_count >= scan.inside_count:
        return is_mostly_in_bounds(scan)
    inside_counts, outside_counts = (
        voxelize(points[:, :3], 1.0).count_points() for points in (scan.inside_points, scan.outside_points)
    )
    # Geometric means of the points per occupied cubic metre.
    inside_density, outside_density = (
        float(np.exp(np.log(counts).mean())) for counts in (inside_counts, outside_counts)
    )
    return len(outside_counts) < len(inside_counts) / 20 or outside_density < min(inside_density / 1.8, 3.5)


def is_mostly_in_bounds(scan: CroppedScan) -> bool:
    return scan.outside_count < scan.inside_count / 50


def is_dense_at_origin(scan: CroppedScan) -> bool:
    return scan.near_count >= (scan.inside_count + scan.outside_count) / 6


def should_recentre(scan: CroppedScan) -> bool:
    """Return whether a cloud that is not in its sensor's frame is large or distant enough to be in a world frame."""
    if scan.inside_count + scan.outside_count >= MIN_WORLD_POINT_COUNT:
        return True
    return bool(
        scan.outside_count
        and not scan.inside_count
        and np.abs(scan.outside_points[:, :2]).max(axis=1).min() > MIN_MAP_COORDINATE_M
    )


def find_valid_indices(xyz: Array) -> Array:
    """Return the indices of the points that are finite and not (0, 0, 0), which sensors write for no return."""
    max_norms = np.maximum(np.maximum(np.abs(xyz[:, 0]), np.abs(xyz[:, 1])), np.abs(xyz[:, 2]))
    return np.flatnonzero((max_norms > 0) & (max_norms < np.inf))


def recentre_cloud(
    cloud: Cloud, declared: DeclaredFrame, rotation: Array, context: RequestContext
) -> tuple[Cloud, int]:
    """Convert `cloud` to float32 metres around its median, and apply `rotation`.

    Returns that cloud, with NaN for invalid points, and the number of valid points.
    """
    with context.time_stage("prepare"):
        sample = sample_cloud(cloud, ESTIMATION_SAMPLE_SIZE).xyz
        if not len(indices := find_valid_indices(sample)):
            raise InvalidInput(f"none of the {len(cloud):,} points is valid: all are NaN, infinite or (0, 0, 0)")
        median = np.array([np.median(column[indices]) for column in sample.T], float)
        to_metres = declared.compute_transform(median)
        scale = np.linalg.norm(to_metres, axis=0)
        origin = np.round(median * scale / ORIGIN_STEP_M) * ORIGIN_STEP_M / scale
        xyz, valid_count, near_count = np.empty((len(cloud), 3), np.float32), 0, 0
    for batch in split_rows(len(cloud)):
        with context.time_stage("prepare"):
            indices = find_valid_indices(cloud.xyz[batch])
            local_xyz = transform_points(cloud.xyz[batch][indices], rotation @ to_metres, origin)
            xyz[batch] = np.nan
            xyz[batch][indices] = offset_zero_heights(local_xyz)
            valid_count += len(indices)
            near_count += int(np.count_nonzero((np.abs(local_xyz) < MAX_COORDINATE_M).all(axis=1)))
    if 2 * near_count < valid_count:
        raise InvalidInput(
            f"most points are over {MAX_COORDINATE_M / 1000:g} km from the cloud's median; check `units`, and the file"
        )
    return Cloud(xyz, cloud.intensity), valid_count


def offset_zero_heights(xyz: Array) -> Array:
    """Replace z = 0 by 1e-6 in place, so that a valid point at a new origin is not treated as a missing return."""
    z = xyz[:, 2]
    z[z == 0] = 1e-6
    return xyz


def split_rows(row_count: int) -> Iterator[slice]:
    """Yield slices of `BATCH_SIZE` rows."""
    return (slice(start, start + BATCH_SIZE) for start in range(0, row_count, BATCH_SIZE))
