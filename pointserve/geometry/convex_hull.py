"""The convex hull of points in a plane, by Quickhull."""

import numpy as np

from pointserve.cloud import Array
from pointserve.runtime.jit import jit


def compute_convex_hull(xy: Array) -> Array:
    """Return the (H, 2) float64 hull vertices of the finite, non-empty `xy`, anticlockwise from the leftmost.

    Collinear points give two vertices, and coincident points one. The result does not depend on the point order.
    """
    x, y = np.array(xy.T, float, order="C")
    vertices = np.empty((len(x), 2))
    return vertices[: _run_quickhull(x, y, np.empty((len(x) + 1, 5)), vertices)]


@jit
def _run_quickhull(x: Array, y: Array, stack: Array, vertices: Array) -> int:
    """Fill `vertices` and return their count. Permutes `x` and `y`.

    A row of `stack` is an edge's two endpoints, and the length of the prefix of points that may lie outside it.
    """
    first = last = (x[0], y[0])
    for i in range(len(x)):
        first = (x[i], y[i]) if (x[i], y[i]) < first else first
        last = (x[i], y[i]) if (x[i], y[i]) > last else last
    depth, vertex_count = _push_edge(stack, 0, last, first, len(x)), 0
    if first != last:
        depth = _push_edge(stack, depth, first, last, len(x))
    while depth and vertex_count < len(vertices):
        depth -= 1
        start, end = (stack[depth, 0], stack[depth, 1]), (stack[depth, 2], stack[depth, 3])
        dx, dy = end[0] - start[0], end[1] - start[1]
        outside_count, farthest, max_distance = 0, start, 0.0
        for i in range(int(stack[depth, 4])):
            point = (x[i], y[i])
            distance = dy * (point[0] - start[0]) - dx * (point[1] - start[1])
            if distance > 0:
                if distance > max_distance or (distance == max_distance and point < farthest):
                    farthest, max_distance = point, distance
                x[i], y[i] = x[outside_count], y[outside_count]
                x[outside_count], y[outside_count] = point
                outside_count += 1
        if outside_count and depth + 2 <= len(stack):
            depth = _push_edge(stack, depth, farthest, end, outside_count)
            depth = _push_edge(stack, depth, start, farthest, outside_count)
        else:
            vertices[vertex_count, 0], vertices[vertex_count, 1] = start
            vertex_count += 1
    return vertex_count


@jit
def _push_edge(stack: Array, depth: int, start: tuple[float, float], end: tuple[float, float], count: int) -> int:
    stack[depth, 0], stack[depth, 1] = start
    stack[depth, 2], stack[depth, 3] = end
    stack[depth, 4] = count
    return depth + 1
