"""A stream of frames, which are pipelined and answered in order."""

import asyncio
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import count
from typing import Any

from pointserve.cloud import Cloud
from pointserve.errors import Busy, DeadlineExceeded, Dropped, InvalidInput, PointserveError
from pointserve.result import Result
from pointserve.sessions import create_frame_context, is_temporal
from pointserve.task import FrameContext, ModelClient
from pointserve_gateway.admission import Reservation
from pointserve_gateway.inference.gateway import Gateway
from pointserve_gateway.inference.request import LARGE_MESSAGE_BYTES, InferenceRequest, Upload
from pointserve_gateway.telemetry import RequestRecord, clear_tracebacks

WINDOW_SIZE = 4  # frames that are read and not yet answered
LATEST_ONLY_WINDOW_SIZE = 256  # larger, because a dropped frame holds no memory
READMISSION_DELAY_S = 0.01


@dataclass
class StreamFrame:
    id: str
    upload: Upload
    options: Mapping[str, str]
    timeout_s: float | None
    rejection_reason: str | None = None  # set if the message is invalid
    timestamp: float | None = None
    pose: tuple[float, ...] | None = None  # row-major; not validated yet
    arrived_at: float = field(default_factory=time.monotonic)


ReadFrame = Callable[[], Awaitable[StreamFrame | None]]  # returns None after the last frame


@dataclass
class _PendingFrame:
    frame: StreamFrame
    result: "asyncio.Future[Result]"
    index: int
    written: asyncio.Event = field(default_factory=asyncio.Event)  # set once the transport has taken its result
    started: asyncio.Event = field(default_factory=asyncio.Event)  # set once it has reached its session, or has failed

    def set_result(self, result: Result) -> None:
        self.frame.upload = Upload(b"")
        self.started.set()
        if not self.result.done():
            self.result.set_result(result)


