"""The steps that every RPC shares: authentication, quotas and error statuses.

A unary RPC is registered as a client stream of one message. That is identical on the wire, and lets the server check
the API key and its capacity before it reads the cloud.
"""

import asyncio
import re
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import Any

import grpc

from pointserve.errors import InvalidInput, PointserveError, quote_truncated
from pointserve.v1 import pointserve_pb2 as pb
from pointserve.v1.wire import CODE_TRAILER, SIZE_HEADER, encode_result
from pointserve_gateway.grpc.buffering import parse_peer, track_buffered_bytes
from pointserve_gateway.grpc.messages import Context
from pointserve_gateway.inference.gateway import Gateway
from pointserve_gateway.inference.request import LARGE_MESSAGE_BYTES, InferenceRequest, Upload
from pointserve_gateway.telemetry import RequestRecord, clear_tracebacks, resolve_request_id

STATUS_BY_CODE = {
    "invalid_input": grpc.StatusCode.INVALID_ARGUMENT,
    "not_found": grpc.StatusCode.NOT_FOUND,
    "too_large": grpc.StatusCode.RESOURCE_EXHAUSTED,  # as gRPC itself reports an oversized message
    "unauthenticated": grpc.StatusCode.UNAUTHENTICATED,
    "forbidden": grpc.StatusCode.PERMISSION_DENIED,
    "busy": grpc.StatusCode.RESOURCE_EXHAUSTED,
    "storage_full": grpc.StatusCode.RESOURCE_EXHAUSTED,
    "unavailable": grpc.StatusCode.UNAVAILABLE,
    "deadline_exceeded": grpc.StatusCode.DEADLINE_EXCEEDED,
    "cancelled": grpc.StatusCode.CANCELLED,
}


def create_unary_handler(handle_rpc: Callable[..., Awaitable[Any]]) -> Any:
    async def call_and_clear_tracebacks(*arguments: Any) -> Any:
        try:
            return await handle_rpc(*arguments)
        except BaseException as error:  # gRPC retains the exception that aborts a call
            clear_tracebacks(error)
            raise

    return grpc.stream_unary_rpc_method_handler(
        call_and_clear_tracebacks, response_serializer=lambda reply: reply.SerializeToString()
    )


def get_headers(context: Context) -> dict[str, str]:
    return {key: value for key, value in context.invocation_metadata() or () if isinstance(value, str)}


@asynccontextmanager
async def open_rpc_context(
    gateway: Gateway, task_name: str, context: Context, writes: bool = False
) -> AsyncIterator[RequestRecord]:
    """Authenticate the caller, reserve its quotas, and convert an error in the block to a gRPC status."""
    headers = get_headers(context)
    record = RequestRecord("grpc", task_name, resolve_request_id(headers.get("x-request-id")))
    trailers = (("x-request-id", record.request_id),)
    context.set_trailing_metadata(trailers)
    try:
        with gateway.telemetry.track_request(record, headers):
            peer = context.peer()
            record.caller = gateway.authenticator.authenticate_caller(
                headers.get("authorization", ""), parse_peer(peer)[0], writes
            )
            with (
                gateway.call_quota.reserve_amount(record.caller, 1),
                track_buffered_bytes(gateway.buffer_quota, record.caller, peer, _get_declared_bytes(gateway, headers)),
            ):
                yield record
    except PointserveError as error:
        await abort_with_error(context, error, *trailers)


async def abort_with_error(context: Context, error: PointserveError, *trailers: tuple[str, str]) -> None:
    status = STATUS_BY_CODE.get(error.code, grpc.StatusCode.INTERNAL)
    detail = str(error).encode(errors="replace")[:2000].decode(errors="ignore")  # at most 6 kB when percent-encoded
    try:
        await context.abort(status, detail, (*trailers, (CODE_TRAILER, error.code)))
    except grpc.aio.InternalError:  # the client has just disconnected, which gRPC would log as a server error
        raise asyncio.CancelledError from None


def _get_declared_bytes(gateway: Gateway, headers: dict[str, str]) -> int:
    """Return the bytes to reserve, or 0 for a small message, since the limit on open calls bounds those."""
    size = headers.get(SIZE_HEADER, "0")
    if not re.fullmatch("[0-9]{1,18}", size):
        raise InvalidInput(f"{SIZE_HEADER} is {quote_truncated(size)}; send the size of the message in bytes")
    byte_count = min(int(size), gateway.settings.max_bytes)  # so that an oversized message gets TooLarge, not Busy
    return byte_count if byte_count > LARGE_MESSAGE_BYTES else 0


async def handle_inference(
    gateway: Gateway, record: RequestRecord, request: InferenceRequest, upload: Upload, context: Context
) -> pb.Answer:
    with request.reserve_capacity(record.caller, upload.size) as reservation:
        result, _ = await gateway.decode_and_infer(record, request, upload, reservation, context.time_remaining())
        return encode_result(result, pb.Answer())
