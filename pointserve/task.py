"""The task contract: what a service declares, so that the gateway, Triton and the CLI are written once.

`Pipeline`s and method handlers are stateless, and run on a backend. `Service`s and `Session`s hold state, run in the
gateway or the CLI, and reach the backend through a `ModelClient`.
"""

import re
import time
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple, Protocol, cast

from pydantic import BaseModel

from pointserve.cloud import Array, Cloud
from pointserve.engines import EngineConfig
from pointserve.errors import Cancelled, InvalidInput, quote_truncated
from pointserve.models.card import Card, SceneType
from pointserve.models.folder import Model
from pointserve.models.selection import select_model_for_cloud
from pointserve.result import Result
from pointserve.schemas import InspectOptions, Options


@dataclass
class RequestContext:
    """One method call's cancellation check and stage timings."""

    is_cancelled: Callable[[], bool] = bool
    timings_ms: dict[str, float] = field(default_factory=dict)
    session_state: Mapping[str, Any] = field(default_factory=dict)  # `InferArguments.session_state`

    @contextmanager
    def time_stage(self, name: str) -> Iterator[None]:
        """Add the block's duration to `timings_ms[name]`. Raises `Cancelled` first if the request was cancelled."""
        if self.is_cancelled():
            raise Cancelled("the client cancelled the request, or its deadline passed")
        start = time.perf_counter()
        yield
        self.timings_ms[name] = round(self.timings_ms.get(name, 0) + (time.perf_counter() - start) * 1000, 3)


Pipeline = Callable[[Cloud, Any, RequestContext], Result]  # takes the task's options; stateless and thread-safe
MethodHandler = Callable[[Any, RequestContext], Any]


@dataclass(frozen=True)
class Method[A, R]:
    """A named call on a model. Both types are dataclasses, which the Triton codec serializes by their annotations.

    A field may be an `Array`, `bytes`, a `Cloud`, `Options`, a JSON value, another such dataclass, or a list, a
    `tuple[T, ...]`, a `dict[str, T]` or a `T | None` of those. Decoded arrays may be read-only.
    """

    name: str
    argument_type: type[A]
    result_type: type[R]

    def bind_handler(self, handler: Callable[[A, RequestContext], R]) -> tuple[str, MethodHandler]:
        """Return an item for `LoadedModel.handlers`, so that mypy checks `handler` against the method's types."""
        return self.name, handler


@dataclass(frozen=True)
class InferArguments:
    cloud: Cloud
    options: Options  # of the task's own subclass
    session_state: dict[str, Any] = field(default_factory=dict)  # JSON values from the stream's `Session`


INFER = Method("infer", InferArguments, Result)


@dataclass(frozen=True)
class LoadedModel:
    pipeline: Pipeline  # handles `INFER`
    engine: str
    warm_up: Callable[[float], object]  # runs a generated input at a fraction of the typical size; also the probe
    handlers: Mapping[str, MethodHandler] = field(default_factory=dict)  # for the task's other methods, by name

    def call_method[A, R](self, method: Method[A, R], arguments: A, context: RequestContext) -> R:
        if isinstance(arguments, InferArguments):
            context.session_state = arguments.session_state
            return cast(R, self.pipeline(arguments.cloud, arguments.options, context))
        return cast(R, self.handlers[method.name](arguments, context))


class ModelClient(Protocol):
    """One request's access to one model, in this process or in Triton."""

    @property
    def name(self) -> str: ...

    @property
    def card(self) -> Card: ...

    async def call_method[A, R](self, method: Method[A, R], arguments: A) -> R: ...


@dataclass(frozen=True)
class LocalModelClient:
    """Runs each method on the caller's thread: for the CLI, evaluation and warm-up."""

    name: str
    card: Card
    loaded_model: LoadedModel

    async def call_method[A, R](self, method: Method[A, R], arguments: A) -> R:
        return self.loaded_model.call_method(method, arguments, RequestContext())


class ServiceConfig(NamedTuple):
    """Where a `Service` may keep persistent state."""

    data_directory: Path
    redis_url: str | None = None


class Service:
    """A task's request handler, with any state that requests share. The default calls `INFER` once."""

    async def warm_up(self) -> None:
        """Load what `handle_request` runs outside the model, before the first request."""

    async def handle_request(self, model: ModelClient, cloud: Cloud, options: Any) -> Result:
        return await model.call_method(INFER, InferArguments(cloud, options))


@dataclass(frozen=True)
class FrameContext:
    """What a stream knows about one frame besides its cloud. `pointserve.sessions` creates it."""

    index: int  # a dropped or undecodable frame leaves a gap
    timestamp: float  # seconds: the sender's, or else index / 10. It may repeat or decrease
    pose: Array | None  # rigid 4×4 in metres, from the sensor to a fixed frame, if the sender gave one
    # Only with the option `temporal`: returns once every earlier frame has left `handle_frame`, failed or been dropped.
    # State that changes after it changes in frame order, and one frame at a time.
    wait_for_earlier_frames: Callable[[], Awaitable[None]]


class Session(Protocol):
    """The state of one stream. It takes the place of `Service.handle_request` for that stream's frames."""

    async def handle_frame(self, service: Service, model: ModelClient, cloud: Cloud, frame: FrameContext) -> Result:
        """Frames are pipelined, so calls overlap. A timeout cancels a call at any `await`.

        This runs on the gateway's event loop. Use `async_utils.run_in_thread` for computation: a cancelled call then
        returns only after its thread has finished.
        """


class WorkEstimate(NamedTuple):
    """The resources that one cloud needs. Both are in points of the task's typical input."""

    cost: int  # processor time
    memory: int


