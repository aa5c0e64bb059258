"""The `scans` GPU path: a cloud whose per-point kernels run on the engine's device."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from pointserve.cloud import Array, Cloud
from pointserve_segmentation.preprocessing import kernels
from pointserve_segmentation.preprocessing.chunks import MAX_VOXELS

if TYPE_CHECKING:
    from pointserve.engines.cuda.scans import DeviceScan, ScanDevice


@dataclass(frozen=True, kw_only=True)
class DeviceCloud(Cloud):
    """Do not `replace` its points, since `device_scan` would keep the old ones."""

    device_scan: "DeviceScan"

    def accumulate_statistics(self, transform: Array, lowest: Array) -> tuple[Array, Array, float]:
        """As `kernels.accumulate_statistics`, except that the count of differing intensities is at most 1."""
        sums = self.device_scan.compute_sums(
            transform, kernels.STATISTICS_RADIUS_M, kernels.GROUND_RADIUS_M, kernels.QUANTIZATION_STEPS_PER_M
        )
        lowest[:-1] = sums.lowest_points
        (finite_count, *threshold_counts), (low, high) = sums.intensity_counts, sums.intensity_range
        return sums.moments, np.array([finite_count, low < high, *threshold_counts]), low if finite_count else np.nan


def upload_cloud(cloud: Cloud, device: "ScanDevice") -> Cloud:
    """Return a `DeviceCloud`, or `cloud` itself if it is empty, float64, or large enough to need chunks."""
    if not 0 < len(cloud) <= MAX_VOXELS or cloud.xyz.dtype != np.float32:
        return cloud
    return DeviceCloud(**vars(cloud), device_scan=device.upload_scan(cloud.to_array()))
