"""Creation of a PCT model directory, by training or from the released checkpoint."""

from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from pydantic import Field

from pointserve.datasets import Dataset, Sample, open_labelled_dataset
from pointserve.datasets.base import add_path_to_errors
from pointserve.errors import InvalidInput
from pointserve.geometry.transforms import TO_Z_UP, transform_points
from pointserve.geometry.voxel_grid import voxelize
from pointserve.indoor.alignment import estimate_alignment
from pointserve.models import public_datasets
from pointserve.models.card import Card, UpEstimator
from pointserve.models.folder import MAIN_NETWORK, Model
from pointserve.models.palette import make_palette
from pointserve.nn.export import DenseExportSpec, write_model
from pointserve.nn.losses import compute_class_weights
from pointserve.schemas import parse_options
from pointserve.training.config import TrainingConfig
from pointserve.training.loop import BatchFactory, OptimizerConfig, load_pretrained_weights, run_training_loop, uses_gpu
from pointserve_partseg.pct import datasets
from pointserve_partseg.pct.blocks import VOXEL_SIZE_M
from pointserve_partseg.pct.checkpoint import MODELNET40_CLASSES, read_network
from pointserve_partseg.pct.config import PAPER_VARIANTS, STARTER_CONFIGS, ModelConfig, PctTask
from pointserve_partseg.pct.inputs import build_inputs
from pointserve_partseg.pct.network import PctNetwork
from pointserve_partseg.pct.training.batch_sampler import BlockBatchSampler, ShapeBatchSampler, TrainingExample
from pointserve_partseg.pct.training.losses import PctLoss
from pointserve_partseg.preprocessing.batching import stack_inputs
from pointserve_partseg.preprocessing.normalization import normalize_shape
from pointserve_partseg.preprocessing.sampling import DENSE_POINT_COUNT

MAX_SERVING_BATCH_SIZE = 16  # requests per network call
BATCH_BUCKETS = [{"shapes": size} for size in (1, 4, 16, 64)]


class TrainingSettings(OptimizerConfig):
    optimiser: Literal["adamw", "muon", "sgd"] = "muon"
    task: PctTask | None = Field(None, description="Inferred from the dataset's layout if omitted.")
    size: Literal["starter", "pct", "spct", "npct"] | None = None
    up: Literal["y", "z"] | None = Field(None, description="The dataset's up axis: y for ShapeNetPart, otherwise z.")
    up_estimator: UpEstimator | None = Field(None, description="Defaults to the --from model's, or else own.")
    batch: int | None = Field(None, ge=2, le=1024)


def train_model(config: TrainingConfig) -> Model | None:
    """Train and export a model. Returns None on every rank but the first."""
    settings, initial_model = parse_options(TrainingSettings, config.settings), config.get_initial_model("pct")
    task = settings.task or datasets.detect_task(config.data_directory, config.split)
    if initial_model and (settings.size or initial_model.card.task != task):
        raise InvalidInput(
            f"--from keeps the size of {initial_model.name} and its task, which is {initial_model.card.task}"
        )
    network_config = (
        ModelConfig.from_card(initial_model.card).size
        if initial_model
        else PAPER_VARIANTS.get(settings.size or "", STARTER_CONFIGS[task])
    )
    network_config = replace(network_config, features=STARTER_CONFIGS[task].features)
    batch_size = settings.batch or (32 if uses_gpu(config) or task == "classify" else 16)

    make_batch: BatchFactory
    categories: dict[str, list[int]] = {}
    if task == "segment":
        dataset = open_labelled_dataset(config.data_directory, config.split, True)
        examples, up = [_read_scene(sample, settings.up) for sample in dataset.samples], "z"
        make_batch = BlockBatchSampler(examples, network_config, batch_size)
    else:
        open_dataset = datasets.open_parts_dataset if task == "parts" else datasets.open_classification_dataset
        dataset = open_dataset(config.data_directory, config.split, True)
        up = settings.up or ("y" if "Airplane/wing" in dataset.classes else "z")
        print(f"assuming that the shapes have {up} up; override with --set up=AXIS", flush=True)
        examples, categories = _read_shapes(dataset, task, up)
        make_batch = ShapeBatchSampler(examples, network_config, batch_size, task == "parts", len(categories))

    torch.manual_seed(config.seed)
    network = PctNetwork(network_config, task, len(dataset.classes), len(categories))
    if initial_model:
        load_pretrained_weights(network, initial_model, dataset.classes, "classify.")
    allowed = torch.zeros(len(categories), len(dataset.classes))
    for row, parts in zip(allowed, categories.values(), strict=True):
        row[parts] = 1
    class_weights = compute_class_weights([example.labels for example in examples], len(dataset.classes))
    step_count = run_training_loop(
        PctLoss(network, class_weights**0.5 if task == "parts" else class_weights, allowed),
        make_batch,
        config,
        settings,
    )
    if step_count is None:
        return None
    card_fields = config.get_card_metadata(
        step_count, dataset.format_summary("rooms" if task == "segment" else "shapes"), dataset.licence
    )
    card_fields["up_estimator"] = settings.up_estimator or (initial_model.card.up_estimator if initial_model else "own")
    model = export_model(network, categories, config.output_directory, classes=dataset.classes, up=up, **card_fields)
    return config.finalize_model(model, dataset)


