"""A model inside Triton's Python backend. It runs the same code as the embedded backend."""

import gc
import json
import os
import sys
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import pyproj  # noqa: F401  # so that the first georeferenced request does not wait for it
import triton_python_backend_utils as triton

from pointserve.cloud import Array
from pointserve.engines import DEFAULT_DATA_DIRECTORY, EngineConfig, parse_engine_name
from pointserve.engines.native.tensors import view_as_array, view_as_tensor
from pointserve.errors import PointserveError, Unavailable
from pointserve.models.folder import Model
from pointserve.runtime.compute_pool import ComputePool, get_cpu_limit
from pointserve.runtime.malloc import configure_malloc
from pointserve.task import RequestContext
from pointserve_gateway.backends.triton import codec
from pointserve_gateway.backends.triton.instance_liveness import InstanceLiveness
from pointserve_gateway.registry import get_task

PROBE_SIZE_FRACTION = 0.02
STARTUP_GC_THRESHOLD = 50_000  # imports and compilation allocate many long-lived objects, which collections traverse
CANCELLATION_POLL_INTERVAL_S = 0.05


def _get_input(request: Any, name: str) -> Array:
    return view_as_array(triton.get_input_tensor_by_name(request, name)).reshape(-1)


def _create_output(name: str, values: Array, is_batched: bool) -> Any:
    return view_as_tensor(name, values[None] if is_batched else values)


class _CancellationCheck:
    """A rate-limited `request.is_cancelled`: each poll is a round trip to Triton's process, at every stage."""

    def __init__(self, request: Any) -> None:
        self._request, self._polled_at, self._is_cancelled = request, time.monotonic(), False

    def __call__(self) -> bool:
        if not self._is_cancelled and time.monotonic() - self._polled_at > CANCELLATION_POLL_INTERVAL_S:
            self._polled_at, self._is_cancelled = time.monotonic(), self._request.is_cancelled()
        return self._is_cancelled


def _filter_unraisable(report: Any) -> None:
    """Hide the error that NumPy reports for every tensor, because Triton renames consumed DLPack capsules."""
    if "PyCapsule_GetPointer" not in str(report.exc_value):
        sys.__unraisablehook__(report)


class TritonPythonModel:
    def initialize(self, args: dict[str, str]) -> None:
        configure_malloc()
        sys.unraisablehook = _filter_unraisable
        config = EngineConfig(
            parse_engine_name(os.environ.get("POINTSERVE_ENGINE") or "auto"),
            ComputePool(int(os.environ.get("POINTSERVE_THREADS") or get_cpu_limit())),
            int(args["model_instance_device_id"]),
            Path(os.environ.get("POINTSERVE_DATA") or DEFAULT_DATA_DIRECTORY),
        )
        self.model = Model.open(Path(args["model_repository"]))
        groups = json.loads(args["model_config"])["instance_group"]
        self.liveness = InstanceLiveness(
            self.model.name, sum(group["count"] * (len(group["gpus"]) or 1) for group in groups)
        )
        self.executor = ThreadPoolExecutor(self.model.card.batch)
        self.task = get_task(self.model.card.task)
        # Triton accepts no call to another model until it has started, so the CPU engine first compiles the kernels.
        self._deferred_config = config if config.engine.startswith("triton-") else None
        self._load_lock = threading.Lock()
        initial_config = replace(config, engine="onnx-cpu") if self._deferred_config else config
        gc_thresholds = gc.get_threshold()
        gc.set_threshold(STARTUP_GC_THRESHOLD)
        self.loaded_model = self.task.load_and_warm_up(self.model, initial_config)
        gc.set_threshold(*gc_thresholds)
        if (
            args["model_instance_kind"] == "GPU"
            and config.engine == "auto"
            and self.loaded_model.engine.endswith("cpu")
        ):
            raise Unavailable("Triton put this model on a GPU, but the gpu extra is not installed; or set --engine cpu")

    def execute(self, requests: list[Any]) -> list[Any]:
        # A batch's pipelines run concurrently, and their network calls are batched as in the embedded backend.
        messages = (self.executor.map if len(requests) > 1 else map)(self._handle_request, requests)
        create_output = partial(_create_output, is_batched=self.model.card.batch > 1)
        return [triton.InferenceResponse(list(map(create_output, codec.TENSOR_NAMES, message))) for message in messages]

    def _load_deferred_engine(self) -> None:
        with self._load_lock:
            if self._deferred_config:
                loaded_model = self.task.load_model(self.model, self._deferred_config)
                loaded_model.warm_up(PROBE_SIZE_FRACTION)
                self.loaded_model, self._deferred_config = loaded_model, None

    def _handle_request(self, request: Any) -> codec.Message:
        try:
            header = codec.decode_header(_get_input(request, "header"))
            if header and self._deferred_config:
                self._load_deferred_engine()
            if header and "probe" not in header:
                call_method = partial(
                    self.loaded_model.call_method, context=RequestContext(_CancellationCheck(request))
                )
                return codec.handle_call(self.task, header, _get_input(request, "body"), call_method)
            if header and (dead_count := self.liveness.count_dead_instances()):
                raise Unavailable(f"{dead_count} of its {self.liveness.instance_count} instances died; restart Triton")
            self.loaded_model.warm_up(PROBE_SIZE_FRACTION)
            return codec.encode_message({"card": self.model.card.model_dump(), "engine": self.loaded_model.engine})
        except PointserveError as error:
            return codec.encode_error(error)
        except Exception:
            triton.Logger.log_error(traceback.format_exc())
            return codec.encode_error(PointserveError("the model failed; Triton's log has the cause"))
