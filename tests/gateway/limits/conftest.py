import numpy as np
import pytest

from pointserve_placerec.synthetic import generate_cloud
from tests.gateway.limits.cases import MAP_NAME, MAX_BYTES
from tests.support.memory_limited_server import MemoryLimitedServer


@pytest.fixture(scope="package")
def limited_server():
    with MemoryLimitedServer("--max-bytes", MAX_BYTES, "--max-calls", 4, headroom_mb=600) as server:
        with server.create_client() as client:
            client.put_submap(MAP_NAME, "first", generate_cloud().xyz, np.eye(4))
        yield server
