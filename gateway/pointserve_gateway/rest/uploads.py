"""Reads a request's body within the limits: raw bytes, the multipart field `file`, or a clip's `images`."""

import asyncio
import re
from collections.abc import AsyncIterator, Callable
from math import inf
from typing import Any

from fastapi import Request
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header

from pointserve.cloud import check_image_count
from pointserve.errors import Cancelled, InvalidInput, quote_truncated
from pointserve_gateway.inference.gateway import Gateway
from pointserve_gateway.inference.request import Upload

MAX_FORM_OVERHEAD_BYTES = 1 << 20  # allowed in a form, in addition to the cloud
MAX_PART_COUNT = 32


def _get_boundary(request: Request) -> bytes | None:
    media_type, parameters = parse_options_header(request.headers.get("content-type", ""))
    return parameters.get(b"boundary", b"") if media_type == b"multipart/form-data" else None


def get_declared_size(request: Request) -> int:
    """Estimate the cloud's minimum size in bytes from Content-Length. Returns 0 for a chunked body."""
    byte_count = int(request.headers.get("content-length", 0))
    return (
        byte_count
        if _get_boundary(request) is None
        else max(byte_count - MAX_FORM_OVERHEAD_BYTES, min(byte_count, MAX_FORM_OVERHEAD_BYTES) // 2)
    )


async def read_upload(gateway: Gateway, request: Request, reserve_bytes: Callable[[int], None]) -> Upload:
    """`reserve_bytes` is called with the size of each buffered chunk, and may raise `Busy`."""
    boundary, filename = _get_boundary(request), request.query_params.get("filename", "")
    chunks = _iter_limited_chunks(gateway, request, reserve_bytes, 0 if boundary is None else MAX_FORM_OVERHEAD_BYTES)
    if boundary is None:
        return Upload(b"".join([chunk async for chunk in chunks]), filename)
    form = _MultipartForm()
    try:
        parser = MultipartParser(boundary, form.get_callbacks())
        async for chunk in chunks:
            parser.write(chunk)
    except (FormParserError, ValueError):
        raise InvalidInput("the multipart form is malformed") from None
    if not form.is_complete:
        raise InvalidInput("the multipart form is truncated: its closing boundary is missing")
    if form.images and not form.filenames:
        return Upload(b"", images=tuple(map(b"".join, form.images)))
    if form.images:
        raise InvalidInput("the form has both file and images; send a cloud or a clip")
    if len(form.filenames) != 1:
        suffix = f", and has {quote_truncated(', '.join(form.other_field_names))}" if form.other_field_names else ""
        raise InvalidInput(f"the form has {len(form.filenames)} fields named file{suffix}; send exactly one")
    data = b"".join(form.file_chunks)
    if form.is_text and re.fullmatch(rb"[ -~]{1,250}\.[a-zA-Z]\w*", data):
        raise InvalidInput(
            f"the field file holds the text {quote_truncated(data.decode())}; with curl, write -F file=@PATH"
        )
    return Upload(data, filename or form.filenames[0])


async def _iter_limited_chunks(
    gateway: Gateway, request: Request, reserve_bytes: Callable[[int], None], overhead_bytes: int
) -> AsyncIterator[bytes]:
    byte_count = 0
    async for chunk in iter_body_chunks(gateway, request, gateway.settings.timeout):
        byte_count += len(chunk)
        gateway.check_size(byte_count - overhead_bytes)
        reserve_bytes(len(chunk))
        yield chunk


async def iter_body_chunks(gateway: Gateway, request: Request, timeout_s: float = inf) -> AsyncIterator[bytes]:
    loop, stall_timeout_s = asyncio.get_running_loop(), gateway.settings.stall_timeout
    byte_count, has_more, deadline = 0, True, loop.time() + timeout_s
    while has_more:
        try:
            message = await asyncio.wait_for(request.receive(), min(stall_timeout_s, deadline - loop.time()))
        except TimeoutError:
            raise Cancelled(f"the upload stalled or timed out after {byte_count:,} bytes") from None
        if message["type"] == "http.disconnect":
            raise Cancelled("the client disconnected")
        chunk, has_more = message.get("body", b""), message.get("more_body", False)
        byte_count += len(chunk)
        yield chunk


class _MultipartForm:
    """Collects a form's files in memory. Starlette's parser would spool them to disk."""

    def __init__(self) -> None:
        self.file_chunks: list[memoryview] = []
        self.filenames: list[str] = []
        self.images: list[list[memoryview]] = []
        self.is_complete = self.is_text = False
        self.other_field_names: list[str] = []  # of the other fields that hold files
        self._current_chunks: list[memoryview] | None = None  # receives the current part's data
        self._part_count, self._header_name, self._header_value, self._disposition = 0, b"", b"", b""

    def get_callbacks(self) -> Any:
        events = "header_field", "header_value", "header_end", "headers_finished", "part_data", "end"
        return {f"on_{event}": getattr(self, f"_on_{event}") for event in events}

    def _on_header_field(self, data: bytes, start: int, end: int) -> None:
        self._header_name = (self._header_name + data[start:end])[:64]

    def _on_header_value(self, data: bytes, start: int, end: int) -> None:
        self._header_value = (self._header_value + data[start:end])[:4096]

    def _on_header_end(self) -> None:
        if self._header_name.lower() == b"content-disposition":
            self._disposition = self._header_value
        self._header_name = self._header_value = b""

    def _on_headers_finished(self) -> None:
        _, parameters = parse_options_header(self._disposition)
        name, self._current_chunks, self._disposition = parameters.get(b"name"), None, b""
        self._part_count += name != b"images"
        if name == b"file":
            self.is_text = b"filename" not in parameters
            self.filenames.append(parameters.get(b"filename", b"").decode("utf-8", "replace"))
            self._current_chunks = self.file_chunks
        elif name == b"images":
            self.images.append([])
            self._current_chunks = self.images[-1]
            check_image_count(len(self.images))
        elif self._part_count > MAX_PART_COUNT or b"filename" not in parameters:
            # An option sent as a form field would otherwise be silently ignored.
            raise InvalidInput(
                "the form may hold only the field named file, or a clip's images; options go in the query string"
            )
        else:
            self.other_field_names.append((name or b"").decode("utf-8", "replace"))

    def _on_part_data(self, data: bytes, start: int, end: int) -> None:
        if self._current_chunks is not None:
            self._current_chunks.append(memoryview(data)[start:end])

    def _on_end(self) -> None:
        self.is_complete = True
