"""The blocking client."""

import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from functools import partial, wraps
from typing import Any, Concatenate, ParamSpec, TypeVar, cast

import grpc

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
from pointserve.result import Result
from pointserve.v1 import pointserve_pb2 as pb

P = ParamSpec("P")
T = TypeVar("T")


def _make_blocking_method(
    call: Callable[Concatenate[BaseClient, P], calls.Call[T]],
) -> Callable[Concatenate["Client", P], T]:
    """Wrap a generator from `calls` as a method that sends each request it yields."""

    @wraps(call)
    def run_call(self: "Client", /, *args: P.args, **kwargs: P.kwargs) -> T:
        generator, response = call(self, *args, **kwargs), None
        while True:
            try:
                request = generator.send(response)
            except StopIteration as stop:
                return cast(T, stop.value)
            response = self._call_with_retries(partial(self._send_request, request), request.timeout or self.timeout)

    return run_call


class Client(BaseClient):
    """A thread-safe gRPC client. It raises the exceptions in `pointserve.errors`.

    Every method that takes an array of points also takes `rgb`, their (N, 3) colours.
    """

    _grpc = grpc

    def __enter__(self) -> "Client":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._channel.close()

    segment = _make_blocking_method(calls.segment)
    instances = _make_blocking_method(calls.instances)
    classify = _make_blocking_method(calls.classify)
    parts = _make_blocking_method(calls.parts)
    inspect = _make_blocking_method(calls.inspect)
    analyze = _make_blocking_method(calls.analyze)
    models = _make_blocking_method(calls.models)
    locate = _make_blocking_method(calls.locate)
    put_submap = _make_blocking_method(calls.put_submap)
    submap = _make_blocking_method(calls.submap)
    delete_submap = _make_blocking_method(calls.delete_submap)
    submaps = _make_blocking_method(calls.submaps)
    maps = _make_blocking_method(calls.maps)
    map = _make_blocking_method(calls.map)
    delete_map = _make_blocking_method(calls.delete_map)
    reindex = _make_blocking_method(calls.reindex)

    def export_map(self, name: str, path: FilePath, *, timeout: float | None = None) -> None:
        """Write the map `name` to the file `path`. The client's default timeout does not apply."""

        def download_map(timeout_s: float | None) -> None:
            with open_atomically(path) as file:
                rpc = self._get_rpc("ExportMap", pb.MapReply)
                for chunk in rpc(encode_map_request(name), timeout=timeout_s, metadata=self._metadata):
                    file.write(chunk.file)

        self._call_with_retries(download_map, timeout)

    def import_map(self, name: str, path: FilePath, *, timeout: float | None = None, **options: Any) -> Json:
        """Import the file `path` atomically as the map `name`. With replace=True, it replaces an existing map."""

        def upload_map(timeout_s: float | None) -> Json:
            with open_input(path) as file:
                messages = iter_chunks(encode_map_request(name, **options), file)
                rpc = self._get_rpc("ImportMap", pb.MapReply)
                return decode_json_reply(rpc(messages, timeout=timeout_s, metadata=self._metadata))

        return self._call_with_retries(upload_map, timeout)

    def stream(
        self,
        scans: Iterable[StreamItem],
        *,
        task: str = "segment",
        latest_only: bool = False,
        timeout: float | None = None,
        **options: Any,
    ) -> Iterator[Result]:
        """Yield one result per scan, in order, reconnecting as needed. An invalid or dropped scan's has `error` set.

        With `latest_only`, a frame or an unread result that a newer one supersedes gets the error `Dropped`.
        `scans` is read on another thread. Pass `Frame`s to give timestamps and poses, and those or (frame id, scan)
        pairs to set each result's `frame_id`. With task="locate", `map` names the map; with `intrinsics` too, each scan
        is a clip's list of images.
        """
        state = StreamState(task, options, latest_only, timeout or self.timeout, self.compact)
        state_changed, cancellation = threading.Condition(), ExitStack()
        threading.Thread(target=_read_source, args=(scans, state, state_changed), daemon=True).start()
        threading.Thread(target=self._receive_responses, args=(state, state_changed, cancellation), daemon=True).start()
        try:
            while True:
                with state_changed:
                    state_changed.wait_for(state.can_pop_result)
                    result = state.pop_result()
                    state_changed.notify_all()
                if result is None:
                    return
                yield result
        finally:
            with state_changed:
                state.is_closed = True
                cancellation.close()
                state_changed.notify_all()

    def _receive_responses(
        self, state: StreamState, state_changed: threading.Condition, cancellation: ExitStack
    ) -> None:
        """Connect, reconnect on failure, and queue each response in `state`.

        This has its own thread, so that responses do not go stale in gRPC's buffers while the consumer is busy.
        """
        retry_state = self._create_retry_state(None)
        try:
            while True:
                with state_changed:  # wait for a frame, so that an idle source holds no call on the server
                    state_changed.wait_for(lambda: state.can_send(state.connection_id))
                    if state.is_closed:
                        return
                    frames = _iter_frames(state, state.connection_id, state_changed)
                    rpc = self._get_rpc("Stream", pb.FrameAnswer)
                    call = rpc(frames, metadata=self._make_metadata(state.get_next_frame_size()))
                    cancellation.callback(call.cancel)
                try:
                    for response in call:
                        retry_state.record_response()
                        with state_changed:
                            state.handle_response(response)
                            state_changed.notify_all()
                    return
                except grpc.RpcError as rpc_error:
                    backoff_s = retry_state.get_backoff_or_raise(rpc_error)
                finally:
                    with state_changed:
                        cancellation.close()
                        state.handle_disconnect()
                        state_changed.notify_all()
                time.sleep(backoff_s)
        except Exception as error:
            state.call_error = error
        finally:
            with state_changed:
                state.is_finished = True
                state_changed.notify_all()

    def _call_with_retries(self, attempt: Callable[[float | None], T], timeout: float | None) -> T:
        retry_state = self._create_retry_state(timeout)
        while True:
            try:
                return attempt(retry_state.get_remaining_s())
            except grpc.RpcError as rpc_error:
                time.sleep(retry_state.get_backoff_or_raise(rpc_error))


def _read_source(scans: Iterable[Any], state: StreamState, state_changed: threading.Condition) -> None:
    try:
        for item in scans:
            frame = state.encode_frame(item)
            with state_changed:
                state.enqueue_frame(frame)
                state_changed.notify_all()
                state_changed.wait_for(state.can_read_source)
            if state.is_closed:
                return
    except Exception as error:  # re-raised in the consumer, after the results of the earlier frames
        state.source_error = error
    finally:
        with state_changed:
            state.is_source_exhausted = True
            state_changed.notify_all()


def _iter_frames(state: StreamState, connection_id: int, state_changed: threading.Condition) -> Iterator[bytes]:
    while True:
        with state_changed:
            state_changed.wait_for(lambda: state.can_send(connection_id))
            payload = state.pop_next_payload(connection_id)
        if payload is None:
            return
        yield payload
