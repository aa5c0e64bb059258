from dataclasses import replace

import numpy as np
import pytest
import torch

from pointserve.engines import EngineConfig
from pointserve.engines.onnx.dense import DenseEngine, PaddedDenseEngine
from pointserve.engines.onnx.export import export_padded_graphs
from pointserve.errors import InvalidInput
from pointserve.models.repository import ModelRepository
from pointserve.nn.export import DenseExportSpec
from pointserve.synthetic.box_shapes import make_chair_boxes, make_table_boxes, sample_box_surfaces
from pointserve.synthetic.room import generate_cloud
from pointserve.training.config import TrainingConfig
from pointserve_gateway.registry import TASKS
from pointserve_partseg.pct.config import PAPER_VARIANTS, ModelConfig
from pointserve_partseg.pct.inputs import build_inputs
from pointserve_partseg.pct.network import PctNetwork
from pointserve_partseg.pct.training import train_model
from pointserve_partseg.preprocessing.batching import stack_inputs

SHAPES = {"seat": make_chair_boxes(0, 0), "bench": make_table_boxes(0, 0)}


def write_shapes(root):
    for split in ("train", "test"):
        for name, boxes in SHAPES.items():
            xyz = sample_box_surfaces(boxes, 700, np.random.default_rng(len(split)))
            labels = (xyz[:, 2] > 0.4).astype(int) + 2 * (name == "bench")
            (root / split / name).mkdir(parents=True)
            np.save(root / split / name / "a.npy", np.rec.fromarrays([*xyz.T, labels], names="x,y,z,label"))
    return root


def evaluate_model(model, data_directory):
    task = TASKS[model.card.task]
    return task.evaluate_model(
        task.load_model(model, EngineConfig()), model, data_directory, None, task.options(up="z")
    )


def test_train_classifier_from_class_directories(tmp_path):
    data_directory = write_shapes(tmp_path / "data")
    model = train_model(TrainingConfig(data_directory, tmp_path / "mine", 5, steps=60, settings={"batch": "4"}))
    assert (model.card.task, model.card.classes) == ("classify", ["bench", "seat"])
    assert model.card.up_estimator == "own"
    assert evaluate_model(model, data_directory)["accuracy"] == 100


def test_fine_tune_part_model_on_custom_categories(tmp_path):
    data_directory = write_shapes(tmp_path / "data")
    (data_directory / "classes.txt").write_text("seat/low\nseat/high\nbench/low\nbench/high\n")
    initial_model = ModelRepository().get_model("pct-parts")
    model = train_model(
        TrainingConfig(
            data_directory,
            tmp_path / "mine",
            5,
            steps=60,
            start_from=initial_model,
            settings={"batch": "4", "rate": "0.004"},
        )
    )
    assert ModelConfig.from_card(model.card).categories == {"bench": [2, 3], "seat": [0, 1]}
    assert (model.card.up_estimator, model.card.training_splits) == ("shared", initial_model.card.training_splits)
    assert evaluate_model(model, data_directory)["mean_iou_per_shape"] > 60
    with pytest.raises(InvalidInput, match="its task, which is classify"):
        train_model(
            TrainingConfig(
                data_directory, tmp_path / "other", 5, start_from=ModelRepository().get_model("pct-classify")
            )
        )


def test_train_indoor_model_from_s3dis(tmp_path):
    scene = generate_cloud(0.2)
    for area, step in (("Area_1", 1), ("Area_5", -1)):
        rows = np.column_stack([scene.xyz, scene.rgb])[::step]
        (directory := tmp_path / "data" / area / "office_1/Annotations").mkdir(parents=True)
        np.savetxt(directory / "floor_1.txt", rows[rows[:, 2] < 0.02], "%.3f")
        np.savetxt(directory / "wall_1.txt", rows[rows[:, 2] >= 0.02], "%.3f")
    model = train_model(TrainingConfig(tmp_path / "data", tmp_path / "mine", 5, steps=2, settings={"batch": "2"}))
    assert (model.card.task, model.card.training_data) == ("segment", "1 rooms of S3DIS (Area_1)")
    assert evaluate_model(model, tmp_path / "data")["split"] == "Area_5"


@pytest.mark.parametrize("task", ["classify", "parts"])
@pytest.mark.parametrize("name", ["spct", "npct"])
def test_spct_and_npct_export_to_onnx(name, task):
    config = replace(PAPER_VARIANTS[name], points=64)
    sample = stack_inputs(
        [build_inputs(xyz, config, task == "parts") for xyz in np.random.default_rng(0).random((2, 64, 3))]
    )
    export_spec = DenseExportSpec(PctNetwork(config, task, 5), sample, {}, [{}])
    logits = DenseEngine(export_spec.to_onnx().SerializeToString(), EngineConfig())(sample)["logits"]
    expected = export_spec.module({key: torch.from_numpy(values) for key, values in sample.items()})["logits"]
    assert logits.shape == ((2, 5) if task == "classify" else (2, 64, 5))
    assert np.allclose(logits, expected.detach(), atol=1e-4)


def test_padded_graphs_match_dynamic_graph(tmp_path):
    model = ModelRepository().get_model("pct-classify")
    config = ModelConfig.from_card(model.card).size
    shapes = stack_inputs(
        [build_inputs(xyz, config, False) for xyz in np.random.default_rng(0).random((3, config.points, 3))]
    )
    padded, dynamic = (
        PaddedDenseEngine("onnx-cpu", model.get_onnx_path(), EngineConfig()),
        DenseEngine(model.get_onnx_path(), EngineConfig()),
    )
    assert np.allclose(padded(shapes)["logits"], dynamic(shapes)["logits"], atol=1e-4)
    assert [path.name for path in export_padded_graphs(model, tmp_path, [])] == [
        f"pct-classify-{batch_size}.onnx" for batch_size in (1, 4, 16, 64)
    ]
