"""Point samplers and nearest neighbours. Searches are brute force, which beats a tree on a few thousand points."""

import numba
import numpy as np

from pointserve.cloud import Array
from pointserve.runtime.jit import jit, jit_with_signatures, make_strided_array_type, popcount
from pointserve.runtime.simd import LANES, compare_less_equal, compute_minimum, load_vector, store_vector

RANDOM_SAMPLE_SIZE = 1024
# A fixed stride would alias with a sensor's beams.
_RANDOM_FRACTIONS = np.random.default_rng(0).random(RANDOM_SAMPLE_SIZE)
_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


def sample_random_indices(point_count: int, sample_size: int = RANDOM_SAMPLE_SIZE) -> Array:
    """Return `sample_size` pseudo-random indices, which may repeat. The cost does not depend on `point_count`."""
    return (_RANDOM_FRACTIONS[:sample_size] * point_count).astype(np.intp)


def sample_indices_by_hash(xyz: Array, sample_size: int) -> Array:
    """Return the indices of the `sample_size` points with the smallest hashes, in hash order.

    The sampled points and their order do not depend on the order of `xyz`.
    """
    keys, bits_dtype = np.ones(len(xyz), np.uint64), np.dtype(f"u{xyz.itemsize}")
    for column in xyz.T:
        keys += column.view(bits_dtype)
        keys ^= keys >> np.uint64(31)
        keys *= _HASH_MULTIPLIER
    indices = np.argpartition(keys, sample_size)[:sample_size] if len(keys) > sample_size else np.arange(len(keys))
    return indices[keys[indices].argsort()]


