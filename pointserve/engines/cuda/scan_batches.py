"""Concatenates several scans into one network input, and splits the outputs by scan."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

MAX_BATCH_SIZE = 4  # the occupancy bitmap holds this many scans, whatever the size of the batch


class NetworkInputs(NamedTuple):
    """Fixed-size buffers, of which the first `point_count` rows are valid."""

    points: Tensor
    point_count: Tensor
    batch_indices: Tensor | None  # None for a single scan

    @classmethod
    def allocate_buffers(cls, capacity: int, is_batch: bool, device: torch.device) -> "NetworkInputs":
        point_count = torch.zeros(1, dtype=torch.int32, device=device)
        batch_indices = point_count.new_zeros(capacity) if is_batch else None
        return cls(torch.zeros(capacity, 4, device=device), point_count, batch_indices)

    def write_scans(self, scans: Sequence[Tensor]) -> None:
        end = 0
        for batch_index, scan in enumerate(scans):
            start, end = end, end + len(scan)
            self.points[start:end].copy_(scan)
            if self.batch_indices is not None:
                self.batch_indices[start:end].fill_(batch_index)
        self.point_count.fill_(end)


class NetworkOutputs(NamedTuple):
    logits: Tensor  # of each voxel. The voxels are sorted by scan
    voxel_indices: Tensor
    labels: Tensor

    @classmethod
    def from_logits(cls, logits: Tensor, voxel_indices: Tensor) -> "NetworkOutputs":
        return cls(logits, voxel_indices, logits.argmax(1).short().index_select(0, voxel_indices))

    def select_logits(self, rows: slice) -> list[Tensor]:
        """Return the voxel logits, with trailing padding, and the voxel indices of the scan whose points are `rows`."""
        voxel_indices = self.voxel_indices[rows]
        if not rows.start:
            return [self.logits[rows], voxel_indices]  # there are never more voxels than points
        first_voxel = voxel_indices.min()
        voxels = torch.arange(len(voxel_indices), device=voxel_indices.device) + first_voxel
        return [self.logits.index_select(0, voxels.clamp_(max=len(self.logits) - 1)), voxel_indices - first_voxel]
