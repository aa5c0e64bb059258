"""Samples random, augmented training batches from a dataset."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from pointserve.cloud import Array
from pointserve.errors import InvalidInput
from pointserve_segmentation.datasets.semantic_kitti import find_image_path
from pointserve_segmentation.pipeline import is_inside
from pointserve_segmentation.twodpass.training.augmentation import Augmenter, Rng, apply_paper_augmentation
from pointserve_segmentation.twodpass.training.scan_loader import ScanLoader
from pointserve_segmentation.twodpass.training.training_scan import INTENSITY, LABEL, PIXEL_ROW

MIN_POINT_COUNT = 500


@dataclass(frozen=True)
class BatchSampler:
    scans: ScanLoader
    batch_size: int
    max_point_count: int  # per scan
    bounds: Array
    max_intensity: float
    augmenter: Augmenter | None  # None selects `apply_paper_augmentation`
    prepare_image: Callable[[Path, Array, Rng], tuple[Any, Array]] | None
    no_intensity_probability: float = 0.0  # of hiding a scan's intensity from the network

    def __call__(self, rng: Rng) -> dict[str, Any]:
        scan_points, scan_pixels = [], []
        images: list[Any] = []
        for _ in range(self.batch_size):
            points, image_path = self._sample_scan(rng)
            pixels = np.full((len(points), 3), -1)  # image index, row and column
            if image_path and self.prepare_image:
                image, pixels[:, 1:] = self.prepare_image(image_path, points[:, PIXEL_ROW:].astype(int), rng)
                pixels[:, 0] = len(images)
                images.append(image)
            scan_points.append(points)
            scan_pixels.append(pixels)
        points, pixels = np.concatenate(scan_points), np.concatenate(scan_pixels)
        points[:, INTENSITY] = points[:, INTENSITY].clip(0, 1) * self.max_intensity
        visible_indices = np.flatnonzero(pixels[:, 1] >= 0)
        return {
            "points": np.ascontiguousarray(points[:, :4]),
            "scan_indices": np.repeat(np.arange(self.batch_size, dtype=np.int32), [len(scan) for scan in scan_points]),
            "has_intensity": rng.random(self.batch_size) >= self.no_intensity_probability,
            "labels": points[:, LABEL].astype(np.int16),
            "visible_indices": visible_indices,
            "pixels": pixels[visible_indices],
            "images": images,
        }

    def _sample_scan(self, rng: Rng) -> tuple[Array, Path | None]:
        for _ in range(100):
            index, *other_indices = (int(i) for i in rng.integers(len(self.scans), size=3))
            scan = self.scans.sample_scan(index, self.max_point_count, rng)
            if self.augmenter:
                partner, donor = (self.scans.sample_scan(i, self.max_point_count, rng) for i in other_indices)
                if self.prepare_image:
                    partner, donor = partner.copy(), donor.copy()
                    partner[:, PIXEL_ROW:] = donor[:, PIXEL_ROW:] = -1
                points = self.augmenter(scan, partner, donor, rng)
            else:
                points = apply_paper_augmentation(scan, rng)
            points = points.compress(is_inside(points, self.bounds), axis=0)
            if len(points) > self.max_point_count:  # crop to a sector, which preserves the density
                azimuths = (np.arctan2(points[:, 1], points[:, 0]) + rng.uniform(0, 2 * np.pi)) % (2 * np.pi)
                points = points[np.argpartition(azimuths, self.max_point_count)[: self.max_point_count]]
            if len(points) >= min(MIN_POINT_COUNT, self.max_point_count):
                return points, find_image_path(self.scans.dataset.samples[index])
        raise InvalidInput(
            f"the scans have fewer than {MIN_POINT_COUNT} points within the network's bounds; they must be in metres"
        )
