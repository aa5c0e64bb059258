"""Test-time augmentation across frames: the network sees each frame at another yaw.

Its errors in consecutive frames are then less correlated, so fusion removes more of them.
"""

import numpy as np

from pointserve.cloud import Array
from pointserve.runtime.jit import jit

GOLDEN_ANGLE_RAD = np.pi * (3 - 5**0.5)  # any run of its multiples covers the circle evenly


def transform_to_view(points: Array, view_index: int, bounds: Array) -> Array:
    """Return a transformed copy of the (N, 4) `points`. Like them, it is strictly inside `bounds` (2, 3)."""
    yaw, transformed = GOLDEN_ANGLE_RAD * view_index, np.array(points, np.float32, order="C")
    _rotate_in_place(transformed, np.array([np.cos(yaw), np.sin(yaw), *bounds[:, :2].ravel()], np.float32))
    return transformed


@jit
def _rotate_in_place(points: Array, parameters: Array) -> None:
    """Corners that would leave the bounds are mirrored instead: in square bounds, into the area that is left empty."""
    cos, sin, min_x, min_y, max_x, max_y = parameters
    for i in range(len(points)):
        x, y = points[i, 0], points[i, 1]
        rotated_x, rotated_y = cos * x - sin * y, sin * x + cos * y
        if min_x < rotated_x < max_x and min_y < rotated_y < max_y:
            points[i, 0], points[i, 1] = rotated_x, rotated_y
        elif min_y < -y < max_y:
            points[i, 1] = -y
