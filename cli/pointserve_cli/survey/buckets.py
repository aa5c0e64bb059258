"""An external bucket sort of fixed-size records."""

from collections import Counter
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

import numpy as np

from pointserve.cloud import Array
from pointserve.geometry.voxel_grid import group_by_key, group_indices
from pointserve_cli.batch.storage import remove_tree

READ_BATCH_SIZE = 1 << 17  # records


class Buckets:
    """One append-only file per integer key, in a new directory under `scratch_directory`."""

    def __init__(self, scratch_directory: Path, dtype: np.dtype[Any]) -> None:
        self._directory, self.dtype = Path(mkdtemp(dir=scratch_directory)), dtype
        self.counts = Counter[int]()

    def append_records(self, keys: Array, records: Array) -> None:
        """Append `records[i]` to the bucket `keys[i]`, in order."""
        for key, positions in _iter_groups(keys):
            selected = records[positions] if isinstance(positions, slice) else records.take(positions)
            path = self._directory / str(key)
            try:
                with path.open("ab") as file:
                    file.write(selected.view(np.uint8).data)
            except OSError as error:
                raise OSError(error.errno, error.strerror, str(self._directory)) from None
            self.counts[key] += len(selected)

    def count_records(self, *keys: int) -> int:
        return sum(self.counts[key] for key in keys)

    def iter_records(self, *keys: int) -> Iterator[Array]:
        for key in keys:
            for start in range(0, self.counts[key], READ_BATCH_SIZE):
                offset = start * self.dtype.itemsize
                yield np.fromfile(self._directory / str(key), self.dtype, READ_BATCH_SIZE, offset=offset)

    def __enter__(self) -> "Buckets":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        remove_tree(self._directory)


def _iter_groups(keys: Array) -> Iterator[tuple[int, Array | slice]]:
    """Yield each distinct key with its positions in `keys`. Sorted keys give slices, which need no copy."""
    if not len(keys):
        return
    if (keys[1:] >= keys[:-1]).all():
        starts = [0, *(np.flatnonzero(keys[1:] != keys[:-1]) + 1).tolist(), len(keys)]
        yield from ((int(keys[start]), slice(start, stop)) for start, stop in pairwise(starts))
        return
    groups = group_by_key(keys.astype(np.int64))
    order, group_starts = group_indices(groups.inverse_indices, len(groups))
    yield from zip(groups.keys.tolist(), np.split(order, group_starts[1:-1]), strict=True)
