"""Maps in process memory, for warm-up, evaluation and benchmarks. Nothing is durable."""

import secrets
import threading
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import islice

from pointserve_placerec.store.base import (
    FORMAT_VERSION,
    MAX_TOMBSTONE_COUNT,
    STAGING_TIMEOUT_S,
    Change,
    MapMetadata,
    StaleMapKey,
    Submap,
)


@dataclass
class _StoredMap:
    compressor: bytes
    version: int = 0
    last_write_s: float = field(default_factory=time.monotonic)
    submaps: dict[str, Submap] = field(default_factory=dict)
    change_log: dict[str, int] = field(default_factory=dict)  # each id's last version, oldest first

    def record_change(self, id: str) -> None:
        self.version, self.last_write_s = self.version + 1, time.monotonic()
        self.change_log.pop(id, None)
        self.change_log[id] = self.version


class InMemoryStore:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._maps: dict[str, _StoredMap] = {}  # by key
        self._keys: dict[str, str] = {}  # by name

    def list_names(self) -> list[str]:
        with self._lock:
            return sorted(self._keys)

    def get_metadata(self, name: str) -> MapMetadata | None:
        with self._lock:
            if (key := self._keys.get(name)) is None:
                return None
            return MapMetadata(key, FORMAT_VERSION, self._maps[key].version, len(self._maps[key].submaps))

    def get_compressor(self, key: str) -> bytes:
        with self._lock:
            return self._get_map(key).compressor

    def count_descriptors(self, key: str) -> dict[str, int]:
        with self._lock:
            submaps = self._get_map(key).submaps.values()
            return dict(Counter(digest for submap in submaps for digest in submap.descriptors))

    def read_submaps(self, key: str, ids: Sequence[str], digests: Sequence[str] = ()) -> list[Submap]:
        with self._lock:
            submaps = self._get_map(key).submaps
            return [_select_descriptors(submaps[id], digests) for id in ids if id in submaps]

    def read_changes(self, key: str, after: int, limit: int, digest: str = "") -> list[Change]:
        with self._lock:
            map = self._get_map(key)
            entries = ((version, id) for id, version in map.change_log.items() if version > after)
            return [
                Change(version, id, submap.record, submap.descriptors.get(digest))
                if (submap := map.submaps.get(id))
                else Change(version, id, None, None)
                for version, id in islice(entries, limit)
            ]

    def create_staging_map(self, compressor: bytes) -> str:
        with self._lock:
            for staging_key in self._maps.keys() - self._keys.values():
                if self._maps[staging_key].last_write_s < time.monotonic() - STAGING_TIMEOUT_S:
                    del self._maps[staging_key]
            key = secrets.token_hex(8)
            self._maps[key] = _StoredMap(compressor)
            return key

    def write_submaps(self, key: str, submaps: Sequence[Submap], only_descriptors: bool = False) -> None:
        with self._lock:
            map = self._get_map(key)
            for id, record, codes, descriptors in submaps:
                stored = map.submaps.get(id)
                if stored and (stored.record, stored.codes) == (record, codes):
                    if descriptors.items() <= stored.descriptors.items():
                        continue
                    descriptors = stored.descriptors | descriptors
                elif only_descriptors:
                    continue
                map.submaps[id] = Submap(id, record, codes, dict(descriptors))
                map.record_change(id)

    def delete_submap(self, key: str, id: str) -> bool:
        with self._lock:
            map = self._get_map(key)
            if map.submaps.pop(id, None) is None:
                return False
            if len(map.change_log) - len(map.submaps) > max(len(map.submaps), MAX_TOMBSTONE_COUNT):
                map.change_log = {other: version for other, version in map.change_log.items() if other in map.submaps}
            map.record_change(id)
            return True

    def prune_descriptors(self, key: str, digest: str) -> None:
        with self._lock:
            map = self._get_map(key)
            map.submaps = {id: _select_descriptors(submap, [digest]) for id, submap in map.submaps.items()}

    def publish_map(self, key: str, name: str, replace: bool = False) -> bool:
        with self._lock:
            self._get_map(key)
            if (existing_key := self._keys.get(name, key)) != key:
                if not replace:
                    return False
                del self._maps[existing_key]
            self._keys[name] = key
            return True

    def delete_map(self, key: str, only_staging: bool = False) -> None:
        with self._lock:
            if not only_staging or key not in self._keys.values():
                self._maps.pop(key, None)
                self._keys = {name: other for name, other in self._keys.items() if other != key}

    def check_durability(self) -> list[str]:
        return []

    def _get_map(self, key: str) -> _StoredMap:
        if key not in self._maps:
            raise StaleMapKey
        return self._maps[key]


def _select_descriptors(submap: Submap, digests: Sequence[str]) -> Submap:
    return submap._replace(descriptors={key: submap.descriptors[key] for key in digests if key in submap.descriptors})
