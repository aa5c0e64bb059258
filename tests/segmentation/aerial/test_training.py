"""Fine-tuning and scoring on georeferenced tiles."""

import json
import shutil

import laspy
import numpy as np
import pytest

from pointserve.datasets.aerial import BUILDING, GROUND, OTHER, VEGETATION, list_merged_classes, open_aerial_dataset
from pointserve.engines import EngineConfig
from pointserve.errors import InvalidInput
from pointserve.training.config import TrainingConfig
from pointserve_segmentation.aerial.evaluation import compute_confusion, evaluate_model
from pointserve_segmentation.aerial.pipeline import load_model
from pointserve_segmentation.aerial.training import train_model
from pointserve_segmentation.schemas import SegmentOptions

SETTINGS = {"batch": "2", "voxels": "1000"}


@pytest.fixture
def tiles(data, tmp_path):
    for split, name in (("train", "pl-m-33-45-d_08.laz"), ("test", "fr-0792-6272_00.laz")):
        (tmp_path / "tiles" / split).mkdir(parents=True)
        shutil.copyfile(data / "aerial/train" / name, tmp_path / "tiles" / split / "tile.laz")
    return tmp_path / "tiles"


def fine_tune(tiles, initial_model):
    output_directory = tiles.parent / "models/mine"
    return train_model(
        TrainingConfig(tiles, output_directory, 10, 3, initial_model, settings=SETTINGS, accelerator="cpu")
    )


def score_tiles(model, tiles, split):
    return evaluate_model(load_model(model, EngineConfig("cpu")), model, tiles, split, SegmentOptions())


def test_fine_tuned_model_keeps_classes_terms_and_accuracy(tiles, aerial_model):
    model = fine_tune(tiles, aerial_model)
    assert model.card.weights_sha256 != aerial_model.card.weights_sha256
    assert (model.card.classes, model.card.asprs_codes) == (aerial_model.card.classes, aerial_model.card.asprs_codes)
    assert model.card.commercial_use and model.card.scene_types == ["airborne"]
    assert score_tiles(model, tiles, "test")["accuracy"] > 85
    assert score_tiles(model, tiles, "train")["scored_training_samples"] == 1


def test_model_has_classes_and_codes_of_classes_txt(tiles, aerial_model):
    (tiles / "classes.txt").write_text("building = 6\nground = 2\ntree = 5\n")
    model = fine_tune(tiles, aerial_model)
    assert model.card.classes[:3] == ["building", "ground", "tree"] and model.card.asprs_codes == [6, 2, 5, 7, 18]
    assert score_tiles(model, tiles, "train")["classes"]["ground"]["iou"] > 85


def test_tiles_json_lists_ignored_codes(tiles):
    codes = np.asarray(laspy.read(tiles / "train/tile.laz").classification)
    (tiles / "tiles.json").write_text(json.dumps([{"file": "train/tile.laz", "ignore": [3]}]))
    labels = open_aerial_dataset(tiles, None, training=True).samples[0].read().labels
    expected = {0: -1, 2: GROUND, 3: -1, 4: VEGETATION, 5: VEGETATION, 6: BUILDING, 7: -1}
    assert set(zip(codes, labels, strict=True)) == set(expected.items())
    (tiles / "tiles.json").write_text('[{"site": "no file"}]')
    with pytest.raises(InvalidInput, match=r"tiles.json must be a list"):
        open_aerial_dataset(tiles, None, training=True)


def test_vegetation_is_no_error_for_other_if_the_provider_classified_none():
    true_labels, predicted = (
        np.array([OTHER, OTHER, GROUND, BUILDING]),
        np.array([VEGETATION, BUILDING, VEGETATION, -1]),
    )
    confusion = compute_confusion(true_labels, predicted, 4, list_merged_classes(true_labels))
    assert np.argwhere(confusion).tolist() == [[OTHER, OTHER], [OTHER, BUILDING], [GROUND, VEGETATION], [BUILDING, 4]]
