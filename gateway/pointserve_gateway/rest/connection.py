"""Adds size and time limits to uvicorn's httptools protocol, since headers are read before authentication."""

import asyncio
from collections.abc import Callable
from typing import Any, cast

from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol

from pointserve.errors import InvalidInput, PointserveError, TooLarge
from pointserve_gateway.rest.problems import PROBLEM_MEDIA_TYPE, create_problem_response
from pointserve_gateway.settings import Settings

MAX_HEADER_BYTES = 128 << 10  # of the request line and headers, or between two chunks of the body
MAX_URL_BYTES = 65_535  # the parser's own limit
MAX_DISCARDED_BYTES = 4 << 30  # of a request after its response; four times the largest --max-bytes


class _InterceptedTransport:
    """A transport whose `close` is replaced. Uvicorn calls that as soon as a connection's last response is written."""

    def __init__(self, transport: asyncio.Transport, close: Callable[[], None]) -> None:
        self._transport, self.close = transport, close

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)


class BoundedConnection(HttpToolsProtocol):
    """Closing a socket with unread input sends a TCP reset, which destroys the response in transit.

    So the rest of a request that gets an early response is read and discarded (RFC 9112, section 9.6), for at most
    `MAX_DISCARDED_BYTES`, `upload_timeout` seconds in all and `stall_timeout` seconds without input.
    """

    _header_bytes = 0  # received since the headers or the last body chunk
    _timer: asyncio.TimerHandle | None = None
    _is_body_pending = False
    _is_lingering = False  # the last response is written, and input is no longer parsed
    _discard_deadline: float | None = None  # None unless input is being discarded
    _discarded_bytes = 0

    def __init__(
        self,
        *args: Any,
        upload_timeout: float = Settings.timeout,
        stall_timeout: float = Settings.stall_timeout,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        self._upload_timeout, self._stall_timeout = upload_timeout, stall_timeout

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._start_header_timer()

    def connection_lost(self, exc: Exception | None) -> None:
        self._cancel_timer()
        super().connection_lost(exc)

    def data_received(self, data: Any) -> None:
        if self._discard_deadline is not None:
            self._count_discarded(len(data), self._discard_deadline)
        if self._is_lingering:
            return
        self._header_bytes += len(data)
        super().data_received(data)
        if self._header_bytes > MAX_HEADER_BYTES and not self._is_lingering and not self.transport.is_closing():
            self._reject_request(TooLarge(f"the request's headers exceed the limit of {MAX_HEADER_BYTES:,} bytes"), 431)

    def send_400_response(self, msg: str) -> None:
        if (length := len(getattr(self, "url", b""))) > MAX_URL_BYTES:
            remedy = "write its numbers with fewer digits, or use gRPC"
            self._reject_request(
                TooLarge(f"the URL has {length:,} bytes and the limit is {MAX_URL_BYTES:,}; {remedy}"), 414
            )
        else:
            self._reject_request(InvalidInput("the request is not valid HTTP/1.1; gRPC uses a separate port"), 400)

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._start_header_timer()

    def on_headers_complete(self) -> None:
        self._header_bytes = 0
        self._cancel_timer()
        super().on_headers_complete()
        self._is_body_pending = True
        self.cycle.transport = cast(asyncio.Transport, _InterceptedTransport(self.transport, self._close_cycle))

    def on_body(self, body: bytes) -> None:
        self._header_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._is_body_pending = False
        super().on_message_complete()
        if self._discard_deadline is not None:  # the connection is kept alive
            self._discard_deadline = None
            self._start_header_timer()

    def on_response_complete(self) -> None:
        super().on_response_complete()
        if self._is_body_pending and self.cycle.response_complete:
            self._start_discarding()

    def shutdown(self) -> None:
        if self._is_lingering:
            self.transport.close()
        else:
            super().shutdown()

    def _reject_request(self, error: PointserveError, status: int) -> None:
        body = create_problem_response(error, status).body
        headers = f"content-type: {PROBLEM_MEDIA_TYPE}\r\ncontent-length: {len(body)}\r\nconnection: close\r\n\r\n"
        self.transport.write(STATUS_LINE[status] + headers.encode() + body)
        self._start_lingering()

    def _close_cycle(self) -> None:
        if self._is_body_pending:
            self._start_lingering()
        else:
            self.transport.close()

    def _start_lingering(self) -> None:
        """Close the sending half only. The transport closes fully at the peer's EOF, or at a limit."""
        if self._is_lingering or self.transport.is_closing():
            return
        self._is_lingering = True
        self.pipeline.clear()
        if self.cycle and not self.cycle.response_complete:
            self.cycle.disconnected = True
            self.cycle.message_event.set()
        if self.transport.can_write_eof():  # TLS cannot
            self.transport.write_eof()
        self._start_discarding()

    def _start_discarding(self) -> None:
        if self.transport.is_closing():
            return
        self._unset_keepalive_if_required()
        if self._discard_deadline is None:
            self._discard_deadline, self._discarded_bytes = self.loop.time() + self._upload_timeout, 0
        self.flow.resume_reading()
        self._count_discarded(0, self._discard_deadline)

    def _count_discarded(self, byte_count: int, deadline: float) -> None:
        self._discarded_bytes += byte_count
        self._cancel_timer()
        if self._discarded_bytes > MAX_DISCARDED_BYTES or self.loop.time() >= deadline:
            self.transport.abort()
        else:
            self._timer = self.loop.call_at(min(deadline, self.loop.time() + self._stall_timeout), self.transport.abort)

    def _start_header_timer(self) -> None:
        """Uvicorn times out only after a response, so a connection with no or incomplete headers would stay open."""
        self._cancel_timer()
        self._timer = self.loop.call_later(self.timeout_keep_alive, self.shutdown)

    def _cancel_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
