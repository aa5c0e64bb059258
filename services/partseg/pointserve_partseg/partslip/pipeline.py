"""The PartSLIP pipeline: from an object and a prompt to part labels and instances."""

from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from pointserve.cloud import Array, Cloud
from pointserve.engines import EngineConfig
from pointserve.errors import InvalidInput, NotFound, quote_truncated
from pointserve.geometry.boxes import fit_gravity_aligned_box
from pointserve.geometry.transforms import TO_Z_UP, transform_points
from pointserve.geometry.voxel_grid import group_indices
from pointserve.models.folder import Model
from pointserve.result import Result
from pointserve.task import LoadedModel, RequestContext
from pointserve_partseg.partslip.feature_extractor import SceneFeatureExtractor, get_shared_extractor
from pointserve_partseg.partslip.prompt import MAX_NAME_COUNT, normalize_part_name, split_prompt
from pointserve_partseg.partslip.prompt_offsets import PromptOffsets, find_sibling_model, resolve_base_model
from pointserve_partseg.partslip.rendering.annotation import draw_annotated_views
from pointserve_partseg.partslip.scene_features import SceneFeatures
from pointserve_partseg.partslip.voting.instances import group_instances
from pointserve_partseg.partslip.voting.votes import PartVotes, apply_offsets, assign_labels, compute_votes
from pointserve_partseg.preprocessing.normalization import LocalFrame, convert_to_local_frame, format_outlier_warnings
from pointserve_partseg.preprocessing.up_axis.estimator import UpAxisEstimate
from pointserve_partseg.schemas import PartsOptions
from pointserve_partseg.synthetic import generate_cloud


def load_model(model: Model, config: EngineConfig) -> LoadedModel:
    """A tuned model loads the detector on its first request. In Triton, its base model handles those instead."""
    pipeline = PartSlipPipeline(model, config)
    if model.card.base:
        return LoadedModel(pipeline, f"{model.card.base}'s", lambda _: None)
    options = PartsOptions.model_validate({"prompt": "leg"})
    engine_name = pipeline.extractor.detector.engine_name
    return LoadedModel(
        pipeline,
        engine_name,
        lambda size_fraction: pipeline(replace(generate_cloud(size_fraction), up=None), options, RequestContext()),
    )


