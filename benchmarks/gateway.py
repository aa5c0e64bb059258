"""Measure the gateway under load: throughput with a no-op model, overload, and the compact encoding.

Every server is started here, on loopback, and shares this machine's cores with the clients.
"""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection
from itertools import cycle, islice
from typing import Any

import numpy as np
import psutil

from benchmarks.common import create_parser, load_scans, measure_median_ms, print_report
from pointserve.cloud import Array, Cloud
from pointserve.errors import Busy
from pointserve.runtime.malloc import configure_malloc
from pointserve.v1 import compact
from tests.support.servers import Server, Triton

NOOP_SERVER_COMMAND = sys.executable, Path(__file__).with_name("noop_model.py")
Send = Callable[[Array], Any]


def create_rest_sender(server: Server, output: str) -> Send:
    local = threading.local()

    def send_scan(scan: Array) -> bytes:
        if not hasattr(local, "connection"):
            local.connection = HTTPConnection("127.0.0.1", server.port)
        local.connection.request("POST", f"/v1/segment?filename=scan.bin&output={output}", scan.data.cast("B"))
        response = local.connection.getresponse()
        body = response.read()
        if response.status == 429:
            raise Busy
        assert response.status == 200, body
        return body

    return send_scan


def create_senders(server: Server) -> dict[str, Send]:
    return {
        "grpc": server.create_client(retries=0).segment,
        "rest json": create_rest_sender(server, "json"),
        "rest npy": create_rest_sender(server, "npy"),
    }


def measure_throughput(send_scan: Send, scans: list[Array], request_count: int, client_count: int) -> float:
    with ThreadPoolExecutor(client_count) as pool:
        start = time.perf_counter()
        for _ in pool.map(send_scan, islice(cycle(scans), request_count)):
            pass
    return round(request_count / (time.perf_counter() - start), 1)


def measure_overload(server: Server, send_scan: Send, scans: list[Array], duration_s: float = 20) -> dict[str, Any]:
    """Send open-loop Poisson arrivals at three times the server's measured capacity."""
    initial_ms, capacity = (
        [measure_median_ms(send_scan, [scan]) for scan in scans],
        measure_throughput(send_scan, scans, 60, 2),
    )
    arrivals = np.random.default_rng(0).exponential(1 / (3 * capacity), int(3 * capacity * duration_s)).cumsum()

    def send_timed(scan: Array) -> tuple[bool, float, int]:
        start, accepted = time.perf_counter(), True
        try:
            send_scan(scan)
        except Busy:
            accepted = False
        return (
            accepted,
            1000 * (time.perf_counter() - start),
            psutil.Process(server.process.pid).memory_info().rss >> 20,
        )

    with ThreadPoolExecutor(16) as pool:
        start_time, futures = time.perf_counter(), []
        for arrival_s, scan in zip(arrivals, cycle(scans)):
            time.sleep(max(0, start_time + arrival_s - time.perf_counter()))
            futures.append(pool.submit(send_timed, scan))
    accepted, ms, memory = (np.array(column) for column in zip(*(future.result() for future in futures), strict=True))
    unloaded_ms = (
        np.add(initial_ms, [measure_median_ms(send_scan, [scan]) for scan in scans]) / 2
    )  # the machine's speed drifts
    return {
        "capacity_per_second": capacity,
        "accepted_per_second": round(int(accepted.sum()) / duration_s, 1),
        "p99_over_same_scan_unloaded": round(
            float(np.percentile((ms / np.resize(unloaded_ms, len(ms)))[accepted], 99)), 2
        ),
        "p99_over_median_scan_unloaded": round(float(np.percentile(ms[accepted], 99) / np.median(unloaded_ms)), 2),
        "rejection_ms": round(float(np.median(ms[~accepted])), 1),
        "memory_mb_by_quarter": [int(quarter.max()) for quarter in np.array_split(memory, 4)],
    }


def measure_bundled_model(scans: list[Array]) -> dict[str, Any]:
    metrics: dict[str, Any] = {}
    with Server("--tasks", "segment") as server:
        senders = create_senders(server)
        start = time.perf_counter()
        streamed = sum(result.error is None for result in server.create_client().stream(islice(cycle(scans), 100)))
        metrics["stream_scans_per_second"] = round(streamed / (time.perf_counter() - start), 1)
        metrics["overload"] = {name: measure_overload(server, senders[name], scans) for name in ("grpc", "rest json")}
        metrics["compact"] = measure_compact_encoding(server, scans)
    with Triton() as triton, Server("--triton", triton.address) as server:
        metrics["overload"]["grpc and triton"] = measure_overload(server, create_senders(server)["grpc"], scans)
    return metrics


def measure_compact_encoding(server: Server, scans: list[Array]) -> dict[str, float]:
    lossless_client, compact_client = server.create_client(), server.create_client(compact=True)
    is_equal = np.concatenate(
        [lossless_client.segment(scan).labels == compact_client.segment(scan).labels for scan in scans]
    )
    return {
        "bytes_per_point": round(
            sum(len(compact.encode_cloud(Cloud.from_array(scan))) for scan in scans) / len(is_equal), 2
        ),
        "encode_ms": measure_median_ms(lambda scan: compact.encode_cloud(Cloud.from_array(scan)), scans),
        "equal_labels_percent": round(100 * float(is_equal.mean()), 2),
    }


def measure_noop_model(scans: list[Array]) -> dict[str, float]:
    with Server(command=(*NOOP_SERVER_COMMAND, "gateway")) as server:
        rates = {
            name: measure_throughput(send_scan, scans, 2000, 4) for name, send_scan in create_senders(server).items()
        }
    with Server(command=(*NOOP_SERVER_COMMAND, "fastapi")) as server:
        return rates | {"plain FastAPI and JSON": measure_throughput(create_rest_sender(server, "json"), scans, 500, 4)}


def main() -> None:
    args = create_parser(__doc__).parse_args()
    configure_malloc()
    scans = load_scans(args.scans)
    print_report(
        {
            "bundled model": measure_bundled_model(scans),
            "scans per second with a no-op model": measure_noop_model(scans),
        },
        args.json,
    )


if __name__ == "__main__":
    main()
