"""Estimating the direction of a room's walls."""

import numpy as np

from pointserve.cloud import Array
from pointserve.runtime.jit import jit

BIN_WIDTH_M = 0.05
BIN_COUNT = 1024  # positions wrap around at 51 m, which is wider than a patch


def estimate_wall_yaw(xyz: Array) -> float:
    """Return the angle about z, in radians, at which the projections of `xyz` onto both axes are most concentrated.

    Every point counts and the scores are integers, so neither the point order nor the CPU's sort affects the result.
    """
    x, y = np.ascontiguousarray(xyz[:, :2].T / BIN_WIDTH_M, np.float32)
    yaw = 0.0
    for offsets_deg in (np.arange(0, 90, 3), np.arange(-2, 2.5, 0.5)):
        angles = yaw + np.radians(offsets_deg)
        scores = _score_angles(x, y, angles) + _score_angles(x, y, angles + np.pi / 2)
        yaw = float(angles[scores.argmax()])
    return yaw


@jit
def _score_angles(x: Array, y: Array, angles: Array) -> Array:
    """Return, for each angle, the sum of the squared point counts in a sliding window of three bins."""
    scores, bins = np.zeros(len(angles), np.int64), np.empty(len(x), np.int32)
    for index, angle in enumerate(angles):
        cos, sin, counts = np.float32(np.cos(angle)), np.float32(np.sin(angle)), np.zeros(BIN_COUNT, np.int64)
        for i in range(len(x)):
            bins[i] = np.int32(np.floor(cos * x[i] + sin * y[i])) & (BIN_COUNT - 1)
        for i in range(len(x)):
            counts[bins[i]] += 1
        for i in range(BIN_COUNT):
            scores[index] += (counts[i - 2] + counts[i - 1] + counts[i]) ** 2
    return scores
