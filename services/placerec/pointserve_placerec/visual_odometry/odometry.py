"""Monocular odometry: tracking, bundle adjustment, scale recovery and triangulation."""

from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np

from pointserve.cloud import Array
from pointserve.errors import InvalidInput
from pointserve.runtime.compute_pool import ComputePool
from pointserve.task import RequestContext
from pointserve_placerec.visual_odometry import scale
from pointserve_placerec.visual_odometry.bundle_adjustment import run_bundle_adjustment, triangulate_tracks
from pointserve_placerec.visual_odometry.frames import read_frames
from pointserve_placerec.visual_odometry.limits import MIN_FRAMES
from pointserve_placerec.visual_odometry.tracking import CameraTrajectory, Tracks, track_features

# From (right, down, forward) to (forward, left, up).
OPTICAL_TO_BODY = np.array([[0.0, 0, 1], [-1, 0, 0], [0, -1, 0]])
CAMERA_HEIGHT_RANGE_M = (0.05, 20.0)
# Thresholds for keeping a triangulated point. The range is from its host keyframe.
MAX_REPROJECTION_ERROR_PX = 1.0
MIN_PARALLAX_RAD = np.radians(1)
MAX_RANGE_M = 40.0
MIN_POINT_COUNT = 100


class Reconstruction(NamedTuple):
    """In metres, in the last frame's camera coordinates: x forward, y left and z up."""

    points: Array  # (N, 3) float32
    poses: Array  # (F, 4, 4), oldest first; frames before a tracking loss are omitted, with a warning
    warnings: tuple[str, ...]


def reconstruct_clip(
    images: Sequence[bytes],
    intrinsics: Sequence[float],
    camera_height: float | None,
    poses: Array | None,
    context: RequestContext,
    pool: ComputePool,
) -> Reconstruction:
    """Reconstruct encoded, undistorted `images`, oldest first. `poses`, or else `camera_height`, sets the scale."""
    cv2.setNumThreads(1)  # `pool` controls the parallelism
    with context.time_stage("frames"):
        positions = _get_reference_positions(poses, camera_height, len(images))
        frames, camera = read_frames(images, intrinsics, pool)
    tracks, trajectory = track_features(frames, camera, context, pool)
    first_frame = min([*trajectory.keyframes, *trajectory.skipped_rotations])
    _check_motion(trajectory, first_frame, len(frames))
    with context.time_stage("adjust"):
        trajectory = run_bundle_adjustment(tracks, trajectory, camera.pixel_angle)
    with context.time_stage("scale"):
        get_points = pool.submit_or_defer(lambda: _triangulate_points(tracks, trajectory, camera.pixel_angle))
        if positions is None:
            metres_per_unit = scale.estimate_scale_from_road(trajectory, frames, camera, float(camera_height or 0))
        else:
            metres_per_unit = scale.estimate_scale_from_poses(trajectory, positions)
        points, ranges = get_points()
        points = points[ranges * metres_per_unit < MAX_RANGE_M] * metres_per_unit
    if len(points) < MIN_POINT_COUNT:
        raise InvalidInput(
            f"too little motion or texture: only {len(points)} points within {MAX_RANGE_M:.0f} m were triangulated; "
            "send a clip that covers 10 m or more"
        )
    warnings = (
        (f"{_format_tracking_loss(first_frame)}, so only the last {len(frames) - first_frame} were used",)
        if first_frame
        else ()
    )
    return Reconstruction(
        (points @ OPTICAL_TO_BODY.T).astype(np.float32),
        _compute_frame_poses(trajectory, first_frame, metres_per_unit),
        warnings,
    )


def _get_reference_positions(poses: Array | None, camera_height: float | None, frame_count: int) -> Array | None:
    """Validate the scale options. Return the positions of `poses`, or None if `camera_height` sets the scale."""
    if poses is None:
        if camera_height is None:
            raise InvalidInput("a monocular clip has no scale; send camera_height, in metres above the road, or poses")
        min_m, max_m = CAMERA_HEIGHT_RANGE_M
        if not min_m <= camera_height <= max_m:
            raise InvalidInput(f"camera_height is {camera_height:g}; send metres, from {min_m} to {max_m:g}")
        return None
    if len(poses) != frame_count:
        raise InvalidInput(f"got {len(poses)} poses for {frame_count} images; send one for each")
    return poses[:, :3, 3].astype(float)


def _format_tracking_loss(first_frame: int) -> str:
    return f"images {first_frame} and {first_frame + 1} have too few corners in common"


def _check_motion(trajectory: CameraTrajectory, first_frame: int, frame_count: int) -> None:
    translation_count = np.count_nonzero(np.diff(trajectory.positions, axis=0).any(axis=1))
    if first_frame and (frame_count - first_frame < MIN_FRAMES or translation_count < 2):
        raise InvalidInput(
            f"{_format_tracking_loss(first_frame)}; "
            "send consecutive frames of one camera, in order, with texture in view"
        )
    if translation_count >= 2:
        return
    rotations = (*trajectory.rotations, *trajectory.skipped_rotations.values())
    if min(np.trace(rotation) for rotation in rotations) < 1 + 2 * np.cos(np.radians(2)):
        raise InvalidInput("the camera only rotates, so no depth can be triangulated; send a clip with translation")
    raise InvalidInput("the clip shows no motion; send frames from a moving camera, over 10 m or more")


def _triangulate_points(tracks: Tracks, trajectory: CameraTrajectory, pixel_angle: float) -> tuple[Array, Array]:
    """Return the well-constrained points, and each one's range from its host keyframe."""
    tracks = tracks.select_tracks(np.diff(tracks.starts) > 2)
    inverse_depths, error, parallax = triangulate_tracks(tracks, trajectory)
    is_valid = (inverse_depths > 0) & (error < MAX_REPROJECTION_ERROR_PX * pixel_angle) & (parallax > MIN_PARALLAX_RAD)
    host_rows = tracks.starts[:-1][is_valid]
    hosts, offsets = tracks.keyframe_indices[host_rows], tracks.rays[host_rows] / inverse_depths[is_valid, None]
    points = trajectory.positions[hosts] + np.einsum("nij,nj->ni", trajectory.rotations[hosts], offsets)
    return points, np.linalg.norm(offsets, axis=1)


def _compute_frame_poses(trajectory: CameraTrajectory, first_frame: int, metres_per_unit: float) -> Array:
    """Return a pose for each frame from `first_frame`. A non-keyframe takes the next keyframe's position."""
    poses = np.tile(np.eye(4), (trajectory.keyframes[0] + 1, 1, 1))
    for frame, rotation, position in zip(trajectory.keyframes, trajectory.rotations, trajectory.positions, strict=True):
        poses[: frame + 1, :3, :3] = OPTICAL_TO_BODY @ rotation @ OPTICAL_TO_BODY.T
        poses[: frame + 1, :3, 3] = OPTICAL_TO_BODY @ position * metres_per_unit
    for frame, rotation in trajectory.skipped_rotations.items():
        poses[frame, :3, :3] = poses[frame, :3, :3] @ OPTICAL_TO_BODY @ rotation @ OPTICAL_TO_BODY.T
    return poses[first_frame:]
