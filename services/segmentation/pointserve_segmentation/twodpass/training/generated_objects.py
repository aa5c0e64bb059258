"""Generates people, bicycles and street clutter as capsules, and casts LiDAR rays at them.

A shape is a (K, 9) array in metres, standing on z = 0 and facing +x. Each row has a capsule's two end points, its
radius, its reflectance, and the standard deviation of the range noise on its surface.
"""

from itertools import pairwise

import numpy as np
from numpy.typing import ArrayLike

from pointserve.cloud import Array

Rng = np.random.Generator
RADIUS, REFLECTANCE, RANGE_NOISE = 6, 7, 8


def _make_polyline(vertices: ArrayLike, radius: float, reflectance: float, noise_m: float = 0.018) -> list[Array]:
    return [np.array([*start, *end, radius, reflectance, noise_m]) for start, end in pairwise(np.asarray(vertices))]


def _compute_limb_end(origin: Array, length: float, angle: float) -> Array:
    """Return the end of a limb that hangs from `origin`, rotated forwards by `angle`."""
    end: Array = origin + length * np.array([np.sin(angle), 0, -np.cos(angle)])
    return end


def _generate_body(
    hip: Array, lean: float, legs: list[tuple[float, float]], handlebar: Array | None, rng: Rng
) -> list[Array]:
    """`legs` has each thigh's and shin's angle from the vertical. Without a `handlebar`, the arms swing."""
    top, bottom, skin = rng.uniform(0.02, 0.5, 3)
    girth, neck = rng.uniform(0.85, 1.25), _compute_limb_end(hip, -0.47, -lean)
    head = _compute_limb_end(neck, -0.22, -lean / 2)
    capsules = _make_polyline([head, head + np.array([0, 0, 0.04])], rng.uniform(0.085, 0.11), skin)
    for side, (thigh_angle, shin_angle) in zip((-1, 1), legs, strict=True):
        offset = np.array([0, 0.08 * side, 0])
        capsules += _make_polyline([hip + 0.8 * offset, neck + offset - (0, 0, 0.03)], 0.115 * girth, top)
        knee = _compute_limb_end(hip + offset, 0.44, thigh_angle)
        ankle = _compute_limb_end(knee, 0.42, shin_angle)
        capsules += _make_polyline([hip + offset, knee], 0.08 * girth, bottom)
        capsules += _make_polyline([knee, ankle, ankle + np.array([0.14, 0, -0.02])], 0.055 * girth, bottom)
        shoulder, arm_angle = neck + 2.5 * offset, rng.normal(-0.6 * thigh_angle, 0.15)
        if handlebar is None:
            elbow = _compute_limb_end(shoulder + 0.4 * offset, 0.3, arm_angle)
            hand = _compute_limb_end(elbow, 0.32, arm_angle + rng.exponential(0.5))
        else:
            hand = handlebar + 3.2 * offset
            elbow = (shoulder + hand) / 2 - (0.04, 0, 0.05)
        capsules += _make_polyline([shoulder, elbow, hand], 0.045 * girth, top)
    if rng.random() < 0.3:  # a backpack
        capsules += _make_polyline(
            np.array([0.6 * hip + 0.4 * neck, neck]) - (0.16, 0, 0.08), 0.13, rng.uniform(0, 0.5)
        )
    return capsules


def generate_person(rng: Rng) -> Array:
    stride = rng.uniform(-0.45, 0.45) * (rng.random() < 0.75)
    legs = [(angle, angle - rng.uniform(0, 1) * abs(stride)) for angle in (stride, -stride)]
    hip = np.array([0, 0, 0.06 + 0.86 * np.cos(stride)])
    capsules = _generate_body(hip, rng.normal(0.05, 0.07), legs, None, rng)
    if rng.random() < 0.2:  # a bag
        capsules += _make_polyline([(-0.1, 0.28, 0.65), (0.1, 0.28, rng.uniform(0.5, 0.9))], 0.11, rng.uniform(0, 0.5))
    if rng.random() < 0.15:  # a coat or a skirt
        capsules += _make_polyline([hip, hip - (0, 0, 0.25)], 0.2, rng.uniform(0, 0.5))
    return _scale_shape(capsules, rng.uniform(0.62, 0.9) if rng.random() < 0.1 else rng.uniform(0.9, 1.1))


