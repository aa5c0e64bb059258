"""Object recall and point precision of a segmentation model, on scans with 3D boxes."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from pointserve.cloud import Array
from pointserve_segmentation.datasets.box_files import Box
from pointserve_segmentation.datasets.boxes import BOX_MARGIN_M, find_class_index, is_ignored_class

MIN_OBJECT_POINT_COUNT = 20


@dataclass
class ObjectScorer:
    """An object is found if at least half of the points in its box have its class."""

    model_classes: Sequence[str]
    _object_counts: Counter[str] = field(default_factory=Counter)  # by box class
    _found_counts: Counter[str] = field(default_factory=Counter)
    _predicted_counts: Counter[int | None] = field(default_factory=Counter)  # annotated points, by predicted label
    _correct_counts: Counter[int | None] = field(default_factory=Counter)  # those that are near a box of that class

    def add_scan(self, xyz: Array, boxes: Sequence[Box], annotated_mask: Array, labels: Array) -> None:
        is_correct = np.zeros(len(labels), bool)
        for box in boxes:
            if is_ignored_class(box.class_name):
                continue
            label = find_class_index(box.class_name, self.model_classes)
            has_label = labels == label
            if len(indices := box.find_points(xyz)) >= MIN_OBJECT_POINT_COUNT:
                self._object_counts[box.class_name] += 1
                self._found_counts[box.class_name] += int(has_label[indices].mean() >= 0.5)
            indices = box.find_points(xyz, BOX_MARGIN_M)
            is_correct[indices] |= has_label[indices]
        self._predicted_counts.update(labels[annotated_mask].tolist())
        self._correct_counts.update(labels[annotated_mask & is_correct].tolist())

    def summarize_scores(self) -> dict[str, dict[str, Any]]:
        """Return percentages by box class. `precision` is the model class's, and None if no point has that class."""
        scores = {}
        for name, object_count in sorted(self._object_counts.items()):
            label = find_class_index(name, self.model_classes)
            predicted_count = self._predicted_counts[label]
            scores[name] = {
                "objects": object_count,
                "found": self._found_counts[name],
                "recall": round(100 * self._found_counts[name] / object_count, 1),
                "precision": round(100 * self._correct_counts[label] / predicted_count, 1) if predicted_count else None,
            }
        return scores
