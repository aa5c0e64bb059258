"""Part-labelled objects: one category's directory, or a directory of categories."""

from pathlib import Path

from pointserve.datasets import Dataset
from pointserve.datasets.base import resolve_split_directories
from pointserve.datasets.custom import open_custom_dataset
from pointserve.errors import InvalidInput, NotFound
from pointserve.formats import list_cloud_files
from pointserve_partseg.partslip.prompt import split_prompt, validate_part_names


def open_categories(root: Path, split: str | None, training: bool) -> list[Dataset]:
    """Return one dataset per category that has objects in `split`."""
    if not root.is_dir():
        raise NotFound(f"there is no directory at {root}")
    directories = (
        [root] if (root / "classes.txt").is_file() else sorted(path.parent for path in root.glob("*/classes.txt"))
    )
    if not directories:
        raise InvalidInput(f"{root} has no classes.txt of part names, and neither has any subdirectory")
    categories = [
        _validate_class_names(directory, open_custom_dataset(directory, split, training, min_class_count=1))
        for directory in directories
        if any(
            list_cloud_files(directory / split_name)
            for split_name in resolve_split_directories(directory, split, training)
        )
    ]
    if not categories:
        raise InvalidInput(
            f"there are no objects in {', '.join(resolve_split_directories(directories[0], split, training))} of {root}"
        )
    return categories


def _validate_class_names(directory: Path, dataset: Dataset) -> Dataset:
    try:
        if len(split_prompt(",".join(validate_part_names(dataset.classes)))) != len(dataset.classes):
            raise ValueError("a name has a comma, or two differ only in case")
    except ValueError as error:
        raise InvalidInput(f"{directory / 'classes.txt'} cannot be a prompt: {error}") from None
    return dataset
