"""The client's result queue, and how long a stream retries."""

import asyncio
from types import SimpleNamespace

import grpc
import pytest

from pointserve import AsyncClient, Client, errors
from pointserve.client.base import RetryState
from pointserve.client.result_queue import MAX_UNREAD_RESULTS, ResultQueue
from pointserve.client.stream_state import LATEST_ONLY_WINDOW_SIZE, StreamState
from pointserve.result import Result
from tests.support.servers import Server, find_free_port


@pytest.fixture(scope="module")
def connection_failure():
    with grpc.insecure_channel(f"127.0.0.1:{find_free_port()}") as channel:
        return channel.unary_unary("/none/None").future(b"").exception()


def sum_backoffs(retry_state, failure):
    total_s = 0
    with pytest.raises(errors.Unavailable):
        while True:
            total_s += retry_state.get_backoff_or_raise(failure)
    return total_s


def test_stream_retries_for_minutes_only_after_a_response(connection_failure):
    default, explicit = RetryState("host:1", None, None), RetryState("host:1", 2, None)
    assert sum_backoffs(default, connection_failure) < 20
    for _ in range(2):
        default.record_response()
        assert 290 < sum_backoffs(default, connection_failure) <= 300
    explicit.record_response()
    assert sum_backoffs(explicit, connection_failure) < 1


def test_both_clients_survive_more_failures_than_the_default_retries(scan, monkeypatch):
    monkeypatch.setattr("pointserve.client.base.MAX_BACKOFF_S", 0.005)  # ten retries then end before a restart
    port, frames = find_free_port(), [scan[:2000]] * 10

    async def run_streams():
        with Server("--grpc-port", port) as first, Client(first.address) as client:
            async with AsyncClient(first.address) as async_client:
                stream, async_stream = client.stream(frames), async_client.stream(frames)
                results, async_results = [next(stream)], [await anext(async_stream)]
                first.kill()
                with await asyncio.to_thread(Server, "--grpc-port", port):
                    return [*results, *stream], async_results + [result async for result in async_stream]

    for results in asyncio.run(run_streams()):
        assert [(result.frame_id, result.error) for result in results] == [(index, None) for index in range(10)]


def test_outage_does_not_block_live_source(scan):
    state = StreamState("segment", {}, True, None, False)
    for index in range(2 * LATEST_ONLY_WINDOW_SIZE):
        state.enqueue_frame(state.encode_frame(scan[:1]))
        assert state.can_read_source()
        if index:
            assert state.pop_result().frame_id == index - 1


@pytest.mark.parametrize("is_slow_on_errors", [False, True])
def test_slow_consumer_keeps_receiving_newest_result(monkeypatch, is_slow_on_errors):
    queue, frame_count, results = ResultQueue(latest_only=True), 0, []
    monkeypatch.setattr("pointserve.client.result_queue.time", SimpleNamespace(monotonic=lambda: frame_count / 10))
    while frame_count < 200:
        if not results or results[-1].error is None or is_slow_on_errors:
            for _ in range(4):
                queue.push_result(Result(frame_id=frame_count))
                frame_count += 1
        results.append(queue.pop_result())
        assert results[-1].error or results[-1].frame_id == frame_count - 1
    frame_ids, successes = (
        [result.frame_id for result in results],
        [result for result in results if result.error is None],
    )
    assert len(successes) >= 15
    assert frame_ids == (sorted(set(frame_ids)) if is_slow_on_errors else list(range(len(results))))
    assert all(bool(result.warnings) == is_slow_on_errors for result in successes)


def test_unread_results_are_bounded():
    queue = ResultQueue(latest_only=True)
    for index in range(2 * MAX_UNREAD_RESULTS):
        queue.push_result(Result(frame_id=index))
    assert len(queue) == MAX_UNREAD_RESULTS
