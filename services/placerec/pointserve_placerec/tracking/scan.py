"""One frame's points, reduced to what tracking needs, and the motion between two frames."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from pointserve.cloud import Array, Cloud
from pointserve.geometry.coordinate_frame import estimate_centre, resolve_declared_frame
from pointserve.geometry.poses import invert_pose
from pointserve.geometry.sampling import sample_points_by_hash
from pointserve.geometry.transforms import transform_points
from pointserve.odometry import LidarOdometry, RegistrationError, find_point_times
from pointserve.odometry.motion import deskew_points
from pointserve.odometry.scan import ScanSample, sample_scan
from pointserve_placerec.preprocessing.ground import MAX_GROUND_HEIGHT_M, GroundAlignedCloud, compute_heights
from pointserve_placerec.preprocessing.query import sample_icp_points
from pointserve_placerec.registration.observability import MIN_INLIER_RATIO
from pointserve_placerec.registration.pillars import PillarGrid
from pointserve_placerec.registration.verification import MIN_NON_GROUND_COUNT
from pointserve_placerec.schemas import LocateOptions
from pointserve_placerec.tracking.estimate import Velocity

REGISTERED_POINT_COUNT = 12_000  # before voxel downsampling


class SensorSettings(NamedTuple):
    """What the latest global search estimated. Tracked frames reuse it."""

    reported: dict[str, str | None]  # the response's `settings`
    levelling: Array  # 4×4 rotation, from the sensor's axes to level ones with z up


@dataclass(frozen=True)
class FrameScan:
    sample: ScanSample  # in metres, in the sensor's axes
    time: float  # of the middle of the sweep, where an error in the velocity distorts the scan without shifting it
    settings: SensorSettings

    @classmethod
    def from_cloud(
        cls, cloud: Cloud, timestamp: float, options: LocateOptions, settings: SensorSettings
    ) -> "FrameScan":
        declared, xyz = resolve_declared_frame(cloud, options.units, options.up), cloud.xyz
        centre = estimate_centre(xyz) if declared.crs else np.zeros(3)
        to_metres = declared.compute_transform(centre, settings.reported["units"] or "m")
        if not np.array_equal(to_metres, np.eye(3)):
            xyz = transform_points(xyz, to_metres)
        sample = sample_scan(xyz, find_point_times(cloud.fields, timestamp))
        return cls(sample, timestamp + sample.centre_time, settings)

    def sample_icp_points(self, velocity: Velocity | None) -> Array:
        """Return rows of x, y, z and height above the ground, in the levelled frame."""
        xyz = sample_points_by_hash(self._deskew_points(velocity), REGISTERED_POINT_COUNT)
        return sample_icp_points(self._level_points(xyz))

    def has_overlap(self, previous: "FrameScan", motion: Array, velocity: Velocity | None) -> bool:
        """Test that both scans show one scene, or that both have too few non-ground points to tell."""
        counts = []
        for scan in (previous, self):
            samples = scan.sample_icp_points(velocity)
            non_ground = samples[samples[:, 3] > MAX_GROUND_HEIGHT_M, :3]
            counts.append(len(non_ground))
        if max(counts) < MIN_NON_GROUND_COUNT:
            return True
        grid = PillarGrid.from_cloud(previous._level_points(previous._deskew_points(velocity)))
        relative = previous.settings.levelling @ motion @ self.settings.levelling.T
        return grid.compute_inlier_ratio(transform_points(non_ground, relative)) >= MIN_INLIER_RATIO

    def _deskew_points(self, velocity: Velocity | None) -> Array:
        if velocity is None or self.sample.point_times is None:
            return self.sample.xyz
        return deskew_points(self.sample.xyz, self.sample.point_times, velocity.twist)

    def _level_points(self, xyz: Array) -> GroundAlignedCloud:
        xyz = transform_points(xyz, self.settings.levelling)
        return GroundAlignedCloud(xyz, compute_heights(xyz), self.settings.levelling)


class OdometryState(NamedTuple):
    """LiDAR odometry, which starts only when the map fails to fix a pose."""

    odometry: LidarOdometry
    levelling: Array
    pose: Array  # of the latest scan's sensor, in the odometry's frame

    @classmethod
    def from_scan(cls, scan: FrameScan) -> "OdometryState":
        odometry, levelling = LidarOdometry(), scan.settings.levelling
        odometry.register_scan(transform_points(scan.sample.xyz, levelling), scan.time, scan.sample.point_times)
        return cls(odometry, levelling, levelling)

    def track_scan(self, scan: FrameScan, motion_guess: Array | None) -> tuple["OdometryState", Array] | None:
        """Return the next state and the sensor's motion, or None if the scan cannot be registered."""
        xyz = transform_points(scan.sample.xyz, self.levelling)
        guesses = [] if motion_guess is None else [self.levelling @ motion_guess @ self.levelling.T]
        for guess in (*guesses, None):
            try:
                pose = self.odometry.track_scan(xyz, scan.time, scan.sample.point_times, guess).pose @ self.levelling
            except RegistrationError:
                continue
            return self._replace(pose=pose), invert_pose(self.pose) @ pose
        return None
