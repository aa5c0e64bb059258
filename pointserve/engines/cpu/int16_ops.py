"""Quantizes weights and activations to int16, and runs the int16 kernel on a compute pool."""

from typing import Any, NamedTuple

import numpy as np

from pointserve.cloud import Array
from pointserve.engines.cpu import int16_kernels
from pointserve.engines.cpu.kernels import TILE_ROWS
from pointserve.engines.cpu.ops import (
    NO_INDICES,
    NO_TABLE,
    NO_VALUES,
    KernelMap,
    allocate_aligned,
    pad_channels,
    split_row_ranges,
)
from pointserve.runtime.compute_pool import ComputePool
from pointserve.runtime.simd import LANES

MAX_WEIGHT = np.iinfo(np.int16).max
# Of one output channel at one kernel offset. Up to this, no input can overflow the int32 accumulator.
MAX_WEIGHT_L1_NORM = np.iinfo(np.int32).max // int16_kernels.MAX_ACTIVATION


class Activations(NamedTuple):
    """A node's output in float32, as `quantized * scales[:, None]`, or both. A form that nothing reads is empty."""

    values: Array = NO_VALUES
    quantized: Array = np.empty((0, 0), np.int16)
    scales: Array = np.empty(0, np.float32)


class Int16Weights(NamedTuple):
    """A (kernel_volume, in_channels, out_channels) weight with one scale per output channel, and its bias."""

    panels: Array  # (kernel_volume, width / LANES, in_channels, LANES), with each two input channels interleaved
    scales: Array
    bias: Array

    @classmethod
    def from_dense(cls, weight: Array, bias: Array) -> "Int16Weights":
        weight = pad_channels(pad_channels(weight.mT, 2).mT)
        kernel_volume, in_channels, width = weight.shape
        magnitudes = np.abs(weight)
        # Rounding adds at most 0.5 to each weight's magnitude.
        l1_scales = magnitudes.sum(axis=1).max(axis=0) / (MAX_WEIGHT_L1_NORM - in_channels)
        scales = np.maximum(magnitudes.max(axis=(0, 1)) / MAX_WEIGHT, l1_scales).clip(np.finfo(np.float32).tiny)
        quantized = np.rint(np.nan_to_num(weight / scales)).reshape(kernel_volume, -1, 2, width // LANES, LANES)
        panels = allocate_aligned(weight.size // LANES, LANES, np.int16)
        panels[:] = quantized.transpose(0, 3, 1, 4, 2).reshape(-1, LANES)
        return cls(panels.reshape(kernel_volume, -1, in_channels, LANES), scales, pad_channels(bias))

    @classmethod
    def from_affine(cls, scales: Array, bias: Array) -> "Int16Weights":
        """Return the weights of an operation that multiplies by no matrix."""
        return cls(np.empty((0, 0, 0, LANES), np.int16), pad_channels(scales), pad_channels(bias))


class Int16Epilogue(NamedTuple):
    """Like `ops.Epilogue`, with a quantized residual."""

    residual: Activations = Activations()
    residual_indices: Array = NO_INDICES
    negative_slope: float = 1.0


def quantize_activations(values: Array, keeps_values: bool, pool: ComputePool) -> Activations:
    out = _allocate_activations(len(values), values.shape[1], has_values=False, has_quantized=True)
    pool.map(
        lambda row_range: int16_kernels.quantize_rows(*row_range, out.quantized, out.scales, values, 0),
        split_row_ranges(len(values), values.size * 16, pool),
    )
    return out._replace(values=values) if keeps_values else out


def run_operation(
    x: Activations,
    weights: Int16Weights,
    kernel_map: KernelMap,
    epilogue: Int16Epilogue,
    pool: ComputePool,
    counts: Array = NO_TABLE,
    has_values: bool = True,
    has_quantized: bool = False,
) -> Activations:
    """Convolve the quantized form of `x` or, if `weights` has no panels, pool it, weighted by any `counts`.

    `has_values` and `has_quantized` select the forms of the result.
    """
    row_count, width = kernel_map.row_count or len(x.quantized), len(weights.bias)
    out, residual = _allocate_activations(row_count, width, has_values, has_quantized), epilogue.residual
    arrays = (*out, x.quantized, x.scales, residual.quantized, residual.scales, epilogue.residual_indices)
    arguments: tuple[Any, ...] = (
        *arrays,
        epilogue.negative_slope,
        *weights,
        *kernel_map[:2],
        kernel_map.slot_count,
        counts,
    )
    multiply_count = max(len(kernel_map.pairs), row_count) * max(weights.panels.shape[2], 32) * width

    def compute_range(row_range: tuple[int, int]) -> None:
        range_arguments: tuple[Any, ...] = (*arguments, allocate_aligned(TILE_ROWS, width))
        int16_kernels.compute_rows(*row_range, *range_arguments)

    pool.map(compute_range, split_row_ranges(row_count, multiply_count, pool))
    return out


def _allocate_activations(row_count: int, width: int, has_values: bool, has_quantized: bool) -> Activations:
    values = allocate_aligned(row_count, width) if has_values else NO_VALUES
    if not has_quantized:
        return Activations(values)
    return Activations(values, allocate_aligned(row_count, width, np.int16), np.empty(row_count, np.float32))
