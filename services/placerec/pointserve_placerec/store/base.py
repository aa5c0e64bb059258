"""The store interface, and the records that every store holds."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from pointserve.cloud import Array
from pointserve.errors import InvalidInput, NotFound, quote_truncated

FORMAT_VERSION = 1  # of a map, of each submap's record, and of an exported file
MAX_NAME_LENGTH = 200
STAGING_TIMEOUT_S = 3600  # without a write, after which a staging map counts as abandoned
MAX_TOMBSTONE_COUNT = 1000  # deletions in a map's change log, or its submap count if that is larger
_LAST_ROW = np.array([0, 0, 0, 1], "<f8").tobytes()


class MapMetadata(NamedTuple):
    key: str  # random, so that a name is never part of a key, and a recreated map is distinct from the old one
    format: int
    version: int  # of its last change
    submap_count: int


class Submap(NamedTuple):
    id: str
    record: bytes  # see `encode_pose`
    codes: bytes
    descriptors: dict[str, bytes]  # by descriptor digest


class Change(NamedTuple):
    version: int
    id: str
    record: bytes | None  # None if it was deleted
    descriptor: bytes | None


class Store(Protocol):
    """Thread-safe. Each call is atomic, and a write is durable when it returns.

    A call raises `StaleMapKey` if `key`'s map no longer exists, and `Unavailable` if the store is unreachable. A write
    that exceeds the store's capacity raises `StorageFull` and changes nothing.
    """

    def list_names(self) -> list[str]: ...

    def get_metadata(self, name: str) -> MapMetadata | None: ...

    def get_compressor(self, key: str) -> bytes: ...

    def count_descriptors(self, key: str) -> dict[str, int]:
        """Return the number of descriptors for each digest."""

    def read_submaps(self, key: str, ids: Sequence[str], digests: Sequence[str] = ()) -> list[Submap]:
        """Return the submaps that exist, in the order of `ids`, with their descriptors for `digests`."""

    def read_changes(self, key: str, after: int, limit: int, digest: str = "") -> list[Change]:
        """Return the current state of each submap that changed after the version `after`, oldest change first.

        Beyond `MAX_TOMBSTONE_COUNT`, old deletions are dropped. A reader that missed one sees a wrong submap count.
        """

    def create_staging_map(self, compressor: bytes) -> str:
        """Create an unnamed, unlisted map and return its key. Also deletes abandoned staging maps."""

    def write_submaps(self, key: str, submaps: Sequence[Submap], only_descriptors: bool = False) -> None:
        """Add or replace submaps. One whose record and codes are unchanged keeps its other descriptors.

        With `only_descriptors`, any other submap is skipped: it changed while its descriptor was computed.
        """

    def delete_submap(self, key: str, id: str) -> bool: ...

    def prune_descriptors(self, key: str, digest: str) -> None:
        """Delete the descriptors of every other digest. This adds nothing to the change log."""

    def publish_map(self, key: str, name: str, replace: bool = False) -> bool:
        """Name a staging map. Returns False if another map has `name` and `replace` is false."""

    def delete_map(self, key: str, only_staging: bool = False) -> None: ...

    def check_durability(self) -> list[str]:
        """Return warnings about the store's configuration. Raises `Unavailable` if it must not be written to."""


def iter_change_pages(store: Store, key: str, after: int, page_size: int, digest: str = "") -> Iterator[list[Change]]:
    """Yield the change log in pages. A submap that changes meanwhile moves to the end, so none is missed."""
    while changes := store.read_changes(key, after, page_size, digest):
        yield changes
        if len(changes) < page_size:  # reading until a page is empty might never end under continuous writes
            return
        after = changes[-1].version


class StaleMapKey(NotFound):
    def __init__(self, message: str = "the map was deleted or replaced during this request") -> None:
        super().__init__(message)


def check_name(name: str, subject: str = "a map") -> str:
    """Return `name` if it is valid as one segment of a URL path, so that every protocol can address it."""
    if not 0 < len(name) <= MAX_NAME_LENGTH or not name.isprintable() or "/" in name or name in (".", ".."):
        raise InvalidInput(
            f"{quote_truncated(name)} cannot name {subject}: use 1 to {MAX_NAME_LENGTH} printable characters "
            "with no '/', other than '.' and '..'"
        )
    return name


def check_format(version: int) -> None:
    if version > FORMAT_VERSION:
        raise InvalidInput(f"the map has format {version}, newer than {FORMAT_VERSION}; upgrade pointserve")


def encode_pose(pose: Array) -> bytes:
    """Return a submap's record: the format version, then the first three rows of `pose` in float64."""
    return bytes([FORMAT_VERSION]) + pose[:3].astype("<f8").tobytes()


def decode_poses(records: Sequence[bytes]) -> Array:
    check_format(max((record[0] for record in records), default=FORMAT_VERSION))
    return np.frombuffer(b"".join(record[1:] + _LAST_ROW for record in records), "<f8").reshape(-1, 4, 4)
