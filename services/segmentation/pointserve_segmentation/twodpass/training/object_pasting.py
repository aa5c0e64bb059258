"""Pastes recorded and generated objects onto a scan's ground by shortening its rays, which gives real occlusion."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.spatial import KDTree

from pointserve.cloud import Array
from pointserve_segmentation.datasets.boxes import BACKGROUND_LABEL, find_class_index
from pointserve_segmentation.twodpass.training import generated_objects
from pointserve_segmentation.twodpass.training.generated_objects import RANGE_NOISE, REFLECTANCE, Rng
from pointserve_segmentation.twodpass.training.training_scan import (
    INSTANCE,
    INTENSITY,
    LABEL,
    PIXEL_ROW,
    X,
    Y,
    Z,
    compute_elevation,
    rotate_about_z,
)

Generator = Callable[[Rng], Array]
# By class name, the generator and its relative frequency.
GENERATORS: dict[str, tuple[Generator, float]] = {
    "person": (generated_objects.generate_person, 3),
    "bicyclist": (generated_objects.generate_bicyclist, 2),
    "bicycle": (generated_objects.generate_bicycle, 1),
}
CLUTTER_FREQUENCY = 3
RECORDED_PROBABILITY = 0.45  # of pasting a recorded object instead of a generated one
MIN_OBJECT_POINT_COUNT = 30
MAX_OBJECT_RADIUS_M = 1.3  # larger objects, such as cars, seldom fit between a street's obstacles
MIN_RANGE_M, MAX_RANGE_M = 3.5, 40.0
MIN_RANGE_RATIO = 0.65  # of a pasted object's range to its recorded range; nearer, it would lack detail
RAY_TOLERANCE_RAD = np.radians([0.15, 0.28])  # azimuth and elevation between a ray and the recorded point that it hits
PLACEMENT_ATTEMPTS = 6


@dataclass(frozen=True)
class RecordedObject:
    points: Array  # (N, 4), standing on the origin, with the sensor towards -x
    range_m: float

    @classmethod
    def from_scan_points(cls, points: Array) -> "RecordedObject":
        x, y = np.median(points[:, :2], axis=0)
        base = np.array([x, y, points[:, Z].min() - 0.05, 0])
        return cls(rotate_about_z(points[:, :4] - base, -np.arctan2(y, x)), float(np.hypot(x, y)))

    @property
    def radius_m(self) -> float:
        return float(np.hypot(self.points[:, X], self.points[:, Y]).max())


@dataclass(frozen=True)
class ObjectPaster:
    recorded_objects: dict[int, list[RecordedObject]]  # by label
    generators: list[tuple[int, Generator, float]]  # each with its label and relative frequency
    object_count: int  # per scan

    @classmethod
    def from_scans(cls, scans: list[Array], classes: Sequence[str], object_count: int) -> "ObjectPaster":
        """Collect the small objects of `scans` that stand clear of occlusion."""
        recorded_objects: dict[int, list[RecordedObject]] = {}
        for scan in scans:
            points = scan[(scan[:, INSTANCE] >= 0) & (scan[:, LABEL] >= 0)]
            for instance in np.unique(points[:, INSTANCE]):
                object_points = points[points[:, INSTANCE] == instance]
                if len(object_points) >= MIN_OBJECT_POINT_COUNT and _is_on_ground(object_points, scan):
                    recorded = RecordedObject.from_scan_points(object_points)
                    recorded_objects.setdefault(int(object_points[0, LABEL]), []).append(recorded)
        recorded_objects = {
            label: small_objects
            for label, objects in recorded_objects.items()
            # In a class of mostly large objects, the small ones are occluded fragments.
            if len(small_objects := [item for item in objects if item.radius_m < MAX_OBJECT_RADIUS_M])
            > len(objects) / 2
        }
        generators = [
            (label, generator, frequency)
            for name, (generator, frequency) in GENERATORS.items()
            if (label := find_class_index(name, classes)) is not None
        ]
        generators.append((BACKGROUND_LABEL, generated_objects.generate_clutter, CLUTTER_FREQUENCY))
        return cls(recorded_objects, generators, object_count)

    def __call__(self, scan: Array, rng: Rng) -> Array:
        """Return a copy of `scan`, whose sensor must be at the origin, with up to `object_count` objects added."""
        scan = scan.copy()
        ranges = np.hypot(scan[:, X], scan[:, Y])
        is_usable = (scan[:, LABEL] != -1) & (ranges > MIN_RANGE_M) & (ranges < MAX_RANGE_M)
        if not is_usable.any():
            return scan
        ground_z = np.percentile(scan[is_usable, Z], 15)
        ground_indices = np.flatnonzero(is_usable & (scan[:, Z] < ground_z + 0.25 + 0.015 * ranges))
        ground_points, ground_ranges = scan[ground_indices, :3].astype(float), ranges[ground_indices]
        azimuths = np.arctan2(scan[:, Y], scan[:, X])  # pasting moves points along their rays, so these are constant
        frequencies = np.array([frequency for _, _, frequency in self.generators])
        for _ in range(self.object_count):
            recorded, shape = None, np.empty(0)
            if self.recorded_objects and rng.random() < RECORDED_PROBABILITY:
                label, recorded = self._sample_recorded_object(rng)
                radius_m, min_range_m = recorded.radius_m, MIN_RANGE_RATIO * recorded.range_m
            else:
                label, generator, _ = self.generators[rng.choice(len(frequencies), p=frequencies / frequencies.sum())]
                shape, min_range_m = generator(rng), 0.0
                radius_m = float((np.abs(shape[:, [0, 1, 3, 4]]).max(axis=1) + shape[:, 6]).max())
            weights = np.cumsum(ground_ranges**1.5 * (ground_ranges > min_range_m), dtype=float)  # offsets the density
            if not weights[-1]:
                continue
            for position in ground_points[np.searchsorted(weights, rng.uniform(0, weights[-1], PLACEMENT_ATTEMPTS))]:
                offsets = np.abs(azimuths - np.float32(np.arctan2(position[Y], position[X])))
                half_angle = 1.3 * (radius_m + 0.1) / np.hypot(*position[:2])
                ray_indices = np.flatnonzero((offsets < half_angle) | (offsets > 2 * np.pi - half_angle))
                rays = scan[ray_indices]
                if _is_free(rays, position, 0.8 * radius_m):
                    hits = (
                        _cast_at_recorded_object(rays, recorded, position, rng)
                        if recorded
                        else _cast_at_shape(rays, shape, position, rng)
                    )
                    scan[ray_indices] = _apply_hits(rays, *hits, label)
                    break
        return scan.compress(np.isfinite(scan[:, INTENSITY]), axis=0)

    def _sample_recorded_object(self, rng: Rng) -> tuple[int, RecordedObject]:
        labels, weights = list(self.recorded_objects), np.sqrt([*map(len, self.recorded_objects.values())])
        label = labels[rng.choice(len(labels), p=weights / weights.sum())]
        return label, self.recorded_objects[label][rng.integers(len(self.recorded_objects[label]))]


def _is_on_ground(object_points: Array, scan: Array) -> bool:
    """Return whether the object's lowest point is near the lowest around it. Otherwise its base is occluded."""
    x, y = object_points[0, :2]
    heights = scan[(np.abs(scan[:, X] - x) < 2) & (np.abs(scan[:, Y] - y) < 2), Z]
    return bool(object_points[:, Z].min() < np.percentile(heights, 3) + 0.4)


