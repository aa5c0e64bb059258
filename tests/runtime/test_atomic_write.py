import os
import signal
import stat
import subprocess
import sys

import pytest

from pointserve.runtime.atomic_write import open_output

# Writes a part of the file `argv[1]`, and waits for a line on standard input.
WRITER_SCRIPT = """
import os, sys
from pointserve.runtime.atomic_write import open_output
if sys.argv[2] == "False":
    del os.O_TMPFILE
with open_output(sys.argv[1]) as file:
    file.write(b"new")
    print(flush=True)
    input()
"""


@pytest.fixture(params=[True, False], ids=["O_TMPFILE", "named temporary file"])
def has_tmpfile(request, monkeypatch):
    if not request.param:
        monkeypatch.delattr(os, "O_TMPFILE")
    return request.param


@pytest.fixture
def output_path(tmp_path):
    (tmp_path / "a.ply").write_bytes(b"old")
    return tmp_path / "a.ply"


def write_output(path, **options):
    with open_output(path, **options) as file:
        file.write(b"new")


def start_writer(path, has_tmpfile):
    command = [sys.executable, "-c", WRITER_SCRIPT, path, str(has_tmpfile)]
    process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    assert process.stdout.readline()
    return process


def read_directory(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


def test_failed_write_keeps_only_old_file(output_path, has_tmpfile):
    with pytest.raises(KeyboardInterrupt), open_output(output_path) as file:
        file.write(b"partial")
        raise KeyboardInterrupt
    assert read_directory(output_path.parent) == {"a.ply": b"old"}


def test_next_write_removes_killed_writers_temporary_file(output_path, has_tmpfile):
    with start_writer(output_path, has_tmpfile) as process:
        process.kill()
    assert process.returncode == -signal.SIGKILL and len(read_directory(output_path.parent)) == 1 + (not has_tmpfile)
    output_path.with_name(".download.part").write_bytes(b"mine")
    write_output(output_path.with_name("b.ply"))
    assert read_directory(output_path.parent) == {"a.ply": b"old", "b.ply": b"new", ".download.part": b"mine"}


def test_write_keeps_running_writers_temporary_file(output_path):
    with start_writer(output_path, has_tmpfile=False) as process:
        write_output(output_path.with_name("b.ply"))
        process.communicate(b"\n")
    assert process.returncode == 0 and read_directory(output_path.parent) == {"a.ply": b"new", "b.ply": b"new"}


def test_write_keeps_existing_mode_or_applies_umask(output_path, has_tmpfile):
    default_mode = output_path.stat().st_mode
    output_path.chmod(0o640)
    write_output(output_path)
    write_output(new_path := output_path.with_name("b.ply"))
    assert (stat.S_IMODE(output_path.stat().st_mode), new_path.stat().st_mode) == (0o640, default_mode)


def test_write_rejects_read_only_file_and_symlink_to_it(output_path):
    output_path.chmod(0o444)
    (link := output_path.with_name("link.ply")).symlink_to(output_path)
    for path in (output_path, link):
        with pytest.raises(PermissionError, match="read-only"):
            write_output(path)
    assert output_path.read_bytes() == b"old"


def test_write_does_not_replace_fifo(tmp_path):
    os.mkfifo(path := tmp_path / "pipe")
    with os.fdopen(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        write_output(path)
        assert reader.read() == b"new" and path.is_fifo()
