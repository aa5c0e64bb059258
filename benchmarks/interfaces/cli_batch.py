"""Time the CLI on a directory, between consecutive results, so that its startup is excluded."""

import json
import subprocess
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from benchmarks.common import read_peak_mb
from benchmarks.interfaces.cases import MAP_NAME, Case, Sample
from tests.support.servers import CLI_COMMAND, make_clean_environment

WARM_UP_FILE_COUNT = 2


def measure_directory(case: Case, samples: Sequence[Sample], *flags: object) -> tuple[float, dict[str, float], int]:
    """Return the ms per file including I/O, one file's stage timings, and the command's peak MB."""
    with tempfile.TemporaryDirectory() as directory:
        inputs, outputs, stdout_path = (Path(directory, name) for name in ("in", "out", "report"))
        inputs.mkdir()
        for i, sample in enumerate(samples):
            (inputs / f"{i:04}.npy").write_bytes(sample.encode_npy())
        if case.task == "locate":  # it prints its results
            arguments = [MAP_NAME, inputs]
        else:
            arguments = [inputs, "-o", outputs, *(f"--{name}={value}" for name, value in case.options.items())]
        peak_mb, line_times = _run_cli([case.task, *arguments, "--json", *flags], stdout_path)
        last_record = json.loads(stdout_path.read_text().splitlines()[-1])
        finish_times = sorted(file.stat().st_mtime for file in outputs.iterdir()) if outputs.exists() else line_times
        # Files are processed in pairs, so measure over an even count.
        file_count = (len(finish_times) - WARM_UP_FILE_COUNT) // 2 * 2
        seconds = (
            finish_times[WARM_UP_FILE_COUNT - 1 + file_count] - finish_times[WARM_UP_FILE_COUNT - 1]
        ) / file_count
        return 1000 * seconds, last_record.get("files", [last_record])[-1]["timings_ms"], peak_mb


def _run_cli(arguments: list[object], stdout_path: Path) -> tuple[int, list[float]]:
    """Run the CLI, and return its peak MB and the time at which each line was printed."""
    command, environment = [*CLI_COMMAND, *map(str, arguments)], make_clean_environment(PYTHONUNBUFFERED="1")
    peak_mb, line_times = 0, []
    with stdout_path.open("wb") as out, stdout_path.open("rb") as lines, tempfile.TemporaryFile() as errors:
        process = subprocess.Popen(command, stdout=out, stderr=errors, env=environment)
        while True:
            has_exited = process.poll() is not None
            line_times += [time.time()] * lines.read().count(b"\n")
            if has_exited:
                break
            with suppress(IndexError):  # it is exiting
                peak_mb = read_peak_mb(process.pid)
            time.sleep(0.01)
        errors.seek(0)
        assert process.returncode == 0, errors.read().decode()
    return peak_mb, line_times
