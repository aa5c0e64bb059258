"""PCT's GPU paths. Without a GPU, `sampling` runs under the Triton interpreter, and `float16` on the CPU provider."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import onnx
import pytest

from pointserve.engines import EngineConfig, has_gpu
from pointserve.engines.cuda.sampler import CudaSampler
from pointserve.engines.gpu_paths import VARIABLE
from pointserve.engines.onnx import dense
from pointserve.engines.onnx.float16 import convert_to_float16
from pointserve.engines.onnx.graph import load_onnx_with_weights
from pointserve.geometry.sampling import find_nearest_neighbours, sample_farthest_points
from pointserve.models.repository import ModelRepository
from pointserve.schemas import parse_options
from pointserve.synthetic import room
from pointserve.task import RequestContext
from pointserve_gateway.registry import TASKS
from pointserve_partseg import synthetic
from pointserve_partseg.pct import pipeline
from pointserve_partseg.pct.config import FLOAT32_NODE_PATTERN, STARTER_CONFIGS, GroupConfig
from pointserve_partseg.pct.gpu_inputs import BatchedShapeSampler, GpuInputBuilder
from pointserve_partseg.pct.inputs import build_inputs
from pointserve_partseg.preprocessing.sampling import sample_farthest_indices

MODEL_NAMES = ["pct-classify", "pct-parts", "pct-indoor"]
SAMPLER = CudaSampler("cuda" if has_gpu() else "cpu")
TINY_CONFIG = replace(STARTER_CONFIGS["parts"], points=12, groups=(GroupConfig(8, 3, 8), GroupConfig(4, 2, 8)))
MIN_LABEL_AGREEMENT = 0.998
SCORE_TOLERANCE = 0.01


def load_model(name, engine_name):
    model = ModelRepository().get_model(name)
    return TASKS[model.card.task].load_model(model, EngineConfig(engine_name))


def generate_cloud(name, size_fraction):
    return (room if name == "pct-indoor" else synthetic).generate_cloud(size_fraction)


def run_pipeline(loaded_model, cloud):
    options = parse_options(TASKS[loaded_model.pipeline.model.card.task].options, {"units": "m", "up": "z"})
    return loaded_model.pipeline(cloud, options, RequestContext())


def assert_results_agree(actual, expected):
    if expected.arrays:
        assert np.mean(actual.labels == expected.labels) >= MIN_LABEL_AGREEMENT
    else:
        assert actual.top[0]["class"] == expected.top[0]["class"]
        assert actual.top[0]["score"] == pytest.approx(expected.top[0]["score"], abs=SCORE_TOLERANCE)


@pytest.mark.parametrize("is_per_point", [False, True])
def test_batch_of_shapes_gets_the_cpu_inputs(is_per_point):
    clouds = [np.random.default_rng(count).normal(size=(count, 3)) for count in (40, 5)]
    sampler = BatchedShapeSampler(GpuInputBuilder(SAMPLER, TINY_CONFIG, is_per_point), 4)
    with ThreadPoolExecutor(4) as executor:
        batch = list(executor.map(sampler, clouds * 2))
    for xyz, actual in zip(clouds * 2, batch, strict=True):
        expected = build_inputs(xyz[sample_farthest_indices(xyz, TINY_CONFIG.points)], TINY_CONFIG, is_per_point)
        np.testing.assert_equal(actual, expected)
        assert all(actual[name].dtype == table.dtype for name, table in expected.items())


def test_indoor_blocks_get_the_cpu_inputs():
    rng = np.random.default_rng(0)
    rgb = rng.integers(0, 256, (50, 3))
    blocks = [
        (rng.permutation(50)[:count], rng.random(count) < 0.5, rng.random((count, 3), np.float32)) for count in (30, 7)
    ]
    cpu = replace(load_model("pct-indoor", "cpu").pipeline, config=TINY_CONFIG)
    gpu = replace(cpu, gpu_builder=GpuInputBuilder(SAMPLER, TINY_CONFIG, is_per_point=True))
    np.testing.assert_equal(gpu.prepare_blocks(blocks, rgb), cpu.prepare_blocks(blocks, rgb))


def test_object_pipeline_gives_the_sampler_its_voxels():
    """The interpreter is too slow for a bundled model's tables, so the CPU's searches replace the kernels."""

    class CpuSampler:
        sample_farthest_points = staticmethod(
            lambda clouds, count, first_indices: [
                sample_farthest_points(xyz, count, index) for xyz, index in zip(clouds, first_indices, strict=True)
            ]
        )
        find_nearest_neighbours = staticmethod(lambda searches: [find_nearest_neighbours(*item) for item in searches])

    cloud, expected = synthetic.generate_cloud(0.1), load_model("pct-parts", "cpu")
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(pipeline, "create_gpu_sampler", lambda *_: CpuSampler())
        actual = load_model("pct-parts", "cpu")
    assert actual.pipeline.gpu_sampler and not expected.pipeline.gpu_sampler
    assert np.array_equal(run_pipeline(actual, cloud).labels, run_pipeline(expected, cloud).labels)


def test_float16_graph_keeps_inputs_outputs_and_coordinate_layers_in_float32():
    graph = load_onnx_with_weights(ModelRepository().get_model("pct-parts").get_onnx_path())
    converted = convert_to_float16(graph, FLOAT32_NODE_PATTERN)
    del converted.graph.value_info[:]
    converted = onnx.shape_inference.infer_shapes(converted, check_type=True, strict_mode=True).graph
    assert [spec.type.tensor_type.elem_type for spec in (*converted.input, *converted.output)] == [
        spec.type.tensor_type.elem_type for spec in (*graph.graph.input, *graph.graph.output)
    ]
    float16_names = {
        spec.name for spec in converted.value_info if spec.type.tensor_type.elem_type == onnx.TensorProto.FLOAT16
    }
    nodes = {node.name: node for node in converted.node}
    assert float16_names.issuperset(nodes["/module/attention.0/out/MatMul"].input)
    assert float16_names.isdisjoint(nodes["/module/position/MatMul"].input)
    # No value that reaches the first grouping has been rounded.
    producers = {name: node for node in converted.node for name in node.output}
    pending, ancestors = set(nodes["/module/groups.0/Relu"].input), set()
    while pending:
        ancestors |= pending
        pending = {source for name in pending & producers.keys() for source in producers[name].input} - ancestors
    assert "points" in ancestors and float16_names.isdisjoint(ancestors)


@pytest.mark.parametrize("name", MODEL_NAMES)
def test_float16_matches_float32_on_the_cpu_provider(name, monkeypatch):
    has_float16, open_session = [], dense.open_session

    def open_cpu_session(graph, engine_name, config):
        if engine_name == "onnx-cuda":
            casts = [node for node in onnx.load_from_string(graph).graph.node if node.op_type == "Cast"]
            has_float16.append(any(node.attribute[0].i == onnx.TensorProto.FLOAT16 for node in casts))
        return open_session(graph, "onnx-cpu", config)

    monkeypatch.setattr(dense, "open_session", open_cpu_session)
    monkeypatch.setenv(VARIABLE, "")
    float32_model = load_model(name, "onnx-cuda")
    monkeypatch.setenv(VARIABLE, "float16")
    float16_model, cloud = load_model(name, "onnx-cuda"), generate_cloud(name, 0.1)
    assert has_float16[-1] and not has_float16[0]
    float16_model.warm_up(1.0)  # compares the logits with those of the float32 graph
    assert_results_agree(run_pipeline(float16_model, cloud), run_pipeline(float32_model, cloud))


@pytest.mark.gpu
@pytest.mark.parametrize("paths", ["sampling", "float16", "sampling,float16,graphs"])
@pytest.mark.parametrize("name", MODEL_NAMES)
def test_gpu_paths_match_the_cpu_across_threads(name, paths, monkeypatch):
    monkeypatch.setenv(VARIABLE, paths)
    gpu, cpu = load_model(name, "onnx-cuda"), load_model(name, "cpu")
    gpu.warm_up(1.0)
    clouds = [generate_cloud(name, size_fraction) for size_fraction in (0.1, 0.3, 1.0)] * 3
    with ThreadPoolExecutor(len(clouds)) as executor:
        results = list(executor.map(lambda cloud: run_pipeline(gpu, cloud), clouds))
    for cloud, actual in zip(clouds, results, strict=True):
        assert_results_agree(actual, run_pipeline(cpu, cloud))


@pytest.mark.gpu
@pytest.mark.parametrize("point_count", [100, 4097, 30_000])
def test_full_size_inputs_equal_the_cpu_inputs(point_count):
    config, xyz = STARTER_CONFIGS["segment"], np.random.default_rng(0).random((point_count, 3), np.float32)
    actual = BatchedShapeSampler(GpuInputBuilder(SAMPLER, config, is_per_point=True), 1)(xyz)
    np.testing.assert_equal(actual, build_inputs(xyz[sample_farthest_indices(xyz, config.points)], config, True))
