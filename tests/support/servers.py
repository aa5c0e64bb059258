"""Real servers in their own processes, on loopback."""

import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from urllib.error import HTTPError
from urllib.request import ProxyHandler, Request, build_opener

import httpx
import psutil
from prometheus_client.parser import text_string_to_metric_families

from pointserve import Client
from tests.support.fork_server import ForkServer
from tests.support.preloading import preload_serving, preload_training

ROOT = Path(__file__).parents[2]
CLI_COMMAND = [sys.executable, "-m", "pointserve_cli"]
ISOLATION_COMMAND = "unshare", "--map-root-user", "--pid", "--kill-child", "--mount-proc"
ISOLATION_COMMAND += "sh", "-c", 'mount -t tmpfs tmpfs /dev/shm && exec "$@"', "sh"
SEGMENT_ONLY_ENVIRONMENT = {"POINTSERVE_TASKS": "segment"}  # starts faster; --tasks overrides it
SERVING_FORK_SERVER, TRAINING_FORK_SERVER = ForkServer(preload_serving), ForkServer(preload_training)


def make_clean_environment(**variables):
    return {name: value for name, value in os.environ.items() if not name.startswith("POINTSERVE_")} | variables


def select_fork_server(cli_arguments):
    """Only the commands that need torch get it, so that the others have the memory and modules of a real process."""
    needs_torch = cli_arguments[:1] == ["train"] or cli_arguments[:2] in (["models", "import"], ["models", "pull"])
    return TRAINING_FORK_SERVER if needs_torch else SERVING_FORK_SERVER


def run_forked(fork_server, arguments, cwd=None):
    """Like `subprocess.run` on `python ARGUMENTS`, with text output captured."""
    with tempfile.TemporaryFile("a+") as stdout, tempfile.TemporaryFile("a+") as stderr:
        process = fork_server.start_process(arguments, make_clean_environment(), stdout, stderr, cwd)
        try:
            process.wait()
        finally:
            process.kill()
        stdout.seek(0)
        stderr.seek(0)
        return subprocess.CompletedProcess(arguments, process.returncode, stdout.read(), stderr.read())


def run_pointserve_cli(*arguments, ok=True, cwd=None, **options):
    """Run a command in a forked process or, given `options` for `subprocess.run`, in a new interpreter."""
    command = [*CLI_COMMAND, *map(str, arguments)]
    if options:
        options.setdefault("env", make_clean_environment())
        process = subprocess.run(command, capture_output=True, text=True, cwd=cwd, **options)
    else:
        process = run_forked(select_fork_server(command[len(CLI_COMMAND) :]), command[1:], cwd)
    assert (process.returncode == 0) == ok, process.stdout + process.stderr
    assert "Traceback" not in process.stderr, process.stderr
    return process


def find_free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_until(condition, timeout_s=60):
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline, "timed out waiting for the condition"
        time.sleep(0.02)
    return value


class Process:
    def __init__(self, command, env=None):
        """A `CLI_COMMAND` is forked, unless `env` has a variable that a library or the interpreter may read."""
        command = list(map(str, command))
        has_foreign_variable = any(not name.startswith("POINTSERVE_") for name in env or ())
        self._directory = tempfile.TemporaryDirectory()
        self._log = Path(self._directory.name, "log")
        environment = make_clean_environment(POINTSERVE_DATA=self._directory.name) | (env or {})
        with self._log.open("wb") as log:
            if command[: len(CLI_COMMAND)] == CLI_COMMAND and not has_foreign_variable:
                fork_server = select_fork_server(command[len(CLI_COMMAND) :])
                self.process = fork_server.start_process(command[1:], environment, log, log)
            else:
                self.process = subprocess.Popen(command, stdout=log, stderr=log, env=environment)

    @property
    def log(self):
        return self._log.read_text()

    def wait_for_line(self, text):
        try:
            wait_until(lambda: text in self.log or self.process.poll() is not None, 180)
            assert text in self.log, self.log
        except BaseException:
            self.kill()
            raise
        return next(line for line in self.log.splitlines() if text in line)

    def list_children(self):
        with suppress(psutil.NoSuchProcess):  # a forked process is reaped before `poll` reports its exit
            return psutil.Process(self.process.pid).children(recursive=True) if self.process.poll() is None else []
        return []

    def kill(self):
        children = self.list_children()
        self.process.kill()
        for child in children:
            with suppress(psutil.NoSuchProcess):
                child.kill()
        self.process.wait()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()
        self._directory.cleanup()


class Server(Process):
    """`pointserve serve`, on ephemeral ports unless `flags` set others."""

    def __init__(self, *flags, env=None, command=(*CLI_COMMAND, "serve", "--port", 0, "--grpc-port", 0)):
        super().__init__([*command, *flags], SEGMENT_ONLY_ENVIRONMENT | (env or {}))
        log_record = json.loads(self.wait_for_line('"listening"'))
        self.url, self.address = log_record["rest"], log_record["grpc"]
        self.port = int(self.url.rpartition(":")[2])
        self.http = httpx.Client(base_url=self.url, timeout=120, trust_env=False)

    def create_client(self, *arguments, **options):
        return Client(self.address, *arguments, **options)

    def post(self, points, headers=None, **query):
        return self.http.post("/v1/segment", content=points.tobytes(), params={"columns": 4, **query}, headers=headers)

    def post_with_urllib(self, byte_count, query="", key=""):
        """Return the HTTP status. urllib sends Connection: close, and reads nothing until it has sent the body."""
        request = Request(f"{self.url}/v1/segment?{query}", bytes(byte_count), {"Authorization": f"Bearer {key}"})
        try:
            return build_opener(ProxyHandler({})).open(request, timeout=60).status
        except HTTPError as response:
            with response:
                return json.load(response)["status"]

    def is_ready(self):
        return self.http.get("/readyz").status_code == 200

    def get_metric(self, name, **labels):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = (sample for family in families for sample in family.samples if sample.name == name)
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())

    def get_points_in_flight(self):
        return self.get_metric("pointserve_points_in_flight")


class Triton(Process):
    def __init__(self, *flags, port=None, env=None, command=(*CLI_COMMAND, "triton"), is_isolated=False):
        """Optionally run it in its own PID namespace and with its own /dev/shm, as in a container."""
        command = *ISOLATION_COMMAND * is_isolated, *command
        self.port = port or find_free_port()
        self.address = f"127.0.0.1:{self.port}"
        super().__init__([*command, *flags, "--grpc-port", self.port], SEGMENT_ONLY_ENVIRONMENT | (env or {}))
        self.wait_for_line("Started GRPCInferenceService")
        self._initial_children = self.list_children()  # they may outlive Triton itself

    def list_stub_processes(self):
        return [child for child in self.list_children() if "stub" in child.cmdline()[0]]

    def kill(self):
        super().kill()
        for stub in getattr(self, "_initial_children", ()):
            with suppress(psutil.NoSuchProcess):
                stub.kill()
        for region in Path("/dev/shm").glob(f"pointserve_{self.process.pid}_*"):
            region.unlink()
