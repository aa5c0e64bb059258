"""Latency, stage times, agreement and throughput of one case on a running gateway."""

import time
from collections.abc import Iterator
from contextlib import closing
from itertools import cycle, islice
from multiprocessing.pool import Pool
from statistics import median
from typing import Any

import numpy as np

from benchmarks.interfaces.cases import Sample
from benchmarks.served.cases import Case
from pointserve import Client
from tests.support.servers import Server, wait_until

RAMP_UP_S = 0.7  # for the streams to connect and fill their pipelines; results are not counted during it


def compute_labels(case: Case, client: Client) -> np.ndarray:
    return np.concatenate(
        [case.extract_labels(case.send_request(client, sample)) for sample in case.generate_samples()]
    )


def iterate_unique_samples(samples: list[Sample]) -> Iterator[Sample]:
    """Cycle through `samples`, displacing one point at random so that the prompt cache never has a hit."""
    rng = np.random.default_rng()
    for sample in cycle(samples):
        points = sample.points.copy()
        points[0, :3] += rng.uniform(-1e-3, 1e-3, 3)
        yield Sample(points, sample.rgb)


def measure_latency(case: Case, client: Client, seconds: float) -> dict[str, Any]:
    """Medians over sequential unary requests: at least one for each sample, and then until `seconds` have passed."""
    samples, request_ms, timings = case.generate_samples(), [], []
    deadline = time.monotonic() + seconds
    for sample in iterate_unique_samples(samples):
        start = time.perf_counter()
        timings.append(case.send_request(client, sample).timings_ms)
        request_ms.append(1000 * (time.perf_counter() - start))
        if len(timings) >= len(samples) and time.monotonic() > deadline:
            break
    stages = dict.fromkeys(stage for timing in timings for stage in timing)
    return {
        "request_ms": round(median(request_ms), 2),
        "stages_ms": {stage: round(median(timing.get(stage, 0) for timing in timings), 2) for stage in stages},
    }


def measure_throughput(case: Case, gateways: list[Server], pool: Pool, stream_count: int, seconds: float) -> float:
    """Results a second, over streams that are spread over `gateways`. Each has its own process, and so its own GIL."""
    start = time.monotonic() + RAMP_UP_S
    arguments = [
        (case, case.generate_samples(), gateway.address, start, start + seconds)
        for gateway in islice(cycle(gateways), stream_count)
    ]
    result_count = sum(pool.starmap(count_stream_results, arguments, chunksize=1))
    # Cancelled frames must not slow the next measurement.
    wait_until(lambda: not any(gateway.get_points_in_flight() for gateway in gateways))
    return round(result_count / seconds, 1)


def count_stream_results(case: Case, samples: list[Sample], address: str, start: float, end: float) -> int:
    """Send frames without pause, and count the results that arrive between the monotonic times `start` and `end`."""
    frames = cycle([sample.to_array() for sample in samples])  # converted once, so that the client is not the limit
    if "prompt" in case.options:
        frames = (sample.to_array() for sample in iterate_unique_samples(samples))
    result_count = 0
    with (
        Client(address) as client,
        closing(client.stream(frames, task=case.task, **case.options)) as results,
    ):
        for result in results:
            if result.error:
                raise result.error
            if (now := time.monotonic()) > end:
                break
            result_count += now >= start
    return result_count
