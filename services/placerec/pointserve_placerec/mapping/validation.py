"""Choosing the pose convention under which neighbouring scans align. Raises ValueError if none does."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from pointserve.cloud import Array
from pointserve_placerec.mapping.conventions import Convention, list_conventions
from pointserve_placerec.mapping.measurement import ELEMENT_WEIGHTS, Measurements, measure_pairs, select_pairs
from pointserve_placerec.mapping.pairing import FROM_ONE, FROM_ZERO, list_pairings
from pointserve_placerec.mapping.parsers import W_FIRST, Trajectory
from pointserve_placerec.mapping.scan_alignment import PreparedScan, prepare_scan
from pointserve_placerec.preprocessing.ground import MATCH_RADIUS_M

NOISE_M = 0.03  # of the registration
MAX_ERROR_M, MAX_MEDIAN_ERROR_M = 2.5, 1.5  # for the default convention; above GNSS noise
MAX_INFERRED_ERROR_M = 0.5  # the median, for any other convention
MAX_SCALE_ERROR = 0.07
MIN_T_STATISTIC = 3.0


class ResolvedPoses(NamedTuple):
    poses: Array  # (file count, 4, 4); NaN for a file with no pose
    is_in_map_frame: bool  # whether the files' points are already transformed by their poses
    convention: Convention
    description: str  # of how the convention differs from the default; empty if it does not
    up: Array | None  # unit vector in the map, if the sampled scans agree on it


def resolve_poses(paths: Sequence[Path], trajectory: Trajectory, lidar_to_camera: Array | None) -> ResolvedPoses:
    """Return each scan's pose. `paths` are naturally sorted, and `lidar_to_camera` comes from calib.txt."""
    pairings = list_pairings(paths, len(next(iter(trajectory.layouts.values()))), trajectory.times)
    conventions = list(list_conventions(pairings, trajectory.layouts, lidar_to_camera))
    default, poses = conventions[0], conventions[0].compute_poses()
    pairs = select_pairs(poses)
    indices = sorted({index for pair in pairs for index in pair}) or np.flatnonzero(np.isfinite(poses[:, 0, 0]))[:1]
    scans = {int(index): scan for index in indices if (scan := prepare_scan(paths[index]))}
    if _is_w_first(conventions, scans):
        layouts = {W_FIRST: trajectory.layouts[W_FIRST]} | trajectory.layouts
        conventions = list(list_conventions(pairings, layouts, lidar_to_camera))
    map_convention, is_proven = _fit_scan_centres(conventions, scans)
    measured = None if is_proven else measure_pairs(pairs, scans, poses, paths)
    errors = np.zeros((len(conventions), 0))
    if measured:
        errors = np.array([measured.compute_errors(measured.predict_poses(convention)) for convention in conventions])
    if map_convention and (is_proven or (measured and _is_prealigned(measured, errors))):
        description = ", ".join(
            filter(None, ["scans already in the map frame", map_convention.format_differences(default)])
        )
        up = _compute_mean_direction([scan.up for scan in scans.values()])
        return ResolvedPoses(map_convention.compute_poses(), True, map_convention, description, up)
    index = _choose_convention(conventions, errors) if measured else 0
    chosen = conventions[_choose_pairing(index, conventions, errors, paths)]
    if measured:
        _check_alignment(chosen, measured, paths)
    poses = chosen.compute_poses()
    up = _compute_mean_direction([poses[index, :3, :3] @ scan.up for index, scan in scans.items()])
    return ResolvedPoses(poses, False, chosen, chosen.format_differences(default), up)


def _compute_mean_direction(directions: list[Array]) -> Array | None:
    """Return the unit mean of the finite unit vectors, or None if they disagree."""
    total = np.nansum(np.reshape(directions, (-1, 3)), axis=0)
    return total / length if (length := np.linalg.norm(total)) > 0.75 * len(directions) else None


