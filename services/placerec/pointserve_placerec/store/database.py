"""Transactions on an SQLite file, from any thread or process, on a disk that may be full."""

import atexit
import fcntl
import os
import shutil
import sqlite3
import sys
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from functools import cache
from pathlib import Path

from pointserve.errors import StorageFull, Unavailable

# Inserts leave this much free, or a quarter of a smaller disk, since a delete needs space in the write-ahead log.
RESERVED_BYTES = 32 << 20
# With less free space, SQLite's "disk I/O error" means that it could not create its shared-memory file.
MIN_FREE_BYTES = 64 << 10
CHECKPOINT_TIMEOUT_S = 10  # for readers in other processes
CONNECTION_PRAGMAS = (
    "PRAGMA foreign_keys = ON; PRAGMA synchronous = FULL; PRAGMA fullfsync = ON; PRAGMA journal_size_limit = 16000000"
)


class Database:
    def __init__(self, path: Path, schema: str) -> None:
        self.path, self._schema, self._local, self._has_tables = path, schema, threading.local(), False

    def checkpoint_wal(self) -> None:
        """Move every committed write into the main file, and truncate the write-ahead log."""
        with (
            self._translate_errors(),
            self._lock_directory(),
            closing(sqlite3.connect(self.path, timeout=CHECKPOINT_TIMEOUT_S)) as db,
        ):
            db.executescript(CONNECTION_PRAGMAS)
            is_blocked, log_page_count, copied_page_count = db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()
            if is_blocked and not 0 <= log_page_count == copied_page_count:
                raise Unavailable("another process holds a transaction on it")

    @contextmanager
    def begin_read(self) -> Iterator[sqlite3.Connection]:
        with self._translate_errors():
            try:
                db = self._get_connection()
            except sqlite3.OperationalError:
                if not self._is_full():
                    raise
                # An exclusive connection needs no shared-memory file.
                with self._lock_directory(), closing(sqlite3.connect(self.path, isolation_level=None)) as db:
                    db.execute("PRAGMA locking_mode = EXCLUSIVE")
                    yield db
                return
            with db:
                db.execute("BEGIN")
                yield db

    @contextmanager
    def begin_write(self, added_bytes: int = 0) -> Iterator[sqlite3.Connection]:
        with self._translate_errors():
            db = self._get_connection()
            with self._lock_directory(), db:
                disk = shutil.disk_usage(self.path.parent)
                # The data is written twice: to the write-ahead log, and then to the main file.
                if added_bytes and disk.free - 2 * added_bytes < min(RESERVED_BYTES, disk.total // 4):
                    raise self._make_full_error()
                db.execute("BEGIN IMMEDIATE")
                yield db

    @contextmanager
    def _lock_directory(self) -> Iterator[None]:
        """SQLite lets a checkpoint overlap another connection's write, which before 3.51.3 can corrupt the file."""
        directory_fd = os.open(self.path.parent, os.O_RDONLY)
        try:
            fcntl.flock(directory_fd, fcntl.LOCK_EX)
            yield
        finally:
            os.close(directory_fd)

    def _get_connection(self) -> sqlite3.Connection:
        if not hasattr(self._local, "db"):
            self.path.parent.mkdir(parents=True, exist_ok=True)
            db = sqlite3.connect(self.path, timeout=60, isolation_level=None)
            try:
                with self._lock_directory():
                    db.executescript(CONNECTION_PRAGMAS if self._has_tables else self._schema + CONNECTION_PRAGMAS)
            except BaseException:
                db.close()
                raise
            self._local.db, self._has_tables = db, True
            _register_exit_checkpoint(self.path.absolute())
        connection: sqlite3.Connection = self._local.db
        return connection

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.DatabaseError, OSError) as error:
            if "disk is full" in str(error) or self._is_full():
                raise self._make_full_error() from None
            reason = error.strerror if isinstance(error, OSError) else error
            raise Unavailable(f"the map store, {self.path.name} under --data, cannot be used: {reason}") from None

    def _is_full(self) -> bool:
        with suppress(OSError):
            return shutil.disk_usage(self.path.parent).free < MIN_FREE_BYTES
        return False

    def _make_full_error(self) -> StorageFull:
        return StorageFull(f"the disk that holds {self.path.name}, under --data, is full; delete a map or other files")


@cache
def _register_exit_checkpoint(path: Path) -> None:
    """SQLite checkpoints when its last connection closes, but thread-local connections are not closed at exit."""
    atexit.register(_checkpoint_at_exit, path)


def _checkpoint_at_exit(path: Path) -> None:
    try:
        if path.exists():
            Database(path, "").checkpoint_wal()
    except (StorageFull, Unavailable) as error:
        print(f"warning: {path} is incomplete without {path.name}-wal: {error}", file=sys.stderr)
