"""The `Store` contract, on every implementation."""

import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from redis import Redis as RedisClient

from pointserve.errors import InvalidInput, NotFound, StorageFull, Unavailable
from pointserve_placerec.maps.index_replica import IndexReplica
from pointserve_placerec.store import open_store
from pointserve_placerec.store.archive import ArchiveReader, write_archive
from pointserve_placerec.store.base import Submap, check_name, decode_poses, encode_pose
from pointserve_placerec.store.memory import InMemoryStore
from tests.support.redis_server import RedisServer

pytest_plugins = ["tests.support.map_fixtures"]

UNUSUAL_NAMES = [
    "a",
    "A",
    "a:b",
    "*",
    "{a}",
    "a b",
    "%s",
    "'; DROP TABLE maps; --",
    "..\\up",
    "Zürich 北",
    "0",
    "00",
    "1e3",
]


@pytest.fixture(params=["memory", "sqlite", "redis"])
def connect_store(request, tmp_path):
    if request.param == "memory":
        memory_store = InMemoryStore()
        return lambda: memory_store
    url = request.getfixturevalue("redis_server").url if request.param == "redis" else None
    return lambda: open_store(url, tmp_path)


@pytest.fixture
def store(connect_store):
    return connect_store()


@pytest.fixture
def key(store):
    new_key = store.create_staging_map(b"compressor\0\xff")
    assert store.publish_map(new_key, "town")
    return new_key


def make_submap(id, codes=b"codes\0\xff", x=0.0, **descriptors):
    pose = np.eye(4)
    pose[0, 3] = x
    return Submap(id, encode_pose(pose), codes, descriptors)


def test_submap_round_trips(store, key):
    submap = make_submap("s", x=5_735_001.123456789, old=b"\0\1", new=b"\2")
    store.write_submaps(key, [submap])
    assert store.read_submaps(key, ["absent", "s"], ["old", "new", "other"]) == [submap]
    assert store.read_submaps(key, ["s"]) == [submap._replace(descriptors={})]
    assert decode_poses([submap.record])[0, 0].tolist() == [1, 0, 0, 5_735_001.123456789]
    assert (store.get_compressor(key), store.count_descriptors(key)) == (b"compressor\0\xff", {"old": 1, "new": 1})
    assert (store.get_metadata("town").submap_count, store.get_metadata("town").format) == (1, 1)


def test_repeated_writes_are_idempotent(store, key):
    store.write_submaps(key, [make_submap("s", old=b"1", new=b"2")])
    original_metadata = store.get_metadata("town")
    store.write_submaps(key, [make_submap("s", new=b"2")])
    assert store.publish_map(key, "town") and store.publish_map(key, "town", replace=True)
    assert not store.delete_submap(key, "absent")
    assert (store.get_metadata("town"), store.count_descriptors(key)) == (original_metadata, {"old": 1, "new": 1})


def test_descriptors_are_dropped_with_their_codes(store, key):
    store.write_submaps(key, [make_submap(id, old=b"1") for id in "abc"])
    store.write_submaps(key, [make_submap("a", b"other codes", new=b"2")])
    store.delete_submap(key, "b")
    store.write_submaps(key, [make_submap(id, late=b"3") for id in "abc"], only_descriptors=True)
    submaps = store.read_submaps(key, "abc", ["old", "new", "late"])
    assert submaps == [make_submap("a", b"other codes", new=b"2"), make_submap("c", old=b"1", late=b"3")]


def test_replaying_change_log_gives_current_state(connect_store, store, key):
    rng, other_store, expected_descriptors, replayed_descriptors, version = random.Random(0), connect_store(), {}, {}, 0
    for step in range(200):
        id = str(rng.randrange(12))
        if rng.random() < 0.3:
            assert store.delete_submap(key, id) == bool(expected_descriptors.pop(id, None))
        else:
            expected_descriptors[id] = b"%d" % step
            store.write_submaps(key, [make_submap(id, x=step, model=expected_descriptors[id])])
        if step % 9 == 0:
            while changes := other_store.read_changes(key, version, 4, "model"):
                replayed_descriptors |= {change.id: change.record and change.descriptor for change in changes}
                version = changes[-1].version
            assert {
                id: descriptor for id, descriptor in replayed_descriptors.items() if descriptor
            } == expected_descriptors
            assert other_store.get_metadata("town")[2:] == (version, len(expected_descriptors))


