"""DEPOCO's architecture: three KPConv encoder blocks, and four decoder blocks that each upsample points."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.nn import functional

from pointserve.nn.dense import ChannelsLastBatchNorm, Dense, init_weight, lookup_rows, make_linear
from pointserve_placerec.compressor.config import CompressorConfig

NEGATIVE_SLOPE = 0.01
WIDTHS = (1, 16, 32, 32)
WIDTH = WIDTHS[-1]
Tensors = Mapping[str, Tensor]


class KPConvBlock(nn.Module):
    def __init__(self, input_width: int, output_width: int) -> None:
        super().__init__()
        self.before = (
            Dense(input_width, output_width, bias=True, negative_slope=NEGATIVE_SLOPE) if input_width > 1 else None
        )
        self.kernel = init_weight(27 * (output_width if input_width > 1 else 1), output_width)
        self.norm = ChannelsLastBatchNorm(output_width)
        self.after = Dense(output_width, output_width, bias=True, negative_slope=1)
        self.shortcut = (
            Dense(input_width, output_width, bias=True, negative_slope=1)
            if input_width != output_width
            else nn.Identity()
        )

    def forward(self, features: Tensor | None, kpconv_inputs: Tensors, block: int) -> Tensor:
        influence = kpconv_inputs[f"influence{block}"]
        if features is None or self.before is None:
            # Every input feature is 1. Two rows are used, since batch norm rejects a single row in training.
            gathered, shortcut = influence, self.shortcut(torch.ones(2, 1, device=influence.device))[0]
        else:
            gathered = (influence @ lookup_rows(self.before(features), kpconv_inputs[f"neighbours{block}"])).flatten(1)
            shortcut = self.shortcut(lookup_rows(features, kpconv_inputs[f"kept{block}"]))
        out = self.after(functional.leaky_relu(self.norm(gathered @ self.kernel), NEGATIVE_SLOPE))
        return functional.leaky_relu(out + shortcut, NEGATIVE_SLOPE)


class Encoder(nn.Module):
    def __init__(self, config: CompressorConfig) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(KPConvBlock(*WIDTHS[i : i + 2]) for i in range(3))
        self.head, self.is_bounded = make_linear(WIDTH, config.features), bool(config.levels)

    def forward(self, kpconv_inputs: Tensors) -> dict[str, Tensor]:
        features = None
        for i, block in enumerate(self.blocks):
            features = block(features, kpconv_inputs, i)
        features = self.head(features)
        return {"features": features.tanh() if self.is_bounded else features}


class UpsamplingBlock(nn.Module):
    def __init__(self, config: CompressorConfig, block: int) -> None:
        super().__init__()
        input_width = WIDTH if block else config.features
        self.child_count, self.max_offset = config.children[block], config.steps[block] / config.unit
        self.moves = nn.Sequential(
            make_linear(input_width, config.hidden, NEGATIVE_SLOPE), make_linear(config.hidden, 3 * self.child_count)
        )
        if block < 3 or not config.levels:  # only DEPOCO uses the last block's features, to correct positions
            self.features = nn.Sequential(
                make_linear(input_width, config.hidden, NEGATIVE_SLOPE),
                make_linear(config.hidden, WIDTH * self.child_count, NEGATIVE_SLOPE),
            )
        with torch.no_grad():  # with no normalization in eight layers, the default scale makes activations vanish
            for layer in self.modules():
                if isinstance(layer, Dense) and layer.negative_slope != 1:
                    layer.weight.mul_(6**0.5)

    def predict_offsets(self, features: Tensor, parents: Tensor | None = None) -> Tensor:
        offsets: Tensor = self.moves(features).tanh() * self.max_offset
        if parents is not None:
            offsets = offsets.reshape(-1, self.child_count, 3) + parents.reshape(-1, 1, 3)
        return offsets.reshape(-1, 3)

    def predict_child_features(self, features: Tensor) -> Tensor:
        children: Tensor = self.features(features).reshape(-1, WIDTH)
        return children


class Decoder(nn.Module):
    """Decodes `features` to the coarse `sketch` and `state`, or those two to the full `offsets`.

    All offsets are relative to the code's position.
    """

    def __init__(self, config: CompressorConfig) -> None:
        super().__init__()
        self.config, self.upsampling_blocks = config, [UpsamplingBlock(config, block) for block in range(4)]
        self.blocks = nn.ModuleList(self.upsampling_blocks)
        self.correction = None if config.levels else make_linear(WIDTH, 3)

    def forward(self, inputs: Tensors) -> dict[str, Tensor]:
        first, second, third, last = self.upsampling_blocks
        if "features" in inputs:
            state = first.predict_child_features(inputs["features"])
            coarse = second.predict_offsets(state, first.predict_offsets(inputs["features"]))
            return {
                "sketch": coarse.reshape(-1, self.config.coarse_points_per_code, 3),
                "state": state.reshape(-1, first.child_count, WIDTH),
            }
        features = second.predict_child_features(inputs["state"].reshape(-1, WIDTH))
        offsets, features = third.predict_offsets(features, inputs["sketch"]), third.predict_child_features(features)
        offsets = last.predict_offsets(features, offsets)
        if self.correction is not None:
            offsets = offsets + self.correction(last.predict_child_features(features))
        return {"offsets": offsets.reshape(-1, self.config.points_per_code, 3)}


class CompressorNetwork(nn.Module):
    def __init__(self, config: CompressorConfig) -> None:
        super().__init__()
        self.config, self.encoder, self.decoder = config, Encoder(config), Decoder(config)
