"""A weighted region adjacency graph, with contraction and minimum cut."""

from typing import NamedTuple

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from pointserve.cloud import Array
from pointserve.geometry.voxel_grid import compute_group_means, group_indices
from pointserve.runtime.jit import jit


class RegionGraph(NamedTuple):
    sizes: Array  # per node
    features: Array  # (nodes, channels)
    first: Array  # each undirected edge joins the nodes `first` and `second`
    second: Array
    weights: Array  # per edge

    def compute_group_means(self, group_ids: Array, count: int) -> tuple[Array, Array]:
        """Return each group's total size and size-weighted mean features."""
        sums = compute_group_means(np.column_stack([self.features * self.sizes[:, None], self.sizes]), group_ids, count)
        return np.bincount(group_ids, self.sizes, count).astype(np.float32), sums[:, :-1] / np.maximum(
            sums[:, -1:], 1e-20
        )

    def contract_groups(self, group_ids: Array) -> "RegionGraph":
        """Return the graph with one node per group, and one edge per pair of adjacent groups."""
        count, a, b = int(group_ids.max()) + 1, group_ids.take(self.first), group_ids.take(self.second)
        crossing_edges = np.flatnonzero(a != b)
        a, b = a.take(crossing_edges), b.take(crossing_edges)
        endpoints = np.minimum(a, b), np.maximum(a, b)
        edges = coo_array((self.weights.take(crossing_edges), endpoints), (count, count)).tocsr().tocoo()
        return RegionGraph(*self.compute_group_means(group_ids, count), edges.row, edges.col, edges.data)

    def find_components(self, selected_edges: Array) -> Array:
        """Return each node's connected component over `selected_edges`, a mask or indices."""
        first, second, count = self.first[selected_edges], self.second[selected_edges], len(self.sizes)
        adjacency = coo_array((np.ones(len(first)), (first, second)), (count, count))
        component_ids: Array = connected_components(adjacency, directed=False)[1]
        return component_ids

    def count_min_cost_endpoints(self, costs: Array) -> Array:
        """Count, for each edge, the endpoints whose lowest-cost edge it is: 0, 1 or 2."""
        best_edges = _find_min_cost_edges(self.first, self.second, costs.astype(np.float32), len(self.sizes))
        return np.bincount(best_edges[best_edges >= 0], minlength=len(costs))

    def compute_squared_differences(self) -> Array:
        """Return the squared feature distance across each edge."""
        squared_distances = np.empty(len(self.first), np.float32)
        _fill_squared_differences(
            np.ascontiguousarray(self.features, np.float32), self.first, self.second, squared_distances
        )
        return squared_distances


def solve_minimum_cut(gains: Array, first: Array, second: Array, weights: Array) -> Array:
    """Return the node mask that maximizes the sum of `gains` minus the weight of the cut edges."""
    tails = np.column_stack([first, second]).ravel().astype(np.int32)  # arc a's reverse is a ^ 1
    arcs, starts = group_indices(tails, len(gains))
    return _run_push_relabel(gains.astype(float), tails, weights.astype(float).repeat(2), arcs, starts)


@jit
def _fill_squared_differences(features: Array, first: Array, second: Array, out: Array) -> None:
    for edge in range(len(out)):
        total = np.float32(0)
        for channel in range(features.shape[1]):
            difference = features[first[edge], channel] - features[second[edge], channel]
            total += difference * difference
        out[edge] = total


@jit
def _find_min_cost_edges(first: Array, second: Array, costs: Array, node_count: int) -> Array:
    best_edges, min_costs = np.full(node_count, -1, np.int32), np.full(node_count, np.inf, np.float32)
    for edge in range(len(costs)):
        for node in (first[edge], second[edge]):
            if costs[edge] < min_costs[node]:
                best_edges[node], min_costs[node] = edge, costs[edge]
    return best_edges


@jit
def _run_push_relabel(excess: Array, tails: Array, capacities: Array, arcs: Array, starts: Array) -> Array:
    """Alternate global relabelling with pushes from the farthest nodes. Returns the nodes that reach no deficit."""
    node_count = len(excess)
    heights, queue = np.empty(node_count, np.int32), np.empty(node_count, np.int32)
    while True:
        queue_end = 0
        for node in range(node_count):
            heights[node] = 0 if excess[node] < 0 else node_count
            if excess[node] < 0:
                queue[queue_end], queue_end = node, queue_end + 1
        queue_start, has_pushed = 0, False
        while queue_start < queue_end:
            node, queue_start = queue[queue_start], queue_start + 1
            for k in range(starts[node], starts[node + 1]):
                reverse_arc = arcs[k] ^ 1
                if heights[tails[reverse_arc]] == node_count and capacities[reverse_arc] > 0:
                    heights[tails[reverse_arc]], queue[queue_end], queue_end = (
                        heights[node] + 1,
                        tails[reverse_arc],
                        queue_end + 1,
                    )
        for position in range(queue_end - 1, -1, -1):
            node = queue[position]
            for k in range(starts[node], starts[node + 1] if excess[node] > 0 else 0):
                arc = arcs[k]
                amount, head = min(excess[node], capacities[arc]), tails[arc ^ 1]
                if amount > 0 and heights[head] < heights[node]:
                    excess[node], excess[head] = excess[node] - amount, excess[head] + amount
                    capacities[arc], capacities[arc ^ 1], has_pushed = (
                        capacities[arc] - amount,
                        capacities[arc ^ 1] + amount,
                        True,
                    )
        if not has_pushed:
            is_source_side: Array = heights == node_count
            return is_source_side
