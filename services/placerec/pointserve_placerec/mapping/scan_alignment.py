"""Measuring the relative pose of two scans from their points alone."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.spatial import cKDTree

from pointserve.cloud import Array, Cloud
from pointserve.datasets.base import read_dataset_file
from pointserve.errors import InvalidInput, TooLarge
from pointserve.geometry.coordinate_frame import estimate_centre, resolve_declared_frame
from pointserve.geometry.poses import compute_pose_error, invert_pose
from pointserve.geometry.transforms import make_rigid_transform, transform_points
from pointserve.geometry.voxel_grid import voxel_downsample
from pointserve_placerec.preprocessing.bev import extract_keypoints
from pointserve_placerec.preprocessing.ground import MATCH_RADIUS_M, GroundAlignedCloud, align_to_ground, find_ground
from pointserve_placerec.preprocessing.normalization import estimate_units
from pointserve_placerec.preprocessing.orientation import (
    MAX_UPRIGHT_TILT_DEG,
    compute_levelling,
    estimate_up_direction,
    find_nearest_axis,
)
from pointserve_placerec.preprocessing.query import sample_icp_points
from pointserve_placerec.registration.coarse_alignment import YAW_OFFSETS_RAD, find_correlation_peaks
from pointserve_placerec.registration.icp import RegistrationResult, run_icp
from pointserve_placerec.registration.verification import (
    MAX_AMBIGUITY_RATIO,
    MIN_OBSERVABILITY,
    OBSERVABILITY_NOISE_SCALE,
    is_distinct_pose,
)

VEHICLE_RADIUS_M = 2.5  # nearer returns are from the vehicle, and move with the sensor
PATCH_SIZE = 8  # points per patch in `run_icp`
KEYPOINT_COUNT = 160
MIN_KEYPOINT_COUNT = 60  # occupied square metres; fewer could all be traffic moving with the sensor
MIN_OVERLAP = 0.3
REFINED_PEAK_COUNT = 3
# Yaw, x and y. `find_correlation_peaks` searches YAW_OFFSETS_RAD around each, so together they cover 360°.
_INITIAL_POSES = np.radians(np.arange(0, 360, len(YAW_OFFSETS_RAD)))[:, None] * [1, 0, 0]


class MetricScan(NamedTuple):
    xyz: Array  # finite and in metres, in the file's frame
    is_rigid: bool  # False if the CRS has no single scale to metres, as with degrees or Web Mercator


class PreparedScan(NamedTuple):
    centre: Array  # the median point, in the file's frame
    up: Array  # unit vector, in the file's frame
    is_rigid: bool
    scene: GroundAlignedCloud  # levelled and centred; rows are in patches of PATCH_SIZE
    samples: Array
    keypoints: Array
    is_dense: bool  # whether low overlap with another scan can be trusted


class Alignment(NamedTuple):
    pose: Array | None  # from the source file's frame to the target's; None unless one pose fits distinctly
    overlap: float  # the highest inlier ratio at any pose tried; 1 if unknown


def read_metric_scan(path: Path) -> MetricScan:
    cloud = read_dataset_file(path)
    return convert_to_metres(cloud, cloud.xyz.compress(compute_return_mask(cloud.xyz), axis=0))


def compute_return_mask(xyz: Array) -> Array:
    """Drivers mark a ray with no return by NaN or by zeros."""
    x, y, z = xyz.T
    is_return: Array = np.isfinite(x) & np.isfinite(y) & np.isfinite(z) & ((x != 0) | (y != 0) | (z != 0))
    return is_return


def convert_to_metres(cloud: Cloud, xyz: Array) -> MetricScan:
    """Convert `xyz`, which are finite points of `cloud`."""
    declared, centre = resolve_declared_frame(cloud, None, None), estimate_centre(xyz)
    spread = float(np.median(np.linalg.norm(xyz[:: 1 + len(xyz) // 1000] - centre, axis=1))) if len(xyz) else 0
    transform = declared.compute_transform(centre, estimate_units(spread))
    if np.allclose(transform @ transform.T, np.eye(3)):  # a geocentric scan stays in the frame of its poses
        return MetricScan(xyz, True)
    nominal = declared._replace(crs=None).compute_transform(centre, estimate_units(spread))
    is_rigid = np.allclose(transform, nominal) and declared.units != "degrees"
    return MetricScan(xyz @ transform.T, is_rigid)


def prepare_scan(path: Path) -> PreparedScan | None:
    """Return None for an unreadable or empty file, which is reported when its submap is read."""
    try:
        xyz, is_rigid = read_metric_scan(path)
    except (InvalidInput, TooLarge):
        return None
    centre = estimate_centre(xyz)
    points = transform_points(xyz, np.eye(3), centre)
    is_kept = np.einsum("ij,ij->i", points, points) < MATCH_RADIUS_M**2
    points = points.compress(is_kept & (np.einsum("ij,ij->i", xyz, xyz) > VEHICLE_RADIUS_M**2), axis=0)
    if len(points) < 100:
        return None
    sensor_offset = centre if np.linalg.norm(centre) < MATCH_RADIUS_M / 2 else 0  # unknown for a scan in the map frame
    up = estimate_up_direction(points[:: 1 + len(points) // 8000] + sensor_offset)
    up = np.array([0, 0, 1.0]) if up is None else up
    levelling = compute_levelling(up, find_nearest_axis(up))
    scene = align_to_ground(voxel_downsample(transform_points(points, levelling), 0.2))
    frame = scene.frame @ make_rigid_transform(levelling, -levelling @ centre)
    positions, weights = extract_keypoints(scene.get_non_ground_points(), MATCH_RADIUS_M, 1.0, KEYPOINT_COUNT)
    distances, indices = cKDTree(scene.xyz, balanced_tree=False).query(voxel_downsample(scene.xyz, 0.7), PATCH_SIZE)
    indices = indices.ravel().clip(max=len(scene.xyz) - 1)
    ground = find_ground(scene.xyz)
    is_level = ground is not None and ground.tilt_deg < MAX_UPRIGHT_TILT_DEG
    return PreparedScan(
        centre,
        up,
        is_rigid,
        GroundAlignedCloud(scene.xyz[indices], scene.heights[indices], frame),
        sample_icp_points(scene),
        np.column_stack([positions, weights.clip(0.01)]),
        is_level and len(positions) >= 2 * MIN_KEYPOINT_COUNT and bool(np.median(distances[:, -1]) < 0.8),
    )


def align_scans(source: PreparedScan, target: PreparedScan, initial_pose: Array) -> Alignment:
    """Refine `initial_pose`. Unless it fits closely, also search every yaw and translations of up to 16 m."""
    if min(len(source.keypoints), len(target.keypoints)) < MIN_KEYPOINT_COUNT:
        return Alignment(None, 1)

    def refine_pose(pose: Array) -> RegistrationResult:
        return run_icp(source.samples, target.scene, PATCH_SIZE, pose, False)

    initial_pose = target.scene.frame @ initial_pose @ invert_pose(source.scene.frame)
    is_plausible = np.linalg.norm(initial_pose[:3, 3]) < MATCH_RADIUS_M and initial_pose[2, 2] > 0.9
    registrations = [refine_pose(initial_pose)] if is_plausible else []
    if not (
        registrations
        and registrations[0].observability > 1.5 * MIN_OBSERVABILITY["lidar"]
        and compute_pose_error(registrations[0].pose, initial_pose)[0] < 0.3
    ):
        peaks: list[Array] = []
        for pose, _ in find_correlation_peaks(source.keypoints, target.scene.get_non_ground_points(), _INITIAL_POSES):
            if len(peaks) < REFINED_PEAK_COUNT and all(is_distinct_pose(pose, other) for other in peaks):
                peaks.append(pose)
        registrations += map(refine_pose, peaks)
    best = max(registrations, key=lambda registration: registration.observability)
    is_distinct = (
        best.inlier_ratio >= MIN_OVERLAP
        and best.observability
        >= max(MIN_OBSERVABILITY["visual"], OBSERVABILITY_NOISE_SCALE / max(best.non_ground_count, 1) ** 0.5)
        and not any(
            registration.observability > MAX_AMBIGUITY_RATIO * best.observability
            and is_distinct_pose(registration.pose, best.pose)
            for registration in registrations
        )
    )
    # A second pass removes the remaining dependence on the starting pose.
    relative = (
        invert_pose(target.scene.frame) @ refine_pose(best.pose).pose @ source.scene.frame if is_distinct else None
    )
    return Alignment(relative, max(registration.inlier_ratio for registration in registrations) if is_plausible else 1)
