"""Correlative scan matching: scoring a query's keypoints against many BEV grids at every translation and yaw.

LANE_COUNT grids are interleaved cell by cell, so that one SIMD addition scores a keypoint against all of them.
"""

import math
from typing import NamedTuple

import numpy as np

from pointserve.cloud import Array
from pointserve.runtime.jit import jit
from pointserve_placerec.search.descriptor import DESCRIPTOR_RADIUS_M, DISC_INDICES, GRID_SIZE_M, ZERO_POINT

LANE_COUNT = 64
GROUP_SIZE = 8  # keypoints accumulated per pass
_GROUPS_PER_BYTE = 255 // (3 * GROUP_SIZE)
_INDEX_BITS = 19
# Indexed by a packed byte of a grid: the sum of its four cells' squared values.
_BYTE_ENERGY = (((np.arange(256)[:, None] >> np.arange(0, 8, 2) & 3) - ZERO_POINT) ** 2).sum(axis=1)


class MatchScores(NamedTuple):
    """The best score and pose on each grid."""

    scores: Array
    poses: Array  # (N, 3): the query's yaw, x and y in the grid's frame


class SearchWindow(NamedTuple):
    """Maximum translations in metres. A grid's walls run along x, so the score varies slowly with x."""

    x: int
    y: int
    x_step: int = 1


def compute_score_gain(grid: Array) -> float:
    """Return the factor that normalizes scores on `grid`, since a dense grid partly matches any query."""
    return 1 / math.sqrt(math.sqrt(_BYTE_ENERGY.take(grid).sum() / len(DISC_INDICES)) + 0.05)


def match_keypoints(grids: Array, rows: Array, keypoints: Array, yaws: Array, window: SearchWindow) -> MatchScores:
    """Search `yaws` and `window` exhaustively on each of `grids[rows]`."""
    points = np.resize(keypoints[:, 0] + 1j * keypoints[:, 1], len(keypoints) + -len(keypoints) % GROUP_SIZE)
    points = points * np.exp(1j * yaws)[:, None]
    x, y = (
        (coordinate + DESCRIPTOR_RADIUS_M).astype(np.int64).clip(0, GRID_SIZE_M - 1)
        for coordinate in (points.real, points.imag)
    )
    keypoint_offsets = np.sort(x * (GRID_SIZE_M + 2 * window.y) + y, axis=1) * LANE_COUNT
    cell_offsets = (
        (DISC_INDICES // GRID_SIZE_M + window.x) * (GRID_SIZE_M + 2 * window.y) + DISC_INDICES % GRID_SIZE_M + window.y
    )
    best = _search_poses(
        grids, rows, (cell_offsets * LANE_COUNT).astype(np.uint64), keypoint_offsets.astype(np.uint64), *window
    )[: len(rows)]
    yaw_index, x, y = np.unravel_index(best & (1 << _INDEX_BITS) - 1, (len(yaws), 2 * window.x + 1, 2 * window.y + 1))
    return MatchScores(
        (best >> _INDEX_BITS) - ZERO_POINT * keypoint_offsets.shape[1],
        np.column_stack([yaws[yaw_index], x - window.x, y - window.y]),
    )


@jit
def _search_poses(
    grids: Array, rows: Array, cell_offsets: Array, offsets: Array, max_x: int, max_y: int, x_step: int
) -> Array:
    """Return an int32 for each row: the best score in the high bits, and its pose index in the low _INDEX_BITS."""
    row_stride, x_count, y_count = GRID_SIZE_M + 2 * max_y, 2 * max_x + 1, 2 * max_y + 1
    cells = np.full((GRID_SIZE_M + 2 * max_x) * row_stride * LANE_COUNT, ZERO_POINT, np.uint8)
    packed, best = np.zeros((grids.shape[1], LANE_COUNT), np.uint8), np.zeros(len(rows) + LANE_COUNT, np.int32)
    byte_sums, sums = np.zeros(y_count * LANE_COUNT, np.uint8), np.zeros(y_count * LANE_COUNT, np.int32)
    for start in range(0, len(rows), LANE_COUNT):
        _interleave_grids(grids, rows[start : start + LANE_COUNT], packed, cells, cell_offsets)
        for yaw_index in range(len(offsets)):
            for x in range(0, x_count, x_step):
                for group in range(offsets.shape[1] // GROUP_SIZE):
                    _accumulate_group(
                        byte_sums, cells, offsets, yaw_index, group * GROUP_SIZE, np.uint64(x * row_stride * LANE_COUNT)
                    )
                    if (group + 1) % _GROUPS_PER_BYTE == 0 or (group + 1) * GROUP_SIZE == offsets.shape[1]:
                        for i in range(len(byte_sums)):
                            sums[i] += byte_sums[i]
                            byte_sums[i] = 0
                for y in range(y_count):
                    pose_index = (yaw_index * x_count + x) * y_count + y
                    for lane in range(LANE_COUNT):
                        result_index, sum_index = np.uint64(start + lane), np.uint64(y * LANE_COUNT + lane)
                        best[result_index] = max(
                            best[result_index], np.int32(sums[sum_index] << _INDEX_BITS | pose_index)
                        )
                        sums[sum_index] = 0
    return best


@jit
def _accumulate_group(byte_sums: Array, cells: Array, offsets: Array, yaw: int, start: int, shift: np.uint64) -> None:
    """Add one group of keypoints' cells to `byte_sums`.

    Indices are unsigned, since numba's negative-index check would prevent LLVM from vectorizing the loop.
    """
    a, b, c, d = (offsets[yaw, start], offsets[yaw, start + 1], offsets[yaw, start + 2], offsets[yaw, start + 3])
    e, f, g, h = (offsets[yaw, start + 4], offsets[yaw, start + 5], offsets[yaw, start + 6], offsets[yaw, start + 7])
    for i in range(len(byte_sums)):
        j = np.uint64(i) + shift
        byte_sums[i] += cells[a + j] + cells[b + j] + cells[c + j] + cells[d + j]
        byte_sums[i] += cells[e + j] + cells[f + j] + cells[g + j] + cells[h + j]


@jit
def _interleave_grids(grids: Array, rows: Array, packed: Array, cells: Array, cell_offsets: Array) -> None:
    """Unpack `grids[rows]` into `cells`, one grid per lane."""
    for lane in range(len(rows)):
        for byte in range(len(packed)):
            packed[byte, lane] = grids[np.uint64(rows[lane]), byte]
    for byte in range(len(packed)):
        a = cell_offsets[4 * byte]
        b = cell_offsets[4 * byte + 1]
        c = cell_offsets[4 * byte + 2]
        d = cell_offsets[4 * byte + 3]
        for lane in range(packed.shape[1]):
            packed_byte, j = packed[byte, lane], np.uint64(lane)
            cells[a + j] = packed_byte & 3
            cells[b + j] = packed_byte >> 2 & 3
            cells[c + j] = packed_byte >> 4 & 3
            cells[d + j] = packed_byte >> 6
