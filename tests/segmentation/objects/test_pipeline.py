"""`instances=true` on the bundled street model."""

import io
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image
from scipy.spatial.distance import cdist
from scipy.spatial.transform import Rotation
from scipy.special import softmax

from pointserve.cloud import Cloud
from pointserve.datasets import Dataset
from pointserve.engines import EngineConfig
from pointserve.errors import InvalidInput
from pointserve.formats import read_cloud
from pointserve.formats.writers import OUTPUT_FORMATS
from pointserve.formats.writers.png import LEGEND_WIDTH_PX
from pointserve.geometry.boxes import GravityAlignedBox
from pointserve.geometry.coordinate_frame import DeclaredFrame
from pointserve.models.palette import make_palette
from pointserve.task import RequestContext
from pointserve_segmentation.logits import classify_logits
from pointserve_segmentation.objects.evaluation import PanopticScorer
from pointserve_segmentation.objects.extractor import MIN_SCORE, ObjectExtractor
from pointserve_segmentation.objects.sizes import get_object_sizes
from pointserve_segmentation.task import SEGMENT

CORNER_TOLERANCE_M = 0.2  # a shifted cell grid can change the yaw by one step, which is 0.11 m along a car
TILT = Rotation.from_euler("yx", (25, 10), degrees=True).as_matrix()
UTM_OFFSET = (456_000, 5_430_000, 110)
# The 3×3 matrix and the offset that are applied to the scan, and the request's options.
FRAMES = {
    "sensor": (np.eye(3), 0, {}),
    "tilted": (TILT, 0, {}),
    "y up in millimetres": (1000 * np.array([[1, 0, 0], [0, 0, 1], [0, -1, 0]]), 0, {"units": "mm"}),
    "georeferenced": (np.eye(3), UTM_OFFSET, {}),
    "georeferenced with extrinsics": (
        TILT,
        UTM_OFFSET,
        {"frame": "world", "extrinsics": np.pad(TILT.T, ((0, 0), (0, 1))).ravel().tolist()},
    ),
}


@pytest.fixture(scope="module")
def result(segment, scan):
    return segment(scan, instances=True)


def get_box(instance):
    return GravityAlignedBox(**{name: np.array(values) for name, values in instance["box"].items()})


def assert_boxes_bound_points(result, xyz, tolerance):
    for instance in result.instances:
        box, is_member = get_box(instance), result.instance_ids == instance["id"]
        local = (xyz[is_member] - box.centre) @ np.linalg.inv(box.axes)
        np.testing.assert_allclose([-local.min(axis=0), local.max(axis=0)], [box.size / 2] * 2, atol=tolerance)
        assert instance["points"] == is_member.sum()
        assert {result.classes[label] for label in result.labels[is_member]} == {instance["class"]}


def test_only_countable_points_get_an_id_and_labels_are_unchanged(segment, scan, starter, result):
    assert list(result.arrays) == ["labels", "instance_ids"]
    assert np.array_equal(result.labels, segment(scan).labels)
    countable_labels = [result.classes.index(name) for name in get_object_sizes(starter.card)]
    has_id, is_countable = result.instance_ids >= 0, np.isin(result.labels, countable_labels)
    assert is_countable[has_id].all() and has_id[is_countable].mean() > 0.9
    assert min(instance["score"] for instance in result.instances) >= MIN_SCORE
    assert segment(scan, instances=True, confidence=True).instances == result.instances


def test_objects_do_not_depend_on_point_order(segment, scan, result):
    order = np.random.default_rng(0).permutation(len(scan))
    shuffled = segment(scan[order], instances=True)
    assert np.array_equal(shuffled.instance_ids, result.instance_ids[order])
    assert shuffled.instances == result.instances


def assert_largest_objects_match(result, card, level_xyz, to_level_frame):
    """Compare with the objects of the same labels at `level_xyz`, since a model's labels depend on the frame."""
    confidence, frame = np.ones(len(level_xyz), np.float32), DeclaredFrame("m", "z", None)
    expected_ids, expected = ObjectExtractor.from_card(card).extract_objects(
        level_xyz, result.labels, confidence, frame, np.eye(3), RequestContext()
    )
    for instance in expected[:2]:
        actual = result.instances[np.bincount(result.instance_ids[expected_ids == instance["id"]]).argmax()]
        corners = to_level_frame(get_box(actual).compute_corners())
        assert cdist(get_box(instance).compute_corners(), corners).min(axis=1).max() < CORNER_TOLERANCE_M


