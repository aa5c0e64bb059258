"""The input to a reader, its size limits, and helpers for readers that call a third-party library."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import import_module
from typing import Any, BinaryIO, Protocol

from pointserve.cloud import (
    check_byte_count,
    check_point_count,
)
from pointserve.errors import InvalidInput, PointserveError, quote_truncated


class ByteRanges(Protocol):
    """A file's content: a memoryview, or an object that reads each slice from storage."""

    def __len__(self) -> int: ...

    def __getitem__(self, byte_range: slice, /) -> bytes | memoryview: ...


class LimitCheck(Protocol):
    def __call__(self, point_count: int, byte_count: int = 0, /) -> None:
        """Raise if a cloud of `point_count` points, which expands to `byte_count` bytes, must not be allocated."""


def check_default_limits(point_count: int, byte_count: int = 0) -> None:
    check_point_count(point_count)
    check_byte_count(byte_count)


@dataclass
class Source:
    """The content and options of a file being read, with its running totals for the size limits."""

    data: memoryview
    filename: str
    columns: int | None
    topic: str | None
    limit_check: LimitCheck
    point_count: int = 0
    expanded_bytes: int = 0

    def check_limits(self, point_count: int, byte_count: int = 0) -> None:
        """Check the limits before allocating points. `byte_count` is their decoded size, unless they are viewed in
        place.
        """
        self.point_count = point_count
        self.count_bytes(byte_count)

    def count_bytes(self, byte_count: int) -> None:
        """Add `byte_count` further decoded bytes to the total, and check the limits."""
        self.expanded_bytes += byte_count
        self.limit_check(self.point_count, self.expanded_bytes)


@contextmanager
def wrap_library_errors(format_name: str) -> Iterator[None]:
    """Convert any exception to `InvalidInput`, around code that trusts a file's structure."""
    try:
        yield
    except PointserveError:
        raise
    except Exception as error:
        reason = str(error).strip().partition("\n")[0] or type(error).__name__
        raise InvalidInput(f"the {format_name} file is truncated or damaged: {quote_truncated(reason)}") from None


def import_extra(module_name: str, extra: str, feature: str) -> Any:
    """Import an optional dependency, or raise an error that names the `extra` that installs it."""
    try:
        return import_module(module_name)
    except ModuleNotFoundError:
        raise InvalidInput(
            f"reading {feature} needs the {extra} extra; in a clone, run: pip install '.[{extra}]'"
        ) from None


def to_file_object(data: memoryview) -> BinaryIO:
    """Wrap `data` in a file object, without a copy if it views an entire `bytes` object."""
    return io.BytesIO(data.obj if isinstance(data.obj, bytes) and len(data.obj) == len(data) else data)
