"""The segmentation pipeline: from a cloud to a label per point, for any network that implements `Predictor`."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple, Protocol

import numpy as np

from pointserve.cloud import Array, Cloud
from pointserve.engines.base import VoxelLogits
from pointserve.geometry.coordinate_frame import resolve_declared_frame
from pointserve.geometry.transforms import TO_Z_UP
from pointserve.models.folder import Model
from pointserve.result import Result
from pointserve.schemas import reject_options
from pointserve.task import RequestContext
from pointserve_segmentation.label_propagation import (
    MAX_DEVICE_TARGET_COUNT,
    LabelSources,
    find_label_sources,
    predict_labels_on_device,
    propagate_to_input,
)
from pointserve_segmentation.logits import classify_logits, find_runner_ups
from pointserve_segmentation.objects.extractor import ObjectExtractor
from pointserve_segmentation.objects.sizes import check_has_countable_class
from pointserve_segmentation.preprocessing import kernels
from pointserve_segmentation.preprocessing.chunks import ChunkedPredictor, Predictions
from pointserve_segmentation.preprocessing.ground import MAX_SINGLE_SCAN_POINTS, is_sparse
from pointserve_segmentation.preprocessing.preprocessor import PreprocessedCloud, ScanPreprocessor
from pointserve_segmentation.preprocessing.sensor import CroppedScan
from pointserve_segmentation.preprocessing.tiling import Tiling
from pointserve_segmentation.schemas import SegmentOptions
from pointserve_segmentation.synthetic import generate_cloud, generate_street_scan
from pointserve_segmentation.temporal import LEVELLING_ROTATION_KEY, RUNNER_UP_KEY, VIEW_INDEX_KEY
from pointserve_segmentation.temporal.views import transform_to_view

TTA_TRANSLATION_STD_M = 0.1  # along each axis, in test-time augmentation


class Predictor(Protocol):
    """A network on (N, 4) float32 points, x, y, z and intensity, that lie strictly inside its bounds. Thread-safe."""

    def predict_logits(self, points: Array) -> VoxelLogits:
        """Return (V, classes) float32 logits and (N,) int32 indices into them."""

    def predict_labels(self, points: Array) -> Array:
        """Return (N,) int16 labels. A subclass need override this only if it has a faster way."""
        logits, voxel_indices = self.predict_logits(points)
        labels: Array = logits.argmax(axis=1).astype(np.int16)[voxel_indices]
        return labels


class Segmentation(NamedTuple):
    arrays: Predictions  # in input order
    predicted_count: int  # points labelled by the network
    labelled_count: int  # those, and points labelled by propagation


@dataclass(frozen=True)
class SegmentationPipeline:
    model: Model
    predictor: Predictor
    preprocessor: ScanPreprocessor

    @cached_property
    def object_extractor(self) -> ObjectExtractor:
        return ObjectExtractor.from_card(self.model.card)

    def __call__(self, cloud: Cloud, options: SegmentOptions, context: RequestContext) -> Result:
        reject_options(
            options, ["height_above_ground"], f"is for airborne models, and {self.model.name} is a street model"
        )
        if options.instances:
            check_has_countable_class(self.model.name, self.model.card)
        preprocessed = self.preprocessor.preprocess(cloud, options, context, previous_settings=context.session_state)
        segmentation = self._segment_cloud(preprocessed, len(cloud), options, context)
        counts = _count_points(segmentation, preprocessed.valid_count, len(cloud))
        warnings = [*cloud.warnings, *preprocessed.warnings, *self._collect_warnings(preprocessed, segmentation)]
        details: dict[str, Any] = {
            "classes": self.model.card.classes,
            "counts": counts,
            "settings": preprocessed.settings,
        }
        arrays = segmentation.arrays
        if options.temporal:  # for the session, which removes it
            details[LEVELLING_ROTATION_KEY] = _get_levelling_rotation(preprocessed, options).tolist()
        if options.instances:
            frame = resolve_declared_frame(cloud, options.units, options.up)
            confidence = arrays["confidence"] if options.confidence else arrays.pop("confidence")
            arrays["instance_ids"], details["instances"] = self.object_extractor.extract_objects(
                cloud.xyz, arrays["labels"], confidence, frame, _get_levelling_rotation(preprocessed, options), context
            )
        return Result(self.model.name, arrays, details, warnings, context.timings_ms)

    def warm_up(self, size_fraction: float) -> None:
        self(generate_cloud(size_fraction), SegmentOptions(), RequestContext())
        if size_fraction >= 1:
            # A small map also runs re-centring, tiling, ground interpolation, augmentation and objects.
            scans = [generate_street_scan(0.02) + np.array([x, 0, 0, 0]) for x in (1000, 1150)]
            options = SegmentOptions(votes=2, confidence=True, instances=bool(self.object_extractor.is_countable.any()))
            self(Cloud.from_array(np.concatenate(scans)), options, RequestContext(session_state={VIEW_INDEX_KEY: 1}))

    def _segment_cloud(
        self, preprocessed: PreprocessedCloud, point_count: int, options: SegmentOptions, context: RequestContext
    ) -> Segmentation:
        if isinstance(preprocessed.content, CroppedScan):
            is_world_frame = "frame" in preprocessed.settings
            return self._segment_scan(preprocessed.content, is_world_frame, options, context)
        intensity_scale = preprocessed.sensor.intensity_scale or 0
        return self._segment_tiles(preprocessed.content, point_count, intensity_scale, options, context)

    def _segment_scan(
        self, scan: CroppedScan, is_world_frame: bool, options: SegmentOptions, context: RequestContext
    ) -> Segmentation:
        if scan.device_partition and self._can_label_on_device(scan, options, context):
            with context.time_stage("network"):
                labels = predict_labels_on_device(scan, self.preprocessor.bounds)
            with context.time_stage("map_back"):
                return Segmentation({"labels": labels}, scan.inside_count, int(np.count_nonzero(labels >= 0)))
        wait_for_label_sources = self._submit_label_source_search(scan, context)
        predictions = self._predict_in_chunks(scan, is_world_frame, options, context)
        label_sources = wait_for_label_sources()
        with context.time_stage("map_back"):
            arrays = {name: propagate_to_input(values, scan, label_sources) for name, values in predictions.items()}
        return Segmentation(arrays, scan.inside_count, scan.inside_count + len(label_sources.target_indices))

    def _can_label_on_device(self, scan: CroppedScan, options: SegmentOptions, context: RequestContext) -> bool:
        """Return whether only labels are needed, from the unmodified `scan.inside_points`."""
        with context.time_stage("prepare"):
            return not (
                _needs_logits(options)
                or context.session_state.get(VIEW_INDEX_KEY)
                or scan.outside_count > MAX_DEVICE_TARGET_COUNT
                or is_sparse(scan.inside_points, self.preprocessor.training_spacing_m)
            )

    def _segment_tiles(
        self, tiling: Tiling, point_count: int, intensity_scale: float, options: SegmentOptions, context: RequestContext
    ) -> Segmentation:
        arrays, predicted_count = {"labels": np.full(point_count, -1, np.int16)}, 0
        if options.confidence or options.instances:
            arrays["confidence"] = np.zeros(point_count, np.float32)
        if options.temporal:
            arrays[RUNNER_UP_KEY] = np.full(point_count, -1, np.int16)
        for tile in tiling.iter_tiles(context):
            scan = self.preprocessor.align_tile(tile, intensity_scale, context)
            if scan.inside_count:
                for name, values in self._segment_scan(scan, True, options, context).arrays.items():
                    arrays[name][tile.core_indices] = values[tile.core_mask]
                predicted_count += int(np.count_nonzero(tile.core_mask & scan.compute_inside_mask()))
        return Segmentation(arrays, predicted_count, int(np.count_nonzero(arrays["labels"] >= 0)))

    def _submit_label_source_search(self, scan: CroppedScan, context: RequestContext) -> Callable[[], LabelSources]:
        """Return a function that gives the search's result.

        A small scan's search is too short to need cancellation, so it may run on another thread beside the network.
        """
        search = partial(find_label_sources, scan, self.preprocessor.bounds)
        if len(scan.points) <= MAX_SINGLE_SCAN_POINTS:
            return self.preprocessor.compute_pool.submit_or_defer(partial(search, RequestContext()))
        return partial(search, context)

    def _predict_in_chunks(
        self, scan: CroppedScan, is_world_frame: bool, options: SegmentOptions, context: RequestContext
    ) -> Predictions:
        training_spacing_m = self.preprocessor.training_spacing_m
        is_merged = is_world_frame or bool(training_spacing_m and scan.inside_count > MAX_SINGLE_SCAN_POINTS)
        predict_chunk = partial(self._predict_chunk, options=options, context=context)
        chunked_predictor = ChunkedPredictor(predict_chunk, training_spacing_m, is_merged, context)
        return chunked_predictor.predict_points(scan.inside_points, self.preprocessor.bounds.astype(float))

    def _predict_chunk(self, points: Array, options: SegmentOptions, context: RequestContext) -> Predictions:
        with context.time_stage("network"):
            if view_index := context.session_state.get(VIEW_INDEX_KEY):
                points = transform_to_view(points, view_index, self.preprocessor.bounds)
            if not _needs_logits(options):
                return {"labels": self.predictor.predict_labels(points)}
            logits, indices = self.predictor.predict_logits(points)
        if options.votes > 1:
            logits = self._compute_augmented_logits(points, logits[indices], options.votes, context)
            indices = np.arange(len(points))
        with context.time_stage("map_back"):
            # The scores of objects need the softmax of only the countable classes' voxels.
            needs_confidence = self.object_extractor.is_countable & options.instances | options.confidence
            labels, confidence = classify_logits(logits, needs_confidence)
            predictions = {"labels": labels.take(indices)}
            if options.confidence or options.instances:
                predictions["confidence"] = confidence.take(indices)
            if options.temporal:
                predictions[RUNNER_UP_KEY] = find_runner_ups(logits, labels).take(indices)
        return predictions

    def _compute_augmented_logits(
        self, points: Array, logit_sums: Array, vote_count: int, context: RequestContext
    ) -> Array:
        """Run test-time augmentation: average over `vote_count` evenly spaced yaws, with seeded translations.

        `logit_sums` (N, classes) holds the logits of the unaugmented `points`, and is overwritten with the mean.
        """
        vote_counts, rng = np.ones(len(points), np.float32), np.random.default_rng(0)
        for vote in range(1, vote_count):
            with context.time_stage("network"):
                yaw = 2 * np.pi * (vote + rng.uniform(-0.25, 0.25)) / vote_count
                cos, sin = float(np.cos(yaw)), float(np.sin(yaw))
                copy = points + np.array([*rng.normal(0, TTA_TRANSLATION_STD_M, 3), 0], np.float32)
                copy[:, 0], copy[:, 1] = cos * copy[:, 0] - sin * copy[:, 1], sin * copy[:, 0] + cos * copy[:, 1]
                inside_mask = is_inside(copy, self.preprocessor.bounds)
                if inside_mask.any():
                    kernels.accumulate_logits(
                        logit_sums,
                        vote_counts,
                        np.flatnonzero(inside_mask),
                        *self.predictor.predict_logits(copy.compress(inside_mask, axis=0)),
                    )
        logit_sums /= vote_counts[:, None]
        return logit_sums

    def _collect_warnings(self, preprocessed: PreprocessedCloud, segmentation: Segmentation) -> Iterator[str]:
        """Yield warnings for results that suggest wrong units or a cloud that is not an outdoor scan."""
        scan, labels = preprocessed.content, segmentation.arrays["labels"]
        if isinstance(scan, CroppedScan):
            unlabelled_count = scan.inside_count + scan.outside_count - segmentation.labelled_count
            if unlabelled_count > scan.inside_count / 4:
                yield f"{unlabelled_count:,} points are out of range and have no label; check `units`"
        class_counts = np.bincount(labels[:: max(1, len(labels) // 2000)] + 1, minlength=2)[1:]
        if class_counts.sum() >= 500 and class_counts.max() > 0.98 * class_counts.sum():
            class_name = self.model.card.classes[class_counts.argmax()]
            yield f"nearly every point is {class_name}; check that this is an outdoor scan, and its `units`"


def _needs_logits(options: SegmentOptions) -> bool:
    return options.votes > 1 or options.confidence or options.instances


def _get_levelling_rotation(preprocessed: PreprocessedCloud, options: SegmentOptions) -> Array:
    """Return the rotation from the cloud's axes to a frame with z up. The tiles of a map share one."""
    settings, rotation = preprocessed.settings, preprocessed.sensor.extrinsics[:, :3]
    if isinstance(preprocessed.content, Tiling) and settings["up"]:
        rotation = TO_Z_UP[settings["up"]]
    if "frame" in settings and options.extrinsics:  # a world frame's `sensor` is estimated after that rotation
        rotation = rotation @ np.reshape(options.extrinsics, (3, 4))[:, :3]
    return rotation


def _count_points(segmentation: Segmentation, valid_count: int, point_count: int) -> dict[str, int]:
    return {
        "in_range": segmentation.predicted_count,
        "near_range": segmentation.labelled_count - segmentation.predicted_count,
        "out_of_range": valid_count - segmentation.labelled_count,
        "invalid": point_count - valid_count,
    }


def generate_network_input(bounds: Array, max_intensity: float) -> Array:
    """Return a small synthetic (N, 4) network input, for checking that two engines or exports agree."""
    points = generate_street_scan(0.05) * np.array([1, 1, 1, max_intensity], np.float32)
    inside_points: Array = points[is_inside(points, bounds)]
    return inside_points


def is_inside(points: Array, bounds: Array) -> Array:
    """Return the mask of `points` that lie strictly inside `bounds` (2, 3)."""
    x, y, z = ((points[:, axis] > bounds[0, axis]) & (points[:, axis] < bounds[1, axis]) for axis in range(3))
    inside_mask: Array = x & y & z
    return inside_mask
