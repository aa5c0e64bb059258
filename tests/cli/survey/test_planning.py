import numpy as np
import pytest

from pointserve_cli.survey.grid import TileGrid, list_quadrants, list_zones
from pointserve_cli.survey.groups import group_files, read_headers
from pointserve_cli.survey.shards import Shard, assign_files
from tests.support.surveys import ORIGIN, write_las


@pytest.mark.parametrize(
    ("squares", "expected_groups"),
    [
        ({"a": (0, 25832), "b": (100, 25832), "c": (400, 25832)}, ["a b", "c"]),
        ({"a": (0, None), "b": (100, None)}, ["a b"]),
        ({"a": (0, 25832), "b": (100, 25833)}, ["a", "b"]),
        ({"a": (-ORIGIN[0], None), "b": (100 - ORIGIN[0], None)}, ["a", "b"]),  # local coordinates
        ({"a": (0, 25832), "b": (70, 25832), "c": (170, 25832), "d": (270, 25832)}, ["a", "b", "c d"]),
        ({"1/a": (0, 25832), "1/b": (100, 25832), "2/c": (0, 25832), "2/d": (100, 25832)}, ["a b", "c d"]),
    ],
)
def test_only_adjoining_files_share_a_group(tmp_path, squares, expected_groups):
    corners = np.array([[0, 0, 0, 0], [99.9, 99.9, 5, 0]]) + np.array([*ORIGIN, 0])
    paths = [
        write_las(tmp_path / f"{name}.las", corners + np.array([x, 0, 0, 0]), epsg)
        for name, (x, epsg) in squares.items()
    ]
    groups = group_files(read_headers(paths))
    assert sorted(" ".join(file.location.stem for file in group) for group in groups) == expected_groups


def test_shards_cover_each_file_once():
    rng = np.random.default_rng(0)
    for _ in range(200):
        file_count, shard_count = rng.integers(1, 9, 2).tolist()
        sizes, is_divisible = rng.integers(0, 100, file_count).tolist(), (rng.random(file_count) < 0.5).tolist()
        shards = [assign_files(sizes, is_divisible, Shard(number, shard_count)) for number in range(shard_count)]
        assert all(shards) or not any(is_divisible)
        for index in range(file_count):
            parts = [shard[index] for shard in shards if index in shard]
            assert parts and parts == [Shard(number, len(parts)) for number in range(len(parts))]
            assert is_divisible[index] or len(parts) == 1


def test_tiles_hold_the_points_within_their_bounds():
    xyz = np.random.default_rng(0).uniform(-200, 200, (3000, 3))
    grid = TileGrid(np.diag([0.3048] * 3), np.array([-5.0, 3.0]), 32.0, 8.0)
    zones, cores = grid.find_zones(xyz), grid.find_cores(xyz)
    for key in np.unique(cores).tolist():
        low, high = grid.get_bounds(key)
        is_inside = ((xyz[:, :2] * 0.3048 >= low) & (xyz[:, :2] * 0.3048 < high)).all(axis=1)
        assert np.array_equal(np.isin(zones, list_zones(key)), is_inside) and is_inside[cores == key].all()
        assert np.array_equal(np.isin(grid.halve_side().find_cores(xyz), list_quadrants(key)), cores == key)
