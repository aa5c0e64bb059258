"""Time one task at each size through each interface and backend, against its in-process pipeline."""

import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import islice
from pathlib import Path
from statistics import mean, median
from typing import NamedTuple

from benchmarks.common import read_peak_mb
from benchmarks.interfaces import adapters, cli_batch
from benchmarks.interfaces.cases import MAP_NAME, Case, Sample
from tests.support.servers import Server, Triton, run_pointserve_cli

NETWORK_STAGES = ("network", "detect")
MIN_ROUNDS, MAX_ROUNDS = 4, 24  # each round uses the next of four clouds


class Row(NamedTuple):
    points: int
    backend: str
    interface: str
    ms: float
    added_ms: float  # over the pipeline, on the same clouds
    allowed_ms: float
    outside_network_percent: int
    peak_memory_mb: int


class Interface(NamedTuple):
    adapter: adapters.Adapter
    pids: list[int]


def measure_case(
    case: Case, data_directory: Path, model_directories: list[Path], seconds: float, apart: bool
) -> Iterator[Row]:
    sequence_directory, model_flags = (
        data_directory / Path(case.file_pattern).parents[1],
        [flag for path in model_directories for flag in ("--models", path)],
    )
    with ExitStack() as exit_stack:
        gateway_flags = [
            "--tasks",
            case.task,
            "--data",
            directory := exit_stack.enter_context(tempfile.TemporaryDirectory()),
        ]
        triton = exit_stack.enter_context(Triton("--tasks", case.task, *model_flags, is_isolated=apart))
        servers = {
            "embedded": exit_stack.enter_context(Server(*gateway_flags, *model_flags)),
            "Triton": exit_stack.enter_context(Server(*gateway_flags, "--triton", triton.address)),
        }
        if case.task == "locate":
            run_pointserve_cli("map", "build", MAP_NAME, sequence_directory, "--server", servers["embedded"].address)
        pids = {name: [server.process.pid] for name, server in servers.items()}
        pids["Triton"] += [triton.process.pid, *(child.pid for child in triton.list_children())]
        flags = {"embedded": ["--data", directory] if case.task == "locate" else model_flags}
        flags["Triton"] = ["--server", servers["Triton"].address]
        pipeline_adapter = adapters.create_pipeline_adapter(case, model_directories, sequence_directory)
        for points in case.sizes:
            with ExitStack() as size_stack:
                interfaces = {("none", "pipeline"): Interface(pipeline_adapter, [])}
                for backend, server in servers.items():
                    server_adapters = size_stack.enter_context(adapters.open_adapters(case, server))
                    interfaces |= {
                        (backend, name): Interface(adapter, pids[backend]) for name, adapter in server_adapters.items()
                    }
                rows = _measure_interleaved(interfaces, case.iter_samples(data_directory, points), points, seconds)
            yield from rows
            file_count = 4 * min(max(round(250 * seconds / rows[0].ms / 16), 2), 30)
            samples = list(
                islice(case.iter_samples(data_directory, points + 1), cli_batch.WARM_UP_FILE_COUNT + file_count)
            )
            pipeline_ms = mean(
                _time_call(pipeline_adapter(sample))[0] for sample in samples[cli_batch.WARM_UP_FILE_COUNT :]
            )
            for backend in servers:
                ms, stages, peak_memory_mb = cli_batch.measure_directory(case, samples, *flags[backend])
                yield _make_row(
                    points, backend, "CLI", ms, ms - pipeline_ms, pipeline_ms, _sum_network_ms(stages), peak_memory_mb
                )


def _measure_interleaved(
    interfaces: dict[tuple[str, str], Interface], samples: Iterator[Sample], points: int, seconds: float
) -> list[Row]:
    """Interleave the interfaces on each cloud, so that neither the cloud nor machine drift favours one."""
    times, network_times, peaks = defaultdict(list), defaultdict(list), defaultdict(int)
    deadline = time.monotonic() + seconds * 3
    for round_index, sample in enumerate(islice(samples, 1 + MAX_ROUNDS)):
        for i, (name, interface) in enumerate(interfaces.items()):
            sample.points[0, 0] += 1e-5 * i  # avoids a hit in the prompt cache
            call = interface.adapter(sample)
            for pid in interface.pids:
                Path(f"/proc/{pid}/clear_refs").write_text("5")  # resets the peak RSS
            ms, stages = _time_call(call)
            peaks[name] = max(peaks[name], sum(map(read_peak_mb, interface.pids)))
            if round_index:
                times[name].append(ms)
                network_times[name].append(_sum_network_ms(stages))
        if round_index >= MIN_ROUNDS and time.monotonic() > deadline:
            break
    pipeline_ms = times["none", "pipeline"]
    added_ms = {
        name: median(ms - baseline_ms for ms, baseline_ms in zip(interface_ms, pipeline_ms, strict=True))
        for name, interface_ms in times.items()
    }
    return [
        _make_row(
            points,
            *name,
            median(times[name]),
            added_ms[name],
            median(pipeline_ms),
            median(network_times[name]),
            peaks[name],
        )
        for name in interfaces
    ]


def _time_call(call: adapters.Call) -> tuple[float, dict[str, float]]:
    start = time.perf_counter()
    stages = call()
    return 1000 * (time.perf_counter() - start), stages


def _sum_network_ms(stages: dict[str, float]) -> float:
    return sum(stages.get(name, 0) for name in NETWORK_STAGES)


def _make_row(
    points: int,
    backend: str,
    interface: str,
    ms: float,
    added_ms: float,
    pipeline_ms: float,
    network_ms: float,
    peak_memory_mb: int,
) -> Row:
    outside_network_percent = round(100 * max(1 - network_ms / ms, 0))
    return Row(
        points,
        backend,
        interface,
        round(ms, 1),
        round(added_ms, 1),
        round(max(0.15 * pipeline_ms, 8), 1),
        outside_network_percent,
        peak_memory_mb,
    )
