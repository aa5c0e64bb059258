"""A sensor's pose in the map with its covariance, and how motion changes both."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from pointserve.cloud import Array
from pointserve.geometry.poses import invert_pose
from pointserve.odometry.estimator import MAX_TIME_STEP_S
from pointserve.odometry.motion import convert_transform_to_twist, convert_twist_to_transform
from pointserve_placerec.registration.covariance import make_diagonal_covariance, make_lever_arm_jacobian

# The limit of `located`, along the least certain axis: a third of the errors at which a pose counts as wrong.
MAX_POSITION_STD_M, MAX_ROTATION_STD_DEG = 0.65, 1.65
MAX_SPEED = 100.0  # m/s; a faster change of position is a relocation, and gives no velocity
MIN_VELOCITY_INTERVAL_S = 0.02  # a shorter one would amplify the poses' noise
# Standard deviations, each of a position in metres and a rotation in radians.
ACCELERATION_STDS = np.array([3.0, 0.2])
STEP_NOISE_STDS = np.array([0.01, 0.0003])  # of one measured motion
LIDAR_DRIFT_STDS = np.array([0.01, np.radians(0.01)])  # per metre travelled
SENDER_DRIFT_STDS = np.array([0.02, np.radians(0.03)])


class Velocity(NamedTuple):
    twist: Array  # per second, in the sensor's frame
    interval_s: float  # over which it was measured
    age_s: float = 0.0

    def compute_error_stds(self, age_s: float) -> Array:
        """Return the errors of a pose that is extrapolated for `age_s` after the measurement."""
        stds: Array = age_s * (ACCELERATION_STDS * (age_s + self.interval_s) / 2 + STEP_NOISE_STDS / self.interval_s)
        return stds


@dataclass(frozen=True)
class PoseEstimate:
    time: float
    pose: Array  # 4×4
    covariance: Array  # 6×6, as a match's
    velocity: Velocity | None = None
    carried_distance_m: float | None = None  # since the map last fixed the pose; None if it fixed this one

    @property
    def position_std_m(self) -> float:
        return float(np.linalg.eigvalsh(self.covariance[:3, :3])[-1] ** 0.5)

    @property
    def rotation_std_deg(self) -> float:
        return float(np.degrees(np.linalg.eigvalsh(self.covariance[3:, 3:])[-1] ** 0.5))

    @property
    def is_within_limit(self) -> bool:
        return self.position_std_m <= MAX_POSITION_STD_M and self.rotation_std_deg <= MAX_ROTATION_STD_DEG

    def apply_odometry(self, time: float, motion: Array, drift_stds: Array) -> "PoseEstimate":
        """Return the estimate after a measured `motion`, which is the new pose in this one's frame."""
        start_m, step_m = self.carried_distance_m or 0.0, float(np.linalg.norm(motion[:3, 3]))
        # Drift is mostly bias, so its standard deviation grows with the distance and not with its square root.
        variances = drift_stds**2 * ((start_m + step_m) ** 2 - start_m**2) + STEP_NOISE_STDS**2 * min(step_m, 1)
        return self._apply_motion(time, motion, variances, self._measure_velocity(time, motion))

    def extrapolate_pose(self, time: float) -> "PoseEstimate | None":
        """Return the estimate at `time` under constant velocity, or None if the velocity is unknown."""
        if (velocity := self.velocity) is None:
            return None
        age_s = velocity.age_s + abs(time - self.time)
        variances = velocity.compute_error_stds(age_s) ** 2 - velocity.compute_error_stds(velocity.age_s) ** 2
        motion = convert_twist_to_transform(velocity.twist * (time - self.time))
        return self._apply_motion(time, motion, variances, velocity._replace(age_s=age_s))

    def add_velocity(self, previous: "PoseEstimate", prediction: "PoseEstimate | None") -> "PoseEstimate":
        """Return this fix with its velocity. The step from a carried pose includes its drift, and so gives none."""
        if previous.carried_distance_m is None:
            return replace(self, velocity=previous._measure_velocity(self.time, invert_pose(previous.pose) @ self.pose))
        return replace(self, velocity=prediction.velocity if prediction else None)

    def _measure_velocity(self, time: float, motion: Array) -> Velocity | None:
        if (interval_s := abs(time - self.time)) < MIN_VELOCITY_INTERVAL_S:
            return self.velocity
        twist = convert_transform_to_twist(motion) / (time - self.time)
        is_plausible = interval_s <= MAX_TIME_STEP_S and np.linalg.norm(twist[3:]) <= MAX_SPEED
        return Velocity(twist, interval_s) if is_plausible else None

    def _apply_motion(self, time: float, motion: Array, variances: Array, velocity: Velocity | None) -> "PoseEstimate":
        offset = self.pose[:3, :3] @ motion[:3, 3]
        jacobian = make_lever_arm_jacobian(offset)
        covariance = jacobian @ self.covariance @ jacobian.T + make_diagonal_covariance(*variances**0.5)
        distance_m = (self.carried_distance_m or 0.0) + float(np.linalg.norm(offset))
        return PoseEstimate(time, self.pose @ motion, covariance, velocity, distance_m)
