"""2DPASS's training losses: the main head, a head on each stage, and multi-scale fusion-to-single distillation."""

from collections.abc import Sequence
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from pointserve.nn.losses import compute_lovasz_softmax, compute_majority_labels, compute_segmentation_loss
from pointserve.nn.table_builder import TableBuilder
from pointserve_segmentation.datasets.boxes import BACKGROUND_LABEL
from pointserve_segmentation.twodpass.network import TwoDPassNetwork
from pointserve_segmentation.twodpass.training.image_branch import ImageEncoder
from pointserve_segmentation.twodpass.training.training_scan import INTENSITY

DISTILLATION_WEIGHT = 0.05
BACKGROUND_WEIGHT = 2.0
RETENTION_TEMPERATURE = 2.0


def _make_classifier(in_features: int, class_count: int) -> nn.Module:
    return nn.Sequential(nn.Linear(in_features, 128), nn.ReLU(), nn.Linear(128, class_count))


class FusionBlock(nn.Module):
    """One stage's gated fusion of image and voxel features, and its classifier."""

    def __init__(self, width: int, class_count: int) -> None:
        super().__init__()
        self.learner, self.join, self.gate = (
            nn.Linear(width, width),
            nn.Linear(2 * width, width),
            nn.Linear(width, width),
        )
        self.head = _make_classifier(width, class_count)

    def forward(self, image_features: Tensor, voxel_features: Tensor) -> tuple[Tensor, Tensor]:
        joined = self.join(torch.cat([image_features, self.learner(voxel_features).relu()], 1))
        fused = (joined * self.gate(joined).sigmoid()).relu()
        return fused, self.head(fused)


def compute_distillation_loss(student: Tensor, teacher: Tensor) -> Tensor:
    """Return KL(teacher ‖ student), averaged over points and classes. No gradient flows to `teacher`."""
    student_log_probs, teacher_log_probs = student.float().log_softmax(1), teacher.detach().float().log_softmax(1)
    return functional.kl_div(student_log_probs, teacher_log_probs, reduction="none", log_target=True).mean()


def compute_background_loss(logits: Tensor, point_counts: Tensor, box_labels: Sequence[int]) -> Tensor:
    """Return the partial-label loss: the sum of -log P(class not in `box_labels`), each row `point_counts` times."""
    other_labels = [label for label in range(logits.shape[1]) if label not in box_labels]
    return ((logits.logsumexp(1) - logits[:, other_labels].logsumexp(1)) * point_counts).sum()


def compute_box_class_loss(logits: Tensor, row_indices: Tensor, labels: Tensor, box_labels: Sequence[int]) -> Tensor:
    """Return Lovász-softmax over `box_labels` and one class for all others, which `BACKGROUND_LABEL` belongs to.

    Point i has the logits in row `row_indices[i]`. A false positive outside the boxes then lowers its class's IoU.
    """
    other_labels = [label for label in range(logits.shape[1]) if label not in box_labels]
    merged_logits = torch.column_stack([logits[:, box_labels], logits[:, other_labels].logsumexp(1)])
    merged_labels = torch.full_like(labels, len(box_labels))
    for index, label in enumerate(box_labels):
        merged_labels[labels == label] = index
    is_known = labels != -1
    return compute_lovasz_softmax(merged_logits.index_select(0, row_indices[is_known]), merged_labels[is_known])


def compute_retention_loss(
    logits: Tensor, initial_logits: Tensor, point_counts: Tensor, box_labels: Sequence[int]
) -> Tensor:
    """Return KL(initial ‖ current) among the classes not in `box_labels`, averaged over each row's `point_counts`."""
    other_labels = [label for label in range(logits.shape[1]) if label not in box_labels]
    current, initial = (
        (values[:, other_labels].float() / RETENTION_TEMPERATURE).log_softmax(1) for values in (logits, initial_logits)
    )
    divergences = functional.kl_div(current, initial, reduction="none", log_target=True).sum(1)
    return RETENTION_TEMPERATURE**2 * (divergences * point_counts).sum() / point_counts.sum().clamp(min=1)


