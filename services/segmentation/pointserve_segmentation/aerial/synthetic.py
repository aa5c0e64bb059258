"""A generated airborne survey, for warm-up and for verifying exports and engines."""

import numpy as np

from pointserve.cloud import Array, Cloud
from pointserve.models.folder import MAIN_NETWORK
from pointserve_segmentation.aerial.config import HEAD_NETWORK, NetworkConfig
from pointserve_segmentation.aerial.inputs import FEATURE_COUNT, build_network_inputs
from pointserve_segmentation.aerial.terrain import compute_terrain


def generate_survey(point_count: int) -> Cloud:
    """Return 40 x 40 m of sloping ground, with a house, a tree and one point of low noise."""
    rng = np.random.default_rng(0)
    x, y = rng.uniform(0, 40, (2, point_count))
    z = 0.05 * x + rng.normal(0, 0.02, point_count)
    z = np.where((np.abs(x - 12) < 5) & (np.abs(y - 20) < 8), 8 - 0.6 * np.abs(x - 12), z)
    z += (np.hypot(x - 30, y - 12) < 4) * rng.choice([0, 1, 1], point_count) * rng.uniform(4, 12, point_count)
    z[:1] -= 20
    return Cloud(np.column_stack([x, y, z]))


def generate_sample_inputs(config: NetworkConfig) -> dict[str, dict[str, Array]]:
    """Return small inputs for each network."""
    xyz = generate_survey(1000).xyz.astype(np.float32)
    terrain, is_pit = compute_terrain(xyz)
    inputs = build_network_inputs(xyz, np.zeros(len(xyz), np.uint8), is_pit, terrain, len(config.widths))
    head_features = np.random.default_rng(0).random((len(xyz), FEATURE_COUNT + config.widths[0]), np.float32)
    return {MAIN_NETWORK: inputs.tables, HEAD_NETWORK: {"features": head_features}}
