"""Reads and writes a location, which is a local path or an S3 URL."""

import errno
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from pointserve.errors import InvalidInput, NotFound, Unavailable, quote_truncated
from pointserve.formats.readers import bags
from pointserve.runtime.atomic_write import open_output
from pointserve_cli.batch.s3 import SCHEME, S3Path
from pointserve_cli.console import format_error

if sys.platform != "win32":
    import fcntl

Location = Path | S3Path
COPY_BLOCK_BYTES = 16 << 20


def parse_location(text: str) -> Location:
    if text.lower().startswith(SCHEME):
        return S3Path.from_url(text)
    if re.match(r"[a-zA-Z][a-zA-Z0-9]+://", text):
        raise InvalidInput(f"{quote_truncated(text)} is a URL, and only s3:// is supported")
    return Path(text)


def list_bag_files(location: Location) -> list[Path]:
    return list(bags.list_bag_files(location)) if isinstance(location, Path) else []


def get_size(location: Location) -> int:
    if isinstance(location, S3Path):
        return (location.listed_status or location.get_status()).size
    return sum(path.stat().st_size for path in list_bag_files(location) or [location])


def get_cache_directory() -> Path:
    # Unlike `Path.expanduser`, this does not raise for a user with no home directory.
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "pointserve")  # noqa: PTH111


class RangeReader:
    """Reads slices of one version of a file, and holds no descriptor between reads."""

    def __init__(self, location: Location) -> None:
        self._location = location
        if isinstance(location, S3Path):
            self._size, self._etag = location.listed_status or location.get_status()
        else:
            self._size, self._mtime_ns = (status := location.stat()).st_size, status.st_mtime_ns

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, byte_range: slice, /) -> bytes:
        start, stop, _ = byte_range.indices(self._size)
        if start >= stop:
            return b""
        if isinstance(self._location, S3Path):
            return self._location.read_range(start, stop, self._etag)
        try:
            with self._location.open("rb") as file:
                file.seek(start)
                content, status = file.read(stop - start), os.fstat(file.fileno())
        except OSError as error:  # the readers would report any other exception type as a damaged file
            error_types = {errno.ENOENT: NotFound, errno.EACCES: InvalidInput}
            raise error_types.get(error.errno or 0, Unavailable)(format_error(error)) from None
        if (status.st_size, status.st_mtime_ns) != (self._size, self._mtime_ns):
            raise Unavailable(f"{self._location} changed while it was being read; run the command again")
        return content

    def iter_blocks(self, block_bytes: int = COPY_BLOCK_BYTES) -> Iterator[bytes]:
        return (self[start : start + block_bytes] for start in range(0, self._size, block_bytes))


@contextmanager
def open_destination(location: Location, follow_symlinks: bool, checksum: str | None = None) -> Iterator[BinaryIO]:
    """Open a seekable file that replaces `location` only if the block succeeds. S3 stores `checksum` as metadata."""
    if isinstance(location, Path):
        with open_output(location, follow_symlinks) as file:
            yield file
        return
    with open_scratch_directory() as directory, (directory / "upload").open("w+b") as staged_file:
        yield staged_file
        location.upload_file(staged_file, checksum)


@contextmanager
def open_local_copy(location: S3Path) -> Iterator[Path]:
    with open_scratch_directory() as directory:
        path = directory / "input" / location.name
        with open_output(path) as file:
            file.writelines(RangeReader(location).iter_blocks())
        yield path


def list_file_sizes(directory: Location) -> dict[str, int]:
    """Return the size of each file in `directory`, by name. Another process may be removing them."""
    if isinstance(directory, S3Path):
        return {item.name: get_size(item) for item in directory.iter_objects()}
    sizes = {}
    with suppress(FileNotFoundError):
        sizes = {path.name: path.stat().st_size for path in directory.iterdir()}
    return sizes


def remove_tree(directory: Location) -> None:
    if isinstance(directory, Path):
        shutil.rmtree(directory, ignore_errors=True)
        return
    for item in list(directory.iter_objects()):
        with suppress(NotFound):
            item.unlink()


@contextmanager
def open_scratch_directory() -> Iterator[Path]:
    """Yield a temporary directory in the cache, since /tmp may be in memory. Remove any that a killed process left."""
    root = get_cache_directory() / "scratch"
    root.mkdir(0o700, parents=True, exist_ok=True)
    with ExitStack() as stack:
        if sys.platform == "win32":
            directory = Path(tempfile.mkdtemp(dir=root))
        else:
            with (root / "lock").open("ab") as root_lock:  # held until the new directory is locked
                fcntl.flock(root_lock, fcntl.LOCK_EX)
                for lock_path in root.glob("*/lock"):
                    with suppress(OSError), lock_path.open("r+b") as lock_file:
                        fcntl.flock(lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                        remove_tree(lock_path.parent)
                directory = Path(tempfile.mkdtemp(dir=root))
                fcntl.flock(stack.enter_context((directory / "lock").open("wb")), fcntl.LOCK_EX)
        stack.callback(remove_tree, directory)
        yield directory
