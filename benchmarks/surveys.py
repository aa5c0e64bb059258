"""Measure `pointserve segment` on surveys made by mirroring one LAS tile: peak memory, time and grid dependence."""

import argparse
import io
import os
import subprocess
import sys
import time
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import laspy
import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1]))

from benchmarks.common import print_report
from pointserve_cli.batch.output_paths import plan_outputs
from pointserve_cli.batch.predictors import create_local_predictor
from pointserve_cli.survey.planning import DEFAULT_TILE_POINTS, plan_survey
from pointserve_cli.survey.runner import SurveyRunner
from pointserve_cli.survey.settings import SurveyConfig
from pointserve_cli.survey.shards import Shard

GRID_SHIFT_M = 77.7


def write_survey(tile_path: Path, path: Path, point_count: int, order: str) -> None:
    """Write mirrored copies of the tile, so that the terrain is continuous.

    With the `order` "scattered", any 1% of the file covers the whole survey. With "dense", the copies coincide.
    """
    tile = laspy.read(tile_path)
    rows, rng = tile.points.array, np.random.default_rng(0)
    copy_count, pass_count = -(-point_count // len(rows)), 100 if order == "scattered" else 1
    bounds = {axis: (int(rows[axis].min()), int(np.ptp(rows[axis])) + 1) for axis in "XY"}
    with laspy.open(path, "w", header=tile.header) as writer:
        for pass_index in range(pass_count):
            for copy_index in range(copy_count):
                copy = rows[: point_count - copy_index * len(rows)][pass_index::pass_count].copy()
                for axis, step in zip("YX", divmod(copy_index, int(np.ceil(np.sqrt(copy_count)))), strict=True):
                    low, extent = bounds[axis]
                    if order == "dense":
                        copy[axis] += rng.integers(-20, 21, len(copy), np.int32)
                    else:
                        copy[axis] = step * extent + (2 * low + extent - 1 - copy[axis] if step % 2 else copy[axis])
                writer.write_points(laspy.PackedPointRecord(copy, tile.header.point_format))


def measure_command(source: Path, flags: list[str]) -> dict[str, float]:
    output = source.with_stem("output")
    command = [sys.executable, "-m", "pointserve_cli", "segment", str(source), "-o", str(output), *flags]
    start = time.perf_counter()
    _, status, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
    if status:
        sys.exit("the command failed")
    return {
        "seconds": round(time.perf_counter() - start, 1),
        "CPU seconds": round(usage.ru_utime + usage.ru_stime, 1),
        "peak memory, GB": round(usage.ru_maxrss * 1024 / 1e9, 2),
    }


def classify_survey(source: Path, arguments: argparse.Namespace, grid_shift_m: float) -> Any:
    output, option_values = source.with_stem("output"), {"model": arguments.model} if arguments.model else {}
    models = arguments.models and [arguments.models]
    create_predictor = partial(create_local_predictor, "segment", model_directories=models, engine="auto", threads=None)
    survey = plan_survey(plan_outputs("segment", ["ply", "las", "laz"], [source], output, None), True, 1, Shard())
    config = SurveyConfig(option_values, create_predictor, False, 1, arguments.tile_points, grid_shift_m)
    runner_arguments = create_predictor(option_values), survey.outputs, None, False, False, True
    with redirect_stdout(io.StringIO()):
        SurveyRunner(*runner_arguments, survey=survey, config=config).run_plan()
    return np.array(laspy.read(output).classification)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tile", type=Path, help="a georeferenced LAS or LAZ tile")
    parser.add_argument("--points", type=float, nargs="*", default=[1e7, 1e8], help="the surveys' point counts")
    parser.add_argument("--shift-points", type=float, default=1e7, help="of the survey whose grid shifts; 0 for none")
    parser.add_argument("--order", choices=["tiles", "scattered", "dense"], default="tiles")
    parser.add_argument("--format", choices=["las", "laz"], default="laz")
    parser.add_argument("--tile-points", type=int, default=DEFAULT_TILE_POINTS)
    parser.add_argument("--model")
    parser.add_argument("--models", type=Path)
    parser.add_argument("--json", action="store_true", help="print the figures as JSON")
    arguments, report = parser.parse_args(), dict[str, Any]()
    flag_values = {"--tile-points": arguments.tile_points, "--model": arguments.model, "--models": arguments.models}
    flags = [f"{name}={value}" for name, value in flag_values.items() if value]
    with TemporaryDirectory(dir="/var/tmp") as directory:  # /tmp may be in memory
        source = Path(directory, f"survey.{arguments.format}")
        for point_count in map(int, arguments.points):
            write_survey(arguments.tile, source, point_count, arguments.order)
            report[f"{point_count:,} points"] = measure_command(source, flags)
        if len(report) > 1:
            first, *_, last = report.values()
            report["time, last over first"] = round(last["seconds"] / first["seconds"], 1)
        if arguments.shift_points:
            write_survey(arguments.tile, source, int(arguments.shift_points), arguments.order)
            unshifted, shifted = (classify_survey(source, arguments, shift_m) for shift_m in (0.0, GRID_SHIFT_M))
            report["labels that change with the grid, %"] = round(100 * float(np.mean(unshifted != shifted)), 3)
    print_report(report, arguments.json)


if __name__ == "__main__":
    main()