def sample_points_by_hash(xyz: Array, sample_size: int) -> Array:
    """Return about `sample_size` finite points other than (0, 0, 0) as float64, by a threshold on their hashes.

    The set does not depend on the order of `xyz`. It takes one pass, and no memory for each input point.
    """
    for stride in (len(xyz) // sample_size + 1, len(xyz) // (16 * sample_size) + 1):  # retry if most were invalid
        sample = np.empty((min(len(xyz), 32 * sample_size), 3))
        sample = sample[: _select_by_hash(xyz, 2**32 // stride, sample)]
        if len(sample) > sample_size // 4:
            break
    return sample


def sample_farthest_points(
    xyz: Array, sample_count: int, first_index: int = 0, excluded_mask: Array | None = None
) -> Array:
    """Return `sample_count` indices by farthest-point sampling. Ties go to the lowest index.

    Points in `excluded_mask` are never selected.
    """
    squared_distances, indices = np.full(len(xyz), np.inf, np.float32), np.empty(sample_count, np.int32)
    if excluded_mask is not None:
        squared_distances[excluded_mask] = -1
    _sample_farthest(_to_columns(xyz), first_index, squared_distances, indices)
    return indices


def find_nearest_neighbours(queries: Array, xyz: Array, neighbour_count: int) -> tuple[Array, Array]:
    """Return the indices and squared distances of each query's `neighbour_count` nearest points, nearest first."""
    indices = np.zeros((len(queries), neighbour_count), np.int32)
    squared_distances = np.full(indices.shape, np.inf, np.float32)
    _find_nearest(np.ascontiguousarray(queries, np.float32), _to_columns(xyz), indices, squared_distances)
    return indices, squared_distances


def compute_idw_weights(queries: Array, xyz: Array) -> tuple[Array, Array]:
    """Return the indices of each query's three nearest points, and their normalized inverse squared distances."""
    indices, squared_distances = find_nearest_neighbours(queries, xyz, 3)
    return indices, convert_to_idw_weights(squared_distances)


def convert_to_idw_weights(squared_distances: Array) -> Array:
    weights: Array = 1 / (squared_distances + np.float32(1e-8))
    weights /= weights.sum(axis=1, keepdims=True)
    return weights


def _to_columns(xyz: Array) -> Array:
    return np.ascontiguousarray(xyz.T, np.float32)


@jit
def _compute_squared_norm(x: float, y: float, z: float) -> float:
    return x * x + y * y + z * z


@jit
def _sample_farthest(columns: Array, index: int, squared_distances: Array, indices: Array) -> None:
    x, y, z = columns[0], columns[1], columns[2]
    # Non-negative floats sort as their bit patterns do. Integer min and max vectorize, and need no masked store.
    distance_bits = squared_distances.view(np.int32)
    for step in range(len(indices)):
        indices[step] = index
        a, b, c, max_bits = x[index], y[index], z[index], np.int32(-1)
        for i in range(len(x)):
            distance_bits[i] = bits = min(
                distance_bits[i], np.float32(_compute_squared_norm(x[i] - a, y[i] - b, z[i] - c)).view(np.int32)
            )
            max_bits = max(max_bits, bits)
        next_index = np.int32(len(x) if max_bits >= 0 else 0)
        for i in range(len(x)):
            next_index = min(next_index, np.int32(i if distance_bits[i] == max_bits else len(x)))
        index = int(next_index)


@jit
def _find_nearest(queries: Array, columns: Array, indices: Array, squared_distances: Array) -> None:
    """Fill `indices` and `squared_distances`.

    The points are interleaved over SIMD lanes. The k-th smallest of the lanes' minima bounds the k-th nearest distance,
    so only the few points within that bound are sorted.
    """
    x, y, z, neighbour_count = columns[0], columns[1], columns[2], indices.shape[1]
    lane_count = (neighbour_count + LANES - 1) // LANES * LANES
    row = np.full((len(x) + lane_count - 1) // lane_count * lane_count, np.inf, np.float32)
    lane_minima, distance_bits = np.empty(lane_count, np.float32), row.view(np.int32)
    candidates, sorted_indices = np.empty(len(x) + 1, np.int64), np.empty(len(x), np.int64)
    for q in range(len(queries)):
        a, b, c = queries[q, 0], queries[q, 1], queries[q, 2]
        for i in range(len(x)):
            row[i] = _compute_squared_norm(x[i] - a, y[i] - b, z[i] - c)
        lane_minima[:] = np.inf
        for start in range(0, len(row), lane_count):
            for lane in range(0, lane_count, LANES):
                store_vector(
                    lane_minima, lane, compute_minimum(load_vector(lane_minima, lane), load_vector(row, start + lane))
                )
        bound = np.float32(np.inf)
        for i in range(lane_count):
            bounded_count = 0
            for j in range(lane_count):
                bounded_count += lane_minima[j] <= lane_minima[i]
            bound = min(bound, lane_minima[i] if bounded_count >= neighbour_count else bound)
        candidate_count = 0
        for start in range(0, len(row), LANES):
            mask = compare_less_equal(load_vector(row, start), bound)
            while mask:
                i = start + popcount(np.uint64((mask & -mask) - 1))
                candidates[candidate_count], mask = np.int64(distance_bits[i]) << 32 | i, mask & (mask - 1)
                candidate_count += i < len(x)
        for i in range(candidate_count):
            rank = 0
            for j in range(candidate_count):
                rank += candidates[j] < candidates[i]
            sorted_indices[rank] = candidates[i] & 0xFFFFFFFF
        for rank in range(min(candidate_count, neighbour_count)):
            indices[q, rank], squared_distances[q, rank] = sorted_indices[rank], row[sorted_indices[rank]]


@jit_with_signatures(
    *(
        (make_strided_array_type(dtype, 2), numba.int64, numba.float64[:, ::1])
        for dtype in (numba.float32, numba.float64)
    )
)
def _select_by_hash(xyz: Array, threshold: int, sample: Array) -> int:
    count = 0
    for index in range(len(xyz)):
        x, y, z = float(xyz[index, 0]), float(xyz[index, 1]), float(xyz[index, 2])
        key = np.float64(x + np.e * y + np.pi * z).view(np.uint64) * _HASH_MULTIPLIER
        is_selected = np.int64(key >> np.uint64(32)) < threshold
        if is_selected and count < len(sample) and 0 < abs(x) + abs(y) + abs(z) < 1e15:
            sample[count, 0], sample[count, 1], sample[count, 2] = x, y, z
            count += 1
    return count
