"""A synthetic room, for demos and warm-up. Never use it to measure accuracy."""

from collections.abc import Iterator
from functools import lru_cache

import numpy as np

from pointserve.cloud import Cloud
from pointserve.synthetic.box_shapes import Box, make_chair_boxes, make_table_boxes, sample_box_surfaces

WOOD_COLOUR, FABRIC_COLOUR = (140, 100, 60), (70, 80, 110)


def _iter_surfaces() -> Iterator[tuple[list[Box], tuple[int, int, int]]]:
    """Yield the boxes and colour of the floor, the walls, a table, two chairs and a sofa."""
    yield [((0, 0, 0), (5, 4, 0))], (150, 130, 110)
    yield [((0, 0, 0), (5, 0, 2.4)), ((0, 4, 0), (5, 4, 2.4)), ((0, 0, 0), (0, 4, 2.4))], (215, 210, 200)
    yield make_table_boxes(1.8, 1.6), WOOD_COLOUR
    for x in (1.9, 2.7):
        yield make_chair_boxes(x, 0.8), FABRIC_COLOUR
    yield [((0.1, 1, 0), (1, 3, 0.42)), ((0.1, 1, 0.42), (0.35, 3, 0.85))], (120, 60, 55)


@lru_cache(4)
def generate_cloud(size_fraction: float = 1.0) -> Cloud:
    """Return a room of about 50,000 × `size_fraction` points."""
    rng, surfaces, colours = np.random.default_rng(0), [], []
    for boxes, colour in _iter_surfaces():
        surfaces.append(sample_box_surfaces(boxes, 700 * size_fraction, rng))
        colours.append((colour + rng.normal(0, 6, surfaces[-1].shape)).astype(np.uint8))
    xyz = np.concatenate(surfaces)
    return Cloud((xyz + rng.normal(0, 0.004, xyz.shape)).astype(np.float32), rgb=np.concatenate(colours))
