"""Turns a stream's single-scan results into temporal ones: pose, fusion, objects and tracks, in that order."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from pointserve.cloud import Array, Cloud
from pointserve.geometry.coordinate_frame import DeclaredFrame, estimate_centre, resolve_declared_frame
from pointserve.geometry.poses import compute_nearest_rotation
from pointserve.geometry.transforms import TO_Z_UP, make_rigid_transform, transform_points
from pointserve.geometry.voxel_grid import group_indices
from pointserve.models.card import Card
from pointserve.odometry import RegistrationError, find_point_times
from pointserve.result import Result
from pointserve.task import FrameContext, RequestContext
from pointserve_segmentation.objects.extractor import SIZE_TOLERANCE, ObjectExtractor
from pointserve_segmentation.preprocessing.sensor import MAX_LEVER_ARM_M
from pointserve_segmentation.schemas import SegmentOptions
from pointserve_segmentation.temporal import LEVELLING_ROTATION_KEY, RUNNER_UP_KEY
from pointserve_segmentation.temporal.displacement import MAX_POINT_COUNT
from pointserve_segmentation.temporal.fusion import LabelFusion
from pointserve_segmentation.temporal.tracker import Detection, Tracker, TrackIdAllocator, TrackState
from pointserve_segmentation.temporal.trajectory import LevelScan, PosedScan, Trajectory
from pointserve_segmentation.temporal.verification import verify_pose

# Positions among an object's points. A constant stride could select the same few beams.
_SAMPLE_FRACTIONS = np.sort(np.arange(MAX_POINT_COUNT) * (5**0.5 - 1) / 2 % 1)


@dataclass(frozen=True)
class _Observation:
    """One frame with its single-scan result, which is modified in place."""

    cloud: Cloud
    frame: FrameContext
    result: Result
    runner_ups: Array  # -1 if the model gives none
    declared: DeclaredFrame
    rotation: Array  # from the cloud's axes to z up
    context: RequestContext

    def create_level_scan(self, rotation: Array, centre: Array) -> LevelScan:
        """`rotation` and `centre`, at which a CRS is linearized, stay those of the session's first frame."""
        settings, to_metres = self.result.details.get("settings", {}), self.declared.compute_transform(centre)
        origin, pose, point_times = np.zeros(3), self.frame.pose, None
        if settings.get("frame") == "world":  # the points are in a fixed frame already
            origin, pose = estimate_centre(self.cloud.xyz), np.eye(4)
        else:
            point_times = find_point_times(self.cloud.fields, self.frame.timestamp)
            extrinsics = np.reshape(settings.get("extrinsics") or np.eye(3, 4), (3, 4))
            if np.abs(extrinsics[:, 3]).max() >= MAX_LEVER_ARM_M:
                origin = np.linalg.solve(extrinsics[:, :3] @ to_metres, -extrinsics[:, 3])
        xyz = transform_points(self.cloud.xyz, rotation @ to_metres, origin)
        from_cloud = make_rigid_transform(rotation, -rotation @ to_metres @ origin)
        return LevelScan(xyz, self.frame.timestamp, point_times, from_cloud, pose)


class _History:
    """What the frames since the last restart have left. Its fixed frame is the level frame of the first of them."""

    def __init__(self, observation: _Observation, extractor: ObjectExtractor, id_allocator: TrackIdAllocator) -> None:
        self.rotation = compute_nearest_rotation(observation.rotation)  # extrinsics are rounded
        self.centre = estimate_centre(observation.cloud.xyz)
        self.trajectory = Trajectory(observation.create_level_scan(self.rotation, self.centre))
        self.fusion = LabelFusion(extractor.is_countable)
        self.tracker = Tracker(extractor.limits[:, 1] / SIZE_TOLERANCE, id_allocator)


