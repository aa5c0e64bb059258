"""Reads third-party torch checkpoints without executing pickled code."""

from collections import OrderedDict
from pathlib import Path
from typing import Any

import torch

from pointserve.errors import InvalidInput, NotFound
from pointserve.nn.legacy_checkpoints import UnpicklingStub, read_legacy_checkpoint

BATCH_NORM_KEYS = ("weight", "bias", "running_mean", "running_var", "num_batches_tracked")


def _read_zip_checkpoint(path: Path) -> Any:
    unsafe_names = torch.serialization.get_unsafe_globals_in_checkpoint(path)
    # The weights-only unpickler sets items only on real dictionaries, so EasyDict cannot be a stub.
    stubs: list[Any] = [(OrderedDict if name.endswith("EasyDict") else UnpicklingStub, name) for name in unsafe_names]
    with torch.serialization.safe_globals(stubs):
        return torch.load(path, map_location="cpu", weights_only=True)


def read_checkpoint(path: Path) -> dict[str, Any]:
    """Return the checkpoint's tensors and plain containers. Nothing that the file names is imported or called."""
    if not path.is_file():
        raise NotFound(f"there is no file at {path}")
    try:
        with path.open("rb") as file:
            is_zip = file.peek(4).startswith(b"PK")
            content = _read_zip_checkpoint(path) if is_zip else read_legacy_checkpoint(file, path.stat().st_size)
    except Exception as error:
        raise InvalidInput(f"{path} is not a PyTorch checkpoint of plain tensors, or it is cut short") from error
    if not isinstance(content, dict):
        raise InvalidInput(f"{path} holds no dictionary of tensors")
    return content
