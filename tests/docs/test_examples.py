"""Runs the examples of the README and the docs as written, on the files from `pointserve samples`.

Only the ports differ: each server takes free ones. A shell command either runs or is listed in `NOT_RUN`.
"""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from contextlib import ExitStack, chdir
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import parse_qsl

import numpy as np
import pytest
from PIL import Image
from typer.main import get_command

from pointserve.formats import read_file
from pointserve.formats.writers.ply import encode_ply
from pointserve.models.repository import ModelRepository
from pointserve.schemas import parse_options
from pointserve_cli.main import app
from pointserve_gateway.registry import TASKS
from pointserve_segmentation.synthetic import generate_street_scan
from tests.support.servers import ROOT, Server, make_clean_environment

README = ROOT / "README.md"
PAGES = [README, *sorted(ROOT.glob("docs/*.md"))]
# Only these may run. Any other, such as kubectl, could act outside the test's directory and servers.
RUNNABLE_COMMAND = re.compile(r"pointserve (?!triton|train|models pull)|curl .*\blocalhost:8080/")

# The commands that cannot run here, under the reason and the tests that cover them.
NOT_RUN = {
    "changes the checkout's environment; test_make_serve, test_install.py and .ci/run cover it": [
        ". .venv/bin/activate",
        "make serve",
        "make test",
        "pip install '.[train]'",
        "pip install '.[train,e57]'",
    ],
    "needs ROS 2; tests/examples installs the package and runs its streams": [
        "pip install ./deploy/client",
        "colcon build --base-paths examples/ros2 && . install/setup.sh",
        "ros2 run pointserve_ros node --ros-args -r points:=/ouster/points -p server:=HOST:50051 -p map:=town",
    ],
    "builds in the checkout; tests/examples builds and runs the C++ client": [
        "apt install g++ make cmake pkg-config libgrpc++-dev libprotobuf-dev protobuf-compiler-grpc",
        "cmake -S examples/cpp -B build && cmake --build build",
        "build/stream_client HOST:50051 drive/*.bin",
    ],
    "needs a GPU": ["make install-gpu"],
    "needs a Docker daemon; tests/deploy checks the Dockerfiles and compose.yaml": [
        "make images REGISTRY=registry.example/robots",
        "make images REGISTRY=registry.example/robots && kubectl apply -f deploy/k8s",
        "POINTSERVE_API_KEY=choose-one docker compose -f deploy/docker/compose.yaml up --build",
        "POINTSERVE_API_KEY=choose-one POINTSERVE_TRITON= docker compose -f deploy/docker/compose.yaml up --build"
        " --no-deps gateway redis",
    ],
    "needs a cluster; tests/deploy applies and deletes the manifests on an API server": [
        "kubectl apply -f deploy/k8s",
        "kubectl -n pointserve get secret pointserve -o jsonpath='{.data.api-key}' | base64 -d",
        "kubectl -n pointserve port-forward service/gateway 8080 50051",
        "kubectl -n pointserve create secret docker-registry pointserve-registry"
        " --docker-server=… --docker-username=… --docker-password=…",
        "kubectl delete -f deploy/k8s",
        'kubectl patch -f deploy/k8s/01-keep-namespace.yaml --type=merge --patch \'{"metadata":{"finalizers":null}}\'',
        "kubectl delete namespace pointserve",
        "kubectl -n pointserve create secret generic survey-s3 --from-env-file=s3.env",
        "kubectl apply -f deploy/jobs/survey.yaml",
    ],
    "needs a survey and a bucket; tests/cli/survey generates one and runs a local S3 server": [
        "pointserve segment survey.laz -o classified.laz",
        "pointserve segment tiles/ -o classified/ --height-above-ground",
        "pointserve segment s3://bucket/tiles -o s3://bucket/classified --shard 0/8",
    ],
    "needs Triton on a fixed port; tests/gateway/test_triton.py runs it on a free one": [
        "pointserve triton --models my-models &",
        "pointserve serve --triton localhost:8001",
    ],
    "needs the detector from the network; tests/partseg/partslip covers it": [
        "pointserve models pull partslip --models my-models",
        "pointserve parts chair.ply --prompt seat,back,leg --models my-models -o parts.ply --views views/",
        "pointserve serve --models my-models",
        "curl --data-binary @chair.ply 'localhost:8080/v1/parts?prompt=seat,back,leg'",
        "pointserve train partslip DATA/Kettle --name kettles --models my-models",
        "pointserve evaluate kettles DATA/Kettle --models my-models",
        "curl --data-binary @kettle.ply 'localhost:8080/v1/parts?model=kettles&prompt=spout,lid'",
    ],
    "needs the authors' checkpoint; each architecture's tests import a reference one": [
        "pointserve models import hais CHECKPOINT --name scannet --models my-models",
        "pointserve models import pct model.t7 --name paper --models my-models",
        "pointserve models import depoco network_files/e1 --name e1 --models my-models",
    ],
    "needs a dataset and an hour of training; each architecture's tests train for a few steps": [
        "pointserve train 2dpass DATA --name mine --models my-models --minutes 60",
        "pointserve train hais DATA --name mine --models my-models --minutes 60 --set furniture=ModelNet40",
        "pointserve train aerial TILES --from aerial-starter --name mine --models my-models --minutes 10",
        "pointserve train voloc DRIVES --name mine --models my-models --minutes 60",
        "pointserve evaluate mine OTHER_DRIVES --models my-models",
        "pointserve train voloc semantickitti --split 02,03,05,06,07,09,10 --name voloc-compressor --models models"
        " --steps 36000 --minutes 60 --set lidar=0 --set visual=0 --set rate=0.006 --set decay=0.01",
        "pointserve train voloc semantickitti --split 02,03,05,06,07,09,10 --name voloc-starter --models models"
        " --from voloc-compressor --steps 4500 --set compressor=0",
    ],
    "needs airborne tiles; tests/segmentation/aerial classifies and scores real ones": [
        "pointserve segment tile.laz -o classified.laz --height-above-ground",
        "pointserve evaluate mine TILES --models my-models",
        "pointserve segment survey/ -o classified/ --models my-models --model mine",
    ],
    "needs the guide's new architecture; tests/models/test_extending.py adds it and trains it": [
        "pointserve train pointwise DATA --name mine --models my-models --minutes 1",
    ],
}
NOT_RUN_COMMANDS = [command for commands in NOT_RUN.values() for command in commands]


