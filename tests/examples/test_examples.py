import base64
import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from pointserve.formats import read_file
from tests.support.servers import ROOT, make_clean_environment


@pytest.fixture
def run_example(tmp_path, scan):
    scan.tofile(tmp_path / "my scan.bin")

    def run_script(program, example, *arguments):
        command, env = [program, ROOT / "examples" / example, *arguments], make_clean_environment(no_proxy="*")
        return subprocess.run(command, cwd=tmp_path, env=env, stdout=subprocess.PIPE, text=True, check=True).stdout

    return run_script


def test_curl_example_writes_labels_and_preview(run_example, server, segment, scan, tmp_path):
    assert json.loads(run_example("sh", "curl.sh", "my scan.bin", server.url))["points"] == len(scan)
    assert np.array_equal(read_file(tmp_path / "labelled.laz").fields["label"], segment(scan).labels)
    assert Image.open(tmp_path / "preview.png").format == "PNG"


@pytest.mark.skipif(not shutil.which("grpcurl"), reason="needs grpcurl")
def test_grpcurl_example_returns_labels(run_example, server, segment, scan):
    labels = json.loads(run_example("sh", "grpcurl.sh", "my scan.bin", server.address))["arrays"]["labels"]["data"]
    assert np.array_equal(np.frombuffer(base64.b64decode(labels), "<i2"), segment(scan).labels)


def test_vehicle_example_reports_each_frame(run_example, server, scan, tmp_path):
    (scan[:50] * np.nan).tofile(tmp_path / "all nan.bin")
    invalid_line, valid_line = run_example(sys.executable, "vehicle.py", ".", server.address).splitlines()
    assert "no result" in invalid_line and 1 < float(valid_line.split()[-2]) < 30
