"""Estimates a scan's up direction at any tilt, and verifies that a declared viewpoint is its sensor's pose."""

from typing import NamedTuple

import numpy as np
from numba import float32

from pointserve.cloud import Array, Cloud
from pointserve.geometry.ground import GroundPlane
from pointserve.geometry.transforms import TO_Z_UP
from pointserve.runtime.compute_pool import ComputePool
from pointserve.runtime.jit import jit_with_signatures
from pointserve_segmentation.preprocessing.kernels import GROUND_RADIUS_M
from pointserve_segmentation.preprocessing.scan_statistics import (
    MIN_GROUND_SUPPORT,
    TILT_TOLERANCE_DEG,
    ScanStatistics,
    compute_scan_statistics,
    sample_near_origin,
)

SAMPLE_SIZE = 6000
PLANE_SAMPLE_SIZE = 1000  # points on which each RANSAC plane is scored
MAX_CANDIDATES = 4
MIN_CANDIDATE_ANGLE_DEG = 20.0  # between two candidate normals
MIN_RELIABLE_AREA_M2 = 250  # of level ground: more than a wall or a cropped edge has within `GROUND_RADIUS_M`
MIN_GROUND_AREA_M2 = 25  # a smaller plane may be the ego vehicle's roof
MIN_AREA_RATIO = 1.3  # of a candidate's ground area to the best so far, for replacing it
MIN_CONCENTRATION = 1.8  # the ratio of points on a ground plane to those in the layer above it
MIN_ORIGIN_HEIGHT_M = -0.3  # above the ground; a vehicle's base frame is at 0
MIN_SENSOR_HEIGHT_M = 0.2
MIN_POINT_COUNT = 1000  # for estimating tilt from the principal axes
MAX_RESIDUAL_TILT_DEG = 20.0  # of a scan with no ground plane
_RANSAC_TRIPLES = np.random.default_rng(0).random((600, 3))
_SINGLE_THREAD = ComputePool()


class Orientation(NamedTuple):
    up: str  # the axis nearest to vertical
    rotation: Array  # to a frame in which the ground is within `TILT_TOLERANCE_DEG` of level


def has_reliable_ground(statistics: ScanStatistics) -> bool:
    """Return whether the frame of `statistics` has a level ground that needs no further verification."""
    return bool(
        statistics.ground
        and statistics.ground.tilt_deg <= TILT_TOLERANCE_DEG
        and statistics.ground_area_m2 >= MIN_RELIABLE_AREA_M2
        and statistics.is_upright
        and statistics.variance.argmin() == 2
    )


def is_surface(xyz: Array, ground: GroundPlane) -> bool:
    """Return whether `xyz` concentrates on `ground`, unlike on the lower edge of a scan with its ground removed."""
    scale = max(1.0, ground.height / 2)  # a higher sensor sees the ground further away, and its units may be feet
    heights = xyz[np.hypot(xyz[:, 0], xyz[:, 1]) < GROUND_RADIUS_M * scale] @ ground.normal + ground.height
    half_depth = 0.15 * scale
    on_count, above_count = (
        np.count_nonzero(np.abs(heights / half_depth - layer_centre) < 1) for layer_centre in (0, 3)
    )
    return bool(on_count > MIN_CONCENTRATION * above_count)


def find_orientation(
    xyz: Array, current: ScanStatistics, has_sensor_origin: bool, max_tilt_deg: float
) -> Orientation | None:
    """Return the orientation in which the sample `xyz` has more ground area than in its `current` frame, or None.

    A ground plane has few points below it, and an outdoor scan has less variance along its normal than along others.
    """
    if len(xyz) < 100:
        return None
    sample, covariance = Cloud(xyz), np.cov(xyz.T)

    def measure_area(rotation: Array) -> int:
        statistics = compute_scan_statistics(sample, np.column_stack([rotation, np.zeros(3)]), _SINGLE_THREAD)
        ground = statistics.ground
        if not (ground and statistics.is_upright and is_surface(xyz @ rotation.T, ground)):
            return 0
        is_current = np.array_equal(rotation, np.eye(3))
        is_plausible = ground.inlier_fraction > MIN_GROUND_SUPPORT and (
            ground.height > MIN_ORIGIN_HEIGHT_M or not has_sensor_origin
        )
        return statistics.ground_area_m2 if is_current or is_plausible else 0

    best, best_area = None, measure_area(np.eye(3)) if current.ground else 0
    # A roof at a map's centre has points below it, like an inverted ground, but its area does not grow on inversion.
    min_inverted_area = (
        0 if has_sensor_origin else 1.05 * compute_scan_statistics(sample, np.eye(3, 4), _SINGLE_THREAD).ground_area_m2
    )
    current_normal = current.ground.normal if current.ground and best_area else np.array([0, 0, 1.0])
    variances, axes = np.linalg.eigh(covariance)
    # The last term allows for an error of a few degrees in the normal.
    max_variance = min(1.5 * current_normal @ covariance @ current_normal, 3 * variances[0] + 0.02 * variances[2])
    for normal in [*_find_plane_normals(xyz), axes[:, 0], -axes[:, 0]]:
        is_flatter = normal @ covariance @ normal < max_variance
        is_new = not best_area or _measure_angle(normal, current_normal) > MIN_CANDIDATE_ANGLE_DEG
        if is_flatter and is_new and _measure_angle(normal, np.array([0, 0, 1.0])) <= max_tilt_deg:
            orientation = _create_orientation(normal)
            min_area = max(MIN_GROUND_AREA_M2, min_inverted_area if orientation.up == "-z" else 0)
            if (area := measure_area(orientation.rotation)) > max(MIN_AREA_RATIO * best_area, min_area):
                best, best_area = orientation, area
    return best


