"""Clustering and box fitting, on given labels."""

import numpy as np
import pytest
from scipy.sparse.csgraph import connected_components
from scipy.spatial.distance import cdist

from benchmarks.objects import load_labelled_scans, score_true_labels
from pointserve.geometry.coordinate_frame import DeclaredFrame
from pointserve.geometry.transforms import make_yaw_rotation
from pointserve.geometry.voxel_grid import voxelize
from pointserve.models.card import Card
from pointserve.task import RequestContext
from pointserve_segmentation.datasets.classes import KITTI_CLASSES, NUSCENES_CLASSES
from pointserve_segmentation.objects.clustering import CELL_SIZE_M, cluster_cells
from pointserve_segmentation.objects.extractor import ObjectExtractor
from pointserve_segmentation.objects.sizes import get_default_object_sizes

RECORDED_TRUE_LABEL_PQ = 97.4  # percent, on the seven scans of SemanticKITTI sequence 08
TOLERANCE = 0.2
CAR, PERSON, ROAD = range(3)


def extract_objects(xyz, labels=CAR, confidence=1.0, **card_fields):
    card = Card.model_construct(classes=["car", "person", "road"], **card_fields)
    labels, confidence = np.full(len(xyz), labels, np.int16), np.full(len(xyz), confidence, np.float32)
    frame = DeclaredFrame("m", "z", None)
    return ObjectExtractor.from_card(card).extract_objects(xyz, labels, confidence, frame, np.eye(3), RequestContext())


def generate_car(x=0.0, y=0.0, z=0.0):
    """Return points on the two sides of a 4.2 × 1.7 × 1.4 m car that meet at the corner (x, y, z)."""
    outline = [(u, 0) for u in np.linspace(0, 4.2, 85)] + [(0, v) for v in np.linspace(0, 1.7, 35)]
    return np.array([(x + u, y + v, z + height) for u, v in outline for height in (0, 0.7, 1.4)])


@pytest.mark.parametrize("offset", [{"x": 4.8}, {"y": 2.3}, {"z": 6}], ids=["in line", "side by side", "overpass"])
def test_adjacent_cars_are_separate_objects(offset):
    ids = extract_objects(np.vstack([generate_car(), generate_car(**offset)])).instance_ids
    assert sorted(np.unique(half).tolist() for half in np.split(ids, 2)) == [[0], [1]]


@pytest.mark.parametrize(
    ("range_m", "point_count", "scan_point_count", "object_count"),
    [(1.4, 25, 120_000, 0), (1.4, 300, 120_000, 1), (20, 25, 120_000, 1), (1.4, 25, 15_000, 1)],
    ids=["reflection from the vehicle", "near person", "distant person", "near person in a sparse scan"],
)
def test_object_beside_sensor_needs_more_points(range_m, point_count, scan_point_count, object_count):
    xyz = np.random.default_rng(0).uniform((range_m, 0, -0.6), (range_m + 0.2, 0.2, -0.4), (scan_point_count, 3))
    labels = np.where(np.arange(scan_point_count) < point_count, PERSON, ROAD)
    assert len(extract_objects(xyz, labels, 0.7).instances) == object_count


def test_partly_occluded_car_is_one_object():
    car = generate_car()
    assert len(extract_objects(car[np.abs(car[:, 0] - 2) > 0.6]).instances) == 1


@pytest.mark.parametrize("yaw_deg", [0, 20, 45, 100, 163])
def test_box_follows_the_two_visible_sides(yaw_deg):
    rotation = make_yaw_rotation(np.radians(yaw_deg))
    (instance,) = extract_objects(generate_car(10, 5, -1) @ rotation.T).instances
    box = instance["box"]
    np.testing.assert_allclose(box["centre"], rotation @ (12.1, 5.85, -0.3), atol=0.05)
    np.testing.assert_allclose(box["size"], (4.2, 1.7, 1.4), atol=0.1)
    np.testing.assert_allclose(np.abs(box["axes"] @ rotation), np.eye(3), atol=0.03)


def test_only_countable_points_get_ids_and_objects_are_sorted_by_score():
    xyz = np.vstack([generate_car(), generate_car(20), [(0, 0, 0)] * 10, [(1, 1, 0), (np.nan, 0, 0)]])
    counts = [360, 360, 10, 1, 1]
    labels, confidence = np.repeat([CAR, CAR, PERSON, ROAD, -1], counts), np.repeat([0.6, 0.9, 1, 1, 0], counts)
    ids, instances = extract_objects(xyz, labels, confidence)
    assert np.array_equal(ids, np.repeat([1, 0, 2, -1, -1], counts))
    assert [(entry["id"], entry["class"], entry["points"]) for entry in instances] == [
        (0, "car", 360),
        (1, "car", 360),
        (2, "person", 10),
    ]
    assert [entry["score"] for entry in instances] == pytest.approx([0.876, 0.584, 0.5], abs=1e-3)


@pytest.mark.parametrize(("point_count", "confidence"), [(1, 1.0), (5, 1.0), (10, 0.6), (360, 0.3)])
def test_cluster_with_a_low_score_is_not_an_object(point_count, confidence):
    xyz, counts = np.vstack([generate_car()[:point_count], generate_car(20)]), [point_count, 360]
    ids, instances = extract_objects(xyz, CAR, np.repeat([confidence, 1.0], counts))
    assert np.array_equal(ids, np.repeat([-1, 0], counts)) and len(instances) == 1


def test_cloud_without_countable_points_has_no_objects():
    ids, instances = extract_objects(generate_car(), ROAD)
    assert (set(ids), instances) == ({-1}, [])


def test_clusters_without_a_size_limit_are_the_connected_components():
    xy = ((np.argwhere(np.random.default_rng(0).random((120, 120)) < 0.05) + 0.5) * CELL_SIZE_M).astype(
        np.float32, order="C"
    )
    keys = voxelize(np.column_stack([np.zeros(len(xy)), xy]), CELL_SIZE_M).keys
    ids, count = cluster_cells(keys, xy, np.tile(np.float32([0.7, np.inf, np.inf]), (len(xy), 1)), 0.25)
    expected_count, expected_ids = connected_components(cdist(xy, xy) <= 0.7)
    assert 20 < count == expected_count and np.array_equal(ids, expected_ids)


def test_card_sizes_replace_the_defaults():
    xyz, labels = np.vstack([generate_car(), generate_car(4.8), generate_car(20)]), np.repeat([ROAD, ROAD, CAR], 360)
    ids, instances = extract_objects(xyz, labels, object_sizes={"road": (12, 3)})
    assert [entry["class"] for entry in instances] == ["road"]
    assert np.array_equal(ids, np.repeat([0, 0, -1], 360))


def test_default_sizes_cover_the_countable_classes_of_both_datasets():
    kitti_names, nuscenes_names = ([entry.name for entry in classes] for classes in (KITTI_CLASSES, NUSCENES_CLASSES))
    assert list(get_default_object_sizes(kitti_names)) == kitti_names[:8]
    assert list(get_default_object_sizes(nuscenes_names)) == nuscenes_names[1:11]
    assert list(get_default_object_sizes(["Traffic Cone", "tree"])) == ["Traffic Cone"]


def test_panoptic_quality_of_true_labels(kitti, starter):
    scores = score_true_labels(load_labelled_scans([kitti], ["08"]), starter.card)
    assert scores["panoptic_quality"] >= RECORDED_TRUE_LABEL_PQ - TOLERANCE
