"""Ground alignment: levelling and centring a cloud, and computing each point's height above the local ground."""

from typing import NamedTuple

import numpy as np

from pointserve.cloud import Array
from pointserve.geometry.ground import GroundPlane, fit_ground_plane
from pointserve.geometry.transforms import make_rigid_transform, transform_points
from pointserve.runtime.jit import jit

MATCH_RADIUS_M = 40.0  # points farther from the centre are not matched
MAX_GROUND_HEIGHT_M = 0.35  # includes kerbs and grass
MAX_VISUAL_HEIGHT_M = 3.0  # higher camera points are dropped, since the map's LiDAR may not reach them
MIN_GROUND_SUPPORT = 0.45  # the plane's inlier fraction; hedges and walls alone give less
_CELL_M = 0.5
_GRID_SIZE = int(2 * MATCH_RADIUS_M / _CELL_M) + 4
_MIN_LEVELLED_TILT_DEG = 4.0  # heights are local, so a smaller tilt needs no correction


class GroundAlignedCloud(NamedTuple):
    xyz: Array  # (N, 3) float32
    heights: Array  # (N,) metres above the local ground; NaN for an excluded point
    frame: Array  # 4×4, from the input cloud's frame to that of `xyz`

    def get_non_ground_points(self) -> Array:
        return self.xyz.compress(self.heights > MAX_GROUND_HEIGHT_M, axis=0)


def align_to_ground(xyz: Array, centre: Array | None = None, is_sparse: bool = False) -> GroundAlignedCloud:
    """Centre and level `xyz`, keeping the point order. Points beyond MATCH_RADIUS_M get a height of NaN.

    An `is_sparse` cloud has few ground points, so its heights are measured from one plane.
    """
    frame = make_rigid_transform(np.eye(3), np.zeros(3) if centre is None else -centre)
    xyz = xyz if centre is None else transform_points(xyz, frame)
    lowest_indices = _find_lowest_points(xyz)
    ground = _fit_ground_to_lowest(xyz, lowest_indices)
    if ground and (
        is_sparse or (ground.tilt_deg > _MIN_LEVELLED_TILT_DEG and ground.inlier_fraction > MIN_GROUND_SUPPORT)
    ):
        frame = make_rigid_transform(ground.compute_levelling_rotation()) @ frame
        xyz = transform_points(xyz, ground.compute_levelling_rotation())
        lowest_indices = _find_lowest_points(xyz)
    heights = _compute_heights(xyz, lowest_indices)
    if is_sparse and (lowest_indices >= 0).any():
        plane_heights = xyz[:, 2] - (
            -ground.height if ground else np.percentile(xyz[lowest_indices[lowest_indices >= 0], 2], 10)
        )
        heights = np.where(np.isfinite(heights) & (plane_heights < MAX_VISUAL_HEIGHT_M), plane_heights, np.nan).astype(
            np.float32
        )
    return GroundAlignedCloud(xyz, heights, frame)


def compute_heights(xyz: Array) -> Array:
    """Return each point's height above the local ground, or NaN beyond MATCH_RADIUS_M. `xyz` is already level."""
    return _compute_heights(xyz, _find_lowest_points(xyz))


def find_ground(xyz: Array) -> GroundPlane | None:
    return _fit_ground_to_lowest(xyz, _find_lowest_points(xyz))


def _fit_ground_to_lowest(xyz: Array, lowest_indices: Array) -> GroundPlane | None:
    central_cells = lowest_indices[_GRID_SIZE // 4 : -_GRID_SIZE // 4, _GRID_SIZE // 4 : -_GRID_SIZE // 4]
    indices = central_cells[central_cells >= 0]
    return fit_ground_plane(xyz[indices[:: 1 + len(indices) // 700]])


@jit
def _find_lowest_points(xyz: Array) -> Array:
    """Return the index of each grid cell's lowest point, or -1 for an empty cell."""
    indices = np.full((_GRID_SIZE, _GRID_SIZE), -1, np.int32)
    for i in range(len(xyz)):
        if xyz[i, 0] ** 2 + xyz[i, 1] ** 2 < MATCH_RADIUS_M**2:
            a, b = int(xyz[i, 0] / _CELL_M + _GRID_SIZE / 2), int(xyz[i, 1] / _CELL_M + _GRID_SIZE / 2)
            if indices[a, b] < 0 or xyz[i, 2] < xyz[indices[a, b], 2]:
                indices[a, b] = i
    return indices


@jit
def _compute_heights(xyz: Array, lowest_indices: Array) -> Array:
    """Return each point's height above the lowest point of its 3×3 cells, which needs no planar or visible ground."""
    ground_z = np.full(lowest_indices.shape, np.inf, np.float32)
    for a in range(1, _GRID_SIZE - 1):
        for b in range(1, _GRID_SIZE - 1):
            if lowest_indices[a, b] >= 0:
                z = xyz[lowest_indices[a, b], 2]
                for c in range(a - 1, a + 2):
                    for d in range(b - 1, b + 2):
                        ground_z[c, d] = min(ground_z[c, d], z)
    heights = np.full(len(xyz), np.nan, np.float32)
    for i in range(len(xyz)):
        if xyz[i, 0] ** 2 + xyz[i, 1] ** 2 < MATCH_RADIUS_M**2:
            heights[i] = (
                xyz[i, 2]
                - ground_z[int(xyz[i, 0] / _CELL_M + _GRID_SIZE / 2), int(xyz[i, 1] / _CELL_M + _GRID_SIZE / 2)]
            )
    return heights
