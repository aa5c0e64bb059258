"""Finds models by name or task in the bundled and user directories."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path

from pointserve.errors import InvalidInput, NotFound, quote_truncated
from pointserve.models.card import Card
from pointserve.models.folder import CARD_FILE, Model

DOWNLOADABLE_MODELS = ("partslip",)  # too large to bundle


def get_bundled_directory() -> Path:
    """Return the bundled models' directory: inside the package in a wheel, and beside it in a checkout."""
    package = Path(__file__).parents[1]
    return package / "bundled" if (package / "bundled").is_dir() else package.parent / "model_repository"


def find_non_commercial_cards(cards: Mapping[str, Card]) -> dict[str, Card]:
    """Return the cards that disallow commercial use, or whose `base` model does or is missing."""
    return {
        name: card
        for name, card in cards.items()
        if not card.commercial_use or (card.base and not (card.base in cards and cards[card.base].commercial_use))
    }


def create_exclusion_error(task_name: str, model_names: Iterable[str]) -> NotFound:
    return NotFound(
        f"--commercial-only excludes the non-commercial weights of {', '.join(model_names)}; "
        f"use a model for {task_name} whose card has commercial_use, such as one trained on your own data"
    )


class ModelRepository:
    """The bundled models, then those in `directories`. A later model replaces an earlier one of the same name.

    `commercial_only` omits the non-commercial models, and a request for one of them gets an error that says so.
    """

    def __init__(
        self,
        directories: Iterable[Path] = (),
        bundled: bool = True,
        defaults: Mapping[str, str] | None = None,
        tasks: Iterable[str] | None = None,
        commercial_only: bool = False,
    ) -> None:
        self.models: dict[str, Model] = {}
        for directory in [get_bundled_directory()] * bundled + list(directories):
            if not directory.is_dir():
                raise NotFound(f"there is no directory of models at {directory}")
            card_paths = (
                [directory / CARD_FILE]
                if (directory / CARD_FILE).exists()
                else sorted(directory.glob(f"[!.]*/{CARD_FILE}"))
            )
            models = (Model.open(card_path.parent.absolute()) for card_path in card_paths)
            self.models |= {model.name: model for model in models if tasks is None or model.card.task in tasks}
        cards = {name: model.card for name, model in self.models.items()}
        self._excluded_cards = find_non_commercial_cards(cards) if commercial_only else {}
        self.models = {
            name: replace(model, base=self.models.get(model.card.base or ""))
            for name, model in self.models.items()
            if name not in self._excluded_cards
        }
        # Unless `defaults` names one, a task's default is its first model that has no base model.
        ranked = sorted(self.models.values(), key=lambda model: bool(model.card.base))
        self.defaults = {model.card.task: model.name for model in reversed(ranked)}
        self.defaults |= {task: self.select_model(task, name).name for task, name in (defaults or {}).items()}

    def get_excluded_cards(self, task: str) -> dict[str, Card]:
        return {name: card for name, card in self._excluded_cards.items() if card.task == task}

    def get_model(self, name: str) -> Model:
        if name in self._excluded_cards:
            raise create_exclusion_error(self._excluded_cards[name].task, [name])
        if name not in self.models:
            hint = f"; `pointserve models pull {name} --models DIR` fetches it" if name in DOWNLOADABLE_MODELS else ""
            raise NotFound(
                f"there is no model {quote_truncated(name)}; there are: {', '.join(self.models) or 'none'}{hint}"
            )
        return self.models[name]

    def select_model(self, task: str, name: str | None = None) -> Model:
        """Return the model `name`, which must be for `task`, or the task's default model if `name` is None."""
        if name is None and task not in self.defaults:
            if excluded_cards := self.get_excluded_cards(task):
                raise create_exclusion_error(task, excluded_cards)
            raise NotFound(
                f"there is no model for {quote_truncated(task)}; there are for: {', '.join(self.defaults) or 'nothing'}"
            )
        model = self.get_model(self.defaults[task] if name is None else name)
        if model.card.task != task:
            raise InvalidInput(f"{model.name} is a model for {model.card.task}, not for {quote_truncated(task)}")
        return model
