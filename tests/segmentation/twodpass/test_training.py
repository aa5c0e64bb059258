import json

import numpy as np
import pytest
import torch

from pointserve.errors import InvalidInput
from pointserve.formats.writers import ply
from pointserve.metrics.iou import summarize_confusion
from pointserve.models.folder import Model
from pointserve.training.config import TrainingConfig
from pointserve.training.loop import OptimizerConfig, run_training_loop
from pointserve_segmentation.datasets import open_dataset
from pointserve_segmentation.synthetic import generate_street_scan
from pointserve_segmentation.twodpass.training import train_model
from tests.support.servers import CLI_COMMAND, Process, run_pointserve_cli, wait_until

TINY_SETTINGS = {"width": "8", "scales": "2,4", "range": "40", "points": "2000", "rate": "0.02"}
TINY_FLAGS = [flag for item in TINY_SETTINGS.items() for flag in ("--set", "=".join(item))]


@pytest.fixture(scope="module")
def dataset_directory(tmp_path_factory):
    """Synthetic streets, labelled by height, in the custom dataset layout."""
    root = tmp_path_factory.mktemp("custom")
    (root / "classes.txt").write_text("\ufeffterrain\r\nthing\r\n\r\n")
    for name, size_fraction in (("train/a", 0.05), ("train/b", 0.06), ("test/c", 0.07)):
        scan = generate_street_scan(size_fraction)
        columns = dict(zip(["x", "y", "z", "intensity"], scan.T, strict=True))
        labels = np.where(np.arange(len(scan)) % 9 == 0, -1, scan[:, 2] > -1.2).astype(np.int32)
        (root / name).parent.mkdir(exist_ok=True)
        (root / f"{name}.ply").write_bytes(ply.encode_ply(columns | {"label": labels}))
    return root


def test_trained_model_can_be_evaluated_and_served(dataset_directory, tmp_path):
    run_pointserve_cli(
        "train", "2dpass", dataset_directory, "--name", "custom", "--models", tmp_path, "--steps", 150, *TINY_FLAGS
    )
    assert [path.name for path in tmp_path.iterdir()] == ["custom"]
    scores = json.loads(
        run_pointserve_cli("evaluate", "custom", dataset_directory, "--models", tmp_path, "--json", "--record").stdout
    )
    assert (scores["split"], scores["scans"]) == ("test", 1)
    assert scores["mean_iou"] > 80
    card = Model.open(tmp_path / "custom").card
    assert (card.classes, card.accuracy["mean_iou"]) == (["terrain", "thing"], scores["mean_iou"])
    assert card.sensor_height == pytest.approx(1.7, abs=0.1)
    assert (
        "training data"
        in run_pointserve_cli(
            "evaluate", tmp_path / "custom", dataset_directory, "--split=train", "--record", ok=False
        ).stderr
    )
    assert card.command.startswith("pointserve train 2dpass")
    assert (
        "thing"
        in run_pointserve_cli(
            "segment", dataset_directory / "test/c.ply", "--models", tmp_path, "--model", "custom"
        ).stdout
    )
    assert (
        "already exists"
        in run_pointserve_cli(
            "train", "2dpass", dataset_directory, "--name", "custom", "--models", tmp_path, ok=False
        ).stderr
    )


def test_killed_run_resumes_only_with_same_settings(dataset_directory, tmp_path):
    command = [
        "train",
        "2dpass",
        dataset_directory,
        "--name",
        "custom",
        "--models",
        tmp_path,
        "--minutes",
        0.15,
        *TINY_FLAGS,
    ]
    with Process([*CLI_COMMAND, *command]):
        wait_until((tmp_path / ".custom.training/last.ckpt").exists)
    assert "other settings" in run_pointserve_cli(*command, "--set", "lovasz=0", ok=False).stderr
    resumed, first, *_ = run_pointserve_cli(*command).stdout.splitlines()
    assert resumed.startswith("resuming")
    assert int(first.split("%")[0]) >= 9
    assert Model.open(tmp_path / "custom").load_weights()


