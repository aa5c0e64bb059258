"""Counts the bytes that gRPC buffers while a message arrives, whatever size its caller declared.

gRPC has one size limit for the whole server, and delivers only whole messages. But HTTP/2 flow control admits more than
`WINDOW_BYTES` only while a handler is reading, and the kernel counts the bytes that each connection has received.
"""

import asyncio
import socket
import struct
import sys
from collections.abc import Awaitable, Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from pointserve.errors import Busy
from pointserve_gateway.admission import Quota
from pointserve_gateway.inference.request import LARGE_MESSAGE_BYTES

WINDOW_BYTES = 2 << 20  # of each call's flow control: a 64-beam scan is sent without waiting for a round trip
POLL_INTERVAL_S, FAST_POLL_INTERVAL_S = 0.02, 0.004  # the latter while more than `WINDOW_BYTES` are buffered
_BYTES_RECEIVED = struct.Struct("128xQ")  # Linux's tcp_info, up to tcpi_bytes_received


def parse_peer(peer: str) -> tuple[str, str]:
    """Return the host and port of a gRPC peer string, such as ipv4:127.0.0.1:5000."""
    host, _, port = unquote(peer).partition(":")[2].rpartition(":")
    return host.strip("[]"), port


@lru_cache(maxsize=1024)
def _find_descriptor(host: str, port: str) -> int:
    """Return the file descriptor of gRPC's socket to the peer. Raises `OSError` if there is none."""
    for descriptor in sorted((int(path.name) for path in Path("/proc/self/fd").iterdir()), reverse=True):
        if _read_socket_counter(descriptor, host, port) is not None:
            return descriptor
    raise OSError(f"no socket is connected to {host}:{port}")


def _read_socket_counter(descriptor: int, host: str, port: str) -> int | None:
    """Return the bytes received, or None unless `descriptor` is a TCP socket to that peer."""
    try:
        connection = socket.SocketType(fileno=descriptor)
    except OSError:
        return None
    try:
        address = connection.getpeername() if connection.family in (socket.AF_INET, socket.AF_INET6) else ("", "")
        if str(address[1]) != port or _normalize_host(address[0]) != _normalize_host(host):
            return None
        info = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _BYTES_RECEIVED.size)
        return int(_BYTES_RECEIVED.unpack(info)[0])
    except (OSError, struct.error):
        return None
    finally:
        connection.detach()


def _read_received_bytes(peer: str) -> int | None:
    """Return None if the system has no such counter, or the connection has closed."""
    if sys.platform != "linux" or not peer.startswith("ipv"):
        return None
    address = parse_peer(peer)
    with suppress(OSError):
        if (byte_count := _read_socket_counter(_find_descriptor(*address), *address)) is not None:
            return byte_count
        _find_descriptor.cache_clear()  # the peer's port may have been reused by a new connection
        return _read_socket_counter(_find_descriptor(*address), *address)
    return None


def _normalize_host(host: str) -> str:
    return host.partition("%")[0].removeprefix("::ffff:")


@dataclass(eq=False)
class _PendingRead:
    timeout: asyncio.Timeout  # expired early to interrupt the read
    allowance: int  # bytes that are already accounted for
    baseline: int = 0  # the connection's received bytes when this read began
    error: Busy | None = None


