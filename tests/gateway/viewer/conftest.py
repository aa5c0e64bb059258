import io
import shutil

import numpy as np
import pytest

from tests.support.servers import Server

API_KEY = "a-key-for-the-viewers-tests"


@pytest.fixture(scope="session")
def all_tasks_server():
    """A server with every task, an API key, and a map named `town` of four generated submaps."""
    from pointserve_placerec.synthetic import generate_cloud
    from pointserve_placerec.visual_odometry.synthetic import generate_scene

    with Server("--tasks", "segment,instances,classify,parts,locate", "--api-key", API_KEY) as server:
        server.key = API_KEY
        server.http.headers["Authorization"] = f"Bearer {API_KEY}"
        submaps = {f"submap-{seed}": (generate_cloud(1.0, seed).xyz, 500_000 + 200 * seed, 0) for seed in range(3)}
        for name, (xyz, x, y) in (submaps | {"street": (generate_scene() - (10, 0, 1.6), 500_100, 300)}).items():
            pose = f"1,0,0,{x},0,1,0,{5_000_000 + y},0,0,1,0"
            server.http.put(
                f"/v1/maps/town/submaps/{name}", content=encode_npy(xyz), params={"pose": pose}
            ).raise_for_status()
        yield server


@pytest.fixture(scope="session")
def client(all_tasks_server):
    with all_tasks_server.create_client(all_tasks_server.key) as grpc_client:
        yield grpc_client


@pytest.fixture(scope="module")  # `asyncio.run` fails while Playwright's event loop is open
def browser():
    if not shutil.which("chromium"):
        pytest.skip("needs Chromium; on Debian, apt-get install chromium")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=["--enable-unsafe-swiftshader"])


def encode_npy(points):
    np.save(file := io.BytesIO(), points)
    return file.getvalue()
