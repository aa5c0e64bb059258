"""The per-voxel operations on int16 activations with one scale per row. The conventions are those of `kernels`.

Activations also stay in int16 between operations, since most layers are narrow and bound by memory bandwidth.
A row's scale depends only on that row, so no output depends on points outside its receptive field.
"""

import numpy as np

from pointserve.cloud import Array
from pointserve.engines.cpu.int16_dot_product import accumulate_pairs
from pointserve.engines.cpu.kernels import PAIR_PADDING, TILE_ROWS
from pointserve.runtime.jit import jit
from pointserve.runtime.simd import (
    LANES,
    apply_leaky_relu,
    broadcast_element,
    broadcast_scalar,
    compute_max_magnitude,
    load_int16_vector,
    load_vector,
    multiply_add,
    reduce_maximum,
    store_rounded_int16,
    store_vector,
)

MAX_ACTIVATION = 8191  # the magnitude to which a row's largest value is scaled
BLOCK_ROWS = 24  # few enough to stay in the L1 cache between passes
MIN_ROW_MAGNITUDE = 1e-20  # keeps the scale of a row of zeros finite


@jit
def quantize_rows(start: int, stop: int, out: Array, scales: Array, x: Array, first_row: int) -> None:
    """Set the int16 `out` and `scales` so that `out[row] * scales[row]` approximates `x[row - first_row]`."""
    width = x.shape[1]
    for tile_start in range(start, stop, BLOCK_ROWS):
        tile_stop = min(tile_start + BLOCK_ROWS, stop)
        for row in range(tile_start, tile_stop):
            magnitudes, offset = broadcast_scalar(MIN_ROW_MAGNITUDE), (row - first_row) * width
            for column in range(0, width, LANES):
                magnitudes = compute_max_magnitude(magnitudes, load_vector(x, offset + column))
            scales[np.uint64(row)] = reduce_maximum(magnitudes) * np.float32(1 / MAX_ACTIVATION)
        for row in range(tile_start, tile_stop):
            inverse_scale, offset = broadcast_scalar(np.float32(1) / scales[np.uint64(row)]), (row - first_row) * width
            for column in range(0, width, LANES):
                store_rounded_int16(out, row * width + column, load_vector(x, offset + column), inverse_scale)


@jit
def compute_rows(
    start: int,
    stop: int,
    out: Array,
    quantized_out: Array,
    out_scales: Array,
    x: Array,
    x_scales: Array,
    residual: Array,
    residual_scales: Array,
    residual_indices: Array,
    negative_slope: float,
    panels: Array,
    channel_scales: Array,
    bias: Array,
    pairs: Array,
    segment_ends: Array,
    slot_count: int,
    counts: Array,
    sums: Array,
) -> None:
    """Convolve `x` with `panels` or, if that is empty, average it. Then apply the affine map and the epilogue.

    The result goes to the float32 `out`, to `quantized_out` and `out_scales`, or to both. `sums` is (TILE_ROWS, width)
    float32 scratch memory.
    """
    width, tile_rows = len(bias), TILE_ROWS if len(pairs) else BLOCK_ROWS
    identity_pairs, totals = np.empty((BLOCK_ROWS + PAIR_PADDING, 2), np.int32), np.empty(TILE_ROWS, np.float32)
    for tile_start in range(start, stop, tile_rows):
        tile_stop = min(tile_start + tile_rows, stop)
        for offset in range(0, (tile_stop - tile_start) * width, LANES):
            store_vector(sums, offset, broadcast_scalar(0))
        for i in range(0 if len(panels) else tile_rows):
            totals[i] = 0
        for i in range(0 if len(pairs) else len(identity_pairs)):
            identity_pairs[i, 0] = identity_pairs[i, 1] = tile_start + i
        for slot in range(slot_count):
            segment = tile_start // TILE_ROWS * slot_count + slot
            begin, end = (
                (segment_ends[segment], segment_ends[segment + 1]) if len(pairs) else (0, tile_stop - tile_start)
            )
            slot_pairs = (pairs if len(pairs) else identity_pairs)[begin:end]
            if len(panels):
                accumulate_pairs(sums, tile_start, x, x_scales, panels[slot], slot_pairs)
                continue
            for i in range(end - begin):
                source, row = slot_pairs[i, 0], slot_pairs[i, 1]
                weight = np.float32(counts[slot, np.uint64(row)] if len(counts) else 1)
                totals[np.uint64(row - tile_start)] += weight
                scale, offset = broadcast_scalar(weight * x_scales[np.uint64(source)]), (row - tile_start) * width
                for column in range(0, width, LANES):
                    value = load_int16_vector(x, source * width + column)
                    store_vector(sums, offset + column, multiply_add(scale, value, load_vector(sums, offset + column)))
        values, first_row = (out, 0) if len(out) else (sums, tile_start)
        for block_start in range(tile_start, tile_stop, BLOCK_ROWS):
            block_stop = min(block_start + BLOCK_ROWS, tile_stop)
            for i in range(block_start - tile_start, 0 if len(panels) else block_stop - tile_start):
                scale = broadcast_scalar(np.float32(1) / totals[np.uint64(i)])
                for offset in range(i * width, (i + 1) * width, LANES):
                    store_vector(sums, offset, multiply_add(scale, load_vector(sums, offset), broadcast_scalar(0)))
            for column in range(0, width, LANES):
                scale, shift = load_vector(channel_scales, column), load_vector(bias, column)
                for row in range(block_start, block_stop):
                    value = multiply_add(load_vector(sums, (row - tile_start) * width + column), scale, shift)
                    if len(residual):
                        source = residual_indices[np.uint64(row)] if len(residual_indices) else row
                        residual_value = load_int16_vector(residual, source * width + column)
                        value = multiply_add(broadcast_element(residual_scales, source), residual_value, value)
                    store_vector(values, (row - first_row) * width + column, apply_leaky_relu(value, negative_slope))
            if len(quantized_out):
                quantize_rows(block_start, block_stop, quantized_out, out_scales, values, first_row)
