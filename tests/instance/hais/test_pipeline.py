"""The bundled model's pipeline, on realistic variations of a scan."""

from dataclasses import replace

import numpy as np
import pytest

from pointserve.cloud import Cloud
from pointserve.engines import EngineConfig
from pointserve.errors import InvalidInput
from pointserve.formats import read_file
from pointserve.geometry.transforms import TO_Z_UP, make_yaw_rotation
from pointserve.indoor.alignment import estimate_alignment
from pointserve.models.repository import ModelRepository
from pointserve.runtime.compute_pool import ComputePool
from pointserve.schemas import parse_options
from pointserve.synthetic.room import generate_cloud
from pointserve.task import RequestContext
from pointserve_instance.hais import backbone_inference
from pointserve_instance.task import INSTANCES

RECORDED_AP50, AP50_TOLERANCE = 21.2, 1.2
RECORDED_AP25, AP25_TOLERANCE = 40.6, 4.0


@pytest.fixture(scope="module")
def model():
    return ModelRepository().select_model("instances")


@pytest.fixture(scope="module")
def loaded_model(model):
    return INSTANCES.load_model(model, EngineConfig(pool=ComputePool(2)))


@pytest.fixture(scope="module")
def run_pipeline(loaded_model):
    return lambda cloud, **options: loaded_model.pipeline(
        cloud, parse_options(INSTANCES.options, options), RequestContext()
    )


@pytest.fixture(scope="module")
def room(unpacked_set):
    scan = read_file(unpacked_set("rooms") / "train/scene0008_00.ply")
    return Cloud(scan.xyz.astype(float), rgb=scan.rgb)


@pytest.fixture(scope="module")
def baseline_result(run_pipeline, room):
    return run_pipeline(room)


def test_accuracy_matches_card(model, loaded_model, unpacked_set):
    scores = INSTANCES.evaluate_model(loaded_model, model, unpacked_set("rooms"), None, INSTANCES.options())
    assert scores["AP50"] >= RECORDED_AP50 - AP50_TOLERANCE
    assert scores["AP25"] >= RECORDED_AP25 - AP25_TOLERANCE
    assert scores["AP50"] == pytest.approx(model.card.accuracy["AP50"], abs=2)


def check_instances(cloud, result):
    assert len(result.labels) == len(result.instance_ids) == len(cloud)
    assert [instance["id"] for instance in result.instances] == list(range(result.instance_ids.max() + 1))
    assert np.all(np.diff([instance["score"] for instance in result.instances]) <= 0)
    for instance in result.instances:
        centre, size, axes = (np.array(instance["box"][name]) for name in ("centre", "size", "axes"))
        local = (cloud.xyz[result.instance_ids == instance["id"]] - centre) @ axes.T
        assert len(local) == instance["points"] and instance["class"] not in ("wall", "floor", "ceiling")
        assert np.allclose([-local.min(axis=0), local.max(axis=0)], size / 2, atol=1e-4 * size.max())
        assert np.allclose(axes @ axes.T, np.eye(3), atol=1e-6) and np.linalg.det(axes) > 0


def test_pipeline_finds_synthetic_room_furniture(run_pipeline):
    result = run_pipeline(generate_cloud())
    check_instances(generate_cloud(), result)
    assert {"chair", "table", "sofa"} <= {instance["class"] for instance in result.instances}


def test_result_is_independent_of_point_order_and_thread_count(model, run_pipeline, room, baseline_result):
    order = np.random.default_rng(0).permutation(len(room))
    single_threaded = INSTANCES.load_model(model, EngineConfig()).pipeline(room, INSTANCES.options(), RequestContext())
    assert np.array_equal(single_threaded.instance_ids, baseline_result.instance_ids)
    assert single_threaded.instances == baseline_result.instances
    shuffled = run_pipeline(Cloud(room.xyz[order], rgb=room.rgb[order]))
    assert np.array_equal(shuffled.instance_ids, baseline_result.instance_ids[order])


@pytest.mark.parametrize(
    ("up", "units", "scale", "origin"),
    [("y", "m", 1, 0), ("z", "mm", 1000, 0), ("-y", "cm", 100, 0), ("z", "m", 1, (5e5, 5.4e6, 310))],
)
def test_pipeline_estimates_up_axis_units_and_origin(run_pipeline, room, baseline_result, up, units, scale, origin):
    cloud = replace(room, xyz=room.xyz @ TO_Z_UP[up] * scale + origin)
    result = run_pipeline(cloud)
    check_instances(cloud, result)
    assert result.settings == {"units": units, "up": up}
    assert np.mean(result.labels == baseline_result.labels) > 0.99
    assert np.allclose(result.instances[0]["box"]["axes"][2], TO_Z_UP[up][2])


def test_pipeline_applies_separate_height_units(run_pipeline, room, baseline_result):
    result = run_pipeline(replace(room, xyz=room.xyz / [1, 1, 0.3048], units="m", height_units="ft"))
    assert np.mean(result.labels == baseline_result.labels) > 0.99


