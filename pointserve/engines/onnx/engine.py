"""ONNX Runtime sessions, and the engines that run sparse networks on them. Index tables are built on the CPU."""

import hashlib
import os
import re
import threading
from collections.abc import Callable, Mapping
from functools import partial
from importlib import import_module
from importlib.metadata import packages_distributions, version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import onnxruntime

from pointserve.cloud import Array
from pointserve.engines import EngineConfig
from pointserve.engines.base import SparseEngine
from pointserve.engines.onnx.padded import BUCKET_POINT_COUNTS, PaddedLowering, pad_inputs
from pointserve.errors import TooLarge, Unavailable
from pointserve.geometry.voxels import get_level_sizes
from pointserve.models.folder import MAIN_NETWORK, Model
from pointserve.runtime.compute_pool import ComputePool

PROVIDERS = {
    "onnx-cpu": "CPUExecutionProvider",
    "onnx-cuda": "CUDAExecutionProvider",
    "onnx-tensorrt": "TensorrtExecutionProvider",
}
# ONNX Runtime has no exception type for a failed allocation. These are its arena's, CUDA's, cuBLAS's and cuDNN's texts.
ALLOCATION_FAILURE = re.compile(
    r"Failed to allocate memory|is smaller than requested bytes|out ?of ?memory|alloc(ation)?[ _]failed",
    re.IGNORECASE,
)


def open_session(graph: Path | bytes, engine_name: str, config: EngineConfig, **provider_options: Any) -> Any:
    if PROVIDERS[engine_name] not in onnxruntime.get_available_providers():
        raise RuntimeError("it needs onnxruntime-gpu in place of onnxruntime: make install-gpu")
    options = onnxruntime.SessionOptions()
    options.enable_cpu_mem_arena = False  # the arena would retain the largest request's memory
    options.enable_mem_pattern = engine_name != "onnx-cpu"  # it caches a pattern for every input shape
    options.intra_op_num_threads = config.pool.size
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # the same cores build the tables
    if engine_name != "onnx-cpu":
        options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
        if engine_name == "onnx-tensorrt":
            os.environ["NVIDIA_TF32_OVERRIDE"] = "0"  # TensorRT defaults to TF32, and its provider has no `use_tf32`
        # NVIDIA's libraries from pip are not on the loader's path.
        onnxruntime.preload_dlls()
        if find_spec("tensorrt_libs"):
            import_module("tensorrt_libs")
    providers = configure_providers(engine_name, config, graph)
    providers[0][1].update(provider_options)
    # By default ONNX Runtime falls back to the next provider on a failure, and reports that only in its log.
    session = onnxruntime.InferenceSession(graph, options, providers, enable_fallback=False)
    if session.get_providers()[0] != PROVIDERS[engine_name]:
        raise Unavailable(f"ONNX Runtime could not load {PROVIDERS[engine_name]}; its log names the missing library")
    return session


def run_session(session: Any, inputs: Mapping[str, Array]) -> list[Array]:
    """Return all outputs. A failed allocation raises `Unavailable`, and leaves `session` usable."""
    try:
        return list(session.run(None, inputs))
    except Exception as error:  # ONNX Runtime's exception types have no other common base
        if not ALLOCATION_FAILURE.search(str(error)):
            raise
        raise Unavailable(f"{session.get_providers()[0]} is out of memory; retry, or send fewer points") from error


class OnnxEngine(SparseEngine):
    """Runs the model directory's dynamic-shape graph on the CPU provider."""

    name = "onnx-cpu"

    def __init__(self, model: Model, pool: ComputePool, network: str = MAIN_NETWORK) -> None:
        self.operator_graph, self.pool = model.plan(network), pool
        model.load_weights()  # verifies their SHA-256
        self.session = open_session(model.get_onnx_path(network), self.name, EngineConfig(pool=pool))

    def run_network(self, tables: dict[str, Array]) -> list[Array]:
        return run_session(
            self.session, {name: tables[name] for name in ("features", *self.operator_graph.table_names)}
        )


def configure_providers(
    engine_name: str, config: EngineConfig, graph: Path | bytes
) -> list[tuple[str, dict[str, Any]]]:
    if engine_name == "onnx-cpu":
        return [(PROVIDERS[engine_name], {})]
    # TF32 would round the float32 layer on raw coordinates as coarsely as float16 does.
    cuda_options = {"device_id": config.device, "use_tf32": 0, "arena_extend_strategy": "kSameAsRequested"}
    if engine_name == "onnx-cuda":
        return [(PROVIDERS[engine_name], cuda_options)]
    # The provider keys its cache by GPU only, so the directory name covers the graph, library versions and TF32.
    assert isinstance(graph, bytes)
    versions = [onnxruntime.__version__, *map(version, sorted(packages_distributions().get("tensorrt_libs", ())))]
    cache_key = "-".join([hashlib.sha256(graph).hexdigest()[:16], *versions, "no-tf32"])
    cache_directory = config.data_directory.expanduser() / "tensorrt" / cache_key
    cache_directory.mkdir(parents=True, exist_ok=True)
    # Without trt_fp16_enable it keeps the graph's own types. With it, any layer could become float16.
    tensorrt_options = {
        "device_id": config.device,
        "trt_engine_cache_enable": True,
        "trt_engine_cache_path": str(cache_directory),
        "trt_timing_cache_enable": True,
        "trt_timing_cache_path": str(cache_directory),
    }
    return [(PROVIDERS[engine_name], tensorrt_options), (PROVIDERS["onnx-cuda"], cuda_options)]


class PaddedEngine(SparseEngine):
    """One fixed-shape graph per bucket. All are built at start-up, so that no request waits for a TensorRT build."""

    Runner = Callable[[Mapping[str, Array]], list[Array]]

    def __init__(
        self,
        name: str,
        model: Model,
        config: EngineConfig,
        bucket_point_counts: tuple[int, ...] = BUCKET_POINT_COUNTS,
        use_float16: bool = True,
        network: str = MAIN_NETWORK,
    ) -> None:
        self.name, self.operator_graph, self.pool = name, model.plan(network), config.pool
        self.model, self.network, self._config, self._use_float16 = model, network, config, use_float16
        self._session_lock = threading.Lock()  # limits GPU memory to one scan's gathered rows
        capacities = {n: self.operator_graph.kernel_map_builder.compute_capacities(n) for n in bucket_point_counts}
        self.buckets = [(sizes, self.create_bucket_runner(n, sizes)) for n, sizes in capacities.items()]

    def create_bucket_runner(self, point_count: int, capacities: Mapping[int, int]) -> Runner:
        lowering = PaddedLowering(self.operator_graph, self.model.load_weights(), capacities, self._use_float16)
        return partial(run_session, open_session(lowering.build_model().SerializeToString(), self.name, self._config))

    def run_network(self, tables: dict[str, Array]) -> list[Array]:
        sizes = get_level_sizes(tables)
        for capacities, run_graph in self.buckets:
            if all(size <= capacities[level] for level, size in sizes.items()):
                inputs = pad_inputs(self.operator_graph, tables, capacities)
                with self._session_lock:
                    values = run_graph(inputs)
                return [
                    value[: sizes[node.level]] for value, node in zip(values, self.operator_graph.outputs, strict=True)
                ]
        raise TooLarge(
            f"{sizes[0]:,} voxels overflow the {self.name} engine's largest graph; "
            "downsample the cloud, or serve with the cuda or cpu engine, which accept any size"
        )
