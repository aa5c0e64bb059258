"""Draws batches of augmented crops, each with the terrain context around it."""

from collections import defaultdict, deque
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from pointserve.cloud import Array
from pointserve.datasets.aerial import BUILDING
from pointserve_segmentation.aerial.config import TERRAIN_CONTEXT_M, NetworkConfig
from pointserve_segmentation.aerial.inputs import build_network_inputs, compute_point_features
from pointserve_segmentation.aerial.terrain import compute_terrain
from pointserve_segmentation.aerial.training import augmentation
from pointserve_segmentation.aerial.training.objects import sample_log_uniform
from pointserve_segmentation.aerial.training.scene import Scene, TrainingTile

MIN_DENSITY, MAX_DENSITY = 0.25, 30.0  # points per square metre, of thinned and generated crops
SATURATED_VOXELS_PER_M2 = 6.0
MAX_CONTEXT_DENSITY = 2.5
LOSS_POINTS_PER_VOXEL = 0.7  # the head is trained on a sample, since a voxel's points are much alike
RECENT_CROP_COUNT = 100


class Crop(NamedTuple):
    tables: dict[str, Array]
    point_features: Array
    voxel_indices: Array
    class_masks: Array


def estimate_voxel_density(point_density: float) -> float:
    return 1 / (1 / point_density + 1 / SATURATED_VOXELS_PER_M2)


