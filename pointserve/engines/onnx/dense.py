"""Runs dense networks on ONNX Runtime.

A graph names its dynamic dimensions, and its metadata lists buckets of fixed sizes for them. Zero padding along those
dimensions must not change the other rows' results, because the GPU engines pad inputs to a bucket.
"""

import json
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any, cast

import numpy as np
import onnx
import onnxruntime

from pointserve.cloud import Array
from pointserve.engines import EngineConfig, check_close, has_gpu, import_native_engines
from pointserve.engines.gpu_paths import is_gpu_path_enabled
from pointserve.engines.onnx.captured_session import CapturedSession
from pointserve.engines.onnx.engine import open_session, run_session
from pointserve.engines.onnx.graph import load_onnx_with_weights
from pointserve.errors import PointserveError, TooLarge, Unavailable

BUCKETS_METADATA_KEY = "pointserve.buckets"
Arrays = dict[str, Array]
Sizes = Mapping[str, int]


def create_dense_engine(
    graph: Path | bytes, config: EngineConfig, max_captured_size: int = 0, float32_pattern: str | None = None
) -> "DenseEngine":
    """Start ONNX Runtime on `graph`. The sparse engines' names select their device's provider.

    `onnx-cuda` replays the buckets of up to `max_captured_size` as CUDA graphs. Pass it only at start-up, since a
    capture fails if another thread allocates GPU memory meanwhile.

    With `float32_pattern`, the GPU path `float16` converts the nodes whose names it does not match. Pass it only for a
    network whose parity in float16 has been measured.
    """
    name = {"cpu": "onnx-cpu", "cpu-float32": "onnx-cpu", "cuda": "onnx-cuda"}.get(config.engine, config.engine)
    if name.startswith("triton-") and isinstance(graph, Path):
        return cast(DenseEngine, import_native_engines(name).NativeDenseEngine(graph, config))
    if name == "auto" or name.startswith("triton-"):  # Triton has no model for a graph that a map embeds
        has_cuda = "CUDAExecutionProvider" in onnxruntime.get_available_providers() and has_gpu()
        name = "onnx-cuda" if has_cuda else "onnx-cpu"
    if name != "onnx-cuda" or not is_gpu_path_enabled("graphs"):
        max_captured_size = 0
    if name == "onnx-cpu" or not is_gpu_path_enabled("float16"):
        float32_pattern = None
    try:
        if name == "onnx-cpu":
            return DenseEngine(graph, config)
        return PaddedDenseEngine(name, graph, config, max_captured_size, float32_pattern)
    except PointserveError:
        raise
    except Exception as error:
        raise Unavailable(f"the {name} engine cannot start ({error})") from error


class DenseEngine:
    """Maps named inputs to named outputs. Thread-safe."""

    name = "onnx-cpu"

    def __init__(self, graph: Path | bytes, config: EngineConfig) -> None:
        self.session = open_session(graph, "onnx-cpu", config)
        self.input_shapes, self.output_shapes = (
            {spec.name: spec.shape for spec in specs}
            for specs in (self.session.get_inputs(), self.session.get_outputs())
        )

    def __call__(self, inputs: Mapping[str, Array]) -> Arrays:
        values = run_session(self.session, {name: inputs[name] for name in self.input_shapes})
        return dict(zip(self.output_shapes, values, strict=True))

    def check_first_call(self, inputs: Mapping[str, Array], outputs: Arrays) -> None:
        """For a subclass: compare its first `outputs` with the CPU session's, and then release that session."""
        if session := self.session:
            values = run_session(session, {name: inputs[name] for name in self.input_shapes})
            for name, expected in zip(self.output_shapes, values, strict=True):
                check_close(self.name, outputs[name], expected)
            self.session = None


