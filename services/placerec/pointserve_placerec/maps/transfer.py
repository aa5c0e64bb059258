"""Streaming export and import of a whole map."""

from collections.abc import AsyncGenerator, AsyncIterable, Callable
from contextlib import AsyncExitStack

from pointserve.errors import InvalidInput, Unavailable, quote_truncated
from pointserve.task import ModelClient
from pointserve_placerec.maps.cache import MapCache
from pointserve_placerec.maps.operations import describe_submap
from pointserve_placerec.store.archive import ArchiveReader, write_archive
from pointserve_placerec.store.base import StaleMapKey

CHUNK_BYTES = 1 << 20


async def export_map(cache: MapCache, name: str) -> AsyncGenerator[bytes, None]:
    pages = write_archive(cache.store, (await cache.open_map(name)).metadata.key)
    try:
        while (page := await cache.run_store_call(next, pages, None)) is not None:
            for start in range(0, len(page), CHUNK_BYTES):
                yield page[start : start + CHUNK_BYTES]
    except StaleMapKey:
        await cache.open_map(name)  # raises NotFound if the map was deleted
        raise Unavailable(f"the map {quote_truncated(name)} was replaced during the export; retry it") from None


async def import_map(
    cache: MapCache, create_model: Callable[[], ModelClient], name: str, chunks: AsyncIterable[bytes], replace: bool
) -> list[str]:
    """Import into a staging map, publish it once the whole file is validated, and return the store's warnings.

    The model client is created after the upload, since its timeout starts at its creation.
    """
    store, reader, key, first_submap = cache.store, ArchiveReader(), "", None
    name_conflict = InvalidInput(
        f"there is already a map {quote_truncated(name)}; choose another name, or pass replace"
    )
    warnings = await cache.run_store_call(store.check_durability)
    if await cache.find_map(name) and not replace:
        raise name_conflict
    async with AsyncExitStack() as stack:
        async for chunk in _resize_chunks(chunks):
            submaps = await cache.run_store_call(reader.feed, chunk)
            if reader.compressor is not None:
                key = key or await stack.enter_async_context(cache.create_staging_map(reader.compressor))
                await cache.run_store_call(store.write_submaps, key, submaps)
                first_submap = first_submap or next(iter(submaps), None)
        reader.finish()
        if first_submap and reader.compressor is not None:
            await describe_submap(create_model(), reader.compressor, first_submap)  # validates the compressor
        if not await cache.run_store_call(store.publish_map, key, name, replace):
            raise name_conflict
    return warnings


async def _resize_chunks(chunks: AsyncIterable[bytes]) -> AsyncGenerator[bytes, None]:
    """Yield `CHUNK_BYTES` at a time: each write costs an fsync, and a large one blocks Redis."""
    buffer = bytearray()
    async for chunk in chunks:
        buffer += chunk
        while len(buffer) >= CHUNK_BYTES:
            yield bytes(buffer[:CHUNK_BYTES])
            del buffer[:CHUNK_BYTES]
    yield bytes(buffer)
