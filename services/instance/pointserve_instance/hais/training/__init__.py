"""Creating a HAIS model directory, by training or from the released checkpoint."""

from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from pydantic import Field

from pointserve.cloud import Array
from pointserve.datasets import open_labelled_dataset, scannet
from pointserve.datasets.names import normalize_name
from pointserve.errors import InvalidInput, quote_truncated
from pointserve.models.card import Card
from pointserve.models.folder import MAIN_NETWORK, Model
from pointserve.models.palette import make_palette
from pointserve.models.public_datasets import SCANNET
from pointserve.nn.export import SparseExportSpec, write_model
from pointserve.nn.losses import compute_class_weights
from pointserve.schemas import parse_options
from pointserve.training.config import TrainingConfig
from pointserve.training.loop import OptimizerConfig, load_pretrained_weights, run_training_loop, uses_gpu
from pointserve_instance.hais.checkpoint import RELEASED_CONFIG, read_network
from pointserve_instance.hais.config import PAPER_NETWORK_CONFIG, REFINER_NETWORK, STARTER_NETWORK_CONFIG, ModelConfig
from pointserve_instance.hais.inputs import generate_sample_inputs
from pointserve_instance.hais.network import HaisNetwork
from pointserve_instance.hais.training.augmentation import InstanceBank
from pointserve_instance.hais.training.batch_sampler import BatchSampler
from pointserve_instance.hais.training.cad_objects import read_cad_objects
from pointserve_instance.hais.training.losses import HaisLoss
from pointserve_instance.hais.training.scenes import compute_class_statistics, read_scene
from pointserve_instance.hais.training.wall_fixtures import WallFixtureSampler

NETWORK_CONFIGS = {"starter": STARTER_NETWORK_CONFIG, "paper": PAPER_NETWORK_CONFIG}
DEFAULT_STUFF_CLASSES = ("wall", "floor", "ceiling")
CROP_AREA_M2 = 23  # of surface in a training crop on a CPU; four times that on a GPU


class Settings(OptimizerConfig):
    optimiser: Literal["adamw", "muon", "sgd"] = "muon"
    size: Literal["starter", "paper"] | None = None
    stuff: str | None = Field(None, description="The classes that form no instances, separated by commas.")
    furniture: Path | None = Field(
        None, description="A ModelNet40 directory, whose furniture is pasted into the scenes."
    )
    up: Literal["y", "z"] = "z"
    batch: int = Field(3, ge=2, le=64)


def train_model(training_config: TrainingConfig) -> Model | None:
    """Train and write a model. Returns None in every distributed process but the first."""
    settings = parse_options(Settings, training_config.settings)
    initial_model = training_config.get_initial_model("hais")
    if initial_model and settings.size:
        raise InvalidInput(f"--set size cannot be combined with --from, which keeps the size of {initial_model.name}")
    network_config = (
        ModelConfig.from_card(initial_model.card).size if initial_model else NETWORK_CONFIGS[settings.size or "starter"]
    )
    dataset = open_labelled_dataset(training_config.data_directory, training_config.split, True)
    classes, is_thing = dataset.classes, _compute_thing_mask(dataset.classes, settings.stuff)
    scenes = [read_scene(sample, is_thing, network_config, settings.up) for sample in dataset.samples]
    thing_names = [name if is_thing_class else "" for name, is_thing_class in zip(classes, is_thing, strict=True)]
    cad_objects = (
        read_cad_objects(settings.furniture, thing_names, np.random.default_rng(0)) if settings.furniture else []
    )
    scan_statistics, cad_statistics = (
        compute_class_statistics(source, len(classes), network_config) for source in (scenes, cad_objects)
    )
    if not any(scan_statistics):
        raise InvalidInput(f"{dataset.name} has no instances: every `instance` is -1, or of a class in `stuff`")
    seen_labels = {label for scene in scenes for label in np.unique(scene.labels)}
    config = ModelConfig(
        size=network_config,
        usual=[from_scans or from_cad for from_scans, from_cad in zip(scan_statistics, cad_statistics, strict=True)],
        unseen=[name for label, name in enumerate(classes) if label not in seen_labels],
    )

    torch.manual_seed(training_config.seed)
    network = HaisNetwork(network_config, len(classes))
    if initial_model:
        load_pretrained_weights(network, initial_model, classes, "backbone.semantic.1.")
    max_point_count = round(CROP_AREA_M2 * (4 if uses_gpu(training_config) else 1) / network_config.voxel**2)
    sampler = BatchSampler(
        scenes,
        InstanceBank(scenes, cad_objects),
        WallFixtureSampler(thing_names, classes),
        network_config,
        settings.batch,
        max_point_count,
    )
    rng = np.random.default_rng(0)  # augmentation changes the class frequencies
    weights = compute_class_weights((sampler(rng)["labels"] for _ in range(20)), len(classes)).clamp(max=4)
    step_count = run_training_loop(HaisLoss(network, config, weights), sampler, training_config, settings)
    if step_count is None:
        return None
    data_summary = dataset.format_summary("scans")
    if cad_objects:
        data_summary += f", and {len(cad_objects):,} shapes of ModelNet40"
    card_fields = training_config.get_card_metadata(step_count, data_summary, dataset.licence)
    model = write_hais_model(
        network, config, training_config.output_directory, classes=classes, label_ids=dataset.label_ids, **card_fields
    )
    return training_config.finalize_model(model, dataset)


def import_checkpoint(checkpoint: Path, output_directory: Path) -> Model:
    return write_hais_model(
        read_network(checkpoint),
        RELEASED_CONFIG,
        output_directory,
        description=f"Imported from {checkpoint.name}",
        classes=list(scannet.NYU40_IDS),
        label_ids=list(scannet.NYU40_IDS.values()),
        training_data="ScanNet v2",
        licence=f"Those of the checkpoint's authors, and {scannet.LICENCE}",
        **SCANNET.get_card_fields(),
    )


def write_hais_model(network: HaisNetwork, config: ModelConfig, output_directory: Path, **card_fields: Any) -> Model:
    card = Card(
        task="instances",
        architecture="hais",
        colours=make_palette(len(card_fields["classes"])),
        network=config.model_dump(mode="json"),
        **card_fields,
    )
    inputs = generate_sample_inputs(config.size)
    graphs = {
        MAIN_NETWORK: SparseExportSpec(network.backbone, inputs[MAIN_NETWORK]),
        REFINER_NETWORK: SparseExportSpec(network.refiner, inputs[REFINER_NETWORK]),
    }
    return write_model(network, graphs, card, output_directory)


def _compute_thing_mask(classes: list[str], stuff: str | None) -> Array:
    """Return the mask of the `classes` that form instances."""
    names = [normalize_name(name) for name in classes]
    stuff_names = (
        DEFAULT_STUFF_CLASSES if stuff is None else [normalize_name(name) for name in stuff.split(",") if name.strip()]
    )
    if stuff and (unknown := set(stuff_names) - set(names)):
        raise InvalidInput(
            f"stuff names {quote_truncated(min(unknown))}, which is not one of the classes: {', '.join(classes)}"
        )
    return np.array([name not in stuff_names for name in names])