def _generate_bicycle_parts(rng: Rng) -> list[Array]:
    paint, tyre = rng.uniform(0, 0.5), rng.uniform(0, 0.2)
    rear, front, crank, saddle, stem = (
        (-0.53, 0, 0.34),
        (0.55, 0, 0.34),
        (-0.08, 0, 0.29),
        (-0.25, 0, 0.9),
        (0.36, 0, 1),
    )
    angles = np.linspace(0, 2 * np.pi, 10)
    rim = 0.33 * np.column_stack([np.cos(angles), 0 * angles, np.sin(angles)])
    capsules = [
        capsule for hub in (rear, front) for capsule in _make_polyline(rim + hub, rng.uniform(0.02, 0.04), tyre)
    ]
    capsules += _make_polyline([saddle, rear, crank, saddle, stem, front], 0.028, paint)
    capsules += _make_polyline([crank, (0.4, 0, 0.8)], 0.03, paint)
    capsules += _make_polyline([(0.36, -0.28, 1.02), (0.36, 0.28, 1.02)], 0.025, paint)
    capsules += _make_polyline([saddle, (-0.35, 0, 0.9)], 0.06, tyre)
    if rng.random() < 0.4:  # a basket or panniers
        height = rng.uniform(0.55, 0.85)
        capsules += _make_polyline([(-0.62, -0.08, height), (-0.58, 0.08, height)], rng.uniform(0.06, 0.16), paint)
    return capsules


def generate_bicycle(rng: Rng) -> Array:
    return _scale_shape(_generate_bicycle_parts(rng), rng.uniform(0.9, 1.08))


def generate_bicyclist(rng: Rng) -> Array:
    phase = rng.uniform(0, 2 * np.pi)
    legs = [(0.85 + 0.4 * np.sin(angle), -0.3 + 0.35 * np.cos(angle)) for angle in (phase, phase + np.pi)]
    rider = _generate_body(np.array([-0.27, 0, 1.0]), rng.uniform(0.1, 0.8), legs, np.array([0.34, 0, 1.04]), rng)
    return _scale_shape(_generate_bicycle_parts(rng) + rider, rng.uniform(0.9, 1.08))


def generate_clutter(rng: Rng) -> Array:
    """Return a post, a bin or a shrub: a hard negative of about a person's size."""
    reflectance, type_index = rng.uniform(0.05, 0.55), rng.integers(3)
    if type_index == 0:
        top = np.array([*rng.normal(0, 0.03, 2), rng.uniform(0.7, 2.6)])
        capsules = _make_polyline([np.zeros(3), top], rng.uniform(0.03, 0.18), reflectance)
        if rng.random() < 0.5:  # a meter, a sign or a litter bin on the post
            centre = top * rng.uniform(0.5, 1) + (rng.uniform(0, 0.2), 0, 0)
            capsules += _make_polyline([centre, centre - (0, 0, 0.3)], rng.uniform(0.1, 0.2), rng.uniform(0, 0.8))
    elif type_index == 1:
        half_length, half_width, height = rng.uniform((0.1, 0.05, 0.7), (0.5, 0.3, 1.8))
        corners = np.array([(-1, -1), (-1, 1), (1, 1), (1, -1), (-1, -1)]) * (half_length, half_width)
        capsules = [
            capsule
            for z in np.arange(0.05, height, 0.11)
            for capsule in _make_polyline(np.column_stack([corners, np.full(5, z)]), 0.07, reflectance)
        ]
    else:
        height, spread = rng.uniform(0.7, 2.0), rng.uniform(0.05, 0.25)
        vertices = np.column_stack([rng.normal(0, spread, (7, 2)), np.linspace(0, height, 7)])
        capsules = _make_polyline(vertices, rng.uniform(0.12, 0.35), reflectance, rng.uniform(0.05, 0.14))
    return np.array(capsules)


def _scale_shape(capsules: list[Array], factor: float) -> Array:
    shape = np.array(capsules)
    shape[:, :REFLECTANCE] *= factor
    return shape


def cast_rays(directions: Array, shape: Array) -> tuple[Array, Array]:
    """Return the range of each unit ray from the origin to `shape`, or infinity, and the index of the capsule hit.

    A ray is intersected with the sphere at the point of each capsule's axis that is nearest to it.
    """
    starts, axes = shape[:, :3], shape[:, 3:6] - shape[:, :3]
    start_depths, axis_depths = directions @ starts.T, directions @ axes.T
    start_dot_axis, squared_lengths = (starts * axes).sum(axis=1), (axes**2).sum(axis=1)
    fractions = ((start_depths * axis_depths - start_dot_axis) / (squared_lengths - axis_depths**2 + 1e-9)).clip(0, 1)
    depths = start_depths + fractions * axis_depths
    squared_ranges = (starts**2).sum(axis=1) + fractions * (2 * start_dot_axis + fractions * squared_lengths)
    discriminants = shape[:, RADIUS] ** 2 - (squared_ranges - depths**2)
    ranges = np.where((discriminants > 0) & (depths > 0), depths - np.sqrt(np.abs(discriminants)), np.inf)
    return ranges.min(axis=1), ranges.argmin(axis=1)
