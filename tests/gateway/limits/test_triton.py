"""Triton's message size limit, stall detection, and the cleanup of its shared memory."""

import asyncio
import secrets
import socket

import numpy as np
import pytest

from pointserve.errors import TooLarge
from pointserve.models.repository import get_bundled_directory
from pointserve.task import INFER, InferArguments
from pointserve_gateway.backends.triton import codec, server
from pointserve_gateway.backends.triton.replica import Replica
from pointserve_gateway.backends.triton.server import SHARED_MEMORY
from pointserve_gateway.settings import join_address
from pointserve_segmentation.task import SEGMENT
from tests.support.servers import Triton

pytestmark = pytest.mark.usefixtures("has_triton")


def _has_ipv6():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        return False
    return True


@pytest.fixture(scope="module")
def triton():
    """Start Triton with a killed server's files in /dev/shm."""
    abandoned = [SHARED_MEMORY / f"pointserve_1_{secrets.token_hex(4)}_lock"]
    abandoned.append(abandoned[0].with_name(abandoned[0].name.replace("lock", "region")))
    for path in reversed(abandoned):
        path.touch()
    host, model = "::1" if _has_ipv6() else "127.0.0.1", get_bundled_directory() / "2dpass-starter"
    with Triton("--no-bundled", "--models", model, "--instances", 1, "--threads", 1, "--host", host) as triton_server:
        triton_server.address, triton_server.abandoned = join_address(host, triton_server.port), abandoned
        yield triton_server


def run_with_replica(triton, check_replica):
    async def connect_and_check():
        replica = Replica(triton.address, "segment")
        async with replica.client:
            assert await replica.probe_models() is None
            await check_replica(replica)

    asyncio.run(connect_and_check())


def test_only_abandoned_shared_memory_is_freed(triton, tmp_path, monkeypatch):
    assert not any(path.exists() for path in triton.abandoned)
    for path in SHARED_MEMORY.glob(f"pointserve_{triton.process.pid}_*"):
        (tmp_path / path.name).symlink_to(path)
    live = set(tmp_path.iterdir())
    monkeypatch.setattr(server, "SHARED_MEMORY", tmp_path)
    server._reserve_shared_memory_prefix()
    assert len(live) == 2 and live < set(tmp_path.iterdir())


def test_message_above_two_gibibytes_is_too_large(triton):
    async def check_replica(replica):
        with pytest.raises(TooLarge, match="Triton takes"):
            await replica.send_message("2dpass-starter", (codec.PROBE[0], np.broadcast_to(np.uint8(0), 2**31)), 60)

    run_with_replica(triton, check_replica)


def test_busy_model_is_healthy_until_stall_timeout(triton, monkeypatch):
    async def check_replica(replica):
        arguments = InferArguments(SEGMENT.generate_cloud(4.0), SEGMENT.options(votes=32))
        request = codec.serialize_arguments(INFER, arguments).encode_inline()
        tasks = [asyncio.create_task(replica.send_message("2dpass-starter", request, 300)) for _ in range(3)]
        await asyncio.sleep(1)
        send_message = replica.send_message
        replica.send_message = lambda model, message, _: send_message(model, message, 0.1)
        assert (await replica.probe_models(), replica.healthy) == (None, {"2dpass-starter"})
        monkeypatch.setattr("pointserve_gateway.backends.triton.replica.STALL_TIMEOUT_S", 0.01)
        assert "finished no request" in await replica.probe_models()
        assert not replica.healthy
        for task in tasks:
            task.cancel()

    run_with_replica(triton, check_replica)
