"""Generated terrain, and the distortions that imitate other landscapes and sensors. Scenes are centred on 0."""

import numpy as np

from pointserve.cloud import Array
from pointserve.datasets.aerial import BUILDING, GROUND
from pointserve_segmentation.aerial.inputs import EARLIER_RETURN, ONLY_RETURN, UNKNOWN_RETURN
from pointserve_segmentation.aerial.training.objects import ObjectInserter, sample_log_uniform
from pointserve_segmentation.aerial.training.scene import Scene, concatenate_scenes

MAX_CONTEXT_DENSITY = 1.5  # points per square metre of generated ground outside the crop


def generate_ground(rng: np.random.Generator, density: float, half_size_m: float, context_m: float) -> Scene:
    """Return level ground, scanned in lines within `half_size_m` and sparsely for `context_m` beyond."""
    aspect, yaw, outer_m = sample_log_uniform(rng, 1, 2), rng.uniform(0, np.pi), half_size_m + context_m
    spacings = np.array([aspect, 1 / aspect]) / density**0.5
    grid = np.stack(np.meshgrid(*(np.arange(-1.42 * half_size_m, 1.42 * half_size_m, step) for step in spacings)))
    inner = grid.reshape(2, -1).T
    inner = inner + rng.normal(0, rng.uniform(0.05, 0.6), inner.shape) * spacings
    inner = inner @ [[np.cos(yaw), np.sin(yaw)], [-np.sin(yaw), np.cos(yaw)]]
    outer = rng.uniform(-outer_m, outer_m, (int(4 * outer_m**2 * min(density, MAX_CONTEXT_DENSITY)), 2))
    xy = np.concatenate([inner[is_within(inner, half_size_m)], outer[~is_within(outer, half_size_m)]])
    return Scene.from_points(np.column_stack([xy, rng.normal(0, sample_log_uniform(rng, 0.01, 0.06), len(xy))]), GROUND)


def is_within(points: Array, half_size_m: float) -> Array:
    return np.asarray((np.abs(points[:, 0]) < half_size_m) & (np.abs(points[:, 1]) < half_size_m))


def deform_terrain(scene: Scene, rng: np.random.Generator, half_size_m: float, is_generated: bool) -> None:
    """Add a slope and hills. A scene without buildings may also get embankments, ditches and terraces."""
    xy = scene.xyz[:, :2]
    steepness = 0.4 if rng.random() < 0.15 else 0.1 * rng.random()

    def project_points() -> Array:
        yaw = rng.uniform(0, 2 * np.pi)
        distances = xy @ np.array([np.cos(yaw), np.sin(yaw)], np.float32)
        return np.asarray(distances + rng.uniform(-half_size_m, half_size_m))

    offsets = project_points() * rng.normal(0, 1.3 * steepness)
    for _ in range(5 if is_generated else 2):
        length_m = sample_log_uniform(rng, 1.5 if is_generated else 6, 50)
        offsets += np.sin(project_points() / length_m + rng.uniform(0, 7)) * rng.normal(0, 0.5 * steepness) * length_m
    if rng.random() < (0.6 if is_generated else 0.25) and not (scene.class_masks == 1 << BUILDING).any():
        for _ in range(rng.integers(1, 4)):
            distances, height_m = project_points(), sample_log_uniform(rng, 0.3, 7) * rng.choice([-1, 1]).item()
            distances += np.sin(project_points() / rng.uniform(8, 40)) * rng.uniform(0, 5)
            if rng.random() < 0.5:  # two-sided, and so never as steep as a wall
                ramp = (rng.uniform(1, 12) - np.abs(distances)) * rng.uniform(0.3, 1) / abs(height_m)
            else:
                ramp = distances * sample_log_uniform(rng, 0.4, 8) / abs(height_m)
            offsets += height_m * ramp.clip(0, 1)
    if rng.random() < (0.5 if is_generated else 0.08):  # a bare hilltop is as smooth and as raised as a roof
        radius_m = sample_log_uniform(rng, 8, 50)
        squared_distances = (project_points() ** 2 + project_points() ** 2) / radius_m**2
        offsets += radius_m * rng.uniform(0.4, 1.5) * np.exp(-squared_distances / 2)
        offsets += project_points() * rng.normal(0, 0.3)
    scene.xyz[:, 2] += offsets
    scene.ground_heights += offsets


