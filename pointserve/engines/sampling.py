"""Starts the GPU path `sampling`. It imports torch only if that path is enabled."""

from typing import TYPE_CHECKING

from pointserve.engines import EngineConfig, has_gpu
from pointserve.engines.gpu_paths import is_gpu_path_enabled
from pointserve.errors import Unavailable

if TYPE_CHECKING:
    from pointserve.engines.cuda.sampler import CudaSampler


def create_gpu_sampler(engine_name: str, config: EngineConfig) -> "CudaSampler | None":
    """Return None unless the path is enabled and the dense engine `engine_name` runs on a GPU."""
    if engine_name == "onnx-cpu" or not is_gpu_path_enabled("sampling") or not has_gpu():
        return None
    try:
        from pointserve.engines.cuda.sampler import CudaSampler

        return CudaSampler(f"cuda:{config.device}")
    except Exception as error:
        raise Unavailable(
            f"the GPU path sampling cannot start ({error}); it needs triton and torch with CUDA"
        ) from error
