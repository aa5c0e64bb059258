"""A lossy encoding of a scan for slow links. It needs only numpy, so that any vehicle can write it.

The header is followed by one zlib stream of byte planes, each with one byte per point: the low bytes of x, y and z,
their high bytes, then intensity if present. A coordinate is quantized to int16, delta-coded against the previous
point, and zigzag-coded. A point that is not finite or is out of range becomes (0, 0, 0), which means no return.
"""

import struct
import zlib
from collections.abc import Callable

import numpy as np

from pointserve.cloud import Array, Cloud
from pointserve.errors import InvalidInput

SIGNATURE = b"PSZ\x01"
HEADER = struct.Struct("<4sIff")  # signature, point count, quantization step, maximum intensity (0 if absent)
QUANTIZATION_STEP_M = 0.01


def encode_cloud(cloud: Cloud, step: float = QUANTIZATION_STEP_M) -> bytes:
    with np.errstate(invalid="ignore", over="ignore"):
        quantized = np.rint(np.ascontiguousarray(cloud.xyz.T) / step)
        in_range = (np.abs(quantized) < 2**15).all(axis=0)
    if np.count_nonzero(np.isfinite(quantized).all(axis=0) & ~in_range) > len(cloud) / 20:
        raise InvalidInput(
            f"the compact encoding reaches {step * 2**15:g} from the origin, and over 5% of the points are out of range"
        )
    deltas: Array = np.diff(np.where(in_range, quantized, 0).astype(np.int16), prepend=np.int16(0))
    zigzag = ((deltas << 1) ^ (deltas >> 15)).view(np.uint16)
    planes, max_intensity = [zigzag.astype(np.uint8), (zigzag >> 8).astype(np.uint8)], 0.0
    if cloud.intensity is not None:
        intensity = np.where(in_range & np.isfinite(cloud.intensity), cloud.intensity, 0).clip(0)
        if max_intensity := float(intensity.max(initial=0)):
            planes.append(np.rint(intensity / max_intensity * 255).astype(np.uint8))
    compressor = zlib.compressobj(strategy=zlib.Z_RLE)  # as small as the default strategy here, and much faster
    body = compressor.compress(b"".join(plane.tobytes() for plane in planes)) + compressor.flush()
    return HEADER.pack(SIGNATURE, len(cloud), step, max_intensity) + body


def decode_cloud(data: memoryview, check_point_count: Callable[[int], None]) -> Cloud:
    """Decode `data`, passing the header's point count to `check_point_count` before allocating any array."""
    decompressor = zlib.decompressobj()
    try:
        _, point_count, step, max_intensity = HEADER.unpack_from(data)
        check_point_count(point_count)
        plane_count = 7 if max_intensity else 6
        content = decompressor.decompress(data[HEADER.size :], plane_count * point_count + 1)
    except (struct.error, zlib.error):
        raise InvalidInput("the compact cloud is truncated or damaged") from None
    is_header_valid = 0 < step < 1e6 and 0 <= max_intensity < 1e30
    if len(content) != plane_count * point_count or not decompressor.eof or not is_header_valid:
        raise InvalidInput("the compact cloud is truncated or damaged")
    planes = np.frombuffer(content, np.uint8).reshape(plane_count, point_count)
    zigzag = planes[:3] | (planes[3:6].astype(np.uint16) << 8)
    deltas = (zigzag >> 1).view(np.int16) ^ -(zigzag & 1).view(np.int16)
    points: Array = np.empty((point_count, plane_count - 3), np.float32)
    points[:, :3] = (deltas.cumsum(axis=1, dtype=np.int16) * np.float32(step)).T
    if max_intensity:
        points[:, 3] = planes[6] * np.float32(max_intensity / 255)
    return Cloud.from_array(points)
