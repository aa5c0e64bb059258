import re
import shutil
import subprocess

import numpy as np
import pytest

from pointserve import Frame
from tests.support.servers import ROOT, make_clean_environment


@pytest.mark.skipif(not shutil.which("grpc_cpp_plugin"), reason="needs CMake and gRPC's C++ development packages")
def test_cpp_client_builds_and_matches_python_client(server, scan, tmp_path):
    # One translation unit parses gRPC's headers once.
    flags = "-DCMAKE_UNITY_BUILD=ON", "-DCMAKE_CXX_FLAGS=-O0"
    subprocess.run(["cmake", "-S", ROOT / "examples/cpp", "-B", tmp_path, *flags], check=True)
    subprocess.run(["cmake", "--build", tmp_path], check=True)
    scan.tofile(scan_path := tmp_path / "scan.bin")
    command = [tmp_path / "stream_client", server.address, scan_path, tmp_path / "missing.bin", scan_path]
    output = subprocess.check_output(command, env=make_clean_environment(no_proxy="*"), text=True)

    with server.create_client() as client:
        frames = [Frame(points, 0.1 * index) for index, points in enumerate([scan, scan[:0], scan])]
        expected = list(client.stream(frames, temporal=True, instances=True))[::2]
    first, failure, last = output.split("frame ")[1:]
    assert failure.startswith("1: invalid_input: the cloud is empty")
    for text, result in zip((first, last), expected, strict=True):
        point_count, road_count, moving_count = map(int, re.findall(r"(\d+) (?:points|road|moving)", text))
        assert (point_count, moving_count) == (len(scan), np.count_nonzero(result.moving))
        assert road_count == np.count_nonzero(result.labels == result.classes.index("road")) > 0
        position = list(map(float, re.search(r"sensor at (.*)", text)[1].split()))
        assert position == pytest.approx(np.array(result.pose)[:3, 3], abs=0.01)
        assert re.findall(r"track \d+ (\S+)", text) == [instance["class"] for instance in result.instances]
    first_ids, last_ids = (set(re.findall(r"track (\d+)", text)) for text in (first, last))
    assert first_ids & last_ids
