"""Registering a query against each candidate submap, and accepting or rejecting the best pose."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from pointserve.cloud import Array
from pointserve.geometry.poses import compute_pose_error, invert_pose
from pointserve.geometry.transforms import make_rigid_transform
from pointserve.runtime.compute_pool import ComputePool
from pointserve.task import RequestContext
from pointserve_placerec.methods import CoarseSubmap
from pointserve_placerec.preprocessing.ground import GroundAlignedCloud, align_to_ground
from pointserve_placerec.registration.coarse_alignment import find_correlation_peaks
from pointserve_placerec.registration.covariance import compute_covariance, make_diagonal_covariance, rotate_covariance
from pointserve_placerec.registration.icp import PoseFit, RegistrationResult, run_icp
from pointserve_placerec.registration.observability import MIN_INLIER_RATIO
from pointserve_placerec.schemas import LocateOptions

# Acceptance thresholds. Observability must also exceed OBSERVABILITY_NOISE_SCALE / sqrt(point count), since it is
# noisier with few points.
MIN_OBSERVABILITY, OBSERVABILITY_NOISE_SCALE = {"lidar": 0.2, "visual": 0.15}, 3.3
MIN_NON_GROUND_COUNT = 100
MAX_AMBIGUITY_RATIO = 0.7  # a competing pose's observability, relative to the best match's
# A peak at a different pose is also registered if it has this fraction of the best match's correlation.
MIN_COMPETING_PEAK_RATIO = 0.7
MAX_COMPETING_HYPOTHESES = 3
SAME_POSE_TOLERANCE = (2.5, 10.0)  # metres and degrees
MIN_REGISTERED_SUBMAPS = 5
UNREGISTERED_STDS = (25.0, 1.0)  # metres and radians: a match with low overlap is no better than its submap


class _PoseHypothesis(NamedTuple):
    candidate_index: int
    scene: GroundAlignedCloud
    patch_size: int
    to_map: Array  # from `scene` to the map
    pose: Array  # from the ground-aligned query to `scene`
    correlation: float


class _Match(NamedTuple):
    hypothesis: _PoseHypothesis
    registration: RegistrationResult

    @property
    def score(self) -> float:
        return float((self.registration.excess_inlier_ratio**2 * np.clip(self.hypothesis.correlation, 0, 1)) ** (1 / 3))


def verify_candidates(
    query: Mapping[str, Array],
    decode_candidate: Callable[[int], CoarseSubmap],
    options: LocateOptions,
    context: RequestContext,
    pool: ComputePool,
) -> dict[str, Any]:
    """Return `located`, `reason` and `matches`, in which `submap` is the candidate's index.

    `query` has the arrays of `extract_query_features`, the query's `frame`, and each candidate's pose in the map
    (`poses`) and its `initial_poses`.
    """
    keypoints = query["fine_keypoints"].reshape(-1, 3)
    samples = query["samples"].reshape(-1, 4)
    frame = query["frame"].reshape(4, 4)
    source = "visual" if query["sparse"][0] else "lidar"

    def find_hypotheses(candidate_index: int) -> list[_PoseHypothesis]:
        coarse = decode_candidate(candidate_index)
        patches, rotation = coarse.patches, coarse.rotation
        scene = align_to_ground(patches.reshape(-1, 3))
        to_map = query["poses"][candidate_index] @ invert_pose(scene.frame @ make_rigid_transform(rotation))
        peaks = find_correlation_peaks(
            keypoints, scene.get_non_ground_points(), query["initial_poses"][candidate_index]
        )
        hypotheses = (_PoseHypothesis(candidate_index, scene, patches.shape[1], to_map, *peak) for peak in peaks)
        return [hypothesis for hypothesis in hypotheses if _is_within_prior(to_map @ hypothesis.pose @ frame, options)]

    def register_hypotheses(hypotheses: list[_PoseHypothesis]) -> list[_Match]:
        return pool.map(
            lambda hypothesis: _Match(
                hypothesis,
                run_icp(samples, hypothesis.scene, hypothesis.patch_size, hypothesis.pose, source == "visual"),
            ),
            hypotheses,
        )

    with context.time_stage("place"):
        by_candidate = sorted(
            filter(None, pool.map(find_hypotheses, range(len(query["poses"])))), key=lambda group: -group[0].correlation
        )
    with context.time_stage("register"):
        registered_count = max(options.top, MIN_REGISTERED_SUBMAPS)
        matches = register_hypotheses([group[0] for group in by_candidate[:registered_count]])
        if matches:
            best = max(matches, key=lambda match: match.score).hypothesis
            competing = [
                hypothesis
                for i, hypotheses in enumerate(by_candidate)
                for hypothesis in hypotheses[i < registered_count :]
            ]
            competing = [
                hypothesis
                for hypothesis in competing
                if hypothesis.correlation > MIN_COMPETING_PEAK_RATIO * best.correlation
                and is_distinct_pose(hypothesis.to_map @ hypothesis.pose, best.to_map @ best.pose)
            ]
            matches += register_hypotheses(
                sorted(competing, key=lambda hypothesis: -hypothesis.correlation)[:MAX_COMPETING_HYPOTHESES]
            )
    matches.sort(key=lambda match: -match.score)
    best_by_candidate: dict[int, dict[str, Any]] = {}
    for match in matches:
        hypothesis, registration = match
        pose = (
            hypothesis.to_map
            @ registration.pose
            @ make_rigid_transform(frame[:3, :3], frame[:3, 3] * registration.fit.scale)
        )
        if (index := hypothesis.candidate_index) not in best_by_candidate:
            covariance = _compute_match_covariance(match, source, frame)
            estimate = {"pose": pose.tolist(), "covariance": covariance.tolist()}
            best_by_candidate[index] = {"submap": index, "score": round(match.score, 4), **estimate}
    reason = _get_rejection_reason(matches, source, options)
    return {"located": reason is None, "reason": reason, "matches": list(best_by_candidate.values())[: options.top]}


def _compute_match_covariance(match: _Match, source: str, frame: Array) -> Array:
    """Return the covariance in the map's axes. `frame` transforms from the sensor to the ground-aligned query."""
    fit = match.registration.fit
    covariance = compute_covariance(fit, source, fit.pose[:3, :3] @ frame[:3, 3] * fit.scale)
    if not has_overlap(fit):
        covariance += make_diagonal_covariance(*UNREGISTERED_STDS)
    return rotate_covariance(covariance, match.hypothesis.to_map[:3, :3])


