"""Correcting a predicted pose by registering its scan against one submap."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from pointserve.cloud import Array
from pointserve.geometry.poses import invert_pose
from pointserve_placerec.registration.covariance import (
    apply_pose_offset,
    compute_constrained_covariance,
    compute_covariance,
    compute_pose_offset,
    get_motion_offset,
    rotate_covariance,
)
from pointserve_placerec.registration.icp import TYPICAL_LEVER_ARM_M, PoseFit, refine_predicted_pose
from pointserve_placerec.registration.pillars import PILLAR_SIZE_M
from pointserve_placerec.registration.verification import get_min_observability, has_overlap, is_distinct_pose
from pointserve_placerec.tracking.estimate import MAX_POSITION_STD_M, PoseEstimate
from pointserve_placerec.tracking.submaps import PreparedSubmap

_OFFSET_WEIGHTS = np.array([1, 1, 1, *[TYPICAL_LEVER_ARM_M] * 3])  # convert a pose offset to metres


class Correction(NamedTuple):
    estimate: PoseEstimate
    submap: PreparedSubmap
    inlier_ratio: float
    is_fix: bool  # whether the submap determined all six degrees of freedom


def correct_prediction(
    prediction: PoseEstimate, samples: Array, levelling: Array, submap: PreparedSubmap
) -> Correction | None:
    """Return None if the scan does not fit `submap` near the prediction. `samples` are in the levelled frame.

    The prediction is only the initial pose wherever the scene constrains the result. A Kalman update would become
    overconfident, since consecutive frames share the map's errors.
    """
    to_map = submap.to_map
    initial_pose = invert_pose(to_map) @ prediction.pose @ levelling.T
    fit, has_converged = refine_predicted_pose(samples, submap.target, initial_pose)
    pose, rotation = to_map @ fit.pose @ levelling, to_map[:3, :3]
    if not has_overlap(fit) or is_distinct_pose(pose, prediction.pose):
        return None
    min_observability = get_min_observability("lidar", fit.non_ground_count)
    free_count = sum(motion.observability < min_observability for motion in fit.weak_motions)
    if not (free_count or has_converged):
        return None
    # From an uncertain prediction, ICP could have converged on the wrong one of several repeated structures.
    if not free_count and prediction.position_std_m <= MAX_POSITION_STD_M:
        covariance = rotate_covariance(compute_covariance(fit, "lidar"), rotation)
        return Correction(PoseEstimate(prediction.time, pose, covariance), submap, fit.inlier_ratio, True)
    estimate = _keep_unconstrained_motions(prediction, pose, fit, max(free_count, 1), rotation)
    offset_m = np.linalg.norm(compute_pose_offset(estimate.pose, prediction.pose)[:3])
    return Correction(estimate, submap, fit.inlier_ratio, False) if offset_m <= PILLAR_SIZE_M else None


def _keep_unconstrained_motions(
    prediction: PoseEstimate, pose: Array, fit: PoseFit, free_count: int, rotation: Array
) -> PoseEstimate:
    """Take the `free_count` weakest motions from `prediction`, and every other from the registered `pose`."""
    offsets = np.array([get_motion_offset(motion) for motion in fit.weak_motions[:free_count]])
    basis = (offsets.reshape(-1, 3) @ rotation.T).reshape(-1, 6).T
    free = basis @ np.linalg.pinv(basis * _OFFSET_WEIGHTS[:, None]) * _OFFSET_WEIGHTS  # projects onto their span
    constrained = np.eye(6) - free
    measured = rotate_covariance(compute_constrained_covariance(fit, "lidar"), rotation)
    return replace(
        prediction,
        pose=apply_pose_offset(pose, free @ compute_pose_offset(prediction.pose, pose)),
        covariance=free @ prediction.covariance @ free.T + constrained @ measured @ constrained.T,
    )
