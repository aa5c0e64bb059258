"""Indoor semantic segmentation with PCT, block by block."""

from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
from scipy.special import softmax

from pointserve.cloud import Array, Cloud
from pointserve.engines import EngineConfig
from pointserve.engines.onnx.dense import DenseEngine, create_dense_engine
from pointserve.engines.sampling import create_gpu_sampler
from pointserve.geometry.sampling import compute_idw_weights
from pointserve.geometry.transforms import make_yaw_rotation
from pointserve.geometry.voxel_grid import voxelize
from pointserve.indoor.alignment import estimate_alignment
from pointserve.indoor.ceiling import find_unmodelled_ceiling, get_output_classes, insert_ceiling
from pointserve.models.folder import Model
from pointserve.result import Result
from pointserve.runtime.compute_pool import ComputePool
from pointserve.schemas import LIDAR_ONLY_OPTIONS, reject_options
from pointserve.synthetic.room import generate_cloud
from pointserve.task import LoadedModel, RequestContext
from pointserve_partseg.pct.blocks import VOXEL_SIZE_M, compute_block_features, iter_blocks
from pointserve_partseg.pct.config import FLOAT32_NODE_PATTERN, ModelConfig, NetworkConfig
from pointserve_partseg.pct.gpu_inputs import GpuInputBuilder
from pointserve_partseg.pct.inputs import build_inputs
from pointserve_partseg.preprocessing.batching import stack_inputs
from pointserve_partseg.preprocessing.sampling import find_outermost_index, sample_farthest_indices

BLOCK_BATCH_SIZE = 16  # blocks per network call
Block = tuple[Array, Array, Array]  # as `iter_blocks` yields it


def load_model(model: Model, config: EngineConfig) -> LoadedModel:
    model.load_weights()  # verifies the checksum
    network_config = ModelConfig.from_card(model.card).size
    engine = create_dense_engine(model.get_onnx_path(), config, float32_pattern=FLOAT32_NODE_PATTERN)
    sampler = create_gpu_sampler(engine.name, config)
    gpu_builder = GpuInputBuilder(sampler, network_config, is_per_point=True) if sampler else None
    pipeline = IndoorPipeline(model, network_config, engine, config.pool, gpu_builder)

    def warm_up(size_fraction: float) -> None:
        cloud = generate_cloud(min(size_fraction, 0.2))
        units, up = (None, None) if size_fraction >= 1 else ("m", "z")  # a probe has too few points to estimate them
        xyz = estimate_alignment(cloud, units, up, align_walls=True).align_points(cloud) * min(10 * size_fraction, 1)
        pipeline.label_voxels(xyz, cloud.rgb, 1, RequestContext())

    return LoadedModel(pipeline, pipeline.engine.name, warm_up)


