"""The engines `triton-onnx` and `triton-tensorrt`, which call a network's Triton model by business logic scripting."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import triton_python_backend_utils as triton

from pointserve.cloud import Array
from pointserve.engines import EngineConfig
from pointserve.engines.base import SparseEngine
from pointserve.engines.native import format_native_model_name
from pointserve.engines.native.tensors import view_as_array, view_as_tensor
from pointserve.engines.onnx.dense import Arrays, DenseEngine, read_buckets
from pointserve.engines.onnx.engine import ALLOCATION_FAILURE, PaddedEngine
from pointserve.engines.onnx.graph import list_output_names
from pointserve.errors import TooLarge, Unavailable
from pointserve.models.folder import Model
from pointserve.runtime.compute_pool import ComputePool


def call_native_model(model_name: str, inputs: Mapping[str, Array], output_names: Sequence[str]) -> list[Array]:
    """Triton allows this only while the calling model executes a request."""
    response = triton.InferenceRequest(
        model_name=model_name,
        inputs=[view_as_tensor(name, values) for name, values in inputs.items()],
        requested_output_names=list(output_names),
        preferred_memory=triton.PreferredMemory(triton.TRITONSERVER_MEMORY_CPU, 0),
    ).exec()
    if response.has_error():
        message = response.error().message()
        if ALLOCATION_FAILURE.search(message):
            raise Unavailable(f"Triton's model {model_name} is out of memory; retry, or send fewer points")
        raise Unavailable(f"Triton's model {model_name} failed: {message}")
    # A view would hold Triton's shared memory for as long as a pipeline caches it.
    return [view_as_array(triton.get_output_tensor_by_name(response, name)).copy() for name in output_names]


def create_sparse_engine(model: Model, config: EngineConfig, network: str) -> SparseEngine:
    if config.engine == NativeSparseEngine.name:
        return NativeSparseEngine(model, config.pool, network)
    return NativePaddedEngine(config.engine, model, config, network=network)


class NativeSparseEngine(SparseEngine):
    """Calls the dynamic-shape graph, which accepts any size."""

    name = "triton-onnx"

    def __init__(self, model: Model, pool: ComputePool, network: str) -> None:
        self.operator_graph, self.pool = model.plan(network), pool
        self._model_name = format_native_model_name(model.name, network, self.name)

    def run_network(self, tables: dict[str, Array]) -> list[Array]:
        inputs = {name: tables[name] for name in ("features", *self.operator_graph.table_names)}
        return call_native_model(self._model_name, inputs, list_output_names(self.operator_graph))


class NativePaddedEngine(PaddedEngine):
    """Calls the smallest fixed-shape graph that fits."""

    def create_bucket_runner(self, point_count: int, capacities: Mapping[int, int]) -> PaddedEngine.Runner:
        model_name = format_native_model_name(self.model.name, self.network, self.name, point_count)
        return lambda inputs: call_native_model(model_name, inputs, list_output_names(self.operator_graph))


class NativeDenseEngine(DenseEngine):
    """The first call, the warm-up, is checked against the CPU provider."""

    def __init__(self, graph: Path, config: EngineConfig) -> None:
        super().__init__(graph, config)
        self.name = config.engine
        self._model_name = format_native_model_name(graph.parents[1].name, graph.stem, self.name)
        self._max_sizes = read_buckets(graph)[-1] if self.name == "triton-tensorrt" else {}

    def __call__(self, inputs: Mapping[str, Array]) -> Arrays:
        for name, shape in self.input_shapes.items():
            if any(size > self._max_sizes.get(d, size) for d, size in zip(shape, inputs[name].shape, strict=True)):
                raise TooLarge(f"the input overflows the {self.name} engine's graph; downsample it, or use triton-onnx")
        values = call_native_model(
            self._model_name, {name: inputs[name] for name in self.input_shapes}, [*self.output_shapes]
        )
        # Triton gives an output with only a batch axis a second axis of size 1.
        outputs = {
            name: output.reshape(output.shape[: len(shape)])
            for (name, shape), output in zip(self.output_shapes.items(), values, strict=True)
        }
        self.check_first_call(inputs, outputs)
        return outputs
