"""The state of one `locate` stream, and the order in which each frame tries the sources of a pose."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any, cast

import numpy as np

from pointserve.cloud import Array, Cloud
from pointserve.errors import InvalidInput
from pointserve.geometry.poses import invert_pose
from pointserve.geometry.transforms import make_rigid_transform
from pointserve.odometry.estimator import MAX_TIME_STEP_S
from pointserve.odometry.motion import convert_twist_to_transform
from pointserve.result import Result
from pointserve.runtime.async_utils import run_in_thread
from pointserve.task import FrameContext, ModelClient, RequestContext, Service
from pointserve_placerec.maps import operations
from pointserve_placerec.maps.cache import MapCache, retry_on_stale_key
from pointserve_placerec.maps.service import MapService
from pointserve_placerec.registration.covariance import make_diagonal_covariance, make_lever_arm_jacobian
from pointserve_placerec.schemas import CAMERA_STREAM_ERROR, LocateOptions, LocateRequestOptions, TrackingState
from pointserve_placerec.tracking.correction import Correction, correct_prediction
from pointserve_placerec.tracking.estimate import (
    LIDAR_DRIFT_STDS,
    MAX_POSITION_STD_M,
    MAX_ROTATION_STD_DEG,
    SENDER_DRIFT_STDS,
    PoseEstimate,
)
from pointserve_placerec.tracking.scan import FrameScan, OdometryState, SensorSettings
from pointserve_placerec.tracking.submaps import NearbySubmaps, OpenMap, PreparedSubmap

MAX_LATENESS_S = 3.0  # an earlier timestamp means that the sender's clock was reset
MAX_CARRIED_STD_M = 10.0  # a carried pose is discarded beyond this
SEARCH_INTERVAL_S = 1.0  # between searches, while odometry carries the pose
SEARCH_RADIUS_M = 3 * MAX_CARRIED_STD_M
UNKNOWN_SPEED_STD = 15.0  # m/s


@dataclass(frozen=True)
class _Track:
    """The latest frame that has a pose. A frame that fails or is lost leaves it unchanged, like a dropped one."""

    estimate: PoseEstimate
    scan: FrameScan
    sender_pose: Array | None
    map_key: str
    submap_id: str  # of the latest registration
    submap_pose: Array | None
    odometry: OdometryState | None = None
    search_time: float = -np.inf  # of the latest search since the pose was last fixed

    def is_valid_in(self, source: OpenMap) -> bool:
        """Test that the map was not replaced, and that the track's submap was neither moved nor deleted."""
        pose = source.index.get_submap_pose(self.submap_id)
        return (
            self.map_key == source.map.metadata.key
            and pose is not None
            and self.submap_pose is not None
            and np.array_equal(pose, self.submap_pose)
        )


class LocateSession:
    def __init__(self, options: LocateRequestOptions) -> None:
        self._map_name, self._submaps = options.map, NearbySubmaps()
        self._options = options.get_model_options().model_copy(update={"source": "lidar"})
        self._track: _Track | None = None

    async def handle_frame(self, service: Service, model: ModelClient, cloud: Cloud, frame: FrameContext) -> Result:
        if cloud.images:
            raise InvalidInput(CAMERA_STREAM_ERROR)
        await frame.wait_for_earlier_frames()
        return await self._locate_frame(cast(MapService, service).cache, model, cloud, frame)

    @retry_on_stale_key
    async def _locate_frame(self, cache: MapCache, model: ModelClient, cloud: Cloud, frame: FrameContext) -> Result:
        source = OpenMap(cache, model, *await operations.open_index(cache, model, self._map_name))
        previous = self._track = self._track if self._track and self._track.is_valid_in(source) else None
        locator = _FrameLocator(source, self._submaps, self._options, cloud, frame)
        result, track = await (locator.follow_track(previous) if previous else locator.search_map(None))
        if track and not (previous and 0 <= previous.scan.time - track.scan.time <= MAX_LATENESS_S):
            self._track = track
            self._options = self._options.model_copy(update={"near": None})  # it was the prior of the start
        return result


