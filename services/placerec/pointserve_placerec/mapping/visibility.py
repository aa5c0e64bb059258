"""Finding the points of moving objects: another scan's rays pass through where they were."""

from collections.abc import Sequence

import numpy as np
from scipy.ndimage import minimum_filter1d

from pointserve.cloud import Array
from pointserve.geometry.poses import invert_pose
from pointserve.geometry.transforms import transform_points

ROW_COUNT, COLUMN_COUNT = 720, 480  # over 180° of elevation and 360° of azimuth
MAX_BEAM_SPACING_ROWS = 10
FREE_MARGIN_M, FREE_MARGIN_RATIO = 0.3, 0.01
MAX_SURFACE_OFFSET_M = 0.5
MIN_FREE_VOTE_COUNT = 2


class FreeSpace:
    """The range up to which one scan saw nothing, in each direction.

    That is the nearest return of the beams on every side of the direction, so that a surface at a grazing angle, or
    the edge of an object, is not free.
    """

    def __init__(self, xyz: Array) -> None:
        rows, columns, ranges = _project_points(xyz)
        self._ranges = np.zeros((ROW_COUNT, COLUMN_COUNT), np.float32)
        if not len(xyz):
            return
        first_row, margin = rows.min(), MAX_BEAM_SPACING_ROWS
        row_count = rows.max() + 1 - first_row
        image = np.full((row_count + 2 * margin, COLUMN_COUNT), np.inf, np.float32)
        np.minimum.at(image.ravel(), (rows - first_row + margin) * COLUMN_COUNT + columns, ranges)
        nearest = image[margin:-margin].copy()
        for sign in (-1, 1):
            neighbours = np.full_like(nearest, np.inf)
            for offset in range(margin, 0, -1):
                shifted = image[margin + sign * offset :][:row_count]
                np.copyto(neighbours, shifted, where=np.isfinite(shifted))
            np.minimum(nearest, neighbours, out=nearest)
        nearest = minimum_filter1d(nearest, 3, axis=1, mode="wrap")
        self._ranges[first_row : first_row + row_count] = np.where(np.isfinite(nearest), nearest, 0)

    def classify_points(self, xyz: Array) -> tuple[Array, Array]:
        """Return the masks of the points that the scan saw through, and of those that are on a surface that it saw."""
        rows, columns, ranges = _project_points(xyz)
        clearances = self._ranges.take(rows * COLUMN_COUNT + columns) - ranges
        is_free = clearances > FREE_MARGIN_M + FREE_MARGIN_RATIO * ranges
        return is_free, ~is_free & (clearances > -MAX_SURFACE_OFFSET_M)


def find_moving_points(xyz: Array, views: Sequence[tuple[FreeSpace, Array]]) -> Array:
    """Return the mask of the points that more scans saw through than saw. Each view has its pose in `xyz`'s frame."""
    free_votes, occupied_votes = np.zeros((2, len(xyz)), np.int16)
    for free_space, pose in views:
        is_free, is_occupied = free_space.classify_points(transform_points(xyz, invert_pose(pose)))
        free_votes += is_free
        occupied_votes += is_occupied
    min_vote_count = MIN_FREE_VOTE_COUNT if len(views) > 3 else 1
    is_moving: Array = (free_votes >= min_vote_count) & (free_votes >= occupied_votes)
    return is_moving


def _project_points(xyz: Array) -> tuple[Array, Array, Array]:
    x, y, z = np.ascontiguousarray(xyz.T, np.float32)
    squared = x * x + y * y
    rows = ((np.arctan2(z, np.sqrt(squared)) / np.pi + 0.5) * ROW_COUNT).astype(np.int32).clip(0, ROW_COUNT - 1)
    columns = ((np.arctan2(y, x) / (2 * np.pi) + 0.5) * COLUMN_COUNT).astype(np.int32).clip(0, COLUMN_COUNT - 1)
    return rows, columns, np.sqrt(squared + z * z)
