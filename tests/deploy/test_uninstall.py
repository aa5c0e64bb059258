"""`kubectl delete -f deploy/k8s`, with the controllers that delete a namespace's content and orphaned objects."""

import json
import shutil

import pytest

from tests.support.servers import ROOT, Process, wait_until

MANIFESTS = ROOT / "deploy/k8s"
POLICY = MANIFESTS / "01-keep-namespace.yaml"
CLAIM = "persistentvolumeclaim/data-redis-0"


@pytest.fixture
def controller_manager(cluster, tmp_path):
    if not shutil.which("kube-controller-manager"):
        pytest.skip("needs kube-controller-manager on PATH")
    server = {"server": f"https://127.0.0.1:{cluster.port}", "certificate-authority": str(cluster.ca_path)}
    kubeconfig = {
        "clusters": [{"name": "test", "cluster": server}],
        "users": [{"name": "test", "user": {"token": cluster.token}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "current-context": "test",
    }
    (tmp_path / "kubeconfig").write_text(json.dumps(kubeconfig))
    flags = [f"--kubeconfig={tmp_path / 'kubeconfig'}", "--secure-port=0", "--leader-elect=false"]
    controllers = "--controllers=namespace,garbagecollector,statefulset,serviceaccount,pvc-protection"
    with Process(["kube-controller-manager", *flags, controllers]):
        yield


def test_delete_keeps_the_volume_claim_and_apply_reuses_it(cluster, controller_manager):
    def has_object(name):
        return bool(cluster.run_kubectl("get", name, "--ignore-not-found").stdout)

    def is_namespace_protected():
        return (
            "holds the maps" in cluster.run_kubectl("delete", "ns/pointserve", "--dry-run=server", check=False).stderr
        )

    # Upgrade an installation of release 0.3.0, which had no policy.
    cluster.run_kubectl("apply", *(f"--filename={path}" for path in sorted(MANIFESTS.glob("*.yaml")) if path != POLICY))
    wait_until(lambda: has_object("pod/redis-0"))
    claim_uid = cluster.get_object(CLAIM)["metadata"]["uid"]
    cluster.run_kubectl("apply", "-f", MANIFESTS)
    wait_until(is_namespace_protected)

    for _ in range(2):
        assert "holds the maps" in cluster.run_kubectl("delete", "-f", MANIFESTS, check=False).stderr
        wait_until(lambda: not has_object("pod/redis-0"))
        assert not has_object("deployments,statefulsets,services,secrets")
        assert cluster.get_object("ns/pointserve")["status"]["phase"] == "Active"

    cluster.run_kubectl("apply", "-f", MANIFESTS)
    wait_until(lambda: has_object("pod/redis-0"))
    metadata = cluster.get_object(CLAIM)["metadata"]
    assert (metadata["uid"], metadata.get("deletionTimestamp")) == (claim_uid, None)
    assert (
        cluster.get_object("pod/redis-0")["spec"]["volumes"][0]["persistentVolumeClaim"]["claimName"]
        == metadata["name"]
    )
    assert is_namespace_protected()

    # The documented way to delete the maps too.
    cluster.run_kubectl("delete", "-f", MANIFESTS, check=False)
    cluster.run_kubectl("patch", "-f", POLICY, "--type=merge", "--patch", '{"metadata":{"finalizers":null}}')
    wait_until(lambda: not is_namespace_protected())
    cluster.run_kubectl("delete", "ns/pointserve", "--wait=false")
    assert cluster.get_object("ns/pointserve")["status"]["phase"] == "Terminating"
