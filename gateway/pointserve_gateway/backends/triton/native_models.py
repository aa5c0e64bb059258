"""Writes a model's networks as models for Triton's own ONNX Runtime backend."""

import hashlib
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import onnx
from google.protobuf import text_format
from tritonclient.grpc import model_config_pb2
from tritonclient.utils import np_to_triton_dtype

from pointserve.engines.native import BATCH_DIMENSION, format_native_model_name
from pointserve.engines.onnx.dense import read_buckets
from pointserve.engines.onnx.graph import load_onnx_with_weights
from pointserve.engines.onnx.padded import BUCKET_POINT_COUNTS, PaddedLowering
from pointserve.models.folder import Model
from pointserve.runtime.atomic_write import write_atomically

Sizes = Mapping[str, int]  # by dimension name


def export_native_models(
    model: Model, repository: Path, engine_names: Iterable[str], cache_directory: Path
) -> Iterator[Path]:
    """Write the Triton models that `engine_names` call, and yield their directories.

    TensorRT keeps its built engines under `cache_directory`.
    """
    weights = model.load_weights()  # verifies their SHA-256
    for engine_name in engine_names:
        is_tensorrt = engine_name == "triton-tensorrt"
        for network in model.list_networks():
            path, is_sparse = model.get_onnx_path(network), model.get_plan_path(network).exists()
            for point_count in BUCKET_POINT_COUNTS if is_sparse and is_tensorrt else [None]:
                if point_count:
                    plan = model.plan(network)
                    capacities = plan.kernel_map_builder.compute_capacities(point_count)
                    graph = PaddedLowering(plan, weights, capacities).build_model()
                else:
                    graph = load_onnx_with_weights(path)
                content, buckets = graph.SerializeToString(), [{}] if is_sparse else read_buckets(graph)
                config = build_model_config(graph.graph, buckets)
                if is_tensorrt:  # TensorRT keys its cache by node names, so the directory must cover the weights
                    cache_path = cache_directory / hashlib.sha256(content).hexdigest()[:16]
                    _add_tensorrt_accelerator(config, graph.graph, buckets, cache_path)
                directory = repository / format_native_model_name(model.name, network, engine_name, point_count)
                write_atomically(directory / "1/model.onnx", content)
                write_atomically(directory / "config.pbtxt", text_format.MessageToBytes(config))
                yield directory


def build_model_config(graph: onnx.GraphProto, buckets: list[Sizes]) -> Any:
    """Return a `ModelConfig` with the inputs and outputs of `graph`, and a warm-up at the first of `buckets`."""
    max_batch_size = buckets[-1].get(BATCH_DIMENSION, 0)
    config = model_config_pb2.ModelConfig(backend="onnxruntime", max_batch_size=max_batch_size)
    config.instance_group.add(count=1, kind=model_config_pb2.ModelInstanceGroup.KIND_AUTO)
    if max_batch_size:
        config.dynamic_batching.SetInParent()  # no queue delay: a batch is what queued during the previous call
    first_axis = 1 if max_batch_size else 0
    for tensors, specs in ((config.input, graph.input), (config.output, graph.output)):
        for spec in specs:
            dtype = np_to_triton_dtype(onnx.helper.tensor_dtype_to_np_dtype(spec.type.tensor_type.elem_type))
            dims = _get_shape(spec, {}, -1)[first_axis:]
            tensor = tensors.add(name=spec.name, data_type=f"TYPE_{dtype}", dims=dims or [1])
            if not dims:
                tensor.reshape.SetInParent()
    # Zeros are valid in every index table.
    warm_up = config.model_warmup.add(name="zeros", batch_size=1)
    for tensor, spec in zip(config.input, graph.input, strict=True):
        entry = warm_up.inputs[spec.name]
        entry.data_type, entry.zero_data = tensor.data_type, True
        entry.dims.extend(_get_shape(spec, buckets[0], 1)[first_axis:])
    return config


def _add_tensorrt_accelerator(config: Any, graph: onnx.GraphProto, buckets: list[Sizes], cache_path: Path) -> None:
    """Without `precision_mode`, TensorRT keeps the graph's own types."""
    parameters = config.optimization.execution_accelerators.gpu_execution_accelerator.add(name="tensorrt").parameters
    for cache in ("engine", "timing"):
        parameters.update({f"trt_{cache}_cache_enable": "true", f"trt_{cache}_cache_path": os.fspath(cache_path)})
    if buckets[0]:  # one profile for every size, since TensorRT rebuilds its engine for a size outside it
        for bound, sizes in (("min", {}), ("opt", buckets[len(buckets) // 2]), ("max", buckets[-1])):
            parameters[f"trt_profile_{bound}_shapes"] = ",".join(
                f"{spec.name}:{'x'.join(map(str, _get_shape(spec, sizes, 1)))}" for spec in graph.input
            )


def _get_shape(spec: onnx.ValueInfoProto, sizes: Sizes, default_size: int) -> list[int]:
    return [d.dim_value or sizes.get(d.dim_param, default_size) for d in spec.type.tensor_type.shape.dim]
