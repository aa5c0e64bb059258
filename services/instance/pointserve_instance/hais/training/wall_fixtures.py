"""Synthetic doors, windows and pictures on a scene's bare walls. Small datasets have too few real ones."""

from typing import NamedTuple

import numpy as np

from pointserve_instance.hais.training.augmentation import Rng, generate_smooth_noise, sample_colour
from pointserve_instance.hais.training.scenes import LabelledScene

Range = tuple[float, float]
FRAME_WIDTH_M = 0.07


class WallFixture(NamedTuple):
    """The ranges from which a fixture's geometry and appearance are sampled."""

    width_m: Range
    bottom_m: Range
    height_m: Range
    depth_m: Range  # into the wall, inside the frame
    colour_variation: float  # the amplitude of the colour noise
    max_dropout: float  # the largest fraction of the panel that a scanner misses, as with glass


WALL_FIXTURES = {
    "door": WallFixture((0.7, 1.1), (-0.05, 0.03), (1.95, 2.2), (-0.01, 0.13), 8, 0.0),
    "window": WallFixture((0.6, 2.0), (0.7, 1.2), (0.8, 1.4), (0.06, 0.25), 25, 0.8),
    "picture": WallFixture((0.35, 1.1), (1.1, 1.6), (0.35, 0.85), (-0.04, -0.01), 45, 0.0),
}


class WallFixtureSampler:
    def __init__(self, thing_names: list[str], classes: list[str]) -> None:
        self.wall_label = classes.index("wall") if "wall" in classes else None
        self.fixtures = [
            (thing_names.index(name), fixture) for name, fixture in WALL_FIXTURES.items() if name in thing_names
        ]

    def __call__(self, scene: LabelledScene, rng: Rng) -> LabelledScene:
        """Add up to seven fixtures to `scene`, which is wall-aligned and contains the origin."""
        for _ in range(rng.integers(8) if self.fixtures and self.wall_label is not None else 0):
            scene = self._add_fixture(scene, *self.fixtures[rng.integers(len(self.fixtures))], rng)
        return scene

    def _add_fixture(self, scene: LabelledScene, label: int, fixture: WallFixture, rng: Rng) -> LabelledScene:
        """Add `fixture` at a random wall position. Returns `scene` unchanged if too little bare wall is there."""
        if not len(wall_indices := np.flatnonzero(scene.labels == self.wall_label)):
            return scene
        width, bottom, height, depth = (rng.uniform(*limits) for limits in fixture[:4])
        position = scene.xyz[rng.choice(wall_indices)]
        offsets = scene.xyz.take(wall_indices, axis=0) - [position[0], position[1], bottom + height / 2]
        local_offsets = offsets[np.abs(offsets[:, :2]).max(axis=1) < 0.3]
        normal_axis = int(local_offsets[:, 1].std() < local_offsets[:, 0].std())
        wall_uv = offsets[:, [1 - normal_axis, 2]]
        inset = (np.array([width, height]) / 2 - np.abs(wall_uv)).min(axis=1)
        is_inside = (inset > 0) & (np.abs(offsets[:, normal_axis]) < 0.07)
        if len(np.unique(np.floor(wall_uv[is_inside] / [width, height] * 6) @ [6, 1])) < 26:  # of 6 × 6 cells
            return scene

        xyz, rgb, labels, instances = (values.copy() for values in scene)
        indices, panel_indices = wall_indices[is_inside], wall_indices[is_inside & (inset > FRAME_WIDTH_M)]
        outward_sign = np.sign(position[normal_axis] - scene.xyz[:, normal_axis].mean())
        labels[indices], instances[indices] = label, instances.max() + 1
        xyz[indices, normal_axis] -= outward_sign * rng.uniform(0, 0.03)
        xyz[panel_indices, normal_axis] += outward_sign * depth
        for region in (indices, panel_indices):
            if len(region) and rng.random() < 0.75:
                rgb[region] += sample_colour(rng) - rgb[region].mean(axis=0)
        rgb[panel_indices] += (
            generate_smooth_noise(xyz[panel_indices], 0.4, rng)
            @ (np.eye(3) + 1)
            * (fixture.colour_variation / 2.5 * rng.uniform(0.3, 1.2))
        )
        is_kept = np.ones(len(xyz), bool)
        is_kept[panel_indices] = (
            generate_smooth_noise(xyz[panel_indices], 0.7, rng)[:, 0] > 4 * fixture.max_dropout * rng.random() - 2.1
        )
        return LabelledScene(xyz, rgb, labels, instances).select_points(is_kept)
