"""A drive along a generated street, scanned by ray casting. The world's ground is z = 0, and its x is the start's."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from scipy.spatial import cKDTree
from scipy.spatial.transform import Rotation

from pointserve.cloud import Array
from pointserve.synthetic.ray_casting import cast_rays

SURFACE_CLASSES = ("road", "building", "pole", "vegetation", "car")
SENSOR_HEIGHT_M = 1.73
SWEEP_DURATION_S = 0.1
CAR_SIZE_M = (4.4, 1.8, 1.5)
_OPEN_STREET_MARGIN_M = 80.0
# By class: the ranges of the spacing, the lateral offset, the length, the width and the height, in metres.
_ROADSIDE_OBJECTS: dict[str, tuple[tuple[float, float], ...]] = {
    "building": ((9, 20), (14, 19), (6, 14), (6, 9), (4, 12)),
    "pole": ((8, 25), (7.5, 8.5), (0.25, 0.4), (0.25, 0.4), (4, 7)),
    "vegetation": ((6, 25), (8.5, 10.5), (1, 3), (1, 2), (1, 4)),
    "car": ((6, 25), (5.8, 6.2), *((size, size) for size in CAR_SIZE_M)),
}


@dataclass(frozen=True)
class LidarModel:
    beam_count: int = 32
    column_count: int = 512
    elevation_range_deg: tuple[float, float] = (-24.0, 4.0)
    horizontal_fov_deg: float = 360.0
    max_range_m: float = 80.0
    range_noise_m: float = 0.02
    is_skewed: bool = False  # whether the sensor moves during a sweep


@dataclass(frozen=True)
class SyntheticScan:
    xyz: Array  # (N, 3) float32, in the sensor's frame at each point's own time
    timestamp: float
    pose: Array  # 4×4, from the sensor at `timestamp` to the world
    point_times: Array | None  # seconds after `timestamp`, if the scan is skewed
    labels: Array  # indices of SURFACE_CLASSES
    object_ids: Array  # -1 for the road; an object keeps its id in every scan
    is_moving: Array


class SyntheticDrive:
    """A street of `length_m`: straight, or a closed loop with four corners.

    Moving cars alternate between the oncoming lane, at 6 m/s, and the lane on the right, 4 m/s faster than the sensor.
    `boxes` holds the static objects (see `cast_rays`) and `box_labels` their classes; a caller may replace both.
    """

    def __init__(
        self,
        length_m: float = 200.0,
        speed: float = 10.0,
        is_closed: bool = False,
        moving_car_count: int = 0,
        lidar: LidarModel | None = None,
        seed: int = 0,
    ) -> None:
        self.length_m, self.speed, self.is_closed, self.moving_car_count = length_m, speed, is_closed, moving_car_count
        self.lidar, self.seed = lidar or LidarModel(), seed
        margin = 0.0 if is_closed else _OPEN_STREET_MARGIN_M
        self._distances = np.linspace(-margin, length_m + margin, 4 * round(length_m + 2 * margin) + 1)
        headings = self._compute_headings((self._distances[1:] + self._distances[:-1]) / 2)
        steps = np.column_stack([np.cos(headings), np.sin(headings)]) * np.diff(self._distances)[:, None]
        self._centreline = np.vstack([[0, 0], np.cumsum(steps, axis=0)]) - [margin, 0]
        self.boxes, self.box_labels = self._generate_roadside_objects(np.random.default_rng(seed))

    def compute_poses(self, times: Array) -> Array:
        """Return the sensor's (N, 4, 4) poses. A moving vehicle rolls and pitches slightly."""
        distances = self.speed * times
        xy, headings = self._compute_positions(distances, 0.0)
        angles = np.column_stack([0.006 * np.sin(distances / 1.7), 0.006 * np.sin(distances / 2.3), headings])
        poses = np.tile(np.eye(4), (len(times), 1, 1))
        poses[:, :3, :3] = Rotation.from_euler("xyz", angles).as_matrix()
        poses[:, :2, 3], poses[:, 2, 3] = xy, SENSOR_HEIGHT_M
        return poses

    def compute_moving_boxes(self, timestamp: float) -> Array:
        indices = np.arange(self.moving_car_count)
        is_oncoming = indices % 2 == 0
        starts = np.where(is_oncoming, 25 + 15 * indices, 20 - 12 * indices)
        distances = starts + timestamp * np.where(is_oncoming, -6.0, self.speed + 4.0)
        xy, headings = self._compute_positions(distances, np.where(is_oncoming, 3.2, -3.2))
        return np.column_stack([xy, np.tile([CAR_SIZE_M[2] / 2, *CAR_SIZE_M], (len(xy), 1)), headings])

    def generate_scan(self, timestamp: float) -> SyntheticScan:
        lidar, rng = self.lidar, np.random.default_rng([self.seed, abs(round(timestamp * 1000))])
        phases = (np.arange(lidar.column_count) + rng.random()) / lidar.column_count
        azimuths = np.radians(lidar.horizontal_fov_deg) * (0.5 - phases[:, None])
        elevations = np.radians(np.linspace(*lidar.elevation_range_deg, lidar.beam_count))
        components = np.cos(elevations) * np.cos(azimuths), np.cos(elevations) * np.sin(azimuths), np.sin(elevations)
        directions = np.stack(np.broadcast_arrays(*components), axis=-1)
        column_times = phases * SWEEP_DURATION_S * lidar.is_skewed
        poses = self.compute_poses(timestamp + column_times)
        boxes = np.vstack([self.boxes, self.compute_moving_boxes(timestamp)])
        world_directions = directions @ poses[:, :3, :3].transpose(0, 2, 1)
        ranges, box_indices = cast_rays(poses[:, :3, 3], world_directions, boxes, lidar.max_range_m)
        is_hit = np.isfinite(ranges)
        object_ids = box_indices[is_hit]
        noisy_ranges = ranges[is_hit] + rng.normal(0, lidar.range_noise_m, len(object_ids))
        labels = np.r_[self.box_labels, np.full(self.moving_car_count, SURFACE_CLASSES.index("car")), 0]
        return SyntheticScan(
            (directions[is_hit] * noisy_ranges[:, None]).astype(np.float32),
            timestamp,
            self.compute_poses(np.array([timestamp]))[0],
            column_times[is_hit.nonzero()[0]].astype(np.float32) if lidar.is_skewed else None,
            labels[object_ids].astype(np.int32),
            object_ids,
            object_ids >= len(self.boxes),
        )

    def generate_scans(self, scan_count: int, time_step: float = SWEEP_DURATION_S) -> Iterator[SyntheticScan]:
        return (self.generate_scan(index * time_step) for index in range(scan_count))

    def _compute_headings(self, distances: Array) -> Array:
        angles = 2 * np.pi * distances / self.length_m * self.is_closed
        headings: Array = angles - np.sin(4 * angles) / 4
        return headings

    def _compute_positions(self, distances: Array, lateral_offsets: Array | float) -> tuple[Array, Array]:
        headings = self._compute_headings(distances)
        distances = distances % self.length_m if self.is_closed else distances
        x, y = (np.interp(distances, self._distances, column) for column in self._centreline.T)
        offsets = np.column_stack([-np.sin(headings) * lateral_offsets, np.cos(headings) * lateral_offsets])
        return np.column_stack([x, y]) + offsets, headings

    def _generate_roadside_objects(self, rng: np.random.Generator) -> tuple[Array, Array]:
        rows, (start, end) = [], self._distances[[0, -1]]
        for name, ((min_spacing, max_spacing), *bounds) in _ROADSIDE_OBJECTS.items():
            for side in (-1, 1):
                distances = start + np.cumsum(rng.uniform(min_spacing, max_spacing, int((end - start) / min_spacing)))
                distances = distances[distances < end]
                offsets, *size = (rng.uniform(low, high, len(distances)) for low, high in bounds)
                xy, headings = self._compute_positions(distances, side * offsets)
                yaws = headings + rng.normal(0, 0.03 if name == "car" else 0.15, len(xy))
                labels = np.full(len(xy), SURFACE_CLASSES.index(name))
                rows.append(np.column_stack([xy, size[2] / 2, *size, yaws, labels]))
        objects = np.vstack(rows)
        clearances = cKDTree(self._centreline).query(objects[:, :2])[0] - np.hypot(objects[:, 3], objects[:, 4]) / 2
        objects = objects[clearances > 3]
        return objects[:, :7], objects[:, 7].astype(np.int32)
