"""Reads KITTI's 3D object layout, whose boxes are in the rectified camera frame."""

import struct
from pathlib import Path

import numpy as np

from pointserve.cloud import Array
from pointserve.datasets.base import require_cloud_files
from pointserve.errors import InvalidInput
from pointserve.geometry.transforms import transform_points
from pointserve_segmentation.datasets.box_files import Box, parse_numbers, read_rows

KITTI_OBJECT_LICENCE = "CC BY-NC-SA 3.0, non-commercial: the terms of KITTI (Geiger et al.)"
DEFAULT_IMAGE_SIZE = (1242, 375)  # width and height; other KITTI images differ by under 20 pixels
DONT_CARE_CLASS = "DontCare"


def list_scans(root: Path, split: str | None, training: bool) -> tuple[list[str], list[Path]]:
    """Return the split names and their scans. A split is a list in ImageSets/; with no lists, it is `training`."""
    paths = require_cloud_files(root / "training/velodyne")
    if split == "training" or not (split or (root / "ImageSets").is_dir()):
        return ["training"], paths
    splits = [name.strip() for name in (split or ("train" if training else "val")).split(",")]
    stems = {fields[0] for name in splits for _, fields in read_rows(root / "ImageSets" / f"{name}.txt")}
    if not (selected_paths := [path for path in paths if path.stem in stems]):
        raise InvalidInput(f"{root / 'training/velodyne'} has no scan that ImageSets lists for {', '.join(splits)}")
    return splits, selected_paths


def read_boxes(label_path: Path, calibration_path: Path) -> list[Box]:
    """Return the boxes in the LiDAR frame."""
    camera_to_lidar = np.linalg.inv(_read_calibration(calibration_path)[0])
    boxes = []
    for class_name, numbers in _read_labels(label_path):
        if class_name != DONT_CARE_CLASS:
            height, width, length, *bottom_centre, rotation_y = numbers[7:]
            x, y, bottom_z, _ = camera_to_lidar @ [*bottom_centre, 1]
            heading = camera_to_lidar[:3, :3] @ [np.cos(rotation_y), 0, -np.sin(rotation_y)]
            yaw = float(np.arctan2(heading[1], heading[0]))
            boxes.append(Box(x, y, bottom_z + height / 2, length, width, height, yaw, class_name))
    return boxes


def compute_annotated_mask(xyz: Array, label_path: Path, calibration_path: Path, image_path: Path) -> Array:
    """Return the mask of the points that project into the image, and into no DontCare region."""
    lidar_to_camera, projection = _read_calibration(calibration_path)
    u, v, depth = transform_points(xyz, projection @ lidar_to_camera).T

    def is_in_rectangle(left: float, top: float, right: float, bottom: float) -> Array:
        mask: Array = (u >= left * depth) & (u < right * depth) & (v >= top * depth) & (v < bottom * depth)
        return mask

    mask = is_in_rectangle(0, 0, *_read_image_size(image_path))
    for class_name, numbers in _read_labels(label_path):
        if class_name == DONT_CARE_CLASS:
            mask &= ~is_in_rectangle(*numbers[3:7])
    return mask


def _read_labels(path: Path) -> list[tuple[str, list[float]]]:
    labels = []
    for line_number, fields in read_rows(path):
        if not (numbers := parse_numbers(fields[1:15], 14)):
            raise InvalidInput(f"{path}, line {line_number}: expected a KITTI label, which is a class and 14 numbers")
        labels.append((fields[0], numbers))
    return labels


def _read_calibration(path: Path) -> tuple[Array, Array]:
    """Return the 4×4 transform from the LiDAR frame to the rectified camera's, and that camera's 3×4 projection."""
    entries = {fields[0].rstrip(":"): fields[1:] for _, fields in read_rows(path)}
    matrices = []
    for key, column_count in (("P2", 4), ("R0_rect", 3), ("Tr_velo_to_cam", 4)):
        if not (numbers := parse_numbers(entries.get(key, []), 3 * column_count)):
            raise InvalidInput(f"{path} must contain {key}, with {3 * column_count} numbers")
        matrices.append(np.reshape(numbers, (3, column_count)))
    projection, rectification, lidar_to_camera = matrices
    return np.vstack([rectification @ lidar_to_camera, (0, 0, 0, 1)]), projection


def _read_image_size(path: Path) -> tuple[int, int]:
    if not path.is_file():
        return DEFAULT_IMAGE_SIZE
    with path.open("rb") as file:
        header = file.read(24)
    if len(header) < 24 or header[12:16] != b"IHDR":
        raise InvalidInput(f"{path} is not a PNG image")
    width, height = struct.unpack(">II", header[16:])
    return width, height
