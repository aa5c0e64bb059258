"""Robust point-to-distribution ICP against a submap's coarse reconstruction."""

import math
from typing import NamedTuple

import numpy as np

from pointserve.cloud import Array
from pointserve.geometry.poses import convert_quaternion_to_matrix
from pointserve.geometry.transforms import make_rigid_transform, transform_points
from pointserve.runtime.jit import jit
from pointserve_placerec.preprocessing.ground import MAX_GROUND_HEIGHT_M, GroundAlignedCloud
from pointserve_placerec.registration.observability import (
    WeakMotion,
    compute_translated_inlier_ratios,
    find_weak_motions,
)
from pointserve_placerec.registration.pillars import GRID_SIZE, PILLAR_SIZE_M, PillarGrid

# The Geman-McClure scale of each iteration, by `estimate_scale`. A visual cloud starts farther off and converges more
# slowly.
ROBUST_KERNEL_SCALES_M = {
    False: (0.4, 0.3, 0.3, 0.2, 0.2, 0.15, 0.1, 0.1),
    True: (0.4, 0.3, 0.3, 0.3, 0.2, 0.2, 0.2, 0.15, 0.15, 0.15),
}
TYPICAL_LEVER_ARM_M = 20.0  # converts a step's rotation to a displacement
MIN_PATCH_STD_M = 0.08  # regularizes each patch's covariance
MAX_SCALE_CORRECTION = 0.06  # for a visual query


class _TrackingStage(NamedTuple):
    sample_stride: int
    kernel_scale_m: float
    step_gain: float  # nearest neighbours underestimate a large error, and any gain below 2 still converges
    tolerance_m: float  # a smaller step ends the stage
    max_iteration_count: int


TRACKING_STAGES = (_TrackingStage(3, 0.5, 1.9, 0.06, 12), _TrackingStage(1, 0.1, 1.0, 0.015, 5))


