"""The manifests' memory limits and grace periods cover what the code allocates, admits and waits for."""

import inspect
import json
import re
import subprocess
import sys
from typing import NamedTuple

import pytest
import yaml

from pointserve.models.repository import ModelRepository
from pointserve.models.triton_files import DEFAULT_INSTANCE_COUNT
from pointserve.task import Task
from pointserve_gateway.backends.triton.server import exec_triton
from pointserve_gateway.registry import TASKS
from pointserve_gateway.settings import Settings
from tests.support.servers import ROOT


class MemoryRecord(NamedTuple):
    peak_bytes: float  # these two are from measure_memory.py
    bytes_per_point: float
    # The process's peak for the same code, on the worst input found: 2 million points of noise. That is too slow to
    # repeat here, so it is scaled by how much the other two have grown.
    worst_case_bytes_per_point: int


RECORDED_MEMORY = {
    "2dpass-starter": MemoryRecord(18.7e6, 29.1, 950),
    # Its blocks are bounded, so the worst case is the largest block's memory spread over the largest cloud's points.
    "aerial-starter": MemoryRecord(15.4e6, 88.2, 250),
    "pct-indoor": MemoryRecord(26.2e6, 21.8, 200),
    "hais-starter": MemoryRecord(24.9e6, 497, 800),
    "pct-classify": MemoryRecord(13.1e6, 18.4, 100),
    "pct-parts": MemoryRecord(25.2e6, 34.7, 100),
    "voloc-starter": MemoryRecord(140e6, 75.1, 200),
}
MEMORY_TOLERANCE = 0.15
PARTSLIP_BYTES_PER_POINT = 50  # it is in the image but not bundled, so it is not measured
DNS_CACHE_S = 30
BODY_COPY_COUNT = 3  # allowed for each body in a gateway, which receives, decodes and forwards it

MODELS = ModelRepository().models
MANIFESTS = [item for path in ROOT.glob("deploy/k8s/*.yaml") for item in yaml.safe_load_all(path.read_text())]
DEPLOYMENTS = sorted(manifest["metadata"]["name"] for manifest in MANIFESTS if manifest["kind"] == "Deployment")
TRITON_DEPLOYMENTS = [name for name in DEPLOYMENTS if name.startswith("triton-")]


def get_spec(resource_type, name):
    return next(
        item["spec"] for item in MANIFESTS if item["kind"] == resource_type and item["metadata"]["name"] == name
    )


def get_pod(deployment):
    return get_spec("Deployment", deployment)["template"]["spec"]


def get_flag(deployment, name, default=None):
    arguments = get_pod(deployment)["containers"][0]["args"]
    return dict(argument.partition("=")[::2] for argument in arguments).get(f"--{name}", default)


def parse_byte_count(quantity):
    return int(quantity[:-2]) << {"Mi": 20, "Gi": 30}[quantity[-2:]]


def get_burst_bytes(deployment):
    """Return the memory limit minus the request, which covers the idle process."""
    resources = get_pod(deployment)["containers"][0]["resources"]
    return parse_byte_count(resources["limits"]["memory"]) - parse_byte_count(resources["requests"]["memory"])


def count_queues(task_names):
    """Count the admission queues, each of which admits one largest cloud. Slow requests have their own."""
    return sum(1 if TASKS[name].uses_slow_queue is Task.uses_slow_queue else 2 for name in task_names)


MAX_POINTS = int(get_flag("gateway", "max-points", Settings.max_points))
MAX_BYTES = int(get_flag("gateway", "max-bytes", Settings.max_bytes))
MAX_GATEWAY_COUNT = get_spec("HorizontalPodAutoscaler", "gateway")["maxReplicas"]


@pytest.fixture(scope="module")
def measured_memory():
    """Measured in a new process, where no other test's threads allocate."""
    command = [sys.executable, "-m", "tests.deploy.measure_memory"]
    return json.loads(subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, check=True).stdout)


def compute_running_bytes(model, measurement, instance_count):
    """Return the memory of the largest clouds that one Triton can be running on `model` at once."""
    record = RECORDED_MEMORY[model.name]
    growth = max(measurement[name] / getattr(record, name) for name in ("peak_bytes", "bytes_per_point"))
    # A gateway starts large requests while their `WorkEstimate.memory` totals at most --max-points, and always one.
    requests_per_gateway = max(1, int(1 / measurement["estimate_per_point"]))
    request_count = min(instance_count * model.card.batch, MAX_GATEWAY_COUNT * requests_per_gateway)
    return request_count * MAX_POINTS * record.worst_case_bytes_per_point * growth


