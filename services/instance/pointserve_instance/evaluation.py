"""Average precision of a model's instances, computed through the serving pipeline."""

from pathlib import Path
from typing import Any

import numpy as np

from pointserve.datasets import open_labelled_dataset
from pointserve.datasets.held_out import select_held_out
from pointserve.datasets.names import find_name_index
from pointserve.indoor.ceiling import CEILING, get_output_classes
from pointserve.metrics.iou import map_classes_by_name, report_missing_classes
from pointserve.models.folder import Model
from pointserve.schemas import Options
from pointserve.task import LoadedModel, RequestContext
from pointserve_instance.average_precision import AveragePrecisionAccumulator, PredictedInstances
from pointserve_instance.ground_truth import read_instance_sample, renumber_instances
from pointserve_instance.hais.config import ModelConfig


def evaluate_model(
    loaded_model: LoadedModel, model: Model, data_directory: Path, split: str | None, options: Options
) -> dict[str, Any]:
    """Score every dataset class that has instances, except the model's stuff classes. An unknown class scores 0."""
    dataset = open_labelled_dataset(data_directory, split, training=False)
    (dataset,), sample_counts = select_held_out(model, [dataset], split)
    config, accumulator = ModelConfig.from_card(model.card), AveragePrecisionAccumulator(dataset.classes)
    dataset_labels = map_classes_by_name(model.name, get_output_classes(model.card.classes), dataset)
    stuff_classes = {name for name, statistics in zip(model.card.classes, config.usual, strict=True) if not statistics}
    stuff_classes -= set(config.unseen)
    is_thing = np.array([find_name_index(name, [*stuff_classes, CEILING]) is None for name in dataset.classes])
    for sample in dataset.samples:
        cloud, labels, instances = read_instance_sample(sample)
        result = loaded_model.pipeline(cloud, options, RequestContext())
        classes = dataset_labels[[model.card.classes.index(instance["class"]) for instance in result.instances]]
        scores = np.array([instance["score"] for instance in result.instances])
        predictions = PredictedInstances(result.instance_ids, classes, scores)
        accumulator.add_scene(predictions, labels, renumber_instances(labels, instances, is_thing))
    summary = accumulator.compute_summary()
    missing = report_missing_classes(summary["classes"], model.card.classes, "AP")
    return {"scans": len(dataset.samples), "split": ",".join(dataset.splits), **sample_counts, **summary, **missing}
