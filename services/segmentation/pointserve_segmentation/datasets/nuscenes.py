"""Reads the nuScenes-lidarseg layout."""

import json
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from pointserve.datasets import Dataset
from pointserve.errors import InvalidInput
from pointserve.models import public_datasets
from pointserve_segmentation.datasets import nuscenes_splits
from pointserve_segmentation.datasets.base import ScanSample, create_dataset
from pointserve_segmentation.datasets.classes import NUSCENES_CLASSES

NUSCENES_LICENCE = "CC BY-NC-SA 4.0, non-commercial: the terms of nuScenes (Caesar et al.)"


def open_nuscenes(root: Path, table_directory: Path, splits: list[str] | None, training: bool) -> Dataset:
    def read_table(name: str, parse_row: Callable[[dict[str, Any]], Any]) -> dict[str, Any]:
        """Return the (key, value) pairs that `parse_row` keeps. It runs during parsing, as `sample_data` is huge."""
        try:
            return dict(
                filter(None, json.loads((table_directory / f"{name}.json").read_bytes(), object_hook=parse_row))
            )
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise InvalidInput(f"{table_directory / name}.json is not a valid nuScenes table: {error!r}") from None

    label_paths = read_table("lidarseg", lambda row: (row["sample_data_token"], row["filename"]))
    scene_names = read_table("scene", lambda row: (row["token"], row["name"]))
    sample_scenes = read_table("sample", lambda row: (row["token"], scene_names[row["scene_token"]]))
    sweeps = read_table(
        "sample_data",
        lambda row: (
            row["token"] in label_paths and (row["token"], (sample_scenes[row["sample_token"]], row["filename"]))
        ),
    )
    all_scenes = sorted(scene_names.values())
    splits = splits or ["train" if training else "val"]
    selected_scenes = nuscenes_splits.select_scenes(all_scenes, splits, is_mini=table_directory.name.endswith("mini"))
    scans = [
        ScanSample(root / path, root / label_paths[token], "uint8", NUSCENES_CLASSES[1:])  # noise is not scored
        for token, (scene, path) in sweeps.items()
        if scene in selected_scenes and (root / path).is_file()  # the dataset has ten archives, and some may be absent
    ]
    if not scans:
        raise InvalidInput(
            f"{root} has no labelled scans in {', '.join(splits)}; choose with --split {','.join(all_scenes[:2])},..."
        )
    split_names = nuscenes_splits.get_split_names(all_scenes)
    dataset = create_dataset(scans, splits, public_datasets.NUSCENES.name, NUSCENES_LICENCE)
    return replace(dataset, split_names={root / path: split_names[scene] for scene, path in sweeps.values()})
