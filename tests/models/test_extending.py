"""Runs the example in docs/extending.md unchanged."""

import re
import shutil
import subprocess
import sys

import numpy as np

from pointserve_segmentation.synthetic import generate_street_scan
from tests.support.servers import ROOT, Server, make_clean_environment


def test_documented_architecture_trains_evaluates_and_serves(tmp_path):
    module_source, registry_row = re.findall(
        r"```python\n(.*?)```", (ROOT / "docs/extending.md").read_text(), re.DOTALL
    )
    registry_path = (
        shutil.copytree(ROOT / "gateway/pointserve_gateway", tmp_path / "pointserve_gateway") / "registry.py"
    )
    registry_row = registry_row.replace("pointserve_segmentation.pointwise", "pointwise")  # outside the checkout
    registry_path.write_text(
        re.sub(r"(?m)^EXTRA_ARCHITECTURES.*\[\n", lambda line: line[0] + registry_row, registry_path.read_text())
    )
    (tmp_path / "pointwise.py").write_text(module_source)

    scan, data_directory, models_directory = generate_street_scan(0.02), tmp_path / "data", tmp_path / "models"
    expected_labels = scan[:, 2] > -1.4
    data_directory.mkdir()
    (data_directory / "classes.txt").write_text("ground\nother\n")
    np.savetxt(
        data_directory / "scan.csv",
        np.column_stack([scan, expected_labels]),
        "%g",
        ",",
        header="x,y,z,intensity,label",
        comments="",
    )

    def run_cli(*arguments):
        command = [sys.executable, "-m", "pointserve_cli", *map(str, arguments), "--models", models_directory]
        return subprocess.check_output(command, env=make_clean_environment(PYTHONPATH=str(tmp_path)), text=True)

    run_cli("train", "pointwise", data_directory, "--name", "mine", "--steps", 150, "--set", "rate=0.05")
    assert float(re.search(r"accuracy: (.*)", run_cli("evaluate", "mine", data_directory, "--split", "."))[1]) > 95
    with Server("--models", models_directory, "--no-bundled", env={"PYTHONPATH": str(tmp_path)}) as server:
        response = server.post(np.vstack([scan, np.full((1, 4), np.nan, np.float32)])).json()
        assert (response["model"], response["classes"], response["labels"][-1]) == ("mine", ["ground", "other"], -1)
        assert np.mean(response["labels"][:-1] == expected_labels) > 0.95
        with server.create_client() as client:
            assert client.segment(scan).labels.tolist() == response["labels"][:-1]
