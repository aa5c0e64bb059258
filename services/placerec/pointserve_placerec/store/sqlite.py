"""Maps in one SQLite file, which the processes of one machine may share."""

import secrets
import sqlite3
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from pointserve.errors import StorageFull
from pointserve_placerec.store.base import (
    FORMAT_VERSION,
    MAX_TOMBSTONE_COUNT,
    STAGING_TIMEOUT_S,
    Change,
    MapMetadata,
    StaleMapKey,
    Submap,
)
from pointserve_placerec.store.database import Database

PURGE_BATCH_SIZE = 128  # submaps per transaction, which needs disk space for every page that it modifies

# A deleted submap keeps its row, with no record, so that the table is also the change log.
SCHEMA = """
PRAGMA auto_vacuum = FULL;
PRAGMA journal_mode = WAL;
CREATE TABLE IF NOT EXISTS maps (
    number INTEGER PRIMARY KEY, key TEXT UNIQUE, name TEXT UNIQUE,
    format INTEGER, version INTEGER, submaps INTEGER, written REAL
);
CREATE TABLE IF NOT EXISTS compressors (map INTEGER PRIMARY KEY REFERENCES maps ON DELETE CASCADE, compressor BLOB);
CREATE TABLE IF NOT EXISTS submaps (
    map INTEGER REFERENCES maps ON DELETE CASCADE, id TEXT, version INTEGER, record BLOB, codes BLOB,
    PRIMARY KEY (map, id), UNIQUE (map, version)
);
CREATE TABLE IF NOT EXISTS descriptors (
    map INTEGER REFERENCES maps ON DELETE CASCADE, id TEXT, digest TEXT, descriptor BLOB, PRIMARY KEY (map, id, digest)
);
"""
SELECT_CHANGES = """
SELECT version, s.id, record, descriptor FROM submaps s
LEFT JOIN descriptors d ON d.map = s.map AND d.id = s.id AND digest = ?
WHERE s.map = ? AND version > ? ORDER BY version LIMIT ?
"""
SELECT_COUNTS = "SELECT (SELECT count(*) FROM submaps WHERE map = number), submaps FROM maps WHERE number = ?"
MARK_DELETED = "UPDATE maps SET key = NULL, name = NULL, written = 0 WHERE"


