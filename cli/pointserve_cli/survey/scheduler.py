"""Labels the files of one group: spills them, runs each of their tiles once, and writes each output."""

from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from pointserve.cloud import Array
from pointserve.errors import InvalidInput, NotFound, TooLarge
from pointserve_cli.batch import storage
from pointserve_cli.batch.manifest import compute_digest
from pointserve_cli.batch.storage import Location
from pointserve_cli.survey.buckets import Buckets
from pointserve_cli.survey.grid import list_zones
from pointserve_cli.survey.groups import SurveyFile
from pointserve_cli.survey.outputs import OutputAssembler
from pointserve_cli.survey.shards import Shard
from pointserve_cli.survey.spill import POINT_INDEX_BITS, SpilledFile, spill_file
from pointserve_cli.survey.tiles import MIN_TILE_POINTS, TileLabeller

SPILL_WEIGHT, LABEL_WEIGHT, WRITE_WEIGHT = 0.1, 0.8, 0.1  # each pass's share of a file's progress


class FileJob(NamedTuple):
    file_index: int  # in the group
    part: Shard  # of the file's tiles
    checkpoint_directory: Location  # for the results of its tiles. All parts of a file share it
    write_output: Callable[[OutputAssembler], None]


@dataclass
class _PendingJob:
    job: FileJob
    checkpoint_sizes: dict[str, int] = field(default_factory=dict)  # of all the file's tiles, by name
    tile_futures: list[Future[None]] = field(default_factory=list)
    error: Exception | None = None


def find_neighbours(files: list[SurveyFile], labeller: TileLabeller, file_indices: list[int]) -> dict[int, list[int]]:
    """For each of `file_indices`, return the files that can share a tile with it, itself included."""
    grid = labeller.settings.grid
    bounds, reach_m = _project_bounds(files, labeller), grid.side_m + grid.margin_m
    return {
        index: sorted({index, *_find_intersecting(bounds, bounds[index] + [[-reach_m], [reach_m]])})
        for index in file_indices
    }


def _project_bounds(files: list[SurveyFile], labeller: TileLabeller) -> Array:
    padding_m = np.array([[-0.01], [0.01]])  # a header's bounds may be rounded inwards
    return np.array([file.project_bounds(labeller.settings.grid.transform) + padding_m for file in files])


def _find_intersecting(bounds: Array, query_bounds: Array) -> list[int]:
    is_intersecting = ((bounds[:, 0] <= query_bounds[1]) & (bounds[:, 1] >= query_bounds[0])).all(axis=1)
    return list(np.flatnonzero(is_intersecting).tolist())


