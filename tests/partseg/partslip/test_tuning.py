"""`train partslip` and `evaluate`, on real objects."""

import shutil

import numpy as np
import pytest

from pointserve.errors import InvalidInput, NotFound
from pointserve.models.folder import Model
from pointserve.models.repository import ModelRepository
from pointserve.schemas import parse_options
from pointserve.task import RequestContext
from pointserve.training.config import TrainingConfig
from pointserve_partseg.partslip.prompt_offsets import PromptOffsets
from pointserve_partseg.partslip.training import train_model
from pointserve_partseg.task import PARTS
from tests.partseg.partslip.conftest import ENGINE_CONFIG


@pytest.fixture(scope="module")
def repository(pulled_models, tuned_models):
    return ModelRepository([pulled_models, tuned_models])


def run_model(model, cloud, **options):
    return PARTS.load_model(model, ENGINE_CONFIG).pipeline(
        cloud, parse_options(PARTS.options, options), RequestContext()
    )


def test_tuning_improves_held_out_object(repository, pipeline, parts_dataset):
    zero_shot, tuned = (
        PARTS.evaluate_model(
            PARTS.load_model(model, ENGINE_CONFIG), model, parts_dataset / "Chair", None, PARTS.options()
        )
        for model in map(repository.get_model, ("partslip", "chairs"))
    )
    assert (tuned["split"], tuned["objects"]) == ("test", 1)
    assert tuned["mean_iou"] > zero_shot["mean_iou"] > 32 and tuned["AP50"] > 20


def test_offsets_are_keyed_by_part_name(repository, run_prompt, chair):
    model = repository.get_model("chairs")
    assert sum(path.stat().st_size for path in model.path.rglob("*.*")) < 20_000
    first, second = run_model(model, chair), run_model(model, chair, prompt="WHEEL,seat,leg,back,arm")
    assert (first.model, first.classes) == ("chairs", ["arm", "back", "leg", "seat", "wheel"])
    assert np.array_equal(np.where(second.labels < 0, -1, 4 - second.labels), first.labels)
    assert np.mean(first.labels == chair.fields["label"]) > 0.85
    untuned = run_model(model, chair, prompt="caster")
    assert untuned.cached and np.array_equal(untuned.labels, run_prompt(chair, "caster").labels)
    assert "not tuned for 'caster'" in untuned.warnings[0]


def test_tuning_from_tuned_model_keeps_other_offsets(repository, parts_dataset, chair_file, tmp_path):
    (tmp_path / "data/Stool/train").mkdir(parents=True)
    (tmp_path / "data/Stool/classes.txt").write_text("Armrest\nback\nleg\nseat\nwheel\nfootrest\n")
    shutil.copy(chair_file, tmp_path / "data/Stool/train")
    shutil.copytree(parts_dataset / "Kettle", tmp_path / "data/Kettle")  # it has no training object
    initial_model = repository.get_model("chairs")
    model = train_model(TrainingConfig(tmp_path / "data", tmp_path / "more", 1, start_from=initial_model))
    assert (model.card.base, model.card.classes) == ("partslip", [*initial_model.card.classes, "Armrest"])
    assert np.array_equal(
        PromptOffsets.from_model(model).offsets["arm"], PromptOffsets.from_model(initial_model).offsets["arm"]
    )


def test_missing_base_model_error_gives_pull_command(tuned_models, parts_dataset, chair, tmp_path):
    with pytest.raises(NotFound, match="models pull partslip"):
        run_model(Model.open(tuned_models / "chairs"), chair)
    with pytest.raises(NotFound, match="models pull partslip"):
        train_model(TrainingConfig(parts_dataset / "Chair", tmp_path / "chairs", 1))


def test_train_rejects_invalid_dataset_and_settings(parts_dataset, tmp_path):
    with pytest.raises(InvalidInput, match=r"no classes\.txt"):
        train_model(TrainingConfig(tmp_path, tmp_path / "model", 1))
    with pytest.raises(InvalidInput, match="no objects in train"):
        train_model(TrainingConfig(parts_dataset / "Kettle", tmp_path / "model", 1))
    with pytest.raises(InvalidInput, match="no option 'rate'"):
        train_model(TrainingConfig(parts_dataset / "Chair", tmp_path / "model", 1, settings={"rate": "1"}))
