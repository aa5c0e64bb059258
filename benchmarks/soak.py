"""Soak test: mixed traffic through a gateway, while its Triton and Redis are killed and restarted.

It fails if a response does not match its request, an acknowledged write is lost, an error occurs outside an outage, or
memory grows. Clients run in bursts, so that their requests overlap although the total CPU use is only `--cores`.
"""

import argparse
import sys
import tempfile
import threading
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).parents[1]))

import numpy as np
import psutil

from benchmarks.common import print_report
from benchmarks.soak_client import LostWrite, MismatchedResponse, SoakClient
from pointserve import errors
from tests.support.redis_server import RedisServer
from tests.support.servers import Server, Triton, find_free_port, wait_until

ALL_TASKS_ENV = {"POINTSERVE_TASKS": "", "POINTSERVE_THREADS": "1"}
# As fractions of the run. Triton's last uptime is long, so that a leak would show.
KILL_SCHEDULE = {"redis": (0.05, 0.15, 0.3, 0.45, 0.6, 0.75, 0.9), "triton": (0.1, 0.2, 0.3, 0.4)}
WARM_UP_FRACTIONS = {"gateway": 0.25, "triton": 0.6}  # the fraction of the run after which memory must be flat
MAX_MEMORY_GROWTH = 0.05
RECOVERY_S = 5  # after a restart, during which `unavailable` is still expected


class SoakTest:
    def __init__(self, directory: Path, exit_stack: ExitStack, client_count: int) -> None:
        self.redis, self._port = RedisServer(directory), find_free_port()
        exit_stack.callback(lambda: self.redis.kill())
        self._start_triton()
        exit_stack.callback(self._kill_triton)
        keys = [flag for index in range(client_count) for flag in ("--api-key", f"client-{index}")]
        flags = "--triton", self.triton.address, "--redis", self.redis.url
        self.gateway = exit_stack.enter_context(Server(*flags, *keys, env=ALL_TASKS_ENV))
        self.gateway.http.headers["Authorization"] = "Bearer client-0"
        wait_until(self.gateway.is_ready)
        self.resumed, self.stopped, self.request_started, self.write_acknowledged = (
            threading.Event() for _ in range(4)
        )
        self.clients = [
            SoakClient(index, self.gateway, directory, self.write_acknowledged.set) for index in range(client_count)
        ]
        self.down_until = dict.fromkeys(KILL_SCHEDULE, 0.0)
        self.kill_counts, self.failures, self.open_file_counts = Counter[str](), list[str](), list[int]()
        self.memory: dict[str, list[tuple[float, float]]] = defaultdict(list)

    def run_client(self, client: SoakClient) -> Counter[tuple[str, str]]:
        outcomes = Counter[tuple[str, str]]()
        while self.resumed.wait() and not self.stopped.is_set():
            operation, start, outcome = client.choose_operation(), time.monotonic(), "ok"
            self.request_started.set()
            try:
                operation()
            except Exception as error:
                in_outage = isinstance(error, errors.Unavailable) and start < max(self.down_until.values())
                outcome = error.code if isinstance(error, errors.PointserveError) else type(error).__name__
                if not in_outage and not isinstance(error, errors.Busy):
                    self.failures.append(f"{operation.__name__}: {error!r}")
                    print(self.failures[-1], file=sys.stderr)
                time.sleep(0.2)
            outcomes[operation.__name__, outcome] += 1
        return outcomes

    def inject_crashes(self, name: str, start: float, duration_s: float) -> None:
        """Kill Redis just after it acknowledges a write, or Triton with requests in flight, at each scheduled time."""
        for fraction in KILL_SCHEDULE[name]:
            if self.stopped.wait(start + fraction * duration_s - time.monotonic()):
                return
            (trigger := self.write_acknowledged if name == "redis" else self.request_started).clear()
            trigger.wait(0.03 * duration_s)
            time.sleep(0 if name == "redis" else 0.03)
            self.down_until[name] = np.inf
            self.restart_process(name)
            self.down_until[name] = time.monotonic() + RECOVERY_S

    def restart_process(self, name: str) -> None:
        self.kill_counts[name] += 1
        if name == "redis":
            self.redis.kill()
            time.sleep(2)
            self.redis = self.redis.restart()
        else:
            self._kill_triton()
            self._start_triton()
            wait_until(self.gateway.is_ready)

    def throttle_clients(self, start: float, duration_s: float, cores: float) -> float:
        """Pause and resume the clients to hold CPU use at `cores`. Return the mean cores used."""
        cpu_seconds, budget_s, last = dict[int, float](), 0.0, start
        before = self._sample_resources(0, cpu_seconds)
        total = before
        while (now := time.monotonic()) < start + duration_s:
            self.resumed.set() if budget_s >= 0 else self.resumed.clear()
            time.sleep(0.5)
            used = self._sample_resources((now - start) / duration_s, cpu_seconds) - total
            # The budget is clipped, or the clients would stay paused after the CPU spike of a restart.
            budget_s, last, total = float(np.clip(budget_s + cores * (now - last) - used, -1, 1)), now, total + used
        return (total - before) / duration_s

    def _sample_resources(self, fraction: float, cpu_seconds: dict[int, float]) -> float:
        """Record memory and open files, and return the total CPU seconds so far."""
        self.open_file_counts.append(psutil.Process(self.gateway.process.pid).num_fds())
        groups = {"gateway": [self.gateway.process.pid], "triton": self._triton_pids}
        for name, pids in (groups | {"others": [self.redis.process.pid, psutil.Process().pid]}).items():
            with suppress(psutil.NoSuchProcess):
                processes = list(map(psutil.Process, pids))
                cpu_seconds |= {process.pid: sum(process.cpu_times()[:2]) for process in processes}
                self.memory[name].append((fraction, sum(process.memory_info().rss for process in processes) / 1e6))
        return sum(cpu_seconds.values())

    def _start_triton(self) -> None:
        before = set(Path("/tmp").glob("python_env_*"))
        self.triton = Triton("--instances", 1, port=self._port, env=ALL_TASKS_ENV)
        self._triton_pids = [self.triton.process.pid, *(child.pid for child in self.triton.list_children())]
        self._temporary_directories = set(Path("/tmp").glob("python_env_*")) - before

    def _kill_triton(self) -> None:
        self.triton.__exit__()
        if (
            len(self._temporary_directories) == 1
        ):  # with more, another Triton started concurrently, so ownership is unknown
            with suppress(OSError):
                self._temporary_directories.pop().rmdir()


