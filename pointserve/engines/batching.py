"""Dynamic batching: concurrent small requests share one network call, with no queue delay."""

import threading
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future

import numpy as np

from pointserve.cloud import Array

Arrays = Mapping[str, Array]


class RequestBatcher[T, R]:
    """The first caller to find the network idle runs it on the requests that queued during the previous call."""

    def __init__(self, run_requests: Callable[[Sequence[T]], Sequence[R]], max_batch_size: int) -> None:
        self.run_requests, self.max_batch_size = run_requests, max_batch_size
        self._queue: deque[tuple[T, Future[R]]] = deque()
        self._network_lock = threading.Lock()

    def __call__(self, request: T) -> R:
        future: Future[R] = Future()
        self._queue.append((request, future))
        while not future.done():
            with self._network_lock:
                if not future.done():
                    self._run_batch()
        return future.result()

    def _run_batch(self) -> None:
        batch = [self._queue.popleft() for _ in range(min(len(self._queue), self.max_batch_size))]
        try:
            results = self.run_requests([request for request, _ in batch])
        except Exception as error:
            for _, future in batch:
                future.set_exception(error)
        else:
            for (_, future), result in zip(batch, results, strict=True):
                future.set_result(result)


class DynamicBatcher(RequestBatcher[Arrays, tuple[Arrays, int]]):
    """Stacks inputs of one shape. A call returns one item's outputs, without a batch axis, and its batch's size."""

    def __init__(self, network: Callable[[Arrays], Arrays], max_batch_size: int) -> None:
        super().__init__(self._run_stacked, max_batch_size)
        self.network = network

    def _run_stacked(self, batch: Sequence[Arrays]) -> list[tuple[Arrays, int]]:
        outputs = self.network({name: np.stack([inputs[name] for inputs in batch]) for name in batch[0]})
        return [({name: values[i] for name, values in outputs.items()}, len(batch)) for i in range(len(batch))]
