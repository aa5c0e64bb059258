"""Message encoding and file handling for the map methods of both clients."""

import io
import json
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from pointserve.client.requests import format_options
from pointserve.errors import InvalidInput
from pointserve.runtime.atomic_write import open_output
from pointserve.v1 import pointserve_pb2 as pb

Json = dict[str, Any]
FilePath = str | os.PathLike[str]
CHUNK_SIZE_BYTES = 1 << 20


def encode_map_request(map: str = "", submap: str = "", /, **options: Any) -> bytes:
    return pb.MapRequest(map=map, submap=str(submap), options=format_options(options)).SerializeToString()


def decode_json_reply(reply: pb.MapReply) -> Json:
    return dict(json.loads(reply.json))


def decode_submap(reply: pb.MapReply) -> Json:
    metadata = decode_json_reply(reply)
    return metadata | {"pose": np.array(metadata["pose"]), "points": np.load(io.BytesIO(reply.file))}


@contextmanager
def open_input(path: FilePath) -> Iterator[BinaryIO]:
    try:
        file = Path(path).open("rb")  # noqa: SIM115
    except OSError as error:
        raise InvalidInput(f"cannot read {os.fspath(path)}: {error.strerror}") from None
    with file:
        yield file


def iter_chunks(header: bytes, file: BinaryIO) -> Iterator[bytes]:
    """Yield the messages of an upload: `header`, then one `pb.MapRequest` per chunk of `file`."""
    yield header
    while chunk := file.read(CHUNK_SIZE_BYTES):
        yield pb.MapRequest(file=chunk).SerializeToString()


def open_atomically(path: FilePath) -> AbstractContextManager[BinaryIO]:
    """Open `path` for writing, so that a failed export leaves no partial file and keeps an existing one."""
    return open_output(path, fsync=True)
