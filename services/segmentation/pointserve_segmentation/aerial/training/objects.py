"""Inserts generated buildings, vehicles, fences and plants into a scene.

An object takes over the pulses that hit its footprint, so it has the scene's own density and scan pattern.
"""

from typing import NamedTuple

import numpy as np

from pointserve.cloud import Array
from pointserve.datasets.aerial import BUILDING, GROUND, OTHER, VEGETATION
from pointserve_segmentation.aerial.inputs import EARLIER_RETURN, LAST_RETURN, ONLY_RETURN
from pointserve_segmentation.aerial.training.scene import Scene, concatenate_scenes

ROOF_TYPES = ("flat", "gabled", "hipped", "shed", "sawtooth", "barrel")


class Footprint(NamedTuple):
    centre: Array
    yaw: float
    length: float
    width: float

    def to_scene(self, u: Array | float, v: Array | float) -> Array:
        """Convert offsets along the length and the width to x and y."""
        cos, sin = np.cos(self.yaw), np.sin(self.yaw)
        return np.array([self.centre[0] + cos * u - sin * v, self.centre[1] + sin * u + cos * v]).T


def sample_log_uniform(rng: np.random.Generator, low: float, high: float) -> float:
    return float(low * (high / low) ** rng.random())


class ObjectInserter:
    def __init__(self, scene: Scene, rng: np.random.Generator) -> None:
        self.scene, self.rng = scene.select_points(np.argsort(scene.xyz[:, 0])), rng
        self.x, self.y = self.scene.xyz[:, :2].T.copy()
        self.is_kept = np.ones(len(scene), bool)
        self.added: list[Scene] = []
        self.roof_noise_m = sample_log_uniform(rng, 0.008, 0.05)
        self.wall_density_ratio = sample_log_uniform(rng, 0.015, 0.35)  # to the roofs', which depends on the scan angle

    def build_scene(self) -> Scene:
        return concatenate_scenes([self.scene.select_points(self.is_kept), *self.added])

    def add_building(self, centre: Array, yaw: float, is_wide: bool) -> None:
        rng = self.rng
        width = sample_log_uniform(rng, 20, 120) if is_wide else sample_log_uniform(rng, 3, 20)
        footprint = Footprint(centre, yaw, width * sample_log_uniform(rng, 1, 3), width)
        indices, _, _ = self._find_points(footprint)
        if not len(indices) or (not is_wide and (self.scene.class_masks[indices] == 1 << BUILDING).mean() > 0.1):
            return
        base = float(np.quantile(self.scene.ground_heights[indices[:: len(indices) // 200 + 1]], 0.9))
        height = sample_log_uniform(rng, 2.8, 12) if is_wide else 2 + sample_log_uniform(rng, 0.2, 0.7 * width)
        height *= 3 if width > 10 and rng.random() < 0.12 else 1
        roof_type = rng.choice(
            ROOF_TYPES, p=[0.55, 0.2, 0.03, 0.05, 0.1, 0.07] if is_wide else [0.25, 0.33, 0.3, 0.1, 0, 0.02]
        )
        slope = rng.uniform(0.03, 0.2) if is_wide else sample_log_uniform(rng, 0.18, 1.3)
        self._add_wing(footprint, base + height, roof_type, slope)
        for _ in range(rng.integers(4) if width > 5 else 0):
            offset = rng.uniform(-0.55, 0.55, 2) * (footprint.length, width)
            size = rng.uniform(0.3, 0.9, 2) * (footprint.length, width)
            wing = Footprint(footprint.to_scene(*offset), yaw + rng.integers(2) * np.pi / 2, size.max(), size.min())
            wing_height = max(height * rng.choice([1, rng.uniform(0.4, 1.4)]), 2.2)
            self._add_wing(wing, base + wing_height, roof_type if rng.random() < 0.65 else "flat", slope)

    def _add_wing(self, footprint: Footprint, eave_z: float, roof_type: str, slope: float) -> None:
        rng, scene = self.rng, self.scene
        indices, u, v = self._find_points(footprint)
        if not len(indices):
            return
        end_distances, side_distances = footprint.length / 2 - np.abs(u), footprint.width / 2 - np.abs(v)
        edge_distances = np.minimum(end_distances, side_distances)
        period = rng.uniform(5, 14)
        roof_z = (
            eave_z
            + {
                "flat": 0.02 * side_distances + (edge_distances < 0.4) * rng.choice([0, rng.uniform(0.2, 1)]),
                "gabled": slope * side_distances,
                "hipped": slope * edge_distances,
                "shed": min(slope, 0.25) * (v + footprint.width / 2),
                "sawtooth": 0.25 * (u % period),
                "barrel": slope * side_distances * (1.5 - 1.5 * side_distances / footprint.width),
            }[roof_type]
        )
        for _ in range(min(rng.poisson(rng.random() * (1 + footprint.length * footprint.width / 60)), 16)):
            k, size = rng.integers(len(u)), rng.uniform(0.3, 1 + footprint.width / 16, 2)  # chimneys, dormers and ducts
            is_covered = (np.abs(u - u[k]) < size[0]) & (np.abs(v - v[k]) < size[1])
            roof_z[is_covered] = np.maximum(roof_z[is_covered], roof_z[k] + rng.uniform(0.2, 2.2))
        is_below = scene.xyz[indices, 2] < roof_z + 0.3
        # Tree crowns may overhang the edge, and oblique pulses reach under the eaves.
        may_overhang = scene.class_masks[indices] >> VEGETATION & 1 == 1
        is_overhanging = ~is_below & may_overhang & (edge_distances < rng.choice([0, 2, 5]) * rng.random(len(u)))
        is_higher_roof = ~is_below & (scene.class_masks[indices] == 1 << BUILDING)
        is_under_eaves = is_below & (edge_distances < rng.uniform(0, 0.7)) & (rng.random(len(u)) < 0.3)
        is_replaced = ~(is_overhanging | is_higher_roof | is_under_eaves)
        is_replaced &= roof_z > scene.ground_heights[indices] + 0.5
        self._replace_points(indices[is_replaced], roof_z[is_replaced], BUILDING, self.roof_noise_m)
        is_split = (edge_distances < 0.25) & (rng.random(len(u)) < 0.4)
        scene.return_types[indices[is_replaced & is_split]] = EARLIER_RETURN
        self._add_walls(footprint, indices, edge_distances, eave_z)

    def _add_walls(self, footprint: Footprint, indices: Array, edge_distances: Array, eave_z: float) -> None:
        """Add wall points below the roof points within 1 m of the edge, whose number reflects the local density."""
        rng = self.rng
        sources = indices[(edge_distances < 1) & self.is_kept[indices]]
        ground_z, inset = self.scene.ground_heights[sources], rng.uniform(0, 0.6)
        offsets = np.column_stack([self.x[sources], self.y[sources]]) - footprint.centre
        u, v = (
            offsets @ [np.cos(footprint.yaw), np.sin(footprint.yaw)],
            offsets @ [-np.sin(footprint.yaw), np.cos(footprint.yaw)],
        )
        is_end = footprint.length / 2 - np.abs(u) < footprint.width / 2 - np.abs(v)
        visibility = (2 * rng.random(4) ** 2)[2 * is_end + (np.where(is_end, u, v) > 0)]
        rows = np.repeat(
            np.arange(len(u)), rng.poisson((eave_z - ground_z).clip(0, 40) * visibility * self.wall_density_ratio)
        )
        along, across = rng.uniform(-0.4, 0.4, len(rows)), rng.normal(inset, 0.04, len(rows))
        wall_u = np.where(is_end[rows], np.sign(u[rows]) * (footprint.length / 2 - across), u[rows] + along)
        wall_v = np.where(is_end[rows], v[rows] + along, np.sign(v[rows]) * (footprint.width / 2 - across))
        z = eave_z - rng.random(len(rows)) * (eave_z - ground_z[rows] - 0.2)
        self.added.append(Scene.from_points(np.column_stack([footprint.to_scene(wall_u, wall_v), z]), BUILDING))

    def add_vehicles(self, centre: Array, yaw: float) -> None:
        """Add a row of parked cars, or one lorry."""
        rng = self.rng
        is_lorry, is_side_by_side = rng.random() < 0.1, rng.random() < 0.5
        for position in range(1 if is_lorry else rng.integers(1, 7)):
            low, high = ((5.5, 2, 2), (14, 2.6, 3.8)) if is_lorry else ((3.5, 1.6, 1.35), (5, 1.95, 1.9))
            length, width, height = rng.uniform(low, high)
            offset = (rng.normal(0, 0.3), 2.6 * position) if is_side_by_side else (5.8 * position, rng.normal(0, 0.2))
            footprint = Footprint(
                Footprint(centre, yaw, 0, 0).to_scene(*offset), yaw + rng.normal(0, 0.05), length, width
            )
            indices, u, v = self._find_points(footprint)
            is_ground = self.scene.class_masks[indices] == 1 << GROUND
            if 2 * is_ground.sum() > len(indices):
                profile = (
                    1
                    if is_lorry
                    else np.interp(
                        u / length, [-0.5, -0.42, -0.27, 0.1, 0.27, 0.45, 0.5], [0.4, 0.68, 1, 1, 0.66, 0.55, 0.3]
                    )
                )
                z = self.scene.xyz[indices, 2] + height * profile * (1 - 0.45 * (2 * v / width) ** 8)
                self._replace_points(indices[is_ground], z[is_ground], OTHER, 0.03)
                self.is_kept[indices[is_ground & (rng.random(len(u)) < 0.4 * rng.random())]] = False  # dark paint

    def add_barrier(self, centre: Array, yaw: float) -> None:
        """Add a hedge, or a fence or garden wall."""
        rng = self.rng
        is_hedge = rng.random() < 0.5
        width = rng.uniform(0.8, 3.5) if is_hedge else rng.uniform(0.1, 0.4)
        indices, _, v = self._find_points(Footprint(centre, yaw, rng.uniform(5, 35), width))
        is_hit = (self.scene.class_masks[indices] == 1 << GROUND) & (rng.random(len(v)) < rng.uniform(0.75, 1.1))
        indices, v = indices[is_hit], v[is_hit]
        profile = 1 - 0.3 * (2 * v / width) ** 4 - rng.exponential(rng.uniform(0.04, 0.25), len(v))
        z = self.scene.xyz[indices, 2] + rng.uniform(1, 4.5 if is_hedge else 2.2) * profile.clip(0.2)
        self._replace_points(indices, z, VEGETATION if is_hedge else OTHER, 0.08 if is_hedge else 0.02)

    def add_wires(self, centre: Array, yaw: float) -> None:
        rng = self.rng
        height, span, spacing = rng.uniform(6, 30), rng.uniform(40, 200), rng.uniform(0.5, 4)
        indices, u, v = self._find_points(Footprint(centre, yaw, span, 3 * spacing))
        is_hit = np.abs(v % spacing - spacing / 2) < rng.uniform(0.03, 0.15)
        if is_hit.any():
            u, v = u[is_hit], (v[is_hit] // spacing + 0.5) * spacing
            z = self.scene.ground_heights[indices].max() + height + 8 * (u / span) ** 2
            xy = Footprint(centre, yaw, 0, 0).to_scene(u, v)
            self.added.append(Scene.from_points(np.column_stack([xy, z]), OTHER, EARLIER_RETURN))

    def add_tree(self, centre: Array) -> None:
        rng, scene = self.rng, self.scene
        height = sample_log_uniform(rng, 1.2, 30)
        radius = min(height * rng.uniform(0.2, 0.55) + 0.4, 9)
        indices, u, v = self._find_points(Footprint(centre, 0, 2 * radius, 2 * radius))
        waves = np.sin(np.column_stack([u, v]) @ rng.normal(0, 3 / radius, (2, 4)) + rng.uniform(0, 6, 4)).sum(axis=1)
        distances = np.hypot(u, v) / radius + 0.08 * waves.clip(min=-1) + 0.08
        profile = 1 - distances if rng.random() < 0.25 else np.sqrt((1 - distances**2).clip(0))
        is_opaque = rng.random() < 0.3  # an evergreen, which gives one return per pulse, as a roof does
        crown_depth = height * rng.uniform(0.4, 0.85)
        depths = rng.exponential(
            crown_depth * (sample_log_uniform(rng, 0.015, 0.1) if is_opaque else rng.uniform(0.04, 0.3)), len(u)
        )
        heights = height - crown_depth * (1 - profile - 0.06 * waves) - depths
        z = scene.ground_heights[indices] + heights
        is_hit = (distances < 1) & (heights > 0.4) & (z > scene.xyz[indices, 2] + 0.4) & self.is_kept[indices]
        is_hit &= rng.random(len(u)) < rng.uniform(0.95 if is_opaque else 0.5, 1)
        indices, z = indices[is_hit], z[is_hit]
        crown = Scene.from_points(np.column_stack([self.x[indices], self.y[indices], z]), VEGETATION)
        is_passed = rng.random(len(z)) < (0.02 if is_opaque else rng.uniform(0.05, 0.7))
        crown.return_types[is_passed | (rng.random(len(z)) < (0.1 if is_opaque else 0.5) * rng.random())] = (
            EARLIER_RETURN
        )
        crown.xyz[:, :2] += rng.normal(0, 0.15, (len(z), 2))
        self.is_kept[indices[~is_passed]], scene.return_types[indices[is_passed]] = False, LAST_RETURN
        self.added.append(crown)

    def _find_points(self, footprint: Footprint) -> tuple[Array, Array, Array]:
        """Return the indices of the points in `footprint`, and their offsets along its length and its width."""
        (x, y), cos, sin = map(float, footprint.centre), float(np.cos(footprint.yaw)), float(np.sin(footprint.yaw))
        extent = (abs(cos) * footprint.length + abs(sin) * footprint.width) / 2
        start, stop = np.searchsorted(self.x, np.array([x - extent, x + extent], np.float32))
        dx, dy = self.x[start:stop] - x, self.y[start:stop] - y
        u, v = cos * dx + sin * dy, cos * dy - sin * dx
        rows = np.flatnonzero((np.abs(u) < footprint.length / 2) & (np.abs(v) < footprint.width / 2))
        return start + rows, u[rows], v[rows]

    def _replace_points(self, indices: Array, z: Array, label: int, noise_m: float) -> None:
        """Move the last return of each pulse to an opaque surface at `z`, and delete its earlier returns."""
        scene = self.scene
        self.is_kept[
            indices[(scene.return_types[indices] == EARLIER_RETURN) & (scene.class_masks[indices] != 1 << label)]
        ] = False
        scene.xyz[indices, 2] = z + self.rng.normal(0, noise_m, len(z))
        scene.class_masks[indices], scene.return_types[indices] = 1 << label, ONLY_RETURN
