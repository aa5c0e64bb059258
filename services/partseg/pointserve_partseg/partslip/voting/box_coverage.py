"""The coverage of superpoints by 2D boxes, which is independent of the prompt."""

import numpy as np

from pointserve.cloud import Array
from pointserve.runtime.jit import jit

MAX_SAMPLE_COUNT = 24  # visible points per superpoint


@jit
def compute_box_coverage(boxes: Array, pixels: Array, starts: Array) -> Array:
    """Return (superpoints, boxes): the fraction of each superpoint's visible points inside each box.

    Superpoint `s` is visible at `pixels[starts[s] : starts[s + 1]]`.
    """
    coverage = np.zeros((len(starts) - 1, len(boxes)), np.float32)
    lefts, tops, rights, bottoms = boxes[:, 0].copy(), boxes[:, 1].copy(), boxes[:, 2].copy(), boxes[:, 3].copy()
    for s in range(len(coverage)):
        visible_count, row = starts[s + 1] - starts[s], coverage[s]
        sample_count = min(visible_count, MAX_SAMPLE_COUNT)
        for k in range(sample_count):
            i = starts[s] + (2 * k + 1) * visible_count // (2 * sample_count)
            x, y, weight = np.float32(pixels[i, 0] + 0.5), np.float32(pixels[i, 1] + 0.5), np.float32(1 / sample_count)
            for b in range(len(boxes)):
                row[b] += weight * np.float32((lefts[b] < x) & (x < rights[b]) & (tops[b] < y) & (y < bottoms[b]))
    return coverage
