"""Fills in the typed fields that the cards of release 0.3.0 and earlier lack. Only this module interprets free text."""

import re
from typing import Any

from pointserve.models.asprs_codes import (
    HIGH_VEGETATION,
    LOW_VEGETATION,
    MEDIUM_VEGETATION,
    get_standard_code,
    select_asprs_codes,
)
from pointserve.models.public_datasets import MODELNET40, NUSCENES, SCANNET, SEMANTIC_KITTI

# The `training_data` that each importer wrote.
IMPORTED_DATASETS = {
    "SemanticKITTI, judging by the number of classes": SEMANTIC_KITTI,
    "nuScenes, judging by the number of classes": NUSCENES,
    "ScanNet v2": SCANNET,
    "ModelNet40": MODELNET40,
}
# The 2DPASS importer's class lists, by first name and length. They identify a card whose text has been edited.
IMPORTED_CLASS_LISTS = {("unlabeled", 20): SEMANTIC_KITTI, ("noise", 17): NUSCENES}
TRAINING_DATA_PATTERN = re.compile(r"[\d,]+ \w+ of (.+) (?:\(([^()]+)\)|sequences ([\d, ]+))(?:, and .*)?")


def migrate_card(content: dict[str, Any]) -> dict[str, Any]:
    """Return `content` with absent and null typed fields filled in. A card with `up_estimator` is already current."""
    if "up_estimator" in content:
        return content
    is_non_commercial = "non-commercial" in str(content.get("licence")).lower()
    is_2dpass, classes = content.get("architecture") == "2dpass", content.get("classes") or [""]
    description = str(content.get("training_data"))
    splits = parse_training_splits(description)
    imported = IMPORTED_DATASETS.get(description)
    if is_2dpass and not splits:
        imported = imported or IMPORTED_CLASS_LISTS.get((classes[0], len(classes)))
    defaults: dict[str, Any] = {
        "up_estimator": "shared" if is_non_commercial and content.get("architecture") == "pct" else "own",
        "training_splits": {imported.name: imported.training_splits} if imported else splits,
    }
    if content.get("task") in ("classify", "parts"):
        defaults["scene_types"] = ["object"]
    for dataset in (SEMANTIC_KITTI, NUSCENES, SCANNET):
        if dataset.name in defaults["training_splits"]:
            defaults["scene_types"] = [dataset.scene_type]
    for dataset in (SEMANTIC_KITTI, NUSCENES):
        if is_2dpass and dataset.name in defaults["training_splits"]:
            defaults |= {"sensor_height": dataset.sensor_height, "spacing": dataset.spacing}
    if splits and splits.keys().isdisjoint(dataset.name for dataset in IMPORTED_DATASETS.values()):
        defaults["asprs_codes"] = _recover_asprs_codes(list(map(str, classes)), content.get("label_ids") or [])
    return content | {name: value for name, value in defaults.items() if content.get(name) is None}


def _recover_asprs_codes(classes: list[str], label_ids: list[int]) -> list[int] | None:
    """A custom dataset's `label_ids` are each class's first value in classes.txt: 3 for `vegetation = 3, 4, 5`."""
    bands = (LOW_VEGETATION, MEDIUM_VEGETATION)
    class_values = [
        [value, HIGH_VEGETATION] if value in bands and get_standard_code(name) == HIGH_VEGETATION else [value]
        for name, value in zip(classes, label_ids, strict=False)
    ]
    return select_asprs_codes(classes, class_values)


def parse_training_splits(training_data: str) -> dict[str, list[str]]:
    """Parse a dataset description such as "18 scans of rooms (train)". Return {} for any other text."""
    match = TRAINING_DATA_PATTERN.fullmatch(training_data)
    return {match[1]: (match[2] or match[3]).split(", ")} if match else {}
