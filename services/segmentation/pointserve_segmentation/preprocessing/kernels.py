"""Numba kernels that loop over every point of a scan.

`transform` is 3×4. So that each kernel compiles once, `ScanArrays` holds float32 coordinates, float64 coordinates and
intensity, with an empty array for whichever the cloud lacks.
"""

import numpy as np
from numba import types

from pointserve.cloud import Array, Cloud
from pointserve.runtime.jit import jit, jit_with_signatures, make_strided_array_type

GROUND_RADIUS_M = 16  # of the grid of 1 m cells to which the ground plane is fitted
STATISTICS_RADIUS_M = 60.0  # more distant points affect no estimate
QUANTIZATION_STEPS_PER_M = 16  # coordinates are quantized, so that the sums for the mean and variance are exact
BLOCK_SIZE = 1000  # points
INVALID_INDEX = -1
NEAR_RADIUS_M = 12.0  # a vehicle's sensor has about half of its returns within this
ROOF_RADIUS_M = 1.5  # horizontal; an ego vehicle that is visible at all has returns within this
_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)

ScanArrays = tuple[Array, Array, Array]
_SCAN_TYPE = types.Tuple(
    (
        make_strided_array_type(types.float32, 2),
        make_strided_array_type(types.float64, 2),
        make_strided_array_type(types.float32, 1),
    )
)
_TRANSFORM_TYPE, _MATRIX_TYPE = types.float64[:, ::1], types.float32[:, ::1]
_EMPTY_XYZ32, _EMPTY_XYZ64, _EMPTY_INTENSITY = np.empty((0, 3), np.float32), np.empty((0, 3)), np.empty(0, np.float32)


def to_scan_arrays(cloud: Cloud, rows: slice = slice(None)) -> ScanArrays:
    xyz, intensity = cloud.xyz[rows], _EMPTY_INTENSITY if cloud.intensity is None else cloud.intensity[rows]
    return (xyz, _EMPTY_XYZ64, intensity) if xyz.dtype == np.float32 else (_EMPTY_XYZ32, xyz, intensity)


@jit
def _transform_block(scan: ScanArrays, transform: Array, start: int, raw: Array, block: Array) -> int:
    """Transform up to `BLOCK_SIZE` points from index `start`, and return their number.

    `raw` (3, BLOCK_SIZE) receives the input coordinates, and `block` (4, BLOCK_SIZE) the transformed ones and the
    intensity. A point that is not finite, or is (0, 0, 0), gets NaN. This layout lets the compiler vectorize the loops,
    whatever the input's strides.
    """
    xyz32, xyz64, intensity = scan
    count = min(BLOCK_SIZE, len(xyz32) + len(xyz64) - start)
    for i in range(count if len(xyz32) else 0):
        offset = np.uint64(start + i)
        raw[0, i], raw[1, i], raw[2, i] = xyz32[offset, 0], xyz32[offset, 1], xyz32[offset, 2]
    for i in range(count if len(xyz64) else 0):
        offset = np.uint64(start + i)
        raw[0, i], raw[1, i], raw[2, i] = xyz64[offset, 0], xyz64[offset, 1], xyz64[offset, 2]
    for i in range(count):
        block[3, i] = intensity[np.uint64(start + i)] if len(intensity) else np.nan
    for axis in range(3):
        a, b, c, translation = transform[axis, 0], transform[axis, 1], transform[axis, 2], transform[axis, 3]
        for i in range(count):
            x, y, z = raw[0, i], raw[1, i], raw[2, i]
            l1_norm = abs(x) + abs(y) + abs(z)
            block[axis, i] = a * x + b * y + c * z + translation if (l1_norm > 0) & (l1_norm < np.inf) else np.nan
    return count


