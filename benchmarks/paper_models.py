"""Paper-size networks with seeded weights, written as model directories. They are for timing only."""

from dataclasses import replace
from pathlib import Path

import torch

from benchmarks import baseline
from pointserve.models.folder import Model
from pointserve_instance.hais import network as hais
from pointserve_instance.hais import training as hais_training
from pointserve_instance.hais.checkpoint import RELEASED_CONFIG
from pointserve_partseg.pct import network as pct
from pointserve_partseg.pct import training as pct_training
from pointserve_partseg.pct.checkpoint import MODELNET40_CLASSES
from pointserve_partseg.pct.config import PAPER_CONFIG
from pointserve_segmentation.twodpass import training as segmentation_training

CARD_FIELDS = {"training_data": "none", "licence": "none"}
CLASSES = [str(index) for index in range(20)]


def write_2dpass(directory: Path) -> None:
    sensor = {"intensity_scale": 1.0, "sensor_height": 1.73}
    segmentation_training.save_model(
        baseline.create_paper_network(), baseline.PAPER_CONFIG, directory, classes=CLASSES, **sensor, **CARD_FIELDS
    )


def write_hais(directory: Path) -> tuple[hais.HaisNetwork, Model]:
    torch.manual_seed(0)
    network = hais.HaisNetwork(RELEASED_CONFIG.size, len(CLASSES)).eval().requires_grad_(False)
    return network, hais_training.write_hais_model(network, RELEASED_CONFIG, directory, classes=CLASSES, **CARD_FIELDS)


def write_pct(directory: Path) -> tuple[pct.PctNetwork, Model]:
    torch.manual_seed(0)
    network = (
        pct.PctNetwork(replace(PAPER_CONFIG, as_given=True), "classify", len(MODELNET40_CLASSES))
        .eval()
        .requires_grad_(False)
    )
    return network, pct_training.export_model(network, {}, directory, classes=MODELNET40_CLASSES, up="y", **CARD_FIELDS)


WRITERS = {"2dpass-paper": write_2dpass, "hais-paper": write_hais, "pct-paper": write_pct}
