"""Verifies a sender's pose: no nearby pose may fit the scan to the earlier frames clearly better."""

from itertools import product

import numpy as np

from pointserve.cloud import Array
from pointserve.geometry.transforms import make_rigid_transform, make_yaw_rotation
from pointserve.geometry.voxel_grid import pillarize, voxelize
from pointserve.odometry import RegistrationError
from pointserve_segmentation.temporal.fusion import VOXEL_SIZE_M, LabelFusion

MAX_CANDIDATE_COUNT = 12_000
MIN_SAMPLE_COUNT, MAX_SAMPLE_COUNT = 30, 800
PILLAR_SIZE_M, MIN_HEIGHT_M = 2.0, 0.5  # a sampled point is this far above the lowest one in its pillar
SAMPLE_SPACING_M = 0.5
MIN_OVERLAP = 0.15  # at a peak
MIN_RIDGE_OVERLAP = 0.4  # elsewhere, as in a corridor, which fits as well at other positions
MAX_NEIGHBOUR_RATIO = 0.85  # a pose is at a peak if each of its neighbours has at most this multiple of its overlap
MAX_ALTERNATIVE_RATIO = 1.15
SEARCH_RADIUS_VOXELS = 16
SEARCH_SAMPLE_STRIDE, SEARCH_RESULT_COUNT = 8, 16


def _make_offset(x: float = 0.0, y: float = 0.0, z: float = 0.0, yaw_deg: float = 0.0) -> Array:
    return make_rigid_transform(make_yaw_rotation(np.radians(yaw_deg)), np.array([x, y, z]))


# The identity, and then its neighbours.
_NEIGHBOURS = np.array(
    [
        _make_offset(),
        *(_make_offset(0.5 * np.cos(angle), 0.5 * np.sin(angle)) for angle in np.arange(8) * np.pi / 4),
        *(_make_offset(yaw_deg=yaw_deg) for yaw_deg in (-1.5, 1.5)),
    ]
)
# Smaller errors than these move few points to another voxel.
_ALTERNATIVES = np.array(
    [
        *(
            _make_offset(i * VOXEL_SIZE_M, j * VOXEL_SIZE_M)
            for i, j in product(range(-SEARCH_RADIUS_VOXELS, SEARCH_RADIUS_VOXELS + 1), repeat=2)
            if 2 <= np.hypot(i, j) <= SEARCH_RADIUS_VOXELS
        ),
        *(_make_offset(yaw_deg=yaw_deg) for yaw_deg in np.arange(-10, 10.1, 0.5) if abs(yaw_deg) >= 1),
    ]
)
_VERTICAL_ALTERNATIVES = np.array([_make_offset(z=z) for z in (-1.5, -1.0, -0.5, 0.5, 1.0, 1.5)])


def verify_pose(fusion: LabelFusion, xyz: Array, is_static: Array, pose: Array, timestamp: float) -> None:
    """Raise `RegistrationError` if the scan contradicts `pose`. `xyz` has z up, and `is_static` masks its scenery."""
    sample = _sample_structure(xyz, is_static)
    if len(sample) < MIN_SAMPLE_COUNT:
        raise RegistrationError("the scan has too few points above the ground to verify its pose")
    overlaps = fusion.measure_overlaps(sample, pose @ np.concatenate([_NEIGHBOURS, _VERTICAL_ALTERNATIVES]), timestamp)
    overlap, best_overlap = overlaps[0], overlaps.max()
    is_peak = overlaps[1 : len(_NEIGHBOURS)].max() <= MAX_NEIGHBOUR_RATIO * overlap
    if overlap < (MIN_OVERLAP if is_peak else MIN_RIDGE_OVERLAP):
        raise RegistrationError(_format_error(overlap))
    if not is_peak:
        poses, coarse_sample = pose @ _ALTERNATIVES, sample[::SEARCH_SAMPLE_STRIDE].copy()
        best_indices = np.argsort(fusion.measure_overlaps(coarse_sample, poses, timestamp))[-SEARCH_RESULT_COUNT:]
        best_overlap = max(best_overlap, fusion.measure_overlaps(sample, poses[best_indices], timestamp).max())
    if best_overlap > MAX_ALTERNATIVE_RATIO * overlap:
        raise RegistrationError(_format_error(overlap))


def _format_error(overlap: float) -> str:
    return (
        f"the scan contradicts its pose, at which only {overlap:.0%} of its structure overlaps the earlier frames; "
        "a pose must be from the cloud's frame to a fixed frame, in metres"
    )


def _sample_structure(xyz: Array, is_static: Array) -> Array:
    """Return evenly spaced points above the ground. The rings on the ground move with the sensor, so fit any pose."""
    indices = np.flatnonzero(is_static)
    if len(indices) > MAX_CANDIDATE_COUNT:  # a constant stride could select the same few beams
        indices = indices[np.random.default_rng(0).integers(len(indices), size=MAX_CANDIDATE_COUNT)]
    candidates = xyz.take(indices, axis=0)
    pillars = pillarize(candidates, PILLAR_SIZE_M)
    min_heights = np.full(len(pillars), np.inf, np.float32)
    np.minimum.at(min_heights, pillars.inverse_indices, candidates[:, 2])
    candidates = candidates.compress(candidates[:, 2] > min_heights[pillars.inverse_indices] + MIN_HEIGHT_M, axis=0)
    indices = voxelize(candidates, SAMPLE_SPACING_M).get_last_point_indices()
    return candidates.take(indices[:: len(indices) // MAX_SAMPLE_COUNT + 1], axis=0)
