"""The bundled PCT models, on objects and indoor scenes."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache
from itertools import product

import numpy as np
import pytest

from pointserve.cloud import Cloud
from pointserve.engines import EngineConfig
from pointserve.errors import InvalidInput
from pointserve.formats import read_file
from pointserve.geometry.transforms import TO_Z_UP, make_yaw_rotation
from pointserve.models.folder import WEIGHTS_FILE
from pointserve.models.repository import ModelRepository
from pointserve.schemas import parse_options
from pointserve.synthetic import room
from pointserve.synthetic.box_shapes import make_chair_boxes
from pointserve.task import RequestContext
from pointserve_gateway.registry import TASKS
from pointserve_partseg.preprocessing.normalization import normalize_shape
from pointserve_partseg.synthetic import generate_cloud
from tests.partseg.helpers import list_lazy_loads

CHAIR = generate_cloud(0.2)
CARD_TOLERANCE = 0.6  # percentage points between a score and the one on the model's card
REGRESSION_TOLERANCE = 2.5  # percentage points by which a retrained model may fall below the recorded score


@cache
def load_bundled_model(name):
    model = ModelRepository().get_model(name)
    return TASKS[model.card.task], model, TASKS[model.card.task].load_model(model, EngineConfig())


def run_model(name, cloud, **options):
    task, _, loaded_model = load_bundled_model(name)
    return loaded_model.pipeline(cloud, parse_options(task.options, options), RequestContext())


def predict_scores(cloud, **options):
    top = run_model("pct-classify", cloud, top=40, **options).top
    return np.array([entry["score"] for entry in sorted(top, key=lambda entry: entry["class"])])


@pytest.mark.parametrize(
    ("name", "dataset", "metric", "recorded_score"),
    [
        ("pct-classify", "modelnet40", "accuracy", 84.8),
        ("pct-parts", "shapenetpart", "mean_iou_per_shape", 79.0),
        ("pct-indoor", "rooms", "accuracy", 67.7),
    ],
)
def test_accuracy_matches_card(unpacked_set, name, dataset, metric, recorded_score):
    task, model, loaded_model = load_bundled_model(name)
    score = task.evaluate_model(loaded_model, model, unpacked_set(dataset), None, task.options())[metric]
    assert score >= recorded_score - REGRESSION_TOLERANCE
    assert score == pytest.approx(model.card.accuracy[metric], abs=CARD_TOLERANCE)


def test_synthetic_chair_is_classified_and_segmented():
    assert run_model("pct-classify", CHAIR).top[0]["class"] == "chair"
    result, heights = run_model("pct-parts", CHAIR, confidence=True), CHAIR.xyz[:, 2]
    names = np.array(result.classes)[result.labels]
    assert (result.category, sorted(result.classes)) == ("Chair", ["arm", "back", "leg", "seat"])
    assert np.mean(names[heights > 0.55] == "back") > 0.95 and np.mean(names[heights < 0.35] == "leg") > 0.95
    assert 0.25 <= result.confidence.min() <= result.confidence.max() <= 1 + 1e-6


@pytest.mark.parametrize("seed", range(4))
def test_output_is_invariant_to_order_yaw_translation_and_scale(unpacked_set, seed):
    rng = np.random.default_rng(seed)
    for path in rng.choice(sorted(unpacked_set("shapenetpart").glob("val/*/*.ply")), 5):
        xyz = read_file(path).xyz @ TO_Z_UP["y"].T
        order = rng.permutation(len(xyz))
        transformed_xyz = xyz[order] @ make_yaw_rotation(rng.uniform(0, 7)) * 10 ** rng.uniform(-2, 3) + rng.normal(
            0, 1e5, 3
        )
        assert np.abs(predict_scores(Cloud(transformed_xyz), up="z") - predict_scores(Cloud(xyz), up="z")).max() < 0.02
        transformed, baseline = (
            run_model("pct-parts", Cloud(points), up="z", category=path.parent.name)
            for points in (transformed_xyz, xyz)
        )
        assert np.mean(transformed.labels == baseline.labels[order]) > 0.98


@pytest.mark.parametrize("up", TO_Z_UP)
def test_declared_up_axis_is_used_and_reported(up):
    rotated = Cloud(CHAIR.xyz @ TO_Z_UP[up])
    assert np.abs(predict_scores(rotated, up=up) - predict_scores(CHAIR)).max() < 0.02
    assert run_model("pct-parts", rotated, up=up).up == up


@pytest.mark.parametrize(("name", "up"), list(product(["pct-classify", "pct-parts"], TO_Z_UP)))
def test_up_axis_is_estimated_in_all_six_directions(name, up):
    result = run_model(name, Cloud(CHAIR.xyz @ TO_Z_UP[up]))
    assert (result.up, result.warnings) == (up, [])


@pytest.mark.parametrize("up", "yz")
def test_own_up_estimator_does_not_use_non_commercial_network(up, monkeypatch):
    monkeypatch.delattr("pointserve_partseg.preprocessing.up_axis.estimator._load_engine")
    task, model, _ = load_bundled_model("pct-classify")
    loaded_model = task.load_and_warm_up(
        replace(model, card=model.card.model_copy(update={"up_estimator": "own"})), EngineConfig()
    )
    result = loaded_model.pipeline(Cloud(CHAIR.xyz @ TO_Z_UP[up]), task.options(), RequestContext())
    assert (result.up, result.top[0]["class"]) == (up, "chair")


@pytest.mark.parametrize("name", ["pct-classify", "pct-indoor"])
def test_load_rejects_damaged_weights(name, tmp_path):
    task, model, _ = load_bundled_model(name)
    copy = replace(model, path=shutil.copytree(model.path, tmp_path / name))
    (copy.path / WEIGHTS_FILE).write_bytes((model.path / WEIGHTS_FILE).read_bytes()[:-4] + b"oops")
    with pytest.raises(InvalidInput, match="damaged"):
        task.load_model(copy, EngineConfig())


def test_dense_object_labels_are_invariant_to_order_and_yaw():
    xyz = generate_cloud(3).xyz
    order = np.random.default_rng(0).permutation(len(xyz))
    baseline = run_model("pct-parts", Cloud(xyz), confidence=True)
    shuffled = run_model("pct-parts", Cloud(xyz[order]), confidence=True)
    assert np.array_equal(shuffled.labels, baseline.labels[order])
    assert np.allclose(shuffled.confidence, baseline.confidence[order], atol=1e-4)
    assert np.mean(run_model("pct-parts", Cloud(xyz @ make_yaw_rotation(2))).labels == baseline.labels) > 0.98


@pytest.mark.parametrize("name", ["pct-classify", "pct-parts"])
def test_warm_up_loads_every_kernel_and_module(name):
    assert list_lazy_loads(name) == "[]"


def test_mesh_is_sampled_on_faces_and_labelled_at_vertices():
    corners = np.array([list(product(*zip(*box, strict=True))) for box in make_chair_boxes(0, 0)])
    quads = np.array([[0, 1, 3, 2], [4, 5, 7, 6], [0, 1, 5, 4], [2, 3, 7, 6], [0, 2, 6, 4], [1, 3, 7, 5]])
    faces = np.concatenate([quads[:, :3], quads[:, [0, 2, 3]]]) + 8 * np.arange(len(corners))[:, None, None]
    mesh = Cloud(corners.reshape(-1, 3), faces=faces.reshape(-1, 3).astype(np.int32), up="z")
    assert run_model("pct-classify", mesh).top[0]["class"] == "chair"
    result = run_model("pct-parts", mesh, category=" CHAIR")
    names = np.array(result.classes)[result.labels]
    assert set(names[mesh.xyz[:, 2] == 0]) == {"leg"} and set(names[mesh.xyz[:, 2] > 0.9]) == {"back"}


@pytest.mark.parametrize("size_fraction", [0.01, 10])
def test_only_invalid_points_are_unlabelled(size_fraction):
    xyz = generate_cloud(size_fraction).xyz.copy()
    xyz[0], xyz[1] = np.nan, 500
    labels = (result := run_model("pct-parts", Cloud(xyz), category="chair", up="z")).labels
    assert result.warnings == ["2 points are not finite or lie far from the object, and were left out"]
    assert len(labels) == len(xyz) and labels[:2].tolist() == [-1, -1] and len(set(labels[2:]) - {-1}) >= 3
    assert labels[2:].min() >= 0


def test_labels_are_restricted_to_requested_category():
    result = run_model("pct-parts", CHAIR, category="mug")
    assert (result.category, len(result.classes)) == ("Mug", 2) and result.labels.max() < 2


@pytest.mark.parametrize(
    ("cloud", "options", "cause"),
    [
        (Cloud(CHAIR.xyz[:10].repeat(500, axis=0)), {}, "10 distinct points, and the minimum is 64"),
        (Cloud(np.ones((2000, 3))), {}, "1 distinct points"),
        (Cloud(np.full((99, 3), np.nan)), {}, "none of the 99 points is valid"),
        (Cloud(CHAIR.xyz.astype(float) * 1e200), {}, "extent overflows float32"),
        (Cloud(CHAIR.xyz[:0]), {}, "empty"),
        (CHAIR, {"category": "sofa"}, "no category 'sofa'; it has: Airplane, Bag"),
    ],
)
def test_invalid_input_is_rejected_with_cause(cloud, options, cause):
    with pytest.raises(InvalidInput, match=cause):
        run_model("pct-parts", cloud, **options)


@pytest.mark.parametrize("extent", [[1, 1, 0], [1, 0, 0], [0, 0, 1]])
def test_plane_or_line_is_classified(extent):
    class_scores = predict_scores(Cloud(np.random.default_rng(0).random((5000, 3)) * extent))
    assert class_scores.sum() == pytest.approx(1, abs=1e-3)


def test_concurrent_results_match_sequential_results():
    clouds = [replace(CHAIR, xyz=CHAIR.xyz * [1, 1 + i / 5, 1]) for i in range(12)]
    with ThreadPoolExecutor(12) as executor:
        concurrent_scores = list(executor.map(predict_scores, clouds))
    assert np.allclose(concurrent_scores, list(map(predict_scores, clouds)), atol=1e-5)


def test_indoor_model_estimates_units_and_up_axis():
    scene = room.generate_cloud(0.5)
    baseline = run_model("pct-indoor", scene)
    rotated = run_model("pct-indoor", replace(scene, xyz=scene.xyz @ TO_Z_UP["y"] * 1000))
    assert rotated.settings == {"units": "mm", "up": "y"} and np.mean(rotated.labels == baseline.labels) > 0.95
    assert np.mean(baseline.labels[scene.xyz[:, 2] < 0.01] == baseline.classes.index("floor")) > 0.9
    with pytest.raises(InvalidInput, match="`sensor_height` is for LiDAR models"):
        run_model("pct-indoor", scene, sensor_height=1.7)


@pytest.mark.parametrize("distance_in_radii", [1.7, 3, 20])
def test_outliers_do_not_change_normalization(distance_in_radii):
    chair = generate_cloud(0.05).xyz
    outliers = (
        chair.mean(axis=0) + np.eye(3) * distance_in_radii * np.linalg.norm(chair - chair.mean(axis=0), axis=1).max()
    )
    shape = normalize_shape(Cloud(np.concatenate([chair, outliers.astype(chair.dtype)])))
    assert shape.is_valid.tolist() == [True] * len(chair) + [False] * 3
    assert np.array_equal(shape.xyz, normalize_shape(Cloud(chair)).xyz)
