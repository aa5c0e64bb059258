"""Estimating the relative motion of two frames from corresponding rays."""

from typing import NamedTuple

import cv2
import numpy as np

from pointserve.cloud import Array

RANSAC_SAMPLE_SIZE = 400  # correspondences; enough for an initial estimate


class RelativeMotion(NamedTuple):
    rotation: Array  # 3×3, from the other camera's frame to this one's
    direction: Array  # unit vector to the other camera, or zero for a pure rotation
    is_inlier: Array  # the correspondences that are consistent with a static scene
    is_stationary: bool = False  # too little parallax and flow for the other frame to be a keyframe


def normalize_vectors(vectors: Array) -> Array:
    return np.asarray(vectors / np.sqrt(np.einsum("...i,...i", vectors, vectors))[..., None])


def estimate_pure_rotation(rays: Array, other_rays: Array) -> tuple[Array, Array]:
    """Return the robust best-fit rotation between the rays, and each ray's residual angle, which is its parallax."""
    rays, other_rays, weights = normalize_vectors(rays), normalize_vectors(other_rays), np.ones(len(rays))
    for _ in range(5):
        u, _, vt = np.linalg.svd((rays * weights[:, None]).T @ other_rays)
        rotation = u * [1, 1, np.linalg.det(u @ vt)] @ vt
        residuals = np.linalg.norm(rays - other_rays @ rotation.T, axis=1)
        weights = 1 / (residuals**2 + np.median(residuals) ** 2 / 4 + 1e-12)
    return rotation, residuals


def compute_inverse_depth_terms(rays: Array, other_rays: Array, baseline: Array) -> tuple[Array, Array]:
    """Return the numerator and denominator of the least-squares inverse depth along `rays`.

    For more than two views, sum each term over the views before dividing.
    """
    normals = np.cross(other_rays, baseline)
    return np.einsum("ij,ij->i", np.cross(other_rays, rays), normals), np.einsum("ij,ij->i", normals, normals)


def estimate_essential_motion(rays: Array, other_rays: Array, pixel_angle: float) -> RelativeMotion | None:
    """Fit an essential matrix with RANSAC and decompose it. Return None if none is found."""
    sample = slice(None, None, max(1, len(rays) // RANSAC_SAMPLE_SIZE))
    essential, _ = cv2.findEssentialMat(
        other_rays[sample, :2] / pixel_angle,
        rays[sample, :2] / pixel_angle,
        np.diag([1 / pixel_angle, 1 / pixel_angle, 1]),
        cv2.USAC_DEFAULT,
        0.999,
        0.7,
    )
    if essential is None:
        return None
    rotation_a, rotation_b, direction = cv2.decomposeEssentialMat(essential[:3])
    # The other solution differs by 180°.
    rotation = max(rotation_a, rotation_b, key=np.trace)
    epipolar_lines, other_lines = other_rays @ essential[:3].T, rays @ essential[:3]
    gradient_norms = np.sqrt(np.sum(epipolar_lines[:, :2] ** 2 + other_lines[:, :2] ** 2, axis=1))
    is_inlier = np.abs(np.sum(rays * epipolar_lines, axis=1)) < pixel_angle * gradient_norms
    inverse_depths, _ = compute_inverse_depth_terms(
        rays[is_inlier], other_rays[is_inlier] @ rotation.T, direction[:, 0]
    )
    return RelativeMotion(rotation, direction[:, 0] * (1 if np.sum(np.sign(inverse_depths)) > 0 else -1), is_inlier)
