"""A sparse network as a list of fused operations, traced from its torch module and stored as plan.json.

Every engine lowers this graph.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property

import numpy as np
from pydantic import ConfigDict, with_config

from pointserve.cloud import Array
from pointserve.sparse.builders import BitmapKernelMapBuilder, KernelMapBuilder, SortedKernelMapBuilder
from pointserve.sparse.grid_spec import POINT_FEATURE_COUNT, GridSpec


class Op(StrEnum):
    """The values are the spellings in plan.json, and must not change."""

    CONV = "product"  # the sum over k of source[table[k]] @ weight[k], plus a bias; a linear layer without a table
    AVERAGE_POOL = "pool"  # the mean over k of source[table[k]], weighted by `counts` if there are any
    GATHER = "take"  # source[table]; the identity without a table
    SCATTER_MEAN = "mean"  # for each voxel, the mean of the points that `table` assigns to it
    BATCH_NORM_RELU = "norm"  # a batch norm that cannot be folded into a convolution


# The key in plan.json of each field that is stored under another name. The keys must not change.
STORED_KEYS = {
    "grid_spec": "layout",
    "nodes": "steps",
    "feature_count": "features",
    "output_names": "results",
    "residual": "extra",
    "residual_indices": "extra_rows",
    "negative_slope": "slope",
}
_STORAGE_CONFIG = ConfigDict(alias_generator=lambda name: STORED_KEYS.get(name, name))


@with_config(_STORAGE_CONFIG)
@dataclass(frozen=True)
class Node:
    """Computes `leaky_relu(op(source) + residual[residual_indices], negative_slope)`.

    `source` and `residual` name earlier nodes or "features". `table`, `counts` and `residual_indices` name tables.
    """

    name: str  # for a convolution or a batch norm, also the prefix of its keys in the weights file
    op: Op
    source: str
    level: int  # of the output's rows
    width: int  # the number of output channels
    table: str | None = None
    counts: str | None = None
    residual: str | None = None
    residual_indices: str | None = None
    negative_slope: float = 1.0  # 0 is ReLU, 1 is no activation
    eps: float = 1e-5  # of its batch norms


@with_config(_STORAGE_CONFIG)
@dataclass(frozen=True)
class OperatorGraph:
    """A graph with a `grid_spec` starts with per-point linear layers and one scatter mean. The rest is per voxel."""

    grid_spec: GridSpec | None
    nodes: tuple[Node, ...]  # in execution order
    feature_count: int = POINT_FEATURE_COUNT
    output_names: tuple[str, ...] = ()  # empty means the last node

    @cached_property
    def kernel_map_builder(self) -> KernelMapBuilder:
        """The builder whose tables this graph reads. Only the bitmap builder stores a grid spec."""
        if self.grid_spec:
            return BitmapKernelMapBuilder(self.grid_spec)
        return SortedKernelMapBuilder(1 + max(node.level for node in self.nodes))

    @property
    def layout(self) -> GridSpec:
        """The grid spec of a graph that uses the bitmap builder."""
        assert self.grid_spec
        return self.grid_spec

    @cached_property
    def outputs(self) -> list[Node]:
        nodes_by_name = {node.name: node for node in self.nodes}
        return [nodes_by_name[name] for name in self.output_names] or [self.nodes[-1]]

    @property
    def output(self) -> Node:
        """The first output: the logits."""
        return self.outputs[0]

    @cached_property
    def table_names(self) -> list[str]:
        """The index tables that the nodes read."""
        return sorted(
            {name for node in self.nodes for name in (node.table, node.counts, node.residual_indices) if name}
        )

    @cached_property
    def _last_consumers(self) -> dict[str, str]:
        return {name: node.name for node in self.nodes for name in (node.source, node.residual) if name}

    def evaluate_nodes[T](self, features: T, evaluate_node: Callable[[Node, T, T | None], T]) -> list[T]:
        """Call `evaluate_node(node, source, residual)` in order and return the outputs. Frees each value early."""
        values = {"features": features}
        for node in self.nodes:
            values[node.name] = evaluate_node(
                node, values[node.source], values[node.residual] if node.residual else None
            )
            for name in {node.source, node.residual}:
                if name and self._last_consumers[name] == node.name and name not in self.output_names:
                    del values[name]
        return [values[node.name] for node in self.outputs]


def get_batch_norm_affine(prefix: str, eps: float, width: int, weights: Mapping[str, Array]) -> tuple[Array, Array]:
    """Return the scale and shift of the batch norm at `prefix`, or the identity if `weights` has none."""
    if f"{prefix}.weight" not in weights:
        return np.ones(width), np.zeros(width)
    scale = weights[f"{prefix}.weight"] / np.sqrt(weights[f"{prefix}.running_var"].astype(np.float64) + eps)
    return scale, weights[f"{prefix}.bias"] - weights[f"{prefix}.running_mean"] * scale


def compute_fold_factors(node: Node, weights: Mapping[str, Array]) -> tuple[Array, Array, Array]:
    """Return the input-channel scale, output-channel scale and bias that fold a convolution's batch norms into it."""
    weight = weights[f"{node.name}.weight"].astype(np.float64)
    input_scale, input_shift = get_batch_norm_affine(f"{node.name}.before", node.eps, weight.shape[1], weights)
    output_scale, output_shift = get_batch_norm_affine(f"{node.name}.after", node.eps, weight.shape[2], weights)
    bias = (input_shift @ weight[0] + weights.get(f"{node.name}.bias", 0)) * output_scale + output_shift
    return input_scale[:, None].astype(np.float32), output_scale.astype(np.float32), bias.astype(np.float32)


def fold_batch_norm(node: Node, weights: Mapping[str, Array]) -> tuple[Array, Array]:
    """Return a convolution's folded (kernel_volume, in, out) weight and bias, or a batch norm's scale and shift."""
    if node.op == Op.BATCH_NORM_RELU:
        scale, shift = get_batch_norm_affine(node.name, node.eps, node.width, weights)
        return scale.astype(np.float32), shift.astype(np.float32)
    input_scale, output_scale, bias = compute_fold_factors(node, weights)
    return weights[f"{node.name}.weight"] * input_scale * output_scale, bias
