"""AP, AP50 and AP25 by the rules of ScanNet's benchmark."""

from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np

from pointserve.cloud import Array
from pointserve.errors import InvalidInput

MIN_POINT_COUNT = 100  # of a ground-truth or predicted instance that is scored
IOU_THRESHOLDS_PERCENT = (25, *range(50, 95, 5))


class PredictedInstances(NamedTuple):
    ids: Array  # each point's instance, or -1
    classes: Array  # of each instance
    scores: Array


class AveragePrecisionAccumulator:
    def __init__(self, classes: list[str]) -> None:
        self.classes, self.instance_counts = classes, np.zeros(len(classes), int)
        # The score of each prediction and whether it is a true positive, by class and IoU threshold.
        self.detections: dict[tuple[int, int], list[tuple[float, bool]]] = defaultdict(list)

    def add_scene(self, predictions: PredictedInstances, labels: Array, true_ids: Array) -> None:
        """Match `predictions` greedily by score. `true_ids` holds each point's ground-truth instance from 0, or -1."""
        true_count = true_ids.max() + 1
        true_classes = np.zeros(true_count, int)
        true_classes[true_ids[true_ids >= 0]] = labels[true_ids >= 0]
        pair_indices = (predictions.ids.astype(int) + 1) * (true_count + 1) + true_ids + 1
        row_count, column_count = len(predictions.scores) + 1, true_count + 1
        contingency = np.bincount(pair_indices, minlength=row_count * column_count).reshape(-1, column_count)
        intersections, void_counts = contingency[1:, 1:], contingency[1:, 0]
        sizes, true_sizes = contingency.sum(axis=1)[1:], contingency.sum(axis=0)[1:]
        is_scored = true_sizes >= MIN_POINT_COUNT
        self.instance_counts += np.bincount(true_classes[is_scored], minlength=len(self.classes))
        intersections = intersections * (predictions.classes[:, None] == true_classes)
        iou = intersections / (sizes[:, None] + true_sizes - intersections)
        for threshold in IOU_THRESHOLDS_PERCENT:
            is_matched = np.zeros(true_count, bool)
            for i in np.argsort(-predictions.scores, kind="stable"):
                overlaps = iou[i] > threshold / 100
                unmatched = np.flatnonzero(overlaps & is_scored & ~is_matched)
                # A false positive is ignored if it lies mostly on unscored small instances or on points of no instance.
                ignored_count = void_counts[i] + intersections[i, ~is_scored].sum()
                is_ignored = overlaps.any() or ignored_count > threshold / 100 * sizes[i]
                if sizes[i] >= MIN_POINT_COUNT and ((overlaps & is_scored).any() or not is_ignored):
                    is_matched[unmatched[:1]] = True
                    detection = predictions.scores[i], len(unmatched) > 0
                    self.detections[predictions.classes[i], threshold].append(detection)

    def compute_summary(self) -> dict[str, Any]:
        if not self.instance_counts.any():
            raise InvalidInput(f"the data has no labelled instance of at least {MIN_POINT_COUNT} points")
        class_scores = {}
        for label in np.flatnonzero(self.instance_counts).tolist():
            precisions = [
                100 * _compute_average_precision(self.detections[label, threshold], self.instance_counts[label])
                for threshold in IOU_THRESHOLDS_PERCENT
            ]
            class_scores[self.classes[label]] = {
                "AP": np.mean(precisions[1:]),
                "AP50": precisions[1],
                "AP25": precisions[0],
            }
        means = {key: np.mean([scores[key] for scores in class_scores.values()]) for key in ("AP", "AP50", "AP25")}
        classes = {
            name: _round_values(scores) | {"objects": int(self.instance_counts[self.classes.index(name)])}
            for name, scores in class_scores.items()
        }
        return {**_round_values(means), "classes": classes}


def _compute_average_precision(detections: list[tuple[float, bool]], instance_count: int) -> float:
    """Integrate the precision-recall curve by trapezoids, from a precision of 1. Equal scores form one threshold."""
    scores, is_true_positive = np.array(sorted(detections, reverse=True), float).reshape(-1, 2).T
    last_indices = np.flatnonzero(np.diff(scores, append=-np.inf))
    true_positive_counts = is_true_positive.cumsum()[last_indices]
    precision = np.append(1, true_positive_counts / (last_indices + 1))
    recall = np.append(0, true_positive_counts / instance_count)
    return float(np.diff(recall) @ (precision[1:] + precision[:-1]) / 2)


def _round_values(values: dict[str, Any]) -> dict[str, float]:
    return {name: round(float(value), 1) for name, value in values.items()}
