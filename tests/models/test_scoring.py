"""Scores come from held-out ground truth, with classes matched by name."""

import shutil
from dataclasses import replace

import laspy
import numpy as np
import pytest

from pointserve.cloud import Cloud
from pointserve.datasets import open_labelled_dataset
from pointserve.datasets.held_out import check_recordable, record_training_samples, select_held_out
from pointserve.engines import EngineConfig
from pointserve.errors import InvalidInput
from pointserve.formats.writers import OUTPUT_FORMATS, ply
from pointserve.models.folder import Model
from pointserve.models.repository import ModelRepository
from pointserve.result import Result
from pointserve_gateway.registry import TASKS
from pointserve_partseg.synthetic import generate_cloud as create_chair
from pointserve_segmentation.datasets import nuscenes_splits
from pointserve_segmentation.synthetic import generate_street_scan
from tests.formats.results import CARD

XYZ = np.random.default_rng(0).uniform(1, 9, (4, 3))


def write_sample(path, seed, classes="a\nb"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(ply.encode_ply(dict(zip("xyz", (XYZ + seed).T, strict=True)) | {"label": np.int32([0, 1, 0, 1])}))
    (path.parent / "classes.txt").write_text(classes)


def select_names(model, root, split=None):
    (dataset,), counts = select_held_out(model, [open_labelled_dataset(root, split, False)], split)
    return [sample.path.stem for sample in dataset.samples], counts


def test_training_samples_are_excluded_after_a_copy_an_edit_and_fine_tuning(tmp_path):
    initial_model, tuned, data = Model(tmp_path / "origin", CARD), Model(tmp_path / "tuned", CARD), tmp_path / "data"
    write_sample(data / "a.ply", 0)
    record_training_samples(initial_model, [open_labelled_dataset(data, None, True)], None)
    record_training_samples(tuned, [], initial_model)
    copy = shutil.copytree(data, tmp_path / "copy")
    write_sample(data / "a.ply", 1)
    for root in (data, copy):
        with pytest.raises(InvalidInput, match="are the training data of tuned"):
            select_names(tuned, root)
    assert select_names(tuned, data, ".") == (["a"], {"scored_training_samples": 1})
    with pytest.raises(InvalidInput, match="--record needs held-out data"):
        check_recordable(tuned, {"split": ".", "scored_training_samples": 1})
    write_sample(copy / "b.ply", 2)
    assert select_names(tuned, copy) == (["b"], {"excluded_training_samples": 1})
    check_recordable(tuned, {"split": ".", "excluded_training_samples": 1})


def test_model_without_digests_is_matched_by_split_name(tmp_path):
    model = Model(tmp_path / "model", CARD.model_copy(update={"training_splits": {"Site": ["train"], "flat": ["."]}}))
    for seed, name in enumerate(("site/train/a", "site/test/b", "flat/c", "other/d")):
        write_sample(tmp_path / f"{name}.ply", seed)
    (tmp_path / "site/classes.txt").write_text("a\nb")
    assert select_names(model, tmp_path / "site") == (["b"], {})
    assert select_names(model, tmp_path / "site", "train,test") == (["b"], {"excluded_training_samples": 1})
    assert select_names(model, tmp_path / "other") == (["d"], {})
    with pytest.raises(InvalidInput, match="training data"):
        select_names(model, tmp_path / "flat")
    with pytest.raises(InvalidInput, match="--record needs held-out data"):
        check_recordable(model, {"split": "."})


def test_nuscenes_split_is_the_official_one():
    assert len(nuscenes_splits.VALIDATION_SCENES) == 150
    scenes = ["scene-0061", "scene-0103", "scene-0553", "scene-0916"]
    assert nuscenes_splits.select_scenes(scenes, ["train"], is_mini=False) == {"scene-0061"}
    assert nuscenes_splits.select_scenes(scenes, ["train"], is_mini=True) == {"scene-0061", "scene-0553"}
    assert nuscenes_splits.get_split_names(scenes)["scene-0103"] == {"scene-0103", "val", "all but every sixth scene"}


def write_prediction(path):
    result = Result("model", {"labels": np.int16([0, 0, 1, 1])}, {"classes": ["terrain", "building"]})
    card = ModelRepository().select_model("segment").card
    path.write_bytes(OUTPUT_FORMATS[path.suffix[1:]].write(result, card, lambda: Cloud(XYZ)))


def read_labels(root, classes):
    (root / "classes.txt").write_text(classes)
    return open_labelled_dataset(root, None, False).samples[0].read().labels.tolist()


@pytest.mark.parametrize("suffix", ["las", "laz", "ply", "pcd"])
def test_predictions_are_ground_truth_only_if_named(tmp_path, suffix):
    write_prediction(tmp_path / f"output.{suffix}")
    for classes in ("terrain\nbuilding", "terrain = 2\nbuilding = 6"):
        with pytest.raises(InvalidInput, match="holds predictions"):
            read_labels(tmp_path, classes)
    assert read_labels(tmp_path, "field: label\nterrain\nbuilding") == [0, 0, 1, 1]


@pytest.mark.parametrize("corrected_codes", [[2, 6, 6, 6], [6, 6, 6, 6]])
def test_corrected_classification_is_read_instead_of_the_stale_label(tmp_path, corrected_codes):
    write_prediction(tmp_path / "output.las")
    las = laspy.read(tmp_path / "output.las")
    las.classification = corrected_codes
    las.write(tmp_path / "output.las")
    assert read_labels(tmp_path, "terrain = 2\nbuilding = 6") == [int(code == 6) for code in corrected_codes]
    with pytest.raises(InvalidInput, match="holds predictions"):
        read_labels(tmp_path, "terrain\nbuilding")


def evaluate_model(model, root):
    task = TASKS[model.card.task]
    return task.evaluate_model(
        task.load_model(model, EngineConfig()), model, root, None, task.options(model=model.name)
    )


def test_segmentation_matches_spellings_and_reports_missing_classes(tmp_path, starter):
    classes = ["road_surface" if name == "road" else name for name in starter.card.classes]
    model, scan = replace(starter, card=starter.card.model_copy(update={"classes": classes})), generate_street_scan(0.3)
    columns = dict(zip(("x", "y", "z", "intensity"), scan.T, strict=True)) | {"label": np.int32(scan[:, 2] > -1.5)}
    (tmp_path / "scan.ply").write_bytes(ply.encode_ply(columns))
    (tmp_path / "classes.txt").write_text("Road Surface\nrobot")
    scores = evaluate_model(model, tmp_path)
    assert scores["classes_missing_from_model"] == ["robot"]
    assert scores["mean_iou_of_model_classes"] == scores["classes"]["Road Surface"]["iou"] > 10


def test_classification_matches_spellings_and_reports_missing_classes(tmp_path):
    for name in ("CHAIR", "robot"):
        (tmp_path / name).mkdir()
        np.save(tmp_path / name / "shape.npy", create_chair().xyz)
    scores = evaluate_model(ModelRepository().get_model("pct-classify"), tmp_path)
    assert (scores["accuracy"], scores["mean_accuracy_of_model_classes"]) == (50, 100)
    assert scores["classes_missing_from_model"] == ["robot"]
