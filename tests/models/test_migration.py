"""Cards of release 0.3.0 get the typed fields when they are read, and free text selects nothing in a current card."""

import json

import pytest

from pointserve.cloud import Cloud
from pointserve.engines import EngineConfig
from pointserve.geometry.transforms import TO_Z_UP
from pointserve.models.folder import Model
from pointserve.models.repository import ModelRepository
from pointserve.task import RequestContext
from pointserve_gateway.registry import TASKS
from pointserve_partseg.synthetic import generate_cloud
from pointserve_segmentation.datasets.classes import NUSCENES_CLASSES


def open_edited_card(directory, model_name, is_legacy=True, **changes):
    source = ModelRepository().get_model(model_name)
    content = source.card.model_dump(exclude={"up_estimator", "training_splits"} if is_legacy else None)
    (directory / "card.json").write_text(json.dumps(content | changes))
    (directory / "1").symlink_to(source.path / "1")
    return Model.open(directory)


@pytest.mark.parametrize(("licence", "expected"), [("CC BY-NC, Non-Commercial", "shared"), ("Apache-2.0", "own")])
def test_legacy_card_keeps_its_up_estimator(tmp_path, licence, expected):
    model = open_edited_card(tmp_path, "pct-classify", licence=licence)
    assert model.card.up_estimator == expected
    model.record_accuracy({})
    assert json.loads((tmp_path / "card.json").read_text())["up_estimator"] == expected


def test_rewording_the_licence_changes_no_result(tmp_path):
    model, task = open_edited_card(tmp_path, "pct-classify", False, licence="Research only"), TASKS["classify"]
    result = task.load_model(model, EngineConfig()).pipeline(
        Cloud(generate_cloud().xyz @ TO_Z_UP["x"]), task.options(), RequestContext()
    )
    assert (result.up, result.top[0]["class"]) == ("x", "chair")


@pytest.mark.parametrize("name", ["pct-classify", "pct-parts"])
def test_bundled_cards_store_the_up_estimator(name):
    assert json.loads((ModelRepository().get_model(name).path / "card.json").read_text())["up_estimator"] == "shared"


@pytest.mark.parametrize(
    ("training_data", "expected_splits", "expected_rig"),
    [
        ("nuScenes, judging by the number of classes", {"nuScenes": ["train"]}, (1.84, 0.06)),
        ("19,130 scans of SemanticKITTI (00, 01)", {"SemanticKITTI": ["00", "01"]}, (1.73, 0.03)),
        ("2 scans of site (copy) (.)", {"site (copy)": ["."]}, (None, None)),
        ("18 scans of rooms (train), and 1,144 shapes of ModelNet40", {"rooms": ["train"]}, (None, None)),
        ("our own drives", {}, (None, None)),
    ],
)
def test_legacy_card_gets_splits_and_rig(tmp_path, training_data, expected_splits, expected_rig):
    changes = {"training_data": training_data, "spacing": None, "sensor_height": None}
    card = open_edited_card(tmp_path, "2dpass-starter", **changes).card
    assert (card.training_splits, (card.sensor_height, card.spacing)) == (expected_splits, expected_rig)


def test_legacy_imported_card_is_recognised_by_its_classes_and_keeps_set_values(tmp_path):
    classes = {
        "classes": [item.name for item in NUSCENES_CLASSES],
        "colours": [item.colour for item in NUSCENES_CLASSES],
    }
    changes = {"training_data": "edited", "label_ids": None, "spacing": None, "sensor_height": 2.0}
    card = open_edited_card(tmp_path, "2dpass-starter", **classes, **changes).card
    assert (card.sensor_height, card.spacing) == (2.0, 0.06)


@pytest.mark.parametrize(("dataset_name", "expected"), [("site", [2, 5, 5, 64]), ("SemanticKITTI", None)])
def test_legacy_card_gets_the_codes_of_its_classes_txt(tmp_path, dataset_name, expected):
    classes = {"classes": ["soil", "high_vegetation", "vegetation", "mast"], "colours": [(0, 0, 0)] * 4}
    changes = {"training_data": f"2 scans of {dataset_name} (train)", "label_ids": [2, 5, 3, 64], "asprs_codes": None}
    assert open_edited_card(tmp_path, "2dpass-starter", **classes, **changes).card.asprs_codes == expected
