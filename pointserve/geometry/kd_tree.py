"""A k-d tree for queries from many threads. SciPy's allocates for each query, so its threads contend for malloc."""

from typing import NamedTuple

import numpy as np

from pointserve.cloud import Array
from pointserve.runtime.jit import jit

LEAF_SIZE = 24
MAX_DEPTH = 1024  # a split halves one side of a box, and float32 allows under 300 halvings of each


class KdTree(NamedTuple):
    points: Array  # (N, 3) float32, ordered so that each node's are consecutive
    indices: Array  # of `points` in the input
    nodes: Array  # rows of (start, end, first child or 0); the second child follows the first
    boxes: Array  # rows of a node's minimum and maximum x, y and z

    @classmethod
    def from_points(cls, xyz: Array) -> "KdTree":
        """`xyz` must be finite and non-empty."""
        points, indices = np.array(xyz, np.float32, order="C"), np.arange(len(xyz), dtype=np.int32)
        tree = cls(points, indices, np.empty((2 * len(xyz), 3), np.int32), np.empty((2 * len(xyz), 6), np.float32))
        _build_nodes(*tree)
        return tree

    def find_neighbours(self, queries: Array, neighbour_count: int) -> tuple[Array, Array]:
        """Return the indices and distances of each query's `neighbour_count` nearest points, nearest first."""
        indices = np.zeros((len(queries), neighbour_count), np.int32)
        squared_distances = np.full(indices.shape, np.inf)
        _search_nodes(*self, np.array(queries, float, order="C"), indices, squared_distances)
        return indices, np.sqrt(squared_distances).astype(np.float32)


@jit
def _build_nodes(points: Array, indices: Array, nodes: Array, boxes: Array) -> None:
    """Split each node at the midpoint of its box's longest side, breadth first."""
    node, node_count = 0, 1
    nodes[0, 0], nodes[0, 1] = 0, len(points)
    while node < node_count:
        start, end, split_axis, max_side = nodes[node, 0], nodes[node, 1], 0, 0.0
        for axis in range(3):
            low = high = points[start, axis]
            for i in range(start, end):
                low, high = min(low, points[i, axis]), max(high, points[i, axis])
            boxes[node, axis], boxes[node, 3 + axis] = low, high
            if high - low > max_side:
                split_axis, max_side = axis, high - low
        middle, threshold = start, 0.5 * boxes[node, split_axis] + 0.5 * boxes[node, 3 + split_axis]
        for i in range(start, end if end - start > LEAF_SIZE else start):
            is_below = points[i, split_axis] < threshold
            target = middle if is_below else i
            for axis in range(3):
                points[i, axis], points[target, axis] = points[target, axis], points[i, axis]
            indices[i], indices[target] = indices[target], indices[i]
            middle += is_below
        nodes[node, 2] = 0
        if start < middle < end:
            nodes[node, 2] = node_count
            nodes[node_count, 0], nodes[node_count, 1] = start, middle
            nodes[node_count + 1, 0], nodes[node_count + 1, 1] = middle, end
            node_count += 2
        node += 1


@jit
def _search_nodes(
    points: Array, point_indices: Array, nodes: Array, boxes: Array, queries: Array, indices: Array, distances: Array
) -> None:
    """Search depth first, the nearer child first. `distances` are squared, and start infinite."""
    stack, stack_gaps, last = np.empty(MAX_DEPTH, np.int32), np.empty(MAX_DEPTH), indices.shape[1] - 1
    for q in range(len(queries)):
        x, y, z = queries[q, 0], queries[q, 1], queries[q, 2]
        stack[0], stack_gaps[0], depth = 0, 0.0, 1
        while depth:
            depth -= 1
            node = stack[depth]
            if stack_gaps[depth] >= distances[q, last]:
                continue
            child = nodes[node, 2]
            if child:
                first_gap = second_gap = 0.0
                for axis in range(3):
                    value = queries[q, axis]
                    first_gap += max(boxes[child, axis] - value, value - boxes[child, 3 + axis], 0.0) ** 2
                    second_gap += max(boxes[child + 1, axis] - value, value - boxes[child + 1, 3 + axis], 0.0) ** 2
                is_second_nearer = second_gap < first_gap
                stack[depth], stack_gaps[depth] = child + 1 - is_second_nearer, max(first_gap, second_gap)
                stack[depth + 1], stack_gaps[depth + 1] = child + is_second_nearer, min(first_gap, second_gap)
                depth += 2
                continue
            for i in range(nodes[node, 0], nodes[node, 1]):
                distance = (points[i, 0] - x) ** 2 + (points[i, 1] - y) ** 2 + (points[i, 2] - z) ** 2
                if distance < distances[q, last]:
                    rank = last
                    while rank and distances[q, rank - 1] > distance:
                        distances[q, rank], indices[q, rank] = distances[q, rank - 1], indices[q, rank - 1]
                        rank -= 1
                    distances[q, rank], indices[q, rank] = distance, point_indices[i]
