"""The surfaces of one scan, or of the recent scans."""

import numpy as np

from pointserve.cloud import Array
from pointserve.odometry.moment_grid import SURFEL_COLUMN_COUNT, MomentGrid

COARSE_VOXEL_FACTOR = 3
MAX_AGE = 30  # insertions
EVICTION_INTERVAL = 10


class SurfelMap:
    """Two resolutions: the coarse one serves where the fine one holds too few points, or only one scan line."""

    def __init__(self, voxel_size: float) -> None:
        self.voxel_size, self._insertion_count = voxel_size, 0
        self.fine, self.coarse = MomentGrid(voxel_size), MomentGrid(COARSE_VOXEL_FACTOR * voxel_size)

    def insert_points(self, xyz: Array, centroids: Array, pose: Array) -> None:
        self.fine.insert_points(xyz, pose)
        self.coarse.insert_points(centroids, pose)
        self._insertion_count += 1
        if self._insertion_count % EVICTION_INTERVAL == 0:
            self.fine.evict_voxels(MAX_AGE)
            self.coarse.evict_voxels(MAX_AGE)

    def find_surfels(self, xyz: Array, pose: Array) -> Array:
        """Return the surfel around each point of a sensor at `pose`, in that sensor's frame."""
        surfels = np.zeros((len(xyz), SURFEL_COLUMN_COUNT))
        self.fine.fill_surfels(xyz, pose, surfels)
        self.coarse.fill_surfels(xyz, pose, surfels)
        return surfels
