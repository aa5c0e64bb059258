"""Synthetic furniture made of axis-aligned boxes."""

from itertools import product

import numpy as np

from pointserve.cloud import Array

Box = tuple[tuple[float, float, float], tuple[float, float, float]]  # two opposite corners, in metres


def sample_box_surfaces(boxes: list[Box], points_per_m2: float, rng: np.random.Generator) -> Array:
    """Sample the faces of `boxes` uniformly. A box of zero thickness has one face."""
    faces = []
    for (low, high), axis in product(np.array(boxes, float), range(3)):
        for face_position in {low[axis], high[axis]}:
            faces.append(rng.uniform(low, high, (round(np.delete(high - low, axis).prod() * points_per_m2), 3)))
            faces[-1][:, axis] = face_position
    return np.concatenate(faces)


def make_table_boxes(x: float, y: float, width: float = 1.5, depth: float = 0.8, height: float = 0.74) -> list[Box]:
    legs = product((x, x + width - 0.04), (y, y + depth - 0.04))
    top = (x, y, height - 0.04), (x + width, y + depth, height)
    return [top, *(((a, b, 0.0), (a + 0.04, b + 0.04, height - 0.04)) for a, b in legs)]


def make_chair_boxes(x: float, y: float) -> list[Box]:
    return [*make_table_boxes(x, y, 0.44, 0.44, 0.46), ((x, y, 0.46), (x + 0.44, y + 0.04, 0.92))]
