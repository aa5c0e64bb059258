"""Maps in Redis. Each operation is one run of redis.lua, and so atomic in memory and in the append-only file."""

import secrets
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any

import redis
from redis import exceptions

from pointserve.errors import InvalidInput, PointserveError, StorageFull, Unavailable
from pointserve_placerec.store.base import (
    FORMAT_VERSION,
    MAX_TOMBSTONE_COUNT,
    STAGING_TIMEOUT_S,
    Change,
    MapMetadata,
    StaleMapKey,
    Submap,
)
from pointserve_placerec.store.redis_durability import (
    CONFIG_NAMES,
    OPT_OUT_INSTRUCTIONS,
    count_online_replicas,
    find_durability_problem,
    is_first_rewrite_pending,
    parse_durability,
)

SOCKET_TIMEOUT_S = 5  # after which Redis counts as unavailable
REPLICATION_TIMEOUT_MS = 2000


class RedisStore:
    def __init__(self, url: str) -> None:
        try:
            url, self._requires_durability = parse_durability(url)
            self._redis = redis.Redis.from_url(
                url, protocol=2, socket_timeout=SOCKET_TIMEOUT_S, socket_connect_timeout=SOCKET_TIMEOUT_S
            )
            self._redis.connection_pool.make_connection()  # checks the URL's options, and connects to nothing
        except (ValueError, TypeError):  # its message could show the password
            raise InvalidInput(
                "--redis must be a URL, as in redis://:PASSWORD@HOST:6379/0; its durability may be strict or relaxed"
            ) from None
        self._script = self._redis.register_script(Path(__file__).with_suffix(".lua").read_text())

    def list_names(self) -> list[str]:
        return sorted(name.decode() for name in self._run_script("list_names"))

    def get_metadata(self, name: str) -> MapMetadata | None:
        row = self._run_script("get_metadata", "", name)
        return MapMetadata(row[0].decode(), *map(int, row[1:])) if row else None

    def get_compressor(self, key: str) -> bytes:
        return bytes(self._run_script("get_compressor", key))

    def count_descriptors(self, key: str) -> dict[str, int]:
        return {digest.decode(): count for digest, count in self._run_script("count_descriptors", key) if count}

    def read_submaps(self, key: str, ids: Sequence[str], digests: Sequence[str] = ()) -> list[Submap]:
        return [
            Submap(
                id.decode(),
                record,
                codes,
                {digest: value for digest, value in zip(digests, descriptors, strict=True) if value},
            )
            for id, record, codes, *descriptors in self._run_script("read_submaps", key, len(digests), *digests, *ids)
        ]

    def read_changes(self, key: str, after: int, limit: int, digest: str = "") -> list[Change]:
        rows = self._run_script("read_changes", key, after, limit, digest)
        return [Change(version, id.decode(), record, descriptor) for version, id, record, descriptor in rows]

    def create_staging_map(self, compressor: bytes) -> str:
        key = secrets.token_hex(8)
        self._run_script("delete_abandoned_maps", "", STAGING_TIMEOUT_S)
        self._run_script("create_staging_map", key, FORMAT_VERSION, compressor)
        return key

    def write_submaps(self, key: str, submaps: Sequence[Submap], only_descriptors: bool = False) -> None:
        rows = ((*submap[:3], len(submap.descriptors), *chain(*submap.descriptors.items())) for submap in submaps)
        self._run_durably("write_submaps", key, int(only_descriptors), *chain.from_iterable(rows))

    def delete_submap(self, key: str, id: str) -> bool:
        return bool(self._run_durably("delete_submap", key, id, MAX_TOMBSTONE_COUNT))

    def prune_descriptors(self, key: str, digest: str) -> None:
        self._run_durably("prune_descriptors", key, digest)

    def publish_map(self, key: str, name: str, replace: bool = False) -> bool:
        return bool(self._run_durably("publish_map", key, name, int(replace)))

    def delete_map(self, key: str, only_staging: bool = False) -> None:
        (self._run_script if only_staging else self._run_durably)("delete_map", key, int(only_staging))

    def check_durability(self) -> list[str]:
        info = self._read_server_state(self._redis.info)
        # No map key has a TTL, so the volatile policies never evict one.
        if info.get("maxmemory") and info.get("maxmemory_policy", "").startswith("allkeys"):
            raise Unavailable("this Redis evicts keys, and so would lose maps; set its maxmemory-policy to noeviction")
        problem = self._check_persistence(info)
        return [problem] if problem else []

    def _check_persistence(self, info: dict[str, Any]) -> str | None:
        """Raise any durability problem as `Unavailable`, or return it under durability=relaxed."""
        problem = find_durability_problem(info, self._read_server_state(self._redis.config_get, *CONFIG_NAMES))
        if problem and self._requires_durability:
            raise Unavailable(f"{problem}. {OPT_OUT_INSTRUCTIONS}")
        return problem

    def _run_durably(self, operation: str, key: str, *arguments: Any) -> Any:
        """The configuration is read for each write, since CONFIG SET, a restart or a failover can change it."""
        if not self._requires_durability:
            return self._run_script(operation, key, *arguments)
        deadline = time.monotonic() + SOCKET_TIMEOUT_S
        while is_first_rewrite_pending(info := self._read_server_state(self._redis.info)):
            if time.monotonic() > deadline:
                raise Unavailable("Redis, which holds the maps, is creating its append-only file; retry in a moment")
            time.sleep(0.05)
        self._check_persistence(info)
        return self._run_script(operation, key, *arguments, replica_count=count_online_replicas(info))

    def _read_server_state(self, command: Callable[..., Any], *arguments: str) -> dict[str, Any]:
        """Return the command's reply, or {} if it is renamed or forbidden, as on hosted servers."""
        try:
            with suppress(exceptions.ResponseError):
                return dict(command(*arguments))
        except exceptions.RedisError as error:
            raise _translate_error(error) from None
        return {}

    def _run_script(self, operation: str, key: str = "", *arguments: Any, replica_count: int = 0) -> Any:
        """Wait for `replica_count` replicas, so that a failover keeps the write. WAIT is per connection."""
        try:
            if not replica_count:
                return self._script(args=[operation, key, *arguments])
            with redis.Redis(connection_pool=self._redis.connection_pool, single_connection_client=True) as connection:
                result = self._script(args=[operation, key, *arguments], client=connection)
                if connection.wait(replica_count, REPLICATION_TIMEOUT_MS) < replica_count:
                    raise Unavailable("a replica of the Redis that holds the maps did not confirm the write; retry")
                return result
        except exceptions.RedisError as error:
            # After a failover, the host name resolves to another server.
            if isinstance(error, exceptions.ReadOnlyError):
                self._redis.connection_pool.disconnect(inuse_connections=False)
            raise _translate_error(error) from None


def _translate_error(error: exceptions.RedisError) -> PointserveError:
    """Return an error that gives the cause without revealing Redis's address."""
    match error, str(error).partition(" ")[0]:
        case _, "GONE":
            return StaleMapKey()
        case exceptions.OutOfMemoryError(), _:
            return StorageFull("Redis, which holds the maps, is full; delete a map, or raise its maxmemory")
        case _, "MISCONF":
            return StorageFull("Redis, which holds the maps, cannot write to its disk, which may be full; see its log")
        case exceptions.AuthenticationError(), _:
            problem = "rejected the password"
        case exceptions.BusyLoadingError(), _:
            problem = "is loading them; retry in a moment"
        case exceptions.ConnectionError() | exceptions.TimeoutError(), _:
            problem = "is not responding; retry in a moment. If it stops at submap write, its disk is full"
        case exceptions.ReadOnlyError(), _:
            problem = "is a read-only replica; retry in a moment, or name its primary in --redis"
        case _:
            problem = f"rejected the command: {error}"
    return Unavailable(f"Redis, which holds the maps, {problem}")
