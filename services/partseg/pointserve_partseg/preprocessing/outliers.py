"""Three outlier filters for an object. Each returns a mask of the inliers."""

import numpy as np

from pointserve.cloud import Array
from pointserve.geometry.outliers import estimate_spacing, find_inliers
from pointserve.geometry.sampling import sample_indices_by_hash
from pointserve.runtime.jit import jit
from pointserve.task import RequestContext

FAR_OUTLIER_RATIO = 8.0  # a point this many typical radii from the centre is not part of the object

SAMPLE_SIZE = 1024
ISOLATION_DISTANCE = 0.3  # for `SAMPLE_SIZE` points, relative to their mean distance from the centre
MAX_GRID_SIDE = 64
MIN_ISOLATED_COUNT = 2

SHELL_COUNT = 128  # bins of the radius histogram
MIN_GAP_RATIO = 1.3  # of a radial gap's outer radius to its inner radius


def find_inliers_by_distance(xyz: Array) -> Array:
    """Reject points whose distance from the median exceeds `FAR_OUTLIER_RATIO` × its 90th percentile."""
    with np.errstate(over="ignore", invalid="ignore"):
        distance = np.abs(xyz - np.median(xyz, axis=0)).max(axis=1)
        is_inlier: Array = ~(distance > (FAR_OUTLIER_RATIO * np.percentile(distance, 90) or np.inf))
    return is_inlier


def find_inliers_by_density(xyz: Array, mean_radius: float) -> Array:
    """Reject isolated points. `xyz` are in the unit ball, on average `mean_radius` from its centre.

    A fast occupancy test comes first, so that a clean object keeps every point.
    """
    relative_spacing = np.sqrt(SAMPLE_SIZE / len(xyz))
    grid_side = int(min(2 / (ISOLATION_DISTANCE * mean_radius * relative_spacing), MAX_GRID_SIDE)) + 1
    if _count_isolated_voxels(xyz, grid_side) < MIN_ISOLATED_COUNT:
        return np.ones(len(xyz), bool)
    spacing = estimate_spacing(xyz[sample_indices_by_hash(xyz, SAMPLE_SIZE)]) * np.clip(relative_spacing, 1 / 8, 1)
    return find_inliers(xyz, spacing, RequestContext(), hop_count=0).is_valid


def find_inliers_by_radial_gap(xyz: Array) -> Array:
    """Reject up to 1% of the unit-ball points `xyz`, if an empty spherical shell separates them from the rest.

    Such points would shrink the object when it is scaled to the unit ball.
    """
    shell_indices = (np.sqrt(np.einsum("ij,ij->i", xyz, xyz)) * SHELL_COUNT).astype(np.uint8)
    counts = np.bincount(shell_indices)
    occupied = np.flatnonzero(counts)
    inner, outer = occupied[:-1], occupied[1:]
    gap_starts = inner[(outer > MIN_GAP_RATIO * (inner + 1)) & (counts.cumsum()[inner] >= 0.99 * len(xyz))]
    return np.asarray(shell_indices <= gap_starts.min(initial=SHELL_COUNT))


@jit
def _count_isolated_voxels(xyz: Array, grid_side: int) -> int:
    """Count the occupied voxels with no occupied neighbour, in a `grid_side`³ grid over the unit ball."""
    side, scale = grid_side + 3, np.float32(grid_side / 2)
    is_occupied = np.zeros((side, side, side), np.uint8)
    for i in range(len(xyz)):
        x, y, z = int((xyz[i, 0] + 1) * scale), int((xyz[i, 1] + 1) * scale), int((xyz[i, 2] + 1) * scale)
        is_occupied[min(x, grid_side) + 1, min(y, grid_side) + 1, min(z, grid_side) + 1] = 1
    count = 0
    for x in range(1, side - 1):
        for y in range(1, side - 1):
            for z in range(1, side - 1):
                if is_occupied[x, y, z] and not is_occupied[x, y, z + 1] and not is_occupied[x, y + 1, z]:
                    count += is_occupied[x - 1 : x + 2, y - 1 : y + 2, z - 1 : z + 2].sum() == 1
    return count
