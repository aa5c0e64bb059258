"""Casting a spinning LiDAR's rays at upright boxes on the plane z = 0."""

import numpy as np

from pointserve.cloud import Array
from pointserve.runtime.jit import jit

GROUND_INDEX = -1


def cast_rays(origins: Array, directions: Array, boxes: Array, max_range_m: float) -> tuple[Array, Array]:
    """Return each ray's range, infinite if it hits nothing, and the index of its box or `GROUND_INDEX`.

    `origins` is (columns, 3) and `directions` (columns, beams, 3): the beams of a column lie in one plane. A row of
    `boxes` is x, y, z of the centre, length, width, height and yaw.
    """
    with np.errstate(divide="ignore"):
        ranges = np.where(directions[..., 2] < 0, -origins[:, 2:] / directions[..., 2], np.inf)
    box_indices = np.full(ranges.shape, GROUND_INDEX, np.int32)
    plane_normals = np.cross(directions[:, 0], directions[:, -1])
    plane_normals /= np.linalg.norm(plane_normals, axis=1, keepdims=True)
    radii = np.linalg.norm(boxes[:, 3:6], axis=1) / 2
    plane_distances = plane_normals @ boxes[:, :3].T - np.sum(plane_normals * origins, axis=1, keepdims=True)
    is_in_range = np.linalg.norm(boxes[:, :3] - origins[0], axis=1) < max_range_m + radii
    pairs = np.argwhere((np.abs(plane_distances) < radii) & is_in_range)
    origins, directions, boxes, pairs = map(np.ascontiguousarray, (origins, directions, boxes, pairs))
    _intersect_boxes(origins, directions, boxes, pairs, ranges, box_indices)
    ranges[ranges > max_range_m] = np.inf
    return ranges, box_indices


@jit
def _intersect_boxes(
    origins: Array, directions: Array, boxes: Array, pairs: Array, ranges: Array, box_indices: Array
) -> None:
    for pair in range(len(pairs)):
        column, box = pairs[pair, 0], pairs[pair, 1]
        cos, sin = np.cos(boxes[box, 6]), np.sin(boxes[box, 6])
        x, y = origins[column, 0] - boxes[box, 0], origins[column, 1] - boxes[box, 1]
        origin = (cos * x + sin * y, cos * y - sin * x, origins[column, 2] - boxes[box, 2])
        for beam in range(directions.shape[1]):
            x, y = directions[column, beam, 0], directions[column, beam, 1]
            direction = (cos * x + sin * y, cos * y - sin * x, directions[column, beam, 2])
            entry_range, exit_range = 0.0, ranges[column, beam]
            for axis in range(3):
                inverse = 1 / direction[axis]
                centre, extent = -origin[axis] * inverse, abs(boxes[box, 3 + axis] / 2 * inverse)
                entry_range, exit_range = max(entry_range, centre - extent), min(exit_range, centre + extent)
            if 0 < entry_range < exit_range:
                ranges[column, beam], box_indices[column, beam] = entry_range, box
