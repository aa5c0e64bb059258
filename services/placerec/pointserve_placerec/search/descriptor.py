"""A submap's descriptor, computed with its dominant wall direction along x. It has three parts.

The grid is the BEV image, at two bits per square metre. The spectrum is that image's lowest Fourier magnitudes, which
are invariant to translation and to a 180° rotation. The learnt vector is the aggregator's output.
"""

import numpy as np
import scipy.fft

from pointserve.cloud import Array
from pointserve_placerec.preprocessing.bev import BEV_CELL_M, rasterize_bev, rotate_xy

GRID_SIZE_M = 56  # the grid's diameter, in cells of 1 m
DESCRIPTOR_RADIUS_M = GRID_SIZE_M / 2
QUANTIZATION_STEP, ZERO_POINT = 0.22, 1  # the BEV value per grid level, and the level that means zero
SPECTRUM_SIZE, LEARNT_SIZE = 96, 32
YAW_BIN_COUNT = 120  # over 180°


def _compute_cell_ranges(cell_m: float) -> Array:
    axis = (np.arange(GRID_SIZE_M / cell_m) + 0.5) * cell_m - DESCRIPTOR_RADIUS_M
    ranges: Array = np.hypot(axis[:, None], axis)
    return ranges


# The flat indices of the grid's cells within their bounding square.
DISC_INDICES = np.flatnonzero(_compute_cell_ranges(1) < DESCRIPTOR_RADIUS_M)
DESCRIPTOR_DTYPE = np.dtype(
    [("grid", "u1", len(DISC_INDICES) // 4), ("vector", "i1", SPECTRUM_SIZE + LEARNT_SIZE), ("yaw", "<f4")]
)
_SPECTRUM_RANGE, _LEARNT_RANGE = (0, SPECTRUM_SIZE), (SPECTRUM_SIZE, SPECTRUM_SIZE + LEARNT_SIZE)
# By the `descriptor` option.
VECTOR_RANGES = {"spectrum": [_SPECTRUM_RANGE], "learnt": [_LEARNT_RANGE], "both": [_SPECTRUM_RANGE, _LEARNT_RANGE]}

_WINDOW = ((DESCRIPTOR_RADIUS_M - _compute_cell_ranges(BEV_CELL_M)) / 6).clip(0, 1).astype(np.float32)
_FREQUENCIES = np.geomspace(10, 100, 32)[:, None]  # cycles per 256 cells: wavelengths from 13 m to 1.3 m
# A wall's spectral energy lies along its normal.
_NORMAL_YAWS = (np.arange(YAW_BIN_COUNT) * np.pi / YAW_BIN_COUNT + np.pi / 2) % np.pi
_POLAR_INDICES = tuple(
    np.rint(_FREQUENCIES * projection(_NORMAL_YAWS)).astype(np.intp) for projection in (np.cos, np.sin)
)


def estimate_wall_yaws(non_ground: Array) -> Array:
    """Return the dominant wall directions in radians, from 0 to π, strongest first."""
    polar = np.abs(
        scipy.fft.rfft2(rasterize_bev(non_ground, DESCRIPTOR_RADIUS_M) * _WINDOW, (256, 256))[_POLAR_INDICES]
    )
    rings = polar.reshape(-1, 4, YAW_BIN_COUNT).mean(axis=1) + 1e-6
    energy = ((rings / rings.mean(axis=1, keepdims=True)) ** 2).sum(axis=0)
    energy = 2 * energy + np.roll(energy, 1) + np.roll(energy, -1)
    peaks = np.flatnonzero(
        energy >= energy[(np.arange(YAW_BIN_COUNT) + np.arange(-6, 7)[:, None]) % YAW_BIN_COUNT].max(axis=0)
    )
    yaws: Array = peaks[np.argsort(-energy[peaks])] * np.pi / YAW_BIN_COUNT
    return yaws


def compute_descriptor(non_ground: Array, wall_yaw: float, learnt: Array | None = None) -> Array:
    """Return one record of DESCRIPTOR_DTYPE. `learnt` is a unit vector, or None for zeros."""
    fine = rasterize_bev(rotate_xy(non_ground, -wall_yaw), DESCRIPTOR_RADIUS_M)
    coarse = (fine[::2, ::2] + fine[1::2, ::2] + fine[::2, 1::2] + fine[1::2, 1::2]).take(DISC_INDICES) / 4
    a, b, c, d = (np.rint(coarse / QUANTIZATION_STEP) + ZERO_POINT).clip(0, 3).astype(np.uint8).reshape(-1, 4).T
    magnitudes = (
        np.sqrt(np.abs(scipy.fft.rfft2(fine * _WINDOW, (128, 128))[[-3, -2, -1, 1, 2, 3], 1:17])).ravel() + 1e-6
    )
    vector = np.append(
        100 * (magnitudes / magnitudes.mean() - 1), np.zeros(LEARNT_SIZE) if learnt is None else 200 * learnt
    )
    return np.array((a | b << 2 | c << 4 | d << 6, np.rint(vector).clip(-127, 127), wall_yaw), DESCRIPTOR_DTYPE)
