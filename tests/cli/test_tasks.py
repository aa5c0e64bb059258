import io
import json
from inspect import signature
from pathlib import Path

import numpy as np
import pytest
import trimesh
from PIL import Image

from pointserve.formats import read_cloud, read_file
from pointserve.formats.colours import find_rgb
from pointserve.formats.writers import ply
from pointserve.models.palette import make_distinct_colour
from pointserve.schemas import InspectOptions
from pointserve_cli.batch import summary
from pointserve_cli.commands import tasks
from pointserve_gateway.registry import TASKS
from tests.support.servers import Server, make_clean_environment, run_pointserve_cli


@pytest.fixture(scope="module")
def object_server():
    with Server("--tasks", "segment,instances,classify,parts") as server:
        yield server


@pytest.fixture(params=["local", "remote"])
def server_flags(request):
    return () if request.param == "local" else ("--server", request.getfixturevalue("object_server").address)


@pytest.fixture
def mesh(tmp_path):
    (path := tmp_path / "shapes/rod.obj").parent.mkdir()
    trimesh.creation.cylinder(0.1, 1, 40).export(path)
    return path


@pytest.mark.parametrize("task_name", tasks.SUMMARIES)
def test_every_task_option_has_a_flag(task_name):
    option_names = (
        TASKS[task_name].options.model_fields.keys()
        if task_name in TASKS
        else InspectOptions.model_fields.keys() - {"model"}
    )
    assert option_names <= signature(tasks.build_callback(task_name)).parameters.keys()


def test_flag_help_shows_field_description_and_default(run_command):
    field = TASKS["classify"].options.model_fields["top"]
    assert f"{field.description} Default: {field.default}." in " ".join(
        run_command("classify", "--help").stdout.split()
    )


def test_instances_lists_and_colours_objects(run_command, server_flags):
    report = json.loads(run_command("instances", "--demo", "-o", "room.ply", "--json", *server_flags).stdout)
    written, top_instance = read_file(Path("room.ply")), report["instances"][0]
    assert np.count_nonzero(instance_mask := written.fields["instance_ids"] == 0) == top_instance["points"]
    assert (find_rgb(written.fields)[instance_mask] == make_distinct_colour(0)).all()
    assert f"{top_instance['points']:,}  score {top_instance['score']:.2f}" in summary.format_report(report)


def test_instances_of_a_street_scan_are_those_of_segment(run_command, server_flags, scan):
    scan.tofile("scan.bin")
    run_command("segment", "scan.bin", "--instances", "-o", "expected.label", *server_flags)
    assert np.fromfile("expected.label", "<u4").max() >> 16
    for name, flags in (("selected.label", []), ("named.label", ["--model", "2dpass-starter"])):
        assert "score" in run_command("instances", "scan.bin", "-o", name, *flags, *server_flags).stdout
        assert Path(name).read_bytes() == Path("expected.label").read_bytes()


def test_classify_reports_each_file_and_rejects_label_outputs(run_command, mesh, server_flags):
    heading, *predictions = run_command("classify", mesh.parent, "--top", 3, *server_flags).stdout.splitlines()
    assert "rod.obj" in heading and len(predictions) == 3
    run_command("classify", mesh.parent, "-o", "out", *server_flags)
    assert json.loads(Path("out/rod.json").read_text())["top"][0]["class"] == predictions[0].split()[0]
    assert "the outputs are: json, png" in run_command("classify", mesh, "-o", "a.ply", *server_flags, ok=False).stderr


def test_parts_labels_mesh_vertices(run_command, mesh, server_flags):
    assert "shade" in run_command("parts", mesh, "--category", "lamp", "-o", "a.json", "--json", *server_flags).stdout
    run_command("parts", mesh, "--category", "lamp", "-o", "a.ply", *server_flags)
    assert np.array_equal(read_file(Path("a.ply")).faces, read_file(mesh).faces)
    assert "models pull" in run_command("parts", mesh, "--prompt", "lid", *server_flags, ok=False).stderr


def test_inspect_reports_fields_and_estimated_settings(run_command, scan, server_flags):
    (scan * np.float32([1, 1, 1, 255])).tofile("a.bin")
    report = json.loads(run_command("inspect", "a.bin", "--json", *server_flags).stdout)
    assert (report["points"], report["assumed"]["segment"]["intensity_scale"]) == (len(scan), 255)
    assert "x, y, z, intensity" in run_command("inspect", ".", *server_flags).stdout


def test_rest_supports_only_output_formats_that_fit_the_task(object_server, mesh):
    def post_cloud(task, output, content):
        return object_server.http.post(f"/v1/{task}", params={"output": output}, content=content)

    scene = ply.encode_ply(dict(zip("xyz", TASKS["instances"].generate_cloud(0.3).xyz.T, strict=True)))
    assert {"label", "instance_ids"} <= read_cloud(post_cloud("instances", "laz", scene).content).fields.keys()
    response = post_cloud("parts", "npy", mesh.read_bytes())
    assert np.load(io.BytesIO(response.content)).max() < len(
        json.loads(response.headers["pointserve-result"])["classes"]
    )
    assert Image.open(io.BytesIO(post_cloud("classify", "png", mesh.read_bytes()).content)).format == "PNG"
    rejection = post_cloud("classify", "ply", mesh.read_bytes())
    assert rejection.status_code == 400 and "no label for each point" in rejection.json()["detail"]


def test_control_characters_in_names_are_escaped(run_command, tmp_path):
    Path("a\x1b[2J.csv").write_text("x,y,z,\x1bcé\n1,2,3,4\n")
    printed = run_command("inspect", ".").stdout
    assert "\x1b" not in printed and "é" in printed


def test_shell_completion_lists_commands_and_flags():
    def get_completions(words):
        variables = {"_POINTSERVE_COMPLETE": "complete_bash", "COMP_WORDS": f"pointserve {words}"}
        return run_pointserve_cli(
            env=make_clean_environment(**variables, COMP_CWORD=str(len(words.split())))
        ).stdout.split()

    assert (get_completions("cla"), get_completions("parts --pro")) == (["classify"], ["--prompt"])
