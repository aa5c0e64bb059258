"""Running the backbone over a scene tile by tile, with test-time augmentation."""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from pointserve.cloud import Array
from pointserve.engines.base import SparseEngine
from pointserve.engines.unet import UNetInputs, UNetOutputs, run_unet
from pointserve.errors import TooLarge
from pointserve.geometry.tiles import Tile, split_into_tiles
from pointserve.geometry.transforms import make_yaw_rotation, transform_points
from pointserve.geometry.voxel_grid import voxelize
from pointserve.runtime.compute_pool import ComputePool
from pointserve.task import RequestContext
from pointserve_instance.hais.config import ModelConfig, NetworkConfig
from pointserve_instance.hais.inputs import compute_point_features
from pointserve_instance.hais.vote_kernels import accumulate_probabilities, gather_shifted_logits

MAX_TILE_SIZE_M, TILE_MARGIN_M = 16.0, 1.5  # the margin is context around a tile's core
# Points per tile, which bound a network call's memory and the cancellation latency. The released model must see a full
# room at ScanNet's density.
TARGET_POINT_COUNT, RELEASED_TARGET_POINT_COUNT = 120_000, 400_000
MIN_TILE_SIZE_M = 4.0  # `MAX_TILE_SIZE_M` is reduced at most to this, to meet the target point count
MAX_TILE_POINT_COUNT = 1_000_000  # after downsampling: several times what the surfaces of any building give
CHUNK_POINT_COUNT = 16_384  # whose softmax is one task of the compute pool
RELEASED_POINTS_PER_M2 = 2500  # the density of ScanNet's meshes
# Rotations by multiples of 90° and reflections preserve the grid, so every augmentation has the same voxels.
AUGMENTATION_TRANSFORMS = [
    (make_yaw_rotation(np.pi / 2 * quadrant).round() * [1, flip, 1]).astype(np.float32)
    for quadrant, flip in ((0, 1), (2, 1), (1, -1), (3, -1), (1, 1), (3, 1), (0, -1), (2, -1))
]


class PointPredictions(NamedTuple):
    """The backbone's outputs for each point."""

    labels: Array
    confidence: Array
    offsets: Array
    thing_indices: Array  # the points whose class forms instances
    features: Array  # of the points in `thing_indices`


def choose_downsampling_size(xyz: Array, network_config: NetworkConfig) -> float | None:
    """Return the voxel size in metres to downsample `xyz` to, or None if it needs no downsampling."""
    if not network_config.as_released:
        return network_config.voxel
    # A surface crosses about 1.25 voxels for each voxel face of its area.
    density = 1.25 * len(xyz) / (len(voxelize(xyz, 0.1)) * 0.1**2)
    return (1.25 / RELEASED_POINTS_PER_M2) ** 0.5 if density > 1.5 * RELEASED_POINTS_PER_M2 else None


def choose_tile_size(xyz: Array, target_count: int, context: RequestContext) -> float:
    """Return the largest tile size at which no tile exceeds `target_count` points, down to `MIN_TILE_SIZE_M`."""
    tile_size_m, point_count = MAX_TILE_SIZE_M, len(xyz)
    while point_count > target_count:
        point_count = 0
        for tile in split_into_tiles(xyz, tile_size_m, TILE_MARGIN_M):
            with context.time_stage("prepare"):
                point_count = max(point_count, len(tile.indices))
        if point_count <= target_count or tile_size_m <= MIN_TILE_SIZE_M:
            break
        tile_size_m = max(0.75 * tile_size_m, MIN_TILE_SIZE_M)
    if point_count > MAX_TILE_POINT_COUNT:
        raise TooLarge(
            f"{point_count:,} points remain in a tile {tile_size_m + 2 * TILE_MARGIN_M:g} m wide after downsampling, "
            f"and the limit is {MAX_TILE_POINT_COUNT:,}; send one storey at a time"
        )
    return tile_size_m