def measure_tilt(xyz: Array) -> float:
    """Return the angle in degrees between z and the least-variance axis of `xyz`, or 0 if that is not distinct."""
    if len(xyz) < MIN_POINT_COUNT:
        return 0.0
    variances, axes = np.linalg.eigh(np.cov(xyz.T))
    is_flat = variances[1] > max(10 * variances[0], 9)
    return float(np.degrees(np.arccos(min(abs(axes[2, 0]), 1)))) if is_flat else 0.0


def verify_viewpoint(cloud: Cloud, unit_length_m: float, pool: ComputePool) -> Array | None:
    """Return the 3×4 transform to the frame of the cloud's `viewpoint`, unless the data show a sensor at the origin.

    Some files hold points in the frame in which the viewpoint is given, and others in the sensor's own.
    """
    viewpoint = cloud.viewpoint
    if viewpoint is None:
        return None
    position, quaternion = np.array(viewpoint[:3], float) * unit_length_m, np.array(viewpoint[3:], float)
    if not (np.isfinite(position).all() and position.any() and 0 < np.linalg.norm(quaternion) < np.inf):
        return None
    w, x, y, z = quaternion / np.linalg.norm(quaternion)
    skew = np.array([[0, -z, y], [z, 0, -x], [-y, x, 0]])
    rotation = (np.eye(3) + 2 * w * skew + 2 * skew @ skew).T.round(5)
    extrinsics = np.column_stack([rotation, -rotation @ position])
    transforms = [candidate * [*[unit_length_m] * 3, 1] for candidate in (np.eye(3, 4), extrinsics)]
    frame_statistics = [compute_scan_statistics(cloud, transform, pool) for transform in transforms]
    fraction = 4 * SAMPLE_SIZE / max(frame_statistics[0].point_count, frame_statistics[1].point_count, 1)
    origin_score, viewpoint_score = (
        _score_sensor_frame(sample_near_origin(cloud, transform, fraction), statistics)
        for transform, statistics in zip(transforms, frame_statistics, strict=True)
    )
    return extrinsics if viewpoint_score > origin_score else None


def _score_sensor_frame(xyz: Array, statistics: ScanStatistics) -> float:
    """Score the origin as a sensor: above the ground, with dense points around it at discrete beam elevations."""
    if len(xyz) < 2 or (statistics.ground and statistics.is_upright and statistics.ground.height < MIN_SENSOR_HEIGHT_M):
        return 0.0
    distances = np.hypot(xyz[:, 0], xyz[:, 1])
    bins = ((np.degrees(np.arctan2(xyz[:, 2], distances)) + 90) / 0.05).astype(int)
    fine_pairs, coarse_pairs = (np.sum(counts * (counts - 1.0)) for counts in map(np.bincount, (bins, bins // 32)))
    has_nadir_returns = np.mean(xyz[:, 2] < -1.5 * distances) > 0.001  # rare for a real sensor
    return float(fine_pairs / max(coarse_pairs, 1) * np.sum(1 / (10 + distances)) * (0.5 if has_nadir_returns else 1))


def _measure_angle(first: Array, second: Array) -> float:
    return float(np.degrees(np.arccos(np.clip(first @ second, -1, 1))))


def _create_orientation(normal: Array) -> Orientation:
    up = max(TO_Z_UP, key=lambda axis: float(TO_Z_UP[axis][2] @ normal))
    ground = GroundPlane(TO_Z_UP[up] @ normal, 0, 1)
    return Orientation(
        up,
        ground.compute_levelling_rotation() @ TO_Z_UP[up] if ground.tilt_deg > 2 * TILT_TOLERANCE_DEG else TO_Z_UP[up],
    )


def _find_plane_normals(xyz: Array) -> list[Array]:
    """Return the normals of the best RANSAC planes, each pointing to the side with more points."""
    x, y, z = np.ascontiguousarray(xyz[:: len(xyz) // PLANE_SAMPLE_SIZE + 1].T)
    triangles = xyz[(_RANSAC_TRIPLES * len(xyz)).astype(int)]
    normals = np.cross(triangles[:, 1] - triangles[:, 0], triangles[:, 2] - triangles[:, 0])
    lengths = np.linalg.norm(normals, axis=1, keepdims=True)
    normals /= np.maximum(lengths, 1e-9)
    scores = _score_planes(x, y, z, normals, np.sum(normals * triangles[:, 0], axis=1)) * (lengths[:, 0] > 0.1)
    candidates: list[Array] = []
    while len(candidates) < MAX_CANDIDATES and scores.max() > len(x) / 50:
        normal = normals[scores.argmax()].astype(float)
        candidates.append(normal / np.linalg.norm(normal))
        scores[normals @ normal > np.cos(np.radians(MIN_CANDIDATE_ANGLE_DEG))] = 0
    return candidates


@jit_with_signatures((float32[::1], float32[::1], float32[::1], float32[:, ::1], float32[::1]))
def _score_planes(x: Array, y: Array, z: Array, normals: Array, offsets: Array) -> Array:
    """Score each plane as its inliers minus the points below it. Flips `normals` towards the side with more points."""
    scores = np.empty(len(normals), np.int64)
    for plane in range(len(normals)):
        a, b, c = normals[plane, 0], normals[plane, 1], normals[plane, 2]
        inlier_count = above_count = below_count = 0
        for i in range(len(x)):
            height = a * x[i] + b * y[i] + c * z[i] - offsets[plane]
            inlier_count += abs(height) < np.float32(0.1)
            above_count += height > np.float32(0.5)
            below_count += height < np.float32(-0.5)
        if below_count > above_count or (below_count == above_count and offsets[plane] > 0):
            normals[plane, 0], normals[plane, 1], normals[plane, 2] = -a, -b, -c
        scores[plane] = inlier_count - min(above_count, below_count)
    return scores
