"""Moves each point's building logit towards the labels of the points above, below and beside it."""

import numpy as np

from pointserve.cloud import Array
from pointserve.runtime.jit import jit

COLUMN_SIZE_M = 0.5
VOTE_WEIGHT, BUILDING_BIAS = 2.0, 0.2  # in logits


@jit
def smooth_building_logits(xyz: Array, logits: Array, building_label: int) -> None:
    """Update `logits` with the votes of the 3 x 3 columns around each point. `xyz` has x and y from 0."""
    max_x = max_y = 0.0
    for index in range(len(logits)):
        max_x, max_y = max(max_x, xyz[index, 0]), max(max_y, xyz[index, 1])
    # The votes for and against building, with an empty border.
    votes = np.zeros((int(max_x / COLUMN_SIZE_M) + 3, int(max_y / COLUMN_SIZE_M) + 3, 2), np.int32)
    margins = np.empty(len(logits), np.float32)
    for index in range(len(logits)):
        max_logit = np.float32(-np.inf)
        for label in range(logits.shape[1]):
            max_logit = max_logit if label == building_label else max(max_logit, logits[index, label])
        margins[index] = logits[index, building_label] - max_logit
        i, j = int(xyz[index, 0] / COLUMN_SIZE_M), int(xyz[index, 1] / COLUMN_SIZE_M)
        votes[i + 1, j + 1, int(margins[index] <= 0)] += 1
    for index in range(len(logits)):
        if abs(margins[index]) < VOTE_WEIGHT + BUILDING_BIAS:  # no other label can change
            i, j = int(xyz[index, 0] / COLUMN_SIZE_M), int(xyz[index, 1] / COLUMN_SIZE_M)
            difference = total = 0
            for a in range(i, i + 3):
                for b in range(j, j + 3):
                    difference += votes[a, b, 0] - votes[a, b, 1]
                    total += votes[a, b, 0] + votes[a, b, 1]
            logits[index, building_label] += VOTE_WEIGHT * difference / (total + 1) + BUILDING_BIAS
