"""The inputs of the U-Net and of the per-point head."""

from typing import NamedTuple

import numpy as np

from pointserve.cloud import Array, Cloud
from pointserve.geometry.voxel_grid import voxelize
from pointserve.runtime.jit import jit
from pointserve.runtime.simd import LANES, broadcast_scalar, load_vector, multiply_add, store_vector
from pointserve.sparse.sorted_kernel_maps import build_unet_kernel_maps
from pointserve_segmentation.aerial.config import RETURN_FIELDS, VOXEL_SIZE_M
from pointserve_segmentation.aerial.local_planes import SHAPE_LEVEL_COUNT, LocalPlanes, fit_local_planes
from pointserve_segmentation.aerial.terrain import Terrain

UNKNOWN_RETURN, ONLY_RETURN, LAST_RETURN, EARLIER_RETURN = range(4)
# A feature with a scale is value / (|value| + scale), so it is 0.5 at that many metres. One with 0 is the value itself.
_SCALES_M = np.array(
    [
        *(0.12, 0.5, 0.5),  # the heights above the fine, coarse and unrefined ground surfaces
        *(1.5, 6, 30),  # the height above the fine surface
        *(0.25, 1, 0.3, 1, 3, 4, 3, 8),  # the heights above `Terrain.references`
        *[0] * 12,  # `Terrain.cell_features`, the pit flag, the position in the voxel and the return type
        0.1,  # the height above the voxel's mean
        # The distance to each local plane, and the plane's three features.
        *(scale * 2**level for level in range(SHAPE_LEVEL_COUNT) for scale in (0.1, 0.08, 0, 0)),
    ],
    np.float32,
)
FEATURE_COUNT = len(_SCALES_M)
_BATCH_SIZE = 64  # points whose features stay in the first-level cache
# Rounds a float32 to a multiple of 2 ** -12. Sums of those are exact up to 4,096, so the points' order does not matter.
_ROUNDING_OFFSET = np.float32(3072)


class FeatureSource(NamedTuple):
    """What the points' features are computed from. Computing them twice is faster than storing them."""

    xyz: Array
    return_types: Array
    is_pit: Array
    voxel_indices: Array
    terrain: Terrain
    local_planes: LocalPlanes


class NetworkInputs(NamedTuple):
    tables: dict[str, Array]  # the U-Net's kernel maps and `features`
    feature_source: FeatureSource


def read_return_types(cloud: Cloud) -> Array:
    """Return each point's return type as uint8. It is unknown if the fields are missing or inconsistent."""
    if not all(name in cloud.fields and cloud.fields[name].ndim == 1 for name in RETURN_FIELDS):
        return np.full(len(cloud), UNKNOWN_RETURN, np.uint8)
    number, count = (cloud.fields[name] for name in RETURN_FIELDS)
    types = np.uint8(ONLY_RETURN) + (count > 1) + (number < count)
    return np.asarray(types * ((number >= 1) & (number <= count)), np.uint8)


def build_network_inputs(
    xyz: Array, return_types: Array, is_pit: Array, terrain: Terrain, level_count: int
) -> NetworkInputs:
    """`xyz` is a subset of the points that `terrain` was computed from."""
    voxels = voxelize(xyz, VOXEL_SIZE_M)
    tables = build_unet_kernel_maps(voxels, level_count)
    local_planes = fit_local_planes(xyz, voxels.inverse_indices, tables)
    source = FeatureSource(xyz, return_types, is_pit, voxels.inverse_indices, terrain, local_planes)
    tables["features"] = np.zeros((len(voxels), FEATURE_COUNT), np.float32)
    _accumulate_features(source, tables["features"])
    tables["features"] /= local_planes.point_counts[:, None]
    return NetworkInputs(tables, source)


def compute_point_features(source: FeatureSource, start: int, stop: int, voxel_features: Array | None = None) -> Array:
    """Return the features of the points from `start` to `stop`, each followed by its voxel's `voxel_features`."""
    if voxel_features is None:
        voxel_features = np.empty((0, 0), np.float32)
    features = np.empty((stop - start, FEATURE_COUNT + voxel_features.shape[1]), np.float32)
    _write_features(source, start, voxel_features, features)
    return features


