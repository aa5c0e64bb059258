"""Running odometry over a recording, which a failure divides into segments with separate frames of reference."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from pointserve.cloud import Array
from pointserve.errors import InvalidInput, TooLarge
from pointserve.formats.sequences import RecordedFrame
from pointserve.odometry import LidarOdometry, RegistrationError, find_point_times
from pointserve.odometry.estimator import MAX_TIME_STEP_S
from pointserve.odometry.motion import deskew_points
from pointserve_placerec.mapping.scan_alignment import compute_return_mask, convert_to_metres

MIN_SEGMENT_SCAN_COUNT = 3  # until a new segment has as many, the previous one may resume


class TimedPoints(NamedTuple):
    xyz: Array  # finite, in metres, in the sensor's frame
    point_times: Array | None

    def deskew_points(self, velocity: Array | None) -> Array:
        if self.point_times is None or velocity is None:
            return self.xyz
        return deskew_points(self.xyz, self.point_times, velocity)


class TrackedScan(NamedTuple):
    frame_index: int
    name: str
    timestamp: float
    pose: Array  # in the segment's frame
    velocity: Array | None
    gap_reason: str | None = None  # if it is the first scan of any segment but the first


class SkippedScan(NamedTuple):
    name: str
    reason: str


def read_timed_points(frame: RecordedFrame) -> TimedPoints:
    cloud = frame.read_cloud()
    is_return, point_times = compute_return_mask(cloud.xyz), find_point_times(cloud.fields, frame.timestamp)
    xyz = convert_to_metres(cloud, cloud.xyz.compress(is_return, axis=0)).xyz
    return TimedPoints(xyz, None if point_times is None else point_times[is_return])


def track_frames(
    frames: Iterable[RecordedFrame], skipped: list[SkippedScan]
) -> Iterator[tuple[TrackedScan, TimedPoints]]:
    """Yield the scans that odometry registers, in order, and append the others to `skipped`."""
    odometry: LidarOdometry | None = None
    next_odometry, pending, latest_timestamp = LidarOdometry(), list[tuple[TrackedScan, TimedPoints]](), -float("inf")
    for index, frame in enumerate(frames):
        if 0 <= latest_timestamp - frame.timestamp <= MAX_TIME_STEP_S:
            skipped.append(SkippedScan(frame.name, "its timestamp is not after the previous scan's"))
            continue
        try:
            points, reason = read_timed_points(frame), None
        except (InvalidInput, TooLarge) as error:
            skipped.append(SkippedScan(frame.name, str(error)))
            continue
        latest_timestamp = frame.timestamp
        if odometry:
            try:
                step = odometry.track_scan(points.xyz, frame.timestamp, points.point_times)
            except RegistrationError as error:
                reason = str(error)
            else:
                _skip_pending(pending, skipped, "")
                next_odometry = LidarOdometry()
                yield TrackedScan(index, frame.name, frame.timestamp, step.pose, step.velocity), points
                continue
        step = next_odometry.register_scan(points.xyz, frame.timestamp, points.point_times)
        if step.restart_reason:
            _skip_pending(pending, skipped, step.restart_reason)
        pending.append((TrackedScan(index, frame.name, frame.timestamp, step.pose, step.velocity, reason), points))
        if len(pending) == (MIN_SEGMENT_SCAN_COUNT if odometry else 2):
            # The first scan has no velocity of its own to deskew it.
            yield pending[0][0]._replace(velocity=pending[1][0].velocity), pending[0][1]
            yield from ((scan._replace(gap_reason=None), points) for scan, points in pending[1:])
            odometry, next_odometry, pending = next_odometry, LidarOdometry(), []
    _skip_pending(pending, skipped, "odometry needs two scans that overlap")


def _skip_pending(pending: list[tuple[TrackedScan, TimedPoints]], skipped: list[SkippedScan], reason: str) -> None:
    skipped.extend(SkippedScan(scan.name, scan.gap_reason or reason) for scan, _ in pending)
    pending.clear()
