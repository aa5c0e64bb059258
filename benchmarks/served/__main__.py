"""Measures every task through `Client` and the gateway, embedded and behind Triton, on generated inputs.

It reports the median request and its stages, agreement with the `cpu` engine, and results a second over several
streams. Each task has its own servers, on loopback. The embedded backend needs only pointserve's dependencies.
Triton's Python backend ignores PYTHONPATH, so it needs the checkout installed: `make install-triton`.
"""

import os
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
SOURCE_PATHS = [str(path) for path in (ROOT, *ROOT.glob("services/*"), ROOT / "gateway", ROOT / "cli")]
sys.path[:0] = SOURCE_PATHS
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [*SOURCE_PATHS, os.environ.get("PYTHONPATH")]))  # for servers

import argparse
import json
import multiprocessing
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from importlib import import_module
from typing import Any

from benchmarks.served import measurements
from benchmarks.served.cases import CASES, Case
from pointserve.models.repository import ModelRepository
from pointserve.runtime.compute_pool import get_cpu_limit
from pointserve.runtime.malloc import configure_malloc
from tests.support.servers import Server, Triton

BACKENDS = ("embedded", "triton")
ROW_FORMAT = "{:<17}{:<10}{:<11}{:>9}{:>10}  {:<24}{}"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.served", description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, help="default: every case whose model is available")
    parser.add_argument("--backends", nargs="+", choices=BACKENDS, default=BACKENDS)
    parser.add_argument("--engine", default="auto")
    parser.add_argument("--models", type=Path, action="append", default=[], help="with partslip, for the prompt case")
    parser.add_argument("--paper-size", action="store_true", help="add the paper-size networks, which needs torch")
    parser.add_argument("--streams", type=int, nargs="+", default=[1, 4, 16], help="the stream counts to measure")
    parser.add_argument("--gateways", type=int, default=1, help="replicas for each task, which share its streams")
    parser.add_argument("--instances", type=int, help="Triton's processes for each model")
    parser.add_argument("--seconds", type=float, default=1.5, help="the duration of each measurement")
    parser.add_argument("--json", type=Path, help="also write the results to this file")
    return parser.parse_args()


def select_cases(args: argparse.Namespace, paper_directory: Path) -> dict[str, Case]:
    """With `--paper-size`, also writes the selected cases' paper-size models into `paper_directory`."""
    cases = {name: CASES[name] for name in args.cases or CASES}
    if args.paper_size:
        from benchmarks.paper_models import WRITERS

        for model in WRITERS.keys() & {case.model for case in cases.values()}:
            WRITERS[model](paper_directory / model)
    available = ModelRepository([*args.models, paper_directory]).models
    if args.cases and (missing := sorted({case.model for case in cases.values()} - available.keys())):
        sys.exit(f"--cases needs the models {', '.join(missing)}; pass --models or --paper-size")
    return {name: case for name, case in cases.items() if case.model in available}


@contextmanager
def start_gateways(
    cases: dict[str, Case],
    backend: str,
    engine: str,
    model_directories: list[Path],
    gateway_count: int = 1,
    instance_count: int | None = None,
) -> Iterator[dict[str, list[Server]]]:
    """Each task's gateways. Tasks start concurrently, since a first start compiles kernels on one core."""
    model_flags = ["--engine", engine, *(flag for directory in model_directories for flag in ("--models", directory))]
    cases_by_task = {case.task: case for case in cases.values()}

    def start_gateway(task: str) -> list[Server]:
        flags = model_flags
        if backend == "triton":
            flags = [*flags, "--instances", instance_count] if instance_count else flags
            flags = ["--triton", processes.enter_context(Triton("--tasks", task, *flags)).address]
        replicas = [processes.enter_context(Server("--tasks", task, *flags)) for _ in range(gateway_count)]
        for replica in replicas:
            with replica.create_client() as client:
                cases_by_task[task].prepare_server(client)
        return replicas

    with ExitStack() as processes:
        with ThreadPoolExecutor(get_cpu_limit()) as executor:
            gateways = dict(zip(cases_by_task, executor.map(start_gateway, cases_by_task), strict=True))
        yield gateways


def measure_cases(args: argparse.Namespace, cases: dict[str, Case], models: list[Path]) -> Iterator[dict[str, Any]]:
    expected_labels = {}
    with start_gateways(cases, "embedded", "cpu", models) as gateways:
        for name, case in cases.items():
            with gateways[case.task][0].create_client() as client:
                expected_labels[name] = measurements.compute_labels(case, client)
    with multiprocessing.get_context("spawn").Pool(max(args.streams), import_module, [measurements.__name__]) as pool:
        for backend in args.backends:
            with start_gateways(cases, backend, args.engine, models, args.gateways, args.instances) as gateways:
                for name, case in cases.items():
                    with gateways[case.task][0].create_client() as client:
                        engine = next(model["engine"] for model in client.models() if model["name"] == case.model)
                        is_equal = (measurements.compute_labels(case, client) == expected_labels[name]).all(axis=1)
                        row = {"case": name, "backend": backend, "engine": engine}
                        row["agreement_percent"] = round(100 * float(is_equal.mean()), 3)
                        row |= measurements.measure_latency(case, client, args.seconds)
                    row["results_per_second"] = {
                        count: measurements.measure_throughput(case, gateways[case.task], pool, count, args.seconds)
                        for count in args.streams
                    }
                    yield row


def format_row(row: dict[str, Any]) -> str:
    columns = (row[key] for key in ("case", "backend", "engine", "request_ms", "agreement_percent"))
    stages = ", ".join(f"{stage} {ms}" for stage, ms in row["stages_ms"].items())
    return ROW_FORMAT.format(*columns, ", ".join(map(str, row["results_per_second"].values())), stages)


def main() -> None:
    args, rows, start = parse_arguments(), [], time.monotonic()
    configure_malloc()
    with tempfile.TemporaryDirectory() as paper_directory:
        cases = select_cases(args, Path(paper_directory))
        rate_heading = f"per s, {'/'.join(map(str, args.streams))} streams"
        print(ROW_FORMAT.format("case", "backend", "engine", "ms", "equal, %", rate_heading, "stages, ms"), flush=True)
        for row in measure_cases(args, cases, [*args.models, Path(paper_directory)]):
            rows.append(row)
            print(format_row(row), flush=True)
            if args.json:
                args.json.write_text(json.dumps(rows))
    print(f"finished in {time.monotonic() - start:.0f} s")


if __name__ == "__main__":
    main()
