"""The routes under /v1/maps, except `locate`. Every write is a PUT or a DELETE, which a read-only key cannot use."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import ExitStack, aclosing, suppress
from typing import Any

import orjson
from fastapi import FastAPI, Request, Response
from pydantic import BaseModel
from starlette.types import Receive, Scope, Send

from pointserve.errors import PointserveError
from pointserve_gateway.inference.gateway import Gateway
from pointserve_gateway.maps import MapEndpoints
from pointserve_gateway.rest.inference import handle_inference
from pointserve_gateway.rest.map_schemas import ImportedMap, MapList, MapSummary, StoredSubmap, Submap, SubmapPage
from pointserve_gateway.rest.openapi import (
    BINARY_BODY,
    BINARY_MEDIA_TYPE,
    CLOUD_BODY,
    JSON_MEDIA_TYPE,
    Json,
    UploadQuery,
    add_route,
    describe_response,
)
from pointserve_gateway.rest.request_handler import BufferedResponse, create_request_record, get_path_parameters
from pointserve_gateway.rest.uploads import iter_body_chunks
from pointserve_gateway.telemetry import RequestRecord
from pointserve_placerec.maps.schemas import (
    GetOptions,
    ImportOptions,
    ModelOptions,
    NoOptions,
    PageOptions,
    PutOptions,
    ReindexOptions,
)
from pointserve_placerec.store.base import MAX_NAME_LENGTH
from pointserve_placerec.task import LOCATE

Handler = Callable[..., Awaitable[Any]]  # takes the record, the request, its query and its path parameters
MAP_PATH = "/v1/maps/{map}"
INDEX_PATH, SUBMAPS_PATH = MAP_PATH + "/index", MAP_PATH + "/submaps"
SUBMAP_PATH = SUBMAPS_PATH + "/{id}"
# What `check_name` enforces, by parameter name, for the OpenAPI document.
NAME_CONSTRAINTS = {
    name: {"minLength": 1, "maxLength": MAX_NAME_LENGTH, "pattern": "^[^/]+$"} for name in ("map", "id")
}
_DELETED = describe_response(description="Deleted")


def add_map_routes(app: FastAPI, gateway: Gateway, maps: MapEndpoints) -> None:
    if LOCATE.name not in gateway.task_handles:
        return

    def register_route(
        method: str, path: str, summary: str, options: type[BaseModel], response: Json, body: Json | None = None
    ) -> Callable[[Handler], None]:
        def register_handler(handler: Handler) -> None:
            async def handle_request(request: Request) -> Response:
                record = create_request_record(request, handler.__name__)
                with gateway.telemetry.track_request(record, request.headers):
                    names = get_path_parameters(request).values()
                    reply = await handler(record, request, dict(request.query_params), *names)
                if isinstance(reply, dict):
                    return Response(orjson.dumps(reply), media_type=JSON_MEDIA_TYPE)
                return reply or Response(status_code=204)

            add_route(
                app,
                method,
                path,
                handle_request,
                name=handler.__name__,
                summary=summary,
                tag="maps",
                query_models=[options, UploadQuery] if body is CLOUD_BODY else [options],
                body=body,
                status_code=204 if response is _DELETED else 200,
                response=response,
            )

        return register_handler

    def register_endpoint(
        method: str, path: str, endpoint: Handler, summary: str, options: type[BaseModel], response: Json
    ) -> None:
        async def call_endpoint(record: RequestRecord, _: Request, query: dict[str, str], *names: str) -> Any:
            return await endpoint(record.caller, query, *names)

        call_endpoint.__name__ = endpoint.__name__
        register_route(method, path, summary, options, response)(call_endpoint)

    map_list, map_summary, submap_page = map(describe_response, (MapList, MapSummary, SubmapPage))
    register_endpoint("GET", "/v1/maps", maps.list_maps, "List the maps", ModelOptions, map_list)
    register_endpoint("GET", MAP_PATH, maps.get_map, "Count a map's submaps and descriptors", ModelOptions, map_summary)
    register_endpoint("DELETE", MAP_PATH, maps.delete_map, "Delete a map", NoOptions, _DELETED)
    register_endpoint("GET", SUBMAPS_PATH, maps.list_submaps, "List ids and positions", PageOptions, submap_page)
    register_endpoint("DELETE", SUBMAP_PATH, maps.delete_submap, "Delete a submap", NoOptions, _DELETED)
    register_endpoint("PUT", INDEX_PATH, maps.reindex, "Compute missing descriptors", ReindexOptions, map_summary)

    @register_route(
        "PUT",
        SUBMAP_PATH,
        "Add or replace a submap. The first creates the map",
        PutOptions,
        describe_response(StoredSubmap),
        CLOUD_BODY,
    )
    async def put_submap(record: RequestRecord, request: Request, query: dict[str, str], name: str, id: str) -> Any:
        query.pop("filename", "")
        return await handle_inference(gateway, record, request, maps.resolve_put_request(query, name, id))

    @register_route(
        "GET",
        SUBMAP_PATH,
        "Get a submap's pose, or its decoded points",
        GetOptions,
        describe_response(Submap, [BINARY_MEDIA_TYPE]),
    )
    async def get_submap(record: RequestRecord, _: Request, query: dict[str, str], name: str, id: str) -> Any:
        metadata, file = await maps.get_submap(record.caller, query, name, id)
        if file is None:
            return metadata
        response = BufferedResponse(file, media_type=BINARY_MEDIA_TYPE)
        response.reservations, response.stall_timeout_s = ExitStack(), gateway.settings.stall_timeout
        response.reservations.enter_context(gateway.buffer_quota.reserve_amount(record.caller, len(file)))
        return response

    @register_route(
        "PUT", MAP_PATH, "Import a map file atomically", ImportOptions, describe_response(ImportedMap), BINARY_BODY
    )
    async def import_map(record: RequestRecord, request: Request, query: dict[str, str], name: str) -> Any:
        return await maps.import_map(record.caller, query, name, iter_body_chunks(gateway, request))

    @register_route(
        "GET", MAP_PATH + "/export", "Export a map as one file", NoOptions, describe_response(None, [BINARY_MEDIA_TYPE])
    )
    async def export_map(record: RequestRecord, _: Request, query: dict[str, str], name: str) -> Any:
        chunks = maps.export_map(record.caller, query, name)
        return _StreamingDownload(await anext(chunks), chunks, gateway.settings.stall_timeout)


class _StreamingDownload(Response):
    """If the store fails or the client stalls, the connection is closed early, so that truncation is detectable."""

    def __init__(self, first_chunk: bytes, chunks: AsyncGenerator[bytes, None], stall_timeout_s: float) -> None:
        super().__init__(first_chunk)
        self.chunks, self.stall_timeout_s = chunks, stall_timeout_s

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_chunk(chunk: bytes, more_body: bool = True) -> None:
            message = {"type": "http.response.body", "body": chunk, "more_body": more_body}
            await asyncio.wait_for(send(message), self.stall_timeout_s)

        async with aclosing(self.chunks):
            with suppress(PointserveError, TimeoutError):
                headers = [(b"content-type", BINARY_MEDIA_TYPE.encode())]
                await send({"type": "http.response.start", "status": 200, "headers": headers})
                await send_chunk(bytes(self.body))
                async for chunk in self.chunks:
                    await send_chunk(chunk)
                await send_chunk(b"", more_body=False)
