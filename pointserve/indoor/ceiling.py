"""Geometric ceiling detection, for models that have no ceiling class.

The top surface of each pillar is fitted with local planes, and coplanar neighbours form segments. A high segment is a
ceiling unless it is the top of a furniture item, whose sides descend to the floor around it.
"""

from typing import NamedTuple

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from pointserve.cloud import Array, scatter_to_input_order
from pointserve.geometry.planes import LocalPlanes, build_tree, fit_local_planes, split_batches
from pointserve.geometry.voxel_grid import X_KEY_STRIDE, Y_KEY_STRIDE, compute_group_means, pillarize
from pointserve.task import RequestContext

CEILING = "ceiling"
PILLAR_SIZE_M = 0.15
NEIGHBOUR_COUNT = 10
TOLERANCE_M = 0.07  # from a plane to the points that lie on it
MIN_NORMAL_Z = 0.5  # a slope of 60°
MIN_EAVES_HEIGHT_M = 0.9  # the lowest part of a sloped ceiling
MIN_HEIGHT_M = 1.95  # that a ceiling's highest point must exceed
MIN_FRAGMENT_HEIGHT_M, FRAGMENT_AREA_M2 = 2.2, 2.0  # a segment under that area must reach that height
STAIR_HEIGHT_M, STAIR_AREA_M2 = 1.5, 6.0  # a segment under that area that descends to that height is a staircase
SIDE_DEPTHS_M = 0.4, 0.9  # points this far under a pillar's top belong to a wall, or to the side of furniture
MAX_FIXTURE_DEPTH_M = 0.55  # of beams, steps and lamps
MIN_FIXTURE_CEILING_AREA_M2 = 4.0
FIXTURE_CLEARANCE_M = 0.45  # horizontally, from anything that continues further down


class _Pillars(NamedTuple):
    keys: Array
    tops: Array  # the centroid of each pillar's top surface
    has_side: Array


def get_output_classes(model_classes: list[str]) -> list[str]:
    """Return `model_classes`, with `ceiling` appended if it is missing."""
    return model_classes if CEILING in map(str.casefold, model_classes) else [*model_classes, CEILING]


def insert_ceiling(arrays: dict[str, Array], is_ceiling: Array, label: int) -> dict[str, Array]:
    """Expand the non-ceiling points' result `arrays` to all points. The ceiling has confidence 1 and no instance."""
    if not is_ceiling.any():
        return arrays
    expanded = {name: scatter_to_input_order(values, ~is_ceiling) for name, values in arrays.items()}
    for name, value in (("labels", label), ("confidence", 1)):
        if name in expanded:
            expanded[name][is_ceiling] = value
    return expanded


def find_unmodelled_ceiling(xyz: Array, model_classes: list[str], context: RequestContext) -> Array:
    """Return the mask of `find_ceiling`, or all False if `model_classes` has a ceiling class."""
    return (
        np.zeros(len(xyz), bool) if get_output_classes(model_classes) == model_classes else find_ceiling(xyz, context)
    )


def find_ceiling(xyz: Array, context: RequestContext) -> Array:
    """Mask the ceiling's points. `xyz` are voxel-downsampled float32 metres, with the floor at z = 0."""
    is_ceiling = np.zeros(len(xyz), bool)
    with context.time_stage("prepare"):
        if xyz[:, 2].max() < MIN_HEIGHT_M:
            return is_ceiling
        grid = _measure_pillars(xyz)
        high_pillars = np.flatnonzero(grid.tops[:, 2] > MIN_EAVES_HEIGHT_M)
    if len(high_pillars) < NEIGHBOUR_COUNT:
        return is_ceiling
    planes = fit_local_planes(grid.tops[high_pillars], NEIGHBOUR_COUNT, context)
    with context.time_stage("prepare"):
        segments = _label_segments(grid.tops[high_pillars], planes)
    with context.time_stage("prepare"):
        is_accepted = _classify_segments(grid, high_pillars, segments).take(segments)
        is_accepted &= ~grid.has_side[high_pillars]  # the rim of a wall can be coplanar with a ceiling
    if is_accepted.any():
        point_indices = np.flatnonzero(xyz[:, 2] > MIN_EAVES_HEIGHT_M / 2)
        accepted_planes = LocalPlanes(*(values[is_accepted] for values in planes))
        is_ceiling[point_indices] = _match_points(
            xyz[point_indices], grid.tops[high_pillars[is_accepted]], accepted_planes, context
        )
    return is_ceiling


def _measure_pillars(xyz: Array) -> _Pillars:
    pillars = pillarize(xyz, PILLAR_SIZE_M)
    heights, has_side = np.full(len(pillars), -np.inf, np.float32), np.zeros(len(pillars), bool)
    np.maximum.at(heights, pillars.inverse_indices, xyz[:, 2])
    depths = heights.take(pillars.inverse_indices) - xyz[:, 2]
    has_side[pillars.inverse_indices[(depths > SIDE_DEPTHS_M[0]) & (depths < SIDE_DEPTHS_M[1])]] = True
    is_top = depths < TOLERANCE_M
    return _Pillars(
        pillars.keys, compute_group_means(xyz[is_top], pillars.inverse_indices[is_top], len(pillars)), has_side
    )


