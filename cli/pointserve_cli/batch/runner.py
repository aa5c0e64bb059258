"""Reads each cloud of an `OutputPlan`, runs a predictor on it, writes the output and prints a report."""

import base64
import errno
import json
import signal
from collections import Counter, deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path
from threading import Event
from typing import Any, NamedTuple, cast

from pointserve.cloud import Cloud, check_byte_count
from pointserve.errors import Forbidden, InvalidInput, PointserveError, TooLarge, Unauthenticated, Unavailable
from pointserve.formats import read_file
from pointserve.formats.readers import bags
from pointserve.formats.writers import OUTPUT_FORMATS
from pointserve.models.card import Card
from pointserve.result import Result
from pointserve.runtime.atomic_write import check_output_path, open_output
from pointserve.task import RequestContext
from pointserve_cli import progress
from pointserve_cli.batch import storage
from pointserve_cli.batch.manifest import CompletionManifest, get_file_signature
from pointserve_cli.batch.output_paths import FileMapping, OutputPlan, get_output_format
from pointserve_cli.batch.predictors import Predictor
from pointserve_cli.batch.s3 import S3Path
from pointserve_cli.batch.storage import Location
from pointserve_cli.batch.summary import format_report, summarize_result
from pointserve_cli.console import format_error, print_stderr
from pointserve_gateway.registry import get_task

MAX_CONCURRENCY = 2  # clouds, so that the I/O of one overlaps the inference of another
FATAL_DISK_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EROFS)  # every later file would fail too

_SHARD_STATUSES: dict[object, str] = {
    "skipped": "this shard has nothing left to do",
    "pending": "this shard is done; the last one to finish writes the output",
}

Report = dict[str, Any]


class WorkItem(NamedTuple):
    """One cloud to process."""

    name: str
    output: Location | None
    load_cloud: Callable[[], Cloud] | None  # None to read `path`
    path: Location | None = None  # set if a file contains only this cloud
    input_signature: object = None


@dataclass
class _ProgressContext(RequestContext):
    on_stage: Callable[[str], None] = print_stderr

    def time_stage(self, name: str) -> AbstractContextManager[None]:  # type: ignore[override]
        self.on_stage(name)
        return super().time_stage(name)


