"""Stored model directories, which every later release must open, serve, export and fine-tune.

pointserve 0.2.0 wrote format-1, after brief training on generated clouds. Each NAME.npz holds an input and that
release's result. Never regenerate these files: for a new format, add a directory beside format-1.
"""

import hashlib
import json
import shutil
from importlib import import_module
from pathlib import Path

import numpy as np
import onnx
import pytest

from pointserve.cloud import Cloud
from pointserve.engines import EngineConfig
from pointserve.engines.onnx.export import export_padded_graphs
from pointserve.models.folder import Model
from pointserve.task import RequestContext
from pointserve.training.config import TrainingConfig
from pointserve_gateway.registry import TASKS
from tests.support.servers import Server, Triton

FIXTURE_DIRECTORY = Path(__file__).parent / "format-1"
ARCHITECTURES = ["2dpass", "hais", "pct"]


def compute_digest(directory):
    """Hash the files that serving reads, without Triton's, which are generated from the card."""
    files = sorted(path for path in directory.rglob("*") if path.suffix in (".json", ".onnx", ".safetensors", ".npz"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()[:16]


def load_recording(name):
    recording = dict(np.load(FIXTURE_DIRECTORY / f"{name}.npz"))
    return recording.pop("points").astype(np.float32), recording


def get_options(name):
    return {} if name == "pct" else {"confidence": True}


def run_model(model, name, engine="cpu"):
    task = TASKS[model.card.task]
    pipeline = task.load_model(model, EngineConfig(engine)).pipeline
    return pipeline(Cloud.from_array(load_recording(name)[0]), task.options(**get_options(name)), RequestContext())


def assert_matches_recording(name, result):
    """Allow a few points to differ, since preprocessing may improve and processors round differently."""
    expected = load_recording(name)[1]
    if "scores" in expected:
        scores = [item["score"] for item in result.details.get("top") or result.instances]
        assert np.allclose(scores, expected.pop("scores"), atol=0.03)
    for key, values in expected.items():
        assert np.isclose(result.arrays[key], values, atol=0.03).mean() > 0.98, key


def test_fixture_files_are_unchanged():
    assert compute_digest(FIXTURE_DIRECTORY) == "f5f116ca82535fe7"


def test_card_of_release_0_1_gives_recorded_result(tmp_path):
    """Release 0.1.0 wrote no `batch`, `base` or `caches`."""
    card_path = shutil.copytree(FIXTURE_DIRECTORY / "2dpass", tmp_path / "2dpass") / "card.json"
    content = json.loads(card_path.read_text())
    for key in ("batch", "base", "caches"):
        del content[key]
    card_path.write_text(json.dumps(content))
    assert_matches_recording("2dpass", run_model(Model.open(card_path.parent), "2dpass"))


@pytest.mark.parametrize("engine", ["cpu", "onnx-cpu"])
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_stored_model_gives_recorded_result(name, engine):
    assert_matches_recording(name, run_model(Model.open(FIXTURE_DIRECTORY / name), name, engine))


def test_stored_models_are_served_through_triton(has_triton):
    tasks = ("--tasks", "segment,instances,classify")
    with Triton("--models", FIXTURE_DIRECTORY, "--no-bundled", *tasks) as triton:
        with Server("--triton", triton.address, *tasks) as server, server.create_client() as client:
            for name in ARCHITECTURES:
                call_task = getattr(client, Model.open(FIXTURE_DIRECTORY / name).card.task)
                assert_matches_recording(name, call_task(load_recording(name)[0], model=name, **get_options(name)))


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_stored_model_exports(name, tmp_path):
    model = Model.open(FIXTURE_DIRECTORY / name)
    graphs = list(export_padded_graphs(model, tmp_path, [1024]))
    assert len(graphs) >= len(model.list_networks())
    for graph in graphs:
        onnx.checker.check_model(graph, full_check=True)


def write_labelled_csv(path, xyz, **fields):
    path.parent.mkdir(parents=True)
    header = ",".join([*"xyz", *fields])
    np.savetxt(path, np.column_stack([xyz, *fields.values()]), "%g", ",", header=header, comments="")


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_stored_model_fine_tunes_from_its_weights(name, tmp_path):
    initial_model, (points, recording), data = (
        Model.open(FIXTURE_DIRECTORY / name),
        load_recording(name),
        tmp_path / "data",
    )
    if name == "pct":
        for class_name in initial_model.card.classes:
            write_labelled_csv(data / "train" / class_name / "shape.csv", points)
    else:
        fields = {"instance": recording["instance_ids"]} if name == "hais" else {"intensity": points[:, 3]}
        write_labelled_csv(data / "train/scan.csv", points[:, :3], label=recording["labels"], **fields)
        (data / "classes.txt").write_text("\n".join(initial_model.card.classes))
    config = TrainingConfig(
        data, tmp_path / "tuned", 1, steps=1, start_from=initial_model, settings={"batch": "2", "rate": "1e-4"}
    )
    tuned = import_module(TASKS[initial_model.card.task].get_architecture(initial_model).training).train_model(config)

    initial_weights, tuned_weights = initial_model.load_weights(), tuned.load_weights()
    weight_changes = [
        np.abs(tuned_weights[key] - values).max()
        for key, values in initial_weights.items()
        if key.endswith((".weight", ".bias"))
    ]
    assert 0 < max(weight_changes) < 1e-3
    for plan_path in initial_model.path.glob("1/*plan.json"):  # tracing still writes the stored spellings
        assert (tuned.path / "1" / plan_path.name).read_bytes() == plan_path.read_bytes()
    result = run_model(tuned, name)
    assert result.top[0]["class"] == "chair" if name == "pct" else np.mean(result.labels == recording["labels"]) > 0.9
