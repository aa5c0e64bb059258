"""Synthetic street submaps that enlarge a map."""

import numpy as np

from pointserve.cloud import Array
from pointserve.geometry.transforms import make_rigid_transform, make_yaw_rotation, transform_points
from pointserve.geometry.voxel_grid import voxel_downsample
from pointserve_placerec.preprocessing.ground import align_to_ground
from pointserve_placerec.search import descriptor


class DistractorGenerator:
    """Each distractor joins one roadside of each of two real submaps, randomly mirrored, scaled and translated."""

    def __init__(self, clouds: list[Array]) -> None:
        self.clouds = [voxel_downsample(cloud, 0.2) for cloud in clouds]
        self.non_ground_clouds = [
            voxel_downsample(align_to_ground(cloud).get_non_ground_points(), 0.4) for cloud in self.clouds
        ]

    def generate_cloud(self, index: int) -> Array:
        return self._join_roadsides(index, self.clouds)

    def compute_descriptor(self, index: int) -> bytes:
        """Compute the descriptor from the uncompressed cloud, with no learnt part. Compression would take hours."""
        non_ground_xyz = self._join_roadsides(index, self.non_ground_clouds)
        return descriptor.compute_descriptor(non_ground_xyz, descriptor.estimate_wall_yaws(non_ground_xyz)[0]).tobytes()

    @staticmethod
    def get_pose(index: int) -> Array:
        return make_rigid_transform(np.eye(3), np.array([-1e4 - 100.0 * (index // 300), 100.0 * (index % 300), 0]))

    @staticmethod
    def _join_roadsides(index: int, clouds: list[Array]) -> Array:
        rng, sides = np.random.default_rng(index), []
        for side in (1, -1):
            scale = np.diag([*rng.uniform(0.8, 1.3, 2) * rng.permutation([1, -1]), 1])
            transform = make_rigid_transform(
                make_yaw_rotation(rng.normal(0, 0.02)) @ scale, rng.uniform(-1, 1, 3) * [8, 2, 0]
            )
            xyz = transform_points(clouds[rng.integers(len(clouds))], transform)
            sides.append(xyz.compress(side * xyz[:, 1] > 0, axis=0))
        return np.concatenate(sides)
