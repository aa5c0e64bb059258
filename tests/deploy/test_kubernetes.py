import base64
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import yaml

from tests.support.servers import ROOT

MANIFESTS, OVERLAYS = ROOT / "deploy/k8s", ROOT / "deploy/overlays"


@pytest.fixture(scope="module")
def applied_manifests(cluster):
    cluster.run_kubectl("apply", "-f", MANIFESTS)


def run_bootstrap(cluster, directory):
    """Run the init container's command with its service account's token, and return the output."""
    pod = cluster.get_object("deployment/gateway")["spec"]["template"]["spec"]
    (init_container,) = pod["initContainers"]
    token = cluster.run_kubectl("create", "token", pod["serviceAccountName"]).stdout
    directory.mkdir()
    (directory / "token").write_text(token)
    (directory / "namespace").write_text("pointserve")
    shutil.copy(cluster.ca_path, directory / "ca.crt")
    arguments = [
        directory if argument == init_container["volumeMounts"][0]["mountPath"] else argument
        for argument in init_container["args"]
    ]
    environment = {"KUBERNETES_SERVICE_HOST": "127.0.0.1", "KUBERNETES_SERVICE_PORT": str(cluster.port)}
    command = [sys.executable, *init_container["command"][1:], *arguments]
    return subprocess.run(command, env=environment, check=True, capture_output=True, text=True).stdout


def test_upgrade_keeps_generated_secrets_and_replica_count(cluster, applied_manifests, tmp_path):
    with ThreadPoolExecutor() as replicas:
        outputs = list(replicas.map(lambda name: run_bootstrap(cluster, tmp_path / name), "abc"))
    assert sum("nothing" not in line for line in outputs) == 1
    secret = cluster.get_object("secret/pointserve")["data"]
    assert len({base64.b64decode(secret[key]) for key in ("api-key", "read-key", "redis-password")}) == 3

    shutil.copytree(ROOT / "deploy", tmp_path / "deploy")
    make = ["make", "-f", ROOT / "Makefile", "name-images", "REGISTRY=registry.example:5000/robots", "TAG=v2"]
    subprocess.run([*make, "PULL_SECRET=robots"], cwd=tmp_path, check=True, capture_output=True)
    cluster.run_kubectl("scale", "deployment/gateway", "--replicas=5")
    cluster.run_kubectl("apply", "-f", tmp_path / "deploy/k8s")
    assert "nothing" in run_bootstrap(cluster, tmp_path / "again")
    assert cluster.get_object("secret/pointserve")["data"] == secret
    assert cluster.get_object("deployment/gateway")["spec"]["replicas"] == 5
    images = cluster.run_kubectl("get", "deployments", "--output=jsonpath={..image}").stdout.split()
    assert {*images} == {f"registry.example:5000/robots/pointserve-{name}:v2" for name in ("gateway", "triton")}
    query = "--output=jsonpath={.items[*].spec.template.spec.imagePullSecrets[*].name}"
    assert cluster.run_kubectl("get", "deployments,statefulsets", query).stdout.split() == ["robots"] * 6


@pytest.mark.parametrize("directory", [MANIFESTS, OVERLAYS / "single-gpu", OVERLAYS / "cpu-only"])
def test_triton_thread_count_equals_cpu_request(cluster, directory):
    objects = yaml.safe_load_all(cluster.run_kubectl("kustomize", directory).stdout)
    pods = [manifest["spec"]["template"]["spec"] for manifest in objects if manifest["kind"] == "Deployment"]
    containers = [container for pod in pods for container in pod["containers"] if container["name"] == "triton"]
    assert len(containers) == 4
    for container in containers:
        assert {"name": "POINTSERVE_THREADS", "value": container["resources"]["requests"]["cpu"]} in container["env"]


@pytest.mark.parametrize("operation", ["get secret/pointserve-tls", "list secrets", "create secrets", "create pods"])
def test_bootstrap_role_denies_other_operations(cluster, applied_manifests, operation):
    token = cluster.run_kubectl("create", "token", "secret-bootstrap").stdout.strip()
    assert cluster.run_kubectl("auth", "can-i", *operation.split(), token=token, check=False).stdout.strip() == "no"


def test_namespace_rejects_unrestricted_pod(cluster, applied_manifests):
    assert (
        "PodSecurity"
        in cluster.run_kubectl("create", "deployment", "x", "--image=x", "--dry-run=server", check=False).stderr
    )


@pytest.mark.parametrize(
    ("overlay", "expected_text", "absent_text"),
    [
        ("own-models", "registry.example/robots/pointserve-triton:v1", "localhost/"),
        ("single-gpu", "maxReplicas: 1\n", 'requests:\n            cpu: "2"\n            memory: 8Gi'),
        ("cpu-only", "value: cpu", "nvidia.com"),
        ("native-backends", "value: triton-tensorrt", "value: cuda"),
        ("outside-access", "secretName: pointserve-tls", "h2c"),
    ],
)
def test_overlay_applies(cluster, overlay, expected_text, absent_text):
    cluster.run_kubectl("apply", "-k", OVERLAYS / overlay)
    rendered = cluster.run_kubectl("kustomize", OVERLAYS / overlay).stdout
    assert expected_text in rendered
    assert absent_text not in rendered


def test_survey_job_applies(cluster, applied_manifests):
    assert "job" not in cluster.run_kubectl("get", "jobs", "--output=name").stdout
    cluster.run_kubectl("apply", "-f", ROOT / "deploy/jobs/survey.yaml")
    job = cluster.get_object("job/survey")["spec"]
    (container,) = job["template"]["spec"]["containers"]
    assert job["completionMode"] == "Indexed"
    assert f"--shard=$(JOB_COMPLETION_INDEX)/{job['completions']}" in container["args"]


def test_kustomization_lists_every_manifest():
    resources = yaml.safe_load((MANIFESTS / "Kustomization").read_text())["resources"]
    assert resources == sorted(path.name for path in MANIFESTS.glob("*.yaml"))


@pytest.mark.parametrize(
    ("directory", "gpu_count"), [(MANIFESTS, 4), (OVERLAYS / "single-gpu", 1), (OVERLAYS / "cpu-only", 0)]
)
def test_minimum_gpu_count_matches_docs(cluster, directory, gpu_count):
    objects = list(yaml.safe_load_all(cluster.run_kubectl("kustomize", directory).stdout))
    min_replicas = {
        manifest["metadata"]["name"]: manifest["spec"]["minReplicas"]
        for manifest in objects
        if "Autoscaler" in manifest["kind"]
    }
    pods = {
        manifest["metadata"]["name"]: manifest["spec"]["template"]
        for manifest in objects
        if manifest["kind"] == "Deployment"
    }
    limits = {name: pod["spec"]["containers"][0]["resources"]["limits"] for name, pod in pods.items()}
    assert sum(min_replicas[name] * limits[name].get("nvidia.com/gpu", 0) for name in pods) == gpu_count
