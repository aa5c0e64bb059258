"""Labelled clouds on disk, for training and evaluation.

Each directory layout is one module and one line of `open_labelled_dataset`.
"""

from pathlib import Path

from pointserve.datasets import custom, s3dis, scannet
from pointserve.datasets.base import Dataset, LabelledCloud, Sample
from pointserve.errors import InvalidInput, NotFound

__all__ = ["Dataset", "LabelledCloud", "Sample", "open_labelled_dataset"]


def open_labelled_dataset(root: Path, split: str | None, training: bool) -> Dataset:
    """Open the dataset at `root`, whichever layout it has.

    `split` is a comma-separated list of directories. By default `test/`, or S3DIS's area 5, is used for evaluation and
    never for training.
    """
    if not root.is_dir():
        raise NotFound(f"dataset directory {root} does not exist")
    if (root / "classes.txt").is_file():
        return custom.open_custom_dataset(root, split, training)
    if dataset := s3dis.find_dataset(root, split, training) or scannet.find_dataset(root, split, training):
        return dataset
    raise InvalidInput(f"{root} has no classes.txt and matches no supported dataset layout")
