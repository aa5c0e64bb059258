"""Training an aerial model on classified tiles."""

from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from pydantic import Field

from pointserve.datasets.aerial import AerialTile, open_aerial_dataset
from pointserve.errors import InvalidInput
from pointserve.models.card import Card
from pointserve.models.folder import MAIN_NETWORK, Model
from pointserve.nn.export import SparseExportSpec, write_model
from pointserve.schemas import parse_options
from pointserve.training.config import TrainingConfig
from pointserve.training.loop import OptimizerConfig, load_pretrained_weights, run_training_loop
from pointserve_segmentation.aerial import asprs
from pointserve_segmentation.aerial.config import HEAD_NETWORK, NetworkConfig
from pointserve_segmentation.aerial.network import AerialNetwork
from pointserve_segmentation.aerial.synthetic import generate_sample_inputs
from pointserve_segmentation.aerial.training.batch_sampler import BatchSampler
from pointserve_segmentation.aerial.training.losses import AerialLoss
from pointserve_segmentation.aerial.training.scene import read_training_tiles

MAX_CLASS_COUNT = 30  # with noise, they are the bits of an int32
# A batch has few crops, of very different densities, so its statistics differ from the running ones that serving uses.
FROZEN_NORM_FRACTION, NORM_MOMENTUM = 0.4, 0.02


class Settings(OptimizerConfig):
    optimiser: Literal["adamw", "muon", "sgd"] = "muon"
    batch: int = Field(5, ge=1, le=64, description="Crops in a batch.")
    new: int = Field(2, ge=1, le=64, description="New crops in a batch. The others are from recent batches.")
    voxels: int = Field(5000, ge=500, le=200_000, description="The approximate number of voxels in a crop.")
    generated: float = Field(0.55, ge=0, le=1, description="The fraction of crops that get generated objects.")


def train_model(training_config: TrainingConfig) -> Model | None:
    """Train and write a model. Returns None in every distributed process but the first."""
    settings = parse_options(Settings, training_config.settings)
    initial_model = training_config.get_initial_model("aerial")
    dataset = open_aerial_dataset(training_config.data_directory, training_config.split, training=True)
    if len(dataset.classes) > MAX_CLASS_COUNT:
        raise InvalidInput(f"{dataset.name} has {len(dataset.classes)} classes, and the limit is {MAX_CLASS_COUNT}")
    rng, class_fields = np.random.default_rng(0), asprs.get_card_fields(dataset.classes, dataset.class_values)
    ground_labels = [label for label, code in enumerate(class_fields["asprs_codes"]) if code in asprs.SURFACE_CODES]
    tiles = [tile for sample in dataset.samples for tile in read_training_tiles(sample, ground_labels, rng)]
    if not tiles:
        raise InvalidInput(f"no point of {dataset.name} has a label")

    config = NetworkConfig(classes=dataset.classes)
    torch.manual_seed(training_config.seed)
    network = _create_network(config, initial_model)
    generated_fraction = (
        settings.generated if isinstance(dataset.samples[0], AerialTile) else 0
    )  # else the classes differ
    sampler = BatchSampler(
        tiles,
        config,
        settings.batch,
        min(settings.new, settings.batch),
        settings.voxels,
        generated_fraction,
        bool(ground_labels),
    )
    sampler(rng)  # compiles the kernels once, before the time budget starts and the workers fork
    frozen_norm_fraction = 1 if initial_model else FROZEN_NORM_FRACTION
    step_count = run_training_loop(AerialLoss(network), sampler, training_config, settings, frozen_norm_fraction)
    if step_count is None:
        return None
    data_summary = dataset.format_summary("tiles") + (", and generated scenes" if generated_fraction else "")
    card_fields = training_config.get_card_metadata(step_count, data_summary, dataset.licence)
    model = write_aerial_model(network, config, training_config.output_directory, **class_fields, **card_fields)
    return training_config.finalize_model(model, dataset, scene_types=["airborne"])


def import_checkpoint(checkpoint: Path, output_directory: Path) -> Model:
    raise InvalidInput(f"the aerial architecture has no released checkpoints, so {checkpoint} cannot be imported")


def _create_network(config: NetworkConfig, initial_model: Model | None) -> AerialNetwork:
    network = AerialNetwork(config)
    for module in network.modules():
        if isinstance(module, torch.nn.BatchNorm1d):
            module.momentum = NORM_MOMENTUM
    if initial_model:
        # The card lists the served classes, and the classifier's columns are the network's own.
        initial_classes = [*NetworkConfig.model_validate(initial_model.card.network).classes, ""]
        renamed_model = replace(initial_model, card=initial_model.card.model_copy(update={"classes": initial_classes}))
        load_pretrained_weights(network, renamed_model, [*config.classes, ""], "head.classify.")
    return network


def write_aerial_model(
    network: AerialNetwork, config: NetworkConfig, output_directory: Path, **card_fields: Any
) -> Model:
    card = Card(
        task="segment",
        architecture="aerial",
        network=config.model_dump(mode="json"),
        **card_fields,
    )
    inputs = generate_sample_inputs(config)
    export_specs = {
        MAIN_NETWORK: SparseExportSpec(network.backbone, inputs[MAIN_NETWORK]),
        HEAD_NETWORK: SparseExportSpec(network.head, inputs[HEAD_NETWORK]),
    }
    return write_model(network, export_specs, card, output_directory)
