"""Opens a labelled LiDAR dataset: SemanticKITTI, nuScenes, 3D boxes, or a layout that every task reads."""

from pathlib import Path

from pointserve.datasets import Dataset, open_labelled_dataset
from pointserve_segmentation.datasets.boxes import find_box_dataset
from pointserve_segmentation.datasets.nuscenes import open_nuscenes
from pointserve_segmentation.datasets.semantic_kitti import open_semantic_kitti


def open_dataset(root: Path, split: str | None, training: bool) -> Dataset:
    """Open the sequences, scenes or directories in `split`. The training and evaluation defaults are disjoint."""
    splits = [split_name.strip() for split_name in split.split(",")] if split else None
    for sequences in (root / "sequences", root / "dataset/sequences"):
        if sequences.is_dir():
            return open_semantic_kitti(sequences, splits, training)
    if table_directories := sorted(path.parent for path in root.glob("v*/lidarseg.json")):
        return open_nuscenes(root, table_directories[-1], splits, training)  # trainval, if there are several
    return find_box_dataset(root, split, training) or open_labelled_dataset(root, split, training)
