"""A synthetic scene, for warm-up, probes and tests."""

import numpy as np

from pointserve.cloud import Cloud

SENSOR_HEIGHT_M = 1.7


def generate_cloud(size_fraction: float = 1.0, seed: int = 0) -> Cloud:
    """Return flat ground with 40 short walls, half of them along x. Each `seed` gives a different scene."""
    rng, point_count = np.random.default_rng(seed), max(int(20_000 * size_fraction), 1000)
    radius = 25 * min(size_fraction, 1) ** 0.5 + 3
    starts, spans = rng.uniform(-radius, radius, (40, 2)), rng.uniform(-4, 4, (40, 2))
    spans[:20, 1] = 0
    wall_indices = rng.integers(len(starts), size=point_count)
    walls = np.column_stack(
        [starts[wall_indices] + rng.random((point_count, 1)) * spans[wall_indices], rng.uniform(0, 3, point_count)]
    )
    ground = rng.uniform((-radius, -radius, 0), (radius, radius, 0), (point_count, 3))
    return Cloud((np.concatenate([walls, ground]) - (0, 0, SENSOR_HEIGHT_M)).astype(np.float32))
