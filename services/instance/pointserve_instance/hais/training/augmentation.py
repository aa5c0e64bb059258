"""Training augmentation: instance copy-paste, elastic distortion, point dropout and colour jitter."""

from collections import defaultdict

import numpy as np

from pointserve.cloud import Array
from pointserve.geometry.transforms import compute_bounds, find_min_area_yaw, make_yaw_rotation, transform_points
from pointserve.indoor.alignment import sample_yaw_augmentation
from pointserve_instance.hais.training.scenes import MID_GREY, LabelledScene, align_to_min_area_box, concatenate_scenes

Rng = np.random.Generator
MAX_BASE_HEIGHT_M = 0.3  # an instance whose lowest point is below this rests on the floor
COLLISION_VOXEL_SIZE_M = 0.08
COLLISION_GRID_SIZE = 128  # voxels along each axis; the grid wraps around, so it needs no bounds
MAX_COLLISION_FRACTION = 0.04  # of a pasted instance's points


class InstanceBank:
    """Floor-supported instances by class, from the scans and from CAD models."""

    def __init__(self, scenes: list[LabelledScene], cad_objects: list[LabelledScene]) -> None:
        scanned = [
            scene.select_points(indices)
            for scene in scenes
            for indices in scene.iter_instance_indices()
            if _is_on_floor(scene.xyz[indices])
        ]
        self.pools_by_label: dict[int, list[list[LabelledScene]]] = defaultdict(list)
        aligned = [instance._replace(xyz=align_to_min_area_box(instance.xyz)) for instance in scanned]
        for source in (aligned, cad_objects):
            for label in {int(instance.labels[0]) for instance in source}:
                self.pools_by_label[label].append([instance for instance in source if instance.labels[0] == label])
        # The square root flattens the class distribution without reordering it.
        self.labels = sorted(self.pools_by_label)
        weights = np.sqrt([2 + sum(instance.labels[0] == label for instance in scanned) for label in self.labels])
        self.label_probabilities = weights / weights.sum()

    def sample_instance(self, rng: Rng, label: int | None = None) -> LabelledScene:
        """Return a randomly scaled, warped and recoloured instance of class `label`, or of a random class."""
        pools = self.pools_by_label[
            int(rng.choice(self.labels, p=self.label_probabilities)) if label is None else label
        ]
        pool = pools[rng.integers(len(pools))]
        instance = pool[rng.integers(len(pool))]
        scale = np.exp(rng.normal(0, [0.14, 0.12, 0.07])) * [*rng.choice([-1, 1], 2), 1]
        rgb = (
            instance.rgb
            - instance.rgb.mean(axis=0)
            + sample_colour(rng)
            + 12 * generate_smooth_noise(instance.xyz, 0.5, rng)[:, :1]
        )
        # The warp moves interior parts, such as a seat or an armrest, and preserves the bounds.
        sizes = compute_bounds(instance.xyz)[1].clip(min=0.05)
        warped_xyz = instance.xyz + sizes * rng.normal(0, 0.05, 3) * np.sin(np.pi * instance.xyz / sizes)
        return LabelledScene(
            transform_points(warped_xyz, np.diag(scale)), rgb, instance.labels, np.zeros_like(instance.instances)
        )


