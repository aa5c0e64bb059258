"""Panoptic quality (Kirillov et al.) of countable classes, by SemanticKITTI's protocol."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from pointserve.cloud import Array

MIN_POINT_COUNT = 50  # an unmatched segment with fewer points is neither a false positive nor a false negative


class PanopticQuality:
    """Accumulates, over scans, the matches between true and predicted segments of the classes in `thing_labels`."""

    def __init__(self, class_names: Sequence[str], thing_labels: Sequence[int]) -> None:
        self._class_names = class_names
        # By label: true positives, false positives, false negatives, and the true positives' summed IoU.
        self._totals = {label: np.zeros(4) for label in thing_labels}
        self._scored_labels: set[int] = set()  # those with a true segment of at least `MIN_POINT_COUNT` points

    def add_scan(self, true_labels: Array, true_ids: Array, predicted_labels: Array, predicted_ids: Array) -> None:
        """Add one scan's per-point arrays. An id of -1 means none, and ids may repeat across classes.

        Points with no true label are ignored, as are those of a countable class with no true id.
        """
        is_scored = (true_labels >= 0) & ((true_ids >= 0) | ~np.isin(true_labels, list(self._totals)))
        for label, totals in self._totals.items():
            is_true = is_scored & (true_labels == label)
            is_predicted = is_scored & (predicted_labels == label) & (predicted_ids >= 0)
            true_segments, true_sizes = np.unique(true_ids[is_true], return_counts=True)
            predicted_segments, predicted_sizes = np.unique(predicted_ids[is_predicted], return_counts=True)
            if true_sizes.max(initial=0) >= MIN_POINT_COUNT:
                self._scored_labels.add(label)
            is_both = is_true & is_predicted
            pair_keys = np.searchsorted(true_segments, true_ids[is_both]) * len(predicted_segments)
            pair_keys += np.searchsorted(predicted_segments, predicted_ids[is_both])
            pair_keys, overlaps = np.unique(pair_keys, return_counts=True)
            true_indices, predicted_indices = np.divmod(pair_keys, max(len(predicted_segments), 1))
            iou = overlaps / (true_sizes[true_indices] + predicted_sizes[predicted_indices] - overlaps)
            is_match = iou > 0.5
            totals += (
                is_match.sum(),
                np.count_nonzero(np.delete(predicted_sizes, predicted_indices[is_match]) >= MIN_POINT_COUNT),
                np.count_nonzero(np.delete(true_sizes, true_indices[is_match]) >= MIN_POINT_COUNT),
                iou[is_match].sum(),
            )

    def summarize_scores(self) -> dict[str, Any]:
        """Return percentages for each class with a true segment of `MIN_POINT_COUNT` points, and their mean, if any."""
        classes, qualities = {}, []
        for label, (matched_count, spurious_count, missed_count, iou_sum) in self._totals.items():
            if label in self._scored_labels:
                weight = matched_count + (spurious_count + missed_count) / 2
                qualities.append(100 * iou_sum / weight)
                classes[self._class_names[label]] = {
                    "pq": round(float(qualities[-1]), 1),
                    "sq": round(float(100 * iou_sum / max(matched_count, 1)), 1),
                    "rq": round(float(100 * matched_count / weight), 1),
                    "objects": int(matched_count + missed_count),
                }
        if not classes:
            return {}
        return {"panoptic_quality": round(float(np.mean(qualities)), 1), "panoptic_classes": classes}
