"""Keeps one scan on the GPU for its statistics, transform, crop and label propagation. The caller makes every decision.

`partition_by_bounds` synchronises before it returns, so the network can read its tensors on another stream.
"""

from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from triton import cdiv

from pointserve.cloud import Array
from pointserve.engines.cuda import scan_kernels
from pointserve.errors import Unavailable

BLOCK_ROWS, MAX_BLOCK_COUNT = 1024, 256
BLOCK_SOURCES, BLOCK_TARGETS = 256, 32
EMPTY_KEY = scan_kernels.EMPTY_KEY.value

# Runs the network on device points, applies a function to their device labels, and downloads its result.
PredictFunction = Callable[[Tensor, Callable[[Tensor], Tensor]], Array]


class ScanSums(NamedTuple):
    moments: Array  # (3, 3): the count, sum and sum of squares per axis
    intensity_counts: Array  # finite, negative, above 1.5 and above 256
    intensity_range: tuple[float, float]  # of the finite values; (inf, -inf) if there is none
    lowest_points: Array  # (cells, 3) float32; infinite for an empty cell


@dataclass(frozen=True)
class ScanDevice:
    device: torch.device
    stream: torch.cuda.Stream | None  # None under the Triton interpreter
    predict: PredictFunction

    def upload_scan(self, rows: Array) -> "DeviceScan":
        """`rows` is (N, 3) or (N, 4) float32, with 0 < N <= `BLOCK_ROWS * MAX_BLOCK_COUNT`."""
        assert 0 < len(rows) <= BLOCK_ROWS * MAX_BLOCK_COUNT
        staged = torch.empty(len(rows), 4, dtype=torch.float32, pin_memory=self.stream is not None)
        staged.numpy()[:, : rows.shape[1]] = rows
        staged.numpy()[:, rows.shape[1] :] = np.nan
        return DeviceScan(self, self.run_on_stream(lambda: staged.to(self.device, non_blocking=True)))

    def run_on_stream[T](self, launch: Callable[[], T]) -> T:
        with suppress(torch.OutOfMemoryError), nullcontext() if self.stream is None else torch.cuda.stream(self.stream):
            return launch()
        raise Unavailable("the GPU is out of memory for preprocessing a scan; retry")

    def upload_parameters(self, *parts: Array | Sequence[float]) -> Tensor:
        values = np.concatenate([np.ravel(part) for part in parts], dtype=np.float64)
        return torch.from_numpy(values).to(self.device, non_blocking=True)

    def download_tensors(self, *tensors: Tensor) -> list[Array]:
        copies = [tensor.to("cpu", non_blocking=True) for tensor in tensors]
        if self.stream is not None:
            self.stream.record_event().synchronize()
        return [copy.numpy() for copy in copies]


