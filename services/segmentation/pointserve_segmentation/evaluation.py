"""Scores a LiDAR segmentation model: by IoU and panoptic quality on point labels, and by object recall on boxes."""

from pathlib import Path
from typing import Any

from pointserve.datasets import Dataset
from pointserve.datasets.base import read_dataset_file
from pointserve.datasets.held_out import select_held_out
from pointserve.errors import InvalidInput
from pointserve.metrics.iou import score_dataset
from pointserve.models.folder import Model
from pointserve.schemas import Options
from pointserve.sessions import is_temporal
from pointserve.task import LoadedModel, RequestContext
from pointserve_segmentation.datasets import boxes, open_dataset
from pointserve_segmentation.datasets.classes import COMMON_CLASS_NAMES
from pointserve_segmentation.object_scores import MIN_OBJECT_POINT_COUNT, ObjectScorer
from pointserve_segmentation.objects.evaluation import PanopticScorer
from pointserve_segmentation.temporal.evaluation import score_drives


def evaluate_model(
    loaded_model: LoadedModel, model: Model, data_directory: Path, split: str | None, options: Options
) -> dict[str, Any]:
    dataset = open_dataset(data_directory, split, training=False)
    if is_temporal(options):
        (dataset,), sample_counts = select_held_out(model, [dataset], split)
        return sample_counts | score_drives(loaded_model, model, dataset, options)
    if boxes.has_boxes(dataset):
        return _score_boxes(loaded_model, model, dataset, split, options)
    scorer = PanopticScorer(model, dataset)
    options = scorer.get_options(options)
    scores = score_dataset(loaded_model, model, dataset, options, COMMON_CLASS_NAMES, split, scorer.add_scan)
    return scores | scorer.summarize_scores()


def _score_boxes(
    loaded_model: LoadedModel, model: Model, dataset: Dataset, split: str | None, options: Options
) -> dict[str, Any]:
    (dataset,), sample_counts = select_held_out(model, [dataset], split)
    scorer = ObjectScorer(model.card.classes)
    for sample in boxes.get_box_samples(dataset):
        cloud = read_dataset_file(sample.path)
        labels = loaded_model.pipeline(cloud, options, RequestContext()).labels
        scorer.add_scan(cloud.xyz, sample.read_boxes(), sample.read_annotated_mask(cloud), labels)
    if not (class_scores := scorer.summarize_scores()):
        raise InvalidInput(
            f"no box in {dataset.name} contains {MIN_OBJECT_POINT_COUNT} points; "
            "boxes must be in the frame and units of their scans"
        )
    found_count, object_count = (sum(row[key] for row in class_scores.values()) for key in ("found", "objects"))
    missing = [name for name in class_scores if boxes.find_class_index(name, model.card.classes) is None]
    return {
        "scans": len(dataset.samples),
        "split": ",".join(dataset.splits),
        **sample_counts,
        "object_recall": round(100 * found_count / object_count, 1),
        "classes": class_scores,
        **({"classes_missing_from_model": missing} if missing else {}),
    }
