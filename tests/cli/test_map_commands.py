import json

import numpy as np
import pytest

from pointserve_placerec.visual_odometry import synthetic as camera
from tests.formats.recordings import write_bag
from tests.support.servers import run_pointserve_cli
from tests.support.synthetic_map import assert_located, generate_query, write_sequence

pytest_plugins = ["tests.support.map_fixtures"]


def test_build_and_locate_in_process_with_sqlite(tmp_path):
    sequence_directory, data_flags = write_sequence(tmp_path / "drive", 2), ("--data", tmp_path / "data")
    np.save(tmp_path / "scan.npy", generate_query(1))
    assert "added 2 submaps" in run_pointserve_cli("map", "build", "..\\town", sequence_directory, *data_flags).stdout
    assert_located(
        json.loads(run_pointserve_cli("locate", "..\\town", tmp_path / "scan.npy", "--json", *data_flags).stdout), 1
    )
    assert {path.name.partition("-")[0] for path in (tmp_path / "data").iterdir()} == {"maps.sqlite"}


@pytest.mark.parametrize("target", ["server", "in-process"])
def test_every_map_command_succeeds(request, target, tmp_path):
    def run_cli(*arguments, **options):
        return run_pointserve_cli(*arguments, *target_flags, cwd=tmp_path, **options)

    target_flags = ["--data", tmp_path / "data"]
    if target == "server":
        target_flags = ["--server", request.getfixturevalue("embedded_map_server").address, "--api-key", "writer"]

    sequence_directory = write_sequence(tmp_path / "drive", 3)
    valid_scan = (sequence_directory / "velodyne/000001.npy").read_bytes()
    (sequence_directory / "velodyne/000001.npy").write_bytes(valid_scan[:999])
    assert "1 of 3 submaps failed" in run_cli("map", "build", "built", sequence_directory, ok=False).stderr
    (sequence_directory / "velodyne/000001.npy").write_bytes(valid_scan)
    assert "added 1 submaps" in run_cli("map", "build", "built", sequence_directory).stdout

    lines = (sequence_directory / "poses.txt").read_text().splitlines()
    (sequence_directory / "poses.txt").write_text("\n".join(lines[::-1]))
    assert "at another position" in run_cli("map", "build", "built", sequence_directory, ok=False).stderr

    run_cli("map", "export", "built", "built.psmap")
    run_cli("map", "delete", "built")
    run_cli("map", "import", "copy", "built.psmap")
    submap_counts = {item["name"]: item["submaps"] for item in json.loads(run_cli("map", "list", "--json").stdout)}
    assert submap_counts["copy"] == 3 and "built" not in submap_counts
    assert run_cli("locate", "copy", sequence_directory / "velodyne").stdout.count(": located") == 3

    (sequence_directory / "velodyne/preview.png").touch()
    write_bag(
        sequence_directory / "velodyne/drive.bag",
        {
            "/points": [
                np.pad(xyz, ((0, 0), (0, 1))) for xyz in (generate_query(2), generate_query(0)[:4], generate_query(0))
            ]
        },
    )
    process = run_cli("locate", "copy", sequence_directory / "velodyne", "--json", ok=False)
    results = [json.loads(line) for line in process.stdout.splitlines()]
    assert [item.get("cloud") for item in results] == [
        None,
        None,
        None,
        0,
        2,
    ] and "drive.bag, cloud 1" in process.stderr
    assert_located(results[3], 2)
    assert_located(results[4], 0)

    clip = camera.generate_clip(8)
    (tmp_path / "clip").mkdir()
    for i, image in enumerate(clip.images):
        (tmp_path / f"clip/{i + 5}.jpg").write_bytes(image)
    np.savetxt(tmp_path / "poses.txt", clip.poses[:, :3].reshape(-1, 12))
    intrinsics = ",".join(map(str, clip.intrinsics))
    output = run_cli("locate", "copy", "clip", "--intrinsics", intrinsics, "--poses", "poses.txt").stdout
    assert output.startswith("clip/12.jpg: not located")
