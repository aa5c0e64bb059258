"""A real server under overload, with stalled or disconnecting clients, and at shutdown."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import grpc
import httpx
import numpy as np
import pytest

from pointserve import errors
from pointserve.v1 import pointserve_pb2 as pb
from pointserve.v1.wire import CODE_TRAILER, SERVICE, SIZE_HEADER
from pointserve_segmentation.synthetic import generate_street_scan
from tests.gateway.saturation import saturate_server, send_request_headers
from tests.support.servers import Server, find_free_port, wait_until


@pytest.fixture(scope="module")
def small_server():
    """Saturated by two requests, or by three open calls from one caller."""
    limits = "--max-points-in-flight", 100_000, "--max-calls", 4, "--stall-timeout", 1, "--max-bytes", 30_000_000
    with Server(*limits) as server:
        yield server


def test_saturated_server_rejects_before_body_and_releases_capacity_on_disconnect(small_server, scan):
    with saturate_server(small_server):
        with send_request_headers(small_server, 4 * scan.nbytes, "votes=32") as connection:
            response = connection.recv(1000).lower()
        assert response.startswith(b"http/1.1 429") and b"retry-after" in response
        assert small_server.post_with_urllib(20_000_000, "votes=32") == 429
        with small_server.create_client(retries=0) as client, pytest.raises(errors.Busy):
            client.segment(scan, votes=32)
    assert small_server.get_metric("pointserve_requests_total", code="cancelled") == 2
    assert small_server.post(scan).status_code == 200


def test_other_address_is_admitted_while_one_saturates_server(small_server, scan):
    other_client = httpx.Client(
        base_url=small_server.url, transport=httpx.HTTPTransport(local_address="127.0.0.2"), timeout=60
    )
    with ThreadPoolExecutor() as pool:
        with saturate_server(small_server):
            initial_point_count = small_server.get_points_in_flight()
            assert small_server.post(scan, {"X-Forwarded-For": "127.0.0.3"}, votes=21).status_code == 429
            admitted = pool.submit(other_client.post, "/v1/segment?columns=4&votes=21", content=scan.tobytes())
            wait_until(lambda: small_server.get_points_in_flight() == initial_point_count + len(scan))
        assert admitted.result().status_code == 200


def test_scans_are_served_while_large_requests_saturate_server(small_server, scan):
    with saturate_server(small_server), small_server.create_client(retries=0) as client:
        for _ in range(3):
            assert small_server.post(scan).status_code == 200
            assert len(client.segment(scan).labels) == len(scan)
        assert [result.error for result in client.stream([scan] * 2)] == [None, None]


def test_client_retries_and_stream_waits_for_capacity(small_server, scan):
    initial_busy_count = small_server.get_metric("pointserve_requests_total", code="busy")
    with small_server.create_client() as client, ThreadPoolExecutor() as pool:
        with saturate_server(small_server):
            single = pool.submit(client.segment, scan, votes=21)
            streamed = pool.submit(list, client.stream([scan] * 2, votes=21))
            wait_until(lambda: small_server.get_metric("pointserve_requests_total", code="busy") > initial_busy_count)
        assert all(np.array_equal(result.labels, single.result().labels) for result in streamed.result())


def test_deadline_cancels_inference(small_server):
    with small_server.create_client() as client, pytest.raises(errors.DeadlineExceeded):
        client.segment(generate_street_scan(4.0), votes=32, timeout=0.3)
    wait_until(lambda: small_server.get_points_in_flight() == 0)
    assert json.loads(small_server.log.splitlines()[-1])["code"] in ("cancelled", "deadline_exceeded")


def test_stalled_upload_releases_buffer_quota(small_server, scan):
    size = 29_000_000
    with ExitStack() as stalled:
        connections = [stalled.enter_context(send_request_headers(small_server, size)) for _ in range(2)]
        for connection in connections:
            connection.sendall(bytes(size - 1))
        assert small_server.post(scan).status_code == 200  # stalled uploads reserve no points
        assert all(connection.recv(100).startswith(b"HTTP/1.1 408") for connection in connections)
    assert (
        small_server.post(np.zeros((size // 16, 4), np.float32)).status_code == 400
    )  # admitted, and found to be all zeros


def test_idle_calls_are_limited_and_time_out(scan):
    end_of_input = threading.Event()
    with Server("--max-calls", 4, "--timeout", 3) as server, grpc.insecure_channel(server.address) as channel:
        calls = [channel.stream_unary(f"/{SERVICE}/Segment").future(iter(end_of_input.wait, True)) for _ in range(3)]
        wait_until(lambda: server.get_metric("pointserve_open_calls") == 3)
        with server.create_client(retries=0) as client:
            with pytest.raises(errors.Busy, match="open calls"):
                client.segment(scan)
            assert {call.code() for call in calls} == {grpc.StatusCode.DEADLINE_EXCEEDED}
            assert len(client.segment(scan).labels) == len(scan)
        end_of_input.set()


def test_sigterm_completes_every_accepted_request(segment):
    points = generate_street_scan()
    with (
        Server("--max-points-in-flight", 10**8) as server,
        server.create_client(retries=0) as client,
        ThreadPoolExecutor(4) as pool,
    ):
        rest = [pool.submit(server.post, points, votes=6) for _ in range(2)]
        calls = [pool.submit(client.segment, points, votes=6) for _ in range(2)]
        wait_until(lambda: server.get_points_in_flight() == 4 * len(points))
        server.process.terminate()
        responses = [future.result().json()["labels"] for future in rest] + [future.result().labels for future in calls]
        assert server.process.wait(60) == 0
    expected = segment(points, votes=6).labels
    assert all(np.array_equal(labels, expected) for labels in responses)


@pytest.mark.parametrize("stop", ["terminate", "kill"])
def test_stream_resumes_after_server_restart(segment, scan, stop):
    port = find_free_port()
    shifted_scans = [scan + np.float32([0, 0, 1 + i / 100, 0]) for i in range(24)]
    with Server("--grpc-port", port) as first, first.create_client() as client:
        stream = client.stream(shifted_scans)
        results = [next(stream) for _ in range(3)]
        getattr(first.process, stop)()
        first.process.wait(60)
        with Server("--grpc-port", port):
            results += stream
    assert [(result.frame_id, len(result.labels)) for result in results] == [(i, len(scan)) for i in range(24)]
    for result, points in zip(results, shifted_scans, strict=True):
        assert np.mean(result.labels == segment(points).labels) > 0.95


def test_large_grpc_message_is_rejected_unread_when_buffer_quota_is_exhausted(scan):
    def make_size_metadata(size):
        return [(SIZE_HEADER, str(size))]

    request, end_of_input = (
        pb.Request(cloud=scan.tobytes(), options={"columns": "4"}).SerializeToString(),
        threading.Event(),
    )
    with Server("--max-bytes", 50 << 20) as server, grpc.insecure_channel(server.address) as channel:
        unary, streaming = (
            create_method(f"/{SERVICE}/Segment") for create_method in (channel.unary_unary, channel.stream_unary)
        )
        pending_call = streaming.future(iter(end_of_input.wait, True), metadata=make_size_metadata(50 << 20))
        wait_until(lambda: server.get_metric("pointserve_open_calls"))
        for size, code in ((40 << 20, "busy"), ("many", "invalid_input")):
            rejection = streaming.future(iter(end_of_input.wait, True), metadata=make_size_metadata(size)).exception()
            assert dict(rejection.trailing_metadata())[CODE_TRAILER] == code
        assert unary(request, metadata=make_size_metadata(len(request)))
        pending_call.cancel()
        end_of_input.set()
        wait_until(lambda: not server.get_metric("pointserve_open_calls"))
        assert unary(request, metadata=make_size_metadata(40 << 20))


def test_expired_client_deadlines_log_no_traceback(server, scan):
    request, log_offset = (
        pb.Request(cloud=scan.tobytes(), options={"columns": "4"}).SerializeToString(),
        len(server.log),
    )
    with grpc.insecure_channel(server.address) as channel, ThreadPoolExecutor(2) as pool:
        call = channel.unary_unary(f"/{SERVICE}/Segment").future
        failures = list(pool.map(lambda timeout_s: call(request, timeout_s).exception(), np.linspace(0.001, 0.03, 200)))
    assert grpc.StatusCode.DEADLINE_EXCEEDED in {failure.code() for failure in failures if failure}
    wait_until(lambda: server.get_points_in_flight() == 0)
    assert "Traceback" not in server.log[log_offset:]
