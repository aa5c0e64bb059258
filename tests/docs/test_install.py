"""The package as users get it: installed into clean environments, and run outside the checkout."""

import json
import re
import shutil
import subprocess
import sys
import tomllib
from importlib.metadata import version as get_version
from pathlib import Path

import numpy as np
import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.support.servers import ROOT, make_clean_environment

pytestmark = pytest.mark.timeout(600)

UV = Path(sys.executable).with_name("uv")
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())


def run_command(*command, cwd=None, expect_success=True, **variables):
    process = subprocess.run(
        command, cwd=cwd, env=make_clean_environment(PYTHONPATH="", **variables), capture_output=True, text=True
    )
    assert (process.returncode == 0) == expect_success, process.stdout + process.stderr
    return process


def install_packages(directory, *arguments):
    """Install without the lock file or the checkout's uv settings."""
    run_command(UV, "pip", "install", "--no-config", "--python", directory, *arguments, cwd=directory)


def create_environment(directory, version=sys.executable):
    run_command(UV, "venv", "--no-project", "--python", version, directory, cwd=directory.parent, PYENV_VERSION=version)
    return directory


def copy_kernel_cache(environment):
    """Copy the checkout's compiled kernels, unless `environment` has another compiler, which must then compile them.

    numba validates each entry against the hash of its installed source file.
    """
    (site_packages,) = environment.glob("lib/*/site-packages")
    names = "numba", "llvmlite", "numpy", "scipy"
    if all((site_packages / f"{name}-{get_version(name)}.dist-info").exists() for name in names):
        for package in map(ROOT.joinpath, PROJECT["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]):
            for path in package.rglob("__pycache__/*.nb[ci]"):
                destination = site_packages / path.relative_to(package.parent)
                if destination.parents[1].is_dir():
                    destination.parent.mkdir(exist_ok=True)
                    shutil.copy(path, destination)


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    directory = tmp_path_factory.mktemp("dist")
    run_command(UV, "build", "--out-dir", directory, ROOT)  # builds the wheel from the sdist
    return next(directory.glob("*.whl"))


@pytest.fixture(scope="module")
def plain_environment(wheel, tmp_path_factory):
    """The wheel with no extras, with the latest release of each dependency."""
    directory = create_environment(tmp_path_factory.mktemp("plain") / "venv")
    install_packages(directory, wheel)
    copy_kernel_cache(directory)
    yield directory
    shutil.rmtree(directory)


def test_plain_install_runs_every_task_without_torch(plain_environment, pulled_models, segment, tmp_path):
    def run_pointserve(*arguments):
        program = plain_environment / "bin/pointserve"
        process = run_command(
            program, *arguments, cwd=tmp_path, POINTSERVE_DATA=str(tmp_path), PYTHONPROFILEIMPORTTIME="1"
        )
        assert "numpy" in process.stderr and not re.search(r"\| +torch\b", process.stderr)
        return process.stdout

    assert not list(plain_environment.glob("lib/*/site-packages/torch*"))
    assert list(plain_environment.glob("lib/*/site-packages/tokenizers-[1-9]*"))  # the lock has 0.23
    run_pointserve("samples", ".")
    run_pointserve("segment", "scan.bin", "-o", "labels.npy")
    expected_labels = segment(np.fromfile(tmp_path / "scan.bin", "<f4").reshape(-1, 4)).labels
    assert np.mean(np.load(tmp_path / "labels.npy") == expected_labels) > 0.998
    assert re.search(r"\d +chair .* score", run_pointserve("instances", "room.ply"))
    assert json.loads(run_pointserve("classify", "chair.ply", "--json"))["top"][0]["class"] == "chair"
    assert json.loads(run_pointserve("parts", "chair.ply", "--json"))["category"] == "Chair"
    prompt_output = run_pointserve(
        "parts", "chair.ply", "--prompt", "seat,leg", "--up", "z", "--models", pulled_models, "--json"
    )
    assert [part["found"] for part in json.loads(prompt_output)["parts"]] == [True, True]
    run_pointserve("map", "build", "town", "drive")
    assert run_pointserve("locate", "town", "scan.bin").startswith("scan.bin: located")


def test_both_tokenizers_versions_give_equal_ids(plain_environment, pulled_models):
    script = (
        "import pathlib, sys; from pointserve_partseg.partslip.detector.tokenizer import create_encoder;"
        "encode = create_encoder(pathlib.Path(sys.argv[1]).read_text()); print(*map(encode, sys.argv[2:]))"
    )
    arguments = (
        "-c",
        script,
        pulled_models / "partslip/1/tokenizer.json",
        "wheel",
        "Chair's back-rest 2",
        "盖子",
        "<|endoftext|>",
    )
    locked_ids = run_command(sys.executable, *arguments).stdout
    assert locked_ids.startswith("[6744] ") and "49407" not in locked_ids
    assert run_command(plain_environment / "bin/python", *arguments, cwd=plain_environment).stdout == locked_ids


def test_training_names_the_missing_extra(plain_environment, tmp_path):
    command = plain_environment / "bin/pointserve", "train", "2dpass", ".", "--name", "a", "--models", "m"
    assert "pip install '.[train]'" in run_command(*command, cwd=tmp_path, expect_success=False).stderr


def test_git_url_installs(plain_environment, tmp_path):
    clone = tmp_path / "clone"
    for name in run_command(
        "git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT
    ).stdout.split("\0"):
        if (ROOT / name).is_file():
            (clone / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, clone / name)
    for step in (
        ["init"],
        ["add", "."],
        ["-c", "user.name=test", "-c", "user.email=test@localhost", "commit", "-m", "Test"],
    ):
        run_command("git", *step, cwd=clone)
    pip = sys.executable, "-m", "pip", "--python", plain_environment / "bin/python"
    run_command(*pip, "install", "--no-compile", "--force-reinstall", "--no-deps", f"git+{clone.as_uri()}")
    assert "2dpass-starter" in run_command(plain_environment / "bin/pointserve", "models", "list", cwd=tmp_path).stdout


def test_pip_reports_supported_python_versions(wheel, tmp_path):
    pip = sys.executable, "-m", "pip", "download", "--no-deps", "--python-version", "3.15", "--dest", tmp_path
    assert (
        "requires a different Python: 3.15.0 not in '<3.15,>=3.12'"
        in run_command(*pip, wheel, expect_success=False).stderr
    )


def test_lock_pins_every_dependency_without_urls():
    lines = [line for line in (ROOT / "constraints.txt").read_text().splitlines() if not line.startswith("#")]
    assert all(re.fullmatch(r"[\w.-]+==[\w.]+( ; [^/@]+)?", line) for line in lines)
    versions = {pin.name: next(iter(pin.specifier)).version for pin in map(Requirement, lines)}
    project = PROJECT["project"]
    groups = project["dependencies"], *project["optional-dependencies"].values(), *PROJECT["dependency-groups"].values()
    for requirement in (Requirement(text) for group in groups for text in group):
        if requirement.name != project["name"]:
            assert versions[canonicalize_name(requirement.name)] in requirement.specifier


CLIENT_SCRIPT = """
import asyncio, sys, numpy
from pointserve import AsyncClient, Client

scan = numpy.load("scan.npy")
with Client(sys.argv[1]) as client:
    results = [client.segment(scan), *client.stream([scan, scan])]
with Client(sys.argv[1], compact=True) as client:
    assert len(client.segment(scan).labels) == len(scan)

async def main():
    async with AsyncClient(sys.argv[1]) as client:
        return [result async for result in client.stream([scan])]

numpy.save("labels.npy", [result.labels for result in results + asyncio.run(main())])
"""


def test_client_works_with_old_python_and_dependencies(server, segment, scan, tmp_path):
    """ROS 2 Humble has Python 3.10."""
    venv = create_environment(tmp_path / "venv", "3.10")
    install_packages(venv, "protobuf==3.19.6", "numpy==1.21.5", "grpcio==1.51.3", ROOT / "deploy/client")
    np.save(tmp_path / "scan.npy", scan)
    run_command(venv / "bin/python", "-c", CLIENT_SCRIPT, server.address, cwd=tmp_path)
    assert np.array_equal(np.load(tmp_path / "labels.npy"), [segment(scan).labels] * 4)
