"""The queue of a stream's unread results."""

import time
from collections import deque

from pointserve import errors
from pointserve.result import Result

MAX_UNREAD_RESULTS = 2000  # with `latest_only`; more than the frames that one response can resolve
MAX_ERROR_RUN_S = 0.5  # how long the consumer may spend reading errors that precede a successful result


class ResultQueue:
    """A FIFO queue. With `latest_only` it holds one successful result at most: a newer one turns it into `Dropped`.

    A consumer that reads errors more slowly than they arrive would never reach that result, so errors are then omitted.
    """

    def __init__(self, latest_only: bool) -> None:
        self._latest_only = latest_only
        self._results: deque[Result] = deque()
        self._latest: Result | None = None  # the successful result in the queue
        self._error_run_start: float | None = None
        self._omitted_count = 0

    def __len__(self) -> int:
        return len(self._results)

    def push_result(self, result: Result) -> None:
        self._results.append(result)
        if not self._latest_only:
            return
        if result.error is None:
            if self._latest is not None:
                error = errors.Dropped("a newer result arrived before this one was read")
                index = next(i for i in range(-2, -len(self) - 1, -1) if self._results[i] is self._latest)
                self._results[index] = Result(frame_id=self._latest.frame_id, error=error)
            self._latest = result
        if len(self) > MAX_UNREAD_RESULTS:
            self._omit_oldest_result()

    def pop_result(self) -> Result:
        now = time.monotonic()
        if self._error_run_start is not None and now - self._error_run_start > MAX_ERROR_RUN_S:
            while self._latest is not None and self._results[0] is not self._latest:
                self._omit_oldest_result()
        result = self._results.popleft()
        if result is self._latest:
            if self._omitted_count:
                result.warnings.append(
                    f"{self._omitted_count} earlier frames have no result, since results are read too slowly"
                )
            self._latest, self._omitted_count = None, 0
        if result.error is None or not self._results:
            self._error_run_start = None
        elif self._error_run_start is None:
            self._error_run_start = now
        return result

    def _omit_oldest_result(self) -> None:
        if self._results.popleft() is self._latest:
            self._latest = None
        self._omitted_count += 1
