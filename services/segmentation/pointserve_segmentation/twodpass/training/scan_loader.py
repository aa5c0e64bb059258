"""Reads training samples with the serving preprocessing: valid points only, levelled, with intensity from 0 to 1."""

import hashlib
import io
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from pointserve.cloud import Array, Cloud
from pointserve.datasets import Dataset, LabelledCloud, Sample
from pointserve.datasets.base import add_path_to_errors
from pointserve.errors import InvalidInput
from pointserve.geometry.coordinate_frame import resolve_declared_frame
from pointserve.geometry.voxel_grid import voxelize
from pointserve.runtime.atomic_write import write_atomically
from pointserve.runtime.compute_pool import ComputePool
from pointserve.task import RequestContext
from pointserve_segmentation.datasets.boxes import BACKGROUND_LABEL
from pointserve_segmentation.datasets.semantic_kitti import find_image_path, read_projection_matrix
from pointserve_segmentation.preprocessing import ground, world_frame
from pointserve_segmentation.preprocessing.preprocessor import DEFAULT_BOUNDS_M, ScanPreprocessor
from pointserve_segmentation.preprocessing.sensor import (
    CroppedScan,
    SensorConfig,
    estimate_sensor_config,
    transform_and_crop,
)
from pointserve_segmentation.schemas import SegmentOptions
from pointserve_segmentation.twodpass.training.augmentation import Rng
from pointserve_segmentation.twodpass.training.box_supervision import Teacher
from pointserve_segmentation.twodpass.training.image_branch import project_to_image
from pointserve_segmentation.twodpass.training.training_scan import LABEL, PIXEL_ROW, X, Y, make_training_scan

MAX_CACHED_SCANS = 96  # per data worker, at about 4 MB each
MAX_RANGE_M = 200.0  # augmentation cannot move a more distant point into any network's bounds
TILE_VOXEL_SIZE_M = 0.03  # a tile keeps one point per voxel of this size
STATISTICS_POINT_COUNT = 200_000  # of a tile, for class counts and spacing


def estimate_training_sensor(cloud: Cloud) -> SensorConfig | None:
    """Return the sensor at the origin of `cloud`, or None if the cloud is in a world frame."""
    if not resolve_declared_frame(cloud, None, None).is_plain_scale(cloud.xyz):
        return None
    sensor = estimate_sensor_config(cloud, SegmentOptions.model_validate({"units": cloud.units, "up": cloud.up}))
    scan = transform_and_crop(cloud, sensor, None, 1.0, np.array(DEFAULT_BOUNDS_M, np.float32))
    is_world_frame = not world_frame.is_sensor_frame(scan, has_extrinsics=False) and world_frame.should_recentre(scan)
    return None if is_world_frame else sensor


