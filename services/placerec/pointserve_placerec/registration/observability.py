"""How well a scene constrains a pose: the drop in the inlier ratio when the registered query is displaced.

The Hessian alone cannot tell, since the nearest neighbours on a plain wall also resist a motion along it.
"""

from typing import NamedTuple

import numpy as np

from pointserve.cloud import Array
from pointserve.geometry.transforms import make_rigid_transform, make_yaw_rotation, transform_points
from pointserve_placerec.registration.pillars import PillarGrid

PERTURBATION_M = 2.5
MIN_OBSERVABLE_DROP = 0.2
MIN_INLIER_RATIO = 0.4  # below it, the query is not registered at all
_TRANSLATIONS = np.array([make_yaw_rotation(i * np.pi / 4)[0] * PERTURBATION_M for i in range(8)], np.float32)
_PLANAR_BLOCK = np.ix_([3, 4, 2], [3, 4, 2])  # x, y and yaw in ICP's Hessian


class WeakMotion(NamedTuple):
    """A planar motion that a scene may not constrain: along a corridor, around a bend, or a turn in a round room."""

    direction: Array  # x, y and yaw about the query's origin, scaled to displace the points by 1 m RMS
    observability: float  # the smaller drop in the inlier ratio under PERTURBATION_M of it, in either sense


def compute_translated_inlier_ratios(non_ground: Array, grid: PillarGrid) -> list[float]:
    """Return the inlier ratio after a translation of PERTURBATION_M in each of eight horizontal directions."""
    return [grid.compute_inlier_ratio(non_ground + translation) for translation in _TRANSLATIONS]


def find_weak_motions(
    non_ground: Array, grid: PillarGrid, origin: Array, hessian: Array, inlier_ratio: float
) -> list[WeakMotion]:
    """Return the motions that `hessian` constrains least, weakest first, up to the first one that is observable.

    `non_ground` and `origin` are the registered query's, in the frame of `grid`. Low overlap gives no motions.
    """
    if inlier_ratio < MIN_INLIER_RATIO:
        return []
    offsets, count = non_ground[:, :2] - origin[:2], max(len(non_ground), 1)
    (x, y), mean_square = np.ones(len(offsets)) @ offsets / count, np.vdot(offsets, offsets) / count
    # The mean squared displacement of the points, as a quadratic form of the motion.
    metric = np.array([[1, 0, -y], [0, 1, x], [-y, x, mean_square + 1]])
    whitening = np.linalg.inv(np.linalg.cholesky(metric))
    motions = []
    for direction in np.linalg.eigh(whitening @ hessian[_PLANAR_BLOCK] @ whitening.T)[1].T @ whitening:
        transforms = (_integrate_motion(sign * PERTURBATION_M * direction, origin) for sign in (1, -1))
        ratios = (grid.compute_inlier_ratio(transform_points(non_ground, matrix, origin)) for matrix in transforms)
        motions.append(WeakMotion(direction, inlier_ratio - max(ratios)))
        if motions[-1].observability >= MIN_OBSERVABLE_DROP:
            break
    return motions


def _integrate_motion(motion: Array, origin: Array) -> Array:
    """Return the transform of offsets from `origin` that follows `motion` along its arc."""
    chord = make_yaw_rotation(motion[2] / 2)[:, :2] @ motion[:2] * np.sinc(motion[2] / (2 * np.pi))
    return make_rigid_transform(make_yaw_rotation(motion[2]), origin + chord)
