"""Layers for dense networks, written so that ONNX Runtime folds each batch norm into a weight matrix."""

import torch
from torch import Tensor, nn
from torch.nn import functional


class ChannelsLastBatchNorm(nn.BatchNorm1d):
    """Batch norm over the last axis of a tensor of any rank."""

    def forward(self, input: Tensor) -> Tensor:
        if self.training:
            return super().forward(input.flatten(0, -2)).view_as(input)
        scale, shift = self.get_affine()
        return input * scale + shift

    def get_affine(self) -> tuple[Tensor, Tensor]:
        """Return the scale and shift that this layer applies in evaluation mode."""
        assert self.running_mean is not None
        assert self.running_var is not None
        scale = self.weight / (self.running_var + self.eps).sqrt()
        return scale, self.bias - self.running_mean * scale


class Dense(nn.Module):
    """leaky_relu(norm(x @ weight + bias + residual), negative_slope) on the last axis. A slope of 1 is linear."""

    def __init__(
        self, in_channels: int, out_channels: int, *, bias: bool = False, norm: bool = True, negative_slope: float = 0.0
    ) -> None:
        super().__init__()
        self.weight = init_weight(in_channels, out_channels)
        self.bias = nn.Parameter(torch.zeros(out_channels)) if bias else None
        self.norm, self.negative_slope = ChannelsLastBatchNorm(out_channels) if norm else None, negative_slope

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        if self.norm is not None and not self.training and residual is None:
            weight, bias = self.fold_batch_norm()
            return self.apply_activation(x @ weight + bias)
        out = x @ self.weight
        for term in (self.bias, residual):
            out = out if term is None else out + term
        return self.apply_activation(out if self.norm is None else self.norm(out))

    def forward_max_pool(self, x: Tensor) -> Tensor:
        """Apply the layer and max-pool over axis -2. Only the pooled values are normalised and activated."""
        assert self.norm is not None and self.bias is None
        if self.training:
            sign = self.norm.weight.detach().sign()
            return self.apply_activation(self.norm(_pool_max(x @ (self.weight * sign)) * sign))
        weight, bias = self.fold_batch_norm()
        return self.apply_activation((x @ weight).amax(-2) + bias)

    def fold_batch_norm(self) -> tuple[Tensor, Tensor]:
        assert self.norm is not None
        scale, shift = self.norm.get_affine()
        return self.weight * scale, shift if self.bias is None else shift + self.bias * scale

    def apply_activation(self, x: Tensor) -> Tensor:
        return (
            x
            if self.negative_slope == 1
            else functional.leaky_relu(x, self.negative_slope)
            if self.negative_slope
            else x.relu()
        )


def _pool_max(x: Tensor) -> Tensor:
    """Max over axis -2 as a channels-last pooling, the only form whose forward and backward torch vectorises."""
    planes = x.reshape(1, -1, *x.shape[-2:]).permute(0, 3, 1, 2)
    return functional.max_pool2d(planes, (1, x.shape[-2])).permute(0, 2, 3, 1).reshape(*x.shape[:-2], -1)


def make_linear(in_channels: int, out_channels: int, negative_slope: float = 1.0) -> Dense:
    """Return a `Dense` layer with a bias and no batch norm."""
    return Dense(in_channels, out_channels, bias=True, norm=False, negative_slope=negative_slope)


def init_weight(in_channels: int, out_channels: int) -> nn.Parameter:
    return nn.Parameter(torch.empty(in_channels, out_channels).uniform_(-(in_channels**-0.5), in_channels**-0.5))


def lookup_rows(values: Tensor, indices: Tensor) -> Tensor:
    """Return `values[indices]`, for (N, C) `values` and `indices` of any shape."""
    return functional.embedding(indices, values)


def lookup_batched_rows(values: Tensor, indices: Tensor) -> Tensor:
    """Return `values[b, indices[b]]` for every b, for (B, N, C) `values`."""
    batch_offsets = torch.arange(indices.shape[0], device=indices.device) * values.shape[1]
    return lookup_rows(values.flatten(0, 1), indices.long() + batch_offsets.view(-1, *[1] * (indices.ndim - 1)))