@pytest.mark.parametrize("name", MODELS)
def test_pipeline_memory_matches_record(measured_memory, name):
    """After an intended change, update all three recorded values, and the limits in docs/deployment.md if needed."""
    measurement, record = measured_memory[name], RECORDED_MEMORY[name]
    assert measurement["peak_bytes"] == pytest.approx(record.peak_bytes, rel=MEMORY_TOLERANCE)
    assert measurement["bytes_per_point"] == pytest.approx(record.bytes_per_point, rel=MEMORY_TOLERANCE)


@pytest.mark.parametrize("deployment", TRITON_DEPLOYMENTS)
def test_triton_memory_limit_covers_largest_cloud_from_every_gateway(measured_memory, deployment):
    task_names = get_flag(deployment, "tasks").split(",")
    instance_count = int(get_flag(deployment, "instances", DEFAULT_INSTANCE_COUNT))
    running_bytes = [
        compute_running_bytes(model, measured_memory[name], instance_count)
        for name, model in MODELS.items()
        if model.card.task in task_names
    ]
    if "parts" in task_names:
        running_bytes.append(instance_count * MAX_POINTS * PARTSLIP_BYTES_PER_POINT)
    volumes = {volume["name"]: volume for volume in get_pod(deployment)["volumes"]}
    shared_bytes = parse_byte_count(volumes["shared-memory"]["emptyDir"]["sizeLimit"])
    queued_bytes = MAX_GATEWAY_COUNT * count_queues(task_names) * MAX_BYTES
    assert shared_bytes >= 2 * MAX_BYTES * instance_count * len(running_bytes)
    assert get_burst_bytes(deployment) >= shared_bytes + queued_bytes + sum(running_bytes)


def test_gateway_memory_limit_covers_buffers_and_largest_cloud_of_every_queue():
    buffered_bytes, queue_count = 2 * MAX_BYTES, count_queues(TASKS) + 1  # `Gateway.decode_admission` is the other
    assert get_burst_bytes("gateway") >= BODY_COPY_COUNT * (buffered_bytes + queue_count * MAX_BYTES)


@pytest.mark.parametrize("deployment", DEPLOYMENTS)
def test_termination_waits_for_dns_cache_and_drain(deployment):
    pod = get_pod(deployment)
    sleep_s = pod["containers"][0]["lifecycle"]["preStop"]["sleep"]["seconds"]
    assert sleep_s + get_spec("Deployment", deployment).get("minReadySeconds", 0) > DNS_CACHE_S
    if deployment in TRITON_DEPLOYMENTS:
        drain_timeout_s = int(re.search(r"--exit-timeout-secs=(\d+)", inspect.getsource(exec_triton))[1])
    else:
        drain_timeout_s = float(get_flag(deployment, "drain-timeout", Settings.drain_timeout))
    assert pod["terminationGracePeriodSeconds"] > sleep_s + drain_timeout_s


def test_build_with_uncommitted_changes_gets_unique_tag(tmp_path):
    def run_command(*command):
        return subprocess.run(command, cwd=tmp_path, check=True, capture_output=True, text=True).stdout

    def list_tags():
        steps = run_command("make", "-n", "-f", ROOT / "Makefile", "images", "MAKE=echo").split()
        return {step.rpartition(":")[2] for step in steps if step.startswith("localhost/pointserve-")}

    run_command("git", "init")
    run_command(
        "git", "-c", "user.name=test", "-c", "user.email=test@localhost", "commit", "--allow-empty", "-m", "Test"
    )
    (tmp_path / "deploy/k8s").mkdir(parents=True)
    (tmp_path / "deploy/k8s/30-gateway.yaml").write_text("named by the last build")
    assert list_tags() == {commit := run_command("git", "rev-parse", "--short", "HEAD").strip()}
    (tmp_path / "card.json").write_text("{}")
    (modified_tag,) = list_tags()
    assert modified_tag.startswith(f"{commit}-")
