"""KLT feature tracking, and an initial estimate of the camera's trajectory.

The clip is processed backwards from its last frame. With forward motion, corners are then detected while they are near
and sharp, and move towards the image centre instead of leaving the image.
"""

from dataclasses import dataclass
from typing import NamedTuple

import cv2
import numpy as np
from scipy.spatial import cKDTree

from pointserve.cloud import Array
from pointserve.runtime.compute_pool import ComputePool
from pointserve.task import RequestContext
from pointserve_placerec.visual_odometry.frames import PinholeCamera
from pointserve_placerec.visual_odometry.motion import (
    RelativeMotion,
    compute_inverse_depth_terms,
    estimate_essential_motion,
    estimate_pure_rotation,
)

MAX_TRACK_COUNT, FEATURE_CELL_PX = 5000, 7  # active at once, and at most one per cell
KLT_WINDOW_PX, KLT_PYRAMID_LEVELS = 8, 3
MIN_INLIER_COUNT = 40  # for a relative motion
MIN_KEYFRAME_PARALLAX_PX = 1.5  # median; a frame with less is not a keyframe
MIN_KEYFRAME_FLOW_PX = 30  # median; with more it is a keyframe anyway, so that tracks survive a rotation
MAX_TRACK_LENGTH = 24  # in keyframes; bounds both drift and the cost of bundle adjustment


class Tracks(NamedTuple):
    """All observations, sorted by track. A track spans consecutive keyframes, and the first is its host."""

    starts: Array  # (T + 1,): each track's first observation
    keyframe_indices: Array
    rays: Array

    def select_tracks(self, is_selected: Array) -> "Tracks":
        counts = np.diff(self.starts)
        rows = np.repeat(is_selected, counts)
        return Tracks(np.append(0, np.cumsum(counts[is_selected])), self.keyframe_indices[rows], self.rays[rows])


@dataclass
class CameraTrajectory:
    """The keyframes' poses, from the last frame backwards, at an arbitrary scale."""

    keyframes: list[int]
    rotations: Array  # (K, 3, 3), from each keyframe's camera to the last frame's
    positions: Array
    # By frame index: each tracked non-keyframe's rotation to the next keyframe in time.
    skipped_rotations: dict[int, Array]


def track_features(
    frames: list[Array], camera: PinholeCamera, context: RequestContext, pool: ComputePool
) -> tuple[Tracks, CameraTrajectory]:
    """Track corners backwards through `frames`. Stops at the first frame with too few inliers."""
    keyframes, rotations, positions, skipped_rotations = [len(frames) - 1], [np.eye(3)], [np.zeros(3)], {}
    observations: list[tuple[Array, Array]] = []
    active, corners, baseline = _ActiveTracks(), _detect_corners(frames[-1]), 1.0
    for frame_index in range(len(frames) - 2, -1, -1):
        with context.time_stage("track"):
            if len(observations) < len(keyframes):
                active.add_tracks(corners)
                observations.append((active.ids, active.pixels))
            if len(active.ids) < MIN_INLIER_COUNT:
                break
            get_next_corners = pool.submit_or_defer(lambda: _detect_corners(frames[frame_index]))  # noqa: B023
            # Predict constant flow first, and retry with zero flow after a sudden motion.
            for initial_flow in (active.flow, np.zeros_like(active.flow)):
                pixels, tracked = _compute_optical_flow(
                    frames[keyframes[-1]], frames[frame_index], active.pixels, initial_flow
                )
                rays = camera.unproject_pixels(active.pixels[tracked])
                other_rays = camera.unproject_pixels(pixels[tracked])
                if motion := _estimate_motion(rays, other_rays, camera):
                    break
            corners = get_next_corners()
            if motion is None:
                break
            if motion.is_stationary:
                skipped_rotations[frame_index] = motion.rotation
                continue
            measured_baseline = active.estimate_baseline(
                tracked, rays, other_rays, motion, camera.pixel_angle, baseline
            )
            if not measured_baseline and positions[-1].any() and np.array_equal(positions[-2], positions[-1]):
                break  # a pure rotation lost every track with a known depth, and so the scale
            baseline = measured_baseline or baseline
            active.update_tracks(tracked[motion.is_inlier], pixels)
            positions.append(positions[-1] + rotations[-1] @ motion.direction * baseline)
            rotations.append(rotations[-1] @ motion.rotation)
            keyframes.append(frame_index)
    if len(observations) < len(keyframes):
        observations.append((active.ids, active.pixels))
    trajectory = CameraTrajectory(keyframes, np.array(rotations), np.array(positions), skipped_rotations)
    return _build_tracks(observations, camera), trajectory


