"""Runs the numba kernels on a compute pool. Results are padded to a multiple of `LANES` channels."""

from typing import NamedTuple

import numpy as np

from pointserve.cloud import Array
from pointserve.engines.cpu import kernels
from pointserve.geometry.voxel_grid import group_indices
from pointserve.runtime.compute_pool import ComputePool
from pointserve.runtime.simd import LANES

NO_VALUES, NO_INDICES, NO_TABLE = np.empty((0, 0), np.float32), np.empty(0, np.int32), np.empty((0, 0), np.int32)
CACHE_LINE_BYTES = 64
MIN_MULTIPLIES_PER_TASK = 4_000_000  # less work than this does not repay waking a thread


class Epilogue(NamedTuple):
    """The residual addition and leaky ReLU that are fused into the end of a kernel."""

    residual: Array = NO_VALUES
    residual_indices: Array = NO_INDICES
    negative_slope: float = 1.0


class KernelMap(NamedTuple):
    """An index table as (input row, output row) pairs; see `kernels.compact_table`. The default is the identity."""

    pairs: Array = NO_TABLE
    segment_ends: Array = np.empty(0, np.int64)
    row_count: int = 0  # of the output
    slot_count: int = 1  # the kernel volume

    @classmethod
    def from_table(cls, table: Array) -> "KernelMap":
        pairs = np.empty((np.count_nonzero(table >= 0) + kernels.PAIR_PADDING, 2), np.int32)
        segment_ends = np.zeros(-(-table.shape[1] // kernels.TILE_ROWS) * len(table) + 1, np.int64)
        kernels.compact_table(table, pairs, segment_ends)
        return cls(pairs, segment_ends, table.shape[1], len(table))


class PackedWeights(NamedTuple):
    """A (kernel_volume, in_channels, out_channels) weight and its bias, in the kernel's memory layout."""

    panels: Array
    bias: Array

    @classmethod
    def from_dense(cls, weight: Array, bias: Array) -> "PackedWeights":
        kernel_volume, in_channels, _ = weight.shape
        panels = pad_channels(weight, LANES).reshape(kernel_volume, in_channels, -1, LANES).transpose(0, 2, 1, 3)
        packed = allocate_aligned(panels.size // LANES, LANES).reshape(panels.shape)
        packed[:] = panels
        return cls(packed, pad_channels(bias, LANES))

    @classmethod
    def create_identity(cls, width: int) -> "PackedWeights":
        return cls.from_dense(np.eye(width, dtype=np.float32)[None], np.zeros(width, np.float32))


def run_conv(x: Array, weights: PackedWeights, kernel_map: KernelMap, epilogue: Epilogue, pool: ComputePool) -> Array:
    out = allocate_aligned(kernel_map.row_count or len(x), len(weights.bias))
    row_ranges = split_row_ranges(len(out), max(len(kernel_map.pairs), len(x)) * x.shape[1] * out.shape[1], pool)
    pool.map(
        lambda row_range: kernels.convolve_rows(
            *row_range, out, x, *epilogue[:2], epilogue.negative_slope, *weights, *kernel_map[:2]
        ),
        row_ranges,
    )
    return out


def compute_weight_gradient(
    x: Array, grad: Array, kernel_map: KernelMap, kernel_volume: int, pool: ComputePool
) -> Array:
    padded_x, padded_grad = pad_channels(x, 8), pad_channels(grad, LANES)
    out = np.zeros((kernel_volume, padded_x.shape[1], padded_grad.shape[1]), np.float32)
    pool.map(
        lambda kernel_index: kernels.accumulate_weight_gradient(
            kernel_index, out, padded_x, padded_grad, *kernel_map[:2]
        ),
        range(kernel_volume),
    )
    return out[:, : x.shape[1], : grad.shape[1]]


def run_gather(x: Array, indices: Array, epilogue: Epilogue, pool: ComputePool) -> Array:
    out = allocate_aligned(len(indices) or len(x), x.shape[1])
    pool.map(
        lambda row_range: kernels.gather_rows(*row_range, out, x, *epilogue[:2], epilogue.negative_slope, indices),
        split_row_ranges(len(out), out.size * 16, pool),
    )
    return out


def run_average_pool(x: Array, kernel_map: KernelMap, counts: Array, epilogue: Epilogue, pool: ComputePool) -> Array:
    out, totals = allocate_aligned(kernel_map.row_count, x.shape[1]), np.zeros(kernel_map.row_count, np.float32)

    def pool_range(row_range: tuple[int, int]) -> None:
        kernels.average_pool_rows(*row_range, out, x, *kernel_map[:2], kernel_map.slot_count, counts, totals)
        if len(epilogue.residual) or epilogue.negative_slope != 1:
            kernels.gather_rows(*row_range, out, out, *epilogue[:2], epilogue.negative_slope, NO_INDICES)

    pool.map(pool_range, split_row_ranges(len(out), x.size * 32, pool))
    return out


def run_batch_norm_relu(x: Array, affine: Array, pool: ComputePool) -> Array:
    out = allocate_aligned(*x.shape)
    pool.map(
        lambda row_range: kernels.normalize_rows(*row_range, out, x, affine),
        split_row_ranges(len(out), out.size * 16, pool),
    )
    return out


def run_scatter_mean(
    x: Array, voxel_indices: Array, weights: PackedWeights, negative_slope: float, pool: ComputePool
) -> Array:
    """Return the per-voxel mean of a linear layer on the per-point `x`."""
    point_order, voxel_starts = group_indices(voxel_indices, int(voxel_indices.max()) + 1)
    out = allocate_aligned(len(voxel_starts) - 1, len(weights.bias))
    pool.map(
        lambda row_range: kernels.average_point_rows(
            *row_range, out, x, negative_slope, *weights, point_order, voxel_starts, np.zeros(out.shape[1])
        ),
        split_row_ranges(len(out), len(x) * (x.shape[1] + 16) * out.shape[1], pool),
    )
    return out


def split_row_ranges(row_count: int, multiply_count: int, pool: ComputePool) -> list[tuple[int, int]]:
    """Split the rows at tile boundaries, so that the result does not depend on the thread count."""
    thread_count = pool.available_thread_count
    range_count = 1 if thread_count == 1 else max(1, min(multiply_count // MIN_MULTIPLIES_PER_TASK, 4 * thread_count))
    range_size = -(-row_count // (range_count * kernels.TILE_ROWS)) * kernels.TILE_ROWS
    return [(start, min(start + range_size, row_count)) for start in range(0, row_count, range_size)]


def allocate_aligned(row_count: int, width: int, dtype: type[np.generic] = np.float32) -> Array:
    """Return an uninitialised array that starts on a cache line, since a load across two lines costs double."""
    memory = np.empty(row_count * width + CACHE_LINE_BYTES, dtype)
    start = -memory.ctypes.data % CACHE_LINE_BYTES // memory.itemsize
    return memory[start : start + row_count * width].reshape(row_count, width)


def pad_channels(values: Array, multiple: int = LANES) -> Array:
    """Zero-pad the last axis to a multiple of `multiple`."""
    padding = -values.shape[-1] % multiple
    return np.pad(values, [(0, 0)] * (values.ndim - 1) + [(0, padding)]) if padding else values
