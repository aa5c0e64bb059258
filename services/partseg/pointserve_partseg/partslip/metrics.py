"""Mean IoU and AP50 of parts. An unlabelled point is a negative: predicting a part there is a false positive."""

from collections import defaultdict
from typing import Any

import numpy as np

from pointserve.cloud import Array


class MetricAccumulator:
    """Accumulates over objects. `parts` are the report's keys, such as `CATEGORY/name`, indexed by label."""

    def __init__(self) -> None:
        self.object_ious: list[float] = []
        self._ious: dict[str, list[float]] = defaultdict(list)
        self._detections: dict[str, list[tuple[float, bool]]] = defaultdict(list)
        self._instance_counts: dict[str, int] = defaultdict(int)

    def add_labels(self, parts: list[str], labels: Array, true_labels: Array) -> None:
        """Score one object, over the parts that are present in `true_labels`."""
        confusion = _compute_confusion_matrix(labels, true_labels, len(parts), len(parts))
        present_parts = np.flatnonzero(confusion.sum(axis=0)[1:])
        for part in present_parts:
            self._ious[parts[part]].append(_compute_ious(confusion)[part, part])
        if len(present_parts):
            self.object_ious.append(_compute_ious(confusion).diagonal()[present_parts].mean())

    def add_instances(
        self,
        parts: list[str],
        instance_ids: Array,
        predictions: list[tuple[int, float]],
        true_labels: Array,
        true_ids: Array,
    ) -> None:
        """Match one object's instances. `predictions` holds the part index and score of each id in `instance_ids`."""
        is_labelled = (true_labels >= 0) & (true_ids >= 0)
        true_indices = np.full(len(true_labels), -1)
        instance_keys, true_indices[is_labelled] = np.unique(
            true_ids[is_labelled].astype(np.int64) * len(parts) + true_labels[is_labelled], return_inverse=True
        )
        for part in instance_keys % len(parts):
            self._instance_counts[parts[part]] += 1
        # Instances are disjoint, so at most one prediction has an IoU above 0.5 with each true instance.
        confusion = _compute_confusion_matrix(instance_ids, true_indices, len(predictions), len(instance_keys))
        for (part, score), ious in zip(predictions, _compute_ious(confusion), strict=True):
            self._detections[parts[part]].append((score, bool((ious[instance_keys % len(parts) == part] > 0.5).any())))

    def summarize_scores(self) -> dict[str, Any]:
        average_precisions = {
            part: _compute_average_precision(self._detections[part], count)
            for part, count in self._instance_counts.items()
        }
        rows = {
            part: {"iou": _to_mean_percent(ious), "objects": len(ious)}
            | ({"AP50": _to_mean_percent([average_precisions.get(part, 0)])} if average_precisions else {})
            for part, ious in sorted(self._ious.items())
        }
        means = {"objects": len(self.object_ious), "mean_iou": _to_mean_percent(self.object_ious)}
        return {
            **means,
            **({"AP50": _to_mean_percent(list(average_precisions.values()))} if average_precisions else {}),
            "classes": rows,
        }


def _compute_confusion_matrix(predicted: Array, expected: Array, row_count: int, column_count: int) -> Array:
    """Count the points for each (predicted, expected) pair. The first row and column are for -1."""
    flat_indices = (predicted.astype(np.int64) + 1) * (column_count + 1) + expected + 1
    return np.bincount(flat_indices, minlength=(row_count + 1) * (column_count + 1)).reshape(
        row_count + 1, column_count + 1
    )


def _compute_ious(confusion: Array) -> Array:
    ious: Array = confusion / (confusion.sum(axis=0) + confusion.sum(axis=1, keepdims=True) - confusion).clip(1)
    return ious[1:, 1:]


def _compute_average_precision(detections: list[tuple[float, bool]], instance_count: int) -> float:
    """Return the non-interpolated AP of (score, is_match) pairs. At equal scores, false positives rank first."""
    matches = np.array(
        [is_match for _, is_match in sorted(detections, key=lambda detection: (-detection[0], detection[1]))], float
    )
    return float(matches @ (matches.cumsum() / np.arange(1, len(matches) + 1)) / instance_count)


def _to_mean_percent(values: list[float]) -> float:
    return round(100 * float(np.mean(values)), 1)
