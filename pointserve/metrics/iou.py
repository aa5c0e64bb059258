"""Per-class IoU, computed through the serving pipeline."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from pointserve.cloud import Array
from pointserve.datasets import Dataset, open_labelled_dataset
from pointserve.datasets.held_out import select_held_out
from pointserve.datasets.names import find_name_index, normalize_name
from pointserve.errors import InvalidInput
from pointserve.models.folder import Model
from pointserve.result import Result
from pointserve.schemas import Options
from pointserve.task import LoadedModel, RequestContext


def evaluate_model(
    loaded_model: LoadedModel, model: Model, data_directory: Path, split: str | None, options: Options
) -> dict[str, Any]:
    return score_dataset(
        loaded_model, model, open_labelled_dataset(data_directory, split, training=False), options, split=split
    )


def map_classes_by_name(model_name: str, classes: Sequence[str], dataset: Dataset) -> Array:
    """Return a lookup table from a model's labels to the dataset's classes of the same names.

    Label -1 and unmatched classes map to `len(dataset.classes)`.
    """
    indices, unmatched_index = [find_name_index(name, dataset.classes) for name in classes], len(dataset.classes)
    if all(index is None for index in indices):
        raise InvalidInput(
            f"{model_name} and {dataset.name} have no class name in common; the model has: {', '.join(classes)}"
        )
    return np.array([unmatched_index if index is None else index for index in (*indices, None)])


def report_missing_classes(
    class_scores: dict[str, dict[str, Any]], model_classes: Iterable[str], metric: str
) -> dict[str, Any]:
    """List the scored classes that the model cannot predict, and compute the mean of `metric` without them."""
    known_names = set(map(normalize_name, model_classes))
    missing = [name for name in class_scores if normalize_name(name) not in known_names]
    if not missing:
        return {}
    values = [scores[metric] for name, scores in class_scores.items() if name not in missing]
    mean = {f"mean_{metric}_of_model_classes": round(float(np.mean(values)), 1)} if values else {}
    return {"classes_missing_from_model": missing, **mean}


def score_dataset(
    loaded_model: LoadedModel,
    model: Model,
    dataset: Dataset,
    options: Options,
    common_classes: tuple[str, ...] = (),
    split: str | None = None,
    on_result: Callable[[Array, Array | None, Result], None] | None = None,
) -> dict[str, Any]:
    """Score the model on the held-out samples. A labelled point that is predicted as -1 is a false negative.

    `common_classes` also get a separate mean IoU. `on_result` gets each sample's labels, instance ids and result.
    """
    (dataset,), sample_counts = select_held_out(model, [dataset], split)
    class_names, model_classes = dataset.classes, set[str]()
    confusion = np.zeros((len(class_names), len(class_names) + 1), np.int64)
    for sample in dataset.samples:
        cloud, true_labels, true_ids = sample.read()
        result = loaded_model.pipeline(cloud, options, RequestContext())
        predicted_labels = map_classes_by_name(model.name, result.classes, dataset)[result.labels]
        np.add.at(confusion, (true_labels[true_labels >= 0], predicted_labels[true_labels >= 0]), 1)
        model_classes.update(result.classes)
        if on_result:
            on_result(true_labels, true_ids, result)
    if not confusion.any():
        raise InvalidInput(f"no point in {dataset.name} has a label")
    summary = summarize_confusion(confusion, class_names, common_classes)
    missing = report_missing_classes(summary["classes"], model_classes, "iou")
    return {"scans": len(dataset.samples), "split": ",".join(dataset.splits), **sample_counts, **summary, **missing}


def summarize_confusion(
    confusion: Array, class_names: list[str], common_classes: tuple[str, ...] = ()
) -> dict[str, Any]:
    """Return accuracy, IoU and recall in percent, over the classes that occur in the ground truth.

    The rows of `confusion` are the ground truth. Its last column counts the points with no predicted class.
    """
    true_positives, point_counts = confusion.diagonal(), confusion.sum(axis=1)
    union = point_counts + confusion.sum(axis=0)[:-1] - true_positives
    iou = {name: 100 * true_positives[i] / union[i] for i, name in enumerate(class_names) if point_counts[i]}
    summary = {"accuracy": 100 * true_positives.sum() / point_counts.sum(), "mean_iou": np.mean(list(iou.values()))}
    if common_classes and iou.keys() >= set(common_classes):
        summary[f"mean_iou_of_{len(common_classes)}_common"] = np.mean([iou[name] for name in common_classes])
    classes = {
        name: {
            "iou": round(float(iou[name]), 1),
            "recall": round(float(100 * true_positives[i] / point_counts[i]), 1),
            "points": int(point_counts[i]),
        }
        for i, name in enumerate(class_names)
        if name in iou
    }
    return {**{key: round(float(value), 1) for key, value in summary.items()}, "classes": classes}