@dataclass(frozen=True)
class DeviceScan:
    owner: ScanDevice
    rows: Tensor  # (N, 4) float32, as uploaded

    def compute_sums(self, transform: Array, radius: float, ground_radius: int, steps_per_m: int) -> ScanSums:
        """Reduce the transformed points within `radius`. The ground's cells have a side of 1."""
        rows, block_count = self.rows, cdiv(len(self.rows), BLOCK_ROWS)

        def launch_kernels() -> list[Array]:
            parameters = self.owner.upload_parameters(transform, [radius**2, (ground_radius - 1e-3) ** 2, steps_per_m])
            statistics = rows.new_empty(block_count, scan_kernels.STATISTICS_WIDTH.value, dtype=torch.float64)
            keys = rows.new_full(((2 * ground_radius) ** 2, 2), EMPTY_KEY, dtype=torch.int64)
            launch = partial(scan_kernels.accumulate_scan_statistics[(block_count,)], enable_fp_fusion=False)
            for is_second_pass in (False, True):
                launch(statistics, keys, rows, parameters, len(rows), ground_radius, is_second_pass, BLOCK_ROWS)
            return self.owner.download_tensors(statistics, keys)

        blocks, lowest_keys = self.owner.run_on_stream(launch_kernels)
        sums = blocks[:, :11].sum(axis=0)
        moments = np.array([[sums[0]] * 3, sums[1:4] / steps_per_m, sums[4:7] / steps_per_m**2])
        return ScanSums(moments, sums[7:], (blocks[:, 11].min(), blocks[:, 12].max()), _decode_points(lowest_keys))

    def partition_by_bounds(
        self,
        transform: Array,
        bounds: Array,
        exclusion_sphere: Array,
        intensity_gain: float,
        max_intensity: float,
        count_radii: tuple[float, float],
    ) -> tuple["DevicePartition", Array, Array, tuple[int, int, int, int, int]]:
        """Also return host copies of the points and inverse indices, and the counts of segmentation's `CroppedScan`."""
        rows, block_count = self.rows, cdiv(len(self.rows), BLOCK_ROWS)

        def launch_kernels() -> tuple[Tensor, Tensor, list[Array]]:
            parameters = self.owner.upload_parameters(
                transform, bounds, exclusion_sphere, [intensity_gain, max_intensity], np.square(count_radii)
            )
            points, indices = torch.empty_like(rows), rows.new_empty(len(rows), dtype=torch.int32)
            counts = indices.new_empty(block_count, scan_kernels.PARTITION_COUNT_WIDTH.value)
            launch = partial(scan_kernels.partition_scan[(block_count,)], enable_fp_fusion=False)
            for is_second_pass in (False, True):
                launch(
                    points, indices, counts, rows, parameters, len(rows), is_second_pass, MAX_BLOCK_COUNT, BLOCK_ROWS
                )
            return points, indices, self.owner.download_tensors(points, indices, counts)

        points, indices, (host_points, host_indices, block_counts) = self.owner.run_on_stream(launch_kernels)
        counts = tuple(block_counts.sum(axis=0).tolist())
        return DevicePartition(self.owner, points, indices, counts[0], counts[1]), host_points, host_indices, counts


@dataclass(frozen=True)
class DevicePartition:
    owner: ScanDevice
    points: Tensor
    inverse_indices: Tensor
    inside_count: int
    outside_count: int

    def predict_input_labels(self, radius: float, clamped_z_range: tuple[float, float]) -> Array:
        """Return each input point's int16 label, or -1.

        An outside point takes the label of the nearest inside point within `radius`, and the lowest label in a tie. If
        its z is in `clamped_z_range`, it is first moved to the lower end. The search is exhaustive.
        """
        point_count, inside_count, outside_count = len(self.points), self.inside_count, self.outside_count

        def propagate_labels(labels: Tensor) -> Tensor:
            keys = labels.new_full((max(outside_count, 1),), EMPTY_KEY, dtype=torch.int64)
            if outside_count:
                counts = inside_count, outside_count, point_count
                scan_kernels.find_nearest_labels[cdiv(inside_count, BLOCK_SOURCES), cdiv(outside_count, BLOCK_TARGETS)](
                    keys, self.points, labels, *counts, radius**2, *clamped_z_range, BLOCK_SOURCES, BLOCK_TARGETS
                )
            out = labels.new_empty(point_count)
            scan_kernels.gather_input_labels[(cdiv(point_count, BLOCK_ROWS),)](
                out, labels, keys, self.inverse_indices, inside_count, point_count, BLOCK_ROWS
            )
            return out

        return self.owner.predict(self.points[:inside_count], propagate_labels)


def _decode_points(keys: Array) -> Array:
    """Invert the sort keys of `accumulate_scan_statistics`."""
    values = np.column_stack([(keys[:, 0] & 0xFFFFFFFF) - 0x7FFFFFFF, keys[:, 1] - 0x7FFFFFFF, keys[:, 0] >> 32])
    points: Array = np.where(values < 0, -values | 0x80000000, values).astype(np.uint32).view(np.float32)
    points[keys[:, 0] == EMPTY_KEY] = np.inf
    return points