def _is_w_first(conventions: list[Convention], scans: dict[int, PreparedScan]) -> bool:
    """Whether only w-first quaternions make the scans upright. Alignment cannot tell on a straight line along x."""
    default = conventions[0]
    swapped = next((convention for convention in conventions if convention.layout == W_FIRST), None)
    if not swapped or not scans:
        return False
    default_up, swapped_up = (
        np.mean(
            [convention.compute_poses(np.array([index]))[0, :3, :3] @ scan.up for index, scan in scans.items()], axis=0
        )
        for convention in (default, swapped)
    )
    return bool(swapped_up[2] > 0.95 and max(default_up[2], abs(default_up[1])) < 0.9)


def _fit_scan_centres(conventions: list[Convention], scans: dict[int, PreparedScan]) -> tuple[Convention | None, bool]:
    """Return the convention whose positions are at the scans' centres, if any, and whether that proves the frame."""
    if not scans:
        return None, False
    indices = np.array(list(scans))
    centres, ups = np.array([scan.centre for scan in scans.values()]), np.array([scan.up for scan in scans.values()])
    if not all(scan.is_rigid for scan in scans.values()):
        raise ValueError(
            "the scans' CRS has no fixed scale to metres; reproject the scans and the poses to a CRS such as UTM"
        )
    candidates = []
    for convention in conventions:
        if convention.extrinsics.is_calibrated and np.isfinite(poses := convention.compute_poses(indices)).all():
            distance_m = float(np.linalg.norm(poses[:, :3, 3] - centres, axis=1).mean())
            tilt = 1 - np.mean(np.sum(poses[:, :3, 2] * ups, axis=1))
            candidates.append((distance_m + 10 * tilt + 2 * convention.deviation_count, distance_m, convention))
    _, distance_m, best = min(candidates, key=lambda candidate: candidate[0])
    offsets_m = np.linalg.norm(centres, axis=1)
    if distance_m < MATCH_RADIUS_M / 2:
        return best, bool(offsets_m.max() > MATCH_RADIUS_M * 0.75 and distance_m < offsets_m.mean() / 2)
    if np.median(offsets_m) > 2 * MATCH_RADIUS_M:
        raise ValueError(
            f"the scans are centred {np.median(offsets_m):,.0f} m from their origin and {distance_m:,.0f} m from their "
            "poses, so they are in neither the sensor's frame nor the map's"
        )
    return None, False


def _is_prealigned(measured: Measurements, errors: Array) -> bool:
    """Whether the scans align with no transform, and better than under the default convention, `errors[0]`."""
    identity_error_m = np.median(measured.compute_errors(np.eye(4)))
    return bool(identity_error_m < min(0.2, np.median(errors[0]) / 3 - NOISE_M))


def _choose_convention(conventions: list[Convention], errors: Array) -> int:
    """Return the index with the least mean log error, after a penalty for each deviation from the default.

    `errors` is (convention count, pair count), with NaN where a convention leaves a scan with no pose.
    """
    pair_count, counts = errors.shape[1], np.isfinite(errors).sum(axis=1)
    costs = np.nansum(np.log(errors + NOISE_M), axis=1) / counts.clip(min=1)
    costs += (0.4 + 1.5 / pair_count) * np.array([convention.deviation_count for convention in conventions])
    costs[counts <= pair_count / 2] = np.inf
    index = int(np.argmin(costs))
    if not index or np.nanmedian(errors[index]) > MAX_INFERRED_ERROR_M:
        return 0
    best, default = conventions[index], conventions[0]
    poses = best.compute_poses()
    for candidate in (conventions[other] for other in np.flatnonzero(costs < costs[index] + 0.15)):
        if (
            candidate is not default
            and np.nanmax(np.abs(candidate.compute_poses() - poses) * ELEMENT_WEIGHTS) > MAX_ERROR_M
        ):
            raise ValueError(
                f"the scans do not align under their poses as given, and align equally well with "
                f"({best.format_differences(default)}) and with ({candidate.format_differences(default)}); "
                "give the LiDAR's pose in the map, in metres and in the files' order"
            )
    if not best.extrinsics.is_calibrated:
        raise ValueError(
            f"the scans align only with {best.format_differences(default)}, and calib.txt has no Tr for that; "
            "give the LiDAR's poses, or a calib.txt with `Tr:` and the 3×4 transform from the LiDAR to that frame"
        )
    return index


