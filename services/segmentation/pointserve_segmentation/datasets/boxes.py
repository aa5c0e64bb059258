"""Reads scans that are annotated with 3D boxes, in pointserve's box layout or KITTI's object layout."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from pointserve.cloud import Array, Cloud
from pointserve.datasets import Dataset, LabelledCloud, Sample
from pointserve.datasets.base import read_dataset_file, require_cloud_files, resolve_split_directories
from pointserve.datasets.names import find_name_index, normalize_name
from pointserve.errors import InvalidInput
from pointserve_segmentation.datasets import kitti_objects
from pointserve_segmentation.datasets.box_files import Box, read_annotated_mask, read_boxes

BACKGROUND_LABEL = -2  # of an annotated point in no box: its class is unknown, but is not one that has boxes
BACKGROUND_CLASS = "background"  # replaces `BACKGROUND_LABEL` if the dataset has a class of this name
BOX_MARGIN_M = 0.25  # boxes are tight, so points this near one may belong to its object
GROUND_CLEARANCE_M = 0.08  # lower points in a box may be ground
IGNORED_BOX_CLASSES = ("misc", "dontcare")
# By normalized box class, the model classes to try if none has the same name.
CLASS_ALIASES = {
    "pedestrian": ("person",),
    "personsitting": ("person", "pedestrian"),
    "person": ("pedestrian",),
    "cyclist": ("bicyclist", "bicycle"),
    "van": ("car",),
    "tram": ("other-vehicle",),
    "bus": ("other-vehicle",),
}


def find_class_index(box_class: str, classes: Sequence[str]) -> int | None:
    """Return the index in `classes` of the name `box_class` or, failing that, of its first alias."""
    indices = (
        find_name_index(name, classes) for name in (box_class, *CLASS_ALIASES.get(normalize_name(box_class), ()))
    )
    return next((index for index in indices if index is not None), None)


def is_ignored_class(box_class: str) -> bool:
    return normalize_name(box_class) in IGNORED_BOX_CLASSES


@dataclass(frozen=True)
class BoxSample(Sample):
    classes: tuple[str, ...] = ()

    def read_boxes(self) -> list[Box]:
        return read_boxes(self._get_sibling_path("labels", ".txt"))

    def read_annotated_mask(self, cloud: Cloud) -> Array:
        """Return the mask of the points at which an object would have a box."""
        if not self.path.parent.with_name("annotated").is_dir():
            return np.ones(len(cloud), bool)
        return read_annotated_mask(self._get_sibling_path("annotated", ".npy"), len(cloud))

    def read(self) -> LabelledCloud:
        cloud, boxes = read_dataset_file(self.path), self.read_boxes()
        background_index = find_name_index(BACKGROUND_CLASS, self.classes)
        background_label = BACKGROUND_LABEL if background_index is None else background_index
        labels = np.where(self.read_annotated_mask(cloud), background_label, -1).astype(np.int16)
        instances = np.full(len(cloud), -1)
        for box in boxes:
            labels[box.find_points(cloud.xyz, BOX_MARGIN_M)] = -1
        for instance, box in enumerate(boxes):
            if (class_index := find_class_index(box.class_name, self.classes)) is not None:
                indices = box.find_points(cloud.xyz)
                indices = indices[cloud.xyz[indices, 2] > box.z - box.height / 2 + GROUND_CLEARANCE_M]
                labels[indices], instances[indices] = class_index, instance
        return LabelledCloud(cloud, labels, instances)

    def _get_sibling_path(self, directory_name: str, suffix: str) -> Path:
        stem = Path(self.path.name.replace(".pcd.bin", ".bin")).stem
        return self.path.parent.with_name(directory_name) / (stem + suffix)


@dataclass(frozen=True)
class KittiObjectSample(BoxSample):
    def read_boxes(self) -> list[Box]:
        return kitti_objects.read_boxes(*self._get_annotation_paths())

    def read_annotated_mask(self, cloud: Cloud) -> Array:
        image_path = self._get_sibling_path("image_2", ".png")
        return kitti_objects.compute_annotated_mask(cloud.xyz, *self._get_annotation_paths(), image_path)

    def _get_annotation_paths(self) -> tuple[Path, Path]:
        return self._get_sibling_path("label_2", ".txt"), self._get_sibling_path("calib", ".txt")


def find_box_dataset(root: Path, split: str | None, training: bool) -> Dataset | None:
    """Return the dataset at `root` if it has a box layout. Its classes are those of its boxes, and `background`."""
    samples: list[BoxSample]
    if (root / "training/label_2").is_dir():
        splits, paths = kitti_objects.list_scans(root, split, training)
        samples, licence = [KittiObjectSample(path) for path in paths], kitti_objects.KITTI_OBJECT_LICENCE
    elif any(path.with_name("labels").is_dir() for path in (root / "points", *root.glob("*/points")) if path.is_dir()):
        splits, licence = resolve_split_directories(root, split, training), Dataset.licence
        samples = [BoxSample(path) for name in splits for path in require_cloud_files(root / name / "points")]
    else:
        return None
    names = {normalize_name(box.class_name): box.class_name for sample in samples for box in sample.read_boxes()}
    if not (classes := sorted(name for name in names.values() if not is_ignored_class(name))):
        raise InvalidInput(f"the label files of {root} ({', '.join(splits)}) have no boxes")
    split_names = {sample.path: set(splits) for sample in samples} if isinstance(samples[0], KittiObjectSample) else {}
    dataset = Dataset([*samples], classes, splits, root.resolve().name, licence, split_names=split_names)
    return assign_classes(dataset, [*classes, BACKGROUND_CLASS])


def assign_classes(dataset: Dataset, classes: list[str]) -> Dataset:
    """Return the box dataset `dataset` with labels that index `classes`. A box of any other class is unlabelled."""
    samples = [replace(sample, classes=tuple(classes)) for sample in get_box_samples(dataset)]
    return replace(dataset, samples=[*samples], classes=classes)


def get_box_samples(dataset: Dataset) -> list[BoxSample]:
    return [sample for sample in dataset.samples if isinstance(sample, BoxSample)]


def has_boxes(dataset: Dataset) -> bool:
    return isinstance(dataset.samples[0], BoxSample)
