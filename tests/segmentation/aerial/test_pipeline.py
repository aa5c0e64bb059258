"""The bundled airborne model, on real tiles and generated scenes."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from pointserve.cloud import Cloud
from pointserve.engines import EngineConfig, check_agreement, check_close
from pointserve.engines.cuda.network import FusedNetwork
from pointserve.engines.cuda.ops import RowCount
from pointserve.engines.onnx.engine import PaddedEngine
from pointserve.errors import InvalidInput
from pointserve.formats import read_file
from pointserve.geometry.voxels import get_level_sizes
from pointserve.task import RequestContext
from pointserve_segmentation.aerial.config import HEAD_NETWORK
from pointserve_segmentation.aerial.evaluation import evaluate_model
from pointserve_segmentation.aerial.pipeline import load_model
from pointserve_segmentation.aerial.synthetic import generate_sample_inputs, generate_survey
from pointserve_segmentation.schemas import SegmentOptions

IOU_TOLERANCE = 0.3


@pytest.fixture(scope="module")
def classify(aerial_model, loaded_model):
    """A function that returns each point's ASPRS code, or 0 if it has no label."""

    def classify_cloud(cloud, pipeline=loaded_model.pipeline, **options):
        labels = pipeline(cloud, SegmentOptions(**options), RequestContext()).labels
        return np.array([*aerial_model.card.asprs_codes, 0])[labels]

    return classify_cloud


@pytest.fixture(scope="module")
def tile(data):
    return read_file(data / "aerial/test/fr-0770-6277_03.laz")


def test_accuracy_matches_card(aerial_model, loaded_model, data):
    scores = evaluate_model(loaded_model, aerial_model, data / "aerial", None, SegmentOptions())
    assert scores["tiles"] == 10
    for name, recorded in aerial_model.card.accuracy["classes"].items():
        assert scores["classes"][name]["iou"] == pytest.approx(recorded["iou"], abs=IOU_TOLERANCE)


def test_outliers_are_noise_and_change_few_other_labels(classify, tile):
    rng, xyz = np.random.default_rng(0), tile.xyz
    outliers = xyz[rng.choice(np.flatnonzero(tile.fields["classification"] == 2), 70)]
    outliers[:, 2] += np.append(rng.uniform(-20, -2, 60), rng.uniform(80, 200, 10))
    clean, noisy = classify(Cloud(xyz)), classify(Cloud(np.concatenate([xyz, outliers])))
    assert np.mean(noisy[: len(xyz)] != clean) < 0.01
    assert np.mean(noisy[len(xyz) :] == [7] * 60 + [18] * 10) > 0.9


@pytest.mark.parametrize(("slope", "recorded_ground_recall"), [(0, 1.0), (0.04, 0.946)])
def test_wide_low_roof_is_a_building(classify, slope, recorded_ground_recall):
    rng = np.random.default_rng(0)
    x, y = rng.uniform(-70, 70, (2, 40_000))
    is_roof = (np.abs(x) < 45) & (np.abs(y) < 30)
    codes = classify(Cloud(np.column_stack([x, y, np.where(is_roof, 5, slope * x) + rng.normal(0, 0.02, len(x))])))
    assert np.mean(codes[is_roof] == 6) > 0.95 and np.mean(codes[~is_roof] == 2) > recorded_ground_recall - 0.02


@pytest.mark.parametrize("has_walls", [True, False])
def test_raised_area_wider_than_the_context_is_a_building_only_with_walls(classify, has_walls):
    rng = np.random.default_rng(0)
    x, y = rng.uniform(-150, 150, (2, 50_000))
    distances = 120 - np.maximum(np.abs(x), np.abs(y))
    heights = 6 * (distances > 0 if has_walls else (1 + distances / 15).clip(0, 1))
    codes = classify(Cloud(np.column_stack([x, y, heights + rng.normal(0, 0.02, len(x))])))
    assert np.mean(codes == np.where(has_walls & (distances > 0), 6, 2)) > 0.99


def test_roof_that_is_level_with_a_hillside_leaves_it_ground(classify):
    x, y = np.random.default_rng(0).uniform(-100, 100, (2, 30_000))
    is_roof = (x > -50) & (x < 0) & (np.abs(y) < 70)
    codes = classify(Cloud(np.column_stack([x, y, np.where(is_roof, 0, 0.08 * x)])))
    assert np.mean(codes[(x > 20) | (x < -60)] == 2) > 0.98


def test_undeclared_feet_are_estimated_from_buildings_and_trees(loaded_model, data):
    xyz = read_file(data / "aerial/train/fr-0563-6449_00.laz").xyz[::8]
    in_metres, in_feet = (
        loaded_model.pipeline(Cloud(xyz / scale), SegmentOptions(), RequestContext()) for scale in (1, 0.3048)
    )
    assert [result.details["settings"]["units"] for result in (in_metres, in_feet)] == ["m", "ft"]
    assert np.mean(in_metres.labels == in_feet.labels) > 0.999 and "feet" in in_feet.warnings[0]


