"""Runs networks on Triton's own ONNX Runtime backend, from a pipeline in the same server."""

from typing import Literal

NativeEngineName = Literal["triton-onnx", "triton-tensorrt"]
NAME_SEPARATOR = "@"  # no model's name has it, so a network's Triton model never collides with a pipeline's
BATCH_DIMENSION = "shapes"  # a dense graph's first dimension with this name is a batch axis


def format_native_model_name(model_name: str, network: str, engine_name: str, point_count: int | None = None) -> str:
    """Return the name of the Triton model for `network`. `point_count` selects a fixed-shape sparse graph."""
    parts = model_name, network, engine_name.removeprefix("triton-"), point_count
    return NAME_SEPARATOR.join(str(part) for part in parts if part)
