"""A labelled dataset's consecutive scans, with their times, poses, track ids and motion."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from pointserve.cloud import Array, Cloud
from pointserve.datasets import Dataset, Sample
from pointserve.errors import InvalidInput
from pointserve.formats.sequences import list_file_frames
from pointserve.formats.writers.label import MOVING_LABEL_IDS
from pointserve.geometry.poses import parse_pose
from pointserve_segmentation.datasets.base import ScanSample
from pointserve_segmentation.datasets.box_files import Box, read_rows
from pointserve_segmentation.datasets.boxes import BoxSample
from pointserve_segmentation.datasets.classes import KITTI_CLASSES
from pointserve_segmentation.datasets.semantic_kitti import read_calibration_matrix

# A box is moving if it travels this far within this time before and after. Parked cars drift by less under GNSS poses.
MIN_BOX_TRAVEL_M, BOX_TRAVEL_TIME_S = 0.75, 1.5


class LabelledFrame(NamedTuple):
    cloud: Cloud
    timestamp: float
    pose: Array  # 4×4, from the cloud's frame to its drive's
    labels: Array  # negative where there is none
    track_ids: Array  # -1 for a point of no object
    is_moving: Array


def iter_drives(dataset: Dataset) -> Iterator[Iterator[LabelledFrame]]:
    """Yield the frames of each directory of scans, in order."""
    samples_by_directory: dict[Path, dict[Path | None, Sample]] = defaultdict(dict)
    for sample in dataset.samples:
        samples_by_directory[sample.path.parent][sample.path] = sample
    for samples_by_path in samples_by_directory.values():
        frames = list_file_frames([sample.path for sample in samples_by_path.values()])
        samples, timestamps = [samples_by_path[frame.path] for frame in frames], [frame.timestamp for frame in frames]
        if box_samples := [sample for sample in samples if type(sample) is BoxSample]:
            yield _iter_box_frames(box_samples, timestamps)
        elif scans := [scan for scan in samples if isinstance(scan, ScanSample) and scan.classes == KITTI_CLASSES]:
            yield _iter_kitti_frames(scans, timestamps)
        else:
            raise InvalidInput(
                f"--temporal needs SemanticKITTI's layout, or boxes with track ids, and {dataset.name} has neither"
            )


def _iter_kitti_frames(scans: Sequence[ScanSample], timestamps: Sequence[float]) -> Iterator[LabelledFrame]:
    camera_poses = _read_poses(scans)
    lidar_to_camera = read_calibration_matrix(scans[0], "Tr")
    poses = np.linalg.inv(lidar_to_camera) @ camera_poses @ lidar_to_camera
    for scan, timestamp, pose in zip(scans, timestamps, poses, strict=True):
        cloud, labels, words = scan.read()
        assert words is not None
        is_moving = np.isin(np.fromfile(scan.label_file, "<u2")[::2], list(MOVING_LABEL_IDS.values()))
        yield LabelledFrame(cloud, timestamp, pose, labels, words, is_moving)


def _iter_box_frames(samples: Sequence[BoxSample], timestamps: Sequence[float]) -> Iterator[LabelledFrame]:
    boxes_by_frame = [sample.read_boxes() for sample in samples]
    for sample, boxes in zip(samples, boxes_by_frame, strict=True):
        if any(box.track_id is None for box in boxes):
            raise InvalidInput(f"--temporal needs a track id after each box's class, and {sample.path} has none")
    poses, sightings = _read_poses(samples), defaultdict(list)
    for boxes, timestamp, pose in zip(boxes_by_frame, timestamps, poses, strict=True):
        for box in boxes:
            sightings[box.track_id].append((timestamp, *pose[:3] @ (box.x, box.y, box.z, 1)))

    def is_box_moving(box: Box, timestamp: float) -> bool:
        rows = np.array([row for row in sightings[box.track_id] if abs(row[0] - timestamp) <= BOX_TRAVEL_TIME_S])
        return bool(np.linalg.norm(rows[-1, 1:] - rows[0, 1:]) > MIN_BOX_TRAVEL_M)

    for sample, boxes, timestamp, pose in zip(samples, boxes_by_frame, timestamps, poses, strict=True):
        cloud, labels, box_indices = sample.read()
        track_ids = np.array([*(box.track_id for box in boxes), -1])[box_indices]
        is_moving = np.array([*(is_box_moving(box, timestamp) for box in boxes), False])[box_indices]
        yield LabelledFrame(cloud, timestamp, pose, labels, track_ids, is_moving)


def _read_poses(samples: Sequence[Sample]) -> Array:
    """Return each sample's row of poses.txt, which has one for each sample or for each frame number."""
    path, poses = samples[0].path.parent.with_name("poses.txt"), []
    if not path.is_file():
        raise InvalidInput(f"{path} does not exist; --temporal needs the true poses, to score flicker and motion")
    for line_number, fields in read_rows(path):
        try:
            poses.append(parse_pose([float(field) for field in fields]))
        except ValueError as error:
            raise InvalidInput(f"{path}, line {line_number}: {error}") from None
    if len(poses) == len(samples):
        return np.array(poses)
    if not all(sample.path.stem.isdecimal() and int(sample.path.stem) < len(poses) for sample in samples):
        raise InvalidInput(f"{path} has {len(poses):,} poses, and needs one for each scan or each frame number")
    return np.array([poses[int(sample.path.stem)] for sample in samples])
