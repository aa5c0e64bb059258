"""A blocking interface to one map in an `InMemoryStore`, so that warm-up and evaluation run the served code."""

import asyncio
from collections.abc import Awaitable
from contextlib import closing
from typing import Any

from pointserve.cloud import Array, Cloud
from pointserve.models.folder import Model
from pointserve.result import Result
from pointserve.schemas import parse_options
from pointserve.sessions import LocalStream
from pointserve.task import LoadedModel, LocalModelClient
from pointserve_placerec.maps import operations
from pointserve_placerec.maps.service import MapService
from pointserve_placerec.methods import QueryFeatures
from pointserve_placerec.schemas import LocateOptions, LocateRequestOptions
from pointserve_placerec.search.index import DescriptorIndex
from pointserve_placerec.store.base import Submap, decode_poses, encode_pose, iter_change_pages
from pointserve_placerec.store.memory import InMemoryStore
from pointserve_placerec.task import LOCATE, get_descriptor_digest

MAP_NAME = "in-memory"
DEFAULT_OPTIONS = LocateOptions()


def _run_blocking[T](awaitable: Awaitable[T]) -> T:
    """Unlike `asyncio.run`, which calls `repr` on its result, arrays included, when it restores the SIGINT handler."""
    with closing(asyncio.new_event_loop()) as loop:
        return loop.run_until_complete(awaitable)


class InMemoryMap:
    def __init__(self, model: Model, loaded_model: LoadedModel, compressor: bytes | None = None) -> None:
        """Create an empty map that uses `compressor`, or by default the model's own."""
        self._model = LocalModelClient(model.name, model.card, loaded_model)
        self._digest = get_descriptor_digest(model.card)
        self._store = InMemoryStore()
        self._service = MapService(self._store)
        self.compressor = compressor or _run_blocking(operations.get_model_compressor(self._model))
        self._key = self._store.create_staging_map(self.compressor)
        self._store.publish_map(self._key, MAP_NAME)

    @property
    def index(self) -> DescriptorIndex:
        return _run_blocking(operations.open_index(self._service.cache, self._model, MAP_NAME))[1]

    @property
    def submaps(self) -> dict[str, tuple[Array, bytes, bytes | None]]:
        """A snapshot of each submap's pose, codes and descriptor, by id."""
        ids = [change.id for page in iter_change_pages(self._store, self._key, 0, 10_000) for change in page]
        return {
            id: (decode_poses([record])[0], codes, descriptors.get(self._digest))
            for id, record, codes, descriptors in self._store.read_submaps(self._key, ids, [self._digest])
        }

    def add_submap(self, id: str, pose: Array, cloud: Cloud, options: LocateOptions = DEFAULT_OPTIONS) -> None:
        _run_blocking(self._service.put_submap(self._model, MAP_NAME, id, pose, cloud, options))

    def put_encoded_submap(self, id: str, pose: Array, codes: bytes, descriptor: bytes | None = None) -> None:
        """Store codes of this map's compressor. If `descriptor` is None, the next query computes it."""
        descriptors = {self._digest: descriptor} if descriptor else {}
        self._store.write_submaps(self._key, [Submap(id, encode_pose(pose), codes, descriptors)])

    def delete_submap(self, id: str) -> None:
        _run_blocking(self._service.delete_submap(MAP_NAME, id))

    def decode_submap(self, id: str) -> Array:
        submap = _run_blocking(self._service.read_submap(MAP_NAME, id))
        return _run_blocking(self._service.decode_submap(self._model, submap))

    def locate(self, cloud: Cloud, options: LocateOptions = DEFAULT_OPTIONS) -> Result:
        return _run_blocking(self._service.locate_cloud(self._model, MAP_NAME, cloud, options))

    def open_stream(self, **options: Any) -> LocalStream:
        """Start a stream with the options of `LocateRequestOptions`, such as `temporal`."""
        parsed = parse_options(LocateRequestOptions, {"map": MAP_NAME, **options})
        return LocalStream(LOCATE, self._model, parsed, self._service)

    def describe_query(self, cloud: Cloud, options: LocateOptions = DEFAULT_OPTIONS) -> QueryFeatures:
        """Run the first half of `locate`, whose result can be matched against several maps."""
        return _run_blocking(operations.describe_query(self._model, cloud, options))

    def match_query(self, query: QueryFeatures, options: LocateOptions = DEFAULT_OPTIONS) -> Result:
        cache = self._service.cache
        map, index = _run_blocking(operations.open_index(cache, self._model, MAP_NAME))
        return _run_blocking(operations.match_query(cache, self._model, map, index, query, options))
