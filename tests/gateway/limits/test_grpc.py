"""gRPC's buffering and compression limits, health and reflection."""

import signal
import sys
import time

import grpc
import psutil
import pytest
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub
from grpc_reflection.v1alpha.reflection_pb2 import ServerReflectionRequest
from grpc_reflection.v1alpha.reflection_pb2_grpc import ServerReflectionStub

from pointserve.v1 import pointserve_pb2 as pb
from pointserve.v1.wire import CODE_TRAILER, SERVICE, SIZE_HEADER
from pointserve_segmentation.synthetic import generate_street_scan
from tests.support.servers import Server

API_KEY = "a-key"
SERVING, NOT_SERVING = HealthCheckResponse.SERVING, HealthCheckResponse.NOT_SERVING


@pytest.fixture(scope="module")
def server_with_key():
    with Server("--api-key", API_KEY, "--max-calls", 4) as server:
        yield server


@pytest.fixture
def channel(server_with_key):
    with grpc.insecure_channel(server_with_key.address) as grpc_channel:
        yield grpc_channel


def assert_busy(call):
    with pytest.raises(grpc.RpcError) as rejection:
        next(call)
    assert (CODE_TRAILER, "busy") in rejection.value.trailing_metadata()


def test_health_check_reads_no_message(channel):
    check = channel.unary_unary("/grpc.health.v1.Health/Check", None, HealthCheckResponse.FromString)
    assert check(b"\xff" * 1000).status == SERVING


def test_reflection_requires_key(channel):
    def list_services(*metadata):
        requests = iter([ServerReflectionRequest(list_services="")])
        return next(ServerReflectionStub(channel).ServerReflectionInfo(requests, metadata=metadata))

    assert len(list_services(("authorization", f"Bearer {API_KEY}")).list_services_response.service) == 3
    with pytest.raises(grpc.RpcError) as rejection:
        list_services()
    assert rejection.value.code() == grpc.StatusCode.UNAUTHENTICATED


@pytest.mark.parametrize("compression", [grpc.Compression.Gzip, grpc.Compression.Deflate])
def test_compressed_request_gets_same_response(channel, compression):
    cloud = generate_street_scan(3.0)  # several steps of decompression
    request = pb.Request(cloud=cloud.tobytes(), options={"columns": "4"}).SerializeToString()
    inspect = channel.unary_unary(f"/{SERVICE}/Inspect", None, pb.Answer.FromString)
    metadata = [("authorization", f"Bearer {API_KEY}")]
    response = inspect(request, metadata=metadata, compression=compression)
    assert response.details_json == inspect(request, metadata=metadata).details_json


@pytest.mark.skipif(sys.platform != "linux", reason="needs TCP_INFO")
def test_messages_of_undeclared_size_are_rejected_while_arriving():
    max_bytes, call_count = 64 << 20, 24
    request = pb.Request(cloud=bytes(max_bytes), filename="a.ply").SerializeToString()
    with Server("--max-bytes", max_bytes) as server, grpc.insecure_channel(server.address) as channel:
        process = psutil.Process(server.process.pid)
        initial_rss = peak_rss = process.memory_info().rss
        segment = channel.stream_unary(f"/{SERVICE}/Segment")
        omitted_or_false = [(), ((SIZE_HEADER, "1000"),)] * (call_count // 2)
        calls = [segment.future(iter([request]), metadata=metadata) for metadata in omitted_or_false]
        while not all(call.done() for call in calls):
            peak_rss = max(peak_rss, process.memory_info().rss)
            time.sleep(0.002)
        assert peak_rss - initial_rss < call_count * max_bytes / 2  # the quota, the windows, and copies on delivery
        assert any((CODE_TRAILER, "busy") in call.trailing_metadata() for call in calls)
        single_call = segment.future(iter([request]))
        assert (
            CODE_TRAILER,
            "invalid_input",
        ) in single_call.trailing_metadata()  # read in full, and found not to be PLY


def test_health_watches_use_no_call_quota_and_end_at_shutdown(server_with_key, channel, scan):
    watches = [HealthStub(channel).Watch(HealthCheckRequest()) for _ in range(4)]
    assert [next(watch).status for watch in watches] == [SERVING] * 4
    assert_busy(HealthStub(channel).Watch(HealthCheckRequest()))
    with server_with_key.create_client(API_KEY, retries=0) as client:
        assert len(client.segment(scan).labels) == len(scan)
    server_with_key.process.send_signal(signal.SIGTERM)
    assert [[reply.status for reply in watch] for watch in watches] == [[NOT_SERVING]] * 4
    assert server_with_key.process.wait() == 0
