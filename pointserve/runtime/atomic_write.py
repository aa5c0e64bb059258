"""Atomic file writes: a failed or killed process leaves neither a partial file nor a temporary one."""

import errno
import os
import re
import stat
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import lru_cache
from pathlib import Path
from typing import BinaryIO

if sys.platform != "win32":
    import fcntl

_TEMPORARY_NAME = re.compile(r"\.[0-9a-f]{16}\.part")
_DESCRIPTOR_DIRECTORY = Path("/proc/self/fd")


def write_atomically(path: Path, content: bytes) -> None:
    """Write one of pointserve's own files. On failure, an existing file is left unchanged."""
    with _open_atomic(path) as file:
        file.write(content)


def check_output_path(path: Path, follow_symlinks: bool = True) -> None:
    """Raise `PermissionError` if `path` is read-only, or is a symbolic link and `follow_symlinks` is false."""
    if not follow_symlinks and path.is_symlink():
        raise PermissionError(errno.EACCES, "is a symbolic link; delete it, or choose another output", str(path))
    # A rename needs no permission on the file, and root passes `os.access` whatever the mode.
    if path.exists() and not (path.stat().st_mode & 0o222 and os.access(path, os.W_OK)):
        raise PermissionError(errno.EACCES, "is read-only; make it writable, or choose another output", str(path))


@contextmanager
def open_output(path: str | os.PathLike[str], follow_symlinks: bool = True, fsync: bool = False) -> Iterator[BinaryIO]:
    """Open a user's output file, which is replaced only if the block succeeds and keeps its mode and owner."""
    check_output_path(path := Path(path), follow_symlinks)
    if path.exists() and not path.is_file():  # a rename would replace the pipe or device
        with path.open("wb") as stream:
            yield stream
        return
    target = Path(os.path.realpath(path)) if path.is_symlink() else path
    with _open_atomic(target, target.stat() if target.exists() else None) as file:
        yield file
        if fsync:
            file.flush()
            os.fsync(file.fileno())


@contextmanager
def _open_atomic(path: Path, old_status: os.stat_result | None = None) -> Iterator[BinaryIO]:
    path.parent.mkdir(parents=True, exist_ok=True)
    _remove_stale_files(path.parent.absolute())
    temporary_path = path.with_name(f".{os.urandom(8).hex()}.part")
    mode = 0o600 if old_status else 0o666
    try:
        with ExitStack() as stack:
            unnamed_descriptor = _create_unnamed_file(path.parent, mode)
            descriptor = _create_named_file(temporary_path, mode) if unnamed_descriptor is None else unnamed_descriptor
            with os.fdopen(descriptor, "wb") as file:
                if sys.platform != "win32":  # the duplicate holds the lock until after the rename
                    stack.callback(os.close, descriptor := os.dup(descriptor))
                    if old_status:
                        _copy_permissions(descriptor, old_status)
                yield file
            if unnamed_descriptor is not None:
                # `src_dir_fd` is unused for an absolute path, but selects linkat(), which follows the link in /proc.
                os.link(_DESCRIPTOR_DIRECTORY / str(descriptor), temporary_path, src_dir_fd=descriptor)
            temporary_path.replace(path)
    except BaseException as error:
        with suppress(OSError):
            temporary_path.unlink()
        if isinstance(error, OSError) and error.errno:
            raise OSError(error.errno, error.strerror, str(path)) from None  # never name `temporary_path`
        raise


def _create_unnamed_file(directory: Path, mode: int) -> int | None:
    """Return a locked `O_TMPFILE` descriptor, or None if the system or the file system has no such files."""
    if hasattr(os, "O_TMPFILE") and _DESCRIPTOR_DIRECTORY.is_dir():
        with suppress(OSError):
            descriptor = os.open(directory, os.O_TMPFILE | os.O_RDWR, mode)
            _lock_file(descriptor)
            return descriptor
    return None


def _create_named_file(path: Path, mode: int) -> int:
    """Return a locked descriptor. Another process may remove the file as stale before it is locked, so this retries."""
    while True:
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL | getattr(os, "O_BINARY", 0), mode)
        _lock_file(descriptor)
        if path.exists():
            return descriptor
        os.close(descriptor)


def _lock_file(descriptor: int) -> None:
    if sys.platform != "win32":
        with suppress(OSError):  # on a file system with no locks, `_remove_stale_files` removes nothing
            fcntl.flock(descriptor, fcntl.LOCK_EX)


def _copy_permissions(descriptor: int, status: os.stat_result) -> None:
    for user_id, group_id in ((-1, status.st_gid), (status.st_uid, -1)):
        with suppress(OSError):
            os.fchown(descriptor, user_id, group_id)
    with suppress(OSError):  # FAT has no modes
        os.fchmod(descriptor, stat.S_IMODE(status.st_mode) & 0o777)


@lru_cache(1024)
def _remove_stale_files(directory: Path) -> None:
    """Remove the temporary files that no process has locked. Cached, so that a batch lists `directory` only once."""
    for path in directory.glob(".*.part"):
        if _TEMPORARY_NAME.fullmatch(path.name) and path.is_file() and not path.is_symlink():
            with suppress(OSError), ExitStack() as stack:
                if sys.platform != "win32":  # Windows refuses to remove an open file
                    fcntl.flock(stack.enter_context(path.open("r+b")), fcntl.LOCK_EX | fcntl.LOCK_NB)
                path.unlink()
