"""Classified airborne tiles as surveyors deliver them, with ASPRS codes in `classification`.

An optional tiles.json lists, for each `file`, its `site` and the codes to `ignore`.
"""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from pydantic import BaseModel, TypeAdapter, ValidationError

from pointserve.cloud import Array
from pointserve.datasets.base import (
    Dataset,
    LabelledCloud,
    Sample,
    read_dataset_file,
    require_cloud_files,
    resolve_split_directories,
)
from pointserve.datasets.custom import open_custom_dataset
from pointserve.errors import InvalidInput, NotFound
from pointserve.formats.columns import find_generated_columns

STANDARD_CLASSES = ["other", "ground", "vegetation", "building"]
OTHER, GROUND, VEGETATION, BUILDING = range(4)
CLASS_CODES = {GROUND: (2, 8, 11), VEGETATION: (3, 4, 5), BUILDING: (6,)}  # 8 is key points, and 11 is road
# Never classified, noise, water, overlap and bridges; then AHN's bridges, and IGN's noise and virtual points.
UNLABELLED_CODES = (0, 7, 18, 9, 12, 17, 26, 65, 66)


class TileEntry(BaseModel):
    file: str
    site: str = ""
    ignore: tuple[int, ...] = ()


@dataclass(frozen=True)
class AerialTile(Sample):
    site: str = ""
    ignored_codes: tuple[int, ...] = ()

    def read(self) -> LabelledCloud:
        cloud = read_dataset_file(self.path)
        if "classification" not in cloud.fields:
            raise InvalidInput(
                f"{self.path} has no `classification` field; it has: {', '.join(cloud.fields) or 'none'}. "
                "For labels in another field, add a classes.txt"
            )
        if find_generated_columns(cloud, {"classification": cloud.fields["classification"]}):
            raise InvalidInput(
                f"{self.path} is an unedited output of pointserve, so its `classification` holds predictions, not "
                "ground truth; correct it, or remove it from the dataset"
            )
        codes = np.nan_to_num(cloud.fields["classification"])
        labels = np.full(len(cloud), OTHER, np.int16)
        for label, class_codes in CLASS_CODES.items():
            labels[np.isin(codes, class_codes)] = label
        labels[np.isin(codes, UNLABELLED_CODES + self.ignored_codes)] = -1
        return LabelledCloud(cloud, labels)


def list_merged_classes(labels: Array) -> list[int]:
    """Return the standard classes that a tile's provider left in `other`, judging by the tile's `labels`.

    Many providers classify no vegetation, and some only the ground.
    """
    if (labels == VEGETATION).any():
        return []
    return [VEGETATION] if (labels == BUILDING).any() else [VEGETATION, BUILDING]


def open_aerial_dataset(root: Path, split: str | None, training: bool) -> Dataset:
    """Open the tiles at `root`. Their classes are those of classes.txt if it exists, or else `STANDARD_CLASSES`."""
    if not root.is_dir():
        raise NotFound(f"dataset directory {root} does not exist")
    if (root / "classes.txt").is_file():
        return open_custom_dataset(root, split, training)
    splits, entries = resolve_split_directories(root, split, training), _read_tile_entries(root)
    samples: list[Sample] = [
        AerialTile(path, entry.site, entry.ignore) if (entry := entries.get(path)) else AerialTile(path)
        for split_name in splits
        for path in require_cloud_files(root / split_name)
    ]
    return Dataset(samples, STANDARD_CLASSES, splits, root.resolve().name)


def _read_tile_entries(root: Path) -> dict[Path, TileEntry]:
    path = root / "tiles.json"
    if not path.is_file():
        return {}
    try:
        entries = TypeAdapter(list[TileEntry]).validate_json(path.read_text("utf-8-sig", "replace"))
    except ValidationError as error:
        cause = error.errors()[0]
        raise InvalidInput(
            f"{path} must be a list of objects with `file`, and optionally `site` and `ignore`: "
            f"{cause['msg']} at {list(cause['loc'])}"
        ) from None
    return {root / entry.file: entry for entry in entries}
