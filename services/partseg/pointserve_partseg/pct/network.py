"""PCT, SPCT and NPCT as one module. Sampling and grouping indices are inputs: see `inputs.py`.

The names of parameters and submodules are stored weight keys.
"""

from collections.abc import Mapping
from itertools import pairwise

import torch
from torch import Tensor, nn

from pointserve.nn.dense import ChannelsLastBatchNorm, Dense, init_weight, lookup_batched_rows, make_linear
from pointserve_partseg.pct.config import NetworkConfig, PctTask

LEAKY_RELU_SLOPE = 0.2
ATTENTION_LAYER_COUNT = 4


class NeighbourEmbedding(nn.Module):
    """The first layer is linear in [neighbour − centre, centre], so it runs once per point, before the gather."""

    def __init__(self, input_width: int, width: int, offset_gain: float) -> None:
        super().__init__()
        self.difference, self.centre = init_weight(input_width, width), init_weight(input_width, width)
        self.offset, self.gain = init_weight(3, width) if offset_gain else None, offset_gain
        self.norm, self.second = ChannelsLastBatchNorm(width), Dense(width, width)

    def forward(self, x: Tensor, xyz: Tensor, centres: Tensor, neighbours: Tensor) -> Tensor:
        point_terms = x @ self.difference
        if self.offset is not None:
            point_terms = point_terms + xyz @ (self.offset * self.gain)
        centre_terms = lookup_batched_rows(x, centres) @ self.centre - lookup_batched_rows(point_terms, centres)
        if self.training:
            grouped = self.norm(lookup_batched_rows(point_terms, neighbours) + centre_terms[:, :, None])
        else:
            grouped = (
                lookup_batched_rows(point_terms * self.norm.get_affine()[0], neighbours)
                + self.norm(centre_terms)[:, :, None]
            )
        return self.second.forward_max_pool(grouped.relu())


class Attention(nn.Module):
    def __init__(self, width: int, offset: bool) -> None:
        super().__init__()
        self.query, self.offset = init_weight(width, width // 4), offset  # queries and keys share one weight
        self.value, self.out = make_linear(width, width), Dense(width, width, bias=True)

    def forward(self, x: Tensor) -> Tensor:
        with torch.autocast(x.device.type, enabled=False):  # the energies are not scaled
            query = x.float() @ self.query
            energy = query @ query.transpose(1, 2)
            if self.offset:
                weights = energy.softmax(2).transpose(1, 2)
                residual = x - weights @ self.value(x.float()) / (1e-9 + weights.sum(2, keepdim=True))
            else:
                residual = (energy * self.query.shape[1] ** -0.5).softmax(2) @ self.value(x.float())
        out: Tensor = x + self.out(residual)
        return out


class FeaturePropagation(nn.Module):
    """Interpolates a level's features back to the points from which its centres were sampled."""

    def __init__(self, coarse_width: int, skip_width: int, width: int) -> None:
        super().__init__()
        self.coarse, self.join = init_weight(coarse_width, width), Dense(skip_width, width)

    def forward(self, coarse: Tensor, skip: Tensor, sources: Tensor, weights: Tensor) -> Tensor:
        out: Tensor = self.join(skip, (lookup_batched_rows(coarse @ self.coarse, sources) * weights[..., None]).sum(2))
        return out


class PctNetwork(nn.Module):
    """Outputs `logits`, per shape or per point.

    An object model trained here also outputs `upright`, the logit that z is up. A part model outputs `categories`,
    and uses their argmax where the one-hot input `category` is all zeros.
    """

    def __init__(self, config: NetworkConfig, task: PctTask, class_count: int, category_count: int = 0) -> None:
        super().__init__()
        self.config, self.task = config, task
        widths = [config.stem[-1], *(group.width for group in config.groups)]
        width, (first_width, second_width) = widths[-1], config.head
        self.stem = nn.Sequential(*(Dense(*pair) for pair in pairwise((config.features, *config.stem))))
        self.groups = nn.ModuleList(NeighbourEmbedding(*pair, config.relative) for pair in pairwise(widths))
        self.lead = nn.Sequential(*(Dense(width, width) for _ in range(config.lead)))
        self.position = make_linear(3, width) if config.position else None
        self.attention = nn.ModuleList(Attention(width, config.offset) for _ in range(ATTENTION_LAYER_COUNT))
        self.fuse = Dense(
            (ATTENTION_LAYER_COUNT + bool(config.groups)) * width, config.fused, negative_slope=LEAKY_RELU_SLOPE
        )
        self.dropout = nn.Dropout(config.dropout)
        if task == "classify":
            self.first, self.second = (
                Dense(config.fused, first_width, negative_slope=LEAKY_RELU_SLOPE),
                Dense(first_width, second_width, bias=True, negative_slope=LEAKY_RELU_SLOPE),
            )
        else:
            self.first, self.whole = Dense(config.fused, first_width), init_weight(2 * config.fused, first_width)
            coarse_widths = [second_width] * (len(config.groups) - 1) + [first_width]
            self.spreads = nn.ModuleList(
                FeaturePropagation(coarse_width, skip_width, second_width)
                for coarse_width, skip_width in zip(coarse_widths, widths[:-1], strict=False)
            )
            self.second = Dense(second_width if config.groups else first_width, second_width)
        self.classify = make_linear(second_width, class_count)
        self.category = (
            nn.Sequential(make_linear(category_count, 64, LEAKY_RELU_SLOPE), make_linear(64, first_width))
            if category_count
            else None
        )
        self.about = None  # the auxiliary head, for `upright` and `categories`
        if task != "segment" and not config.as_given:
            self.about = nn.Sequential(Dense(config.fused, 64), make_linear(64, 1 + category_count))

    def forward(self, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        xyz, levels = inputs["points"][..., :3], [self.stem(inputs["points"])]
        for i, group in enumerate(self.groups):
            levels.append(group(levels[-1], xyz, inputs[f"centres_{i}"], inputs[f"neighbours_{i}"]))
            xyz = lookup_batched_rows(xyz, inputs[f"centres_{i}"])
        x, layers = self.lead(levels[-1]), []
        position = None if self.position is None else self.position(xyz)
        for attention in self.attention:
            layers.append(x := attention(x if position is None else x + position))
        concatenated = torch.cat(layers + levels[1:][-1:], 2)
        fused = None if self.task == "classify" else self.fuse(concatenated)
        pooled = self.fuse.forward_max_pool(concatenated) if fused is None else fused.amax(1)

        outputs = {}
        if self.about is not None:
            auxiliary = self.about(pooled)
            outputs = {"upright": auxiliary[:, 0]} | ({} if self.category is None else {"categories": auxiliary[:, 1:]})
        if fused is None:
            return {"logits": self.classify(self.dropout(self.second(self.dropout(self.first(pooled)))))} | outputs
        context = torch.cat([pooled, fused.mean(1)], 1) @ self.whole
        if self.category is not None:
            one_hot, category_logits = inputs["category"], outputs["categories"]
            predicted_one_hot = (category_logits >= category_logits.amax(1, keepdim=True)).float()
            context = context + self.category(one_hot + predicted_one_hot * (1 - one_hot.sum(1, keepdim=True)))
        x = self.dropout(self.first(fused, context[:, None]))
        for i, propagation in reversed(list(enumerate(self.spreads))):
            x = propagation(x, levels[i], inputs[f"sources_{i}"], inputs[f"shares_{i}"])
        return {"logits": self.classify(self.second(x))} | outputs
