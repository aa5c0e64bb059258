"""Input loading, timing and reporting helpers shared by the benchmarks."""

import argparse
import json
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from pointserve.cloud import Array
from pointserve.formats import list_cloud_files, read_file
from pointserve.geometry.voxels import build_tables, get_level_sizes
from pointserve.sparse.operator_graph import Op, OperatorGraph
from pointserve_segmentation.synthetic import generate_street_scan


def create_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--scans", type=Path, help="a directory of real scans; without it, generated ones are used")
    parser.add_argument("--json", action="store_true", help="print the figures as JSON")
    return parser


def measure_seconds(function: Callable[[], object]) -> float:
    start = time.perf_counter()
    function()
    return round(time.perf_counter() - start, 2)


def load_scans(directory: Path | None, max_count: int = 12) -> list[Array]:
    """Return up to `max_count` (N, 4) scans, evenly spaced over `directory`, or generated if it is None."""
    if directory is None:
        street, yaws = generate_street_scan(), np.linspace(0, np.pi, max_count, endpoint=False)
        x, y, z, intensity = street.T
        rotated_scans = (
            [np.cos(yaw) * x - np.sin(yaw) * y, np.sin(yaw) * x + np.cos(yaw) * y, z, intensity] for yaw in yaws
        )
        return [np.column_stack(columns).astype(np.float32) for columns in rotated_scans]
    files = list_cloud_files(directory)
    clouds = (read_file(path) for path in files[:: -(-len(files) // max_count)])
    return [cloud.to_array().astype(np.float32) for cloud in clouds]


def measure_median_ms(function: Callable[[Any], object], inputs: Sequence[Any], round_count: int = 3) -> float:
    """Return the median time of `function` over `round_count` passes of `inputs`, after one warm-up pass."""
    times = []
    for item in [*inputs] * (round_count + 1):
        start = time.perf_counter()
        function(item)
        times.append(time.perf_counter() - start)
    return round(1000 * float(np.median(times[len(inputs) :])), 3)


def count_flop(graph: OperatorGraph, network_input: Array | dict[str, Array]) -> int:
    """Count two FLOP per multiply-add of each convolution, over only the neighbours that are present."""
    tables = network_input if isinstance(network_input, dict) else build_tables(graph.layout, network_input)
    sizes, widths = (
        get_level_sizes(tables),
        {"features": graph.feature_count} | {node.name: node.width for node in graph.nodes},
    )
    conv_nodes = (node for node in graph.nodes if node.op == Op.CONV)
    return sum(
        2
        * widths[node.source]
        * node.width
        * (int((tables[node.table] >= 0).sum()) if node.table else sizes[node.level])
        for node in conv_nodes
    )


def read_peak_mb(server: Any) -> int:
    """Return the peak resident memory of `server`, which is a test server or a process id."""
    pid = server if isinstance(server, int) else server.process.pid
    return int(Path(f"/proc/{pid}/status").read_text().split("VmHWM:")[1].split()[0]) // 1024


def print_report(metrics: Mapping[str, Any], as_json: bool = False, indent: str = "") -> None:
    if as_json:
        print(json.dumps(metrics))
        return
    for name, value in metrics.items():
        if isinstance(value, Mapping):
            print(indent + name)
            print_report(value, indent=indent + "  ")
        else:
            print(f"{indent + name:<44}{value}")
