"""The entry points of `pointserve train voloc` and `pointserve models import depoco`."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from pydantic import Field
from torch import nn

from pointserve.errors import InvalidInput
from pointserve.models.card import Card
from pointserve.models.folder import MAIN_NETWORK, Model
from pointserve.nn.export import DenseExportSpec, write_model
from pointserve.runtime.atomic_write import write_atomically
from pointserve.schemas import parse_options
from pointserve.training.config import TrainingConfig
from pointserve.training.loop import BatchFactory, OptimizerConfig, run_training_loop
from pointserve_placerec.aggregator.inputs import ROW_COUNT
from pointserve_placerec.aggregator.network import Aggregator
from pointserve_placerec.compressor.checkpoint import read_depoco
from pointserve_placerec.compressor.config import CompressorConfig
from pointserve_placerec.compressor.inputs import build_encoder_inputs
from pointserve_placerec.compressor.network import CompressorNetwork
from pointserve_placerec.compressor.serialization import DECODER_BUCKETS, ENCODER_BUCKETS
from pointserve_placerec.evaluation.held_out import create_dataset
from pointserve_placerec.mapping.sequences import find_sequences
from pointserve_placerec.training.aggregator_batches import AggregatorBatchSampler
from pointserve_placerec.training.aggregator_loss import LazyQuadrupletLoss
from pointserve_placerec.training.compressor_batches import CompressorBatchSampler
from pointserve_placerec.training.compressor_loss import ReconstructionLoss
from pointserve_placerec.training.locations import iter_training_locations


class TrainingSettings(OptimizerConfig):
    compressor: float = Field(0.7, ge=0, description="Its fraction of the time and steps. 0 keeps that of --from.")
    lidar: float = Field(0.2, ge=0, description="The fraction for pre-training the aggregator on scans.")
    visual: float = Field(0.1, ge=0, description="The fraction for fine-tuning it on visual clouds.")
    patches: int = Field(4, ge=2, le=1024, description="The compressor's batch size.")
    places: int = Field(8, ge=3, le=1024, description="The aggregator's batch size, in locations.")
    submaps: int = Field(500, ge=1, description="The maximum to load, sampled evenly over the sequences.")


class VolocNetwork(nn.Module):
    def __init__(self, compressor: CompressorNetwork, aggregator: Aggregator | None = None) -> None:
        super().__init__()
        self.compressor, self.aggregator = compressor, aggregator


def import_checkpoint(checkpoint: Path, destination: Path) -> Model:
    variant, compressor = read_depoco(checkpoint)
    card_metadata = {
        "description": f"DEPOCO's {variant} compressor, with no aggregator",
        "training_data": "KITTI odometry, by DEPOCO's authors",
        "licence": "MIT; trained on KITTI, which is CC BY-NC-SA",
    }
    return export_model(VolocNetwork(compressor), "depoco", card_metadata, destination)


def train_model(config: TrainingConfig) -> Model | None:
    settings = parse_options(TrainingSettings, config.settings)
    sequences = find_sequences(config.data_directory, config.split)
    torch.manual_seed(config.seed)
    network = _initialize_network(config, settings)
    submap_specs = [(sequence, spec) for sequence in sequences for spec in sequence.iter_submaps()]
    submap_specs = submap_specs[:: -(-len(submap_specs) // settings.submaps)]
    config.lock_checkpoint_directory(settings)
    compressor, stages = network.compressor, _StageRunner(config, settings, network)
    stages.run_stage(
        "compressor",
        lambda: (
            ReconstructionLoss(compressor),
            CompressorBatchSampler(
                [spec.read_points() for _, spec in submap_specs], compressor.config, settings.patches
            ),
        ),
    )
    if network.aggregator:
        aggregator = network.aggregator
        get_locations = cache(lambda: list(iter_training_locations(submap_specs, compressor, config.seed)))
        stages.run_stage(
            "lidar",
            lambda: (
                LazyQuadrupletLoss(aggregator),
                AggregatorBatchSampler(get_locations(), settings.places, has_visual_queries=False),
            ),
        )
        stages.run_stage(
            "visual",
            lambda: (
                LazyQuadrupletLoss(aggregator),
                AggregatorBatchSampler(get_locations(), settings.places, has_visual_queries=True),
            ),
        )
    if not stages.is_writer:
        return None
    sequence_names = ", ".join(sequence.name for sequence in sequences)
    training_data = f"{len(submap_specs):,} submaps of {config.data_directory.resolve().name} ({sequence_names})"
    card_metadata = config.get_card_metadata(stages.step_count, training_data, "The terms of the training data")
    return config.finalize_model(
        export_model(network, "voloc", card_metadata, config.output_directory),
        create_dataset(config.data_directory, sequences),
    )


def _initialize_network(config: TrainingConfig, settings: TrainingSettings) -> VolocNetwork:
    initial_model = config.start_from
    if initial_model and initial_model.card.task != "locate":
        raise InvalidInput(
            f"--from needs a voloc or depoco model, and {initial_model.name} is a {initial_model.card.architecture}"
        )
    if not settings.compressor and not (initial_model and settings.lidar + settings.visual):
        raise InvalidInput("compressor=0 needs --from, for a trained compressor, and lidar or visual above 0")
    compressor_config = (
        CompressorConfig.model_validate(initial_model.card.network["compressor"])
        if initial_model
        else CompressorConfig()
    )
    # An aggregator is kept only if it is retrained, since it depends on the compressor's features.
    network = VolocNetwork(
        CompressorNetwork(compressor_config),
        Aggregator(compressor_config.features) if settings.lidar + settings.visual else None,
    )
    if initial_model:
        network.load_state_dict(
            {name: torch.tensor(values) for name, values in initial_model.load_weights().items()}, strict=False
        )
    return network


class _StageRunner:
    """Runs each stage as a separate training loop. A resumed command skips the completed stages."""

    def __init__(self, config: TrainingConfig, settings: TrainingSettings, network: VolocNetwork) -> None:
        self.config, self.settings, self.network, self.step_count, self.is_writer = config, settings, network, 0, True

    def run_stage(self, name: str, create_stage: Callable[[], tuple[nn.Module, BatchFactory]]) -> None:
        config, settings = self.config, self.settings
        fraction = getattr(settings, name) / (settings.compressor + settings.lidar + settings.visual)
        if not fraction:
            return
        weights_path = config.checkpoint_directory / f"{name}.safetensors"
        if weights_path.exists():
            state = safetensors.torch.load_file(weights_path)
            self.step_count += int(state.pop("steps"))
            self.network.load_state_dict(state)
            return
        print(f"stage: {name}", flush=True)
        loss, sampler = create_stage()
        steps = config.steps and int(np.ceil(config.steps * fraction))
        stage_config = replace(
            config, output_directory=config.checkpoint_directory / name, minutes=config.minutes * fraction, steps=steps
        )
        step_count = run_training_loop(loss, sampler, stage_config, settings)
        self.step_count, self.is_writer = self.step_count + (step_count or 0), step_count is not None
        if self.is_writer:
            write_atomically(
                weights_path, safetensors.torch.save(self.network.state_dict() | {"steps": torch.tensor(step_count)})
            )


def export_model(network: VolocNetwork, architecture: str, card_metadata: dict[str, Any], destination: Path) -> Model:
    """Write `network` as a model directory, with its encoder, two decoder stages and aggregator as ONNX graphs."""
    compressor, rng = network.cpu().eval().compressor, np.random.default_rng(0)
    _, inputs = build_encoder_inputs(rng.uniform(0, (8, 8, 0.3), (3000, 3)).astype(np.float32), compressor.config)
    with torch.no_grad():
        features = compressor.encoder({name: torch.from_numpy(values) for name, values in inputs.items()})
        coarse = {name: values.numpy() for name, values in compressor.decoder(features).items()}
    encoder_axes = {name: f"rows{name[-1]}" for name in inputs} | {"features": "rows2"}
    decoder_axes = dict.fromkeys(("features", "sketch", "state", "offsets"), "codes")
    graphs = {
        MAIN_NETWORK: DenseExportSpec(compressor.encoder, inputs, encoder_axes, ENCODER_BUCKETS),
        "sketch": DenseExportSpec(
            compressor.decoder, {"features": features["features"].numpy()}, decoder_axes, DECODER_BUCKETS
        ),
        "detail": DenseExportSpec(compressor.decoder, coarse, decoder_axes, DECODER_BUCKETS),
    }
    if network.aggregator:
        rows = rng.uniform(-1, 1, (1, 2, ROW_COUNT, 3 + compressor.config.features)).astype(np.float32)
        graphs["aggregator"] = DenseExportSpec(network.aggregator, {"rows": rows}, {}, [{}])
    settings = {"compressor": compressor.config.model_dump(), "aggregator": bool(network.aggregator)}
    card = Card(task="locate", architecture=architecture, network=settings, **card_metadata)
    return write_model(network, graphs, card, destination)
