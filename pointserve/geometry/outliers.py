"""Detecting floaters: the outliers in empty space that Gaussian splats, photogrammetry and mixed pixels produce.

Points are counted on a grid. Cells with many points around them are dense, and adjacent dense cells form components. A
point outside every large component is a floater, unless it lies on a sparsely sampled plane or in a detached object.
"""

from typing import NamedTuple

import numpy as np

from pointserve.cloud import Array
from pointserve.geometry.planes import fit_local_planes
from pointserve.geometry.sampling import find_nearest_neighbours
from pointserve.geometry.union_find import join_sets
from pointserve.geometry.voxel_grid import X_KEY_STRIDE, Y_KEY_STRIDE, compute_group_means, voxelize
from pointserve.runtime.jit import jit
from pointserve.task import RequestContext

MIN_POINT_COUNT = 256  # fewer points give no usable density
QUERY_COUNT = 128  # points at which the spacing is measured
MIN_DENSE_COUNT = 4  # points in a dense cell and its 26 neighbours
DENSE_FRACTION = 1 / 8  # of the median neighbourhood count, which a dense cell must also reach
LARGE_FRACTION = 0.1  # of the largest component's cell count
MIN_OBJECT_CELL_COUNT = 12  # of a detached object
BLOCK_SIZE_CELLS = 3  # a dense cell is valid if its block touches a block of a large component
PLANE_NEIGHBOUR_COUNT = 12
MAX_PLANE_THICKNESS = 0.12  # relative to the deviation along the plane's second axis
MAX_LINE_THICKNESS = 0.02  # relative to the deviation along a scan line
MAX_SURFACE_THICKNESS, MIN_SURFACE_FRACTION = 0.3, 0.2  # a detached object needs this fraction of thin points
MAX_FLOATER_FRACTION = 0.4  # above it the cloud is volumetric, and no point is treated as a floater


class Inliers(NamedTuple):
    """Boolean masks over the points."""

    is_valid: Array  # not a floater
    is_structure: Array  # the valid points that lie on a large component or a plane, for estimating the frame


