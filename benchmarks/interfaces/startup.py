"""Measure a server's startup time, and the first-request latency of each request type."""

import io
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

from benchmarks.common import read_peak_mb
from benchmarks.interfaces.cases import CASES, MAP_NAME
from pointserve.formats.writers import OUTPUT_FORMATS
from pointserve_gateway.registry import TASKS
from tests.support.servers import Server, Triton

Request = tuple[str, str, bytes]  # the method, the path and the body


def measure_startup(data_directory: Path) -> dict[str, Any]:
    metrics, all_tasks = {}, ",".join(TASKS)
    for tasks in ("segment", all_tasks):
        with tempfile.TemporaryDirectory() as cache:
            first, *later = (_measure_start(Server, tasks, env={"NUMBA_CACHE_DIR": cache}) for _ in range(4))
        metrics[f"--tasks {tasks}"] = {
            "first start, s": first[0],
            "later starts, s": median(seconds for seconds, _ in later),
            "peak MB": later[-1][1],
            "Triton, s": _measure_start(Triton, tasks)[0],
        }
    with Server("--tasks", all_tasks) as server:
        requests = dict(_iter_requests(server, data_directory))
    with Server("--tasks", all_tasks) as server:
        metrics["first requests, embedded"] = _measure_first_requests(server, requests)
    with Triton("--tasks", all_tasks) as triton, Server("--tasks", all_tasks, "--triton", triton.address) as server:
        metrics["first requests, Triton"] = _measure_first_requests(server, requests)
    return metrics


def _measure_start(server_class: type[Server | Triton], tasks: str, **options: Any) -> tuple[float, int]:
    start = time.perf_counter()
    with server_class("--tasks", tasks, **options) as server:
        return round(time.perf_counter() - start, 1), read_peak_mb(server)


def _iter_requests(server: Server, data_directory: Path) -> Iterator[tuple[str, Request]]:
    """Yield a named request for each task, output format and input format."""
    files = {name: next(case.iter_samples(data_directory, case.sizes[1])).encode_npy() for name, case in CASES.items()}
    for task in ("segment", "instances", "classify", "parts"):
        yield task, ("POST", f"/v1/{task}", files[task])
    submap = f"/v1/maps/{MAP_NAME}/submaps/first"
    yield "add a submap", ("PUT", f"{submap}?pose=1,0,0,0,0,1,0,0,0,0,1,0", files["locate"])
    yield "locate", ("POST", f"/v1/maps/{MAP_NAME}/locate", files["locate"])
    yield "decode a submap", ("GET", f"{submap}?output=npy", b"")
    yield "segment a room", ("POST", "/v1/segment?model=pct-indoor", files["instances"])
    yield "inspect", ("POST", "/v1/inspect", files["segment"])
    yield "votes and confidence", ("POST", "/v1/segment?votes=2&confidence=true", files["segment"])
    for output in OUTPUT_FORMATS:
        yield f"to {output}", ("POST", f"/v1/segment?output={output}", files["segment"])
    for format_name in ("ply", "pcd", "las", "laz"):
        content = server.http.post(f"/v1/segment?output={format_name}", content=files["segment"]).content
        yield f"from {format_name}", ("POST", "/v1/segment", content)
    np.savetxt(text := io.BytesIO(), np.load(io.BytesIO(files["segment"])), "%.3f")
    yield "from text", ("POST", "/v1/segment", text.getvalue())


def _measure_first_requests(server: Server, requests: dict[str, Request]) -> dict[str, str]:
    def measure_request_ms(method: str, path: str, body: bytes) -> float:
        start = time.perf_counter()
        server.http.request(method, path, content=body).raise_for_status()
        return 1000 * (time.perf_counter() - start)

    times = {name: [measure_request_ms(*request) for _ in range(4)] for name, request in requests.items()}
    return {name: f"{first:.0f} ms, then {median(later):.0f}" for name, (first, *later) in times.items()}
