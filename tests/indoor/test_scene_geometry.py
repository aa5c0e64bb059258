"""Ceilings, floaters, coordinate systems and cancellation, for both indoor models."""

from dataclasses import replace
from functools import cache
from itertools import count, product

import numpy as np
import pyproj
import pytest
from scipy.spatial.transform import Rotation

from pointserve.cloud import Cloud
from pointserve.engines import EngineConfig
from pointserve.errors import Cancelled, InvalidInput, TooLarge
from pointserve.formats import read_file
from pointserve.geometry.tiles import split_into_tiles
from pointserve.geometry.transforms import TO_Z_UP
from pointserve.indoor.alignment import estimate_alignment
from pointserve.indoor.ceiling import find_ceiling, find_unmodelled_ceiling, get_output_classes
from pointserve.models.repository import ModelRepository
from pointserve.synthetic.box_shapes import sample_box_surfaces
from pointserve.synthetic.room import generate_cloud
from pointserve.task import RequestContext
from pointserve_gateway.registry import TASKS
from pointserve_instance.hais import backbone_inference

MODELS = ["hais-starter", "pct-indoor"]
ROOM = Cloud(generate_cloud(0.5).xyz.astype(float), rgb=generate_cloud(0.5).rgb)
WARDROBE = (3.2, 3.35, 0), (4.8, 3.95, 2.25)
FLAT_CEILING = (0, 0, 2.4), (5, 4, 2.4)
CRS_CODES = ["EPSG:4326", "EPSG:4978", "EPSG:3857"]


@cache
def load_model(name):
    model = ModelRepository().get_model(name)
    return TASKS[model.card.task], TASKS[model.card.task].load_model(model, EngineConfig())


def run_model(name, cloud, context=None, **options):
    task, loaded_model = load_model(name)
    return loaded_model.pipeline(cloud, task.options(**options), context or RequestContext())


def sample_boxes(*boxes):
    rng = np.random.default_rng(0)
    xyz = sample_box_surfaces(list(boxes), 350, rng)
    return xyz + rng.normal(0, 0.004, xyz.shape)


def add_floaters(cloud, fraction, margin, cluster_size=1):
    rng, cluster_count = np.random.default_rng(0), int(fraction * len(cloud) / cluster_size)
    centres = rng.uniform(cloud.xyz.min(axis=0) - margin, cloud.xyz.max(axis=0) + margin, (cluster_count, 3))
    xyz = rng.normal(centres.repeat(cluster_size, axis=0), margin / 50)
    rgb = None if cloud.rgb is None else np.vstack([cloud.rgb, rng.integers(256, size=xyz.shape, dtype=np.uint8)])
    return Cloud(np.vstack([cloud.xyz, xyz]), rgb=rgb)


def convert_to_crs(xyz, code):
    """Convert metres east, north and up of a point at 60° N to the CRS `code`."""
    geographic = pyproj.Transformer.from_crs("+proj=tmerc +lat_0=60 +lon_0=8 +ellps=WGS84", 4979, always_xy=True)
    target = pyproj.Transformer.from_crs(4979, code, always_xy=True)
    return np.column_stack(target.transform(*geographic.transform(*xyz.T)))


def convert_cloud_to_crs(cloud, code):
    units = "degrees" if code == "EPSG:4326" else "m"
    return replace(cloud, xyz=convert_to_crs(cloud.xyz, code), units=units, crs=pyproj.CRS(code).to_wkt())


def get_box_corners(box):
    return box["centre"] + np.array(list(product((-0.5, 0.5), repeat=3))) * box["size"] @ np.array(box["axes"])


@pytest.mark.parametrize("shape", ["flat", "stepped", "beam", "sloped", "partial"])
def test_find_ceiling_excludes_wardrobe_below_it(shape):
    boxes = {
        "stepped": [((0, 0, 2.4), (2.5, 4, 2.4)), ((2.5, 0, 2.4), (2.5, 4, 2.7)), ((2.5, 0, 2.7), (5, 4, 2.7))],
        "beam": [FLAT_CEILING, ((2.3, 0, 2.1), (2.6, 4, 2.4))],
        "partial": [((0, 0, 2.4), (5, 1, 2.4))],
    }
    ceiling = sample_boxes(*boxes.get(shape, [FLAT_CEILING]))
    if shape == "sloped":
        ceiling[:, 2] += 0.8 * (2.5 - np.abs(ceiling[:, 0] - 2.5))
    others = np.vstack([ROOM.xyz, sample_boxes(WARDROBE)])
    is_ceiling = find_ceiling(np.vstack([ceiling, others]).astype(np.float32), RequestContext())
    assert is_ceiling[: len(ceiling)].mean() > 0.95
    assert is_ceiling[len(ceiling) :][others[:, 2] < 2.28].mean() < 0.002


@pytest.mark.parametrize("furniture", [WARDROBE, ((3.4, 1, 0), (4.6, 3.4, 2.5)), ((0, 0, 1.6), (5, 0.4, 2.3))])
def test_find_ceiling_is_empty_without_ceiling(furniture):
    assert not find_ceiling(np.vstack([ROOM.xyz, sample_boxes(furniture)]).astype(np.float32), RequestContext()).any()


def test_ceiling_detection_is_skipped_for_model_with_ceiling_class():
    xyz = np.vstack([ROOM.xyz, sample_boxes(FLAT_CEILING)]).astype(np.float32)
    assert get_output_classes(["Ceiling", "wall"]) == ["Ceiling", "wall"]
    assert not find_unmodelled_ceiling(xyz, ["Ceiling", "wall"], RequestContext()).any()


