"""Estimating an indoor scan's floor and up axis. A `patch` is a voxel-downsampled crop of the scan, in metres."""

from functools import partial

import numpy as np

from pointserve.cloud import Array
from pointserve.errors import InvalidInput
from pointserve.geometry.ground import GroundPlane, fit_ground_plane
from pointserve.geometry.transforms import TO_Z_UP, transform_points
from pointserve.geometry.voxel_grid import pillarize
from pointserve.indoor.kernels import compute_masked_mean
from pointserve.runtime.compute_pool import ComputePool
from pointserve.runtime.jit import jit

PILLAR_SIZE_M = 0.24
SLAB_CELL_SIZE_M = 0.1  # of the grid that detects an upper floor
MIN_PILLAR_COUNT = 12  # the floor of a small alcove
MAX_BARE_FLOOR_THICKNESS_M = 0.15  # a thinner scan is a floor with no objects
# Scanners write z up and phones y up; any other axis needs far stronger evidence.
AXIS_PRIORS = {"z": 1.0, "y": 0.7, "-y": 0.05, "-z": 0.05, "x": 0.05, "-x": 0.05}
MIN_LOG_ODDS, MIN_PROBABILITY = 2.0, 0.7  # that the selected axis must reach
COMPETING_LOG_ODDS_MARGIN = 1.4  # the lead at which a low-prior axis competes with the selected one
STRONG_LOG_ODDS = 4.0  # log odds above this count twice, so that a full room's floor overcomes any prior
OPPOSITE_AXES = {axis: axis[1:] if axis.startswith("-") else f"-{axis}" for axis in AXIS_PRIORS}
FURNITURE_HEIGHTS_M = 0.55, 1.1  # tables and the backs of seats; beams and lamps hang less far from a ceiling
FURNITURE_WEIGHT, FURNITURE_NOISE = 15.0, 0.2  # doors and windows alone change the log ratio by that much
MAX_LEVEL_TILT_DEG = 10.0  # above it, the file's z is no more likely to be up than another axis
LARGE_FLOOR_AREA_M2 = 5.0  # more than any alcove has


def fit_floor_plane(patch: Array, up: str) -> GroundPlane | None:
    return fit_ground_plane(_align_and_find_lowest(patch, up)[1])


def estimate_up_axis(patch: Array, pool: ComputePool) -> tuple[str, list[str]]:
    """Return the up axis and any warnings. Raises `InvalidInput` if there is no floor or the axis is ambiguous.

    Most scans have z up, so a level floor under z outweighs a weak competing axis other than y.
    """
    log_odds = dict(zip(AXIS_PRIORS, pool.map(partial(_compute_floor_log_odds, patch), [*AXIS_PRIORS]), strict=True))
    strongest_axis = max(log_odds, key=log_odds.__getitem__)
    # A ceiling resembles a floor, and is often less occluded.
    if log_odds[opposite_axis := OPPOSITE_AXES[strongest_axis]] > STRONG_LOG_ODDS:
        pair, log_ratio = (strongest_axis, opposite_axis), _compare_furniture(patch, strongest_axis)
        margin = FURNITURE_WEIGHT * max(abs(log_ratio) - FURNITURE_NOISE, 0)
        preferred_axis = pair[log_ratio < 0] if margin else max(pair, key=AXIS_PRIORS.__getitem__)
        other_axis = OPPOSITE_AXES[preferred_axis]
        log_odds[other_axis] = min(log_odds[other_axis], log_odds[preferred_axis] - margin)
    odds = {axis: prior * np.exp(log_odds[axis]) for axis, prior in AXIS_PRIORS.items()}
    best_axis, second_axis, *_ = sorted(odds, key=odds.__getitem__, reverse=True)
    if log_odds[best_axis] < MIN_LOG_ODDS:
        raise InvalidInput("cannot estimate the up axis: no floor plane was found; pass `up`, such as up=z")
    competing_axes = [axis for axis in AXIS_PRIORS if log_odds[axis] > log_odds[best_axis] + COMPETING_LOG_ODDS_MARGIN]
    # The wall of a high hall resembles the floor of a rotated room.
    if best_axis != "z" and log_odds["z"] > max(2 * STRONG_LOG_ODDS, log_odds[best_axis] - STRONG_LOG_ODDS):
        competing_axes.append("z")
    if odds[best_axis] < MIN_PROBABILITY * sum(odds.values()):
        competing_axes.append(second_axis)
    if competing_axes and (
        best_axis != "z" or not _can_keep_z(patch, {axis: log_odds[axis] for axis in competing_axes})
    ):
        raise InvalidInput(
            f"the up axis is ambiguous: either {best_axis} or {competing_axes[-1]} could be up; pass `up`"
        )
    if best_axis != "z":
        return best_axis, [f"the up axis was estimated as {best_axis} from the floor plane; `up` overrides this"]
    return best_axis, [
        f"z was taken as up, but it may be {axis}; pass `up` if you know it" for axis in competing_axes[:1]
    ]


def has_vertical_walls(xyz: Array, ground: GroundPlane) -> bool:
    """Return whether levelling `xyz` on `ground` concentrates its points in fewer pillars, as vertical walls do."""
    before, after = (
        np.square(pillarize(points, SLAB_CELL_SIZE_M).count_points()).sum()
        for points in (xyz, transform_points(xyz, ground.compute_levelling_rotation()))
    )
    return bool(after > 1.2 * before)


