"""An in-memory index of one model's descriptors of one map, synchronized from the store's change log."""

import asyncio
import threading
import time
from contextlib import suppress

from pointserve.errors import InvalidInput
from pointserve_placerec.store.base import Change, MapMetadata, Store, Submap, decode_poses, iter_change_pages

PAGE_CHANGE_COUNT = 1000


class IndexReplica:
    def __init__(self, digest: str) -> None:
        from pointserve_placerec.search.index import DescriptorIndex

        self.digest, self.index, self.version = digest, DescriptorIndex(), 0
        self.missing_descriptor_ids: set[str] = set()
        self.reindex_lock = asyncio.Lock()
        self.last_used_s = time.monotonic()
        self._sync_lock = threading.Lock()
        self._last_id: str | None = None  # of the change at `version`
        self._is_ahead_of_store = False

    def is_current(self, metadata: MapMetadata) -> bool:
        submap_count = len(self.index) + len(self.missing_descriptor_ids)
        return not self._is_ahead_of_store and (self.version, submap_count) == (metadata.version, metadata.submap_count)

    def sync(self, store: Store, name: str, key: str) -> bool:
        """Apply new changes. Returns False if the replica has diverged, as after a failover or a restored backup."""
        with self._sync_lock:
            # A store that has lost any changes has lost the last one applied, so that one is read again.
            expected_id = self._last_id
            for changes in iter_change_pages(store, key, self.version - 1, PAGE_CHANGE_COUNT, self.digest):
                expected_id = None if any(change.id == expected_id for change in changes) else expected_id
                self._apply_changes(changes)
            self._is_ahead_of_store = self._is_ahead_of_store or expected_id is not None
            metadata = store.get_metadata(name)
            if metadata is None or metadata.key != key or metadata.version > self.version:
                return not self._is_ahead_of_store
            return self.is_current(metadata)

    def add_unpersisted(self, submaps: list[Submap]) -> None:
        """Index descriptors that could not be written to the store."""
        with self._sync_lock:
            for id, record, _, descriptors in submaps:
                if id in self.missing_descriptor_ids:
                    self.index.put_submap(id, decode_poses([record])[0], descriptors[self.digest])
                    self.missing_descriptor_ids.discard(id)

    def _apply_changes(self, changes: list[Change]) -> None:
        poses = iter(decode_poses([change.record for change in changes if change.record]))
        for _, id, record, descriptor in changes:
            pose = next(poses) if record else None
            if pose is not None and descriptor:
                with suppress(InvalidInput):  # a corrupt descriptor is recomputed, like a missing one
                    self.index.put_submap(id, pose, descriptor)
                    self.missing_descriptor_ids.discard(id)
                    continue
            self.index.delete_submap(id)
            (self.missing_descriptor_ids.add if record else self.missing_descriptor_ids.discard)(id)
        self.version, self._last_id = changes[-1].version, changes[-1].id
