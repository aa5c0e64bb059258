"""Robust point-to-plane registration from a close initial pose."""

from typing import NamedTuple

import numpy as np

from pointserve.cloud import Array
from pointserve.odometry.moment_grid import VARIANCE, transform_point
from pointserve.odometry.motion import convert_twist_to_transform
from pointserve.odometry.scan import LEVER_ARM_VOXELS, PreparedScan
from pointserve.odometry.support import Support, measure_support
from pointserve.odometry.surfel_map import SurfelMap
from pointserve.runtime.jit import jit

# Lengths are in voxels.
NOISE_STD = 0.05
COARSE_KERNEL_SCALES, FINE_KERNEL_SCALES = (1.0, 0.5, 0.3), (0.25, 0.15, 0.15)
CONVERGENCE_DISTANCE = 0.25
MAX_COARSE_ITERATIONS = 8
COARSE_STRIDE = 4


class Registration(NamedTuple):
    pose: Array
    support: Support


def refine_pose(scan: PreparedScan, surfel_map: SurfelMap, pose: Array) -> Registration:
    size, subset = scan.voxel_size, scan.keypoints[::COARSE_STRIDE].copy()
    for _ in range(MAX_COARSE_ITERATIONS):
        correction = _minimize_distances(subset, surfel_map.find_surfels(subset, pose), COARSE_KERNEL_SCALES, size)
        pose = pose @ correction
        if measure_displacement(correction, size) < CONVERGENCE_DISTANCE * size:
            break
    surfels = surfel_map.find_surfels(scan.keypoints, pose)
    correction = _minimize_distances(scan.keypoints, surfels, FINE_KERNEL_SCALES, size)
    return Registration(pose @ correction, measure_support(scan, surfels, correction))


def measure_displacement(transform: Array, voxel_size: float) -> float:
    """Return about how many metres `transform` moves a typical point of a scan."""
    angle = np.sqrt(max(3 - transform[0, 0] - transform[1, 1] - transform[2, 2], 0))
    return float(np.linalg.norm(transform[:3, 3]) + angle * LEVER_ARM_VOXELS * voxel_size)


def _minimize_distances(xyz: Array, surfels: Array, kernel_scales: tuple[float, ...], voxel_size: float) -> Array:
    """Return the transform of `xyz` onto `surfels`, by one Gauss-Newton step for each kernel scale."""
    transform, damping = np.eye(4), np.diag([LEVER_ARM_VOXELS**2] * 3 + [voxel_size**-2] * 3)
    for kernel_scale in kernel_scales:
        system = _build_normal_equations(xyz, surfels, transform, NOISE_STD * voxel_size, kernel_scale * voxel_size)
        transform = convert_twist_to_transform(np.linalg.solve(system[:, :6] + damping, system[:, 6])) @ transform
    return transform


@jit
def _build_normal_equations(
    xyz: Array, surfels: Array, transform: Array, noise_std: float, kernel_scale: float
) -> Array:
    """Return the 6×6 matrix and, as column 6, the right-hand side, with Geman-McClure weights."""
    system = np.zeros((6, 7))
    for i in range(len(xyz)):
        if surfels[i, VARIANCE] > 0:
            x, y, z = transform_point(transform, xyz, i)
            nx, ny, nz, variance = surfels[i, 3], surfels[i, 4], surfels[i, 5], surfels[i, VARIANCE]
            distance = nx * (surfels[i, 0] - x) + ny * (surfels[i, 1] - y) + nz * (surfels[i, 2] - z)
            weight = 1 / ((variance + noise_std**2) * (1 + distance**2 / (kernel_scale**2 + 2 * variance)) ** 2)
            terms = (y * nz - z * ny, z * nx - x * nz, x * ny - y * nx, nx, ny, nz, distance)
            for row in range(6):
                for column in range(7):
                    system[row, column] += weight * terms[row] * terms[column]
    return system
