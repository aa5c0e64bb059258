"""ONNX Runtime's GPU providers. The tests that need no GPU substitute its CPU provider."""

import os

import numpy as np
import onnxruntime
import pytest
import torch

from pointserve.engines import EngineConfig, create_sparse_engine
from pointserve.engines.onnx.dense import DenseEngine, PaddedDenseEngine, create_dense_engine
from pointserve.engines.onnx.engine import PaddedEngine, open_session
from pointserve.errors import Unavailable
from pointserve.models.repository import ModelRepository
from tests.support.networks import generate_points, predict_point_logits

DENSE_GRAPHS = {
    f"{model.name}/{path.stem}": path
    for model in ModelRepository().models.values()
    if not model.get_plan_path().exists()
    for path in sorted(model.path.glob("1/*.onnx"))
}
CLASSIFIER = DENSE_GRAPHS["pct-classify/model"]
DTYPES = {
    "tensor(float)": np.float32,
    "tensor(double)": np.float64,
    "tensor(int32)": np.int32,
    "tensor(int64)": np.int64,
}


def generate_inputs(graph, sizes):
    """Floats in [0, 1), and indices below 32, which are in bounds for every bundled graph."""
    rng, inputs = np.random.default_rng(0), {}
    for spec in DenseEngine(graph, EngineConfig()).session.get_inputs():
        values = rng.random([sizes.get(dimension, dimension) for dimension in spec.shape])
        inputs[spec.name] = (values * (32 if "int" in spec.type else 1)).astype(DTYPES[spec.type])
    return inputs


@pytest.fixture
def limited_arena(monkeypatch):
    """Sessions allocate from one 16 MiB arena, of the same class as the CUDA provider's."""
    memory = onnxruntime.OrtMemoryInfo(
        "Cpu", onnxruntime.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, onnxruntime.OrtMemType.DEFAULT
    )
    onnxruntime.create_and_register_allocator(memory, onnxruntime.OrtArenaCfg(16 << 20, 1, -1, -1))
    options_class = onnxruntime.SessionOptions

    def create_options():
        options = options_class()
        options.add_session_config_entry("session.use_env_allocators", "1")
        return options

    monkeypatch.setattr(onnxruntime, "SessionOptions", create_options)


def test_failed_allocation_raises_unavailable_for_only_that_request(limited_arena, model):
    dense = PaddedDenseEngine("onnx-cpu", CLASSIFIER, EngineConfig())
    small, large = (generate_inputs(CLASSIFIER, {"shapes": count}) for count in (1, 64))
    expected = dense(small)["logits"]
    with pytest.raises(Unavailable, match="out of memory"):
        dense(large)
    assert np.array_equal(dense(small)["logits"], expected)
    with pytest.raises(Unavailable, match="out of memory"):
        PaddedEngine("onnx-cpu", model, EngineConfig(), (131_072,)).predict_labels(generate_points(100))


def test_preallocated_buckets_match_the_dynamic_graph_and_share_no_outputs():
    graph = DENSE_GRAPHS["pct-parts/model"]
    captured, reference = PaddedDenseEngine("onnx-cpu", graph, EngineConfig(), 4), DenseEngine(graph, EngineConfig())
    batches = [generate_inputs(graph, {"shapes": count}) for count in (1, 3, 4)]
    for inputs, actual in zip(batches, list(map(captured, batches)), strict=True):
        for name, expected in reference(inputs).items():
            assert np.allclose(actual[name], expected, rtol=1e-4, atol=1e-4), name


def test_other_errors_are_not_reported_as_out_of_memory():
    inputs = generate_inputs(CLASSIFIER, {"shapes": 1})
    with pytest.raises(Exception, match="out of data bounds") as raised:
        DenseEngine(CLASSIFIER, EngineConfig())(inputs | {"centres_0": inputs["centres_0"] + 10_000})
    assert not isinstance(raised.value, Unavailable)


def test_tf32_is_disabled_before_tensorrt_builds_an_engine(monkeypatch, tmp_path):
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "1")
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["TensorrtExecutionProvider"])

    def report_override(*_, **__):
        raise LookupError(f"override={os.environ['NVIDIA_TF32_OVERRIDE']}")

    monkeypatch.setattr(onnxruntime, "InferenceSession", report_override)
    with pytest.raises(LookupError, match="override=0"):
        open_session(b"graph", "onnx-tensorrt", EngineConfig(data_directory=tmp_path))


@pytest.mark.gpu
@pytest.mark.parametrize("name", DENSE_GRAPHS)
def test_every_bucket_of_a_dense_network_matches_the_cpu(name):
    gpu, cpu = (
        create_dense_engine(DENSE_GRAPHS[name], EngineConfig(engine), 16 * ("pct" in name))
        for engine in ("auto", "cpu")
    )
    assert gpu.name == "onnx-cuda"
    for sizes, _ in gpu.bucket_sessions:
        inputs = generate_inputs(DENSE_GRAPHS[name], {dimension: max(n - 1, 1) for dimension, n in sizes.items()})
        actual = gpu(inputs)
        for output, expected in cpu(inputs).items():
            assert np.linalg.norm(actual[output] - expected) <= 1e-4 * np.linalg.norm(expected), (sizes, output)


@pytest.mark.gpu
def test_every_bucket_of_a_sparse_network_matches_the_cpu(model):
    gpu, cpu = (
        create_sparse_engine(model, EngineConfig(engine), generate_points(100)) for engine in ("onnx-cuda", "cpu")
    )
    for points in map(generate_points, (1, 32_769, 200_000)):
        expected = predict_point_logits(cpu, points)
        assert np.abs(predict_point_logits(gpu, points) - expected).max() < 1e-2 * np.abs(expected).max()


@pytest.mark.gpu
def test_dense_network_out_of_gpu_memory_fails_only_that_request():
    engine = create_dense_engine(CLASSIFIER, EngineConfig("onnx-cuda"))
    small, large = (generate_inputs(CLASSIFIER, {"shapes": count}) for count in (1, 64))
    expected = engine(small)["logits"]
    reserved_memory = torch.empty(torch.cuda.mem_get_info()[0] - (16 << 20), dtype=torch.uint8, device="cuda")
    try:
        with pytest.raises(Unavailable, match="out of memory"):
            engine(large)
    finally:
        del reserved_memory
        torch.cuda.empty_cache()
    assert np.array_equal(engine(small)["logits"], expected)
    assert len(engine(large)["logits"]) == 64
