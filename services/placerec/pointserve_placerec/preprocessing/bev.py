"""Bird's-eye-view (BEV) images of the non-ground points, and their keypoints."""

import math

import numpy as np

from pointserve.cloud import Array
from pointserve.runtime.jit import jit, popcount

BEV_CELL_M = 0.5


def _make_gaussian_kernel(half_width: int, sigma_m: float) -> Array:
    kernel: Array = np.exp(-0.5 * (np.arange(-half_width, half_width + 1) * BEV_CELL_M / sigma_m) ** 2).astype(
        np.float32
    )
    return kernel


_SPLAT_KERNEL = _make_gaussian_kernel(2, 0.5)
_BLUR_KERNEL = _make_gaussian_kernel(8, 2.0) / _make_gaussian_kernel(8, 2.0).sum()
_PILLAR_WEIGHTS = ((np.arange(65) / 2) ** 0.3).astype(np.float32)  # indexed by a pillar's occupied voxel count


def rotate_xy(points: Array, angle: float) -> Array:
    """Return a float32 copy of `points` rotated about z by `angle` radians. Other columns are unchanged."""
    out, cos, sin = points.astype(np.float32), math.cos(angle), math.sin(angle)
    out[:, 0], out[:, 1] = cos * points[:, 0] - sin * points[:, 1], sin * points[:, 0] + cos * points[:, 1]
    return out


def rasterize_bev(xyz: Array, radius_m: float) -> Array:
    """Return a square BEV image of half-width `radius_m`: Gaussian-splatted occupancy minus its local mean.

    The high-pass filter gives walls and poles a high response, and dense vegetation a low one.
    """
    splatted = _splat_pillars(xyz, round(2 * radius_m / BEV_CELL_M), _SPLAT_KERNEL, _PILLAR_WEIGHTS)
    contrast: Array = splatted - _blur_and_transpose(_blur_and_transpose(splatted, _BLUR_KERNEL), _BLUR_KERNEL)
    return contrast


def extract_keypoints(xyz: Array, radius_m: float, spacing_m: float, max_count: int) -> tuple[Array, Array]:
    """Return the (N, 2) positions with the highest BEV response, one per `spacing_m` cell, and their responses."""
    xy = _downsample_xy(xyz, radius_m, spacing_m)
    cells = ((xy + radius_m) / BEV_CELL_M).astype(np.intp)
    weights = rasterize_bev(xyz, radius_m)[cells[:, 0], cells[:, 1]]
    indices = np.sort(np.argsort(-weights)[:max_count])
    return xy[indices], weights[indices]


@jit
def _downsample_xy(xy: Array, radius_m: float, spacing_m: float) -> Array:
    """Return the mean (x, y) of each occupied `spacing_m` cell within `radius_m`."""
    grid_size = int(2 * radius_m / spacing_m) + 1
    sums = np.zeros((grid_size * grid_size, 3), np.float32)
    for i in range(len(xy)):
        if xy[i, 0] ** 2 + xy[i, 1] ** 2 < (radius_m - 0.01) ** 2:
            cell = int((xy[i, 0] + radius_m) / spacing_m) * grid_size + int((xy[i, 1] + radius_m) / spacing_m)
            sums[cell, 0] += xy[i, 0]
            sums[cell, 1] += xy[i, 1]
            sums[cell, 2] += 1
    means, count = np.empty((len(xy), 2), np.float32), 0
    for x, y, point_count in sums:
        if point_count:
            means[count, 0], means[count, 1] = x / point_count, y / point_count
            count += 1
    return means[:count]


@jit
def _splat_pillars(xyz: Array, grid_size: int, kernel: Array, pillar_weights: Array) -> Array:
    """Return the per-cell maximum of the occupied pillars' weighted Gaussian kernels."""
    occupancy_bits = np.zeros((grid_size, grid_size), np.uint64)  # one bit per occupied height bin
    for i in range(len(xyz)):
        a = int(np.floor(xyz[i, 0] / BEV_CELL_M + grid_size / 2))
        b = int(np.floor(xyz[i, 1] / BEV_CELL_M + grid_size / 2))
        if 0 <= a < grid_size and 0 <= b < grid_size:
            occupancy_bits[a, b] |= np.uint64(1) << np.uint64(int(np.floor(xyz[i, 2] / BEV_CELL_M)) & 63)
    half_width = len(kernel) // 2
    splatted = np.zeros((grid_size + 2 * half_width, grid_size + 2 * half_width), np.float32)
    for a in range(grid_size):
        for b in range(grid_size):
            if occupancy_bits[a, b]:
                peak = pillar_weights[popcount(occupancy_bits[a, b])]
                for c in range(len(kernel)):
                    for d in range(len(kernel)):
                        splatted[a + c, b + d] = max(splatted[a + c, b + d], peak * kernel[c] * kernel[d])
    return splatted[half_width:-half_width, half_width:-half_width].copy()


@jit
def _blur_and_transpose(image: Array, kernel: Array) -> Array:
    """Convolve `image` along axis 0 and transpose it. Two calls make a separable 2D blur."""
    out, half_width = np.zeros_like(image), len(kernel) // 2
    for a in range(len(image)):
        for c in range(max(a - half_width, 0), min(a + half_width + 1, len(image))):
            weight = kernel[c - a + half_width]
            for b in range(image.shape[1]):
                out[a, b] += weight * image[c, b]
    return out.T.copy()
