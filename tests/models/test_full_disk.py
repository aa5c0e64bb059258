"""A write past RLIMIT_FSIZE fails part of the way through, as it does on a full disk."""

import errno
import resource
from contextlib import contextmanager

import pytest
import torch
from torch import nn

from pointserve.models.repository import ModelRepository
from pointserve.training import loop
from pointserve.training.config import TrainingConfig
from tests.support.networks import NESTED_CONFIG, make_random_network, write_test_model


@contextmanager
def limit_file_size(max_bytes):
    previous_limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (max_bytes, previous_limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, previous_limits)


def test_failed_model_write_leaves_no_files_and_names_the_model(tmp_path):
    network = make_random_network(NESTED_CONFIG)
    existing = write_test_model(network, tmp_path / "kept")
    with pytest.raises(OSError, match="so the model was not written") as failure, limit_file_size(100_000):
        write_test_model(network, tmp_path / "large")
    assert (failure.value.errno, failure.value.filename) == (errno.EFBIG, str(tmp_path / "large"))
    assert list(tmp_path.iterdir()) == [existing.path] and ModelRepository([tmp_path]).get_model("kept").load_weights()


def test_failed_card_write_keeps_previous_card(tmp_path):
    model = write_test_model(make_random_network(NESTED_CONFIG), tmp_path / "model")
    with pytest.raises(OSError, match=r"card\.json"), limit_file_size(500_000):
        model.record_accuracy({"notes": "x" * 600_000})
    assert ModelRepository([tmp_path]).get_model("model").card == model.card


class WeightPenalty(nn.Linear):
    def forward(self, _):
        return {"size": self.weight.square().sum()}


def test_failed_checkpoint_write_keeps_previous_checkpoint_resumable(tmp_path, monkeypatch):
    monkeypatch.setattr(loop, "CHECKPOINT_INTERVAL_S", 1e-6)

    def train_steps(steps):
        config = TrainingConfig(tmp_path, tmp_path / "model", minutes=1, steps=steps, accelerator="cpu")
        return loop.run_training_loop(
            WeightPenalty(300, 300), lambda _: {"x": torch.zeros(1)}, config, loop.OptimizerConfig()
        )

    assert train_steps(3) == 3
    checkpoint_path = tmp_path / ".model.training/last.ckpt"
    saved_bytes = checkpoint_path.read_bytes()
    with pytest.raises(OSError, match=r"last\.ckpt"), limit_file_size(len(saved_bytes) // 2):
        train_steps(6)
    assert checkpoint_path.read_bytes() == saved_bytes and len(list(checkpoint_path.parent.iterdir())) == 2
    assert train_steps(6) == 6
