"""Reader for headerless rows of little-endian float32 or float64: four columns for KITTI, five for nuScenes."""

import re
from typing import Any

import numpy as np

from pointserve.cloud import Array, Cloud
from pointserve.errors import InvalidInput
from pointserve.formats.readers.source import Source
from pointserve.formats.structured_arrays import build_cloud_from_array

COLUMN_COUNTS = (3, 4, 5, 6, 7, 8)
BLOCK_LENGTH = 840  # values; a multiple of every column count
_COLUMN_INDICES = [np.arange(BLOCK_LENGTH) % column_count for column_count in COLUMN_COUNTS]
_COORDINATE_WORD_INDICES = np.flatnonzero(np.isin(np.arange(BLOCK_LENGTH) % 24, (0, 2)))


def read_raw_floats(source: Source) -> Cloud:
    dtype = np.dtype("<f8" if _is_float64(source.data) else "<f4")
    if reason := _get_rejection_reason(source.data, dtype):
        raise InvalidInput(reason)
    byte_count, default_count = len(source.data), 5 if source.filename.lower().endswith(".pcd.bin") else 4
    columns = source.columns or _infer_column_count(source.data, dtype, default_count)
    if byte_count % (dtype.itemsize * columns):
        raise InvalidInput(
            f"{byte_count:,} bytes are not a whole number of points of {columns} {dtype.name} values: "
            "the file is truncated, or needs another `columns`"
        )
    source.check_limits(byte_count // (dtype.itemsize * columns))
    warning = f"read as {columns} values per point, not the default {default_count}; `columns` overrides this"
    rows = np.frombuffer(source.data, dtype).reshape(-1, columns)
    return build_cloud_from_array(rows, () if source.columns or columns == default_count else (warning,))


def is_raw_floats(data: bytes | memoryview) -> bool:
    """Return whether `data`, which has no filename, is clearly rows of floats."""
    dtype = np.dtype("<f8" if _is_float64(data) else "<f4")
    return not _get_rejection_reason(data, dtype) and bool(_score_column_counts(data, dtype).max() > 0.2)


def _is_float64(data: bytes | memoryview) -> bool:
    """Detect float64. Viewed as float32, its high word is an ordinary number, and its low word is zero or noise."""
    words = _sample_blocks(data, np.dtype("<f4"))
    # In a long file, test only the words that would be float32 coordinates at any even column count.
    # The others may hold packed colour.
    low_words = words[:, _COORDINATE_WORD_INDICES] if words.size else np.frombuffer(data, "<f4", len(data) // 4)[::2]
    high_words = (words.ravel() if words.size else np.frombuffer(data, "<f4", len(data) // 4))[1::2]
    with np.errstate(invalid="ignore"):
        if not (nonzero_count := np.count_nonzero(low_words)):  # integers, or values with few significant bits
            has_float64_pattern = len(high_words) >= 4 and not words[:, ::2].any() and np.ptp(high_words[::2]) != 0
            has_float64_pattern = has_float64_pattern and np.ptp(high_words[1::2]) != 0
        else:
            has_float64_pattern = np.count_nonzero(_is_huge(low_words)) > 0.05 * nonzero_count
        return bool(has_float64_pattern and np.count_nonzero(_is_huge(high_words)) <= 0.01 * len(high_words))


def _is_huge(values: Array) -> Array:
    return np.isfinite(values) & (np.abs(values) > 1e12)


def _sample_blocks(data: bytes | memoryview, dtype: np.dtype[Any]) -> Array:
    """Return a few blocks from throughout the file. Each starts at a row boundary for every column count."""
    blocks = np.frombuffer(data, dtype, len(data) // (dtype.itemsize * BLOCK_LENGTH) * BLOCK_LENGTH).reshape(
        -1, BLOCK_LENGTH
    )
    return blocks[:: max(1, len(blocks) // 6)]


def _get_rejection_reason(data: bytes | memoryview, dtype: np.dtype[Any]) -> str | None:
    if re.fullmatch(rb"[ -~\t\r\n]+", data[:256]):
        return "the content is text, but a .bin holds rows of float32: x, y, z, intensity"
    with np.errstate(invalid="ignore"):
        sample = _sample_blocks(data, dtype)
        magnitudes = np.abs(sample if sample.size else np.frombuffer(data, dtype, len(data) // dtype.itemsize))
        implausible_count = np.count_nonzero(
            ((magnitudes > 1e12) & (magnitudes < np.inf)) | ((magnitudes < 1e-12) & (magnitudes > 0))
        )
    if implausible_count > (0.22 if dtype.itemsize == 4 else 0.5) * magnitudes.size and magnitudes.size >= 32:
        return "the content is not little-endian float32 or float64, as a .bin must be; save other types as .npy"
    return None


def _score_column_counts(data: bytes | memoryview, dtype: np.dtype[Any]) -> Array:
    """Return the between-column fraction of the variance for each of `COLUMN_COUNTS`.

    With the correct count the columns differ from each other. With a wrong one, each column is the same mixture.
    """
    sample, explained = _sample_blocks(data, dtype), np.zeros(len(COLUMN_COUNTS))
    with np.errstate(invalid="ignore"):
        sample = np.where(np.isfinite(sample), sample, 0)
    for feature in (np.sign(sample), np.log1p(np.abs(sample))) if sample.size else ():
        means, variance = feature.mean(axis=0) - feature.mean(), feature.var() + 1e-9
        for i, (column_count, column) in enumerate(zip(COLUMN_COUNTS, _COLUMN_INDICES, strict=True)):
            explained[i] += np.square(np.bincount(column, means) * column_count / BLOCK_LENGTH).mean() / variance
    return explained


def _infer_column_count(data: memoryview, dtype: np.dtype[Any], default_count: int) -> int:
    scores = _score_column_counts(data, dtype)
    if scores.max() < 2 * scores[COLUMN_COUNTS.index(default_count)] + 0.08:
        return default_count
    # Multiples of the correct count score as high.
    column_count = COLUMN_COUNTS[int(np.argmax(scores > 0.75 * scores.max()))]
    if column_count > 5:
        raise InvalidInput(
            f"the rows seem to have {column_count} values; pass columns={column_count} if they start x, y, z, intensity"
        )
    return column_count
