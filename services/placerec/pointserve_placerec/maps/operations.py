"""The operations that need both the store and a model: adding a submap, reindexing and locating."""

import asyncio
import time
from collections.abc import Sequence
from dataclasses import replace
from itertools import islice
from typing import TYPE_CHECKING

import numpy as np

from pointserve.cloud import Array, Cloud
from pointserve.errors import InvalidInput, StorageFull, TooLarge, Unavailable, quote_truncated
from pointserve.result import Result
from pointserve.task import ModelClient
from pointserve_placerec import methods
from pointserve_placerec.maps.cache import CachedMap, MapCache, retry_on_stale_key
from pointserve_placerec.maps.index_replica import IndexReplica
from pointserve_placerec.schemas import LocateOptions
from pointserve_placerec.store.archive import MAX_PART_BYTES
from pointserve_placerec.store.base import Submap, decode_poses, encode_pose
from pointserve_placerec.task import get_descriptor_digest

if TYPE_CHECKING:
    from pointserve_placerec.search.index import Candidate, DescriptorIndex

# A query computes up to this many missing descriptors, so a small map, or submaps added during an upgrade, need no
# explicit reindex.
MAX_LAZY_REINDEX_COUNT = 100
REINDEX_BATCH_SIZE = 16  # descriptors per write


async def get_model_compressor(model: ModelClient) -> bytes:
    return (await model.call_method(methods.GET_COMPRESSOR, methods.NoArguments())).content


@retry_on_stale_key
async def put_submap(
    cache: MapCache, model: ModelClient, name: str, id: str, pose: Array, cloud: Cloud, options: LocateOptions
) -> Result:
    if cloud.images:
        raise InvalidInput("a submap is a cloud, not images; send it as file")
    store, digest = cache.store, get_descriptor_digest(model.card)
    store_warnings = await cache.run_store_call(store.check_durability)
    while True:
        map = await cache.find_map(name)
        compressor = map.compressor if map else await get_model_compressor(model)
        arguments = methods.EncodeArguments(_drop_fields(cloud), options, compressor, digest)
        encoded = await model.call_method(methods.ENCODE_SUBMAP, arguments)
        if len(encoded.codes) > MAX_PART_BYTES:
            raise TooLarge(f"the submap compresses to more than {MAX_PART_BYTES:,} bytes; split it into smaller ones")
        submaps = [Submap(id, encode_pose(pose), encoded.codes, {digest: encoded.descriptor})]
        if map:
            await cache.run_store_call(store.write_submaps, map.metadata.key, submaps)
            break
        async with cache.create_staging_map(compressor) as key:
            await cache.run_store_call(store.write_submaps, key, submaps)
            if await cache.run_store_call(store.publish_map, key, name):
                break  # otherwise another request created the map first, possibly with another compressor
    details = {"map": name, "id": id, "points": len(cloud), "bytes": len(encoded.codes), "settings": encoded.settings}
    return Result(model.name, {}, details, [*encoded.warnings, *store_warnings], encoded.timings_ms)


async def describe_submap(model: ModelClient, compressor: bytes, submap: Submap) -> Submap:
    """Return `submap` with only this model's descriptor, computed from its codes."""
    digest = get_descriptor_digest(model.card)
    arguments = methods.DescribeArguments(submap.codes, compressor, digest)
    try:
        descriptor = await model.call_method(methods.DESCRIBE_SUBMAP, arguments)
    except InvalidInput as error:
        raise InvalidInput(f"the submap {quote_truncated(submap.id)} cannot be read: {error}") from None
    return submap._replace(descriptors={digest: descriptor.content})


async def reindex_submaps(
    cache: MapCache, model: ModelClient, map: CachedMap, replica: IndexReplica, limit: int, must_persist: bool = True
) -> None:
    """Compute up to `limit` missing descriptors. Progress is recorded only in the store, so any process can resume."""
    store, key = cache.store, map.metadata.key
    while limit > 0:
        async with replica.reindex_lock:
            if not (ids := list(islice(replica.missing_descriptor_ids, min(REINDEX_BATCH_SIZE, limit)))):
                return
            stored = await cache.run_store_call(store.read_submaps, key, ids)
            described = [await describe_submap(model, map.compressor, submap) for submap in stored]
            try:
                await cache.run_store_call(store.write_submaps, key, described, True)
            except (StorageFull, Unavailable):
                if must_persist:
                    raise
                await cache.run_store_call(replica.add_unpersisted, described)
            else:
                await cache.run_store_call(replica.sync, store, map.name, key)
        limit -= len(ids)