class FrameStream:
    """A full server rejects no frame: the stream applies backpressure or, with `latest_only`, drops stale frames."""

    def __init__(
        self,
        gateway: Gateway,
        record: RequestRecord,
        headers: Mapping[str, str],
        first_frame: StreamFrame,
        latest_only: bool,
    ) -> None:
        self._gateway, self._record, self._headers = gateway, record, headers
        self._first_frame, self._latest_only = first_frame, latest_only
        self._request = gateway.resolve_request(record.task, first_frame.options, is_stream=True)
        self._is_temporal = is_temporal(self._request.options)
        task = self._request.task_handle.task
        self._sessions = {task.name: task.create_session(self._request.options)}  # and the delegate's, on first use
        self._admission = self._request.task_handle.admission  # of the task that ran the latest frame
        self._window = asyncio.Semaphore(LATEST_ONLY_WINDOW_SIZE if latest_only else WINDOW_SIZE)
        self._undispatched: asyncio.Queue[_PendingFrame] = asyncio.Queue()
        self._unanswered: asyncio.Queue[_PendingFrame | None] = asyncio.Queue()
        self._tasks: set[asyncio.Task[Any]] = set()
        self._running: dict[int, asyncio.Future[Result]] = {}  # the results of dispatched frames, by index
        self._last_cost = 0
        self._has_succeeded = False  # frames run one at a time until one has, so that the session has its state

    async def iter_results(self, read_frame: ReadFrame) -> AsyncGenerator[Result, None]:
        """At shutdown, answer the frames already read and then raise `Unavailable`, so that the sender reconnects."""
        reader = self._spawn_task(self._gateway.run_until_draining(self._read_frames(read_frame)))
        reader.add_done_callback(lambda _: self._unanswered.put_nowait(None))
        self._spawn_task(self._dispatch_frames())
        try:
            while pending := await self._unanswered.get():
                result = await pending.result
                result.frame_id = pending.frame.id
                yield result
                pending.written.set()
                self._window.release()
            reader.result()
        finally:
            for task in [*self._tasks]:
                task.cancel()

    def _spawn_task(self, coroutine: Coroutine[Any, Any, None]) -> "asyncio.Task[None]":
        task = asyncio.create_task(coroutine)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def _read_frames(self, read_frame: ReadFrame) -> None:
        frame: StreamFrame | None = self._first_frame
        indices = count()
        while frame:
            pending = _PendingFrame(frame, asyncio.get_running_loop().create_future(), next(indices))
            self._unanswered.put_nowait(pending)
            if self._latest_only and not self._undispatched.empty():
                self._drop_frame(self._undispatched.get_nowait(), frame)
            self._undispatched.put_nowait(pending)
            if frame.upload.size > LARGE_MESSAGE_BYTES:  # the buffer quota counts one such message per stream
                await asyncio.wait([pending.result])
            await self._window.acquire()
            frame = await read_frame()

    async def _dispatch_frames(self) -> None:
        while True:
            pending = await self._undispatched.get()
            if self._latest_only:  # it stays queued while it waits for capacity, so that a newer frame can replace it
                self._undispatched.put_nowait(pending)
            cost = self._last_cost or self._request.estimate_cost(pending.frame.upload.size)
            reservation = await self._wait_for_capacity(cost)
            if self._latest_only:
                pending = self._undispatched.get_nowait()
            self._running[pending.index] = pending.result
            task = self._spawn_task(self._process_frame(pending, reservation))
            task.add_done_callback(reservation.__exit__)  # also runs if the task is cancelled before it starts
            if self._latest_only:  # while the receiver does not read, further results would only age in the queue
                await pending.written.wait()
            elif not self._has_succeeded:
                await asyncio.wait([task])
            elif self._is_temporal:  # else a later frame could hold the capacity that this one needs, and wait for it
                await pending.started.wait()

    async def _wait_for_earlier_frames(self, frame_index: int) -> None:
        if earlier_results := [result for index, result in self._running.items() if index < frame_index]:
            await asyncio.wait(earlier_results)

    async def _wait_for_capacity(self, cost: int) -> Reservation:
        return await self._admission.wait_for_capacity(self._record.caller, cost)

    async def _process_frame(self, pending: _PendingFrame, reservation: Reservation) -> None:
        try:
            with self._gateway.telemetry.track_request(replace(self._record), self._headers) as record:
                result = await self._infer_frame(record, pending, reservation)
                self._has_succeeded = True
        except PointserveError as error:
            clear_tracebacks(error)
            result = Result(error=error)
        del self._running[pending.index]
        pending.set_result(result)

    async def _infer_frame(self, record: RequestRecord, pending: _PendingFrame, reservation: Reservation) -> Result:
        frame = pending.frame
        if frame.rejection_reason:
            raise InvalidInput(frame.rejection_reason)
        if frame.options and frame.options != self._first_frame.options:
            raise InvalidInput("options are set by a stream's first frame; open another stream to change them")
        wait_for_earlier_frames = partial(self._wait_for_earlier_frames, pending.index)
        context = create_frame_context(pending.index, frame.timestamp, frame.pose, wait_for_earlier_frames)
        request = self._bind_session(self._request, context, pending.started)
        while True:
            with reservation:
                queued_s = time.monotonic() - frame.arrived_at
                timeout_s = None if frame.timeout_s is None else frame.timeout_s - queued_s
                if timeout_s is not None and timeout_s <= 0:
                    raise DeadlineExceeded(f"the frame's timeout of {frame.timeout_s:g} s expired while it was queued")
                try:
                    return (
                        await self._gateway.decode_and_infer(record, request, frame.upload, reservation, timeout_s)
                    )[0]
                except Busy:  # it costs more than the previous frame, whose cost was reserved
                    if self._is_temporal and pending.started.is_set():  # a session must not receive a frame twice
                        raise
                finally:
                    self._last_cost, self._admission = reservation.requested_cost, reservation.admission
            await asyncio.sleep(READMISSION_DELAY_S)
            reservation = await self._wait_for_capacity(reservation.requested_cost)

    def _bind_session(self, request: InferenceRequest, frame: FrameContext, started: asyncio.Event) -> InferenceRequest:
        task, service = request.task_handle.task, request.task_handle.service
        if task.name not in self._sessions:
            self._sessions[task.name] = task.create_session(request.options)
        request = replace(request, bind_delegate=partial(self._bind_session, frame=frame, started=started))
        if (session := self._sessions[task.name]) is None:
            return request

        async def call_session(model: ModelClient, cloud: Cloud, _options: Any) -> Result:
            started.set()
            return await session.handle_frame(service, model, cloud, frame)

        return replace(request, handler=call_session)

    def _drop_frame(self, pending: _PendingFrame, newer_frame: StreamFrame) -> None:
        error = Dropped(f"frame {newer_frame.id!r} arrived before this one started")
        self._gateway.telemetry.record_rejection(replace(self._record, model=self._request.model), self._headers, error)
        pending.set_result(Result(error=error))
