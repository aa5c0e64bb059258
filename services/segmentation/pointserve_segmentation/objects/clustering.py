"""Size-constrained single-linkage clustering of bird's-eye-view cells.

Like ALPINE (Sautier et al.), it needs only semantic labels and each class's size. Kruskal's algorithm joins the cells
of a class in order of distance, and skips each edge whose cluster would exceed that size in every orientation.
"""

import numpy as np

from pointserve.cloud import Array
from pointserve.geometry.union_find import compute_component_ids, find_root, join_sets
from pointserve.geometry.voxel_grid import Y_KEY_STRIDE
from pointserve.runtime.jit import jit

CELL_SIZE_M = 0.15
ORIENTATION_COUNT = 16  # per quarter turn, at which a cluster's extents are tracked
_YAWS = np.arange(2 * ORIENTATION_COUNT) * np.pi / (2 * ORIENTATION_COUNT)
_COSINES, _SINES = np.cos(_YAWS).astype(np.float32), np.sin(_YAWS).astype(np.float32)


@jit
def cluster_cells(keys: Array, xy: Array, limits: Array, contact_distance_m: float) -> tuple[Array, int]:
    """Return each cell's cluster index, numbered in the order of the cells, and the number of clusters.

    `keys` are the sorted `VoxelGrid.keys` of (group, x, y), and `xy` the cells' centroids. Each row of `limits` has a
    cell's maximum edge length, cluster length and cluster width. Cells within `contact_distance_m` are always joined.
    """
    cell_count = len(keys)
    parents = np.arange(cell_count)
    sources, targets, lengths = _find_edges(keys, xy, limits)
    for edge in range(len(lengths)):
        if lengths[edge] <= contact_distance_m:
            join_sets(parents, sources[edge], targets[edge])
    fragment_ids, fragment_count = compute_component_ids(parents)
    extents = _compute_extents(xy, fragment_ids, fragment_count)
    edges = np.flatnonzero(fragment_ids[sources] != fragment_ids[targets])
    parents = np.arange(fragment_count)
    for edge in edges[np.argsort(lengths[edges], kind="mergesort")]:
        cell = sources[edge]
        first, second = find_root(parents, fragment_ids[cell]), find_root(parents, fragment_ids[targets[edge]])
        if first != second and _is_union_within_size(extents, first, second, limits[cell, 1], limits[cell, 2]):
            root = join_sets(parents, first, second)
            for column in range(extents.shape[1]):
                extents[root, column] = max(extents[first, column], extents[second, column])
    cluster_ids, cluster_count = compute_component_ids(parents)
    return cluster_ids[fragment_ids], cluster_count


@jit
def _find_edges(keys: Array, xy: Array, limits: Array) -> tuple[Array, Array, Array]:
    """Return the source, target and length of each pair of near cells that has no other cell in its rectangle.

    Those pairs include the grid's minimum spanning tree, and number a few per cell.
    """
    cell_count, edge_count = len(keys), 0
    pairs = np.empty((8 * cell_count, 2), np.int32)
    max_offset = int(limits[:, 0].max() / CELL_SIZE_M) + 1 if cell_count else 0
    cursors = np.zeros(max_offset + 1, np.int64)  # by column offset; each only advances, since `keys` are sorted
    for cell in range(cell_count):
        if edge_count + 2 * max_offset + 1 > len(pairs):
            pairs = np.concatenate((pairs, np.empty((len(pairs) + 2 * max_offset + 1, 2), np.int32)))
        reach = int(limits[cell, 0] / CELL_SIZE_M) + 1
        rows_above = rows_below = reach + 1  # to the nearest cell so far, which occludes those beyond it
        if cell and keys[cell] - keys[cell - 1] < rows_below:
            rows_below = keys[cell] - keys[cell - 1]
        if cell + 1 < cell_count and keys[cell + 1] - keys[cell] < rows_above:
            rows_above = keys[cell + 1] - keys[cell]
            pairs[edge_count, 0], pairs[edge_count, 1] = cell, cell + 1
            edge_count += 1
        for offset in range(1, reach + 1):
            key, cursor = keys[cell] + offset * Y_KEY_STRIDE, max(cursors[offset], cell)
            while cursor < cell_count and keys[cursor] < key:
                cursor += 1
            cursors[offset] = cursor
            if key - keys[cursor - 1] < rows_below:
                rows_below = key - keys[cursor - 1]
                pairs[edge_count, 0], pairs[edge_count, 1] = cell, cursor - 1
                edge_count += 1
            if cursor < cell_count and keys[cursor] - key < rows_above:
                rows_above = keys[cursor] - key
                pairs[edge_count, 0], pairs[edge_count, 1] = cell, cursor
                edge_count += 1
                if not rows_above:
                    break
    lengths, kept_count = np.empty(edge_count, np.float32), 0
    for edge in range(edge_count):
        source, target = pairs[edge, 0], pairs[edge, 1]
        lengths[kept_count] = np.sqrt((xy[source, 0] - xy[target, 0]) ** 2 + (xy[source, 1] - xy[target, 1]) ** 2)
        pairs[kept_count, 0], pairs[kept_count, 1] = source, target
        kept_count += lengths[kept_count] <= limits[source, 0]
    return pairs[:kept_count, 0], pairs[:kept_count, 1], lengths[:kept_count]


@jit
def _compute_extents(xy: Array, fragment_ids: Array, fragment_count: int) -> Array:
    """Return each fragment's support function: its largest projection on each of `_YAWS`, then on their opposites."""
    extents = np.full((fragment_count, 2 * len(_YAWS)), -np.inf, np.float32)
    for cell in range(len(xy)):
        x, y, row = xy[cell, 0], xy[cell, 1], extents[fragment_ids[cell]]
        for i in range(len(_YAWS)):
            projection = x * _COSINES[i] + y * _SINES[i]
            row[i], row[len(_YAWS) + i] = max(row[i], projection), max(row[len(_YAWS) + i], -projection)
    return extents


@jit
def _is_union_within_size(extents: Array, first: int, second: int, max_length_m: float, max_width_m: float) -> bool:
    for i in range(ORIENTATION_COUNT):
        along = _measure_union(extents, first, second, i)
        across = _measure_union(extents, first, second, i + ORIENTATION_COUNT)
        if max(along, across) <= max_length_m and min(along, across) <= max_width_m:
            return True
    return False


@jit
def _measure_union(extents: Array, first: int, second: int, yaw_index: int) -> float:
    opposite = yaw_index + len(_YAWS)
    forward = max(extents[first, yaw_index], extents[second, yaw_index])
    return float(forward + max(extents[first, opposite], extents[second, opposite]))
