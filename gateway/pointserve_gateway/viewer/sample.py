"""Encodes a sample of a cloud for the viewer, so that the page needs no file readers."""

import numpy as np
import orjson

from pointserve.cloud import Array, Cloud
from pointserve.formats.colours import find_rgb
from pointserve.formats.writers import to_response_fields
from pointserve.result import Result
from pointserve_gateway.inference.inspection import compute_finite_mask

MAX_DISPLAY_POINTS = 2_000_000
STATISTICS_SAMPLE_SIZE = 50_000  # points used to estimate the view bounds and the colour range
METRES_PER_DEGREE = 111_200


def encode_display_sample(inspection: Result, cloud: Cloud) -> bytes:
    """Encode `inspection` and a random sample of at most MAX_DISPLAY_POINTS finite points.

    The layout is a uint32 length, a JSON header of that length, and three per-point blocks: uint32 indices into the
    file, float32 offsets from `view.centre`, and uint8 RGB. The points are shuffled, so any prefix is a uniform sample.
    """
    indices = np.flatnonzero(compute_finite_mask(cloud))
    indices = indices[
        np.random.default_rng(0).choice(len(indices), min(len(indices), MAX_DISPLAY_POINTS), replace=False)
    ]
    xyz = cloud.xyz.take(indices, axis=0).astype(float)
    nonzero_xyz = xyz[:STATISTICS_SAMPLE_SIZE][xyz[:STATISTICS_SAMPLE_SIZE].any(axis=1)].clip(-1e30, 1e30)
    low, high = np.percentile(nonzero_xyz, [2, 98], axis=0) if len(nonzero_xyz) else np.zeros((2, 3))
    centre, scale = (low + high) / 2, np.ones(3)
    if inspection.assumed["segment"].get("units") == "degrees":
        scale[:2] = METRES_PER_DEGREE * np.cos(np.radians(centre[1])), METRES_PER_DEGREE
    view = {"shown": len(indices), "centre": centre, "stretch": scale, "size": (high - low) * scale}
    header = orjson.dumps(to_response_fields(inspection) | {"view": view}, option=orjson.OPT_SERIALIZE_NUMPY)
    header += b" " * (-len(header) % 4)
    xyz.clip(-1e30, 1e30, out=xyz)
    xyz -= centre
    xyz *= scale
    blocks = indices.astype("<u4"), xyz.astype("<f4"), _compute_colours(cloud, indices, xyz[:, 2])
    return b"".join([len(header).to_bytes(4, "little"), header, *(block.tobytes() for block in blocks)])


def _compute_colours(cloud: Cloud, indices: Array, heights: Array) -> Array:
    """Return (N, 3) uint8 colours: the file's RGB, else a gradient over intensity, else one over height."""
    # In a pointserve output file, the fields hold the class colours and `cloud.rgb` holds the scanned colours.
    class_rgb = find_rgb(cloud.fields) if cloud.source.metadata and not cloud.original else None
    if (rgb := cloud.rgb if class_rgb is None else class_rgb) is not None:
        brightness_table = np.linspace(45, 255, 256).astype(np.uint8)  # black would match the background
        return np.asarray(brightness_table.take(rgb.take(indices, axis=0)))
    for values in [heights] if cloud.intensity is None else [np.nan_to_num(cloud.intensity[indices]), heights]:
        low, high = np.percentile(values[:STATISTICS_SAMPLE_SIZE].astype(float), [2, 98]) if len(indices) else (0, 0)
        if high > low:
            gradient = np.linspace((55, 85, 140), (255, 250, 225), 256).astype(np.uint8)
            return np.asarray(gradient[(((values - low) / (high - low)).clip(0, 1) * 255).astype(np.uint8)])
    return np.full((len(indices), 3), 200, np.uint8)
