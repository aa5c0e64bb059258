"""The aggregator's lazy quadruplet loss."""

import torch
from torch import Tensor, nn

from pointserve_placerec.aggregator.network import Aggregator

MARGINS = (0.5, 0.2)


class LazyQuadrupletLoss(nn.Module):
    def __init__(self, aggregator: Aggregator) -> None:
        super().__init__()
        self.aggregator = aggregator

    def forward(self, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        descriptors, is_same_location = self.aggregator(batch)["descriptor"].float(), batch["same"]
        distances = ((descriptors[:, None] - descriptors).square() + 1e-7).sum(2).sqrt()
        is_same_location = is_same_location.repeat_interleave(3, 0).repeat_interleave(3, 1)
        anchors = torch.arange(0, len(descriptors), 3, device=is_same_location.device)
        positive_distances = torch.maximum(distances[anchors, anchors + 1], distances[anchors, anchors + 2])
        negative_distances, hardest_negatives = distances[anchors].masked_fill(is_same_location[anchors], 2).min(1)
        # The second negative is random, as in the paper, and is a positive of neither the anchor nor the first.
        second_negatives = (
            torch.rand_like(distances[anchors])
            .masked_fill(is_same_location[anchors] | is_same_location[hardest_negatives], -1)
            .argmax(1)
        )
        negative_pair_distances = distances[hardest_negatives, second_negatives]
        return {
            "triplet": (positive_distances - negative_distances + MARGINS[0]).relu().mean(),
            "quadruplet": (positive_distances - negative_pair_distances + MARGINS[1]).relu().mean(),
        }
