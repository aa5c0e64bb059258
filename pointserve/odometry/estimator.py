"""Scan-to-map LiDAR odometry."""

from dataclasses import dataclass

import numpy as np

from pointserve.cloud import Array
from pointserve.geometry.poses import invert_pose
from pointserve.odometry.motion import convert_transform_to_twist, convert_twist_to_transform
from pointserve.odometry.refinement import Registration, measure_displacement, refine_pose
from pointserve.odometry.registration import (
    Prediction,
    RegistrationError,
    is_supported,
    register_scan,
)
from pointserve.odometry.scan import PreparedScan, ScanSample, sample_scan
from pointserve.odometry.surfel_map import SurfelMap

MIN_POINT_COUNT = 200
MAX_TIME_STEP_S = 3.0
MAX_SPEED, MAX_ACCELERATION = 45.0, 6.0  # m/s and m/s²
MAX_YAW_RATE, MIN_YAW_RANGE_RAD, MAX_YAW_RANGE_RAD = np.radians([45, 10, 60])
MIN_STARTUP_INTERVAL_S = 0.1
MOTION_GUESS_ERROR_M = 0.3
MIN_VELOCITY_INTERVAL_S = 0.005  # a shorter one would amplify the poses' noise
KEYFRAME_DISTANCE_VOXELS = 1.0
MIN_RELATIVE_INLIER_RATIO = 0.6  # of the previous scan's
CHANGED_SCENE_INLIER_RATIO = 0.4
MAX_SKEW_ERROR_VOXELS = 0.1
MAX_VOXEL_SIZE_RATIO = 2.0
MAX_MAP_OFFSET_M = 5000.0  # second moments lose precision far from the map's origin


@dataclass(frozen=True)
class OdometryStep:
    pose: Array  # 4×4, from the sensor at the scan's timestamp to the first scan since the last restart
    velocity: Array | None  # a twist per second (see `motion`), or None for the first scan since a restart
    restart_reason: str | None  # why this scan starts a new frame of reference; None for the very first scan too

    @property
    def restarted(self) -> bool:
        return self.restart_reason is not None


class _LocalMap:
    """The recent keyframes' surfaces. `origin` is the map's pose in the odometry's frame."""

    def __init__(self, scan: PreparedScan, origin: Array) -> None:
        self.origin, self.surfel_map = origin, SurfelMap(scan.voxel_size)
        self.insert_keyframe(scan, np.eye(4))

    def insert_keyframe(self, scan: PreparedScan, pose: Array) -> None:
        self.surfel_map.insert_points(scan.xyz, scan.centroids, pose)
        self.keyframe, self.keyframe_pose = scan, pose


