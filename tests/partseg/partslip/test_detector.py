"""The real detector, against its reference implementation."""

import shutil
from dataclasses import replace

import cv2
import numpy as np
import pytest

from pointserve.engines import EngineConfig
from pointserve.engines.onnx.dense import DenseEngine
from pointserve.errors import InvalidInput
from pointserve.models.folder import WEIGHTS_FILE, Model
from pointserve.models.hub import download_files
from pointserve.task import RequestContext
from pointserve_partseg.partslip.detector.owlvit import (
    GRID_MARGIN,
    GRID_SIDE,
    PATCH_SIZE_PX,
    TEXT_NETWORK,
    VIEW_GRID_SIDE,
    Detector,
    build_text_inputs,
)
from pointserve_partseg.partslip.rendering.renderer import BACKGROUND_VALUE, IMAGE_SIZE_PX
from tests.support.servers import run_pointserve_cli

NAMES = ["wheel", "Chair's back-rest 2", "盖子", "arm"]


def test_detector_matches_transformers(pulled_models, pipeline, chair):
    import torch
    from transformers import CLIPTokenizer, OwlViTForObjectDetection

    from pointserve_partseg.partslip.checkpoint import REPOSITORY, REVISION
    from pointserve_partseg.partslip.network import PIXEL_MEAN, PIXEL_STD

    directory = download_files(REPOSITORY, ["*.json"], REVISION)
    scene, _ = pipeline.extractor.get_features(chair, None, False, RequestContext())
    image = cv2.imdecode(scene.views[4].jpeg, cv2.IMREAD_COLOR_RGB)
    image[image.min(axis=2) > 240] = BACKGROUND_VALUE
    padded_image = np.pad(image, [(GRID_MARGIN * PATCH_SIZE_PX,) * 2] * 2 + [(0, 0)], constant_values=BACKGROUND_VALUE)
    pixels = torch.tensor((padded_image / 255 - PIXEL_MEAN) / PIXEL_STD, dtype=torch.float32).permute(2, 0, 1)[None]
    tokens = CLIPTokenizer.from_pretrained(directory)(NAMES, padding="max_length", max_length=16, return_tensors="pt")
    with torch.no_grad():
        reference = OwlViTForObjectDetection.from_pretrained(directory)(pixel_values=pixels, **tokens)

    queries, proposals = pipeline.extractor.detector.encode_text(NAMES), pipeline.extractor.detector.encode_image(image)
    assert np.allclose(queries, reference.text_embeds[0], atol=1e-4)
    rows, columns = np.divmod(proposals.patch_indices, VIEW_GRID_SIDE)
    positions = (rows + GRID_MARGIN) * GRID_SIDE + columns + GRID_MARGIN
    logits, expected = proposals.keys @ queries.T + proposals.bias[:, None], reference.logits[0, positions].numpy()
    assert np.corrcoef(logits.ravel(), expected.ravel())[0, 1] > 0.9  # despite int8 weights, and blank patches merged
    assert np.abs(logits - expected).mean() < 0.5

    patches = (
        padded_image.reshape(GRID_SIDE, PATCH_SIZE_PX, GRID_SIDE, -1).swapaxes(1, 2).reshape(GRID_SIDE * GRID_SIDE, -1)
    )
    inputs = {
        "patches": patches,
        "places": np.arange(GRID_SIDE * GRID_SIDE) + 1,
        "counts": np.ones(GRID_SIDE * GRID_SIDE, np.float32),
    }
    float_outputs = DenseEngine(Model.open(pulled_models / "partslip").get_onnx_path(), EngineConfig())(inputs)
    assert np.allclose(float_outputs["keys"] @ queries.T + float_outputs["bias"], reference.logits[0], atol=0.01)
    centres, sides = np.hsplit(reference.pred_boxes[0, positions].numpy() * GRID_SIDE * PATCH_SIZE_PX, 2)
    boxes = (np.hstack([centres - sides / 2, centres + sides / 2]) - GRID_MARGIN * PATCH_SIZE_PX).clip(0, IMAGE_SIZE_PX)
    assert np.median(np.abs(proposals.boxes - boxes)) < 3


def test_text_queries_are_invariant_to_padding(pulled_models):
    engine = DenseEngine(Model.open(pulled_models / "partslip").get_onnx_path(TEXT_NETWORK), EngineConfig())
    inputs = build_text_inputs([[900], [7, 8]])
    padded = engine({name: np.pad(values, (0, 9)) for name, values in inputs.items()})["queries"]
    assert np.allclose(padded[:-9], engine(inputs)["queries"], atol=1e-5)


def test_detector_rejects_damaged_model(pulled_models, tmp_path):
    shutil.copytree(pulled_models / "partslip", tmp_path / "partslip", ignore=shutil.ignore_patterns("*.safetensors"))
    (tmp_path / "partslip" / WEIGHTS_FILE).write_bytes(b"cut short")
    with pytest.raises(InvalidInput, match="pull it again"):
        Detector(replace(Model.open(pulled_models / "partslip"), path=tmp_path / "partslip"), EngineConfig())


def test_pull_skips_existing_model(pulled_models):
    assert "already there" in run_pointserve_cli("models", "pull", "partslip", "--models", pulled_models).stdout
