"""Finding initial poses when the prediction is too far off to refine: at start-up, or after a gap."""

from collections.abc import Iterator

import numpy as np
import small_gicp
from scipy import fft, ndimage

from pointserve.cloud import Array
from pointserve.geometry.transforms import make_rigid_transform, make_yaw_rotation, transform_points
from pointserve.geometry.voxel_grid import voxel_downsample
from pointserve.odometry.scan import PreparedScan

GRID_SIZE = 192
# Lengths are in voxels.
CELL_SIZE, GICP_VOXEL_SIZE, GICP_MAX_DISTANCE = 1.5, 2.0, 3.0
MAX_OFFSET_CELLS = 48
YAW_STEP_RAD = np.radians(2.5)
MAX_PEAK_COUNT = 3
MIN_PEAK_RATIO = 0.6
IMPLAUSIBLE_WEIGHT = 0.6  # of a pose outside the search radius: wrong timestamps may have caused it


def search_poses(
    scan: PreparedScan, target: PreparedScan, prediction: Array, radius_m: float, max_yaw_rad: float
) -> Iterator[Array]:
    """Yield poses of `scan` in the frame of `target`: peaks of their bird's-eye correlation, aligned by GICP."""
    if seeds := _find_correlation_peaks(scan, target, prediction, radius_m, max_yaw_rad):
        (source_cloud, _), (target_cloud, tree) = map(_create_gicp_cloud, (scan, target))
        for seed in seeds:
            result = small_gicp.align(
                target_cloud,
                source_cloud,
                tree,
                seed,
                max_correspondence_distance=GICP_MAX_DISTANCE * scan.voxel_size,
                max_iterations=8,
                translation_epsilon=0.02,
            )
            if np.isfinite(result.T_target_source).all():
                yield np.array(result.T_target_source)


def _create_gicp_cloud(scan: PreparedScan) -> tuple[small_gicp.PointCloud, small_gicp.KdTree]:
    xyz = voxel_downsample(scan.centroids, GICP_VOXEL_SIZE * scan.voxel_size)
    cloud = small_gicp.PointCloud(xyz.astype(np.float64))
    tree = small_gicp.KdTree(cloud)
    small_gicp.estimate_covariances(cloud, tree, 10)
    return cloud, tree


def _find_correlation_peaks(
    scan: PreparedScan, target: PreparedScan, prediction: Array, radius_m: float, max_yaw_rad: float
) -> list[Array]:
    levelling, cell_size = _estimate_levelling(target), CELL_SIZE * scan.voxel_size
    target_xyz = transform_points(_select_upright_points(target, levelling[2, :3]), levelling)
    start = levelling @ prediction
    source_xyz = transform_points(_select_upright_points(scan, start[2, :3]), start[:3, :3])
    if min(len(source_xyz), len(target_xyz)) < 20:
        return []
    step_count = int(np.ceil(max_yaw_rad / YAW_STEP_RAD))
    rotations = [make_yaw_rotation(step * YAW_STEP_RAD) for step in range(-step_count, step_count + 1)]
    target_spectrum = _compute_spectrum(target_xyz - start[:3, 3], cell_size)
    offsets = np.arange(-MAX_OFFSET_CELLS, MAX_OFFSET_CELLS + 1)
    scores = np.empty((len(rotations), len(offsets), len(offsets)), np.float32)
    for index, rotation in enumerate(rotations):
        spectrum = target_spectrum * _compute_spectrum(source_xyz @ rotation.T, cell_size).conj()
        # Partial whitening flattens the ridges that long walls produce.
        scores[index] = fft.irfft2(spectrum / np.sqrt(np.abs(spectrum) + 1))[offsets][:, offsets]
    best_scores = scores.max(axis=0)
    is_peak = best_scores == ndimage.maximum_filter(best_scores, 3)
    distances = np.hypot(offsets[:, None], offsets) * cell_size
    weighted = best_scores * is_peak * np.where(distances <= radius_m + cell_size, 1, IMPLAUSIBLE_WEIGHT)
    seeds = []
    for row, column in zip(
        *np.unravel_index(np.argsort(-weighted, None)[:MAX_PEAK_COUNT], weighted.shape), strict=True
    ):
        if weighted[row, column] >= MIN_PEAK_RATIO * weighted.max():
            position = start[:3, 3] + np.array([offsets[row], offsets[column], 0]) * cell_size
            rotation = rotations[scores[:, row, column].argmax()] @ start[:3, :3]
            seeds.append(levelling.T @ make_rigid_transform(rotation, position))
    return seeds


def _estimate_levelling(scan: PreparedScan) -> Array:
    """Return the 4×4 rotation that takes the dominant normal within 50° of z to z, or else any dominant normal."""
    normals = scan.normals[np.abs(scan.normals[:, 2]) > np.cos(np.radians(50))]
    normals = normals if len(normals) > 0.1 * len(scan.normals) else scan.normals
    axes = np.linalg.eigh(normals.T @ normals)[1].T
    return make_rigid_transform(axes * np.linalg.det(axes))


def _select_upright_points(scan: PreparedScan, up: Array) -> Array:
    return scan.keypoints[(np.abs(scan.normals @ up) < 0.7) & scan.normals.any(axis=1)]


def _compute_spectrum(xyz: Array, cell_size: float) -> Array:
    image = np.zeros((GRID_SIZE, GRID_SIZE), np.float32)
    cells = np.floor(xyz[:, :2] / cell_size).astype(np.intp) % GRID_SIZE
    image[cells[:, 0], cells[:, 1]] = 1
    spectrum: Array = fft.rfft2(image)
    return spectrum
