"""Small random networks and clouds for engine tests."""

import numpy as np
import torch

from pointserve.geometry.voxels import build_tables
from pointserve.models.card import Card
from pointserve.nn.export import SparseExportSpec, write_model
from pointserve_segmentation.twodpass.config import NetworkConfig
from pointserve_segmentation.twodpass.network import TwoDPassNetwork

# As in the paper, these grids do not nest and a scale repeats. The widths are not multiples of the SIMD width.
NON_NESTED_CONFIG = NetworkConfig(20, (2, 4, 8, 8), (-5.0, -5.0, -1.0), (5.0, 5.0, 2.0), (50, 50, 14), 24, True)
NESTED_CONFIG = NetworkConfig(32, (1, 2, 4), (-5.0, -5.0, -1.0), (5.0, 5.0, 2.0), (32, 32, 16), 64)


def make_random_network(config, class_count=7):
    torch.manual_seed(0)
    return randomize_weights(TwoDPassNetwork(config, class_count))


def randomize_weights(network):
    """Randomise every batch norm and bias, so that each affects the output as in a trained network."""
    network.eval().requires_grad_(False)
    for name, value in network.state_dict().items():
        if value.ndim == 1:
            value.uniform_(*((0.5, 1.5) if name.endswith(("weight", "running_var")) else (-0.3, 0.3)))
        elif value.ndim == 3:
            value *= 1.6
    return network


def generate_points(point_count, seed=0, spread=4.99):
    """Return a noisy floor with clutter above it, strictly inside the box of the configs above."""
    rng = np.random.default_rng(seed)
    points = rng.uniform([-spread, -spread, -0.99, 0], [spread, spread, 1.99, 1], (point_count, 4))
    points[::2, 2] = rng.uniform(-0.6, -0.3, len(points[::2]))
    return points.astype(np.float32)


def compute_torch_logits(network, points):
    tables = {name: torch.from_numpy(table) for name, table in build_tables(network.layout, points).items()}
    return network(tables)[tables[f"voxel_{network.output_level}"]].numpy()


def predict_point_logits(engine, points):
    logits, voxel_indices = engine.predict_logits(points)
    return logits[voxel_indices]


def write_test_model(network, path):
    class_names = [f"class{i}" for i in range(network.classify.weight.shape[2])]
    card_fields = {"training_data": "none", "licence": "none", "network": {}}
    card = Card(
        task="segment",
        architecture="2dpass",
        classes=class_names,
        colours=[(0, 0, 0)] * len(class_names),
        **card_fields,
    )
    export_spec = SparseExportSpec(network, build_tables(network.layout, generate_points(500)), network.layout)
    return write_model(network, {"model": export_spec}, card, path)
