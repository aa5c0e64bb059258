"""Bundle adjustment. Each track is one inverse depth along its host ray, which makes the Schur complement cheap."""

from dataclasses import replace

import numpy as np
from scipy.spatial.transform import Rotation

from pointserve.cloud import Array
from pointserve.runtime.jit import jit
from pointserve_placerec.visual_odometry.motion import compute_inverse_depth_terms, normalize_vectors
from pointserve_placerec.visual_odometry.tracking import CameraTrajectory, Tracks

TRACKS_PER_KEYFRAME = 200
ZERO_BASELINE_PRIOR_WEIGHT = 10  # equivalent to this many nearby tracks
CAUCHY_SCALES_PX = (4, 2, 1, 1, 0.5, 0.5, 0.5, 0.5)  # by iteration


def triangulate_tracks(tracks: Tracks, trajectory: CameraTrajectory) -> tuple[Array, Array, Array]:
    """Return each track's inverse depth in its host keyframe, and its maximum error and parallax in radians."""
    host_rows, counts = tracks.starts[:-1], np.diff(tracks.starts)
    rays = np.einsum("nij,nj->ni", trajectory.rotations[tracks.keyframe_indices], tracks.rays)
    host_rays, positions = np.repeat(rays[host_rows], counts, axis=0), trajectory.positions[tracks.keyframe_indices]
    rays, baselines = normalize_vectors(rays), positions - np.repeat(positions[host_rows], counts, axis=0)
    numerators, denominators = (
        np.add.reduceat(term, host_rows) for term in compute_inverse_depth_terms(host_rays, rays, baselines)
    )
    inverse_depths = numerators / np.maximum(denominators, 1e-12)
    expected = normalize_vectors(host_rays - np.repeat(inverse_depths, counts)[:, None] * baselines)
    error, parallax = (np.linalg.norm(expected - other, axis=1) for other in (rays, normalize_vectors(host_rays)))
    # KLT drift grows with the square root of the track's age.
    error /= np.sqrt(np.maximum(1, np.arange(len(rays)) - np.repeat(host_rows, counts)))
    return inverse_depths, np.maximum.reduceat(error, host_rows), np.maximum.reduceat(parallax, host_rows)


def run_bundle_adjustment(tracks: Tracks, trajectory: CameraTrajectory, pixel_angle: float) -> CameraTrajectory:
    """Run Gauss-Newton on a sample of `tracks`. The last frame's pose is fixed, and damping fixes the scale gauge."""
    counts = np.diff(tracks.starts)
    keep_probability = TRACKS_PER_KEYFRAME * len(trajectory.keyframes) / max(1, int(np.sum(counts > 2)))
    tracks = tracks.select_tracks((counts > 2) & (np.random.default_rng(0).random(len(counts)) < keep_probability))
    inverse_depths = triangulate_tracks(tracks, trajectory)[0]
    rotations, positions = trajectory.rotations, trajectory.positions
    # Tracks with no baseline have no depth, so only this prior constrains the positions within a pure rotation.
    zero_baselines = np.diff(np.eye(len(positions)), axis=0)[~np.diff(positions, axis=0).any(axis=1)]
    prior = (
        np.kron(zero_baselines.T @ zero_baselines, np.diag([0, 0, 0, 1, 1, 1]))
        * ZERO_BASELINE_PRIOR_WEIGHT
        * np.percentile(np.abs([0, *inverse_depths]), 90) ** 2
    )
    for cauchy_scale in CAUCHY_SCALES_PX:
        system, right_hand_side, couplings, depth_terms = _build_reduced_system(
            *tracks, rotations, positions, inverse_depths, cauchy_scale * pixel_angle
        )
        system, right_hand_side = system + prior, right_hand_side - prior @ np.tile(positions, 2).ravel()
        system[np.diag_indices_from(system)] += 1e-6 * system.diagonal() + 1e-9
        update = np.append(np.zeros(6), np.linalg.solve(system[6:, 6:], right_hand_side[6:])).reshape(-1, 6)
        rotations, positions = Rotation.from_rotvec(update[:, :3]).as_matrix() @ rotations, positions + update[:, 3:]
        coupled_update = np.add.reduceat(
            np.einsum("ij,ij->i", couplings, update[tracks.keyframe_indices]), tracks.starts[:-1]
        )
        inverse_depths = inverse_depths + (depth_terms[:, 1] - coupled_update) / depth_terms[:, 0]
    return replace(trajectory, rotations=rotations, positions=positions)


