"""Reads the SemanticKITTI layout, with its camera images and calibration."""

from pathlib import Path

import numpy as np

from pointserve.cloud import Array
from pointserve.datasets import Dataset, Sample
from pointserve.datasets.base import require_cloud_files
from pointserve.errors import InvalidInput
from pointserve.models import public_datasets
from pointserve_segmentation.datasets.base import ScanSample, create_dataset
from pointserve_segmentation.datasets.classes import KITTI_CLASSES

KITTI_TEST_SEQUENCE = "08"
KITTI_LICENCE = "CC BY-NC-SA 4.0, non-commercial: the terms of SemanticKITTI (Behley et al.) and KITTI (Geiger et al.)"


def open_semantic_kitti(sequences: Path, splits: list[str] | None, training: bool) -> Dataset:
    labelled_sequences = sorted(path.parent.name for path in sequences.glob("*/labels"))
    splits = splits or [name for name in labelled_sequences if (name == KITTI_TEST_SEQUENCE) != training]
    if not splits:
        raise InvalidInput(
            f"{sequences} has labels for {', '.join(labelled_sequences) or 'no sequence'}; choose with --split"
        )
    scans = [
        ScanSample(path, sequences / sequence / "labels" / f"{path.stem}.label", "uint32", KITTI_CLASSES)
        for sequence in splits
        for path in require_cloud_files(sequences / sequence / "velodyne")
    ]
    return create_dataset(scans, splits, public_datasets.SEMANTIC_KITTI.name, KITTI_LICENCE)


def find_image_path(scan: Sample) -> Path | None:
    """Return the path of a SemanticKITTI scan's left colour image, if it has one."""
    image = scan.path.parent.with_name("image_2") / f"{scan.path.stem}.png" if isinstance(scan, ScanSample) else None
    return image if image and image.exists() else None


def read_projection_matrix(scan: Sample) -> Array:
    """Return the 3×4 projection from the LiDAR frame to the pixels of the scan's image."""
    return np.asarray(read_calibration_matrix(scan, "P2")[:3] @ read_calibration_matrix(scan, "Tr"))


def read_calibration_matrix(scan: Sample, key: str) -> Array:
    """Return the entry `key` of the scan's calib.txt, extended to 4×4."""
    calibration = scan.path.parents[1] / "calib.txt"
    try:
        entries = dict(line.split(":", 1) for line in calibration.read_text("utf-8-sig").splitlines() if ":" in line)
        return np.vstack([np.array(entries[key].split(), float).reshape(3, 4), (0, 0, 0, 1)])
    except (OSError, KeyError, ValueError):
        raise InvalidInput(f"{calibration} must contain {key}, with 12 numbers") from None
