"""Preparing a query, and extracting the features that search and registration use."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from pointserve.cloud import Array, Cloud
from pointserve.errors import InvalidInput
from pointserve.geometry.voxel_grid import voxel_downsample, voxelize
from pointserve.runtime.compute_pool import ComputePool
from pointserve.task import RequestContext
from pointserve_placerec.preprocessing.bev import extract_keypoints
from pointserve_placerec.preprocessing.ground import (
    MATCH_RADIUS_M,
    MAX_GROUND_HEIGHT_M,
    MIN_GROUND_SUPPORT,
    GroundAlignedCloud,
    find_ground,
)
from pointserve_placerec.preprocessing.normalization import normalize_cloud
from pointserve_placerec.schemas import LocateOptions
from pointserve_placerec.search import descriptor
from pointserve_placerec.visual_odometry.densify import clean_and_densify

COARSE_KEYPOINT_COUNT, FINE_KEYPOINT_COUNT = 192, 800  # for search, and for coarse alignment
NON_GROUND_SAMPLE_COUNT, GROUND_SAMPLE_COUNT = 1200, 400  # for ICP
MAX_INFERRED_VISUAL_POINTS = 10_000  # a smaller cloud with a ground plane is inferred to be visual
MAX_DENSIFIED_POINTS = 50_000


class PreparedQuery(NamedTuple):
    xyz: Array  # in metres, with z up
    centre: Array | None  # of the observed points, for a visual query; None means the origin
    settings: dict[str, Any]
    warnings: list[str]
    rotation: Array  # 3×3, from the input axes to those of `xyz`


def prepare_query(cloud: Cloud, options: LocateOptions, context: RequestContext, pool: ComputePool) -> PreparedQuery:
    """Convert a LiDAR scan, a visual cloud or a clip to points in metres with z up."""
    if cloud.images:
        return _reconstruct_clip(cloud.images, options, context, pool)
    with context.time_stage("prepare"):
        camera_height = None if options.source == "lidar" else options.camera_height
        xyz, settings, warnings, rotation = normalize_cloud(cloud, options, camera_height, is_query=True)
        source = options.source or ("visual" if camera_height or _is_visual_cloud(xyz) else "lidar")
        if source == "lidar":
            return PreparedQuery(xyz, None, {"source": source, **settings}, warnings, rotation)
        xyz = voxel_downsample(xyz, 0.05)
        xyz = clean_and_densify(xyz[:: 1 + len(xyz) // MAX_DENSIFIED_POINTS])
        return PreparedQuery(xyz, _compute_robust_centre(xyz), {"source": source, **settings}, warnings, rotation)


def _is_visual_cloud(xyz: Array) -> bool:
    return (
        len(xyz) < MAX_INFERRED_VISUAL_POINTS
        and (ground := find_ground(xyz)) is not None
        and ground.inlier_fraction > MIN_GROUND_SUPPORT
    )


def _reconstruct_clip(
    images: Sequence[bytes], options: LocateOptions, context: RequestContext, pool: ComputePool
) -> PreparedQuery:
    from pointserve_placerec.visual_odometry.odometry import reconstruct_clip

    if not options.intrinsics:
        raise InvalidInput("images need intrinsics=fx,fy,cx,cy, in pixels")
    poses = np.reshape(options.poses, (-1, 3, 4)) if options.poses else None
    points, camera_poses, warnings = reconstruct_clip(
        images, options.intrinsics, options.camera_height, poses, context, pool
    )
    with context.time_stage("prepare"):
        xyz = clean_and_densify(points)
        settings = {"source": "visual", "units": "m", "up": "z"}
        return PreparedQuery(xyz, estimate_query_centre(xyz, camera_poses), settings, list(warnings), np.eye(3))


def estimate_query_centre(xyz: Array, camera_poses: Array) -> Array:
    """Return the point nearest the centre of `xyz` on the camera's trajectory, extended 14 m forward.

    Submaps are centred on the road, so this is nearer a submap's centre than the cloud's own centre is.
    """
    positions = np.concatenate([camera_poses[:, :3, 3], np.arange(1, 15)[:, None] * [1, 0, 0]])
    centre: Array = positions[np.linalg.norm(positions - _compute_robust_centre(xyz), axis=1).argmin()]
    return centre


def _compute_robust_centre(xyz: Array) -> Array:
    """Return the midpoint of the 15th and 85th percentiles in x and y, at z = 0."""
    centre: Array = np.percentile(xyz, [15, 85], axis=0).mean(axis=0) * [1, 1, 0]
    return centre


def extract_query_features(
    scene: GroundAlignedCloud, non_ground: Array, wall_yaws: Array, is_sparse: bool
) -> dict[str, Array]:
    """Return the inputs of `DescriptorIndex.find_candidates` and `verify_candidates`, as flat arrays."""
    coarse, _ = extract_keypoints(non_ground, descriptor.DESCRIPTOR_RADIUS_M, 1.0, COARSE_KEYPOINT_COUNT)
    fine, weights = extract_keypoints(non_ground, MATCH_RADIUS_M, 0.5, FINE_KEYPOINT_COUNT)
    # The submap may be aligned with any of the dominant wall directions, in either sense.
    yaws = -wall_yaws[: 2 if is_sparse else 3, None] + [0, np.pi]
    arrays = {
        "coarse_keypoints": coarse,
        "yaws": yaws,
        "fine_keypoints": np.column_stack([fine, weights.clip(0.01)]),
        "samples": sample_icp_points(scene),
        "sparse": np.array([is_sparse], np.uint8),
    }
    return {name: values.ravel() for name, values in arrays.items()}


def sample_icp_points(scene: GroundAlignedCloud) -> Array:
    """Return a spatially uniform sample of `scene`, as rows of x, y, z and height above the ground."""
    rows = np.column_stack([scene.xyz, scene.heights])[np.isfinite(scene.heights)]
    rows = voxelize(rows[:, :3], 0.4).compute_means(rows)
    is_non_ground, rng = rows[:, 3] > MAX_GROUND_HEIGHT_M, np.random.default_rng(0)
    pillars = voxelize(rows[:, :3], (1, 1, np.inf))
    # Sample inversely to each pillar's point count, so that one tall facade does not dominate.
    sort_keys = rng.random(len(rows)) * pillars.count_points()[pillars.inverse_indices]
    groups = (
        (np.flatnonzero(is_non_ground), NON_GROUND_SAMPLE_COUNT),
        (np.flatnonzero(~is_non_ground), GROUND_SAMPLE_COUNT),
    )
    return rows.take(
        np.concatenate([np.sort(indices[np.argsort(sort_keys[indices])[:max_count]]) for indices, max_count in groups]),
        axis=0,
    )
