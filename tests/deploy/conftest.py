import json
import secrets
import shutil
import subprocess

import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa

from tests.support.servers import Process, find_free_port, wait_until


class Cluster:
    """A real API server. It has no kubelet, so pods never run."""

    def __init__(self, directory, port):
        self.directory, self.port, self.token = directory, port, secrets.token_hex(16)
        self.ca_path = directory / "apiserver.crt"

    def run_kubectl(self, *arguments, token=None, check=True):
        connection_flags = [
            f"--server=https://127.0.0.1:{self.port}",
            f"--certificate-authority={self.ca_path}",
            f"--token={token or self.token}",
            f"--cache-dir={self.directory / 'cache'}",
            "--kubeconfig=/dev/null",
        ]
        command = ["kubectl", *connection_flags, "--warnings-as-errors", "--namespace=pointserve", *map(str, arguments)]
        process = subprocess.run(command, capture_output=True, text=True)
        assert process.returncode == 0 or not check, process.stderr
        return process

    def get_object(self, name):
        return json.loads(self.run_kubectl("get", name, "--output=json").stdout)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    if not all(map(shutil.which, ("etcd", "kube-apiserver", "kubectl"))):
        pytest.skip("needs etcd, kube-apiserver and kubectl on PATH")
    directory = tmp_path_factory.mktemp("cluster")
    api_server, key = Cluster(directory, find_free_port()), rsa.generate_private_key(65537, 2048)
    pem_format = (
        serialization.Encoding.PEM,
        serialization.PrivateFormat.TraditionalOpenSSL,
        serialization.NoEncryption(),
    )
    (directory / "signing.key").write_bytes(key.private_bytes(*pem_format))
    (directory / "users.csv").write_text(f"{api_server.token},tester,tester,system:masters\n")
    client_url, peer_url = (f"http://127.0.0.1:{find_free_port()}" for _ in range(2))
    etcd_flags = {
        "data-dir": directory / "etcd",
        "listen-client-urls": client_url,
        "advertise-client-urls": client_url,
        "listen-peer-urls": peer_url,
        "initial-advertise-peer-urls": peer_url,
        "initial-cluster": f"default={peer_url}",
    }
    api_server_flags = {
        "etcd-servers": client_url,
        "bind-address": "127.0.0.1",
        "advertise-address": "127.0.0.1",
        "endpoint-reconciler-type": "none",
        "secure-port": api_server.port,
        "cert-dir": directory,
        "token-auth-file": directory / "users.csv",
        "authorization-mode": "RBAC",
        "service-account-issuer": "https://localhost",
        "service-account-key-file": directory / "signing.key",
        "service-account-signing-key-file": directory / "signing.key",
        "service-cluster-ip-range": "10.96.0.0/24",
    }

    def start_process(program, flags):
        return Process([program, *(f"--{name}={value}" for name, value in flags.items())])

    with start_process("etcd", etcd_flags), start_process("kube-apiserver", api_server_flags):
        wait_until(lambda: api_server.run_kubectl("get", "--raw=/readyz", check=False).returncode == 0)
        yield api_server
