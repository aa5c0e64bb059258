"""Responses that are sent before the request's body has arrived."""

import asyncio

import pytest
import uvicorn
from uvicorn.server import ServerState

from pointserve_gateway.rest.connection import BoundedConnection
from tests.support.servers import Server

API_KEY = "a-key"


def test_urllib_receives_early_errors():
    with Server("--api-key", API_KEY, "--max-bytes", 1_000_000) as server:
        for byte_count in (2_000_000, 50_000_000):
            assert server.post_with_urllib(byte_count, "unknown=1", API_KEY) == 400
            assert server.post_with_urllib(byte_count, key="wrong") == 401
            assert server.post_with_urllib(byte_count, key=API_KEY) == 413
            assert server.post_with_urllib(byte_count, "a" * 70_000) == 414
        assert "Traceback" not in server.log


@pytest.mark.parametrize("connection", ["close", "keep-alive"])
@pytest.mark.parametrize("limit", ["stall_timeout", "upload_timeout", "bytes"])
def test_discarding_is_bounded(monkeypatch, connection, limit):
    async def send_error(scope, receive, send):
        await send({"type": "http.response.start", "status": 400, "headers": [(b"content-length", b"0")]})
        await send({"type": "http.response.body"})

    async def run_upload():
        config, state = uvicorn.Config(send_error, log_config=None), ServerState()
        timeouts = {name: 0.1 if name == limit else 600 for name in ("stall_timeout", "upload_timeout")}
        loop = asyncio.get_running_loop()
        async with await loop.create_server(
            lambda: BoundedConnection(config, state, {}, **timeouts), "127.0.0.1"
        ) as server:
            reader, writer = await asyncio.open_connection(*server.sockets[0].getsockname())
            writer.write(f"POST / HTTP/1.1\r\nHost: a\r\nConnection: {connection}\r\n".encode())
            writer.write(b"Content-Length: 1000000000000\r\n\r\n")
            assert (await reader.readline()).startswith(b"HTTP/1.1 400")
            while state.connections:
                if limit != "stall_timeout":
                    writer.write(bytes(1000))
                await asyncio.sleep(0.005)
            writer.close()

    if limit == "bytes":
        monkeypatch.setattr("pointserve_gateway.rest.connection.MAX_DISCARDED_BYTES", 10_000)
    asyncio.run(asyncio.wait_for(run_upload(), 60))
