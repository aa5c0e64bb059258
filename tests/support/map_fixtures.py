"""Servers that hold maps. A test module loads these fixtures through `pytest_plugins`."""

import shutil

import pytest

from tests.support.redis_server import RedisServer
from tests.support.servers import Server, Triton, wait_until
from tests.support.synthetic_map import LOCATE_ONLY, populate_map

KEY_FLAGS = ("--api-key", "writer", "--read-key", "reader")


@pytest.fixture(scope="session")
def has_redis():
    if not shutil.which("redis-server"):
        pytest.skip("needs redis-server on PATH")


@pytest.fixture
def redis_server(has_redis, tmp_path):
    with RedisServer(tmp_path) as server:
        yield server


@pytest.fixture(scope="session")
def locate_triton(has_triton):
    with Triton(*LOCATE_ONLY, "--instances", 1) as triton:
        yield triton


@pytest.fixture(scope="session")
def embedded_map_server():
    """An embedded server with SQLite and the map `town`, which no test changes."""
    with Server(*LOCATE_ONLY, *KEY_FLAGS) as server:
        yield _add_town_map(server)


@pytest.fixture(scope="session")
def clustered_map_server(locate_triton, has_redis, tmp_path_factory):
    """Like `embedded_map_server`, with Triton and Redis."""
    with (
        RedisServer(tmp_path_factory.mktemp("redis")) as redis,
        Server(*LOCATE_ONLY, *KEY_FLAGS, "--triton", locate_triton.address, "--redis", redis.url) as server,
    ):
        wait_until(server.is_ready)
        server.redis = redis
        yield _add_town_map(server)


@pytest.fixture(params=["embedded", "clustered"])
def map_server(request):
    return request.getfixturevalue(f"{request.param}_map_server")


@pytest.fixture
def map_client(map_server):
    with map_server.create_client("writer", retries=0) as client:
        yield client


@pytest.fixture
def map_name(request):
    """A map name that is unique to the test."""
    return request.node.name.replace("/", "")


def _add_town_map(server):
    server.http.headers["Authorization"] = "Bearer writer"
    with server.create_client("writer") as client:
        populate_map(client, "town", range(4))
    return server
