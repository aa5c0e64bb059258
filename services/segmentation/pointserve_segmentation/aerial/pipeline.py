"""The aerial pipeline: from a georeferenced cloud of any extent to a class for each point."""

from dataclasses import dataclass

import numpy as np

from pointserve.cloud import CONTEXT_FIELD, Array, Cloud, scatter_to_input_order, select_rows
from pointserve.engines import EngineConfig, create_sparse_engine
from pointserve.engines.base import SparseEngine
from pointserve.errors import InvalidInput, TooLarge
from pointserve.models.asprs_codes import BUILDING, GROUND
from pointserve.models.folder import MAIN_NETWORK, Model
from pointserve.result import Result
from pointserve.schemas import reject_options
from pointserve.task import LoadedModel, RequestContext
from pointserve_segmentation.aerial.asprs import classify_points
from pointserve_segmentation.aerial.blocks import Block, CellIndex, select_local_points, thin_dense_cells
from pointserve_segmentation.aerial.config import (
    CELL_SIZE_M,
    HEAD_NETWORK,
    MAX_BLOCK_SIZE,
    MAX_FIXED_SHAPE_BLOCK_SIZE,
    NetworkConfig,
)
from pointserve_segmentation.aerial.frame import MetricCloud, convert_to_metres
from pointserve_segmentation.aerial.inputs import build_network_inputs, compute_point_features, read_return_types
from pointserve_segmentation.aerial.smoothing import smooth_building_logits
from pointserve_segmentation.aerial.synthetic import generate_sample_inputs, generate_survey
from pointserve_segmentation.aerial.terrain import compute_terrain
from pointserve_segmentation.aerial.units import Classification, estimate_units, select_central_points
from pointserve_segmentation.aerial.wide_roofs import find_wide_roof_points
from pointserve_segmentation.logits import classify_logits
from pointserve_segmentation.schemas import SegmentOptions

HEAD_CHUNK_POINTS = 32_768  # the smallest fixed-shape graph's capacity
MIN_BLOCK_POINTS = 10  # with both margins; fewer are out of range
MAX_BLOCK_POINTS = 2_000_000  # of one cell and its margin after thinning, which is 60 full layers of voxels
MIN_POINTS_PER_CELL, MIN_CHECKED_POINTS = 2, 1000
MAX_SCATTERED_POINTS = 100_000
WARM_UP_POINTS = 4000
STREET_OPTIONS = ("instances", "votes", "extrinsics", "sensor_height", "min_range")


