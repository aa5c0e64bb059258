"""Replays a fixed-shape ONNX graph as a CUDA graph, for networks whose time is mostly kernel launches."""

from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from onnxruntime import OrtValue

from pointserve.cloud import Array

# ONNX Runtime keeps a captured graph in a per-thread context, so one thread makes every capture and replay.
_executor = ThreadPoolExecutor(1, "cuda-graph")


class CapturedSession:
    """Wraps a session that has `enable_cuda_graph` set. A replay uses fixed addresses, so all tensors are preallocated.

    `inputs` and `outputs` give their shapes and types. The graph is captured on `inputs` by the constructor.
    """

    def __init__(self, session: Any, inputs: Mapping[str, Array], outputs: Mapping[str, Array], device: int) -> None:
        self._session, self._binding = session, session.io_binding()
        device_type = "cuda" if session.get_providers()[0] == "CUDAExecutionProvider" else "cpu"
        self._inputs, self._outputs = (
            {
                name: OrtValue.ortvalue_from_shape_and_type(array.shape, array.dtype.type, device_type, device)
                for name, array in arrays.items()
            }
            for arrays in (inputs, outputs)
        )
        for name, value in self._inputs.items():
            self._binding.bind_ortvalue_input(name, value)
        for name, value in self._outputs.items():
            self._binding.bind_ortvalue_output(name, value)
        self.run(None, inputs)

    def get_providers(self) -> list[str]:
        return list(self._session.get_providers())

    def run(self, _output_names: None, inputs: Mapping[str, Array]) -> list[Array]:
        """Return all outputs, as `InferenceSession.run` does."""
        return _executor.submit(self._replay_graph, inputs).result()

    def _replay_graph(self, inputs: Mapping[str, Array]) -> list[Array]:
        for name, value in self._inputs.items():
            value.update_inplace(np.ascontiguousarray(inputs[name]))
        self._session.run_with_iobinding(self._binding)
        return [np.array(value.numpy()) for value in self._outputs.values()]
