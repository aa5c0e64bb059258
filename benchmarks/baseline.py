"""The paper-size 2DPASS network, and a baseline that runs it on spconv with the paper's structure.

The baseline voxelizes by sorting packed keys, which is much faster than the official row-wise `unique`.
"""

from types import ModuleType

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.common import measure_median_ms
from pointserve.cloud import Array
from pointserve.engines.cpu import ops
from pointserve.nn.layers import SparseConv
from pointserve.runtime.compute_pool import ComputePool
from pointserve_segmentation.twodpass.config import NETWORK_CONFIGS
from pointserve_segmentation.twodpass.network import TwoDPassNetwork

PAPER_CONFIG = NETWORK_CONFIGS["kitti-small"]
PAPER_BOUNDS = np.array([PAPER_CONFIG.low, PAPER_CONFIG.high], np.float32)


def create_paper_network() -> TwoDPassNetwork:
    """Seed the weights, scaled so that activations neither vanish nor overflow: zeros would run faster."""
    torch.manual_seed(0)
    network = TwoDPassNetwork(PAPER_CONFIG, 20).eval().requires_grad_(False)
    for layer in network.modules():
        if isinstance(layer, SparseConv):
            layer.weight *= 1.7
    return network


def measure_flop_per_ms() -> float:
    """Return the best dense float32 matmul rate of NumPy, torch and our kernel. The libraries may not use AVX-512."""
    a, b = torch.randn(4096, 512), torch.randn(512, 64)
    rows, matrix, pool = a.numpy(), b.numpy(), ComputePool()
    packed = ops.PackedWeights.from_dense(matrix[None], np.zeros(64, np.float32))
    implementations = (
        lambda: a @ b,
        lambda: rows @ matrix,
        lambda: ops.run_conv(rows, packed, ops.KernelMap(), ops.Epilogue(), pool),
    )
    return (
        2
        * 4096
        * 512
        * 64
        / min(measure_median_ms(lambda multiply: multiply(), [multiply], 100) for multiply in implementations)
    )


def get_weights(network: TwoDPassNetwork) -> dict[str, Array]:
    return {name: value.numpy() for name, value in network.state_dict().items()}


def _scatter_mean(values: Tensor, group_indices: Tensor, group_count: int) -> Tensor:
    sums = values.new_zeros(group_count, values.shape[1], dtype=torch.float32).index_add_(
        0, group_indices, values.float()
    )
    return (sums / torch.bincount(group_indices, minlength=group_count)[:, None]).to(values.dtype)


def _find_unique_voxels(cells: Tensor) -> tuple[Tensor, Tensor]:
    """Return the unique voxel coordinates of `cells`, and the inverse indices."""
    keys, voxel_indices = torch.unique((cells[:, 0] << 22) | (cells[:, 1] << 11) | cells[:, 2], return_inverse=True)
    return torch.stack([keys >> 22, (keys >> 11) & 2047, keys & 2047], 1), voxel_indices


class SpconvNetwork(nn.Module):
    """`spconv` is `spconv.pytorch` or `spconv_triton.pytorch`."""

    def __init__(self, network: TwoDPassNetwork, spconv: ModuleType) -> None:
        super().__init__()
        self.network, self.spconv, self.convs = network, spconv, nn.ModuleDict()
        for name, layer in network.named_modules():
            if isinstance(layer, SparseConv) and len(layer.weight) > 1:
                width = layer.weight.shape[1]
                conv = spconv.SubMConv3d(width, width, 3, bias=False, indice_key="stage")
                conv.weight.data = layer.weight.reshape(3, 3, 3, width, width).permute(4, 0, 1, 2, 3).contiguous()
                self.convs[name.replace(".", "_")] = conv

    @torch.no_grad()
    def forward(self, points: Tensor) -> Tensor:
        network, dtype = self.network, self.network.classify.weight.dtype
        low, extent, size = points.new_tensor(network.layout.box)
        counts = [points.new_tensor(PAPER_CONFIG.make_grid(scale))[:, 0] for scale in (1, *PAPER_CONFIG.scales)]
        cells = [(n * (points[:, :3] - low) / extent).long() for n in counts]
        grids = [_find_unique_voxels(level_cells) for level_cells in cells]
        coordinates, voxel_indices = grids[0]
        xyz = points[:, :3]
        features = torch.cat(
            [
                points,
                xyz - _scatter_mean(xyz, voxel_indices, len(coordinates))[voxel_indices],
                xyz - cells[0] * size - low,
            ],
            1,
        )
        x = _scatter_mean(network.stem_voxels(network.stem_points(features.to(dtype))), voxel_indices, len(coordinates))
        outputs = []
        for i, stage in enumerate(network.get_stages()):
            (coordinates, voxel_indices), (coarse, next_voxel_indices) = grids[i : i + 2]
            shape = [int(n) + 1 for (n,) in network.layout.grids[stage.source]]
            sparse = self.spconv.SparseConvTensor(x, functional.pad(coordinates, (1, 0)).int(), shape, 1)
            for j, block in enumerate(stage.blocks):
                inner = self.convs[f"stages_{i}_blocks_{j}_first"](sparse)
                inner = inner.replace_feature(functional.leaky_relu(block.first.after(inner.features), 0.1))
                inner = self.convs[f"stages_{i}_blocks_{j}_second"](inner)
                total = block.second.after(inner.features) + block.shortcut(sparse.features)
                sparse = inner.replace_feature(functional.leaky_relu(total, 0.1))
            residual_sum = x + sparse.features
            groups, group_indices = _find_unique_voxels(coordinates // 2)
            context = stage.context(_scatter_mean(residual_sum, group_indices, len(groups)))[group_indices]
            mixed = stage.out(stage.mix_own(stage.own(residual_sum), residual=stage.mix_context(context)))
            pooled = _scatter_mean(mixed[voxel_indices], next_voxel_indices, len(coarse))
            outputs.append(pooled[next_voxel_indices])
            x = pooled + _scatter_mean(sparse.features[voxel_indices], next_voxel_indices, len(coarse))
        head = torch.cat([part.weight[0] for part in network.head])
        logits: Tensor = network.classify((torch.cat(outputs, 1) @ head + network.head[0].bias).relu())
        return logits
