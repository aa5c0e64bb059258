"""A tuned model: one query offset per part name, which applies to a base model's detector."""

from typing import NamedTuple

from pointserve.cloud import Array
from pointserve.errors import NotFound
from pointserve.models.folder import CARD_FILE, Model, check_model_name
from pointserve_partseg.partslip.prompt import PULL_COMMAND, normalize_part_name

OFFSETS_KEY = "offsets"  # the stored tensor, with one row per class of the card


class PromptOffsets(NamedTuple):
    model: Model
    offsets: dict[str, Array]  # by normalized name; empty for a base model

    @classmethod
    def from_model(cls, model: Model) -> "PromptOffsets":
        rows = model.load_weights()[OFFSETS_KEY] if model.card.base else ()
        return cls(model, dict(zip(map(normalize_part_name, model.card.classes), rows, strict=True)))


def find_sibling_model(model: Model, name: str) -> Model | None:
    """Open the model `name` in the same parent directory as `model`. Triton stages all models in one directory."""
    directory = model.path.with_name(check_model_name(name))
    return Model.open(directory) if (directory / CARD_FILE).is_file() else None


def resolve_base_model(model: Model) -> Model:
    if not model.card.base:
        return model
    base = model.base or find_sibling_model(model, model.card.base)
    if base is None or base.card.architecture != model.card.architecture or base.card.base:
        raise NotFound(f"{model.name} needs its base model {model.card.base} among --models; run `{PULL_COMMAND}`")
    return base