def _is_free(points: Array, position: Array, radius_m: float) -> bool:
    dx, dy, dz = (points[:, :3] - position).T
    return not np.any((np.hypot(dx, dy) < radius_m) & (np.abs(dz) > 0.25) & (dz < 1.9))


def _cast_at_shape(rays: Array, shape: Array, position: Array, rng: Rng) -> tuple[Array, Array]:
    """Return each ray's range to the shape, or infinity, and its intensity, which is NaN for a lost return."""
    shape, yaw = shape.copy(), rng.uniform(0, 2 * np.pi)
    for columns in (slice(0, 3), slice(3, 6)):
        shape[:, columns] = rotate_about_z(shape[:, columns], yaw) + position
    xyz = rays[:, :3].astype(float)
    ranges, capsule_indices = generated_objects.cast_rays(xyz / np.linalg.norm(xyz, axis=1, keepdims=True), shape)
    capsules = shape[capsule_indices]
    ranges += rng.normal(0, capsules[:, RANGE_NOISE] * rng.uniform(0.7, 1.6))
    intensities = rng.normal(capsules[:, REFLECTANCE], rng.uniform(0.04, 0.13)).clip(0, 0.99)
    is_lost = rng.random(len(rays)) < rng.uniform(0, 0.4) * np.where(capsules[:, REFLECTANCE] < 0.1, 1, 0.3)
    return ranges, np.where(is_lost, np.nan, intensities)


def _cast_at_recorded_object(rays: Array, recorded: RecordedObject, position: Array, rng: Rng) -> tuple[Array, Array]:
    """Return the range and intensity of the object's point that is nearest to each ray in angle."""
    heading, range_m = float(np.arctan2(position[Y], position[X])), np.hypot(*position[:2])
    scale = rng.uniform(0.9, 1.1, 4) * np.array([1, rng.choice([-1, 1]), 1, np.exp(rng.normal(0, 0.25))])
    points = rotate_about_z(recorded.points * scale, rng.normal(0, 0.3)) + np.array([range_m, 0, position[Z], 0])
    point_angles, ray_angles = (
        np.column_stack([np.arctan2(xyz[:, Y], xyz[:, X]), compute_elevation(xyz)])
        / (RAY_TOLERANCE_RAD * recorded.range_m / range_m)
        for xyz in (points, rotate_about_z(rays[:, :3], -heading))
    )
    distances, indices = KDTree(point_angles).query(ray_angles, distance_upper_bound=1)
    hit_points = points.take(indices, axis=0, mode="clip")
    ranges = np.linalg.norm(hit_points[:, :3], axis=1) + rng.normal(0, 0.008, len(rays))
    return np.where(np.isfinite(distances), ranges, np.inf), hit_points[:, INTENSITY]


def _apply_hits(rays: Array, ranges: Array, intensities: Array, label: int) -> Array:
    """Move each point that is behind its entry of `ranges` onto the object, in place."""
    ratios = ranges / np.linalg.norm(rays[:, :3], axis=1)
    is_hit = ratios < 1
    rays[is_hit, :3] *= ratios[is_hit, None]
    rays[is_hit, INTENSITY], rays[is_hit, LABEL], rays[is_hit, PIXEL_ROW:] = intensities[is_hit], label, -1
    return rays
