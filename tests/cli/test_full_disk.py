"""Fills a small tmpfs, in a private mount namespace."""

import json
import shlex
import shutil
import subprocess

import pytest

from pointserve.formats import read_file
from tests.support.servers import CLI_COMMAND, make_clean_environment

UNSHARE_COMMAND = ["unshare", "--map-root-user", "--mount"]


def test_full_disk_stops_batch_without_corrupting_files(tmp_path, scan, server):
    if not shutil.which("unshare") or subprocess.run([*UNSHARE_COMMAND, "true"]).returncode:
        pytest.skip("needs permission to create a mount namespace")
    (tmp_path / "drive").mkdir()
    for i in range(20):
        scan.tofile(tmp_path / f"drive/{i:02}.bin")
    segment_command, disk_size_bytes = (
        shlex.join([*CLI_COMMAND, "segment", "--server", server.address]),
        len(scan) * 23 * 7 // 2,
    )
    script = f"""
        mkdir disk && mount -t tmpfs -o size={disk_size_bytes} small disk && echo original > disk/old.ply || exit
        export XDG_CACHE_HOME=$PWD/disk/cache
        {segment_command} drive -o disk/out --json > batch.json 2> batch.log; echo $?
        head -c 9M /dev/zero > disk/filler
        {segment_command} drive/00.bin -o disk/old.ply 2> file.log; echo $?
        cp -r disk when-full && mount -o remount,size=64m disk &&
        {segment_command} drive -o disk/out --json > resumed.json
    """
    process = subprocess.run(
        [*UNSHARE_COMMAND, "sh", "-c", script], cwd=tmp_path, env=make_clean_environment(), capture_output=True
    )
    assert (process.stdout.split(), process.returncode) == ([b"1", b"1"], 0), process.stderr

    (error,) = (tmp_path / "batch.log").read_text().splitlines()
    assert error.startswith("error: disk/out/0") and "No space left on device" in error
    assert (tmp_path / "file.log").read_text().endswith("error: disk/old.ply: No space left on device\n")
    assert (tmp_path / "when-full/old.ply").read_text() == "original\n"
    written = [*(tmp_path / "when-full/out").iterdir()]
    assert {len(read_file(path)) for path in written} == {len(scan)} and not [*tmp_path.rglob("*.part")]
    first, resumed = (json.loads((tmp_path / name).read_text()) for name in ("batch.json", "resumed.json"))
    assert first["done"] <= len(written) <= 3 and first["failed"] == 0
    assert resumed["skipped"] <= len(written) and resumed["skipped"] + resumed["done"] == 20
