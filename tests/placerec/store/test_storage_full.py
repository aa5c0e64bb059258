"""A full store rejects writes with `StorageFull`, loses no data, and still serves reads."""

import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import pytest
from redis import Redis as RedisClient

from pointserve import errors
from pointserve.errors import StorageFull
from pointserve_placerec.store import open_store
from pointserve_placerec.store.archive import ArchiveReader, write_archive
from pointserve_placerec.store.base import Submap
from tests.support.redis_server import RedisServer
from tests.support.servers import CLI_COMMAND, ROOT, Server, run_pointserve_cli, wait_until
from tests.support.synthetic_map import LOCATE_ONLY, assert_located, generate_query, populate_map

pytest_plugins = ["tests.support.map_fixtures"]

SMALL_MAP_FILE = ROOT / "tests/compatibility/format-1.psmap"
DISK_SIZE_MIB = 24
MOUNT_SCRIPT = f'mount -t tmpfs -o size={DISK_SIZE_MIB}m tmpfs "$0" && echo mounted && read _'
INTEGRITY_CHECK_SCRIPT = (
    "import sqlite3, sys; db = sqlite3.connect(sys.argv[1]); print(*db.execute('PRAGMA quick_check')); db.close()"
)


class Disk(NamedTuple):
    path: Path  # for any process that does not resolve links, as SQLite does
    enter_command: list[str]  # a command prefix, under which the disk is at `mount_point`
    mount_point: Path

    def fill_free_space(self):
        with suppress(OSError), (self.path / "other").open("ab", buffering=0) as file:
            while True:
                file.write(bytes(1 << 20))
        assert shutil.disk_usage(self.path).free == 0


@pytest.fixture
def disk(tmp_path):
    """A small tmpfs, in the mount namespace of an idle process."""
    if not shutil.which("unshare"):
        pytest.skip("needs Linux's unshare, to mount a small disk")
    (directory := tmp_path / "disk").mkdir()
    command = ["unshare", "--map-root-user", "--mount", "sh", "-c", MOUNT_SCRIPT, directory]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as namespace_process:
        if not namespace_process.stdout.readline():
            pytest.skip("needs the right to make a mount namespace")
        enter_command = ["nsenter", f"--target={namespace_process.pid}", "--user", "--mount", "--preserve-credentials"]
        yield Disk(Path(f"/proc/{namespace_process.pid}/root{directory}"), enter_command, directory)