class GroupScheduler:
    """A checkpoint holds one tile's results for one file. Its name is a digest of all that they depend on."""

    def __init__(
        self,
        files: list[SurveyFile],
        jobs: list[FileJob],
        labeller: TileLabeller,
        config_digest: str,
        force: bool,
        on_progress: Callable[[float], None],  # takes bytes of input
    ) -> None:
        self._files, self._jobs, self._labeller = files, {job.file_index: job for job in jobs}, labeller
        self._config_digest, self._force, self._on_progress = config_digest, force, on_progress
        self._bounds = _project_bounds(files, labeller)
        self._spills = dict[int, SpilledFile | InvalidInput | TooLarge]()
        self._tile_futures = dict[str, Future[None]]()
        # For each file, the last job that reads its spill. Jobs run in the order of their file indices.
        neighbours = find_neighbours(files, labeller, sorted(self._jobs))
        self._last_readers = {index: reader for reader, indices in neighbours.items() for index in indices}

    def run_jobs(self, executor: Executor) -> Iterator[tuple[FileJob, dict[str, Any] | Exception | None]]:
        """Yield each job with its summary or its error; or with None if another shard writes its output."""
        pending, max_queued_tiles = deque[_PendingJob](), 2 * self._labeller.config.concurrency
        for file_index in sorted(self._jobs):
            pending.append(self._start_job(self._jobs[file_index], executor))
            while pending and (
                all(future.done() for future in pending[0].tile_futures)
                or len({future for item in pending for future in item.tile_futures}) > max_queued_tiles
            ):
                yield self._finish_job(pending.popleft())
        while pending:
            yield self._finish_job(pending.popleft())

    def _start_job(self, job: FileJob, executor: Executor) -> _PendingJob:
        pending_job, spilled = _PendingJob(job), self._get_spill(job.file_index, job.file_index)
        if isinstance(spilled, Exception):
            return _PendingJob(job, error=spilled)
        existing_sizes = {} if self._force else storage.list_file_sizes(job.checkpoint_directory)
        for position, (key, core_count) in enumerate(sorted(spilled.core_counts.items())):
            # The declared bounds select a tile's files, so that it has the same points in every shard.
            declared_indices = _find_intersecting(self._bounds, self._labeller.settings.grid.get_bounds(key))
            spills = {
                index: spill
                for index in sorted({job.file_index, *declared_indices})
                if isinstance(spill := self._get_spill(index, job.file_index), SpilledFile)
                and spill.zones.count_records(*list_zones(key))
            }
            advance_progress = partial(
                self._advance_progress, job.file_index, LABEL_WEIGHT * job.part.total, core_count
            )
            if sum(spill.zones.count_records(*list_zones(key)) for spill in spills.values()) < MIN_TILE_POINTS:
                continue
            name = compute_digest(self._config_digest, key, [spill.digest for spill in spills.values()])
            pending_job.checkpoint_sizes[name] = core_count * self._labeller.result_dtype.itemsize
            if position % job.part.total != job.part.number:
                continue
            if existing_sizes.get(name) == pending_job.checkpoint_sizes[name]:
                advance_progress()
                continue
            if name not in self._tile_futures:
                recipients = [index for index in spills if index >= job.file_index and index in self._jobs]
                self._tile_futures[name] = executor.submit(self._run_tile, key, name, spills, recipients)
            pending_job.tile_futures.append(self._tile_futures[name])
            self._tile_futures[name].add_done_callback(lambda _, advance=advance_progress: advance())  # type: ignore[misc]
        return pending_job

    def _get_spill(self, file_index: int, reader_index: int) -> SpilledFile | InvalidInput | TooLarge:
        """A damaged file's error is returned, and its neighbours are labelled without its points."""
        self._last_readers[file_index] = max(self._last_readers.get(file_index, 0), reader_index)
        if file_index not in self._spills:
            on_points = partial(self._advance_progress, file_index, SPILL_WEIGHT * (file_index in self._jobs))
            try:
                self._spills[file_index] = spill_file(self._files[file_index], file_index, self._labeller, on_points)
            except (InvalidInput, TooLarge) as error:
                self._spills[file_index] = error.with_traceback(None)
        return self._spills[file_index]

    def _run_tile(self, key: int, name: str, spills: dict[int, SpilledFile], recipients: list[int]) -> None:
        labeller, point_count = (
            self._labeller,
            sum(spill.zones.count_records(*list_zones(key)) for spill in spills.values()),
        )

        def iter_points() -> Iterator[Array]:
            for spill in spills.values():
                yield from spill.zones.iter_records(*list_zones(key))

        with Buckets(labeller.scratch_directory, labeller.result_dtype) as results_by_file:
            for results in labeller.label_tile(labeller.settings.grid, key, iter_points, point_count):
                results_by_file.append_records(results["id"] >> POINT_INDEX_BITS, results)
            for index in filter(results_by_file.counts.get, recipients):
                with storage.open_destination(self._jobs[index].checkpoint_directory / name, False) as file:
                    file.writelines(results.view(np.uint8).data for results in results_by_file.iter_records(index))

    def _finish_job(self, pending_job: _PendingJob) -> tuple[FileJob, dict[str, Any] | Exception | None]:
        job = pending_job.job
        try:
            return job, pending_job.error or self._assemble_output(pending_job)
        except Exception as error:
            return job, error
        finally:
            for index in [index for index in self._spills if self._last_readers[index] <= job.file_index]:
                if isinstance(spill := self._spills.pop(index), SpilledFile):
                    spill.zones.close()

    def _assemble_output(self, pending_job: _PendingJob) -> dict[str, Any] | None:
        for future in pending_job.tile_futures:
            future.result()
        job, directory = pending_job.job, pending_job.job.checkpoint_directory
        is_shared, spilled = job.part.total > 1, self._spills[job.file_index]
        assert isinstance(spilled, SpilledFile)
        if is_shared and not pending_job.checkpoint_sizes.items() <= storage.list_file_sizes(directory).items():
            return None
        on_points = partial(self._advance_progress, job.file_index, WRITE_WEIGHT)
        with closing(OutputAssembler(self._files[job.file_index], spilled, self._labeller, on_points)) as assembler:
            try:
                for name in pending_job.checkpoint_sizes:
                    assembler.add_checkpoint(directory / name)
            except (NotFound, FileNotFoundError):
                if is_shared:  # a shard that finished at the same time has written the output, and removed them
                    return None
                raise
            job.write_output(assembler)
            storage.remove_tree(directory)
            return assembler.summarize_result()

    def _advance_progress(self, file_index: int, weight: float, point_count: int) -> None:
        file = self._files[file_index]
        self._on_progress(weight * len(file.data) * point_count / file.point_count)
