"""Constant-velocity motion. A twist is a rotation vector, then a translation, both in the moving frame."""

import math

import numpy as np
from scipy.spatial.transform import Rotation

from pointserve.cloud import Array
from pointserve.geometry.transforms import make_rigid_transform
from pointserve.runtime.jit import jit

_IDENTITY = np.eye(3)


def convert_twist_to_transform(twist: Array) -> Array:
    """Return the 4×4 exponential of `twist`."""
    rotation, jacobian = _compute_rotation_and_jacobian(twist[:3])
    return make_rigid_transform(rotation, jacobian @ twist[3:])


def convert_transform_to_twist(transform: Array) -> Array:
    """Return the logarithm of the 4×4 `transform`."""
    rotation_vector = Rotation.from_matrix(transform[:3, :3]).as_rotvec()
    _, jacobian = _compute_rotation_and_jacobian(rotation_vector)
    return np.concatenate([rotation_vector, np.linalg.solve(jacobian, transform[:3, 3])])


def deskew_points(xyz: Array, point_times: Array, velocity: Array) -> Array:
    """Return `xyz` as float32 in the sensor's frame at time 0. `velocity` is a twist per second."""
    deskewed = np.array(xyz, np.float32, order="C")
    _deskew_in_place(deskewed, np.array(point_times, np.float32), np.array(velocity, np.float64))
    return deskewed


def _compute_rotation_and_jacobian(rotation_vector: Array) -> tuple[Array, Array]:
    x, y, z = rotation_vector.tolist()
    cross = np.array([[0, -z, y], [z, 0, -x], [-y, x, 0]])
    angle = max(math.hypot(x, y, z), 1e-4)
    sin, cos = math.sin(angle), math.cos(angle)
    first, second, third = sin / angle, (1 - cos) / angle**2, (angle - sin) / angle**3
    squared = cross @ cross
    return _IDENTITY + first * cross + second * squared, _IDENTITY + second * cross + third * squared


@jit
def _deskew_in_place(xyz: Array, point_times: Array, velocity: Array) -> None:
    """Apply the exponential's series to the third order: within 1 mm at 50 m, for a rotation of 8° in a sweep."""
    wx, wy, wz, vx, vy, vz = velocity
    for i in range(len(xyz)):
        time = point_times[i]
        if np.isfinite(time):
            x, y, z = xyz[i, 0], xyz[i, 1], xyz[i, 2]
            px, py, pz = np.float64(x), np.float64(y), np.float64(z)
            for step in (time / 3, time / 2, time / 1):
                px, py, pz = (
                    x + step * (wy * pz - wz * py + vx),
                    y + step * (wz * px - wx * pz + vy),
                    z + step * (wx * py - wy * px + vz),
                )
            xyz[i, 0], xyz[i, 1], xyz[i, 2] = px, py, pz
