"""Helpers that use up a running server's capacity."""

import socket
from contextlib import contextmanager

import grpc

from pointserve.v1 import pointserve_pb2 as pb
from pointserve.v1.wire import SERVICE
from pointserve_segmentation.synthetic import generate_street_scan
from tests.support.servers import wait_until

SLOW_OPTIONS = {"votes": "32", "columns": "4"}


def send_request_headers(server, content_length, query=""):
    """Start a REST upload, and return its socket."""
    connection = socket.create_connection(("127.0.0.1", server.port), timeout=60)
    request_line = f"POST /v1/segment?columns=4&{query} HTTP/1.1"
    connection.sendall(f"{request_line}\r\nHost: localhost\r\nContent-Length: {content_length}\r\n\r\n".encode())
    return connection


@contextmanager
def saturate_server(server):
    """Keep two large, slow requests in flight during the block. Their clients then disconnect."""
    content = generate_street_scan(4.0).tobytes()
    with grpc.insecure_channel(server.address) as channel:
        request = pb.Request(cloud=content[: 16 * 400_000], options=SLOW_OPTIONS).SerializeToString()
        with send_request_headers(server, len(content), "votes=32") as connection:
            connection.sendall(content)
            call = channel.unary_unary(f"/{SERVICE}/Segment").future(request)
            wait_until(lambda: server.get_points_in_flight() == len(content) // 16 + 400_000)
            yield
            call.cancel()
    wait_until(lambda: server.get_points_in_flight() == 0)
