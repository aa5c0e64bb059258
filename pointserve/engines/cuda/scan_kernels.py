"""The GPU versions of segmentation's preprocessing kernels and label propagation.

`scan` is (N, 4) float32. `parameters` is float64, and starts with a 3×4 transform. Launch with
`enable_fp_fusion=False`, so that each operation rounds as on the CPU.
"""

import triton
import triton.language as tl

from pointserve.engines.cuda.kernels import get_block_rows

EMPTY_KEY = tl.constexpr(2**63 - 1)
STATISTICS_WIDTH, PARTITION_COUNT_WIDTH = tl.constexpr(13), tl.constexpr(5)
INFINITY = tl.constexpr(float("inf"))


@triton.jit
def _apply_transform_row(row: tl.tensor, x: tl.tensor, y: tl.tensor, z: tl.tensor) -> tl.tensor:
    return (tl.load(row) * x + tl.load(row + 1) * y + tl.load(row + 2) * z + tl.load(row + 3)).to(tl.float32)


@triton.jit
def _load_transformed(scan: tl.tensor, parameters: tl.tensor, rows: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Return x, y, z, and the mask of the points that are finite and not (0, 0, 0)."""
    x = tl.load(scan + rows * 4, mask, 0.0).to(tl.float64)
    y = tl.load(scan + rows * 4 + 1, mask, 0.0).to(tl.float64)
    z = tl.load(scan + rows * 4 + 2, mask, 0.0).to(tl.float64)
    l1_norm = tl.abs(x) + tl.abs(y) + tl.abs(z)
    return (
        _apply_transform_row(parameters, x, y, z),
        _apply_transform_row(parameters + 4, x, y, z),
        _apply_transform_row(parameters + 8, x, y, z),
        (l1_norm > 0) & (l1_norm < INFINITY),
    )


@triton.jit
def _encode_sort_key(value: tl.tensor) -> tl.tensor:
    """Map a float32 to an int64 in [0, 2**32), preserving the order."""
    bits = value.to(tl.int32, bitcast=True).to(tl.int64)
    return tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits) + 0x7FFFFFFF


@triton.jit
def _count_true(mask: tl.tensor) -> tl.tensor:
    return tl.sum(mask.to(tl.int32))


@triton.jit
def _store_moments(out: tl.tensor, values: tl.tensor, mask: tl.tensor, steps_per_m: tl.tensor) -> None:
    quantized = (tl.where(mask, values, 0.0) * steps_per_m).to(tl.int64)
    tl.store(out, tl.sum(quantized).to(tl.float64))
    tl.store(out + 3, tl.sum(quantized * quantized).to(tl.float64))


@triton.jit(do_not_specialize=["point_count"])
def accumulate_scan_statistics(
    block_statistics: tl.tensor,
    lowest_keys: tl.tensor,
    scan: tl.tensor,
    parameters: tl.tensor,
    point_count: int,
    GROUND_RADIUS: tl.constexpr,
    IS_SECOND_PASS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
) -> None:
    """Write one row of `block_statistics` per block, and each ground cell's minimum (z, x, y) to `lowest_keys`.

    That tuple exceeds one atomic, so the first pass reduces (z, x), and the second reduces y among its ties.
    """
    rows, mask, _ = get_block_rows(None, point_count, BLOCK_ROWS)
    x, y, z, is_valid = _load_transformed(scan, parameters, rows, mask)
    is_near = is_valid & (x * x + y * y + z * z < tl.load(parameters + 12).to(tl.float32))
    on_grid = is_near & (x * x + y * y < tl.load(parameters + 13).to(tl.float32))
    cell = tl.where(on_grid, x + GROUND_RADIUS, 0.0).to(tl.int32) * (2 * GROUND_RADIUS)
    cell += tl.where(on_grid, y + GROUND_RADIUS, 0.0).to(tl.int32)
    key = ((_encode_sort_key(z) - 0x7FFFFFFF) << 32) + _encode_sort_key(x)
    if IS_SECOND_PASS:
        is_lowest = on_grid & (tl.load(lowest_keys + cell * 2, on_grid, 0) == key)
        tl.atomic_min(lowest_keys + cell * 2 + 1, _encode_sort_key(y), is_lowest, sem="relaxed")
    else:
        tl.atomic_min(lowest_keys + cell * 2, key, on_grid, sem="relaxed")
        out, steps_per_m = block_statistics + tl.program_id(0) * STATISTICS_WIDTH, tl.load(parameters + 14)
        tl.store(out, _count_true(is_near))
        _store_moments(out + 1, x, is_near, steps_per_m.to(tl.float32))
        _store_moments(out + 2, y, is_near, steps_per_m.to(tl.float32))
        _store_moments(out + 3, z, is_near, steps_per_m.to(tl.float32))
        intensity = tl.load(scan + rows * 4 + 3, mask, 0.0)
        is_counted = is_near & (tl.abs(intensity) < INFINITY)
        tl.store(out + 7, _count_true(is_counted))
        tl.store(out + 8, _count_true(is_counted & (intensity < 0)))
        tl.store(out + 9, _count_true(is_counted & (intensity > 1.5)))
        tl.store(out + 10, _count_true(is_counted & (intensity > 256)))
        tl.store(out + 11, tl.min(tl.where(is_counted, intensity, INFINITY)))
        tl.store(out + 12, tl.max(tl.where(is_counted, intensity, -INFINITY)))


@triton.jit
def _is_in_range(values: tl.tensor, low: tl.tensor) -> tl.tensor:
    return (tl.load(low).to(tl.float32) < values) & (values < tl.load(low + 3).to(tl.float32))


@triton.jit(do_not_specialize=["point_count"])
def partition_scan(
    points: tl.tensor,
    inverse_indices: tl.tensor,
    block_counts: tl.tensor,
    scan: tl.tensor,
    parameters: tl.tensor,
    point_count: int,
    IS_SECOND_PASS: tl.constexpr,
    MAX_BLOCK_COUNT: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
) -> None:
    """A stable partition: the first pass writes `block_counts`, from which the second derives each block's offsets."""
    rows, mask, _ = get_block_rows(None, point_count, BLOCK_ROWS)
    x, y, z, is_valid = _load_transformed(scan, parameters, rows, mask)
    bounds, sphere = parameters + 12, parameters + 18
    dx, dy = x.to(tl.float64) - tl.load(sphere), y.to(tl.float64) - tl.load(sphere + 1)
    dz, radius = z.to(tl.float64) - tl.load(sphere + 2), tl.load(sphere + 3)
    is_excluded = is_valid & (dx * dx + dy * dy + dz * dz < radius * radius)
    is_kept = is_valid & ~is_excluded
    is_inside = is_kept & _is_in_range(x, bounds) & _is_in_range(y, bounds + 1) & _is_in_range(z, bounds + 2)
    is_outside = is_kept & ~is_inside
    if IS_SECOND_PASS:
        blocks = tl.arange(0, MAX_BLOCK_COUNT)
        counts, is_earlier = block_counts + blocks * PARTITION_COUNT_WIDTH, blocks < tl.program_id(0)
        inside_rank = tl.sum(tl.load(counts, is_earlier, 0)) + tl.cumsum(is_inside.to(tl.int32))
        outside_rank = tl.sum(tl.load(counts + 1, is_earlier, 0)) + tl.cumsum(is_outside.to(tl.int32))
        index = tl.where(is_inside, inside_rank - 1, point_count - outside_rank)
        intensity = tl.load(scan + rows * 4 + 3, mask, 0.0).to(tl.float64) * tl.load(parameters + 22)
        intensity = tl.where(intensity > 0, tl.minimum(intensity, tl.load(parameters + 23)), 0.0)
        tl.store(inverse_indices + rows, tl.where(is_kept, index, -1), mask)
        tl.store(points + index * 4, x, is_kept)
        tl.store(points + index * 4 + 1, y, is_kept)
        tl.store(points + index * 4 + 2, z, is_kept)
        tl.store(points + index * 4 + 3, intensity.to(tl.float32), is_kept)
    else:
        roof_x, roof_y = x - tl.load(sphere).to(tl.float32), y - tl.load(sphere + 1).to(tl.float32)
        is_near = x * x + y * y < tl.load(parameters + 24).to(tl.float32)
        is_roof = roof_x * roof_x + roof_y * roof_y < tl.load(parameters + 25).to(tl.float32)
        out = block_counts + tl.program_id(0) * PARTITION_COUNT_WIDTH
        tl.store(out, _count_true(is_inside))
        tl.store(out + 1, _count_true(is_outside))
        tl.store(out + 2, _count_true(is_kept & is_near))
        tl.store(out + 3, _count_true(is_kept & is_roof))
        tl.store(out + 4, _count_true(is_excluded))


@triton.jit(
    do_not_specialize=["inside_count", "outside_count", "point_count"], do_not_specialize_on_alignment=["labels"]
)
def find_nearest_labels(
    nearest_keys: tl.tensor,
    points: tl.tensor,
    labels: tl.tensor,
    inside_count: int,
    outside_count: int,
    point_count: int,
    squared_radius: float,
    clamp_low_z: float,
    clamp_high_z: float,
    BLOCK_SOURCES: tl.constexpr,
    BLOCK_TARGETS: tl.constexpr,
) -> None:
    """Reduce `nearest_keys[i]` to the minimum (squared distance, label) for point `point_count - 1 - i`."""
    sources, is_source, _ = get_block_rows(None, inside_count, BLOCK_SOURCES)
    targets = tl.program_id(1) * BLOCK_TARGETS + tl.arange(0, BLOCK_TARGETS)
    is_target = targets < outside_count
    squared_distances = tl.zeros((BLOCK_TARGETS, BLOCK_SOURCES), tl.float32)
    for axis in tl.static_range(3):
        values = tl.load(points + (point_count - 1 - targets) * 4 + axis, is_target, 0.0)
        if axis == 2:
            values = tl.where((values > clamp_low_z) & (values < clamp_high_z), clamp_low_z, values)
        differences = values[:, None] - tl.load(points + sources * 4 + axis, is_source, INFINITY)[None, :]
        squared_distances += differences * differences
    keys = squared_distances.to(tl.int32, bitcast=True).to(tl.int64) << 32
    keys += tl.load(labels + sources, is_source, 0).to(tl.int64)[None, :]
    min_keys = tl.min(tl.where(squared_distances < squared_radius, keys, EMPTY_KEY), 1)
    tl.atomic_min(nearest_keys + targets, min_keys, is_target & (min_keys != EMPTY_KEY), sem="relaxed")


@triton.jit(do_not_specialize=["inside_count", "point_count"], do_not_specialize_on_alignment=["labels"])
def gather_input_labels(
    out: tl.tensor,
    labels: tl.tensor,
    nearest_keys: tl.tensor,
    inverse_indices: tl.tensor,
    inside_count: int,
    point_count: int,
    BLOCK_ROWS: tl.constexpr,
) -> None:
    rows, mask, _ = get_block_rows(None, point_count, BLOCK_ROWS)
    index = tl.load(inverse_indices + rows, mask, -1)
    label = tl.load(labels + index, (index >= 0) & (index < inside_count), -1)
    key = tl.load(nearest_keys + (point_count - 1 - index), index >= inside_count, EMPTY_KEY)
    tl.store(out + rows, tl.where(key == EMPTY_KEY, label, (key & 0xFFFF).to(tl.int16)), mask)
