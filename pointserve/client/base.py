"""The channel options, error mapping and retry policy that both clients share."""

import os
import random
import time
from pathlib import Path
from typing import Any, NamedTuple

import grpc

from pointserve import errors
from pointserve.v1.wire import CODE_TRAILER, SERVICE, SIZE_HEADER

CHANNEL_OPTIONS = [
    ("grpc.max_send_message_length", -1),  # the server enforces the limit
    ("grpc.max_receive_message_length", -1),
    ("grpc.use_local_subchannel_pool", 1),  # each client has its own connection
    ("grpc.lb_policy_name", "round_robin"),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 2000),
    ("grpc.dns_min_time_between_resolutions_ms", 2000),  # resolves new replicas before the retries are exhausted
    ("grpc.keepalive_time_ms", 10_000),  # a cellular link can drop without a TCP reset
    ("grpc.keepalive_timeout_ms", 20_000),
    ("grpc.http2.ping_timeout_ms", 20_000),  # replaces keepalive_timeout_ms in newer grpcio releases
    ("grpc.http2.max_pings_without_data", 0),
]
DEFAULT_RETRIES = 10
STREAM_OUTAGE_TIMEOUT_S = 300.0  # how long a stream reconnects after its first response, unless `retries` is set
MAX_BACKOFF_S = 2.0
_STREAMING_RPC_TYPES = {"Stream": "stream_stream", "ExportMap": "unary_stream", "ImportMap": "stream_unary"}
# For statuses that gRPC itself generates, which have no CODE_TRAILER.
_ERROR_TYPES = {
    grpc.StatusCode.UNAVAILABLE: errors.Unavailable,
    grpc.StatusCode.CANCELLED: errors.Unavailable,  # the status of calls to a server that stops abruptly
    grpc.StatusCode.DEADLINE_EXCEEDED: errors.DeadlineExceeded,
    grpc.StatusCode.RESOURCE_EXHAUSTED: errors.TooLarge,
}
_AIO_WRITE_FAILURE = "Internal error from Core"  # grpc.aio's status details for a write on a lost connection


class UnaryRequest(NamedTuple):
    method: str
    payload: bytes
    response_type: Any  # a protobuf message class
    timeout: float | None = None


class BaseClient:
    _grpc: Any  # `grpc` or `grpc.aio`

    def __init__(
        self,
        address: str = "localhost:50051",
        api_key: str | None = None,
        *,
        timeout: float | None = 120.0,
        retries: int | None = None,
        tls: bool | str | os.PathLike[str] = False,
        compact: bool = False,
    ) -> None:
        """Create a channel to the gRPC server at `address`.

        `timeout` is the limit in seconds for a call including its retries, or for one frame of a stream.
        `retries` is how often a busy or unreachable server is retried, with exponential backoff. The default is 10
        times, or for five minutes in a stream that has received a response.
        `tls` is True to trust the system's certificate authorities, or the path of a CA certificate.
        `compact` quantizes arrays to 1 cm and compresses them, for slow links.
        """
        self.address, self.timeout, self.retries, self.compact = address, timeout, retries, compact
        self._metadata = (("authorization", f"Bearer {api_key.strip()}"),) if api_key else ()
        if tls:
            credentials = grpc.ssl_channel_credentials(None if tls is True else Path(tls).read_bytes())
            self._channel = self._grpc.secure_channel(address, credentials, CHANNEL_OPTIONS)
        else:
            self._channel = self._grpc.insecure_channel(address, CHANNEL_OPTIONS)

    def _get_rpc(self, name: str, response_type: Any) -> Any:
        """Return the callable for the RPC `name`. It takes requests that are already serialized."""
        create_callable = getattr(self._channel, _STREAMING_RPC_TYPES.get(name, "unary_unary"))
        return create_callable(f"/{SERVICE}/{name}", None, response_type.FromString)

    def _send_request(self, request: UnaryRequest, timeout_s: float | None) -> Any:
        rpc = self._get_rpc(request.method, request.response_type)
        return rpc(request.payload, timeout=timeout_s, metadata=self._make_metadata(len(request.payload)))

    def _make_metadata(self, size_bytes: int) -> tuple[tuple[str, str], ...]:
        return (*self._metadata, (SIZE_HEADER, str(size_bytes)))

    def _create_retry_state(self, timeout: float | None) -> "RetryState":
        return RetryState(self.address, self.retries, timeout)


class RetryState:
    """The deadline and remaining retries of one call."""

    def __init__(self, address: str, retries: int | None, timeout: float | None) -> None:
        self.address, self.retries, self.failure_count = address, retries, 0
        self.deadline = None if timeout is None else time.monotonic() + timeout
        self._remaining_outage_s = 0.0

    def record_response(self) -> None:
        """Reset a stream's retries. A response proves that the address is valid, so a later failure is an outage."""
        self.failure_count = 0
        self._remaining_outage_s = STREAM_OUTAGE_TIMEOUT_S if self.retries is None else 0.0

    def get_remaining_s(self) -> float | None:
        return None if self.deadline is None else max(self.deadline - time.monotonic(), 0)

    def get_backoff_or_raise(self, rpc_error: Any) -> float:
        """Return the seconds to wait before a retry, or raise `rpc_error` as a `PointserveError` if none is due."""
        error = _convert_rpc_error(rpc_error, self.address)
        backoff_s = min(0.05 * 2 ** min(self.failure_count, 6), MAX_BACKOFF_S) * random.uniform(0.5, 1.5)
        self.failure_count += 1
        self._remaining_outage_s -= backoff_s
        max_retries, remaining_s = DEFAULT_RETRIES if self.retries is None else self.retries, self.get_remaining_s()
        is_exhausted = self.failure_count > max_retries and self._remaining_outage_s < 0
        is_transient = isinstance(error, errors.Busy | errors.Unavailable)
        if not is_transient or is_exhausted or (remaining_s is not None and backoff_s >= remaining_s):
            raise error from None
        return float(backoff_s)


def _convert_rpc_error(rpc_error: Any, address: str) -> errors.PointserveError:
    code = next((value for key, value in rpc_error.trailing_metadata() or () if key == CODE_TRAILER), None)
    if code:
        return errors.create_error(code, rpc_error.details())
    error_type, prefix = _ERROR_TYPES.get(rpc_error.code(), errors.PointserveError), address
    if rpc_error.details() == _AIO_WRITE_FAILURE:
        error_type = errors.Unavailable
    if error_type is errors.Unavailable:
        prefix = f"cannot reach a gRPC server at {address}; check that it is running, and its --grpc-port (50051)"
    return error_type(f"{prefix}: {rpc_error.details()}")
