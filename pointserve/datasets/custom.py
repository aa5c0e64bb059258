"""The custom layout: classes.txt, beside directories of clouds that store their labels in a field."""

import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from pointserve.cloud import Array, Cloud
from pointserve.datasets.base import (
    Dataset,
    LabelledCloud,
    Sample,
    map_values_to_classes,
    read_dataset_file,
    read_label_file,
    require_cloud_files,
    resolve_split_directories,
)
from pointserve.datasets.label_fields import LABEL_FIELDS, choose_instance_field, choose_label_field
from pointserve.errors import InvalidInput

_CLASS_VALUES_PATTERN = re.compile(r"(.*\S)\s*=\s*(\d{1,9}(?:[,\s]+\d{1,9})*)")
_FIELD_PATTERN = re.compile(r"(?i)field\s*:\s*(.+)")


@dataclass(frozen=True)
class LabelledFile(Sample):
    class_count: int
    label_field: str | None = None
    class_values: tuple[tuple[int, ...], ...] = ()  # each class's raw label values; empty if labels are class indices

    def read(self) -> LabelledCloud:
        cloud = read_dataset_file(self.path)
        label_field = self._find_label_field(cloud)
        labels = self._read_labels(cloud, label_field)
        labels = map_values_to_classes(labels, self.class_values) if self.class_values else labels
        if not np.isin(labels, np.arange(-1, self.class_count)).all():
            raise InvalidInput(
                f"{self.path} has labels other than -1 to {self.class_count - 1}, the lines of classes.txt; "
                "for other codes, list each class's values there, as in: ground = 2"
            )
        instances = None
        if instance_field := choose_instance_field(self.path, cloud, label_field):  # CloudCompare writes NaN for none
            instances = np.nan_to_num(cloud.fields[instance_field], nan=-1).astype(np.int64)
        return LabelledCloud(cloud, labels.astype(np.int16), instances)

    def _find_label_field(self, cloud: Cloud) -> str | None:
        if not self.label_field:
            return choose_label_field(self.path, cloud, [code for codes in self.class_values for code in codes])
        expected_name = self.label_field.lower().removeprefix("scalar_").replace(" ", "_")
        return next((name for name in cloud.fields if name.replace(" ", "_") == expected_name), None)

    def _read_labels(self, cloud: Cloud, label_field: str | None) -> Array:
        if label_field:
            return np.nan_to_num(cloud.fields[label_field], nan=-1)
        label_path = self.path.with_name(self.path.name.partition(".")[0] + "_lidarseg.bin")
        if not label_path.is_file():
            name = self.label_field or LABEL_FIELDS[0]
            raise InvalidInput(f"{self.path} has no `{name}` field; it has: {', '.join(cloud.fields) or 'none'}")
        return read_label_file(label_path, "uint8", len(cloud))


def open_custom_dataset(root: Path, split: str | None, training: bool, min_class_count: int = 2) -> Dataset:
    """Parse classes.txt and list the clouds of `split`.

    Each line of classes.txt is `name` or `name = value, value`. The first line may be `field: name`.
    """
    path, splits = root / "classes.txt", resolve_split_directories(root, split, training)
    lines = [line.strip() for line in path.read_text("utf-8-sig", "replace").strip().splitlines()]
    field_match = _FIELD_PATTERN.fullmatch(lines[0]) if lines else None
    label_field, lines = (field_match[1], lines[1:]) if field_match else (None, lines)
    value_matches = [match for line in lines if (match := _CLASS_VALUES_PATTERN.fullmatch(line))]
    classes = [match[1] for match in value_matches] or lines
    class_values = tuple(tuple(map(int, re.findall(r"\d+", match[2]))) for match in value_matches)
    if len(classes) < len(lines) or len(set().union(*class_values)) < sum(map(len, class_values)):
        raise InvalidInput(f"{path} must give values to every class or to none, and each value to one class")
    if len(classes) < min_class_count or not all(classes) or len(set(classes)) < len(classes):
        raise InvalidInput(
            f"{path} must name {'two' if min_class_count > 1 else 'one'} or more different classes, one on each line"
        )
    files = (file for split_name in splits for file in require_cloud_files(root / split_name))
    samples: list[Sample] = [LabelledFile(file, len(classes), label_field, class_values) for file in files]
    label_ids = [codes[0] for codes in class_values] or None
    return Dataset(samples, classes, splits, root.resolve().name, label_ids=label_ids, class_values=class_values)
