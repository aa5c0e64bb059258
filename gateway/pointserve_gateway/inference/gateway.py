"""The request path that every transport shares: resolve the model, admit, decode, infer."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from pointserve.cloud import Cloud, check_byte_count, check_image_count, check_point_count
from pointserve.engines import EngineConfig
from pointserve.errors import InvalidInput, NotFound, Unavailable, quote_truncated
from pointserve.formats import is_cheap_to_read, read_cloud
from pointserve.models.card import Card
from pointserve.models.commercial_use import select_permitted_model
from pointserve.models.repository import ModelRepository, create_exclusion_error
from pointserve.result import Result
from pointserve.runtime.async_utils import run_in_thread, run_until_interrupted
from pointserve.runtime.compute_pool import ComputePool
from pointserve.schemas import Options, parse_options
from pointserve.sessions import reject_temporal
from pointserve.task import Delegation, Service, ServiceConfig, Task
from pointserve_gateway.admission import BYTES_PER_POINT, AdmissionController, Quota, Reservation
from pointserve_gateway.auth import Authenticator
from pointserve_gateway.backends import Backend
from pointserve_gateway.backends.embedded import EmbeddedBackend
from pointserve_gateway.inference.deadline import RequestTimer, await_with_timeout
from pointserve_gateway.inference.request import InferenceRequest, TaskHandle, Upload
from pointserve_gateway.inference.scheduling import LargeRequestQueue
from pointserve_gateway.registry import TASKS
from pointserve_gateway.settings import Settings
from pointserve_gateway.telemetry import RequestRecord, Telemetry

MAX_INLINE_POINTS = 300_000  # for model selection on the event loop
DEFAULT_DECODE_CAPACITY = 2_000_000  # points


def _create_backend(task: Task, settings: Settings, engine_config: EngineConfig) -> Backend:
    if settings.get_triton_addresses(task.name):
        from pointserve_gateway.backends.triton.backend import TritonBackend

        return TritonBackend(task, settings)
    defaults = {name: model for name, model in settings.defaults.items() if name == task.name}
    repository = ModelRepository(settings.models, settings.bundled, defaults, [task.name], settings.commercial_only)
    return EmbeddedBackend(task, repository, engine_config)


def _list_servable_tasks(tasks: Mapping[str, Task], settings: Settings, repository: ModelRepository) -> list[str]:
    """List the tasks with a local model or a Triton address. If none has, list all, so that loading reports it."""
    return [
        name
        for name in tasks
        if name in repository.defaults or settings.is_task_required(name) or settings.get_triton_addresses(name)
    ] or [*tasks]


def _get_cards(backend: Backend) -> dict[str, Card]:
    return {name: model_info.card for name, model_info in backend.models.items()}


class Gateway:
    def __init__(self, settings: Settings, tasks: Mapping[str, Task] = TASKS) -> None:
        self.settings = settings
        self.authenticator = Authenticator(settings)
        self.telemetry = Telemetry(settings.otlp_endpoint)
        self.draining = asyncio.Event()
        self.call_quota = Quota(settings.max_calls, max(1, settings.max_calls * 3 // 4), "open calls")
        self.buffer_quota = Quota(
            2 * settings.max_bytes + (80 << 20), settings.max_bytes + (48 << 20), "bytes buffered", headroom=16 << 20
        )
        self.telemetry.open_calls.set_function(lambda: self.call_quota.used)
        engine_config = EngineConfig(settings.engine, ComputePool(settings.threads), data_directory=settings.data)
        self.task_handles: dict[str, TaskHandle] = {}
        self.excluded_tasks: dict[str, list[str]] = {}  # the tasks and models that --commercial-only omits entirely
        for name in settings.tasks or self._select_tasks(tasks):
            backend = _create_backend(tasks[name], settings, engine_config)
            service = tasks[name].create_service(ServiceConfig(settings.data, settings.redis))
            self.task_handles[name] = self._create_task_handle(tasks[name], service, backend, name)
        self._slow_task_handles: dict[str, TaskHandle] = {}  # so that slow requests never use up the others' capacity
        # For requests that are decoded before a model is selected: inspect and analyze.
        self.decode_admission = AdmissionController(
            lambda: settings.max_points_in_flight or DEFAULT_DECODE_CAPACITY, settings.max_points
        )

    def _select_tasks(self, tasks: Mapping[str, Task]) -> list[str]:
        """Return the names of the tasks to serve, and record `excluded_tasks`."""
        settings = self.settings
        repository = ModelRepository(settings.models, settings.bundled, commercial_only=settings.commercial_only)
        task_names = _list_servable_tasks(tasks, settings, repository)
        for name in tasks.keys() - task_names:
            if excluded_cards := repository.get_excluded_cards(name):
                self.excluded_tasks[name] = list(excluded_cards)
        return task_names

    def _create_task_handle(self, task: Task, service: Service, backend: Backend, metric_label: str) -> TaskHandle:
        admission = AdmissionController(
            lambda: self.settings.max_points_in_flight or backend.get_capacity(), self.settings.max_points
        )
        self.telemetry.in_flight.labels(metric_label).set_function(admission.count_points_in_flight)
        self.telemetry.capacity.labels(metric_label).set_function(admission.get_capacity)
        large_requests = LargeRequestQueue(backend.get_large_slot_count, self.settings.max_points)
        return TaskHandle(task, service, backend, admission, large_requests)

    async def start_tasks(self) -> None:
        for handle in self.task_handles.values():
            await handle.backend.start()
            await handle.service.warm_up()

    async def close(self) -> None:
        for handle in self.task_handles.values():
            await handle.backend.close()
        self.telemetry.close()

    def get_unready_reason(self, any_task: bool = False) -> str | None:
        """Return None if every task's default model responds or, with `any_task`, if one does."""
        if self.draining.is_set():
            return "the server is shutting down"
        unready = [name for name, handle in self.task_handles.items() if not handle.backend.is_ready()]
        if len(unready) < len(self.task_handles) and (any_task or all(map(self._has_no_model, unready))):
            return None
        return f"the default model is not responding for: {', '.join(unready)}"

    def _has_no_model(self, task_name: str) -> bool:
        backend = self.task_handles[task_name].backend
        return not self.settings.is_task_required(task_name) and not backend.models and backend.is_responding()

    def list_models(self) -> list[dict[str, Any]]:
        return [
            {
                "name": name,
                "default": name == backend.get_default_model(),
                "backend": backend.name,
                "engine": engine,
                **card.model_dump(),
            }
            for backend in (handle.backend for handle in self.task_handles.values())
            for name, (card, engine) in backend.models.items()
        ]

    def get_task_handle(self, task_name: str) -> TaskHandle:
        if task_name in self.excluded_tasks:
            raise create_exclusion_error(task_name, self.excluded_tasks[task_name])
        if task_name not in self.task_handles:
            raise NotFound(
                f"this server has no task {quote_truncated(task_name)}; it has: {', '.join(self.task_handles)}"
            )
        return self.task_handles[task_name]

    def resolve_request(
        self, task_name: str, raw_options: Mapping[str, Any], is_stream: bool = False
    ) -> InferenceRequest:
        """Validate `raw_options`, and select the model as far as they determine it."""
        handle = self.get_task_handle(task_name)
        task, backend = handle.task, handle.backend
        options, cards, default = (
            parse_options(task.options, raw_options),
            _get_cards(backend),
            backend.get_default_model(),
        )
        if not is_stream:
            reject_temporal(options)
        if task.delegation and options.model and options.model in self._get_delegate_cards(handle):
            return self._resolve_delegate(task.delegation, options)
        excluded_cards = backend.excluded_cards
        model = options.model or (default and task.select_default_model(options, cards | excluded_cards, default))
        if excluded_cards and backend.is_responding() and (not model or model in excluded_cards):
            raise create_exclusion_error(task_name, [model] if model else excluded_cards)
        if not model and self._has_no_model(task_name):
            raise NotFound(f"this server has no model for {task_name}")
        if not model or (model not in cards and not backend.is_ready()):
            raise Unavailable(f"the models for {task_name} are not responding yet; retry in a moment")
        if model not in cards:
            task.select_default_model(options, cards, default or "")  # may raise a more specific error
            raise NotFound(f"there is no model {quote_truncated(model)} for {task_name}; there are: {', '.join(cards)}")
        if task.uses_slow_queue(options):
            if task_name not in self._slow_task_handles:
                slow_handle = self._create_task_handle(task, handle.service, backend, f"{task_name}-slow")
                self._slow_task_handles[task_name] = slow_handle
            handle = self._slow_task_handles[task_name]
        return InferenceRequest(handle, model, cards[model], options, handle.service.handle_request)

    def _get_delegate_cards(self, handle: TaskHandle) -> dict[str, Card]:
        """Return the cards of the models to which a task may delegate; none if this server lacks the other task."""
        delegation = handle.task.delegation
        if delegation is None or delegation.task_name not in self.task_handles:
            return {}
        cards = delegation.filter_cards(_get_cards(self.task_handles[delegation.task_name].backend))
        return {name: card for name, card in cards.items() if name not in handle.backend.models}

    def _resolve_delegate(self, delegation: Delegation, options: Options) -> InferenceRequest:
        raw_options = delegation.convert_options(options)
        return self.resolve_request(delegation.task_name, raw_options, is_stream=True)  # `temporal` is already checked

    async def _select_model(self, request: InferenceRequest, cloud: Cloud) -> InferenceRequest:
        """Return the request for the model that fits `cloud`, which may be of the task's delegate."""
        task, delegate_cards = request.task_handle.task, self._get_delegate_cards(request.task_handle)
        cards = _get_cards(request.task_handle.backend) | {request.model: request.card} | delegate_cards
        is_small = len(cloud) <= MAX_INLINE_POINTS and not cloud.crs
        excluded_cards = request.task_handle.backend.excluded_cards
        select = partial(select_permitted_model, task, cloud, request.options, cards, request.model, excluded_cards)
        model = await run_in_thread(select, is_small)
        if task.delegation and model in delegate_cards:
            delegate = self._resolve_delegate(task.delegation, request.options)
            return await self._select_model(request.bind_delegate(delegate), cloud)
        return request if model == request.model else replace(request, model=model, card=cards[model])

    def get_result_card(self, request: InferenceRequest, result: Result) -> Card:
        """Return the card of the model that produced `result`, which the cloud's scene type may have selected."""
        cards = _get_cards(request.task_handle.backend) | self._get_delegate_cards(request.task_handle)
        return cards.get(result.model, request.card)

    def check_size(self, byte_count: int) -> None:
        check_byte_count(byte_count, self.settings.max_bytes)

    async def run_until_draining[T](self, work: Awaitable[T]) -> T:
        """Await `work`, or raise `Unavailable` at shutdown. For waits that hold no accepted request."""
        error = Unavailable("the server is shutting down; reconnect, and resend the unanswered requests")
        return await run_until_interrupted(work, self.draining.wait(), error)

    def start_timer(self, timeout_s: float | None) -> RequestTimer:
        return RequestTimer(self.settings.timeout if timeout_s is None else min(timeout_s, self.settings.timeout))

    async def decode_and_infer(
        self,
        record: RequestRecord,
        request: InferenceRequest,
        upload: Upload,
        reservation: Reservation,
        timeout_s: float | None = None,
    ) -> tuple[Result, Cloud]:
        timer, record.model = self.start_timer(timeout_s), request.model
        if upload.images and request.task_handle.task.accepts_images and not len(upload.data):
            cloud = self._accept_images(request, upload, reservation)
        else:
            decode = partial(self.decode_upload, upload, request.options, reservation, request.estimate_point_cost)
            cloud = await run_in_thread(decode, is_cheap_to_read(upload.data, upload.filename))
        timer.mark_decoded()
        return await self.run_inference(record, request, cloud, timer, reservation), cloud

    async def run_inference(
        self,
        record: RequestRecord,
        request: InferenceRequest,
        cloud: Cloud,
        timer: RequestTimer,
        reservation: Reservation,
    ) -> Result:
        """Select the model for the decoded `cloud`, update `reservation` to its cost, and call the handler."""

        async def call_handler() -> Result:
            model = request.create_model_client(timer.get_remaining_s(), reservation.is_large)
            return await request.handler(model, task.select_input_fields(cloud), request.options)

        async def call_handler_in_large_slot() -> Result:
            async with request.task_handle.large_requests.acquire_slot(work.memory):
                return await call_handler()

        record.points = len(cloud)
        if not request.options.model:
            request = await self._select_model(request, cloud)
            record.model = request.model
        task, admission = request.task_handle.task, request.task_handle.admission
        work = await run_in_thread(partial(task.estimate_work, cloud, request.options, request.card), not cloud.crs)
        point_count = len(cloud) or reservation.point_count  # a clip has no points
        admission.transfer_reservation(reservation, work.cost)
        admission.update_cost(reservation, work.cost, point_count)
        pending = call_handler_in_large_slot() if reservation.is_large else call_handler()
        return timer.record_timings(record, await await_with_timeout(pending, timer.get_remaining_s()))

    def decode_upload(
        self, upload: Upload, options: Options, reservation: Reservation, get_cost: Callable[[int], int] = int
    ) -> Cloud:
        """Decode `upload`. `reservation` is updated from the file's header, before any point is read."""

        def check_limits(point_count: int, byte_count: int = 0) -> None:
            check_point_count(point_count, self.settings.max_points)
            self.check_size(byte_count)
            cost = get_cost(max(point_count, byte_count // BYTES_PER_POINT))
            reservation.admission.update_cost(reservation, cost, point_count)

        if upload.images:
            raise InvalidInput("images are only for locating in a map, in place of a cloud; send a cloud as file")
        self.check_size(upload.size)
        return read_cloud(upload.data, upload.filename, options.columns, check_limits, options.topic)

    def _accept_images(self, request: InferenceRequest, upload: Upload, reservation: Reservation) -> Cloud:
        self.check_size(upload.size)
        check_image_count(len(upload.images))
        point_count = min(upload.size // BYTES_PER_POINT, self.settings.max_points)
        reservation.admission.update_cost(reservation, request.estimate_cost(upload.size), point_count)
        return Cloud.from_images(upload.images)
