"""Scores an aerial model on classified tiles."""

from pathlib import Path
from typing import Any

import numpy as np

from pointserve.cloud import Array
from pointserve.datasets.aerial import OTHER, AerialTile, list_merged_classes, open_aerial_dataset
from pointserve.datasets.held_out import select_held_out
from pointserve.errors import InvalidInput
from pointserve.metrics.iou import summarize_confusion
from pointserve.models.folder import Model
from pointserve.task import LoadedModel, RequestContext
from pointserve_segmentation.aerial.asprs import map_to_dataset_classes
from pointserve_segmentation.schemas import SegmentOptions


def evaluate_model(
    loaded_model: LoadedModel, model: Model, data_directory: Path, split: str | None, options: SegmentOptions
) -> dict[str, Any]:
    dataset = open_aerial_dataset(data_directory, split, training=False)
    (dataset,), sample_counts = select_held_out(model, [dataset], split)
    class_count, class_indices = len(dataset.classes), map_to_dataset_classes(model.card.classes, dataset.classes)
    if (class_indices < 0).all():
        raise InvalidInput(
            f"{model.name} and {dataset.name} have no class name in common; "
            f"the model has: {', '.join(model.card.classes)}"
        )
    confusion = np.zeros((class_count, class_count + 1), np.int64)
    for sample in dataset.samples:
        cloud, true_labels, _ = sample.read()
        predicted_labels = np.append(class_indices, -1)[loaded_model.pipeline(cloud, options, RequestContext()).labels]
        merged_classes = list_merged_classes(true_labels) if isinstance(sample, AerialTile) else []
        confusion += compute_confusion(true_labels, predicted_labels, class_count, merged_classes)
    if not confusion.any():
        raise InvalidInput(f"no point in {dataset.name} has a label")
    summary = summarize_confusion(confusion, dataset.classes)
    return {"tiles": len(dataset.samples), "split": ",".join(dataset.splits), **sample_counts, **summary}


def compute_confusion(
    true_labels: Array, predicted_labels: Array, class_count: int, merged_classes: list[int]
) -> Array:
    """Return the matrix that `summarize_confusion` takes. Predicting a merged class for `other` is not an error."""
    is_merged = (true_labels == OTHER) & np.isin(predicted_labels, merged_classes)
    columns = np.where(is_merged, OTHER, predicted_labels % (class_count + 1))
    cells = (true_labels.astype(np.int64) * (class_count + 1) + columns)[true_labels >= 0]
    return np.bincount(cells, minlength=class_count * (class_count + 1)).reshape(class_count, class_count + 1)