def _can_keep_z(patch: Array, competing_log_odds: dict[str, float]) -> bool:
    ground = fit_floor_plane(patch, "z")
    is_level = ground is not None and ground.tilt_deg < MAX_LEVEL_TILT_DEG
    return is_level and "y" not in competing_log_odds and max(competing_log_odds.values()) < 2 * STRONG_LOG_ODDS


def _compare_furniture(patch: Array, up: str) -> float:
    """Return the log ratio of the areas occupied at furniture height with `up` and with its opposite.

    Walls count in both.
    """
    pillar_counts = []
    for axis in (up, OPPOSITE_AXES[up]):
        xyz, lowest_points = _align_and_find_lowest(patch, axis)
        ground = fit_ground_plane(lowest_points, MIN_PILLAR_COUNT)
        heights = xyz @ ground.normal + ground.height if ground else xyz[:, 2] - xyz[:, 2].min()
        is_furniture = (heights > FURNITURE_HEIGHTS_M[0]) & (heights < FURNITURE_HEIGHTS_M[1])
        pillar_counts.append(len(pillarize(xyz[is_furniture], PILLAR_SIZE_M / 2)) + MIN_PILLAR_COUNT)
    return float(np.log(pillar_counts[0] / pillar_counts[1]))


def _align_and_find_lowest(patch: Array, up: str) -> tuple[Array, Array]:
    """Return `patch` rotated so that `up` is z, and the lowest point of each pillar."""
    centroid = compute_masked_mean(patch, np.ones(len(patch), bool))
    xyz = transform_points(patch, TO_Z_UP[up], centroid * (1 - np.abs(TO_Z_UP[up][2])))
    pillars = pillarize(xyz, PILLAR_SIZE_M)
    return xyz, _find_lowest_points(xyz, pillars.inverse_indices, len(pillars))


@jit
def _find_lowest_points(xyz: Array, pillar_indices: Array, pillar_count: int) -> Array:
    """Return each pillar's lowest point. Ties go to the last point."""
    lowest_points = np.full((pillar_count, 3), np.inf, np.float32)
    for row, pillar in enumerate(pillar_indices):
        if xyz[row, 2] <= lowest_points[pillar, 2]:
            for axis in range(3):
                lowest_points[pillar, axis] = xyz[row, axis]
    return lowest_points


def _compute_floor_log_odds(patch: Array, up: str) -> float:
    """Return the log odds that the lowest plane is a floor, and not a wall or a ceiling, or 0 if there is no plane.

    The weights are a logistic regression on crops of training rooms at least 1.5 m wide, some raised or given a
    ceiling.
    """
    xyz, lowest_points = _align_and_find_lowest(patch, up)
    if (ground := fit_ground_plane(lowest_points, MIN_PILLAR_COUNT)) is None:
        return 0.0
    heights = xyz @ ground.normal + ground.height
    floor_points = lowest_points[np.abs(lowest_points @ ground.normal + ground.height) < 0.1]
    bottom, top = np.percentile(heights, [0.5, 99.5])
    if top - bottom < MAX_BARE_FLOOR_THICKNESS_M:
        return 30.0

    def compute_fraction(low_m: float, high_m: float) -> float:
        return float(np.mean((heights > low_m) & (heights < high_m)))

    lower_fraction, upper_fraction = (
        compute_fraction(start * top, (start + 0.35) * top) + 50 / len(heights) for start in (0.08, 0.57)
    )
    area = len(floor_points) * PILLAR_SIZE_M**2
    length = np.ptp(floor_points[:, :2], axis=0).max() if len(floor_points) else 0
    terms = [
        # A floor is level, and below everything else.
        4.8 * ground.inlier_fraction - 0.12 * min(ground.tilt_deg, 10),
        # It is not a narrow strip.
        1.8 * np.log(area + 0.1) - 3.1 * np.log(min(length, 4) + 0.2) + np.log(max(area / LARGE_FLOOR_AREA_M2, 1)),
        # Furniture extends well above a floor, but stays close to a wall.
        12.5 * compute_fraction(0.35, 1) - 16 * compute_fraction(0.1, 0.3),
        # More points lie near the floor than at head height.
        2 * np.log(min(lower_fraction / upper_fraction, 2.5)),
        # The top of the scan is at a typical ceiling height.
        1.5 * min(top, 3.3) - np.clip(top - 3.3, 0, 1) + 3.4 * compute_fraction(top - 0.15, np.inf),
    ]
    log_odds = float(sum(terms) - 4.8)
    return log_odds + max(log_odds - STRONG_LOG_ODDS, 0)


def check_single_storey(aligned_patch: Array) -> None:
    """Reject a scan with a second floor, since the models use height above the floor as a feature.

    `aligned_patch` has its floor at z = 0.
    """
    heights = aligned_patch[:, 2]
    max_height = np.percentile(heights, 90) - 1.5  # a slab with few points above it is a ceiling
    if not len(candidate_heights := heights[(heights > 2) & (heights < max_height)]):
        return
    slab_height = (np.bincount((candidate_heights / SLAB_CELL_SIZE_M).astype(int)).argmax() + 0.5) * SLAB_CELL_SIZE_M
    slab_pillar_count, pillar_count = (
        len(pillarize(points, SLAB_CELL_SIZE_M))
        for points in (aligned_patch[np.abs(heights - slab_height) < SLAB_CELL_SIZE_M], aligned_patch)
    )
    if slab_pillar_count > 0.5 * pillar_count and slab_pillar_count * SLAB_CELL_SIZE_M**2 > LARGE_FLOOR_AREA_M2:
        raise InvalidInput(
            f"the scan has another floor {slab_height:.1f} m above the lowest; send one storey at a time"
        )
