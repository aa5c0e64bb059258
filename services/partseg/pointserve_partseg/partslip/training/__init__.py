"""`pointserve train partslip`: extract each object's features once, then fit one offset per part name."""

import time
from collections import defaultdict
from pathlib import Path

import numpy as np
import torch
from pydantic import BaseModel
from rich.console import Console
from rich.progress import track

from pointserve.datasets.held_out import record_training_samples
from pointserve.engines import EngineConfig
from pointserve.errors import InvalidInput, NotFound, quote_truncated
from pointserve.models.card import Card
from pointserve.models.folder import Model
from pointserve.models.palette import make_palette
from pointserve.models.repository import ModelRepository
from pointserve.nn.export import write_model
from pointserve.runtime.compute_pool import ComputePool, get_cpu_limit
from pointserve.schemas import UpAxis, parse_options
from pointserve.training.config import TrainingConfig
from pointserve_partseg.partslip.datasets import open_categories
from pointserve_partseg.partslip.feature_extractor import get_shared_extractor
from pointserve_partseg.partslip.prompt import NOT_PULLED_MESSAGE, PULL_COMMAND, normalize_part_name
from pointserve_partseg.partslip.prompt_offsets import OFFSETS_KEY, PromptOffsets, resolve_base_model
from pointserve_partseg.partslip.training.prompt_tuning import (
    DEFAULT_STEP_COUNT,
    TuningSample,
    build_tuning_samples,
    fit_offset,
)


class TrainingSettings(BaseModel, extra="forbid"):
    up: UpAxis = None


def train_model(config: TrainingConfig) -> Model:
    settings = parse_options(TrainingSettings, config.settings)
    categories = open_categories(config.data_directory, config.split, training=True)
    initial_model = config.get_initial_model("partslip") or _find_base_model(config.output_directory.parent)
    base, console = resolve_base_model(initial_model), Console(stderr=True, markup=False, highlight=False)
    extractor = get_shared_extractor(base, EngineConfig(pool=ComputePool(get_cpu_limit())))
    deadline = time.monotonic() + 60 * config.minutes
    objects = [(category, sample) for category in categories for sample in category.samples]
    order, object_count = np.random.default_rng(config.seed).permutation(len(objects)), 0
    samples_by_name: dict[str, list[TuningSample]] = defaultdict(list)
    for category, sample in track([objects[i] for i in order], "extracting features", console=console):
        if object_count and time.monotonic() > deadline:
            console.print(f"reached the --minutes limit after {object_count} of {len(objects)} objects")
            break
        names, object_count = list(map(normalize_part_name, category.classes)), object_count + 1
        for name, tuning_sample in zip(
            names, build_tuning_samples(extractor, sample.read(), names, settings.up), strict=True
        ):
            samples_by_name[name].append(tuning_sample)
    fitted_offsets = {
        name: fit_offset(samples, config.steps or DEFAULT_STEP_COUNT)
        for name, samples in samples_by_name.items()
        if any(sample.targets.any() for sample in samples)
    }
    if not fitted_offsets:
        raise InvalidInput(f"no point in the training objects of {config.data_directory} has a label")
    offsets = PromptOffsets.from_model(initial_model).offsets | fitted_offsets
    for name in sorted(samples_by_name.keys() - offsets.keys()):
        console.print(f"no training object has the part {quote_truncated(name)}, so it stays zero-shot")
    all_names = [*initial_model.card.classes, *(name for category in categories for name in category.classes)]
    original_spellings = {normalize_part_name(name): name for name in all_names if normalize_part_name(name) in offsets}
    data_summary = (
        f"{object_count} objects of {config.data_directory.resolve().name} ({', '.join(categories[0].splits)})"
    )
    card = Card(
        scene_types=["object"],
        task="parts",
        architecture="partslip",
        base=base.name,
        classes=list(original_spellings.values()),
        colours=make_palette(len(original_spellings)),
        units="any",
        up="y",
        network=base.card.network,
        **config.get_card_metadata(0, data_summary, categories[0].licence)
        | {"description": f"Prompts tuned for {base.name}"},
    )
    rows = torch.from_numpy(np.stack([offsets[name] for name in original_spellings]))
    model = write_model(torch.nn.ParameterDict({OFFSETS_KEY: rows}), {}, card, config.output_directory)
    record_training_samples(model, categories, initial_model)
    return model


def import_checkpoint(checkpoint: Path, destination: Path) -> Model:
    raise InvalidInput(f"PartSLIP's own checkpoints are for GLIP, which pointserve does not run; use `{PULL_COMMAND}`")


def _find_base_model(models_directory: Path) -> Model:
    repository = ModelRepository([models_directory] if models_directory.is_dir() else [], bundled=False)
    for model in repository.models.values():
        if model.card.architecture == "partslip" and not model.card.base:
            return model
    raise NotFound(NOT_PULLED_MESSAGE.replace("a prompt", "tuning"))
