"""Differentiable sparse convolution (submanifold, strided or inverse) on the same kernels that serving uses."""

from collections.abc import Callable
from functools import cache, lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pointserve.engines.cpu import ops
from pointserve.runtime.compute_pool import ComputePool
from pointserve.sparse.grid_spec import SUBMANIFOLD_KERNEL_VOLUME

_get_compute_pool = cache(ComputePool)


def apply_sparse_conv(x: Tensor, weight: Tensor, table: Tensor) -> Tensor:
    """Return the sum over k of `x[table[k]] @ weight[k]`. An index of -1 contributes nothing."""
    if not x.is_cuda and not torch.is_grad_enabled():
        return _convolve_in_torch(x, weight, table)
    dtype = torch.get_autocast_dtype("cuda") if x.is_cuda and torch.is_autocast_enabled("cuda") else weight.dtype
    apply: Callable[..., Tensor] = _SparseConvFunction.apply
    return apply(x.to(dtype).contiguous(), weight.to(dtype).contiguous(), table)


def _convolve_in_torch(x: Tensor, weight: Tensor, table: Tensor) -> Tensor:
    """The reference implementation for export checks, which shares no code with any engine."""
    out = x.new_zeros(table.shape[1], weight.shape[2])
    for matrix, sources in zip(weight, table, strict=True):
        rows = (sources >= 0).nonzero()[:, 0]
        out.index_add_(0, rows, x.index_select(0, sources[rows]) @ matrix)
    return out


class _SparseConvFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, table: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight, table)
        ctx.kernels = _get_kernels(table)
        out: Tensor = ctx.kernels.convolve(x, weight)
        return out

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, Tensor, None]:
        (x, weight, table), grad = ctx.saved_tensors, grads[0].contiguous()
        if len(table) == SUBMANIFOLD_KERNEL_VOLUME:  # a submanifold map is its own transpose, with the kernel flipped
            kernels, weight = ctx.kernels, weight.flip(0)
        else:
            kernel_indices, rows = (table >= 0).nonzero().unbind(1)
            transposed_table = table.new_full((len(table), len(x)), -1)
            transposed_table[kernel_indices, table[kernel_indices, rows]] = rows.int()
            kernels = _get_kernels(transposed_table)
        return (
            kernels.convolve(grad, weight.transpose(1, 2).contiguous()),
            ctx.kernels.compute_weight_gradient(x, grad),
            None,
        )


class _CudaKernels:
    def __init__(self, table: Tensor) -> None:
        from pointserve.engines.cuda import ops as gpu_ops

        self.table, self.ops = table, gpu_ops

    def convolve(self, x: Tensor, weight: Tensor) -> Tensor:
        return self.ops.run_conv(x, weight, self.table)

    def compute_weight_gradient(self, x: Tensor, grad: Tensor) -> Tensor:
        return self.ops.compute_weight_gradient(x, grad, self.table)


class _CpuKernels:
    def __init__(self, table: Tensor) -> None:
        self.kernel_volume, self.kernel_map = len(table), ops.KernelMap.from_table(table.numpy())
        self.pool = _get_compute_pool(torch.get_num_threads())

    def convolve(self, x: Tensor, weight: Tensor) -> Tensor:
        width = weight.shape[2]
        packed = ops.PackedWeights.from_dense(_to_float32_array(weight), np.zeros(width, np.float32))
        return torch.from_numpy(
            ops.run_conv(_to_float32_array(x), packed, self.kernel_map, ops.Epilogue(), self.pool)[:, :width]
        ).to(x.dtype)

    def compute_weight_gradient(self, x: Tensor, grad: Tensor) -> Tensor:
        return torch.from_numpy(
            ops.compute_weight_gradient(
                _to_float32_array(x), _to_float32_array(grad), self.kernel_map, self.kernel_volume, self.pool
            )
        )


_get_cpu_kernels = lru_cache(1)(_CpuKernels)  # a level's consecutive convolutions share one kernel map


def _get_kernels(table: Tensor) -> _CpuKernels | _CudaKernels:
    return _CudaKernels(table) if table.is_cuda else _get_cpu_kernels(table)


def _to_float32_array(values: Tensor) -> Any:
    return values.detach().float().numpy()
