"""A validated request, and the per-task state that serves it."""

import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from pointserve.cloud import Cloud
from pointserve.models.card import Card
from pointserve.result import Result
from pointserve.schemas import Options
from pointserve.task import Method, ModelClient, Service, Task
from pointserve_gateway.admission import AdmissionController, Reservation, estimate_upload_cost
from pointserve_gateway.backends import Backend, CallOptions
from pointserve_gateway.inference.scheduling import LargeRequestQueue

LARGE_MESSAGE_BYTES = 32 << 20

RequestHandler = Callable[[ModelClient, Cloud, Any], Awaitable[Result]]  # as `Service.handle_request`


class Upload(NamedTuple):
    data: bytes | memoryview
    filename: str = ""
    images: tuple[bytes | memoryview, ...] = ()  # a camera clip, in place of `data`

    @property
    def size(self) -> int:
        return len(self.data) + sum(map(len, self.images))


@dataclass(frozen=True)
class TaskHandle:
    task: Task
    service: Service
    backend: Backend
    admission: AdmissionController
    large_requests: LargeRequestQueue


@dataclass(frozen=True)
class InferenceRequest:
    """A request whose options are validated and whose model is selected. Its cloud is not decoded yet."""

    task_handle: TaskHandle
    model: str
    card: Card
    options: Options
    handler: RequestHandler
    # Applied to the request that replaces this one if its cloud is delegated. A stream binds its session with it.
    bind_delegate: Callable[["InferenceRequest"], "InferenceRequest"] = lambda request: request

    def estimate_cost(self, byte_count: int) -> int:
        return estimate_upload_cost(byte_count, self.estimate_point_cost)

    def estimate_point_cost(self, point_count: int) -> int:
        return self.task_handle.task.estimate_cost(point_count, self.options)

    def check_capacity(self, caller: str, byte_count: int) -> None:
        self.task_handle.admission.check_capacity(caller, self.estimate_cost(byte_count))

    def reserve_capacity(self, caller: str, byte_count: int) -> Reservation:
        return self.task_handle.admission.reserve_capacity(caller, self.estimate_cost(byte_count))

    def create_model_client(self, timeout_s: float, is_large: bool = False) -> ModelClient:
        """All of the client's calls share `timeout_s`."""
        is_slow = self.task_handle.task.uses_slow_queue(self.options)
        call_options = CallOptions(time.monotonic() + timeout_s, is_large, is_slow)
        return _BackendModelClient(self.model, self.card, self.task_handle.backend, call_options)


@dataclass(frozen=True)
class _BackendModelClient:
    name: str
    card: Card
    backend: Backend
    call_options: CallOptions

    async def call_method[A, R](self, method: Method[A, R], arguments: A) -> R:
        return await self.backend.call_method(self.name, method, arguments, self.call_options)