def _label_segments(tops: Array, planes: LocalPlanes) -> Array:
    """Label the connected components of coplanar neighbours. A top with no near-horizontal plane is a singleton."""
    thickness, width, _ = planes.deviations.T
    is_surface = (planes.normals[:, 2] > MIN_NORMAL_Z) & (thickness < TOLERANCE_M / 2) & (width > PILLAR_SIZE_M / 3)
    first, second = np.repeat(np.flatnonzero(is_surface), NEIGHBOUR_COUNT), planes.neighbours[is_surface].ravel()
    distances = np.abs(np.einsum("ij,ij->i", tops[second] - tops[first], planes.normals[first]))
    is_edge = is_surface[second] & (distances < TOLERANCE_M)
    graph = coo_array((np.ones(is_edge.sum(), bool), (first[is_edge], second[is_edge])), (len(tops), len(tops)))
    return np.asarray(connected_components(graph, directed=False)[1])


def _classify_segments(grid: _Pillars, high_pillars: Array, segments: Array) -> Array:
    """Mask the segments that are ceilings."""
    keys, heights = grid.keys[high_pillars], grid.tops[high_pillars, 2]
    is_near_side, is_near_drop = grid.has_side[high_pillars], np.zeros(len(keys), bool)
    for key_stride in (X_KEY_STRIDE, -X_KEY_STRIDE, Y_KEY_STRIDE, -Y_KEY_STRIDE):
        for distance in (1, 2):
            neighbour_indices = np.searchsorted(grid.keys, keys + distance * key_stride).clip(max=len(grid.keys) - 1)
            exists = grid.keys[neighbour_indices] == keys + distance * key_stride
            is_near_drop |= exists & (grid.tops[neighbour_indices, 2] < heights - SIDE_DEPTHS_M[1])
            is_near_side |= exists & grid.has_side[neighbour_indices] & (distance == 1)
    sizes = np.bincount(segments)
    clear_counts, free_edge_counts, side_edge_counts = (
        np.bincount(segments, mask)
        for mask in (~is_near_side, is_near_drop & ~is_near_side, is_near_drop & is_near_side)
    )
    min_heights, max_heights = np.full(len(sizes), np.inf, np.float32), np.zeros(len(sizes), np.float32)
    np.minimum.at(min_heights, segments, heights)
    np.maximum.at(max_heights, segments, heights)
    areas_m2 = sizes * PILLAR_SIZE_M**2
    is_furniture = (side_edge_counts > np.maximum(6 * free_edge_counts, sizes / 8)) | (clear_counts < sizes / 4)
    is_staircase = (min_heights < STAIR_HEIGHT_M) & (areas_m2 < STAIR_AREA_M2)
    is_low_fragment = (max_heights < MIN_FRAGMENT_HEIGHT_M) & (areas_m2 < FRAGMENT_AREA_M2)
    covers_room = sizes > len(grid.keys) / 2
    is_plausible = covers_room | ~(is_furniture | is_staircase | is_low_fragment)
    return np.asarray(is_plausible & (max_heights > MIN_HEIGHT_M) & (sizes >= NEIGHBOUR_COUNT))


def _match_points(xyz: Array, tops: Array, planes: LocalPlanes, context: RequestContext) -> Array:
    """Mask the points on the nearest of the ceiling's `planes`, which pass through `tops`, and its fixtures."""
    is_ceiling, depths = np.zeros(len(xyz), bool), np.full(len(xyz), np.inf, np.float32)
    with context.time_stage("prepare"):
        tree = build_tree(tops)
    for batch in split_batches(len(xyz)):
        with context.time_stage("prepare"):
            distances, indices = tree.query(xyz[batch], distance_upper_bound=2 * MAX_FIXTURE_DEPTH_M)
            rows = np.flatnonzero(np.isfinite(distances))
            distances, indices, rows = distances[rows], indices[rows], rows + batch.start
            depths[rows] = np.einsum("ij,ij->i", tops[indices] - xyz[rows], planes.normals[indices])
            radii = np.maximum(2.5 * planes.deviations[indices, 1], 2 * PILLAR_SIZE_M)  # wider where a scan is sparse
            is_ceiling[rows] = (np.abs(depths[rows]) < TOLERANCE_M) & (distances < radii)
    if len(tops) * PILLAR_SIZE_M**2 < MIN_FIXTURE_CEILING_AREA_M2:
        return is_ceiling
    rows = np.flatnonzero(~is_ceiling & (depths < MAX_FIXTURE_DEPTH_M) & (xyz[:, 2] > MIN_HEIGHT_M))
    with context.time_stage("prepare"):
        support_tree = build_tree(xyz[(depths >= MAX_FIXTURE_DEPTH_M) & np.isfinite(depths), :2])
        bev_tree = build_tree(tops[:, :2])
    for batch in split_batches(len(rows)):
        with context.time_stage("prepare"):
            xy = xyz[rows[batch], :2]
            is_clear = np.isinf(support_tree.query(xy, distance_upper_bound=FIXTURE_CLEARANCE_M)[0])
            # The ceiling surrounds a fixture, and lies on only one side of the wall over a window.
            distances, indices = bev_tree.query(xy[is_clear], 4 * NEIGHBOUR_COUNT)
            centroid_offsets = np.linalg.norm(tops[indices, :2].mean(axis=1) - xy[is_clear], axis=1)
            is_ceiling[rows[batch][is_clear]] = centroid_offsets < distances.mean(axis=1) / 2
    return is_ceiling
