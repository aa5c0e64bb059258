import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto

from pointserve.engines import EngineConfig
from pointserve.engines.cpu.engine import CpuEngine
from pointserve.engines.onnx.dense import create_dense_engine
from pointserve.engines.onnx.engine import PaddedEngine, configure_providers
from pointserve.engines.onnx.export import export_padded_graphs
from pointserve.engines.onnx.graph import load_onnx_with_weights
from pointserve.engines.onnx.padded import BUCKET_POINT_COUNTS
from pointserve.errors import TooLarge
from pointserve.geometry.voxels import build_tables, get_level_sizes
from pointserve.models.folder import Model
from pointserve.models.repository import ModelRepository
from pointserve_segmentation.pipeline import is_inside
from tests.support.networks import compute_torch_logits, generate_points, predict_point_logits
from tests.support.servers import run_pointserve_cli

# From the support matrix in onnx-tensorrt's docs/operators.md: the operators that we use, which need no plugin,
# and the types that TensorRT takes for their data.
FLOAT_TYPES = {TensorProto.FLOAT, TensorProto.FLOAT16}
TENSORRT_OPERATOR_TYPES = dict.fromkeys(["LeakyRelu", "MatMul", "ReduceSum"], FLOAT_TYPES)
TENSORRT_OPERATOR_TYPES |= dict.fromkeys(
    ["Add", "Div", "Gather", "Greater", "Max", "Mul", "Pad"], FLOAT_TYPES | {TensorProto.INT32}
)
TENSORRT_OPERATOR_TYPES |= dict.fromkeys(
    ["Cast", "Concat", "Identity", "Reshape", "Slice", "Transpose", "Unsqueeze", "Where"],
    FLOAT_TYPES | {TensorProto.INT32, TensorProto.BOOL},
)


def test_stored_graph_uses_standard_operators_and_external_weights(model):
    graph = onnx.load(model.path / "1/model.onnx", load_external_data=False)
    assert {node.domain for node in graph.graph.node} == {opset.domain for opset in graph.opset_import} == {""}
    matrices = [tensor for tensor in graph.graph.initializer if len(tensor.dims) == 3]
    assert {tensor.external_data[0].value for tensor in matrices} == {"weights.safetensors"}


@pytest.mark.parametrize(
    "name", [name for name, model in ModelRepository().models.items() if model.get_plan_path().exists()]
)
def test_exported_graphs_have_fixed_shapes_and_only_tensorrt_operators(name, tmp_path):
    run_pointserve_cli("models", "export", name, "-o", tmp_path)
    assert len(files := list(tmp_path.iterdir())) == len(BUCKET_POINT_COUNTS) * len(
        ModelRepository().get_model(name).list_networks()
    )
    for file in files:
        onnx.checker.check_model(file, full_check=True)
        graph = onnx.shape_inference.infer_shapes(onnx.load(file), strict_mode=True).graph
        values = {value.name: value.type.tensor_type for value in (*graph.input, *graph.value_info, *graph.output)}
        element_types = {name: value.elem_type for name, value in values.items()}
        constants = {tensor.name: tensor.data_type for tensor in graph.initializer}
        for node in graph.node:
            assert (element_types | constants)[node.input[0]] in TENSORRT_OPERATOR_TYPES[node.op_type], node.name
            assert all(dimension.dim_value > 0 for dimension in values[node.output[0]].shape.dim), node.name
            if node.op_type in ("Pad", "ReduceSum", "Reshape", "Slice", "Unsqueeze"):
                assert set(node.input[1:]) <= constants.keys()
        assert TensorProto.FLOAT16 in element_types.values()


@pytest.mark.parametrize(("use_float16", "tolerance"), [(False, 1e-5), (True, 5e-3)])
def test_padded_graphs_match_torch_and_overflow_to_next_bucket(network, model, use_float16, tolerance):
    engine = PaddedEngine("onnx-cpu", model, EngineConfig(), (1024, 8192), use_float16)
    one_voxel = generate_points(1000, spread=0.01) * np.float32([1, 1, 0.01, 1]) + np.float32([0.05, 0.05, 0.05, 0])
    for points in (generate_points(1), one_voxel, generate_points(1024), generate_points(3000)):
        expected = compute_torch_logits(network, points)
        assert np.abs(predict_point_logits(engine, points) - expected).max() < tolerance * np.abs(expected).max()
    with pytest.raises(TooLarge, match="largest graph"):
        engine.predict_logits(generate_points(8193))


def test_real_scan_fits_middle_bucket_and_matches_cpu_labels(starter, real_scan):
    model, plan = starter, starter.plan()
    points = real_scan[is_inside(real_scan, np.float32([plan.layout.low, plan.layout.high]))]
    capacities = plan.kernel_map_builder.compute_capacities(BUCKET_POINT_COUNTS[1])
    assert all(size <= capacities[level] for level, size in get_level_sizes(build_tables(plan.layout, points)).items())
    padded, reference = (
        PaddedEngine("onnx-cpu", model, EngineConfig(), BUCKET_POINT_COUNTS[1:2]),
        CpuEngine(plan, model.load_weights(), EngineConfig().pool),
    )
    assert np.mean(padded.predict_labels(points) == reference.predict_labels(points)) > 0.998


@pytest.mark.parametrize(
    "name", [name for name, model in ModelRepository().models.items() if not model.get_plan_path().exists()]
)
def test_dense_networks_export_with_fixed_inputs(name, tmp_path):
    files = list(export_padded_graphs(ModelRepository().get_model(name), tmp_path, ()))
    assert len(files) >= len(ModelRepository().get_model(name).list_networks()) > 0
    for path in files:
        onnx.checker.check_model(graph := onnx.load(path))
        assert all(d.dim_value > 0 for spec in graph.graph.input for d in spec.type.tensor_type.shape.dim)


@pytest.mark.parametrize("link", [os.link, os.symlink])
def test_model_with_linked_files_runs_and_exports(link, tmp_path):
    """uv installs a wheel's files as hard links, and Hugging Face's cache stores downloads as symbolic links."""
    source = Path(__file__).parents[1] / "compatibility/format-1/pct"
    blobs, model_directory = tmp_path / "blobs", tmp_path / "linked"
    (model_directory / "1").mkdir(parents=True)
    blobs.mkdir()
    for i, name in enumerate(["card.json", "1/model.onnx", "1/weights.safetensors"]):
        link(shutil.copy(source / name, blobs / str(i)), model_directory / name)
    model = Model.open(model_directory)
    assert "logits" in create_dense_engine(model.get_onnx_path(), EngineConfig("cpu")).output_shapes
    assert load_onnx_with_weights(model.get_onnx_path()) == onnx.load(
        shutil.copytree(source, tmp_path / "plain") / "1/model.onnx"
    )


def test_tensorrt_options_keep_dtypes_and_cache_per_graph(tmp_path):
    first, second = (
        configure_providers("onnx-tensorrt", EngineConfig(data_directory=tmp_path), graph)[0][1]
        for graph in (b"a", b"b")
    )
    assert "trt_fp16_enable" not in first and first["trt_engine_cache_path"] != second["trt_engine_cache_path"]


def test_telemetry_is_disabled_before_onnxruntime_is_imported():
    script = """if True:
        import os, sys, pointserve.engines.onnx
        assert os.environ["ORT_DISABLE_TELEMETRY"] == "1" and "onnxruntime" not in sys.modules"""
    environment = {name: value for name, value in os.environ.items() if name != "ORT_DISABLE_TELEMETRY"}
    subprocess.run([sys.executable, "-c", script], env=environment, check=True)
