"""Labels one tile in bounded memory, however many points it has."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from pointserve.cloud import CONTEXT_FIELD, Array, Cloud
from pointserve.errors import Cancelled, TooLarge
from pointserve.formats.structured_arrays import fill_records
from pointserve.runtime.jit import jit
from pointserve.task import RequestContext
from pointserve_cli.batch.predictors import Predictor
from pointserve_cli.survey.buckets import Buckets
from pointserve_cli.survey.grid import TileGrid, list_quadrants, list_zones
from pointserve_cli.survey.requests import predict_cloud
from pointserve_cli.survey.settings import DEFAULT_MARGIN_M, GroupSettings, SurveyConfig, get_min_side_m

MIN_TILE_POINTS = 16  # margin included; fewer are outliers, and get no label
MIN_VOXEL_SIZE_M, VOXEL_SIZE_GROWTH = 0.02, 2
_VOXEL_INDEX_BITS = 21  # indices wrap around, at 40 km or more

RecordSource = Callable[[], Iterator[Array]]  # yields the same batches of point records on every call


def create_unlabelled(count: int, dtype: np.dtype[Any]) -> Array:
    """Return result records with the values of a point that has no label."""
    results = np.zeros(count, dtype)
    for name, value in (("labels", -1), ("height_above_ground", np.nan)):
        if name in (dtype.names or ()):
            results[name] = value
    return results


@dataclass(frozen=True)
class TileLabeller:
    """Point records and result records are structured arrays. Their `id` identifies the point within its group."""

    settings: GroupSettings
    config: SurveyConfig
    predictor: Predictor  # has `settings.option_values`
    scratch_directory: Path
    is_cancelled: Callable[[], bool]

    @cached_property
    def point_dtype(self) -> np.dtype[Any]:
        fields = {"intensity": np.zeros(0, np.float32)} | self.settings.cloud_template.fields
        return np.dtype([("id", "<i8"), ("xyz", "<f8", 3), *((name, values.dtype) for name, values in fields.items())])

    @cached_property
    def result_dtype(self) -> np.dtype[Any]:
        arrays = self.settings.result_template.arrays
        return np.dtype([("id", "<i8"), *((name, values.dtype) for name, values in arrays.items())])

    def pack_points(self, cloud: Cloud, first_id: int) -> Array:
        """Return the point records of the points of `cloud` that are finite and not (0, 0, 0)."""
        assert cloud.intensity is not None
        columns = {name: cloud.fields[name] for name in self.settings.cloud_template.fields if name in cloud.fields}
        columns |= {"id": np.arange(first_id, first_id + len(cloud)), "intensity": cloud.intensity}
        records = fill_records(np.zeros(len(cloud), self.point_dtype), columns)
        _get_bytes(records["xyz"])[:] = _get_bytes(cloud.xyz)
        is_valid = _mark_valid_points(cloud.xyz)
        return records if is_valid.all() else records[is_valid]

    def label_tile(self, grid: TileGrid, key: int, iter_points: RecordSource, point_count: int) -> Iterator[Array]:
        """Yield result records for the tile's core. A tile over the point limit is split, or else downsampled."""
        if self.is_cancelled():
            raise Cancelled("the run was interrupted")
        if point_count <= self.config.max_tile_points:
            yield self._label_directly(grid, key, iter_points, point_count)
        elif grid.side_m / 2 >= get_min_side_m(grid.margin_m):
            yield from self._label_quadrants(grid.halve_side(), list_quadrants(key), iter_points)
        else:
            yield from self._label_downsampled(grid, key, iter_points)

    def _label_directly(self, grid: TileGrid, key: int, iter_points: RecordSource, point_count: int) -> Array:
        cloud, is_core, core_ids = self._allocate_cloud(point_count), np.empty(point_count, bool), []
        start = 0
        for records in iter_points():
            rows = slice(start, start := start + len(records))
            is_core[rows] = _fill_cloud(cloud, rows, records, grid, key)
            core_ids.append(records["id"][is_core[rows]])
        arrays = self._predict_arrays(cloud) if point_count >= MIN_TILE_POINTS and is_core.any() else {}
        del cloud
        results = create_unlabelled(int(is_core.sum()), self.result_dtype)
        results["id"] = np.concatenate(core_ids)
        for name, values in arrays.items():
            results[name] = values[is_core]
        return results

    def _label_quadrants(self, grid: TileGrid, quadrant_keys: list[int], iter_points: RecordSource) -> Iterator[Array]:
        with Buckets(self.scratch_directory, self.point_dtype) as buckets:
            for records in iter_points():
                buckets.append_records(grid.find_zones(records["xyz"]), records)
            for key in quadrant_keys:
                if count := buckets.count_records(*list_zones(key)):
                    yield from self.label_tile(grid, key, partial(buckets.iter_records, *list_zones(key)), count)

    def _label_downsampled(self, grid: TileGrid, key: int, iter_points: RecordSource) -> Iterator[Array]:
        """Label one point per voxel, at the smallest voxel size within the point limit, and copy its result."""
        voxel_size_m = MIN_VOXEL_SIZE_M
        voxel_keys, representatives = np.zeros(0, np.int64), np.zeros(0, self.point_dtype)
        for records in iter_points():
            keys, indices = np.unique(_compute_voxel_keys(grid, records, voxel_size_m), return_index=True)
            positions = np.searchsorted(voxel_keys, keys)
            is_new = np.searchsorted(voxel_keys, keys, "right") == positions
            voxel_keys = np.insert(voxel_keys, positions[is_new], keys[is_new])
            representatives = np.insert(representatives, positions[is_new], records[indices[is_new]])
            while len(voxel_keys) > self.config.max_tile_points:
                voxel_size_m *= VOXEL_SIZE_GROWTH  # each new voxel is a union of old ones, so none loses all its points
                keys = _compute_voxel_keys(grid, representatives, voxel_size_m)
                voxel_keys, indices = np.unique(keys, return_index=True)
                representatives = representatives[indices]
        cloud = self._allocate_cloud(len(representatives))
        _fill_cloud(cloud, slice(None), representatives, grid, key)
        del representatives
        arrays, up = self._predict_arrays(cloud), grid.transform[2] / np.linalg.norm(grid.transform[2])
        for records in iter_points():
            records = records[grid.find_cores(records["xyz"]) == key]
            indices = np.searchsorted(voxel_keys, _compute_voxel_keys(grid, records, voxel_size_m))
            results = np.empty(len(records), self.result_dtype)
            results["id"] = records["id"]
            for name, values in arrays.items():
                results[name] = values[indices]
            if "height_above_ground" in arrays:
                results["height_above_ground"] += ((records["xyz"] - cloud.xyz[indices]) * up).sum(axis=1)
            yield results

    def _allocate_cloud(self, point_count: int) -> Cloud:
        template = self.settings.cloud_template
        fields = {name: np.empty(point_count, values.dtype) for name, values in template.fields.items()}
        # A height over a wide roof needs all the ground around it, so the whole margin is labelled for that.
        needs_heights = "height_above_ground" in self.settings.result_template.arrays
        if self.settings.grid.margin_m > DEFAULT_MARGIN_M and not needs_heights:
            fields[CONTEXT_FIELD] = np.empty(point_count, np.uint8)
        return replace(
            template, xyz=np.empty((point_count, 3)), intensity=np.empty(point_count, np.float32), fields=fields
        )

    def _predict_arrays(self, cloud: Cloud) -> dict[str, Array]:
        context = RequestContext(self.is_cancelled)
        try:
            return predict_cloud(self.predictor, cloud, self.config.is_remote, self.scratch_directory, context).arrays
        except TooLarge as error:
            raise TooLarge(f"a tile was rejected: {str(error).partition(';')[0]}; lower --tile-points") from None


