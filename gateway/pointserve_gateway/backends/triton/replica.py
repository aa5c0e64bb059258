"""One Triton server, as the gateway and the liveness probe see it."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import Any

from tritonclient.grpc import InferInput
from tritonclient.grpc.aio import InferenceServerClient
from tritonclient.utils import InferenceServerException

from pointserve.engines.native import NAME_SEPARATOR
from pointserve.errors import DeadlineExceeded, PointserveError, TooLarge
from pointserve.models.card import Card
from pointserve.runtime.async_utils import run_until_interrupted
from pointserve_gateway.backends import ModelInfo
from pointserve_gateway.backends.triton import codec

PROBE_TIMEOUT_S = 5.0
STALL_TIMEOUT_S = 600.0  # with no request finished; twice the time that a gateway allows one by default
MAX_MESSAGE_BYTES = 2**31 - 2**20  # Triton's and protobuf's limit, less a margin for the envelope
# Keepalive stays off: Triton closes the connection on pings that come more often than every five minutes.
CHANNEL_OPTIONS = [
    ("grpc.max_send_message_length", -1),  # naming any option would otherwise reset the limits to 4 MiB
    ("grpc.max_receive_message_length", -1),
    ("grpc.enable_http_proxy", 0),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
]


class ReplicaFailed(Exception):
    """Triton itself failed, so another replica may succeed."""


def _is_timeout(error: InferenceServerException) -> bool:
    return "DEADLINE_EXCEEDED" in str(error.status())


class Replica:
    def __init__(self, address: str, task: str | None = None) -> None:
        """With a `task`, other tasks' models are probed only once, for their cards: their own backends monitor them."""
        self.task = task
        self.address, self.client = address, InferenceServerClient(address, channel_args=CHANNEL_OPTIONS)
        self.models: dict[str, ModelInfo] = {}  # as last seen
        self.healthy: set[str] = set()
        self.instance_counts: dict[str, int] = {}  # by model, on each GPU
        self.in_flight = self.large_in_flight = 0
        self.last_used = 0.0
        self._unresponsive = asyncio.Event()
        self._is_batched: dict[str, bool] = {}  # by model: whether its tensors have a batch axis

    async def send_message(self, model: str, message: codec.Message, timeout_s: float) -> codec.Message:
        if (size := sum(map(len, message))) > MAX_MESSAGE_BYTES:
            raise TooLarge(f"the cloud decodes to {size:,} bytes and Triton takes {MAX_MESSAGE_BYTES:,}; split it")
        parts = [part[None] for part in message] if self._is_batched.get(model) else message
        inputs = [
            InferInput(name, part.shape, "UINT8").set_data_from_numpy(part)
            for name, part in zip(codec.TENSOR_NAMES, parts, strict=True)
        ]
        try:
            failure = ReplicaFailed(f"Triton at {self.address} has stopped responding")
            response = await run_until_interrupted(
                self.client.infer(model, inputs, client_timeout=timeout_s), self._unresponsive.wait(), failure
            )
        except InferenceServerException as error:
            if _is_timeout(error):
                raise DeadlineExceeded("the model did not respond before the request's deadline") from None
            self.healthy.discard(model)
            raise ReplicaFailed(f"Triton at {self.address}: {error.message()}") from None
        return response.as_numpy("header").ravel(), response.as_numpy("body").ravel()

    async def probe_models(self) -> str | None:
        """Update `models` and `healthy`. Returns the first problem found, or None."""
        try:
            index = await self._call_control_rpc(self.client.get_model_repository_index)
        except ReplicaFailed as failure:
            self.healthy = set()
            return str(failure)
        names = [model.name for model in index.models if model.state == "READY" and NAME_SEPARATOR not in model.name]
        problems = dict(zip(names, await asyncio.gather(*map(self._check_model, names)), strict=True))
        self.models = {name: self.models[name] for name in names if name in self.models}
        self.healthy = {name for name in self.models if not problems[name]}
        return next(filter(None, problems.values()), None) if names else f"Triton at {self.address} has no model ready"

    async def _check_model(self, model: str) -> str | None:
        if model in self.healthy and self.task not in (None, self.models[model].card.task):
            return None
        try:
            if model not in self.healthy:
                config = (await self._call_control_rpc(self.client.get_model_config, model)).config
                self._is_batched[model] = config.max_batch_size > 0
                self.instance_counts[model] = sum(group.count for group in config.instance_group)
            # A gateway needs a new model's card, however long the probe queues.
            while not await self._fetch_model_info(model) and self.task and model not in self.models:
                pass
        except (ReplicaFailed, PointserveError, ValueError, KeyError) as error:
            return f"{model}: {error}"
        return None

    async def _fetch_model_info(self, model: str) -> bool:
        """Return False if the model is busy: a probe queues behind requests, and a large cloud is not a failure."""
        try:
            header = codec.decode_header((await self.send_message(model, codec.PROBE, PROBE_TIMEOUT_S))[0])
        except DeadlineExceeded:
            statistics = (await self._call_control_rpc(self.client.get_inference_statistics, model)).model_stats[0]
            if statistics.last_inference and time.time() - statistics.last_inference / 1000 > STALL_TIMEOUT_S:
                raise ReplicaFailed(f"it has finished no request for {STALL_TIMEOUT_S:g} s; restart Triton") from None
            return False
        self.models[model] = ModelInfo(Card.model_validate(header["card"]), header["engine"])
        return True

    async def _call_control_rpc(self, rpc: Callable[..., Awaitable[Any]], *arguments: str) -> Any:
        """Call an RPC that Triton answers itself, immediately, however busy its models are."""
        try:
            return await rpc(*arguments, client_timeout=PROBE_TIMEOUT_S)
        except InferenceServerException as error:
            if _is_timeout(error):  # a lost node closes no connection, so its requests would wait until their deadlines
                self._unresponsive.set()
                self._unresponsive.clear()
            raise ReplicaFailed(f"Triton at {self.address}: {error.message()}") from None
