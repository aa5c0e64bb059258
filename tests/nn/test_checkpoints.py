import os

import pytest
import torch

from pointserve.errors import InvalidInput
from pointserve.nn.checkpoints import read_checkpoint

WEIGHTS = torch.arange(12.0).reshape(3, 4)


class DirectoryCreator:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def save_legacy_checkpoint(path, **content):
    torch.save(content, path, _use_new_zipfile_serialization=False)
    return path


def test_legacy_checkpoint_keeps_dtypes_strides_and_offsets(tmp_path):
    expected = {"a": WEIGHTS, "b": WEIGHTS.T[1:], "c": torch.tensor(7), "d": torch.nn.Parameter(WEIGHTS.half())}
    actual = read_checkpoint(save_legacy_checkpoint(tmp_path / "a.pth", **expected))
    assert all(
        torch.equal(actual[key], tensor) and actual[key].dtype == tensor.dtype for key, tensor in expected.items()
    )


def test_legacy_checkpoint_runs_no_code(tmp_path):
    path = save_legacy_checkpoint(tmp_path / "a.pth", weights=WEIGHTS, hook=DirectoryCreator(tmp_path / "created"))
    assert torch.equal(read_checkpoint(path)["weights"], WEIGHTS) and not (tmp_path / "created").exists()


def test_truncated_legacy_checkpoint_is_rejected(tmp_path):
    path = save_legacy_checkpoint(tmp_path / "a.pth", weights=WEIGHTS)
    path.write_bytes(path.read_bytes()[:-4])
    with pytest.raises(InvalidInput, match="cut short"):
        read_checkpoint(path)