@dataclass
class ScanLoader:
    """Caches sensor-frame scans in memory. A world-frame cloud is tiled once, into files in `tile_directory`."""

    dataset: Dataset
    sensor_height_m: float | None
    tile_directory: Path
    with_images: bool = False
    teacher: Teacher | None = None
    _cache: dict[int, Array] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.dataset.samples)

    def sample_scan(self, index: int, tile_point_count: int, rng: Rng) -> Array:
        """Return sample `index` or, if it is tiled, the `tile_point_count` points nearest to a random labelled one."""
        if index in self._cache:
            return self._cache[index]
        sample = self.dataset.samples[index]
        directory = self._get_sample_directory(sample)
        if not (directory / "counts.npy").exists():
            labelled = self._read_sample(sample)
            with add_path_to_errors(sample.path):
                if sensor := estimate_training_sensor(labelled.cloud):
                    scan = self._convert_scan(sample, labelled, sensor)
                    if len(self._cache) < MAX_CACHED_SCANS:
                        self._cache[index] = scan
                    return scan
                self._write_tiles(labelled, directory)
        counts = np.load(directory / "counts.npy")
        tile: Array = np.load(directory / f"{rng.choice(len(counts), p=counts / counts.sum())}.npy")
        if len(tile) <= tile_point_count:
            return tile
        centre = tile[rng.choice(np.flatnonzero(tile[:, LABEL] != -1) if (tile[:, LABEL] != -1).any() else len(tile))]
        distances = np.hypot(tile[:, X] - centre[X], tile[:, Y] - centre[Y])
        return tile[np.argpartition(distances, tile_point_count)[:tile_point_count]]

    def sample_statistics_scans(self, indices: range, min_count: int) -> list[Array]:
        """Return the samples at `indices`, cycling through them if there are under `min_count`, for more tiles."""
        rng = np.random.default_rng(0)
        scans = [self.sample_scan(index, STATISTICS_POINT_COUNT, rng) for index in indices]
        tiled_indices = [i for i in indices if self._get_sample_directory(self.dataset.samples[i]).exists()]
        extra_indices = (tiled_indices * min_count)[: max(min_count - len(scans), 0)]
        return scans + [self.sample_scan(index, STATISTICS_POINT_COUNT, rng) for index in extra_indices]

    def _get_sample_directory(self, sample: Sample) -> Path:
        """The name depends on all that the tiles depend on, so a later run never reads outdated ones."""
        key = repr((sample, sample.path.stat().st_mtime_ns, self.sensor_height_m, self.teacher))
        return self.tile_directory / hashlib.sha256(key.encode()).hexdigest()[:16]

    def _read_sample(self, sample: Sample) -> LabelledCloud:
        labelled = sample.read()
        if not (self.teacher and (labelled.labels == BACKGROUND_LABEL).any()):
            return labelled
        with add_path_to_errors(sample.path):
            return labelled._replace(labels=self.teacher.label_background(labelled.cloud, labelled.labels))

    def _convert_scan(self, sample: Sample, labelled: LabelledCloud, sensor: SensorConfig) -> Array:
        bounds = np.array([[-MAX_RANGE_M] * 3, [MAX_RANGE_M] * 3], np.float32)
        cropped = transform_and_crop(labelled.cloud, sensor, self.sensor_height_m, 1.0, bounds)
        if not cropped.inside_count:
            raise InvalidInput(f"no valid point is within {MAX_RANGE_M:g} m of the origin; the cloud must be in metres")
        indices = np.flatnonzero(cropped.compute_inside_mask())
        scan = _build_training_scan(cropped, labelled, indices, cropped.inside_count > ground.MAX_SINGLE_SCAN_POINTS)
        if self.with_images and (image_path := find_image_path(sample)):
            xyz = labelled.cloud.xyz[indices]
            scan[:, PIXEL_ROW:] = project_to_image(xyz, read_projection_matrix(sample), image_path)
        return scan

    def _write_tiles(self, labelled: LabelledCloud, directory: Path) -> None:
        """Write each tile, and last the tiles' sampling weights, which are their counts of labelled points."""
        counts: list[int] = []
        for cropped, indices in self._iter_tiles(labelled.cloud):
            if cropped.inside_count:
                tile = _build_training_scan(cropped, labelled, indices[cropped.compute_inside_mask()], is_merged=True)
                tile = tile[np.unique(voxelize(tile[:, :3], TILE_VOXEL_SIZE_M).inverse_indices, return_index=True)[1]]
                _write_array(directory / f"{len(counts)}.npy", tile)
                counts.append(1 + int(np.count_nonzero(tile[:, LABEL] != -1)))
        if not counts:
            raise InvalidInput("no tile of this cloud has points within the network's bounds; it must be in metres")
        _write_array(directory / "counts.npy", np.array(counts))

    def _iter_tiles(self, cloud: Cloud) -> Iterator[tuple[CroppedScan, Array]]:
        """Yield each tile in the model's frame, and the indices of its points in `cloud`, with -1 in the margin."""
        bounds, context = np.array(DEFAULT_BOUNDS_M, np.float32), RequestContext()
        preprocessor = ScanPreprocessor(bounds, self.sensor_height_m, 1.0, None, ComputePool())
        preprocessed = preprocessor.preprocess(cloud, SegmentOptions(frame="world"))
        if isinstance(preprocessed.content, CroppedScan):
            yield preprocessed.content, np.arange(len(cloud))
            return
        for tile in preprocessed.content.iter_tiles(context):
            indices = np.full(len(tile.cloud), -1)
            indices[tile.core_mask] = tile.core_indices
            yield preprocessor.align_tile(tile, preprocessed.sensor.intensity_scale or 0, context), indices


def _build_training_scan(cropped: CroppedScan, labelled: LabelledCloud, indices: Array, is_merged: bool) -> Array:
    """`indices` are those of `cropped.inside_points` in `labelled`. A point whose index is -1 is unlabelled."""
    points = ground.normalize_ground(cropped.inside_points, needs_interpolation=False, is_merged=is_merged)
    instances = None if labelled.instances is None else labelled.instances[indices]
    return make_training_scan(points, np.where(indices >= 0, labelled.labels[indices], -1), instances)


def _write_array(path: Path, array: Array) -> None:
    np.save(content := io.BytesIO(), array)
    write_atomically(path, content.getvalue())
