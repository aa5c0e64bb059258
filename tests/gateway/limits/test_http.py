"""The HTTP limits that apply before routing, and the quota of map transfers."""

import asyncio
import json
import socket
from contextlib import ExitStack, suppress

import pytest
import uvicorn
from uvicorn.server import ServerState

from pointserve_gateway.rest.connection import BoundedConnection
from tests.support.servers import wait_until

REQUEST_START = b"POST /v1/inspect HTTP/1.1\r\nHost: localhost"
INVALID_REQUESTS = {
    "one header": (REQUEST_START + b"\r\nA: " + b"a" * 2**20, 431, "131,072"),
    "many headers": (REQUEST_START + b"\r\nA: b" * 2**18, 431, "131,072"),
    "trailers": (REQUEST_START + b"\r\nTransfer-Encoding: chunked\r\n\r\n0" + b"\r\nA: b" * 2**18, 431, "131,072"),
    "a long URL": (b"GET /healthz?" + b"a" * 2**16 + b" HTTP/1.1\r\n\r\n", 414, "65,535"),
    "another protocol": (b"\x16\x03\x01", 400, "not valid HTTP"),
}


def send_bytes(server, content):
    connection = socket.create_connection(("127.0.0.1", server.port), 60)
    with suppress(ConnectionError):  # the server may close before reading everything
        connection.sendall(content)
    return connection


@pytest.mark.parametrize("name", INVALID_REQUESTS)
def test_oversized_or_malformed_headers_are_rejected(limited_server, name):
    content, status, message = INVALID_REQUESTS[name]
    with send_bytes(limited_server, content) as connection:
        headers, _, body = connection.recv(4096).partition(b"\r\n\r\n")
    assert int(headers.split()[1]) == status and message in json.loads(body)["detail"]
    assert limited_server.is_ready()


@pytest.mark.parametrize("content", [b"", REQUEST_START])
def test_incomplete_headers_time_out(content):
    async def run_client():
        config = uvicorn.Config(print, timeout_keep_alive=0.1, log_config=None)
        listening = asyncio.get_running_loop().create_server(
            lambda: BoundedConnection(config, ServerState(), {}), "127.0.0.1"
        )
        async with await listening as server:
            reader, writer = await asyncio.open_connection(*server.sockets[0].getsockname())
            writer.write(content)
            assert await asyncio.wait_for(reader.read(), 60) == b""
            writer.close()

    asyncio.run(run_client())


def test_caller_is_limited_to_three_map_transfers(limited_server):
    unfinished = b"PUT /v1/maps/other HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\nExpect: 100-continue\r\n\r\n"
    with ExitStack() as imports:
        for _ in range(3):
            assert imports.enter_context(send_bytes(limited_server, unfinished)).recv(4096).startswith(b"HTTP/1.1 100")
        assert limited_server.http.get("/v1/maps/town/export").json()["code"] == "busy"
    wait_until(lambda: limited_server.http.get("/v1/maps/town/export").is_success)
