"""Bounded decompression of chunks and messages. The container libraries would expand them to any size."""

import bz2
import io
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from pointserve.cloud import check_byte_count

BLOCK_BYTES = 16 << 20
ByteCounter = Callable[[int], None]  # receives each block's decompressed size; raises to reject the file


def decompress_bounded(content: bytes, count_bytes: ByteCounter) -> bytes:
    """Decompress bz2, lz4 or zstd `content`, detected by its signature. Return any other content unchanged."""
    import lz4.frame
    import zstandard

    stream: Any
    if content.startswith(b"BZh"):
        stream = bz2.open(io.BytesIO(content))  # noqa: SIM115
    elif content.startswith(b"\x04\x22\x4d\x18"):
        stream = lz4.frame.open(io.BytesIO(content))
    elif content.startswith(b"\x28\xb5\x2f\xfd"):
        stream = zstandard.ZstdDecompressor().stream_reader(content, read_across_frames=True)
    else:
        return content
    return _join_blocks(iter(partial(stream.read, BLOCK_BYTES), b""), count_bytes)


def inflate_bounded(content: bytes, count_bytes: ByteCounter) -> bytes:
    """Decompress a deflate stream that has a zlib or a gzip header."""
    decompressor = zlib.decompressobj(zlib.MAX_WBITS | 32)

    def iter_blocks() -> Iterator[bytes]:
        remainder = content
        while not decompressor.eof and (block := decompressor.decompress(remainder, BLOCK_BYTES)):
            yield block
            remainder = decompressor.unconsumed_tail

    return _join_blocks(iter_blocks(), count_bytes)


def _join_blocks(blocks: Iterator[bytes], count_bytes: ByteCounter) -> bytes:
    output = io.BytesIO()
    for block in blocks:
        count_bytes(len(block))
        check_byte_count(output.tell() + len(block))
        output.write(block)
    return output.getvalue()
