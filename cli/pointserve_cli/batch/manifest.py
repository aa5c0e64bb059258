"""Records which outputs are up to date. It is a cache outside the output directory, so losing it costs only time."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from pointserve.formats.readers import bags
from pointserve.runtime.atomic_write import write_atomically
from pointserve_cli import get_version
from pointserve_cli.batch.s3 import S3Path
from pointserve_cli.batch.storage import Location, get_cache_directory, open_destination

DIGEST_LENGTH = 32  # hexadecimal digits


def compute_digest(*values: object) -> str:
    return hashlib.sha256(json.dumps(values, default=str).encode()).hexdigest()[:DIGEST_LENGTH]


def get_file_signature(path: Location) -> list[tuple[object, ...]]:
    """Return a value that changes whenever the file or bag does, even if its mtime is restored."""
    if isinstance(path, S3Path):
        return [path.listed_status or path.get_status()]
    bag_files = bags.list_bag_files(path)
    metadata_files = bags.ouster.find_metadata_files(path.absolute()) if bag_files else []
    stats = (file.stat() for file in [*(bag_files or [path]), *metadata_files])
    return [(stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, stat.st_ino) for stat in stats]


class CompletionManifest:
    """An output is complete if it is unmodified since it was written from the same input with the same configuration.

    The file is an append-only log. Each line is the digest of an output's relative path, followed by the digest of
    the configuration and the signatures of the input and the output. The last line for a path applies.
    An S3 output has its digest in its own metadata instead, where every machine finds it.
    """

    def __init__(self, output_directory: Location, config_fingerprint: object) -> None:
        self._output_directory, self._checksums = output_directory, dict[str, str]()
        self._config_digest = compute_digest(get_version(), config_fingerprint)
        if isinstance(output_directory, S3Path):
            return
        self._path = get_cache_directory() / "done" / compute_digest(output_directory.resolve())
        with suppress(OSError):
            lines = self._path.read_text("ascii", "replace").splitlines()
            self._checksums = {line[:DIGEST_LENGTH]: line[DIGEST_LENGTH:] for line in lines}
            if len(lines) > 2 * len(self._checksums):  # compact the log
                content = "".join(f"{key}{checksum}\n" for key, checksum in self._checksums.items())
                write_atomically(self._path, content.encode())

    def is_complete(self, output: Location, input_signature: object) -> bool:
        if isinstance(output, S3Path):
            return output.read_checksum() == compute_digest(self._config_digest, input_signature)
        if not output.is_file():
            return False
        return self._checksums.get(self._compute_key(output)) == self._compute_checksum(output, input_signature)

    @contextmanager
    def open_output(self, output: Location, follow_symlinks: bool, input_signature: object) -> Iterator[BinaryIO]:
        """Open `output`, and record it as complete if the block succeeds."""
        with open_destination(output, follow_symlinks, compute_digest(self._config_digest, input_signature)) as file:
            yield file
        if isinstance(output, Path):
            self._mark_complete(output, input_signature)

    def _mark_complete(self, output: Path, input_signature: object) -> None:
        with suppress(OSError):
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with self._path.open("a") as file:
                file.write(f"{self._compute_key(output)}{self._compute_checksum(output, input_signature)}\n")

    def _compute_key(self, output: Path) -> str:
        return compute_digest(output.relative_to(str(self._output_directory)))

    def _compute_checksum(self, output: Path, input_signature: object) -> str:
        return compute_digest(self._config_digest, input_signature, get_file_signature(output))
