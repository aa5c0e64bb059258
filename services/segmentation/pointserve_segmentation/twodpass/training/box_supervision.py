"""Combines point labels, box annotations and the initial model's predictions into one training set."""

from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import numpy as np

from pointserve.cloud import Array, Cloud
from pointserve.datasets import Dataset
from pointserve.datasets.names import find_name_index
from pointserve.engines import EngineConfig
from pointserve.errors import InvalidInput
from pointserve.models.folder import Model
from pointserve.task import LoadedModel, RequestContext
from pointserve_segmentation.datasets import boxes
from pointserve_segmentation.schemas import SegmentOptions
from pointserve_segmentation.task import SEGMENT

TEACHER_VOTES = 4
MIN_TEACHER_CONFIDENCE = 0.9
# On unseen streets, a model confuses these even where it is confident.
GROUND_CLASS_NAMES = ("road", "parking", "sidewalk", "other-ground", "terrain", "driveable_surface", "other_flat")


@dataclass(frozen=True)
class Teacher:
    """Labels the points outside the boxes with a trained model, so that fine-tuning keeps that model's classes."""

    model_path: Path
    label_map: Array  # from the model's labels, including -1, to training labels

    def label_background(self, cloud: Cloud, labels: Array) -> Array:
        """Return `labels` with each `BACKGROUND_LABEL` replaced by the model's prediction, if that is confident."""
        options = SegmentOptions(votes=TEACHER_VOTES, confidence=True)
        result = _load_model(self.model_path).pipeline(cloud, options, RequestContext())
        is_replaced = (labels == boxes.BACKGROUND_LABEL) & (result.arrays["confidence"] >= MIN_TEACHER_CONFIDENCE)
        return np.where(is_replaced, self.label_map[result.labels], labels)


@cache
def _load_model(path: Path) -> LoadedModel:
    return SEGMENT.load_model(Model.open(path), EngineConfig("cpu-float32"))


@dataclass(frozen=True)
class TrainingData:
    datasets: list[Dataset]  # with the same classes
    box_labels: list[int]  # the classes that have boxes, which a point with `BACKGROUND_LABEL` cannot have
    teacher: Teacher | None = None

    @property
    def merged(self) -> Dataset:
        return replace(self.datasets[0], samples=[sample for dataset in self.datasets for sample in dataset.samples])


def combine_datasets(dataset: Dataset, box_directory: Path | None, initial_model: Model | None) -> TrainingData:
    """Return `dataset` and the boxes in `box_directory`. Box classes with no counterpart become new classes."""
    if boxes.has_boxes(dataset):
        if box_directory:
            raise InvalidInput(f"boxes={box_directory} adds boxes to point labels, but {dataset.name} has boxes itself")
        if not initial_model:
            return TrainingData([dataset], list(range(len(dataset.classes) - 1)))
        point_datasets, box_dataset = [], dataset
        classes, label_ids = initial_model.card.classes, initial_model.card.label_ids
    elif not box_directory:
        return TrainingData([dataset], [])
    elif found_dataset := boxes.find_box_dataset(box_directory, None, training=True):
        point_datasets, box_dataset, classes, label_ids = [dataset], found_dataset, dataset.classes, dataset.label_ids
    else:
        raise InvalidInput(f"boxes={box_directory} has neither train/points and train/labels, nor training/label_2")

    box_classes = box_dataset.classes[:-1]
    new_classes = [name for name in box_classes if boxes.find_class_index(name, classes) is None]
    classes = classes + new_classes
    new_ids = [max(label_ids) + 1 + i for i in range(len(new_classes))] if label_ids else []
    class_values = dataset.class_values and (*dataset.class_values, *((new_id,) for new_id in new_ids))
    datasets = [
        replace(part, classes=classes, label_ids=label_ids and label_ids + new_ids, class_values=class_values)
        for part in (*point_datasets, boxes.assign_classes(box_dataset, classes))
    ]
    box_labels = sorted({index for name in box_classes if (index := boxes.find_class_index(name, classes)) is not None})
    if not initial_model:
        return TrainingData(datasets, box_labels)
    indices = [
        None if point_datasets and name in GROUND_CLASS_NAMES else find_name_index(name, classes)
        for name in initial_model.card.classes
    ]
    label_map = [
        boxes.BACKGROUND_LABEL if index is None or index in box_labels else index for index in (*indices, None)
    ]
    return TrainingData(datasets, box_labels, Teacher(initial_model.path, np.array(label_map, np.int16)))
