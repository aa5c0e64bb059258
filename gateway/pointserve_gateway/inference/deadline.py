"""A request's deadline and stage timings."""

import asyncio
import time
from collections.abc import Awaitable

from pointserve.errors import DeadlineExceeded
from pointserve.result import Result
from pointserve_gateway.telemetry import RequestRecord


async def await_with_timeout[T](work: Awaitable[T], timeout_s: float) -> T:
    try:
        return await asyncio.wait_for(work, timeout_s)
    except TimeoutError:
        raise DeadlineExceeded("the model did not respond before the request's deadline") from None


class RequestTimer:
    def __init__(self, timeout_s: float) -> None:
        self._start, self._timeout_s, self._decode_ms = time.perf_counter(), timeout_s, 0.0

    def get_remaining_s(self) -> float:
        return self._timeout_s - (time.perf_counter() - self._start)

    def mark_decoded(self) -> None:
        self._decode_ms = self._get_elapsed_ms()

    def record_timings(self, record: RequestRecord, result: Result) -> Result:
        """Add the `decode` and `total` timings to `result`, and copy all of its timings to `record`."""
        timings_ms = {"decode": self._decode_ms, **result.timings_ms, "total": self._get_elapsed_ms()}
        record.timings_ms = result.timings_ms = timings_ms
        return result

    def _get_elapsed_ms(self) -> float:
        return round((time.perf_counter() - self._start) * 1000, 3)
