"""Each architecture's estimate of a decoded cloud's work."""

from dataclasses import replace

import numpy as np
import pytest

from pointserve.cloud import Cloud
from pointserve.models.repository import ModelRepository
from pointserve.synthetic.room import generate_cloud
from pointserve_gateway.admission import LARGE_COST
from pointserve_gateway.registry import TASKS
from pointserve_segmentation.synthetic import generate_street_scan

MODELS = ModelRepository().models


def estimate_work(cloud, model="2dpass-starter", **options):
    task = TASKS[MODELS[model].card.task]
    return task.estimate_work(cloud, task.options(**options), MODELS[model].card)


def generate_ground(point_count, step_m):
    xy = np.random.default_rng(0).uniform(0, step_m * point_count**0.5, (point_count, 2))
    return np.column_stack([xy + 5e5, np.ones(point_count)])


def test_dense_scan_cost_is_point_count_in_any_order():
    scan = generate_street_scan()
    for points in (scan, np.random.default_rng(0).permutation(scan)):
        assert estimate_work(Cloud.from_array(points)) == (len(scan), len(scan))
    assert estimate_work(Cloud.from_array(scan), votes=3).cost == 3 * len(scan)


def test_sparse_ground_counts_its_interpolated_points_in_any_units():
    sparse = generate_ground(150_000, 0.4)
    work = estimate_work(Cloud(sparse))
    assert work.cost > LARGE_COST and work.memory == 2 * len(sparse)
    assert estimate_work(Cloud(sparse * 1000), units="mm") == pytest.approx(work, rel=0.1)
    assert estimate_work(Cloud(generate_ground(150_000, 0.04) * 1000, units="mm")) == (150_000, 150_000)


@pytest.mark.parametrize("model", ["hais-starter", "pct-indoor"])
def test_room_cost_scales_with_area_and_votes(model):
    room = generate_cloud(1.0)
    cost = estimate_work(room, model).cost
    assert cost <= LARGE_COST
    assert estimate_work(replace(room, xyz=room.xyz * 1000), model).cost == pytest.approx(cost, rel=0.1)
    assert estimate_work(room, model, votes=8).cost > 2 * estimate_work(room, model, votes=1).cost
    storey = np.concatenate([room.xyz[index::16] + np.array([10 * index, 0, 0]) for index in range(16)])
    assert estimate_work(Cloud(storey), model).cost > 2 * cost


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("model", ["2dpass-starter", "hais-starter", "pct-indoor"])
@pytest.mark.parametrize("value", [0, 1, np.nan, np.inf, 1e308])
def test_degenerate_clouds_have_an_estimate(model, value):
    for point_count in (0, 1, 2, 5000):
        points = np.full((point_count, 3), value, float)
        for _ in range(2):
            assert 0 <= estimate_work(Cloud(points), model).cost <= LARGE_COST
            points[::2] = np.random.default_rng(0).random(points[::2].shape)
