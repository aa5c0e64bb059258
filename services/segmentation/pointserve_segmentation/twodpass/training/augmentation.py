"""Training augmentation: geometric jitter, scan mixing, copy-paste of rare classes and sensor simulation."""

from dataclasses import dataclass

import numpy as np
from scipy.spatial.transform import Rotation

from pointserve.cloud import Array
from pointserve.geometry.voxel_grid import voxelize
from pointserve_segmentation.preprocessing.ground import normalize_ground
from pointserve_segmentation.twodpass.training.object_pasting import ObjectPaster
from pointserve_segmentation.twodpass.training.training_scan import (
    BEAM,
    INTENSITY,
    LABEL,
    PIXEL_ROW,
    X,
    Y,
    Z,
    compute_elevation,
    rotate_about_z,
)

Rng = np.random.Generator


def _select_points(points: Array, mask: Array) -> Array:
    return points.compress(mask, axis=0)


def _apply_affine(points: Array, matrix: Array, translation: Array | None = None) -> Array:
    transformed = points.copy()
    for axis, coefficients in enumerate(matrix.astype(np.float32)):
        transformed[:, axis] = (
            coefficients[0] * points[:, X] + coefficients[1] * points[:, Y] + coefficients[2] * points[:, Z]
        )
        transformed[:, axis] += 0 if translation is None else translation[axis]
    return transformed


def _rotate_and_flip(points: Array, rng: Rng) -> Array:
    yaw = Rotation.from_euler("z", rng.uniform(0, 2 * np.pi)).as_matrix()
    return _apply_affine(points, yaw * [1, rng.choice([-1, 1]), 1])


def apply_paper_augmentation(points: Array, rng: Rng) -> Array:
    scale = rng.uniform(0.95, 1.05)
    points = _apply_affine(_rotate_and_flip(points, rng), np.diag([scale, scale, 1]), rng.normal(0, 0.1, 3))
    return _select_points(points, rng.random(len(points)) >= rng.uniform(0, 0.2))


