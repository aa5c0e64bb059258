"""Recovering a trajectory's scale in metres per unit, from reference poses or from the camera's height."""

import cv2
import numpy as np
from scipy.optimize import minimize

from pointserve.cloud import Array
from pointserve.errors import InvalidInput
from pointserve.runtime.jit import jit
from pointserve_placerec.visual_odometry.frames import PinholeCamera
from pointserve_placerec.visual_odometry.motion import normalize_vectors
from pointserve_placerec.visual_odometry.tracking import CameraTrajectory

ROAD_PATCH_RANGE, ROAD_PATCH_HALF_WIDTH = (3.6, 8.5), 1.1  # in camera heights
CANDIDATE_BASELINES = np.geomspace(0.01, 4, 120)  # between keyframes, in camera heights
MAX_PAIR_COUNT = 20  # the latest keyframe pairs, since scale drifts and matters most at the clip's end
MIN_BASELINE_RATIO = 0.02  # of the longest baseline; a shorter one is a pure rotation
MIN_CORRELATION = 0.1  # for the road plane to be accepted


def estimate_scale_from_poses(trajectory: CameraTrajectory, positions: Array) -> float:
    """Fit the scale to pairwise distances, so `positions` may be in any frame."""
    reference, estimated = (
        np.linalg.norm(p[:, None] - p, axis=2) for p in (positions[trajectory.keyframes], trajectory.positions)
    )
    if reference.max() < 0.01:
        raise InvalidInput("the poses show no motion, though the images do; send each frame's own pose, in metres")
    metres_per_unit = float(np.sum(reference * estimated) / np.sum(estimated * estimated))
    if np.linalg.norm(reference - metres_per_unit * estimated) > 0.3 * np.linalg.norm(reference):
        raise InvalidInput(
            "the poses are inconsistent with the images' motion; send each frame's own pose, in the same order"
        )
    return metres_per_unit


def estimate_scale_from_road(
    trajectory: CameraTrajectory, frames: list[Array], camera: PinholeCamera, camera_height: float
) -> float:
    """Find the road plane whose homographies maximize the photometric correlation of consecutive keyframes.

    The method is direct, since asphalt has few corners.
    """
    baselines = np.linalg.norm(np.diff(trajectory.positions, axis=0), axis=1)
    # A pair with no baseline correlates under any plane, so it is excluded.
    pair_starts = np.flatnonzero(baselines >= MIN_BASELINE_RATIO * baselines.max())[:MAX_PAIR_COUNT]
    keyframe_indices = np.union1d(pair_starts, pair_starts + 1)
    rotations = trajectory.rotations[pair_starts]
    mean_baseline = float(baselines[pair_starts].mean())
    translations = np.einsum(
        "nji,nj->ni", rotations, trajectory.positions[pair_starts + 1] - trajectory.positions[pair_starts]
    )
    # The direction of travel lies in the road plane, which leaves only the roll about it unknown.
    forward = np.linalg.svd(translations)[2][0]
    down = normalize_vectors(np.array([0, 1, 0]) - forward[1] * forward)
    lateral = np.cross(down, forward)
    pixels = _select_road_pixels(frames[0].shape, camera, down)
    horizon = camera.centre[1] - camera.focal[1] * down[2] / down[1]
    # With roll, road pixels can lie above the horizon row.
    top = int(np.clip(horizon, 0, pixels[:, 1].min())) if len(pixels) else 0
    textures = np.stack([_extract_texture(frames[trajectory.keyframes[index]][top:]) for index in keyframe_indices])
    intrinsics = np.array(
        [[camera.focal[0], 0, camera.centre[0]], [0, camera.focal[1], camera.centre[1] - top], [0, 0, 1]]
    )
    pixels[:, 1] -= top
    projections = intrinsics @ trajectory.rotations[pair_starts + 1].transpose(0, 2, 1) @ rotations
    inverse_intrinsics = np.linalg.inv(intrinsics)

    def score_plane(log_baseline: float, roll: float, pixel_stride: int = 1) -> float:
        plane = normalize_vectors(down + roll * lateral) * np.exp(log_baseline) / mean_baseline
        homographies = projections @ (np.eye(3) - translations[:, :, None] * plane) @ inverse_intrinsics
        return float(
            _compute_mean_correlation(
                textures, keyframe_indices.searchsorted(pair_starts), pixels[::pixel_stride].copy(), homographies
            )
        )

    coarse_scores = [score_plane(value, 0, pixel_stride=7) for value in np.log(CANDIDATE_BASELINES)]
    start = np.array([np.log(CANDIDATE_BASELINES[np.argmax(coarse_scores)]), 0])
    simplex = start + np.vstack([np.zeros(2), 0.03 * np.eye(2)])
    options = {"initial_simplex": simplex, "xatol": 2e-3, "fatol": 1, "maxfev": 60}
    optimum = minimize(lambda values: -score_plane(*values), start, method="Nelder-Mead", options=options)
    if -optimum.fun < MIN_CORRELATION:
        raise InvalidInput(
            "no road plane was found below the camera, so camera_height gives no scale; send the vehicle's poses"
        )
    return float(camera_height * np.exp(optimum.x[0]) / mean_baseline)


