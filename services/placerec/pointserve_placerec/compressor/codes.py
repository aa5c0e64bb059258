"""A submap's codes, and their stored record format."""

import struct
import zlib
from typing import NamedTuple

import numpy as np

from pointserve.cloud import MAX_POINTS, Array
from pointserve.errors import InvalidInput, TooLarge
from pointserve_placerec.compressor.config import CompressorConfig
from pointserve_placerec.compressor.inputs import MAX_CODES

FORMAT_VERSION = 1
MAX_COORDINATE_M = 500.0  # from the sensor, along any axis
UP_AXES = ("z", "-z", "y", "-y", "x", "-x")
_HEADER = struct.Struct("<BBI3h3H")  # version, up axis, code count, grid origin and grid size
_DELTA_ESCAPE = 255  # marks an index delta that does not fit a byte; its value follows the columns


class Codes(NamedTuple):
    xyz: Array  # (N, 3) float32, in metres with z up
    features: Array  # (N, F) float32
    up: str = "z"  # the sensor-frame axis that was rotated to z


def get_max_code_count(config: CompressorConfig) -> int:
    return min(MAX_CODES, MAX_POINTS // config.points_per_code)


def pack_codes(codes: Codes, config: CompressorConfig) -> bytes:
    """Serialize `codes`, sorted by cell. Cell indices are delta-coded, and each column is Huffman-coded separately."""
    code_count, up = len(codes.xyz), UP_AXES.index(codes.up)
    if code_count > get_max_code_count(config):
        raise TooLarge(
            f"the submap needs {code_count:,} codes and the limit is {get_max_code_count(config):,}; "
            "cut it into smaller submaps"
        )
    if not config.levels:
        rows = np.column_stack([codes.xyz, codes.features]).astype("<f2")
        return _HEADER.pack(FORMAT_VERSION, up, code_count, *[0] * 6) + rows.tobytes()
    subcells = np.array(config.subcells)
    cells, subcell_indices = np.divmod(np.floor(codes.xyz * (subcells / config.cells[2])).astype(np.int64), subcells)
    grid_origin, grid_size = cells.min(axis=0), np.ptp(cells, axis=0) + 1
    keys = np.ravel_multi_index(tuple((cells - grid_origin).T[::-1]), grid_size[::-1])
    order = np.argsort(keys)
    deltas, (x, y, z) = np.diff(keys[order], prepend=0), subcell_indices[order].T
    features = np.rint(codes.features[order] * config.levels).T + config.levels
    columns = [deltas.clip(max=_DELTA_ESCAPE), x * subcells[1] + y, np.diff(z, prepend=0) % subcells[2], *features]
    compressor = zlib.compressobj(strategy=zlib.Z_HUFFMAN_ONLY)
    record = _HEADER.pack(FORMAT_VERSION, up, code_count, *grid_origin, *grid_size)
    for column in columns:
        record += compressor.compress(column.astype(np.uint8).tobytes()) + compressor.flush(zlib.Z_BLOCK)
    return record + compressor.compress(deltas[deltas >= _DELTA_ESCAPE].astype("<i8").tobytes()) + compressor.flush()


def unpack_codes(record: bytes, config: CompressorConfig) -> Codes:
    """Parse a record of `pack_codes`. Raises InvalidInput if it is damaged or has a newer format."""
    if record[:1] > bytes([FORMAT_VERSION]):
        raise InvalidInput(f"a submap's codes have format {record[0]}, newer than {FORMAT_VERSION}; upgrade pointserve")
    try:
        _, up, code_count, *grid = _HEADER.unpack_from(record)
        if not 0 < code_count <= get_max_code_count(config):
            raise ValueError
        body = record[_HEADER.size :]
        if config.levels:
            xyz, features = _unpack_quantized(body, code_count, grid[:3], grid[3:], config)
        else:
            xyz, features = np.split(np.frombuffer(body, "<f2").reshape(code_count, 3 + config.features), [3], axis=1)
        if not (np.abs(xyz).max() < 2 * MAX_COORDINATE_M and np.isfinite(features).all()):
            raise ValueError
        return Codes(np.ascontiguousarray(xyz, np.float32), np.ascontiguousarray(features, np.float32), UP_AXES[up])
    except (ValueError, IndexError, struct.error, zlib.error):
        raise InvalidInput("a submap's codes are damaged, or belong to another compressor") from None


def _unpack_quantized(
    body: bytes, code_count: int, grid_origin: list[int], grid_size: list[int], config: CompressorConfig
) -> tuple[Array, Array]:
    column_count, decompressor = 3 + config.features, zlib.decompressobj()
    content = decompressor.decompress(body, code_count * (column_count + 8) + 1)
    if not decompressor.eof:
        raise ValueError
    columns = np.frombuffer(content, np.uint8, code_count * column_count).reshape(column_count, code_count)
    deltas, subcells = columns[0].astype(np.int64), np.array(config.subcells)
    deltas[deltas == _DELTA_ESCAPE] = np.frombuffer(content[code_count * column_count :], "<i8")
    cells = np.array(np.unravel_index(deltas.cumsum(), grid_size[::-1])[::-1]).T + grid_origin
    subcell_indices = np.array([*np.divmod(columns[1], subcells[1]), columns[2].cumsum(dtype=np.int64) % subcells[2]]).T
    return (cells + (subcell_indices + 0.5) / subcells) * config.cells[2], columns[3:].T / np.float32(config.levels) - 1