def _choose_pairing(index: int, conventions: list[Convention], errors: Array, paths: Sequence[Path]) -> int:
    """Return `index`, or that of a convention that differs only in its pairing and fits significantly better.

    At a steady speed an off-by-one pairing adds only centimetres to the errors, so a paired t-test decides.
    """
    chosen = conventions[index]
    candidates = {
        convention.pairing.description: other
        for other, convention in enumerate(conventions)
        if other != index and not convention._replace(pairing=chosen.pairing).format_differences(chosen)
    }
    statistics = {name: _compute_t_statistic(errors[index], errors[other]) for name, other in candidates.items()}
    if statistics and statistics[name := max(statistics, key=statistics.__getitem__)] > MIN_T_STATISTIC:
        return candidates[name]
    is_numbered_from_one = chosen.pairing.description == FROM_ZERO and chosen.pairing.rows[:2].tolist() == [1, 2]
    if is_numbered_from_one and statistics.get(FROM_ONE, -np.inf) > -MIN_T_STATISTIC:
        shifts = conventions[candidates[FROM_ONE]].compute_poses() - chosen.compute_poses()
        if np.abs(shifts * ELEMENT_WEIGHTS).max() > 0.1:
            raise ValueError(
                f"there are {len(paths):,} files, numbered from 1, and {len(chosen.matrices):,} poses, and the scans "
                f"do not show whether {paths[0].name} has the first pose or the second; give one pose for each file"
            )
    return index


def _compute_t_statistic(errors: Array, candidate_errors: Array) -> float:
    """Positive if `candidate_errors` are smaller. Zero if there are under 4 pairs, or if neither fits closely."""
    gains = np.log((errors + NOISE_M) / (candidate_errors + NOISE_M))
    gains = gains[np.isfinite(gains)]
    if len(gains) < 4 or min(np.nanmedian(errors), np.nanmedian(candidate_errors)) > 5 * NOISE_M:
        return 0
    return float(gains.mean() * len(gains) ** 0.5 / max(gains.std(ddof=1), 0.2))


def _check_alignment(convention: Convention, measured: Measurements, paths: Sequence[Path]) -> None:
    """Raise ValueError if the errors under `convention` are more than noise in the poses explains."""
    predicted_poses = measured.predict_poses(convention)
    errors = measured.compute_errors(predicted_poses)
    predicted_m, measured_m = (np.linalg.norm(poses[:, :3, 3], axis=1) for poses in (predicted_poses, measured.poses))
    scales = (predicted_m / measured_m.clip(min=1))[(measured_m > 1) & np.isfinite(errors)]
    if len(scales) >= 3 and abs((scale := np.median(scales)) - 1) > max(MAX_SCALE_ERROR, 2 * np.ptp(scales)):
        raise ValueError(
            f"the poses move {scale:.3g} times as far as the scans do; give positions in metres, "
            "and check that poses.txt belongs to these scans, with one line for each scan"
        )
    if np.mean(errors > MAX_ERROR_M) > 0.25 or np.nanmedian(errors) > MAX_MEDIAN_ERROR_M:
        worst = int(np.nanargmax(errors))
        raise ValueError(
            f"{np.sum(errors > MAX_MEDIAN_ERROR_M)} of {len(errors)} sampled pairs of scans do not align under their "
            f"poses: {paths[measured.sources[worst]].name} is {errors[worst]:,.1f} m from where it fits "
            f"{paths[measured.targets[worst]].name}. No other pairing, quaternion order, matrix order, unit or "
            "inversion fits; check that poses.txt matches these scans and their order"
        )
