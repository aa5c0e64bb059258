"""Dividing a recording with estimated poses into submaps, in a second pass over its scans."""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from typing import NamedTuple

import numpy as np

from pointserve.cloud import Array
from pointserve.errors import InvalidInput
from pointserve.formats.sequences import RecordedFrame, Recording
from pointserve.geometry.poses import compute_pose_error, invert_pose
from pointserve.geometry.voxel_grid import voxel_downsample
from pointserve.odometry.scan import MAX_RANGE_M
from pointserve_placerec.compressor.config import INPUT_VOXEL_M
from pointserve_placerec.mapping.segments import TrackedScan, read_timed_points
from pointserve_placerec.mapping.sequences import compute_level_pose, merge_scans, subsample_by_distance
from pointserve_placerec.mapping.trajectory import EstimatedTrajectory
from pointserve_placerec.mapping.visibility import FreeSpace, find_moving_points

KEYFRAMES_PER_SPACING = 5
# Submaps are read a few at a time, in about their order, and each has up to 2 * KEYFRAMES_PER_SPACING + 1 keyframes.
CACHED_KEYFRAME_COUNT = 6 * KEYFRAMES_PER_SPACING


class RecordedSubmapSpec(NamedTuple):
    id: str
    pose: Array
    read_points: Callable[[], Array]


class _Keyframe(NamedTuple):
    xyz: Array  # deskewed
    free_space: FreeSpace


class RecordedSequence:
    """Has the methods of `ScanSequence` that `map build` uses. A bag can only be read in order, and is not copied."""

    def __init__(
        self,
        name: str,
        trajectory: EstimatedTrajectory,
        open_recording: Callable[[], AbstractContextManager[Recording]],
    ) -> None:
        self.name, self.trajectory, self._open_recording = name, trajectory, open_recording
        self._lock, self._exit_stack, self._cache = threading.Lock(), ExitStack(), dict[int, _Keyframe]()
        self._frames: Iterator[tuple[int, RecordedFrame]] | None = None
        self._next_index = 0

    def close(self) -> None:
        with self._lock:
            self._exit_stack.close()
            self._frames = None

    def compute_submap_poses(self) -> dict[str, Array]:
        return {scan.name: compute_level_pose(scan.pose, self.trajectory.up) for scan in self.trajectory.scans}

    def list_timed_poses(self) -> list[tuple[float, Array]]:
        return [(scan.timestamp, scan.pose) for scan in self.trajectory.scans]

    def iter_submaps(self, spacing: float) -> Iterator[RecordedSubmapSpec]:
        """Yield a submap every `spacing` metres, of keyframes within that distance before and after it."""
        for segment in self.trajectory.segments:
            keyframes = subsample_by_distance(segment, spacing / KEYFRAMES_PER_SPACING)
            centre_indices = {scan.frame_index for scan in subsample_by_distance(keyframes, spacing)}
            for i, centre in enumerate(keyframes):
                if centre.frame_index in centre_indices:
                    neighbours = keyframes[max(i - KEYFRAMES_PER_SPACING, 0) : i + KEYFRAMES_PER_SPACING + 1]
                    pose = compute_level_pose(centre.pose, self.trajectory.up)
                    read_points = partial(self._merge_keyframes, neighbours, pose, spacing)
                    yield RecordedSubmapSpec(f"{self.name}-{centre.name}", pose, read_points)

    def _merge_keyframes(self, scans: list[TrackedScan], pose: Array, max_distance_m: float) -> Array:
        """Merge the `scans` within `max_distance_m` of `pose`. The farther ones only reveal moving objects."""
        with self._lock:
            keyframes = [self._read_keyframe(scan) for scan in scans]
        views = [(keyframe, invert_pose(pose) @ scan.pose) for keyframe, scan in zip(keyframes, scans, strict=True)]
        nearby = [view for view in views if compute_pose_error(view[1], np.eye(4))[0] < max_distance_m]
        xyz = merge_scans(((keyframe.xyz, relative) for keyframe, relative in nearby), excludes_vehicle=True)
        is_moving = find_moving_points(xyz, [(keyframe.free_space, relative) for keyframe, relative in views])
        return xyz.compress(~is_moving, axis=0)

    def _read_keyframe(self, scan: TrackedScan) -> _Keyframe:
        if scan.frame_index not in self._cache:
            xyz = read_timed_points(self._seek_frame(scan.frame_index)).deskew_points(scan.velocity)
            xyz = xyz.compress(np.linalg.norm(xyz, axis=1) < 2 * MAX_RANGE_M, axis=0)
            if len(self._cache) == CACHED_KEYFRAME_COUNT:
                del self._cache[next(iter(self._cache))]
            self._cache[scan.frame_index] = _Keyframe(voxel_downsample(xyz, INPUT_VOXEL_M), FreeSpace(xyz))
        return self._cache[scan.frame_index]

    def _seek_frame(self, frame_index: int) -> RecordedFrame:
        if self._frames is None or frame_index < self._next_index:
            self._exit_stack.close()
            self._frames = enumerate(self._exit_stack.enter_context(self._open_recording()).frames)
        self._next_index = frame_index + 1
        if not (frame := next((frame for index, frame in self._frames if index == frame_index), None)):
            raise InvalidInput(f"the recording no longer has scan {frame_index}: it changed during the build")
        return frame
