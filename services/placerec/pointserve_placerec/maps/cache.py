"""Asynchronous access to a store, with a per-process cache of each map's compressor and index replicas."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, replace
from functools import wraps
from typing import Any

from pointserve.errors import NotFound, StorageFull, Unavailable, quote_truncated
from pointserve_placerec.maps.index_replica import IndexReplica
from pointserve_placerec.store.base import MapMetadata, StaleMapKey, Store, check_format, check_name

REPLICA_IDLE_TIMEOUT_S = 3600  # an idle replica is evicted when its map is next queried with another model


def retry_on_stale_key[**P, T](operation: Callable[P, Awaitable[T]]) -> Callable[P, Coroutine[Any, Any, T]]:
    """Retry an operation that opens a map by name, if an import replaces the map while the operation runs.

    If the map was deleted instead, the next attempt reports that there is no such map.
    """

    @wraps(operation)
    async def run_operation(*arguments: P.args, **keywords: P.kwargs) -> T:
        while True:
            with suppress(StaleMapKey):
                return await operation(*arguments, **keywords)

    return run_operation


@dataclass(frozen=True)
class CachedMap:
    name: str
    metadata: MapMetadata
    compressor: bytes
    replicas: dict[str, IndexReplica]  # by descriptor digest


class MapCache:
    def __init__(self, store: Store) -> None:
        self.store = store
        self._maps: dict[str, CachedMap] = {}
        self._executor = ThreadPoolExecutor(32, "store")  # dedicated, so that an unresponsive Redis blocks nothing else

    async def run_store_call[T](self, function: Callable[..., T], *arguments: Any) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._executor, function, *arguments)

    @retry_on_stale_key
    async def find_map(self, name: str) -> CachedMap | None:
        """Return the map with its current metadata, which is read from the store on every call."""
        metadata = await self.run_store_call(self.store.get_metadata, check_name(name))
        if metadata and (cached := self._maps.get(name)) and cached.metadata.key == metadata.key:
            return replace(cached, metadata=metadata)
        self.evict_map(name)
        if metadata is None:
            return None
        check_format(metadata.format)
        compressor = await self.run_store_call(self.store.get_compressor, metadata.key)
        for deleted_name in self._maps.keys() - {*await self.run_store_call(self.store.list_names)}:
            self.evict_map(deleted_name)  # another process deleted it
        if name not in self._maps or self._maps[name].metadata.key != metadata.key:
            self._maps[name] = CachedMap(name, metadata, compressor, {})
        return replace(self._maps[name], metadata=metadata)

    async def open_map(self, name: str) -> CachedMap:
        if map := await self.find_map(name):
            return map
        raise NotFound(f"there is no map {quote_truncated(name)}; `pointserve map list` and GET /v1/maps list them")

    async def get_replica(self, map: CachedMap, digest: str) -> IndexReplica:
        """Return the index for `digest`, synchronized up to `map.metadata.version`. A diverged one is rebuilt."""
        now_s = time.monotonic()
        for replica in list(map.replicas.values()):
            if replica.digest != digest and replica.last_used_s < now_s - REPLICA_IDLE_TIMEOUT_S:
                del map.replicas[replica.digest]
        key = map.metadata.key
        while True:
            replica = map.replicas.get(digest) or map.replicas.setdefault(digest, IndexReplica(digest))
            replica.last_used_s = now_s
            if replica.is_current(map.metadata) or await self.run_store_call(replica.sync, self.store, map.name, key):
                return replica
            if map.replicas.get(digest) is replica:
                del map.replicas[digest]

    @asynccontextmanager
    async def create_staging_map(self, compressor: bytes) -> AsyncIterator[str]:
        """Yield the key of a new map, which is deleted on exit unless it has been published."""
        key = await self.run_store_call(self.store.create_staging_map, compressor)
        try:
            yield key
        finally:
            with suppress(Unavailable, StorageFull):  # it then expires
                await self.run_store_call(self.store.delete_map, key, True)

    def evict_map(self, name: str) -> None:
        self._maps.pop(name, None)