class TiledBackbone(NamedTuple):
    engine: SparseEngine
    config: ModelConfig
    compute_pool: ComputePool

    def __call__(self, xyz: Array, rgb: Array | None, vote_count: int, context: RequestContext) -> PointPredictions:
        target_count = RELEASED_TARGET_POINT_COUNT if self.config.size.as_released else TARGET_POINT_COUNT
        merged, thing_indices, features = _allocate_predictions(len(xyz)), [], []
        for tile in split_into_tiles(xyz, choose_tile_size(xyz, target_count, context), TILE_MARGIN_M):
            predictions, indices = self._predict_tile(xyz, rgb, tile, vote_count, context), tile.indices[tile.core_mask]
            if len(indices) == len(xyz):
                return predictions
            merged.labels[indices], merged.confidence[indices], merged.offsets[indices] = predictions[:3]
            thing_indices.append(indices.take(predictions.thing_indices))
            features.append(predictions.features)
        return merged._replace(thing_indices=np.concatenate(thing_indices), features=np.concatenate(features))

    def _predict_tile(
        self, xyz: Array, rgb: Array | None, tile: Tile, vote_count: int, context: RequestContext
    ) -> PointPredictions:
        """Predict the tile's core: averages over the augmentations, with the first augmentation's features."""
        transforms, core_indices = AUGMENTATION_TRANSFORMS[:vote_count], np.flatnonzero(tile.core_mask)
        if len(tile.indices) < len(xyz):
            xyz, rgb = xyz.take(tile.indices, axis=0), None if rgb is None else rgb.take(tile.indices, axis=0)

        def iter_inputs() -> Iterator[UNetInputs]:
            for transform in transforms:
                with context.time_stage("prepare"):
                    inputs = compute_point_features(transform_points(xyz, transform), rgb, self.config.size)
                yield inputs

        predictions = _allocate_predictions(len(core_indices))
        probabilities = np.zeros((len(core_indices), len(self.config.usual)), np.float32)
        chunks = [slice(start, start + CHUNK_POINT_COUNT) for start in range(0, len(core_indices), CHUNK_POINT_COUNT)]
        votes = run_unet(self.engine, iter_inputs(), len(self.config.size.widths), self.compute_pool, context)
        for transform, outputs in zip(transforms, votes, strict=True):
            with context.time_stage("network"):
                outputs = outputs._replace(voxel_indices=outputs.voxel_indices.take(core_indices))
                add_vote = partial(_add_vote, outputs, transform, 1 / vote_count, probabilities, predictions)
                self.compute_pool.map(add_vote, chunks)
                if transform is transforms[0]:
                    voxel_features, first_voxel_indices = outputs.values[2], outputs.voxel_indices
        with context.time_stage("network"):
            is_thing = np.array([bool(statistics) for statistics in self.config.usual])
            thing_indices = np.flatnonzero(is_thing.take(predictions.labels)).astype(np.int32)
            features = voxel_features.take(first_voxel_indices.take(thing_indices), axis=0)
        return predictions._replace(thing_indices=thing_indices, features=features)


def _allocate_predictions(point_count: int) -> PointPredictions:
    """Return predictions with zero offsets and no things."""
    labels, confidence = np.empty(point_count, np.int16), np.empty(point_count, np.float32)
    return PointPredictions(labels, confidence, np.zeros((point_count, 3), np.float32), np.empty(0), np.empty(0))


def _add_vote(
    outputs: UNetOutputs,
    transform: Array,
    weight: float,
    probabilities: Array,
    predictions: PointPredictions,
    chunk: slice,
) -> None:
    """Add one augmentation's `outputs` to `probabilities` and `predictions`, for the points in `chunk`."""
    logits, voxel_offsets, _ = outputs.values
    voxel_indices, exponentials = outputs.voxel_indices[chunk], np.empty_like(probabilities[chunk])
    gather_shifted_logits(np.ascontiguousarray(logits), voxel_indices, exponentials)
    np.exp(exponentials, out=exponentials)
    accumulate_probabilities(
        exponentials, weight, probabilities[chunk], predictions.labels[chunk], predictions.confidence[chunk]
    )
    predictions.offsets[chunk] += transform_points(voxel_offsets.take(voxel_indices, axis=0), transform.T * weight)
