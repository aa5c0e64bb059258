from pathlib import Path

import numpy as np
import pytest

from pointserve.formats.ordering import sort_naturally
from pointserve.geometry.trajectory import interpolate_poses
from pointserve.geometry.transforms import make_rigid_transform, make_yaw_rotation
from pointserve_placerec.mapping.pairing import list_pairings
from pointserve_placerec.mapping.parsers import read_calibration, read_positions, read_trajectory


@pytest.mark.parametrize(
    "stems",
    [
        ["scan_2", "Scan_9", "scan_10"],
        ["1700000000.5000000", "1700000000.95000000", "1700000000.105000000", "1700000001.0"],
        ["1700000000_95000000", "1700000000_105000000"],
        ["9.95", "10.05", "10.25", "10.5"],
        ["1700000000.25", "1700000000.5"],
        ["run2/10", "run10/2"],
    ],
)
def test_names_sort_numerically(stems):
    expected = [Path(f"{stem}.pcd") for stem in stems]
    assert sort_naturally(expected[::-1]) == sort_naturally(sorted(expected)) == expected


@pytest.mark.parametrize("time_unit_s", [1, 1e-9])
@pytest.mark.parametrize("name_unit_s", [1e-3, 1e-9])
def test_poses_are_interpolated_at_file_timestamps(name_unit_s, time_unit_s):
    paths = [Path(f"{round((1.7e9 + offset_s) / name_unit_s)}.bin") for offset_s in (-1, 0.1, 0.125, 0.35)]
    poses = np.array(
        [make_rigid_transform(make_yaw_rotation(0.1 * index), np.array([index, 0, 0])) for index in range(6)]
    )
    rows = list_pairings(paths, 6, (1.7e9 + 0.1 * np.arange(6)) / time_unit_s)[0].rows
    skipped, *actual = interpolate_poses(poses, rows)
    assert np.isnan(skipped).all()
    assert np.allclose(
        actual,
        [make_rigid_transform(make_yaw_rotation(0.1 * x), np.array([x, 0, 0])) for x in (1, 1.25, 3.5)],
        atol=1e-4,
    )


def test_frame_numbers_are_not_matched_with_times():
    assert list_pairings([Path("000000.bin"), Path("000002.bin")], 50, np.arange(50) / 10)[0].rows.tolist() == [0, 2]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "text",
    [
        "0.5 1.5 2 3 0 0 0.6 0.8\r\n\r\n",
        "Time;X;Y;Z;QX;QY;QZ;QW\r\n0,5;1,5;2;3;0;0;0,6;0,8\r\n",
        "0.5, 1.5, 2, 3, 0, 0, 0.6, 0.8 # first\n",
        "# t x y z qw qx qy qz\n0.5,1.5,2,3,0.8,0,0,0.6\n",
    ],
)
def test_read_trajectory_accepts_text_variants(tmp_path, text, encoding):
    (tmp_path / "poses.txt").write_text(text, encoding)
    actual = next(iter(read_trajectory(tmp_path / "poses.txt").layouts.values()))
    assert np.allclose(actual, [make_rigid_transform(make_yaw_rotation(2 * np.arcsin(0.6)), np.array([1.5, 2, 3]))])


def test_damaged_first_pose_is_not_a_header(tmp_path):
    (tmp_path / "poses.txt").write_text("0 1 2 3 0 0 0 x1.0\n1 1 2 3 0 0 0 1\n")
    with pytest.raises(ValueError, match="line 1"):
        read_trajectory(tmp_path / "poses.txt")


@pytest.mark.parametrize(
    "text",
    [
        "\ufefffile,northing,easting\r\n1.ply,5.5,6\r\n,,\r\n",
        'Run 7\n"Easting";"File";"NORTHING"\n6;run\\1.ply;5,5\n',
        "File\tNorthing\tEasting\n1.ply\t5.5\t6\n",
    ],
)
def test_read_positions_accepts_text_variants(tmp_path, text):
    (tmp_path / "positions.csv").write_text(text, "utf-8")
    positions = read_positions(tmp_path / "positions.csv")
    assert {name: position.tolist() for name, position in positions.items()} == {"1.ply": [5.5, 6, 0]}


@pytest.mark.parametrize(
    ("text", "message"), [("name,x,y\n", "file, northing, easting"), ("file,northing,easting\n1.ply,5\n", "line 2")]
)
def test_position_errors_name_the_cause(tmp_path, text, message):
    (tmp_path / "positions.csv").write_text(text)
    with pytest.raises(ValueError, match=message):
        read_positions(tmp_path / "positions.csv")


def test_rectification_is_applied_to_tracking_calibration(tmp_path):
    (tmp_path / "calib.txt").write_text("R_rect 0 -1 0 1 0 0 0 0 1\nTr_velo_cam 1 0 0 2 0 1 0 0 0 0 1 0\n")
    expected = make_rigid_transform(make_yaw_rotation(np.pi / 2), np.array([0, 2, 0]))
    assert np.allclose(read_calibration(tmp_path / "calib.txt").lidar_to_camera, expected)
