"""The gateway with a real Triton: failures, replicas, deadlines and shared memory."""

import itertools
import json
import shutil
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import psutil
import pytest
from tritonclient.grpc import InferenceServerClient

from pointserve import errors
from pointserve.models.repository import ModelRepository, get_bundled_directory
from pointserve.models.triton_files import ENTRY_POINT, render_triton_config
from pointserve_gateway.backends.triton import shared_memory
from pointserve_segmentation.synthetic import generate_street_scan
from tests.gateway.saturation import saturate_server
from tests.support.servers import Server, Triton, find_free_port, run_pointserve_cli, wait_until

pytestmark = pytest.mark.usefixtures("has_triton")
STARTER_ONLY_FLAGS = "--no-bundled", "--models", get_bundled_directory() / "2dpass-starter"
SINGLE_INSTANCE_FLAGS = *STARTER_ONLY_FLAGS, "--instances", 1


@pytest.fixture(scope="module")
def shared_triton(has_triton):
    """A single instance, for the tests that neither stop it nor need other flags."""
    with Triton(*SINGLE_INSTANCE_FLAGS) as triton:
        yield triton


def count_executions(triton):
    with InferenceServerClient(triton.address) as client:
        return client.get_inference_statistics().model_stats[0].inference_count


def test_bundled_configs_match_cards():
    for model in ModelRepository().models.values():
        assert (model.path / "config.pbtxt").read_text() == render_triton_config(model.card)
        assert (model.path / "1/model.py").read_text() == ENTRY_POINT


def test_triton_loads_unmodified_repository(segment, scan, tmp_path):
    shutil.copytree(get_bundled_directory(), tmp_path / "repository")  # only so that Python leaves no cache in it
    script = (
        "import sys, pathlib, pointserve_gateway.backends.triton.server as t;"
        "t._stage_model_repository = lambda _, path, __: "
        "(path.parent.mkdir(parents=True), path.symlink_to(sys.argv[1]));"
        "config = t.ListenConfig('127.0.0.1', int(sys.argv[3]), None, None);"
        "t.exec_triton([], config, 1, pathlib.Path(sys.argv[1]).parent)"
    )
    with Triton(tmp_path / "repository", command=(sys.executable, "-c", script)) as triton:
        with Server("--triton", f"segment={triton.address}") as server:
            assert server.post(scan).json()["labels"] == segment(scan).labels.tolist()
        listening = {
            connection.laddr
            for connection in psutil.Process(triton.process.pid).net_connections()
            if connection.status == "LISTEN"
        }
        assert {(ip.removeprefix("::ffff:"), port) for ip, port in listening} == {("127.0.0.1", triton.port)}


def test_gateway_recovers_from_killed_triton(segment, scan):
    port = find_free_port()
    with Server("--triton", f"localhost:{port}") as server, ThreadPoolExecutor() as pool:
        assert (server.is_ready(), server.post(scan).status_code) == (False, 503)
        with Triton(*SINGLE_INSTANCE_FLAGS, port=port) as triton:
            wait_until(server.is_ready)
            request = pool.submit(server.post, generate_street_scan(4.0), votes=32)
            wait_until(server.get_points_in_flight)
            triton.kill()
            assert request.result().status_code == 503
        wait_until(lambda: not server.is_ready())
        assert server.http.get("/healthz").status_code == 200
        with server.create_client(retries=0) as client, pytest.raises(errors.Unavailable):
            client.segment(scan)
        with Triton(*SINGLE_INSTANCE_FLAGS, port=port):
            wait_until(server.is_ready)
            assert server.post(scan).json()["labels"] == segment(scan).labels.tolist()


