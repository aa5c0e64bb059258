"""Scores a temporal session on labelled drives: multi-scan IoU, flicker, moving IoU and tracks."""

from collections import Counter
from typing import Any

import numpy as np
from scipy.spatial import KDTree

from pointserve.cloud import Array
from pointserve.datasets import Dataset
from pointserve.datasets.names import normalize_name
from pointserve.errors import InvalidInput
from pointserve.formats.writers.label import MOVING_LABEL_IDS
from pointserve.geometry.transforms import transform_points
from pointserve.metrics.iou import map_classes_by_name, summarize_confusion
from pointserve.models.folder import Model
from pointserve.result import Result
from pointserve.schemas import Options
from pointserve.sessions import LocalStream
from pointserve.task import LoadedModel, LocalModelClient
from pointserve_segmentation.datasets.boxes import assign_classes, has_boxes
from pointserve_segmentation.datasets.drives import LabelledFrame, iter_drives
from pointserve_segmentation.object_scores import MIN_OBJECT_POINT_COUNT
from pointserve_segmentation.objects.sizes import get_object_sizes
from pointserve_segmentation.task import SEGMENT

FLICKER_RADIUS_M = 0.05  # a static point is compared with the previous scan's nearest one, if that is this near


def score_drives(loaded_model: LoadedModel, model: Model, dataset: Dataset, options: Options) -> dict[str, Any]:
    """Run each drive as a stream without poses, and score every frame."""
    is_box_dataset = has_boxes(dataset)
    if is_box_dataset:
        dataset = assign_classes(dataset, [*model.card.classes, "background"])
    options = options.model_copy(update={"instances": bool(get_object_sizes(model.card))})
    to_dataset_labels = map_classes_by_name(model.name, model.card.classes, dataset)
    label_scorer, motion_scorer = LabelScorer(dataset.classes), MotionScorer(dataset.classes)
    restart_count = 0
    for frames in iter_drives(dataset):
        stream, previous = LocalStream(SEGMENT, LocalModelClient(model.name, model.card, loaded_model), options), None
        motion_scorer.start_drive()
        for frame in frames:
            (result,) = stream.iter_results([(frame.cloud, frame.timestamp, None)])
            labels = to_dataset_labels[result.labels]
            label_scorer.add_frame(frame, labels, result.moving, previous)
            motion_scorer.add_frame(frame, result)
            previous, restart_count = (frame, labels), restart_count + result.restarted
    return {
        "scans": len(dataset.samples),
        "split": ",".join(dataset.splits),
        "restarts": restart_count,
        **({} if is_box_dataset else label_scorer.summarize_scores()),
        **motion_scorer.summarize_scores(),
    }


def _to_percent(count: int, total_count: int) -> float | None:
    return round(float(100 * count / total_count), 1) if total_count else None


class LabelScorer:
    """IoU over the classes and their moving variants, as in SemanticKITTI's multi-scan benchmark, and flicker."""

    def __init__(self, class_names: list[str]) -> None:
        moving_names = [name for name, _ in MOVING_LABEL_IDS if name in class_names]
        self._class_count = len(class_names)
        self._names = [*class_names, *(f"moving-{name}" for name in moving_names)]
        # By whether a point moves and by its label, of which the last is none.
        self._columns = np.tile([*range(len(class_names)), len(self._names)], (2, 1))
        self._columns[1, [class_names.index(name) for name in moving_names]] = range(len(class_names), len(self._names))
        self._confusion = np.zeros((len(self._names), len(self._names) + 1), np.int64)
        self._static_confusion = np.zeros((len(class_names), len(class_names) + 1), np.int64)
        self._changed_count = self._compared_count = 0

    def add_frame(
        self, frame: LabelledFrame, labels: Array, is_moving: Array, previous: tuple[LabelledFrame, Array] | None
    ) -> None:
        """`labels` index the classes, or are their count for none. `previous` is the drive's, with its labels."""
        indices = np.flatnonzero(frame.labels >= 0)
        true_columns = self._columns[frame.is_moving[indices].astype(int), frame.labels[indices]]
        np.add.at(self._confusion, (true_columns, self._columns[is_moving[indices].astype(int), labels[indices]]), 1)
        np.add.at(self._static_confusion, (frame.labels[indices], labels[indices]), 1)
        if previous:
            indices, previous_indices = match_static_points(frame, previous[0])
            self._changed_count += int(np.count_nonzero(labels[indices] != previous[1][previous_indices]))
            self._compared_count += len(indices)

    def summarize_scores(self) -> dict[str, Any]:
        if not self._confusion.any():
            raise InvalidInput("no point in the dataset has a label")
        static_summary = summarize_confusion(self._static_confusion, self._names[: self._class_count])
        return {
            **summarize_confusion(self._confusion, self._names),
            "mean_iou_of_single_scan_classes": static_summary["mean_iou"],
            "flicker": _to_percent(self._changed_count, self._compared_count),
        }


