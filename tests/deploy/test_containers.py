import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from pointserve_gateway.registry import TASKS
from pointserve_gateway.settings import Settings
from tests.support.servers import ROOT, make_clean_environment

DOCKER_DIRECTORY = ROOT / "deploy/docker"
UNSHARE_COMMAND = ["unshare", "--map-root-user", "--net", "--mount"]


def require_programs(*programs):
    if not all(map(shutil.which, programs)):
        pytest.skip(f"needs {', '.join(programs)} on PATH")


def test_pods_run_with_manifest_arguments(has_triton, tmp_path):
    require_programs("kubectl", "redis-server", "unshare", "ip")
    if subprocess.run([*UNSHARE_COMMAND, "true"]).returncode:
        pytest.skip("needs permission to create a network namespace")
    manifests = subprocess.run(
        ["kubectl", "kustomize", ROOT / "deploy/overlays/cpu-only"], capture_output=True, text=True
    )
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    process = subprocess.run(
        [*UNSHARE_COMMAND, sys.executable, Path(__file__).with_name("run_pods.py")],
        input=manifests.stdout,
        env=make_clean_environment(PATH=path, PYTHONPATH=str(ROOT)),
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stderr
    assert json.loads(process.stdout) == {
        "served by triton": sorted(TASKS),
        "maps": ["town"],
        "maps in redis": "town",
        "redis without its password": "NOAUTH",
        "without a key": {"models": 401, "metrics": 200},
        "with one service down": {"all ready": False, "pod ready": True, "segments": True},
    }


def test_dockerfiles_pass_hadolint():
    files = sorted(DOCKER_DIRECTORY.glob("*.Dockerfile"))
    process = subprocess.run([Path(sys.executable).with_name("hadolint"), *files], capture_output=True, text=True)
    assert (len(files), process.stdout, process.returncode) == (2, "", 0)


def test_compose_requires_api_key_and_publishes_only_on_loopback():
    require_programs("docker-compose")
    command = ["docker-compose", "-f", DOCKER_DIRECTORY / "compose.yaml", "config", "--format=json"]
    assert (
        "choose a key" in subprocess.run(command, env=make_clean_environment(), capture_output=True, text=True).stderr
    )
    process = subprocess.run(
        command, env=make_clean_environment(POINTSERVE_API_KEY="k"), capture_output=True, check=True
    )
    services = json.loads(process.stdout)["services"].values()
    assert {port["host_ip"] for service in services for port in service.get("ports", ())} == {"127.0.0.1"}


def test_compose_routes_each_task_to_its_triton():
    require_programs("docker-compose")
    command = ["docker-compose", "-f", DOCKER_DIRECTORY / "compose.yaml", "config", "--format=json"]
    process = subprocess.run(
        command, env=make_clean_environment(POINTSERVE_API_KEY="k"), capture_output=True, check=True
    )
    services = json.loads(process.stdout)["services"]
    settings = Settings(triton=tuple(services["gateway"]["environment"]["POINTSERVE_TRITON"].split(",")))
    for task in TASKS:
        ((host, _),) = settings.get_triton_addresses(task)
        assert task in services[host]["command"][2].removeprefix("--tasks=").split(",")