@jit_with_signatures((_SCAN_TYPE, _TRANSFORM_TYPE, _MATRIX_TYPE))
def accumulate_statistics(scan: ScanArrays, transform: Array, lowest: Array) -> tuple[Array, Array, float]:
    """Update `lowest` (cells + 1, 3) with each ground cell's lowest point; its last row is scratch.

    Returns, for the points within `STATISTICS_RADIUS_M`: the count, sum and sum of squares per axis (3, 3); the number
    of intensities that are finite, differ from the first, are negative, exceed 1.5 and exceed 256; and the first finite
    intensity. Every sum is exact, so it does not depend on the point order.
    """
    raw, block = np.empty((3, BLOCK_SIZE)), np.empty((4, BLOCK_SIZE), np.float32)
    is_near, cells = np.empty(BLOCK_SIZE, np.int32), np.empty(BLOCK_SIZE, np.int32)
    moments, intensity_counts, first_intensity = np.zeros((3, 3)), np.zeros(5), np.float32(np.nan)
    point_count = 0
    for start in range(0, len(scan[0]) + len(scan[1]), BLOCK_SIZE):
        count = _transform_block(scan, transform, start, raw, block)
        for i in range(count):
            x, y, z = block[0, i], block[1, i], block[2, i]
            is_near[i] = x * x + y * y + z * z < np.float32(STATISTICS_RADIUS_M**2)
            on_grid = is_near[i] & (x * x + y * y < np.float32((GROUND_RADIUS_M - 1e-3) ** 2))
            cell = np.int32(x + np.float32(GROUND_RADIUS_M)) * 2 * GROUND_RADIUS_M + np.int32(
                y + np.float32(GROUND_RADIUS_M)
            )
            cells[i] = cell if on_grid else -1
            point_count += is_near[i]
        lowest[-1, 2] = -np.inf
        for i in range(count):
            cell, z = cells[i], block[2, i]
            if z <= lowest[cell, 2] and (z, block[0, i], block[1, i]) < (
                lowest[cell, 2],
                lowest[cell, 0],
                lowest[cell, 1],
            ):
                lowest[cell, 0], lowest[cell, 1], lowest[cell, 2] = block[0, i], block[1, i], z
        for axis in range(3):
            total = squares = 0
            for i in range(count):
                quantized = np.int32(
                    block[axis, i] * np.float32(QUANTIZATION_STEPS_PER_M) if is_near[i] else np.float32(0)
                )
                total, squares = total + int(quantized), squares + int(np.int32(quantized * quantized))
            moments[1, axis] += total / QUANTIZATION_STEPS_PER_M
            moments[2, axis] += squares / QUANTIZATION_STEPS_PER_M**2
        for i in range(count if len(scan[2]) and np.isnan(first_intensity) else 0):
            first_intensity = block[3, i] if is_near[i] and np.isfinite(block[3, i]) else first_intensity
        finite_count = differing_count = negative_count = above_one_count = above_byte_count = 0
        for i in range(count):
            intensity = block[3, i]
            is_counted = is_near[i] & (abs(intensity) < np.float32(np.inf))
            finite_count += is_counted
            differing_count += is_counted & (intensity != first_intensity)
            negative_count += is_counted & (intensity < 0)
            above_one_count += is_counted & (intensity > 1.5)
            above_byte_count += is_counted & (intensity > 256)
        for k, block_count in enumerate(
            (finite_count, differing_count, negative_count, above_one_count, above_byte_count)
        ):
            intensity_counts[k] += block_count
    moments[0] = point_count
    return moments, intensity_counts, float(first_intensity)


@jit_with_signatures((_SCAN_TYPE, _TRANSFORM_TYPE, types.float64, types.float64))
def sample_indices_in_radius(scan: ScanArrays, transform: Array, radius: float, fraction: float) -> Array:
    """Return the indices of `fraction` of the valid points within `radius`, selected by a coordinate hash."""
    raw, block = np.empty((3, BLOCK_SIZE)), np.empty((4, BLOCK_SIZE), np.float32)
    bits, indices, index_count = raw.view(np.uint64), np.empty(len(scan[0]) + len(scan[1]), np.int32), 0
    threshold = np.uint64(min(fraction, 1.0) * 2.0**32)
    for start in range(0, len(indices), BLOCK_SIZE):
        for i in range(_transform_block(scan, transform, start, raw, block)):
            key = np.uint64(1)
            for axis in range(3):
                key += bits[axis, i]
                key = (key ^ key >> np.uint64(31)) * _HASH_MULTIPLIER
            x, y, z = block[0, i], block[1, i], block[2, i]
            if key >> np.uint64(32) < threshold and x * x + y * y + z * z <= radius * radius:
                indices[index_count], index_count = start + i, index_count + 1
    return indices[:index_count].copy()


