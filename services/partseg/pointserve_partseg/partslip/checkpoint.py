"""`pointserve models pull partslip`: download the detector's checkpoint, and export it as a model directory."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from safetensors.torch import load_file
from torch import nn

from pointserve.errors import InvalidInput, Unavailable
from pointserve.models.card import Card
from pointserve.models.folder import MAIN_NETWORK, Model
from pointserve.models.hub import download_files
from pointserve.nn.export import DenseExportSpec, write_model
from pointserve_partseg.partslip.detector.owlvit import (
    MAX_PATCH_COUNT,
    MAX_TOKEN_COUNT,
    TEXT_NETWORK,
    TOKENIZER_FILE,
    build_image_inputs,
    build_text_inputs,
)
from pointserve_partseg.partslip.detector.tokenizer import build_tokenizer_json, create_encoder
from pointserve_partseg.partslip.network import from_state_dict
from pointserve_partseg.partslip.prompt import MAX_NAME_COUNT
from pointserve_partseg.partslip.rendering.renderer import BACKGROUND_VALUE, IMAGE_SIZE_PX

REPOSITORY, REVISION = "google/owlvit-base-patch32", "cbc355fb364588351c5d51c7f74465e8e7ec6f72"
CHECKPOINT_FILES = ["model.safetensors", "vocab.json", "merges.txt"]
DETECTOR_CARD = Card(
    task="parts",
    architecture="partslip",
    description="Finds the parts that a prompt names.",
    scene_types=["object"],
    units="any",
    up="y",
    caches=True,
    training_data=f"pictures and text, not by this project: it is {REPOSITORY}",
    licence="Apache-2.0",
    commercial_use=True,
    network={"detector": REPOSITORY},
)


@dataclass(frozen=True)
class _TextExportSpec(DenseExportSpec):
    tokenizer: str

    def write_files(self, model: Model, name: str, root_module: nn.Module) -> None:
        super().write_files(model, name, root_module)
        (model.path / TOKENIZER_FILE).write_text(self.tokenizer, "utf-8")


def download_checkpoint() -> Path:
    """Download the checkpoint to the Hugging Face cache, and return its directory."""
    try:
        return download_files(REPOSITORY, CHECKPOINT_FILES, REVISION)
    except Exception as error:
        raise Unavailable(
            f"cannot download {REPOSITORY} ({error}); "
            f"copy its {', '.join(CHECKPOINT_FILES)} into a directory and pass that as --from"
        ) from None


def export_checkpoint(directory: Path, destination: Path, report_progress: Callable[[str], object] = str) -> Model:
    if missing := [name for name in CHECKPOINT_FILES if not (directory / name).is_file()]:
        raise InvalidInput(f"{directory} must be a copy of {REPOSITORY}, and it has no {' or '.join(missing)}")
    report_progress("reading the weights")
    try:
        encoders = from_state_dict(load_file(directory / CHECKPOINT_FILES[0]))
        tokenizer_json = build_tokenizer_json(directory / CHECKPOINT_FILES[1], directory / CHECKPOINT_FILES[2])
        encode = create_encoder(tokenizer_json)
    except Exception as error:  # safetensors and tokenizers raise no narrower type
        raise InvalidInput(f"{directory} is not a copy of {REPOSITORY}: {str(error)[:200]}") from None
    image = np.full((IMAGE_SIZE_PX, IMAGE_SIZE_PX, 3), BACKGROUND_VALUE, np.uint8)
    image[150:220, 150:220] = np.random.default_rng(0).integers(BACKGROUND_VALUE, size=(70, 70, 3))
    image_axes = dict.fromkeys(("patches", "places", "counts", "keys", "bias", "moves"), "patches")
    text_inputs = build_text_inputs([encode(name) for name in ("lid", "door handle")])
    text_axes = dict.fromkeys((*text_inputs, "queries"), "tokens")
    text_buckets = [{"tokens": count} for count in (64, MAX_NAME_COUNT * MAX_TOKEN_COUNT)]
    export_specs = {
        MAIN_NETWORK: DenseExportSpec(
            encoders["image"], build_image_inputs(image)[0], image_axes, [{"patches": MAX_PATCH_COUNT}]
        ),
        TEXT_NETWORK: _TextExportSpec(encoders["text"], text_inputs, text_axes, text_buckets, tokenizer_json),
    }
    report_progress("exporting to ONNX, and verifying the export")
    return write_model(encoders, export_specs, DETECTOR_CARD, destination)
