"""The subset of `AsyncClient` that the map commands use, implemented by a `MapService` in this process."""

import asyncio
import threading
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Sequence
from contextlib import aclosing, suppress
from dataclasses import replace
from functools import cached_property, wraps
from pathlib import Path
from typing import Any

import numpy as np

from pointserve.client.maps import open_atomically, open_input
from pointserve.cloud import Array, Cloud, check_image_count
from pointserve.engines import DEFAULT_DATA_DIRECTORY, EngineConfig
from pointserve.errors import Unavailable
from pointserve.formats import read_file
from pointserve.geometry.poses import parse_pose
from pointserve.models.folder import Model
from pointserve.models.repository import ModelRepository
from pointserve.result import Result
from pointserve.schemas import parse_options
from pointserve.sessions import LocalStream
from pointserve.task import LoadedModel, Method, RequestContext
from pointserve_placerec.maps.schemas import PutOptions
from pointserve_placerec.maps.service import Json, MapService
from pointserve_placerec.maps.transfer import CHUNK_BYTES
from pointserve_placerec.schemas import LocateOptions
from pointserve_placerec.store import open_store
from pointserve_placerec.task import LOCATE, get_descriptor_digest

RETRY_DELAYS_S = (0.25, 0.5, 1.0)
PAGE_SUBMAP_COUNT = 10_000
REINDEX_SUBMAP_COUNT = 32  # per progress update


def _retry_unavailable[**P, T](operation: Callable[P, Awaitable[T]]) -> Callable[P, Coroutine[Any, Any, T]]:
    """Retry transient store errors, as `AsyncClient` does. Every map operation is idempotent."""

    @wraps(operation)
    async def run_operation(*arguments: P.args, **keywords: P.kwargs) -> T:
        for delay_s in RETRY_DELAYS_S:
            with suppress(Unavailable):
                return await operation(*arguments, **keywords)
            await asyncio.sleep(delay_s)
        return await operation(*arguments, **keywords)

    return run_operation


class _ThreadedModelClient:
    """Loads the model on first use, without warm-up, and runs methods on worker threads so that clouds overlap."""

    def __init__(self, model: Model, config: EngineConfig) -> None:
        self.name, self.card, self._model, self._config = model.name, model.card, model, config

    @cached_property
    def _loaded_model(self) -> LoadedModel:
        return LOCATE.load_model(self._model, self._config)

    async def call_method[A, R](self, method: Method[A, R], arguments: A) -> R:
        cancelled = threading.Event()
        try:
            context = RequestContext(cancelled.is_set)
            return await asyncio.to_thread(self._loaded_model.call_method, method, arguments, context)
        finally:
            cancelled.set()


class LocalMapClient:
    """The method names, parameters and results are those of `AsyncClient`."""

    def __init__(
        self, repository: ModelRepository, config: EngineConfig, redis_url: str | None, data_directory: Path | None
    ) -> None:
        data_directory = data_directory or DEFAULT_DATA_DIRECTORY
        self._repository, self._config = repository, replace(config, data_directory=data_directory)
        self._service = MapService(open_store(redis_url, data_directory))
        self._model_clients: dict[str | None, _ThreadedModelClient] = {}

    @_retry_unavailable
    async def locate(
        self, map: str, scan: Array | Path | None = None, *, images: Sequence[Path] = (), **raw_options: Any
    ) -> Result:
        options, start_s = parse_options(LocateOptions, raw_options), time.perf_counter()
        cloud = await asyncio.to_thread(_read_query, scan, images, options)
        decode_ms = _get_elapsed_ms(start_s)
        result = await self._service.locate_cloud(self._get_model_client(options.model), map, cloud, options)
        result.timings_ms = {"decode": decode_ms, **result.timings_ms, "total": _get_elapsed_ms(start_s)}
        return result

    def create_stream(self, map: str, **raw_options: Any) -> LocalStream:
        """Return a new session of `locate`, which takes the place of `AsyncClient.stream`."""
        options = parse_options(LOCATE.options, {"map": map, **raw_options})
        return LocalStream(LOCATE, self._get_model_client(options.model), options, self._service)

    @_retry_unavailable
    async def put_submap(self, map: str, id: str, scan: Array, pose: Array, model: str | None = None) -> Result:
        pose = parse_pose(parse_options(PutOptions, {"pose": pose.ravel().tolist()}).pose or ())
        model_client = self._get_model_client(model)
        return await self._service.put_submap(model_client, map, id, pose, Cloud.from_array(scan), LocateOptions())

    @_retry_unavailable
    async def submap(self, map: str, id: str, model: str | None = None) -> Json:
        """Return only `pose`: no command needs the decoded points."""
        return {"pose": (await self._service.read_submap(map, id)).pose}

    @_retry_unavailable
    async def submaps(self, map: str) -> dict[str, Array]:
        positions, after = dict[str, Array](), 0
        while after is not None:
            page = await self._service.list_submaps(map, after, PAGE_SUBMAP_COUNT)
            positions |= {submap["id"]: np.array(submap["position"]) for submap in page["submaps"]}
            after = page["next"]
        return positions

    @_retry_unavailable
    async def maps(self, model: str | None = None) -> list[Json]:
        return await self._service.list_maps(get_descriptor_digest(self._get_model_client(model).card))

    @_retry_unavailable
    async def delete_submap(self, map: str, id: str) -> None:
        await self._service.delete_submap(map, id)

    @_retry_unavailable
    async def delete_map(self, name: str) -> None:
        await self._service.delete_map(name)

    @_retry_unavailable
    async def reindex(
        self, name: str, progress: Callable[[Json], object], model: str | None = None, prune: bool = False
    ) -> Json:
        while True:
            summary = await self._service.reindex_map(self._get_model_client(model), name, REINDEX_SUBMAP_COUNT, prune)
            progress(summary)
            if summary["indexed"] == summary["submaps"]:
                return summary

    @_retry_unavailable
    async def export_map(self, name: str, path: Path) -> None:
        with open_atomically(path) as file:
            async with aclosing(self._service.export_map(name)) as chunks:
                async for chunk in chunks:
                    file.write(chunk)

    @_retry_unavailable
    async def import_map(self, name: str, path: Path, replace: bool = False, model: str | None = None) -> Json:
        async def iter_chunks() -> AsyncIterator[bytes]:
            while chunk := file.read(CHUNK_BYTES):
                yield chunk

        model_client = self._get_model_client(model)
        digest = get_descriptor_digest(model_client.card)
        with open_input(path) as file:
            return await self._service.import_map(lambda: model_client, digest, name, iter_chunks(), replace)

    def _get_model_client(self, name: str | None) -> _ThreadedModelClient:
        if name not in self._model_clients:
            model = self._repository.select_model(LOCATE.name, name)
            self._model_clients[name] = _ThreadedModelClient(model, self._config)
        return self._model_clients[name]


def _read_query(scan: Array | Path | None, images: Sequence[Path], options: LocateOptions) -> Cloud:
    if scan is None:
        check_image_count(len(images))
        return Cloud.from_images([path.read_bytes() for path in images])
    return read_file(scan, options.columns, options.topic) if isinstance(scan, Path) else Cloud.from_array(scan)


def _get_elapsed_ms(start_s: float) -> float:
    return round((time.perf_counter() - start_s) * 1000, 3)
