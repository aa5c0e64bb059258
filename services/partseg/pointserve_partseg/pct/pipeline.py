"""PCT's object pipelines: classification, and part segmentation by category."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from scipy.special import softmax

from pointserve.cloud import Array, Cloud
from pointserve.datasets.names import find_name_index
from pointserve.engines import EngineConfig
from pointserve.engines.batching import DynamicBatcher
from pointserve.engines.onnx.dense import Arrays, create_dense_engine
from pointserve.engines.sampling import create_gpu_sampler
from pointserve.errors import InvalidInput, quote_truncated
from pointserve.geometry.sampling import compute_idw_weights
from pointserve.models.folder import Model
from pointserve.result import Result
from pointserve.task import LoadedModel, Pipeline, RequestContext
from pointserve_partseg.pct.config import FLOAT32_NODE_PATTERN, ModelConfig
from pointserve_partseg.pct.gpu_inputs import BatchedShapeSampler, GpuInputBuilder
from pointserve_partseg.pct.inputs import build_inputs
from pointserve_partseg.pct.reference_preprocessing import build_reference_inputs
from pointserve_partseg.preprocessing.canonical_pose import compute_canonical_pose
from pointserve_partseg.preprocessing.normalization import (
    NormalizedShape,
    convert_to_local_frame,
    format_outlier_warnings,
    normalize_shape,
)
from pointserve_partseg.preprocessing.sampling import (
    DENSE_POINT_COUNT,
    DownsampledShape,
    downsample_shape,
    sample_farthest_indices,
)
from pointserve_partseg.preprocessing.up_axis.estimator import (
    UpAxisEstimate,
    estimate_up_axis,
    estimate_up_axis_by_penalty,
)
from pointserve_partseg.schemas import ClassifyOptions, ObjectOptions, PartsOptions
from pointserve_partseg.synthetic import generate_cloud

# Voxel sizes in the unit ball: for a dense object, by task, and for any other. A voxel's points share a label.
DENSE_VOXEL_SIZES, SPARSE_VOXEL_SIZE = {"classify": 0.03, "parts": 0.02}, 1e-5
TIE_BREAK_FREQUENCIES = np.array([[1.1, 0.5, 1.3], [0.7, 1.7, 0.3], [1.9, 1.0, 2.3]], np.float32)
CONFIDENT_UPRIGHT_LOGIT = 3.0  # an axis whose `upright` logit reaches this gets no penalty
MODEL_PENALTY_WEIGHT = 0.4  # of that penalty, relative to the shared up-axis network's log odds


def load_model(model: Model, config: EngineConfig) -> LoadedModel:
    model.load_weights()  # verifies the checksum
    model_config = ModelConfig.from_card(model.card)
    is_released_classifier = model_config.size.as_given  # it uses neither `float16` nor `sampling`
    engine = create_dense_engine(
        model.get_onnx_path(),
        config,
        max_captured_size=model.card.batch,
        float32_pattern=None if is_released_classifier else FLOAT32_NODE_PATTERN,
    )
    pipeline_class, options_class = (
        (ClassificationPipeline, ClassifyOptions) if model.card.task == "classify" else (PartsPipeline, PartsOptions)
    )
    gpu_sampler = None
    if not is_released_classifier and (sampler := create_gpu_sampler(engine.name, config)):
        builder = GpuInputBuilder(sampler, model_config.size, is_per_point=model.card.task == "parts")
        gpu_sampler = BatchedShapeSampler(builder, model.card.batch)
    pipeline: Pipeline = pipeline_class(model, model_config, DynamicBatcher(engine, model.card.batch), gpu_sampler)
    return LoadedModel(
        pipeline,
        engine.name,
        lambda size_fraction: pipeline(
            replace(generate_cloud(size_fraction), up=None), options_class(), RequestContext()
        ),
    )


class ForwardResult(NamedTuple):
    """The network's outputs for one choice of the up axis."""

    pose: Array
    voxels: DownsampledShape
    sampled_xyz: Array
    outputs: Mapping[str, Array]
    batch_size: int