@dataclass
class BatchRunner:
    predictor: Predictor
    plan: OutputPlan
    views_directory: Path | None
    force: bool
    as_json: bool
    follow_symlinks: bool  # only if -o names the output file itself, not its directory
    _stop_event: Event = field(default_factory=Event)
    _cloud_count: int = 0  # grows as each bag is opened

    def run_plan(self) -> None:
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # unwind, so that a partial file is removed
        if self.plan.is_batch:
            self._run_batch()
            return
        report = self._run_single_file() if self.plan.files else {"status": "skipped"}
        for warning in report.get("warnings", ()):
            print_stderr(f"warning: {warning}")
        print(
            json.dumps(report) if self.as_json else _SHARD_STATUSES.get(report.get("status")) or format_report(report)
        )

    def _run_single_file(self) -> Report:
        with progress.show_stages(self.predictor.task_name) as on_stage:
            return self._process_item(self._make_item(self.plan.files[0]), _ProgressContext(on_stage=on_stage))

    @contextmanager
    def _show_progress(self) -> Iterator[Callable[[], None]]:
        """Yield a function to call after each cloud."""
        with progress.show_progress_bar(self.predictor.task_name, self._cloud_count) as update_progress:
            yield lambda: update_progress(advance=1, total=self._cloud_count)

    def _run_batch(self) -> None:
        """Process every file. A failure is reported immediately, but raises only after the last file."""
        counts, seen_warnings, json_reports = Counter(done=0, skipped=0, failed=0), set[str](), []
        self._cloud_count = len(self.plan.files)
        try:
            with self._show_progress() as on_cloud, closing(self._iter_reports()) as reports:
                for report in reports:
                    counts[report["status"]] += 1
                    self._print_report(report, seen_warnings)
                    if self.as_json:
                        json_reports.append(report)
                    on_cloud()
        finally:
            if self.as_json:
                print(json.dumps({**counts, "files": json_reports}))
            elif self.plan.output:
                skipped = (
                    f"; skipped {counts['skipped']} up to date (--force rewrites them)" if counts["skipped"] else ""
                )
                print(f"wrote {counts['done']} of {max(self._cloud_count, counts.total())} files{skipped}")
                if counts["pending"]:
                    print(_SHARD_STATUSES["pending"])
        if counts["failed"]:
            raise InvalidInput(f"{counts['failed']} of {counts.total()} files failed")

    def _print_report(self, report: Report, seen_warnings: set[str]) -> None:
        if "error" in report:
            print_stderr(f"error: {report['input']}: {report['error']}")
        for warning in report.get("warnings", ()):
            if warning not in seen_warnings:
                print_stderr(f"warning: {report['input']}: {warning}")
                seen_warnings.add(warning)
        if not (self.as_json or self.plan.output or "error" in report):
            print(format_report(report))

    def _iter_reports(self) -> Generator[Report, None, None]:
        return self._iter_file_reports(self.plan.files)

    def _open_manifest(self, *other_config: object) -> CompletionManifest | None:
        config_fingerprint = self.predictor.task_name, self.predictor.config_fingerprint, self.views_directory
        return CompletionManifest(self.plan.output, (*config_fingerprint, *other_config)) if self.plan.output else None

    def _iter_file_reports(self, files: list[FileMapping]) -> Generator[Report, None, None]:
        """Yield one report per cloud, in input order, with a bounded read-ahead."""
        manifest = self._open_manifest()
        executor, pending = ThreadPoolExecutor(MAX_CONCURRENCY), deque[Future[Report]]()
        try:
            for file in files:
                try:
                    for item in self._iter_bag_items(file) if file.is_multi_frame else [self._make_item(file)]:
                        pending.append(executor.submit(self._process_batch_item, item, manifest))
                        if len(pending) > 2 * MAX_CONCURRENCY:
                            yield pending.popleft().result()
                except (InvalidInput, TooLarge, OSError) as error:
                    pending.append(executor.submit(make_failure_report, str(file.source), error))
            yield from (future.result() for future in pending)
        finally:
            self._stop_event.set()
            self.predictor.close()
            executor.shutdown(cancel_futures=True)

    def _make_item(self, file: FileMapping) -> WorkItem:
        source, options = file.source, self.predictor.options
        if source is None:
            return WorkItem(
                "a generated cloud, not real data", file.output, get_task(self.predictor.task_name).generate_cloud
            )
        if isinstance(source, Path) and bags.list_bag_files(source):
            load_cloud = partial(read_file, source, options.columns, options.topic)
            return WorkItem(str(source), file.output, load_cloud, None, get_file_signature(source))
        if source.suffix.lower() in bags.SUFFIXES:
            raise InvalidInput("a bag cannot be read from S3; download it first")
        return WorkItem(str(source), file.output, None, source, get_file_signature(source))

    def _iter_bag_items(self, file: FileMapping) -> Iterator[WorkItem]:
        assert isinstance(file.source, Path) and file.output
        input_signature = get_file_signature(file.source)
        with bags.open_bag(file.source, self.predictor.options.topic) as bag:
            self._cloud_count += bag.cloud_count - 1
            for index, message in enumerate(bag.messages):
                output = file.output / f"{index:06}.{self.plan.output_format}"
                yield WorkItem(f"{file.source}, cloud {index}", output, message.decode_cloud, None, input_signature)

    def _process_batch_item(self, item: WorkItem, manifest: CompletionManifest | None) -> Report:
        """Skip or process `item`. Only an error that would recur for every later item is raised."""
        try:
            if manifest and item.output and not self.force and manifest.is_complete(item.output, item.input_signature):
                return make_skipped_report(item.name, item.output)
            return self._process_item(item, RequestContext(self._stop_event.is_set), manifest) | {"status": "done"}
        except Exception as error:
            return self._handle_failure(item.name, error)

    def _handle_failure(self, input_name: str, error: Exception) -> Report:
        """Return the report of a failed input, or raise if the error would recur for every later one."""
        if isinstance(error, Unauthenticated | Forbidden | Unavailable):
            raise error
        if isinstance(error, OSError) and error.errno in FATAL_DISK_ERRNOS:
            raise Unavailable(f"{format_error(error)}; fix that, and run the same command to resume") from None
        return make_failure_report(input_name, error)

    def _process_item(
        self, item: WorkItem, context: RequestContext, manifest: CompletionManifest | None = None
    ) -> Report:
        if isinstance(item.path, S3Path):
            check_byte_count(storage.get_size(item.path))
            with storage.open_local_copy(item.path) as local_path:
                return self._process_item(item._replace(path=local_path), context, manifest)
        options, path = self.predictor.options, item.path
        load_cloud = cache(item.load_cloud or partial(read_file, cast(Path, path), options.columns, options.topic))
        if isinstance(item.output, Path):
            check_output_path(item.output, self.follow_symlinks)  # fail before inference
        return self._write_result(item, self.predictor.predict(path, load_cloud, context), load_cloud, manifest)

    def _write_result(
        self, item: WorkItem, result: Result, load_cloud: Callable[[], Cloud], manifest: CompletionManifest | None
    ) -> Report:
        plan, path = self.plan, item.path
        if item.output:
            card = cast(Card, self.predictor.cards.get(result.model))  # None for `inspect`, whose JSON needs no card
            content = OUTPUT_FORMATS[get_output_format(item.output)].write(result, card, load_cloud)
        if self.views_directory:
            is_mirrored = plan.is_batch and item.output
            name = (
                Path(str(item.output)).relative_to(str(plan.output)) if is_mirrored else path.name if path else "cloud"
            )
            _write_views(result, self.views_directory / name)
        if item.output:  # last, since it marks the item as complete
            with (
                manifest.open_output(item.output, self.follow_symlinks, item.input_signature)
                if manifest
                else storage.open_destination(item.output, self.follow_symlinks)
            ) as file:
                file.write(content)
        is_printed = self.as_json or not (plan.is_batch and plan.output)  # a summary costs a pass over the labels
        summary = summarize_result(result) if is_printed else {"warnings": result.warnings}
        return {"input": item.name, "output": item.output and str(item.output), **summary}


def _write_views(result: Result, base_path: Path) -> None:
    """Write each rendered view as `base_path`'s stem plus an index, and replace its image in `result` by that path."""
    for index, view in enumerate(result.details.get("views", ())):
        path = base_path.with_name(f"{base_path.stem}-{index:02}.jpg")
        with open_output(path, follow_symlinks=False) as file:
            file.write(base64.b64decode(view["image"]))
        view["image"] = str(path)


def make_skipped_report(input_name: str, output: Location) -> Report:
    return {"input": input_name, "output": str(output), "status": "skipped"}


def make_failure_report(input_name: str, error: Exception) -> Report:
    message = format_error(error) if isinstance(error, PointserveError | OSError) else f"internal error: {error!r}"
    return {"input": input_name, "status": "failed", "error": message}
