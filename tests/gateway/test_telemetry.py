import json
import re
from concurrent.futures import ThreadPoolExecutor

import grpc
import httpx
from google.protobuf import descriptor_pb2
from grpc_reflection.v1alpha import reflection_pb2, reflection_pb2_grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc

from pointserve.v1.wire import SERVICE
from tests.support.servers import ROOT, Server, find_free_port, wait_until


def test_metrics_count_by_model_and_stage(server, scan, starter):
    def read_counters():
        return [
            server.get_metric("pointserve_requests_total", protocol="rest", model=starter.name, code="ok"),
            server.get_metric("pointserve_stage_seconds_count", model=starter.name, stage="network"),
            server.get_metric("pointserve_points_total", model=starter.name) / len(scan),
        ]

    before = read_counters()
    server.post(scan), server.post(scan, model="made-up-name")
    assert [round(after - earlier, 6) for after, earlier in zip(read_counters(), before, strict=True)] == [1, 1, 1]
    assert "made-up-name" not in server.http.get("/metrics").text


def test_logs_are_json_lines_with_request_ids(server, scan):
    assert server.post(scan, {"X-Request-Id": "drive-7"}).headers["x-request-id"] == "drive-7"
    replaced = server.post(scan, {"X-Request-Id": '"},{"'}, filename="a\nb.bin").headers["x-request-id"]
    lines = [json.loads(line) for line in server.log.splitlines()]
    assert [(line["request_id"], line["points"]) for line in lines[-2:]] == [
        ("drive-7", len(scan)),
        (replaced, len(scan)),
    ]
    assert replaced.isalnum()


def test_reflection_describes_the_service(server):
    with grpc.insecure_channel(server.address) as channel:
        request = reflection_pb2.ServerReflectionRequest(file_containing_symbol=SERVICE)
        (response,) = reflection_pb2_grpc.ServerReflectionStub(channel).ServerReflectionInfo(iter([request]))
    file = descriptor_pb2.FileDescriptorProto.FromString(response.file_descriptor_response.file_descriptor_proto[0])
    declared_methods = re.findall(r"rpc (\w+)", (ROOT / "protos/pointserve/v1/pointserve.proto").read_text())
    assert [method.name for method in file.service[0].method] == declared_methods and "Segment" in declared_methods


def test_span_joins_client_trace_and_metrics_port_needs_no_key(scan):
    spans, trace_id, metrics_port = [], "0af7651916cd43dd8448eb211c80319c", find_free_port()

    class Collector(trace_service_pb2_grpc.TraceServiceServicer):
        def Export(self, request, _):
            spans.extend(
                span for resource in request.resource_spans for scope in resource.scope_spans for span in scope.spans
            )
            return trace_service_pb2.ExportTraceServiceResponse()

    collector = grpc.server(ThreadPoolExecutor(1))
    trace_service_pb2_grpc.add_TraceServiceServicer_to_server(Collector(), collector)
    environment = {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{collector.add_insecure_port('127.0.0.1:0')}"}
    collector.start()
    with Server("--api-key", "k", "--metrics-port", metrics_port, env=environment) as server:
        server.post(scan, {"Authorization": "Bearer k", "traceparent": f"00-{trace_id}-b7ad6b7169203331-01"})
        assert "pointserve_points_total" in httpx.get(f"http://127.0.0.1:{metrics_port}/metrics", trust_env=False).text
        server.process.terminate()
        (span,) = wait_until(lambda: spans)
    collector.stop(0)
    assert (span.name, span.trace_id.hex()) == ("segment", trace_id)
    assert "pointserve.network_ms" in {attribute.key for attribute in span.attributes}
