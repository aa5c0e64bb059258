import json
from pathlib import Path

import numpy as np
import pytest

from tests.formats.readers.test_ouster import FRAMES, INFO, encode_packets, write_capture


@pytest.mark.parametrize("is_remote", [False, True])
def test_ouster_capture_writes_one_file_per_frame(run_command, tmp_path, request, is_remote):
    flags = ("--server", request.getfixturevalue("server").address) if is_remote else ()
    capture = write_capture(tmp_path, encode_packets(INFO, FRAMES))
    run_command("inspect", capture, "-o", "out", *flags)
    reports = [json.loads(path.read_text()) for path in sorted(Path("out").iterdir())]
    assert [report["finite_points"] for report in reports] == [
        np.count_nonzero(frame.field("RANGE")) for frame in FRAMES
    ]
    assert {tuple(report["intensity_range"]) for report in reports} == {(0, 255)}
