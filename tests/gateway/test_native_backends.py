"""The networks as models of Triton's onnxruntime backend, and the engines that call them."""

import sys

import numpy as np
import onnx
import pytest
from google.protobuf import text_format
from tritonclient.grpc import InferenceServerClient, model_config_pb2
from tritonclient.utils import triton_to_np_dtype

from pointserve.engines import EngineConfig
from pointserve.errors import Unavailable
from pointserve.models.repository import ModelRepository, get_bundled_directory
from pointserve.task import RequestContext
from pointserve_gateway.backends.triton.native_models import export_native_models
from pointserve_gateway.registry import get_task
from tests.support.servers import ROOT, Server, Triton, run_pointserve_cli, wait_until

MODELS = ModelRepository().models
# `pointserve triton`, with the Python-based backend in place of the native one. Only the smallest bucket is
# written, and in float32, since a CPU takes seconds for a float16 one.
LAUNCH_SCRIPT = f"""
import functools, runpy
from pointserve_gateway.backends.triton import native_models, server
link_backend = server._link_wheel_backend
def link_backends(python, directory):
    (directory / "onnxruntime").mkdir(parents=True)
    (directory / "onnxruntime/model.py").symlink_to({str(ROOT / "tests/support/onnxruntime_backend.py")!r})
    program = link_backend(python, directory)
    library = directory / "python/libtriton_python.so"  # for a Python-based backend, Triton rejects a link
    target = library.resolve()
    library.unlink()
    library.write_bytes(target.read_bytes())
    return program
server._link_wheel_backend = link_backends
native_models.BUCKET_POINT_COUNTS = native_models.BUCKET_POINT_COUNTS[:1]
native_models.PaddedLowering = functools.partial(native_models.PaddedLowering, use_float16=False)
runpy.run_module("pointserve_cli", run_name="__main__")
"""


def read_config(directory):
    return text_format.Parse((directory / "config.pbtxt").read_text(), model_config_pb2.ModelConfig())


@pytest.mark.parametrize("name", MODELS)
def test_configs_match_schema_and_graphs(name, tmp_path):
    engine_names = "triton-onnx", "triton-tensorrt"
    directories = list(export_native_models(MODELS[name], tmp_path, engine_names, tmp_path / "cache"))
    assert {path.name.split("@")[1] for path in directories} == set(MODELS[name].list_networks())
    for directory in directories:
        config, graph = read_config(directory), onnx.load(directory / "1/model.onnx").graph
        assert (config.backend, config.HasField("dynamic_batching")) == ("onnxruntime", name.startswith("pct"))
        for tensor, spec in zip([*config.input, *config.output], [*graph.input, *graph.output], strict=True):
            dtype = triton_to_np_dtype(model_config_pb2.DataType.Name(tensor.data_type).removeprefix("TYPE_"))
            shape = [-1] * bool(config.max_batch_size) + ([] if tensor.HasField("reshape") else [*tensor.dims])
            assert (tensor.name, dtype) == (
                spec.name,
                onnx.helper.tensor_dtype_to_np_dtype(spec.type.tensor_type.elem_type),
            )
            assert shape == [dimension.dim_value or -1 for dimension in spec.type.tensor_type.shape.dim]
        assert set(config.model_warmup[0].inputs) == {spec.name for spec in graph.input}
        accelerators = config.optimization.execution_accelerators.gpu_execution_accelerator
        assert [entry.name for entry in accelerators] == ["tensorrt"] * ("@tensorrt" in directory.name)


def test_export_command_writes_tensorrt_profile_and_cache(tmp_path):
    flags = "--triton", tmp_path / "models", "--engine", "triton-tensorrt", "--data", tmp_path
    run_pointserve_cli("models", "export", "pct-classify", *flags)
    (directory,) = (tmp_path / "models").iterdir()
    parameters = read_config(directory).optimization.execution_accelerators.gpu_execution_accelerator[0].parameters
    assert directory.name == "pct-classify@model@tensorrt"
    assert parameters["trt_engine_cache_path"].startswith(str(tmp_path / "tensorrt"))
    assert [parameters[f"trt_profile_{bound}_shapes"].split(",")[0] for bound in ("min", "max")] == [
        "points:1x512x3",
        "points:64x512x3",
    ]


@pytest.mark.parametrize("name", ["2dpass-starter", "pct-classify"])
def test_engine_outside_triton_names_the_command(name):
    with pytest.raises(Unavailable, match="pointserve triton --engine triton-onnx"):
        get_task(MODELS[name].card.task).load_model(MODELS[name], EngineConfig("triton-onnx"))


def test_wheel_without_native_backend_is_rejected(has_triton, tmp_path):
    process = run_pointserve_cli("triton", "--engine", "triton-onnx", "--data", tmp_path, ok=False)
    assert "NVIDIA's wheel lacks" in process.stderr


@pytest.mark.parametrize(
    ("engine_name", "model_names"),
    [("triton-onnx", ["2dpass-starter", "pct-parts"]), ("triton-tensorrt", ["2dpass-starter"])],
)
def test_pipelines_call_networks_through_triton(has_triton, engine_name, model_names):
    tasks = [get_task(MODELS[name].card.task) for name in model_names]
    task_flags = "--tasks", ",".join(task.name for task in tasks)
    flags = [flag for name in model_names for flag in ("--models", get_bundled_directory() / name)]
    flags += ["--no-bundled", "--instances", 1, "--engine", engine_name, *task_flags]
    with (
        Triton(*flags, command=(sys.executable, "-c", LAUNCH_SCRIPT, "triton")) as triton,
        Server("--triton", triton.address, *task_flags) as server,
        server.create_client() as client,
        InferenceServerClient(triton.address) as triton_client,
    ):
        wait_until(server.is_ready)
        assert {model["name"]: model["engine"] for model in client.models()} == dict.fromkeys(model_names, engine_name)
        for name, task in zip(model_names, tasks, strict=True):
            cloud = task.generate_cloud(0.02)
            expected = task.load_model(MODELS[name], EngineConfig("onnx-cpu")).pipeline(
                type(cloud).from_array(cloud.to_array()), task.options(), RequestContext()
            )
            labels = getattr(client, task.name)(cloud.to_array()).labels
            assert np.mean(labels == expected.labels) >= 0.9999
        statistics = triton_client.get_inference_statistics().model_stats
        assert all(entry.inference_count for entry in statistics)
        assert len(statistics) == 2 * len(model_names)