def import_checkpoint(checkpoint: Path, destination: Path) -> Model:
    return export_model(
        read_network(checkpoint),
        {},
        destination,
        description=f"Imported from {checkpoint.name}",
        classes=MODELNET40_CLASSES,
        up="y",
        training_data="ModelNet40",
        licence="Those of the checkpoint's authors and of ModelNet40 (Wu et al.), which is non-commercial",
        up_estimator="shared",
        **public_datasets.MODELNET40.get_card_fields(),
    )


def _read_scene(sample: Sample, up: str | None) -> TrainingExample:
    cloud, labels, _ = sample.read()
    with add_path_to_errors(sample.path):
        alignment = estimate_alignment(cloud, up=up or "z", align_walls=True)
    xyz = alignment.align_points(cloud)
    voxels = voxelize(xyz, VOXEL_SIZE_M)
    voxel_labels = np.empty(len(voxels), np.int16)
    voxel_labels[voxels.inverse_indices] = alignment.select_valid(labels)
    return TrainingExample(
        voxels.compute_means(xyz),
        voxel_labels,
        rgb=None if cloud.rgb is None else voxels.compute_means(alignment.select_valid(cloud.rgb)),
    )


def _read_shapes(dataset: Dataset, task: PctTask, up: str) -> tuple[list[TrainingExample], dict[str, list[int]]]:
    """Return the training examples and, for `parts`, each category's class indices."""
    category_names = (
        sorted({datasets.get_category(sample, dataset) for sample in dataset.samples}) if task == "parts" else []
    )
    examples, category_parts, rng = [], defaultdict[str, set[int]](set), np.random.default_rng(0)
    for sample in dataset.samples:
        cloud, labels, _ = sample.read()
        with add_path_to_errors(sample.path):
            shape = normalize_shape(replace(cloud, faces=None) if category_names else cloud, DENSE_POINT_COUNT)
        indices = rng.permutation(len(shape.surface_xyz))[:DENSE_POINT_COUNT]
        xyz, category = (
            transform_points(shape.surface_xyz[indices], TO_Z_UP[up]),
            datasets.get_category(sample, dataset),
        )
        examples.append(
            TrainingExample(xyz, labels[shape.is_valid][indices], category_names.index(category))
            if category_names
            else TrainingExample(xyz, labels)
        )
        category_parts[category] |= set(np.unique(labels).tolist()) - {-1}
    if unlabelled := [name for name in category_names if not category_parts[name]]:
        raise InvalidInput(f"the category {unlabelled[0]} has no labelled point in any shape")
    return examples, {name: sorted(category_parts[name]) for name in category_names}


def export_model(network: PctNetwork, categories: dict[str, list[int]], destination: Path, **card_fields: Any) -> Model:
    config, is_indoor = network.config, network.task == "segment"
    card = Card(
        task=network.task,
        architecture="pct",
        colours=make_palette(len(card_fields["classes"])),
        units="m" if is_indoor else "any",
        batch=1 if is_indoor else MAX_SERVING_BATCH_SIZE,
        network=ModelConfig(size=config, categories=categories).model_dump(mode="json"),
        **card_fields,
    )
    shapes = np.random.default_rng(0).uniform(-0.5, 0.5, (3, config.points, config.features))
    sample_inputs = stack_inputs([build_inputs(points, config, network.task != "classify") for points in shapes])
    sample_inputs |= {"category": np.eye(3, len(categories), -1, np.float32)} if categories else {}
    export_spec = DenseExportSpec(
        network,
        sample_inputs,
        dict.fromkeys([*sample_inputs, "logits", "upright", "categories"], "shapes"),
        BATCH_BUCKETS,
    )
    return write_model(network, {MAIN_NETWORK: export_spec}, card, destination)
