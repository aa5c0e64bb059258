"""Decompression of the point records of a LAZ file."""

import io
import struct
from typing import Any, NamedTuple

import numpy as np

from pointserve.cloud import Array
from pointserve.errors import InvalidInput
from pointserve.formats.readers.source import ByteRanges

_LAYER_COUNTS = {10: 9, 11: 1, 12: 2, 13: 1}  # by item type, in a LAS 1.4 chunk; each extra byte is one layer
_MAX_TABLE_ENTRY_BYTES, _TABLE_PADDING_BYTES = 32, 1024


class Chunk(NamedTuple):
    """Points that decompress independently of all others."""

    point_count: int
    offset: int  # in the file
    byte_count: int


def pop_laszip_record(header: Any) -> bytes:
    """Remove the compression parameters from `header`, and return them."""
    return bytes(header.vlrs.pop(header.vlrs.index("LasZipVlr")).record_data)


def decompress_points(data: ByteRanges, header: Any) -> Array:
    """Return all point records as bytes."""
    laszip_record = pop_laszip_record(header)
    chunks = read_chunk_table(data, header, laszip_record)
    return decompress_chunks(data, chunks, laszip_record, header.point_format.size)


def read_chunk_table(data: ByteRanges, header: Any, laszip_record: bytes) -> list[Chunk]:
    """lazrs allocates the sizes that the file declares and aborts the process if that fails, so each is validated."""
    import lazrs

    start, laszip_vlr, point_bytes = header.offset_to_point_data, lazrs.LazVlr(laszip_record), header.point_format.size
    if not header.point_count:
        return []
    if laszip_record[0] == 1:
        raise InvalidInput("the LAZ file uses LASzip's original unchunked layout; save it with a later version")
    (table_offset,) = struct.unpack("<q", data[start : start + 8])
    # A writer that cannot seek stores -1 here, and the offset in the last 8 bytes.
    (table_offset,) = struct.unpack("<q", data[-8:]) if table_offset == -1 else (table_offset,)
    if not start < table_offset <= len(data) - 8 or laszip_vlr.item_size() != point_bytes:
        raise ValueError("its chunk table is missing")
    (chunk_count,) = struct.unpack("<I", data[table_offset + 4 : table_offset + 8])
    if chunk_count > (table_offset - start) // point_bytes + 1:
        raise ValueError("its chunk table lists more chunks than fit in it")
    table = data[table_offset : table_offset + _TABLE_PADDING_BYTES + _MAX_TABLE_ENTRY_BYTES * chunk_count]
    chunks, offset, remaining = [], start + 8, header.point_count
    for point_count, byte_count in lazrs.read_chunk_table_only(io.BytesIO(table), laszip_vlr):
        point_count = point_count if laszip_vlr.uses_variable_size_chunks() else min(laszip_vlr.chunk_size(), remaining)
        if offset + byte_count > table_offset:
            raise ValueError("a chunk runs past its end")
        chunks.append(Chunk(point_count, offset, byte_count))
        offset, remaining = offset + byte_count, remaining - point_count
    if remaining:
        raise ValueError("its chunks do not match its header's point count")
    return chunks


def decompress_chunks(data: ByteRanges, chunks: list[Chunk], laszip_record: bytes, point_bytes: int) -> Array:
    """Return the point records of consecutive `chunks` as bytes."""
    import lazrs

    records = np.empty(sum(chunk.point_count for chunk in chunks) * point_bytes, np.uint8)
    if not len(records):
        return records
    start = chunks[0].offset
    content = bytes(data[start : chunks[-1].offset + chunks[-1].byte_count])
    items = struct.iter_unpack("<HHH", laszip_record[34:])
    layer_count = sum(length if item_type == 14 else _LAYER_COUNTS.get(item_type, 0) for item_type, length, _ in items)
    for point_count, offset, byte_count in chunks if layer_count else ():
        sizes_offset = offset - start + point_bytes + 4
        if point_count and sum(struct.unpack_from(f"<{layer_count}I", content, sizes_offset)) > byte_count:
            raise ValueError("a chunk runs past its end")
    table = [(chunk.point_count, chunk.byte_count) for chunk in chunks]
    try:
        lazrs.decompress_points_with_chunk_table(content, laszip_record, records, table)
    except BaseException as error:  # Rust's panic is not an Exception
        raise (ValueError(error) if type(error).__name__ == "PanicException" else error) from None
    return records
