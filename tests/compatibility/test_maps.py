"""Maps that earlier releases stored. Never rewrite these files: add new ones for a new format.

Each holds the synthetic submaps 0 and 1. In the two stores, a submap was also replaced and another deleted. A map
carries its own compressor and its descriptors are recomputed on demand, so no test depends on the bundled weights.
"""

import shutil
from pathlib import Path

import numpy as np
import pytest
from scipy.spatial import KDTree

from pointserve_placerec.store.archive import ArchiveReader
from tests.support.redis_server import RedisServer
from tests.support.servers import Server, wait_until
from tests.support.synthetic_map import (
    LOCATE_ONLY,
    assert_located,
    generate_query,
    generate_submap,
    get_submap_pose,
    populate_map,
    write_perturbed_model,
)

pytest_plugins = ["tests.support.map_fixtures"]

FIXTURE_DIRECTORY, STORED_MAP_NAME = Path(__file__).parent, "Zürich 北"


def read_map_file(path):
    reader = ArchiveReader()
    submaps = [item[:3] for item in reader.feed(path.read_bytes())]
    reader.finish()
    return reader.compressor, submaps


def assert_map_is_usable(client, name, output_directory):
    assert [(item["format"], item["submaps"]) for item in client.maps() if item["name"] == name] == [(1, 2)]
    assert {id: position.tolist() for id, position in client.submaps(name).items()} == {
        f"s{seed}": get_submap_pose(seed)[:3, 3].tolist() for seed in (0, 1)
    }
    client.export_map(name, output_directory / "exported")
    assert read_map_file(output_directory / "exported") == read_map_file(FIXTURE_DIRECTORY / "format-1.psmap")
    submap = client.submap(name, "s1")
    assert np.array_equal(submap["pose"], get_submap_pose(1))
    assert KDTree(submap["points"]).query(generate_submap(1))[0].mean() < 0.3
    assert_located(client.locate(name, generate_query(1)), 1)
    populate_map(client, name, [3])
    assert_located(client.locate(name, generate_query(3)), 3)
    client.delete_map(name)
    assert name not in [item["name"] for item in client.maps()]


def test_format_1_file_imports(map_client, map_name, tmp_path):
    map_client.import_map(map_name, FIXTURE_DIRECTORY / "format-1.psmap")
    assert_map_is_usable(map_client, map_name, tmp_path)


@pytest.mark.parametrize("has_other_weights", [False, True])
def test_format_1_sqlite_store_opens(tmp_path, has_other_weights):
    model_flags = ["--models", write_perturbed_model(tmp_path / "models")] if has_other_weights else []
    shutil.copy(FIXTURE_DIRECTORY / "format-1.sqlite", tmp_path / "maps.sqlite")
    with Server(*LOCATE_ONLY, "--data", tmp_path, *model_flags) as server, server.create_client() as client:
        assert_map_is_usable(client, STORED_MAP_NAME, tmp_path)


@pytest.mark.usefixtures("has_redis")
def test_format_1_redis_store_opens(locate_triton, tmp_path):
    shutil.copy(FIXTURE_DIRECTORY / "format-1.rdb", tmp_path / "dump.rdb")
    with (
        RedisServer(tmp_path, "--appendonly", "no") as redis,
        Server(*LOCATE_ONLY, "--triton", locate_triton.address, "--redis", f"{redis.url}?durability=relaxed") as server,
        server.create_client() as client,
    ):
        wait_until(server.is_ready)
        assert_map_is_usable(client, STORED_MAP_NAME, tmp_path)
