"""Every operation on maps, for the gateway, the CLI and evaluation. The caller enforces quotas and timeouts."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterable, Callable
from typing import Any, NamedTuple

import numpy as np

from pointserve.cloud import Array, Cloud
from pointserve.errors import NotFound, quote_truncated
from pointserve.result import Result
from pointserve.task import ModelClient, Service
from pointserve_placerec.maps import operations, transfer
from pointserve_placerec.maps.cache import MapCache, retry_on_stale_key
from pointserve_placerec.methods import DECODE_SUBMAP, DecodeArguments
from pointserve_placerec.schemas import LocateOptions, LocateRequestOptions
from pointserve_placerec.store.base import MapMetadata, Store, check_name, decode_poses
from pointserve_placerec.task import get_descriptor_digest

Json = dict[str, Any]


class StoredSubmap(NamedTuple):
    pose: Array  # 4×4
    codes: bytes
    compressor: bytes  # of its map


class MapService(Service):
    """A map's summary has `indexed`: the number of descriptors for `digest`, or None if `digest` is None."""

    def __init__(self, store: Store) -> None:
        self.store, self.cache = store, MapCache(store)

    async def warm_up(self) -> None:
        """Load the search and tracking kernels, which run in this process even when the model is in Triton."""
        await asyncio.to_thread(_warm_up_kernels)

    async def handle_request(self, model: ModelClient, cloud: Cloud, options: LocateRequestOptions) -> Result:
        return await self.locate_cloud(model, options.map, cloud, options.get_model_options())

    async def locate_cloud(self, model: ModelClient, name: str, cloud: Cloud, options: LocateOptions) -> Result:
        return await operations.locate_cloud(self.cache, model, name, cloud, options)

    @retry_on_stale_key
    async def list_maps(self, digest: str | None) -> list[Json]:
        return await self.cache.run_store_call(self._read_summaries, digest)

    @retry_on_stale_key
    async def get_summary(self, name: str, digest: str | None) -> Json:
        metadata = (await self.cache.open_map(name)).metadata
        return _make_summary(name, metadata, await self.cache.run_store_call(self._count_indexed, metadata, digest))

    async def delete_map(self, name: str) -> None:
        await self.cache.run_store_call(self.store.delete_map, (await self.cache.open_map(name)).metadata.key)
        self.cache.evict_map(name)

    @retry_on_stale_key
    async def list_submaps(self, name: str, after: int, limit: int) -> Json:
        """Return one page of ids and positions. Its `next` is the next page's `after`, or None on the last page."""
        key = (await self.cache.open_map(name)).metadata.key
        changes = await self.cache.run_store_call(self.store.read_changes, key, after, limit)
        records = {change.id: change.record for change in changes if change.record}
        positions = decode_poses([*records.values()])[:, :3, 3].tolist()
        return {
            "submaps": [{"id": id, "position": position} for id, position in zip(records, positions, strict=True)],
            "next": changes[-1].version if len(changes) == limit else None,
        }

    async def put_submap(
        self, model: ModelClient, name: str, id: str, pose: Array, cloud: Cloud, options: LocateOptions
    ) -> Result:
        """Add or replace a submap, creating the map if necessary. `cloud` is in the sensor's frame."""
        return await operations.put_submap(self.cache, model, name, check_name(id, "a submap"), pose, cloud, options)

    @retry_on_stale_key
    async def read_submap(self, name: str, id: str) -> StoredSubmap:
        map = await self.cache.open_map(name)
        ids = [check_name(id, "a submap")]
        if not (submaps := await self.cache.run_store_call(self.store.read_submaps, map.metadata.key, ids)):
            raise _make_missing_submap_error(name, id)
        return StoredSubmap(decode_poses([submaps[0].record])[0], submaps[0].codes, map.compressor)

    async def decode_submap(self, model: ModelClient, submap: StoredSubmap) -> Array:
        """Return (N, 3) float32 points in the submap's own frame."""
        return (await model.call_method(DECODE_SUBMAP, DecodeArguments(submap.codes, submap.compressor))).xyz

    @retry_on_stale_key
    async def delete_submap(self, name: str, id: str) -> None:
        key = (await self.cache.open_map(name)).metadata.key
        if not await self.cache.run_store_call(self.store.delete_submap, key, check_name(id, "a submap")):
            raise _make_missing_submap_error(name, id)

    @retry_on_stale_key
    async def reindex_map(self, model: ModelClient, name: str, limit: int, prune: bool) -> Json:
        """Compute up to `limit` missing descriptors. With `prune`, delete other models' once none is missing."""
        map, digest = await self.cache.open_map(name), get_descriptor_digest(model.card)
        replica = await self.cache.get_replica(map, digest)
        if not replica.missing_descriptor_ids:
            stored_count = await self.cache.run_store_call(self._count_indexed, map.metadata, digest)
            if (stored_count or 0) < len(replica.index):  # some were pruned, or were never persisted
                map.replicas.pop(digest, None)
                replica = await self.cache.get_replica(map, digest)
        await operations.reindex_submaps(self.cache, model, map, replica, limit)
        if prune and not replica.missing_descriptor_ids:
            await self.cache.run_store_call(self.store.prune_descriptors, map.metadata.key, digest)
        indexed_count = len(replica.index)
        metadata = map.metadata._replace(submap_count=indexed_count + len(replica.missing_descriptor_ids))
        return _make_summary(name, metadata, indexed_count)

    def export_map(self, name: str) -> AsyncGenerator[bytes, None]:
        return transfer.export_map(self.cache, name)

    async def import_map(
        self,
        create_model: Callable[[], ModelClient],
        digest: str,
        name: str,
        chunks: AsyncIterable[bytes],
        replace: bool,
    ) -> Json:
        """Import a map file atomically, and return the map's summary with `warnings`."""
        warnings = await transfer.import_map(self.cache, create_model, name, chunks, replace)
        return await self.get_summary(name, digest) | {"warnings": warnings}

    def _count_indexed(self, metadata: MapMetadata, digest: str | None) -> int | None:
        return self.store.count_descriptors(metadata.key).get(digest, 0) if digest else None

    def _read_summaries(self, digest: str | None) -> list[Json]:
        maps = ((name, self.store.get_metadata(name)) for name in self.store.list_names())
        return [
            _make_summary(name, metadata, self._count_indexed(metadata, digest)) for name, metadata in maps if metadata
        ]


def _warm_up_kernels() -> None:
    from pointserve_placerec.search.descriptor import DESCRIPTOR_DTYPE
    from pointserve_placerec.search.index import DescriptorIndex
    from pointserve_placerec.tracking.warm_up import warm_up_tracking

    warm_up_tracking()
    index = DescriptorIndex()
    index.put_submap("", np.eye(4), bytes(DESCRIPTOR_DTYPE.itemsize))
    query = {"coarse_keypoints": np.zeros(2), "yaws": np.zeros(1), "sparse": np.zeros(1)}
    index.find_candidates(query | {"vectors": np.zeros((), DESCRIPTOR_DTYPE)["vector"]}, LocateOptions())


def _make_summary(name: str, metadata: MapMetadata, indexed_count: int | None) -> Json:
    return {"name": name, "format": metadata.format, "submaps": metadata.submap_count, "indexed": indexed_count}


def _make_missing_submap_error(name: str, id: str) -> NotFound:
    return NotFound(f"the map {quote_truncated(name)} has no submap {quote_truncated(id)}")