def test_replica_detects_missed_tombstone(store, key, monkeypatch):
    monkeypatch.setattr(f"{type(store).__module__}.MAX_TOMBSTONE_COUNT", 5)
    store.write_submaps(key, [make_submap("kept"), make_submap("missed"), make_submap("last")])
    replica = IndexReplica("model")
    assert replica.sync(store, "town", key)
    store.delete_submap(key, "missed")
    for index in range(40):
        store.write_submaps(key, [make_submap(str(index))])
        store.delete_submap(key, str(index))
        assert len(store.read_changes(key, 0, 100)) <= 2 + 5
    assert not replica.sync(store, "town", key)
    assert (new_replica := IndexReplica("model")).sync(store, "town", key) and new_replica.missing_descriptor_ids == {
        "kept",
        "last",
    }


def test_prune_keeps_only_one_digest(store, key):
    store.write_submaps(key, [make_submap("a", old=b"1", new=b"2"), make_submap("b", old=b"1")])
    store.prune_descriptors(key, "new")
    assert store.count_descriptors(key) == {"new": 1}
    assert store.read_submaps(key, "ab", ["old", "new"]) == [make_submap("a", new=b"2"), make_submap("b")]


def test_concurrent_writers_lose_nothing_and_publish_once(connect_store):
    def write_concurrently(writer):
        store = connect_store()
        is_published = store.publish_map(store.create_staging_map(b""), "shared")
        for i in range(10):
            store.write_submaps(
                store.get_metadata("shared").key, [make_submap(f"{writer}-{i}"), make_submap("same", x=writer)]
            )
        return is_published

    with ThreadPoolExecutor(6) as executor:
        assert sum(executor.map(write_concurrently, range(6))) == 1
    metadata = connect_store().get_metadata("shared")
    assert (
        metadata.submap_count
        == len({change.version for change in connect_store().read_changes(metadata.key, 0, 100)})
        == 61
    )


def test_staging_map_is_invisible_until_published(store, key):
    store.write_submaps(key, [make_submap("old")])
    staging_key = store.create_staging_map(b"second")
    store.write_submaps(staging_key, [make_submap("a"), make_submap("b")])
    assert not store.publish_map(staging_key, "town")
    assert (store.list_names(), store.get_metadata("town").key) == (["town"], key)
    assert store.publish_map(staging_key, "town", replace=True)
    store.delete_map(staging_key, only_staging=True)
    assert (store.get_metadata("town").key, store.get_metadata("town").submap_count) == (staging_key, 2)
    for stale_call in (
        lambda: store.write_submaps(key, [make_submap("x")]),
        lambda: store.read_submaps(key, "x"),
        lambda: store.publish_map(key, "x"),
    ):
        with pytest.raises(NotFound):
            stale_call()


def test_abandoned_staging_map_expires(store, key, monkeypatch):
    abandoned = store.create_staging_map(b"")
    store.create_staging_map(b"")
    assert store.get_compressor(abandoned) == b""
    monkeypatch.setattr(f"{type(store).__module__}.STAGING_TIMEOUT_S", -1)
    store.create_staging_map(b"")
    with pytest.raises(NotFound):
        store.get_compressor(abandoned)
    assert store.get_compressor(key)


def test_names_are_not_interpreted(store):
    for name in UNUSUAL_NAMES:
        new_key = store.create_staging_map(name.encode())
        store.write_submaps(new_key, [make_submap(id, name.encode()) for id in UNUSUAL_NAMES])
        assert store.publish_map(new_key, check_name(name))
    store.delete_map(store.get_metadata("*").key)
    assert store.list_names() == sorted({*UNUSUAL_NAMES} - {"*"})
    for name in store.list_names():
        assert store.read_submaps(store.get_metadata(name).key, UNUSUAL_NAMES) == [
            make_submap(id, name.encode()) for id in UNUSUAL_NAMES
        ]


