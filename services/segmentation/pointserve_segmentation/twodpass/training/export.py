"""Writes a 2DPASS model directory from a trained network or a released checkpoint."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from pointserve.geometry.voxels import build_tables
from pointserve.models.card import Card
from pointserve.models.folder import MAIN_NETWORK, Model
from pointserve.models.public_datasets import NUSCENES, SEMANTIC_KITTI
from pointserve.nn.export import SparseExportSpec, write_model
from pointserve_segmentation.datasets import classes
from pointserve_segmentation.objects.sizes import get_default_object_sizes
from pointserve_segmentation.pipeline import generate_network_input
from pointserve_segmentation.twodpass.checkpoint import read_network
from pointserve_segmentation.twodpass.config import NetworkConfig
from pointserve_segmentation.twodpass.network import TwoDPassNetwork


def import_checkpoint(checkpoint: Path, destination: Path) -> Model:
    network, network_config = read_network(checkpoint)
    is_kitti = network.classify.weight.shape[2] == len(classes.KITTI_CLASSES) + 1
    dataset_classes = (classes.KITTI_UNLABELLED_CLASS, *classes.KITTI_CLASSES) if is_kitti else classes.NUSCENES_CLASSES
    return save_model(
        network,
        network_config,
        destination,
        description=f"Imported from {checkpoint.name}",
        classes=[semantic_class.name for semantic_class in dataset_classes],
        label_ids=[semantic_class.label_ids[0] for semantic_class in dataset_classes],
        intensity_scale=1 if is_kitti else 255,
        training_data=f"{'SemanticKITTI' if is_kitti else 'nuScenes'}, judging by the number of classes",
        licence="Those of the checkpoint's authors and of its dataset, which is non-commercial",
        **(SEMANTIC_KITTI if is_kitti else NUSCENES).get_card_fields(),
    )


def save_model(network: TwoDPassNetwork, network_config: NetworkConfig, destination: Path, **card_fields: Any) -> Model:
    card_fields["object_sizes"] = get_default_object_sizes(card_fields["classes"]) | card_fields.get("object_sizes", {})
    colours = classes.get_class_colours(card_fields["classes"])
    card = Card(task="segment", architecture="2dpass", colours=colours, network=asdict(network_config), **card_fields)
    sample = build_tables(network.layout, generate_network_input(network_config.bounds, card.intensity_scale))
    return write_model(network, {MAIN_NETWORK: SparseExportSpec(network, sample, network.layout)}, card, destination)