@dataclass(frozen=True)
class Augmenter:
    is_rare_class: Array  # per class, with two last entries for the negative labels; pasted from other scans
    is_tall_class: Array  # same shape; continues above the sensor's vertical field of view
    other_sensor_probability: float  # of simulating another sensor on a scan
    sector_angle: float = 2 * np.pi  # of the azimuth sector that is kept of each scan
    paster: ObjectPaster | None = None

    @classmethod
    def from_scans(cls, scans: list[Array], class_count: int, other_sensor_probability: float) -> "Augmenter":
        points = np.concatenate([scan[:: 1 + len(scans) // 8] for scan in scans])
        points = _select_points(points, points[:, LABEL] >= 0)
        counts = np.bincount(points[:, LABEL].astype(int), minlength=class_count + 2)
        high_counts = np.bincount(points[:, LABEL].astype(int), points[:, Z] > 0.5, class_count + 2)
        fractions = counts / counts.sum()
        return cls(
            (fractions > 0) & (fractions < 0.012),
            (high_counts > 0.02 * counts) & (fractions > 0.002),
            other_sensor_probability,
        )

    def __call__(self, scan: Array, partner: Array, donor: Array, rng: Rng) -> Array:
        """Augment `scan`, mixing it with `partner` and pasting rare objects from `donor`."""
        points = self._sample_sector(scan, rng)
        if rng.random() < 0.8:
            points = _mix_scans(points, self._sample_sector(partner, rng), rng)
        if rng.random() < 0.7:
            points = np.concatenate([points, *map(self._crop_to_sector, self._sample_rare_objects(donor, rng))])
        if not len(points):
            return points
        points = _rotate_and_flip(points, rng)
        if rng.random() < self.other_sensor_probability:
            points = self._simulate_other_sensor(points, rng)
        tilt = Rotation.from_euler("xy", rng.normal(0, 1.0, 2), degrees=True).as_matrix()
        scale = rng.uniform(0.88, 1.12) * np.array([rng.uniform(0.93, 1.07), rng.uniform(0.93, 1.07), 1])
        scale[2] = rng.uniform(0.93, 1.07)
        translation_std_m = 12.0 if rng.random() < 0.1 else 0.3  # decorrelates class from distance to the origin
        points = _apply_affine(
            points, tilt * scale, np.array([*rng.normal(0, translation_std_m, 2), rng.normal(0, 0.07)])
        )
        return _select_points(points, rng.random(len(points), np.float32) >= rng.uniform(0, 0.15))

    def _crop_to_sector(self, points: Array, heading: float = 0.0) -> Array:
        return (
            points
            if self.sector_angle >= 2 * np.pi
            else _select_points(points, _compute_sector_mask(points, heading, self.sector_angle))
        )

    def _sample_sector(self, scan: Array, rng: Rng) -> Array:
        """Return a sector around a labelled point, centred on the x axis, with pasted objects and intensity jitter."""
        heading = rng.uniform(0, 2 * np.pi)
        if self.sector_angle < 2 * np.pi and len(indices := np.flatnonzero(scan[:, LABEL] != -1)):
            heading = float(np.arctan2(*scan[rng.choice(indices), [Y, X]]))
        points = rotate_about_z(self._crop_to_sector(scan, heading), -heading)
        points[:, Y] *= rng.choice([-1, 1])
        points = self.paster(points, rng) if self.paster else points
        # Each class gets its own gain, since materials differ between towns.
        gains = np.exp(rng.normal(0, 0.12, len(self.is_rare_class)) + rng.normal(0, 0.1))
        points[:, INTENSITY] *= gains.astype(np.float32)[points[:, LABEL].astype(int)]
        return points

    def _sample_rare_objects(self, donor: Array, rng: Rng) -> list[Array]:
        """Return copies rotated about the sensor, which preserves each object's range and so its density."""
        is_selected = self.is_rare_class & (rng.random(len(self.is_rare_class)) < 0.7)
        objects = _select_points(donor, is_selected[donor[:, LABEL].astype(int)])
        return [_rotate_and_flip(objects, rng) for _ in range(rng.integers(1, 3))]

    def _simulate_other_sensor(self, points: Array, rng: Rng) -> Array:
        if rng.random() < 0.6:
            points = self._extend_vertical_fov(points, rng)
        beam_stride = rng.choice([1, 2, 3, 4], p=[0.2, 0.35, 0.25, 0.2])
        mask = (points[:, BEAM].astype(int) % beam_stride == rng.integers(beam_stride)) & (
            rng.random(len(points)) < rng.uniform(0.4, 1.2)
        )
        if rng.random() < 0.15:  # a solid-state sensor's narrow field of view
            mask &= _sample_sector_mask(points, rng.uniform(0.35, 0.7) * np.pi, rng)
        points = _select_points(points, mask)
        points[:, :3] += rng.normal(0, rng.uniform(0, 0.015), (len(points), 3))
        if rng.random() < 0.25 and len(points):
            points = _downsample_scan(points, rng.uniform(0.08, 0.25))
        if rng.random() < 0.45:
            points[:, INTENSITY] = 0
        else:
            points[:, INTENSITY] = np.exp(rng.uniform(-2.5, 0.2)) * points[:, INTENSITY] ** np.exp(rng.normal(0, 0.3))
        return points

    def _extend_vertical_fov(self, points: Array, rng: Rng) -> Array:
        """Repeat upwards the tall objects that the vertical field of view truncates."""
        distance = np.hypot(points[:, X], points[:, Y])
        cell = (points[:, X].astype(int) % 256) * 256 + points[:, Y].astype(int) % 256
        is_truncated = np.zeros(256 * 256, bool)
        is_truncated[cell[points[:, Z] > 0.02 * distance]] = True
        band = _select_points(
            points, is_truncated[cell] & self.is_tall_class[points[:, LABEL].astype(int)] & (points[:, Z] > -0.6)
        )
        step = 0.6 + 0.035 * np.hypot(band[:, X], band[:, Y])
        copies = [points]
        for layer in range(1, rng.integers(2, 7)):
            copy = band.copy()
            copy[:, Z] += layer * step
            copy[:, PIXEL_ROW] = -1
            copies.append(_select_points(copy, rng.random(len(copy)) < 0.7))
        return np.concatenate(copies)


def _downsample_scan(points: Array, voxel_size_m: float) -> Array:
    """Average each voxel's points, and append unlabelled points that interpolate the ground, as serving does."""
    voxel_grid = voxelize(points[:, :3], voxel_size_m)
    voxels = np.empty((len(voxel_grid), points.shape[1]), np.float32)
    voxels[voxel_grid.inverse_indices] = points
    means = voxel_grid.compute_means(np.ascontiguousarray(points[:, :4]))
    normalized = normalize_ground(means, needs_interpolation=True, is_merged=False)
    voxels = np.pad(voxels, ((0, len(normalized) - len(voxels)), (0, 0)), constant_values=-1)
    voxels[:, :4] = normalized
    return voxels


def _sample_sector_mask(points: Array, angle: float, rng: Rng) -> Array:
    return _compute_sector_mask(points, rng.uniform(0, 2 * np.pi), angle)


def _compute_sector_mask(points: Array, heading: float, angle: float) -> Array:
    projections = points[:, X] * np.float32(np.cos(heading)) + points[:, Y] * np.float32(np.sin(heading))
    inside: Array = projections > np.hypot(points[:, X], points[:, Y]) * np.float32(np.cos(angle / 2))
    return inside


def _mix_scans(scan: Array, partner: Array, rng: Rng) -> Array:
    """Swap in a sector (PolarMix, Xiao et al., 2022) or beam bands (LaserMix, Kong et al., 2023) of `partner`."""
    points = np.concatenate([scan, partner])
    if rng.random() < 0.5:
        is_swapped = _sample_sector_mask(points, rng.uniform(0.5, 1.3) * np.pi, rng)
    else:
        is_swapped = np.floor(compute_elevation(points) / np.radians(rng.uniform(3, 9)) + rng.uniform(0, 2)) % 2 == 0
    return _select_points(points, is_swapped == (np.arange(len(points)) >= len(scan)))