def _select_road_pixels(shape: tuple[int, ...], camera: PinholeCamera, down: Array) -> Array:
    """Return the pixels expected to show the road. They do not depend on the scale."""
    pixels = np.mgrid[2 : shape[0] - 2 : 2, 2 : shape[1] - 2 : 4].reshape(2, -1).T[:, ::-1]
    rays, forward = camera.unproject_pixels(pixels), normalize_vectors(np.array([0, 0, 1]) - down[2] * down)
    downward, longitudinal, lateral = rays @ down, rays @ forward, np.abs(rays @ np.cross(down, forward))
    return np.ascontiguousarray(
        pixels[
            (longitudinal > ROAD_PATCH_RANGE[0] * downward)
            & (longitudinal < ROAD_PATCH_RANGE[1] * downward)
            & (lateral < ROAD_PATCH_HALF_WIDTH * downward)
        ]
    )


def _extract_texture(frame: Array) -> Array:
    """Band-pass `frame` against noise and shading, and compress the contrast of markings and shadows."""
    grey = frame.astype(np.float32)
    detail = cv2.GaussianBlur(grey, (5, 5), 1) - cv2.blur(grey, (9, 9))
    return np.asarray(detail / (np.abs(detail) + 4))


@jit
def _compute_mean_correlation(textures: Array, pair_starts: Array, pixels: Array, homographies: Array) -> float:
    """Return the mean normalized correlation between each keyframe's `pixels` and their projections in the next."""
    total, (_, height, width) = 0.0, textures.shape
    for pair, first in enumerate(pair_starts):
        h, other = homographies[pair], textures[first + 1]
        product, reference_energy, warped_energy = 0.0, 1e-9, 1e-9
        for row in range(len(pixels)):
            u, v = pixels[row, 0], pixels[row, 1]
            reference, depth = textures[first, v, u], h[2, 0] * u + h[2, 1] * v + h[2, 2]
            x, y = (h[0, 0] * u + h[0, 1] * v + h[0, 2]) / depth, (h[1, 0] * u + h[1, 1] * v + h[1, 2]) / depth
            reference_energy += reference * reference
            if depth > 0 and 0 <= x < width - 1 and 0 <= y < height - 1:
                i, j = int(y), int(x)
                upper = other[i, j] + (x - j) * (other[i, j + 1] - other[i, j])
                lower = other[i + 1, j] + (x - j) * (other[i + 1, j + 1] - other[i + 1, j])
                value = upper + (y - i) * (lower - upper)
                product += reference * value
                warped_energy += value * value
        total += product / np.sqrt(reference_energy * warped_energy)
    return total / len(homographies)
