"""A thread pool that shares the CPU cores between concurrent requests."""

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path


def get_cpu_limit() -> int:
    """Return the number of cores that this process may use, given its CPU affinity and cgroup quota."""
    core_count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quota_path = Path("/sys/fs/cgroup/cpu.max")
    if quota_path.exists():
        quota, period = quota_path.read_text().split()
        if quota != "max":
            core_count = min(core_count, max(1, round(int(quota) / int(period))))
    return core_count


class ComputePool:
    """Runs work on the calling thread and up to `size - 1` worker threads.

    The caller never waits for a worker that is busy with another request: it runs the queued work itself.
    """

    def __init__(self, size: int = 1) -> None:
        self.size = size
        self._executor = ThreadPoolExecutor(max(1, size - 1), "compute")
        self._reserved_threads: set[int] = set()

    @contextmanager
    def reserve_thread(self) -> Iterator[None]:
        """Count the calling thread's core as busy inside the context, so that other requests use one worker fewer."""
        self._reserved_threads.add(threading.get_ident())
        try:
            yield
        finally:
            self._reserved_threads.discard(threading.get_ident())

    @property
    def available_thread_count(self) -> int:
        """The number of threads that a request should use now, including its own."""
        return max(1, self.size - max(len(self._reserved_threads) - 1, 0))

    def map[T, R](self, function: Callable[[T], R], items: Sequence[T]) -> list[R]:
        """Apply `function`, which should release the GIL, to `items` in parallel. Results keep the input order."""
        pending = iter(enumerate(items))
        results: dict[int, R] = {}

        def drain_items() -> None:
            for index, item in pending:
                results[index] = function(item)

        futures = [self._executor.submit(drain_items) for _ in range(min(self.available_thread_count, len(items)) - 1)]
        drain_items()
        for future in futures:
            if not future.cancel():
                future.result()
        return [results[index] for index in range(len(items))]

    def submit_or_defer[R](self, function: Callable[[], R]) -> Callable[[], R]:
        """Submit `function` to a worker, and return a callable that gives its result.

        If no worker has started `function` by then, the callable runs it on the calling thread.
        """
        if self.available_thread_count == 1:
            return function
        future = self._executor.submit(function)
        return lambda: function() if future.cancel() else future.result()
