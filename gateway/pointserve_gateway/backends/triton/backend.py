"""Runs models in Triton. The gateway reads their cards from Triton, and needs no model directory itself."""

import asyncio
import hashlib
import socket
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from pointserve.cloud import Cloud
from pointserve.errors import Unavailable
from pointserve.models.card import Card
from pointserve.models.repository import ModelRepository, find_non_commercial_cards
from pointserve.models.triton_files import DEFAULT_INSTANCE_COUNT
from pointserve.runtime.async_utils import run_in_thread
from pointserve.task import InferArguments, Method, Task
from pointserve_gateway.backends import SCAN_POINT_COUNT, CallOptions, ModelInfo
from pointserve_gateway.backends.triton import codec
from pointserve_gateway.backends.triton.replica import Replica, ReplicaFailed
from pointserve_gateway.backends.triton.shared_memory import SharedMemoryPool
from pointserve_gateway.settings import Settings, is_loopback, join_address, split_address
from pointserve_gateway.telemetry import log

PROBE_INTERVAL_S = 2.0
MAX_ATTEMPTS = 2  # a cloud that crashes a model must not be offered to every replica
HASHED_POINT_COUNT = 256  # of a cloud, to select its replica
MAX_INLINE_POINTS = 2_000_000  # that the event loop serializes itself
MAX_INLINE_BYTES = 16 * MAX_INLINE_POINTS
MIN_SHARED_BYTES = 1 << 18  # smaller payloads go through the socket, even to a local Triton
GPU_QUEUE_DEPTH = 4  # scans per instance on a GPU, where transfer is most of a request's time


def _find_cloud(arguments: object) -> Cloud | None:
    return next((value for value in vars(arguments).values() if isinstance(value, Cloud)), None)