@jit_with_signatures((_MATRIX_TYPE, types.float64[::1], types.float64[::1]))
def find_indices_in_bounds(points: Array, low: Array, high: Array) -> Array:
    """Return the indices of the points with `low` <= (x, y, z) < `high`."""
    x0, y0, z0, x1, y1, z1 = low[0], low[1], low[2], high[0], high[1], high[2]
    indices, index_count = np.empty(len(points), np.int32), 0
    for i in range(len(points)):
        x, y, z = points[i, 0], points[i, 1], points[i, 2]
        if (x0 <= x) & (x < x1) & (y0 <= y) & (y < y1) & (z0 <= z) & (z < z1):
            indices[index_count], index_count = i, index_count + 1
    return indices[:index_count].copy()


@jit_with_signatures(
    (
        _SCAN_TYPE,
        _TRANSFORM_TYPE,
        types.float64,
        types.float64,
        _MATRIX_TYPE,
        types.float64[::1],
        _MATRIX_TYPE,
        types.int32[::1],
    )
)
def partition_by_bounds(
    scan: ScanArrays,
    transform: Array,
    intensity_scale: float,
    max_intensity: float,
    bounds: Array,
    exclusion_sphere: Array,
    points: Array,
    inverse_indices: Array,
) -> tuple[int, int, int, int, int]:
    """Fill `points` from the front with those strictly inside `bounds`, and from the back with the other valid ones.

    `inverse_indices` receives each input point's index in `points`, or `INVALID_INDEX` if it is invalid or inside
    `exclusion_sphere` (the sensor's x, y and z, and a radius). Returns the five counts of `CroppedScan`.
    """
    raw, block, is_inside = (
        np.empty((3, BLOCK_SIZE)),
        np.empty((4, BLOCK_SIZE), np.float32),
        np.empty(BLOCK_SIZE, np.int32),
    )
    x0, y0, z0, x1, y1, z1 = bounds[0, 0], bounds[0, 1], bounds[0, 2], bounds[1, 0], bounds[1, 1], bounds[1, 2]
    gain, flat_points = max_intensity / intensity_scale if intensity_scale else 0.0, points.reshape(-1)
    inside_count = outside_count = near_count = roof_count = excluded_count = 0
    sensor_x, sensor_y = np.float32(exclusion_sphere[0]), np.float32(exclusion_sphere[1])
    for start in range(0, len(scan[0]) + len(scan[1]), BLOCK_SIZE):
        count = _transform_block(scan, transform, start, raw, block)
        for i in range(count if exclusion_sphere[3] > 0 else 0):
            x, y, z = (
                block[0, i] - exclusion_sphere[0],
                block[1, i] - exclusion_sphere[1],
                block[2, i] - exclusion_sphere[2],
            )
            if x * x + y * y + z * z < exclusion_sphere[3] * exclusion_sphere[3]:
                block[0, i], excluded_count = np.nan, excluded_count + 1
        for i in range(count):
            x, y, z, intensity = block[0, i], block[1, i], block[2, i], block[3, i] * gain
            is_inside[i] = (x0 < x) & (x < x1) & (y0 < y) & (y < y1) & (z0 < z) & (z < z1)
            near_count += x * x + y * y < np.float32(NEAR_RADIUS_M**2)
            roof_count += (x - sensor_x) * (x - sensor_x) + (y - sensor_y) * (y - sensor_y) < np.float32(
                ROOF_RADIUS_M**2
            )
            block[3, i] = min(intensity, max_intensity) if intensity > 0 else 0.0
        block_indices = inverse_indices[start : start + count]
        for i in range(count):
            if is_inside[i]:
                index, inside_count = inside_count, inside_count + 1
            elif np.isnan(block[0, i]):
                block_indices[i] = INVALID_INDEX
                continue
            else:
                outside_count += 1
                index = len(inverse_indices) - outside_count
            block_indices[i], offset = index, np.uint64(4 * index)
            for column in range(4):
                flat_points[offset + np.uint64(column)] = block[column, i]
    return inside_count, outside_count, near_count, roof_count, excluded_count


