"""Invariants of every bundled model, whatever its task."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest

from pointserve.cloud import Cloud
from pointserve.engines import EngineConfig
from pointserve.geometry.transforms import make_yaw_rotation
from pointserve.models.repository import ModelRepository
from pointserve.runtime.compute_pool import ComputePool
from pointserve.synthetic.room import generate_cloud as generate_room
from pointserve.task import RequestContext
from pointserve_gateway.registry import TASKS
from pointserve_placerec.maps.in_memory import InMemoryMap
from pointserve_segmentation.aerial.synthetic import generate_survey

MODELS = ModelRepository().models
FAR_OUTLIERS = [[1e6, 0, 0], [0, -3e38, 1], [2, 1, -5e4]]
NON_FINITE_POINTS = [[np.nan, 0, 0], [0, np.inf, 0], [-np.inf, np.nan, 1]]


def make_generator(task, size_fraction):
    return lambda: TASKS[task].generate_cloud(size_fraction)


def generate_street_map():
    scan = TASKS["segment"].generate_cloud(0.05)
    xyz = np.concatenate([scan.xyz + np.array([5e5 + 70 * i, 5e6, 3 * i]) for i in range(3)])
    return Cloud(xyz, np.tile(scan.intensity, 3))


# A model, the generator of a cloud that takes one of its code paths, and options.
CASES = {
    "scan": ("2dpass-starter", make_generator("segment", 0.5), {}),
    "sparse_scan_with_votes": ("2dpass-starter", make_generator("segment", 0.05), {"votes": 2}),
    "merged_street": ("2dpass-starter", generate_street_map, {}),
    "airborne": ("aerial-starter", lambda: generate_survey(8000), {}),
    "indoor_semantic": ("pct-indoor", lambda: generate_room(0.2), {}),
    "indoor_instances": ("hais-starter", make_generator("instances", 0.6), {"votes": 1}),
    "classification": ("pct-classify", make_generator("classify", 0.1), {}),
    "dense_parts": ("pct-parts", make_generator("parts", 1.0), {}),
    "sparse_parts": ("pct-parts", make_generator("parts", 0.05), {}),
}
parametrize_case = pytest.mark.parametrize("case", CASES)
parametrize_seed = pytest.mark.parametrize("seed", range(2))


@cache
def load_model(name):
    return TASKS[MODELS[name].card.task].load_model(MODELS[name], EngineConfig(pool=ComputePool(2)))


def run_case(case, cloud):
    name, _, options = CASES[case]
    options_class = TASKS[MODELS[name].card.task].options
    return load_model(name).pipeline(
        cloud,
        options_class(**options, **{"confidence": True} if "confidence" in options_class.model_fields else {}),
        RequestContext(),
    )


def transform_cloud(cloud, seed):
    """Rotate `cloud` so that nothing is axis-aligned. For an odd `seed`, also quantize it to create ties."""
    rotation = (
        make_yaw_rotation(np.random.default_rng(seed).uniform(0, 6)) if np.abs(cloud.xyz).max() < 1e3 else np.eye(3)
    )
    xyz = cloud.xyz @ rotation
    return replace(
        select_points(cloud, slice(None)), xyz=(np.round(xyz * 64) / 64 if seed % 2 else xyz).astype(cloud.xyz.dtype)
    )


def select_points(cloud, indices):
    intensity, rgb = (None if values is None else values[indices] for values in (cloud.intensity, cloud.rgb))
    return Cloud(cloud.xyz[indices], intensity, rgb=rgb)


def insert_invalid_points(cloud, rng):
    """Return `cloud` with far outliers and non-finite points inserted, and the mask of its original points."""
    is_original = np.insert(np.ones(len(cloud), bool), rng.integers(len(cloud), size=12), False)
    corrupted = select_points(cloud, is_original.cumsum().clip(min=1) - 1)
    corrupted.xyz[~is_original] = (FAR_OUTLIERS + NON_FINITE_POINTS) * 2
    return corrupted, is_original


def get_summary(result):
    return {name: result.details[name] for name in ("top", "instances", "settings") if name in result.details}


def test_every_bundled_model_has_a_case():
    assert {name for name, *_ in CASES.values()} | {"voloc-starter"} == set(MODELS)


@parametrize_seed
@parametrize_case
def test_result_is_invariant_to_point_order(case, seed):
    cloud = transform_cloud(CASES[case][1](), seed)
    order = np.random.default_rng(seed).permutation(len(cloud))
    original, shuffled = run_case(case, cloud), run_case(case, select_points(cloud, order))
    assert get_summary(shuffled) == get_summary(original) and shuffled.warnings == original.warnings
    for name, values in original.arrays.items():
        assert np.array_equal(shuffled.arrays[name], values[order]), name


@parametrize_seed
@parametrize_case
def test_labels_are_equal_for_duplicates_and_invariant_to_invalid_points(case, seed):
    rng, cloud = np.random.default_rng(seed), transform_cloud(CASES[case][1](), seed)
    duplicate_indices = rng.integers(len(cloud), size=len(cloud) // 10)
    cloud = select_points(cloud, np.concatenate([np.arange(len(cloud)), duplicate_indices]))
    corrupted, is_original = insert_invalid_points(cloud, rng)
    clean, result = run_case(case, cloud), run_case(case, corrupted)
    assert get_summary(result) == get_summary(clean)
    for name, values in result.arrays.items():
        assert values.shape == (len(corrupted),) and (values[~is_original] == (0 if name == "confidence" else -1)).all()
        assert np.array_equal(values[is_original], clean.arrays[name]), name
        assert np.array_equal(values[is_original][-len(duplicate_indices) :], values[is_original][duplicate_indices]), (
            name
        )
    if "labels" in result.arrays:
        assert result.labels.max() < len(result.classes) and np.mean(result.labels >= 0) > 0.97
    if "counts" in result.details:
        assert sum(result.counts.values()) == len(corrupted)


@parametrize_seed
def test_submap_and_query_are_invariant_to_order_and_invalid_points(seed):
    rng, cloud = np.random.default_rng(seed), transform_cloud(TASKS["locate"].generate_cloud(1.0), seed)
    memory_map = InMemoryMap(MODELS["voloc-starter"], load_model("voloc-starter"))
    variants = [select_points(cloud, rng.permutation(len(cloud))), insert_invalid_points(cloud, rng)[0]]
    memory_map.add_submap("original", np.eye(4), cloud)
    expected = memory_map.locate(cloud)
    assert expected.located
    for variant in variants:
        assert memory_map.locate(variant).matches == expected.matches
    for i, variant in enumerate(variants):
        memory_map.add_submap(str(i), np.eye(4), variant)
        assert memory_map.submaps[str(i)][1:] == memory_map.submaps["original"][1:]
