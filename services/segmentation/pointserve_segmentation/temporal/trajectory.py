"""The poses of a session's frames, from the sender or from odometry."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from pointserve.cloud import Array
from pointserve.geometry.poses import invert_pose
from pointserve.odometry import LidarOdometry, RegistrationError
from pointserve.odometry.estimator import MAX_TIME_STEP_S, MIN_VELOCITY_INTERVAL_S
from pointserve.odometry.motion import convert_transform_to_twist, deskew_points

MAX_LATENESS_S = 1.0  # an earlier timestamp means that the sender's clock has jumped, as when a bag loops


class LevelScan(NamedTuple):
    """A frame's points in metres, with z about up and the origin near the sensor."""

    xyz: Array  # (N, 3) float32
    timestamp: float
    point_times: Array | None  # seconds after `timestamp`
    from_cloud: Array  # 4×4, from the cloud's frame in metres
    given_pose: Array | None  # from the cloud's frame to the sender's fixed frame


class PosedScan(NamedTuple):
    xyz: Array  # deskewed, if the velocity is known
    pose: Array  # from `xyz` to the level frame of the trajectory's first scan


class Trajectory:
    """Consecutive frames that are registered to each other. It starts at the identity, with `first_scan`."""

    def __init__(self, first_scan: LevelScan) -> None:
        self._has_given_frame = first_scan.given_pose is not None
        self._to_fixed_frame = invert_pose(first_scan.from_cloud)
        if first_scan.given_pose is not None:
            self._to_fixed_frame = first_scan.given_pose @ self._to_fixed_frame
        self._latest_scan, self._latest_pose = first_scan, np.eye(4)
        self.velocity: Array | None = None  # a twist per second
        self._odometry: LidarOdometry | None = None  # only while the frames have no pose
        self._odometry_origin = np.eye(4)

    def is_late(self, timestamp: float) -> bool:
        """Return whether a frame at `timestamp` is late or repeated. Such a frame changes no state."""
        return 0 <= self._latest_scan.timestamp - timestamp <= MAX_LATENESS_S

    def convert_pose(self, scan: LevelScan, pose: Array) -> Array:
        """Return the pose from the cloud's frame to the sender's fixed frame, or else to the first cloud's frame."""
        cloud_pose: Array = self._to_fixed_frame @ pose @ scan.from_cloud
        return cloud_pose

    def register_scan(self, scan: LevelScan, verify_pose: Callable[[Array, Array], None]) -> PosedScan:
        """Raise `RegistrationError` if `scan` has no reliable pose. `verify_pose` takes points and a given pose."""
        time_step = scan.timestamp - self._latest_scan.timestamp
        if not -MAX_LATENESS_S <= time_step <= MAX_TIME_STEP_S:
            raise RegistrationError(f"the frame's timestamp is {time_step:+.1f} s from the previous one")
        if scan.given_pose is None:
            pose, velocity = self._run_odometry(scan)
            xyz = _deskew_scan(scan, velocity)
        elif not self._has_given_frame:
            raise RegistrationError("this frame is the first with a pose in the sender's fixed frame")
        else:
            pose = invert_pose(self._to_fixed_frame) @ scan.given_pose @ invert_pose(scan.from_cloud)
            velocity = self.velocity
            if time_step >= MIN_VELOCITY_INTERVAL_S:
                velocity = convert_transform_to_twist(invert_pose(self._latest_pose) @ pose) / time_step
            xyz = _deskew_scan(scan, velocity)
            verify_pose(scan.xyz if self.velocity is None else xyz, pose)  # the first scan could not be deskewed
        if time_step > 0:
            self._latest_scan, self._latest_pose, self.velocity = scan, pose, velocity
            if scan.given_pose is not None:
                self._odometry = None
        return PosedScan(xyz, pose)

    def _run_odometry(self, scan: LevelScan) -> tuple[Array, Array | None]:
        if self._odometry is None:
            self._odometry, self._odometry_origin, latest = LidarOdometry(), self._latest_pose, self._latest_scan
            self._odometry.register_scan(latest.xyz, latest.timestamp, latest.point_times)
        step = self._odometry.track_scan(scan.xyz, scan.timestamp, scan.point_times)
        return self._odometry_origin @ step.pose, step.velocity


def _deskew_scan(scan: LevelScan, velocity: Array | None) -> Array:
    if scan.point_times is None or velocity is None:
        return scan.xyz
    return deskew_points(scan.xyz, scan.point_times, velocity)
