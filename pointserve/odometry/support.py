"""The evidence for a pose.

The ground and a street's facades fit at any position along the street. So each of six motions is tested separately,
only on the surfaces that face it, and the worst one counts.
"""

from typing import NamedTuple

import numpy as np
from scipy.spatial import cKDTree

from pointserve.cloud import Array
from pointserve.odometry.moment_grid import VARIANCE, transform_point
from pointserve.odometry.scan import LEVER_ARM_VOXELS, PreparedScan
from pointserve.runtime.jit import jit

MAX_INLIER_DISTANCE_VOXELS = 0.25
MAX_SMOOTH_STD_VOXELS = 0.13
MIN_NORMAL_COSINE = 0.75
MIN_FACING_COSINE, MAX_PARALLEL_COSINE = 0.6, 0.2
MAX_ARTEFACT_COUNT = 200


class Support(NamedTuple):
    surface_count: int  # of the scan's voxels that face the motion
    inlier_count: int  # of those, the ones on a parallel surface of the map
    inlier_ratio: float


def measure_support(scan: PreparedScan, surfels: Array, correction: Array) -> Support:
    """`surfels` are the map's, at the scan's keypoints, and `correction` moves the keypoints onto them."""
    size, voxels_per_keypoint = scan.voxel_size, len(scan.centroids) / max(len(scan.keypoints), 1)
    is_inlier, information = _find_inliers(
        scan.keypoints, scan.surfels, surfels, correction, MAX_INLIER_DISTANCE_VOXELS * size
    )
    scales = np.repeat([1 / (LEVER_ARM_VOXELS * size), 1], 3)
    motions = np.ascontiguousarray(np.linalg.eigh(information * scales * scales[:, None])[1].T * scales)
    surface_counts, inlier_counts, surface_weights, inlier_weights = _sum_facing_surfaces(
        scan.keypoints, scan.surfels, is_inlier, motions, MAX_SMOOTH_STD_VOXELS * size
    ).T
    surface_count, inlier_count = surface_counts.min(), inlier_counts.min()
    if inlier_count * voxels_per_keypoint < MAX_ARTEFACT_COUNT:
        is_transverse = _find_transverse_surfaces(scan)
        surface_count = min(surface_count, is_transverse.sum())
        inlier_count = min(inlier_count, is_inlier[is_transverse].sum())
    return Support(
        round(surface_count * voxels_per_keypoint),
        round(inlier_count * voxels_per_keypoint),
        float(np.min(inlier_weights / np.maximum(surface_weights, 1))),
    )


def _find_transverse_surfaces(scan: PreparedScan) -> Array:
    """Return the mask of the keypoints that face the least constrained axis, and are not on a surface along it.

    In a corridor, a scan line on the floor and one on a wall form a false plane, which moves with the sensor.
    """
    axes = np.linalg.eigh(scan.normals.T @ scan.normals)[1]
    cosines, cross_section = np.abs(scan.normals @ axes[:, 0]), scan.keypoints @ axes[:, 1:]
    is_facing: Array = cosines > MIN_FACING_COSINE
    parallel = cKDTree(cross_section[(cosines < MAX_PARALLEL_COSINE) & (scan.surfels[:, VARIANCE] > 0)])
    distances = parallel.query(cross_section[is_facing], [2])[0][:, 0]
    is_facing[is_facing] = distances > 0.4 * scan.voxel_size
    return is_facing


@jit
def _find_inliers(
    xyz: Array, own_surfels: Array, surfels: Array, transform: Array, max_distance: float
) -> tuple[Array, Array]:
    """Return the mask of the points that lie on a parallel surface, and their 6×6 information matrix."""
    is_inlier, information = np.zeros(len(xyz), np.bool_), np.zeros((6, 6))
    for i in range(len(xyz)):
        x, y, z = transform_point(transform, xyz, i)
        nx, ny, nz = surfels[i, 3], surfels[i, 4], surfels[i, 5]
        distance = nx * (surfels[i, 0] - x) + ny * (surfels[i, 1] - y) + nz * (surfels[i, 2] - z)
        cosine = nx * own_surfels[i, 3] + ny * own_surfels[i, 4] + nz * own_surfels[i, 5]
        if abs(distance) < max_distance and abs(cosine) > MIN_NORMAL_COSINE:
            is_inlier[i], terms = True, (y * nz - z * ny, z * nx - x * nz, x * ny - y * nx, nx, ny, nz)
            for row in range(6):
                for column in range(6):
                    information[row, column] += terms[row] * terms[column]
    return is_inlier, information


@jit
def _sum_facing_surfaces(xyz: Array, surfels: Array, is_inlier: Array, motions: Array, smooth_std: float) -> Array:
    """Sum over the points that each twist of `motions` moves off their surface.

    The columns are their count and their inlier count, then both weighted, so that foliage counts for less.
    """
    sums = np.zeros((len(motions), 4))
    for k in range(len(motions)):
        wx, wy, wz, vx, vy, vz = motions[k]
        for i in range(len(xyz)):
            x, y, z = xyz[i, 0], xyz[i, 1], xyz[i, 2]
            dx, dy, dz = wy * z - wz * y + vx, wz * x - wx * z + vy, wx * y - wy * x + vz
            normal_motion = surfels[i, 3] * dx + surfels[i, 4] * dy + surfels[i, 5] * dz
            if normal_motion**2 > MIN_FACING_COSINE**2 * (dx * dx + dy * dy + dz * dz):
                weight = 1 / (1 + surfels[i, VARIANCE] / smooth_std**2)
                sums[k, 0] += 1
                sums[k, 1] += is_inlier[i]
                sums[k, 2] += weight
                sums[k, 3] += weight * is_inlier[i]
    return sums