class SqliteStore:
    def __init__(self, path: Path) -> None:
        self._database = Database(path, SCHEMA)

    def list_names(self) -> list[str]:
        with self._database.begin_read() as db:
            return sorted(name for (name,) in db.execute("SELECT name FROM maps WHERE name NOT NULL"))

    def get_metadata(self, name: str) -> MapMetadata | None:
        with self._database.begin_read() as db:
            row = db.execute("SELECT key, format, version, submaps FROM maps WHERE name = ?", [name]).fetchone()
            return MapMetadata(*row) if row else None

    def get_compressor(self, key: str) -> bytes:
        with self._database.begin_read() as db:
            return bytes(
                db.execute("SELECT compressor FROM compressors WHERE map = ?", [_get_map_number(db, key)]).fetchone()[0]
            )

    def count_descriptors(self, key: str) -> dict[str, int]:
        with self._database.begin_read() as db:
            return dict(
                db.execute(
                    "SELECT digest, count(*) FROM descriptors WHERE map = ? GROUP BY 1", [_get_map_number(db, key)]
                )
            )

    def read_submaps(self, key: str, ids: Sequence[str], digests: Sequence[str] = ()) -> list[Submap]:
        with self._database.begin_read() as db:
            number = _get_map_number(db, key)
            rows = [
                (id, _read_submap(db, number, id), _read_descriptors(db, number, id) if digests else {}) for id in ids
            ]
        return [
            Submap(id, *stored, {digest: descriptors[digest] for digest in digests if digest in descriptors})
            for id, stored, descriptors in rows
            if stored
        ]

    def read_changes(self, key: str, after: int, limit: int, digest: str = "") -> list[Change]:
        with self._database.begin_read() as db:
            return [
                Change(*row) for row in db.execute(SELECT_CHANGES, [digest, _get_map_number(db, key), after, limit])
            ]

    def create_staging_map(self, compressor: bytes) -> str:
        key, now = secrets.token_hex(8), time.time()
        self._delete_maps("name IS NULL AND written < ?", now - STAGING_TIMEOUT_S)
        with self._database.begin_write(added_bytes=len(compressor)) as db:
            number = db.execute(
                "INSERT INTO maps VALUES (NULL, ?, NULL, ?, 0, 0, ?)", [key, FORMAT_VERSION, now]
            ).lastrowid
            db.execute("INSERT INTO compressors VALUES (?, ?)", [number, compressor])
        return key

    def write_submaps(self, key: str, submaps: Sequence[Submap], only_descriptors: bool = False) -> None:
        with self._database.begin_write(added_bytes=sum(len(submap.codes) for submap in submaps)) as db:
            number = _get_map_number(db, key)
            for id, record, codes, descriptors in submaps:
                stored = _read_submap(db, number, id)
                if stored == (record, codes):
                    if descriptors.items() <= _read_descriptors(db, number, id).items():
                        continue
                elif only_descriptors:
                    continue
                elif stored:
                    db.execute("DELETE FROM descriptors WHERE map = ? AND id = ?", [number, id])
                rows = [(number, id, *pair) for pair in descriptors.items()]
                db.executemany("REPLACE INTO descriptors VALUES (?, ?, ?, ?)", rows)
                _record_change(db, number, id, record, codes, count_delta=0 if stored else 1)

    def delete_submap(self, key: str, id: str) -> bool:
        with self._database.begin_write() as db:
            if not _read_submap(db, number := _get_map_number(db, key), id):
                return False
            db.execute("DELETE FROM descriptors WHERE map = ? AND id = ?", [number, id])
            row_count, submap_count = db.execute(SELECT_COUNTS, [number]).fetchone()
            if row_count - submap_count >= max(submap_count - 1, MAX_TOMBSTONE_COUNT):
                db.execute("DELETE FROM submaps WHERE map = ? AND record IS NULL", [number])
            _record_change(db, number, id, None, None, count_delta=-1)
            return True

    def prune_descriptors(self, key: str, digest: str) -> None:
        with self._database.begin_write() as db:
            db.execute("DELETE FROM descriptors WHERE map = ? AND digest != ?", [_get_map_number(db, key), digest])

    def publish_map(self, key: str, name: str, replace: bool = False) -> bool:
        with self._database.begin_write() as db:
            number = _get_map_number(db, key)
            if replace:
                db.execute(f"{MARK_DELETED} name = ? AND number != ?", [name, number])
            renamed_count = db.execute("UPDATE OR IGNORE maps SET name = ? WHERE number = ?", [name, number]).rowcount
        self._delete_maps()
        return bool(renamed_count)

    def delete_map(self, key: str, only_staging: bool = False) -> None:
        self._delete_maps("key = ? AND (name IS NULL OR NOT ?)", key, only_staging)

    def check_durability(self) -> list[str]:
        return []

    def _delete_maps(self, condition: str = "0", *values: object) -> None:
        """Mark the maps that match `condition` as deleted, atomically, then purge all marked maps in batches."""
        with self._database.begin_write() as db:
            db.execute(f"{MARK_DELETED} {condition}", values)
        with suppress(StorageFull):  # the maps are already invisible, and the next call resumes the purge
            while self._purge_batch():
                pass

    def _purge_batch(self) -> bool:
        with self._database.begin_write() as db:
            if not (deleted_map := db.execute("SELECT number FROM maps WHERE key IS NULL").fetchone()):
                return False
            rows = db.execute(
                "SELECT map, id FROM submaps WHERE map = ? LIMIT ?", [*deleted_map, PURGE_BATCH_SIZE]
            ).fetchall()
            for table in ("descriptors", "submaps"):
                db.executemany(f"DELETE FROM {table} WHERE map = ? AND id = ?", rows)
            if not rows:
                db.execute("DELETE FROM maps WHERE number = ?", deleted_map)
            return True


def _get_map_number(db: sqlite3.Connection, key: str) -> int:
    if not (row := db.execute("SELECT number FROM maps WHERE key = ?", [key]).fetchone()):
        raise StaleMapKey
    return int(row[0])


def _read_submap(db: sqlite3.Connection, number: int, id: str) -> tuple[bytes, bytes] | None:
    row = db.execute("SELECT record, codes FROM submaps WHERE map = ? AND id = ?", [number, id]).fetchone()
    return row if row and row[0] else None


def _read_descriptors(db: sqlite3.Connection, number: int, id: str) -> dict[str, bytes]:
    return dict(db.execute("SELECT digest, descriptor FROM descriptors WHERE map = ? AND id = ?", [number, id]))


def _record_change(
    db: sqlite3.Connection, number: int, id: str, record: bytes | None, codes: bytes | None, count_delta: int
) -> None:
    db.execute(
        "UPDATE maps SET version = version + 1, submaps = submaps + ?, written = ? WHERE number = ?",
        [count_delta, time.time(), number],
    )
    db.execute(
        "REPLACE INTO submaps SELECT number, ?, version, ?, ? FROM maps WHERE number = ?", [id, record, codes, number]
    )
