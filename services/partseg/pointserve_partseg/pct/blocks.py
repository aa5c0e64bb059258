"""The overlapping vertical blocks on which the indoor model runs."""

from collections.abc import Iterator

import numpy as np

from pointserve.cloud import Array
from pointserve.geometry.tiles import split_into_tiles

BLOCK_SIDE_M = 1.6  # of the core, which the block labels
BLOCK_MARGIN_M = 0.6  # of context around the core
VOXEL_SIZE_M = 0.05


def compute_block_features(xyz: Array, rgb: Array | None) -> Array:
    """Return (N, 6) features. `xyz` are metres from the floor under the block's centre; no `rgb` means mid-grey."""
    return np.column_stack([xyz - [0, 0, 1], np.zeros_like(xyz) if rgb is None else rgb / 127.5 - 1])


def iter_blocks(xyz: Array) -> Iterator[tuple[Array, Array, Array]]:
    """Yield each block's point indices, their core mask, and their coordinates relative to the block's centre."""
    for tile in split_into_tiles(xyz, BLOCK_SIDE_M, BLOCK_MARGIN_M):
        yield tile.indices, tile.core_mask, xyz[tile.indices] - tile.centre
