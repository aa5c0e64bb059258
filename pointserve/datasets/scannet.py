"""The ScanNet layout: for each scene, a mesh, its segments and their grouping into instances."""

import csv
import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from pointserve.datasets.base import (
    Dataset,
    LabelledCloud,
    Sample,
    map_values_to_classes,
    read_dataset_file,
    resolve_split_directories,
)
from pointserve.errors import InvalidInput

# The benchmark's classes, with their NYU40 ids.
NYU40_IDS = {
    "wall": 1,
    "floor": 2,
    "cabinet": 3,
    "bed": 4,
    "chair": 5,
    "sofa": 6,
    "table": 7,
    "door": 8,
    "window": 9,
    "bookshelf": 10,
    "picture": 11,
    "counter": 12,
    "desk": 14,
    "curtain": 16,
    "refrigerator": 24,
    "shower curtain": 28,
    "toilet": 33,
    "sink": 34,
    "bathtub": 36,
    "otherfurniture": 39,
}
LICENCE = "ScanNet's terms of use (Dai et al.), non-commercial"
MESH_SUFFIX, LABEL_MAP_FILE = "_vh_clean_2.ply", "scannetv2-labels.combined.tsv"


@dataclass(frozen=True)
class ScanNetScene(Sample):
    nyu40_ids: dict[str, int]  # by raw category name

    def read(self) -> LabelledCloud:
        cloud, stem = read_dataset_file(self.path), str(self.path).removesuffix(MESH_SUFFIX)
        instances, nyu40_ids = np.full(len(cloud), -1), np.zeros(len(cloud), np.uint16)
        try:
            segments = np.array(json.loads(Path(f"{stem}_vh_clean_2.0.010000.segs.json").read_bytes())["segIndices"])
            for instance_id, group in enumerate(json.loads(Path(f"{stem}.aggregation.json").read_bytes())["segGroups"]):
                mask = np.isin(segments, group["segments"])
                instances[mask], nyu40_ids[mask] = instance_id, self.nyu40_ids.get(group["label"], 0)
        except (OSError, ValueError, KeyError, IndexError) as error:
            raise InvalidInput(f"{self.path} needs its .segs.json and .aggregation.json beside it: {error}") from None
        if (labels_path := Path(f"{stem}_vh_clean_2.labels.ply")).is_file():
            nyu40_ids = read_dataset_file(labels_path).fields.get("label", nyu40_ids[:0])
            if len(nyu40_ids) != len(cloud):
                raise InvalidInput(f"{labels_path} must have a `label` for each of its scene's {len(cloud):,} vertices")
        return LabelledCloud(
            cloud, map_values_to_classes(nyu40_ids, [[nyu40_id] for nyu40_id in NYU40_IDS.values()]), instances
        )


def _read_label_map(root: Path) -> dict[str, int]:
    """Return the NYU40 id of each raw category. Without `LABEL_MAP_FILE`, only the benchmark's names are mapped."""
    if not (root / LABEL_MAP_FILE).is_file():
        return NYU40_IDS | {"couch": NYU40_IDS["sofa"]}
    with (root / LABEL_MAP_FILE).open(encoding="utf-8-sig", newline="") as file:
        return {row["raw_category"]: int(row["nyu40id"] or 0) for row in csv.DictReader(file, delimiter="\t")}


def find_dataset(root: Path, split: str | None, training: bool) -> Dataset | None:
    """Return the dataset, or None if `root` has no ScanNet meshes."""
    splits, nyu40_ids = resolve_split_directories(root, split, training), _read_label_map(root)
    scenes: list[Sample] = [
        ScanNetScene(path, nyu40_ids) for name in splits for path in sorted((root / name).rglob(f"[!.]*{MESH_SUFFIX}"))
    ]
    return Dataset(scenes, list(NYU40_IDS), splits, "ScanNet", LICENCE, list(NYU40_IDS.values())) if scenes else None
