"""Coarse alignment of a query to one submap, by correlating its keypoints with the submap's BEV image."""

import numpy as np

from pointserve.cloud import Array
from pointserve.geometry.transforms import make_rigid_transform, make_yaw_rotation
from pointserve.runtime.jit import jit
from pointserve_placerec.preprocessing.bev import BEV_CELL_M, rasterize_bev, rotate_xy
from pointserve_placerec.preprocessing.ground import MATCH_RADIUS_M

YAW_OFFSETS_RAD = np.radians([-3, -2, -1, 0, 1, 2, 3])
MAX_SHIFT_CELLS = 32  # in each direction
MIN_PEAK_SEPARATION_M = 3.0

CorrelationPeak = tuple[Array, float]  # the query's pose in the submap, both ground-aligned, and its correlation


def find_correlation_peaks(keypoints: Array, non_ground: Array, initial_poses: Array) -> list[CorrelationPeak]:
    """Return two peaks for each finite initial pose, sorted by descending correlation.

    `keypoints` are rows of x, y and weight, and `initial_poses` are rows of yaw, x and y.
    """
    image = np.pad(rasterize_bev(non_ground, MATCH_RADIUS_M), 2 * MAX_SHIFT_CELLS)
    peaks = [
        peak
        for initial_pose in initial_poses
        if np.isfinite(initial_pose).all()
        for peak in _search_around_pose(initial_pose, keypoints, image)
    ]
    return sorted(peaks, key=lambda peak: -peak[1])


def _search_around_pose(initial_pose: Array, keypoints: Array, image: Array) -> list[CorrelationPeak]:
    weights = keypoints[:, 2] / (keypoints[:, 2] ** 2).sum()
    scores = np.zeros((len(YAW_OFFSETS_RAD), 2 * MAX_SHIFT_CELLS, 2 * MAX_SHIFT_CELLS), np.float32)
    for yaw_offset, out in zip(YAW_OFFSETS_RAD, scores, strict=True):
        cells = np.floor(
            (rotate_xy(keypoints, initial_pose[0] + yaw_offset)[:, :2] + (initial_pose[1:] + MATCH_RADIUS_M))
            / BEV_CELL_M
        ).astype(np.int64)
        _correlate_keypoints(image, cells + MAX_SHIFT_CELLS, weights, out)
    best_scores, shifts, peaks = scores.max(axis=0), (np.arange(2 * MAX_SHIFT_CELLS) - MAX_SHIFT_CELLS) * BEV_CELL_M, []
    for _ in range(2):
        x, y = np.unravel_index(best_scores.argmax(), best_scores.shape)
        rotation = make_yaw_rotation(initial_pose[0] + YAW_OFFSETS_RAD[scores[:, x, y].argmax()])
        translation = np.array([initial_pose[1] + shifts[x], initial_pose[2] + shifts[y], 0])
        peaks.append((make_rigid_transform(rotation, translation), float(best_scores[x, y])))
        best_scores[np.hypot(shifts[:, None] - shifts[x], shifts - shifts[y]) < MIN_PEAK_SEPARATION_M] = -np.inf
    return peaks


@jit
def _correlate_keypoints(image: Array, window_origins: Array, weights: Array, out: Array) -> None:
    """Add to `out` the weighted window of `image` that starts at each keypoint's cell."""
    max_origin = len(image) - 2 * MAX_SHIFT_CELLS
    for i in range(len(window_origins)):
        if 0 <= window_origins[i, 0] <= max_origin and 0 <= window_origins[i, 1] <= max_origin:
            a, b, weight = np.uint64(window_origins[i, 0]), np.uint64(window_origins[i, 1]), weights[i]
            for x in range(2 * MAX_SHIFT_CELLS):
                for y in range(out.shape[1]):
                    out[x, y] += weight * image[a + np.uint64(x), b + np.uint64(y)]
