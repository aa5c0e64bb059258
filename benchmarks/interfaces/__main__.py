"""Time every task through every interface and backend, then server startup, then map transfers.

Every server is started here, on loopback, and shares this machine's cores with the client.
"""

import argparse
import json
from pathlib import Path
from typing import Any

from benchmarks.common import print_report
from benchmarks.interfaces import maps, requests, startup
from benchmarks.interfaces.cases import CASES
from pointserve.runtime.malloc import configure_malloc

ROW_FORMAT = "{:<10}{:>10}  {:<9}{:<9}{:>9}{:>9}{:>9}{:>19}{:>9}  {}"


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.interfaces", description=__doc__)
    parser.add_argument("data", type=Path, help="holds semantickitti, rooms, parts and drives")
    parser.add_argument("--models", type=Path, help="holds the pulled partslip; without it, prompts are skipped")
    parser.add_argument("--only", nargs="+", choices=[*CASES, "start", "maps"], default=[*CASES, "start", "maps"])
    parser.add_argument("--seconds", type=float, default=4, help="more gives more rounds, and steadier figures")
    parser.add_argument("--apart", action="store_true", help="share no memory with Triton, as in a cluster")
    parser.add_argument("--json", type=Path, help="also write the figures to this file")
    args = parser.parse_args()
    configure_malloc()
    metrics: dict[str, Any] = {}
    print(ROW_FORMAT.format("", "points", "backend", "", "ms", "added", "allowed", "outside network, %", "peak MB", ""))
    for name in (name for name in CASES if name in args.only and (name != "prompt" or args.models)):
        models = [args.models] * (name == "prompt")
        for row in requests.measure_case(CASES[name], args.data, models, args.seconds, args.apart):
            metrics.setdefault(name, []).append(row._asdict())
            print(ROW_FORMAT.format(name, *row, "over" * (row.added_ms > row.allowed_ms)), flush=True)
    for name, run_benchmark in (("start", startup.measure_startup), ("maps", maps.measure_maps)):
        if name in args.only:
            metrics[name] = run_benchmark(args.data)
            print_report(metrics[name])
    if args.json:
        args.json.write_text(json.dumps(metrics))


if __name__ == "__main__":
    main()
