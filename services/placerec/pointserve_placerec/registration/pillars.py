"""Neighbour search within MATCH_RADIUS_M of the origin, on a grid of pillars."""

from typing import NamedTuple

import numpy as np

from pointserve.cloud import Array
from pointserve.runtime.jit import jit
from pointserve_placerec.preprocessing.ground import MATCH_RADIUS_M, GroundAlignedCloud

PILLAR_SIZE_M = 0.6  # also the maximum correspondence distance
GRID_SIZE = int(2 * MATCH_RADIUS_M / PILLAR_SIZE_M) + 6
INLIER_DISTANCE_M = 0.4


class PillarGrid(NamedTuple):
    points: Array  # (N, 3) float32, sorted by pillar
    indices: Array  # of each of `points` in the source cloud
    starts: Array  # each pillar's offset in `points`

    @classmethod
    def from_cloud(cls, cloud: GroundAlignedCloud) -> "PillarGrid":
        starts, indices = _sort_into_pillars(cloud.xyz, cloud.heights)
        return cls(cloud.xyz.take(indices, axis=0), indices, starts)

    def find_correspondences(self, xyz: Array) -> Array:
        """Return the index of each point's nearest neighbour in `points`, or -1 if none is within PILLAR_SIZE_M."""
        return _find_correspondences(xyz, self.points, self.starts)

    def compute_inlier_ratio(self, xyz: Array) -> float:
        """Return the fraction of `xyz` that is within INLIER_DISTANCE_M of `points`."""
        return _count_inliers(xyz, self.points, self.starts) / max(len(xyz), 1)


@jit
def _sort_into_pillars(xyz: Array, heights: Array) -> tuple[Array, Array]:
    """Return each pillar's start offset, and the indices of the in-range points sorted by pillar."""
    cells, starts = np.full(len(xyz), -1, np.int32), np.zeros(GRID_SIZE * GRID_SIZE + 2, np.int32)
    for i in range(len(xyz)):
        if not np.isnan(heights[i]):
            cells[i] = int(xyz[i, 0] / PILLAR_SIZE_M + GRID_SIZE / 2) * GRID_SIZE + int(
                xyz[i, 1] / PILLAR_SIZE_M + GRID_SIZE / 2
            )
            starts[cells[i] + 2] += 1
    for cell in range(1, len(starts)):
        starts[cell] += starts[cell - 1]
    indices = np.empty(starts[-1], np.int32)
    for i in range(len(xyz)):
        if cells[i] >= 0:
            indices[starts[cells[i] + 1]] = i
            starts[cells[i] + 1] += 1
    return starts, indices


@jit
def _find_correspondences(xyz: Array, points: Array, starts: Array) -> Array:
    nearest = np.full(len(xyz), -1, np.int32)
    for i in range(len(xyz)):
        x, y, z, min_squared_distance = xyz[i, 0], xyz[i, 1], xyz[i, 2], np.float32(PILLAR_SIZE_M**2)
        if x * x + y * y < MATCH_RADIUS_M**2:
            cell = int(x / PILLAR_SIZE_M + GRID_SIZE / 2) * GRID_SIZE + int(y / PILLAR_SIZE_M + GRID_SIZE / 2)
            for centre_cell in (cell - GRID_SIZE, cell, cell + GRID_SIZE):
                for j in range(np.uint64(starts[centre_cell - 1]), np.uint64(starts[centre_cell + 2])):
                    squared_distance = (points[j, 0] - x) ** 2 + (points[j, 1] - y) ** 2 + (points[j, 2] - z) ** 2
                    if squared_distance < min_squared_distance:
                        min_squared_distance, nearest[i] = squared_distance, j
    return nearest


@jit
def _count_inliers(xyz: Array, points: Array, starts: Array) -> int:
    inlier_count, max_squared_distance = 0, np.float32(INLIER_DISTANCE_M**2)
    for i in range(len(xyz)):
        x, y, z, is_inlier = xyz[i, 0], xyz[i, 1], xyz[i, 2], False
        if x * x + y * y < MATCH_RADIUS_M**2:
            cell = int(x / PILLAR_SIZE_M + GRID_SIZE / 2) * GRID_SIZE + int(y / PILLAR_SIZE_M + GRID_SIZE / 2)
            for centre_cell in (cell, cell - GRID_SIZE, cell + GRID_SIZE):
                j, end = np.uint64(starts[centre_cell - 1]), np.uint64(starts[centre_cell + 2])
                while j < end and not is_inlier:
                    squared_distance = (points[j, 0] - x) ** 2 + (points[j, 1] - y) ** 2 + (points[j, 2] - z) ** 2
                    is_inlier, j = squared_distance < max_squared_distance, j + np.uint64(1)
        inlier_count += is_inlier
    return inlier_count
