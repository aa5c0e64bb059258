"""Runs every container's command, arguments and environment exactly as in the manifests, then its probes.

Start it in new network and mount namespaces, where 0.0.0.0 is only loopback and /etc/hosts can be replaced.
The Tritons would share a port there, so each listens on its own loopback address.
"""

import json
import re
import socket
import subprocess
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

import httpx
import numpy as np
import yaml

from pointserve import Client
from pointserve_segmentation.synthetic import generate_street_scan
from tests.support.servers import Process, wait_until


def get_environment(container):
    """Return the container's variables, with each secret's key as its value."""
    values = {item["name"]: item.get("value") or item["valueFrom"]["secretKeyRef"]["key"] for item in container["env"]}
    return {name: re.sub(r"\$\((\w+)\)", lambda match: values[match[1]], value) for name, value in values.items()}


def add_host_flag(name, command):
    return [*command, f"--host={addresses[name]}"] if name.startswith("triton") else command


def run_probe(name, probe_name):
    container = containers[name]
    probe, ports = container.get(probe_name), {port["name"]: port["containerPort"] for port in container["ports"]}
    if probe is None:
        return True
    with suppress(OSError, httpx.HTTPError):
        if "exec" in probe:
            command = [
                "env",
                *map("=".join, get_environment(container).items()),
                *add_host_flag(name, probe["exec"]["command"]),
            ]
            return subprocess.run(command).returncode == 0
        if "tcpSocket" in probe:
            return not socket.create_connection((name, ports[probe["tcpSocket"]["port"]])).close()
        return httpx.get(f"http://{name}:{ports[probe['httpGet']['port']]}{probe['httpGet']['path']}").is_success
    return False


def run_redis_command(*command):
    return subprocess.run(["redis-cli", *command], capture_output=True, text=True).stdout.split()[0]


def is_every_task_ready():
    return httpx.get("http://gateway:8080/readyz").is_success


def check_pods(pods):
    scan = generate_street_scan(0.1)
    with Client("gateway-grpc:50051", "api-key") as writer, Client("gateway-grpc:50051", "read-key") as client:
        writer.put_submap("town", "first", scan, np.eye(4))
        observations = {
            "served by triton": sorted({model["task"] for model in client.models() if model["backend"] == "triton"}),
            "maps": [item["name"] for item in client.maps()],
            "maps in redis": run_redis_command("-a", "redis-password", "hkeys", "pointserve:maps"),
            "redis without its password": run_redis_command("ping"),
            "without a key": {
                "models": httpx.get("http://gateway:8080/v1/models").status_code,
                "metrics": httpx.get("http://gateway:9090/metrics").status_code,
            },
        }
        pods["triton-instance"].kill()
        wait_until(lambda: not is_every_task_ready())
        observations["with one service down"] = {
            "all ready": is_every_task_ready(),
            "pod ready": run_probe("gateway", "readinessProbe"),
            "segments": len(client.segment(scan).labels) == len(scan),
        }
        return observations


assert not Path("/proc/net/route").read_text().splitlines()[1:], "this is not an empty network namespace"
objects = list(yaml.safe_load_all(sys.stdin))
service_names = [item["metadata"]["name"] for item in objects if item["kind"] == "Service"]
addresses = {name: f"127.0.0.{2 + i if name.startswith('triton') else 1}" for i, name in enumerate(service_names)}
Path("hosts").write_text("127.0.0.1 localhost\n" + "".join(f"{addresses[name]} {name}\n" for name in service_names))
setup = "mount --bind hosts /etc/hosts && ip link set lo up && mount -t tmpfs image /srv && mkdir /srv/models"
subprocess.run(setup, shell=True, check=True)

workloads = [item for item in objects if item["kind"] in ("Deployment", "StatefulSet")]
containers = {item["metadata"]["name"]: item["spec"]["template"]["spec"]["containers"][0] for item in workloads}
with ExitStack() as exit_stack:
    pods = {
        name: exit_stack.enter_context(
            Process(add_host_flag(name, [*item["command"], *item["args"]]), get_environment(item))
        )
        for name, item in containers.items()
    }
    try:
        for name in containers:
            for probe_name in ("startupProbe", "livenessProbe", "readinessProbe"):
                wait_until(lambda: pods[name].process.poll() is not None or run_probe(name, probe_name), 240)  # noqa: B023
                assert pods[name].process.poll() is None, f"{name} stopped"
        wait_until(is_every_task_ready)
        print(json.dumps(check_pods(pods)))
    finally:
        print(*(pod.log for pod in pods.values()), file=sys.stderr)
        for region in Path("/dev/shm").glob("pointserve_*"):
            if any(region.name.startswith(f"pointserve_{pod.process.pid}_") for pod in pods.values()):
                region.unlink()
