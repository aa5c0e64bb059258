"""Evaluation of the PCT object models through the served pipeline."""

from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np

from pointserve.datasets import Dataset, Sample
from pointserve.datasets.held_out import select_held_out
from pointserve.datasets.names import normalize_name
from pointserve.metrics.iou import map_classes_by_name, report_missing_classes
from pointserve.models.folder import Model
from pointserve.schemas import Options
from pointserve.task import LoadedModel, RequestContext
from pointserve_partseg.pct import datasets


def evaluate_model(
    loaded_model: LoadedModel, model: Model, data_directory: Path, split: str | None, options: Options
) -> dict[str, Any]:
    """Report a classifier's accuracy, or each shape's mean IoU over the parts of its ground-truth category."""
    is_classifier = model.card.task == "classify"
    dataset = (datasets.open_classification_dataset if is_classifier else datasets.open_parts_dataset)(
        data_directory, split, False
    )
    (dataset,), sample_counts = select_held_out(model, [dataset], split)
    if is_classifier:
        map_classes_by_name(model.name, model.card.classes, dataset)  # raises if they have no class in common
    scores: dict[str, list[float]] = defaultdict(list)
    for sample in dataset.samples:
        name, score = (_score_classification if is_classifier else _score_parts)(loaded_model, dataset, sample, options)
        scores[name].append(100 * score)
    metric = "accuracy" if is_classifier else "iou"
    means = {name: float(np.mean(class_scores)) for name, class_scores in sorted(scores.items())}
    rows = {name: {metric: round(mean, 1), "shapes": len(scores[name])} for name, mean in means.items()}
    missing = (
        report_missing_classes(rows, model.card.classes, metric)
        if is_classifier
        else _report_missing_parts(model, dataset)
    )
    return {
        "shapes": len(dataset.samples),
        "split": ",".join(dataset.splits),
        **sample_counts,
        metric if is_classifier else "mean_iou_per_shape": round(float(np.concatenate([*scores.values()]).mean()), 1),
        f"mean_{metric}_per_class": round(float(np.mean([*means.values()])), 1),
        "classes": rows,
        **missing,
    }


def _report_missing_parts(model: Model, dataset: Dataset) -> dict[str, list[str]]:
    """List the dataset's parts that the model lacks. A name may omit its category."""
    known_names = {
        normalize_name(variant) for name in model.card.classes for variant in (name, name.rpartition("/")[2])
    }
    missing = [name for name in dataset.classes if normalize_name(name) not in known_names]
    return {"classes_missing_from_model": missing} if missing else {}


def _score_classification(
    loaded_model: LoadedModel, dataset: Dataset, sample: Sample, options: Options
) -> tuple[str, float]:
    cloud, (label,), _ = sample.read()
    expected, predicted = (
        dataset.classes[label],
        loaded_model.pipeline(cloud, options, RequestContext()).top[0]["class"],
    )
    return expected, normalize_name(predicted) == normalize_name(expected)


def _score_parts(loaded_model: LoadedModel, dataset: Dataset, sample: Sample, options: Options) -> tuple[str, float]:
    """Return the shape's category and mean IoU. As in ShapeNetPart, an absent part that is not predicted scores 1."""
    (cloud, labels, _), category = sample.read(), datasets.get_category(sample, dataset)
    result = loaded_model.pipeline(cloud, options.model_copy(update={"category": category}), RequestContext())
    expected = np.array([normalize_name(name.rpartition("/")[2]) for name in dataset.classes])[labels[labels >= 0]]
    parts = [normalize_name(name) for name in result.classes]
    predicted = np.array([*parts, ""])[result.labels[labels >= 0]]
    mask_pairs = [(expected == part, predicted == part) for part in {*parts, *np.unique(expected)}]
    return category, float(np.mean([(a & b).sum() / (a | b).sum() if (a | b).any() else 1 for a, b in mask_pairs]))
