"""The S3DIS layout: Area_N/ROOM/Annotations/CLASS_N.txt, with rows of x, y, z, red, green and blue."""

import io
import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from pointserve.cloud import Array, Cloud
from pointserve.datasets.base import Dataset, LabelledCloud, Sample
from pointserve.errors import InvalidInput

CLASSES = "ceiling floor wall beam column window door table chair sofa bookcase board clutter".split()  # noqa: SIM905
TEST_AREA = "Area_5"


@dataclass(frozen=True)
class S3disRoom(Sample):
    def list_files(self) -> list[Path]:
        return sorted(self.path.glob("Annotations/[!.]*.txt"))

    def read(self) -> LabelledCloud:
        paths = self.list_files()
        if not paths:
            raise InvalidInput(f"{self.path / 'Annotations'} has no annotation files")
        annotations = [_read_annotation(path) for path in paths]
        names = (path.stem.rpartition("_")[0] for path in paths)
        labels = np.array([CLASSES.index(name if name in CLASSES else "clutter") for name in names], np.int16)
        rows, instances = np.concatenate(annotations), np.repeat(np.arange(len(paths)), list(map(len, annotations)))
        return LabelledCloud(Cloud(rows[:, :3], rgb=rows[:, 3:].astype(np.uint8)), labels[instances], instances)


def _read_annotation(path: Path) -> Array:
    content = re.sub(rb"[^\n -~]", b" ", path.read_bytes())  # the released data has one control character
    try:
        return np.loadtxt(io.BytesIO(content), np.float32, usecols=range(6), ndmin=2)
    except ValueError as error:
        raise InvalidInput(f"{path} must hold rows of x, y, z, red, green and blue: {error}") from None


def find_dataset(root: Path, split: str | None, training: bool) -> Dataset | None:
    """Return the dataset, or None if `root` does not have the S3DIS layout."""
    areas = sorted({path.parts[-3] for path in root.glob("Area_*/*/Annotations")})
    if not areas:
        return None
    splits = split.replace(" ", "").split(",") if split else [area for area in areas if (area == TEST_AREA) != training]
    rooms: list[Sample] = [
        S3disRoom(path.parent) for area in splits for path in sorted(root.glob(f"{area}/*/Annotations"))
    ]
    if not rooms:
        raise InvalidInput(f"{root} has rooms in {', '.join(areas)}; choose with --split")
    return Dataset(rooms, CLASSES, splits, "S3DIS", "The terms of S3DIS (Armeni et al.), non-commercial")
