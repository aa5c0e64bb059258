"""Trains a 2DPASS model from scratch, or fine-tunes one."""

from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from pydantic import Field, TypeAdapter, field_validator

from pointserve.datasets import Dataset
from pointserve.datasets.base import add_path_to_errors
from pointserve.errors import InvalidInput
from pointserve.models.folder import Model
from pointserve.models.public_datasets import SEMANTIC_KITTI
from pointserve.nn.losses import compute_class_weights
from pointserve.schemas import parse_options
from pointserve.training.config import TrainingConfig, join_licences
from pointserve.training.loop import OptimizerConfig, load_pretrained_weights, run_training_loop, uses_gpu
from pointserve_segmentation.datasets import open_dataset
from pointserve_segmentation.datasets.base import ScanSample
from pointserve_segmentation.datasets.semantic_kitti import find_image_path
from pointserve_segmentation.preprocessing import ground
from pointserve_segmentation.twodpass.config import NETWORK_CONFIGS, NetworkConfig
from pointserve_segmentation.twodpass.network import TwoDPassNetwork
from pointserve_segmentation.twodpass.training.augmentation import Augmenter
from pointserve_segmentation.twodpass.training.batch_sampler import BatchSampler
from pointserve_segmentation.twodpass.training.box_supervision import combine_datasets
from pointserve_segmentation.twodpass.training.export import save_model
from pointserve_segmentation.twodpass.training.image_branch import FrozenEncoder, ImageEncoder, PaperEncoder
from pointserve_segmentation.twodpass.training.losses import TrainingObjective
from pointserve_segmentation.twodpass.training.object_pasting import ObjectPaster
from pointserve_segmentation.twodpass.training.scan_loader import ScanLoader, estimate_training_sensor
from pointserve_segmentation.twodpass.training.training_scan import LABEL

STATISTICS_SCAN_COUNT = 96  # scans from which class counts, spacing and sensor height are estimated
MIN_STATISTICS_TILE_COUNT = 24  # for a dataset of a few large world-frame clouds


class TrainingSettings(OptimizerConfig):
    """The keys of `--set`."""

    size: Literal["starter", "kitti-small", "kitti-large", "nuscenes-small", "nuscenes-large"] | None = None
    width: int | None = Field(None, ge=4, le=512, multiple_of=2)
    scales: tuple[int, ...] | None = Field(None, min_length=2, max_length=8)
    range: float | None = Field(
        None, ge=1, le=150, description="Half the side of the bounds, in metres. The voxel size scales with it."
    )
    images: Literal["auto", "none", "resnet34", "resnet18"] = "auto"
    image_weights: Path | None = None
    batch: int | None = Field(None, ge=1, le=64, description="Scans per step: 8 on a GPU, 2 on a CPU.")
    points: int | None = Field(None, ge=100, description="The maximum per scan: 200,000 on a GPU, 30,000 on a CPU.")
    augment: Literal["strong", "paper"] = "strong"
    other_sensors: float = Field(0.25, ge=0, le=1)
    no_intensity: float = Field(0.0, ge=0, le=1)
    sector: float = Field(360.0, ge=10, le=360, description="The azimuth range kept of each scan, in degrees.")
    boxes: Path | None = Field(None, description="A dataset with box annotations, to train on as well.")
    objects: int | None = Field(None, ge=0, le=200, description="Pasted per scan: with boxes, 24 per 360°; else 0.")
    freeze_norms: bool = Field(False, description="Keep the batch norm statistics of the initial model.")
    retain: float = Field(0.0, ge=0, description="The weight of distillation from the initial model.")
    stage_losses: bool = True
    lovasz: float = Field(1.0, ge=0)

    @field_validator("scales", mode="before")
    @classmethod
    def _split_scales(cls, value: Any) -> Any:
        return value.split(",") if isinstance(value, str) else value

    @field_validator("scales")
    @classmethod
    def _validate_scales(cls, scales: tuple[int, ...]) -> tuple[int, ...]:
        if any(coarse not in (fine, 2 * fine) for fine, coarse in zip((1, *scales), scales, strict=False)):
            raise ValueError("starting from 1, each scale must equal or double the one before")
        return scales

    def resolve_network_config(self, initial_model: Model | None) -> NetworkConfig:
        if initial_model and (self.size or self.width or self.scales or self.range):
            raise InvalidInput(
                f"--from keeps the size of {initial_model.name}, so size, width, scales and range cannot be set"
            )
        if initial_model:
            return TypeAdapter(NetworkConfig).validate_python(initial_model.card.network)
        network_config = NETWORK_CONFIGS[self.size or "starter"]
        range_m = self.range or network_config.high[0]
        low, high = (-range_m, -range_m, network_config.low[2]), (range_m, range_m, network_config.high[2])
        return replace(
            network_config,
            width=self.width or network_config.width,
            scales=self.scales or network_config.scales,
            low=low,
            high=high,
        )


