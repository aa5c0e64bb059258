"""Groups a command's inputs into recordings, and runs a recording's frames as one stream."""

import asyncio
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from pointserve.cloud import Array, Cloud
from pointserve.errors import InvalidInput, PointserveError
from pointserve.formats.colours import CHANNELS
from pointserve.formats.readers import bags
from pointserve.formats.sequences import RecordedFrame, Recording, list_file_frames, open_recording
from pointserve.formats.structured_arrays import pack_records
from pointserve.formats.timestamps import POSE_FILENAMES, get_drive_directory
from pointserve.result import Result
from pointserve.sessions import LocalStream
from pointserve_cli.console import format_error, print_stderr

if TYPE_CHECKING:
    from pointserve import Frame

FrameResult = tuple[RecordedFrame, Result]  # a failed frame's result has `error` set


def group_recordings(paths: Iterable[Path]) -> list[list[Path]]:
    """Return each bag alone, and the other files by directory."""
    groups: dict[Path, list[Path]] = {}
    for path in dict.fromkeys(paths):
        groups.setdefault(path if bags.list_bag_files(path) else path.parent, []).append(path)
    return list(groups.values())


def list_pose_files(scan_path: Path) -> list[Path]:
    """Return poses.txt and any calib.txt, or [] if the drive of `scan_path` declares no poses."""
    paths = [get_drive_directory(scan_path) / name for name in POSE_FILENAMES]
    return [path for path in paths if path.is_file()] if paths[0].is_file() else []


@contextmanager
def open_group(paths: Sequence[Path], topic: str | None, columns: int | None, read_poses: bool) -> Iterator[Recording]:
    """Open one item of `group_recordings`. Its poses are read with its first frame, and a frame caches its cloud."""

    def iter_file_frames() -> Iterator[RecordedFrame]:
        frames = list_file_frames(paths, columns)
        yield from _attach_poses(frames) if read_poses and list_pose_files(paths[0]) else frames

    def cache_clouds(frames: Iterator[RecordedFrame]) -> Iterator[RecordedFrame]:
        return (frame._replace(read_cloud=cache(frame.read_cloud)) for frame in frames)

    if bags.list_bag_files(paths[0]):
        with open_recording(paths[0], topic, columns, read_poses) as recording:
            yield Recording(recording.frame_count, cache_clouds(recording.frames))
    else:
        yield Recording(len(paths), cache_clouds(iter_file_frames()))


def _attach_poses(frames: list[RecordedFrame]) -> list[RecordedFrame]:
    """Read poses.txt as `map build` does: under the convention that aligns the scans."""
    from pointserve_placerec.mapping.parsers import read_calibration, read_trajectory
    from pointserve_placerec.mapping.validation import resolve_poses

    paths = [frame.path for frame in frames if frame.path]
    directory = get_drive_directory(paths[0])
    try:
        calibration = read_calibration(directory / "calib.txt")
        resolved = resolve_poses(paths, read_trajectory(directory / "poses.txt"), calibration.lidar_to_camera)
    except (ValueError, InvalidInput) as error:
        raise InvalidInput(
            f"the poses or calibration of {directory} cannot be used: {error}; "
            "or pass --ignore-poses to estimate the poses from the scans"
        ) from None
    if resolved.is_in_map_frame:
        raise InvalidInput(f"the scans of {directory} are in the map's frame, and --temporal needs the sensor's")
    if resolved.description:
        print_stderr(f"warning: {directory} was read with {resolved.description}, which the scans fit")
    warning = "poses.txt does not cover some scans, whose poses come from the scans"
    return [
        frame._replace(pose=pose) if np.isfinite(pose).all() else frame._replace(warning=warning)
        for frame, pose in zip(frames, resolved.poses, strict=True)
    ]


async def run_local_frame(get_stream: Callable[[Cloud], LocalStream], frame: RecordedFrame) -> FrameResult:
    try:
        cloud = frame.read_cloud()
        result = await get_stream(cloud).handle_frame(cloud, frame.timestamp, frame.pose)
    except (PointserveError, OSError) as error:
        return frame, _make_failure(error)
    return frame, _add_warnings(result, frame)


def iter_local_results(
    create_stream: Callable[[Cloud], LocalStream], frames: Iterable[RecordedFrame]
) -> Iterator[FrameResult]:
    """Run `frames` in this process. The first cloud that `create_stream` accepts selects the model."""
    streams: list[LocalStream] = []

    def get_stream(cloud: Cloud) -> LocalStream:
        if not streams:
            streams.append(create_stream(cloud))
        return streams[0]

    with closing(asyncio.new_event_loop()) as loop:
        for frame in frames:
            yield loop.run_until_complete(run_local_frame(get_stream, frame))


@dataclass(frozen=True)
class _SentFrame:
    """A frame id. The server logs its repr."""

    name: str
    frame: RecordedFrame = field(repr=False)
    failure: Result | None = field(default=None, repr=False)


def to_client_frame(frame: RecordedFrame) -> "Frame":
    """An unreadable cloud is sent empty, so that its failure keeps its order among the results."""
    from pointserve import Frame  # it imports gRPC, which a run in process does not need

    try:
        points = frame.path or to_structured_array(frame.read_cloud())
    except (PointserveError, OSError) as error:
        return Frame(np.empty((0, 3), np.float32), id=_SentFrame(frame.name, frame, _make_failure(error)))
    return Frame(points, frame.timestamp, frame.pose, _SentFrame(frame.name, frame))


def to_frame_result(result: Result) -> FrameResult:
    """Pair a server's result with the frame that `to_client_frame` was given."""
    frame, failure = result.frame_id.frame, result.frame_id.failure
    if not (failure or frame.path):
        result.warnings[:0] = frame.read_cloud().warnings
    return frame, failure or _add_warnings(result, frame)


def to_structured_array(cloud: Cloud) -> Array:
    """Pack a cloud that has no file of its own, because it is generated or comes from a bag."""
    columns = dict(zip(("x", "y", "z", "intensity"), cloud.to_array().T, strict=False)) | cloud.fields
    return pack_records(columns | ({} if cloud.rgb is None else dict(zip(CHANNELS[0], cloud.rgb.T, strict=True))))


def _add_warnings(result: Result, frame: RecordedFrame) -> Result:
    result.warnings = [*filter(None, [frame.warning]), *result.warnings]
    return result


def _make_failure(error: PointserveError | OSError) -> Result:
    return Result(error=error if isinstance(error, PointserveError) else InvalidInput(format_error(error)))