def read_code_blocks(page, language):
    return re.findall(rf"^ *```(?:{language})\n(.*?)^ *```", page.read_text(), re.DOTALL | re.MULTILINE)


def read_commands(page):
    """Return the page's shell commands, without comments, line continuations or repeated spaces."""
    lines = "".join(read_code_blocks(page, "sh|bash|shell|console")).replace("\\\n", " ").splitlines()
    return [command for line in lines if (command := " ".join(re.sub(r"(^|\s)#.*", "", line).split()))]


def assign_commands_to_pages():
    """Return the commands to run by page, each under the first page that shows it. A page with none is omitted."""
    commands_by_page, seen = {}, set(NOT_RUN_COMMANDS)
    for page in PAGES:
        if commands := [command for command in read_commands(page) if command not in seen]:
            commands_by_page[page] = commands
            seen.update(commands)
    return commands_by_page


PAGE_COMMANDS = assign_commands_to_pages()
README_COMMANDS = PAGE_COMMANDS.pop(README)


def parse_cli_arguments(arguments):
    """Parse `arguments` with the real CLI, without running the command. A usage error raises."""
    command = get_command(app)
    while hasattr(command, "commands"):
        name, *arguments = arguments
        command = command.commands[name]
    command.make_context(name, arguments)


class Terminal:
    """A shell session: a working directory that `cd` changes, and the server that `pointserve serve` started."""

    def __init__(self, home, exit_stack):
        (home / ".curlrc").write_text("fail-with-body\nsilent\nshow-error\nnoproxy = *\n")
        path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
        self.variables = {"PATH": path, "CURL_HOME": str(home), "POINTSERVE_DATA": str(home / "data")}
        self.variables |= {"XDG_CACHE_HOME": str(home / "cache"), "POINTSERVE_PORT": "0", "POINTSERVE_GRPC_PORT": "0"}
        self.directory, self.server, self.outputs, self._exit_stack = home, None, {}, exit_stack

    def replace_addresses(self, text):
        """Replace the documented addresses with those of the test server. Any other port raises."""

        def get_address(match):
            return {"8080": f"127.0.0.1:{self.server.port}", "50051": self.server.address}[match[1]]

        return re.sub(r"(?:localhost|127\.0\.0\.1):(\d+)", get_address, text)

    def start_server(self, command, tasks):
        with chdir(self.directory):
            arguments = shlex.split(self.replace_addresses(command))
            return Server(command=arguments, env=self.variables | {"POINTSERVE_TASKS": tasks})

    def run_command(self, command, **variables):
        assert RUNNABLE_COMMAND.match(command), f"this command cannot run here; add it to NOT_RUN: {command}"
        if command == "pointserve serve":
            self.server = self._exit_stack.enter_context(self.start_server(command, tasks=""))
        elif command.startswith("pointserve serve "):  # loading only `segment` is several times faster
            with self.start_server(command, tasks="segment") as server:
                assert server.is_ready()
        else:
            script = ["bash", "-o", "pipefail", "-c", f"{self.replace_addresses(command)} && printf '\\0%s' \"$PWD\""]
            environment = make_clean_environment(**self.variables, **variables)
            process = subprocess.run(script, cwd=self.directory, env=environment, capture_output=True)
            assert process.returncode == 0, (command, process.stdout[-2000:], process.stderr)
            self.outputs[command], _, directory = process.stdout.decode(errors="replace").rpartition("\0")
            self.directory = Path(directory)

    def run_python_example(self, page):
        """Run the page's first Python block, and return its variables."""
        with chdir(self.directory):
            exec(self.replace_addresses(read_code_blocks(page, "python")[0]), variables := {})
        return SimpleNamespace(**variables)

    def get_output(self, command_fragment):
        return next(output for command, output in self.outputs.items() if command_fragment in command)


