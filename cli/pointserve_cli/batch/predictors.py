"""Predictors, which run a task on one cloud: in this process, or on a server."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from threading import Lock
from typing import Any, NamedTuple

from pointserve.cloud import Cloud
from pointserve.engines import EngineConfig
from pointserve.errors import Busy, NotFound, quote_truncated
from pointserve.formats.sequences import RecordedFrame
from pointserve.formats.writers import CloudLoader, list_output_formats
from pointserve.models.card import Card
from pointserve.models.commercial_use import select_permitted_model
from pointserve.models.repository import ModelRepository
from pointserve.result import Result
from pointserve.runtime.malloc import configure_malloc
from pointserve.schemas import InspectOptions, Options, parse_options
from pointserve.sessions import LocalStream
from pointserve.task import INFER, Delegation, InferArguments, LocalModelClient, RequestContext, ServiceConfig, Task
from pointserve_cli.loading import check_server_is_commercial, create_runtime, open_model_repository
from pointserve_cli.options import validate_grpc_address
from pointserve_cli.recordings import (
    FrameResult,
    iter_local_results,
    to_client_frame,
    to_frame_result,
    to_structured_array,
)
from pointserve_gateway.inference.inspection import inspect_cloud
from pointserve_gateway.registry import get_task


class Predictor(NamedTuple):
    task_name: str
    options: Options
    cards: Mapping[str, Card]  # of the task's models and its delegate's, by name
    config_fingerprint: object  # everything that a result depends on, other than its input
    # The path is None unless a file contains only this cloud, and so can be uploaded unchanged.
    predict: Callable[[Path | None, CloudLoader, RequestContext], Result]
    close: Callable[[], None] = lambda: None  # cancels pending calls
    # Each predictor of a task has one of these: in process, given the first cloud; or on a server.
    create_stream: Callable[[Cloud], LocalStream] | None = None
    stream_remotely: Callable[[Iterable[RecordedFrame]], Iterator[FrameResult]] | None = None

    def stream_frames(self, frames: Iterable[RecordedFrame]) -> Iterator[FrameResult]:
        """Run `frames` in one session, and yield a result for each, in order."""
        if self.stream_remotely:
            return self.stream_remotely(frames)
        assert self.create_stream
        return iter_local_results(self.create_stream, frames)


def get_options_schema(task_name: str) -> type[Options]:
    return InspectOptions if task_name == "inspect" else get_task(task_name).options


def get_output_formats(task_name: str) -> list[str]:
    return ["json"] if task_name == "inspect" else list_output_formats(get_task(task_name))


def create_local_predictor(
    task_name: str,
    option_values: dict[str, Any],
    model_directories: list[Path] | None,
    engine: str,
    threads: int | None,
    commercial_only: bool = False,
) -> Predictor:
    if task_name == "inspect":
        return _create_local_inspector(parse_options(InspectOptions, option_values))
    engine_config, repository = (
        create_runtime(engine, threads),
        open_model_repository(model_directories, commercial_only),
    )
    return _create_task_predictor(get_task(task_name), option_values, repository, engine_config)


def _create_task_predictor(
    task: Task, option_values: Mapping[str, Any], repository: ModelRepository, engine_config: EngineConfig
) -> Predictor:
    @cache
    def create_delegate(delegation: Delegation) -> Predictor:
        delegate_values = delegation.convert_options(options)
        return _create_task_predictor(get_task(delegation.task_name), delegate_values, repository, engine_config)

    options = parse_options(task.options, option_values)
    cards = _filter_task_cards(task, {name: model.card for name, model in repository.models.items()})
    delegate_names = {name for name, card in cards.items() if card.task != task.name}
    if task.delegation and options.model in delegate_names:
        return create_delegate(task.delegation)
    excluded_cards = repository.get_excluded_cards(task.name)
    default_name = repository.select_model(task.name, options.model).name
    default_name = _resolve_model_name(task, options, cards | excluded_cards, default_name)
    default_model = repository.select_model(task.name, default_name)
    loaded_models, load_lock = {default_model.name: task.load_model(default_model, engine_config)}, Lock()

    def select_model(cloud: Cloud) -> Predictor | LocalModelClient:
        """Return the loaded model that fits `cloud`, or the delegate's predictor."""
        name = options.model or select_permitted_model(task, cloud, options, cards, default_name, excluded_cards)
        if task.delegation and name in delegate_names:
            with load_lock:
                return create_delegate(task.delegation)
        with load_lock:
            if name not in loaded_models:
                loaded_models[name] = task.load_model(repository.get_model(name), engine_config)
        return LocalModelClient(name, cards[name], loaded_models[name])

    def predict_cloud(path: Path | None, load_cloud: CloudLoader, context: RequestContext) -> Result:
        if isinstance(model := select_model(cloud := load_cloud()), Predictor):
            return model.predict(path, lambda: cloud, context)
        return model.loaded_model.call_method(INFER, InferArguments(task.select_input_fields(cloud), options), context)

    def create_stream(cloud: Cloud) -> LocalStream:
        if isinstance(model := select_model(cloud), Predictor):
            assert model.create_stream
            return model.create_stream(cloud)
        return LocalStream(task, model, options, task.create_service(ServiceConfig(engine_config.data_directory)))

    fingerprint = _make_fingerprint(options, cards, default_model.name, loaded_models[default_model.name].engine)
    return Predictor(task.name, options, cards, fingerprint, predict_cloud, create_stream=create_stream)


