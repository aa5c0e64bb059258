"""The `clustering` GPU path against the CPU. Without a GPU, its kernel runs under the Triton interpreter."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from pointserve.engines import EngineConfig, gpu_paths
from pointserve.engines.cuda import clustering
from pointserve.errors import Unavailable
from pointserve.models.repository import ModelRepository
from pointserve.synthetic.room import generate_cloud
from pointserve.task import RequestContext
from pointserve_instance.hais.aggregation import aggregate_proposals
from pointserve_instance.hais.clustering import find_connected_components
from pointserve_instance.hais.config import PAPER_NETWORK_CONFIG, ClassStatistics, ModelConfig
from pointserve_instance.hais.pipeline import HaisPipeline
from pointserve_instance.schemas import InstancesOptions

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
RADIUS = PAPER_NETWORK_CONFIG.radius
find_class_components = partial(clustering.find_class_components, device=DEVICE)


@pytest.fixture(autouse=True)
def _enlarge_interpreter_blocks(monkeypatch):
    if DEVICE.type == "cpu":  # the interpreter's time is mostly per block
        monkeypatch.setattr(clustering, "BLOCK_SIZE", 1 << 14)


def generate_clusters(rng):
    return rng.uniform(-0.15, 0.15, (25, 3)).repeat(40, axis=0) + rng.normal(0, 0.006, (1000, 3))


def generate_chain(rng):
    angles = np.cumsum(rng.choice([0.9, 1.1], 800, p=[0.99, 0.01])) * RADIUS
    return np.column_stack([np.cos(angles), np.sin(angles), angles / 50])


def generate_pairs_at_radius(rng):
    """Return pairs whose link depends on rounding. Some voxels have a second point, which selects the float32 test."""
    directions = rng.normal(size=(400, 3))
    directions /= np.linalg.norm(directions, axis=1, keepdims=True)
    xyz = np.stack([np.zeros_like(directions), directions * RADIUS, directions * RADIUS * 1.001], axis=1)
    xyz[::2, 2] = 1
    return xyz.reshape(-1, 3)


def assert_matches_cpu(xyz, labels, find_components=find_class_components):
    xyz, expected, first_id = xyz.astype(np.float32), np.empty(len(xyz), np.int32), 0
    for label in np.unique(labels):
        component_ids, component_count = find_connected_components(xyz[labels == label], RADIUS)
        expected[labels == label] = component_ids + first_id
        first_id += component_count
    np.testing.assert_array_equal(find_components(xyz, labels, RADIUS), expected, strict=True)


@pytest.mark.parametrize("class_count", [1, 3])
@pytest.mark.parametrize(
    "generate_xyz",
    [
        generate_clusters,
        generate_chain,
        pytest.param(lambda rng: rng.uniform(-0.17, 0.17, (1000, 3)), id="noise"),
        pytest.param(lambda rng: rng.uniform(-0.008, 0.008, (2000, 3)), id="within one radius"),
        pytest.param(lambda rng: rng.choice([-1e6, 0, 0.02, 1e6], (100, 3)), id="beyond the grid"),
        pytest.param(lambda _: np.zeros((1, 3)), id="one point"),
        pytest.param(lambda _: np.zeros((0, 3)), id="empty"),
    ],
)
def test_component_ids_match_cpu(generate_xyz, class_count):
    rng = np.random.default_rng(class_count)
    xyz = rng.permutation(generate_xyz(rng))
    assert_matches_cpu(xyz, rng.integers(0, class_count, len(xyz), np.int16))


def test_distances_at_radius_round_as_on_cpu():
    xyz = generate_pairs_at_radius(np.random.default_rng(0))
    assert_matches_cpu(xyz, np.arange(len(xyz)) // 3)


def test_proposals_match_cpu():
    rng, statistics = np.random.default_rng(0), ClassStatistics(400, 0.1)
    config = ModelConfig(
        size=replace(PAPER_NETWORK_CONFIG, fewest=10), usual=[None, statistics, statistics, statistics]
    )
    xyz, labels = generate_clusters(rng).astype(np.float32), rng.choice([0, 1, 3], 1000, p=[0.1, 0.45, 0.45])
    expected, expected_classes = aggregate_proposals(xyz, labels, config)
    engine = SimpleNamespace(find_class_components=find_class_components)  # `CudaEngine` needs a GPU
    actual, classes = aggregate_proposals(xyz, labels, config, engine=engine)
    assert set(expected_classes) == {1, 3}
    assert np.array_equal(classes, expected_classes)
    assert np.array_equal(actual.starts, expected.starts)
    assert np.array_equal(actual.point_indices, expected.point_indices)


@pytest.fixture
def create_pipeline(monkeypatch):
    def create_with_paths(engine_name, paths):
        monkeypatch.setenv(gpu_paths.VARIABLE, paths)
        return HaisPipeline(ModelRepository().select_model("instances"), EngineConfig(engine_name))

    return create_with_paths


@pytest.mark.gpu
def test_pipeline_gives_same_instances_across_threads(create_pipeline):
    reference, pipeline = create_pipeline("cuda", ""), create_pipeline("cuda", "clustering")
    assert reference.clustering_engine is None
    assert pipeline.clustering_engine is pipeline.backbone.engine
    room, options = generate_cloud(1.0), InstancesOptions(units="m", up="z")
    expected = reference(room, options, RequestContext())
    assert expected.details["instances"]
    with ThreadPoolExecutor(4) as executor:
        for actual in executor.map(lambda _: pipeline(room, options, RequestContext()), range(8)):
            np.testing.assert_equal(actual.arrays, expected.arrays)


@pytest.mark.gpu
def test_dense_cluster_fits_where_larger_cloud_is_out_of_memory(create_pipeline):
    find_components = create_pipeline("cuda", "clustering").clustering_engine.find_class_components
    rng = np.random.default_rng(0)
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(
        (torch.cuda.memory_reserved() + (100 << 20)) / torch.cuda.mem_get_info()[1]
    )
    try:
        with pytest.raises(Unavailable, match="out of memory"):
            find_components(rng.uniform(-9, 9, (4_000_000, 3)), np.zeros(4_000_000, np.int16), RADIUS)
        assert_matches_cpu(rng.uniform(-0.008, 0.008, (100_000, 3)), np.zeros(100_000, np.int16), find_components)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
