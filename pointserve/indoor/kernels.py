"""Single passes over an indoor scan's points, each of which replaces several strided NumPy passes."""

import numba
import numpy as np

from pointserve.cloud import Array
from pointserve.runtime.jit import jit, jit_with_signatures, make_strided_array_type

_UPLOAD_TYPES = [make_strided_array_type(dtype, 2) for dtype in (numba.float32, numba.float64)]
_VECTOR, _MASK = numba.float64[::1], numba.boolean[::1]


def compute_inside_mask(xyz: Array, low: Array, high: Array) -> Array:
    """Return the mask of the points within the float64 bounds `low` and `high`, inclusive. NaN is outside."""
    is_inside = np.empty(len(xyz), bool)
    _fill_inside_mask(xyz, low, high, is_inside)
    return is_inside


def compute_masked_mean(xyz: Array, mask: Array) -> Array:
    """Return the float64 centroid of the points in `mask`."""
    return np.array(_compute_masked_mean(xyz, mask))


@jit_with_signatures(*((upload_type, _VECTOR, _VECTOR, _MASK) for upload_type in _UPLOAD_TYPES))
def _fill_inside_mask(xyz: Array, low: Array, high: Array, is_inside: Array) -> None:
    for i in range(len(xyz)):
        is_within_bounds = True
        for axis in range(3):
            is_within_bounds &= (xyz[i, axis] >= low[axis]) & (xyz[i, axis] <= high[axis])
        is_inside[i] = is_within_bounds


@jit_with_signatures(*((upload_type, _MASK) for upload_type in _UPLOAD_TYPES))
def _compute_masked_mean(xyz: Array, mask: Array) -> tuple[float, float, float]:
    x = y = z = count = 0.0
    for i in range(len(xyz)):
        if mask[i]:
            x, y, z, count = x + xyz[i, 0], y + xyz[i, 1], z + xyz[i, 2], count + 1
    return x / count, y / count, z / count


@jit
def find_nearest_to_origin(xyz: Array) -> int:
    nearest_index, min_squared_norm = 0, np.inf
    for i in range(len(xyz)):
        squared_norm = xyz[i, 0] ** 2 + xyz[i, 1] ** 2 + xyz[i, 2] ** 2
        if squared_norm < min_squared_norm:
            nearest_index, min_squared_norm = i, squared_norm
    return nearest_index