def copy_paste_instances(scene: LabelledScene, instance_bank: InstanceBank, rng: Rng) -> LabelledScene:
    """Remove, replace and add floor-supported instances in a wall-aligned `scene`."""
    is_kept, pasted, removal_probability = np.ones(len(scene.xyz), bool), [], rng.uniform(0, 0.7)
    for indices in scene.iter_instance_indices():
        xyz, label = scene.xyz[indices], int(scene.labels[indices[0]])
        if label in instance_bank.pools_by_label and rng.random() < removal_probability and _is_on_floor(xyz):
            is_kept[indices] = False
            if rng.random() < 0.7:
                replacement, centre = instance_bank.sample_instance(rng, label), np.add(*compute_bounds(xyz)) / 2
                pasted.append(_transform_instance(replacement, find_min_area_yaw(xyz), centre))
    scene = scene.select_points(is_kept)
    is_occupied, is_covered = np.zeros(COLLISION_GRID_SIZE**3, bool), np.zeros(COLLISION_GRID_SIZE**2, bool)
    for source in (scene, *pasted):
        is_occupied[_compute_voxel_indices(source.xyz[source.xyz[:, 2] > 0.12])] = True
    floor_xyz = scene.xyz[scene.xyz[:, 2] < 0.08]
    for _ in range(rng.integers(1, 5) if instance_bank.labels and len(floor_xyz) else 0):
        pasted += _paste_on_free_floor(instance_bank.sample_instance(rng), floor_xyz, is_occupied, rng)
    for instance in pasted:
        is_covered[_compute_voxel_indices(instance.xyz) // COLLISION_GRID_SIZE] |= rng.random() < 0.7
    is_visible = (scene.xyz[:, 2] > 0.08) | ~is_covered[_compute_voxel_indices(scene.xyz) // COLLISION_GRID_SIZE]
    return concatenate_scenes([scene.select_points(is_visible), *pasted])


def augment_scene(scene: LabelledScene, rng: Rng) -> LabelledScene:
    """Apply point dropout, a random affine transform, elastic distortion, and colour jitter or colour dropout."""
    is_hole = generate_smooth_noise(scene.xyz, 0.9, rng)[:, 0] > rng.uniform(1.4, 3)
    scene = scene.select_points(
        (rng.random(len(is_hole)) < rng.uniform(0.5, 1.6)) & ~is_hole | (np.arange(len(is_hole)) < 100)
    )
    scale = np.diag(np.exp(rng.normal(0, [0.09, 0.09, 0.05])) * [rng.choice([-1, 1]), 1, 1])
    matrix = sample_yaw_augmentation(rng) @ scale + rng.normal(0, 0.012, (3, 3))
    xyz = transform_points(scene.xyz, np.column_stack([matrix, rng.normal(0, 0.02, 3)]))
    displacements = generate_smooth_noise(xyz, 1.2, rng) * rng.uniform(0, 0.02)
    xyz += displacements + rng.standard_normal(xyz.shape, np.float32) * rng.uniform(0, 0.007)
    if rng.random() < 0.18:
        return scene._replace(xyz=xyz, rgb=np.full_like(xyz, MID_GREY))
    rgb = scene.rgb - MID_GREY
    for group_ids in (scene.instances, scene.labels):
        rgb += (rng.normal(0, 18, (group_ids.max() + 2, 1)) + rng.normal(0, 7, (group_ids.max() + 2, 3)))[group_ids]
    channel_permutation = np.eye(3)[rng.permutation(3)] if rng.random() < 0.25 else np.eye(3)
    rgb = rgb @ ((channel_permutation + rng.normal(0, 0.1, (3, 3))) * rng.uniform(0.6, 1.3)) + rng.normal(MID_GREY, 20)
    return scene._replace(xyz=xyz, rgb=rgb.clip(0, 255).astype(np.float32))


def _paste_on_free_floor(
    instance: LabelledScene, floor_xyz: Array, is_occupied: Array, rng: Rng
) -> list[LabelledScene]:
    """Return copies of `instance` at collision-free positions, or none. Small instances are often pasted in rows."""
    probe, length_m = instance.select_points(np.arange(0, len(instance.xyz), 8)), np.ptp(instance.xyz[:, 0])

    def measure_collision(yaw: float, position: Array) -> float:
        return float(is_occupied[_compute_voxel_indices(_transform_instance(probe, yaw, position).xyz)].mean())

    for _ in range(6):
        yaw = np.pi / 2 * rng.integers(4) + rng.normal(0, 0.05 if rng.random() < 0.6 else 1)
        step = make_yaw_rotation(yaw)[:, 0] * (length_m + rng.uniform(0.02, 0.3))
        start = floor_xyz[rng.integers(len(floor_xyz))]
        positions = start + np.outer(range(rng.choice([1, 1, 2, 3]) if length_m < 1 else 1), step)
        if all(measure_collision(yaw, position) < MAX_COLLISION_FRACTION for position in positions):
            backward_step = make_yaw_rotation(yaw)[:, 1] * COLLISION_VOXEL_SIZE_M
            for _ in range(rng.choice([0, 20])):  # slide backwards until contact
                if any(measure_collision(yaw, moved) > MAX_COLLISION_FRACTION for moved in positions + backward_step):
                    break
                positions += backward_step
            copies = [_transform_instance(instance, yaw + rng.normal(0, 0.04), position) for position in positions]
            for copy in copies:
                is_occupied[_compute_voxel_indices(copy.xyz)] = True
            return copies
    return []


def _is_on_floor(xyz: Array) -> bool:
    return len(xyz) > 100 and bool(xyz[:, 2].min() < MAX_BASE_HEIGHT_M)


def _transform_instance(instance: LabelledScene, yaw: float, position: Array) -> LabelledScene:
    return instance._replace(
        xyz=transform_points(instance.xyz, np.column_stack([make_yaw_rotation(yaw), position * [1, 1, 0]]))
    )


def _compute_voxel_indices(xyz: Array) -> Array:
    x, y, z = (np.floor(xyz / COLLISION_VOXEL_SIZE_M).astype(np.int32) & COLLISION_GRID_SIZE - 1).T
    indices: Array = (x * COLLISION_GRID_SIZE + y) * COLLISION_GRID_SIZE + z
    return indices


def sample_colour(rng: Rng) -> Array:
    colour: Array = rng.uniform(30, 210) + rng.normal(0, 15, 3) + np.array([15, 0, -15]) * rng.random()
    return colour.astype(np.float32)


def generate_smooth_noise(xyz: Array, wavelength_m: float, rng: Rng) -> Array:
    """Return three smooth random fields of unit variance, evaluated at `xyz`."""
    wave_vectors = rng.normal(0, 3.6 / wavelength_m, (3, 6)).astype(np.float32)
    phases = xyz @ wave_vectors + rng.uniform(0, 7, 6).astype(np.float32)
    noise: Array = np.sin(phases) @ np.repeat(np.eye(3, dtype=np.float32), 2, axis=0)
    return noise