@retry_on_stale_key
async def locate_cloud(cache: MapCache, model: ModelClient, name: str, cloud: Cloud, options: LocateOptions) -> Result:
    """Return a result whose details are those of `LocateAnswer`."""
    map, index = await open_index(cache, model, name)
    query = await describe_query(model, cloud, options)
    return await match_query(cache, model, map, index, query, options)


async def open_index(cache: MapCache, model: ModelClient, name: str) -> tuple[CachedMap, "DescriptorIndex"]:
    """Return the map and its complete index. A partial index could omit the true match and accept a similar one."""
    map = await cache.open_map(name)
    replica = await cache.get_replica(map, get_descriptor_digest(model.card))
    if (missing_count := len(replica.missing_descriptor_ids)) > MAX_LAZY_REINDEX_COUNT:
        raise InvalidInput(
            f"{model.name} has no descriptor for {missing_count:,} of the {map.metadata.submap_count:,} submaps of "
            f"{quote_truncated(name)}; run `pointserve map reindex`, or name the model that built the map"
        )
    await reindex_submaps(cache, model, map, replica, missing_count, must_persist=False)
    return map, replica.index


async def describe_query(model: ModelClient, cloud: Cloud, options: LocateOptions) -> methods.QueryFeatures:
    arguments = methods.QueryArguments(_drop_fields(cloud), options, get_descriptor_digest(model.card))
    return await model.call_method(methods.DESCRIBE_QUERY, arguments)


def _drop_fields(cloud: Cloud) -> Cloud:
    """Only a session reads the point times, so they are not sent to the model."""
    return replace(cloud, fields={})


async def match_query(
    cache: MapCache,
    model: ModelClient,
    map: CachedMap,
    index: "DescriptorIndex",
    query: methods.QueryFeatures,
    options: LocateOptions,
) -> Result:
    """Search `index` for candidates, fetch their codes, and verify them by registration."""
    start_s = time.perf_counter()
    candidates = await asyncio.to_thread(index.find_candidates, query.arrays, options)
    search_end_s = time.perf_counter()
    fetched = await _fetch_codes(cache, map, candidates) if candidates else []
    timings_s = {"search": search_end_s - start_s, "fetch": time.perf_counter() - search_end_s}
    arguments = methods.VerifyArguments(
        query.arrays,
        options,
        map.compressor,
        codes=[codes for _, codes in fetched],
        submap_poses=np.array([candidate.pose for candidate, _ in fetched]).reshape(-1, 4, 4),
        initial_poses=np.array([candidate.initial_poses for candidate, _ in fetched]).reshape(-1, 2, 3),
    )
    verification = await model.call_method(methods.VERIFY_CANDIDATES, arguments)
    details = {
        "located": verification.located,
        "reason": verification.reason,
        "matches": [match | {"submap": fetched[match["submap"]][0].id} for match in verification.matches],
        "settings": query.settings,
    }
    timings_ms = {stage: round(1000 * duration_s, 3) for stage, duration_s in timings_s.items()}
    return Result(model.name, {}, details, [*query.warnings], query.timings_ms | timings_ms | verification.timings_ms)


async def _fetch_codes(
    cache: MapCache, map: CachedMap, candidates: Sequence["Candidate"]
) -> list[tuple["Candidate", bytes]]:
    """Omit candidates that were deleted or moved since the search, so that new codes never get an old pose."""
    ids = [candidate.id for candidate in candidates]
    submaps = await cache.run_store_call(cache.store.read_submaps, map.metadata.key, ids)
    poses = dict(
        zip([submap.id for submap in submaps], decode_poses([submap.record for submap in submaps]), strict=True)
    )
    codes = {submap.id: submap.codes for submap in submaps}
    return [
        (candidate, codes[candidate.id])
        for candidate in candidates
        if candidate.id in poses and np.array_equal(poses[candidate.id], candidate.pose)
    ]