@dataclass(frozen=True)
class _ObjectPipeline:
    model: Model
    config: ModelConfig
    batcher: DynamicBatcher
    gpu_sampler: BatchedShapeSampler | None

    def run_network(
        self, cloud: Cloud, options: ObjectOptions, context: RequestContext, **extra_inputs: Array
    ) -> tuple[NormalizedShape, UpAxisEstimate, ForwardResult]:
        """Normalize `cloud`, resolve its up axis, and run the network in the canonical pose for that axis."""
        with context.time_stage("prepare"):
            shape = normalize_shape(cloud)

        @cache
        def run_with_up_axis(up: str) -> ForwardResult:
            with context.time_stage("prepare"):
                pose = compute_canonical_pose(shape.surface_xyz, up)
                voxels = self.downsample_points(shape.surface_xyz, pose)
                # A regular grid has many equal distances. A slight smooth warp breaks those ties.
                warped_xyz = voxels.xyz + 0.003 * np.sin(voxels.xyz @ TIE_BREAK_FREQUENCIES)
                if self.gpu_sampler:
                    inputs = self.gpu_sampler(warped_xyz)
                else:
                    points = warped_xyz[sample_farthest_indices(warped_xyz, self.config.size.points)]
                    inputs = build_inputs(points, self.config.size, is_per_point=self.model.card.task == "parts")
            with context.time_stage("network"):
                return ForwardResult(pose, voxels, inputs["points"], *self.batcher(inputs | extra_inputs))

        def compute_penalty(up: str) -> float:
            return max(CONFIDENT_UPRIGHT_LOGIT - float(run_with_up_axis(up).outputs["upright"]), 0)

        declared_up, card = options.up or cloud.up, self.model.card
        if card.up_estimator == "shared":
            up_estimate = estimate_up_axis(
                shape, declared_up, card.up, context, lambda up: MODEL_PENALTY_WEIGHT * compute_penalty(up)
            )
        else:
            up_estimate = estimate_up_axis_by_penalty(declared_up, card.up, compute_penalty)
        return shape, up_estimate, run_with_up_axis(up_estimate.up)

    def downsample_points(self, xyz: Array, pose: Array) -> DownsampledShape:
        return downsample_shape(
            xyz, pose, DENSE_VOXEL_SIZES[self.model.card.task] if len(xyz) > DENSE_POINT_COUNT else SPARSE_VOXEL_SIZE
        )

    def build_result(
        self,
        cloud: Cloud,
        shape: NormalizedShape,
        up_estimate: UpAxisEstimate,
        context: RequestContext,
        arrays: Arrays,
        **details: Any,
    ) -> Result:
        details |= {"up": up_estimate.up, "settings": {"up": up_estimate.up}}
        warnings = [*cloud.warnings, *format_outlier_warnings(len(cloud) - shape.valid_count), *up_estimate.warnings]
        return Result(self.model.name, arrays, details, warnings, context.timings_ms)


class ClassificationPipeline(_ObjectPipeline):
    def __call__(self, cloud: Cloud, options: ClassifyOptions, context: RequestContext) -> Result:
        cloud = convert_to_local_frame(cloud, options.units).cloud
        if self.config.size.as_given:
            shape, up_estimate, inputs = build_reference_inputs(
                cloud, options.up or cloud.up, self.config.size, context
            )
            with context.time_stage("network"):
                outputs, batch_size = self.batcher(inputs)
        else:
            shape, up_estimate, (*_, outputs, batch_size) = self.run_network(cloud, options, context)
        scores, names = softmax(outputs["logits"].astype(float)), self.model.card.classes
        top = [
            {"class": names[i], "score": scores[i].item()} for i in np.argsort(-scores, kind="stable")[: options.top]
        ]
        return self.build_result(cloud, shape, up_estimate, context, {}, top=top, batch=batch_size)


class PartsPipeline(_ObjectPipeline):
    def __call__(self, cloud: Cloud, options: PartsOptions, context: RequestContext) -> Result:
        if options.prompt:
            raise InvalidInput(f"{self.model.name} takes a `category`, not a `prompt`; omit `model`")
        if options.views or options.aggregate:
            raise InvalidInput("`views` and `aggregate` need a `prompt`")
        cloud = convert_to_local_frame(cloud, options.units).cloud
        categories = list(self.config.categories)
        requested_category = None if options.category is None else self._resolve_category(options.category, categories)
        one_hot = np.float32(1) * (np.array(categories) == requested_category)  # all zeros: the network infers it
        shape, up_estimate, forward_result = self.run_network(cloud, options, context, category=one_hot)
        category = requested_category or categories[int(forward_result.outputs["categories"].argmax())]
        part_indices = self.config.categories[category]
        with context.time_stage("map_back"):
            voxels = (
                self.downsample_points(shape.xyz[: shape.valid_count], forward_result.pose)
                if shape.is_mesh
                else forward_result.voxels
            )
            sources, weights = compute_idw_weights(voxels.xyz, forward_result.sampled_xyz)
            sampled_probabilities = softmax(forward_result.outputs["logits"][:, part_indices], axis=1)
            probabilities = np.einsum("ij,ijk->ik", weights, sampled_probabilities.take(sources, axis=0))
            arrays = {"labels": probabilities.argmax(axis=1).astype(np.int16)}
            arrays |= {"confidence": probabilities.max(axis=1)} if options.confidence else {}
            arrays = {
                name: shape.scatter_to_input_order(values.take(voxels.inverse_indices))
                for name, values in arrays.items()
            }
        classes = [self.model.card.classes[index].rpartition("/")[2] for index in part_indices]
        return self.build_result(
            cloud,
            shape,
            up_estimate,
            context,
            arrays,
            classes=classes,
            category=category,
            batch=forward_result.batch_size,
        )

    def _resolve_category(self, name: str, categories: list[str]) -> str:
        if (index := find_name_index(name, categories)) is not None:
            return categories[index]
        raise InvalidInput(
            f"{self.model.name} has no category {quote_truncated(name)}; it has: {', '.join(categories)}"
        )
