"""HAIS's semantic, offset, mask and score losses."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from pointserve.nn.layers import scatter_mean
from pointserve.nn.losses import compute_segmentation_loss
from pointserve.sparse.sorted_kernel_maps import build_unet_kernel_maps
from pointserve_instance.hais.aggregation import aggregate_proposals
from pointserve_instance.hais.config import ModelConfig
from pointserve_instance.hais.inputs import Proposals, voxelize_proposals
from pointserve_instance.hais.network import HaisNetwork

MAX_PROPOSAL_COUNT = 200
MIN_MASK_IOU = 0.5  # above it, a proposal contributes to the mask loss


class HaisLoss(nn.Module):
    class_weights: Tensor

    def __init__(self, network: HaisNetwork, config: ModelConfig, class_weights: Tensor) -> None:
        super().__init__()
        self.network, self.config = network, config
        self.register_buffer("class_weights", class_weights)

    def forward(self, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        logits, offsets, features = (
            output.float().index_select(0, batch["voxel"]) for output in self.network.backbone(batch)
        )
        in_instance = batch["instances"] >= 0
        errors = (offsets - batch["offsets"]).abs().sum(1) * in_instance
        losses = {
            "semantic": compute_segmentation_loss(logits, batch["labels"], self.class_weights),
            "offset": errors.sum() / in_instance.sum().clamp(min=1),
        }
        shifted_xyz = (batch["xyz"] + offsets.detach()).cpu().numpy()
        proposals = aggregate_proposals(shifted_xyz, logits.argmax(1).cpu().numpy(), self.config)[0]
        if len(proposals) < 2:  # batch norm needs two voxels on every level
            return losses
        return losses | self._compute_refinement_losses(
            proposals.select_range(0, min(len(proposals), MAX_PROPOSAL_COUNT)), features, batch
        )

    def _compute_refinement_losses(
        self, proposals: Proposals, features: Tensor, batch: dict[str, Tensor]
    ) -> dict[str, Tensor]:
        voxels = voxelize_proposals(batch["xyz"].cpu().numpy(), proposals, self.config.size)
        arrays = build_unet_kernel_maps(voxels, 2) | {
            "voxel": voxels.inverse_indices,
            "point_indices": proposals.point_indices,
            "proposal_ids": proposals.get_proposal_ids(),
        }
        inputs = {name: torch.from_numpy(values).to(features.device) for name, values in arrays.items()}
        inputs["features"] = scatter_mean(features.index_select(0, inputs["point_indices"]), inputs["voxel"])
        mask_logits, refined = (
            output.float().index_select(0, inputs["voxel"]) for output in self.network.refiner(inputs)
        )
        mask_logits, proposal_ids = mask_logits[:, 0], inputs["proposal_ids"].long()
        true_ids = batch["instances"][inputs["point_indices"]]

        true_sizes = torch.bincount(batch["instances"] + 1)
        iou, matched_ids = _match_proposals(proposal_ids, true_ids, true_sizes, len(proposals))
        is_supervised = (iou > MIN_MASK_IOU)[proposal_ids]
        errors = functional.binary_cross_entropy_with_logits(
            mask_logits, (true_ids == matched_ids[proposal_ids]).float(), reduction="none"
        )
        in_mask = mask_logits.detach() >= 0
        features_by_proposal = (refined * in_mask[:, None]).split(np.diff(proposals.starts).tolist())
        pooled = torch.stack([values.max(0)[0] for values in features_by_proposal])
        target_iou = _match_proposals(proposal_ids[in_mask], true_ids[in_mask], true_sizes, len(proposals))[0]
        score_loss = functional.binary_cross_entropy_with_logits(self.network.score(pooled)[:, 0].float(), target_iou)
        return {"mask": (errors * is_supervised).mean(), "score": score_loss}


def _match_proposals(
    proposal_ids: Tensor, true_ids: Tensor, true_sizes: Tensor, proposal_count: int
) -> tuple[Tensor, Tensor]:
    """Return each proposal's highest IoU with a ground-truth instance, and that instance's id.

    `true_sizes[0]` counts the points of no instance.
    """
    pair_indices = proposal_ids * len(true_sizes) + true_ids + 1
    intersections = torch.bincount(pair_indices, minlength=proposal_count * len(true_sizes)).view(proposal_count, -1)
    iou = intersections / (intersections.sum(1, keepdim=True) + true_sizes - intersections).clamp(min=1)
    iou[:, 0] = 0
    best_iou, column = iou.max(1)
    return best_iou, column - 1
