"""Time `cpu` and `cpu-float32` against another checkout's CPU engine, through `Client`, on that checkout's weights.

    python -m benchmarks.cpu_engines DATA --baseline CHECKOUT

The three servers take each request in turn, so that a change in the machine's load affects them alike.
"""

import argparse
import os
import time
from collections.abc import Mapping
from contextlib import ExitStack
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from benchmarks.common import print_report
from benchmarks.interfaces.cases import CASES, Sample
from pointserve.engines.cpu.int16_dot_product import IS_SUPPORTED
from pointserve.runtime.simd import CPU_FEATURES
from tests.support.servers import ROOT, Server

WARM_UP_COUNT = 2


def start_server(checkout: Path, engine: str, flags: list[str]) -> Server:
    package_roots = [checkout, checkout / "gateway", checkout / "cli", *checkout.glob("services/*")]
    environment = {"PYTHONPATH": os.pathsep.join(map(str, package_roots)), "PYTHONSAFEPATH": "1"}
    return Server("--engine", engine, *flags, env=environment)


def get_cpu_seconds(server: Server) -> float:
    times = psutil.Process(server.process.pid).cpu_times()
    return float(times.user + times.system)


def measure_requests(servers: Mapping[str, Server], task: str, samples: list[Sample]) -> dict[str, Any]:
    """Return each server's median latency and mean CPU time, also relative to those of the server `baseline`."""
    latencies: dict[str, list[float]] = {name: [] for name in servers}
    labels: dict[str, list[Any]] = {name: [] for name in servers}
    with ExitStack() as stack:
        calls = {name: getattr(stack.enter_context(server.create_client()), task) for name, server in servers.items()}
        for sample in samples[:WARM_UP_COUNT]:
            for call in calls.values():
                call(sample.to_array())
        start_cpu_seconds = {name: get_cpu_seconds(server) for name, server in servers.items()}
        for sample in samples[WARM_UP_COUNT:]:
            for name, call in calls.items():
                points, start = sample.to_array(), time.perf_counter()
                labels[name].append(call(points).labels)
                latencies[name].append(time.perf_counter() - start)
    cpu_seconds = {name: get_cpu_seconds(server) - start_cpu_seconds[name] for name, server in servers.items()}
    return {
        name: {
            "ms": round(1000 * float(np.median(latencies[name])), 1),
            "speed-up": round(float(np.median(np.divide(latencies["baseline"], latencies[name]))), 2),
            "CPU ms": round(1000 * cpu_seconds[name] / len(latencies[name]), 1),
            "speed-up in CPU time": round(cpu_seconds["baseline"] / cpu_seconds[name], 2),
            "labels equal to the baseline's, %": round(
                100 * float(np.equal(labels[name], labels["baseline"]).mean()), 3
            ),
        }
        for name in servers
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="the datasets, in their training layouts")
    parser.add_argument("--baseline", type=Path, default=ROOT, help="a checkout of another release")
    parser.add_argument("--tasks", nargs="+", choices=["segment", "instances"], default=["segment", "instances"])
    parser.add_argument("--threads", type=int, help="of each server; the default is one per core")
    parser.add_argument("--requests", type=int, default=24, help="for each task, size and server")
    parser.add_argument("--json", action="store_true", help="print the figures as JSON")
    args = parser.parse_args()
    baseline = args.baseline.resolve()
    flags = ["--models", str(baseline / "model_repository"), "--tasks", ",".join(args.tasks)]
    flags += ["--threads", str(args.threads)] if args.threads else []
    engines = {"baseline": (baseline, "cpu"), "cpu": (ROOT, "cpu"), "cpu-float32": (ROOT, "cpu-float32")}
    features = [name for name in ("avx2", "avxvnni", "avx512bw", "avx512vnni") if f"+{name}" in CPU_FEATURES]
    report: dict[str, Any] = {"processor features": " ".join(features), "cpu uses int16": IS_SUPPORTED}
    with ExitStack() as stack:
        servers = {name: stack.enter_context(start_server(*engine, flags)) for name, engine in engines.items()}
        for task in args.tasks:
            for point_count in CASES[task].sizes[:2]:
                samples = list(islice(CASES[task].iter_samples(args.data, point_count), WARM_UP_COUNT + args.requests))
                report[f"{task}, {point_count:,} points"] = measure_requests(servers, task, samples)
    print_report(report, args.json)


if __name__ == "__main__":
    main()
