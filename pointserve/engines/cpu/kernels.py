"""The operator graph's operations as numba kernels. Each computes rows `start` to `stop` of `out`.

Rows are padded to a multiple of `LANES` channels. An empty array replaces an absent argument, so that each kernel
compiles once.
"""

import numpy as np

from pointserve.cloud import Array
from pointserve.runtime.jit import jit
from pointserve.runtime.simd import (
    LANES,
    accumulate_float64,
    apply_leaky_relu,
    broadcast_element,
    broadcast_scalar,
    load_vector,
    multiply_add,
    store_vector,
)

TILE_ROWS = 384  # enough rows to reuse each kernel offset's weights, and few enough to stay in the L2 cache
PAIR_PADDING = 18  # unused pairs at the end of a kernel map, so that kernels may read ahead


@jit
def compact_table(table: Array, pairs: Array, segment_ends: Array) -> None:
    """Write the entries of `table` that are present, about a fifth, to `pairs` as (input row, output row).

    Pairs are ordered by tile, then by kernel offset. `segment_ends` delimits each such segment.
    """
    kernel_volume, row_count = table.shape
    pair_count = np.uint64(0)  # an unsigned index needs no check for wraparound
    for tile in range((row_count + TILE_ROWS - 1) // TILE_ROWS):
        for kernel_index in range(kernel_volume):
            sources = table[kernel_index][tile * TILE_ROWS : (tile + 1) * TILE_ROWS]
            for i in range(len(sources)):
                source = sources[i]
                pairs[pair_count, 0], pairs[pair_count, 1] = source, tile * TILE_ROWS + i
                pair_count += np.uint64(source >= 0)
            segment_ends[tile * kernel_volume + kernel_index + 1] = pair_count


@jit
def convolve_rows(
    start: int,
    stop: int,
    out: Array,
    x: Array,
    residual: Array,
    residual_indices: Array,
    negative_slope: float,
    panels: Array,
    bias: Array,
    pairs: Array,
    segment_ends: Array,
) -> None:
    """Sparse convolution, six pairs at a time. `panels` is (kernel_volume, width / LANES, in_channels, LANES)."""
    kernel_volume, vector_count, in_channels, _ = panels.shape
    width, stride = out.shape[1], x.shape[1]
    for tile_start in range(start, stop, TILE_ROWS):
        tile_stop = min(tile_start + TILE_ROWS, stop)
        for row in range(tile_start, tile_stop):
            residual_offset = (residual_indices[row] if len(residual_indices) else row) * width
            for column in range(0, width, LANES):
                value = load_vector(bias, column)
                if len(residual):
                    value = multiply_add(broadcast_scalar(1), load_vector(residual, residual_offset + column), value)
                store_vector(out, row * width + column, value)
        for kernel_index in range(kernel_volume):
            segment = tile_start // TILE_ROWS * kernel_volume + kernel_index
            begin, end = (
                (segment_ends[segment], segment_ends[segment + 1]) if kernel_volume > 1 else (tile_start, tile_stop)
            )
            for vector in range(vector_count):
                panel_offset, column = (kernel_index * vector_count + vector) * in_channels * LANES, vector * LANES
                for i in range(begin, end, 6):
                    # A last group of fewer than six repeats its last pair, which stores the same sum again.
                    x0, y0 = _get_pair_offsets(pairs, i, end, stride, width, column)
                    x1, y1 = _get_pair_offsets(pairs, i + 1, end, stride, width, column)
                    x2, y2 = _get_pair_offsets(pairs, i + 2, end, stride, width, column)
                    x3, y3 = _get_pair_offsets(pairs, i + 3, end, stride, width, column)
                    x4, y4 = _get_pair_offsets(pairs, i + 4, end, stride, width, column)
                    x5, y5 = _get_pair_offsets(pairs, i + 5, end, stride, width, column)
                    s0, s1, s2 = load_vector(out, y0), load_vector(out, y1), load_vector(out, y2)
                    s3, s4, s5 = load_vector(out, y3), load_vector(out, y4), load_vector(out, y5)
                    for k in range(in_channels):
                        weights = load_vector(panels, panel_offset + k * LANES)
                        s0 = multiply_add(broadcast_element(x, x0 + k), weights, s0)
                        s1 = multiply_add(broadcast_element(x, x1 + k), weights, s1)
                        s2 = multiply_add(broadcast_element(x, x2 + k), weights, s2)
                        s3 = multiply_add(broadcast_element(x, x3 + k), weights, s3)
                        s4 = multiply_add(broadcast_element(x, x4 + k), weights, s4)
                        s5 = multiply_add(broadcast_element(x, x5 + k), weights, s5)
                    store_vector(out, y0, s0)
                    store_vector(out, y1, s1)
                    store_vector(out, y2, s2)
                    store_vector(out, y3, s3)
                    store_vector(out, y4, s4)
                    store_vector(out, y5, s5)
        if negative_slope != 1:
            for offset in range(tile_start * width, tile_stop * width, LANES):
                store_vector(out, offset, apply_leaky_relu(load_vector(out, offset), negative_slope))


@jit
def _get_pair_offsets(pairs: Array, i: int, end: int, stride: int, width: int, column: int) -> tuple[int, int]:
    """Return the element offsets of pair `i` in the input and the output. Empty `pairs` are the identity map."""
    i = min(i, end - 1)
    source, row = (pairs[i, 0], pairs[i, 1]) if len(pairs) else (i, i)
    return source * stride, row * width + column


@jit
def gather_rows(
    start: int,
    stop: int,
    out: Array,
    x: Array,
    residual: Array,
    residual_indices: Array,
    negative_slope: float,
    indices: Array,
) -> None:
    """Apply the epilogue to `x[indices]`, or to `x` if `indices` is empty. In that case, `out` may be `x`."""
    width = out.shape[1]
    for row in range(start, stop):
        source_offset = (indices[row] if len(indices) else row) * width
        residual_offset = (residual_indices[row] if len(residual_indices) else row) * width
        for column in range(0, width, LANES):
            value = load_vector(x, source_offset + column)
            if len(residual):
                value = multiply_add(broadcast_scalar(1), load_vector(residual, residual_offset + column), value)
            store_vector(out, row * width + column, apply_leaky_relu(value, negative_slope))


@jit
def average_pool_rows(
    start: int,
    stop: int,
    out: Array,
    x: Array,
    pairs: Array,
    segment_ends: Array,
    slot_count: int,
    counts: Array,
    totals: Array,
) -> None:
    """Average pooling, weighted by `counts` if there are any. `totals` is scratch memory, with one zero per row."""
    width = out.shape[1]
    for tile_start in range(start, stop, TILE_ROWS):
        tile_stop = min(tile_start + TILE_ROWS, stop)
        for offset in range(tile_start * width, tile_stop * width, LANES):
            store_vector(out, offset, broadcast_scalar(0))
        for slot in range(slot_count):
            segment = tile_start // TILE_ROWS * slot_count + slot
            for i in range(segment_ends[segment], segment_ends[segment + 1]):
                source, row = pairs[np.uint64(i), 0], pairs[np.uint64(i), 1]
                weight = np.float32(counts[slot, np.uint64(row)] if len(counts) else 1)
                totals[np.uint64(row)] += weight
                for column in range(0, width, LANES):
                    value, total = load_vector(x, source * width + column), load_vector(out, row * width + column)
                    store_vector(out, row * width + column, multiply_add(broadcast_scalar(weight), value, total))
        for row in range(tile_start, tile_stop):
            inverse_total = broadcast_scalar(np.float32(1) / totals[row])
            for offset in range(row * width, (row + 1) * width, LANES):
                store_vector(out, offset, multiply_add(inverse_total, load_vector(out, offset), broadcast_scalar(0)))


@jit
def normalize_rows(start: int, stop: int, out: Array, x: Array, affine: Array) -> None:
    """Batch norm and ReLU. `affine` is (2, width): the scale and the shift."""
    width = out.shape[1]
    for row in range(start, stop):
        for column in range(0, width, LANES):
            value = multiply_add(
                load_vector(x, row * width + column), load_vector(affine, column), load_vector(affine, width + column)
            )
            store_vector(out, row * width + column, apply_leaky_relu(value, 0))


@jit
def average_point_rows(
    start: int,
    stop: int,
    out: Array,
    x: Array,
    negative_slope: float,
    panels: Array,
    bias: Array,
    point_order: Array,
    voxel_starts: Array,
    sums: Array,
) -> None:
    """Average a linear layer's output over each voxel's points. `point_order` sorts the points by voxel.

    `sums` is scratch memory for one row, in float64 so that the mean does not depend on the order of the points.
    """
    in_channels, width, voxel = panels.shape[2], out.shape[1], start
    for i in range(voxel_starts[start], voxel_starts[stop]):
        first, end, source = voxel_starts[voxel], voxel_starts[voxel + 1], point_order[i] * x.shape[1]
        inverse_count = broadcast_scalar(np.float32(1) / np.float32(end - first))
        for column in range(0, width, LANES):
            value = load_vector(bias, column)
            for k in range(in_channels):
                weights = load_vector(panels, column * in_channels + k * LANES)
                value = multiply_add(broadcast_element(x, source + k), weights, value)
            total = accumulate_float64(sums, column, apply_leaky_relu(value, negative_slope), i == first)
            store_vector(out, voxel * width + column, multiply_add(inverse_count, total, broadcast_scalar(0)))
        voxel += i + 1 == end


@jit
def accumulate_weight_gradient(
    kernel_index: int, out: Array, x: Array, grad: Array, pairs: Array, segment_ends: Array
) -> None:
    """Add `x.T @ grad` to `out[kernel_index]`, which is (in_channels, width), eight input channels at a time."""
    kernel_volume, in_channels, width = out.shape
    for segment in range(kernel_index, len(segment_ends) - 1, kernel_volume):
        for k in range(0, in_channels, 8):
            for column in range(0, width, LANES):
                offset = (kernel_index * in_channels + k) * width + column
                s0, s1, s2, s3 = (
                    load_vector(out, offset),
                    load_vector(out, offset + width),
                    load_vector(out, offset + 2 * width),
                    load_vector(out, offset + 3 * width),
                )
                s4, s5, s6, s7 = (
                    load_vector(out, offset + 4 * width),
                    load_vector(out, offset + 5 * width),
                    load_vector(out, offset + 6 * width),
                    load_vector(out, offset + 7 * width),
                )
                for i in range(segment_ends[segment], segment_ends[segment + 1]):
                    source, grad_vector = pairs[i, 0] * in_channels + k, load_vector(grad, pairs[i, 1] * width + column)
                    s0 = multiply_add(broadcast_element(x, source), grad_vector, s0)
                    s1 = multiply_add(broadcast_element(x, source + 1), grad_vector, s1)
                    s2 = multiply_add(broadcast_element(x, source + 2), grad_vector, s2)
                    s3 = multiply_add(broadcast_element(x, source + 3), grad_vector, s3)
                    s4 = multiply_add(broadcast_element(x, source + 4), grad_vector, s4)
                    s5 = multiply_add(broadcast_element(x, source + 5), grad_vector, s5)
                    s6 = multiply_add(broadcast_element(x, source + 6), grad_vector, s6)
                    s7 = multiply_add(broadcast_element(x, source + 7), grad_vector, s7)
                for row, accumulator in enumerate((s0, s1, s2, s3, s4, s5, s6, s7)):
                    store_vector(out, offset + row * width, accumulator)
