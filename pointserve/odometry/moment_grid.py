"""A voxel hash of point moments, from which the local surface at any position is fitted."""

import numpy as np

from pointserve.cloud import Array
from pointserve.geometry.voxel_grid import find_slot
from pointserve.runtime.jit import jit

# The columns of a surfel: a point on the surface, its unit normal, and the variance along that. All 0 if there is none.
NORMAL, VARIANCE, SURFEL_COLUMN_COUNT = slice(3, 6), 6, 7
MIN_SURFEL_POINT_COUNT = 5
MAX_THICKNESS_RATIO = 0.4  # of a plane's two smallest variances
MIN_PLANE_WIDTH = 0.2  # standard deviation, in voxels
MIN_LINE_WIDTH_M = 0.03  # standard deviation, perpendicular to the ray: one scan line has none
_MIN_TABLE_BITS = 15


class MomentGrid:
    """Each voxel holds its point count, and the sums of x, y, z, xx, xy, xz, yy, yz and zz."""

    def __init__(self, voxel_size: float) -> None:
        self.voxel_size, self.voxel_count, self._insertion_count = voxel_size, 0, 0
        self._keys, self._moments = np.empty(0, np.int64), np.empty((0, 11))  # the last column: the latest insertion
        self._retain_voxels(np.arange(0), 0)

    def insert_points(self, xyz: Array, pose: Array) -> None:
        """Add the finite, contiguous float32 `xyz`, transformed by `pose`."""
        self._insertion_count += 1
        start, pose = 0, np.array(pose, order="C")
        while True:
            arrays = self._slots, self._keys, self._moments
            start, self.voxel_count = _insert_points(
                xyz, start, pose, self.voxel_size, self._insertion_count, *arrays, self._table_bits, self.voxel_count
            )
            if start == len(xyz):
                return
            self._retain_voxels(np.arange(self.voxel_count), 2 * self.voxel_count)

    def evict_voxels(self, max_age: int) -> None:
        """Remove the voxels that none of the last `max_age` insertions reached."""
        indices = np.flatnonzero(self._moments[: self.voxel_count, 10] > self._insertion_count - max_age)
        self._retain_voxels(indices, len(indices))

    def compute_centroids(self) -> Array:
        moments = self._moments[: self.voxel_count]
        centroids: Array = (moments[:, 1:4] / moments[:, :1]).astype(np.float32)
        return centroids

    def fill_surfels(self, xyz: Array, pose: Array, surfels: Array) -> None:
        """Fill each empty row of `surfels` from the 2×2×2 voxels around its point, in the frame of `xyz`."""
        arrays = self._slots, self._keys, self._moments
        _fill_surfels(xyz, np.array(pose, order="C"), self.voxel_size, *arrays, self._table_bits, surfels)

    def _retain_voxels(self, indices: Array, min_capacity: int) -> None:
        self._table_bits = max((3 * min_capacity - 1).bit_length(), _MIN_TABLE_BITS)
        self._slots, self.voxel_count = np.full(1 << self._table_bits, -1, np.int32), len(indices)
        keys, moments = np.empty(len(self._slots) // 2, np.int64), np.empty((len(self._slots) // 2, 11))
        keys[: len(indices)], moments[: len(indices)] = self._keys[indices], self._moments.take(indices, axis=0)
        self._keys, self._moments = keys, moments
        _index_keys(self._slots, keys, self._table_bits, self.voxel_count)


@jit
def _pack_key(x: int, y: int, z: int) -> int:
    return (x & 0x1FFFFF) << 42 | (y & 0x1FFFFF) << 21 | z & 0x1FFFFF


@jit
def transform_point(pose: Array, xyz: Array, i: int) -> tuple[float, float, float]:
    return (
        pose[0, 0] * xyz[i, 0] + pose[0, 1] * xyz[i, 1] + pose[0, 2] * xyz[i, 2] + pose[0, 3],
        pose[1, 0] * xyz[i, 0] + pose[1, 1] * xyz[i, 1] + pose[1, 2] * xyz[i, 2] + pose[1, 3],
        pose[2, 0] * xyz[i, 0] + pose[2, 1] * xyz[i, 1] + pose[2, 2] * xyz[i, 2] + pose[2, 3],
    )


@jit
def _index_keys(slots: Array, keys: Array, table_bits: int, voxel_count: int) -> None:
    for voxel in range(voxel_count):
        slots[find_slot(slots, keys, keys[voxel], table_bits)] = voxel


@jit
def _insert_points(
    xyz: Array,
    start: int,
    pose: Array,
    voxel_size: float,
    insertion_index: int,
    slots: Array,
    keys: Array,
    moments: Array,
    table_bits: int,
    voxel_count: int,
) -> tuple[int, int]:
    """Return the index of the first point that does not fit, and the new voxel count."""
    scale = 1 / voxel_size
    for i in range(start, len(xyz)):
        x, y, z = transform_point(pose, xyz, i)
        key = _pack_key(int(np.floor(x * scale)), int(np.floor(y * scale)), int(np.floor(z * scale)))
        slot = find_slot(slots, keys, key, table_bits)
        if slots[slot] < 0:
            if voxel_count == len(keys):
                return i, voxel_count
            slots[slot], keys[voxel_count] = voxel_count, key
            for column in range(10):
                moments[voxel_count, column] = 0
            voxel_count += 1
        voxel, terms = slots[slot], (1.0, x, y, z, x * x, x * y, x * z, y * y, y * z, z * z)
        for column in range(10):
            moments[voxel, column] += terms[column]
        moments[voxel, 10] = insertion_index
    return len(xyz), voxel_count


type _Vector = tuple[float, float, float]
type _Symmetric = tuple[float, float, float, float, float, float]  # xx, xy, xz, yy, yz, zz


@jit
def _compute_eigenvalues(matrix: _Symmetric) -> _Vector:
    """Return them in ascending order, from the trigonometric solution of the characteristic cubic."""
    xx, xy, xz, yy, yz, zz = matrix
    mean = (xx + yy + zz) / 3
    xx, yy, zz = xx - mean, yy - mean, zz - mean
    radius = np.sqrt((xx * xx + yy * yy + zz * zz + 2 * (xy * xy + xz * xz + yz * yz)) / 6) + 1e-12
    determinant = xx * (yy * zz - yz * yz) - xy * (xy * zz - yz * xz) + xz * (xy * yz - yy * xz)
    cos = np.cos(np.arccos(min(max(determinant / (2 * radius**3), -1.0), 1.0)) / 3)
    sin = np.sqrt(3 * (1 - cos * cos))
    return mean - radius * (cos + sin), mean - radius * (cos - sin), mean + 2 * radius * cos


@jit
def _compute_eigenvector(matrix: _Symmetric, eigenvalue: float) -> _Vector:
    """Return the normalized longest column of the adjugate of `matrix - eigenvalue`."""
    xx, xy, xz, yy, yz, zz = matrix
    xx, yy, zz = xx - eigenvalue, yy - eigenvalue, zz - eigenvalue
    minor_x, minor_y, minor_z = yy * zz - yz * yz, xx * zz - xz * xz, xx * yy - xy * xy
    if minor_x >= max(minor_y, minor_z):
        x, y, z = minor_x, xz * yz - xy * zz, xy * yz - xz * yy
    elif minor_y >= minor_z:
        x, y, z = xz * yz - xy * zz, minor_y, xy * xz - xx * yz
    else:
        x, y, z = xy * yz - xz * yy, xy * xz - xx * yz, minor_z
    scale = 1 / np.sqrt(x * x + y * y + z * z + 1e-60)
    return x * scale, y * scale, z * scale


@jit
def _compute_variance(matrix: _Symmetric, x: float, y: float, z: float) -> float:
    xx, xy, xz, yy, yz, zz = matrix
    return xx * x * x + yy * y * y + zz * z * z + 2 * (xy * x * y + xz * x * z + yz * y * z)


@jit
def _fit_normal(covariance: _Symmetric, ray: _Vector, voxel_size: float) -> _Vector:
    """Return a plane's normal, the side of a pole or rail that faces the sensor, or else zeros."""
    smallest, middle, largest = _compute_eigenvalues(covariance)
    if middle > (MIN_PLANE_WIDTH * voxel_size) ** 2:
        if smallest < MAX_THICKNESS_RATIO * middle:
            return _compute_eigenvector(covariance, smallest)
    elif largest > 4 * middle > 4 * MIN_LINE_WIDTH_M**2:
        ax, ay, az = _compute_eigenvector(covariance, largest)
        x, y, z = ay * ray[2] - az * ray[1], az * ray[0] - ax * ray[2], ax * ray[1] - ay * ray[0]
        scale = 1 / np.sqrt(x * x + y * y + z * z + 1e-12)
        x, y, z = x * scale, y * scale, z * scale
        if _compute_variance(covariance, x, y, z) > MIN_LINE_WIDTH_M**2:
            if smallest < 0.1 * middle:
                return _compute_eigenvector(covariance, smallest)
            return y * az - z * ay, z * ax - x * az, x * ay - y * ax
    return 0.0, 0.0, 0.0


@jit
def _fill_surfels(
    xyz: Array,
    pose: Array,
    voxel_size: float,
    slots: Array,
    keys: Array,
    moments: Array,
    table_bits: int,
    surfels: Array,
) -> None:
    sums, scale = np.empty(10), 1 / voxel_size
    for i in range(len(xyz)):
        if surfels[i, VARIANCE] > 0:
            continue
        x, y, z = transform_point(pose, xyz, i)
        cx, cy, cz = int(np.floor(x * scale - 0.5)), int(np.floor(y * scale - 0.5)), int(np.floor(z * scale - 0.5))
        for column in range(10):
            sums[column] = 0
        for corner in range(8):
            key = _pack_key(cx + (corner >> 2), cy + (corner >> 1 & 1), cz + (corner & 1))
            voxel = slots[find_slot(slots, keys, key, table_bits)]
            if voxel >= 0:
                for column in range(10):
                    sums[column] += moments[voxel, column]
        if sums[0] < MIN_SURFEL_POINT_COUNT:
            continue
        weight = 1 / sums[0]
        x, y, z = sums[1] * weight, sums[2] * weight, sums[3] * weight
        covariance = (
            sums[4] * weight - x * x,
            sums[5] * weight - x * y,
            sums[6] * weight - x * z,
            sums[7] * weight - y * y,
            sums[8] * weight - y * z,
            sums[9] * weight - z * z,
        )
        x, y, z = x - pose[0, 3], y - pose[1, 3], z - pose[2, 3]
        nx, ny, nz = _fit_normal(covariance, (x, y, z), voxel_size)
        if nx * nx + ny * ny + nz * nz > 0.5:
            for axis in range(3):
                surfels[i, axis] = pose[0, axis] * x + pose[1, axis] * y + pose[2, axis] * z
                surfels[i, 3 + axis] = pose[0, axis] * nx + pose[1, axis] * ny + pose[2, axis] * nz
            surfels[i, VARIANCE] = max(_compute_variance(covariance, nx, ny, nz), 1e-8)
