"""Maps persist across crashes and model changes, and are consistent across gateways."""

import shutil
import signal
import subprocess

import numpy as np
import pytest
from redis import Redis as RedisClient

from pointserve import errors
from pointserve_placerec.maps.operations import MAX_LAZY_REINDEX_COUNT
from pointserve_placerec.store import open_store
from pointserve_placerec.store.archive import write_archive
from pointserve_placerec.store.base import encode_pose
from tests.support.redis_server import RedisServer
from tests.support.servers import CLI_COMMAND, Server, make_clean_environment, run_pointserve_cli, wait_until
from tests.support.synthetic_map import (
    LOCATE_ONLY,
    assert_located,
    generate_query,
    generate_submap,
    get_submap_pose,
    populate_map,
    write_perturbed_model,
    write_sequence,
)

pytest_plugins = ["tests.support.map_fixtures"]


def start_gateway(triton, redis, *flags):
    server = Server(*LOCATE_ONLY, "--triton", triton.address, "--redis", redis.url, *flags)
    wait_until(server.is_ready)
    return server


def test_gateway_sees_other_gateways_writes_on_next_query(clustered_map_server, locate_triton, map_name):
    with (
        start_gateway(locate_triton, clustered_map_server.redis) as second_gateway,
        second_gateway.create_client() as reader,
        clustered_map_server.create_client("writer") as writer,
    ):
        populate_map(writer, map_name, [0])
        assert not reader.locate(map_name, generate_query(1)).located
        populate_map(writer, map_name, [1])
        assert_located(reader.locate(map_name, generate_query(1)), 1)
        writer.put_submap(map_name, "s1", generate_submap(1), get_submap_pose(8))
        assert_located(reader.locate(map_name, generate_query(1)), 1, get_submap_pose(8))
        writer.delete_submap(map_name, "s1")
        assert [match["submap"] for match in reader.locate(map_name, generate_query(1)).matches] in ([], ["s0"])
        writer.delete_map(map_name)
        populate_map(writer, map_name, [2])
        assert not reader.locate(map_name, generate_query(0)).located
        assert_located(reader.locate(map_name, generate_query(2)), 2)


def test_map_file_round_trips_between_stores(embedded_map_server, clustered_map_server, map_name, tmp_path):
    file = embedded_map_server.http.get("/v1/maps/town/export").content
    assert clustered_map_server.http.put(f"/v1/maps/{map_name}", content=file).json()["indexed"] == 4
    with clustered_map_server.create_client("reader") as client:
        assert_located(client.locate(map_name, generate_query(3)), 3)
        client.export_map(map_name, tmp_path / "again")
        assert (tmp_path / "again").read_bytes() == file
        with pytest.raises(errors.NotFound):
            client.export_map("absent", tmp_path / "again")
    assert [(path.name, path.read_bytes()) for path in tmp_path.iterdir()] == [("again", file)]


def test_failed_import_leaves_store_unchanged(clustered_map_server, tmp_path):
    store, admin = (
        open_store(clustered_map_server.redis.url, None),
        RedisClient.from_url(clustered_map_server.redis.url),
    )
    key, scratch_store = store.get_metadata("town").key, open_store(None, tmp_path)
    (submap,) = store.read_submaps(key, ["s0"])

    def build_map_file(compressor, count):
        staging_key = scratch_store.create_staging_map(compressor)
        scratch_store.write_submaps(staging_key, [submap._replace(id=str(i)) for i in range(count)])
        return b"".join(write_archive(scratch_store, staging_key))

    valid_file, original_keys = build_map_file(store.get_compressor(key), 1000), {*admin.keys()}
    for content in (valid_file[:-1], valid_file[:-100] + bytes(100), build_map_file(b"not a compressor", 1)):
        assert clustered_map_server.http.put("/v1/maps/town?replace=true", content=content).status_code == 400
        assert {*admin.keys()} == original_keys and store.get_metadata("town").key == key