class PartSlipPipeline:
    def __init__(self, model: Model, config: EngineConfig) -> None:
        self._offsets, self._config = PromptOffsets.from_model(model), config

    @cached_property
    def extractor(self) -> SceneFeatureExtractor:
        return get_shared_extractor(resolve_base_model(self._offsets.model), self._config)

    def __call__(self, cloud: Cloud, options: PartsOptions, context: RequestContext) -> Result:
        prompt_offsets = self._resolve_offsets(options.model)
        names = _resolve_part_names(options, prompt_offsets.model)
        with context.time_stage("prepare"):
            frame = convert_to_local_frame(cloud, options.units)
        declared_up = options.up or frame.cloud.up
        scene, is_cached = self.extractor.get_features(frame.cloud, declared_up, options.aggregate, context)
        up_estimate = (
            UpAxisEstimate(declared_up) if declared_up else scene.up_estimate
        )  # a cached scene may hold an estimate
        with context.time_stage("vote"):
            votes = self._compute_votes(scene, list(map(normalize_part_name, names)), prompt_offsets)
            labels = assign_labels(scene, votes)
        with context.time_stage("group"):
            instance_ids, instance_labels, scores = group_instances(scene, votes, labels)
            arrays = {
                "labels": _scatter_to_points(scene, labels, -1),
                "instance_ids": _scatter_to_points(scene, instance_ids, -1),
            }
            if options.confidence:
                confidence = (
                    votes.superpoint_votes[np.arange(len(labels)), labels]
                    * votes.presence_scores[labels]
                    * (labels >= 0)
                )
                arrays["confidence"] = _scatter_to_points(scene, confidence.astype(np.float32), 0)
            details = {
                "classes": names,
                "parts": _summarize_parts(names, votes, arrays["labels"]),
                "instances": _summarize_instances(
                    frame, up_estimate.up, arrays["instance_ids"], [names[label] for label in instance_labels], scores
                ),
                "cached": is_cached,
                "settings": {"up": up_estimate.up},
            }
        if options.views:
            with context.time_stage("views"):
                details["views"] = draw_annotated_views(scene, votes.box_weights, names)
        warnings = [
            *cloud.warnings,
            *format_outlier_warnings(int((scene.superpoint_ids < 0).sum())),
            *up_estimate.warnings,
        ]
        warnings += self._collect_warnings(names, prompt_offsets)
        return Result(prompt_offsets.model.name, arrays, details, warnings, context.timings_ms)

    def _resolve_offsets(self, name: str | None) -> PromptOffsets:
        """Find the model `name`. In Triton a base model also serves its tuned models, to share its memory and cache."""
        if name in (None, self._offsets.model.name) or self._offsets.model.card.base:
            return self._offsets
        model = find_sibling_model(self._offsets.model, name)
        if model is None or model.card.base != self._offsets.model.name:
            raise NotFound(f"there is no model {quote_truncated(name)} tuned from {self._offsets.model.name}")
        return PromptOffsets.from_model(model)

    def _compute_votes(self, scene: SceneFeatures, names: list[str], prompt_offsets: PromptOffsets) -> PartVotes:
        """Vote in alphabetical order, so that even rounding errors are independent of the order of `names`."""
        sorted_names = sorted(names)
        votes = compute_votes(scene, self.extractor.detector.encode_text(sorted_names), self.extractor.calibration)
        if columns := [i for i, name in enumerate(sorted_names) if name in prompt_offsets.offsets]:
            votes = apply_offsets(
                scene, votes, columns, np.stack([prompt_offsets.offsets[sorted_names[i]] for i in columns])
            )
        prompt_order = [sorted_names.index(name) for name in names]
        return PartVotes(
            votes.superpoint_votes[:, prompt_order],
            votes.presence_scores[prompt_order],
            [weights[:, prompt_order] for weights in votes.box_weights],
        )

    def _collect_warnings(self, names: list[str], prompt_offsets: PromptOffsets) -> list[str]:
        truncated_names = [
            name for name in names if not self.extractor.detector.is_within_token_limit(normalize_part_name(name))
        ]
        untuned_names = [
            name for name in names if prompt_offsets.offsets and normalize_part_name(name) not in prompt_offsets.offsets
        ]
        return [
            *(
                f"{quote_truncated(name)} was truncated to the detector's token limit; use a short English name"
                for name in truncated_names
            ),
            *(
                f"{prompt_offsets.model.name} was not tuned for {quote_truncated(name)}, which is detected zero-shot"
                for name in untuned_names
            ),
        ]


def _resolve_part_names(options: PartsOptions, model: Model) -> list[str]:
    if options.prompt is not None:
        return split_prompt(options.prompt)
    if options.category is None and 0 < len(model.card.classes) <= MAX_NAME_COUNT:
        return list(model.card.classes)
    suffix = "" if options.category is None else ", not a `category`"
    raise InvalidInput(f"{model.name} needs a `prompt`{suffix}: comma-separated part names, such as lid,handle")


def _scatter_to_points(scene: SceneFeatures, values: Array, fill_value: int) -> Array:
    """Map per-superpoint `values` to the input points. An invalid point gets `fill_value`."""
    point_values: Array = np.append(values, values.dtype.type(fill_value)).take(scene.superpoint_ids)
    return point_values


def _summarize_parts(names: list[str], votes: PartVotes, labels: Array) -> list[dict[str, Any]]:
    counts = np.bincount(labels + 1, minlength=len(names) + 1)[1:].tolist()
    return [
        {"class": name, "found": count > 0, "score": round(float(score), 3), "points": count}
        for name, score, count in zip(names, votes.presence_scores, counts, strict=True)
    ]


def _summarize_instances(
    frame: LocalFrame, up: str, instance_ids: Array, names: list[str], scores: Array
) -> list[dict[str, Any]]:
    (indices, starts), rotation, instances = group_indices(instance_ids, len(names)), TO_Z_UP[up], []
    for i, (name, score) in enumerate(zip(names, scores, strict=True)):
        xyz = frame.cloud.xyz[indices[starts[i] : starts[i + 1]]]
        box = (
            fit_gravity_aligned_box(transform_points(xyz, rotation, xyz[0]))
            .transform_to_input(rotation, xyz[0])
            .transform_to_input(frame.matrix, frame.origin)
            .to_json()
        )
        instances.append({"id": i, "class": name, "score": round(float(score), 3), "points": len(xyz), "box": box})
    return instances
