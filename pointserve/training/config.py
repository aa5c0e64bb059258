"""The configuration of a training run that all architectures share."""

import json
import shutil
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from pointserve.datasets import Dataset
from pointserve.datasets.base import UNDECLARED_LICENCE
from pointserve.datasets.held_out import record_training_samples
from pointserve.errors import InvalidInput
from pointserve.models.asprs_codes import select_asprs_codes
from pointserve.models.card import SceneType
from pointserve.models.folder import Model, write_card
from pointserve.models.migration import parse_training_splits
from pointserve.runtime.atomic_write import write_atomically


def join_licences(licences: Iterable[str]) -> str:
    """Join `licences`, which may be joined ones themselves, with each term once."""
    separator = "; and "
    return separator.join(dict.fromkeys(separator.join(licences).split(separator)))


@dataclass(frozen=True)
class TrainingConfig:
    data_directory: Path
    output_directory: Path  # the model directory to write
    minutes: float
    steps: int | None = None  # stops the run before `minutes` if reached first
    start_from: Model | None = None
    split: str | None = None
    settings: dict[str, str] = field(default_factory=dict)  # architecture-specific, from --set
    seed: int = 0
    workers: int | None = None
    threads: int | None = None  # of torch and the sparse kernels; None means one per core
    command: str | None = None
    licence: str | None = None  # of the data; overrides the licence that the dataset's layout implies
    commercial_use: bool | None = None  # whether the data's terms allow it, if the user has declared that
    # Passed to Lightning's Trainer.
    accelerator: str = "auto"
    devices: str = "1"
    strategy: str = "auto"
    num_nodes: int = 1
    precision: str | None = None

    @property
    def checkpoint_directory(self) -> Path:
        """Holds the checkpoint until the model is written."""
        return self.output_directory.with_name(f".{self.output_directory.name}.training")

    def get_initial_model(self, architecture: str) -> Model | None:
        """Return the model to fine-tune, if any, after checking that it has `architecture`."""
        if self.start_from and (actual := self.start_from.card.architecture) != architecture:
            raise InvalidInput(f"--from needs a {architecture} model, and {self.start_from.name} is a {actual}")
        return self.start_from

    def lock_checkpoint_directory(self, settings: BaseModel) -> None:
        """Record this run's identity, or raise if the directory holds a checkpoint of a run with other settings."""
        initial_weights_sha256 = self.start_from.card.weights_sha256 if self.start_from else None
        identity = json.dumps(
            [str(self.data_directory.resolve()), self.split, initial_weights_sha256, settings.model_dump(mode="json")]
        )
        marker = self.checkpoint_directory / "run.json"
        has_checkpoint = any(self.checkpoint_directory.rglob("*.ckpt")) or any(
            self.checkpoint_directory.glob("*.safetensors")
        )
        if has_checkpoint and marker.exists() and marker.read_text() != identity:
            raise InvalidInput(
                f"{self.checkpoint_directory} holds an unfinished run with other settings; repeat those, or delete it"
            )
        write_atomically(marker, identity.encode())

    def get_card_metadata(self, step_count: int, training_data: str, dataset_licence: str) -> dict[str, Any]:
        """Return the card's provenance fields. A fine-tuned model inherits the initial model's licence and splits."""
        initial_model = self.start_from
        licences = [self.licence or dataset_licence, *([initial_model.card.licence] if initial_model else [])]
        return {
            "description": f"Trained for {step_count:,} steps"
            + (f", starting from {initial_model.name}" if initial_model else ""),
            "training_data": training_data,
            "training_splits": initial_model.card.training_splits if initial_model else {},
            "command": self.command,
            "licence": join_licences(licences),
            "commercial_use": self._allows_commercial_use(data_has_terms=licences[0] != UNDECLARED_LICENCE),
        }

    def _allows_commercial_use(self, data_has_terms: bool) -> bool:
        """Unless `commercial_use` is declared, only fine-tuning on data with no terms of its own can allow it."""
        if self.start_from and not self.start_from.card.commercial_use:
            return False
        if self.commercial_use is None:
            return self.start_from is not None and not data_has_terms
        return self.commercial_use

    def finalize_model(self, model: Model, *datasets: Dataset, scene_types: list[SceneType] | None = None) -> Model:
        """Record the training data and its scene types in `model`, and delete the checkpoint directory.

        `evaluate` excludes the recorded samples of `datasets`. With no datasets, the splits are recorded by name.
        `scene_types` are estimated from `datasets` by default.
        """
        record_training_samples(model, datasets, self.start_from)
        if not datasets:
            splits = dict(model.card.training_splits)
            for name, split_names in parse_training_splits(model.card.training_data).items():
                splits[name] = sorted({*splits.get(name, ()), *split_names})
            model = replace(model, card=model.card.model_copy(update={"training_splits": splits}))
        if scene_types is None:  # place recognition accepts any, since it verifies each match geometrically
            scene_types = [] if model.card.task == "locate" else _estimate_scene_types(datasets)
        model = replace(model, card=model.card.model_copy(update={"scene_types": scene_types}))
        if datasets and datasets[0].classes == model.card.classes and model.card.asprs_codes is None:
            asprs_codes = select_asprs_codes(model.card.classes, datasets[0].class_values)
            model = replace(model, card=model.card.model_copy(update={"asprs_codes": asprs_codes}))
        write_card(model.path, model.card)
        shutil.rmtree(self.checkpoint_directory)
        return model


def _estimate_scene_types(datasets: Sequence[Dataset]) -> list[SceneType]:
    """Return the scene types of a few samples of each dataset, or [] (accept any) if most samples have none."""
    from pointserve.models.scene_type import estimate_scene_type

    samples = [sample for dataset in datasets for sample in dataset.samples[:: len(dataset.samples) // 8 + 1]]
    scene_types = [scene_type for sample in samples if (scene_type := estimate_scene_type(sample.read()[0]))]
    return sorted(set(scene_types)) if 2 * len(scene_types) > len(samples) else []
