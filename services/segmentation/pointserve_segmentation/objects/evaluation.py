"""Scores a model's objects by panoptic quality, on samples with instance ids."""

from typing import Any

import numpy as np

from pointserve.cloud import Array
from pointserve.datasets import Dataset
from pointserve.metrics.iou import map_classes_by_name
from pointserve.metrics.panoptic import PanopticQuality
from pointserve.models.folder import Model
from pointserve.result import Result
from pointserve.schemas import Options
from pointserve_segmentation.objects.sizes import get_object_sizes


class PanopticScorer:
    """Scores the dataset's classes that are countable for the model."""

    def __init__(self, model: Model, dataset: Dataset) -> None:
        self._dataset_labels = map_classes_by_name(model.name, model.card.classes, dataset)
        sizes = get_object_sizes(model.card)
        countable_labels = np.unique(self._dataset_labels[:-1][[name in sizes for name in model.card.classes]])
        self._thing_labels = countable_labels[countable_labels < len(dataset.classes)].tolist()
        self._quality = PanopticQuality(dataset.classes, self._thing_labels)

    def get_options(self, options: Options) -> Options:
        """Return `options` for the results that `add_scan` needs."""
        return options.model_copy(update={"instances": True}) if self._thing_labels else options

    def add_scan(self, true_labels: Array, true_ids: Array | None, result: Result) -> None:
        """Score `result`, unless the sample has no instance ids."""
        if self._thing_labels and true_ids is not None:
            self._quality.add_scan(true_labels, true_ids, self._dataset_labels[result.labels], result.instance_ids)

    def summarize_scores(self) -> dict[str, Any]:
        return self._quality.summarize_scores()