def _filter_task_cards(task: Task, cards: Mapping[str, Card]) -> dict[str, Card]:
    """Return the cards of the task's own models, then of those to which it may delegate."""
    own_cards = {name: card for name, card in cards.items() if card.task == task.name}
    if (delegation := task.delegation) is None:
        return own_cards
    return own_cards | delegation.filter_cards(
        {name: card for name, card in cards.items() if card.task == delegation.task_name}
    )


def _create_local_inspector(options: InspectOptions) -> Predictor:
    fingerprint = (options.model_dump(mode="json"),)
    return Predictor(
        "inspect", options, {}, fingerprint, lambda _, load_cloud, __: inspect_cloud(load_cloud(), options)
    )


def create_remote_predictor(
    task_name: str,
    option_values: dict[str, Any],
    server: str,
    api_key: str | None,
    tls: bool | Path,
    commercial_only: bool = False,
) -> Predictor:
    from pointserve import Client

    configure_malloc()
    client = Client(validate_grpc_address(server), api_key, tls=tls, retries=7, timeout=None)
    options = parse_options(get_options_schema(task_name), option_values)

    def predict_cloud(path: Path | None, load_cloud: CloudLoader, _: RequestContext) -> Result:
        scan = path or to_structured_array(load_cloud())
        result = _retry_while_busy(partial(getattr(client, task_name), scan, **option_values))
        result.warnings[:0] = () if path else load_cloud().warnings
        return result

    def stream_frames(frames: Iterable[RecordedFrame]) -> Iterator[FrameResult]:
        return map(to_frame_result, client.stream(map(to_client_frame, frames), task=task_name, **option_values))

    if task_name == "inspect":
        return Predictor(task_name, options, {}, (options.model_dump(mode="json"), server), predict_cloud, client.close)
    task, served_models = get_task(task_name), {model["name"]: model for model in client.models()}
    cards = _filter_task_cards(task, {name: Card.model_validate(model) for name, model in served_models.items()})
    if commercial_only:
        for selectable_task_name in dict.fromkeys(card.task for card in cards.values()):  # includes the delegate
            check_server_is_commercial([served_models[name] for name in cards], selectable_task_name, options.model)
    default_name = next(
        (name for name in cards if served_models[name]["default"] and cards[name].task == task_name), ""
    )
    name = _resolve_model_name(task, options, cards, default_name)
    if name not in cards:
        available = ", ".join(cards) or "none"
        raise NotFound(f"{server} has no model {quote_truncated(name)} for {task_name}; it has: {available}")
    fingerprint = _make_fingerprint(options, cards, name, served_models[name]["engine"])
    return Predictor(task_name, options, cards, fingerprint, predict_cloud, client.close, stream_remotely=stream_frames)


def _retry_while_busy(call: Callable[[], Result]) -> Result:
    """Repeat `call`, whose own retries back off, since a very large cloud can saturate a server for longer."""
    while True:
        with suppress(Busy):
            return call()


def _resolve_model_name(task: Task, options: Options, cards: Mapping[str, Card], default_name: str) -> str:
    return options.model or (default_name and task.select_default_model(options, cards, default_name))


def _make_fingerprint(options: Options, cards: Mapping[str, Card], model_name: str, engine: str) -> object:
    """Include the card of every model that may be selected, since a card contains the digest of its weights."""
    scene_types = set(cards[model_name].scene_types)
    alternatives = (
        [] if options.model else [name for name, card in cards.items() if set(card.scene_types) - scene_types]
    )
    names = model_name, cards[model_name].base or "", *alternatives
    return (
        options.model_dump(mode="json"),
        model_name,
        [cards[name].model_dump() for name in names if name in cards],
        engine,
    )
