"""Launches the GPU kernels on torch tensors."""

from typing import NamedTuple

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from pointserve.engines.cuda import kernels


class RowCount(NamedTuple):
    """A buffer of `capacity` rows, of which the first `valid_count` (a device scalar; None means all) are valid."""

    capacity: int
    valid_count: Tensor | None = None


class Epilogue(NamedTuple):
    """The residual addition and leaky ReLU that are fused into the end of a kernel."""

    residual: Tensor | None = None
    residual_indices: Tensor | None = None
    negative_slope: float = 1.0


NO_EPILOGUE = Epilogue()


def _get_block_size(size: int, max_size: int) -> int:
    return int(min(max(next_power_of_2(size), 16), max_size))


def run_conv(
    x: Tensor,
    weight: Tensor,
    table: Tensor | None,
    bias: Tensor | None = None,
    epilogue: Epilogue = NO_EPILOGUE,
    rows: RowCount | None = None,
    dtype: torch.dtype | None = None,
) -> Tensor:
    capacity, count = rows or RowCount(len(x) if table is None else table.shape[1])
    kernel_volume, in_channels, width = weight.shape
    out = x.new_empty(capacity, width, dtype=dtype)
    block_rows, block_columns = 64, _get_block_size(width, 128)
    block_channels = _get_block_size(in_channels, 128 // x.element_size())
    kernels.convolve_rows[cdiv(capacity, block_rows), cdiv(width, block_columns)](
        out,
        x,
        table,
        *epilogue,
        count,
        capacity,
        weight,
        bias,
        kernel_volume,
        in_channels,
        width,
        block_rows,
        block_channels,
        block_columns,
        num_stages=5 if kernel_volume > 1 and block_columns <= 64 else 3,
    )
    return out


def compute_weight_gradient(x: Tensor, grad: Tensor, table: Tensor) -> Tensor:
    in_channels, (row_count, width) = x.shape[1], grad.shape
    out = x.new_zeros(len(table), in_channels, width, dtype=torch.float32)
    block_rows, iterations, tile_size = 64, 32, _get_block_size(max(in_channels, width), 64)
    kernels.accumulate_weight_gradient[
        cdiv(row_count, block_rows * iterations), len(table), cdiv(in_channels, tile_size) * cdiv(width, tile_size)
    ](out, x, grad, table, row_count, in_channels, width, block_rows, iterations, tile_size)
    return out


def _get_block_arguments(width: int) -> tuple[int, int, int]:
    """Return the WIDTH, BLOCK_ROWS and BLOCK_COLUMNS of a kernel whose blocks span complete rows."""
    block_columns = int(next_power_of_2(width))
    return width, max(1, 1024 // block_columns), block_columns


def run_average_pool(
    x: Tensor, table: Tensor | None, counts: Tensor | None, epilogue: Epilogue, rows: RowCount
) -> Tensor:
    out, block_arguments = x.new_empty(rows.capacity, x.shape[1]), _get_block_arguments(x.shape[1])
    slot_count = len(table) if table is not None and table.ndim == 2 else 1
    kernels.average_pool_rows[(cdiv(rows.capacity, block_arguments[1]),)](
        out, x, table, *epilogue, rows.valid_count, rows.capacity, counts, slot_count, *block_arguments
    )
    return out


def run_scatter_mean(x: Tensor, voxel_indices: Tensor, points: RowCount, voxels: RowCount) -> Tensor:
    out, block_arguments = x.new_empty(voxels.capacity, x.shape[1]), _get_block_arguments(x.shape[1])
    sums, point_counts = torch.zeros_like(out, dtype=torch.int64), voxel_indices.new_zeros(voxels.capacity)
    kernels.accumulate_voxel_sums[(cdiv(points.capacity, block_arguments[1]),)](
        sums, point_counts, x, voxel_indices, points.valid_count, points.capacity, *block_arguments
    )
    kernels.compute_voxel_means[(cdiv(voxels.capacity, block_arguments[1]),)](
        out, sums, point_counts, voxels.valid_count, voxels.capacity, *block_arguments
    )
    return out
