"""The sample type that SemanticKITTI and nuScenes share: a scan with a separate label file."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from pointserve.datasets import Dataset, LabelledCloud, Sample
from pointserve.datasets.base import map_values_to_classes, read_dataset_file, read_label_file
from pointserve_segmentation.datasets.classes import SemanticClass


@dataclass(frozen=True)
class ScanSample(Sample):
    label_file: Path
    label_dtype: str
    classes: tuple[SemanticClass, ...]

    def read(self) -> LabelledCloud:
        cloud = read_dataset_file(self.path)
        ids = read_label_file(self.label_file, self.label_dtype, len(cloud))
        class_ids = [semantic_class.label_ids for semantic_class in self.classes]
        # SemanticKITTI's upper 16 bits number the instances of each raw class, from 1.
        instances = np.where(ids > 0xFFFF, ids.astype(np.int64), -1) if ids.itemsize == 4 else None
        return LabelledCloud(cloud, map_values_to_classes(ids.astype(np.uint16), class_ids), instances)


def create_dataset(scans: list[ScanSample], splits: list[str], name: str, licence: str) -> Dataset:
    classes = scans[0].classes
    return Dataset(
        [*scans],
        [semantic_class.name for semantic_class in classes],
        splits,
        name,
        licence,
        [semantic_class.label_ids[0] for semantic_class in classes],
    )
