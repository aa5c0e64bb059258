"""VOLoc's refinement of a visual cloud: statistical outlier removal, then densification."""

import numpy as np
from scipy.spatial import cKDTree

from pointserve.cloud import Array

OUTLIER_NEIGHBOUR_COUNT = 8
OUTLIER_STD_RATIO = 2.0
EDGE_COUNT, MAX_EDGE_LENGTH_M = 4, 1.0


def clean_and_densify(points: Array) -> Array:
    """Return the distinct finite inliers, followed by the midpoints of the edges to their nearest neighbours."""
    # A k-d tree cannot split equal points, so duplicates would make the query quadratic.
    points = np.unique(points[np.isfinite(points).all(axis=1)], axis=0)
    if len(points) <= OUTLIER_NEIGHBOUR_COUNT:
        return points.astype(np.float32)
    distances, nearest = cKDTree(points).query(points, OUTLIER_NEIGHBOUR_COUNT + 1)
    mean_distances = distances[:, 1:].mean(axis=1)
    is_inlier = mean_distances <= mean_distances.mean() + OUTLIER_STD_RATIO * mean_distances.std()
    neighbours = nearest[:, 1 : EDGE_COUNT + 1]
    rows, columns = np.nonzero(
        is_inlier[:, None] & is_inlier[neighbours] & (distances[:, 1 : EDGE_COUNT + 1] < MAX_EDGE_LENGTH_M)
    )
    ends = neighbours[rows, columns]
    a, b = np.divmod(np.unique(np.minimum(rows, ends) * len(points) + np.maximum(rows, ends)), len(points))
    return np.concatenate([points[is_inlier], (points[a] + points[b]) / 2]).astype(np.float32)
