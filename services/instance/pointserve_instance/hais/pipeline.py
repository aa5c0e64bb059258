"""The HAIS serving pipeline: from an indoor scan to per-point labels and instances."""

from typing import Any, cast

import numpy as np
from scipy.special import expit

from pointserve.cloud import Array, Cloud
from pointserve.engines import EngineConfig, create_sparse_engine
from pointserve.engines.gpu_paths import is_gpu_path_enabled
from pointserve.geometry.boxes import fit_gravity_aligned_box
from pointserve.geometry.voxel_grid import group_indices, voxelize
from pointserve.indoor.alignment import SceneAlignment, estimate_alignment
from pointserve.indoor.ceiling import find_unmodelled_ceiling, get_output_classes, insert_ceiling
from pointserve.models.folder import MAIN_NETWORK, Model
from pointserve.result import Result
from pointserve.schemas import LIDAR_ONLY_OPTIONS, reject_options
from pointserve.synthetic.room import generate_cloud
from pointserve.task import LoadedModel, RequestContext
from pointserve_instance.hais.aggregation import aggregate_proposals, vote_labels_by_centre
from pointserve_instance.hais.backbone_inference import PointPredictions, TiledBackbone, choose_downsampling_size
from pointserve_instance.hais.clustering import ClusteringEngine
from pointserve_instance.hais.config import REFINER_NETWORK, ModelConfig
from pointserve_instance.hais.inputs import Proposals, generate_sample_inputs
from pointserve_instance.hais.refinement import ProposalRefiner
from pointserve_instance.schemas import InstancesOptions

MASK_LOGIT_THRESHOLD = -0.5  # above it, a point stays in its instance
SCORE_THRESHOLD = 0.09  # above it, an instance is reported


def load_model(model: Model, engine_config: EngineConfig) -> LoadedModel:
    pipeline = HaisPipeline(model, engine_config)

    def warm_up(size_fraction: float) -> None:
        room = generate_cloud(size_fraction)
        options = InstancesOptions(units="m", up="z" if size_fraction < 1 else None, votes=1)
        pipeline(room, options, RequestContext())
        # A model may find no instance in the synthetic room, and the later stages must still be compiled.
        xyz = room.xyz[:500].copy()
        thing_label = next(label for label, statistics in enumerate(pipeline.config.usual) if statistics)
        labels = np.full(len(xyz), thing_label, np.int16)
        aggregate_proposals(xyz, labels, pipeline.config, engine=pipeline.clustering_engine)
        fit_gravity_aligned_box(xyz)
        features = np.ones((len(xyz), pipeline.config.size.widths[0]), np.float32)
        pipeline.refiner(xyz, features, Proposals(*group_indices(np.zeros(len(xyz), np.int32), 1)))

    return LoadedModel(pipeline, pipeline.backbone.engine.name, warm_up)