@dataclass(frozen=True)
class IndoorPipeline:
    model: Model
    config: NetworkConfig
    engine: DenseEngine
    compute_pool: ComputePool
    gpu_builder: GpuInputBuilder | None

    def __call__(self, cloud: Cloud, options: Any, context: RequestContext) -> Result:
        """`options` are those of /v1/segment."""
        is_indoor = f"{self.model.name} is an indoor model"
        reject_options(options, LIDAR_ONLY_OPTIONS, f"is for LiDAR models, and {is_indoor}")
        reject_options(options, ["height_above_ground"], f"is for airborne models, and {is_indoor}")
        reject_options(options, ["instances"], f"is for street models, and {is_indoor}; use the task instances")
        alignment = estimate_alignment(
            cloud, options.units, options.up, align_walls=True, context=context, pool=self.compute_pool
        )
        with context.time_stage("prepare"):
            xyz = alignment.align_points(cloud)
        arrays, inverse_indices = self.label_voxels(
            xyz, None if cloud.rgb is None else alignment.select_valid(cloud.rgb), options.votes, context
        )
        with context.time_stage("map_back"):
            arrays = arrays if options.confidence else {"labels": arrays["labels"]}
            arrays = {name: alignment.scatter_to_input(values.take(inverse_indices)) for name, values in arrays.items()}
        counts = {"in_range": len(xyz), "near_range": 0, "out_of_range": 0, "invalid": len(cloud) - len(xyz)}
        details = {
            "classes": get_output_classes(self.model.card.classes),
            "counts": counts,
            "settings": alignment.get_settings(),
        }
        return Result(self.model.name, arrays, details, alignment.collect_warnings(cloud), context.timings_ms)

    def label_voxels(
        self, xyz: Array, rgb: Array | None, rotation_count: int, context: RequestContext
    ) -> tuple[dict[str, Array], Array]:
        """Return each voxel's label and confidence, and each point's voxel index."""
        with context.time_stage("prepare"):
            voxels = voxelize(xyz, VOXEL_SIZE_M)
        with context.time_stage("prepare"):  # entered again, to check for cancellation
            xyz, rgb = voxels.compute_means(xyz), None if rgb is None else voxels.compute_means(rgb)
        is_ceiling = find_unmodelled_ceiling(xyz, self.model.card.classes, context)
        probabilities = self._predict_probabilities(
            xyz[~is_ceiling], None if rgb is None else rgb[~is_ceiling], rotation_count, context
        )
        with context.time_stage("map_back"):
            labels = probabilities.argmax(axis=1)
            arrays = {"labels": labels.astype(np.int16), "confidence": probabilities[np.arange(len(labels)), labels]}
            return insert_ceiling(arrays, is_ceiling, len(self.model.card.classes)), voxels.inverse_indices

    def _predict_probabilities(
        self, xyz: Array, rgb: Array | None, rotation_count: int, context: RequestContext
    ) -> Array:
        """Return (N, classes) probabilities, averaged over `rotation_count` yaw rotations."""
        probabilities = np.zeros((len(xyz), len(self.model.card.classes)), np.float32)
        for rotation_index in range(rotation_count):
            blocks = iter_blocks(xyz @ make_yaw_rotation((np.pi / 2 + 0.005) * rotation_index).astype(np.float32))
            while batch := list(islice(blocks, BLOCK_BATCH_SIZE)):
                with context.time_stage("prepare"):
                    inputs, interpolations = self.prepare_blocks(batch, rgb)
                with context.time_stage("network"):
                    outputs = softmax(self.engine(stack_inputs(inputs))["logits"], axis=2)
                with context.time_stage("map_back"):
                    for (indices, core_mask, _), (sources, weights), output in zip(
                        batch, interpolations, outputs, strict=True
                    ):
                        probabilities[indices[core_mask]] += np.einsum(
                            "ij,ijk->ik", weights / rotation_count, output[sources]
                        )
        return probabilities

    def prepare_blocks(
        self, blocks: list[Block], rgb: Array | None
    ) -> tuple[list[dict[str, Array]], list[tuple[Array, Array]]]:
        """Return each block's network inputs, and the indices and weights that interpolate its outputs to its core."""

        def gather_sample(block: Block, sampled: Array) -> tuple[Array, tuple[Array, Array]]:
            indices, core_mask, block_xyz = block
            features = compute_block_features(block_xyz[sampled], None if rgb is None else rgb[indices[sampled]])
            return features, (block_xyz[core_mask], block_xyz[sampled])

        def prepare_block(block: Block) -> tuple[dict[str, Array], tuple[Array, Array]]:
            features, interpolation = gather_sample(block, sample_farthest_indices(block[2], self.config.points))
            return build_inputs(features, self.config, is_per_point=True), compute_idw_weights(*interpolation)

        if self.gpu_builder:
            clouds = [block_xyz for _, _, block_xyz in blocks]
            first_indices = list(self.compute_pool.map(find_outermost_index, clouds))
            samples = self.gpu_builder.sample_farthest_indices(clouds, first_indices)
            return self.gpu_builder.build_inputs(*zip(*map(gather_sample, blocks, samples), strict=True))
        inputs, interpolations = zip(*self.compute_pool.map(prepare_block, blocks), strict=True)
        return list(inputs), list(interpolations)