@pytest.fixture(scope="module")
def terminal(tmp_path_factory):
    """A session that has run the README's commands, with its server still running."""
    with ExitStack() as exit_stack:
        terminal = Terminal(tmp_path_factory.mktemp("home"), exit_stack)
        for command in README_COMMANDS:
            terminal.run_command(command)
        yield terminal


@pytest.fixture(scope="module")
def training_files(terminal):
    """Write the dataset `DATA`, and a copy of the bundled model as `mine`, which the docs would have trained."""
    model = ModelRepository().select_model("segment")
    shutil.copytree(model.path, terminal.directory / "my-models/mine")
    scan = generate_street_scan(0.05)
    labels = np.where(scan[:, 2] > -1.2, *map(model.card.classes.index, ("building", "road"))).astype(np.int32)
    columns = dict(zip(("x", "y", "z", "intensity", "label"), [*scan.T, labels], strict=True))
    (terminal.directory / "DATA/test").mkdir(parents=True)
    (terminal.directory / "DATA/test/street.ply").write_bytes(encode_ply(columns))
    (terminal.directory / "DATA/classes.txt").write_text("\n".join(model.card.classes))


@pytest.fixture(scope="module")
def checkpoint_file(terminal, released):
    (terminal.directory / "best_model.ckpt").symlink_to(released("2dpass"))


def test_not_run_lists_only_documented_commands():
    assert set(NOT_RUN_COMMANDS) - {command for page in PAGES for command in read_commands(page)} == set()


@pytest.mark.parametrize("command", [command for command in NOT_RUN_COMMANDS if command.startswith("pointserve ")])
def test_not_run_command_parses(command):
    parse_cli_arguments(shlex.split(command.removesuffix("&"))[1:])