class _ActiveTracks:
    """The active tracks, as observed in the latest keyframe."""

    def __init__(self) -> None:
        self.ids, self.ages = np.zeros(0, np.int64), np.zeros(0, np.int64)
        self.pixels, self.flow = np.zeros((0, 2), np.float32), np.zeros((0, 2), np.float32)
        self.inverse_depths = np.zeros(0)  # NaN until triangulated with enough parallax
        self._next_id = 0

    def add_tracks(self, corners: Array) -> None:
        """Start a track at each of `corners` whose cell is free, up to MAX_TRACK_COUNT."""
        cells = np.concatenate([self.pixels, corners]) // FEATURE_CELL_PX
        _, first_in_cell = np.unique(
            cells[:, 0].astype(np.int64) << 20 | cells[:, 1].astype(np.int64), return_index=True
        )
        new_corners = corners[
            np.sort(first_in_cell[first_in_cell >= len(self.ids)])[: MAX_TRACK_COUNT - len(self.ids)] - len(self.ids)
        ]
        flow = self.flow[cKDTree(self.pixels).query(new_corners)[1]] if len(self.ids) else np.zeros_like(new_corners)
        self.ids = np.append(self.ids, self._next_id + np.arange(len(new_corners)))
        self.ages = np.append(self.ages, np.zeros(len(new_corners), np.int64))
        self.pixels, self.flow = np.concatenate([self.pixels, new_corners]), np.concatenate([self.flow, flow])
        self.inverse_depths = np.append(self.inverse_depths, np.full(len(new_corners), np.nan))
        self._next_id += len(new_corners)

    def update_tracks(self, rows: Array, pixels: Array) -> None:
        # Stagger the maximum lengths, so that tracks do not all end in one frame.
        rows = rows[self.ages[rows] < MAX_TRACK_LENGTH - self.ids[rows] % (MAX_TRACK_LENGTH // 2)]
        self.flow, self.pixels = (pixels - self.pixels)[rows], pixels[rows]
        self.ids, self.ages, self.inverse_depths = self.ids[rows], self.ages[rows] + 1, self.inverse_depths[rows]

    def estimate_baseline(
        self,
        rows: Array,
        rays: Array,
        other_rays: Array,
        motion: RelativeMotion,
        pixel_angle: float,
        last_baseline: float,
    ) -> float | None:
        """Update the inverse depths, and return the baseline that makes them consistent with their previous values.

        Returns None if too few depths are known; `last_baseline` is then assumed.
        """
        if not motion.direction.any():
            return last_baseline
        numerators, denominators = compute_inverse_depth_terms(rays, other_rays @ motion.rotation.T, motion.direction)
        has_parallax = motion.is_inlier & (numerators > pixel_angle * np.sqrt(denominators))
        inverse_depths = np.where(has_parallax, numerators, np.nan) / np.maximum(denominators, 1e-12)
        ratios = (inverse_depths / self.inverse_depths[rows])[has_parallax & (self.inverse_depths[rows] > 0)]
        baseline = float(np.median(ratios)) if len(ratios) >= 10 else None
        depths = (rays - inverse_depths[:, None] * motion.direction) @ motion.rotation[:, 2]
        self.inverse_depths[rows] = inverse_depths / (baseline or last_baseline) / depths
        return baseline


def _estimate_motion(rays: Array, other_rays: Array, camera: PinholeCamera) -> RelativeMotion | None:
    """Return the relative motion, or None if it has too few inliers."""
    if len(rays) < MIN_INLIER_COUNT:
        return None
    rotation, parallax = estimate_pure_rotation(rays[::4], other_rays[::4])
    min_inlier_count, is_reliable = max(MIN_INLIER_COUNT, len(rays) / 5), np.ones(len(rays), bool)
    if np.median(parallax) > MIN_KEYFRAME_PARALLAX_PX * camera.pixel_angle:
        motion = estimate_essential_motion(rays, other_rays, camera.pixel_angle)
        if motion is None or motion.is_inlier.sum() < min_inlier_count:
            return None
        # In a fast rotation, tracking errors can resemble parallax, so test the inliers again.
        is_reliable = motion.is_inlier
        rotation, parallax = estimate_pure_rotation(rays[is_reliable][::4], other_rays[is_reliable][::4])
        if np.median(parallax) > MIN_KEYFRAME_PARALLAX_PX * camera.pixel_angle:
            return motion
    if np.median(np.abs(rays - other_rays)[is_reliable].max(axis=1)) <= MIN_KEYFRAME_FLOW_PX * camera.pixel_angle:
        return RelativeMotion(rotation, np.zeros(3), is_reliable, is_stationary=True)
    is_inlier = np.abs(camera.project_rays(other_rays @ rotation.T) - camera.project_rays(rays)).max(axis=1) < 5
    return RelativeMotion(rotation, np.zeros(3), is_inlier) if is_inlier.sum() >= min_inlier_count else None


def _detect_corners(frame: Array) -> Array:
    """Return Shi-Tomasi corners as (N, 2) pixels, strongest first."""
    corners = cv2.goodFeaturesToTrack(frame, 2 * MAX_TRACK_COUNT, 0.002, FEATURE_CELL_PX - 1)
    return np.zeros((0, 2), np.float32) if corners is None else corners.reshape(-1, 2)


def _compute_optical_flow(frame: Array, other_frame: Array, pixels: Array, initial_flow: Array) -> tuple[Array, Array]:
    """Return each pixel's position in `other_frame`, and the indices of those that were tracked."""
    tracked_pixels, status, _ = cv2.calcOpticalFlowPyrLK(
        frame, other_frame, pixels, pixels + initial_flow,
        winSize=(KLT_WINDOW_PX, KLT_WINDOW_PX), maxLevel=KLT_PYRAMID_LEVELS,
        criteria=(cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 12, 0.02), flags=cv2.OPTFLOW_USE_INITIAL_FLOW,
    )  # fmt: skip
    is_inside = ((tracked_pixels >= 2) & (tracked_pixels < np.subtract(frame.shape[::-1], 3))).all(axis=1)
    return tracked_pixels, np.flatnonzero((status.ravel() > 0) & is_inside)


def _build_tracks(observations: list[tuple[Array, Array]], camera: PinholeCamera) -> Tracks:
    ids, pixels = (np.concatenate(column) for column in zip(*observations, strict=True))
    keyframe_indices = np.repeat(np.arange(len(observations)), [len(track_ids) for track_ids, _ in observations])
    order = np.argsort(ids, kind="stable")
    return Tracks(
        np.append(0, np.cumsum(np.bincount(ids))), keyframe_indices[order], camera.unproject_pixels(pixels[order])
    )