@jit
def _accumulate_features(source: FeatureSource, sums: Array) -> None:
    """Add each point's features to its voxel's `sums`."""
    voxel_indices = source.voxel_indices
    ones = broadcast_scalar(np.float32(1))
    batch, scales = np.empty((_BATCH_SIZE, FEATURE_COUNT), np.float32), _tile_scales(FEATURE_COUNT)
    for start in range(0, len(voxel_indices), _BATCH_SIZE):
        features = batch[: len(voxel_indices) - start]
        _write_values(source, start, features)
        values = features.reshape(-1)
        _compress_values(values, scales)
        for index in range(len(values)):
            values[index] = values[index] + _ROUNDING_OFFSET - _ROUNDING_OFFSET
        for row in range(len(features)):
            voxel = np.uint32(voxel_indices[start + row])
            for k in range(0, FEATURE_COUNT - LANES + 1, LANES):
                addend, offset = load_vector(features, row * FEATURE_COUNT + k), int(voxel) * FEATURE_COUNT + k
                store_vector(sums, offset, multiply_add(ones, addend, load_vector(sums, offset)))
            for k in range(FEATURE_COUNT // LANES * LANES, FEATURE_COUNT):
                sums[voxel, k] += features[row, k]


@jit
def _write_features(source: FeatureSource, first_index: int, voxel_features: Array, out: Array) -> None:
    voxel_indices, scales = source.voxel_indices, _tile_scales(out.shape[1])
    for start in range(0, len(out), _BATCH_SIZE):
        features = out[start : start + _BATCH_SIZE]
        _write_values(source, first_index + start, features)
        for row in range(len(features)):
            voxel = np.uint32(voxel_indices[first_index + start + row])
            for k in range(voxel_features.shape[1]):
                features[row, FEATURE_COUNT + k] = voxel_features[voxel, k]
        _compress_values(features.reshape(-1), scales)


@jit
def _tile_scales(column_count: int) -> Array:
    scales = np.zeros(_BATCH_SIZE * column_count, np.float32)
    for row in range(_BATCH_SIZE):
        for k in range(FEATURE_COUNT):
            scales[row * column_count + k] = _SCALES_M[k]
    return scales


@jit
def _compress_values(values: Array, scales: Array) -> None:
    for index in range(len(values)):
        values[index] /= abs(values[index]) + scales[index] if scales[index] > 0 else np.float32(1)


@jit
def _write_values(source: FeatureSource, start: int, out: Array) -> None:
    """Write the values that `_SCALES_M` lists, for the points from `start`. Unsigned indices skip a sign check."""
    xyz, return_types, is_pit, voxel_indices, terrain, local_planes = source
    cell_rows, anchors, surfaces, references, cell_features = terrain
    _, mean_heights, plane_rows, planes = local_planes
    for row in range(len(out)):
        index = np.uint32(start + row)
        x, y, z = xyz[index, 0], xyz[index, 1], xyz[index, 2]
        cell, voxel = np.uint32(cell_rows[np.uint32(x), np.uint32(y)]), np.uint32(voxel_indices[index])
        dx, dy = x - anchors[cell, 0], y - anchors[cell, 1]
        for k in range(3):
            out[row, k] = z - surfaces[cell, k, 0] - surfaces[cell, k, 1] * dx - surfaces[cell, k, 2] * dy
        out[row, 3] = out[row, 4] = out[row, 5] = out[row, 0]
        for k in range(8):
            out[row, 6 + k] = z - references[cell, k]
        for k in range(5):
            out[row, 14 + k] = cell_features[cell, k]
        out[row, 19] = is_pit[index]
        for k in range(3):
            position = xyz[index, k] * (1 / VOXEL_SIZE_M)
            out[row, 20 + k] = position - np.floor(position) - 0.5
            out[row, 23 + k] = return_types[index] == ONLY_RETURN + k
        out[row, 26] = z - mean_heights[voxel]
        for level in range(SHAPE_LEVEL_COUNT):
            plane, column = plane_rows[voxel, level], 27 + 4 * level
            out[row, column] = planes[plane, 0] * x + planes[plane, 1] * y + planes[plane, 2] * z - planes[plane, 3]
            for k in range(3):
                out[row, column + 1 + k] = planes[plane, 4 + k]
