"""The wall yaw determines the voxel grid, so it must not depend on the point order or on the CPU."""

import os
import subprocess
import sys

import numpy as np
import pytest

from pointserve.geometry.transforms import make_yaw_rotation
from pointserve.indoor.wall_yaw import estimate_wall_yaw
from pointserve.synthetic.room import generate_cloud

PRINT_FRAMES = """
import sys
from pathlib import Path
from pointserve.formats import read_file
from pointserve.indoor.alignment import estimate_alignment
for path in sorted(Path(sys.argv[1]).glob("*.ply")):
    print(estimate_alignment(read_file(path), align_walls=True).matrix.round(6).tolist())
"""


@pytest.mark.parametrize("expected_degrees", [4.5, 31, 77])
def test_wall_yaw_is_accurate_and_order_invariant(expected_degrees):
    xyz = generate_cloud(0.3).xyz @ make_yaw_rotation(np.radians(expected_degrees)).T
    xyz = xyz.round(2)  # rounding makes heights tie
    yaws = {estimate_wall_yaw(np.random.default_rng(seed).permutation(xyz)) for seed in range(5)}
    assert len(yaws) == 1 and np.degrees(yaws.pop()) == pytest.approx(expected_degrees, abs=0.6)


def test_alignment_is_identical_without_numpy_simd(unpacked_set):
    command = [sys.executable, "-c", PRINT_FRAMES, unpacked_set("rooms") / "test"]
    features = " ".join(np.show_config("dicts")["SIMD Extensions"].get("found", []))
    default_frames, baseline_frames = (
        subprocess.check_output(command, env=os.environ | {"NPY_DISABLE_CPU_FEATURES": disabled}, text=True)
        for disabled in ("", features)
    )
    assert default_frames == baseline_frames != ""
