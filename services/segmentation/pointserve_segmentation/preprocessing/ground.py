"""Normalizes the ground of a downsampled or merged cloud to resemble one scan's. Points are (N, 4): xyz, intensity.

A model distinguishes road from pavement and grass by millimetre-scale texture, which downsampling removes and
registration error masks.
"""

import numpy as np

from pointserve.cloud import Array
from pointserve.geometry.voxel_grid import VoxelGrid, compute_group_means, pillarize, voxelize
from pointserve_segmentation.preprocessing.neighbour_search import find_neighbours

PILLAR_SIZE_M = 0.4
# Roughness is the median vertical distance from a ground point to its pillar's mean.
SINGLE_SCAN_ROUGHNESS_M = 0.0045
MIN_MERGED_ROUGHNESS_M = 0.007
MAX_SINGLE_SCAN_POINTS = 300_000
SPARSE_SPACING_RATIO = 2.3  # of a cloud's spacing to the model's training spacing, above which ground is interpolated
# Points are interpolated along the edges from each ground point to its nearest neighbours.
NEIGHBOUR_COUNT = 6
MAX_EDGE_SPACING_RATIO = 2.2  # of an edge's length to the median spacing
MAX_EDGE_SLOPE = 0.3  # rise per length, with a further 5 cm allowed for rough ground
INTERPOLATION_STEP_M = 0.04
MAX_INTERPOLATION_STEPS = 3  # on each half of an edge
MAX_ADDED_POINT_RATIO = 8  # of interpolated points to input points
PROBE_COUNT = 1000  # points at which the spacing is measured


def is_sparse(points: Array, training_spacing_m: float | None) -> bool:
    """Return whether the ground needs interpolation for a model trained at `training_spacing_m`; False for None."""
    return training_spacing_m is not None and _is_spacing_above(points, SPARSE_SPACING_RATIO * training_spacing_m)


def normalize_ground(points: Array, needs_interpolation: bool, is_merged: bool) -> Array:
    """Return `points` with the ground smoothed and, if `needs_interpolation`, interpolated points appended.

    The input is not modified, and is returned as it is if neither flag is set.
    """
    if is_merged or needs_interpolation:
        points = points.copy()
        ground_indices, pillars = _find_unoccluded_ground(points)
        _smooth_ground(points, ground_indices, pillars)
        if needs_interpolation and len(ground_indices) >= PROBE_COUNT // 10:
            return np.concatenate(
                [points, *_interpolate_ground(points[ground_indices], MAX_ADDED_POINT_RATIO * len(points))]
            )
    return points


def estimate_spacing(points: Array) -> float:
    """Return the median nearest-neighbour distance, measured in strips along y if the cloud is large."""
    if len(points) > 20 * PROBE_COUNT:
        strips = points.compress(np.floor(2 * points[:, 0]).astype(np.int32) & 3 == 0, axis=0)
        points = strips if len(strips) > PROBE_COUNT else points
    xyz = _deduplicate_points(points)[:, :3]
    return float(np.median(find_neighbours(xyz, 1, query_stride=-(-len(xyz) // PROBE_COUNT))[1]))


def _is_spacing_above(points: Array, limit_m: float) -> bool:
    # The distance to the next point in the array is an upper bound, so most scans need no neighbour search.
    stride = -(-len(points) // PROBE_COUNT)
    squared_distances = np.square(points[1::stride, :3] - points[:-1:stride, :3]).sum(axis=1)
    return (
        2 * int(np.sum((squared_distances > 0) & (squared_distances < limit_m**2))) < 1.1 * len(squared_distances)
        and estimate_spacing(points) > limit_m
    )


def _find_unoccluded_ground(points: Array) -> tuple[Array, VoxelGrid]:
    """Return the indices within 0.2 m of the bottom of a pillar that is empty from there to 0.5 m, and the pillars."""
    pillars, heights = pillarize(points[:, :3], PILLAR_SIZE_M), points[:, 2]
    min_heights = np.full(len(pillars), np.inf, np.float32)
    np.minimum.at(min_heights, pillars.inverse_indices, heights)
    relative_heights = heights - min_heights[pillars.inverse_indices]
    is_low = relative_heights < 0.2
    is_occluded = np.bincount(pillars.inverse_indices[~is_low & (relative_heights < 0.5)], minlength=len(pillars)) > 0
    return np.flatnonzero(is_low & ~is_occluded[pillars.inverse_indices]), pillars


def _smooth_ground(points: Array, ground_indices: Array, pillars: VoxelGrid) -> None:
    """Scale the ground's z residuals in place to one scan's roughness. One common factor keeps grass the rougher."""
    ground_indices = ground_indices[(pillars.count_points() > 1)[pillars.inverse_indices[ground_indices]]]
    pillar_indices = pillars.inverse_indices[ground_indices]
    means = compute_group_means(points[ground_indices, 2:3], pillar_indices, len(pillars))[pillar_indices, 0]
    if (
        len(ground_indices)
        and (roughness := np.median(np.abs(points[ground_indices, 2] - means))) > MIN_MERGED_ROUGHNESS_M
    ):
        points[ground_indices, 2] = means + (points[ground_indices, 2] - means) * (SINGLE_SCAN_ROUGHNESS_M / roughness)


def _interpolate_ground(ground: Array, max_count: int) -> list[Array]:
    """Return at most `max_count` points along the edges between neighbouring `ground` points, one array per step."""
    ground = _deduplicate_points(ground)
    median_spacing = float(np.median(find_neighbours(ground[:, :3], 1)[1]))
    neighbours, distances = find_neighbours(ground[:, :3], NEIGHBOUR_COUNT, MAX_EDGE_SPACING_RATIO * median_spacing)
    rises = np.abs(ground[:, 2].take(neighbours) - ground[:, 2:3])
    edge_indices = np.flatnonzero((neighbours >= 0) & (rises < MAX_EDGE_SLOPE * distances + 0.05))
    origins = ground.take(edge_indices // NEIGHBOUR_COUNT, axis=0)
    edges = ground.take(neighbours.take(edge_indices), axis=0) - origins
    max_step_count = min(MAX_INTERPOLATION_STEPS, max_count // max(len(edges), 1))
    step_count = int(np.clip(np.round(median_spacing / INTERPOLATION_STEP_M / 2), 1, max_step_count))
    fractions = np.arange(1, step_count + 1) / (2 * step_count + 1) if step_count > 1 else [0.5]
    return [origins + np.float32(fraction) * edges for fraction in fractions]


def _deduplicate_points(points: Array) -> Array:
    """Merge the points in each 1 mm voxel, and sort them by x. No tie depends on the input order."""
    means = voxelize(points[:, :3], 1e-3).compute_means(points)
    return means.take(np.argsort(means[:, 0], kind="stable"), axis=0)
