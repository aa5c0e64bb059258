"""Yaw alignment of an object to its minimum-area bounding box, which makes the models invariant to heading."""

from typing import NamedTuple

import numpy as np

from pointserve.cloud import Array
from pointserve.geometry.transforms import (
    TO_Z_UP,
    compute_bounds,
    find_min_area_yaw,
    make_yaw_rotation,
    transform_points,
)
from pointserve.runtime.jit import jit
from pointserve_partseg.preprocessing.sampling import DENSE_POINT_COUNT

STRIP_COUNT = 512  # along x and along y; the two extreme points of every strip approximate the convex hull
MAX_ALIGNED_AREA_RATIO = 0.85  # a yaw alignment is applied only if it shrinks the footprint below this ratio


class Footprint(NamedTuple):
    """An object's horizontal extent, with z up."""

    xyz: Array  # a subset with the same gravity-aligned bounding box at every yaw
    centroid_xy: Array  # of all points
    yaw: float  # radians; the direction of the minimum-area box's long side


def compute_canonical_pose(xyz: Array, up: str = "z") -> Array:
    """Return the 3×4 transform that fits the minimum-area box in the unit ball, with z up and its long side on x."""
    footprint = _compute_footprint(xyz, up)
    rotation = make_yaw_rotation(-footprint.yaw)
    low, high = compute_bounds(transform_points(footprint.xyz, rotation))
    centre, half_extent = (low + high).astype(float) / 2, (high - low).astype(float) / 2
    # Resolve the 180° ambiguity: make the larger component of the centroid's offset positive.
    centroid_offset = rotation[:2, :2] @ footprint.centroid_xy - centre[:2]
    sign = np.array([1, 1, 1]) if centroid_offset[np.abs(centroid_offset).argmax()] >= 0 else np.array([-1, -1, 1])
    pose: Array = (
        np.column_stack([rotation @ TO_Z_UP[up], -centre]) * sign[:, None] / (np.linalg.norm(half_extent) or 1)
    )
    return pose


def compute_yaw_alignment(xyz: Array, up: str) -> Array:
    """Return the rotation to z up, with the smallest yaw that aligns a box-like object's sides with x and y."""
    footprint = _compute_footprint(xyz, up)
    rotation = make_yaw_rotation(np.pi / 4 - (footprint.yaw + np.pi / 4) % (np.pi / 2))
    input_area, aligned_area = (
        np.ptp(points[:, :2], axis=0).prod() for points in (footprint.xyz, transform_points(footprint.xyz, rotation))
    )
    return rotation @ TO_Z_UP[up] if aligned_area < MAX_ALIGNED_AREA_RATIO * input_area else TO_Z_UP[up]


def _compute_footprint(xyz: Array, up: str) -> Footprint:
    rotation, extreme_indices = TO_Z_UP[up], np.full(4 * STRIP_COUNT + 2, -1, np.int64)
    x, y, xx, xy, yy = np.array(_find_extreme_points(xyz, rotation.astype(np.float32), extreme_indices)) / len(xyz)
    points = transform_points(
        xyz[extreme_indices[extreme_indices >= 0]] if len(xyz) > DENSE_POINT_COUNT else xyz, rotation
    )
    covariance = np.array([[xx - x * x, xy - x * y], [xy - x * y, yy - y * y]])
    return Footprint(points, np.array([x, y]), find_min_area_yaw(points, covariance))


@jit
def _find_extreme_points(
    xyz: Array, rotation: Array, extreme_indices: Array
) -> tuple[float, float, float, float, float]:
    """Write to `extreme_indices` the two extreme points of every strip, then the highest and the lowest point.

    Returns the sums of x, y, x², xy and y² after `rotation`.
    """
    maxima = np.full(len(extreme_indices), -np.inf)
    (a, b, c), (d, e, f), (g, h, k) = rotation[0], rotation[1], rotation[2]
    sx = sy = xx = xy = yy = 0.0
    for i in range(len(xyz)):
        p, q, r = xyz[i, 0], xyz[i, 1], xyz[i, 2]
        x, y, z = a * p + b * q + c * r, d * p + e * q + f * r, g * p + h * q + k * r
        sx, sy, xx, xy, yy = sx + x, sy + y, xx + x * x, xy + x * y, yy + y * y
        x_slot = 4 * min(max(int((x + 1) * (STRIP_COUNT // 2)), 0), STRIP_COUNT - 1)
        y_slot = 4 * min(max(int((y + 1) * (STRIP_COUNT // 2)), 0), STRIP_COUNT - 1) + 2
        tie_break = 1e-9 * (x + y)  # so that the choice on a flat side is independent of point order
        for slot, projection in (
            (x_slot, y),
            (x_slot + 1, -y),
            (y_slot, x),
            (y_slot + 1, -x),
            (4 * STRIP_COUNT, z),
            (4 * STRIP_COUNT + 1, -z),
        ):
            if projection + tie_break > maxima[slot]:
                maxima[slot], extreme_indices[slot] = projection + tie_break, i
    return sx, sy, xx, xy, yy
