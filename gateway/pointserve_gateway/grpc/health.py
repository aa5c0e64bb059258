"""Health and reflection. No unauthenticated message is read, since it could be as large as a cloud."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any

import grpc
from grpc_health.v1 import health
from grpc_health.v1.health_pb2 import HealthCheckResponse
from grpc_reflection.v1alpha import reflection, reflection_pb2

from pointserve.errors import PointserveError
from pointserve.v1.wire import SERVICE
from pointserve_gateway.admission import Quota
from pointserve_gateway.grpc.buffering import parse_peer
from pointserve_gateway.grpc.calls import abort_with_error, create_unary_handler, open_rpc_context
from pointserve_gateway.grpc.messages import Context, await_transfer, read_message
from pointserve_gateway.inference.gateway import Gateway

MAX_WATCHES_PER_ADDRESS = 16  # each can fill its flow-control window
WATCH_INTERVAL_S = 0.5


def create_health_and_reflection_handlers(gateway: Gateway) -> list["grpc.GenericRpcHandler"]:
    """Health covers the whole server, whichever service a request names, so it needs no key and reads no message."""
    watch_quota = Quota(gateway.settings.max_calls, MAX_WATCHES_PER_ADDRESS, "health watches")
    reflection_servicer = reflection.aio.ReflectionServicer([SERVICE, health.SERVICE_NAME, reflection.SERVICE_NAME])

    async def check_health(*_: object) -> HealthCheckResponse:
        is_serving = not gateway.get_unready_reason()
        return HealthCheckResponse(
            status=HealthCheckResponse.SERVING if is_serving else HealthCheckResponse.NOT_SERVING
        )

    async def watch_health(_: object, context: Context) -> None:
        async with _reserve_watch(watch_quota, context):
            last_status = None
            while True:
                if (status := await check_health()) != last_status:
                    await await_transfer(gateway, context.write((last_status := status).SerializeToString()))
                if gateway.draining.is_set():
                    return
                with suppress(asyncio.TimeoutError):
                    await asyncio.wait_for(gateway.draining.wait(), WATCH_INTERVAL_S)

    async def serve_reflection(_: object, context: Context) -> None:
        async def iter_requests() -> AsyncIterator[Any]:
            message_type = reflection_pb2.ServerReflectionRequest
            while request := await gateway.run_until_draining(read_message(gateway, context, message_type)):
                yield request

        async with open_rpc_context(gateway, "reflection", context):
            async for response in reflection_servicer.ServerReflectionInfo(iter_requests(), context):
                await await_transfer(gateway, context.write(response.SerializeToString()))

    create_stream_handler = grpc.stream_stream_rpc_method_handler
    return [
        grpc.method_handlers_generic_handler(
            health.SERVICE_NAME,
            {"Check": create_unary_handler(check_health), "Watch": create_stream_handler(watch_health)},
        ),
        grpc.method_handlers_generic_handler(
            reflection.SERVICE_NAME, {"ServerReflectionInfo": create_stream_handler(serve_reflection)}
        ),
    ]


@asynccontextmanager
async def _reserve_watch(quota: Quota, context: Context) -> AsyncIterator[None]:
    try:
        with quota.reserve_amount(parse_peer(context.peer())[0], 1):
            yield
    except PointserveError as error:
        await abort_with_error(context, error)