def _fill_cloud(cloud: Cloud, rows: slice, records: Array, grid: TileGrid, key: int) -> Array:
    """Return the mask of the `records` in the tile's core."""
    assert cloud.intensity is not None
    _get_bytes(cloud.xyz)[rows], cloud.intensity[rows] = _get_bytes(records["xyz"]), records["intensity"]
    is_core: Array = grid.find_cores(cloud.xyz[rows]) == key
    for name, values in cloud.fields.items():
        values[rows] = ~is_core if name == CONTEXT_FIELD else records[name]
    return is_core


@jit
def _mark_valid_points(xyz: Array) -> Array:
    is_valid = np.empty(len(xyz), np.bool_)
    for index in range(len(xyz)):
        is_valid[index] = 0 < abs(xyz[index, 0]) + abs(xyz[index, 1]) + abs(xyz[index, 2]) < np.inf
    return is_valid


def _get_bytes(xyz: Array) -> Array:
    """Return a view with one element per float64 point, which NumPy copies several times faster than three."""
    return xyz.view("V24")[:, 0]


def _compute_voxel_keys(grid: TileGrid, records: Array, voxel_size_m: float) -> Array:
    keys = np.zeros(len(records), np.int64)
    for axis in range(3):
        indices = np.floor(grid.project_axis(records["xyz"], axis) / voxel_size_m).clip(-(2**62), 2**62)
        keys = keys << _VOXEL_INDEX_BITS | indices.astype(np.int64) & (1 << _VOXEL_INDEX_BITS) - 1
    return keys
