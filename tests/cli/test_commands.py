import json
import subprocess
import sys
from importlib.metadata import version

import numpy as np
import pytest

from pointserve.formats import read_file
from tests.support.servers import find_free_port, run_pointserve_cli


@pytest.fixture
def scan_directory(tmp_path, scan):
    (tmp_path / "drive/more").mkdir(parents=True)
    scan.tofile(tmp_path / "drive/000.bin")
    np.save(tmp_path / "drive/more/001.npy", scan[::2])
    (tmp_path / "drive/._000.bin").write_bytes(b"left by macOS")
    return tmp_path / "drive"


@pytest.fixture(params=["local", "remote"])
def server_flags(request):
    return () if request.param == "local" else ("--server", request.getfixturevalue("server").address)


def test_segment_writes_labels_for_single_file(scan_directory, server_flags, segment, scan):
    flags = "--confidence", "--sensor-height", 2.2, "--intensity-scale", "none"
    run_pointserve_cli("segment", scan_directory / "000.bin", "-o", scan_directory / "out.ply", *flags, *server_flags)
    written, expected = (
        read_file(scan_directory / "out.ply"),
        segment(scan, confidence=True, sensor_height=2.2, intensity_scale=0),
    )
    assert np.array_equal(written.fields["label"], expected.labels)
    assert np.allclose(written.fields["confidence"], expected.confidence)


def test_batch_continues_after_invalid_file_and_exits_nonzero(scan_directory, server_flags, segment, scan):
    (scan_directory / "0005.bin").write_bytes(scan.tobytes()[:-3])
    process = run_pointserve_cli(
        "segment", scan_directory, "-o", scan_directory / "labels", "--format", "npy", *server_flags, ok=False
    )
    assert "0005.bin" in process.stderr and "truncated" in process.stderr
    assert sorted(path.name for path in (scan_directory / "labels").rglob("*.*")) == ["000.npy", "001.npy"]
    assert np.array_equal(np.load(scan_directory / "labels/more/001.npy"), segment(scan[::2]).labels)


def test_demo_reports_generated_input(tmp_path, server_flags):
    assert "generated" in run_pointserve_cli("segment", "--demo", "-o", tmp_path / "demo.json", *server_flags).stdout
    response = json.loads((tmp_path / "demo.json").read_text())
    predicted_classes = {response["classes"][label] for label in response["labels"]}
    assert predicted_classes >= {"road", "building", "vegetation", "car"}


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["segment", "more/001.npy", "-o", "more/../more/001.npy"], "never overwritten"),
        (["segment", "000.bin", "-o", "a.doc"], "the outputs are"),
        (["segment", "gone.bin"], "no file"),
        (["segment", "."], "-o must name another directory"),
        (["segment"], "--demo"),
        (["segment", "000.bin", "-o", "000.bin/a.ply"], "error: 000.bin: File exists"),
        (["segment", "000.bin", "--model", "nope"], "2dpass-starter"),
        (["segment", "000.bin", "--engine", "fast"], "onnx-tensorrt"),
        (["segment", "000.bin", "--server", "http://localhost:8080"], "HOST:PORT"),
        (["serve", "--tasks", "segment,dance"], "no task 'dance'"),
        (["serve", "--no-bundled", "--port", "0"], "no model"),
        (["serve", "--triton", "nowhere"], "HOST:PORT"),
        (["train", "nope", ".", "--name", "a", "--models", "m"], "2dpass"),
    ],
)
def test_invalid_arguments_print_cause(scan_directory, arguments, cause):
    assert cause in run_pointserve_cli(*arguments, ok=False, cwd=scan_directory).stderr


def test_unreachable_server_error_includes_address(scan_directory):
    address = f"127.0.0.1:{find_free_port()}"
    assert address in run_pointserve_cli("segment", scan_directory / "000.bin", "--server", address, ok=False).stderr


def test_replay_accounts_for_every_frame(scan_directory, server):
    flags = "--server", server.address, "--vehicles", 3, "--rate", 20, "--seconds", 0.5, "--json"
    latest_only, every_frame = (
        json.loads(run_pointserve_cli("replay", scan_directory, *flags, *mode_flags).stdout)
        for mode_flags in ([], ["--every-frame", "--compact"])
    )
    assert (latest_only["frames"], latest_only["answered"] + latest_only["dropped"], every_frame["answered"]) == (
        30,
        30,
        30,
    )
    assert 0 < every_frame["latency_ms"]["p50"] <= every_frame["latency_ms"]["p99"]


@pytest.mark.parametrize(
    ("arguments", "libraries"),
    [(["--help"], {"numpy", "pydantic", "grpc", "numba", "rich"}), (["segment", "--help"], {"numba"})],
)
def test_help_imports_no_heavy_library(arguments, libraries):
    script = (
        f"import sys; from pointserve_cli.main import app; app({arguments}, standalone_mode=False); "
        f"print(*{libraries} & sys.modules.keys(), file=sys.stderr)"
    )
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, check=True)
    assert b"segment" in process.stdout and process.stderr.strip() == b""


def test_version_flag_prints_package_version(run_command):
    assert run_command("--version").stdout == f"{version('pointserve')}\n"
