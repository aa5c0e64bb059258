"""Where a task's models run: on the gateway's own threads, or in Triton."""

from typing import NamedTuple, Protocol

from pointserve.models.card import Card
from pointserve.task import Method

SCAN_POINT_COUNT = 150_000  # the capacity of one worker: a 64-beam scan, with some margin


class ModelInfo(NamedTuple):
    card: Card
    engine: str


class CallOptions(NamedTuple):
    deadline: float  # on `time.monotonic`'s clock
    is_large: bool = False  # it holds a slot of the `LargeRequestQueue`
    is_slow: bool = False  # `Task.uses_slow_queue`


class Backend(Protocol):
    """Serves the models of one task."""

    name: str
    models: dict[str, ModelInfo]
    excluded_cards: dict[str, Card]  # of the models that --commercial-only omits from `models`

    async def start(self) -> None: ...

    async def close(self) -> None: ...

    def get_default_model(self) -> str | None:
        """Return None while no model is known."""

    def is_ready(self) -> bool:
        """Return whether the default model responds."""

    def is_responding(self) -> bool:
        """Return whether the backend has listed its models, even if none is for this task."""

    def get_capacity(self) -> int:
        """Return the point count that it can process concurrently with little added latency."""

    def get_large_slot_count(self) -> int:
        """Return how many large requests may run concurrently while small ones still start without queueing."""

    async def call_method[A, R](self, model: str, method: Method[A, R], arguments: A, options: CallOptions) -> R:
        """Cancelling this stops the model's work at its next stage."""
