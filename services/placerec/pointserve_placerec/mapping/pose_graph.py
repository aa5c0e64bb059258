"""Pose-graph optimisation that rejects false loop closures."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import splu
from scipy.spatial.transform import Rotation

from pointserve.cloud import Array

MAX_ITERATIONS = 30
CONVERGENCE_STEP = 1e-5
MAX_CHI_SQUARED = 40.0  # with 6 degrees of freedom; high, since drift is partly systematic
TEST_BATCH_SIZE = 32  # loop closures


class Edge(NamedTuple):
    target: int
    source: int
    pose: Array  # 4×4: the node `source` in the frame of the node `target`
    rotation_std_rad: float
    translation_std_m: float


def optimize_poses(poses: Array, odometry: Sequence[Edge], closures: Sequence[Edge]) -> tuple[Array, list[Edge]]:
    """Return the (N, 4, 4) optimised `poses`, the first unchanged, and the closures that agree with the other edges.

    The edges must connect every node. A false closure bends a long trajectory until its own residual is small, so a
    robust kernel cannot detect it. Each closure is tested by how much the total cost would fall without it instead.
    """
    kept = list(closures)
    while kept:
        optimized, jacobian, residuals = _run_gauss_newton(poses, [*odometry, *kept])
        statistics = _compute_cost_reductions(jacobian, residuals, len(odometry))
        if statistics.max() <= MAX_CHI_SQUARED:
            return optimized, kept
        del kept[statistics.argmax()]
    return poses, kept


def _run_gauss_newton(poses: Array, edges: Sequence[Edge]) -> tuple[Array, sparse.csr_array, Array]:
    poses = poses.copy()
    for _ in range(MAX_ITERATIONS):
        jacobian, residuals = _linearize_edges(poses, edges)
        steps = splu((jacobian.T @ jacobian).tocsc()).solve(-jacobian.T @ residuals).reshape(-1, 6)
        poses[1:, :3, 3:] += poses[1:, :3, :3] @ steps[:, 3:, None]
        poses[1:, :3, :3] = poses[1:, :3, :3] @ Rotation.from_rotvec(steps[:, :3]).as_matrix()
        if np.abs(steps).max() < CONVERGENCE_STEP:
            break
    return poses, *_linearize_edges(poses, edges)


def _linearize_edges(poses: Array, edges: Sequence[Edge]) -> tuple[sparse.csr_array, Array]:
    """Return the whitened Jacobian, over every node but the first, and the whitened residuals."""
    targets, sources, measured, rotation_stds, translation_stds = map(np.array, zip(*edges, strict=True))
    relative = np.linalg.inv(poses[targets]) @ poses[sources]
    rotations, translations = relative[:, :3, :3], relative[:, :3, 3]
    rotation_errors = Rotation.from_matrix(measured[:, :3, :3].transpose(0, 2, 1) @ rotations).as_rotvec()
    residuals = np.hstack([rotation_errors, translations - measured[:, :3, 3]])
    blocks = np.zeros((len(edges), 6, 12))  # the target's rotation and translation, then the source's
    blocks[:, :3, :3], blocks[:, :3, 6:9] = -rotations.transpose(0, 2, 1), np.eye(3)
    blocks[:, 3:, :3] = np.cross(np.eye(3), translations[:, None])
    blocks[:, 3:, 3:6], blocks[:, 3:, 9:] = -np.eye(3), rotations
    weights = 1 / np.repeat(np.column_stack([rotation_stds, translation_stds]), 3, axis=1)
    columns = (6 * np.column_stack([targets, sources])[:, :, None] + np.arange(6)).reshape(-1, 1, 12)
    rows, columns = np.broadcast_arrays(np.arange(6 * len(edges)).reshape(-1, 6, 1), columns)
    entries = (blocks * weights[:, :, None]).ravel(), (rows.ravel(), columns.ravel())
    return sparse.csr_array(entries, shape=(6 * len(edges), 6 * len(poses)))[:, 6:], (residuals * weights).ravel()


def _compute_cost_reductions(jacobian: sparse.csr_array, residuals: Array, first_edge: int) -> Array:
    """Return, for each edge from `first_edge` on, its squared residual normalized by the residual's covariance."""
    factors, statistics = splu((jacobian.T @ jacobian).tocsc()), []
    for start in range(6 * first_edge, len(residuals), 6 * TEST_BATCH_SIZE):
        rows = jacobian[start : start + 6 * TEST_BATCH_SIZE]
        leverages = rows @ factors.solve(rows.T.toarray())
        for row in range(0, len(leverages), 6):
            # An edge that alone connects two parts has a zero residual and covariance.
            covariance = (1 + 1e-9) * np.eye(6) - leverages[row : row + 6, row : row + 6]
            residual = residuals[start + row : start + row + 6]
            statistics.append(residual @ np.linalg.solve(covariance, residual))
    return np.array(statistics)