class IcpTarget(NamedTuple):
    grid: PillarGrid
    patch_indices: Array  # of each of `grid.points`
    information: Array  # (patch count, 3, 3)

    @classmethod
    def from_cloud(cls, cloud: GroundAlignedCloud, patch_size: int) -> "IcpTarget":
        """Each `patch_size` consecutive points of `cloud` come from one code."""
        grid = PillarGrid.from_cloud(cloud)
        information = _compute_information_matrices(cloud.xyz.reshape(-1, patch_size, 3))
        return cls(grid, grid.indices // patch_size, information)

    def sharpen_patches(self) -> "IcpTarget":
        """Return a target whose planes resist a motion within them less, so that ICP needs fewer iterations."""
        return self._replace(information=self.information @ self.information)


class PoseFit(NamedTuple):
    pose: Array  # 4×4 and rigid, from the query to the submap, both ground-aligned
    scale: float  # applied to the query before `pose`
    hessian: Array  # of a rotation about the query's origin, a translation and, if it was estimated, the scale
    inlier_ratio: float  # of the query's non-ground points
    non_ground_count: int
    weak_motions: list[WeakMotion]


class RegistrationResult(NamedTuple):
    fit: PoseFit
    observability: float  # the smallest drop in the inlier ratio under a horizontal translation of PERTURBATION_M
    # The inlier ratio minus 0.6 of its mean under those translations, which estimates chance.
    excess_inlier_ratio: float

    @property
    def pose(self) -> Array:
        return self.fit.pose

    @property
    def inlier_ratio(self) -> float:
        return self.fit.inlier_ratio

    @property
    def non_ground_count(self) -> int:
        return self.fit.non_ground_count


def run_icp(
    samples: Array, cloud: GroundAlignedCloud, patch_size: int, pose: Array, estimate_scale: bool
) -> RegistrationResult:
    """Refine a `pose` of x, y and yaw in six degrees of freedom, and the scale too if `estimate_scale`.

    `samples` are rows of x, y, z and height. Each `patch_size` consecutive points of `cloud` come from one code.
    """
    target = IcpTarget.from_cloud(cloud, patch_size)
    ground_z = target.grid.points[:, 2] - cloud.heights.take(target.grid.indices)
    solver = _IcpSolver(samples, target, _align_ground_planes(samples, pose, target.grid.starts, ground_z))
    for kernel_scale in ROBUST_KERNEL_SCALES_M[estimate_scale]:
        solver.run_iteration(kernel_scale, estimate_scale)
    fit, non_ground = solver.measure_fit()
    perturbed_ratios = compute_translated_inlier_ratios(non_ground, target.grid)
    excess_inlier_ratio = max(float(fit.inlier_ratio - 0.6 * np.mean(perturbed_ratios)), 0)
    return RegistrationResult(fit, fit.inlier_ratio - max(perturbed_ratios), excess_inlier_ratio)


def refine_predicted_pose(samples: Array, target: IcpTarget, pose: Array) -> tuple[PoseFit, bool]:
    """Refine a `pose` that is within about PILLAR_SIZE_M of the solution. Also return whether it converged."""
    solver, has_converged = _IcpSolver(samples, target, pose), False
    for stage in TRACKING_STAGES:
        has_converged = any(
            solver.run_iteration(stage.kernel_scale_m, False, stage.sample_stride, stage.step_gain) < stage.tolerance_m
            for _ in range(stage.max_iteration_count)
        )
    return solver.measure_fit()[0], has_converged


class _IcpSolver:
    def __init__(self, samples: Array, target: IcpTarget, pose: Array) -> None:
        self._source, self._is_non_ground = np.ascontiguousarray(samples[:, :3]), samples[:, 3] > MAX_GROUND_HEIGHT_M
        self._target, self._pose, self._scale, self._hessian = target, pose.copy(), 1.0, np.eye(6)

    def run_iteration(
        self, kernel_scale: float, estimate_scale: bool = False, stride: int = 1, step_gain: float = 1.0
    ) -> float:
        """Take one Gauss-Newton step, and return its size in metres."""
        (grid, patch_indices, information), pose = self._target, self._pose
        xyz, parameter_count = self._transform_points(self._source[::stride]), 7 if estimate_scale else 6
        nearest = grid.find_correspondences(xyz)
        system = _build_normal_equations(
            xyz, nearest, grid.points, patch_indices, information, pose[:3, 3].copy(), kernel_scale
        )
        self._hessian, step = system[:parameter_count, :parameter_count] + 0.1 * np.eye(parameter_count), np.zeros(7)
        step[:parameter_count] = step_gain * np.linalg.solve(self._hessian, system[:parameter_count, 7])
        pose[:3, :3] = convert_quaternion_to_matrix(step[0], step[1], step[2], 2) @ pose[:3, :3]
        pose[:3, 3] += step[3:6]
        self._scale = min(max(self._scale * (1 + step[6]), 1 - MAX_SCALE_CORRECTION), 1 + MAX_SCALE_CORRECTION)
        return math.hypot(*(TYPICAL_LEVER_ARM_M * step[:3]), *step[3:6])

    def measure_fit(self) -> tuple[PoseFit, Array]:
        """Return the fit at the current pose, and the query's non-ground points in the target's frame."""
        grid, non_ground = self._target.grid, self._transform_points(self._source[self._is_non_ground])
        inlier_ratio = grid.compute_inlier_ratio(non_ground)
        weak_motions = find_weak_motions(non_ground, grid, self._pose[:3, 3], self._hessian, inlier_ratio)
        return PoseFit(self._pose, self._scale, self._hessian, inlier_ratio, len(non_ground), weak_motions), non_ground

    def _transform_points(self, xyz: Array) -> Array:
        return transform_points(xyz, self._pose * [self._scale, self._scale, self._scale, 1])


def _align_ground_planes(samples: Array, pose: Array, starts: Array, ground_z: Array) -> Array:
    """Return `pose` with its z, roll and pitch corrected so that the query's ground meets the submap's."""
    xyz = transform_points(samples[:, :3], pose)
    cells: Array = (xyz[:, :2] / PILLAR_SIZE_M + GRID_SIZE / 2).clip(0, GRID_SIZE - 1).astype(np.intp) @ [GRID_SIZE, 1]
    has_target = starts[cells + 1] > starts[cells]
    if has_target.sum() < 10:
        return pose.copy()
    jacobian = np.column_stack([xyz[has_target, :2], np.ones(has_target.sum())])
    residuals = ground_z[starts[cells[has_target]]] - (xyz[:, 2] - samples[:, 3])[has_target]
    plane = np.array([0, 0, np.median(residuals)])
    for kernel_scale in (1, 0.6, 0.4, 0.25, 0.15):
        weighted = jacobian.T / (1 + ((residuals - jacobian @ plane) / kernel_scale) ** 2) ** 2
        plane = np.linalg.solve(weighted @ jacobian + np.diag([100, 100, 1e-6]), weighted @ residuals)
    aligned_pose: Array = (
        make_rigid_transform(convert_quaternion_to_matrix(plane[1], -plane[0], 0, 2), plane * [0, 0, 1]) @ pose
    )
    return aligned_pose


@jit
def _compute_information_matrices(patches: Array) -> Array:
    """Return each patch's normalized inverse covariance, (N, 3, 3): 1 along a plane's normal, and small within it."""
    out, covariance, mean = np.empty((len(patches), 3, 3), np.float32), np.empty((3, 3)), np.empty(3)
    for i in range(len(patches)):
        for a in range(3):
            mean[a] = 0
            for j in range(patches.shape[1]):
                mean[a] += patches[i, j, a] / patches.shape[1]
            for b in range(a + 1):
                total = 0.0
                for j in range(patches.shape[1]):
                    total += (patches[i, j, a] - mean[a]) * (patches[i, j, b] - mean[b])
                covariance[a, b] = covariance[b, a] = total / (patches.shape[1] * MIN_PATCH_STD_M**2) + (a == b)
        for a in range(3):
            for b in range(3):
                c, d, e, f = (a + 1) % 3, (a + 2) % 3, (b + 1) % 3, (b + 2) % 3
                out[i, a, b] = covariance[c, e] * covariance[d, f] - covariance[c, f] * covariance[d, e]
        inverse_determinant = 1 / (
            covariance[0, 0] * out[i, 0, 0] + covariance[0, 1] * out[i, 0, 1] + covariance[0, 2] * out[i, 0, 2]
        )
        for a in range(3):
            for b in range(3):
                out[i, a, b] *= inverse_determinant
    return out


@jit
def _build_normal_equations(
    xyz: Array,
    nearest: Array,
    points: Array,
    patch_indices: Array,
    information: Array,
    centre: Array,
    kernel_scale: float,
) -> Array:
    """Return the 7×7 system for rotation about `centre`, translation and scale. Column 7 is the right-hand side."""
    system, jacobian, weighted_jacobian = np.zeros((8, 8)), np.zeros((3, 8)), np.zeros((3, 8))
    jacobian[0, 3] = jacobian[1, 4] = jacobian[2, 5] = 1
    for i, j in enumerate(nearest):
        if j >= 0:
            for a in range(3):
                lever_arm = jacobian[a, 6] = xyz[i, a] - centre[a]
                jacobian[(a + 1) % 3, (a + 2) % 3], jacobian[(a + 2) % 3, (a + 1) % 3] = lever_arm, -lever_arm
                jacobian[a, 7] = points[j, a] - xyz[i, a]
            k, error = information[patch_indices[j]], 0.0
            for a in range(3):
                for b in range(8):
                    weighted_jacobian[a, b] = (
                        k[a, 0] * jacobian[0, b] + k[a, 1] * jacobian[1, b] + k[a, 2] * jacobian[2, b]
                    )
                error += weighted_jacobian[a, 7] * jacobian[a, 7]
            weight = 1 / (1 + error / kernel_scale**2) ** 2
            for a in range(7):
                u, v, w = weight * jacobian[0, a], weight * jacobian[1, a], weight * jacobian[2, a]
                for b in range(8):
                    system[a, b] += (
                        u * weighted_jacobian[0, b] + v * weighted_jacobian[1, b] + w * weighted_jacobian[2, b]
                    )
    return system