def _is_within_prior(pose: Array, options: LocateOptions) -> bool:
    return not options.near or bool(np.linalg.norm(pose[: len(options.near), 3] - options.near) <= options.radius)


def _get_rejection_reason(matches: list[_Match], source: str, options: LocateOptions) -> str | None:
    if not matches:
        return (
            "no submap matches within radius of near"
            if options.near
            else "the map has no submap, or the query has no keypoints"
        )
    best, registration = matches[0]
    if registration.non_ground_count < MIN_NON_GROUND_COUNT:
        return (
            f"too few non-ground points near the sensor: {registration.non_ground_count}, "
            f"and the minimum is {MIN_NON_GROUND_COUNT}"
        )
    if registration.inlier_ratio < MIN_INLIER_RATIO:
        return (
            f"low overlap: {registration.inlier_ratio:.0%} of the query's non-ground points are inliers of "
            f"the best submap, and the minimum is {MIN_INLIER_RATIO:.0%}"
        )
    minimum = get_min_observability(source, registration.non_ground_count)
    if registration.observability < minimum:
        return (
            f"degenerate geometry: translational observability {registration.observability:.2f} "
            f"is below the minimum {minimum:.2f}"
        )
    if any(
        match.registration.observability > MAX_AMBIGUITY_RATIO * registration.observability
        and is_distinct_pose(match.hypothesis.to_map @ match.registration.pose, best.to_map @ registration.pose)
        for match in matches[1:]
    ):
        return "ambiguous match: another pose in the map fits almost as well; send a position prior (near)"
    return None


def has_overlap(fit: PoseFit) -> bool:
    return fit.non_ground_count >= MIN_NON_GROUND_COUNT and fit.inlier_ratio >= MIN_INLIER_RATIO


def get_min_observability(source: str, non_ground_count: int) -> float:
    return float(max(MIN_OBSERVABILITY[source], OBSERVABILITY_NOISE_SCALE / non_ground_count**0.5))


def is_distinct_pose(pose: Array, other: Array) -> bool:
    distance_m, angle_deg = compute_pose_error(pose, other)
    return distance_m > SAME_POSE_TOLERANCE[0] or angle_deg > SAME_POSE_TOLERANCE[1]
