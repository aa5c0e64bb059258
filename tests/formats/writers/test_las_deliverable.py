"""LAS outputs of models whose cards have `asprs_codes`, and writing in chunks."""

import io

import laspy
import numpy as np
import pytest

from pointserve.formats import read_cloud
from pointserve.formats.writers.las import LasWriter, encode_las
from pointserve.formats.writers.las_copy import RecordSummary
from pointserve.result import Result
from tests.formats.results import CARD, make_result
from tests.formats.samples import build_las, serialize_las

POINT_COUNT, CODES = 400, [1, 2, 3, 4, 5, 6, 7, 18]


def make_card(codes, scene_type="airborne"):
    classes = [f"class_{code}" for code in codes]
    return CARD.model_copy(update={"classes": classes, "asprs_codes": codes, "scene_types": [scene_type]})


def make_card_result(card, **arrays):
    labels = (np.arange(POINT_COUNT) % len(card.classes)).astype(np.int16)
    return Result("a", {"labels": labels, **arrays}, {"classes": card.classes})


def build_survey(point_format, classification=1):
    """Return a survey with no extra dimension, and random bytes in every field but the class."""
    las = laspy.create(point_format=point_format)
    dtype = las.point_format.dtype()
    rows = np.random.default_rng(0).integers(256, size=POINT_COUNT * dtype.itemsize, dtype=np.uint8).view(dtype)
    las.points = laspy.PackedPointRecord(rows, las.point_format)
    las.classification = np.full(POINT_COUNT, classification)
    return las


@pytest.mark.parametrize("point_format", range(11))
def test_unclassified_survey_changes_only_in_its_classes(point_format):
    las, card = build_survey(point_format), make_card(CODES)
    output = laspy.read(encode_las(make_card_result(card), read_cloud(serialize_las(las)), False, card))
    las.classification = np.where(las.withheld, 1, np.resize(CODES, POINT_COUNT))
    assert output.points.array.tobytes() == las.points.array.tobytes()
    assert (output.header.version, output.point_format) == (las.header.version, las.point_format)


@pytest.mark.parametrize("compress", [False, True])
@pytest.mark.parametrize("point_format", [1, 6])
def test_input_classes_are_kept_and_heights_are_replaced(point_format, compress):
    card, heights = make_card(CODES), np.linspace(-1, 30, POINT_COUNT, dtype=np.float32)
    content = serialize_las(build_survey(point_format, classification=9))
    for arrays in ({}, {"height_above_ground": heights + 1}, {"height_above_ground": heights}):
        content = encode_las(make_card_result(card, **arrays), read_cloud(content), compress, card)
    output = laspy.read(content)
    assert list(output.point_format.extra_dimension_names) == ["original_classification", "HeightAboveGround"]
    assert (output.original_classification == 9).all() and np.array_equal(output.HeightAboveGround, heights)


@pytest.mark.parametrize(("point_format", "expected"), [(1, [11, 18, 1]), (6, [11, 18, 64])])
def test_code_above_31_needs_a_point_format_that_stores_it(point_format, expected):
    las, card = build_survey(point_format), make_card([11, 18, 64])
    las.withheld, result = np.zeros(POINT_COUNT, bool), make_card_result(card)
    output = laspy.read(encode_las(result, read_cloud(serialize_las(las)), False, card))
    assert list(output.classification[:3]) == expected and np.array_equal(output.key_point, las.key_point)
    assert ("label" in output.point_format.dimension_names) == bool(result.warnings) == (point_format == 1)


def test_street_model_writes_its_codes_and_labels():
    cloud, card = read_cloud(serialize_las(build_las(np.ones((POINT_COUNT, 3))))), make_card([2, 5], "street")
    output = laspy.read(encode_las(make_card_result(card), cloud, False, card))
    assert (list(output.classification[:2]), list(output.label[:2])) == ([2, 5], [0, 1])


@pytest.mark.parametrize("compress", [False, True])
def test_chunks_give_the_same_file_as_one_call(compress):
    las, card = build_survey(7, classification=9), make_card(CODES)
    las.withheld = np.arange(POINT_COUNT) < 150  # all of the first chunk
    cloud = read_cloud(serialize_las(las))
    cloud = read_cloud(encode_las(make_result(cloud), cloud, False, CARD))  # with predictions to replace
    result = make_card_result(card, confidence=np.linspace(0, 1, POINT_COUNT, dtype=np.float32))
    (header, rows), chunks = cloud.original, [slice(0, 100), slice(100, 100), slice(100, None)]
    summary = RecordSummary(header)
    for chunk in chunks:
        summary.add_records(rows[chunk])
    writer = LasWriter(file := io.BytesIO(), summary, card, result, compress)
    for chunk in chunks:
        writer.write_records(rows[chunk], {name: values[chunk] for name, values in result.arrays.items()})
    writer.close()
    assert file.getvalue() == encode_las(result, cloud, compress, card)
    assert "label" not in laspy.read(file.getvalue()).point_format.dimension_names


@pytest.mark.parametrize(
    ("point_format", "instance_count", "is_kept"), [(1, 3, True), (1, 2000, False), (6, 2000, True)]
)
def test_instance_list_is_stored_if_it_fits(point_format, instance_count, is_kept):
    cloud = read_cloud(serialize_las(build_survey(point_format)))
    result = make_result(cloud, instances=instance_count)
    metadata = read_cloud(encode_las(result, cloud, False, CARD)).source.metadata
    assert metadata["classes"] == CARD.classes and metadata.get("instances") == (result.instances if is_kept else None)
