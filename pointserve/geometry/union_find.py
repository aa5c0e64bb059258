"""Union-find for numba kernels. `parents` starts as `arange(node_count)`, and a root is its set's lowest node."""

import numpy as np

from pointserve.cloud import Array
from pointserve.runtime.jit import jit


@jit
def find_root(parents: Array, node: int) -> int:
    while parents[node] != node:
        parents[node] = parents[parents[node]]
        node = parents[node]
    return node


@jit
def join_sets(parents: Array, first: int, second: int) -> int:
    """Join the sets of the nodes `first` and `second`, and return their root."""
    first_root, second_root = find_root(parents, first), find_root(parents, second)
    parents[max(first_root, second_root)] = min(first_root, second_root)
    return min(first_root, second_root)


@jit
def compute_component_ids(parents: Array) -> tuple[Array, int]:
    """Return each node's set index, numbered in the order of the roots, and the number of sets."""
    component_ids, component_count = np.empty(len(parents), np.int32), 0
    for node in range(len(parents)):
        if parents[node] == node:
            component_ids[node] = component_count
            component_count += 1
        else:
            component_ids[node] = component_ids[parents[node]]
    return component_ids, component_count
