"""Rigid 4×4 poses, always in float64, since map coordinates can be millions of metres."""

from collections.abc import Sequence

import numpy as np

from pointserve.cloud import Array

MAX_POSITION_M = 1e9


def parse_pose(values: Sequence[float]) -> Array:
    """Return a 4×4 pose from 12 or 16 row-major values, or from TUM's 8: time, position and quaternion.

    Raises ValueError if `values` are not a finite rigid transform.
    """
    numbers, pose = np.array(values, float), np.eye(4)
    if len(numbers) not in (8, 12, 16) or not np.isfinite(numbers).all():
        raise ValueError(f"a pose is 12 finite numbers (a row-major 3×4 matrix); got {len(numbers)} values")
    if len(numbers) == 8:
        if abs(np.linalg.norm(numbers[4:].clip(-2, 2)) - 1) > 0.01:
            raise ValueError("a pose of 8 numbers must end with a quaternion of unit length")
        pose[:3] = np.column_stack([convert_quaternion_to_matrix(*numbers[4:]), numbers[1:4]])
    else:
        pose.flat[: len(numbers)] = numbers
    rotation = pose[:3, :3].clip(-2, 2)
    if (
        np.abs(rotation @ rotation.T - np.eye(3)).max() > 0.02
        or np.linalg.det(rotation) < 0
        or pose[3].tolist() != [0, 0, 0, 1]
    ):
        raise ValueError("a pose must be a row-major rotation matrix with the position in its fourth column")
    if np.abs(pose).max() > MAX_POSITION_M:
        raise ValueError(f"a pose's position must be within {MAX_POSITION_M:.0e} m of the map's origin")
    return pose


def convert_quaternion_to_matrix(x: float, y: float, z: float, w: float) -> Array:
    """Return the 3×3 rotation of a quaternion, which need not be normalized."""
    skew = np.array([[0, -z, y], [z, 0, -x], [-y, x, 0]])
    rotation: Array = np.eye(3) + (w * skew + skew @ skew) * (2 / (x * x + y * y + z * z + w * w))
    return rotation


def compute_nearest_rotation(matrix: Array) -> Array:
    """Return the exact rotation that is nearest to the 3×3 `matrix`, which must be close to one."""
    left, _, right = np.linalg.svd(matrix)
    rotation: Array = left @ right
    return rotation


def invert_pose(pose: Array) -> Array:
    """Invert the rotation instead of transposing it: a rounded rotation's transpose is metres off at UTM scale."""
    inverse = np.eye(4)
    inverse[:3, :3] = np.linalg.inv(pose[:3, :3])
    inverse[:3, 3] = -inverse[:3, :3] @ pose[:3, 3]
    return inverse


def compute_pose_error(pose: Array, other: Array) -> tuple[float, float]:
    """Return the translation in metres and the rotation in degrees between two poses."""
    cosine = (np.sum(pose[:3, :3] * other[:3, :3]) - 1) / 2
    return float(np.linalg.norm(pose[:3, 3] - other[:3, 3])), float(np.degrees(np.arccos(np.clip(cosine, -1, 1))))
