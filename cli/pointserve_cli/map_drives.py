"""Opens the input of `map build`, and estimates its poses if it has none."""

import asyncio
import threading
from collections.abc import AsyncIterator, Callable, Collection, Iterable, Iterator, Sequence
from contextlib import asynccontextmanager, closing
from functools import partial
from itertools import groupby
from pathlib import Path

from pointserve.errors import InvalidInput, quote_truncated
from pointserve.formats.sequences import RecordedFrame, open_recording
from pointserve.geometry.trajectory import format_tum_trajectory
from pointserve.runtime.atomic_write import check_output_path, open_output
from pointserve_cli.console import print_stderr
from pointserve_cli.map_replacement import find_sequence_submap_ids
from pointserve_cli.progress import show_percentage
from pointserve_placerec.mapping.recordings import RecordedSequence
from pointserve_placerec.mapping.sequences import ScanSequence, find_sequences, has_poses
from pointserve_placerec.mapping.trajectory import EstimatedTrajectory, estimate_trajectory

type Drive = ScanSequence | RecordedSequence
MAX_PRINTED_SKIP_COUNT = 20


@asynccontextmanager
async def open_drives(
    path: Path, topic: str | None, trajectory_path: Path | None, stored_ids: Collection[str], prefix: str, replace: bool
) -> AsyncIterator[Sequence[Drive]]:
    """Also writes the trajectory. After the block, raises `InvalidInput` if a gap left some scans without a pose.

    `stored_ids` are those of the map's submaps.
    """
    if trajectory_path:
        _check_trajectory_path(trajectory_path, path)
    if has_poses(path):
        sequences = find_sequences(path)
        if trajectory_path:
            if len(sequences) > 1:
                raise InvalidInput(f"--trajectory takes one drive, and {path} holds {len(sequences)}")
            _write_trajectory(sequences[0], trajectory_path)
        yield sequences
        return
    name = path.resolve().name if path.is_dir() else path.stem
    if path.exists():
        _reject_other_drives({id for id in stored_ids if not id.startswith(f"{prefix}{name}-")})
    open_input, cancelled = partial(open_recording, path, topic, read_poses=False), threading.Event()

    def run_estimation() -> EstimatedTrajectory:
        with open_input() as recording, show_percentage("estimating poses", recording.frame_count) as advance:
            return estimate_trajectory(_iter_frames(recording.frames, advance, cancelled))

    try:
        trajectory = await asyncio.to_thread(run_estimation)
    finally:
        cancelled.set()
    _print_summary(trajectory)
    detached_count = sum(map(len, trajectory.detached_segments))
    with closing(RecordedSequence(name, trajectory, open_input)) as sequence:
        if trajectory_path:
            _write_trajectory(sequence, trajectory_path)
        _reject_other_drives({*stored_ids} - find_sequence_submap_ids(stored_ids, sequence, prefix))
        if replace and stored_ids and detached_count:
            raise InvalidInput("--replace would delete the submaps after the gap, so the map is unchanged")
        yield [sequence]
    if detached_count:
        raise InvalidInput(
            f"{detached_count:,} scans are not in the map, since no loop closure connects them across a gap; "
            "build them as another map, or give the drive a poses.txt"
        )


def _reject_other_drives(submap_ids: set[str]) -> None:
    if submap_ids:
        raise InvalidInput(
            f"the map has another drive's submaps, such as {quote_truncated(min(submap_ids))}, and estimated poses are "
            "not in their frame; build a new map, or give this drive a poses.txt in the map's frame"
        )


def _iter_frames(
    frames: Iterable[RecordedFrame], advance: Callable[[float], None], cancelled: threading.Event
) -> Iterator[RecordedFrame]:
    for frame in frames:
        if cancelled.is_set():
            raise InterruptedError
        yield frame
        advance(1)


def _print_summary(trajectory: EstimatedTrajectory) -> None:
    runs = [list(run) for _, run in groupby(trajectory.skipped, key=lambda scan: scan.reason)]
    for skipped, *others in runs[:MAX_PRINTED_SKIP_COUNT]:
        suffix = f" and {len(others):,} more, up to {others[-1].name}" if others else ""
        print_stderr(f"warning: skipped scan {skipped.name}{suffix}: {skipped.reason}")
    for first, *_ in trajectory.segments[1:]:
        print_stderr(
            f"warning: there is a gap before scan {first.name}, which loop closures bridge: {first.gap_reason}"
        )
    for first, *_, last in trajectory.detached_segments:
        print_stderr(f"error: scans {first.name} to {last.name} follow a gap, and have no poses: {first.gap_reason}")
    print(
        f"estimated {len(trajectory.scans):,} poses, with {trajectory.closure_count:,} loop closures; "
        f"skipped {len(trajectory.skipped):,} scans",
        flush=True,
    )


def _check_trajectory_path(path: Path, drive: Path) -> None:
    if path.is_dir() or not path.absolute().parent.is_dir():
        raise InvalidInput(f"--trajectory must name a file in an existing directory; got {path}")
    if path.exists() and any(source.exists() and path.samefile(source) for source in (drive, drive / "poses.txt")):
        raise InvalidInput(f"--trajectory would overwrite the input {path}; name another file")
    check_output_path(path)


def _write_trajectory(drive: Drive, path: Path) -> None:
    with open_output(path) as file:
        file.write(format_tum_trajectory(drive.list_timed_poses()).encode())