def test_two_processes_write_one_model(dataset_directory, tmp_path):
    flags = "--accelerator", "cpu", "--devices", 2, "--strategy", "ddp", "--precision", "bf16-mixed", "--minutes", 0.03
    environment = {"MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
    with Process(
        [
            *CLI_COMMAND,
            "train",
            "2dpass",
            dataset_directory,
            "--name",
            "custom",
            "--models",
            tmp_path,
            *flags,
            *TINY_FLAGS,
        ],
        environment,
    ) as run:
        assert run.process.wait(200) == 0, run.log
        assert run.log.count("wrote") == 1
    assert Model.open(tmp_path / "custom").card.classes == ["terrain", "thing"]


def test_fine_tuning_keeps_weights_and_shared_classes(dataset_directory, starter, tmp_path):
    settings = {"rate": "1e-7", "points": "2000", "optimiser": "sgd", "augment": "paper"}
    tuned = train_model(
        TrainingConfig(dataset_directory, tmp_path / "tuned", minutes=1, steps=2, start_from=starter, settings=settings)
    )
    before, after = starter.load_weights(), tuned.load_weights()
    assert np.allclose(after["stages.1.own.weight"], before["stages.1.own.weight"], atol=1e-5)
    terrain = starter.card.classes.index("terrain")
    assert np.allclose(after["classify.weight"][..., 0], before["classify.weight"][..., terrain], atol=1e-5)
    assert starter.card.licence in tuned.card.licence


@pytest.mark.gpu
def test_gpu_training_converges(dataset_directory, tmp_path):
    model = train_model(
        TrainingConfig(
            dataset_directory,
            tmp_path / "custom",
            minutes=2,
            steps=100,
            settings=TINY_SETTINGS | {"width": "16"},
            workers=2,
        )
    )
    assert json.loads(run_pointserve_cli("evaluate", model.path, dataset_directory, "--json").stdout)["mean_iou"] > 80


def test_default_training_split_excludes_sequence_08(kitti):
    assert open_dataset(kitti, None, training=True).splits == [f"{number:02}" for number in range(11) if number != 8]
    assert open_dataset(kitti, None, training=False).splits == ["08"]


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"classes.txt": b"one\n"}, "two or more"),
        ({"train/a.ply": ply.encode_ply(dict.fromkeys("xyz", np.ones(3, np.float32)))}, "no `label` field"),
        (
            {"train/a.ply": ply.encode_ply(dict.fromkeys([*"xyz", "label"], np.full(3, 2, np.float32)))},
            "other than -1 to 1",
        ),
        ({"train/a.ply": b"ply\n"}, r"a\.ply: .*truncated"),
    ],
)
def test_train_rejects_invalid_dataset_with_cause(tmp_path, files, cause):
    (tmp_path / "train").mkdir()
    for name, content in ({"classes.txt": b"a\nb\n"} | files).items():
        (tmp_path / name).write_bytes(content)
    with pytest.raises(InvalidInput, match=cause):
        train_model(TrainingConfig(tmp_path, tmp_path / "model", minutes=1, steps=1, settings=TINY_SETTINGS))


def test_unlabelled_prediction_counts_as_false_negative():
    scores = summarize_confusion(np.array([[6, 1, 1, 2], [0, 5, 0, 0], [0, 0, 0, 0]]), ["a", "b", "absent"])
    assert scores["classes"] == {
        "a": {"iou": 60, "recall": 60, "points": 10},
        "b": {"iou": 83.3, "recall": 100, "points": 5},
    }
    assert (scores["accuracy"], scores["mean_iou"]) == (73.3, 71.7)


def test_step_with_non_finite_gradient_is_skipped(tmp_path):
    class Objective(torch.nn.Linear):
        def forward(self, batch):
            return {"loss": (self.weight.sum() - 1) ** 2 * batch["factor"]}

    objective = Objective(1, 1, bias=False)
    config = TrainingConfig(tmp_path, tmp_path / "a", minutes=1, steps=200, accelerator="cpu")
    run_training_loop(
        objective, lambda rng: {"factor": rng.choice([1, np.nan])}, config, OptimizerConfig(rate=0.1, decay=0)
    )
    assert objective.weight.item() == pytest.approx(1, abs=0.05)
