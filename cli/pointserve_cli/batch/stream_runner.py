"""Runs each recording of an `OutputPlan` as one stream, for `--temporal` and for animations."""

import json
import signal
from collections import deque
from collections.abc import Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import cast

from pointserve.errors import InvalidInput, TooLarge
from pointserve.formats.readers import bags
from pointserve.formats.sequences import RecordedFrame, list_file_frames, list_scan_files
from pointserve.result import Result
from pointserve_cli import progress
from pointserve_cli.batch import storage
from pointserve_cli.batch.manifest import CompletionManifest, compute_digest, get_file_signature
from pointserve_cli.batch.output_paths import FileMapping
from pointserve_cli.batch.predictors import Predictor
from pointserve_cli.batch.runner import BatchRunner, Report, WorkItem, make_failure_report, make_skipped_report
from pointserve_cli.batch.storage import Location
from pointserve_cli.console import print_stderr
from pointserve_cli.map_access import print_new_warnings
from pointserve_cli.recordings import group_recordings, list_pose_files, open_group

MAX_PENDING_WRITES = 4


@dataclass
class _RecordingOutputs:
    """The outputs of one recording, which are up to date only together.

    Each depends on every earlier frame, and track ids differ between runs. So a later output's signature includes
    the first output's, and an interrupted rewrite leaves no mixture of two runs that appears complete.
    """

    items: list[WorkItem]  # in frame order
    input_digest: str
    manifest: CompletionManifest
    _first_output_signature: object = None

    def is_complete(self) -> bool:
        first_output, *other_outputs = (cast(Location, item.output) for item in self.items)
        if not self.manifest.is_complete(first_output, (self.input_digest, None)):
            return False
        signature = self.input_digest, get_file_signature(first_output)
        return all(self.manifest.is_complete(output, signature) for output in other_outputs)

    def get_item(self, index: int) -> WorkItem:
        return self.items[index]._replace(input_signature=(self.input_digest, self._first_output_signature))

    def record_write(self, index: int) -> None:
        if index == 0:
            self._first_output_signature = get_file_signature(cast(Location, self.items[0].output))


@dataclass
class StreamRunner(BatchRunner):
    read_poses: bool = field(default=True, kw_only=True)

    def _iter_reports(self) -> Generator[Report, None, None]:
        mappings = {cast(Path, file.source): file for file in self.plan.files}
        manifest = cast(CompletionManifest, self._open_manifest(self.read_poses))
        try:
            for paths in group_recordings(mappings):
                try:
                    yield from self._iter_recording_reports(paths, mappings, manifest)
                except (InvalidInput, TooLarge, OSError) as error:
                    yield make_failure_report(str(paths[0] if len(paths) == 1 else paths[0].parent), error)
        finally:
            self.predictor.close()

    def _iter_recording_reports(
        self, paths: list[Path], mappings: dict[Path, FileMapping], manifest: CompletionManifest
    ) -> Iterator[Report]:
        options = self.predictor.options
        with open_group(paths, options.topic, options.columns, self.read_poses) as recording:
            self._cloud_count += recording.frame_count - len(paths)
            outputs = _RecordingOutputs(*self._plan_items(paths, mappings, recording.frame_count), manifest)
            if not self.force and outputs.is_complete():
                yield from (make_skipped_report(item.name, cast(Location, item.output)) for item in outputs.items)
                return
            executor, pending = ThreadPoolExecutor(1), deque[Future[Report]]()  # one thread keeps the frames' order
            try:
                for index, (frame, result) in enumerate(self.predictor.stream_frames(recording.frames)):
                    if index == len(outputs.items):
                        raise InvalidInput(f"the bag is damaged: it lists {index:,} clouds, and has more")
                    pending.append(executor.submit(self._write_frame, outputs, index, frame, result))
                    if len(pending) > MAX_PENDING_WRITES:
                        yield pending.popleft().result()
            except (InvalidInput, TooLarge, OSError):  # a damaged bag keeps the reports of its earlier frames
                yield from (future.result() for future in pending)
                raise
            else:
                yield from (future.result() for future in pending)
            finally:
                executor.shutdown(cancel_futures=True)

    def _plan_items(
        self, paths: list[Path], mappings: dict[Path, FileMapping], frame_count: int
    ) -> tuple[list[WorkItem], str]:
        """Return the recording's items in frame order, and a digest of every input that they depend on."""
        if bags.list_bag_files(paths[0]):
            directory = cast(Location, mappings[paths[0]].output)
            items = [
                WorkItem(f"{paths[0]}, cloud {index}", directory / f"{index:06}.{self.plan.output_format}", None)
                for index in range(frame_count)
            ]
            return items, compute_digest(get_file_signature(paths[0]))
        frames = list_file_frames(paths)
        paths = [cast(Path, frame.path) for frame in frames]
        signatures = list(map(get_file_signature, paths + list_pose_files(paths[0])))
        digest = compute_digest(signatures, [frame.timestamp for frame in frames])
        return [WorkItem(str(path), mappings[path].output, None) for path in paths], digest

    def _write_frame(self, outputs: _RecordingOutputs, index: int, frame: RecordedFrame, result: Result) -> Report:
        item = outputs.get_item(index)
        try:
            if result.error:
                raise result.error
            report = self._write_result(item, result, frame.read_cloud, outputs.manifest)
            outputs.record_write(index)
        except Exception as error:
            return self._handle_failure(item.name, error)
        return report | {"status": "done"}


def list_animation_inputs(sources: list[Path]) -> list[Path]:
    """Return the files of the one recording that `sources` name."""
    paths = [
        path for source in sources for path in ([source] if bags.list_bag_files(source) else list_scan_files(source))
    ]
    if len(groups := group_recordings(paths)) > 1:
        raise InvalidInput(f"an animation shows one bag or one directory of scans, and the input has {len(groups)}")
    return groups[0]


def write_animation(predictor: Predictor, paths: list[Path], output: Location, read_poses: bool, as_json: bool) -> None:
    """Render one recording to the GIF `output`. A frame that fails is reported and omitted."""
    from pointserve.formats.writers.animation import AnimationWriter

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # unwind, so that a partial file is removed
    options, printed_warnings, failure_count = predictor.options, set[str](), 0
    try:
        with (
            open_group(paths, options.topic, options.columns, read_poses) as recording,
            progress.show_progress_bar(predictor.task_name, recording.frame_count) as update_progress,
            storage.open_destination(output, True) as file,
        ):
            writer = AnimationWriter(file)
            for frame, result in predictor.stream_frames(recording.frames):
                if result.error:
                    failure_count += 1
                    print_stderr(f"error: {frame.path or f'{paths[0]}, cloud {int(frame.name)}'}: {result.error}")
                else:
                    print_new_warnings(result.warnings, printed_warnings)
                    writer.add_frame(result, predictor.cards[result.model], frame.read_cloud(), frame.timestamp)
                update_progress(advance=1)
            if not writer.frame_count:
                raise InvalidInput(f"all {failure_count} frames failed")
            writer.finish()
    finally:
        predictor.close()
    report = {"output": str(output), "done": writer.frame_count, "failed": failure_count}
    print(json.dumps(report) if as_json else f"wrote {writer.frame_count} frames to {output}")
    if failure_count:
        raise InvalidInput(f"{failure_count} of {writer.frame_count + failure_count} frames failed")
