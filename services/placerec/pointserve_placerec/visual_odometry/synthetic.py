"""A synthetic street and camera clips of it, for warm-up and tests."""

from typing import NamedTuple

import cv2
import numpy as np

from pointserve.cloud import Array
from pointserve.geometry.transforms import make_rigid_transform, make_yaw_rotation

IMAGE_WIDTH_PX, IMAGE_HEIGHT_PX, FOCAL_LENGTH_PX = 640, 256, 400.0
CAMERA_HEIGHT_M, WALL_HEIGHT_M = 1.6, 7.0
TEXEL_M = 0.03


class Clip(NamedTuple):
    images: list[bytes]
    intrinsics: tuple[float, float, float, float]
    camera_height: float
    poses: Array  # (F, 4, 4): the camera in the street's frame, with x forward and z up


def generate_clip(frame_count: int = 10, seed: int = 0) -> Clip:
    """Render a slight curve at 1 m per frame, or less if the clip would exceed 40 m."""
    distances = np.arange(frame_count) * min(1.0, 40 / frame_count)
    poses = [
        make_rigid_transform(make_yaw_rotation(np.arctan(x / 400)), np.array([x, x * x / 800, CAMERA_HEIGHT_M]))
        for x in distances
    ]
    return render_clip(np.array(poses), seed)


def render_clip(poses: Array, seed: int = 0) -> Clip:
    """Render one JPEG for each of `poses`, which must have no roll or pitch."""
    walls, texture = _generate_walls(seed), _generate_texture(seed)
    images = [cv2.imencode(".jpg", _render_frame(pose, walls, texture))[1].tobytes() for pose in poses]
    return Clip(
        images,
        (FOCAL_LENGTH_PX, FOCAL_LENGTH_PX, (IMAGE_WIDTH_PX - 1) / 2, (IMAGE_HEIGHT_PX - 1) / 2),
        float(poses[0, 2, 3]),
        poses,
    )


def generate_scene(seed: int = 0) -> Array:
    """Return the street of `seed` as (N, 3) points, for building a map."""
    rng, walls = np.random.default_rng(seed), _generate_walls(seed)
    parts = [rng.uniform((-20, -12, 0), (80, 12, 0), (20_000, 3))]
    for start, end in walls:
        fractions = rng.random((int(np.linalg.norm(end - start) * 150), 1))
        parts.append(
            np.column_stack([start + fractions * (end - start), rng.uniform(0, WALL_HEIGHT_M, len(fractions))])
        )
    return np.concatenate(parts).astype(np.float32)


def _generate_walls(seed: int) -> Array:
    """Return (W, 2, 2) wall endpoints in x and y. Each building has a random setback from the road."""
    rng, sides = np.random.default_rng(seed), []
    for side in (1, -1):
        edges = np.append(-20, np.cumsum(rng.uniform(3, 9, 17)) - 20)
        sides.append(np.column_stack([edges.repeat(2)[1:-1], side * rng.uniform(5, 11, 17).repeat(2)]))
    outline = np.concatenate([sides[0], sides[1][::-1]])
    return np.stack([outline, np.roll(outline, -1, axis=0)], axis=1)


def _generate_texture(seed: int) -> Array:
    noise = np.random.default_rng(seed).standard_normal((512, 512)).astype(np.float32)
    return np.asarray(sum(cv2.GaussianBlur(noise, (0, 0), size) * size for size in (2, 5, 12)) * 70 + 128)


def _render_frame(pose: Array, walls: Array, texture: Array) -> Array:
    """Cast one ray per pixel column, since the camera is level. Supersampled 2× against aliasing."""
    right, down = (
        (np.arange(2 * size, dtype=np.float32) + 0.5 - size) / (2 * FOCAL_LENGTH_PX)
        for size in (IMAGE_WIDTH_PX, IMAGE_HEIGHT_PX)
    )
    x, y, height = pose[:3, 3].tolist()
    dx, dy = (pose[:2, :1] - pose[:2, 1:2] * right).astype(np.float32)
    (sx, sy), (ex, ey) = (walls[:, 0] - (x, y)).T[..., None], (walls[:, 1] - walls[:, 0]).T[..., None]
    determinant = dx * ey - dy * ex + 1e-12
    depths, fractions = (sx * ey - sy * ex) / determinant, (sx * dy - sy * dx) / determinant
    wall_depth = (
        np.where((depths > 0) & (fractions >= 0) & (fractions <= 1), depths, 1e3).min(axis=0).astype(np.float32)
    )
    road_depth = height / np.maximum(down, 1e-6)[:, None]
    depth = np.minimum(wall_depth, road_depth)
    px, py, pz = x + depth * dx, y + depth * dy, height - depth * down[:, None]
    u, v = np.where(road_depth < wall_depth, px, px + py), np.where(road_depth < wall_depth, py, pz)
    image = cv2.remap(texture, u / TEXEL_M, v / TEXEL_M, cv2.INTER_LINEAR, borderMode=cv2.BORDER_WRAP)
    image[pz > WALL_HEIGHT_M] = 230
    return cv2.convertScaleAbs(cv2.resize(image, (IMAGE_WIDTH_PX, IMAGE_HEIGHT_PX), interpolation=cv2.INTER_AREA))
