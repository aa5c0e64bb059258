"""The types and readers that every dataset layout shares."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from pointserve.cloud import Array, Cloud
from pointserve.errors import InvalidInput, PointserveError
from pointserve.formats import list_cloud_files, read_file

UNSPLIT = "."  # the one split of a dataset that has no split directories
UNDECLARED_LICENCE = "The terms of the training data"  # of a layout that implies none


class LabelledCloud(NamedTuple):
    cloud: Cloud
    labels: Array  # per-point class index, or -1
    instances: Array | None = None  # per-point instance id, or -1


@dataclass(frozen=True)
class Sample:
    path: Path

    def read(self) -> LabelledCloud:
        raise NotImplementedError

    def list_files(self) -> list[Path]:
        """Return the files that hold the sample's points."""
        return [self.path]


@dataclass(frozen=True)
class Dataset:
    samples: list[Sample]
    classes: list[str]
    splits: list[str]  # the sequences or directories that the samples are from
    name: str
    licence: str = UNDECLARED_LICENCE
    label_ids: list[int] | None = None
    split_names: dict[Path, set[str]] = field(default_factory=dict)  # by sample, if its directories do not name them
    class_values: tuple[tuple[int, ...], ...] = ()  # each class's values in classes.txt, if it lists any

    def get_split_names(self, sample: Sample) -> set[str]:
        if self.split_names:
            return self.split_names[sample.path]
        return {split for split in self.splits if f"/{Path(split)}/" in f"/{sample.path.parent}/"}

    def format_summary(self, sample_noun: str) -> str:
        return f"{len(self.samples):,} {sample_noun} of {self.name} ({', '.join(self.splits)})"


@contextmanager
def add_path_to_errors(path: Path) -> Iterator[None]:
    """Prefix `path` to the message of any `PointserveError`, since a dataset has thousands of files."""
    try:
        yield
    except PointserveError as error:
        raise type(error)(f"{path}: {error}") from None


def read_dataset_file(path: Path) -> Cloud:
    with add_path_to_errors(path):
        return read_file(path)


def read_label_file(path: Path, dtype_name: str, point_count: int) -> Array:
    dtype = np.dtype(dtype_name).newbyteorder("<")
    if not path.is_file() or path.stat().st_size != dtype.itemsize * point_count:
        raise InvalidInput(f"{path} must hold one {dtype_name} for each of its scan's {point_count:,} points")
    return np.fromfile(path, dtype)


def map_values_to_classes(values: Array, class_values: Sequence[Sequence[int]]) -> Array:
    """Map raw label `values` to class indices, or to -1. `class_values[i]` lists the values of class i."""
    sorted_values, class_indices = np.array(
        sorted((value, index) for index, codes in enumerate(class_values) for value in codes)
    ).T
    positions = np.searchsorted(sorted_values, values).clip(max=len(sorted_values) - 1)
    return np.where(sorted_values[positions] == values, class_indices[positions], -1).astype(np.int16)


def require_cloud_files(directory: Path) -> list[Path]:
    if paths := list_cloud_files(directory):
        return paths
    raise InvalidInput(f"there are no clouds in {directory}")


def resolve_split_directories(root: Path, split: str | None, training: bool) -> list[str]:
    """Return the directories in `split`. The default is train/ for training, and test/ or val/ for evaluation.

    If `root` has none of these, it is the only split.
    """
    if split:
        return [name.strip() for name in split.split(",")]
    if not any((root / name).is_dir() for name in ("train", "val", "test")):
        return [UNSPLIT]
    return ["train" if training else "test" if (root / "test").is_dir() else "val"]