def insert_objects(scene: Scene, rng: np.random.Generator, half_size_m: float, is_generated: bool) -> Scene:
    inserter, street_yaw = ObjectInserter(scene, rng), rng.uniform(0, np.pi)

    def sample_poses(max_per_hectare: float, max_count: int) -> list[tuple[Array, float]]:
        count = min(rng.poisson(rng.random() * max_per_hectare * (2 * half_size_m + 10) ** 2 / 1e4), max_count)
        yaws = street_yaw + rng.integers(2, size=count) * np.pi / 2 + rng.normal(0, 0.4 * rng.random(), count)
        return list(zip(rng.uniform(-half_size_m - 5, half_size_m + 5, (count, 2)), yaws, strict=True))

    if rng.random() < (0.55 if is_generated else 0.12):
        inserter.add_building(rng.normal(0, half_size_m / 2 + 12, 2), street_yaw, is_wide=True)
    for pose in sample_poses(22, 24):
        inserter.add_building(*pose, is_wide=False)
    for pose in sample_poses(20, 10):
        inserter.add_vehicles(*pose)
    for pose in sample_poses(20, 12):
        inserter.add_barrier(*pose)
    for centre, _ in sample_poses(90, 50) if is_generated else sample_poses(15, 10):
        inserter.add_tree(centre)
    if rng.random() < 0.08:
        inserter.add_wires(rng.normal(0, half_size_m / 2, 2), street_yaw)
    return inserter.build_scene()


def add_sensor_effects(scene: Scene, rng: np.random.Generator) -> None:
    """Add range noise and misaligned flight lines, and remove or corrupt the return types."""
    point_count = len(scene)
    noise_m = rng.uniform(0.02, 0.07) if rng.random() < 0.2 else 0.015 * rng.random()
    scene.xyz[:, 2] += noise_m * rng.standard_normal(point_count, np.float32)
    if rng.random() < 0.15:
        scene.xyz[rng.random(point_count) < rng.uniform(0.2, 0.5)] += rng.normal(0, [0.15, 0.15, 0.08])
    draw = rng.random()
    if draw < 0.22:
        scene.return_types[:] = UNKNOWN_RETURN
    elif draw < 0.32:  # as some sensors and converters record
        scene.return_types[:] = ONLY_RETURN
    elif draw < 0.5:
        is_changed = rng.random(point_count) < rng.uniform(0, 0.3)
        highest_type = rng.choice([ONLY_RETURN, EARLIER_RETURN])
        scene.return_types[is_changed] = rng.integers(ONLY_RETURN, highest_type + 1, is_changed.sum())


def add_outliers(scene: Scene, rng: np.random.Generator, noise_label: int) -> Scene:
    """Add points far below the ground or above everything, singly and in clusters."""
    sources = rng.integers(len(scene), size=1 + int(len(scene) * sample_log_uniform(rng, 1e-4, 4e-3)))
    xyz = scene.xyz[sources] + rng.normal(0, 0.3, (len(sources), 3))
    depths = np.where(rng.random(len(xyz)) < 0.6, rng.uniform(1.5, 20, len(xyz)), 1.2 * 60 ** rng.random(len(xyz)))
    is_high = rng.random(len(xyz)) < rng.choice([0, 0.5])
    heights = np.maximum(xyz[:, 2] + 10, scene.ground_heights[sources] + 45) + 200 * rng.random(len(xyz)) ** 2
    xyz[:, 2] = np.where(is_high, heights, scene.ground_heights[sources] - depths)
    if rng.random() < 0.3:
        centre = xyz[np.argmin(np.abs(xyz[:, :2]).max(axis=1))]
        cluster = rng.normal(centre, rng.uniform([0.2, 0.2, 0.1], [2, 2, 0.5]), (rng.integers(2, 20), 3))
        xyz = np.concatenate([xyz, cluster])
    return concatenate_scenes([scene, Scene.from_points(xyz, noise_label)])
