"""The operations that sparse networks are built from. `pointserve.sparse.operator_graph.Op` defines each.

`trace` maps their arguments to graph nodes by position, so keep its table in step with these signatures.
"""

from contextlib import nullcontext

import torch
from torch import Tensor, nn
from torch.nn import functional

from pointserve.nn.sparse_conv import apply_sparse_conv


class SparseConv(nn.Module):
    """A sparse convolution, or a linear layer if `kernel_volume` is 1, with optional batch norms on either side."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        *,
        kernel_volume: int = 1,
        bias: bool = True,
        norm_before: bool = False,
        norm_after: bool = False,
        force_float32: bool = False,
        negative_slope: float = 1.0,
        eps: float = 1e-5,
    ) -> None:
        super().__init__()
        if norm_before and kernel_volume > 1:
            raise ValueError("norm_before needs kernel_volume=1: folding it would not shift absent neighbours")
        bound = (in_channels * kernel_volume) ** -0.5
        self.weight = nn.Parameter(torch.empty(kernel_volume, in_channels, out_channels).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.zeros(out_channels)) if bias else None
        self.before = nn.BatchNorm1d(in_channels, eps) if norm_before else nn.Identity()
        self.after = nn.BatchNorm1d(out_channels, eps) if norm_after else nn.Identity()
        self.force_float32, self.negative_slope, self.eps = force_float32, negative_slope, eps

    def forward(
        self,
        source: Tensor,
        table: Tensor | None = None,
        residual: Tensor | None = None,
        residual_indices: Tensor | None = None,
    ) -> Tensor:
        if table is None:
            # Mixed precision would round a raw coordinate of 50 m to 25 cm.
            with torch.autocast(source.device.type, enabled=False) if self.force_float32 else nullcontext():
                out = functional.linear(self.before(source), self.weight[0].T, self.bias)
        else:
            out = apply_sparse_conv(source, self.weight, table)
            out = out if self.bias is None else out + self.bias
        return _apply_epilogue(self.after(out), residual, residual_indices, self.negative_slope)


class BatchNormReLU(nn.BatchNorm1d):
    """Batch norm and ReLU on a residual sum, where the norm cannot be folded into a convolution."""

    negative_slope = 0.0

    def forward(self, source: Tensor) -> Tensor:
        return super().forward(source).relu()


def average_pool(source: Tensor, table: Tensor, counts: Tensor | None = None, residual: Tensor | None = None) -> Tensor:
    weights = (table >= 0 if counts is None else counts).float()
    slots, rows = weights.nonzero().unbind(1)
    normalized_weights = (weights / weights.sum(0))[slots, rows, None]
    weighted = source.index_select(0, table[slots, rows]) * normalized_weights
    out = weighted.new_zeros(table.shape[1], source.shape[1]).index_add_(0, rows, weighted)
    return _apply_epilogue(out.to(source.dtype), residual, None, 1.0)


def gather_rows(
    source: Tensor,
    table: Tensor | None = None,
    residual: Tensor | None = None,
    residual_indices: Tensor | None = None,
    negative_slope: float = 1.0,
) -> Tensor:
    return _apply_epilogue(_select_rows(source, table), residual, residual_indices, negative_slope)


def scatter_mean(source: Tensor, table: Tensor) -> Tensor:
    counts = torch.bincount(table)
    sums = source.new_zeros(len(counts), source.shape[1], dtype=torch.float32).index_add_(
        0, table.long(), source.float()
    )
    return (sums / counts[:, None]).to(source.dtype)


def _select_rows(values: Tensor, indices: Tensor | None) -> Tensor:
    # In float32, because the backward pass accumulates many rows into one.
    return values if indices is None else values.float().index_select(0, indices.long()).to(values.dtype)


def _apply_epilogue(
    out: Tensor, residual: Tensor | None, residual_indices: Tensor | None, negative_slope: float
) -> Tensor:
    if residual is not None:
        out = out + _select_rows(residual, residual_indices)
    return out if negative_slope == 1 else functional.leaky_relu(out, negative_slope)
