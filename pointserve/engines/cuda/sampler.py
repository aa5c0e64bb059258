"""Farthest-point sampling and nearest neighbours for a batch of clouds, in one kernel launch each."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
import triton
from torch import Tensor

from pointserve.cloud import Array
from pointserve.engines.cuda import sampling_kernels
from pointserve.errors import Unavailable

Search = tuple[Array, Array, int]  # the queries, the points and the neighbour count
SAMPLING_BLOCK_SIZE = 4096
QUERY_BLOCK_SIZE = 8


class CudaSampler:
    """Gives the results of the functions of the same names in `pointserve.geometry.sampling`. Thread-safe."""

    def __init__(self, device: str) -> None:
        self.device = torch.device(device)
        self._stream = torch.cuda.Stream(self.device) if self.device.type == "cuda" else None

    def sample_farthest_points(self, clouds: Sequence[Array], sample_count: int, first_indices: Sequence[int]) -> Array:
        """Return (len(clouds), `sample_count`) indices."""
        point_counts = [len(xyz) for xyz in clouds]
        table = np.column_stack([_compute_offsets(point_counts), point_counts, first_indices])
        with self._use_stream():
            xyz = self._upload_array(np.concatenate(clouds, dtype=np.float32))
            indices = torch.empty((len(clouds), sample_count), dtype=torch.int32, device=self.device)
            sampling_kernels.sample_farthest[(len(clouds),)](
                indices,
                xyz.new_full((len(xyz),), torch.inf),
                xyz,
                self._upload_array(table.astype(np.int32)),
                sample_count,
                BLOCK=SAMPLING_BLOCK_SIZE,
                num_warps=16,
                num_stages=1,
                enable_fp_fusion=False,
            )
            return indices.cpu().numpy()

    def find_nearest_neighbours(self, searches: Sequence[Search]) -> list[tuple[Array, Array]]:
        """Return each search's indices and squared distances.

        The largest point count selects the compiled kernel, and should not exceed a few thousand.
        """
        if not searches:
            return []
        arrays = [array for queries, xyz, _ in searches for array in (queries, xyz)]
        row_counts = [len(array) for array in arrays]
        neighbour_counts = [neighbour_count for _, _, neighbour_count in searches]
        key_counts = [len(queries) * neighbour_count for queries, _, neighbour_count in searches]
        key_offsets = _compute_offsets(key_counts)
        row_ranges = np.column_stack([_compute_offsets(row_counts), row_counts]).reshape(-1, 4)
        table = np.column_stack([row_ranges, key_offsets, neighbour_counts])
        with self._use_stream():
            keys = torch.empty(sum(key_counts), dtype=torch.int64, device=self.device)
            sampling_kernels.find_nearest[(triton.cdiv(max(row_counts[::2]), QUERY_BLOCK_SIZE), len(searches))](
                keys,
                self._upload_array(np.concatenate(arrays, dtype=np.float32)),
                self._upload_array(table.astype(np.int32)),
                ROWS=QUERY_BLOCK_SIZE,
                BLOCK=triton.next_power_of_2(max(row_counts[1::2])),
                num_warps=8,
                enable_fp_fusion=False,
            )
            words = keys.cpu().numpy().view(np.int32)  # little-endian: each index precedes its distance
        return [
            (pairs[0::2].reshape(-1, count), pairs[1::2].view(np.float32).reshape(-1, count))
            for pairs, count in zip(np.split(words, 2 * key_offsets[1:]), neighbour_counts, strict=True)
        ]

    def _upload_array(self, array: Array) -> Tensor:
        return torch.from_numpy(np.ascontiguousarray(array)).to(self.device)

    @contextmanager
    def _use_stream(self) -> Iterator[None]:
        try:
            with torch.cuda.stream(self._stream):
                yield
        except torch.OutOfMemoryError:
            raise Unavailable("the GPU is out of memory for sampling; retry, or send fewer points") from None


def _compute_offsets(counts: list[int]) -> Array:
    return np.cumsum([0, *counts[:-1]])
