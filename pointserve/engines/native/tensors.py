"""Converts between NumPy arrays and the tensors of Triton's Python backend, without copying."""

from typing import Any

import numpy as np
import triton_python_backend_utils as triton

from pointserve.cloud import Array

# Triton's stub is built against NumPy 1. On NumPy 2 its own conversions silently give wrong data, and on NumPy 1
# DLPack kills it.
USE_DLPACK = int(np.__version__.split(".")[0]) >= 2


def view_as_array(tensor: Any) -> Array:
    values: Array = np.from_dlpack(tensor) if USE_DLPACK else tensor.as_numpy()
    return values


def view_as_tensor(name: str, values: Array) -> Any:
    """Copies `values` only if it is read-only or not contiguous."""
    values = np.require(values, requirements=["C", "W"])
    return triton.Tensor.from_dlpack(name, values) if USE_DLPACK else triton.Tensor(name, values)
