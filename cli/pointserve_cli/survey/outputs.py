"""The last pass over a file, which merges its tiles' results into input order and writes the output."""

import io
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, BinaryIO, cast

import numpy as np

from pointserve.cloud import Array
from pointserve.formats import read_cloud
from pointserve.formats.readers.las import format_withheld_warning
from pointserve.formats.writers import OUTPUT_FORMATS
from pointserve.formats.writers.las import LasWriter
from pointserve.result import Result
from pointserve_cli.batch.storage import Location, RangeReader
from pointserve_cli.batch.summary import summarize_result
from pointserve_cli.survey.buckets import READ_BATCH_SIZE, Buckets
from pointserve_cli.survey.groups import SurveyFile
from pointserve_cli.survey.planning import STREAMED_FORMATS
from pointserve_cli.survey.spill import POINT_INDEX_BITS, SpilledFile
from pointserve_cli.survey.tiles import TileLabeller, create_unlabelled


class OutputAssembler:
    """Holds one file's result records, bucketed by the input's batches."""

    def __init__(
        self, file: SurveyFile, spilled: SpilledFile, labeller: TileLabeller, on_points: Callable[[int], None]
    ) -> None:
        self._file, self._spilled, self._settings, self._on_points = file, spilled, labeller.settings, on_points
        self._batches = Buckets(labeller.scratch_directory, labeller.result_dtype)
        self._label_counts = np.zeros(len(self._settings.result_template.classes) + 1, np.int64)  # from the label -1
        template = self._settings.result_template
        warnings = [format_withheld_warning(spilled.withheld_count)] if spilled.withheld_count else []
        self._result = replace(template, details=dict(template.details), warnings=warnings + template.warnings)

    def add_checkpoint(self, checkpoint: Location) -> None:
        dtype = self._batches.dtype
        for block in RangeReader(checkpoint).iter_blocks(READ_BATCH_SIZE * dtype.itemsize):
            results = np.frombuffer(block, dtype)
            batch_indices = np.searchsorted(self._spilled.batch_starts, _get_point_indices(results), "right") - 1
            self._batches.append_records(batch_indices, results)
            self._label_counts += np.bincount(results["labels"] + 1, minlength=len(self._label_counts))

    def write_output(self, file: BinaryIO, output_format: str) -> None:
        result, stream = self._finalize_result(), self._spilled.stream
        if output_format not in STREAMED_FORMATS:
            results = np.concatenate(list(self._iter_results()))
            content = OUTPUT_FORMATS[output_format].write(
                replace(result, arrays=self._split_arrays(results)),
                self._settings.card,
                lambda: read_cloud(self._file.data[:], self._file.location.name),
            )
            file.write(content)
            return
        proxy = _ErrorRecordingFile(file)
        try:
            arguments = self._spilled.summary, self._settings.card, result, output_format == "laz"
            writer = LasWriter(cast(BinaryIO, proxy), *arguments, stream.read_waveform_record())
            for rows, results in zip(stream.iter_records(), self._iter_results(), strict=True):
                writer.write_records(rows, self._split_arrays(results))
            writer.close()
        except BaseException as error:
            raise proxy.error or error from None

    def summarize_result(self) -> dict[str, Any]:
        result, counts = self._finalize_result(), self._label_counts[1:].tolist()
        counts_by_class = dict(sorted(zip(result.classes, counts, strict=True), key=lambda pair: -pair[1]))
        return summarize_result(result) | {
            "points": self._file.point_count,
            "points_by_class": counts_by_class,
            "unlabelled": self._file.point_count - sum(counts),
        }

    def close(self) -> None:
        self._batches.close()

    def _finalize_result(self) -> Result:
        """Replace the sample's counts by the file's."""
        valid_count, labelled_count = self._spilled.core_counts.total(), int(self._label_counts[1:].sum())
        self._result.details["counts"] = {
            "in_range": labelled_count,
            "near_range": 0,
            "out_of_range": valid_count - labelled_count,
            "invalid": self._file.point_count - valid_count,
        }
        return self._result

    def _iter_results(self) -> Iterator[Array]:
        """Yield the result records of each batch of the input, in input order."""
        starts = self._spilled.batch_starts
        for batch_index, (start, stop) in enumerate(zip(starts, [*starts[1:], self._file.point_count], strict=True)):
            ordered_results = create_unlabelled(stop - start, self._batches.dtype)
            for results in self._batches.iter_records(batch_index):
                ordered_results.put(_get_point_indices(results) - start, results)
            yield ordered_results
            self._on_points(stop - start)

    def _split_arrays(self, results: Array) -> dict[str, Array]:
        return {name: np.ascontiguousarray(results[name]) for name in self._result.arrays}


def _get_point_indices(results: Array) -> Array:
    return np.asarray(results["id"] & (1 << POINT_INDEX_BITS) - 1)


class _ErrorRecordingFile(io.RawIOBase):
    """Keeps the `OSError` of a failed call, which lazrs replaces by an error that names no cause."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self.error: OSError | None = None

    def write(self, content: Any) -> int:
        return self._call_method(self._file.write, content)

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        return self._call_method(self._file.seek, offset, whence)

    def seekable(self) -> bool:
        return True

    def _call_method(self, method: Callable[..., int], *arguments: Any) -> int:
        try:
            return method(*arguments)
        except OSError as error:
            self.error = error
            raise