class _FrameLocator:
    """One frame's work. Each public method returns its result, and its track unless it is lost."""

    def __init__(
        self, source: OpenMap, submaps: NearbySubmaps, options: LocateOptions, cloud: Cloud, frame: FrameContext
    ) -> None:
        self._source, self._submaps, self._options = source, submaps, options
        self._cloud, self._frame, self._context = cloud, frame, RequestContext()

    async def follow_track(self, previous: _Track) -> tuple[Result, _Track | None]:
        """Try the map from a prediction, then from LiDAR odometry. If neither fixes the pose, carry it."""
        scan = await self._read_scan(previous.scan.settings)
        state, prediction = self._predict_pose(previous, scan.time)
        is_precise = prediction is not None and prediction.position_std_m <= MAX_POSITION_STD_M
        correction = await self._register_scan(scan, prediction) if prediction and is_precise else None
        odometry = None
        if not (correction and correction.is_fix):
            guess = invert_pose(previous.estimate.pose) @ prediction.pose if prediction and is_precise else None
            if step := await self._run_odometry(previous, scan, guess):
                odometry, motion = step
                state, prediction = "odometry", previous.estimate.apply_odometry(scan.time, motion, LIDAR_DRIFT_STDS)
            if prediction is None or prediction.position_std_m > MAX_CARRIED_STD_M:
                return await self.search_map(previous)
            if odometry or not is_precise:
                correction = await self._register_scan(scan, prediction)
        assert prediction is not None
        track = replace(previous, estimate=prediction, scan=scan, sender_pose=self._frame.pose, odometry=odometry)
        if correction:
            submap = correction.submap
            track = replace(track, estimate=correction.estimate, submap_id=submap.id, submap_pose=submap.pose)
        if correction and correction.is_fix:
            track = replace(track, estimate=track.estimate.add_velocity(previous.estimate, prediction))
            return self._make_result("tracked", track, correction), replace(track, search_time=-np.inf)
        if not (correction or odometry or await self._is_continuous(previous, track)):
            return await self.search_map(previous)
        return await self._carry_track(state, previous, track, correction)

    async def search_map(
        self, previous: _Track | None, prediction: PoseEstimate | None = None, options: LocateOptions | None = None
    ) -> tuple[Result, _Track | None]:
        """Locate the frame as a request would."""
        cache, model, map, index = self._source.cache, self._source.model, self._source.map, self._source.index
        options = options or self._options
        query = await operations.describe_query(model, self._cloud, options)
        result = await operations.match_query(cache, model, map, index, query, options)
        result.details["tracking_state"] = "global" if result.located else "lost"
        track = None
        if result.located:
            match, levelling = result.matches[0], make_rigid_transform(query.arrays["frame"].reshape(4, 4)[:3, :3])
            scan = await self._read_scan(SensorSettings(query.settings, levelling))
            estimate = PoseEstimate(scan.time, np.array(match["pose"]), np.array(match["covariance"]))
            estimate = estimate.add_velocity(previous.estimate, prediction) if previous else estimate
            submap_id = match["submap"]
            track = _Track(
                estimate, scan, self._frame.pose, map.metadata.key, submap_id, index.get_submap_pose(submap_id)
            )
            for match in result.matches:
                match |= _format_pose(np.array(match["pose"]), np.array(match["covariance"]), track)
        self._context.timings_ms |= result.timings_ms
        result.timings_ms = self._context.timings_ms
        return result, track

    async def _carry_track(
        self, state: TrackingState, previous: _Track, track: _Track, correction: Correction | None
    ) -> tuple[Result, _Track | None]:
        """Return the carried pose, unless a search, whose basin is wider than ICP's, locates the frame."""
        estimate, position = track.estimate, track.estimate.pose[:3, 3]
        is_due = state == "predicted" or abs(estimate.time - track.search_time) >= SEARCH_INTERVAL_S
        is_near_map = bool(await self._submaps.find_nearest_ids(self._source, position))
        if not estimate.is_within_limit or (is_due and is_near_map):
            # If the scan fits the map here, a similar location elsewhere must not capture the track.
            prior = {"near": tuple(position.tolist()), "radius": SEARCH_RADIUS_M} if correction else {}
            result, found = await self.search_map(previous, estimate, self._options.model_copy(update=prior))
            if found:
                return result, found
            track = replace(track, search_time=estimate.time)
        return self._make_result(state, track, correction), track

    def _predict_pose(self, previous: _Track, time: float) -> tuple[TrackingState, PoseEstimate | None]:
        if self._frame.pose is None or previous.sender_pose is None:
            return "predicted", previous.estimate.extrapolate_pose(time)
        motion = invert_pose(previous.sender_pose) @ self._frame.pose
        return "odometry", previous.estimate.apply_odometry(time, motion, SENDER_DRIFT_STDS)

    async def _read_scan(self, settings: SensorSettings) -> FrameScan:
        with self._context.time_stage("sample"):
            arguments = self._cloud, self._frame.timestamp, self._options, settings
            return await run_in_thread(partial(FrameScan.from_cloud, *arguments))

    async def _register_scan(self, scan: FrameScan, prediction: PoseEstimate) -> Correction | None:
        """Return the first fix on the nearest submaps, or else the first partial correction."""

        def register_submap(submap: PreparedSubmap) -> Correction | None:
            samples = scan.sample_icp_points(prediction.velocity)
            return correct_prediction(prediction, samples, scan.settings.levelling, submap)

        best = None
        with self._context.time_stage("track"):
            for id in await self._submaps.find_nearest_ids(self._source, prediction.pose[:3, 3]):
                if submap := await self._submaps.get_submap(self._source, id):
                    correction = await run_in_thread(partial(register_submap, submap))
                    if correction and correction.is_fix:
                        return correction
                    best = best or correction
        return best

    async def _run_odometry(
        self, previous: _Track, scan: FrameScan, guess: Array | None
    ) -> tuple[OdometryState, Array] | None:
        if abs(scan.time - previous.scan.time) > MAX_TIME_STEP_S:
            return None
        with self._context.time_stage("odometry"):
            return await run_in_thread(
                lambda: (previous.odometry or OdometryState.from_scan(previous.scan)).track_scan(scan, guess)
            )

    async def _is_continuous(self, previous: _Track, track: _Track) -> bool:
        """Check a motion that no registration has confirmed, since the sensor may have been moved elsewhere."""
        motion = invert_pose(previous.estimate.pose) @ track.estimate.pose
        with self._context.time_stage("continuity"):
            return await run_in_thread(lambda: track.scan.has_overlap(previous.scan, motion, track.estimate.velocity))

    def _make_result(self, state: TrackingState, track: _Track, correction: Correction | None) -> Result:
        estimate, reason = track.estimate, None
        if state != "tracked" and not estimate.is_within_limit:
            reason = (
                f"the map has not fixed the pose for {estimate.carried_distance_m:.0f} m; its standard deviation is "
                f"{estimate.position_std_m:.2f} m and {estimate.rotation_std_deg:.2f}°, and the limits are "
                f"{MAX_POSITION_STD_M} m and {MAX_ROTATION_STD_DEG}°"
            )
        match = {"submap": track.submap_id, "score": round(correction.inlier_ratio, 4) if correction else 0.0}
        details = {
            "located": reason is None,
            "reason": reason,
            "matches": [match | _format_pose(estimate.pose, estimate.covariance, track)],
            "settings": track.scan.settings.reported,
            "tracking_state": state,
        }
        return Result(self._source.model.name, {}, details, [*self._cloud.warnings], self._context.timings_ms)


def _format_pose(pose: Array, covariance: Array, track: _Track) -> dict[str, Any]:
    """Return a match's `pose` and `covariance` at the frame's timestamp, from those at the middle of its sweep."""
    if (centre_time := track.scan.sample.centre_time) and (velocity := track.estimate.velocity):
        moved = pose @ convert_twist_to_transform(-centre_time * velocity.twist)
        jacobian = make_lever_arm_jacobian(moved[:3, 3] - pose[:3, 3])
        pose, covariance = moved, jacobian @ covariance @ jacobian.T
    elif centre_time:
        covariance = covariance + make_diagonal_covariance(UNKNOWN_SPEED_STD * abs(centre_time), 0)
    return {"pose": pose.tolist(), "covariance": ((covariance + covariance.T) / 2).tolist()}
