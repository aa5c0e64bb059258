"""HAIS's two sparse U-Nets. Their kernel maps are those of `build_unet_kernel_maps`.

The modules' attribute names are keys in stored weights.
"""

from collections.abc import Mapping
from functools import partial

from torch import Tensor, nn

from pointserve.nn.layers import BatchNormReLU, SparseConv
from pointserve.sparse.grid_spec import STRIDED_KERNEL_VOLUME, SUBMANIFOLD_KERNEL_VOLUME
from pointserve_instance.hais.config import NetworkConfig

BATCH_NORM_EPS = 1e-4
Inputs = Mapping[str, Tensor]

_make_activation = partial(BatchNormReLU, eps=BATCH_NORM_EPS)
_make_linear = partial(SparseConv, bias=False, eps=BATCH_NORM_EPS)
_make_conv = partial(_make_linear, kernel_volume=SUBMANIFOLD_KERNEL_VOLUME)


class ResidualBlock(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.start = _make_activation(width)
        self.first = _make_conv(width, width, norm_after=True, negative_slope=0.0)
        self.second = _make_conv(width, width)

    def forward(self, x: Tensor, neighbours: Tensor) -> Tensor:
        out: Tensor = self.second(self.first(self.start(x), neighbours), neighbours, x)
        return out


class SkipFusionBlock(nn.Module):
    """A residual block on [skip, upsampled], with its weights split so that nothing is concatenated."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.start = nn.ModuleList(_make_activation(width) for _ in range(2))
        self.first = nn.ModuleList(_make_conv(width, width) for _ in range(2))
        self.direct = nn.ModuleList(_make_linear(width, width) for _ in range(2))
        self.middle, self.second = _make_activation(width), _make_conv(width, width)

    def forward(self, skip: Tensor, upsampled: Tensor, neighbours: Tensor) -> Tensor:
        mixed = self.first[1](self.start[1](upsampled), neighbours, self.first[0](self.start[0](skip), neighbours))
        out: Tensor = self.second(self.middle(mixed), neighbours, self.direct[1](upsampled, None, self.direct[0](skip)))
        return out


class UNetLevel(nn.Module):
    """One level of a U-Net. `inner` holds the coarser levels."""

    def __init__(self, widths: tuple[int, ...], block_count: int, level: int = 0) -> None:
        super().__init__()
        self.level, self.is_last, width = level, len(widths) == 1, widths[0]
        self.head = nn.ModuleList(ResidualBlock(width) for _ in range(block_count))
        if not self.is_last:
            self.leave = _make_activation(width)
            self.down = _make_linear(width, widths[1], kernel_volume=STRIDED_KERNEL_VOLUME)
            self.inner = UNetLevel(widths[1:], block_count, level + 1)
            self.back = _make_activation(widths[1])
            self.up = _make_linear(widths[1], width, kernel_volume=STRIDED_KERNEL_VOLUME)
            self.join = SkipFusionBlock(width)
            self.tail = nn.ModuleList(ResidualBlock(width) for _ in range(block_count - 1))

    def forward(self, x: Tensor, inputs: Inputs) -> Tensor:
        level, next_level, neighbours = self.level, self.level + 1, inputs[f"neighbours_{self.level}"]
        for block in self.head:
            x = block(x, neighbours)
        if self.is_last:
            return x
        coarse = self.inner(self.down(self.leave(x), inputs[f"down_{level}_{next_level}"]), inputs)
        out: Tensor = self.join(x, self.up(self.back(coarse), inputs[f"up_{next_level}_{level}"]), neighbours)
        for block in self.tail:
            out = block(out, neighbours)
        return out


def _make_head(width: int, output_count: int, has_batch_norm: bool = True) -> nn.Sequential:
    return nn.Sequential(
        SparseConv(width, width, norm_after=has_batch_norm, negative_slope=0.0, eps=BATCH_NORM_EPS),
        SparseConv(width, output_count),
    )


class Backbone(nn.Module):
    """Predicts each voxel's class logits, its offset to its instance's centre, and its features."""

    def __init__(self, network_config: NetworkConfig, class_count: int) -> None:
        super().__init__()
        width = network_config.widths[0]
        self.stem = _make_conv(network_config.feature_count, width)
        self.unet = UNetLevel(network_config.widths, network_config.blocks)
        self.end = _make_activation(width)
        self.semantic, self.offset = _make_head(width, class_count), _make_head(width, 3)

    def forward(self, inputs: Inputs) -> tuple[Tensor, Tensor, Tensor]:
        features = self.end(self.unet(self.stem(inputs["features"], inputs["neighbours_0"]), inputs))
        return self.semantic(features), self.offset(features), features


class IntraInstanceNetwork(nn.Module):
    """Predicts each voxel's mask logit, and the features that a proposal is scored from."""

    def __init__(self, network_config: NetworkConfig) -> None:
        super().__init__()
        width = network_config.widths[0]
        self.unet, self.end = UNetLevel((width, network_config.refiner), network_config.blocks), _make_activation(width)
        self.mask = _make_head(width, 1, has_batch_norm=False)

    def forward(self, inputs: Inputs) -> tuple[Tensor, Tensor]:
        features = self.end(self.unet(inputs["features"], inputs))
        return self.mask(features), features


class HaisNetwork(nn.Module):
    def __init__(self, network_config: NetworkConfig, class_count: int) -> None:
        super().__init__()
        self.backbone = Backbone(network_config, class_count)
        self.refiner = IntraInstanceNetwork(network_config)
        self.score = nn.Linear(network_config.widths[0], 1)