def estimate_spacing(sample: Array) -> float:
    """Return the median distance to the 8th distinct neighbour. `sample` is in `sample_indices_by_hash` order."""
    distinct = sample[np.append(True, (sample[1:] != sample[:-1]).any(axis=1))]
    if len(distinct) <= 8:
        return 0.0
    distinct = distinct - distinct[0]
    squared_distances = np.sort(find_nearest_neighbours(distinct[:QUERY_COUNT], distinct, 9)[1][:, -1])
    return float(np.sqrt(squared_distances[len(squared_distances) // 2]))


def find_inliers(xyz: Array, cell_size: float, context: RequestContext, hop_count: int = 2) -> Inliers:
    """Mask the inliers of the finite float32 `xyz`. `cell_size` should be at least their `estimate_spacing`.

    Points within `hop_count` neighbour links of a sparse plane are valid too, as a terrestrial scan's far field needs.
    """
    all_points = np.ones(len(xyz), bool)
    if len(xyz) < MIN_POINT_COUNT or not 0 < cell_size < np.inf:
        return Inliers(all_points, all_points)
    with context.time_stage("prepare"):
        cells = voxelize(xyz, cell_size)
    with context.time_stage("prepare"):
        counts = cells.count_points()
        neighbourhood_counts = _sum_neighbourhoods(cells.keys, counts)
        has_min_count = neighbourhood_counts >= MIN_DENSE_COUNT
        if not has_min_count.any():
            return Inliers(all_points, all_points)
        is_dense = has_min_count & (
            neighbourhood_counts >= DENSE_FRACTION * np.median(neighbourhood_counts[has_min_count])
        )
    with context.time_stage("prepare"):
        roots = _label_components(cells.keys, is_dense)
        component_sizes = np.bincount(roots).take(roots)
        is_large = is_dense & (component_sizes >= LARGE_FRACTION * component_sizes.max())
        is_detached = ~is_large & (component_sizes >= MIN_OBJECT_CELL_COUNT)
        is_sparse = ~is_large & ~is_detached
    is_valid, is_planar = is_large.copy(), np.zeros(len(cells), bool)
    if is_detached.any():
        is_point_detached = is_detached.take(cells.inverse_indices)
        point_roots = roots.take(cells.inverse_indices[is_point_detached])
        is_valid |= np.isin(roots, _find_surface_components(xyz[is_point_detached], point_roots, cell_size, context))
    if is_sparse.sum() >= PLANE_NEIGHBOUR_COUNT:
        with context.time_stage("prepare"):
            # One centroid for each component, because any three clusters of points are coplanar.
            is_point_sparse = is_sparse.take(cells.inverse_indices)
            clusters = (is_sparse & (roots == np.arange(len(cells)))).cumsum()
            clusters = clusters.take(roots) - 1
            centroids = compute_group_means(
                xyz[is_point_sparse], clusters.take(cells.inverse_indices[is_point_sparse]), clusters.max() + 1
            )
        on_plane, near_plane = _find_sparse_planes(centroids, hop_count, context)
        is_planar[is_sparse], is_valid[is_sparse] = on_plane[clusters[is_sparse]], near_plane[clusters[is_sparse]]
    if (is_dense & ~is_valid).any():  # occlusion detaches small parts of real objects
        with context.time_stage("prepare"):
            blocks = voxelize(cells.compute_means(xyz), BLOCK_SIZE_CELLS * cell_size)
            large_counts = np.bincount(blocks.inverse_indices[is_large], minlength=len(blocks))
            is_valid |= is_dense & (_sum_neighbourhoods(blocks.keys, large_counts) > 0).take(blocks.inverse_indices)
    if counts[~is_valid].sum() > MAX_FLOATER_FRACTION * len(xyz):
        return Inliers(all_points, all_points)
    with context.time_stage("prepare"):
        # A floater that touches a densely sampled surface is in its component, but is alone in its cell.
        is_structure = is_planar | is_large & (counts >= DENSE_FRACTION * np.median(counts[is_large]))
        return Inliers(is_valid.take(cells.inverse_indices), is_structure.take(cells.inverse_indices))


def _find_surface_components(xyz: Array, components: Array, cell_size: float, context: RequestContext) -> Array:
    """Return the ids in `components` whose points form surfaces. A cluster of floaters fills a volume instead."""
    with context.time_stage("prepare"):
        cells = voxelize(xyz, cell_size / 4)
        centroids, components = cells.compute_means(xyz), components.take(cells.get_last_point_indices())
    thickness, width, length = fit_local_planes(centroids, PLANE_NEIGHBOUR_COUNT, context).deviations.T
    is_thin = thickness < np.maximum(MAX_SURFACE_THICKNESS * width, MAX_PLANE_THICKNESS * length)
    return np.flatnonzero(np.bincount(components, is_thin) > MIN_SURFACE_FRACTION * np.bincount(components))


def _find_sparse_planes(xyz: Array, hop_count: int, context: RequestContext) -> tuple[Array, Array]:
    """Mask the points that are in three planar or linear neighbourhoods, and those within `hop_count` links of them."""
    if len(xyz) < PLANE_NEIGHBOUR_COUNT:
        return np.zeros(len(xyz), bool), np.zeros(len(xyz), bool)
    planes = fit_local_planes(xyz, PLANE_NEIGHBOUR_COUNT, context)
    thickness, width, length = planes.deviations.T
    is_planar = thickness < np.maximum(MAX_PLANE_THICKNESS * width, MAX_LINE_THICKNESS * length)
    on_plane = near_plane = np.bincount(planes.neighbours[is_planar].ravel(), minlength=len(xyz)) >= 3
    for _ in range(hop_count):
        near_plane = near_plane.take(planes.neighbours).any(axis=1) | near_plane
    return on_plane, near_plane


@jit
def _sum_neighbourhoods(keys: Array, counts: Array) -> Array:
    """Return, for each cell of the sorted `keys`, the sum of `counts` over it and its 26 neighbours."""
    sums = np.zeros(len(keys), np.int64)
    for dx in range(-1, 2):
        for dy in range(-1, 2):
            start = end = total = 0
            for cell in range(len(keys)):
                centre_key = keys[cell] + dx * X_KEY_STRIDE + dy * Y_KEY_STRIDE
                while end < len(keys) and keys[end] <= centre_key + 1:
                    total, end = total + counts[end], end + 1
                while start < end and keys[start] < centre_key - 1:
                    total, start = total - counts[start], start + 1
                sums[cell] += total
    return sums


@jit
def _label_components(keys: Array, is_dense: Array) -> Array:
    """Return each cell's union-find root under 26-connectivity. A cell that is not dense is its own root."""
    roots = np.arange(len(keys))
    for key_offset in (0, Y_KEY_STRIDE, X_KEY_STRIDE - Y_KEY_STRIDE, X_KEY_STRIDE, X_KEY_STRIDE + Y_KEY_STRIDE):
        start = 0
        for cell in range(len(keys)):
            while start < len(keys) and keys[start] < keys[cell] + key_offset - 1:
                start += 1
            for other in range(start, min(start + 3, len(keys))):
                if is_dense[cell] and is_dense[other] and keys[other] <= keys[cell] + key_offset + 1:
                    join_sets(roots, cell, other)
    for cell in range(len(keys)):
        roots[cell] = roots[roots[cell]]
    return roots
