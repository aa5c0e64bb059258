"""The 2DPASS network configurations: the bundled model's and the paper's."""

import math
from dataclasses import dataclass

import numpy as np

from pointserve.cloud import Array
from pointserve.sparse.grid_spec import Grid, Vector3, make_regular_grid


@dataclass(frozen=True)
class NetworkConfig:
    """Stored as `card.network`, so the field names are fixed."""

    width: int
    scales: tuple[int, ...]  # of each stage's output, in voxels of the finest grid
    low: Vector3  # the input bounds, in metres around the sensor
    high: Vector3
    cells: tuple[int, int, int]  # of the finest grid
    head_width: int = 128
    normalise_input: bool = False  # a batch norm on the ten point features, which the paper lacks

    @property
    def bounds(self) -> Array:
        return np.array([self.low, self.high], np.float32)

    def make_grid(self, scale: int) -> Grid:
        return make_regular_grid(*(math.ceil(n / scale) for n in self.cells))


_SIX_SCALES = (2, 4, 8, 16, 16, 16)
_KITTI_GRID = ((-50.0, -50.0, -4.0), (50.0, 50.0, 2.0), (1000, 1000, 60))
_NUSCENES_GRID = ((-50.0, -50.0, -4.0), (50.0, 50.0, 3.0), (1000, 1000, 70))

NETWORK_CONFIGS = {
    "starter": NetworkConfig(
        32, (2, 4, 8, 16, 32), (-64.0, -64.0, -4.8), (64.0, 64.0, 8.0), (1024, 1024, 128), 64, True
    ),
    "kitti-small": NetworkConfig(64, (2, 4, 8, 16), *_KITTI_GRID),
    "kitti-large": NetworkConfig(256, _SIX_SCALES, *_KITTI_GRID),
    "nuscenes-small": NetworkConfig(128, _SIX_SCALES, *_NUSCENES_GRID),
    "nuscenes-large": NetworkConfig(256, _SIX_SCALES, *_NUSCENES_GRID),
}
