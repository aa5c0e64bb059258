"""Batches of submap patches for training the compressor."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy.spatial import cKDTree
from scipy.spatial.transform import Rotation

from pointserve.cloud import Array
from pointserve.geometry.transforms import make_yaw_rotation, transform_points
from pointserve.geometry.voxel_grid import voxel_downsample
from pointserve_placerec.compressor.config import CompressorConfig
from pointserve_placerec.compressor.inputs import build_encoder_inputs

PATCH_SIZE_CELLS = 4  # per side; many small patches are more varied than one large one
LOSS_SAMPLES_PER_PATCH = 400  # for the Chamfer distance


class CompressorBatchSampler:
    def __init__(self, clouds: Sequence[Array], config: CompressorConfig, batch_size: int) -> None:
        self.clouds = clouds
        self.config = config
        self.batch_size = batch_size
        self.patch_size_m = PATCH_SIZE_CELLS * config.cells[2]
        self.trees = [cKDTree(cloud[:, :2], 64, balanced_tree=False) for cloud in clouds]
        self.centres = [voxel_downsample(cloud, 0.4)[:, :2] for cloud in clouds]

    def __call__(self, rng: np.random.Generator) -> dict[str, Any]:
        xyz = np.concatenate(
            [
                self._sample_patch(rng) + np.array([4 * self.patch_size_m * i, 0, 0], np.float32)
                for i in range(self.batch_size)
            ]
        )
        positions, inputs = build_encoder_inputs(xyz, self.config)
        return {"xyz": xyz, "positions": positions, "sampled": LOSS_SAMPLES_PER_PATCH * self.batch_size, **inputs}

    def _sample_patch(self, rng: np.random.Generator) -> Array:
        cloud_index = int(rng.integers(len(self.clouds)))
        centre = rng.choice(self.centres[cloud_index])
        points = self.clouds[cloud_index].take(
            self.trees[cloud_index].query_ball_point(centre, self.patch_size_m * 0.75), axis=0
        )
        if rng.random() < 0.5:  # simulates a sensor with fewer beams, or downsampled scans
            points = voxel_downsample(points, rng.uniform(0.12, 0.3))
        tilt = Rotation.from_rotvec(rng.normal(0, 0.02 if rng.random() < 0.9 else 0.5, 3)).as_matrix()
        transform = (
            tilt @ make_yaw_rotation(rng.uniform(0, 2 * np.pi)) * [rng.choice([-1, 1]), 1, 1] * rng.uniform(0.9, 1.1)
        )
        anchor = points[((points[:, :2] - centre) ** 2).sum(axis=1).argmin()]
        points = transform_points(points, transform, anchor + rng.uniform(0, self.config.cells[2], 3) * [0.5, 0.5, 1])
        patch: Array = points[np.maximum(np.abs(points[:, 0]), np.abs(points[:, 1])) < self.patch_size_m / 2]
        return patch
