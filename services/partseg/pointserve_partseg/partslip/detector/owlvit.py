"""The OWL-ViT detector: `encode_image` gives boxes with keys, and `encode_text` gives the queries that score them."""

import hashlib
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.special import expit, logit

from pointserve.cloud import Array
from pointserve.engines import EngineConfig
from pointserve.engines.onnx.dense import DenseEngine, create_dense_engine
from pointserve.errors import InvalidInput
from pointserve.models.folder import WEIGHTS_FILE, Model
from pointserve.runtime.compute_pool import ComputePool
from pointserve_partseg.partslip.detector.quantization import quantize_graph
from pointserve_partseg.partslip.detector.tokenizer import create_encoder
from pointserve_partseg.partslip.rendering.renderer import BACKGROUND_VALUE, IMAGE_SIZE_PX

PATCH_SIZE_PX = 32
GRID_SIDE = 24  # patches per side of the network's input
MAX_TOKEN_COUNT = 16  # per name, including the start and end tokens
# A view is centred in a white image of the network's input size. A full-size view is slower, and no more accurate.
VIEW_GRID_SIDE = IMAGE_SIZE_PX // PATCH_SIZE_PX
GRID_MARGIN = (GRID_SIDE - VIEW_GRID_SIDE) // 2
BLANK_BLOCK_SIDE = 3  # one token represents all blank patches in a square block with this side
MAX_PATCH_COUNT = VIEW_GRID_SIDE**2 + (GRID_SIDE // BLANK_BLOCK_SIDE) ** 2
TEXT_NETWORK, TOKENIZER_FILE = "text", "1/tokenizer.json"
START_TOKEN, END_TOKEN = 49_406, 49_407


class Proposals(NamedTuple):
    """One view's boxes. A box's logit for a name is `keys · query + bias`."""

    boxes: Array  # left, top, right and bottom, in pixels
    keys: Array
    bias: Array
    patch_indices: Array  # the row-major index of the view's patch that predicted each box


def build_image_inputs(image: Array) -> tuple[dict[str, Array], Array]:
    """Return the image encoder's inputs, and the indices of the non-blank patches.

    The non-blank patches come first, then the most central blank patch of each block, with the count it represents.
    """
    patches = (
        image.reshape(VIEW_GRID_SIDE, PATCH_SIZE_PX, VIEW_GRID_SIDE, 3 * PATCH_SIZE_PX)
        .swapaxes(1, 2)
        .reshape(VIEW_GRID_SIDE * VIEW_GRID_SIDE, -1)
    )
    patch_indices = np.flatnonzero(patches.min(axis=1) < BACKGROUND_VALUE)
    positions = (
        (patch_indices // VIEW_GRID_SIDE + GRID_MARGIN) * GRID_SIDE + patch_indices % VIEW_GRID_SIDE + GRID_MARGIN
    )
    blank_positions = np.delete(np.arange(GRID_SIDE * GRID_SIDE), positions)
    rows, columns = np.divmod(blank_positions, GRID_SIDE)
    central_first = np.argsort(
        np.hypot(rows % BLANK_BLOCK_SIDE - BLANK_BLOCK_SIDE // 2, columns % BLANK_BLOCK_SIDE - BLANK_BLOCK_SIDE // 2),
        kind="stable",
    )
    block_ids = (rows // BLANK_BLOCK_SIDE * GRID_SIDE + columns // BLANK_BLOCK_SIDE)[central_first]
    _, first_indices, counts = np.unique(block_ids, return_index=True, return_counts=True)
    inputs = {
        "patches": np.pad(patches[patch_indices], ((0, len(first_indices)), (0, 0)), constant_values=BACKGROUND_VALUE),
        "places": np.concatenate([positions, blank_positions[central_first[first_indices]]]) + 1,
        "counts": np.concatenate([np.ones(len(patch_indices)), counts]).astype(np.float32),
    }
    return inputs, patch_indices


def build_text_inputs(names: list[list[int]]) -> dict[str, Array]:
    """Concatenate the tokenized `names`. Name ids start at 1, since fixed-shape GPU engines pad with 0."""
    sequences = [[START_TOKEN, *tokens[: MAX_TOKEN_COUNT - 2], END_TOKEN] for tokens in names]
    rows = [
        (token, position, name_id)
        for name_id, sequence in enumerate(sequences, 1)
        for position, token in enumerate(sequence)
    ]
    return dict(zip(("tokens", "places", "names"), np.array(rows, np.int64).T.copy(), strict=True))


class Detector:
    """Thread-safe. Each call uses one core."""

    def __init__(self, model: Model, config: EngineConfig) -> None:
        _verify_model_files(model)
        config = replace(config, pool=ComputePool())
        self._text_engine = create_dense_engine(model.get_onnx_path(TEXT_NETWORK), config)
        self._tokenize = create_encoder((model.path / TOKENIZER_FILE).read_text("utf-8"))
        self.engine_name = self._text_engine.name
        is_cpu = self.engine_name == DenseEngine.name
        self._image_engine = create_dense_engine(
            quantize_graph(model.get_onnx_path()) if is_cpu else model.get_onnx_path(), config
        )

    def encode_image(self, image: Array) -> Proposals:
        inputs, patch_indices = build_image_inputs(image)
        outputs = {name: values[: len(patch_indices)] for name, values in self._image_engine(inputs).items()}
        # `moves` are logit-space deltas from an anchor box of one patch, centred on the patch's lower right corner.
        corners = np.column_stack([patch_indices % VIEW_GRID_SIDE, patch_indices // VIEW_GRID_SIDE]) + GRID_MARGIN + 1
        anchors = np.column_stack([corners, np.ones_like(corners)]) / GRID_SIDE
        centres, extents = np.hsplit(
            GRID_SIDE * PATCH_SIZE_PX * expit(outputs["moves"] + logit((anchors + 1e-4) / (1 + 2e-4))), 2
        )
        boxes = np.hstack([centres - extents / 2, centres + extents / 2]) - GRID_MARGIN * PATCH_SIZE_PX
        return Proposals(
            boxes.clip(0, IMAGE_SIZE_PX).astype(np.float32), outputs["keys"], outputs["bias"][:, 0], patch_indices
        )

    def encode_text(self, names: list[str]) -> Array:
        """Return a unit-length query for each name."""
        inputs = build_text_inputs([self._tokenize(name) for name in names])
        queries: Array = self._text_engine(inputs)["queries"][inputs["tokens"] == END_TOKEN]
        return queries

    def is_within_token_limit(self, name: str) -> bool:
        return len(self._tokenize(name)) <= MAX_TOKEN_COUNT - 2


def _verify_model_files(model: Model) -> None:
    """Check that every file exists, and verify the weights' checksum without loading them into memory."""
    digest = hashlib.sha256()
    files = (
        model.path / WEIGHTS_FILE,
        model.path / TOKENIZER_FILE,
        model.get_onnx_path(),
        model.get_onnx_path(TEXT_NETWORK),
    )
    if all(path.is_file() for path in files):
        with files[0].open("rb") as file:
            hashlib.file_digest(file, lambda: digest)
    if digest.hexdigest() != model.card.weights_sha256:
        raise InvalidInput(f"{model.path} is damaged or incomplete; delete it, and pull it again")