@jit
def _build_reduced_system(
    starts: Array,
    keyframe_indices: Array,
    rays: Array,
    rotations: Array,
    positions: Array,
    inverse_depths: Array,
    cauchy_scale: float,
) -> tuple[Array, Array, Array, Array]:
    """Return the reduced camera system, its right-hand side, and the terms that back-substitute the depths."""
    system, right_hand_side = np.zeros((6 * len(rotations), 6 * len(rotations))), np.zeros(6 * len(rotations))
    couplings, depth_terms = np.zeros((len(keyframe_indices), 6)), np.zeros((len(inverse_depths), 2))
    ray, direction, camera_point, gradient = np.empty(3), np.empty(3), np.empty(3), np.empty(3)
    pose_jacobians = np.empty((2, 6))  # the residual's Jacobian for the host's pose, then for the observer's
    for track in range(len(inverse_depths)):
        start, end, inverse_depth = starts[track], starts[track + 1], inverse_depths[track]
        host, depth_hessian, depth_gradient = keyframe_indices[start], 1e-9, 0.0
        for i in range(3):
            ray[i] = (
                rotations[host, i, 0] * rays[start, 0] + rotations[host, i, 1] * rays[start, 1] + rotations[host, i, 2]
            )
        for row in range(start + 1, end):
            keyframe = keyframe_indices[row]
            for i in range(3):
                direction[i] = ray[i] + inverse_depth * (positions[host, i] - positions[keyframe, i])
            for i in range(3):
                camera_point[i] = rotations[keyframe, 0, i] * direction[0] + rotations[keyframe, 1, i] * direction[1]
                camera_point[i] += rotations[keyframe, 2, i] * direction[2]
            if camera_point[2] < 0.05:
                continue
            residuals = (
                rays[row, 0] - camera_point[0] / camera_point[2],
                rays[row, 1] - camera_point[1] / camera_point[2],
            )
            # KLT drifts like a random walk, so later observations get less weight.
            weight = 1 / ((row - start) + (residuals[0] ** 2 + residuals[1] ** 2) / cauchy_scale**2)
            for axis in range(2):
                depth_jacobian = 0.0
                for i in range(3):
                    gradient[i] = (
                        rotations[keyframe, i, axis] - camera_point[axis] / camera_point[2] * rotations[keyframe, i, 2]
                    ) / camera_point[2]
                    depth_jacobian += gradient[i] * (positions[host, i] - positions[keyframe, i])
                for i in range(3):
                    j, k = (i + 1) % 3, (i + 2) % 3
                    pose_jacobians[0, i] = ray[j] * gradient[k] - ray[k] * gradient[j]
                    pose_jacobians[1, i] = direction[k] * gradient[j] - direction[j] * gradient[k]
                    pose_jacobians[0, 3 + i] = inverse_depth * gradient[i]
                    pose_jacobians[1, 3 + i] = -inverse_depth * gradient[i]
                depth_hessian += weight * depth_jacobian**2
                depth_gradient += weight * depth_jacobian * residuals[axis]
                for is_observer in range(2):
                    offset, observation = (6 * keyframe, row) if is_observer else (6 * host, start)
                    for i in range(6):
                        weighted = weight * pose_jacobians[is_observer, i]
                        right_hand_side[offset + i] += weighted * residuals[axis]
                        couplings[observation, i] += weighted * depth_jacobian
                        for j in range(6):
                            system[offset + i, 6 * host + j] += weighted * pose_jacobians[0, j]
                            system[offset + i, 6 * keyframe + j] += weighted * pose_jacobians[1, j]
        depth_terms[track, 0], depth_terms[track, 1] = depth_hessian, depth_gradient
        track_couplings = couplings[start:end].ravel()
        for i in range(len(track_couplings)):
            factor, system_row = track_couplings[i] / depth_hessian, system[6 * host + i, 6 * host :]
            right_hand_side[6 * host + i] -= factor * depth_gradient
            for j in range(len(track_couplings)):
                system_row[j] -= factor * track_couplings[j]
    return system, right_hand_side, couplings, depth_terms