@pytest.mark.parametrize("name", MODELS)
def test_real_ceiling_gets_appended_class_and_no_instance(data, name):
    cloud = read_file(data / "cases/room_scan1.pcd")
    result = run_model(name, cloud, confidence=True)
    is_ceiling = result.labels == 20
    assert result.classes == [*ModelRepository().get_model(name).card.classes, "ceiling"]
    assert is_ceiling[cloud.xyz[:, 2] > 1.55].mean() > 0.99 and not is_ceiling[cloud.xyz[:, 2] < 0.4].any()
    assert (result.confidence[is_ceiling] == 1).all()
    assert "instance_ids" not in result.arrays or (result.instance_ids[is_ceiling] == -1).all()


def test_up_axis_distinguishes_floor_from_ceiling(data):
    xyz = read_file(data / "cases/room_scan1.pcd").xyz
    assert [estimate_alignment(Cloud(xyz @ TO_Z_UP[up])).up for up in TO_Z_UP] == list(TO_Z_UP)


@pytest.mark.parametrize(
    ("fraction", "margin_m", "cluster_size"), [(0.01, 3, 1), (0.05, 0.7, 1), (0.2, 3, 1), (0.03, 40, 1), (0.03, 3, 30)]
)
def test_floaters_do_not_change_alignment_or_instances(fraction, margin_m, cluster_size):
    room = replace(ROOM, xyz=ROOM.xyz @ TO_Z_UP["y"] * 100)
    cloud = add_floaters(room, fraction, 100 * margin_m, cluster_size)
    expected_xyz, xyz = (
        replace(estimate_alignment(item, align_walls=True), valid_mask=np.array([True])).align_points(room)
        for item in (room, cloud)
    )
    assert np.abs(xyz - expected_xyz).max() < 0.01
    expected, result = run_model("hais-starter", room), run_model("hais-starter", cloud)
    assert result.settings == {"units": "cm", "up": "y"}
    # The network's labels change at a few percent of the points when its voxel grid moves by a millimetre.
    assert np.mean(result.labels[: len(room)] == expected.labels) > 0.9
    assert np.mean(result.labels[len(room) :] == -1) > 0.8
    for instance in expected.instances[:3]:
        expected_mask = expected.instance_ids == instance["id"]
        match = result.instances[int(np.median(result.instance_ids[: len(room)][expected_mask]))]
        overlap = np.count_nonzero(result.instance_ids[: len(room)][expected_mask] == match["id"])
        assert match["class"] == instance["class"] and overlap > 0.9 * max(match["points"], instance["points"])


@pytest.mark.parametrize("file_name", ["splat_room_floaters.ply", "room_degrees.laz"])
def test_real_room_with_floaters_or_degrees_keeps_accuracy(data, unpacked_set, file_name):
    truth = read_file(unpacked_set("rooms") / "test/scene0423_00.ply").fields["label"]
    labels = run_model("hais-starter", read_file(data / "cases" / file_name)).labels[: len(truth)]
    assert np.mean((labels == truth)[truth >= 0]) > 0.95


@pytest.mark.parametrize("code", CRS_CODES)
def test_georeferenced_room_has_same_labels_and_boxes(code):
    expected, result = (run_model("hais-starter", item) for item in (ROOM, convert_cloud_to_crs(ROOM, code)))
    assert np.mean(result.labels == expected.labels) > 0.98
    tolerance = [1e-6, 5e-7, 0.05] if code == "EPSG:4326" else 0.1  # about 5 cm
    for instance in (item for item in expected.instances if item["score"] > 0.3):
        match = result.instances[int(np.median(result.instance_ids[expected.instance_ids == instance["id"]]))]
        errors = convert_to_crs(get_box_corners(instance["box"]), code)[:, None] - get_box_corners(match["box"])
        assert match["class"] == instance["class"] and (np.abs(errors) < tolerance).all(axis=2).any(axis=1).all()


def test_alignment_rejects_low_scan_in_feet(unpacked_set):
    for name in ("scene0001_00", "scene0004_00", "scene0009_01"):
        with pytest.raises(InvalidInput, match="either m or ft; pass `units`"):
            estimate_alignment(Cloud(read_file(unpacked_set("rooms") / f"train/{name}.ply").xyz / 0.3048))


def test_alignment_levels_steep_tilt_with_occluded_floor(unpacked_set):
    rotation = Rotation.from_euler("zx", [20, 40], degrees=True).as_matrix()
    xyz = read_file(unpacked_set("rooms") / "train/scene0008_00.ply").xyz @ rotation.T
    assert (estimate_alignment(Cloud(xyz)).matrix @ rotation)[2, 2] > np.cos(np.radians(5))


@pytest.mark.parametrize("name", MODELS)
def test_request_is_cancellable_during_alignment_and_at_last_stage(name):
    poll_indices = count()
    run_model(name, ROOM, RequestContext(lambda: next(poll_indices) < 0))
    poll_count = next(poll_indices)
    assert poll_count > 20
    for cancel_index in (3, poll_count - 1):
        with pytest.raises(Cancelled):
            run_model(name, ROOM, RequestContext(iter([False] * cancel_index + [True]).__next__))


def test_choose_tile_size_meets_target_and_rejects_volumetric_cloud():
    xyz = np.random.default_rng(0).random((1_100_000, 3), np.float32)
    storey = xyz[:100_000] * np.float32([30, 30, 3])
    tile_size_m = backbone_inference.choose_tile_size(storey, 15_000, RequestContext())
    tiles = split_into_tiles(storey, tile_size_m, backbone_inference.TILE_MARGIN_M)
    assert max(len(tile.indices) for tile in tiles) <= 15_000
    assert tile_size_m > backbone_inference.MIN_TILE_SIZE_M
    with pytest.raises(TooLarge, match="1,100,000 points remain in a tile"):
        backbone_inference.choose_tile_size(xyz, 15_000, RequestContext())
