"""Object datasets: one directory per class, or per category of part-labelled shapes."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from pointserve.datasets import Dataset, LabelledCloud, Sample
from pointserve.datasets.base import read_dataset_file, require_cloud_files, resolve_split_directories
from pointserve.datasets.custom import open_custom_dataset
from pointserve.errors import InvalidInput, NotFound
from pointserve_partseg.pct.config import PctTask


@dataclass(frozen=True)
class ClassificationSample(Sample):
    label: int

    def read(self) -> LabelledCloud:
        return LabelledCloud(read_dataset_file(self.path), np.array([self.label]))


def detect_task(root: Path, split: str | None) -> PctTask:
    """Infer the task from the dataset's layout: directories of unlabelled shapes, of labelled shapes, or scenes."""
    if not root.is_dir():
        raise NotFound(f"there is no directory at {root}")
    if any(root.glob("Area_*")) or any(root.rglob("*_vh_clean_2.ply")):
        return "segment"
    if not (root / "classes.txt").is_file():
        return "classify"
    return "parts" if _list_subdirectories(root / resolve_split_directories(root, split, True)[0]) else "segment"


def open_classification_dataset(root: Path, split: str | None, training: bool) -> Dataset:
    """Open DATA/train/CLASS, or ModelNet's own DATA/CLASS/train."""
    if not root.is_dir():
        raise NotFound(f"there is no directory at {root}")
    is_modelnet_layout = any(root.glob("*/train")) and not (root / "train").is_dir()
    splits = resolve_split_directories(_list_subdirectories(root)[0] if is_modelnet_layout else root, split, training)
    if is_modelnet_layout:
        class_directories = [
            (directory.name, directory / split_name)
            for split_name in splits
            for directory in _list_subdirectories(root)
        ]
    else:
        class_directories = [
            (directory.name, directory)
            for split_name in splits
            for directory in _list_subdirectories(root / split_name)
        ]
    classes = sorted({name for name, _ in class_directories})
    if len(classes) < (2 if training else 1):
        raise InvalidInput(f"{root / splits[0]} must contain one directory of shapes per class, for at least 2 classes")
    samples: list[Sample] = [
        ClassificationSample(path, classes.index(name))
        for name, directory in class_directories
        for path in require_cloud_files(directory)
    ]
    return Dataset(samples, classes, splits, root.resolve().name)


def open_parts_dataset(root: Path, split: str | None, training: bool) -> Dataset:
    if not (root / "classes.txt").is_file():
        raise InvalidInput(f"{root} needs classes.txt, with one part name per line, beside its category directories")
    return open_custom_dataset(root, split, training)


def get_category(sample: Sample, dataset: Dataset) -> str:
    """Return the name of the sample's directory, or the dataset's name if it lies directly in a split."""
    directory_name = sample.path.resolve().parent.name
    return dataset.name if directory_name in dataset.splits else directory_name


def _list_subdirectories(directory: Path) -> list[Path]:
    return sorted(path for path in directory.glob("[!.]*") if path.is_dir())
