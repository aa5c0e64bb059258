"""Traces a torch module into an operator graph."""

import inspect
import itertools
import operator
from collections.abc import Container
from typing import Any

from torch import fx, nn

from pointserve.nn.layers import BatchNormReLU, SparseConv, average_pool, gather_rows, scatter_mean
from pointserve.sparse.grid_spec import POINT_FEATURE_COUNT, POINT_LEVEL, GridSpec, get_table_level
from pointserve.sparse.operator_graph import Node, Op, OperatorGraph

# Each layer's op, and the `Node` field that each of its parameters sets, by position.
# No identifier in `layers` reaches plan.json, so all of them can be renamed.
_OPERATIONS: dict[Any, tuple[Op, tuple[str, ...]]] = {
    SparseConv: (Op.CONV, ("source", "table", "residual", "residual_indices")),
    BatchNormReLU: (Op.BATCH_NORM_RELU, ("source",)),
    average_pool: (Op.AVERAGE_POOL, ("source", "table", "counts", "residual")),
    gather_rows: (Op.GATHER, ("source", "table", "residual", "residual_indices", "negative_slope")),
    scatter_mean: (Op.SCATTER_MEAN, ("source", "table")),
}


class _Tracer(fx.Tracer):
    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        return isinstance(m, SparseConv | BatchNormReLU)


def trace_network(
    network: nn.Module,
    grid_spec: GridSpec | None,
    root_module: nn.Module | None = None,
    feature_count: int = POINT_FEATURE_COUNT,
) -> OperatorGraph:
    """Trace `network`, which maps index tables to tensors using only the operations in `layers`.

    A layer's node is named by its path in `root_module` (by default `network`), which is the prefix of its weight keys.
    """
    fx_graph = _Tracer(autowrap_functions=(scatter_mean, average_pool, gather_rows)).trace(network)
    layer_paths = {layer: path for path, layer in (root_module or network).named_modules()}
    names: dict[fx.Node, str] = {}
    shapes = {"features": (POINT_LEVEL if grid_spec else 0, feature_count)}  # (level, width) by name
    nodes = []
    for fx_node in fx_graph.nodes:
        if fx_node.target is operator.getitem:
            names[fx_node] = fx_node.args[1]
        elif fx_node.op in ("call_module", "call_function"):
            layer: Any = network.get_submodule(fx_node.target) if fx_node.op == "call_module" else None
            if layer:
                op, field_names = _OPERATIONS[SparseConv if isinstance(layer, SparseConv) else BatchNormReLU]
            else:
                op, field_names = _OPERATIONS[fx_node.target]
            call = inspect.signature(layer.forward if layer else fx_node.target).bind(*fx_node.args, **fx_node.kwargs)
            call.apply_defaults()
            fields: dict[str, Any] = {
                field: names.get(value, value) for field, value in zip(field_names, call.args, strict=True)
            }
            level, width = shapes[fields["source"]]
            if layer:
                name, width = layer_paths[layer], layer.weight.shape[-1]
                fields |= {"negative_slope": layer.negative_slope, "eps": layer.eps}
            else:
                name = _make_unique_name(op.value, {*shapes, *layer_paths.values()})
            if table := fields.get("table"):
                level = int(table.removeprefix("voxel_")) if op == Op.SCATTER_MEAN else get_table_level(table)
            nodes.append(Node(name=name, op=op, level=level, width=width, **fields))
            names[fx_node], shapes[name] = name, (level, width)
    outputs: Any = fx_graph.output_node().args[0]
    output_names = tuple(map(names.__getitem__, outputs)) if type(outputs) is tuple else ()
    return OperatorGraph(grid_spec, tuple(nodes), feature_count, output_names)


def _make_unique_name(prefix: str, used_names: Container[str]) -> str:
    """Return the first of `prefix`, `prefix_1`, `prefix_2`, ... that is not in `used_names`."""
    candidates = (f"{prefix}_{i}" if i else prefix for i in itertools.count())
    return next(name for name in candidates if name not in used_names)
