"""Random training batches: crops of several scenes, side by side on one voxel grid."""

from dataclasses import dataclass

import numpy as np

from pointserve.cloud import Array
from pointserve.geometry.voxel_grid import compute_group_means, voxelize
from pointserve.sparse.sorted_kernel_maps import build_unet_kernel_maps
from pointserve_instance.hais.config import NetworkConfig
from pointserve_instance.hais.inputs import compute_point_features
from pointserve_instance.hais.training.augmentation import InstanceBank, Rng, augment_scene, copy_paste_instances
from pointserve_instance.hais.training.scenes import LabelledScene, concatenate_scenes, preprocess_scene
from pointserve_instance.hais.training.wall_fixtures import WallFixtureSampler

CROP_STRIDE_VOXELS = 2048  # between the origins of consecutive crops


@dataclass(frozen=True)
class BatchSampler:
    scenes: list[LabelledScene]
    instance_bank: InstanceBank
    fixture_sampler: WallFixtureSampler
    network_config: NetworkConfig
    batch_size: int
    max_point_count: int  # per crop

    def __call__(self, rng: Rng) -> dict[str, Array]:
        crops = [self._sample_crop(self.scenes[i], rng) for i in rng.integers(len(self.scenes), size=self.batch_size)]
        inputs = [compute_point_features(crop.xyz, crop.rgb, self.network_config) for crop in crops]
        origins = [np.array([CROP_STRIDE_VOXELS * i, 0, 0]) + rng.integers(64, size=3) for i in range(self.batch_size)]
        voxels = voxelize(
            np.concatenate([crop.coordinates + origin for crop, origin in zip(inputs, origins, strict=True)]), 1
        )
        xyz, _, labels, instances = concatenate_scenes(
            [
                crop._replace(xyz=crop.xyz + np.float32(origin * self.network_config.voxel))
                for crop, origin in zip(crops, origins, strict=True)
            ]
        )
        centres = compute_group_means(xyz, instances + 1, instances.max() + 2)
        return build_unet_kernel_maps(voxels, len(self.network_config.widths)) | {
            "features": voxels.compute_means(np.concatenate([crop.features for crop in inputs])),
            "voxel": voxels.inverse_indices,
            "xyz": xyz,
            "labels": labels.astype(np.int64),
            "instances": instances.astype(np.int64),
            "offsets": centres[instances + 1] - xyz,
        }

    def _sample_crop(self, scene: LabelledScene, rng: Rng) -> LabelledScene:
        thing_indices = np.flatnonzero(scene.instances >= 0)
        is_on_instance = len(thing_indices) and rng.random() < 0.7
        centre = scene.xyz[rng.choice(thing_indices) if is_on_instance else rng.integers(len(scene.xyz))]
        scene = scene._replace(xyz=scene.xyz - centre * np.array([1, 1, 0], np.float32))
        scene = _crop_around_origin(scene, int(2.5 * self.max_point_count))
        scene = copy_paste_instances(self.fixture_sampler(scene, rng), self.instance_bank, rng)
        scene = preprocess_scene(augment_scene(scene, rng), self.network_config)
        return _crop_around_origin(scene, self.max_point_count)


def _crop_around_origin(scene: LabelledScene, point_count: int) -> LabelledScene:
    """Return the square crop around the origin that holds about `point_count` points."""
    distances = np.maximum(np.abs(scene.xyz[:, 0]), np.abs(scene.xyz[:, 1]))
    if len(distances) <= point_count:
        return scene
    return scene.select_points(distances <= np.partition(distances, point_count)[point_count])