@dataclass(frozen=True)
class AerialPipeline:
    model: Model
    config: NetworkConfig
    backbone: SparseEngine
    head: SparseEngine
    max_block_size: int = MAX_BLOCK_SIZE

    def __call__(self, cloud: Cloud, options: SegmentOptions, context: RequestContext) -> Result:
        card = self.model.card
        reject_options(options, STREET_OPTIONS, f"is for street models, and {self.model.name} is an airborne model")
        with context.time_stage("prepare"):
            points = convert_to_metres(cloud, options.units, options.up)
            _check_extent(points)
            return_types = select_rows(read_return_types(cloud), points.is_in_range)
            is_context, is_target = cloud.fields.get(CONTEXT_FIELD), None
            if is_context is not None and is_context.ndim == 1:
                is_target = select_rows(is_context == 0, points.is_in_range)
        classification = self._classify_points(points, return_types, is_target, options, context)
        if not points.frame.units and self._estimate_units(points, return_types, classification, context) == "ft":
            del points, classification
            result = self(cloud, options.model_copy(update={"units": "ft"}), context)
            result.warnings.append(
                "the cloud declares no units, and its objects' sizes show feet; `units` overrides that"
            )
            return result
        with context.time_stage("map_back"):
            labels, confidence, heights_m, is_labelled = classification
            arrays = {"labels": scatter_to_input_order(labels, is_labelled)}
            if options.confidence:
                arrays["confidence"] = scatter_to_input_order(confidence, is_labelled)
            if options.height_above_ground:
                arrays["height_above_ground"] = np.full(len(cloud), np.nan, np.float32)
                arrays["height_above_ground"][is_labelled] = heights_m / points.height_unit_m
        counts = {
            "in_range": len(labels),
            "near_range": 0,
            "out_of_range": len(cloud) - len(labels) - points.invalid_count,
            "invalid": points.invalid_count,
        }
        units = points.frame.repeatable_units if points.frame.units else "m"
        settings = {"frame": "world", "up": points.frame.up or "z", **({"units": units} if units else {})}
        details = {"classes": card.classes, "counts": counts, "settings": settings}
        return Result(self.model.name, arrays, details, list(cloud.warnings), context.timings_ms)

    def warm_up(self, size_fraction: float) -> None:
        cloud = generate_survey(max(int(WARM_UP_POINTS * size_fraction), 200))
        self(cloud, SegmentOptions(confidence=True, height_above_ground=True), RequestContext())

    def _estimate_units(
        self, points: MetricCloud, return_types: Array, in_metres: Classification, context: RequestContext
    ) -> str:
        def classify_sample(units: str) -> Classification:
            indices = select_central_points(points.xyz, points.centre)
            sample = convert_to_metres(Cloud(points.xyz[indices]), units)
            sample_types = return_types[indices][sample.is_in_range]
            return self._classify_points(sample, sample_types, None, SegmentOptions(confidence=True), context)

        return estimate_units(in_metres, self.model.card.asprs_codes or [], classify_sample)

    def _classify_points(
        self,
        points: MetricCloud,
        return_types: Array,
        is_target: Array | None,
        options: SegmentOptions,
        context: RequestContext,
    ) -> Classification:
        labels, confidence = self._predict_points(points, return_types, is_target, options.confidence, context)
        with context.time_stage("map_back"):
            xyz, is_labelled = points.xyz, points.is_in_range
            if not (is_predicted := labels >= 0).all():
                indices = np.flatnonzero(is_predicted)
                xyz, labels, confidence = (values.take(indices, axis=0) for values in (xyz, labels, confidence))
                is_labelled = is_predicted if is_labelled.all() else scatter_to_input_order(is_predicted, is_labelled)
            class_count, codes = len(self.config.classes), self.model.card.asprs_codes or []
            labels, heights_m = classify_points(
                xyz, labels, labels == class_count, codes, class_count, options.height_above_ground
            )
        return Classification(labels, confidence, heights_m, is_labelled)

    def _predict_points(
        self,
        points: MetricCloud,
        return_types: Array,
        is_target: Array | None,
        needs_confidence: bool,
        context: RequestContext,
    ) -> tuple[Array, Array]:
        """Return the network's label for each point, or -1, and its probability if `needs_confidence`."""
        with context.time_stage("prepare"):
            index, rows = CellIndex(points.xyz, points.centre), None
            _check_density(index, has_units=bool(points.frame.units))
        with context.time_stage("prepare"):
            if thinned := thin_dense_cells(index, return_types):
                xyz, return_types, rows = thinned
                index = CellIndex(xyz, points.centre)
        labels, confidence = np.full(len(index.xyz), -1, np.int16), np.zeros(len(index.xyz), np.float32)
        codes = (self.model.card.asprs_codes or [])[: len(self.config.classes)]
        targets = is_target if is_target is None or rows is None else rows[is_target]
        for block in index.split_into_blocks(self.max_block_size, targets):
            with context.time_stage("prepare"):
                xyz = select_local_points(index.xyz, block.indices, block.origin)
            if len(xyz) >= MIN_BLOCK_POINTS:
                # Around the targets the margin is labelled too, since its ground gives the heights of their vegetation.
                label_count = block.core_count if targets is None else block.network_count
                logits = self._predict_block(block, label_count, xyz, return_types, context)
                if BUILDING in codes:
                    smooth_building_logits(xyz, logits, codes.index(BUILDING))
                indices = block.indices[:label_count]
                block_labels, block_confidence = classify_logits(logits, np.full(logits.shape[1], needs_confidence))
                # An earlier block's core may be this one's margin.
                kept_rows = block.core_count + np.flatnonzero(labels.take(indices[block.core_count :]) >= 0)
                for values, block_values in ((labels, block_labels), (confidence, block_confidence)):
                    block_values[kept_rows] = values.take(indices[kept_rows])
                    values.put(indices, block_values)
        if GROUND in codes and BUILDING in codes:
            with context.time_stage("map_back"):
                indices = find_wide_roof_points(index, labels, codes.index(GROUND), codes.index(BUILDING), len(codes))
                labels[indices] = codes.index(BUILDING)
        return (labels, confidence) if rows is None else (labels[rows], confidence[rows])

    def _predict_block(
        self, block: Block, label_count: int, xyz: Array, return_types: Array, context: RequestContext
    ) -> Array:
        """Return the logits of the block's first `label_count` points."""
        count = block.network_count
        if count > MAX_BLOCK_POINTS:
            raise TooLarge(
                f"{count:,} points remain in a square {3 * CELL_SIZE_M} m wide after downsampling, and the limit is "
                f"{MAX_BLOCK_POINTS:,}; check `units`"
            )
        with context.time_stage("prepare"):
            terrain, is_pit = compute_terrain(xyz)
        with context.time_stage("prepare"):
            tables, feature_source = build_network_inputs(
                xyz[:count], return_types.take(block.indices[:count]), is_pit[:count], terrain, len(self.config.widths)
            )
        with context.time_stage("network"):
            (voxel_features,) = self.backbone.run_network(tables)
            voxel_features = np.ascontiguousarray(voxel_features)
        logits = np.empty((label_count, len(self.config.classes) + 1), np.float32)
        with context.time_stage("network"):
            for start in range(0, label_count, HEAD_CHUNK_POINTS):
                stop = min(start + HEAD_CHUNK_POINTS, label_count)
                features = compute_point_features(feature_source, start, stop, voxel_features)
                logits[start:stop] = self.head.run_network({"features": features})[0]
        return logits