def test_maps_remain_usable_after_weights_change(clustered_map_server, map_name, tmp_path):
    store, submap_count = open_store(clustered_map_server.redis.url, None), MAX_LAZY_REINDEX_COUNT + 8
    with clustered_map_server.create_client("writer") as old_client:
        populate_map(old_client, map_name, range(2))
        old_client.put_submap("large", "tiny", generate_submap(0)[::200], get_submap_pose(0))
        key = store.get_metadata("large").key
        (tiny_submap,) = store.read_submaps(key, ["tiny"], list(store.count_descriptors(key)))
        store.write_submaps(
            key,
            [tiny_submap._replace(id=str(i), record=encode_pose(get_submap_pose(i))) for i in range(1, submap_count)],
        )

        flags = "--models", write_perturbed_model(tmp_path), "--redis", clustered_map_server.redis.url
        with Server(*LOCATE_ONLY, *flags) as upgraded_server, upgraded_server.create_client() as new_client:
            assert new_client.map(map_name)["indexed"] == 0
            assert_located(new_client.locate(map_name, generate_query(1)), 1)
            assert np.allclose(
                new_client.submap(map_name, "s0")["points"], old_client.submap(map_name, "s0")["points"], atol=1e-4
            )
            populate_map(new_client, map_name, [2])
            assert_located(old_client.locate(map_name, generate_query(2)), 2)
            assert list(store.count_descriptors(store.get_metadata(map_name).key).values()) == [3, 3]

            with pytest.raises(errors.InvalidInput, match="map reindex"):
                new_client.locate("large", generate_query(0))
            assert upgraded_server.http.put("/v1/maps/large/index?limit=5").json()["indexed"] == 5
            assert (
                f"all {submap_count} submaps"
                in run_pointserve_cli("map", "reindex", "large", "--server", upgraded_server.address).stdout
            )
            assert new_client.map("large")["indexed"] == old_client.map("large")["indexed"] == submap_count

            run_pointserve_cli("map", "reindex", map_name, "--prune", "--server", upgraded_server.address)
            assert (new_client.map(map_name)["indexed"], old_client.map(map_name)["indexed"]) == (3, 0)
            assert old_client.reindex(map_name)["indexed"] == old_client.map(map_name)["indexed"] == 3


def test_build_resumes_after_redis_and_gateway_crash(locate_triton, redis_server, tmp_path):
    sequence_directory, count = write_sequence(tmp_path / "drive", 12), 12
    with start_gateway(locate_triton, redis_server) as server:
        command = [*CLI_COMMAND, "map", "build", "town", sequence_directory, "--server", server.address]
        with subprocess.Popen(command, env=make_clean_environment(), stdout=subprocess.PIPE, text=True) as build:
            wait_until(lambda: server.get_metric("pointserve_requests_total", task="put_submap", code="ok") >= 3)
            redis_server.kill()
            server.kill()
            build.send_signal(signal.SIGINT)
            acknowledged_count = int(build.communicate()[0].split()[1])
    with (
        redis_server.restart() as redis_server,
        start_gateway(locate_triton, redis_server) as server,
        server.create_client() as client,
    ):
        stored_positions = client.submaps("town")
        assert 1 <= acknowledged_count <= len(stored_positions) == client.map("town")["indexed"] < count
        resume_output = run_pointserve_cli(
            "map", "build", "town", sequence_directory, "--server", server.address
        ).stdout
        assert f"added {count - len(stored_positions)} submaps" in resume_output
        for seed in (0, len(stored_positions) - 1, count - 1):
            assert_located(client.locate("town", generate_query(seed)), seed)


def test_redis_outage_affects_only_map_routes(has_redis, tmp_path, scan):
    with RedisServer(tmp_path) as redis, Server("--tasks", "segment,locate", "--redis", redis.url) as server:
        with server.create_client(retries=0) as client:
            populate_map(client, "town", [0])
            shutil.copytree(tmp_path, tmp_path / "backup")
            populate_map(client, "town", [1])
            assert_located(client.locate("town", generate_query(1)), 1)
            redis.kill()
            for call in (
                client.maps,
                lambda: client.locate("town", generate_query(0)),
                lambda: populate_map(client, "town", [2]),
            ):
                with pytest.raises(errors.Unavailable, match="Redis"):
                    call()
            for path in ("", "/town", "/town/submaps", "/town/submaps/s0", "/town/export"):
                assert server.http.get(f"/v1/maps{path}").status_code == 503
            assert server.is_ready() and server.post(scan).is_success

            with RedisServer(
                tmp_path / "backup", port=redis.port
            ):  # the backup lacks a submap that the gateway has indexed
                client.put_submap("town", "again", generate_submap(1), get_submap_pose(7))
                assert_located(client.locate("town", generate_query(1)), 1, get_submap_pose(7))
                assert client.reindex("town")["submaps"] == 2
