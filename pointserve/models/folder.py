"""A model directory, in Triton's layout:

NAME/card.json
NAME/config.pbtxt            generated from the card
NAME/training_samples.txt    digests of the training samples, if `pointserve train` wrote the model
NAME/1/model.py              Triton's entry point: one import line
NAME/1/weights.safetensors   the torch module's state dict, which every engine and fine-tuning read
NAME/1/NETWORK.onnx          each network, with external data in weights.safetensors; the main one is `model`
NAME/1/plan.json             the main network's operator graph, if it is sparse; NETWORK.plan.json for others
"""

import hashlib
import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter
from safetensors.numpy import load

from pointserve.cloud import Array
from pointserve.errors import InvalidInput, quote_truncated
from pointserve.models.card import FORMAT_VERSION, Card
from pointserve.models.migration import migrate_card
from pointserve.runtime.atomic_write import write_atomically
from pointserve.sparse.operator_graph import OperatorGraph

CARD_FILE, WEIGHTS_FILE, MAIN_NETWORK = "card.json", "1/weights.safetensors", "model"
PLAN_ADAPTER = TypeAdapter(OperatorGraph)


def check_model_name(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._-]{0,63}", name):
        raise InvalidInput(
            f"{quote_truncated(name)} cannot name a model: use up to 64 letters, digits, '.', '_' and '-'"
        )
    return name


def get_unused_model_path(models_directory: Path, name: str) -> Path:
    path = models_directory / check_model_name(name)
    if path.exists():
        raise InvalidInput(f"{path} already exists; choose another --name, or delete it first")
    return path


def write_card(model_directory: Path, card: Card) -> None:
    """Write card.json atomically, with one field per line so that class lists stay compact."""
    lines = (f"  {json.dumps(name)}: {json.dumps(value)}" for name, value in card.model_dump().items())
    write_atomically(model_directory / CARD_FILE, ("{\n" + ",\n".join(lines) + "\n}\n").encode())


@dataclass(frozen=True)
class Model:
    path: Path
    card: Card
    base: "Model | None" = None  # the model that `card.base` names, if a `ModelRepository` has resolved it

    @classmethod
    def open(cls, path: Path) -> "Model":
        check_model_name(path.name)
        try:
            content = json.loads((path / CARD_FILE).read_bytes())
            if content["format"] > FORMAT_VERSION:
                raise InvalidInput(
                    f"{path} has format {content['format']}, newer than {FORMAT_VERSION}; upgrade pointserve"
                )
            return cls(path, Card.model_validate(migrate_card(content)))
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise InvalidInput(f"{path / CARD_FILE} is not a model card: {error}") from None

    @property
    def name(self) -> str:
        return self.path.name

    def get_onnx_path(self, network: str = MAIN_NETWORK) -> Path:
        return self.path / "1" / f"{network}.onnx"

    def get_plan_path(self, network: str = MAIN_NETWORK) -> Path:
        return self.path / "1" / ("plan.json" if network == MAIN_NETWORK else f"{network}.plan.json")

    def list_networks(self) -> list[str]:
        return sorted(path.stem for path in self.path.glob("1/[!.]*.onnx"))

    def plan(self, network: str = MAIN_NETWORK) -> OperatorGraph:
        """Load the operator graph of the sparse network `network`."""
        try:
            return PLAN_ADAPTER.validate_json(self._read_file(f"1/{self.get_plan_path(network).name}"))
        except ValueError as error:
            raise InvalidInput(f"{self.get_plan_path(network)} is damaged: {error}") from None

    def load_weights(self) -> dict[str, Array]:
        """Load the weights, after verifying their SHA-256 against the card."""
        content = self._read_file(WEIGHTS_FILE)
        if hashlib.sha256(content).hexdigest() != self.card.weights_sha256:
            raise InvalidInput(f"{self.path / WEIGHTS_FILE} is damaged, or is not the file that the card describes")
        return load(content)

    def record_accuracy(self, scores: dict[str, Any]) -> None:
        write_card(self.path, self.card.model_copy(update={"accuracy": scores}))

    def _read_file(self, name: str) -> bytes:
        if not (self.path / name).is_file():
            raise InvalidInput(f"the model directory {self.path} has no {name}")
        return (self.path / name).read_bytes()