def load_model(model: Model, engine_config: EngineConfig) -> LoadedModel:
    config = NetworkConfig.model_validate(model.card.network)
    samples = generate_sample_inputs(config)
    backbone, head = (
        create_sparse_engine(model, engine_config, samples[name], name) for name in (MAIN_NETWORK, HEAD_NETWORK)
    )
    has_fixed_shapes = backbone.name in ("onnx-cuda", "onnx-tensorrt")
    pipeline = AerialPipeline(
        model, config, backbone, head, MAX_FIXED_SHAPE_BLOCK_SIZE if has_fixed_shapes else MAX_BLOCK_SIZE
    )
    return LoadedModel(pipeline, backbone.name, pipeline.warm_up)


def _check_extent(points: MetricCloud) -> None:
    """Reject a cloud with no usable point, or one whose x and y are undeclared degrees."""
    if not len(points.is_in_range):
        raise InvalidInput("the cloud is empty: it has 0 points")
    if not len(points.xyz):
        raise InvalidInput(
            f"none of the {len(points.is_in_range):,} points is valid: all are NaN, infinite or (0, 0, 0)"
        )
    if len(points.xyz) >= MIN_CHECKED_POINTS and not points.frame.units:
        low, high = np.percentile(points.xyz[:: len(points.xyz) // MIN_CHECKED_POINTS], [1, 99], axis=0)
        if (high - low)[:2].max() < min(0.5, (high - low)[2] / 10):
            raise InvalidInput(
                f"the cloud spans {' × '.join(f'{side:.3g}' for side in high - low)}, so x and y seem to be degrees; "
                "pass units=degrees if they are longitude and latitude, in that order, or project the cloud to metres"
            )


def _check_density(index: CellIndex, has_units: bool) -> None:
    """With declared units the limit is higher, since a survey's tile over water may have only scattered points."""
    if (
        len(index.xyz) >= (MAX_SCATTERED_POINTS if has_units else MIN_CHECKED_POINTS)
        and index.counts.mean() < MIN_POINTS_PER_CELL
    ):
        raise InvalidInput(
            f"the cloud has under {MIN_POINTS_PER_CELL / CELL_SIZE_M**2:.3f} points per square metre, which is too "
            "sparse to classify; pass `units` if it is in mm or cm"
        )
