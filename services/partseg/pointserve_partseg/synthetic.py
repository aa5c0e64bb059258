"""A synthetic chair, for warm-up, probes and examples. Do not measure accuracy on it."""

from functools import lru_cache

import numpy as np

from pointserve.cloud import Cloud
from pointserve.synthetic.box_shapes import make_chair_boxes, sample_box_surfaces


@lru_cache(4)
def generate_cloud(size_fraction: float = 1.0) -> Cloud:
    """Return a z-up chair of about 20,000 × `size_fraction` points."""
    rng = np.random.default_rng(0)
    xyz = sample_box_surfaces(make_chair_boxes(0, 0), 17_000 * size_fraction, rng).astype(np.float32)
    return Cloud(xyz, rgb=np.tile(np.array([150, 105, 65], np.uint8), (len(xyz), 1)), up="z")