def _rank_replica(replica: Replica, model: str, cloud: Cloud | None, is_large: bool) -> tuple[float, ...]:
    """Return a sort key, best first. A replica that failed its probe is last, but eligible: it may have recovered."""
    model_info = replica.models.get(model)
    if cloud is None or model_info is None or not model_info.card.caches:
        # Large requests are spread first, so that each replica keeps an instance for small ones.
        large_count = replica.large_in_flight if is_large else 0
        return model not in replica.healthy, large_count, replica.in_flight, replica.large_in_flight, replica.last_used
    # Rendezvous hashing: all gateways agree, and adding or removing a replica moves only that replica's clouds.
    sample = cloud.xyz[:: len(cloud) // HASHED_POINT_COUNT + 1].tobytes()
    weight = int.from_bytes(hashlib.sha256(replica.address.encode() + sample).digest(), "big")
    return model not in replica.healthy, weight


class TritonBackend:
    name = "triton"

    def __init__(self, task: Task, settings: Settings) -> None:
        self.task, self.servers = task, settings.get_triton_addresses(task.name)
        self.models: dict[str, ModelInfo] = {}
        self.excluded_cards: dict[str, Card] = {}
        self._commercial_only = settings.commercial_only
        self._explicit_default = settings.defaults.get(task.name)
        self._bundled_models = ModelRepository(tasks=[task.name]).models
        self._hidden_models = set() if settings.bundled else set(self._bundled_models)
        self._addresses: dict[tuple[str, int], set[str]] = {}
        self._replicas: dict[str, Replica] = {}
        self._watchers: dict[str, asyncio.Task[None]] = {}
        self._probed = asyncio.Event()
        self._shared_memory = SharedMemoryPool()
        self._local_addresses: set[str] = set()  # replicas that may share memory

    async def start(self) -> None:
        """Start discovery. If Triton starts later, the gateway runs meanwhile, and reports that it is not ready."""
        self._discovery = asyncio.create_task(self._discover_replicas())
        first_probe = asyncio.create_task(self._probed.wait())
        await asyncio.wait([first_probe], timeout=PROBE_INTERVAL_S)
        first_probe.cancel()

    async def close(self) -> None:
        tasks = [self._discovery, *self._watchers.values()]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    def get_default_model(self) -> str | None:
        others = sorted(self.models, key=lambda name: (self.models[name].card.base is not None, name))
        preferred = (name for name in (*self._bundled_models, *others) if name in self.models)
        return self._explicit_default or next(preferred, None)

    def is_ready(self) -> bool:
        return any(self.get_default_model() in replica.healthy for replica in self._replicas.values())

    def is_responding(self) -> bool:
        return any(replica.healthy for replica in self._replicas.values())

    def get_capacity(self) -> int:
        replicas = [replica for replica in [*self._replicas.values()] if replica.healthy]
        return SCAN_POINT_COUNT * max(DEFAULT_INSTANCE_COUNT, sum(map(self._get_scan_capacity, replicas)))

    def _get_scan_capacity(self, replica: Replica) -> int:
        instance_count = max([DEFAULT_INSTANCE_COUNT, *(replica.instance_counts.get(name, 0) for name in self.models)])
        return instance_count * (GPU_QUEUE_DEPTH if replica.models[min(replica.healthy)].engine == "cuda" else 1)

    def get_large_slot_count(self) -> int:
        return (DEFAULT_INSTANCE_COUNT - 1) * max(1, sum(bool(replica.healthy) for replica in self._replicas.values()))

    async def call_method[A, R](self, model: str, method: Method[A, R], arguments: A, options: CallOptions) -> R:
        candidates = [replica for replica in self._replicas.values() if model in replica.models]
        base_model = candidates[0].models[model].card.base if candidates else None
        base_replicas = [replica for replica in candidates if base_model in replica.models]
        if base_model and base_replicas and isinstance(arguments, InferArguments):
            # The base model's process holds the network and the cache, so it serves the tuned model too.
            arguments = replace(arguments, options=arguments.options.model_copy(update={"model": model}))
            model, candidates = base_model, base_replicas
        cloud = _find_cloud(arguments)
        is_small = cloud is None or len(cloud) <= MAX_INLINE_POINTS
        payload = await run_in_thread(partial(codec.serialize_arguments, method, arguments), is_small)
        for _ in range(min(MAX_ATTEMPTS, len(candidates))):
            replica = min(candidates, key=lambda candidate: _rank_replica(candidate, model, cloud, options.is_large))
            candidates.remove(replica)
            replica.in_flight, replica.last_used = replica.in_flight + 1, time.monotonic()
            replica.large_in_flight += options.is_large
            try:
                return await self._call_replica(replica, model, method, payload, options.deadline)
            except ReplicaFailed as failure:
                log.warning(str(failure))
            finally:
                replica.in_flight -= 1
                replica.large_in_flight -= options.is_large
        raise Unavailable(f"no Triton server is responding for {model}; retry in a moment")

    async def _call_replica[R](
        self, replica: Replica, model: str, method: Method[Any, R], payload: codec.Payload, deadline: float
    ) -> R:
        async def send_message(encode_message: Callable[[], codec.Message]) -> codec.Message:
            message = await run_in_thread(encode_message, payload.byte_count <= MAX_INLINE_BYTES)
            return await replica.send_message(model, message, deadline - time.monotonic())

        if replica.address in self._local_addresses and payload.byte_count >= MIN_SHARED_BYTES:
            try:
                with self._shared_memory.acquire_region(payload.byte_count) as region:
                    response = await send_message(partial(payload.encode_shared, region))
                    return codec.decode_result(method, response, region)
            except codec.SharedMemoryUnavailable:
                self._local_addresses.discard(replica.address)
        return codec.decode_result(method, await send_message(payload.encode_inline))

    async def _discover_replicas(self) -> None:
        """Resolve the hosts periodically. Each address, as of a headless Kubernetes service, is a replica."""
        while True:
            for host, port in self.servers:
                try:
                    entries = await asyncio.get_running_loop().getaddrinfo(host, port, type=socket.SOCK_STREAM)
                except OSError:
                    continue  # keep the last known addresses through a DNS failure
                family = min(entry[0] for entry in entries)  # a server with both IPv4 and IPv6 is one replica
                self._addresses[host, port] = {
                    join_address(str(entry[4][0]), port) for entry in entries if entry[0] == family
                }
            for address in self._list_addresses() - self._replicas.keys():
                self._replicas[address] = Replica(address, self.task.name)
                if sys.platform == "linux" and is_loopback(split_address(address)[0]):
                    self._local_addresses.add(address)
                self._watchers[address] = asyncio.create_task(self._watch_replica(self._replicas[address]))
            await asyncio.sleep(PROBE_INTERVAL_S)

    def _list_addresses(self) -> set[str]:
        return {address for addresses in self._addresses.values() for address in addresses}

    async def _watch_replica(self, replica: Replica) -> None:
        last_problem: str | None = "unknown"
        try:
            while replica.address in self._list_addresses():
                if (problem := await replica.probe_models()) != last_problem:
                    log.warning(problem) if problem else log.info(f"Triton at {replica.address} is responding")
                last_problem = problem
                self._update_models()
                await asyncio.sleep(PROBE_INTERVAL_S / (4 if problem else 1))
            del self._replicas[replica.address], self._watchers[replica.address]
            while replica.in_flight:
                await asyncio.sleep(PROBE_INTERVAL_S)
        finally:
            await replica.client.close()

    def _update_models(self) -> None:
        """While Triton is down or loading, its models stay listed, so that a request for one gets 503, not 404."""
        models = {
            name: model_info
            for replica in self._replicas.values()
            for name, model_info in replica.models.items()
            if model_info.card.task == self.task.name and name not in self._hidden_models
        }
        models = models if all(replica.healthy for replica in self._replicas.values()) else self.models | models
        self.excluded_cards = self._find_excluded_cards(models) if self._commercial_only else {}
        self.models = {name: model_info for name, model_info in models.items() if name not in self.excluded_cards}
        self._probed.set()

    def _find_excluded_cards(self, models: dict[str, ModelInfo]) -> dict[str, Card]:
        """Include a model that any replica has as non-commercial, and the bundled ones that Triton itself omits."""
        unlisted_cards = {name: model.card for name, model in self._bundled_models.items() if name not in models}
        cards = find_non_commercial_cards(unlisted_cards)
        for replica in self._replicas.values():
            cards |= find_non_commercial_cards({name: model_info.card for name, model_info in replica.models.items()})
        return {
            name: card
            for name, card in sorted(cards.items())
            if card.task == self.task.name and name not in self._hidden_models
        }
