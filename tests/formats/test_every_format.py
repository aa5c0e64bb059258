"""The requirements on every reader, tested on each entry of `SAMPLES`."""

import pickle
import subprocess
import sys
from pathlib import PurePath

import numpy as np
import pytest

from pointserve.errors import InvalidInput, PointserveError, TooLarge
from pointserve.formats import FORMATS, read_cloud, read_file
from tests.formats.results import CARD, make_result
from tests.formats.samples import SAMPLES, UNDETECTABLE_TRUNCATION, generate_points
from tests.support.servers import ROOT

parametrize_samples = pytest.mark.parametrize("name", SAMPLES)


def test_every_format_has_a_sample():
    sampled = {PurePath(name).suffix for name in SAMPLES}
    assert [input_format.name for input_format in FORMATS if sampled.isdisjoint(input_format.suffixes)] == []


@parametrize_samples
def test_reader_returns_points_with_or_without_filename(name, tmp_path):
    for count in (6, 66, 1500):
        rows = generate_points(count, seed=count)
        (tmp_path / name).write_bytes(content := SAMPLES[name](rows))
        clouds = [read_file(tmp_path / name), read_cloud(content, name.upper())]
        # A few raw floats are too little to detect. A server's buffer is writable, and may be unaligned.
        clouds += (
            [read_cloud(memoryview(bytearray(b"-" + content))[1:])] if count > 1000 or not name.endswith(".bin") else []
        )
        for cloud in clouds:
            assert np.abs(cloud.xyz - rows[:, :3]).max() < 1e-9
            if name == "livox.bag":  # its reflectivity is a byte
                assert np.array_equal(cloud.intensity, rows[:, 3] * 252)
            elif cloud.intensity is not None and not cloud.original:
                assert np.allclose(cloud.intensity, rows[:, 3], atol=0.002 * name.endswith("psz"))


@parametrize_samples
def test_reader_checks_point_limit(name):
    def check_limits(points, size=0):
        if points > 59:
            raise TooLarge(f"{points} points")

    with pytest.raises(TooLarge, match=r"^60 points"):
        read_cloud(SAMPLES[name](generate_points(60)), name, check_limits=check_limits)


@pytest.mark.parametrize("name", [name for name in SAMPLES if name not in UNDETECTABLE_TRUNCATION])
def test_reader_rejects_truncated_file(name):
    content = SAMPLES[name](generate_points(60))
    # Text that is truncated inside its last token is still valid.
    last = len(content.rstrip().rstrip(b"0123456789.-")[:-1].removesuffix(b"endsoli")) if content.isascii() else None
    last = last or len(content) - 1
    for size in {*range(0, min(last, 300), 7), *np.random.default_rng(0).integers(last, size=30), last}:
        with pytest.raises(InvalidInput):
            read_cloud(content[:size], name)


@parametrize_samples
def test_corrupt_file_gives_valid_cloud_or_pointserve_error(name):
    original, rng, rejected_count = SAMPLES[name](generate_points(60)), np.random.default_rng(1), 0
    for _ in range(30 if name.endswith("e57") else 200):
        content, offset = bytearray(original), rng.integers(min(len(original), rng.choice([400, 10**6])))
        replacements = [b"9", b"-1", b" ", b"\n", b"\xff", b"\0", b"1e99", b"nan", b"99999999999", rng.bytes(2)]
        replacement = replacements[rng.integers(len(replacements))]
        content[offset : offset + rng.choice([len(replacement), rng.integers(3)])] = replacement
        try:
            cloud = read_cloud(bytes(content), name)
            assert cloud.xyz.shape == (len(cloud), 3)
            assert cloud.faces is None or 0 <= cloud.faces.min() <= cloud.faces.max() < len(cloud)
        except PointserveError:
            rejected_count += 1
    assert rejected_count


FIRST_REQUESTS_SCRIPT = """
import pathlib, pickle, sys
from numba.core import event
from pointserve.formats import preload_modules, read_cloud

preload_modules()
from pointserve.formats.writers import OUTPUT_FORMATS

files, result, card = pickle.loads(pathlib.Path(sys.argv[1]).read_bytes())
before = set(sys.modules)
with event.install_recorder("numba:compiler_lock") as compiles:
    for name, content in files.items():
        cloud = read_cloud(content, name)
        for output in OUTPUT_FORMATS.values() if name in ("little.ply", "new.laz") else ():
            output.write(result, card, lambda: cloud)
packages = {name.partition(".")[0] for name in before} | sys.stdlib_module_names
packages -= {"pointserve"}
print(len(compiles.buffer), sorted(name for name in set(sys.modules) - before if name.split(".")[0] not in packages))
"""


def test_no_import_or_compilation_after_preload(tmp_path):
    needs_extra = ("a.e57", "draco.glb", "draco-cloud.mcap")
    files = {name: encode(generate_points(60)) for name, encode in SAMPLES.items() if name not in needs_extra}
    (input_path := tmp_path / "input.pickle").write_bytes(pickle.dumps((files, make_result(range(60)), CARD)))
    process = subprocess.run(
        [sys.executable, "-c", FIRST_REQUESTS_SCRIPT, input_path], cwd=ROOT, capture_output=True, text=True
    )
    assert process.stdout == "0 []\n", process.stderr