@jit
def find_boundary_candidates(inside: Array, outside: Array, bounds: Array, radius: float) -> tuple[Array, Array]:
    """Return the indices of `outside` within `radius` of `bounds`, and of `inside` that may be within it of those."""
    x0, y0, z0, x1, y1, z1 = bounds[0, 0], bounds[0, 1], bounds[0, 2], bounds[1, 0], bounds[1, 1], bounds[1, 2]
    is_near_target = np.zeros((int((x1 - x0) / radius) + 6, int((y1 - y0) / radius) + 6), np.bool_)
    targets, sources = np.empty(len(outside), np.int32), np.empty(len(inside), np.int32)
    target_count = source_count = 0
    for i in range(len(outside)):
        x, y, z = outside[i, 0], outside[i, 1], outside[i, 2]
        if max(x0 - x, x - x1, y0 - y, y - y1, z0 - z, z - z1) < radius:
            targets[target_count], target_count = i, target_count + 1
            a, b = int((x - x0) / radius + 2), int((y - y0) / radius + 2)
            is_near_target[max(a - 1, 0) : a + 2, max(b - 1, 0) : b + 2] = True
    a0, b0, c0, a1, b1, c1 = x0 + radius, y0 + radius, z0 + radius, x1 - radius, y1 - radius, z1 - radius
    for i in range(len(inside) if target_count else 0):
        x, y, z = inside[i, 0], inside[i, 1], inside[i, 2]
        is_interior = (a0 < x) & (x < a1) & (b0 < y) & (y < b1) & (c0 < z) & (z < c1)
        if not is_interior and is_near_target[int((x - x0) / radius + 2), int((y - y0) / radius + 2)]:
            sources[source_count], source_count = i, source_count + 1
    return targets[:target_count], sources[:source_count]


@jit_with_signatures(
    (_MATRIX_TYPE, types.float32[::1], types.int64[::1], make_strided_array_type(types.float32, 2), types.int32[::1])
)
def accumulate_logits(
    logit_sums: Array, vote_counts: Array, point_indices: Array, logits: Array, voxel_indices: Array
) -> None:
    """Add `logits[voxel_indices]` to `logit_sums[point_indices]`, and increment `vote_counts[point_indices]`."""
    for i in range(len(point_indices)):
        vote_counts[point_indices[i]] += 1
        for label in range(logit_sums.shape[1]):
            logit_sums[point_indices[i], label] += logits[voxel_indices[i], label]


@jit
def merge_lowest_points(parts: Array) -> Array:
    """Merge the `lowest` arrays of several `accumulate_statistics` calls, and drop the empty cells."""
    lowest, count = np.empty_like(parts[0]), 0
    for cell in range(parts.shape[1] - 1):
        best = 0
        for part in range(1, len(parts)):
            candidate = parts[part, cell, 2], parts[part, cell, 0], parts[part, cell, 1]
            if candidate < (parts[best, cell, 2], parts[best, cell, 0], parts[best, cell, 1]):
                best = part
        for axis in range(3):
            lowest[count, axis] = parts[best, cell, axis]
        count += parts[best, cell, 2] < np.inf
    occupied: Array = lowest[:count]
    return occupied


@jit_with_signatures(*[(dtype[::1], types.int32[::1], dtype[::1]) for dtype in (types.int16, types.float32)])
def gather_values(values: Array, indices: Array, out: Array) -> None:
    """Set `out` to `values[indices]`, in a third of NumPy's time."""
    for i in range(len(indices)):
        out[i] = values[indices[i]]
