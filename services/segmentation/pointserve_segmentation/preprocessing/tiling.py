"""Splits a re-centred map into tiles, each with its own origin and terrain model."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

import numpy as np

from pointserve.cloud import Array, Cloud
from pointserve.errors import TooLarge
from pointserve.geometry.tiles import split_into_tiles
from pointserve.geometry.transforms import transform_points
from pointserve.geometry.voxel_grid import group_indices, pillarize, voxelize
from pointserve.task import RequestContext
from pointserve_segmentation.preprocessing import terrain
from pointserve_segmentation.preprocessing.scan_statistics import sample_cloud
from pointserve_segmentation.preprocessing.world_frame import (
    BATCH_SIZE,
    DEFAULT_SPACING_M,
    MAX_COORDINATE_M,
    offset_zero_heights,
    split_rows,
)

TILE_SIDE_M, TILE_MARGIN_M = 48.0, 6.0
MAX_TILE_COUNT = 10_000
# A tile costs milliseconds however few points it has, so all but the 300 most populated need 500 points.
MAX_UNFILTERED_TILE_COUNT, MIN_TILE_POINT_COUNT = 300, 500
DENSITY_VOXEL_SPACINGS = 64  # the voxel size for measuring density, in training spacings: about 2 m for KITTI
CELLS_PER_TILE_SIDE = round(TILE_SIDE_M / terrain.CELL_SIZE_M)
SAMPLE_SIZE = 100_000  # points whose median is a tile's origin

# Load this kernel on import, so that the first inspection of a map does not wait for it.
group_indices(np.zeros(1, np.int32), 1)


class MapTile(NamedTuple):
    cloud: Cloud  # relative to the tile's origin, including its margin
    core_mask: Array  # the points of `cloud` that are not in the margin
    core_indices: Array  # of those points in the input cloud
    terrain: terrain.Terrain  # in the frame of `cloud`


@dataclass(frozen=True)
class Tiling:
    """The points of a map, without outliers and regions too sparse for the model."""

    xyz: Array  # with z up
    intensity: Array | None  # of all input points
    input_indices: Array  # of `xyz` in the input cloud
    min_heights: dict[tuple[int, int], Array]  # a minimum-height raster per populated square of side `TILE_SIDE_M`
    warnings: list[str]

    def iter_tiles(self, context: RequestContext) -> Iterator[MapTile]:
        def check_cancelled() -> None:
            with context.time_stage("prepare"):
                pass

        if not len(self.input_indices):
            return
        for tile in split_into_tiles(self.xyz, TILE_SIDE_M, TILE_MARGIN_M, check_cancelled):
            with context.time_stage("prepare"):
                xyz, input_indices = self.xyz.take(tile.indices, axis=0), self.input_indices[tile.indices]
            with context.time_stage("prepare"):
                # The median, not the tile's centre: the ground is fitted near the origin, and a tile may be part empty.
                core_xyz = offset_zero_heights(xyz.compress(tile.core_mask, axis=0))
                sample = sample_cloud(Cloud(core_xyz), SAMPLE_SIZE).xyz
                origin = np.median(sample, axis=0) if len(sample) else core_xyz[0].copy()
                del core_xyz
            with context.time_stage("prepare"):
                xyz -= origin
                cloud = Cloud(
                    offset_zero_heights(xyz), None if self.intensity is None else self.intensity[input_indices]
                )
                heights, corner = self._estimate_terrain(tile.centre)
            yield MapTile(
                cloud,
                tile.core_mask,
                input_indices[tile.core_mask],
                terrain.Terrain(heights - origin[2], corner - origin[:2]),
            )

    def _estimate_terrain(self, centre: Array) -> terrain.Terrain:
        """Estimate the terrain from the 3×3 squares around `centre`, since one roof can cover an entire tile."""
        i, j = (int(index) - 1 for index in centre[:2] // TILE_SIDE_M)
        raster = np.full((3, CELLS_PER_TILE_SIDE, 3, CELLS_PER_TILE_SIDE), np.inf, np.float32)
        for a, b in product(range(3), repeat=2):
            raster[a, :, b] = self.min_heights.get((i + a, j + b), np.inf)
        return terrain.estimate_terrain(raster.reshape(3 * CELLS_PER_TILE_SIDE, -1), TILE_SIDE_M * np.array([i, j]))


def create_tiling(cloud: Cloud, rotation: Array, training_spacing_m: float | None, context: RequestContext) -> Tiling:
    """Rotate the re-centred `cloud` to z up, and drop the squares that are outliers or too sparse to label."""
    xyz, input_indices, point_count = np.empty((len(cloud), 3), np.float32), np.empty(len(cloud), np.int32), 0
    for batch in split_rows(len(cloud)):
        with context.time_stage("prepare"):
            near_indices = np.flatnonzero((np.abs(cloud.xyz[batch]) < MAX_COORDINATE_M).all(axis=1))
            target = slice(point_count, point_count := point_count + len(near_indices))
            xyz[target], input_indices[target] = (
                transform_points(cloud.xyz[batch][near_indices], rotation),
                batch.start + near_indices,
            )
    with context.time_stage("prepare"):
        xyz, input_indices = xyz[:point_count], input_indices[:point_count]
        squares = pillarize(xyz, TILE_SIDE_M)
    with context.time_stage("prepare"):
        order, starts = group_indices(squares.inverse_indices, len(squares))
        counts = np.diff(starts)
        sorted_counts = np.sort(counts)
        # A square is an outlier if it has under 1/2000 of the points of the median point's square.
        is_populated = counts >= sorted_counts[np.searchsorted(sorted_counts.cumsum(), point_count / 2)] / 2000
    if is_populated.sum() > MAX_TILE_COUNT:
        raise TooLarge(
            f"the cloud covers {is_populated.sum():,} tiles of {TILE_SIDE_M:g} m and the limit is {MAX_TILE_COUNT:,}; "
            "check `units`, or split the cloud"
        )
    voxel_counts, min_heights, square_coordinates = np.zeros(len(squares)), {}, squares.get_coordinates()[:, :2]
    for square in np.flatnonzero(is_populated):
        raster = min_heights[tuple(square_coordinates[square].tolist())] = np.full(
            (CELLS_PER_TILE_SIDE,) * 2, np.inf, np.float32
        )
        for batch in split_rows(counts[square]):
            with context.time_stage("prepare"):
                batch_xyz = xyz.take(order[starts[square] : starts[square + 1]][batch], axis=0)
                terrain.rasterize_min_height(batch_xyz, TILE_SIDE_M * square_coordinates[square], raster)
                if counts[square] <= BATCH_SIZE:  # a square with more points is dense whatever its voxel count
                    voxel_counts[square] = len(
                        voxelize(batch_xyz, DENSITY_VOXEL_SPACINGS * (training_spacing_m or DEFAULT_SPACING_M))
                    )
    # Under two points per occupied voxel resolve no shape.
    is_sparse = is_populated & (counts < 2 * voxel_counts) & bool(training_spacing_m)
    if (is_populated & ~is_sparse).sum() > MAX_UNFILTERED_TILE_COUNT:
        is_sparse |= (
            is_populated
            & (counts < MIN_TILE_POINT_COUNT)
            & (np.argsort(np.argsort(-counts, kind="stable")) >= MAX_UNFILTERED_TILE_COUNT)
        )
    warnings = []
    if (dropped_count := counts[is_sparse].sum()) > point_count / 100:
        warnings.append(
            f"{dropped_count:,} points are too far apart for the model to resolve any shape, and have no label"
        )
    if (is_selected := is_populated & ~is_sparse).any() and counts[is_selected].sum() < 8 * voxel_counts[
        is_selected
    ].sum():
        warnings.append("the cloud is far sparser than the model's training scans; expect poor labels")
    if not is_selected.all():
        with context.time_stage("prepare"):
            point_mask = is_selected[squares.inverse_indices]
            xyz, input_indices = xyz.compress(point_mask, axis=0), input_indices[point_mask]
    return Tiling(xyz, cloud.intensity, input_indices, min_heights, warnings)