def summarize_memory(soak: SoakTest, name: str) -> dict[str, Any]:
    """Return the median memory of each fifth of the run after warm-up, and record a failure if it grew."""
    samples_mb = [megabytes for fraction, megabytes in soak.memory[name] if fraction >= WARM_UP_FRACTIONS[name]]
    if len(samples_mb) < 5:
        soak.failures.append(f"the run was too short to show the memory of {name}")
        return {}
    fifths = [round(float(np.median(part))) for part in np.array_split(samples_mb, 5)]
    if fifths[-1] > (1 + MAX_MEMORY_GROWTH) * fifths[0]:
        soak.failures.append(f"the memory of {name} grew: {fifths}")
    return {"MB": fifths, "peak MB": round(max(samples_mb))}


def run_soak(soak: SoakTest, duration_s: float, cores: float) -> dict[str, Any]:
    start = time.monotonic()
    with ThreadPoolExecutor(len(soak.clients) + len(KILL_SCHEDULE)) as threads:
        try:
            calls = [threads.submit(soak.run_client, client) for client in soak.clients]
            crashes = [threads.submit(soak.inject_crashes, name, start, duration_s) for name in KILL_SCHEDULE]
            used = soak.throttle_clients(start, duration_s, cores)
        finally:
            soak.stopped.set()
            soak.resumed.set()
    outcomes = sum((future.result() for future in calls), Counter[tuple[str, str]]())
    for future in crashes:
        future.result()
    soak.restart_process("redis")
    for client in soak.clients:
        try:
            client.verify_map()
        except LostWrite as error:
            outcomes["verify_map", LostWrite.__name__] += 1
            soak.failures.append(f"at the end: {error!r}")
    wait_until(lambda: soak.gateway.get_points_in_flight() == 0, 10)
    soak.failures += [line for line in soak.gateway.log.splitlines() if '"internal"' in line or "Traceback" in line]
    outcome_counts = Counter[str]()
    for (_, outcome), count in outcomes.items():
        outcome_counts[outcome] += count
    return {
        "cores used": round(used, 2),
        "kills": dict(soak.kill_counts),
        "requests and frames": round(soak.gateway.get_metric("pointserve_requests_total")),
        "ok": {operation: count for (operation, outcome), count in sorted(outcomes.items()) if outcome == "ok"},
        "rejected": {code: outcome_counts[code] for code in ("unavailable", "busy")},
        "acknowledged writes": sum(client.write_count for client in soak.clients),
        "lost writes": outcome_counts[LostWrite.__name__],
        "mismatched responses": outcome_counts[MismatchedResponse.__name__],
        **{name: summarize_memory(soak, name) for name in WARM_UP_FRACTIONS},
        "gateway's open files, in each tenth": [
            int(max(part, default=0)) for part in np.array_split(soak.open_file_counts, 10)
        ],
        "failures": soak.failures[:20],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--clients", type=int, default=5)
    parser.add_argument("--cores", type=float, default=0.33, help="the CPU for clients and servers together")
    parser.add_argument("--json", action="store_true", help="print the figures as JSON")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory, ExitStack() as exit_stack:
        metrics = run_soak(SoakTest(Path(directory), exit_stack, args.clients), 60 * args.minutes, args.cores)
    print_report(metrics, args.json)
    sys.exit(bool(metrics["failures"]))


if __name__ == "__main__":
    main()
