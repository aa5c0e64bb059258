"""Reads an RPC's messages within the limits, without copying their clouds."""

import asyncio
import zlib
from collections.abc import Awaitable
from functools import partial
from typing import Any

import grpc
from google.protobuf.message import DecodeError

from pointserve.cloud import check_image_count
from pointserve.errors import Cancelled, DeadlineExceeded, InvalidInput, TooLarge
from pointserve.runtime.async_utils import run_in_thread
from pointserve.v1 import compact
from pointserve.v1 import pointserve_pb2 as pb
from pointserve.v1.wire import split_fields
from pointserve_gateway.grpc.buffering import CallBuffer, current_buffer
from pointserve_gateway.inference.gateway import Gateway
from pointserve_gateway.inference.request import Upload

Context = grpc.aio.ServicerContext[Any, Any]
CLOUD_FIELD, IMAGES_FIELD = pb.Request.CLOUD_FIELD_NUMBER, pb.Request.IMAGES_FIELD_NUMBER
REQUEST_FIELD, FILE_FIELD = pb.Frame.REQUEST_FIELD_NUMBER, pb.MapRequest.FILE_FIELD_NUMBER
MAX_TEXT_BYTES = 128 << 10  # of a message, excluding its files; as for REST's request line and headers
ENVELOPE_BYTES = 1 << 20  # allowed in addition to the cloud, so that --max-bytes applies before gRPC's own limit
COMPRESSION_SIGNATURES = (b"\x1f\x8b", b"\x78")  # gzip and zlib; as protobuf tags, neither starts any of our messages
INFLATE_STEP_BYTES = 4 << 20


async def await_transfer(gateway: Gateway, transfer: Awaitable[Any]) -> Any:
    """Await a read or write for up to `--timeout`. gRPC reports no progress within a message, so a stall is unseen."""
    try:
        return await asyncio.wait_for(transfer, gateway.settings.timeout)
    except TimeoutError:
        raise DeadlineExceeded(f"no message was transferred for {gateway.settings.timeout:g} s") from None
    except grpc.aio.InternalError:  # raised by a write on a cancelled call
        raise Cancelled("the client disconnected") from None


async def read_message(gateway: Gateway, context: Context, message_type: Any) -> Any:
    """Return the next message, or None after the last."""
    if (content := await _read_bytes(gateway, context)) is None:
        return None
    files, remainder = split_fields(content, *[FILE_FIELD] * (message_type is pb.MapRequest))
    message = _parse_message(message_type, remainder)
    if files.get(FILE_FIELD):
        message.file = message.file or bytes(files[FILE_FIELD][-1])
    return message


async def read_request(gateway: Gateway, context: Context) -> tuple[dict[str, str], Upload]:
    """Return the next request's raw options and upload."""
    return _parse_request(await _read_bytes(gateway, context) or b"", context)


async def read_frame(
    gateway: Gateway, context: Context, is_first: bool = False
) -> tuple[pb.Frame, dict[str, str], Upload] | None:
    if (content := await _read_bytes(gateway, context)) is None:
        return None
    fields, remainder = split_fields(content, REQUEST_FIELD)
    frame = _parse_message(pb.Frame, remainder)
    # Protobuf merges repeated occurrences of a field, which a client uses to add options to a serialized frame.
    parts = [part for part in (*fields[REQUEST_FIELD], frame.request.SerializeToString()) if len(part)]
    return frame, *_parse_request(parts[0] if len(parts) == 1 else b"".join(parts), context if is_first else None)


async def _read_bytes(gateway: Gateway, context: Context) -> bytes | None:
    buffer = current_buffer.get()
    content = await await_transfer(gateway, buffer.read_message(context.read))
    if not isinstance(content, bytes):
        return None
    buffer.reserve_message(len(content))
    if content.startswith(COMPRESSION_SIGNATURES):
        return await _decompress_message(content, gateway.settings.max_bytes + ENVELOPE_BYTES, buffer)
    return content


async def _decompress_message(content: bytes, max_bytes: int, buffer: CallBuffer) -> bytes:
    """gRPC's own decompression is off, since it would expand every call's message before any could be counted."""
    decompressor, chunks, byte_count = zlib.decompressobj(zlib.MAX_WBITS | 32), [], 0
    for offset in range(0, len(content), INFLATE_STEP_BYTES):
        remaining = content[offset : offset + INFLATE_STEP_BYTES]
        while not decompressor.eof:
            try:
                chunk = await run_in_thread(partial(decompressor.decompress, remaining, INFLATE_STEP_BYTES))
            except zlib.error as error:
                raise InvalidInput(f"the message is neither protobuf nor valid gzip or deflate data: {error}") from None
            if not chunk:
                break
            remaining, byte_count = decompressor.unconsumed_tail, byte_count + len(chunk)
            if byte_count > max_bytes:
                raise TooLarge(f"the decompressed message is larger than maximum size: {max_bytes:,} bytes")
            buffer.reserve_message(byte_count)
            chunks.append(chunk)
    if not decompressor.eof:
        raise InvalidInput("the compressed message is truncated")
    return b"".join(chunks)


def _parse_request(content: bytes | memoryview, context: Context | None) -> tuple[dict[str, str], Upload]:
    fields, remainder = split_fields(content, CLOUD_FIELD, IMAGES_FIELD)
    check_image_count(len(fields[IMAGES_FIELD]))
    request = _parse_message(pb.Request, remainder)
    cloud = request.cloud or (fields[CLOUD_FIELD][-1] if fields[CLOUD_FIELD] else b"")  # the last occurrence wins
    upload = Upload(cloud, request.filename, (*fields[IMAGES_FIELD], *request.images))
    if context and upload.data[:4] == compact.SIGNATURE:  # it implies a slow link, so compress the response
        context.set_compression(grpc.Compression.Deflate)
    return dict(request.options), upload


def _parse_message(message_type: Any, content: bytes) -> Any:
    """Parse a message without its files. The size is limited because parsing can expand it a hundredfold."""
    if len(content) > MAX_TEXT_BYTES:
        raise TooLarge(
            f"the message has {len(content):,} bytes of options and names besides its cloud, and the limit is "
            f"{MAX_TEXT_BYTES:,}; check that it is a complete pointserve.v1.{message_type.__name__}"
        )
    try:
        return message_type.FromString(content)
    except DecodeError:
        raise InvalidInput(f"the message is not a pointserve.v1.{message_type.__name__}") from None