def train_model(config: TrainingConfig) -> Model | None:
    """Train and save a model. In distributed training, return None in every process but the first."""
    settings = parse_options(TrainingSettings, config.settings)
    is_gpu = uses_gpu(config)
    initial_model = config.get_initial_model("2dpass")
    if settings.freeze_norms and not initial_model:
        raise InvalidInput("freeze_norms=true needs --from, since an untrained network has no batch norm statistics")
    data = combine_datasets(
        open_dataset(config.data_directory, config.split, training=True), settings.boxes, initial_model
    )
    dataset = data.merged
    if settings.retain and (not initial_model or initial_model.card.classes != dataset.classes):
        raise InvalidInput(f"retain={settings.retain:g} needs --from with a model of the same classes as the data")
    statistics_indices = range(0, len(dataset.samples), -(-len(dataset.samples) // STATISTICS_SCAN_COUNT))
    torch.manual_seed(config.seed)
    network_config = settings.resolve_network_config(initial_model)
    network = TwoDPassNetwork(network_config, len(dataset.classes))
    if initial_model:
        load_pretrained_weights(network, initial_model, dataset.classes, "classify.")
    encoder = _create_image_encoder(settings, dataset, network_config.width, is_gpu)
    sensor_height_m = (
        initial_model.card.sensor_height if initial_model else _estimate_sensor_height(dataset, statistics_indices)
    )
    max_intensity = initial_model.card.intensity_scale if initial_model else 1.0

    scans = ScanLoader(dataset, sensor_height_m, config.checkpoint_directory / "tiles", bool(encoder), data.teacher)
    statistics_scans = scans.sample_statistics_scans(statistics_indices, MIN_STATISTICS_TILE_COUNT)
    spacing_m = float(np.median([ground.estimate_spacing(scan) for scan in statistics_scans]).clip(0.001, 100).round(3))
    class_weights = compute_class_weights(
        (scan[:, LABEL].clip(min=-1) for scan in statistics_scans), len(dataset.classes)
    )
    default_object_count = round(settings.sector / 15) if data.box_labels else 0
    object_count = default_object_count if settings.objects is None else settings.objects
    augmenter = replace(
        Augmenter.from_scans(statistics_scans, len(dataset.classes), settings.other_sensors),
        sector_angle=np.radians(settings.sector),
        paster=ObjectPaster.from_scans(statistics_scans, dataset.classes, object_count) if object_count else None,
    )
    batch_sampler = BatchSampler(
        scans,
        batch_size=settings.batch or (8 if is_gpu else 2),
        max_point_count=settings.points or (200_000 if is_gpu else 30_000),
        bounds=network_config.bounds,
        max_intensity=max_intensity,
        augmenter=augmenter if settings.augment == "strong" else None,
        prepare_image=encoder.prepare_image if encoder else None,
        no_intensity_probability=settings.no_intensity,
    )
    objective = TrainingObjective(
        network,
        class_weights,
        settings.lovasz,
        encoder,
        data.box_labels,
        settings.freeze_norms,
        settings.stage_losses,
        settings.retain,
    )
    if (step_count := run_training_loop(objective, batch_sampler, config, settings)) is None:
        return None
    summary = "; ".join(part.format_summary("scans") for part in data.datasets)
    licence = join_licences(part.licence for part in data.datasets)
    card_fields = config.get_card_metadata(step_count, summary, licence)
    card_fields |= {"classes": dataset.classes, "label_ids": dataset.label_ids, "intensity_scale": max_intensity}
    if initial_model:
        sizes = initial_model.card.object_sizes
        card_fields["object_sizes"] = {name: sizes[name] for name in dataset.classes if name in sizes}
    return config.finalize_model(
        save_model(
            network,
            network_config,
            config.output_directory,
            sensor_height=sensor_height_m,
            spacing=spacing_m,
            **card_fields,
        ),
        *data.datasets,
    )


def _create_image_encoder(
    settings: TrainingSettings, dataset: Dataset, width: int, is_gpu: bool
) -> ImageEncoder | None:
    has_images = any(map(find_image_path, dataset.samples))
    if settings.images == "none" or (settings.images == "auto" and not has_images):
        return None
    if not has_images:
        raise InvalidInput(f"images={settings.images} needs image_2/*.png beside each sequence's velodyne directory")
    if settings.images == "resnet34" or (settings.images == "auto" and is_gpu):
        return PaperEncoder(width)
    return FrozenEncoder(width, settings.image_weights)


def _estimate_sensor_height(dataset: Dataset, statistics_indices: range) -> float | None:
    if dataset.name == SEMANTIC_KITTI.name and isinstance(dataset.samples[0], ScanSample):
        return SEMANTIC_KITTI.sensor_height
    heights = []
    for sample in (dataset.samples[i] for i in statistics_indices):
        cloud = sample.read().cloud
        with add_path_to_errors(sample.path):
            if sensor := estimate_training_sensor(cloud):
                heights.append(sensor.height_m)
    known_heights = [height for height in heights if height is not None]
    return round(float(np.median(known_heights)), 2) if known_heights else None
