import asyncio
import threading
import time

import grpc
import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from pointserve import AsyncClient, errors
from pointserve.v1 import pointserve_pb2 as pb
from pointserve.v1.wire import SERVICE
from pointserve_gateway.inference.gateway import Gateway
from pointserve_gateway.inference.request import Upload
from pointserve_gateway.inference.streams import FrameStream, StreamFrame
from pointserve_gateway.settings import Settings
from pointserve_gateway.telemetry import RequestRecord
from pointserve_segmentation.schemas import SegmentOptions
from pointserve_segmentation.synthetic import generate_street_scan
from tests.support.servers import Server, wait_until


def stream_with_async_client(server, scans, **options):
    async def collect_results():
        async with AsyncClient(server.address) as client:
            return [result async for result in client.stream(scans, **options)]

    return asyncio.run(collect_results())


def stream_with_client(server, scans, **options):
    with server.create_client() as client:
        return list(client.stream(scans, **options))


@pytest.fixture(params=[stream_with_client, stream_with_async_client])
def stream(request, server):
    return lambda scans, **options: request.param(server, scans, **options)


def stream_raw_frames(server, frames):
    with grpc.insecure_channel(server.address) as channel:
        method = channel.stream_stream(f"/{SERVICE}/Stream", pb.Frame.SerializeToString, pb.FrameAnswer.FromString)
        return list(method(iter(frames)))


def make_frame(name, points, options=None, **fields):
    return pb.Frame(id=name, request=pb.Request(cloud=points.tobytes(), filename="a.bin", options=options), **fields)


def test_unsendable_frames_get_individual_errors(stream, scan, tmp_path):
    scan.tofile(tmp_path / "good.bin")
    frames = [
        ("a", tmp_path / "gone.bin"),
        ("b", tmp_path / "good.bin"),
        *[("c", None)] * 8,
        (7, np.ones(5)),
        ("e", scan),
    ]
    results = stream(frames)
    assert [result.frame_id for result in results] == [name for name, _ in frames]
    assert [result.error is None for result in results] == [False, True, *[False] * 9, True]
    assert "gone.bin" in str(results[0].error)
    assert np.array_equal(results[1].labels, results[-1].labels)


def test_source_error_is_raised_after_earlier_results(server, scan):
    def generate_frames():
        yield scan
        raise OSError("the sensor is unplugged")

    with server.create_client() as client:
        results = client.stream(generate_frames())
        assert next(results).error is None
        with pytest.raises(OSError, match="unplugged"):
            next(results)


def test_stream_accepts_no_frames_and_rejects_unknown_model(stream, scan):
    assert stream([]) == []
    with pytest.raises(errors.NotFound):
        stream([scan], model="nope")


def test_frame_result_matches_unary_request(stream, segment, scan):
    tilted = scan.copy()
    tilted[:, :3] = Rotation.from_euler("y", 15, degrees=True).apply(scan[:, :3].copy())
    frames = [tilted, scan, scan * np.float32([1, 1, 1, 255]), scan[:, [0, 2, 1, 3]] * np.float32([1, 1, -1, 1])]
    for result, points in zip(stream(frames), frames, strict=True):
        assert np.mean(result.labels == segment(points).labels) > 0.98


def test_session_state_is_settings_of_last_successful_frame(scan, tmp_path):
    session_states = []

    async def run_stream():
        gateway = Gateway(Settings(tasks=("segment",), data=tmp_path))
        await gateway.start_tasks()
        backend = gateway.task_handles["segment"].backend
        call_method = backend.call_method

        def record_session_state(model, method, arguments, call_options):
            assert arguments.options == SegmentOptions()
            session_states.append(arguments.session_state)
            return call_method(model, method, arguments, call_options)

        backend.call_method = record_session_state
        clouds = [scan, scan * np.float32([1, 1, 1, 255]), scan * np.nan, scan]
        frames = iter([StreamFrame("", Upload(points.tobytes(), "a.bin"), {}, None) for points in clouds])
        results, result_received = [], asyncio.Semaphore(0)

        async def read_frame():
            await result_received.acquire()
            return next(frames, None)

        async for result in FrameStream(
            gateway, RequestRecord("stream", "segment", ""), {}, next(frames), False
        ).iter_results(read_frame):
            results.append(result)
            result_received.release()
        await gateway.close()
        return results

    first, second, invalid, _ = asyncio.run(run_stream())
    assert invalid.error is not None and first.settings != second.settings
    assert session_states == [{}, first.settings, second.settings, second.settings]