@pytest.fixture(scope="module")
def large_map_file(tmp_path_factory):
    """A map file that is larger than the disk."""
    store = open_store(None, directory := tmp_path_factory.mktemp("large"))
    reader = ArchiveReader()
    submap, _ = reader.feed(SMALL_MAP_FILE.read_bytes())
    staging_key = store.create_staging_map(reader.compressor)
    store.write_submaps(
        staging_key, [submap._replace(id=str(i)) for i in range((DISK_SIZE_MIB << 20) // len(submap.codes))]
    )
    (directory / "large.psmap").write_bytes(b"".join(write_archive(store, staging_key)))
    return directory / "large.psmap"


def start_gateway(triton, *flags, enter_command=()):
    command = (*enter_command, *CLI_COMMAND, "serve", "--port", 0, "--grpc-port", 0)
    server = Server(*LOCATE_ONLY, "--triton", triton.address, *flags, command=command)
    wait_until(server.is_ready)
    return server


def assert_reads_succeed(client, tmp_path):
    assert [(summary["name"], summary["submaps"]) for summary in client.maps()] == [("town", 2)]
    assert_located(client.locate("town", generate_query(1)), 1)
    assert len(client.submap("town", "s0")["points"])
    client.export_map("town", tmp_path / "town.psmap")


def assert_writes_rejected(client, message_pattern):
    for name in ("town", "new"):
        with pytest.raises(StorageFull, match=message_pattern):
            populate_map(client, name, [2])


def test_full_sqlite_disk_rejects_writes_and_serves_reads(locate_triton, disk, large_map_file, tmp_path):
    flags = "--data", disk.mount_point
    with (
        start_gateway(locate_triton, *flags, enter_command=disk.enter_command) as server,
        server.create_client() as client,
    ):
        populate_map(client, "town", [0])
        with pytest.raises(StorageFull, match="disk"):
            client.import_map("town", large_map_file, replace=True)
        populate_map(client, "town", [1])  # in the space that the failed import released
        disk.fill_free_space()
        assert_writes_rejected(client, "disk")
        assert server.http.put("/v1/maps/new", content=SMALL_MAP_FILE.read_bytes()).status_code == 507
        assert_reads_succeed(client, tmp_path)
        (disk.path / "other").unlink()
        server.process.terminate()
        server.process.wait()

    # As after a clean exit, there is now no shared-memory file, and then no space to create one.
    command = [*disk.enter_command, sys.executable, "-c", INTEGRITY_CHECK_SCRIPT, disk.mount_point / "maps.sqlite"]
    integrity_check = subprocess.run(command, capture_output=True)
    assert b"'ok'" in integrity_check.stdout and [path.name for path in disk.path.iterdir()] == ["maps.sqlite"]
    disk.fill_free_space()
    with (
        start_gateway(locate_triton, *flags, enter_command=disk.enter_command) as server,
        server.create_client() as client,
    ):
        assert_reads_succeed(client, tmp_path)
        assert_writes_rejected(client, "disk")
        (disk.path / "other").unlink()
        populate_map(client, "town", [2])
        assert_located(client.locate("town", generate_query(2)), 2)


@pytest.mark.usefixtures("has_redis")
def test_full_redis_rejects_writes_and_serves_reads(locate_triton, disk, large_map_file, tmp_path):
    with (
        RedisServer(disk.path) as redis,
        start_gateway(locate_triton, "--redis", redis.url) as server,
        server.create_client(retries=0) as client,
    ):
        populate_map(client, "town", range(2))
        admin, store = RedisClient.from_url(redis.url), open_store(redis.url, None)
        keys = {*admin.keys()}
        admin.config_set("maxmemory", "10mb")
        with pytest.raises(StorageFull, match="maxmemory"):
            client.import_map("town", large_map_file, replace=True)
        assert {*admin.keys()} == keys

        store.prune_descriptors(
            store.get_metadata("town").key, "another model"
        )  # so that the first query has descriptors to store
        admin.config_set("maxmemory", 1)
        assert_writes_rejected(client, "maxmemory")
        assert_reads_succeed(client, tmp_path)
        admin.config_set("maxmemory", 0)
        assert client.reindex("town")["indexed"] == client.map("town")["indexed"] == 2

        disk.fill_free_space()
        with pytest.raises(errors.Unavailable, match="disk is full"):  # Redis exits rather than acknowledge it
            populate_map(client, "town", [2])
        redis.process.wait()
        with redis.restart():
            assert_reads_succeed(client, tmp_path)
            (disk.path / "other").unlink()
            populate_map(client, "town", [2])


@pytest.mark.usefixtures("has_redis")
def test_relaxed_redis_reports_full_disk(disk):
    with RedisServer(disk.path, "--appendfsync", "everysec") as redis:
        store = open_store(f"{redis.url}?durability=relaxed", None)
        key = store.create_staging_map(b"compressor")
        disk.fill_free_space()
        with pytest.raises(StorageFull, match="disk"):
            for index in range(1000):
                store.write_submaps(key, [Submap(str(index), b"record", bytes(9000), {})])
        assert store.get_compressor(key) == b"compressor"


def test_failed_export_keeps_existing_file(embedded_map_server, disk):
    (file := disk.path / "town.psmap").write_bytes(b"older")
    disk.fill_free_space()
    export_result = run_pointserve_cli(
        "map", "export", "town", file, "--server", embedded_map_server.address, "--api-key", "reader", ok=False
    )
    assert "No space left" in export_result.stderr
    assert file.read_bytes() == b"older" and {path.name for path in disk.path.iterdir()} == {"other", file.name}
