"""The covariance of a registered pose.

Its variables are a pose offset: x, y and z of the sensor in metres, then a rotation vector in radians about the fixed
axes. This is the order of ROS's `PoseWithCovariance`.
"""

from typing import NamedTuple

import numpy as np
from scipy.spatial.transform import Rotation

from pointserve.cloud import Array
from pointserve.geometry.transforms import make_rigid_transform
from pointserve_placerec.registration.icp import PoseFit
from pointserve_placerec.registration.observability import WeakMotion

CHI_SQUARED_95 = 12.592  # the squared Mahalanobis distance that bounds 95% of a Gaussian in six dimensions
MIN_MODELLED_OBSERVABILITY = 0.015
MAX_OVERLAP_DEFICIT = 2.0
_NO_OFFSET = np.zeros(3)
_FROM_ICP_ORDER = np.eye(6, 7)[[3, 4, 5, 0, 1, 2]]


class NoiseModel(NamedTuple):
    """Standard deviations. `benchmarks/localisation.py` measures their coverage, and the factor that gives 95%."""

    hessian_gain: float  # on the inverse Hessian's
    floor: tuple[float, ...]  # the map's own errors, which no number of points averages out; metres and degrees
    weak_motion_m: float  # divided by the square of the motion's observability
    full_overlap: float  # below this inlier ratio, the gain and the floor grow with its inverse square


NOISE_MODELS = {
    "lidar": NoiseModel(0.2, (0.02, 0.02, 0.01, 0.03, 0.03, 0.08), 0.007, 0.7),
    "visual": NoiseModel(0.72, (0.144, 0.144, 0.024, 0.12, 0.12, 0.12), 0.018, 0.5),
}


def compute_covariance(fit: PoseFit, source: str, sensor_offset: Array = _NO_OFFSET) -> Array:
    """Return the covariance in the target's levelled axes, for a sensor at `sensor_offset` from the query's origin."""
    covariance = compute_constrained_covariance(fit, source, sensor_offset)
    for motion in fit.weak_motions:
        std_m = NOISE_MODELS[source].weak_motion_m / max(motion.observability, MIN_MODELLED_OBSERVABILITY) ** 2
        offset = make_lever_arm_jacobian(sensor_offset) @ get_motion_offset(motion) * std_m
        covariance += np.outer(offset, offset)
    return covariance


def compute_constrained_covariance(fit: PoseFit, source: str, sensor_offset: Array = _NO_OFFSET) -> Array:
    """Like `compute_covariance`, without the uncertainty along `fit.weak_motions`."""
    model, jacobian = NOISE_MODELS[source], make_lever_arm_jacobian(sensor_offset) @ _FROM_ICP_ORDER
    jacobian[:3, 6] = sensor_offset  # a visual query is scaled about its origin
    jacobian = jacobian[:, : len(fit.hessian)] * model.hessian_gain
    floor = np.array([*model.floor[:3], *np.radians(model.floor[3:])])
    covariance: Array = jacobian @ np.linalg.solve(fit.hessian, jacobian.T) + np.diag(floor**2)
    return covariance * min(max(model.full_overlap / max(fit.inlier_ratio, 1e-9), 1), MAX_OVERLAP_DEFICIT) ** 4


def get_motion_offset(motion: WeakMotion) -> Array:
    x, y, yaw = motion.direction
    return np.array([x, y, 0, 0, 0, yaw])


def make_diagonal_covariance(position_std_m: float, rotation_std_rad: float) -> Array:
    return np.diag([position_std_m**2] * 3 + [rotation_std_rad**2] * 3)


def make_lever_arm_jacobian(lever_arm: Array) -> Array:
    """Return the matrix from a pose's offset to that of a frame which is rigidly attached `lever_arm` away."""
    (x, y, z), jacobian = lever_arm, np.eye(6)
    jacobian[:3, 3:] = [[0, z, -y], [-z, 0, x], [y, -x, 0]]
    return jacobian


def rotate_covariance(covariance: Array, rotation: Array) -> Array:
    """Return `covariance` in the axes that the 3×3 `rotation` transforms to. The result is exactly symmetric."""
    matrix = np.zeros((6, 6))
    matrix[:3, :3] = matrix[3:, 3:] = rotation
    rotated = matrix @ covariance @ matrix.T
    symmetric: Array = (rotated + rotated.T) / 2
    return symmetric


def compute_pose_offset(pose: Array, reference: Array) -> Array:
    rotation = Rotation.from_matrix(pose[:3, :3] @ reference[:3, :3].T)
    return np.concatenate([pose[:3, 3] - reference[:3, 3], rotation.as_rotvec()])


def apply_pose_offset(pose: Array, offset: Array) -> Array:
    return make_rigid_transform(Rotation.from_rotvec(offset[3:]).as_matrix() @ pose[:3, :3], pose[:3, 3] + offset[:3])
