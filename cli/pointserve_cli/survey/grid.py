"""The grid of square tiles that all files of a group share."""

from dataclasses import dataclass, replace

import numba
import numpy as np

from pointserve.cloud import Array
from pointserve.runtime.jit import jit, jit_with_signatures, make_strided_array_type

MAX_TILE_INDEX = 1 << 29  # so that a zone's two indices pack into one key
_ROW_STRIDE = 1 << 32
_POINTS = make_strided_array_type(numba.float64, 2)


@dataclass(frozen=True)
class TileGrid:
    """A tile is its core, a square of the grid, plus a margin. Every point is in exactly one core.

    The tiles' borders divide the plane into zones, whose points are in the same tiles. A tile consists of 3 x 3 zones.
    """

    transform: Array  # 3×3, from the files' coordinates to metres with z up
    origin_m: Array  # of the tile (0, 0)
    side_m: float
    margin_m: float  # at most half of `side_m`

    def halve_side(self) -> "TileGrid":
        return replace(self, side_m=self.side_m / 2)

    def project_axis(self, xyz: Array, axis: int) -> Array:
        """Return metres from the origin. Unlike a BLAS product, the result never depends on a point's position."""
        terms = (xyz[:, column] * weight for column, weight in enumerate(self.transform[axis]) if weight)
        return np.asarray(sum(terms) - (self.origin_m[axis] if axis < 2 else 0))

    def find_cores(self, xyz: Array) -> Array:
        """Return the key of the tile whose core holds each point."""
        return _find_cores(xyz, self._get_projection(), self.side_m)

    def find_zones(self, xyz: Array) -> Array:
        """Return the key of the zone that holds each point."""
        return _find_zones(xyz, self._get_projection(), self.side_m, self.margin_m)

    def get_bounds(self, key: int) -> Array:
        """Return the (2, 2) bounds of a tile and its margin, in the frame of `transform`."""
        corner = self.origin_m + np.array(_unpack_key(key)) * self.side_m
        return np.array([corner - self.margin_m, corner + self.side_m + self.margin_m])

    def _get_projection(self) -> Array:
        return np.column_stack([self.transform[:2], self.origin_m]).astype(float, order="C")


def list_quadrants(key: int) -> list[int]:
    """Return the keys of the four tiles that replace the tile `key` after `TileGrid.halve_side`."""
    return [2 * key + row * _ROW_STRIDE + column for row in range(2) for column in range(2)]


def list_zones(key: int) -> list[int]:
    """Return the keys of the nine zones of the tile `key`."""
    return [2 * key + row * _ROW_STRIDE + column for row in (-1, 0, 1) for column in (-1, 0, 1)]


def _unpack_key(key: int) -> tuple[int, int]:
    row = (key + _ROW_STRIDE // 2) // _ROW_STRIDE
    return key - row * _ROW_STRIDE, row


@jit
def _project_point(xyz: Array, index: int, projection: Array) -> tuple[float, float]:
    x, y, z = xyz[index, 0], xyz[index, 1], xyz[index, 2]
    return (
        x * projection[0, 0] + y * projection[0, 1] + z * projection[0, 2] - projection[0, 3],
        x * projection[1, 0] + y * projection[1, 1] + z * projection[1, 2] - projection[1, 3],
    )


@jit
def _compute_tile_index(position_m: float, side_m: float) -> int:
    return int(min(max(np.floor(position_m / side_m), -MAX_TILE_INDEX), MAX_TILE_INDEX))


@jit_with_signatures((_POINTS, numba.float64[:, ::1], numba.float64))
def _find_cores(xyz: Array, projection: Array, side_m: float) -> Array:
    keys = np.empty(len(xyz), np.int64)
    for index in range(len(xyz)):
        x, y = _project_point(xyz, index, projection)
        keys[index] = _compute_tile_index(y, side_m) * _ROW_STRIDE + _compute_tile_index(x, side_m)
    return keys


@jit_with_signatures((_POINTS, numba.float64[:, ::1], numba.float64, numba.float64))
def _find_zones(xyz: Array, projection: Array, side_m: float, margin_m: float) -> Array:
    keys = np.empty(len(xyz), np.int64)
    for index in range(len(xyz)):
        x, y = _project_point(xyz, index, projection)
        left, right = _compute_tile_index(x - margin_m, side_m), _compute_tile_index(x + margin_m, side_m)
        bottom, top = _compute_tile_index(y - margin_m, side_m), _compute_tile_index(y + margin_m, side_m)
        keys[index] = (2 * bottom + (top > bottom)) * _ROW_STRIDE + 2 * left + (right > left)
    return keys
