"""The GPU version of HAIS's fixed-radius connected components, for all classes at once.

A voxel's diagonal is within the radius, so the graph's nodes are voxels. No pair of points is stored, and memory is
linear in the point count at any density.
"""

from itertools import product

import torch
from torch import Tensor
from triton import cdiv

from pointserve.cloud import Array
from pointserve.engines.cuda.clustering_kernels import link_voxels
from pointserve.geometry.voxel_grid import MAX_VOXEL_COORDINATE, X_KEY_STRIDE, Y_KEY_STRIDE

BLOCK_SIZE = 32  # one warp, so that a long search delays few other lanes
# From a voxel to the 62 later voxels that can have a point within the radius.
KEY_OFFSETS = [
    x * X_KEY_STRIDE + y * Y_KEY_STRIDE + z for x, y, z in product(range(-2, 3), repeat=3) if (x, y, z) > (0, 0, 0)
]


def find_class_components(xyz: Array, labels: Array, radius: float, device: torch.device) -> Array:
    """Return each point's int32 component id. Components are numbered by label, then by their lowest voxel key."""
    points = torch.tensor(xyz, dtype=torch.float32, device=device)
    if not len(points):
        return torch.empty(0, dtype=torch.int32).numpy()
    keys, key_order = _pack_keys(points, radius / 1.7321).sort()
    sorted_labels, label_order = torch.tensor(labels, device=device)[key_order].sort(stable=True)
    keys, order = keys[label_order], key_order[label_order]

    is_start = torch.ones(len(points) + 1, dtype=torch.bool, device=device)
    is_start[1:-1] = (keys[1:] != keys[:-1]) | (sorted_labels[1:] != sorted_labels[:-1])
    starts, voxel_indices = is_start.nonzero().view(-1), is_start[:-1].cumsum(0) - 1
    voxel_keys, voxel_labels, lengths = keys[starts[:-1]], sorted_labels[starts[:-1]], starts.diff().repeat(3)
    coordinates = points[order].T.flatten()
    links = torch.full((len(KEY_OFFSETS), len(voxel_keys)), -1, dtype=torch.int32, device=device)
    link_voxels[(cdiv(len(KEY_OFFSETS) * len(points), BLOCK_SIZE),)](
        links,
        coordinates,
        voxel_indices,
        starts,
        voxel_keys,
        torch.searchsorted(voxel_labels, voxel_labels, right=True),
        *(torch.segment_reduce(coordinates, name, lengths=lengths, unsafe=True) for name in ("min", "max")),
        keys.new_tensor(KEY_OFFSETS),
        torch.tensor(radius**2, dtype=torch.float64, device=device),  # a scalar argument would be float32
        len(points),
        len(voxel_keys),
        len(KEY_OFFSETS),
        BLOCK_SIZE,
        num_warps=1,
        enable_fp_fusion=False,  # a fused multiply-add rounds differently from the CPU
    )
    sorted_ids = _label_components(links)[voxel_indices].int()
    return torch.empty_like(sorted_ids).scatter_(0, order, sorted_ids).cpu().numpy()


def _pack_keys(xyz: Tensor, voxel_size: float) -> Tensor:
    """Return the keys that `voxelize` gives."""
    cells = (xyz.double() * (1 / voxel_size)).floor_().clamp_(2 - MAX_VOXEL_COORDINATE, MAX_VOXEL_COORDINATE - 2)
    x, y, z = (cells.long() + MAX_VOXEL_COORDINATE).unbind(1)
    return x * X_KEY_STRIDE + y * Y_KEY_STRIDE + z


def _label_components(links: Tensor) -> Tensor:
    """Return each voxel's component id, by parallel union-find in which a set's root is its lowest voxel."""
    offsets, sources = (links >= 0).nonzero(as_tuple=True)
    targets, voxels = links[offsets, sources].long(), torch.arange(links.shape[1], device=links.device)
    parents = voxels.clone()
    while len(sources):  # both ends of each edge are roots
        parents.scatter_reduce_(0, torch.maximum(sources, targets), torch.minimum(sources, targets), "amin")
        while not torch.equal(grandparents := parents[parents], parents):
            parents = grandparents
        sources, targets = parents[sources], parents[targets]
        unmerged = (sources != targets).nonzero().view(-1)
        sources, targets = sources[unmerged], targets[unmerged]
    return (parents == voxels).cumsum(0)[parents] - 1
