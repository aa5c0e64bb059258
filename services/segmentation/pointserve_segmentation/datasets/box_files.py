"""The annotated 3D box, and the label and mask files of the box layout."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from pointserve.cloud import Array
from pointserve.errors import InvalidInput


class Box(NamedTuple):
    """An upright box in its scan's frame. `yaw` is in radians, from the x axis to the box's length."""

    x: float  # of the centre
    y: float
    z: float
    length: float
    width: float
    height: float
    yaw: float
    class_name: str
    track_id: int | None = None

    def find_points(self, xyz: Array, margin_m: float = 0.0) -> Array:
        """Return the indices of the points inside the box, with each face moved outwards by `margin_m`."""
        half_extents = np.array([self.length, self.width, self.height]) / 2 + margin_m
        indices = np.flatnonzero(np.abs(xyz[:, 0] - self.x) <= np.hypot(*half_extents[:2]))
        dx, dy, dz = (xyz[indices] - np.array([self.x, self.y, self.z])).T
        cos, sin = np.cos(self.yaw), np.sin(self.yaw)
        local_xyz = np.column_stack([cos * dx + sin * dy, cos * dy - sin * dx, dz])
        inside_indices: Array = indices[(np.abs(local_xyz) <= half_extents).all(axis=1)]
        return inside_indices


def read_rows(path: Path) -> Iterator[tuple[int, list[str]]]:
    """Yield the line number and the fields of each line that is not blank or a comment."""
    if not path.is_file():
        raise InvalidInput(f"{path} does not exist; every scan needs this file")
    content = path.read_bytes()
    encoding = "utf-16" if content[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"
    for line_number, line in enumerate(content.decode(encoding, "replace").splitlines(), 1):
        if fields := line.partition("#")[0].replace(",", " ").split():
            yield line_number, fields


def parse_numbers(fields: list[str], count: int) -> list[float] | None:
    """Return `fields` as floats, or None unless they are `count` finite numbers."""
    try:
        numbers = [float(field) for field in fields]
    except ValueError:
        return None
    return numbers if len(numbers) == count and np.isfinite(numbers).all() else None


def read_boxes(path: Path) -> list[Box]:
    """Parse lines of `x y z length width height yaw class`. A further whole number is the track id."""
    boxes = []
    for line_number, fields in read_rows(path):
        numbers, class_words = parse_numbers(fields[:7], 7), fields[7:]
        track_id = None
        while len(class_words) > 1 and parse_numbers(class_words[-1:], 1):
            track_id = int(word) if (word := class_words.pop()).isdecimal() and len(word) < 19 else None
        if not numbers or not class_words or min(numbers[3:6]) <= 0:
            raise InvalidInput(
                f"{path}, line {line_number}: expected `x y z length width height yaw class`, with positive sizes"
            )
        x, y, z, length, width, height, yaw = numbers
        boxes.append(Box(x, y, z, length, width, height, yaw, " ".join(class_words), track_id))
    return boxes


def read_annotated_mask(path: Path, point_count: int) -> Array:
    try:
        mask: Array = np.load(path)
    except (OSError, ValueError, EOFError):
        mask = np.empty(())
    if mask.shape != (point_count,) or not np.isin(mask, (0, 1)).all():
        raise InvalidInput(f"{path} must be a NumPy array of one boolean for each of its scan's {point_count:,} points")
    return mask.astype(bool)
