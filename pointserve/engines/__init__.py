"""Selects and starts the engine that runs a model. An engine's libraries are imported only if it is selected."""

import ctypes
from dataclasses import dataclass, field
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Literal, cast, get_args

import numpy as np

from pointserve.cloud import Array
from pointserve.engines.native import NativeEngineName
from pointserve.errors import InvalidInput, PointserveError, Unavailable, quote_truncated
from pointserve.models.folder import MAIN_NETWORK, Model
from pointserve.runtime.compute_pool import ComputePool

if TYPE_CHECKING:
    from pointserve.engines.base import SparseEngine

EngineName = Literal["auto", "cpu", "cpu-float32", "cuda", "onnx-cpu", "onnx-cuda", "onnx-tensorrt", NativeEngineName]
DEFAULT_DATA_DIRECTORY = Path("~/.local/share/pointserve")
RELATIVE_TOLERANCE = 0.02  # L2 error of an engine's outputs against the CPU's; float16 gives about 0.002


@dataclass(frozen=True)
class EngineConfig:
    engine: EngineName = "auto"
    pool: ComputePool = field(default_factory=ComputePool)
    device: int = 0  # CUDA device index
    data_directory: Path = DEFAULT_DATA_DIRECTORY  # holds TensorRT's engine cache


def parse_engine_name(name: str) -> EngineName:
    if name not in get_args(EngineName):
        raise InvalidInput(f"there is no engine {quote_truncated(name)}; there are: {', '.join(get_args(EngineName))}")
    return cast(EngineName, name)


def has_gpu() -> bool:
    try:
        driver, device_count = ctypes.CDLL("libcuda.so.1"), ctypes.c_int(0)
    except OSError:
        return False
    return driver.cuInit(0) == 0 and driver.cuDeviceGetCount(ctypes.byref(device_count)) == 0 and device_count.value > 0


def import_native_engines(engine_name: str) -> ModuleType:
    if not find_spec("triton_python_backend_utils"):
        raise Unavailable(f"the {engine_name} engine runs only inside Triton: pointserve triton --engine {engine_name}")
    return import_module("pointserve.engines.native.engine")


def create_sparse_engine(
    model: Model, config: EngineConfig, sample: Array | dict[str, Array], network: str = MAIN_NETWORK
) -> "SparseEngine":
    """Start the engine for a sparse network of `model`.

    `auto` selects `cuda` if a GPU, torch and triton are present, and otherwise `cpu`. A GPU or ONNX engine must match
    `cpu-float32` on `sample` (points or index tables). If the selected engine cannot start, this raises `Unavailable`
    and tries no other.
    """
    from pointserve.engines.cpu.engine import CpuEngine

    name = config.engine
    if name == "auto":
        name = "cuda" if find_spec("triton") and find_spec("torch") and has_gpu() else "cpu"
    if name in ("cpu", "cpu-float32"):
        return CpuEngine(model.plan(network), model.load_weights(), config.pool, name)
    try:
        engine = _create_engine(name, model, config, network)
        check_agreement(engine, CpuEngine(model.plan(network), model.load_weights(), config.pool), sample)
    except PointserveError:
        raise
    except Exception as error:
        raise Unavailable(f"the {name} engine cannot start ({error}); fix that, or choose --engine cpu") from error
    return engine


def _create_engine(name: EngineName, model: Model, config: EngineConfig, network: str) -> "SparseEngine":
    if name == "cuda":
        if not has_gpu():
            raise Unavailable("the cuda engine needs an NVIDIA GPU and its driver, and none is visible")
        from pointserve.engines.cuda.engine import CudaEngine

        return CudaEngine(model.plan(network), model.load_weights(), config.device)
    if name.startswith("triton-"):
        return cast("SparseEngine", import_native_engines(name).create_sparse_engine(model, config, network))
    from pointserve.engines.onnx.engine import OnnxEngine, PaddedEngine

    if name == "onnx-cpu":
        return OnnxEngine(model, config.pool, network)
    return PaddedEngine(name, model, config, network=network)


def check_agreement(engine: "SparseEngine", reference: "SparseEngine", sample: Array | dict[str, Array]) -> None:
    """Raise `Unavailable` unless `engine` and `reference` give close outputs for `sample` (points or index tables)."""
    if isinstance(sample, dict):
        for actual, expected in zip(engine.run_network(dict(sample)), reference.run_network(dict(sample)), strict=True):
            check_close(engine.name, actual, expected)
    else:
        actual, expected = (
            logits[voxel_indices]
            for logits, voxel_indices in (engine.predict_logits(sample), reference.predict_logits(sample))
        )
        check_close(engine.name, actual, expected)


def check_close(engine_name: str, actual: Array, expected: Array) -> None:
    relative_error = np.linalg.norm(actual - expected) / (np.linalg.norm(expected) + 1e-20)
    if not relative_error < RELATIVE_TOLERANCE:
        raise Unavailable(
            f"the {engine_name} engine's logits differ from the CPU's by {relative_error:.1%}, "
            f"above the tolerance of {RELATIVE_TOLERANCE:.0%}, so it is not used"
        )
