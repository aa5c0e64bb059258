"""A sparse U-Net over voxels, and a head that classifies each point. Attribute names are keys in stored weights."""

from collections.abc import Mapping
from functools import partial

from torch import Tensor, nn

from pointserve.nn.layers import SparseConv
from pointserve.sparse.grid_spec import STRIDED_KERNEL_VOLUME, SUBMANIFOLD_KERNEL_VOLUME
from pointserve_segmentation.aerial.config import NetworkConfig
from pointserve_segmentation.aerial.inputs import FEATURE_COUNT

Inputs = Mapping[str, Tensor]
STEM_WIDTH = 48

# The batch norm, the residual and the activation all fuse into the convolution's kernel.
_make_linear = partial(SparseConv, bias=False, norm_after=True, negative_slope=0.1)
_make_conv = partial(_make_linear, kernel_volume=SUBMANIFOLD_KERNEL_VOLUME)
_make_strided_conv = partial(_make_linear, kernel_volume=STRIDED_KERNEL_VOLUME)


class UNetLevel(nn.Module):
    """A residual block, then the coarser levels in `inner`, whose result is added to it."""

    def __init__(self, widths: tuple[int, ...], level: int = 0) -> None:
        super().__init__()
        self.level, self.is_last, width = level, len(widths) == 1, widths[0]
        self.first, self.second = _make_conv(width, width), _make_conv(width, width)
        if not self.is_last:
            self.down, self.up = _make_strided_conv(width, widths[1]), _make_strided_conv(widths[1], width)
            self.inner, self.merge = UNetLevel(widths[1:], level + 1), _make_conv(width, width)

    def forward(self, x: Tensor, inputs: Inputs) -> Tensor:
        level, neighbours = self.level, inputs[f"neighbours_{self.level}"]
        out: Tensor = self.second(self.first(x, neighbours), neighbours, x)
        if not self.is_last:
            coarse = self.inner(self.down(out, inputs[f"down_{level}_{level + 1}"]), inputs)
            out = self.up(coarse, inputs[f"up_{level + 1}_{level}"], out)
            out = self.merge(out, neighbours, out)
        return out


class Backbone(nn.Module):
    def __init__(self, widths: tuple[int, ...]) -> None:
        super().__init__()
        self.stem = nn.Sequential(_make_linear(FEATURE_COUNT, STEM_WIDTH), _make_linear(STEM_WIDTH, widths[0]))
        self.unet = UNetLevel(widths)

    def forward(self, inputs: Inputs) -> Tensor:
        features: Tensor = self.unet(self.stem(inputs["features"]), inputs)
        return features


class PointHead(nn.Module):
    """Maps each point's own features, followed by its voxel's, to logits."""

    def __init__(self, feature_count: int, width: int, logit_count: int) -> None:
        super().__init__()
        self.hidden = nn.Sequential(_make_linear(feature_count, width), _make_linear(width, width))
        self.classify = SparseConv(width, logit_count)

    def forward(self, inputs: Inputs) -> Tensor:
        logits: Tensor = self.classify(self.hidden(inputs["features"]))
        return logits


class AerialNetwork(nn.Module):
    def __init__(self, config: NetworkConfig) -> None:
        super().__init__()
        self.backbone = Backbone(config.widths)
        self.head = PointHead(FEATURE_COUNT + config.widths[0], config.head_width, len(config.classes) + 1)
