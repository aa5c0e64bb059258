"""An acknowledged write survives a crash of Redis, and maps.sqlite alone is complete after a clean exit."""

import re
import shutil
import signal
import subprocess
import sys

import pytest
from redis import Redis as RedisClient

from pointserve.errors import InvalidInput, Unavailable
from pointserve_placerec.store import open_store
from pointserve_placerec.store.base import Submap, encode_pose
from pointserve_placerec.store.redis_durability import SETUP_INSTRUCTIONS
from tests.support.redis_server import RedisServer
from tests.support.servers import CLI_COMMAND, ROOT, Process, Server, find_free_port, make_clean_environment, wait_until
from tests.support.synthetic_map import LOCATE_ONLY, get_submap_pose, populate_map, write_sequence

pytest_plugins = ["tests.support.map_fixtures"]

FIRST_SUBMAP, SECOND_SUBMAP = (Submap(id, encode_pose(get_submap_pose(0)), b"codes", {}) for id in "ab")


def create_map(store):
    store.write_submaps(key := store.create_staging_map(b"compressor"), [FIRST_SUBMAP])
    store.publish_map(key, "town")
    return key


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("CONFIG SET appendonly no", "not append-only"),
        ("CONFIG SET appendfsync everysec", "appendfsync everysec"),
        ("CONFIG SET no-appendfsync-on-rewrite yes", "no-appendfsync-on-rewrite yes"),
        ("ACL SETUSER default -config -info", "cannot be verified"),
    ],
)
def test_non_durable_redis_rejects_writes_unless_relaxed(redis_server, command, cause):
    store = open_store(redis_server.url, None)
    key = create_map(store)
    assert store.check_durability() == []
    RedisClient.from_url(redis_server.url).execute_command(*command.split())
    for operation in (
        store.check_durability,
        lambda: store.write_submaps(key, [SECOND_SUBMAP]),
        lambda: store.delete_submap(key, "a"),
        lambda: store.prune_descriptors(key, "model"),
        lambda: store.publish_map(key, "other"),
        lambda: store.delete_map(key),
    ):
        with pytest.raises(Unavailable, match=f"{cause}.*durability=relaxed"):
            operation()
    assert store.read_submaps(key, ["a", "b"]) == [FIRST_SUBMAP]

    relaxed_store = open_store(f"{redis_server.url}/0?client_name=test&durability=relaxed", None)
    assert cause in relaxed_store.check_durability()[0]
    relaxed_store.write_submaps(key, [SECOND_SUBMAP])
    assert store.read_submaps(key, ["a", "b"]) == [FIRST_SUBMAP, SECOND_SUBMAP]


def test_unknown_durability_value_is_rejected():
    with pytest.raises(InvalidInput, match="strict or relaxed"):
        open_store(f"redis://127.0.0.1:{find_free_port()}?durability=off", None)


def test_documented_setup_keeps_existing_data_across_a_crash(has_redis, tmp_path):
    port, config_path = find_free_port(), tmp_path / "redis.conf"
    config_path.write_text(f"bind 127.0.0.1\nport {port}\ndir {tmp_path}\n")
    url, setup = f"redis://127.0.0.1:{port}", re.search(r"CONFIG SET [^,]*", SETUP_INSTRUCTIONS)[0]
    assert setup in (ROOT / "docs/maps.md").read_text()
    store, admin = open_store(url, None), RedisClient.from_url(url)
    with Process(["redis-server", config_path]) as server:
        server.wait_for_line("Ready to accept connections")
        key = create_map(open_store(f"{url}?durability=relaxed", None))
        admin.config_set("rdb-key-save-delay", 100_000)  # microseconds: the write below arrives during the rewrite
        admin.execute_command(*setup.split())
        store.write_submaps(key, [SECOND_SUBMAP])
        assert admin.info()["aof_rewrite_in_progress"] == 0
        admin.config_rewrite()
    with Process(["redis-server", config_path]) as server:
        server.wait_for_line("Ready to accept connections")
        assert open_store(url, None).read_submaps(key, ["a", "b"]) == [FIRST_SUBMAP, SECOND_SUBMAP]


def test_write_is_acknowledged_only_after_replication(redis_server, tmp_path, monkeypatch):
    store, admin = open_store(redis_server.url, None), RedisClient.from_url(redis_server.url)
    admin.config_set("repl-diskless-sync-delay", 0)
    (tmp_path / "replica").mkdir()
    with RedisServer(tmp_path / "replica", "--replicaof", "127.0.0.1", redis_server.port) as replica:
        wait_until(lambda: admin.info().get("slave0", {}).get("state") == "online")
        key = create_map(store)
        assert RedisClient.from_url(replica.url).hget("pointserve:maps", "town") == key.encode()
        replica.process.send_signal(signal.SIGSTOP)
        monkeypatch.setattr("pointserve_placerec.store.redis.REPLICATION_TIMEOUT_MS", 100)
        with pytest.raises(Unavailable, match="did not confirm"):
            store.write_submaps(key, [SECOND_SUBMAP])


def count_submaps_in_copy(data_directory, copy_directory):
    copy_directory.mkdir()
    shutil.copy(data_directory / "maps.sqlite", copy_directory)
    return open_store(None, copy_directory).get_metadata("town").submap_count


def test_sqlite_file_is_complete_after_server_exit(tmp_path):
    with Server(*LOCATE_ONLY, "--data", tmp_path / "data") as server:
        with server.create_client() as client:
            populate_map(client, "town", range(2))
        server.process.terminate()
        assert server.process.wait() == 0
    assert count_submaps_in_copy(tmp_path / "data", tmp_path / "copy") == 2


@pytest.mark.parametrize("stop_signal", [signal.SIGTERM, signal.SIGINT])
def test_sqlite_file_is_complete_after_interrupted_build(tmp_path, stop_signal):
    data_directory = tmp_path / "data"
    command = [*CLI_COMMAND, "map", "build", "town", write_sequence(tmp_path / "drive", 12), "--data", data_directory]
    store = open_store(None, data_directory)  # its open connection prevents SQLite's own checkpoint on close
    # A background job inherits an ignored SIGINT. `preexec_fn` would reset it too, but forking is unsafe beside gRPC.
    reset_signal = "import os, signal, sys; signal.signal(2, signal.SIG_DFL); os.execv(sys.argv[1], sys.argv[1:])"
    options = {"env": make_clean_environment(), "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", reset_signal, *command], **options) as build:
        wait_until(lambda: store.get_metadata("town") or build.poll() is not None, 180)
        assert store.get_metadata("town"), build.communicate()[1]
        build.send_signal(stop_signal)
        assert "Traceback" not in build.communicate()[1]
    assert build.returncode == 128 + stop_signal
    assert count_submaps_in_copy(data_directory, tmp_path / "copy") == store.get_metadata("town").submap_count
