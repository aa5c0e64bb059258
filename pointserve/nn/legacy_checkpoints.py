"""Reads checkpoints saved before PyTorch 1.6, which torch now loads only by running their pickled code.

The file is five pickles (magic number, version, system, content, storage keys), then each storage's length and bytes.
"""

import pickle
from collections import OrderedDict
from typing import Any, BinaryIO

import torch

MAGIC_NUMBER = 0x1950A86A20F9469CFC6C
_STORAGE_DTYPES = {
    "BoolStorage": torch.bool,
    "ByteStorage": torch.uint8,
    "DoubleStorage": torch.float64,
    "FloatStorage": torch.float32,
    "HalfStorage": torch.float16,
    "IntStorage": torch.int32,
    "LongStorage": torch.int64,
}


class UnpicklingStub:
    """Replaces every class and function that a checkpoint names and that is not known to be safe."""

    def __init__(self, *_: Any) -> None: ...

    def __setstate__(self, _: Any) -> None: ...


class _RestrictedUnpickler(pickle.Unpickler):
    def __init__(self, file: BinaryIO, storages: dict[str, torch.Tensor], file_size: int) -> None:
        super().__init__(file)
        self._storages, self._remaining_bytes = storages, file_size

    def find_class(self, module: str, name: str) -> Any:
        if module.startswith("torch") and name in _STORAGE_DTYPES:
            return _STORAGE_DTYPES[name]
        if name in ("OrderedDict", "EasyDict"):
            return OrderedDict
        # New objects, since a pickle can set attributes on whatever it names.
        if (module, name) == ("torch._utils", "_rebuild_tensor_v2"):
            return lambda storage, offset, size, stride, *_: torch.as_strided(storage, size, stride, offset)
        if (module, name) == ("torch._utils", "_rebuild_parameter"):
            return lambda tensor, *_: tensor
        return type(name, (UnpicklingStub,), {})

    def persistent_load(self, persistent_id: Any) -> torch.Tensor:
        _, dtype, key, _, length, view = persistent_id
        if key not in self._storages:
            self._remaining_bytes -= length * dtype.itemsize
            if length < 0 or self._remaining_bytes < 0:
                raise ValueError(f"storage {key} has length {length}, which the file cannot hold")
            self._storages[key] = torch.zeros(length, dtype=dtype)
        if view is not None:
            raise ValueError("storage views predate PyTorch 0.4")
        return self._storages[key]


def read_legacy_checkpoint(file: BinaryIO, file_size: int) -> Any:
    storages: dict[str, torch.Tensor] = {}

    def load_pickle() -> Any:
        return _RestrictedUnpickler(file, storages, file_size).load()

    if load_pickle() != MAGIC_NUMBER:
        raise ValueError("the magic number is not PyTorch's")
    _, _, content, keys = (load_pickle() for _ in range(4))
    for key in keys:
        length, buffer = int.from_bytes(file.read(8), "little"), storages[key].numpy()
        if length != len(buffer) or file.readinto(buffer.data) != buffer.nbytes:  # type: ignore[attr-defined]
            raise ValueError(f"storage {key} is truncated")
    return content