class _Connection:
    """The bytes that one connection has received and not delivered, reserved in the quota while it is being read."""

    def __init__(self, peer: str, caller: str, quota: Quota) -> None:
        self.call_count = 0
        self._peer, self._caller, self._quota = peer, caller, quota
        self._reads: list[_PendingRead] = []  # oldest first
        self._last_received = self._buffered = 0
        self._reservation = ExitStack()
        self._timer: asyncio.TimerHandle | None = None

    def add_read(self, read: _PendingRead) -> None:
        self._reads.append(read)
        if (received := _read_received_bytes(self._peer)) is None:
            return
        read.baseline = received
        if self._timer is None:
            self._last_received, self._buffered = received, 0
            self._timer = asyncio.get_running_loop().call_later(POLL_INTERVAL_S, self._poll_counter)

    def remove_read(self, read: _PendingRead, delivered_bytes: int) -> None:
        self._reads.remove(read)
        self._buffered -= delivered_bytes
        if delivered_bytes > WINDOW_BYTES or not self._reads:  # any remainder is reserved again at the next poll
            self._reservation.close()
        if not self._reads and self._timer:
            self._timer.cancel()
            self._timer = None

    def _poll_counter(self) -> None:
        if (received := _read_received_bytes(self._peer)) is None:
            return
        increase, self._last_received = received - self._last_received, received
        # Bytes of calls that were rejected unread are never delivered, so the upper bound limits the drift.
        self._buffered = min(max(self._buffered + increase, 0), received - self._reads[0].baseline)
        self._reservation.close()
        try:
            if (excess := self._buffered - sum(read.allowance for read in self._reads)) > 0:
                self._reservation.enter_context(self._quota.reserve_amount(self._caller, excess))
        except Busy as error:  # the count is the whole connection's, so the responsible read is unknown
            for read in self._reads:
                if read.error is None and not read.timeout.expired():
                    read.error = Busy(str(error))
                    read.timeout.reschedule(0)
        interval_s = FAST_POLL_INTERVAL_S if self._buffered > WINDOW_BYTES else POLL_INTERVAL_S
        self._timer = asyncio.get_running_loop().call_later(interval_s, self._poll_counter)


class CallBuffer:
    """One call's reservation in the quota: its declared size, or else its last message's, if that is large."""

    def __init__(self, connection: _Connection, declared_bytes: int, add_amount: Callable[..., None]) -> None:
        self._connection, self._add_amount = connection, add_amount
        self._declared_bytes = self._reserved_bytes = declared_bytes

    async def read_message(self, receive: Callable[[], Awaitable[Any]]) -> Any:
        """Raises `Busy` as soon as the message's bytes exceed the quota. The call must then end."""
        self._reserve_bytes(self._declared_bytes)
        read, message = _PendingRead(asyncio.timeout(None), self._declared_bytes + WINDOW_BYTES), None
        try:
            async with read.timeout:
                self._connection.add_read(read)
                try:
                    message = await receive()
                finally:
                    self._connection.remove_read(read, len(message) if isinstance(message, bytes) else 0)
        except TimeoutError as error:
            raise read.error or error from None
        return message

    def reserve_message(self, byte_count: int) -> None:
        """Count a delivered message until the next read. Small ones are bounded by the limit on open calls."""
        if byte_count > max(LARGE_MESSAGE_BYTES, self._reserved_bytes):
            self._reserve_bytes(byte_count)

    def _reserve_bytes(self, byte_count: int) -> None:
        self._add_amount(byte_count - self._reserved_bytes, force=byte_count <= self._reserved_bytes)
        self._reserved_bytes = byte_count


current_buffer: ContextVar[CallBuffer] = ContextVar("current_buffer")  # of the call that this task serves
_connections: dict[tuple[Quota, str], _Connection] = {}  # those with open calls


@contextmanager
def track_buffered_bytes(quota: Quota, caller: str, peer: str, declared_bytes: int) -> Iterator[None]:
    """Set `current_buffer` for one call. Raises `Busy` if `declared_bytes` do not fit in `quota`."""
    with quota.reserve_amount(caller, declared_bytes) as add_amount:
        if (connection := _connections.get((quota, peer))) is None:
            connection = _connections[quota, peer] = _Connection(peer, caller, quota)
        connection.call_count += 1
        token = current_buffer.set(CallBuffer(connection, declared_bytes, add_amount))
        try:
            yield
        finally:
            current_buffer.reset(token)
            connection.call_count -= 1
            if not connection.call_count:
                del _connections[quota, peer]
