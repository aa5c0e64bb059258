"""Choosing the fields that hold a cloud's ground truth. Predictions that pointserve wrote are never the default."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from pointserve.cloud import Array, Cloud
from pointserve.errors import InvalidInput
from pointserve.formats.columns import find_generated_columns
from pointserve.geometry.transforms import compute_finite_mask
from pointserve.models.asprs_codes import GROUND, UNCLASSIFIED, get_standard_code

LABEL_FIELDS = ("label", "labels", "class", "semantic", "classification")
INSTANCE_FIELDS = ("instance", "instance_id", "instance_ids")
PREDICTED_LABEL_FIELD, PREDICTED_INSTANCE_FIELD = "label", "instance_ids"
WRITER_ID = "pointserve"  # the user id of the record of class names in a LAS output
HEADER_BYTES = 1 << 16
_CLASS_COMMENT = re.compile(rb"(?m)^(?:comment|#) class 0 \S")  # in a PLY or PCD output


def has_predictions(path: Path, cloud: Cloud) -> bool:
    """Return whether pointserve wrote the file's `label` field. An editor may have dropped some of the markers."""
    if PREDICTED_LABEL_FIELD not in cloud.fields:
        return False
    if {"original_label", "original_classification"} & cloud.fields.keys():
        return True
    with path.open("rb") as file:
        header = file.read(HEADER_BYTES)
    if not header.startswith(b"LASF"):
        return bool(_CLASS_COMMENT.search(header))
    return cloud.original[0].generating_software == WRITER_ID or bool(_read_las_class_names(cloud))


def choose_label_field(path: Path, cloud: Cloud, codes: Sequence[int]) -> str | None:
    """Return the ground-truth field when classes.txt names none. `codes` are its class values, if it has any."""
    names = [name for name in LABEL_FIELDS if name in cloud.fields]
    if has_predictions(path, cloud):
        if codes and "classification" in names and _is_classification_edited(cloud):
            return "classification"
        candidates = [name for name in cloud.fields if name.removeprefix("original_") in LABEL_FIELDS]
        raise InvalidInput(
            f"{path} is an output of pointserve, so its `label` field holds predictions, not ground truth. Name the "
            f"field that you corrected on the first line of classes.txt, as in `field: {candidates[-1]}`; the file "
            f"has: {', '.join(candidates)}. For `classification`, give each class its LAS codes, as in `ground = 2`"
        )
    if names == ["classification"] and find_generated_columns(cloud, {names[0]: cloud.fields[names[0]]}):
        raise InvalidInput(
            f"{path} is an unedited output of pointserve, so its `classification` holds predictions, not ground "
            "truth. If you have reviewed it, put `field: classification` on the first line of classes.txt"
        )
    if codes and "classification" in names:
        names = [name for name in names if np.isin(cloud.fields[name], codes).any()] or names
        if "classification" in names[1:] and _is_in_conflict(cloud.fields["classification"], cloud.fields[names[0]]):
            raise InvalidInput(
                f"{path} has the codes of classes.txt in both `{names[0]}` and `classification`, which differ; "
                "name the ground truth on the first line of classes.txt, as in `field: classification`"
            )
    return next(iter(names), None)


def choose_instance_field(path: Path, cloud: Cloud, label_field: str | None) -> str | None:
    """Return the instance field.

    Predicted instances are ground truth only if classes.txt names the predicted labels.
    """
    name = next((name for name in INSTANCE_FIELDS if name in cloud.fields), None)
    if name == PREDICTED_INSTANCE_FIELD and label_field != PREDICTED_LABEL_FIELD and has_predictions(path, cloud):
        return f"original_{name}" if f"original_{name}" in cloud.fields else None
    return name


def _read_las_class_names(cloud: Cloud) -> list[str]:
    records = (*cloud.original[0].vlrs, *(cloud.original[0].evlrs or ())) if cloud.original else ()
    for record in records:
        with suppress(ValueError, KeyError, TypeError):
            if record.user_id == WRITER_ID:
                return list(map(str, json.loads(record.record_data)["classes"]))
    return []


def _is_classification_edited(cloud: Cloud) -> bool:
    """Return whether `classification` differs from what the LAS writer derives from the predicted labels.

    The writer gives all points of one label the ASPRS code of its class, and keeps the codes of withheld points.
    """
    recorded_codes = cloud.source.metadata.get("codes")  # absent in the outputs of release 0.3.0
    columns = np.nan_to_num([cloud.fields[PREDICTED_LABEL_FIELD], cloud.fields["classification"]]).astype(np.int64)
    labels, codes = np.divmod(np.unique((columns[0] * 256 + columns[1])[compute_finite_mask(cloud.xyz)]), 256)
    if len(set(labels)) < len(labels):
        return True
    standard_codes = map(get_standard_code, _read_las_class_names(cloud))
    is_recorded = isinstance(recorded_codes, list) and all(isinstance(code, int) for code in recorded_codes)
    written_codes = dict(enumerate(cloud.source.metadata["codes"] if is_recorded else standard_codes))
    # Point formats 0 to 5 reserve the codes from 10, so the writer may have substituted unclassified or ground.
    substitutes = (UNCLASSIFIED, GROUND) if written_codes and cloud.original[0].point_format.id < 6 else ()
    return any(
        code != written_codes[label] and not (written_codes[label] >= 10 and code in substitutes)
        for label, code in zip(labels, codes, strict=True)
        if label in written_codes
    )


def _is_in_conflict(classification: Array, labels: Array) -> bool:
    """Return whether `classification` and `labels` differ at any classified point. Codes 0 and 1 are unclassified."""
    return bool(((classification > 1) & (classification != labels)).any())
