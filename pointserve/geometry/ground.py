"""Fitting the ground plane under a sensor, by weighted RANSAC."""

from typing import NamedTuple

import numpy as np

from pointserve.cloud import Array
from pointserve.runtime.jit import jit

RANSAC_ITERATIONS = 160
INLIER_DISTANCE_M = 0.07  # on either side of the plane
LOWEST_POINT_BIAS_M = 0.03  # how far below the surface a cell's lowest return tends to fall
MAX_SQUARED_SLOPE = 1.0  # 45°
_SAMPLE_FRACTIONS = np.random.default_rng(0).random((RANSAC_ITERATIONS, 3))


class GroundPlane(NamedTuple):
    normal: Array  # unit length, pointing up
    height: float  # of the origin above the plane, in metres
    inlier_fraction: float  # of the lowest points, weighted by their proximity to the origin

    @property
    def tilt_deg(self) -> float:
        return float(np.degrees(np.arccos(min(self.normal[2], 1))))

    def compute_levelling_rotation(self) -> Array:
        """Return the smallest rotation that makes the normal vertical."""
        x, y, z = self.normal
        skew = np.array([[0, 0, -x], [0, 0, -y], [x, y, 0]])
        rotation: Array = np.eye(3) + skew + skew @ skew / (1 + z)
        return rotation


def fit_ground_plane(lowest_points: Array, min_point_count: int = 40) -> GroundPlane | None:
    """Fit a plane to `lowest_points`, the (N, 3) lowest point of each pillar around the origin.

    Returns None for fewer than `min_point_count` points, or an inlier fraction of at most 0.2.
    """
    if len(lowest_points) < min_point_count:
        return None
    x, y, z = np.ascontiguousarray(lowest_points.T, np.float32)
    slope_x, slope_y, intercept, inlier_fraction = _fit_plane_ransac(x, y, z, _SAMPLE_FRACTIONS)
    if not inlier_fraction > 0.2:
        return None
    norm = float(np.sqrt(slope_x**2 + slope_y**2 + 1))
    return GroundPlane(
        np.array([-slope_x, -slope_y, 1]) / norm, -intercept / norm - LOWEST_POINT_BIAS_M, inlier_fraction
    )


@jit
def _fit_plane_ransac(x: Array, y: Array, z: Array, sample_fractions: Array) -> tuple[float, float, float, float]:
    """Return a, b and c of the plane z = ax + by + c, refined by least squares, and its weighted inlier fraction."""
    weights = np.empty(len(x), np.int32)
    for i in range(len(x)):  # near points weigh more, since embankments and ditches are further out
        weights[i] = 1e5 / (25 + x[i] * x[i] + y[i] * y[i])
    best_plane, best_score = (0.0, 0.0, 0.0), 0
    for fractions in sample_fractions:
        sample_moments = np.zeros(10)
        for fraction in fractions:
            i = int(fraction * len(x))
            _accumulate_moments(sample_moments, x[i], y[i], z[i], 1.0)
        a, b, c = _solve_plane(sample_moments)
        if a * a + b * b < MAX_SQUARED_SLOPE:
            slope_x, slope_y, intercept, score = np.float32(a), np.float32(b), np.float32(c), 0
            for i in range(len(x)):
                score += weights[i] * (
                    abs(slope_x * x[i] + slope_y * y[i] + intercept - z[i]) < np.float32(INLIER_DISTANCE_M)
                )
            if score > best_score:
                best_plane, best_score = (a, b, c), score
    for _ in range(8 if best_score else 0):
        inlier_moments = np.zeros(10)
        for i in range(len(x)):
            if abs(best_plane[0] * x[i] + best_plane[1] * y[i] + best_plane[2] - z[i]) < INLIER_DISTANCE_M:
                _accumulate_moments(inlier_moments, x[i], y[i], z[i], float(weights[i]))
        best_plane, best_score = _solve_plane(inlier_moments), int(inlier_moments[0])
    inlier_fraction = best_score / weights.sum() if np.isfinite(best_plane[2]) else 0.0
    return best_plane[0], best_plane[1], best_plane[2], inlier_fraction


@jit
def _accumulate_moments(moments: Array, x: float, y: float, z: float, weight: float) -> None:
    for i, term in enumerate(
        (1.0, 1.0 * x, 1.0 * y, 1.0 * z, 1.0 * x * x, 1.0 * x * y, 1.0 * y * y, 1.0 * x * z, 1.0 * y * z)
    ):
        moments[i] += weight * term


@jit
def _solve_plane(moments: Array) -> tuple[float, float, float]:
    """Return the least-squares a, b and c of z = ax + by + c."""
    x, y, z = moments[1] / moments[0], moments[2] / moments[0], moments[3] / moments[0]
    xx, xy, yy = moments[4] / moments[0] - x * x, moments[5] / moments[0] - x * y, moments[6] / moments[0] - y * y
    xz, yz = moments[7] / moments[0] - x * z, moments[8] / moments[0] - y * z
    a, b = (xz * yy - yz * xy) / (xx * yy - xy * xy), (yz * xx - xz * xy) / (xx * yy - xy * xy)
    return a, b, z - a * x - b * y