def test_tall_forest_is_accepted_in_metres_and_rejected_in_undeclared_feet(classify, data):
    xyz = read_file(data / "aerial/train/us-neon-serc_00.laz").xyz
    assert np.array_equal(classify(Cloud(xyz)), classify(Cloud(xyz), units="m"))
    with pytest.raises(InvalidInput, match=r"trees are \d+ units tall.*units=ft or units=m"):
        classify(Cloud(xyz / 0.3048))


def test_steep_hill_is_ground(classify):
    x, y = np.random.default_rng(0).uniform(-50, 50, (2, 20_000))
    assert np.mean(classify(Cloud(np.column_stack([x, y, 0.4 * x + 25 * np.exp(-(x**2 + y**2) / 800)]))) == 2) > 0.98


def test_block_size_changes_few_labels(classify, loaded_model, data):
    cloud = read_file(data / "aerial/train/pl-m-33-45-d_05.laz")
    in_blocks = classify(cloud, replace(loaded_model.pipeline, max_block_size=55_000))
    assert 0 not in in_blocks and np.mean(in_blocks != classify(cloud)) < 0.005


def test_declared_units_and_up_axis_give_same_labels_and_heights_in_input_units(loaded_model):
    xyz = generate_survey(8000).xyz
    in_metres, in_feet = (
        loaded_model.pipeline(Cloud(points), SegmentOptions(height_above_ground=True, **options), RequestContext())
        for points, options in ((xyz, {}), (xyz[:, [0, 2, 1]] * (1, 1, -1) / 0.3048, {"units": "ft", "up": "y"}))
    )
    assert np.mean(in_metres.labels == in_feet.labels) > 0.999
    heights_m, heights_ft = (result.arrays["height_above_ground"] for result in (in_metres, in_feet))
    assert np.allclose(heights_ft * 0.3048, heights_m, atol=0.05)
    assert np.allclose(heights_m, xyz[:, 2] - 0.05 * xyz[:, 0], atol=0.3)


def test_dense_cloud_is_thinned_and_every_point_is_labelled(classify):
    xyz = generate_survey(400_000).xyz
    codes, is_roof = classify(Cloud(xyz)), (np.abs(xyz[:, 0] - 12) < 5) & (np.abs(xyz[:, 1] - 20) < 8)
    assert 0 not in codes and np.mean(codes[is_roof] == 6) > 0.95


@pytest.mark.parametrize(
    ("xyz", "options", "cause"),
    [
        (np.zeros((0, 3)), {}, "empty"),
        (np.full((5, 3), np.nan), {}, "none of the 5 points is valid"),
        (generate_survey(2000).xyz * 1000, {}, "mm or cm"),
        (generate_survey(2000).xyz * (1e-5, 1e-5, 1) + (5, 45, 0), {}, "units=degrees"),
        (generate_survey(2000).xyz, {"instances": True}, "`instances` is for street models"),
    ],
)
def test_invalid_request_is_rejected_with_cause(classify, xyz, options, cause):
    with pytest.raises(InvalidInput, match=cause):
        classify(Cloud(xyz), **options)


def test_onnx_engines_match_cpu_engine(aerial_model, loaded_model, classify):
    cloud, pipeline = generate_survey(4000), loaded_model.pipeline
    assert (
        np.mean(classify(cloud, load_model(aerial_model, EngineConfig("onnx-cpu")).pipeline) == classify(cloud)) > 0.999
    )
    samples = generate_sample_inputs(pipeline.config)
    for name, reference in (("model", pipeline.backbone), (HEAD_NETWORK, pipeline.head)):
        check_agreement(
            PaddedEngine("onnx-cpu", aerial_model, EngineConfig(), (2048,), network=name), reference, samples[name]
        )


def test_cuda_kernels_match_cpu_engine_on_the_head(aerial_model, loaded_model):
    """Without a GPU they run under their interpreter, which is too slow for the U-Net."""
    device, rng = torch.device("cuda" if torch.cuda.is_available() else "cpu"), np.random.default_rng(0)
    graph = aerial_model.plan(HEAD_NETWORK)
    inputs = {"features": rng.random((50, graph.feature_count), np.float32)}
    row_counts = {level: RowCount(size) for level, size in get_level_sizes(inputs).items()}
    network = FusedNetwork(graph, aerial_model.load_weights(), device)
    (logits,) = network.run_graph({"features": torch.tensor(inputs["features"], device=device)}, row_counts)
    check_close("cuda", logits.cpu().numpy(), loaded_model.pipeline.head.run_network(inputs)[0])


@pytest.mark.gpu
def test_cuda_engine_matches_cpu_engine(aerial_model, classify):
    cloud, pipeline = generate_survey(40_000), load_model(aerial_model, EngineConfig("cuda")).pipeline
    assert np.mean(classify(cloud, pipeline) == classify(cloud)) > 0.995


def test_server_selects_model_and_passes_return_numbers(server, loaded_model, data, tile):
    response = server.http.post("/v1/segment", content=(data / "aerial/test/fr-0770-6277_03.laz").read_bytes()).json()
    assert response["model"] == "aerial-starter"
    assert np.array_equal(response["labels"], loaded_model.pipeline(tile, SegmentOptions(), RequestContext()).labels)
