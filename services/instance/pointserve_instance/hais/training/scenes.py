"""In-memory labelled scenes and instances, for training."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from pointserve.cloud import Array
from pointserve.datasets import Sample
from pointserve.datasets.base import add_path_to_errors
from pointserve.geometry.transforms import compute_bounds, find_min_area_yaw, make_yaw_rotation, transform_points
from pointserve.geometry.voxel_grid import group_indices, voxelize
from pointserve.indoor.alignment import estimate_alignment
from pointserve_instance.ground_truth import read_instance_sample, renumber_instances
from pointserve_instance.hais.config import ClassStatistics, NetworkConfig

MID_GREY = 127.5


class LabelledScene(NamedTuple):
    xyz: Array  # float32 metres, z up from the floor
    rgb: Array  # float32, 0 to 255
    labels: Array
    instances: Array  # per-point instance id, or -1

    def select_points(self, indices: Array) -> "LabelledScene":
        indices = np.flatnonzero(indices) if indices.dtype == bool else indices
        return LabelledScene(*(values.take(indices, axis=0) for values in self))

    def iter_instance_indices(self) -> Iterator[Array]:
        """Yield the point indices of each non-empty instance."""
        indices, starts = group_indices(self.instances, int(self.instances.max(initial=-1)) + 1)
        return (group for group in np.split(indices, starts[1:-1]) if len(group))

    def downsample_points(self, voxel_size_m: float) -> "LabelledScene":
        """Keep one point per voxel: the mean position and colour, with the label and instance of its last point."""
        voxels = voxelize(self.xyz, voxel_size_m)
        last = voxels.get_last_point_indices()
        return LabelledScene(
            voxels.compute_means(self.xyz), voxels.compute_means(self.rgb), self.labels[last], self.instances[last]
        )


def align_to_min_area_box(xyz: Array) -> Array:
    """Rotate `xyz` so that the long side of its minimum-area box lies along x, and centre it in x and y."""
    xyz = transform_points(xyz, make_yaw_rotation(-find_min_area_yaw(xyz)))
    return transform_points(xyz, np.eye(3), np.add(*compute_bounds(xyz)) * [0.5, 0.5, 0])


def concatenate_scenes(scenes: list[LabelledScene]) -> LabelledScene:
    """Concatenate `scenes`, offsetting their instance ids so that they stay distinct."""
    id_offsets = np.cumsum([0, *(scene.instances.max(initial=-1) + 1 for scene in scenes)])
    renumbered = (
        scene._replace(instances=np.where(scene.instances < 0, -1, scene.instances + id_offset))
        for scene, id_offset in zip(scenes, id_offsets, strict=False)
    )
    return LabelledScene(*map(np.concatenate, zip(*renumbered, strict=True)))


def read_scene(sample: Sample, is_thing: Array, network_config: NetworkConfig, up: str) -> LabelledScene:
    cloud, labels, instances = read_instance_sample(sample)
    with add_path_to_errors(sample.path):
        alignment = estimate_alignment(cloud, up=up, align_walls=True)
    xyz, labels = alignment.align_points(cloud), alignment.select_valid(labels)
    rgb = np.full_like(xyz, MID_GREY) if cloud.rgb is None else alignment.select_valid(cloud.rgb).astype(np.float32)
    scene = LabelledScene(xyz, rgb, labels, renumber_instances(labels, alignment.select_valid(instances), is_thing))
    return scene.downsample_points(network_config.voxel / 2)


def preprocess_scene(scene: LabelledScene, network_config: NetworkConfig) -> LabelledScene:
    """Downsample `scene` to the points that a model with `network_config` aggregates."""
    return scene if network_config.as_released else scene.downsample_points(network_config.voxel)


def compute_class_statistics(
    scenes: list[LabelledScene], class_count: int, network_config: NetworkConfig
) -> list[ClassStatistics | None]:
    """Return each class's mean instance size, or None. The radius is the points' mean distance from the centroid."""
    measurements: list[list[tuple[int, float]]] = [[] for _ in range(class_count)]
    for scene in (preprocess_scene(scene, network_config) for scene in scenes):
        for indices in scene.iter_instance_indices():
            radius_m = np.linalg.norm(scene.xyz[indices] - scene.xyz[indices].mean(axis=0), axis=1).mean()
            measurements[scene.labels[indices[0]]].append((len(indices), radius_m))
    return [ClassStatistics(*np.mean(values, axis=0).round(3).tolist()) if values else None for values in measurements]
