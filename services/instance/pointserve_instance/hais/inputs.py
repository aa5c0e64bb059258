"""The inputs of the backbone and the intra-instance network."""

from typing import NamedTuple

import numpy as np

from pointserve.cloud import Array
from pointserve.engines.unet import UNetInputs, build_unet_tables
from pointserve.geometry.voxel_grid import VoxelGrid, voxelize
from pointserve.models.folder import MAIN_NETWORK
from pointserve.runtime.compute_pool import ComputePool
from pointserve.runtime.jit import jit
from pointserve.sparse.sorted_kernel_maps import build_unet_kernel_maps
from pointserve.synthetic.room import generate_cloud
from pointserve_instance.hais.config import REFINER_NETWORK, NetworkConfig

MID_GREY = 127.5
MIN_GRID_EXTENT_VOXELS = 128  # of the released model's grid
PROPOSAL_GRID_VOXELS = 20  # along each side of a proposal's grid
PROPOSAL_STRIDE_VOXELS = 24  # between proposals' grids: even, and beyond a kernel's receptive field on both levels


class Proposals(NamedTuple):
    """Proposal i consists of `point_indices[starts[i] : starts[i + 1]]`."""

    point_indices: Array
    starts: Array

    def __len__(self) -> int:
        return len(self.starts) - 1

    def get_proposal_ids(self) -> Array:
        """Return the proposal of each entry of `point_indices`."""
        return np.repeat(np.arange(len(self), dtype=np.int32), np.diff(self.starts))

    def select_range(self, first: int, end: int) -> "Proposals":
        return Proposals(
            self.point_indices[self.starts[first] : self.starts[end]], self.starts[first : end + 1] - self.starts[first]
        )


def compute_point_features(xyz: Array, rgb: Array | None, network_config: NetworkConfig) -> UNetInputs:
    """Return each point's voxel coordinates, which start at 0, and its features. Missing colour is mid-grey."""
    xyz = np.require(xyz, np.float32, ["C", "W"])
    coordinates, features = np.empty_like(xyz), np.empty((len(xyz), network_config.feature_count), np.float32)
    colours = np.full_like(xyz, MID_GREY) if rgb is None else np.require(rgb, np.float32, ["C", "W"])
    extent = np.zeros(3, np.int64)
    _fill_point_features(
        xyz, colours, 1 / network_config.voxel, network_config.as_released, coordinates, features, extent
    )
    return UNetInputs(
        coordinates, features, extent.clip(MIN_GRID_EXTENT_VOXELS) if network_config.as_released else None
    )


def build_backbone_inputs(
    xyz: Array, rgb: Array | None, network_config: NetworkConfig, compute_pool: ComputePool
) -> tuple[dict[str, Array], Array]:
    """Return the backbone's kernel maps and features, and each point's voxel index."""
    return build_unet_tables(compute_point_features(xyz, rgb, network_config), len(network_config.widths), compute_pool)


@jit
def _fill_point_features(
    xyz: Array, rgb: Array, scale: float, as_released: bool, coordinates: Array, features: Array, extent: Array
) -> None:
    """The released model's grid starts at the cloud's minimum, and its features are colour and centred position.

    Other models' grids are aligned with the origin, and their features are colour, position in the voxel, height and 1.
    """
    for axis in range(3):
        low, high, total = np.inf, -np.inf, 0.0
        for i in range(len(xyz)):
            low, high, total = min(low, xyz[i, axis]), max(high, xyz[i, axis]), total + xyz[i, axis]
        origin, mean = low * scale if as_released else np.floor(low * scale), total / len(xyz)
        extent[axis] = np.floor(high * scale - origin) + 1
        for i in range(len(xyz)):
            scaled = xyz[i, axis] * scale
            features[i, axis] = rgb[i, axis] / np.float32(MID_GREY) - np.float32(1)
            if as_released:
                coordinates[i, axis], features[i, 3 + axis] = np.floor(scaled - origin), xyz[i, axis] - mean
            else:
                cell = np.floor(scaled)
                coordinates[i, axis], features[i, 3 + axis] = cell - origin, 3 * (scaled - cell - 0.5)
    for i in range(0 if as_released else len(xyz)):
        features[i, 6], features[i, 7] = 2 * (min(max(xyz[i, 2], -0.5), 3.0) - 0.8), 1


def voxelize_proposals(xyz: Array, proposals: Proposals, network_config: NetworkConfig) -> VoxelGrid:
    """Scale each proposal to fit a separate grid and centre it there. The grids are laid out along x."""
    points, proposal_ids = xyz.take(proposals.point_indices, axis=0).astype(float), proposals.get_proposal_ids()
    low = np.minimum.reduceat(points, proposals.starts[:-1])
    extents = np.maximum.reduceat(points, proposals.starts[:-1]) - low
    with np.errstate(divide="ignore"):
        scale = (PROPOSAL_GRID_VOXELS / extents.max(axis=1, keepdims=True) - 0.01).clip(1e-3, 1 / network_config.voxel)
    translation = np.maximum(PROPOSAL_GRID_VOXELS - extents * scale - 0.001, 0) / 2 - low * scale
    translation[:, 0] += PROPOSAL_STRIDE_VOXELS * np.arange(len(proposals))
    return voxelize(np.floor(points * scale.take(proposal_ids, axis=0) + translation.take(proposal_ids, axis=0)), 1)


def generate_sample_inputs(network_config: NetworkConfig) -> dict[str, dict[str, Array]]:
    """Return small synthetic inputs for each network, for verifying exports and engines."""
    room = generate_cloud(0.05)
    voxels = voxelize(room.xyz, 0.2)
    features = np.random.default_rng(0).random((len(voxels), network_config.widths[0]), np.float32)
    scaled_xyz = room.xyz * (5 * network_config.voxel)
    backbone_inputs, _ = build_backbone_inputs(scaled_xyz, room.rgb, network_config, ComputePool())
    return {MAIN_NETWORK: backbone_inputs, REFINER_NETWORK: build_unet_kernel_maps(voxels, 2) | {"features": features}}
