"""An object's displacement between two sightings, by translation-only ICP.

A centroid also moves when other parts of an object come into view, and would make parked cars move.
"""

import numpy as np

from pointserve.cloud import Array
from pointserve.runtime.jit import jit

MAX_POINT_COUNT = 256  # of a sighting; `_match_points` keeps an index in 8 bits
QUERY_COUNT = 48
ITERATION_COUNT = 6
MAX_RESIDUAL_M = 0.4  # a larger one counts as this much, since the other sighting may lack that part
RESIDUAL_FLOOR_M = 0.03


@jit
def estimate_displacement(earlier: Array, later: Array, guesses: Array, up: Array) -> tuple[Array, float]:
    """Return the displacement perpendicular to `up`, and its residual as a fraction of that of no displacement.

    `earlier` and `later` are (3, N) float64 points. ICP starts from each row of `guesses`, of which the first is zero.
    """
    is_later_smaller = _measure_spread(later) <= _measure_spread(earlier)  # a partial view fits into a fuller one
    source, target, sign = (later, earlier, -1.0) if is_later_smaller else (earlier, later, 1.0)
    query_count = min(source.shape[1], QUERY_COUNT)
    queries, targets = np.empty((3, query_count), np.float32), np.empty(target.shape, np.float32)
    for axis in range(3):  # relative to one point, for float32's precision
        for i in range(query_count):
            queries[axis, i] = source[axis, i * source.shape[1] // query_count] - target[axis, 0]
        for i in range(target.shape[1]):
            targets[axis, i] = target[axis, i] - target[axis, 0]
    best_shift, best_residual, static_residual = np.zeros(3), np.inf, 0.0
    shift, step = np.zeros(3), np.zeros(3)
    for guess in range(len(guesses)):
        for axis in range(3):
            shift[axis], step[axis] = 0.0, sign * guesses[guess, axis]
        for iteration in range(ITERATION_COUNT):
            height = step[0] * up[0] + step[1] * up[1] + step[2] * up[2]
            for axis in range(3):
                shift[axis] += step[axis] - height * up[axis]
            residual = _match_points(queries, targets, shift, step)
            if guess == iteration == 0:
                static_residual = residual
            if residual < best_residual:
                best_residual = residual
                for axis in range(3):
                    best_shift[axis] = sign * shift[axis]
            if step[0] ** 2 + step[1] ** 2 + step[2] ** 2 < 1e-4:
                break
    return best_shift, (best_residual + RESIDUAL_FLOOR_M) / (static_residual + RESIDUAL_FLOOR_M)


@jit
def _measure_spread(points: Array) -> float:
    variance = 0.0
    for axis in range(3):
        total = squared_total = 0.0
        for value in points[axis]:
            total, squared_total = total + value - points[axis, 0], squared_total + (value - points[axis, 0]) ** 2
        variance += squared_total / points.shape[1] - (total / points.shape[1]) ** 2
    return variance


@jit
def _match_points(queries: Array, targets: Array, shift: Array, step: Array) -> float:
    """Return the mean truncated distance of the shifted `queries` to `targets`, and set `step` to ICP's next one."""
    # A non-negative float orders like its bits. With the index in the lowest 8, an integer minimum is a SIMD argmin.
    squared_distances = np.empty(targets.shape[1], np.float32)
    bits = squared_distances.view(np.int32)
    residual = total_weight = step_x = step_y = step_z = 0.0
    for i in range(queries.shape[1]):
        x, y = np.float32(queries[0, i] + shift[0]), np.float32(queries[1, i] + shift[1])
        z = np.float32(queries[2, i] + shift[2])
        for j in range(targets.shape[1]):
            dx, dy, dz = targets[0, j] - x, targets[1, j] - y, targets[2, j] - z
            squared_distances[j] = dx * dx + dy * dy + dz * dz
        min_bits = 2**31 - 1
        for j in range(len(bits)):
            min_bits = min(min_bits, bits[j] & -256 | j)
        nearest = min_bits & 255
        weight = 1 / (1 + squared_distances[nearest] / MAX_RESIDUAL_M**2)
        step_x, step_y = step_x + weight * (targets[0, nearest] - x), step_y + weight * (targets[1, nearest] - y)
        step_z, total_weight = step_z + weight * (targets[2, nearest] - z), total_weight + weight
        residual += min(np.sqrt(squared_distances[nearest]), MAX_RESIDUAL_M)
    step[0], step[1], step[2] = step_x / total_weight, step_y / total_weight, step_z / total_weight
    return float(residual / queries.shape[1])