class HaisPipeline:
    def __init__(self, model: Model, engine_config: EngineConfig) -> None:
        self.model, self.config, self.compute_pool = model, ModelConfig.from_card(model.card), engine_config.pool
        network_config, self.classes = self.config.size, get_output_classes(model.card.classes)
        backbone_engine, refiner_engine = (
            create_sparse_engine(model, engine_config, generate_sample_inputs(network_config)[name], name)
            for name in (MAIN_NETWORK, REFINER_NETWORK)
        )
        self.backbone = TiledBackbone(backbone_engine, self.config, self.compute_pool)
        self.refiner = ProposalRefiner(refiner_engine, model.load_weights(), network_config, self.compute_pool)
        clusters_on_gpu = backbone_engine.name == "cuda" and is_gpu_path_enabled("clustering")
        self.clustering_engine = cast(ClusteringEngine, backbone_engine) if clusters_on_gpu else None

    def __call__(self, cloud: Cloud, options: InstancesOptions, context: RequestContext) -> Result:
        reject_options(options, LIDAR_ONLY_OPTIONS, f"is for LiDAR models, and {self.model.name} is an indoor model")
        with self.compute_pool.reserve_thread():
            alignment = estimate_alignment(
                cloud, options.units, options.up, not self.config.size.as_released, context, self.compute_pool
            )
            with context.time_stage("prepare"):
                aligned_xyz = alignment.align_points(cloud)
                rgb = None if cloud.rgb is None else alignment.select_valid(cloud.rgb)
                xyz, inverse_indices = aligned_xyz, np.arange(len(aligned_xyz), dtype=np.int32)
                voxel_size_m = choose_downsampling_size(aligned_xyz, self.config.size)
            if voxel_size_m:
                with context.time_stage("prepare"):
                    voxels = voxelize(aligned_xyz, voxel_size_m)
                with context.time_stage("prepare"):
                    xyz, inverse_indices = voxels.compute_means(aligned_xyz), voxels.inverse_indices
                    rgb = None if rgb is None else voxels.compute_means(rgb)
            is_ceiling = find_unmodelled_ceiling(xyz, self.model.card.classes, context)
            if is_ceiling.any():
                xyz, rgb = xyz.compress(~is_ceiling, axis=0), None if rgb is None else rgb.compress(~is_ceiling, axis=0)
            predictions = self.backbone(xyz, rgb, options.votes or self.config.size.views, context)
            instance_ids, classes, scores = self.extract_instances(xyz, predictions, context)
            with context.time_stage("map_back"):
                arrays = {"labels": predictions.labels, "instance_ids": instance_ids}
                arrays |= {"confidence": predictions.confidence} if options.confidence else {}
                arrays = insert_ceiling(arrays, is_ceiling, len(self.model.card.classes))
                arrays = {name: values.take(inverse_indices) for name, values in arrays.items()}
            instances = self._build_instance_records(
                alignment, aligned_xyz, arrays["instance_ids"], classes, scores, context
            )
            with context.time_stage("map_back"):
                arrays = {name: alignment.scatter_to_input(values) for name, values in arrays.items()}
        details = {"classes": self.classes, "instances": instances, "settings": alignment.get_settings()}
        return Result(self.model.name, arrays, details, alignment.collect_warnings(cloud), context.timings_ms)

    def extract_instances(
        self, xyz: Array, predictions: PointPredictions, context: RequestContext
    ) -> tuple[Array, Array, Array]:
        """Return each point's instance id or -1, and each instance's class and score, by descending score."""
        uses_label_voting = not self.config.size.as_released
        with context.time_stage("aggregate"):
            thing_xyz, offsets, labels, confidence = (
                values.take(predictions.thing_indices, axis=0)
                for values in (xyz, predictions.offsets, predictions.labels, predictions.confidence)
            )
            shifted_xyz = thing_xyz + offsets
        voted_labels = vote_labels_by_centre(shifted_xyz, labels, confidence, context) if uses_label_voting else labels
        proposals, classes = aggregate_proposals(
            shifted_xyz, voted_labels, self.config, context, self.compute_pool, self.clustering_engine
        )
        mask_logits, score_logits = self.refiner(thing_xyz, predictions.features, proposals, context)
        with context.time_stage("refine"):
            scores, proposal_ids = expit(score_logits), proposals.get_proposal_ids()
            # The score head rates only the mask, and a small model more often gets the class wrong.
            if uses_label_voting:
                class_confidence = (confidence * (labels == voted_labels)).take(proposals.point_indices)
                scores = scores * np.sqrt(np.bincount(proposal_ids, class_confidence) / np.diff(proposals.starts))
            in_mask = mask_logits > MASK_LOGIT_THRESHOLD
            point_indices = predictions.thing_indices[proposals.point_indices[in_mask]]
            proposal_ids = proposal_ids[in_mask]
            point_counts = np.bincount(proposal_ids, minlength=len(scores))
            is_kept = (scores > SCORE_THRESHOLD) & (point_counts >= self.config.size.fewest)
            ranked = np.flatnonzero(is_kept)[np.argsort(-scores[is_kept], kind="stable")]
            ranks, instance_ids = np.full(len(scores), -1, np.int32), np.full(len(xyz), -1, np.int32)
            ranks[ranked] = np.arange(len(ranked))
            instance_ids[point_indices] = ranks[proposal_ids]
        return instance_ids, classes[ranked], scores[ranked]

    def _build_instance_records(
        self,
        alignment: SceneAlignment,
        xyz: Array,
        instance_ids: Array,
        classes: Array,
        scores: Array,
        context: RequestContext,
    ) -> list[dict[str, Any]]:
        with context.time_stage("map_back"):
            indices, starts = group_indices(instance_ids, len(classes))
        instances = []
        for i in range(len(classes)):
            with context.time_stage("map_back"):
                points = xyz.take(indices[starts[i] : starts[i + 1]], axis=0)
                box = alignment.transform_box_to_input(fit_gravity_aligned_box(points)).to_json()
                score = round(float(scores[i]), 4)
            instances.append(
                {"id": i, "class": self.classes[classes[i]], "score": score, "points": len(points), "box": box}
            )
        return instances
