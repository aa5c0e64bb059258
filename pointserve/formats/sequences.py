"""The frames of a recording, in order and with their times: a bag, or a directory of scans."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

from pointserve.cloud import Array, Cloud
from pointserve.errors import InvalidInput, NotFound
from pointserve.formats import list_cloud_files, read_file
from pointserve.formats.ordering import sort_naturally
from pointserve.formats.readers import bags
from pointserve.formats.readers.bags.transforms import BagTransforms
from pointserve.formats.timestamps import read_timestamps
from pointserve.sessions import DEFAULT_FRAME_RATE_HZ


class RecordedFrame(NamedTuple):
    name: str  # the file's stem, or a bag's six-digit cloud index
    timestamp: float  # seconds, at 10 Hz if the recording has no times. A bag's may repeat or decrease
    pose: Array | None  # 4×4, from the sensor to a fixed frame, if a bag gives it
    read_cloud: Callable[[], Cloud]  # a bag's frame holds its encoded message until the frame is freed
    path: Path | None = None  # if a file contains only this cloud
    warning: str | None = None  # why the bag's odometry gives no `pose`


class Recording(NamedTuple):
    frame_count: int
    frames: Iterator[RecordedFrame]


@contextmanager
def open_recording(
    path: Path, topic: str | None = None, columns: int | None = None, read_poses: bool = True
) -> Iterator[Recording]:
    """Open a bag, a directory of scans or one scan.

    A directory's poses.txt is not read: place recognition's `open_sequence` infers its convention from the scans.
    """
    if bags.list_bag_files(path):
        with bags.open_bag(path, topic) as bag:
            yield Recording(bag.cloud_count, _iter_bag_frames(bag, read_poses))
    else:
        frames = list_file_frames(list_scan_files(path), columns)
        yield Recording(len(frames), iter(frames))


def list_scan_files(path: Path) -> list[Path]:
    """Return the scans of one drive, which must all be in one directory."""
    if not path.exists():
        raise NotFound(f"there is no file or directory at {path}")
    if not path.is_dir():
        return [path]
    if not (files := list_cloud_files(path / "velodyne" if (path / "velodyne").is_dir() else path)):
        raise InvalidInput(f"no point clouds in {path}")
    if len(sources := sorted({file if bags.list_bag_files(file) else file.parent for file in files})) > 1:
        raise InvalidInput(f"{path} holds several recordings, such as {sources[0]} and {sources[1]}; pass one of them")
    if bags.list_bag_files(files[0]):
        raise InvalidInput(f"{path} holds a bag instead of scans; pass {files[0]}")
    return files


def list_file_frames(paths: Sequence[Path], columns: int | None = None) -> list[RecordedFrame]:
    """Return a frame for each of `paths`, which are in one directory, in the natural order of their names."""
    paths = sort_naturally(paths)
    return [
        RecordedFrame(path.stem, timestamp, None, partial(read_file, path, columns), path)
        for path, timestamp in zip(paths, read_timestamps(paths), strict=True)
    ]


def _iter_bag_frames(bag: bags.BagReader, read_poses: bool) -> Iterator[RecordedFrame]:
    find_chain = cache(BagTransforms(bag.container, bag.topic).find_chain) if read_poses else None
    timestamp = -1 / DEFAULT_FRAME_RATE_HZ
    for index, message in enumerate(bag.messages):
        stamp, sensor_frame = message.read_header()
        timestamp, pose, warning = stamp or timestamp + 1 / DEFAULT_FRAME_RATE_HZ, None, None  # 0 means unstamped
        if find_chain and sensor_frame:
            chain = find_chain(sensor_frame)
            pose, warning = chain.interpolate_pose(stamp) if stamp else None, chain.warning
            if pose is None and chain.transforms:
                warning = "the bag's odometry does not cover the stamps of some clouds, whose poses come from the scans"
        yield RecordedFrame(f"{index:06}", timestamp, pose, message.decode_cloud, None, warning)
