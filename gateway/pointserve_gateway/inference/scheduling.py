"""Limiting the large requests that run at once, so that a backend always has workers left for small ones."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field


@dataclass(eq=False)
class _Request:
    memory: int
    started: asyncio.Event = field(default_factory=asyncio.Event)


class LargeRequestQueue:
    """Starts requests in FIFO order, within a number of slots and a total of memory. One alone can always run."""

    def __init__(self, get_slot_count: Callable[[], int], max_memory: int) -> None:
        self._get_slot_count, self._max_memory = get_slot_count, max_memory
        self._requests: deque[_Request] = deque()  # those running, then those waiting

    @asynccontextmanager
    async def acquire_slot(self, memory: int) -> AsyncIterator[None]:
        self._requests.append(request := _Request(memory))
        try:
            self._start_requests()
            await request.started.wait()
            yield
        finally:
            self._requests.remove(request)
            self._start_requests()

    def _start_requests(self) -> None:
        slot_count, total_memory = self._get_slot_count(), 0
        for index, request in enumerate(self._requests):
            total_memory += request.memory
            if index and (index >= slot_count or total_memory > self._max_memory):
                return
            request.started.set()
