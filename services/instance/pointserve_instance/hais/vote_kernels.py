"""Kernels that average the backbone's per-voxel outputs over augmentations, for each point."""

import numpy as np

from pointserve.cloud import Array
from pointserve.runtime.jit import jit


@jit
def gather_shifted_logits(logits: Array, voxel_indices: Array, out: Array) -> None:
    """Write each point's logits, minus their maximum, to `out`."""
    for i in range(len(voxel_indices)):
        voxel, maximum = voxel_indices[i], logits[voxel_indices[i], 0]
        for column in range(logits.shape[1]):
            maximum = max(maximum, logits[voxel, column])
        for column in range(logits.shape[1]):
            out[i, column] = logits[voxel, column] - maximum


@jit
def accumulate_probabilities(
    exponentials: Array, weight: float, probabilities: Array, labels: Array, confidence: Array
) -> None:
    """Add `weight` times the normalized `exponentials` to `probabilities`, and store each row's argmax and maximum."""
    for i in range(len(exponentials)):
        total = np.float32(0)
        for column in range(exponentials.shape[1]):
            total += exponentials[i, column]
        scale, label, maximum = np.float32(weight) / total, 0, np.float32(-1)
        for column in range(exponentials.shape[1]):
            probabilities[i, column] = probability = probabilities[i, column] + scale * exponentials[i, column]
            label, maximum = column if probability > maximum else label, max(maximum, probability)
        labels[i], confidence[i] = label, maximum
