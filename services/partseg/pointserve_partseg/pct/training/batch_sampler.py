"""Augmented training batches of objects, and of blocks of indoor scenes."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from pointserve.cloud import Array
from pointserve.geometry.transforms import TO_Z_UP, make_yaw_rotation, transform_points
from pointserve.indoor.alignment import sample_yaw_augmentation
from pointserve_partseg.pct.blocks import BLOCK_MARGIN_M, BLOCK_SIDE_M, compute_block_features
from pointserve_partseg.pct.config import NetworkConfig
from pointserve_partseg.pct.inputs import build_inputs
from pointserve_partseg.preprocessing.batching import stack_inputs
from pointserve_partseg.preprocessing.canonical_pose import compute_canonical_pose
from pointserve_partseg.preprocessing.sampling import sample_farthest_indices

SIDEWAYS_PROBABILITY = 0.125  # of rotating an object onto its side, as a negative for the `upright` output


class TrainingExample(NamedTuple):
    xyz: Array  # z up
    labels: Array  # one per shape, or one per point
    category: int = 0
    rgb: Array | None = None


@dataclass(frozen=True)
class ShapeBatchSampler:
    shapes: list[TrainingExample]
    config: NetworkConfig
    batch_size: int
    is_per_point: bool
    category_count: int

    def __call__(self, rng: np.random.Generator) -> dict[str, Array]:
        return stack_inputs(
            [self._augment_shape(self.shapes[i], rng) for i in rng.integers(len(self.shapes), size=self.batch_size)]
        )

    def _augment_shape(self, shape: TrainingExample, rng: np.random.Generator) -> dict[str, Array]:
        is_sideways = not self.config.as_given and rng.random() < SIDEWAYS_PROBABILITY
        kept_indices = rng.permutation(len(shape.xyz))[
            : max(self.config.points, int(len(shape.xyz) * rng.uniform(0.6, 1.3)))
        ]
        scaling = np.diag(np.exp(rng.uniform(-0.2, 0.2, 3)) * [rng.choice([-1, 1]), 1, 1])
        if self.config.as_given:
            xyz = transform_points(shape.xyz[kept_indices], TO_Z_UP["y"].T @ scaling)
            indices = np.arange(self.config.points) % len(kept_indices)
        else:
            rotation = TO_Z_UP[str(rng.choice(["x", "-x", "y", "-y"]))] if is_sideways else np.eye(3)
            xyz = transform_points(shape.xyz[kept_indices], rotation @ scaling)
            # The canonical pose of a nearly symmetric object is ambiguous by multiples of 90°, so train on all of them.
            yaw_jitter = make_yaw_rotation(
                rng.normal(0, 0.05) + (np.pi / 2 * rng.integers(4) if rng.random() < 0.2 else 0)
            )
            xyz = transform_points(xyz, yaw_jitter @ compute_canonical_pose(xyz) * rng.uniform(0.95, 1.05))
            xyz += rng.normal(0, 0.01, 3) + rng.standard_normal(xyz.shape, np.float32) * rng.uniform(0, 0.006)
            indices = sample_farthest_indices(xyz, self.config.points)
        labels = (shape.labels[kept_indices[indices]] if self.is_per_point else shape.labels).astype(np.int64)
        targets: dict[str, Array] = {"upright": np.array(not is_sideways, np.float32)}
        targets["labels"] = np.full_like(labels, -1) if is_sideways else labels
        if self.category_count:
            targets["category"] = np.eye(self.category_count, dtype=np.float32)[shape.category]
        return build_inputs(xyz[indices], self.config, self.is_per_point) | targets


@dataclass(frozen=True)
class BlockBatchSampler:
    scenes: list[TrainingExample]
    config: NetworkConfig
    batch_size: int

    def __call__(self, rng: np.random.Generator) -> dict[str, Array]:
        return stack_inputs(
            [self._sample_block(self.scenes[i], rng) for i in rng.integers(len(self.scenes), size=self.batch_size)]
        )

    def _sample_block(self, scene: TrainingExample, rng: np.random.Generator) -> dict[str, Array]:
        centre = scene.xyz[rng.integers(len(scene.xyz))] * [1, 1, 0]
        scaling = np.diag(np.exp(rng.uniform(-0.12, 0.12, 3)) * [rng.choice([-1, 1]), 1, 1])
        translation = [*rng.uniform(-BLOCK_SIDE_M / 2, BLOCK_SIDE_M / 2, 2), rng.normal(0, 0.02)]
        xyz = transform_points(
            scene.xyz, np.column_stack([sample_yaw_augmentation(rng) @ scaling, translation]), centre
        )
        block_indices = np.flatnonzero(
            np.maximum(np.abs(xyz[:, 0]), np.abs(xyz[:, 1])) < BLOCK_SIDE_M / 2 + BLOCK_MARGIN_M
        )
        block_indices = rng.permutation(block_indices)[: 3 * self.config.points]
        indices = block_indices[sample_farthest_indices(xyz[block_indices], self.config.points)]
        rgb = None
        if (
            scene.rgb is not None and rng.random() < 0.7
        ):  # colour dropout, since a few scenes' colours are easy to overfit
            jittered_rgb = scene.rgb[indices] @ (np.eye(3) + rng.normal(0, 0.12, (3, 3))) * rng.uniform(0.6, 1.3)
            rgb = (jittered_rgb + rng.normal(0, 25, 3)).clip(0, 255)
        inputs = build_inputs(compute_block_features(xyz[indices], rgb), self.config, is_per_point=True)
        return inputs | {"labels": scene.labels[indices].astype(np.int64)}
