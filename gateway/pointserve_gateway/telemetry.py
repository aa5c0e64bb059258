"""Metrics, logs and traces. Nothing here sees a key or a query string."""

import asyncio
import logging
import re
import secrets
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

import orjson
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from pointserve.errors import Cancelled, PointserveError, Unavailable

log = logging.getLogger("pointserve")
LATENCY_BUCKETS_S = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10, 60)


class _JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        timestamp = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        line = {"time": timestamp, "level": record.levelname.lower(), "message": record.getMessage()}
        if record.exc_info:
            line["traceback"] = self.formatException(record.exc_info)
        return orjson.dumps(line | getattr(record, "fields", {})).decode()


def configure_json_logging() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_JsonFormatter())
    logging.basicConfig(handlers=[handler], force=True)
    logging.captureWarnings(True)
    log.setLevel(logging.INFO)


def resolve_request_id(client_request_id: str | None) -> str:
    return (
        client_request_id
        if client_request_id and re.fullmatch(r"[\w.:-]{1,64}", client_request_id, re.ASCII)
        else secrets.token_hex(8)
    )


def to_public_error(error: BaseException, request_id: str) -> PointserveError:
    """Convert `error` to one that a client may see. An internal error's own text goes only to the log."""
    if isinstance(error, PointserveError):
        return error
    if isinstance(error, asyncio.CancelledError):
        return Cancelled("the client disconnected")
    log.error("fault", exc_info=error, extra={"fields": {"request_id": request_id}})
    if isinstance(error, MemoryError):
        return Unavailable("the server is out of memory; retry in a moment, or send a smaller cloud")
    return PointserveError(f"the server failed; its log has the cause under request id {request_id}")


def clear_tracebacks(error: BaseException | None) -> None:
    """Clear `__traceback__` on `error` and its context chain, to break a reference cycle that holds the cloud."""
    while error is not None:
        error.__traceback__, error = None, error.__context__


@dataclass
class RequestRecord:
    """One request or frame, filled in as it is handled. The field names are those of the log and of trace spans."""

    protocol: str
    task: str
    request_id: str
    caller: str = ""
    model: str = ""
    points: int = 0
    timings_ms: dict[str, float] = field(default_factory=dict)


class Telemetry:
    def __init__(self, otlp_endpoint: str | None) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        labels = "protocol", "task", "model", "code"
        self._requests = Counter("pointserve_requests", "Requests and frames, by outcome.", labels, registry=registry)
        self._points = Counter("pointserve_points", "Points answered.", ["model"], registry=registry)
        self._stages = Histogram(
            "pointserve_stage_seconds",
            "Time by stage.",
            ["model", "stage"],
            buckets=LATENCY_BUCKETS_S,
            registry=registry,
        )
        self.in_flight = Gauge("pointserve_points_in_flight", "Points being worked on.", ["task"], registry=registry)
        self.capacity = Gauge(
            "pointserve_points_capacity", "The bound on points in flight.", ["task"], registry=registry
        )
        self.open_calls = Gauge("pointserve_open_calls", "Open gRPC calls and streams.", registry=registry)
        self._traces = _TraceExporter(otlp_endpoint) if otlp_endpoint else None

    @contextmanager
    def track_request(self, record: RequestRecord, headers: Mapping[str, str]) -> Iterator[RequestRecord]:
        """Record the block's outcome. It raises only `PointserveError` or `asyncio.CancelledError`."""
        start_ns, code = time.time_ns(), "ok"
        try:
            yield record
        except (Exception, asyncio.CancelledError) as error:
            public_error = to_public_error(error, record.request_id)
            code = public_error.code
            clear_tracebacks(error)
            if isinstance(error, asyncio.CancelledError):
                raise
            raise public_error from None
        finally:
            self._record_request(record, headers, code, start_ns)

    def record_rejection(self, record: RequestRecord, headers: Mapping[str, str], error: PointserveError) -> None:
        self._record_request(record, headers, error.code, time.time_ns())

    def _record_request(self, record: RequestRecord, headers: Mapping[str, str], code: str, start_ns: int) -> None:
        self._requests.labels(record.protocol, record.task, record.model, code).inc()
        if code == "ok" and record.model:
            self._points.labels(record.model).inc(record.points)
            for stage, ms in record.timings_ms.items():
                self._stages.labels(record.model, stage).observe(ms / 1000)
        # A fleet sends hundreds of frames a second, so successful and dropped frames are counted, but not logged.
        if record.protocol != "stream" or code not in ("ok", "dropped"):
            log.info(
                "request",
                extra={"fields": vars(record) | {"code": code, "ms": (time.time_ns() - start_ns) // 1000 / 1000}},
            )
        if self._traces:
            self._traces.record_span(record, code, start_ns, headers)

    def close(self) -> None:
        if self._traces:
            self._traces.provider.shutdown()


class _TraceExporter:
    def __init__(self, endpoint: str) -> None:
        from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter
        from opentelemetry.sdk.resources import Resource
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor

        self.provider = TracerProvider(resource=Resource.create({"service.name": "pointserve"}))
        self.provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(endpoint, timeout=3)))
        self._tracer = self.provider.get_tracer("pointserve")

    def record_span(self, record: RequestRecord, code: str, start_ns: int, headers: Mapping[str, str]) -> None:
        from opentelemetry.propagate import extract
        from opentelemetry.trace import SpanKind, StatusCode

        values: dict[str, Any] = {name: value for name, value in vars(record).items() if name != "timings_ms"}
        values |= {"code": code, **{f"{stage}_ms": ms for stage, ms in record.timings_ms.items()}}
        attributes = {f"pointserve.{name}": value for name, value in values.items()}
        span = self._tracer.start_span(record.task, extract(headers), SpanKind.SERVER, attributes, start_time=start_ns)
        if code not in ("ok", "dropped"):
            span.set_status(StatusCode.ERROR, code)
        span.end()
