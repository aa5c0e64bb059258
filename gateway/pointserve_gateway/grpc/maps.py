"""The map RPCs of pointserve.v1.PointServe."""

import json
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import aclosing
from functools import partial
from typing import Any

import grpc

from pointserve.v1 import pointserve_pb2 as pb
from pointserve_gateway.grpc.calls import create_unary_handler, handle_inference, open_rpc_context
from pointserve_gateway.grpc.messages import Context, await_transfer, read_message
from pointserve_gateway.inference.gateway import Gateway
from pointserve_gateway.inference.request import Upload
from pointserve_gateway.maps import MapEndpoints


def create_map_handlers(gateway: Gateway, maps: MapEndpoints) -> dict[str, Any]:
    def wrap_endpoint(endpoint: Callable[..., Awaitable[Any]], *fields: str, writes: bool = False) -> Any:
        async def handle_rpc(_: object, context: Context) -> pb.MapReply:
            async with open_rpc_context(gateway, endpoint.__name__, context, writes) as record:
                request = await _read_map_request(gateway, context)
                reply = await endpoint(
                    record.caller, dict(request.options), *(getattr(request, name) for name in fields)
                )
                metadata, file = reply if isinstance(reply, tuple) else (reply or {}, None)
                return pb.MapReply(json=json.dumps(metadata), file=file)

        return create_unary_handler(handle_rpc)

    return {
        "ListMaps": wrap_endpoint(maps.list_maps),
        "GetMap": wrap_endpoint(maps.get_map, "map"),
        "DeleteMap": wrap_endpoint(maps.delete_map, "map", writes=True),
        "Reindex": wrap_endpoint(maps.reindex, "map", writes=True),
        "ListSubmaps": wrap_endpoint(maps.list_submaps, "map"),
        "GetSubmap": wrap_endpoint(maps.get_submap, "map", "submap"),
        "DeleteSubmap": wrap_endpoint(maps.delete_submap, "map", "submap", writes=True),
        "PutSubmap": create_unary_handler(partial(_put_submap, gateway, maps)),
        "ImportMap": create_unary_handler(partial(_import_map, gateway, maps)),
        "ExportMap": grpc.stream_stream_rpc_method_handler(partial(_export_map, gateway, maps)),
    }


async def _read_map_request(gateway: Gateway, context: Context) -> pb.MapRequest:
    gateway.get_task_handle("locate")  # raises NotFound if this server has no maps
    return await read_message(gateway, context, pb.MapRequest) or pb.MapRequest()


async def _put_submap(gateway: Gateway, maps: MapEndpoints, _: object, context: Context) -> pb.Answer:
    async with open_rpc_context(gateway, "put_submap", context, writes=True) as record:
        gateway.get_task_handle("locate").admission.check_capacity(record.caller)
        request = await _read_map_request(gateway, context)
        inference_request = maps.resolve_put_request(dict(request.options), request.map, request.submap)
        upload = Upload(request.file, request.filename)
        del request  # it holds a second copy of the cloud
        return await handle_inference(gateway, record, inference_request, upload, context)


async def _import_map(gateway: Gateway, maps: MapEndpoints, _: object, context: Context) -> pb.MapReply:
    async def iter_chunks(request: pb.MapRequest | None) -> AsyncIterator[bytes]:
        while request is not None:
            yield request.file
            request = await read_message(gateway, context, pb.MapRequest)

    async with open_rpc_context(gateway, "import_map", context, writes=True) as record:
        first_request = await _read_map_request(gateway, context)
        return pb.MapReply(
            json=json.dumps(
                await maps.import_map(
                    record.caller, dict(first_request.options), first_request.map, iter_chunks(first_request)
                )
            )
        )


async def _export_map(gateway: Gateway, maps: MapEndpoints, _: object, context: Context) -> None:
    async with open_rpc_context(gateway, "export_map", context) as record:
        request = await _read_map_request(gateway, context)
        async with aclosing(maps.export_map(record.caller, dict(request.options), request.map)) as chunks:
            async for chunk in chunks:
                await await_transfer(gateway, context.write(pb.MapReply(file=chunk).SerializeToString()))
