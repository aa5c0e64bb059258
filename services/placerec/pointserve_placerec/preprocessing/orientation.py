"""Estimating the up direction of a scan from a tilted or inverted sensor."""

import numpy as np

from pointserve.cloud import Array
from pointserve.geometry.ground import GroundPlane
from pointserve.geometry.transforms import TO_Z_UP, transform_points
from pointserve_placerec.preprocessing.ground import MATCH_RADIUS_M, MIN_GROUND_SUPPORT, find_ground

MAX_UPRIGHT_TILT_DEG = 12  # `align_to_ground` corrects tilts up to this
OFF_PLANE_M = 0.5
MIN_ABOVE_TO_BELOW_RATIO = ORIGIN_WEIGHT = 3
MAX_THICKNESS_RATIO = 0.6  # extent along the ground normal, divided by the shorter in-plane extent
FLAT_THICKNESS_RATIO = 0.25  # below this, a plane with few inliers is also accepted


def estimate_up_direction(sample: Array) -> Array | None:
    """Return the unit ground normal of `sample`, which is in metres. None if it is near +z or is ambiguous."""
    sample = sample[np.einsum("ij,ij->i", sample, sample) < MATCH_RADIUS_M**2].astype(np.float32)
    ground = find_ground(sample)
    if len(sample) < 100 or (
        ground and ground.tilt_deg < MAX_UPRIGHT_TILT_DEG and _is_plane_below_points(sample, ground, 1)
    ):
        return None
    axes = np.linalg.eigh(np.cov(sample.T))[1].T[::-1]  # the last has the least variance
    extents = np.ptp(np.percentile(sample @ axes.T, [5, 95], axis=0), axis=0)
    if extents[2] > MAX_THICKNESS_RATIO * extents[1]:
        return None
    min_support = MIN_GROUND_SUPPORT if extents[2] > FLAT_THICKNESS_RATIO * extents[1] else 0
    for basis in (axes, -axes):
        points = transform_points(sample, basis)
        ground = find_ground(points)
        if (
            ground
            and ground.inlier_fraction > min_support
            and _is_plane_below_points(points, ground, MIN_ABOVE_TO_BELOW_RATIO)
        ):
            normal: Array = ground.normal @ basis
            return normal if normal[2] < np.cos(np.radians(MAX_UPRIGHT_TILT_DEG)) else None
    return None


def _is_plane_below_points(points: Array, ground: GroundPlane, min_ratio: float) -> bool:
    """Test for `min_ratio` times as many points above the plane as below it; fewer if the origin is above it."""
    heights = points @ ground.normal + ground.height
    weight = ORIGIN_WEIGHT if ground.height > OFF_PLANE_M else 1
    return bool(weight * np.sum(heights > OFF_PLANE_M) >= min_ratio * np.sum(heights < -OFF_PLANE_M))


def find_nearest_axis(direction: Array) -> str:
    return max(TO_Z_UP, key=lambda axis: float(TO_Z_UP[axis][2] @ direction))


def compute_levelling(direction: Array, axis: str) -> Array:
    """Return the rotation that takes `direction` to +z: `axis` to +z, then the smallest further rotation."""
    rotation: Array = GroundPlane(TO_Z_UP[axis] @ direction, 0, 0).compute_levelling_rotation() @ TO_Z_UP[axis]
    return rotation
