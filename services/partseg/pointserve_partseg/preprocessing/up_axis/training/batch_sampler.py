"""Augmented training batches for the up-axis network."""

from dataclasses import dataclass

import numpy as np
from scipy.spatial.transform import Rotation

from pointserve.cloud import Array
from pointserve.geometry.transforms import make_yaw_rotation, transform_points
from pointserve.geometry.voxel_grid import voxel_downsample
from pointserve_partseg.preprocessing.batching import stack_inputs
from pointserve_partseg.preprocessing.up_axis.inputs import VOXEL_SIZE, build_inputs


@dataclass(frozen=True)
class BatchSampler:
    """Every shape has z up. That leaks no label, since the network is equivariant to permutations of the axes."""

    shapes: list[Array]
    probabilities: Array
    batch_size: int = 48

    def __call__(self, rng: np.random.Generator) -> dict[str, Array]:
        inputs = [
            build_inputs(_augment_shape(self.shapes[i], rng))
            for i in rng.choice(len(self.shapes), self.batch_size, p=self.probabilities)
        ]
        return stack_inputs(inputs)


def _augment_shape(xyz: Array, rng: np.random.Generator) -> Array:
    kept_fraction = rng.uniform(0.85, 1) if rng.random() < 0.9 else rng.uniform(0.2, 1)
    count = int(kept_fraction * min(len(xyz), int(rng.integers(800, 4000))))
    scaling = np.diag(np.exp(rng.uniform(-0.25, 0.25, 3)))
    yaw_rotation = make_yaw_rotation(rng.uniform(0, 2 * np.pi) * (rng.random() < 0.2))
    tilt = Rotation.from_rotvec(rng.normal(0, 0.03, 3)).as_matrix() if rng.random() < 0.15 else np.eye(3)
    xyz = transform_points(
        xyz[rng.choice(len(xyz), count, replace=False)], tilt @ yaw_rotation @ scaling, rng.normal(0, VOXEL_SIZE, 3)
    )
    xyz += rng.standard_normal(xyz.shape, np.float32) * (0.012 * rng.random() ** 3)
    return voxel_downsample(xyz, VOXEL_SIZE * rng.uniform(0.8, 1.2))
