"""Estimates `min_range`: the radius within which all returns are from the ego vehicle.

A roof or a bonnet is a nearly horizontal surface above the ground, under the sensor or on all sides of it. An obstacle
has vertical surfaces or reaches the ground. The radius never includes one, even if part of the vehicle then remains.
"""

import numpy as np
from scipy.ndimage import maximum_filter

from pointserve.cloud import Array, Cloud
from pointserve_segmentation.preprocessing import kernels
from pointserve_segmentation.preprocessing.scan_statistics import sample_cloud
from pointserve_segmentation.preprocessing.sensor import CroppedScan

MAX_RANGE_M = 3.0
MIN_RETURN_COUNT = 50
MAX_SAMPLE_SIZE = 100_000
CELL_SIZE_M = 0.1
MAX_BEAM_GAP_M = 0.2  # vertical, between adjacent returns from one surface
MIN_EXTENT_M = 0.14  # an obstacle's height in one cell: more than a windscreen's slope or a roof's range noise gives
MIN_ANGLE_RAD = 0.25  # that an obstacle subtends at the sensor's level
MAX_ROOF_EQUIPMENT_HEIGHT_M = 0.35  # cameras and antennas on a roof are shorter
ROOF_HALF_WIDTH_M, ROOF_DEPTH_M = 1.1, 0.3  # from the sensor; a surface beyond both is not roof equipment
OBSTACLE_MARGIN_CELLS = 3  # by which an obstacle's vertical surfaces are dilated
GROUND_CLEARANCE_M = 0.2
HOUSING_RADIUS_M = 0.3  # only the sensor's housing and mount can be this near
MOUNT_RADIUS_M = 0.5  # horizontal; a surface this near carries the sensor, as does one that surrounds it
MAX_RANGE_GAP_M = 0.5  # between parts of one vehicle, such as its roof and bonnet
RANGE_MARGIN_M = 0.05


def estimate_min_range(scan: CroppedScan, sensor_position: Array, ground_z: float) -> float:
    """Return the radius in metres, or 0 if `scan` has no ego-vehicle returns around `sensor_position`."""
    if scan.roof_count < MIN_RETURN_COUNT:
        return 0.0
    points = scan.inside_points
    indices = kernels.find_indices_in_bounds(points, sensor_position - MAX_RANGE_M, sensor_position + MAX_RANGE_M)
    x, y, z = (sample_cloud(Cloud(points.take(indices, axis=0)[:, :3]), MAX_SAMPLE_SIZE).xyz - sensor_position).T
    distances = np.sqrt(x * x + y * y)
    ranges = np.sqrt(distances * distances + z * z)
    is_obstacle = _find_obstacles(x, y, z, ranges > HOUSING_RADIUS_M, ground_z - sensor_position[2])
    obstacle_range_m = ranges[is_obstacle].min(initial=MAX_RANGE_M)
    is_candidate = ranges < obstacle_range_m
    is_roof = is_candidate & (distances < kernels.ROOF_RADIUS_M)
    if np.count_nonzero(is_roof) < MIN_RETURN_COUNT:
        return 0.0
    azimuths = np.sort(np.arctan2(y[is_roof], x[is_roof]))
    surrounds_sensor = np.diff(azimuths, append=azimuths[0] + 2 * np.pi).max() < np.pi
    if not surrounds_sensor and np.count_nonzero(distances[is_roof] < MOUNT_RADIUS_M) < MIN_RETURN_COUNT / 5:
        return 0.0
    outer_ranges = np.sort(ranges[is_candidate & (ranges >= ranges[is_roof].max())])
    vehicle_range_m = outer_ranges[np.argmax(np.diff(outer_ranges, append=np.inf) > MAX_RANGE_GAP_M)]
    return float(np.floor(100 * min(vehicle_range_m + RANGE_MARGIN_M, obstacle_range_m - 1e-3)) / 100)


def _find_obstacles(x: Array, y: Array, z: Array, is_external: Array, ground_z: float) -> Array:
    """Return the mask of `is_external` points in or beside a cell that holds ground or a vertical surface."""
    cells_per_side = int(2 * MAX_RANGE_M / CELL_SIZE_M) + 2
    i, j = (((values + MAX_RANGE_M) / CELL_SIZE_M).astype(int) for values in (x, y))
    indices = np.flatnonzero(is_external)
    # Heights are offset by cell, so that one sort separates both the cells and the surfaces within a cell.
    keys = (i[indices] * cells_per_side + j[indices]) * 4 * MAX_RANGE_M + z[indices]
    order = keys.argsort()
    is_gap = np.diff(keys[order], prepend=-np.inf, append=np.inf) > MAX_BEAM_GAP_M
    bottoms, tops = indices[order[is_gap[:-1]]], indices[order[is_gap[1:]]]
    extents, distances = z[tops] - z[bottoms], np.hypot(x[bottoms], y[bottoms])
    is_beside_roof = (distances > ROOF_HALF_WIDTH_M) & (z[bottoms] < -ROOF_DEPTH_M)
    min_extents = np.where(
        is_beside_roof, MIN_EXTENT_M, np.clip(MIN_ANGLE_RAD * distances, MIN_EXTENT_M, MAX_ROOF_EQUIPMENT_HEIGHT_M)
    )
    seeds = bottoms[(extents > min_extents) | (z[bottoms] < ground_z + GROUND_CLEARANCE_M)]
    has_obstacle = np.zeros((cells_per_side, cells_per_side), bool)
    has_obstacle[i[seeds], j[seeds]] = True
    is_obstacle: Array = maximum_filter(has_obstacle, 2 * OBSTACLE_MARGIN_CELLS + 1)[i, j] & is_external
    return is_obstacle
