"""A T-Net, a PointNet and Perceiver attention, as in Retriever but narrower."""

from collections.abc import Mapping
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from pointserve.nn.dense import init_weight, make_linear
from pointserve_placerec.search.descriptor import LEARNT_SIZE

WIDTH, LATENT_COUNT, BLOCK_COUNT, SELF_ATTENTIONS_PER_BLOCK = 64, 16, 2, 2


def _make_mlp(*widths: int) -> nn.Sequential:
    return nn.Sequential(
        *(layer for a, b in pairwise(widths) for layer in (make_linear(a, b), nn.LayerNorm(b), nn.ReLU()))
    )


class TNet(nn.Module):
    """Multiplies each row by a matrix predicted from all rows."""

    def __init__(self, input_width: int) -> None:
        super().__init__()
        # These names are stored weight keys: the per-point MLP, the global MLP and the output layer.
        self.each = _make_mlp(input_width, 32, WIDTH)
        self.whole = _make_mlp(WIDTH, WIDTH)
        self.out = make_linear(WIDTH, input_width**2)
        nn.init.zeros_(self.out.weight)

    def forward(self, rows: Tensor) -> Tensor:
        residual: Tensor = self.out(self.whole(self.each(rows).amax(1)))
        return rows + rows @ residual.view(-1, rows.shape[2], rows.shape[2])


class Attention(nn.Module):
    """Single-head attention. The key and value projections are applied on the latent side, which is cheaper."""

    def __init__(self) -> None:
        super().__init__()
        self.query, self.norm = init_weight(WIDTH, WIDTH), nn.LayerNorm(WIDTH)
        self.feed = nn.Sequential(make_linear(WIDTH, WIDTH), nn.GELU(), make_linear(WIDTH, WIDTH))

    def forward(self, latents: Tensor, context: Tensor) -> Tensor:
        weights = (latents @ self.query @ context.transpose(1, 2) * 0.5).softmax(-1)
        updated: Tensor = self.norm(latents + self.feed(weights @ context))
        return updated


class Aggregator(nn.Module):
    def __init__(self, feature_count: int) -> None:
        super().__init__()
        self.align, self.points = TNet(3 + feature_count), _make_mlp(3 + feature_count, WIDTH, WIDTH)
        self.latents = nn.Parameter(torch.randn(1, LATENT_COUNT, WIDTH))
        self.attentions = nn.ModuleList(Attention() for _ in range(BLOCK_COUNT * (1 + SELF_ATTENTIONS_PER_BLOCK)))
        self.head = make_linear(LATENT_COUNT * WIDTH, LEARNT_SIZE)

    def forward(self, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Return one unit descriptor per cloud, summed over its two opposite orientations."""
        points, latents = self.points(self.align(inputs["rows"].flatten(0, 1))), self.latents
        for i, attention in enumerate(self.attentions):
            latents = attention(latents, latents if i % (1 + SELF_ATTENTIONS_PER_BLOCK) else points)
        embeddings = self.head(latents.flatten(1)).view(-1, 2, LEARNT_SIZE)
        return {"descriptor": functional.normalize(embeddings.sum(1), dim=1)}
