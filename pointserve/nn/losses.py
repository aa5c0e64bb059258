"""Segmentation losses and label statistics. Points with the label -1 are ignored."""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from pointserve.cloud import Array
from pointserve.errors import InvalidInput


def compute_lovasz_softmax(logits: Tensor, labels: Tensor) -> Tensor:
    """Return a convex surrogate for 1 - IoU (Berman et al., 2018), averaged over the classes present."""
    one_hot = labels == torch.arange(logits.shape[1], device=labels.device)[:, None]
    present_classes = one_hot.any(1).nonzero()[:, 0]
    one_hot, probabilities = one_hot[present_classes], logits.float().T.softmax(0)[present_classes]
    errors = (one_hot.float() - probabilities).abs() * (labels >= 0)
    with torch.no_grad():
        # On a CPU, NumPy sorts several times as fast as torch.
        order = (-errors).argsort(dim=1) if errors.is_cuda else torch.from_numpy((-errors).numpy().argsort(axis=1))
        positive_counts = one_hot.sum(1, keepdim=True)
        # iou[k] is the IoU if the k + 1 largest errors are misclassified. Each error is weighted by its decrement.
        false_negatives = _compute_row_cumsum(one_hot.gather(1, order))
        false_positives = torch.arange(1, len(labels) + 1, device=labels.device) - false_negatives
        iou = (positive_counts - false_negatives) / (positive_counts + false_positives)
        iou_decrements = -iou.diff(dim=1, prepend=torch.ones_like(iou[:, :1]))
        error_weights = torch.empty_like(iou_decrements).scatter_(1, order, iou_decrements)
    return (errors * error_weights).sum() / max(len(present_classes), 1)


def _compute_row_cumsum(flags: Tensor) -> Tensor:
    # One flat cumsum, because a GPU computes each of a few long rows on a single multiprocessor.
    counts = flags.flatten().cumsum(0).view_as(flags)
    return counts - (counts[:, :1] - flags[:, :1].long())


def compute_segmentation_loss(
    logits: Tensor, labels: Tensor, class_weights: Tensor, lovasz_weight: float = 1.0
) -> Tensor:
    """Return weighted cross-entropy plus Lovász-softmax, or zero if no point is labelled."""
    safe_labels = labels.clamp(min=0)
    weights = class_weights[safe_labels] * (labels >= 0)
    negative_log_likelihood = -functional.log_softmax(logits.float().T, 0).gather(0, safe_labels[None])[0]
    return (negative_log_likelihood * weights).sum() / weights.sum().clamp(
        min=1e-6
    ) + lovasz_weight * compute_lovasz_softmax(logits, labels)


def compute_majority_labels(labels: Tensor, voxel_indices: Tensor, voxel_count: int, class_count: int) -> Tensor:
    """Return the most frequent label among each voxel's points, or -1 if none is labelled."""
    votes = torch.zeros(voxel_count * class_count, device=labels.device)
    votes.index_add_(0, voxel_indices.long() * class_count + labels.clamp(min=0), (labels >= 0).float())
    max_votes, label = votes.view(voxel_count, class_count).max(1)
    return label.masked_fill(max_votes == 0, -1)


def compute_class_weights(labels: Iterable[Array], class_count: int) -> Tensor:
    """Return cbrt(largest class count / class count) for each class, with the ratio capped at 10,000."""
    counts = np.sum(
        [np.bincount(sample_labels.astype(int) + 1, minlength=class_count + 1)[1:] for sample_labels in labels], axis=0
    )
    if not counts.any():
        raise InvalidInput("no point of the training data has a label")
    return torch.tensor(np.cbrt(counts.max() / np.maximum(counts, counts.max() / 10_000)), dtype=torch.float32)
