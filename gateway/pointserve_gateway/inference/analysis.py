"""Requests that decode a cloud before a model is selected: inspect, and analyze, which fans out to several tasks."""

import asyncio
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial

from pydantic import Field

from pointserve.cloud import Cloud
from pointserve.errors import Busy, InvalidInput, PointserveError, quote_truncated
from pointserve.result import Result
from pointserve.runtime.async_utils import run_in_thread
from pointserve.schemas import InspectOptions, Options, parse_options
from pointserve_gateway.admission import estimate_upload_cost
from pointserve_gateway.inference.deadline import RequestTimer, await_with_timeout
from pointserve_gateway.inference.gateway import Gateway
from pointserve_gateway.inference.inspection import inspect_cloud
from pointserve_gateway.inference.request import InferenceRequest, Upload
from pointserve_gateway.registry import TASKS
from pointserve_gateway.telemetry import RequestRecord, clear_tracebacks

MAX_TASK_COUNT = 8
MAX_TASK_NAME_LENGTH = 64
DECODE_OPTIONS = ("columns", "topic")  # the cloud is decoded once, so they cannot differ between tasks


class AnalyzeOptions(Options):
    tasks: str = Field(
        "",
        description="Comma-separated task names. Any other option goes to every task that accepts it, "
        "or to one task if written as TASK.OPTION.",
    )


def check_decode_capacity(gateway: Gateway, caller: str, byte_count: int) -> None:
    gateway.decode_admission.check_capacity(caller, estimate_upload_cost(byte_count))


async def inspect_upload[T](
    gateway: Gateway,
    record: RequestRecord,
    options: InspectOptions,
    encode_response: Callable[[Result, Cloud], T],
    upload: Upload,
    timeout_s: float | None = None,
) -> T:
    """`encode_response` runs on a worker thread, while the cloud still counts against the server's capacity."""

    def decode_and_inspect() -> T:
        cloud = gateway.decode_upload(upload, options, reservation)
        timer.mark_decoded()
        record.points = len(cloud)
        return encode_response(timer.record_timings(record, inspect_cloud(cloud, options)), cloud)

    timer = gateway.start_timer(timeout_s)
    with gateway.decode_admission.reserve_capacity(record.caller, estimate_upload_cost(upload.size)) as reservation:
        return await await_with_timeout(run_in_thread(decode_and_inspect), timer.get_remaining_s())


class MultiTaskRequest:
    """Several tasks on one cloud. An error in one task becomes that task's result, and does not affect the others."""

    def __init__(
        self, gateway: Gateway, record: RequestRecord, headers: Mapping[str, str], raw_options: Mapping[str, str]
    ) -> None:
        self._gateway, self._record, self._headers = gateway, record, headers
        common_options = {name: raw_options[name] for name in AnalyzeOptions.model_fields if name in raw_options}
        self._options = parse_options(AnalyzeOptions, common_options)
        self._requests: dict[str, InferenceRequest | PointserveError] = {}
        routable_options = {name: value for name, value in raw_options.items() if name != "tasks"}
        for task_name, task_options in self._route_options(routable_options).items():
            try:
                self._requests[task_name] = gateway.resolve_request(task_name, task_options)
            except PointserveError as error:
                self._requests[task_name] = error

    def check_capacity(self, byte_count: int) -> None:
        """Raise `Busy`, before the body is read, if no task has capacity."""
        check_decode_capacity(self._gateway, self._record.caller, byte_count)
        requests = [request for request in self._requests.values() if isinstance(request, InferenceRequest)]
        rejections = []
        for request in requests:
            try:
                request.check_capacity(self._record.caller, byte_count)
            except Busy as rejection:
                rejections.append(rejection)
        if rejections and len(rejections) == len(requests):
            raise rejections[0]

    async def run_tasks(self, upload: Upload, timeout_s: float | None = None) -> dict[str, Result]:
        gateway, timer = self._gateway, self._gateway.start_timer(timeout_s)
        cost = estimate_upload_cost(upload.size)
        with gateway.decode_admission.reserve_capacity(self._record.caller, cost) as reservation:
            cloud = await run_in_thread(partial(gateway.decode_upload, upload, self._options, reservation))
        timer.mark_decoded()
        self._record.points = len(cloud)
        results = await asyncio.gather(*(self._run_task(task_name, cloud, timer) for task_name in self._requests))
        return dict(zip(self._requests, results, strict=True))

    async def _run_task(self, task_name: str, cloud: Cloud, timer: RequestTimer) -> Result:
        request = self._requests[task_name]
        if isinstance(request, PointserveError):
            return Result(error=request)
        record, cost = (
            replace(self._record, task=task_name, model=request.model),
            request.estimate_point_cost(len(cloud)),
        )
        try:
            with (
                self._gateway.telemetry.track_request(record, self._headers),
                request.task_handle.admission.reserve_capacity(record.caller, cost) as reservation,
            ):
                return await self._gateway.run_inference(record, request, cloud, timer, reservation)
        except PointserveError as error:
            clear_tracebacks(error)
            return Result(error=error)

    def _route_options(self, raw_options: Mapping[str, str]) -> dict[str, dict[str, str]]:
        """Return the options of each requested task, by task name."""
        task_names = (name.strip().lower() for name in self._options.tasks.split(","))
        options_by_task: dict[str, dict[str, str]] = {name: {} for name in task_names if name}
        if not 0 < len(options_by_task) <= MAX_TASK_COUNT or max(map(len, options_by_task)) > MAX_TASK_NAME_LENGTH:
            raise InvalidInput(
                f"got tasks={quote_truncated(self._options.tasks)}; name some of {','.join(self._gateway.task_handles)}"
            )
        for key in sorted(raw_options, key=lambda key: "." in key):  # TASK.OPTION overrides OPTION
            (prefix, _, option), value = key.rpartition("."), raw_options[key]
            recipients = [
                name
                for name in options_by_task
                if (name == prefix if prefix else self._is_option_accepted(name, option, value))
            ]
            if not recipients or (prefix and option in DECODE_OPTIONS):
                raise InvalidInput(
                    f"{quote_truncated(f'{key}={value}')} is for none of the tasks; an option goes to every task that "
                    "accepts it, or to one as TASK.OPTION, and `columns` and `topic` go to all"
                )
            for name in recipients:
                options_by_task[name][option] = value
        return options_by_task

    def _is_option_accepted(self, task_name: str, option: str, value: str) -> bool:
        handle = self._gateway.task_handles.get(task_name)
        if handle is None:  # that task fails alone, so its options must not fail the whole request
            return task_name not in TASKS or option in TASKS[task_name].options.model_fields
        if option == "model":
            return value in handle.backend.models or value in handle.backend.excluded_cards
        return option in handle.task.options.model_fields
