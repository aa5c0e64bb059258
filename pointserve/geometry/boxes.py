"""Minimum-area bounding boxes with one vertical axis."""

from typing import Any, NamedTuple

import numpy as np

from pointserve.cloud import Array
from pointserve.geometry.transforms import compute_bounds, find_min_area_yaw, make_yaw_rotation, transform_points


class GravityAlignedBox(NamedTuple):
    """One box, or several along a leading axis of each field."""

    centre: Array
    size: Array
    axes: Array  # rows: the long side, the short side, and up

    def transform_to_input(self, matrix: Array, origin: Array) -> "GravityAlignedBox":
        """Transform this box, which bounds `matrix @ (point - origin)`, to the frame of the input points.

        Its corners map exactly, so its axes are not perpendicular where `matrix` scales x and y differently.
        """
        inverse = np.linalg.inv(matrix).T
        axes = self.axes @ inverse
        lengths = np.linalg.norm(axes, axis=-1)
        return GravityAlignedBox(self.centre @ inverse + origin, self.size * lengths, axes / lengths[..., None])

    def compute_corners(self) -> Array:
        """Return the (..., 8, 3) corners. Bit k of a corner's index selects its side along axis k."""
        signs = (np.arange(8)[:, None] >> np.arange(3) & 1) - 0.5
        corners: Array = self.centre[..., None, :] + signs @ (self.size[..., None] * self.axes)
        return corners

    def to_json(self) -> dict[str, list[Any]]:
        """Return the fields of the response schema `Box`."""
        return {name: (values.astype(float).round(8) + 0.0).tolist() for name, values in self._asdict().items()}


def fit_gravity_aligned_box(xyz: Array) -> GravityAlignedBox:
    """Return the box of minimum footprint area around `xyz`, which has z up."""
    axes, origin = make_yaw_rotation(-(find_min_area_yaw(xyz) % np.pi)), compute_bounds(xyz)[0].astype(float)
    low, high = compute_bounds(transform_points(xyz, axes, origin))
    return GravityAlignedBox(origin + (low + high) / 2 @ axes, high - low, axes)
