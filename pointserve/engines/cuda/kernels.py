"""The operator graph's operations as GPU kernels.

A kernel is launched for `capacity` rows and reads the number of valid rows from `count` on the device, so one CUDA
graph serves any scan that fits. An absent argument is None.
"""

import triton
import triton.language as tl

# Points are summed in fixed point: integer sums do not depend on the order of the atomics, so labels are deterministic.
FIXED_POINT_SCALE = tl.constexpr(2.0**24)


@triton.jit
def get_block_rows(count: tl.tensor, capacity: int, BLOCK_ROWS: tl.constexpr) -> tl.tensor:
    """Return this program's row indices, the mask of the valid ones, and whether any is valid."""
    limit = capacity if count is None else tl.load(count)
    first_row = tl.program_id(0) * BLOCK_ROWS
    rows = first_row + tl.arange(0, BLOCK_ROWS)
    return rows, rows < limit, first_row < limit


@triton.jit
def _get_offsets(rows: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    return rows[:, None].to(tl.int64) * WIDTH + columns[None, :]


@triton.jit
def _apply_epilogue(
    value: tl.tensor,
    out: tl.tensor,
    residual: tl.tensor,
    residual_indices: tl.tensor,
    negative_slope: float,
    rows: tl.tensor,
    valid: tl.tensor,
    columns: tl.tensor,
    WIDTH: tl.constexpr,
) -> None:
    mask = valid[:, None] & (columns < WIDTH)[None, :]
    if residual is not None:
        residual_rows = rows if residual_indices is None else tl.load(residual_indices + rows, valid, 0)
        value += tl.load(residual + _get_offsets(residual_rows, columns, WIDTH), mask, 0.0).to(tl.float32)
    tl.store(
        out + _get_offsets(rows, columns, WIDTH),
        tl.maximum(value, value * negative_slope).to(out.dtype.element_ty),
        mask,
    )


@triton.jit(do_not_specialize=["capacity"])
def convolve_rows(
    out: tl.tensor,
    x: tl.tensor,
    table: tl.tensor,
    residual: tl.tensor,
    residual_indices: tl.tensor,
    negative_slope: float,
    count: tl.tensor,
    capacity: int,
    weight: tl.tensor,
    bias: tl.tensor,
    KERNEL_VOLUME: tl.constexpr,
    IN_CHANNELS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
) -> None:
    rows, valid, any_valid = get_block_rows(count, capacity, BLOCK_ROWS)
    if any_valid:
        columns = tl.program_id(1) * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)
        chunk_count: tl.constexpr = (IN_CHANNELS + BLOCK_CHANNELS - 1) // BLOCK_CHANNELS
        total = tl.zeros((BLOCK_ROWS, BLOCK_COLUMNS), tl.float32)
        for iteration in range(KERNEL_VOLUME * chunk_count):
            kernel_index, channels = (
                iteration // chunk_count,
                iteration % chunk_count * BLOCK_CHANNELS + tl.arange(0, BLOCK_CHANNELS),
            )
            sources = (
                tl.where(valid, rows, -1)
                if table is None
                else tl.load(table + kernel_index * capacity + rows, valid, -1)
            )
            a = tl.load(
                x + _get_offsets(sources, channels, IN_CHANNELS),
                (sources >= 0)[:, None] & (channels < IN_CHANNELS)[None, :],
                0.0,
            )
            weight_mask = (channels < IN_CHANNELS)[:, None] & (columns < WIDTH)[None, :]
            b = tl.load(
                weight + (kernel_index * IN_CHANNELS + channels)[:, None] * WIDTH + columns[None, :], weight_mask, 0.0
            )
            total = tl.dot(a, b, total, input_precision="ieee")
        if bias is not None:
            total += tl.load(bias + columns, columns < WIDTH, 0.0)[None, :]
        _apply_epilogue(total, out, residual, residual_indices, negative_slope, rows, valid, columns, WIDTH)


