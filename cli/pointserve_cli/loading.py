"""Resolves flag values to models, engine configurations and training modules, with lazy imports."""

from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from pointserve.errors import NotFound, Unavailable, quote_truncated

if TYPE_CHECKING:
    from pointserve.engines import EngineConfig
    from pointserve.models.folder import Model
    from pointserve.models.repository import ModelRepository


def open_model_repository(model_directories: list[Path] | None, commercial_only: bool = False) -> "ModelRepository":
    from pointserve.models.repository import ModelRepository

    return ModelRepository(model_directories or (), commercial_only=commercial_only)


def check_server_is_commercial(served_models: list[dict[str, Any]], task_name: str, model_name: str | None) -> None:
    """Raise if the server could select non-commercial weights for a request with `model_name`."""
    from pointserve.models.card import Card
    from pointserve.models.repository import create_exclusion_error, find_non_commercial_cards

    cards = {model["name"]: Card.model_validate(model) for model in served_models if model["task"] == task_name}
    if names := [name for name in find_non_commercial_cards(cards) if model_name in (None, name)]:
        error = create_exclusion_error(task_name, names)
        raise NotFound(f"{error}; name it with --model, or start the server with --commercial-only")


def find_model(name_or_path: str, model_directories: list[Path] | None) -> "Model":
    from pointserve.models.folder import CARD_FILE, Model

    repository = open_model_repository(model_directories)
    if name_or_path not in repository.models and Path(name_or_path, CARD_FILE).is_file():
        return Model.open(Path(name_or_path).resolve())
    return repository.get_model(name_or_path)


def create_runtime(engine: str, threads: int | None) -> "EngineConfig":
    """Configure malloc for inference, and return the configuration for `--engine` and `--threads`."""
    from pointserve.engines import EngineConfig, parse_engine_name
    from pointserve.runtime.compute_pool import ComputePool, get_cpu_limit
    from pointserve.runtime.malloc import configure_malloc

    configure_malloc()
    return EngineConfig(parse_engine_name(engine), ComputePool(threads or get_cpu_limit()))


def import_training_module(architecture_name: str) -> ModuleType:
    from pointserve_gateway.registry import TASKS

    modules = {
        name: architecture.training for task in TASKS.values() for name, architecture in task.architectures.items()
    }
    if architecture_name.lower() not in modules:
        raise NotFound(f"unknown architecture {quote_truncated(architecture_name)}; available: {', '.join(modules)}")
    try:
        return import_module(modules[architecture_name.lower()])
    except ModuleNotFoundError as error:
        raise Unavailable(
            f"this command needs {error.name}, from the train extra; in a clone, run: pip install '.[train]'"
        ) from None
