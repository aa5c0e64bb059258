"""A small PointNet that scores both directions of each axis as up."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from pointserve.nn.dense import Dense, init_weight, make_linear
from pointserve_partseg.preprocessing.up_axis.inputs import FEATURE_COUNT


class UpAxisNetwork(nn.Module):
    """Outputs `logits`, in the order of `DIRECTIONS`. The three axes share their weights.

    Attribute names are the tensor names in model.onnx.
    """

    def __init__(self, width: int = 64, pooled_width: int = 192, head_width: int = 128) -> None:
        super().__init__()
        self.first, self.whole = Dense(FEATURE_COUNT, width), init_weight(width, width)
        self.second, self.pool = Dense(width, width), Dense(width, pooled_width)
        self.own, self.others = Dense(pooled_width + width, head_width), init_weight(head_width, head_width)
        self.compare, self.ends = Dense(head_width, head_width), make_linear(head_width, 2)

    def forward(self, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        x = self.first(inputs["features"].transpose(2, 3).contiguous())
        x = self.second(x, x.mean(2, keepdim=True) @ self.whole)
        x = self.own(torch.cat([self.pool.forward_max_pool(x), x.mean(2)], 2))
        logits, is_flipped = self.ends(x + self.compare(x, x.mean(1, keepdim=True) @ self.others)), inputs["flipped"]
        return {"logits": torch.lerp(logits, logits.roll(1, 2), is_flipped[..., None]).flatten(1)}
