"""The map file format, written and parsed incrementally.

After the signature, each part is its length, a little-endian uint32, and its bytes:

    a JSON header, with `format` and `digests`
    the compressor
    for each submap: its id, its record, its codes, and a descriptor for each digest, empty if it has none
    an empty part
    the SHA-256 of everything before this part's length
"""

import hashlib
import json
import re
from collections.abc import Generator, Iterator
from typing import Any

from pointserve.errors import InvalidInput
from pointserve.geometry.poses import parse_pose
from pointserve_placerec.store.base import (
    FORMAT_VERSION,
    Store,
    Submap,
    check_format,
    check_name,
    decode_poses,
    iter_change_pages,
)

SIGNATURE = b"\x89PSMAP\r\n"
MAX_PART_BYTES = 16 << 20
MAX_DESCRIPTOR_BYTES, MAX_DIGEST_COUNT = 1 << 18, 256
PAGE_SUBMAP_COUNT = 256  # submaps


def _encode_parts(*contents: bytes) -> bytes:
    return b"".join(chunk for content in contents for chunk in (len(content).to_bytes(4, "little"), content))


def write_archive(store: Store, key: str) -> Iterator[bytes]:
    checksum = hashlib.sha256()
    for chunk in _iter_content(store, key):
        checksum.update(chunk)
        yield chunk
    yield _encode_parts(checksum.digest())


def _iter_content(store: Store, key: str) -> Iterator[bytes]:
    digests, exported_ids = sorted(store.count_descriptors(key)), set[str]()
    yield SIGNATURE + _encode_parts(
        json.dumps({"format": FORMAT_VERSION, "digests": digests}).encode(), store.get_compressor(key)
    )
    for changes in iter_change_pages(store, key, 0, PAGE_SUBMAP_COUNT):
        submaps = store.read_submaps(key, [change.id for change in changes if change.id not in exported_ids], digests)
        exported_ids.update(submap.id for submap in submaps)
        yield b"".join(
            _encode_parts(id.encode(), record, codes, *(descriptors.get(digest, b"") for digest in digests))
            for id, record, codes, descriptors in submaps
        )
    yield _encode_parts(b"")


def _make_corruption_error(reason: object) -> InvalidInput:
    return InvalidInput(f"the map file is damaged ({reason}); nothing was imported")


class ArchiveReader:
    """Parses a file from chunks of any size. The submaps are unverified until `finish` has returned."""

    def __init__(self) -> None:
        self.compressor: bytes | None = None
        self._submaps: list[Submap] = []
        self._buffer, self._checksum, self._parser = bytearray(), hashlib.sha256(), self._parse_file()
        self._required_bytes: int | None = next(self._parser)  # None after the end

    def feed(self, chunk: bytes) -> list[Submap]:
        self._buffer += chunk
        try:
            while self._required_bytes is not None and self._required_bytes <= len(self._buffer):
                content = bytes(self._buffer[: self._required_bytes])
                del self._buffer[: self._required_bytes]
                self._checksum.update(content)
                self._required_bytes = self._parser.send(content)
        except (ValueError, TypeError, KeyError, IndexError, RecursionError) as error:
            raise _make_corruption_error(str(error)[:200]) from None
        if self._required_bytes is None and self._buffer:
            raise _make_corruption_error("bytes follow its end")
        submaps, self._submaps = self._submaps, []
        return submaps

    def finish(self) -> None:
        if self._required_bytes is not None:
            raise InvalidInput("the map file is empty or truncated; nothing was imported")

    def _parse_file(self) -> Generator[Any, bytes, None]:
        """Yield the number of bytes required next, and receive them."""
        if (yield len(SIGNATURE)) != SIGNATURE:
            raise InvalidInput("this is not a map file; send one that `pointserve map export` wrote")
        header = json.loads((yield from _parse_part(1 << 20)))
        check_format(header["format"])
        digests = header["digests"]
        if len(digests) > MAX_DIGEST_COUNT or not all(
            re.fullmatch(r"[\w.-]{1,128}", digest, re.ASCII) for digest in digests
        ):
            raise ValueError("its list of descriptor digests is not valid")
        self.compressor = yield from _parse_part()
        while id := (yield from _parse_part(1024)):
            record, codes, descriptors = (yield from _parse_part(1024)), (yield from _parse_part()), {}
            (pose,) = decode_poses([record])
            parse_pose(pose.ravel())
            for digest in digests:
                if descriptor := (yield from _parse_part(MAX_DESCRIPTOR_BYTES)):
                    descriptors[digest] = descriptor
            self._submaps.append(Submap(check_name(id.decode(), "a submap"), record, codes, descriptors))
        expected = self._checksum.digest()
        if (yield from _parse_part(len(expected))) != expected:
            raise ValueError("its checksum is wrong")
        yield None


def _parse_part(max_bytes: int = MAX_PART_BYTES) -> Generator[int, bytes, bytes]:
    length = int.from_bytes((yield 4), "little")
    if length > max_bytes:
        raise ValueError(f"a part has {length:,} bytes, and the limit is {max_bytes:,}")
    return (yield length)
