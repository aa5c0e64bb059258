"""The training objective, which accepts labels that name several possible classes."""

import torch
from torch import Tensor, nn

from pointserve.nn.layers import gather_rows
from pointserve.nn.losses import compute_lovasz_softmax
from pointserve_segmentation.aerial.network import AerialNetwork

LOVASZ_WEIGHT = 0.5


class AerialLoss(nn.Module):
    def __init__(self, network: AerialNetwork) -> None:
        super().__init__()
        self.network = network

    def forward(self, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        voxel_features = gather_rows(self.network.backbone(batch), batch["voxel_indices"]).float()
        logits = self.network.head({"features": torch.cat([batch["point_features"], voxel_features], 1)}).float()
        class_indices = torch.arange(logits.shape[1], device=logits.device)[:, None]
        is_possible = batch["class_masks"] >> class_indices & 1
        likelihood = (logits.T.softmax(0) * is_possible).sum(0)
        labels = torch.where(is_possible.sum(0) == 1, (is_possible * class_indices).sum(0), -1)
        return {
            "cross_entropy": -(likelihood + 1e-12).log().mean(),
            "lovasz": LOVASZ_WEIGHT * compute_lovasz_softmax(logits, labels),
        }