@dataclass(frozen=True)
class BatchSampler:
    tiles: list[TrainingTile]
    config: NetworkConfig
    crop_count: int
    new_crop_count: int  # the others are recent crops, since making a crop costs as much as training on it
    voxels_per_crop: int
    generated_fraction: float  # of crops that get generated objects; a third of those also have generated terrain
    has_ground_class: bool  # without one, the terrain is unknown and no outliers can be generated
    recent_crops: deque[Crop] = field(default_factory=lambda: deque(maxlen=RECENT_CROP_COUNT))

    @cached_property
    def tile_probabilities(self) -> Array:
        """Each site is weighted by the square root of its voxel count."""
        sizes = [len(tile.scene) / tile.density * estimate_voxel_density(tile.density) for tile in self.tiles]
        site_sizes = defaultdict[str, float](float)
        for tile, size in zip(self.tiles, sizes, strict=True):
            site_sizes[tile.site] += size
        weights = np.array(sizes) / np.sqrt([site_sizes[tile.site] for tile in self.tiles])
        return np.asarray(weights / weights.sum())

    def __call__(self, rng: np.random.Generator) -> dict[str, Array]:
        crops: list[Crop] = []
        while len(crops) < max(self.new_crop_count, self.crop_count - len(self.recent_crops)):
            if crop := self._sample_crop(rng):
                crops.append(crop)
        reused_indices = rng.permutation(len(self.recent_crops))[: max(self.crop_count - len(crops), 0)]
        reused_crops = [self.recent_crops[index] for index in reused_indices]
        self.recent_crops.extend(crops)
        return self._concatenate_crops(crops + reused_crops, rng)

    def _concatenate_crops(self, crops: list[Crop], rng: np.random.Generator) -> dict[str, Array]:
        parts, row_offsets = defaultdict[str, list[Array]](list), np.zeros(len(self.config.widths), np.int32)
        for tables, point_features, voxel_indices, class_masks in crops:
            rows = rng.permutation(np.flatnonzero(class_masks))[: int(LOSS_POINTS_PER_VOXEL * self.voxels_per_crop)]
            parts["point_features"].append(point_features.take(rows, axis=0))
            parts["class_masks"].append(class_masks[rows])
            parts["voxel_indices"].append(voxel_indices[rows] + row_offsets[0])
            for name, table in tables.items():
                source_level = name.partition("_")[2][:1]
                parts[name].append(table + (table >= 0) * row_offsets[int(source_level)] if source_level else table)
            row_offsets += [tables[f"neighbours_{level}"].shape[1] for level in range(len(row_offsets))]
        return {name: np.concatenate(arrays, axis=int(name[-1].isdigit())) for name, arrays in parts.items()}

    def _sample_crop(self, rng: np.random.Generator) -> Crop | None:
        draw = rng.random()
        has_objects, is_generated = draw < self.generated_fraction, draw < self.generated_fraction / 3
        tile = self.tiles[rng.choice(len(self.tiles), p=self.tile_probabilities)]
        density = sample_log_uniform(rng, MIN_DENSITY, MAX_DENSITY)
        if not is_generated:
            density = tile.density if rng.random() < 0.4 else min(density, tile.density * rng.uniform(0.8, 1.2))
        half_size_m = (self.voxels_per_crop / estimate_voxel_density(density)) ** 0.5 / 2
        # Without context, the crop's border is that of a survey.
        context_m = 0.0 if rng.random() < 0.25 else rng.uniform(8, TERRAIN_CONTEXT_M if has_objects else 40)
        if is_generated:
            scene = augmentation.generate_ground(rng, density, half_size_m, context_m)
        else:
            scene = self._cut_crop(tile, rng, density, half_size_m, context_m)
        augmentation.deform_terrain(scene, rng, half_size_m, is_generated)
        if has_objects:
            scene = augmentation.insert_objects(scene, rng, half_size_m, is_generated)
        if not scene.class_masks[augmentation.is_within(scene.xyz, half_size_m)].any():
            return None
        augmentation.add_sensor_effects(scene, rng)
        if self.has_ground_class and rng.random() < 0.3:
            scene = augmentation.add_outliers(scene, rng, len(self.config.classes))
        rows = np.flatnonzero(augmentation.is_within(scene.xyz, half_size_m))
        if not len(rows):
            return None
        origin = np.array([column.min() for column in scene.xyz.T]) - rng.uniform(0, 12, 3).astype(np.float32)
        xyz = scene.xyz - origin
        terrain, is_pit = compute_terrain(xyz)
        level_count = len(self.config.widths)
        tables, source = build_network_inputs(xyz[rows], scene.return_types[rows], is_pit[rows], terrain, level_count)
        return Crop(tables, compute_point_features(source, 0, len(rows)), source.voxel_indices, scene.class_masks[rows])

    def _cut_crop(
        self, tile: TrainingTile, rng: np.random.Generator, density: float, half_size_m: float, context_m: float
    ) -> Scene:
        """Return a thinned, rotated and scaled part of `tile` around a random point, which is often on a building."""
        point_count = min(max(int(len(tile.scene) * density / tile.density), 1), len(tile.scene))
        start = rng.integers(len(tile.scene) - point_count + 1)
        scene = tile.scene.select_points(slice(start, start + point_count))
        candidates = rng.integers(point_count, size=100)
        prefers_building = self.generated_fraction > 0 and rng.random() < 0.4
        is_preferred = scene.class_masks[candidates] == 1 << BUILDING if prefers_building else np.zeros(1)
        centre = scene.xyz[candidates[is_preferred.argmax()]].copy()
        centre[:2] += rng.uniform(-0.4, 0.4, 2) * half_size_m
        yaw, scale, mirror = rng.uniform(0, 2 * np.pi), sample_log_uniform(rng, 0.82, 1.22), rng.choice([-1, 1])
        rotation = scale * np.array([[np.cos(yaw), np.sin(yaw)], [-mirror * np.sin(yaw), mirror * np.cos(yaw)]])
        dx, dy = scene.xyz[:, 0] - centre[0], scene.xyz[:, 1] - centre[1]
        xy = np.array([a * dx + b * dy for a, b in rotation.tolist()])
        distances = np.maximum(np.abs(xy[0]), np.abs(xy[1]))
        is_selected = distances < half_size_m
        context_count = int(point_count * MAX_CONTEXT_DENSITY / density)
        is_selected[:context_count] = distances[:context_count] < half_size_m + context_m
        rows = np.flatnonzero(is_selected)
        scene, vertical_scale = scene.select_points(rows), scale * sample_log_uniform(rng, 0.85, 1.18)
        scene.xyz[:, :2] = xy[:, rows].T
        scene.xyz[:, 2] = (scene.xyz[:, 2] - centre[2]) * vertical_scale
        scene.ground_heights = (scene.ground_heights - centre[2]) * vertical_scale
        return scene