@dataclass(frozen=True)
class Architecture:
    """Module names, imported on first use: a gateway in front of Triton needs no kernels, and serving no torch."""

    pipeline: str  # has load_model(model, config) -> LoadedModel
    evaluation: str  # has evaluate_model(loaded_model, model, data, split, options) -> scores
    training: str  # has train_model(config) and import_checkpoint(checkpoint, destination), both -> Model
    cost: str | None = None  # has estimate_work(cloud, options, card) -> WorkEstimate, to refine `Task.estimate_cost`

    @classmethod
    def from_package(cls, package: str, cost: str | None = None) -> "Architecture":
        """For a package with the modules `pipeline`, `evaluation` and `training`."""
        return cls(f"{package}.pipeline", f"{package}.evaluation", f"{package}.training", cost)

    @classmethod
    def from_module(cls, module: str) -> "Architecture":
        """For one module with `load_model` and `train_model`, whose labels are scored by IoU."""
        return cls(module, "pointserve.metrics.iou", module)


def select_model_by_scene_type(cloud: Cloud, options: Any, cards: Mapping[str, Card], default: str) -> str:
    return select_model_for_cloud(cloud, getattr(options, "units", None), cards, default)


@dataclass(frozen=True, eq=False)
class Delegation:
    """Another task, which handles the clouds of `scene_types` that none of a task's own models was trained on.

    That task selects the model, admits the request and runs it. It must accept every option of the delegating task,
    and its result must fit the delegating task's response schema.
    """

    task_name: str
    scene_types: tuple[SceneType, ...]
    options: Mapping[str, Any]  # added to the request's

    def filter_cards(self, cards: Mapping[str, Card]) -> dict[str, Card]:
        """Return those of the other task's `cards` that accept one of `scene_types`, narrowed to those types."""
        return {
            name: card.model_copy(update={"scene_types": accepted})
            for name, card in cards.items()
            if (accepted := [entry for entry in self.scene_types if entry in card.scene_types or not card.scene_types])
        }

    def convert_options(self, options: Options) -> dict[str, Any]:
        """Return the other task's raw options. Those that the request omits take that task's defaults."""
        return options.model_dump(exclude_defaults=True) | dict(self.options)


@dataclass(frozen=True)
class Task:
    name: str
    summary: str
    options: type[Options]
    response_schema: type[BaseModel]
    architectures: Mapping[str, Architecture]
    synthetic_module: str  # has generate_cloud(size_fraction) -> Cloud
    path: str | None = None  # of the REST route, if not /v1/NAME; each {parameter} in it sets the option of that name

    methods: tuple[Method[Any, Any], ...] = (INFER,)
    input_fields: tuple[str, ...] = ()  # the keys of `Cloud.fields` that reach the model; no others do
    accepts_images: bool = False  # as `Cloud.images`, in place of points
    create_service: Callable[[ServiceConfig], Service] = lambda _config: Service()
    create_session: Callable[[Any], Session | None] = lambda _options: None
    # The settings that the task would estimate for a cloud, and its warnings. It runs no model.
    inspect_cloud: Callable[[Cloud, InspectOptions, SceneType | None], dict[str, Any]] | None = None

    # For a request that names no model: first from its options alone, and again once its cloud is decoded.
    select_default_model: Callable[[Any, Mapping[str, Card], str], str] = lambda _options, _cards, default: default
    select_model: Callable[[Cloud, Any, Mapping[str, Card], str], str] = select_model_by_scene_type
    # `select_model` also receives the delegate's cards, after the task's own. Selecting or naming one delegates.
    delegation: Delegation | None = None

    estimate_cost: Callable[[int, Any], int] = lambda point_count, _options: point_count
    uses_slow_queue: Callable[[Any], bool] = lambda _options: False  # such requests have their own capacity

    @property
    def path_parameters(self) -> list[str]:
        return re.findall(r"{(\w+)}", self.path or "")

    def get_architecture(self, model: Model) -> Architecture:
        if (architecture := self.architectures.get(model.card.architecture)) is None:
            raise InvalidInput(
                f"{model.name} has the architecture {quote_truncated(model.card.architecture)}, "
                f"which cannot {self.name}"
            )
        return architecture

    def select_input_fields(self, cloud: Cloud) -> Cloud:
        """Drop the undeclared fields, so that a model receives the same cloud on every backend."""
        fields = {name: cloud.fields[name] for name in self.input_fields if name in cloud.fields}
        return cloud if len(fields) == len(cloud.fields) else replace(cloud, fields=fields)

    def estimate_work(self, cloud: Cloud, options: Any, card: Card) -> WorkEstimate:
        """Refine `estimate_cost` from a sample of the decoded cloud."""
        architecture = self.architectures.get(card.architecture)  # a remote backend may have others
        if architecture is None or architecture.cost is None:
            return WorkEstimate(self.estimate_cost(len(cloud), options), len(cloud))
        return cast(WorkEstimate, import_module(architecture.cost).estimate_work(cloud, options, card))

    def load_model(self, model: Model, config: EngineConfig) -> LoadedModel:
        return cast(LoadedModel, import_module(self.get_architecture(model).pipeline).load_model(model, config))

    def load_and_warm_up(self, model: Model, config: EngineConfig) -> LoadedModel:
        """Load `model` and run it once, so that no request waits for JIT compilation."""
        loaded_model = self.load_model(model, config)
        loaded_model.warm_up(1.0)
        return loaded_model

    def generate_cloud(self, size_fraction: float = 1.0) -> Cloud:
        return cast(Cloud, import_module(self.synthetic_module).generate_cloud(size_fraction))

    def evaluate_model(
        self, loaded_model: LoadedModel, model: Model, data: Path, split: str | None, options: Any
    ) -> dict[str, Any]:
        evaluation = import_module(self.get_architecture(model).evaluation)
        return dict(evaluation.evaluate_model(loaded_model, model, data, split, options))
