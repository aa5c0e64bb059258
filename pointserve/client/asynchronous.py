"""The asyncio client."""

import asyncio
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Coroutine, Iterable
from contextlib import suppress
from functools import partial, wraps
from typing import Any, Concatenate, ParamSpec, TypeVar, cast

import grpc
import grpc.aio

from pointserve.client import calls
from pointserve.client.base import BaseClient
from pointserve.client.frame import StreamItem
from pointserve.client.maps import (
    FilePath,
    Json,
    decode_json_reply,
    encode_map_request,
    iter_chunks,
    open_atomically,
    open_input,
)
from pointserve.client.stream_state import StreamState
from pointserve.errors import Cancelled
from pointserve.result import Result
from pointserve.v1 import pointserve_pb2 as pb

P = ParamSpec("P")
T = TypeVar("T")


def _make_async_method(
    call: Callable[Concatenate[BaseClient, P], calls.Call[T]],
) -> Callable[Concatenate["AsyncClient", P], Coroutine[Any, Any, T]]:
    """Wrap a generator from `calls` as a coroutine that sends each request it yields."""

    @wraps(call)
    async def run_call(self: "AsyncClient", /, *args: P.args, **kwargs: P.kwargs) -> T:
        generator, response = call(self, *args, **kwargs), None
        while True:
            try:
                request = generator.send(response)
            except StopIteration as stop:
                return cast(T, stop.value)
            response = await self._call_with_retries(
                partial(self._send_request, request), request.timeout or self.timeout
            )

    return run_call


class AsyncClient(BaseClient):
    """The asyncio version of `Client`, with the same methods. Create it inside the event loop that will use it."""

    _grpc = grpc.aio

    async def __aenter__(self) -> "AsyncClient":
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        await self._channel.close()

    segment = _make_async_method(calls.segment)
    instances = _make_async_method(calls.instances)
    classify = _make_async_method(calls.classify)
    parts = _make_async_method(calls.parts)
    inspect = _make_async_method(calls.inspect)
    analyze = _make_async_method(calls.analyze)
    models = _make_async_method(calls.models)
    locate = _make_async_method(calls.locate)
    put_submap = _make_async_method(calls.put_submap)
    submap = _make_async_method(calls.submap)
    delete_submap = _make_async_method(calls.delete_submap)
    submaps = _make_async_method(calls.submaps)
    maps = _make_async_method(calls.maps)
    map = _make_async_method(calls.map)
    delete_map = _make_async_method(calls.delete_map)
    reindex = _make_async_method(calls.reindex)

    async def export_map(self, name: str, path: FilePath, *, timeout: float | None = None) -> None:
        """See `Client.export_map`."""

        async def download_map(timeout_s: float | None) -> None:
            with open_atomically(path) as file:
                rpc = self._get_rpc("ExportMap", pb.MapReply)
                async for chunk in rpc(encode_map_request(name), timeout=timeout_s, metadata=self._metadata):
                    file.write(chunk.file)

        await self._call_with_retries(download_map, timeout)

    async def import_map(self, name: str, path: FilePath, *, timeout: float | None = None, **options: Any) -> Json:
        """See `Client.import_map`."""

        async def upload_map(timeout_s: float | None) -> Json:
            with open_input(path) as file:
                messages = iter_chunks(encode_map_request(name, **options), file)
                rpc = self._get_rpc("ImportMap", pb.MapReply)
                return decode_json_reply(await rpc(messages, timeout=timeout_s, metadata=self._metadata))

        return await self._call_with_retries(upload_map, timeout)

    async def stream(
        self,
        scans: Iterable[StreamItem] | AsyncIterable[StreamItem],
        *,
        task: str = "segment",
        latest_only: bool = False,
        timeout: float | None = None,
        **options: Any,
    ) -> AsyncIterator[Result]:
        """See `Client.stream`. `scans` may also be an asynchronous iterable."""
        state = StreamState(task, options, latest_only, timeout or self.timeout, self.compact)
        state_changed = asyncio.Event()
        reader = asyncio.create_task(_read_source(scans, state, state_changed))
        receiver = asyncio.create_task(self._receive_responses(state, state_changed))
        try:
            while True:
                await _wait_until(state_changed, state.can_pop_result)
                if (result := state.pop_result()) is None:
                    return
                state_changed.set()
                yield result
        finally:
            reader.cancel()
            receiver.cancel()

    async def _receive_responses(self, state: StreamState, state_changed: asyncio.Event) -> None:
        """Connect, reconnect on failure, and queue each response in `state`.

        This is a separate task, so that responses do not go stale in gRPC's buffers while the consumer is busy.
        """
        retry_state = self._create_retry_state(None)
        try:
            while True:
                await _wait_until(state_changed, lambda: state.can_send(state.connection_id))
                call = self._get_rpc("Stream", pb.FrameAnswer)(
                    metadata=self._make_metadata(state.get_next_frame_size())
                )
                sender = asyncio.create_task(_send_frames(call, state, state_changed))
                try:
                    async for response in call:
                        retry_state.record_response()
                        state.handle_response(response)
                        state_changed.set()
                    return
                except grpc.RpcError as rpc_error:
                    backoff_s = retry_state.get_backoff_or_raise(rpc_error)
                finally:
                    sender.cancel()
                    call.cancel()
                    state.handle_disconnect()
                await asyncio.sleep(backoff_s)
        except asyncio.CancelledError:  # gRPC also raises this in the calls of a closed channel
            state.call_error = Cancelled("the client was closed before the stream ended")
            raise
        except Exception as error:
            state.call_error = error
        finally:
            state.is_finished = True
            state_changed.set()

    async def _call_with_retries(self, attempt: Callable[[float | None], Awaitable[T]], timeout: float | None) -> T:
        retry_state = self._create_retry_state(timeout)
        while True:
            try:
                return await attempt(retry_state.get_remaining_s())
            except grpc.RpcError as rpc_error:
                await asyncio.sleep(retry_state.get_backoff_or_raise(rpc_error))


async def _wait_until(state_changed: asyncio.Event, predicate: Callable[[], bool]) -> None:
    while not predicate():
        state_changed.clear()
        await state_changed.wait()


async def _iter_async(scans: Iterable[Any] | AsyncIterable[Any]) -> AsyncIterator[Any]:
    if isinstance(scans, AsyncIterable):
        async for item in scans:
            yield item
        return
    items, sentinel = iter(scans), object()
    while (item := await asyncio.to_thread(next, items, sentinel)) is not sentinel:  # a sensor's iterator may block
        yield item


async def _read_source(scans: Any, state: StreamState, state_changed: asyncio.Event) -> None:
    try:
        async for item in _iter_async(scans):
            state.enqueue_frame(state.encode_frame(item))
            state_changed.set()
            await _wait_until(state_changed, state.can_read_source)
    except Exception as error:  # re-raised in the consumer, after the results of the earlier frames
        state.source_error = error
    state.is_source_exhausted = True
    state_changed.set()


async def _send_frames(call: Any, state: StreamState, state_changed: asyncio.Event) -> None:
    connection_id = state.connection_id
    with suppress(grpc.RpcError, asyncio.InvalidStateError):  # `_receive_responses` reports the call's status
        while True:
            await _wait_until(state_changed, lambda: state.can_send(connection_id))
            if (payload := state.pop_next_payload(connection_id)) is None:
                break
            await call.write(payload)
        await call.done_writing()