class PaddedDenseEngine(DenseEngine):
    """One fixed-shape graph per bucket. The first call, the warm-up, is checked against the CPU provider."""

    def __init__(
        self,
        name: str,
        graph: Path | bytes,
        config: EngineConfig,
        max_captured_size: int = 0,
        float32_pattern: str | None = None,
    ) -> None:
        super().__init__(graph, config)
        if float32_pattern:
            from pointserve.engines.onnx.float16 import convert_to_float16  # its imports extend sys.path

            graph = convert_to_float16(_load_graph(graph), float32_pattern).SerializeToString()
        self.name, self._session_lock = name, threading.Lock()
        self.bucket_sessions: list[tuple[Sizes, Any]] = [
            (
                sizes,
                self._capture_session(fixed_graph, config)
                if 0 < max(sizes.values(), default=0) <= max_captured_size
                else open_session(fixed_graph, name, config),
            )
            for sizes, fixed_graph in build_fixed_shape_graphs(graph)
        ]

    def _capture_session(self, fixed_graph: bytes, config: EngineConfig) -> CapturedSession:
        """Zeros are valid in every input. The CPU gives the output shapes, which a graph may leave symbolic."""
        zeros = {
            spec.name: np.zeros(
                [dimension.dim_value for dimension in spec.type.tensor_type.shape.dim],
                onnx.helper.tensor_dtype_to_np_dtype(spec.type.tensor_type.elem_type),
            )
            for spec in onnx.load_from_string(fixed_graph).graph.input
        }
        options = {"enable_cuda_graph": 1} if self.name == "onnx-cuda" else {}
        session = open_session(fixed_graph, self.name, config, **options)
        return CapturedSession(session, zeros, DenseEngine.__call__(self, zeros), config.device)

    def __call__(self, inputs: Mapping[str, Array]) -> Arrays:
        actual_sizes = {
            d: size
            for name, shape in self.input_shapes.items()
            for d, size in zip(shape, inputs[name].shape, strict=True)
        }
        fitting_buckets = (
            bucket
            for bucket in self.bucket_sessions
            if all(actual_sizes[dimension] <= size for dimension, size in bucket[0].items())
        )
        sizes, session = next(fitting_buckets, ({}, None))
        if session is None:
            raise TooLarge(
                f"the input overflows the {self.name} engine's largest graph; downsample it, or use --engine cpu"
            )
        padded = {name: inputs[name] for name in self.input_shapes}
        if any(actual_sizes[dimension] < size for dimension, size in sizes.items()):
            for name, shape in self.input_shapes.items():
                padded[name] = np.pad(
                    inputs[name], [(0, sizes[d] - actual_sizes[d] if d in sizes else 0) for d in shape]
                )
        with self._session_lock:
            padded_outputs = zip(self.output_shapes.items(), run_session(session, padded), strict=True)
            outputs = {
                name: output[tuple(slice(actual_sizes[d] if d in sizes else None) for d in shape)]
                for (name, shape), output in padded_outputs
            }
            self.check_first_call(inputs, outputs)
        return outputs


def read_buckets(graph: Path | onnx.ModelProto) -> list[Sizes]:
    """Return the sizes of each bucket, from the smallest."""
    model = onnx.load(graph, load_external_data=False) if isinstance(graph, Path) else graph
    return list(json.loads(next(entry.value for entry in model.metadata_props if entry.key == BUCKETS_METADATA_KEY)))


def build_fixed_shape_graphs(graph: Path | bytes) -> list[tuple[Sizes, bytes]]:
    """Return each bucket's sizes, and the serialised graph with those sizes and its weights embedded."""
    model = _load_graph(graph)
    buckets = read_buckets(model)
    del model.graph.value_info[:]
    dimensions = [d for spec in (*model.graph.input, *model.graph.output) for d in spec.type.tensor_type.shape.dim]
    dynamic_dimensions, graphs = [(d, d.dim_param) for d in dimensions if d.dim_param in buckets[0]], []
    for sizes in buckets:
        for dimension, name in dynamic_dimensions:
            dimension.dim_value = sizes[name]
        graphs.append((sizes, model.SerializeToString()))
    return graphs


def _load_graph(graph: Path | bytes) -> onnx.ModelProto:
    return onnx.load_from_string(graph) if isinstance(graph, bytes) else load_onnx_with_weights(graph)
