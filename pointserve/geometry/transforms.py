"""Units, up axes and rigid transforms."""

import numba
import numpy as np

from pointserve.cloud import Array
from pointserve.errors import InvalidInput
from pointserve.geometry.convex_hull import compute_convex_hull
from pointserve.runtime.jit import jit_with_signatures, make_strided_array_type

METRES_PER_UNIT = {"m": 1.0, "cm": 0.01, "mm": 0.001, "ft": 0.3048}
# The rotation that makes each axis point along z.
TO_Z_UP = {
    name: np.array(rotation, float)
    for name, rotation in {
        "z": [[1, 0, 0], [0, 1, 0], [0, 0, 1]],
        "-z": [[1, 0, 0], [0, -1, 0], [0, 0, -1]],
        "y": [[1, 0, 0], [0, 0, -1], [0, 1, 0]],
        "-y": [[1, 0, 0], [0, 0, 1], [0, -1, 0]],
        "x": [[0, 0, -1], [0, 1, 0], [1, 0, 0]],
        "-x": [[0, 0, 1], [0, 1, 0], [-1, 0, 0]],
    }.items()
}
_ORIGIN = np.zeros(3)


def make_yaw_rotation(yaw_rad: float) -> Array:
    cos, sin = np.cos(yaw_rad), np.sin(yaw_rad)
    return np.array([[cos, -sin, 0], [sin, cos, 0], [0, 0, 1]])


def make_rigid_transform(rotation: Array, translation: Array = _ORIGIN) -> Array:
    """Return the 4×4 homogeneous matrix."""
    matrix = np.eye(4)
    matrix[:3, :3], matrix[:3, 3] = rotation, np.ravel(translation)
    return matrix


def transform_points(xyz: Array, matrix: Array, origin: Array = _ORIGIN) -> Array:
    """Return `matrix @ (point - origin)` as float32. `matrix` is 3×3, 3×4 or 4×4.

    The arithmetic is float64, so georeferenced coordinates keep their precision.
    """
    affine, transformed = np.zeros((3, 4)), np.empty((len(xyz), 3), np.float32)
    affine[:, : matrix.shape[1]] = matrix[:3]
    _apply_transform(xyz, affine, np.array(origin, np.float64), transformed)
    return transformed


def compute_finite_mask(xyz: Array) -> Array:
    """Return the mask of the finite rows of `xyz`. Raises `InvalidInput` if there are none."""
    if not len(xyz):
        raise InvalidInput("the cloud is empty: it has 0 points")
    is_finite: Array = np.isfinite(xyz[:, 0]) & np.isfinite(xyz[:, 1]) & np.isfinite(xyz[:, 2])
    if not is_finite.any():
        raise InvalidInput(f"none of the {len(xyz):,} points is valid: all are NaN or infinite")
    return is_finite


def compute_bounds(xyz: Array) -> tuple[Array, Array]:
    """Return each column's minimum and maximum. NumPy's reduction over axis 0 is several times slower."""
    return np.array([column.min() for column in xyz.T]), np.array([column.max() for column in xyz.T])


def find_min_area_yaw(xyz: Array, covariance: Array | None = None) -> float:
    """Return the yaw, in radians, of the long side of the minimum-area rectangle around `xyz` in x and y.

    Pass `covariance`, of x and y, if `xyz` is only the convex hull of an object.
    """
    if covariance is None:
        offsets = np.array(xyz[:, :2].T, float, order="C")
        offsets -= offsets.mean(axis=1, keepdims=True)
        covariance = np.einsum("in,jn->ij", offsets, offsets) / len(xyz)
    corners = compute_convex_hull(xyz[:, :2])
    corners = corners[:: -(-len(corners) // 512)]
    edges = np.roll(corners, -1, axis=0) - corners
    angles = np.arctan2(edges[:, 1], edges[:, 0])
    angles = np.concatenate([angles, angles + np.pi / 2])
    directions = np.array([np.cos(angles), np.sin(angles)])
    lengths = np.ptp(corners @ directions, axis=0)
    widths = np.roll(lengths, len(corners))
    # A symmetric hull has several such rectangles. The covariance breaks the tie, instead of rounding error.
    tie_breaker = lengths * (lengths - widths) + np.sum(directions * (covariance @ directions), axis=0)
    return float(angles[np.argmin(lengths * widths + 1e-3 * ((lengths + widths) ** 2 - tie_breaker))])


@jit_with_signatures(
    *(
        (make_strided_array_type(dtype, 2), numba.float64[:, ::1], numba.float64[::1], numba.float32[:, ::1])
        for dtype in (numba.float32, numba.float64)
    )
)
def _apply_transform(xyz: Array, matrix: Array, origin: Array, out: Array) -> None:
    for i in range(len(xyz)):
        x, y, z = xyz[i, 0] - origin[0], xyz[i, 1] - origin[1], xyz[i, 2] - origin[2]
        for row in range(3):
            out[i, row] = matrix[row, 0] * x + matrix[row, 1] * y + matrix[row, 2] * z + matrix[row, 3]
