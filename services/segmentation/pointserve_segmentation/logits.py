"""Converts a network's logits to labels and their probabilities."""

import numba
import numpy as np

from pointserve.cloud import Array
from pointserve.runtime.jit import jit_with_signatures, make_strided_array_type

MIN_RELATIVE_LOGIT = -16.0  # a class this far below the top one does not change a float32 sum of probabilities


@jit_with_signatures((make_strided_array_type(numba.float32, 2), numba.boolean[::1]))
def classify_logits(logits: Array, needs_confidence: Array) -> tuple[Array, Array]:
    """Return each row's int16 argmax, and its softmax probability if that class `needs_confidence`, or else 0."""
    labels, confidence = np.empty(len(logits), np.int16), np.zeros(len(logits), np.float32)
    for row in range(len(logits)):
        label, max_logit = 0, logits[row, 0]
        for column in range(1, logits.shape[1]):
            if logits[row, column] > max_logit:
                label, max_logit = column, logits[row, column]
        labels[row] = label
        if needs_confidence[label]:
            total = np.float32(0)
            for column in range(logits.shape[1]):
                if logits[row, column] - max_logit > MIN_RELATIVE_LOGIT:
                    total += np.exp(logits[row, column] - max_logit)
            confidence[row] = 1 / total
    return labels, confidence


@jit_with_signatures((make_strided_array_type(numba.float32, 2), numba.int16[::1]))
def find_runner_ups(logits: Array, labels: Array) -> Array:
    """Return each row's int16 argmax over the classes other than its label."""
    runner_ups = labels.copy()
    for row in range(len(logits)):
        runner_up, max_logit = int(labels[row]), -np.inf
        for column in range(logits.shape[1]):
            if logits[row, column] > max_logit and column != labels[row]:
                runner_up, max_logit = column, logits[row, column]
        runner_ups[row] = runner_up
    return runner_ups