def test_pipeline_handles_dense_tilted_colourless_scan_with_invalid_points(run_pipeline, room, baseline_result):
    rng, tilt = np.random.default_rng(0), make_yaw_rotation(0.15)[[2, 0, 1]][:, [2, 0, 1]]
    xyz = (room.xyz.repeat(10, axis=0) + rng.normal(0, 0.005, (10 * len(room), 3))) @ tilt
    xyz[1], xyz[2] = np.nan, 1e4
    result = run_pipeline(Cloud(xyz), confidence=True)
    assert result.labels[1:3].tolist() == result.instance_ids[1:3].tolist() == [-1, -1]
    assert np.mean(result.labels[::10] == baseline_result.labels) > 0.75
    assert result.confidence.min() == 0 and result.confidence.max() <= 1 + 1e-6
    assert all(any(word in warning for warning in result.warnings) for word in ("levelled", "colour", "not finite"))


@pytest.mark.parametrize("size_m", [2, 6])
def test_bare_floor_has_no_instances(run_pipeline, size_m):
    rng = np.random.default_rng(0)
    result = run_pipeline(Cloud(rng.uniform(0, size_m, (1000 * size_m**2, 3)) * [1, 1, 0.002 / size_m]))
    assert result.instances == [] and (result.instance_ids == -1).all()
    assert np.mean(result.labels == result.classes.index("floor")) > 0.95


def test_instances_across_tile_borders_are_not_split(run_pipeline, room, baseline_result, monkeypatch):
    monkeypatch.setattr(backbone_inference, "MAX_TILE_SIZE_M", 3.1)
    tiled = run_pipeline(room)
    check_instances(room, tiled)
    assert np.mean(tiled.labels == baseline_result.labels) > 0.9
    confident_ids = np.array([instance["id"] for instance in baseline_result.instances if instance["score"] > 0.5])
    overlap_counts = [
        np.bincount(tiled.instance_ids[baseline_result.instance_ids == i] + 1)[1:].max(initial=0) for i in confident_ids
    ]
    assert sum(overlap_counts) > 0.85 * np.isin(baseline_result.instance_ids, confident_ids).sum()


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda cloud: replace(cloud, xyz=cloud.xyz / 0.3048), "pass `units`"),
        (lambda cloud: replace(cloud, xyz=cloud.xyz + 400, units="degrees"), "not a longitude"),
        (lambda cloud: Cloud(np.random.default_rng(0).normal(0, 0.7, (5000, 3))), "pass `up`"),
        (lambda cloud: replace(cloud, xyz=cloud.xyz * [200, 200, 1], units="m", up="z"), "too few for a room"),
        (lambda cloud: Cloud(cloud.xyz[:0]), "empty"),
        (lambda cloud: Cloud(cloud.xyz * np.nan), "NaN"),
    ],
)
def test_pipeline_rejects_invalid_or_ambiguous_cloud_with_cause(run_pipeline, change, cause):
    with pytest.raises(InvalidInput, match=cause):
        run_pipeline(change(generate_cloud()))


@pytest.mark.parametrize("count", [1, 2, 50])
def test_pipeline_labels_tiny_cloud_with_explicit_units_and_up(run_pipeline, count):
    result = run_pipeline(Cloud(np.random.default_rng(0).random((count, 3))), units="m", up="z")
    assert len(result.labels) == count and result.labels.min() >= 0


def test_alignment_of_wall_dominated_crop_is_correct_or_rejected(room):
    """Most of these crops contain almost no floor."""
    rng, xyz, outcomes = np.random.default_rng(0), room.xyz, []
    for centre in xyz[rng.choice(np.flatnonzero(xyz[:, 2] > 1.5), 20)]:
        for up in "zy":
            try:
                outcomes.append(
                    estimate_alignment(Cloud(xyz[np.abs(xyz - centre)[:, :2].max(1) < 1] @ TO_Z_UP[up]), "m").up == up
                )
            except InvalidInput as error:
                assert "pass `up`" in str(error)
    assert outcomes.count(True) >= 8 and outcomes.count(False) <= 3  # of 40


def test_units_option_overrides_declared_height_units():
    cloud = replace(generate_cloud(0.2), units="m", height_units="ft")
    assert np.array_equal(estimate_alignment(cloud, "m").matrix, estimate_alignment(generate_cloud(0.2)).matrix)


def test_alignment_rejects_two_storeys_and_accepts_high_hall():
    xyz = generate_cloud().xyz
    with pytest.raises(InvalidInput, match=r"another floor [23]\.\d m"):
        estimate_alignment(Cloud(np.vstack([xyz, xyz + np.float32([0, 0, 2.9])])), "m", "z")
    walls, floor = xyz[xyz[:, 2] > 1], xyz[xyz[:, 2] < 0.02]
    hall = np.vstack([xyz, *(walls + np.array([0, 0, 1.4 * i]) for i in (1, 2, 3)), floor + np.array([0, 0, 6.6])])
    assert estimate_alignment(Cloud(hall), up="z").floor_z_m == pytest.approx(-hall[:, 2].mean(), abs=0.05)
    with pytest.raises(InvalidInput, match="either y or z"):  # it is higher than it is wide
        estimate_alignment(Cloud(hall))
    wide_hall = np.vstack([hall + np.array([5 * i, 4 * j, 0]) for i in (0, 1) for j in (0, 1)])
    assert estimate_alignment(Cloud(wide_hall)).up == "z"


def test_alignment_keeps_z_up_despite_floor_like_wall(monkeypatch):
    monkeypatch.setattr(
        "pointserve.indoor.floor._compute_floor_log_odds", lambda _, axis: {"z": 3.4, "-x": 5.0}.get(axis, 0.0)
    )
    alignment = estimate_alignment(generate_cloud(0.2))
    assert alignment.up == "z" and "pass `up`" in alignment.warnings[0]