@triton.jit(do_not_specialize=["capacity"])
def accumulate_weight_gradient(
    out: tl.tensor,
    x: tl.tensor,
    grad: tl.tensor,
    table: tl.tensor,
    capacity: int,
    IN_CHANNELS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    ITERATIONS: tl.constexpr,
    TILE_SIZE: tl.constexpr,
) -> None:
    kernel_index, column_blocks = tl.program_id(1), (WIDTH + TILE_SIZE - 1) // TILE_SIZE
    channels = tl.program_id(2) // column_blocks * TILE_SIZE + tl.arange(0, TILE_SIZE)
    columns = tl.program_id(2) % column_blocks * TILE_SIZE + tl.arange(0, TILE_SIZE)
    total = tl.zeros((TILE_SIZE, TILE_SIZE), tl.float32)
    for iteration in range(ITERATIONS):
        rows = (tl.program_id(0) * ITERATIONS + iteration) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
        sources = tl.load(table + kernel_index * capacity + rows, rows < capacity, -1)
        present = (sources >= 0)[:, None]
        a = tl.load(x + _get_offsets(sources, channels, IN_CHANNELS), present & (channels < IN_CHANNELS)[None, :], 0.0)
        b = tl.load(grad + _get_offsets(rows, columns, WIDTH), present & (columns < WIDTH)[None, :], 0.0)
        total = tl.dot(tl.trans(a), b, total, input_precision="ieee")
    weight_mask = (channels < IN_CHANNELS)[:, None] & (columns < WIDTH)[None, :]
    tl.atomic_add(
        out + _get_offsets(kernel_index * IN_CHANNELS + channels, columns, WIDTH), total, weight_mask, sem="relaxed"
    )


@triton.jit(do_not_specialize=["capacity"])
def average_pool_rows(
    out: tl.tensor,
    x: tl.tensor,
    table: tl.tensor,
    residual: tl.tensor,
    residual_indices: tl.tensor,
    negative_slope: float,
    count: tl.tensor,
    capacity: int,
    counts: tl.tensor,
    SLOT_COUNT: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
) -> None:
    """Average pooling over the slots of `table`. Also implements a gather, which has one slot."""
    rows, valid, any_valid = get_block_rows(count, capacity, BLOCK_ROWS)
    if any_valid:
        columns = tl.arange(0, BLOCK_COLUMNS)
        total, weights = tl.zeros((BLOCK_ROWS, BLOCK_COLUMNS), tl.float32), tl.zeros((BLOCK_ROWS,), tl.float32)
        for slot in tl.static_range(SLOT_COUNT):
            child = tl.where(valid, rows, -1) if table is None else tl.load(table + slot * capacity + rows, valid, -1)
            weight = (child >= 0) if counts is None else tl.load(counts + slot * capacity + rows, valid, 0)
            values = tl.load(
                x + _get_offsets(child, columns, WIDTH), (child >= 0)[:, None] & (columns < WIDTH)[None, :], 0.0
            )
            total += weight.to(tl.float32)[:, None] * values.to(tl.float32)
            weights += weight.to(tl.float32)
        _apply_epilogue(
            total / tl.maximum(weights, 1.0)[:, None],
            out,
            residual,
            residual_indices,
            negative_slope,
            rows,
            valid,
            columns,
            WIDTH,
        )


@triton.jit(do_not_specialize=["capacity"])
def accumulate_voxel_sums(
    sums: tl.tensor,
    point_counts: tl.tensor,
    x: tl.tensor,
    voxel_indices: tl.tensor,
    count: tl.tensor,
    capacity: int,
    WIDTH: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
) -> None:
    """The first pass of a scatter mean: add each point to its voxel's fixed-point sums and point count."""
    rows, valid, any_valid = get_block_rows(count, capacity, BLOCK_ROWS)
    if any_valid:
        columns = tl.arange(0, BLOCK_COLUMNS)
        mask = valid[:, None] & (columns < WIDTH)[None, :]
        target = tl.load(voxel_indices + rows, valid, 0)
        values = tl.load(x + _get_offsets(rows, columns, WIDTH), mask, 0.0).to(tl.float32)
        tl.atomic_add(
            sums + _get_offsets(target, columns, WIDTH), (values * FIXED_POINT_SCALE).to(tl.int64), mask, sem="relaxed"
        )
        tl.atomic_add(point_counts + target, 1, valid, sem="relaxed")


@triton.jit(do_not_specialize=["capacity"])
def compute_voxel_means(
    out: tl.tensor,
    sums: tl.tensor,
    point_counts: tl.tensor,
    count: tl.tensor,
    capacity: int,
    WIDTH: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
) -> None:
    """The second pass of a scatter mean: divide each voxel's sums by its point count."""
    rows, valid, any_valid = get_block_rows(count, capacity, BLOCK_ROWS)
    if any_valid:
        columns = tl.arange(0, BLOCK_COLUMNS)
        total = tl.load(sums + _get_offsets(rows, columns, WIDTH), valid[:, None] & (columns < WIDTH)[None, :], 0)
        divisor = tl.load(point_counts + rows, valid, 1).to(tl.float32) * FIXED_POINT_SCALE
        _apply_epilogue(total.to(tl.float32) / divisor[:, None], out, None, None, 1.0, rows, valid, columns, WIDTH)