@pytest.mark.parametrize("name", ["", ".", "..", "a/b", "a\n", "\0", "\ud800", "x" * 201])
def test_check_name_rejects_invalid_path_segment(name):
    with pytest.raises(InvalidInput, match="cannot name"):
        check_name(name)


def test_export_lists_every_submap_once_during_writes(store, key):
    store.write_submaps(key, [make_submap(str(i), x=i, model=b"d") for i in range(600)])
    reader, submaps = ArchiveReader(), []
    for chunk_index, chunk in enumerate(write_archive(store, key)):
        submaps += reader.feed(chunk)
        store.write_submaps(key, [make_submap("0", x=-chunk_index), make_submap("599", x=-chunk_index)])
    reader.finish()
    assert sorted(int(item.id) for item in submaps) == list(range(600))
    assert make_submap("300", x=300, model=b"d") in submaps


def test_archive_reader_rejects_truncation_and_corruption(tmp_path):
    store = open_store(None, tmp_path)
    key = store.create_staging_map(b"compressor")
    store.write_submaps(key, [make_submap("a", model=b"d"), make_submap("b")])
    valid_file = b"".join(write_archive(store, key))
    flipped = [valid_file[:i] + bytes([valid_file[i] ^ 0x41]) + valid_file[i + 1 :] for i in range(len(valid_file))]
    for content in [*flipped, *(valid_file[:i] for i in range(len(valid_file))), valid_file + b"\0"]:
        with pytest.raises(InvalidInput):
            reader = ArchiveReader()
            reader.feed(content)
            reader.finish()


def test_newer_format_is_rejected_with_upgrade_hint():
    with pytest.raises(InvalidInput, match="upgrade"):
        decode_poses([b"\2" + make_submap("s").record[1:] + b"more"])


def test_full_redis_rejects_writes_atomically_and_allows_deletes(redis_server):
    store, admin = open_store(redis_server.url, None), RedisClient.from_url(redis_server.url)
    key = store.create_staging_map(b"")
    store.write_submaps(key, [make_submap("a", model=b"d"), make_submap("b")])
    store.publish_map(key, "town")
    admin.config_set("maxmemory", 1)
    with pytest.raises(StorageFull, match="full"):
        store.write_submaps(key, [make_submap("a", b"other"), make_submap("c")])
    assert store.delete_submap(key, "b")
    assert store.read_submaps(key, "abc", ["model"]) == [make_submap("a", model=b"d")]
    store.delete_map(key)
    assert admin.keys() == []


def test_unsafe_redis_configuration_is_reported(has_redis, tmp_path):
    with RedisServer(tmp_path, "--appendonly", "no", "--requirepass", "secret") as redis:
        url = redis.url.replace("//", "//:secret@")
        assert "append-only" in open_store(f"{url}?durability=relaxed", None).check_durability()[0]
        RedisClient.from_url(url).config_set("maxmemory", "1gb", "maxmemory-policy", "allkeys-lru")
        with pytest.raises(Unavailable, match="evicts"):
            open_store(url, None).check_durability()
        with pytest.raises(Unavailable, match="rejected the password"):
            open_store(url.replace("secret", "wrong"), None).list_names()


def test_replica_detects_write_lost_in_failover(redis_server, tmp_path):
    (tmp_path / "standby").mkdir()
    with RedisServer(tmp_path / "standby") as standby:
        store, replica = open_store(redis_server.url, None), IndexReplica("model")
        store.publish_map(key := store.create_staging_map(b""), "town")
        store.write_submaps(key, [make_submap("a"), make_submap("b")])
        primary_admin, standby_admin = (RedisClient.from_url(item.url) for item in (redis_server, standby))
        for item in primary_admin.scan_iter():
            standby_admin.restore(item, 0, primary_admin.dump(item))
        store.write_submaps(key, [make_submap("a", x=1)])  # which leaves the count as it was
        assert replica.sync(store, "town", key)

        primary_admin.replicaof("127.0.0.1", standby.port)
        with pytest.raises(Unavailable, match="read-only replica"):
            store.write_submaps(key, [make_submap("c")])
        promoted = open_store(standby.url, None)
        promoted.write_submaps(key, [make_submap("c")])
        assert not replica.sync(promoted, "town", key) and not replica.is_current(promoted.get_metadata("town"))
