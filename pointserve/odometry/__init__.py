"""LiDAR odometry, for streams and mapping."""

from pointserve.cloud import POINT_TIME_FIELDS
from pointserve.odometry.estimator import LidarOdometry, OdometryStep, warm_up_odometry
from pointserve.odometry.point_times import find_point_times
from pointserve.odometry.registration import RegistrationError

__all__ = [
    "POINT_TIME_FIELDS",
    "LidarOdometry",
    "OdometryStep",
    "RegistrationError",
    "find_point_times",
    "warm_up_odometry",
]