class TemporalProcessor:
    """Takes one frame at a time."""

    def __init__(self, card: Card, options: SegmentOptions) -> None:
        self._options, self._extractor = options, ObjectExtractor.from_card(card)
        self._is_static = np.append(~self._extractor.is_countable, False)  # by label; the last entry serves -1
        self._id_allocator = TrackIdAllocator()
        self._history: _History | None = None
        self._restart_reason: str | None = None

    def schedule_restart(self, reason: str) -> None:
        self._history, self._restart_reason = None, reason

    def process_frame(self, cloud: Cloud, frame: FrameContext, result: Result) -> Result:
        """Return `result`, which is the model's for `cloud`, modified in place."""
        declared = resolve_declared_frame(cloud, self._options.units, self._options.up)
        rotation = np.array(result.details.pop(LEVELLING_ROTATION_KEY, TO_Z_UP[declared.up or "z"]))
        confidence = result.arrays["confidence"] if "confidence" in result.arrays else result.labels >= 0
        runner_ups = np.array(result.arrays.get(RUNNER_UP_KEY, np.full(len(cloud), -1, np.int16)), np.int16)
        result.arrays = {"labels": np.array(result.labels, np.int16), "confidence": np.array(confidence, np.float32)}
        result.details["restarted"] = False
        context = RequestContext(timings_ms=result.timings_ms)
        observation = _Observation(cloud, frame, result, runner_ups, declared, rotation, context)
        if (history := self._history) is not None:
            is_late = history.trajectory.is_late(frame.timestamp)
            try:
                self._continue_history(history, observation, is_late)
            except RegistrationError as error:
                if is_late:
                    self._start_history(observation)
                    result.details["pose"] = None
                    result.warnings.append(f"this late or repeated frame was labelled alone, because {error}")
                else:
                    self.schedule_restart(str(error))
        if self._history is None:
            self._history = self._start_history(observation)
            if self._restart_reason:
                result.details["restarted"] = True
                result.warnings.append(f"the session restarted, because {self._restart_reason}")
        if not self._options.confidence:
            del result.arrays["confidence"]
        return result

    def _start_history(self, observation: _Observation) -> _History:
        with observation.context.time_stage("pose"):
            history = _History(observation, self._extractor, self._id_allocator)
            scan = observation.create_level_scan(history.rotation, history.centre)
        self._label_frame(history, observation, scan, PosedScan(scan.xyz, np.eye(4)), is_late=False)
        return history

    def _continue_history(self, history: _History, observation: _Observation, is_late: bool) -> None:
        def verify_given_pose(xyz: Array, pose: Array) -> None:
            verify_pose(history.fusion, xyz, self._is_static.take(observation.result.labels), pose, scan.timestamp)

        with observation.context.time_stage("pose"):
            scan = observation.create_level_scan(history.rotation, history.centre)
            is_skewed = scan.point_times is not None and history.trajectory.velocity is None
            posed_scan = history.trajectory.register_scan(scan, verify_given_pose)
            if is_skewed and history.trajectory.velocity is not None:  # this is the first scan that is deskewed
                history.fusion.clear()
                history.tracker.discard_points()
        self._label_frame(history, observation, scan, posed_scan, is_late)

    def _label_frame(
        self, history: _History, observation: _Observation, scan: LevelScan, posed_scan: PosedScan, is_late: bool
    ) -> None:
        result, context, (xyz, pose) = observation.result, observation.context, posed_scan
        result.details["pose"] = history.trajectory.convert_pose(scan, pose).tolist()
        with context.time_stage("fusion"):
            if is_late:
                history.fusion.read_labels(xyz, pose, scan.timestamp, result.labels, result.confidence)
            else:
                history.fusion.add_frame(
                    xyz, pose, scan.timestamp, result.labels, result.confidence, observation.runner_ups
                )
        instance_ids, instances = self._extractor.extract_objects(
            observation.cloud.xyz, result.labels, result.confidence, observation.declared, observation.rotation, context
        )
        with context.time_stage("tracking"):
            point_indices = np.flatnonzero(instance_ids >= 0)
            point_ids = instance_ids.take(point_indices)
            detections = self._create_detections(xyz.take(point_indices, axis=0), pose, point_ids, instances)
            if is_late:
                states = history.tracker.read_tracks(detections, scan.timestamp)
            else:
                up = pose[:3, :3] @ history.rotation @ observation.rotation[2]
                states = history.tracker.add_frame(detections, scan.timestamp, up)
            result.labels[point_indices] = np.array([state.label for state in states], np.int16).take(point_ids)
            result.arrays["moving"] = np.zeros(len(xyz), bool)
            result.moving[point_indices] = np.array([state.is_moving for state in states], bool).take(point_ids)
            if self._options.instances:
                to_metres = observation.declared.compute_transform(history.centre)
                to_cloud_axes = (pose[:3, :3] @ history.rotation @ (to_metres / np.linalg.norm(to_metres, axis=0))).T
                for instance, state in zip(instances, states, strict=True):
                    instance |= self._describe_track(state, to_cloud_axes)
                result.arrays["instance_ids"], result.details["instances"] = instance_ids, instances

    def _create_detections(
        self, xyz: Array, pose: Array, point_ids: Array, instances: list[dict[str, Any]]
    ) -> list[Detection]:
        """`xyz` holds the points of all `instances`, and `point_ids` indexes those."""
        indices, starts = group_indices(point_ids, len(instances))
        points = pose[:3, :3] @ xyz.take(indices, axis=0).T + pose[:3, 3:]
        detections = []
        for instance, start, end in zip(instances, starts[:-1].tolist(), starts[1:].tolist(), strict=True):
            sample = points[:, start:end]
            if end - start > MAX_POINT_COUNT:
                sample = sample.take((_SAMPLE_FRACTIONS * (end - start)).astype(np.intp), axis=1)
            label, centroid = self._extractor.classes.index(instance["class"]), sample.sum(axis=1) / sample.shape[1]
            detections.append(Detection(label, instance["score"], end - start, centroid, sample.copy()))
        return detections

    def _describe_track(self, state: TrackState, to_cloud_axes: Array) -> dict[str, Any]:
        velocity = None if state.velocity is None else ((to_cloud_axes @ state.velocity).round(3) + 0.0).tolist()
        class_name = self._extractor.classes[state.label]
        return {"id": state.id, "class": class_name, "velocity": velocity, "moving": state.is_moving}
