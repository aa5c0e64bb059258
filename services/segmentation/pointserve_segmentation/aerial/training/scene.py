"""A labelled scene that augmentations edit, and the reader of training tiles."""

from dataclasses import dataclass, fields
from typing import NamedTuple

import numpy as np
from scipy.ndimage import distance_transform_edt

from pointserve.cloud import Array
from pointserve.datasets import Sample
from pointserve.datasets.aerial import OTHER, AerialTile, list_merged_classes
from pointserve.datasets.base import add_path_to_errors
from pointserve.errors import InvalidInput
from pointserve.geometry.voxel_grid import group_indices, pillarize
from pointserve_segmentation.aerial.frame import convert_to_metres
from pointserve_segmentation.aerial.inputs import ONLY_RETURN, read_return_types

BLOCK_SIZE_M = 1024  # a larger file is split, which bounds the rasters and the time to cut a crop
DENSITY_CELL_M = 8


@dataclass
class Scene:
    xyz: Array  # (N, 3) float32, in metres
    class_masks: Array  # (N,) int32: bit i is set if the point may be of class i; 0 if it has no label
    return_types: Array
    ground_heights: Array  # (N,) float32: the z of the terrain at each point

    def __len__(self) -> int:
        return len(self.xyz)

    def select_points(self, indices: Array | slice) -> "Scene":
        return Scene(*(getattr(self, field.name)[indices] for field in fields(self)))

    @classmethod
    def from_points(cls, xyz: Array, label: int, return_type: int = ONLY_RETURN) -> "Scene":
        xyz = xyz.astype(np.float32)
        return cls(
            xyz, np.full(len(xyz), 1 << label, np.int32), np.full(len(xyz), return_type, np.uint8), xyz[:, 2].copy()
        )


def concatenate_scenes(scenes: list[Scene]) -> Scene:
    return Scene(*(np.concatenate([getattr(scene, field.name) for scene in scenes]) for field in fields(Scene)))


class TrainingTile(NamedTuple):
    scene: Scene  # shuffled, so that a prefix is a random sample
    site: str
    density: float  # points per square metre


def read_training_tiles(sample: Sample, ground_labels: list[int], rng: np.random.Generator) -> list[TrainingTile]:
    cloud, labels, _ = sample.read()
    with add_path_to_errors(sample.path):
        xyz, is_valid, *_ = convert_to_metres(cloud)
    if not len(xyz):
        raise InvalidInput(f"{sample.path} has no valid points")
    labels, return_types = labels[is_valid].astype(np.int32), read_return_types(cloud)[is_valid]
    class_masks = np.where(labels >= 0, 1 << labels.clip(min=0), 0).astype(np.int32)
    is_ground, site = np.isin(labels, ground_labels), str(sample.path)
    if isinstance(sample, AerialTile):
        class_masks[labels == OTHER] |= sum(1 << label for label in list_merged_classes(labels))
        site = sample.site or site
    blocks = pillarize(xyz - xyz.min(axis=0), BLOCK_SIZE_M)
    order, starts = group_indices(blocks.inverse_indices, len(blocks))
    tiles = []
    for indices in map(rng.permutation, np.split(order, starts[1:-1])):
        if class_masks[indices].any():
            points = (xyz[indices] - xyz[indices].min(axis=0)).astype(np.float32)
            ground_heights = _estimate_ground_heights(points, is_ground[indices])
            density = len(points) / (len(pillarize(points, DENSITY_CELL_M)) * DENSITY_CELL_M**2)
            scene = Scene(points, class_masks[indices], return_types[indices], ground_heights)
            tiles.append(TrainingTile(scene, site, density))
    return tiles


def _estimate_ground_heights(xyz: Array, is_ground: Array) -> Array:
    """Return the height of a ground point in the nearest 1 m cell that has one, or the lowest z if none has."""
    if not is_ground.any():
        return np.full(len(xyz), xyz[:, 2].min())
    i, j = xyz[:, :2].T.astype(int)
    heights = np.full((i.max() + 1, j.max() + 1), np.nan, np.float32)
    heights[i[is_ground], j[is_ground]] = xyz[is_ground, 2]
    nearest = distance_transform_edt(np.isnan(heights), return_distances=False, return_indices=True)
    return np.asarray(heights[tuple(nearest)][i, j])