@pytest.mark.parametrize("is_async", [False, True])
def test_latest_only_gives_slow_consumer_newest_result(server, scan, is_async):
    def count_results():
        return server.get_metric("pointserve_requests_total", protocol="stream", code="ok")

    initial_count, is_source_finished = count_results(), threading.Event()

    def generate_frames():
        for index in range(8):
            yield scan
            wait_until(lambda: count_results() > initial_count + index)  # noqa: B023
        is_source_finished.set()

    async def consume_results():
        async with AsyncClient(server.address) as client:
            results = client.stream(generate_frames(), latest_only=True)
            first = await anext(results)
            await asyncio.to_thread(is_source_finished.wait, 60)
            return [first, *[result async for result in results]]

    if is_async:
        results = asyncio.run(consume_results())
    else:
        with server.create_client() as client:
            stream = client.stream(generate_frames(), latest_only=True)
            results = [next(stream)]
            assert is_source_finished.wait(60)
            results += stream
    assert [result.frame_id for result in results] == list(range(8))
    assert all(isinstance(result.error, errors.Dropped) for result in results[1:5])
    assert results[-1].error is None


def test_latest_only_reports_dropped_frames(stream, server):
    def generate_frames():
        for _ in range(20):
            yield generate_street_scan()
            time.sleep(0.005)

    results = stream(generate_frames(), latest_only=True, votes=8)
    assert [result.frame_id for result in results] == list(range(20))
    assert {result.error and result.error.code for result in results} == {None, "dropped"}
    assert results[-1].error is None

    rejection_count = server.get_metric("pointserve_requests_total", code="invalid_input")
    burst = stream([generate_street_scan()] * 60, latest_only=True)  # faster than it can be sent
    assert [result.frame_id for result in burst] == list(range(60))
    assert server.get_metric("pointserve_requests_total", code="invalid_input") == rejection_count


def test_stream_protocol_works_with_raw_grpc(server, scan):
    slow_options = {"votes": "16"}
    frames = [
        make_frame("first", scan, slow_options),
        make_frame("late", scan, timeout_ms=1),
        make_frame("other", scan, {"votes": "2"}),
        make_frame("ok", scan),
    ]
    responses = stream_raw_frames(server, frames)
    assert [(response.id, response.error.code) for response in responses] == [
        ("first", ""),
        ("late", "deadline_exceeded"),
        ("other", "invalid_input"),
        ("ok", ""),
    ]
    assert responses[0].answer.arrays["labels"] == responses[3].answer.arrays["labels"]

    responses = stream_raw_frames(
        server,
        [
            make_frame("0", generate_street_scan(), slow_options, latest_only=True),
            *(make_frame(str(i), scan) for i in (1, 2, 3)),
        ],
    )
    assert [response.error.code for response in responses][1:] == ["dropped", "dropped", ""]


def test_closing_stream_early_releases_capacity(server, scan):
    with server.create_client() as client:
        results = client.stream(iter(lambda: [*scan[:2000]], None))
        next(results)
        results.close()
        wait_until(lambda: server.get_metric("pointserve_open_calls") + server.get_points_in_flight() == 0)


def test_malformed_frame_gets_individual_error(server, scan):
    messages = [make_frame("a", scan).SerializeToString(), b"\xff\xff", make_frame("b" * 999, scan).SerializeToString()]
    with grpc.insecure_channel(server.address) as channel:
        method = channel.stream_stream(f"/{SERVICE}/Stream", response_deserializer=pb.FrameAnswer.FromString)
        responses = list(method(iter([*messages, messages[0]])))
    assert [response.error.code for response in responses] == ["", "invalid_input", "invalid_input", ""]


@pytest.mark.parametrize("run_stream", [stream_with_client, stream_with_async_client])
def test_stream_resumes_after_idle_timeout(scan, run_stream):
    with Server("--timeout", 2) as server:

        def generate_frames_with_pause():
            yield scan[:2000]
            wait_until(lambda: server.get_metric("pointserve_requests_total", task="stream", code="unavailable"))
            yield scan[:2000]

        assert [result.error for result in run_stream(server, generate_frames_with_pause())] == [None, None]
