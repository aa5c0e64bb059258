"""Extends the batch runner to the groups of files that are labelled in tiles."""

import errno
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from dataclasses import astuple, dataclass, field
from functools import partial
from pathlib import Path

from pointserve.errors import TooLarge, Unavailable
from pointserve.runtime.atomic_write import check_output_path
from pointserve_cli import get_version, progress
from pointserve_cli.batch import storage
from pointserve_cli.batch.manifest import CompletionManifest, compute_digest
from pointserve_cli.batch.output_paths import FileMapping, get_output_format
from pointserve_cli.batch.predictors import Predictor
from pointserve_cli.batch.runner import BatchRunner, Report, make_skipped_report
from pointserve_cli.batch.storage import Location
from pointserve_cli.console import format_error, print_stderr
from pointserve_cli.survey.groups import SurveyFile
from pointserve_cli.survey.outputs import OutputAssembler
from pointserve_cli.survey.planning import STREAMED_FORMATS, SurveyPlan
from pointserve_cli.survey.scheduler import FileJob, GroupScheduler, find_neighbours
from pointserve_cli.survey.settings import (
    SurveyConfig,
    TilingUnsupported,
    check_options_support_tiling,
    estimate_settings,
)
from pointserve_cli.survey.tiles import TileLabeller


@dataclass(kw_only=True)
class SurveyRunner(BatchRunner):
    survey: SurveyPlan
    config: SurveyConfig
    _advance_progress: Callable[[float], None] = lambda _byte_count: None
    _predictors: dict[str, Predictor] = field(default_factory=dict)  # by the digest of their options

    def _run_single_file(self) -> Report:
        with self._show_progress(), closing(self._iter_reports()) as reports:
            (report,) = reports
        return report

    @contextmanager
    def _show_progress(self) -> Iterator[Callable[[], None]]:
        total_bytes = sum(map(storage.get_size, self.survey.parts))
        with progress.show_percentage(self.predictor.task_name, total_bytes) as self._advance_progress:
            yield lambda: None

    def _iter_reports(self) -> Generator[Report, None, None]:
        remaining_files = {file.source: file for file in self.plan.files}
        manifest = self._open_manifest(self.config.max_tile_points, self.config.grid_shift_m)
        with ExitStack() as stack:
            scratch_directory = stack.enter_context(storage.open_scratch_directory())
            executor = ThreadPoolExecutor(self.config.concurrency)
            stack.callback(executor.shutdown, cancel_futures=True)
            stack.callback(self._cancel_requests)
            for group in self.survey.groups:
                mappings = {
                    index: remaining_files.pop(file.location)
                    for index, file in enumerate(group)
                    if file.location in remaining_files
                }
                reports = self._iter_group_reports(group, mappings, manifest, scratch_directory, executor)
                try:
                    yield from reports
                except TilingUnsupported as error:
                    remaining_files |= yield from self._select_in_memory_files(group, mappings, error)
                except Exception as error:
                    yield from (self._handle_failure(str(file.source), error) for file in mappings.values())
            if remaining_files and not self.plan.is_batch:
                yield super()._run_single_file()
            elif remaining_files:
                average_bytes = sum(storage.get_size(source) for source in remaining_files if source)
                average_bytes //= len(remaining_files)
                for report in self._iter_file_reports(list(remaining_files.values())):
                    self._advance_progress(average_bytes)
                    yield report

    def _iter_group_reports(
        self,
        group: list[SurveyFile],
        mappings: dict[int, FileMapping],
        manifest: CompletionManifest | None,
        scratch_directory: Path,
        executor: Executor,
    ) -> Iterator[Report]:
        """`mappings` are this shard's files, by their index in `group`. Each is removed once it is reported."""
        check_options_support_tiling(self.config.option_values)
        for index, (source, output, _) in list(mappings.items()):
            try:
                self._check_output(group[index], output)
            except (TooLarge, OSError) as error:
                yield self._handle_failure(str(source), error)
                del mappings[index]
        signatures: dict[int, object] = {0: group[0].signature}
        if len(group) == 1:  # its settings depend on no other file, so it is skipped without being read
            yield from self._skip_complete_files(group, mappings, signatures, manifest)
        if not mappings:
            return
        sample_predictor = self._get_predictor(self.config.option_values | {"frame": "world"})
        settings = estimate_settings(group, self.config, sample_predictor, scratch_directory)
        predictor = self._get_predictor(settings.option_values)
        labeller = TileLabeller(settings, self.config, predictor, scratch_directory, self._stop_event.is_set)
        grid = [value if isinstance(value, float) else value.tolist() for value in astuple(settings.grid)]
        config_digest = compute_digest(
            get_version(), predictor.config_fingerprint, grid, self.config.max_tile_points, settings.cloud_template
        )
        if len(group) > 1:
            signatures = {
                index: (config_digest, [group[neighbour].signature for neighbour in neighbours])
                for index, neighbours in find_neighbours(group, labeller, list(mappings)).items()
            }
            yield from self._skip_complete_files(group, mappings, signatures, manifest)
        jobs = [
            FileJob(
                index,
                self.survey.parts[group[index].location],
                self._get_checkpoint_directory(group[index], mapping.output, scratch_directory),
                partial(self._write_output, mapping.output, manifest, signatures[index]),
            )
            for index, mapping in mappings.items()
        ]
        scheduler = GroupScheduler(group, jobs, labeller, config_digest, self.force, self._advance_progress)
        for job, outcome in scheduler.run_jobs(executor):
            source, output, _ = mappings[job.file_index]
            names = {"input": str(source), "output": output and str(output)}
            if isinstance(outcome, Exception):
                yield self._handle_failure(str(source), outcome)
            elif outcome is None:
                yield names | {"status": "pending"}
            else:
                yield names | outcome | ({"status": "done"} if self.plan.is_batch else {})
            del mappings[job.file_index]

    def _select_in_memory_files(
        self, group: list[SurveyFile], mappings: dict[int, FileMapping], cause: TilingUnsupported
    ) -> Generator[Report, None, dict[Location | None, FileMapping]]:
        """Report the files that exceed the limits on a cloud in memory, and return the others."""
        in_memory_files = {}
        for index, mapping in mappings.items():
            if group[index].is_oversized:
                message = f"its {group[index].point_count:,} points can be labelled only in tiles, but {cause}"
                yield self._handle_failure(str(mapping.source), TooLarge(message))
            elif self.survey.parts[group[index].location].number == 0:
                in_memory_files[mapping.source] = mapping
            else:
                yield {"input": str(mapping.source), "output": str(mapping.output), "status": "pending"}
        if in_memory_files and len(group) > 1:
            print_stderr(f"note: each file is labelled without its neighbours' points, since {cause}")
        return in_memory_files

    def _skip_complete_files(
        self,
        group: list[SurveyFile],
        mappings: dict[int, FileMapping],
        signatures: dict[int, object],
        manifest: CompletionManifest | None,
    ) -> Iterator[Report]:
        for index, (source, output, _) in list(mappings.items()):
            may_skip = not self.force and (self.plan.is_batch or self.survey.parts[group[index].location].total > 1)
            if may_skip and manifest and output and manifest.is_complete(output, signatures[index]):
                self._advance_progress(len(group[index].data))
                yield make_skipped_report(str(source), output)
                del mappings[index]

    def _check_output(self, file: SurveyFile, output: Location | None) -> None:
        if isinstance(output, Path):
            check_output_path(output, self.follow_symlinks)
        if output and file.is_oversized and get_output_format(output) not in STREAMED_FORMATS:
            raise TooLarge(
                f"{file.point_count:,} points are too many for the output format {get_output_format(output)}; "
                "choose las or laz, which are written in parts"
            )

    def _get_checkpoint_directory(self, file: SurveyFile, output: Location | None, scratch_directory: Path) -> Location:
        if output is None:
            return scratch_directory / compute_digest(file.location)
        if self.survey.parts[file.location].total > 1:  # the output's storage is all that the shards share
            return output.parent / f".{output.name}.tiles"
        absolute_output = output.absolute() if isinstance(output, Path) else output
        return storage.get_cache_directory() / "tiles" / compute_digest(absolute_output)

    def _write_output(
        self,
        output: Location | None,
        manifest: CompletionManifest | None,
        signature: object,
        assembler: OutputAssembler,
    ) -> None:
        if output and manifest:
            with manifest.open_output(output, self.follow_symlinks, signature) as file:
                assembler.write_output(file, get_output_format(output))

    def _handle_failure(self, input_name: str, error: Exception) -> Report:
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            is_scratch = Path(error.filename or storage.get_cache_directory()).is_relative_to(
                storage.get_cache_directory()
            )
            remedy = "free some space" + (" or set XDG_CACHE_HOME to a larger disk" if is_scratch else "")
            raise Unavailable(f"{format_error(error)}; {remedy}, and run the same command to resume") from None
        if not self.plan.is_batch:
            raise error
        return super()._handle_failure(input_name, error)

    def _get_predictor(self, option_values: dict[str, object]) -> Predictor:
        key = compute_digest(sorted(option_values.items()))
        if key not in self._predictors:
            self._predictors[key] = self.config.create_predictor(option_values)
        return self._predictors[key]

    def _cancel_requests(self) -> None:
        self._stop_event.set()
        for predictor in self._predictors.values():
            predictor.close()