class TrainingObjective(nn.Module):
    class_weights: Tensor

    def __init__(
        self,
        network: TwoDPassNetwork,
        class_weights: Tensor,
        lovasz_weight: float,
        encoder: ImageEncoder | None,
        box_labels: Sequence[int] = (),
        freeze_norms: bool = False,
        with_stage_losses: bool = True,
        retention_weight: float = 0.0,
    ) -> None:
        super().__init__()
        self.network, self.encoder, self.lovasz_weight = network, encoder, lovasz_weight
        self.box_labels, self.freeze_norms, self.with_stage_losses = box_labels, freeze_norms, with_stage_losses
        self.retention_weight = retention_weight
        self.initial_network = deepcopy(network).requires_grad_(False) if retention_weight else None
        self.tables = TableBuilder(network.layout)
        self.register_buffer("class_weights", class_weights)
        width, stage_count, class_count = network.stem_voxels.weight.shape[2], len(network.stages), len(class_weights)
        self.stage_heads = nn.ModuleList(_make_classifier(width, class_count) for _ in range(stage_count))
        if encoder:
            self.fusions = nn.ModuleList(FusionBlock(width, class_count) for _ in range(stage_count))
            self.joint_head = _make_classifier(width * stage_count, class_count)

    def forward(self, batch: dict[str, Any]) -> dict[str, Tensor]:
        self.network.train(self.training and not self.freeze_norms)  # only its batch norms depend on the mode
        labels, kernel_maps = batch["labels"].long(), self.tables(batch["points"], batch["scan_indices"])
        point_features = kernel_maps["features"].clone()
        point_features[:, INTENSITY] *= batch["has_intensity"][batch["scan_indices"]]
        logits, features = self.network.encode(kernel_maps | {"features": point_features})
        # Logit adjustment: class weights bias the optimal logits by their logarithm. Adding that here leaves the
        # network's logits unbiased, so rare classes are learnt but not over-predicted.
        adjusted_logits = logits.float() + self.class_weights.log()
        output_indices = kernel_maps[f"voxel_{self.network.output_level}"].long()
        is_labelled = labels >= 0
        point_logits = adjusted_logits.index_select(0, output_indices[is_labelled])
        losses = {
            "main": compute_segmentation_loss(point_logits, labels[is_labelled], self.class_weights, self.lovasz_weight)
        }
        if 0 < len(self.box_labels) < len(self.class_weights):
            point_counts = torch.bincount(output_indices[labels == BACKGROUND_LABEL], minlength=len(logits))
            background_loss = compute_background_loss(adjusted_logits, point_counts, self.box_labels)
            losses["background"] = BACKGROUND_WEIGHT * background_loss / (labels != -1).sum().clamp(min=1)
            losses["boxes"] = compute_box_class_loss(logits.float(), output_indices, labels, self.box_labels)
        if self.initial_network:
            # It receives every scan's intensity, so it also teaches the network to do without.
            initial_logits = self.initial_network.eval()(kernel_maps)
            has_box = torch.isin(labels, labels.new_tensor(self.box_labels))
            point_counts = torch.bincount(output_indices[~has_box], minlength=len(logits))
            retention_loss = compute_retention_loss(logits, initial_logits, point_counts, self.box_labels)
            losses["retention"] = self.retention_weight * retention_loss
        if not (self.with_stage_losses or self.encoder):
            return losses

        voxel_indices = [kernel_maps[f"voxel_{stage.source}"] for stage in self.network.get_stages()]
        stage_logits = [head(stage) for head, stage in zip(self.stage_heads, features, strict=True)]
        stage_labels = [
            compute_majority_labels(labels, indices, *voxel_logits.shape)
            for indices, voxel_logits in zip(voxel_indices, stage_logits, strict=True)
        ]
        losses["stages"] = torch.stack(
            [self._compute_auxiliary_loss(*pair) for pair in zip(stage_logits, stage_labels, strict=True)]
        ).sum()
        if self.encoder and len(visible_indices := batch["visible_indices"]):
            image_features = self.encoder(batch["images"], batch["pixels"])
            visible_voxels = [indices[visible_indices].long() for indices in voxel_indices]
            losses |= self._compute_image_losses(
                image_features, features, stage_logits, visible_voxels, labels[visible_indices]
            )
        return losses

    def _compute_image_losses(
        self,
        image_features: list[Tensor],
        features: list[Tensor],
        stage_logits: list[Tensor],
        voxel_indices: list[Tensor],
        labels: Tensor,
    ) -> dict[str, Tensor]:
        """Compute the losses on the points in an image. Stages after the fourth reuse the deepest image features."""
        fused_features, fusion_losses, distillation_losses = [], [], []
        for i, fusion_block in enumerate(self.fusions):
            fused, logits = fusion_block(
                image_features[min(i, len(image_features) - 1)], features[i].index_select(0, voxel_indices[i])
            )
            fused_features.append(fused)
            fusion_losses.append(self._compute_auxiliary_loss(logits, labels))
            distillation_losses.append(
                compute_distillation_loss(stage_logits[i].index_select(0, voxel_indices[i]), logits)
            )
        return {
            "fusion": torch.stack(fusion_losses).mean()
            + self._compute_auxiliary_loss(self.joint_head(torch.cat(fused_features, 1)), labels),
            "distillation": DISTILLATION_WEIGHT * torch.stack(distillation_losses).mean(),
        }

    def _compute_auxiliary_loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        return compute_segmentation_loss(logits, labels, self.class_weights)
