"""The map operations that REST and gRPC share: option parsing, quotas and admission around `MapService`."""

import asyncio
import io
from collections.abc import AsyncGenerator, AsyncIterable, Awaitable, Mapping
from contextlib import aclosing
from dataclasses import replace
from functools import partial
from typing import Any, cast

import numpy as np

from pointserve.cloud import Array, Cloud
from pointserve.errors import NotFound, Unavailable
from pointserve.formats.writers import ply
from pointserve.geometry.poses import parse_pose
from pointserve.result import Result
from pointserve.schemas import parse_options
from pointserve.task import ModelClient
from pointserve_gateway.admission import Quota
from pointserve_gateway.backends import SCAN_POINT_COUNT
from pointserve_gateway.inference.deadline import await_with_timeout
from pointserve_gateway.inference.gateway import Gateway
from pointserve_gateway.inference.request import InferenceRequest
from pointserve_placerec.maps import schemas
from pointserve_placerec.maps.service import Json, MapService
from pointserve_placerec.schemas import LocateRequestOptions
from pointserve_placerec.store.base import check_name
from pointserve_placerec.task import LOCATE, get_descriptor_digest

RawOptions = Mapping[str, str]


class MapEndpoints:
    """A public method's name is also its metrics label and its OpenAPI operation id."""

    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway
        self._lookup_quota = Quota(16, 12, "calls on the map store")
        self._transfer_quota = Quota(4, 3, "exports and imports")

    @property
    def _service(self) -> MapService:
        return cast(MapService, self._gateway.get_task_handle(LOCATE.name).service)

    async def list_maps(self, caller: str, raw_options: RawOptions) -> Json:
        digest = self._find_digest(parse_options(schemas.ModelOptions, raw_options).model)
        with self._lookup_quota.reserve_amount(caller, 1):
            return {"maps": await self._service.list_maps(digest)}

    async def get_map(self, caller: str, raw_options: RawOptions, name: str) -> Json:
        digest = self._find_digest(parse_options(schemas.ModelOptions, raw_options).model)
        with self._lookup_quota.reserve_amount(caller, 1):
            return await self._service.get_summary(name, digest)

    async def delete_map(self, caller: str, raw_options: RawOptions, name: str) -> None:
        parse_options(schemas.NoOptions, raw_options)
        with self._lookup_quota.reserve_amount(caller, 1):
            await self._service.delete_map(name)

    async def list_submaps(self, caller: str, raw_options: RawOptions, name: str) -> Json:
        options = parse_options(schemas.PageOptions, raw_options)
        with self._lookup_quota.reserve_amount(caller, 1):
            return await self._service.list_submaps(name, options.after, options.limit)

    def resolve_put_request(self, raw_options: RawOptions, name: str, id: str) -> InferenceRequest:
        """Return a request that is admitted and decoded like `locate`, but stores its cloud as a submap."""

        def put_submap(model: ModelClient, cloud: Cloud, options: LocateRequestOptions) -> Awaitable[Result]:
            return self._service.put_submap(model, name, id, pose, cloud, options.get_model_options())

        put_options = parse_options(schemas.PutOptions, {"pose": "", **raw_options})
        pose = parse_pose(put_options.pose or ())
        check_name(id, "a submap")  # before the body is read
        request = self._resolve_request(name, **put_options.model_dump(exclude={"pose"}, exclude_unset=True))
        return replace(request, handler=put_submap)

    async def get_submap(self, caller: str, raw_options: RawOptions, name: str, id: str) -> tuple[Json, bytes | None]:
        """Return the submap's metadata, and a file of its decoded points unless `output` is json."""
        options = parse_options(schemas.GetOptions, raw_options)
        with self._lookup_quota.reserve_amount(caller, 1):
            submap = await self._service.read_submap(name, id)
        metadata = {"map": name, "id": id, "pose": submap.pose.tolist(), "bytes": len(submap.codes)}
        if options.output == "json":
            return metadata, None
        request, timeout_s = self._resolve_request(name, model=options.model), self._gateway.settings.timeout
        with request.task_handle.admission.reserve_capacity(caller, SCAN_POINT_COUNT):
            model = request.create_model_client(timeout_s)
            xyz = await await_with_timeout(self._service.decode_submap(model, submap), timeout_s)
            return metadata, await asyncio.to_thread(_encode_points, xyz, submap.pose, options)

    async def delete_submap(self, caller: str, raw_options: RawOptions, name: str, id: str) -> None:
        parse_options(schemas.NoOptions, raw_options)
        with self._lookup_quota.reserve_amount(caller, 1):
            await self._service.delete_submap(name, id)

    async def reindex(self, caller: str, raw_options: RawOptions, name: str) -> Json:
        options = parse_options(schemas.ReindexOptions, raw_options)
        request, timeout_s = self._resolve_request(name, model=options.model), self._gateway.settings.timeout
        with request.task_handle.admission.reserve_capacity(caller, SCAN_POINT_COUNT):
            model = request.create_model_client(timeout_s)
            reindexing = self._service.reindex_map(model, name, options.limit, options.prune)
            return await await_with_timeout(reindexing, timeout_s)

    async def export_map(self, caller: str, raw_options: RawOptions, name: str) -> AsyncGenerator[bytes, None]:
        parse_options(schemas.NoOptions, raw_options)
        with self._transfer_quota.reserve_amount(caller, 1):
            async with aclosing(self._service.export_map(name)) as chunks:
                async for chunk in chunks:
                    yield chunk

    async def import_map(self, caller: str, raw_options: RawOptions, name: str, chunks: AsyncIterable[bytes]) -> Json:
        options = parse_options(schemas.ImportOptions, raw_options)
        request = self._resolve_request(name, model=options.model)
        create_model = partial(request.create_model_client, self._gateway.settings.timeout)
        with self._transfer_quota.reserve_amount(caller, 1):
            digest = get_descriptor_digest(request.card)
            return await self._service.import_map(create_model, digest, name, chunks, options.replace)

    def _resolve_request(self, name: str, **options: Any) -> InferenceRequest:
        return self._gateway.resolve_request(LOCATE.name, {"map": name, **options})

    def _find_digest(self, model_name: str | None) -> str | None:
        """Return None if the default model is unavailable, so that maps can still be listed."""
        try:
            return get_descriptor_digest(self._resolve_request("any", model=model_name).card)
        except (Unavailable, NotFound):
            if model_name:
                raise
            return None


def _encode_points(xyz: Array, pose: Array, options: schemas.GetOptions) -> bytes:
    if options.frame == "map":
        xyz = xyz @ pose[:3, :3].T + pose[:3, 3]  # in float64
    if options.output == "ply":
        return ply.encode_ply(dict(zip("xyz", xyz.T, strict=True)))
    np.save(file := io.BytesIO(), xyz)
    return file.getvalue()