@pytest.mark.parametrize("frame", FRAMES)
def test_boxes_are_in_the_input_frame(segment, scan, starter, frame):
    matrix, offset, options = FRAMES[frame]
    xyz, inverse = scan[:, :3] @ matrix.T + offset, np.linalg.inv(matrix)
    result = segment(Cloud(xyz, scan[:, 3]), instances=True, **options)
    assert_boxes_bound_points(result, xyz, 1e-3 * np.linalg.norm(matrix[0]))
    assert_largest_objects_match(result, starter.card, scan[:, :3], lambda corners: (corners - offset) @ inverse.T)


def test_boxes_of_a_tiled_map_are_in_degrees(segment, scan, starter):
    metres_per_unit, origin = np.array([73_172, 111_210, 1]), (8.4, 49, 110)  # at 49° north
    xyz_m = np.vstack([scan[:, :3] + np.array([x, 0, 0]) for x in (0, 130)])
    result = segment(Cloud(xyz_m / metres_per_unit + origin, np.tile(scan[:, 3], 2)), instances=True, units="degrees")
    assert "labelled in tiles" in result.warnings[0]
    assert_largest_objects_match(result, starter.card, xyz_m, lambda corners: (corners - origin) * metres_per_unit)


def test_model_without_countable_classes_rejects_instances(starter, scan):
    classes = [f"class {i}" for i in range(len(starter.card.classes))]
    model = replace(starter, card=starter.card.model_copy(update={"classes": classes, "object_sizes": {}}))
    pipeline = SEGMENT.load_model(model, EngineConfig()).pipeline
    with pytest.raises(InvalidInput, match="`object_sizes` in its card"):
        pipeline(Cloud.from_array(scan), SEGMENT.options(instances=True), RequestContext())


def test_confidence_is_the_softmax_of_only_the_requested_classes():
    logits = np.random.default_rng(0).normal(0, 8, (200, 8)).astype(np.float32)[:, :5]
    labels, confidence = classify_logits(logits, np.arange(5) < 2)
    assert np.array_equal(labels, logits.argmax(axis=1))
    np.testing.assert_allclose(confidence, softmax(logits, axis=1).max(axis=1) * (labels < 2), atol=1e-6)


def test_scorer_matches_classes_by_name(starter, result):
    scorer = PanopticScorer(starter, Dataset([], ["road", "Car"], [], "mine"))
    assert scorer.get_options(SEGMENT.options()).instances
    true_labels = (result.labels == result.classes.index("car")).astype(np.int16)
    scorer.add_scan(true_labels, None, result)
    assert scorer.summarize_scores() == {}
    scorer.add_scan(true_labels, result.instance_ids, result)
    assert scorer.summarize_scores()["panoptic_classes"]["Car"]["pq"] == 100


def encode_output(name, result, starter, scan):
    return OUTPUT_FORMATS[name].write(result, starter.card, lambda: Cloud.from_array(scan))


@pytest.mark.parametrize("name", ["ply", "pcd", "las"])
def test_cloud_output_has_the_ids_and_the_object_list(starter, scan, result, name):
    cloud = read_cloud(encode_output(name, result, starter, scan), f"scan.{name}")
    assert np.array_equal(cloud.fields["instance_ids"], result.instance_ids)
    assert (cloud.source.metadata["instances"], cloud.source.comments) == (result.instances, ())


def test_png_has_a_box_in_the_colour_of_each_object(starter, scan, result):
    no_points = replace(result, arrays=result.arrays | {"instance_ids": np.full(len(scan), -1, np.int32)})
    pixels = np.asarray(Image.open(io.BytesIO(encode_output("png", no_points, starter, scan))))[:, :-LEGEND_WIDTH_PX]
    for colour in make_palette(3):
        assert (pixels == colour).all(axis=2).sum() > 50
