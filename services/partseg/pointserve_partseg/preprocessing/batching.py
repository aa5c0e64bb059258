"""Collation of per-shape network inputs."""

import numpy as np

from pointserve.cloud import Array


def stack_inputs(inputs: list[dict[str, Array]]) -> dict[str, Array]:
    """Stack each named array along a new batch axis."""
    return {name: np.stack([arrays[name] for arrays in inputs]) for name in inputs[0]}
