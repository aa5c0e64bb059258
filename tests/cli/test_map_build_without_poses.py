import asyncio
from itertools import count

import numpy as np
import pytest

from pointserve.errors import InvalidInput
from pointserve.geometry.poses import compute_pose_error, invert_pose, parse_pose
from pointserve.synthetic.drive import SyntheticDrive
from pointserve_cli.map_drives import open_drives
from tests.formats.recordings import build_cloud_message, write_bag
from tests.support.servers import run_pointserve_cli

pytest_plugins = ["tests.support.map_fixtures"]


def assert_trajectory(path, scans):
    rows = np.loadtxt(path)
    np.testing.assert_allclose(np.diff(rows[:, 0]), np.diff([scan.timestamp for scan in scans]), atol=1e-5)
    for row, scan in zip(rows, scans, strict=True):
        assert max(compute_pose_error(parse_pose(row), invert_pose(scans[0].pose) @ scan.pose)) < 0.1


@pytest.fixture
def scans(tmp_path):
    """The scans of the directory `drive`, which has a gap after the fourth."""
    drive, numbers = SyntheticDrive(600), [0, 4, 8, 12, 400, 404, 408]
    scans = [drive.generate_scan(number / 10) for number in numbers]
    (tmp_path / "drive").mkdir()
    for number, scan in zip(numbers, scans, strict=True):
        np.save(tmp_path / f"drive/{number:06}.npy", scan.xyz)
    return scans


@pytest.mark.parametrize(
    ("stored_id", "trajectory_name", "message"),
    [
        ("depot-000000", "out.tum", "another drive's submaps"),
        ("drive-2-000000", "out.tum", "another drive's submaps"),
        ("drive-000400", "out.tum", "--replace would delete"),
        ("drive-000000", "missing/out.tum", "an existing directory"),
    ],
)
def test_a_build_that_would_damage_the_map_is_rejected(scans, tmp_path, stored_id, trajectory_name, message):
    async def open_drive():
        async with open_drives(tmp_path / "drive", None, tmp_path / trajectory_name, [stored_id], "", replace=True):
            pytest.fail("the drive was accepted")

    with pytest.raises(InvalidInput, match=message):
        asyncio.run(open_drive())


def test_a_directory_is_mapped_up_to_its_gap(scans, tmp_path):
    arguments = "map", "build", "town", "drive", "--data", "data", "--trajectory", "poses.tum"
    process = run_pointserve_cli(*arguments, cwd=tmp_path, ok=False)
    assert "scans 000400 to 000408 follow a gap" in process.stderr and "added 2 submaps" in process.stdout
    assert_trajectory(tmp_path / "poses.tum", scans[:4])


def test_a_bag_is_mapped_on_a_server(embedded_map_server, map_name, tmp_path):
    def build_stamped_message(store, rows):
        message = build_cloud_message(store, rows)
        message.header.stamp.sec, message.header.stamp.nanosec = divmod(next(stamps_ns), 10**9)
        return message

    drive, stamps_ns = SyntheticDrive(), count(10**18, 4 * 10**8)
    scans = list(drive.generate_scans(4, 0.4))
    clouds = [np.pad(scan.xyz[len(scan.xyz) % 2 :], ((0, 0), (0, 1))) for scan in scans]
    write_bag(tmp_path / "run.bag", {"/points": clouds}, build_stamped_message)
    arguments = "map", "build", map_name, "run.bag", "--server", embedded_map_server.address, "--api-key", "writer"
    assert "added 2 submaps" in run_pointserve_cli(*arguments, "--trajectory", "poses.tum", cwd=tmp_path).stdout
    assert_trajectory(tmp_path / "poses.tum", scans)
    assert "2 were there already" in run_pointserve_cli(*arguments, cwd=tmp_path).stdout
    query = drive.generate_scan(0.6)
    with embedded_map_server.create_client("writer") as client:
        result = client.locate(map_name, query.xyz)
        client.delete_map(map_name)
    assert result.located, result.reason
    assert compute_pose_error(np.array(result.matches[0]["pose"]), invert_pose(scans[0].pose) @ query.pose)[0] < 0.3
