"""Divides the inputs among `--shard I/N` runs, which need not communicate."""

import heapq
from typing import NamedTuple

import numpy as np

from pointserve.errors import InvalidInput, quote_truncated


class Shard(NamedTuple):
    number: int = 0  # from 0
    total: int = 1

    @classmethod
    def from_text(cls, text: str) -> "Shard":
        number, _, total = text.partition("/")
        if not (number.isdecimal() and total.isdecimal() and len(text) < 12 and int(number) < int(total)):
            raise InvalidInput(
                f"--shard {quote_truncated(text)} is not valid; expected I/N with I from 0 to N - 1, such as 0/4"
            )
        return cls(int(number), int(total))


def assign_files(sizes: list[int], is_divisible: list[bool], shard: Shard) -> dict[int, Shard]:
    """Return the indices of the files of `shard`, each with the shard's part of that file's tiles.

    Each shard gets consecutive whole files of a similar total size. With fewer files than shards, each file gets a
    shard, and the remaining shards share the divisible files.
    """
    if len(sizes) >= shard.total:
        ends, boundaries = np.cumsum(sizes, dtype=float), [0]
        midpoints = ends - np.array(sizes) / 2
        for number in range(1, shard.total):
            boundary = int(np.searchsorted(midpoints, ends[-1] * number / shard.total))
            boundaries.append(min(max(boundary, boundaries[-1] + 1), len(sizes) - (shard.total - number)))
        boundaries.append(len(sizes))
        return dict.fromkeys(range(boundaries[shard.number], boundaries[shard.number + 1]), Shard())
    part_counts = [1] * len(sizes)
    queue = sorted((-float(size), index) for index, size in enumerate(sizes) if is_divisible[index])
    for _ in range(shard.total - len(sizes) if queue else 0):
        index = queue[0][1]
        part_counts[index] += 1
        heapq.heapreplace(queue, (-sizes[index] / part_counts[index], index))
    parts = [(index, Shard(number, count)) for index, count in enumerate(part_counts) for number in range(count)]
    return dict(parts[shard.number : shard.number + 1])
