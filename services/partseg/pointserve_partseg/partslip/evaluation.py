"""Evaluation of PartSLIP through the served pipeline. Each object's prompt is all part names of its category."""

from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import track

from pointserve.datasets import Dataset, Sample
from pointserve.datasets.held_out import select_held_out
from pointserve.errors import InvalidInput
from pointserve.models.folder import Model
from pointserve.schemas import Options
from pointserve.task import LoadedModel, Pipeline, RequestContext
from pointserve_partseg.partslip.datasets import open_categories
from pointserve_partseg.partslip.metrics import MetricAccumulator


def evaluate_model(
    loaded_model: LoadedModel, model: Model, data_directory: Path, split: str | None, options: Options
) -> dict[str, Any]:
    categories, sample_counts = select_held_out(model, open_categories(data_directory, split, training=False), split)
    metrics, console = MetricAccumulator(), Console(stderr=True)
    objects = [(category, sample) for category in categories for sample in category.samples]
    for category, sample in track(objects, "scoring", console=console, disable=not console.is_terminal):
        score_object(metrics, loaded_model.pipeline, options, category, sample)
    if not metrics.object_ious:
        raise InvalidInput(f"no point in {data_directory} has a label")
    return {"split": ",".join(categories[0].splits), **sample_counts, **metrics.summarize_scores()}


def score_object(
    metrics: MetricAccumulator, pipeline: Pipeline, options: Options, category: Dataset, sample: Sample
) -> None:
    (cloud, true_labels, true_ids), parts = sample.read(), [f"{category.name}/{name}" for name in category.classes]
    result = pipeline(cloud, options.model_copy(update={"prompt": ",".join(category.classes)}), RequestContext())
    metrics.add_labels(parts, result.labels, true_labels)
    if true_ids is not None:
        predictions = [(result.classes.index(instance["class"]), instance["score"]) for instance in result.instances]
        metrics.add_instances(parts, result.instance_ids, predictions, true_labels, true_ids)
