"""The compressor's reconstruction loss."""

from typing import Any

import torch
from scipy.spatial import cKDTree
from torch import Tensor, nn

from pointserve_placerec.compressor.network import CompressorNetwork

COARSE_WEIGHT = 0.2
RATE_WEIGHT = 0.01  # metres of error per unit of feature magnitude; small features take fewer bits


class ReconstructionLoss(nn.Module):
    """The Chamfer distance between a patch and its reconstruction. DEPOCO squares it, which blurs surfaces."""

    def __init__(self, network: CompressorNetwork) -> None:
        super().__init__()
        self.network = network

    def forward(self, batch: dict[str, Any]) -> dict[str, Tensor]:
        network, config, target = self.network, self.network.config, batch["xyz"]
        features, losses = network.encoder(batch)["features"], {}
        if config.levels:
            losses["rate"] = RATE_WEIGHT * features.abs().mean()
            # Uniform noise of one quantization step simulates rounding.
            features = features + (torch.rand_like(features) - 0.5) / config.levels
        coarse, tree = network.decoder({"features": features}), _build_kd_tree(target)
        for name, offsets, weight, sample_count in (
            ("sketch", coarse["sketch"], COARSE_WEIGHT, batch["sampled"] // 4),
            ("error", network.decoder(coarse)["offsets"], 1, batch["sampled"]),
        ):
            xyz = (batch["positions"][:, None] + offsets.float() * config.unit).view(-1, 3)
            to_target = _compute_mean_distance(xyz, target, tree, sample_count)
            from_target = _compute_mean_distance(target, xyz, _build_kd_tree(xyz), sample_count)
            losses[name] = weight * (to_target + from_target) / 2
        return losses


def _build_kd_tree(xyz: Tensor) -> Any:
    return cKDTree(xyz.detach().cpu().numpy(), 48, balanced_tree=False, compact_nodes=False)


def _compute_mean_distance(source: Tensor, target: Tensor, tree: Any, sample_count: int) -> Tensor:
    """Return the mean distance from `sample_count` random points of `source` to `target`, which `tree` indexes."""
    sampled = source.index_select(0, torch.randint(len(source), (sample_count,)).sort().values.to(source.device))
    nearest = torch.from_numpy(tree.query(sampled.detach().cpu().numpy())[1]).to(source.device)
    return ((sampled - target.index_select(0, nearest)).square().sum(1) + 1e-6).sqrt().mean()