@pytest.mark.parametrize("stop_signal", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
def test_replicas_share_load_and_fail_over(shared_triton, segment, scan, stop_signal):
    expected, request_indices = segment(scan).labels, itertools.count()
    with (
        Triton(*SINGLE_INSTANCE_FLAGS) as first,
        Server("--triton", f"{first.address},{shared_triton.address}") as server,
        server.create_client(retries=0) as client,
    ):
        wait_until(lambda: server.log.count("is responding") == 2)
        before = count_executions(first), count_executions(shared_triton)

        def send_request(_):
            if next(request_indices) == 60:
                assert min(count_executions(first) - before[0], count_executions(shared_triton) - before[1]) >= 20
                first.process.send_signal(stop_signal)
            return client.segment(scan).labels

        with ThreadPoolExecutor(4) as pool:
            assert all(np.array_equal(labels, expected) for labels in pool.map(send_request, range(100)))
        assert server.is_ready()


def test_large_requests_leave_one_instance_for_scans(scan):
    with Triton(*STARTER_ONLY_FLAGS) as triton, Server("--triton", triton.address) as server:
        wait_until(server.is_ready)
        with saturate_server(server):
            initial_point_count = server.get_points_in_flight()
            assert [server.post(scan).status_code for _ in range(3)] == [200] * 3
            assert server.get_points_in_flight() == initial_point_count  # neither large request had to finish first


def test_dead_python_stub_fails_both_probes():
    with Triton(*STARTER_ONLY_FLAGS) as triton, Server("--triton", triton.address) as server:
        assert server.is_ready()
        run_pointserve_cli("triton", "--probe", "--grpc-port", triton.port)
        assert len(stubs := triton.list_stub_processes()) == 2
        stubs[0].kill()
        wait_until(lambda: not server.is_ready())
        for _ in range(3):  # whichever instance it reaches
            run_pointserve_cli("triton", "--probe", "--grpc-port", triton.port, ok=False)


def test_deadline_cancels_model_work(shared_triton, scan):
    with Server("--triton", shared_triton.address) as server, server.create_client() as client:
        (stub,) = shared_triton.list_stub_processes()

        def measure_cpu_time(**options):
            """Record the model's CPU seconds for a slow request. With one instance, the second request waits for it."""
            before = sum(stub.cpu_times()[:2])
            try:
                client.segment(generate_street_scan(), votes=32, **options)
            finally:
                client.segment(scan)
                cpu_times_s.append(sum(stub.cpu_times()[:2]) - before)

        cpu_times_s = []
        measure_cpu_time()
        with pytest.raises(errors.DeadlineExceeded):
            measure_cpu_time(timeout=json.loads(server.log.splitlines()[-2])["ms"] / 1000 / 10)
        assert cpu_times_s[1] < cpu_times_s[0] * 0.7


def test_onnx_engine_runs_in_triton(segment, scan):
    with Triton(*SINGLE_INSTANCE_FLAGS, "--engine", "onnx-cpu") as triton, Server("--triton", triton.address) as server:
        assert server.http.get("/v1/models").json()["models"][0]["engine"] == "onnx-cpu"
        assert np.mean(server.post(scan).json()["labels"] == segment(scan).labels) > 0.998


def list_shared_regions(server):
    links = (link.readlink() for link in Path(f"/proc/{server.process.pid}/fd").iterdir() if link.is_symlink())
    return {link.name for link in links if link.name.startswith("memfd:pointserve-")}


@pytest.mark.parametrize("is_isolated", [False, True], ids=["shared memory", "from another container"])
def test_shared_memory_is_used_unless_triton_is_isolated(shared_triton, segment, scan, is_isolated):
    large, larger = generate_street_scan(0.5), generate_street_scan(1.0).astype(float)
    with Triton(*SINGLE_INSTANCE_FLAGS, is_isolated=True) if is_isolated else nullcontext(shared_triton) as triton:
        with (
            Server("--triton", triton.address) as server,
            server.create_client() as client,
            ThreadPoolExecutor(2) as pool,
        ):
            clouds = [large, larger, large[::-1], scan[:2000], larger[::-1], large]
            for cloud, result in zip(clouds, pool.map(client.segment, clouds), strict=True):
                assert np.array_equal(result.labels, segment(cloud).labels)
            assert bool(list_shared_regions(server)) != is_isolated


def test_region_opens_only_with_its_secret(tmp_path):
    with shared_memory.SharedMemoryPool().acquire_region(8) as region, (tmp_path / "other").open("w+b") as other:
        region.bytes[:] = 7
        process, descriptor, secret = region.address
        with shared_memory.open_peer_region(region.address) as file:
            assert shared_memory.map_region(file, 8).tolist() == [7] * 8
        assert shared_memory.open_peer_region((process, descriptor, "0" * 32)) is None
        assert shared_memory.open_peer_region((process, other.fileno(), secret)) is None


def test_region_is_reused_only_after_success():
    pool = shared_memory.SharedMemoryPool()
    with pool.acquire_region(100) as first:
        pass
    with pytest.raises(TimeoutError), pool.acquire_region(90) as second:
        raise TimeoutError
    with pool.acquire_region(90) as third:
        assert first is second is not third


def test_triton_runs_python_3_12(shared_triton):
    stubs = shared_triton.list_stub_processes()
    assert stubs and all(any("libpython3.12" in entry.path for entry in stub.memory_maps()) for stub in stubs)