def match_static_points(frame: LabelledFrame, previous: LabelledFrame) -> tuple[Array, Array]:
    """Return the indices of the pairs of labelled, static points that the two frames have at the same position."""
    indices, previous_indices = (
        np.flatnonzero((entry.labels >= 0) & ~entry.is_moving & np.isfinite(entry.cloud.xyz).all(axis=1))
        for entry in (frame, previous)
    )
    xyz = transform_points(frame.cloud.xyz[indices], np.linalg.inv(previous.pose) @ frame.pose)
    tree = KDTree(previous.cloud.xyz[previous_indices], balanced_tree=False, compact_nodes=False)
    distances, nearest = tree.query(xyz, distance_upper_bound=FLICKER_RADIUS_M)
    return indices[np.isfinite(distances)], previous_indices[nearest[np.isfinite(distances)]]


class MotionScorer:
    """Moving IoU, and tracks. A sighting is a true object in one frame, with at least `MIN_OBJECT_POINT_COUNT` points.

    It is detected if one instance has half of its points. Each object owns the id that it has most often, unless
    another object has that id more often.
    """

    def __init__(self, class_names: list[str]) -> None:
        self._is_car = [normalize_name(name) in ("car", "van") for name in class_names]
        self._drive_index = 0
        self._counts: Counter[str] = Counter()
        self._pair_counts: Counter[tuple[tuple[int, int], int]] = Counter()  # by (drive, true id) and predicted id

    def start_drive(self) -> None:
        self._drive_index += 1

    def add_frame(self, frame: LabelledFrame, result: Result) -> None:
        is_scored = frame.labels >= 0
        self._counts["intersection"] += int(np.count_nonzero(is_scored & frame.is_moving & result.moving))
        self._counts["union"] += int(np.count_nonzero(is_scored & (frame.is_moving | result.moving)))
        if "instance_ids" not in result.arrays:
            return
        object_indices = np.flatnonzero(is_scored & (frame.track_ids >= 0))
        for track_id in np.unique(frame.track_ids[object_indices]).tolist():
            if len(indices := object_indices[frame.track_ids[object_indices] == track_id]) < MIN_OBJECT_POINT_COUNT:
                continue
            self._counts["sightings"] += 1
            overlaps = np.bincount(result.instance_ids[indices] + 1)[1:]
            if 2 * overlaps.max(initial=0) >= len(indices):
                instance = result.instances[overlaps.argmax()]
                self._pair_counts[(self._drive_index, track_id), instance["id"]] += 1
                if self._is_car[frame.labels[indices[0]]] and not frame.is_moving[indices[0]]:
                    self._counts["parked"] += 1
                    self._counts["parked and moving"] += instance["moving"]

    def summarize_scores(self) -> dict[str, Any]:
        counts, kept_count, assigned_keys = self._counts, 0, set[object]()
        for pair, count in self._pair_counts.most_common():
            if assigned_keys.isdisjoint(pair):
                assigned_keys.update(pair)
                kept_count += count
        tracks = {
            "sightings": counts["sightings"],
            "detected": _to_percent(self._pair_counts.total(), counts["sightings"]),
            "detected_with_own_id": _to_percent(kept_count, self._pair_counts.total()),
            "parked_car_sightings": counts["parked"],
            "parked_called_moving": _to_percent(counts["parked and moving"], counts["parked"]),
        }
        moving_iou = _to_percent(counts["intersection"], counts["union"])
        return {"moving_iou": moving_iou, **({"tracks": tracks} if counts["sightings"] else {})}