class LidarOdometry:
    """Estimates a sensor's trajectory from its scans. Not thread-safe.

    In each method, `xyz` is in metres in the sensor's frame and may have non-finite rows, `timestamp` is in seconds,
    and `point_times` is in seconds after it. `motion_guess` is an accurate pose of the scan in the previous scan's
    frame; it replaces the prediction, and so saves the search for the first velocity.
    """

    def __init__(self) -> None:
        self._map: _LocalMap | None = None
        self._has_started = False
        # The latest scan's. The pose is in the local map, at the middle of the sweep, where an error in the velocity
        # distorts the scan without shifting it.
        self._pose, self._timestamp, self._centre_time = np.eye(4), 0.0, 0.0
        self._velocity: Array | None = None
        self._velocity_interval_s, self._inlier_ratio = 0.0, 0.5

    def register_scan(
        self, xyz: Array, timestamp: float, point_times: Array | None = None, motion_guess: Array | None = None
    ) -> OdometryStep:
        """Like `track_scan`, but a scan that cannot be registered starts a new frame of reference."""
        reason = None
        if self._has_started:
            try:
                return self.track_scan(xyz, timestamp, point_times, motion_guess)
            except RegistrationError as error:
                reason = str(error)
        sample = sample_scan(xyz, point_times)
        self._has_started, self._map, self._velocity = True, None, None
        self._pose, self._timestamp, self._centre_time = np.eye(4), timestamp, sample.centre_time
        if len(sample.xyz) >= MIN_POINT_COUNT:
            self._map = _LocalMap(PreparedScan(sample, sample.voxel_size), np.eye(4))
        return OdometryStep(np.eye(4), None, reason)

    def track_scan(
        self, xyz: Array, timestamp: float, point_times: Array | None = None, motion_guess: Array | None = None
    ) -> OdometryStep:
        """Return the scan's verified pose, or raise `RegistrationError`.

        A failure changes no state, and nor does a late or repeated scan, whose `timestamp` is not after the latest.
        """
        sample, local_map = sample_scan(xyz, point_times), self._map
        if len(sample.xyz) < MIN_POINT_COUNT:
            raise RegistrationError(f"the scan has too few valid points: odometry needs {MIN_POINT_COUNT}")
        if local_map is None:
            raise RegistrationError("the previous scan has too few valid points")
        if not abs(timestamp - self._timestamp) <= MAX_TIME_STEP_S:
            raise RegistrationError(
                f"the scan is {timestamp - self._timestamp:+.1f} s from the previous one, and odometry bridges at most "
                f"{MAX_TIME_STEP_S:.0f} s"
            )
        time_step = timestamp - self._timestamp + sample.centre_time - self._centre_time
        scan = PreparedScan(sample, local_map.surfel_map.voxel_size, self._velocity)
        prediction = self._predict_pose(time_step, motion_guess)
        registration = register_scan(
            scan, local_map.surfel_map, local_map.keyframe, local_map.keyframe_pose, prediction
        )
        velocity = self._velocity
        is_newest = timestamp > self._timestamp
        if is_newest and time_step >= MIN_VELOCITY_INTERVAL_S:
            if sample.point_times is not None:
                local_map, scan, registration = self._correct_skew(local_map, scan, registration, time_step)
            velocity, self._velocity_interval_s = self._compute_velocity(registration.pose, time_step), time_step
        pose = local_map.origin @ registration.pose
        if velocity is not None:
            pose = pose @ convert_twist_to_transform(-sample.centre_time * velocity)
        if is_newest:
            self._timestamp, self._centre_time, self._velocity = timestamp, sample.centre_time, velocity
            self._update_map(local_map, scan, registration)
        return OdometryStep(pose, velocity, None)

    def _predict_pose(self, time_step: float, motion_guess: Array | None) -> Prediction:
        duration = abs(time_step)
        max_yaw_rad = min(max(MAX_YAW_RATE * duration, MIN_YAW_RANGE_RAD), MAX_YAW_RANGE_RAD)
        if motion_guess is not None:
            motion, error_m = motion_guess, MOTION_GUESS_ERROR_M
        elif self._velocity is None:
            motion, error_m = np.eye(4), MAX_SPEED * max(duration, MIN_STARTUP_INTERVAL_S)
        else:
            motion = convert_twist_to_transform(self._velocity * time_step)
            error_m = MAX_ACCELERATION * duration * (duration + self._velocity_interval_s) / 2
        min_inlier_ratio = MIN_RELATIVE_INLIER_RATIO * self._inlier_ratio
        return Prediction(self._pose @ motion, error_m, max_yaw_rad, min_inlier_ratio)

    def _compute_velocity(self, pose: Array, time_step: float) -> Array:
        return convert_transform_to_twist(invert_pose(self._pose) @ pose) / time_step

    def _correct_skew(
        self, local_map: _LocalMap, scan: PreparedScan, registration: Registration, time_step: float
    ) -> tuple[_LocalMap, PreparedScan, Registration]:
        """Register the scan again if its measured velocity differs from the one that deskewed it."""
        velocity, size = self._compute_velocity(registration.pose, time_step), scan.voxel_size
        if self._velocity is None:  # the map's only scan is skewed too
            first_sample = local_map.keyframe.sample
            origin = local_map.origin @ local_map.keyframe_pose
            origin = origin @ convert_twist_to_transform(first_sample.centre_time * velocity)
            local_map = _LocalMap(PreparedScan(first_sample, size, velocity), origin)
        else:
            error = convert_twist_to_transform((velocity - self._velocity) * _get_half_duration(scan.sample))
            if measure_displacement(error, size) < MAX_SKEW_ERROR_VOXELS * size:
                return local_map, scan, registration
        scan = PreparedScan(scan.sample, size, velocity)
        refined = refine_pose(scan, local_map.surfel_map, registration.pose)
        return local_map, scan, refined if is_supported(refined) else registration

    def _update_map(self, local_map: _LocalMap, scan: PreparedScan, registration: Registration) -> None:
        self._map, self._pose, self._inlier_ratio = local_map, registration.pose, registration.support.inlier_ratio
        if self._velocity is None:
            return
        size, ideal_size = scan.voxel_size, scan.sample.voxel_size
        is_resized = max(ideal_size / size, size / ideal_size) > MAX_VOXEL_SIZE_RATIO
        if is_resized or np.linalg.norm(self._pose[:3, 3]) > MAX_MAP_OFFSET_M:
            scan = PreparedScan(scan.sample, ideal_size, self._velocity)
            self._map, self._pose = _LocalMap(scan, local_map.origin @ self._pose), np.eye(4)
            return
        # A stationary sensor adds no keyframe, and so does not drift, unless the scene changes.
        distance = measure_displacement(invert_pose(local_map.keyframe_pose) @ self._pose, size)
        if distance > KEYFRAME_DISTANCE_VOXELS * size or self._inlier_ratio < CHANGED_SCENE_INLIER_RATIO:
            local_map.insert_keyframe(scan, self._pose)


def _get_half_duration(sample: ScanSample) -> float:
    return 0.0 if sample.point_times is None else float(sample.point_times.max())


def warm_up_odometry() -> None:
    """Load or compile the odometry's kernels."""
    xyz = np.random.default_rng(0).uniform(-4, 4, (6000, 3))
    xyz[np.arange(len(xyz)), np.arange(len(xyz)) % 3] = 4
    odometry = LidarOdometry()
    for timestamp in (0.0, 0.1):
        odometry.register_scan(xyz, timestamp, np.linspace(0, 0.1, len(xyz)))
