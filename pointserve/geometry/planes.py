"""Least-squares planes through each point's nearest neighbours."""

from typing import NamedTuple

import numpy as np
from scipy.spatial import cKDTree

from pointserve.cloud import Array
from pointserve.task import RequestContext

BATCH_SIZE = 30_000  # k-d tree queries between two cancellation checks


class LocalPlanes(NamedTuple):
    neighbours: Array  # (N, neighbour_count) indices, nearest first, the point itself included
    normals: Array  # unit vectors with z >= 0
    deviations: Array  # (N, 3) standard deviations along the principal axes, ascending; the first is the thickness


def fit_local_planes(xyz: Array, neighbour_count: int, context: RequestContext) -> LocalPlanes:
    """Fit a plane to each point's neighbourhood by PCA. `xyz` must have at least `neighbour_count` rows."""
    planes = LocalPlanes(np.empty((len(xyz), neighbour_count), np.int32), np.empty_like(xyz), np.empty_like(xyz))
    with context.time_stage("prepare"):
        tree = build_tree(xyz)
    for batch in split_batches(len(xyz)):
        with context.time_stage("prepare"):
            planes.neighbours[batch] = tree.query(xyz[batch], neighbour_count)[1]
            offsets = xyz.take(planes.neighbours[batch], axis=0).astype(float)
            offsets -= offsets.mean(axis=1, keepdims=True)
            variances, axes = np.linalg.eigh(offsets.transpose(0, 2, 1) @ offsets / neighbour_count)
            planes.normals[batch] = axes[:, :, 0] * np.copysign(1, axes[:, 2:, 0])
            planes.deviations[batch] = np.sqrt(variances.clip(0))
    return planes


def build_tree(points: Array) -> cKDTree:
    """Build a k-d tree with midpoint splits, which is faster than a balanced one and gives the same query results."""
    return cKDTree(points, balanced_tree=False, compact_nodes=False)


def split_batches(row_count: int) -> list[slice]:
    return [slice(start, start + BATCH_SIZE) for start in range(0, row_count, BATCH_SIZE)]
