import json
import os
import shutil
import signal
import sys
from pathlib import Path

import numpy as np
import pytest

from pointserve.errors import Busy
from pointserve.formats import read_file
from pointserve.formats.writers import ply
from pointserve_cli.batch import predictors
from tests.formats.recordings import write_bag
from tests.support.servers import CLI_COMMAND, Process, wait_until


@pytest.fixture
def small_scan(scan):
    return scan[: len(scan) // 8 * 8 : 4].copy()


@pytest.fixture
def scan_directory(tmp_path, small_scan):
    (tmp_path / "drive").mkdir()
    for name in "abc":
        small_scan.tofile(tmp_path / f"drive/{name}.bin")
    np.savetxt(tmp_path / "drive/poses.txt", np.ones((3, 12)))
    return tmp_path / "drive"


def list_files(directory):
    return sorted(str(path.relative_to(directory)) for path in Path(directory).rglob("*") if path.is_file())


def test_rerun_skips_only_up_to_date_outputs(run_command, scan_directory, small_scan, starter, tmp_path):
    def run_and_list_written(*flags):
        files = json.loads(run_command("segment", scan_directory, "-o", "out", "--json", *flags).stdout)["files"]
        return "".join(Path(file["input"]).stem for file in files if file["status"] == "done")

    assert (run_and_list_written(), run_and_list_written(), list_files("out")) == (
        "abc",
        "",
        ["a.ply", "b.ply", "c.ply"],
    )
    assert "skipped 3" in run_command("segment", scan_directory, "-o", "out").stdout
    assert (run_and_list_written("--force"), run_and_list_written("--sensor-height", 2), run_and_list_written()) == (
        "abc",
    ) * 3

    original_stat = (scan_directory / "a.bin").stat()
    small_scan[::-1].tofile(scan_directory / "a.bin")
    os.utime(scan_directory / "a.bin", ns=(original_stat.st_atime_ns, original_stat.st_mtime_ns))
    Path("out/b.ply").unlink()
    assert run_and_list_written() == "ab"
    run_command("segment", scan_directory / "c.bin", "-o", "out/c.ply", "--votes", 2)
    assert run_and_list_written() == "c"

    card = shutil.copytree(starter.path, tmp_path / "models" / starter.name) / "card.json"
    card.write_text(card.read_text().replace('"road"', '"street"'))
    assert run_and_list_written("--models", "models") == "abc"


def test_rerun_rewrites_all_outputs_if_cache_is_unwritable(run_command, scan_directory, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(scan_directory / "a.bin"))
    assert [run_command("segment", scan_directory, "-o", "out").stdout for _ in range(2)] == [
        "wrote 3 of 3 files\n"
    ] * 2


def test_inputs_with_same_stem_get_distinct_outputs(run_command, scan_directory, small_scan):
    np.savetxt(scan_directory / "a.xyz", small_scan[:999])
    run_command("segment", scan_directory, "-o", "out", "--format", "laz")
    assert [len(read_file(Path("out", name))) for name in ("a.laz", "a.xyz.laz")] == [len(small_scan), 999]


def test_output_that_aliases_an_input_is_rejected(run_command, scan_directory, small_scan):
    (scan_directory / "d.ply").write_bytes(ply.encode_ply(dict(zip("xyz", small_scan.T, strict=False))))
    Path("out").mkdir()
    Path("out/a.ply").symlink_to(scan_directory / "d.ply")
    assert "never overwritten" in run_command("segment", scan_directory, "-o", "out", ok=False).stderr
    assert (
        "never overwritten" in run_command("segment", scan_directory / "d.ply", "-o", scan_directory, ok=False).stderr
    )


@pytest.mark.parametrize("is_remote", [False, True])
def test_bag_writes_one_file_per_cloud(run_command, small_scan, segment, tmp_path, is_remote, request):
    server_flags = ("--server", request.getfixturevalue("server").address) if is_remote else ()
    bag = write_bag(
        tmp_path / "sqlite", {"/front": [small_scan, small_scan * np.nan, small_scan[::-1]], "/rear": [small_scan]}
    )
    assert "'/front', '/rear'" in run_command("segment", bag, "-o", "out", *server_flags, ok=False).stderr
    flags = "--topic", "/front", "--format", "npy", *server_flags
    assert "cloud 1" in run_command("segment", bag, "-o", "out", *flags, ok=False).stderr
    assert list_files("out") == ["000000.npy", "000002.npy"]
    assert np.array_equal(np.load("out/000002.npy"), segment(small_scan[::-1]).labels)
    assert "skipped 2" in run_command("segment", bag, "-o", "out", *flags, ok=False).stdout
    assert "first of 3" in run_command("segment", bag, "-o", "first.pcd", *flags).stderr


def test_batch_continues_after_invalid_bag_and_write_error(run_command, scan_directory, small_scan):
    write_bag(scan_directory / "mcap", {"/a": [small_scan] * 2})
    (scan_directory / "cut.bag").write_bytes(
        write_bag(scan_directory / "lz4.bag", {"/a": [small_scan]}).read_bytes()[:-9]
    )
    Path("out/b.ply").mkdir(parents=True)
    result = run_command("segment", scan_directory, "-o", "out", ok=False)
    assert "cut.bag" in result.stderr and "b.bin" in result.stderr and "wrote 5 of 7" in result.stdout
    assert list_files("out") == ["a.ply", "c.ply", "lz4/000000.ply", "mcap/000000.ply", "mcap/000001.ply"]


def test_terminated_batch_leaves_complete_files_and_resumes(run_command, scan_directory, small_scan, tmp_path):
    for i in range(150):
        os.link(scan_directory / "a.bin", scan_directory / f"{i}.bin")
    with Process([*CLI_COMMAND, "segment", scan_directory, "-o", tmp_path / "out"]) as first_run:
        wait_until(lambda: any(tmp_path.glob("out/*.ply")))
        first_run.process.send_signal(signal.SIGTERM)
        assert first_run.process.wait(60) and "Traceback" not in first_run.log
    assert {len(read_file(path)) for path in tmp_path.glob("out/*")} == {len(small_scan)}
    written_count, counts = (
        len(list_files("out")),
        json.loads(run_command("segment", scan_directory, "-o", "out", "--json").stdout),
    )
    assert (counts["skipped"], counts["done"]) == (written_count, 153 - written_count) and written_count < 153


def test_replay_reads_bag(run_command, small_scan, server, tmp_path):
    bag = write_bag(tmp_path / "lz4.bag", {"/a": [small_scan] * 3})
    assert "3 answered" in run_command("replay", bag, "--server", server.address, "--every-frame").stdout


def test_outputs_mirror_input_layout_and_create_directories(run_command, scan_directory, small_scan):
    Path("other").mkdir()
    small_scan.tofile("other/a.bin")
    run_command("segment", scan_directory / "a.bin", "drive/b.bin", "other", "-o", "out", "--format", "npy")
    run_command("segment", scan_directory / "c.bin", "-o", "out/new/")
    assert list_files("out") == ["drive/a.npy", "drive/b.npy", "new/c.ply", "other/a.npy"]
    assert "must name another directory" in run_command("segment", scan_directory, "-o", "all.ply", ok=False).stderr


def test_remote_predictor_retries_while_server_is_busy():
    outcomes = iter([Busy(), Busy(), "done"])

    def send_request():
        if isinstance(outcome := next(outcomes), Busy):
            raise outcome
        return outcome

    assert predictors._retry_while_busy(send_request) == "done"


def test_replay_exits_on_sigint(scan_directory, server):
    initial_count = server.get_metric("pointserve_requests_total", protocol="stream")
    # A shell's background jobs, and so their children, ignore SIGINT.
    script = "import signal as s, pointserve_cli.main as m; s.signal(s.SIGINT, s.default_int_handler); m.main()"
    flags = "--server", server.address, "--seconds", 3600, "--rate", 2
    with Process([sys.executable, "-c", script, "replay", scan_directory, *flags]) as replay:
        wait_until(lambda: server.get_metric("pointserve_requests_total", protocol="stream") > initial_count)
        replay.process.send_signal(signal.SIGINT)
        assert replay.process.wait(60) == 130 and "Traceback" not in replay.log


def test_read_only_files_and_symbolic_links_are_not_replaced(run_command, scan_directory, small_scan):
    Path("out").mkdir()
    for path in map(Path, ("notes.txt", "out/a.ply")):
        path.write_text("original")
    Path("out/a.ply").chmod(0o444)
    Path("out/b.ply").symlink_to("../notes.txt")
    errors = run_command("segment", scan_directory, "-o", "out", "--force", ok=False).stderr
    assert "out/a.ply: is read-only" in errors and "out/b.ply: is a symbolic link" in errors
    assert Path("out/a.ply").read_text() == Path("out/b.ply").read_text() == "original"
    Path("latest.ply").symlink_to("out/c.ply")
    np.save("half.npy", small_scan[::2])
    run_command("segment", "half.npy", "-o", "latest.ply")
    assert Path("latest.ply").is_symlink() and len(read_file(Path("out/c.ply"))) == len(small_scan[::2])


@pytest.mark.parametrize("transport", ["local", "gRPC", "REST"])
def test_organised_pcd_keeps_header_and_fields(run_command, data, transport, request):
    input_path, server = data / "cases/viewpoint_ring_time.pcd", request.getfixturevalue("server")
    if transport == "REST":
        response = server.http.post("/v1/segment?output=pcd", content=input_path.read_bytes())
        Path("out.pcd").write_bytes(response.content)
    else:
        run_command(
            "segment", input_path, "-o", "out.pcd", *(["--server", server.address] if transport == "gRPC" else [])
        )
    expected, output = read_file(input_path), read_file(Path("out.pcd"))
    assert (output.grid_shape, output.viewpoint) == ((64, 271), (2, -1, 1.73, 0.965926, 0, 0, 0.258819))
    for name, values in expected.fields.items():
        actual = output.fields["original_label" if name == "label" else name]
        assert actual.dtype == values.dtype and np.array_equal(actual, values, equal_nan=True), name