@pytest.mark.parametrize("command", [command for command in NOT_RUN_COMMANDS if command.startswith("curl ")])
def test_not_run_request_has_valid_options(command):
    task_name, query = re.search(r"/v1/(\w+)\?([^']*)", command).groups()
    parse_options(TASKS[task_name].options, dict(parse_qsl(query)))


def test_not_run_commands_name_existing_paths_and_targets():
    text = "\n".join(NOT_RUN_COMMANDS)
    assert [path for path in re.findall(r"deploy/\S+", text) if not (ROOT / path).exists()] == []
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
    assert set(re.findall(r"^make (\S+)", text, re.MULTILINE)) <= set(targets)


def test_readme_output_matches_real_output(terminal):
    """The counts are approximate: a few points are near a tie, which another processor may break differently."""
    first_line, *count_lines, _, last_line = read_code_blocks(README, "text")[0].splitlines()
    output_lines = terminal.get_output("pointserve segment").splitlines()
    assert (output_lines[0], output_lines[-1]) == (first_line, last_line)
    for line_pair in zip(count_lines, output_lines[1:], strict=False):
        (expected_name, expected_count), (name, count) = (line.replace(",", "").split() for line in line_pair)
        assert (name, int(count)) == (expected_name, pytest.approx(int(expected_count), rel=0.01))


def test_readme_commands_give_expected_results(terminal):
    assert {Image.open(terminal.directory / name).format for name in ("street.png", "room.png")} == {"PNG"}
    assert json.loads(terminal.get_output("/v1/classify"))["top"][0]["class"] == "chair"
    assert re.search(r"\d +chair .* score", terminal.get_output("pointserve instances"))
    assert terminal.get_output("pointserve locate").startswith("scan.bin: located")
    written_labels = read_file(terminal.directory / "labelled.ply").fields["label"]
    assert np.mean(terminal.run_python_example(README).result.labels == written_labels) > 0.999


def test_sample_clip_is_located_with_printed_flags(terminal):
    flags = re.search(r"--intrinsics.*", terminal.get_output("pointserve samples"))[0]
    terminal.run_command(command := f"pointserve locate town clip/ {flags} --server localhost:50051")
    assert ": located" in terminal.outputs[command]


def test_samples_does_not_overwrite_files(terminal):
    (scan_path := terminal.directory / "scan.bin").touch()
    modified_ns = scan_path.stat().st_mtime_ns
    terminal.run_command("pointserve samples .")
    assert scan_path.stat().st_mtime_ns == modified_ns and "already exists" in terminal.outputs["pointserve samples ."]


@pytest.mark.parametrize("page", PAGE_COMMANDS, ids=lambda page: page.name)
def test_page_commands_succeed(terminal, training_files, page, request):
    """They use the README's server, so that each need not load its model."""
    for command in PAGE_COMMANDS[page]:
        if "best_model.ckpt" in command:
            request.getfixturevalue("checkpoint_file")
        terminal.run_command(command, POINTSERVE_SERVER=terminal.server.address)


def test_python_example_for_streams_gives_tracks(terminal):
    result = terminal.run_python_example(ROOT / "docs/streams.md").result
    assert result.frame_id == 2 and result.instances


def test_python_examples_for_rooms_and_objects_give_expected_results(terminal):
    assert terminal.run_python_example(ROOT / "docs/rooms.md").result.instances
    assert terminal.run_python_example(ROOT / "docs/objects.md").result.category == "Chair"


@pytest.mark.skipif(not (ROOT / ".venv/bin/pointserve").exists(), reason="needs the .venv that `make install` sets up")
def test_make_serve():
    with Server(command=["make", "-C", ROOT, "-o", ".venv/.serving", "serve", "ARGS=--port 0 --grpc-port 0"]) as server:
        assert server.is_ready()
        server.process.terminate()
        server.wait_for_line("draining")
