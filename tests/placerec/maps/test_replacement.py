"""`map build --replace` and `map import --replace`."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from pointserve.geometry.transforms import make_rigid_transform, make_yaw_rotation
from pointserve_cli.map_replacement import find_sequence_submap_ids
from pointserve_placerec.mapping.sequences import PosedScan, ScanSequence
from tests.support.servers import run_pointserve_cli
from tests.support.synthetic_map import (
    assert_located,
    generate_query,
    generate_submap,
    get_submap_pose,
    populate_map,
    write_sequence,
)

pytest_plugins = ["tests.support.map_fixtures"]


@pytest.mark.parametrize(
    ("scan_name", "expected_ids", "other_ids"),
    [
        ("000003", ["north-000000", "north-17"], ["north-2-000000", "north-gate2", "b-north-000000", "south-000000"]),
        ("scan-3", ["north-scan-10"], ["north-east-scan-10"]),
        ("renamed_3", ["north-000000"], ["north-2-000000", "north-gate"]),
    ],
)
def test_submap_ids_of_other_sequences_are_not_matched(scan_name, expected_ids, other_ids):
    sequence = ScanSequence("north", [PosedScan(Path(f"{scan_name}.bin"), np.eye(4))])
    assert find_sequence_submap_ids([*expected_ids, *other_ids], sequence, "") == set(expected_ids)
    assert find_sequence_submap_ids([f"a{id}" for id in expected_ids], sequence, "a") == {
        f"a{id}" for id in expected_ids
    }


def test_build_replace_deletes_only_the_stale_submaps_of_its_sequence(embedded_map_server, map_name, tmp_path):
    def run_build(*flags, ok=True):
        return run_pointserve_cli(
            "map",
            "build",
            map_name,
            sequence_directory,
            *flags,
            "--server",
            embedded_map_server.address,
            "--api-key",
            "writer",
            ok=ok,
        )

    sequence_directory = write_sequence(tmp_path / "north", 3)
    with embedded_map_server.create_client("writer") as client:
        # An earlier build with wrong rotations and one more scan, and a sequence whose name extends this one's.
        for seed in range(4):
            client.put_submap(
                map_name,
                f"north-{seed:06}",
                generate_submap(seed),
                get_submap_pose(seed) @ make_rigid_transform(make_yaw_rotation(1.0)),
            )
        client.put_submap(map_name, "north-2-000003", generate_submap(7), get_submap_pose(7))
        assert "with another rotation" in run_build(ok=False).stderr

        (sequence_directory / "velodyne/000002.npy").write_bytes(b"\x93NUMPY")
        assert "deleted 2 submaps" in run_build("--replace", ok=False).stdout
        assert set(client.submaps(map_name)) == {"north-000000", "north-000001", "north-2-000003"}
        assert_located(client.locate(map_name, generate_query(1)), 1)

        (sequence_directory / "velodyne/000001.npy").write_bytes(b"\x93NUMPY")
        assert "deleted 0 submaps" in run_build("--replace", ok=False).stdout


def test_requests_succeed_during_import_replace(map_client, map_name, tmp_path):
    def replace_map():
        for _ in range(12):
            map_client.import_map(map_name, tmp_path / "map.psmap", replace=True)

    populate_map(map_client, map_name, range(2))
    map_client.export_map(map_name, tmp_path / "map.psmap")
    points = generate_query(1)
    with ThreadPoolExecutor(1) as executor:
        imports = executor.submit(replace_map)
        while not imports.done():
            assert_located(map_client.locate(map_name, points), 1)
            assert set(map_client.submaps(map_name)) == {"s0", "s1"}
            assert map_name in [summary["name"] for summary in map_client.maps()]
        imports.result()
