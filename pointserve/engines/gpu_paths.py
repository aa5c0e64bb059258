"""The GPU paths that are off by default, since they have been checked only without a GPU."""

import os
from typing import Literal, get_args

from pointserve.errors import InvalidInput, quote_truncated

GpuPath = Literal["kernel-maps", "clustering", "scans", "batching", "sampling", "graphs", "float16"]
VARIABLE = "POINTSERVE_GPU_PATHS"


def is_gpu_path_enabled(path: GpuPath) -> bool:
    names = os.environ.get(VARIABLE, "").replace(",", " ").split()
    if unknown_names := [name for name in names if name not in get_args(GpuPath)]:
        raise InvalidInput(
            f"{VARIABLE} has {quote_truncated(unknown_names[0])}; the paths are: {', '.join(get_args(GpuPath))}"
        )
    return path in names
