"""Registering a scan, and deciding whether the pose can be trusted."""

from typing import NamedTuple

import numpy as np

from pointserve.cloud import Array
from pointserve.geometry.poses import invert_pose
from pointserve.odometry.pose_search import IMPLAUSIBLE_WEIGHT, search_poses
from pointserve.odometry.refinement import Registration, measure_displacement, refine_pose
from pointserve.odometry.scan import PreparedScan
from pointserve.odometry.surfel_map import SurfelMap

# Wrong poses reach 0.08 on SemanticKITTI's training runs and generated streets. Right ones reach 0.2 on a motorway.
MIN_INLIER_RATIO = 0.15
MIN_INLIER_COUNT = 70  # more than the rears of a few cars, which may move with the sensor
MIN_PREDICTED_INLIER_COUNT, MIN_PREDICTED_INLIER_RATIO = 15, 0.1  # for a pose that confirms an accurate prediction
MAX_ACCURATE_ERROR_M = 1.0
PREDICTION_NOISE_M, SEARCH_MARGIN_M = 0.1, 1.0
MAX_AMBIGUITY_RATIO = 0.75  # of the second-best pose's score to the best's
DISTINCT_POSE_VOXELS = 1.0


class RegistrationError(Exception):
    """No pose can be trusted. The message gives the cause."""


class Prediction(NamedTuple):
    pose: Array
    max_error_m: float  # the largest plausible errors of `pose`
    max_yaw_error_rad: float
    min_inlier_ratio: float = MIN_INLIER_RATIO  # below it, a better pose is searched for

    def measure_error(self, pose: Array) -> float:
        return float(np.linalg.norm(pose[:3, 3] - self.pose[:3, 3]))


def register_scan(
    scan: PreparedScan, surfel_map: SurfelMap, target: PreparedScan, target_pose: Array, prediction: Prediction
) -> Registration:
    """Return the verified pose of `scan` in `surfel_map`, which holds `target` at `target_pose`."""
    refined = refine_pose(scan, surfel_map, prediction.pose)
    if prediction.max_error_m <= MAX_ACCURATE_ERROR_M:
        is_confirmed = prediction.measure_error(refined.pose) <= prediction.max_error_m + PREDICTION_NOISE_M
        if is_supported(refined, is_confirmed) and refined.support.inlier_ratio >= prediction.min_inlier_ratio:
            return refined
    if refined.support.surface_count < MIN_INLIER_COUNT:
        raise RegistrationError("the scan's surfaces do not fix its pose, as in a tunnel or on an open plain")
    relative, radius_m = invert_pose(target_pose) @ prediction.pose, prediction.max_error_m + SEARCH_MARGIN_M
    poses = search_poses(scan, target, relative, radius_m, prediction.max_yaw_error_rad)
    candidates = [refined, *(refine_pose(scan, surfel_map, target_pose @ pose) for pose in poses)]
    scores = [
        support.inlier_ratio * (1 if prediction.measure_error(pose) <= radius_m else IMPLAUSIBLE_WEIGHT)
        for pose, support in candidates
    ]
    return _select_candidate(candidates, scores, scan.voxel_size)


def is_supported(registration: Registration, confirms_prediction: bool = False) -> bool:
    support = registration.support
    if confirms_prediction:
        return support.inlier_count >= MIN_PREDICTED_INLIER_COUNT and support.inlier_ratio >= MIN_PREDICTED_INLIER_RATIO
    return support.inlier_count >= MIN_INLIER_COUNT and support.inlier_ratio >= MIN_INLIER_RATIO


def _select_candidate(candidates: list[Registration], scores: list[float], voxel_size: float) -> Registration:
    best = candidates[np.argmax(scores)]
    if not is_supported(best) or max(scores) < MIN_INLIER_RATIO:
        raise RegistrationError(
            f"the scan does not fit the earlier scans: along one direction, only {best.support.inlier_count} of its "
            f"{best.support.surface_count} surface voxels match"
        )
    for candidate, score in zip(candidates, scores, strict=True):
        offset = invert_pose(best.pose) @ candidate.pose
        is_distinct = measure_displacement(offset, voxel_size) > DISTINCT_POSE_VOXELS * voxel_size
        if is_distinct and score > MAX_AMBIGUITY_RATIO * max(scores):
            raise RegistrationError(f"the scan fits at two poses, {np.linalg.norm(offset[:3, 3]):.1f} m apart")
    return best
