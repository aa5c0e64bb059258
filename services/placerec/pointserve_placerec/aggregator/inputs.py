"""Building the aggregator's input from a cloud's codes."""

import numpy as np

from pointserve.cloud import Array
from pointserve.geometry.transforms import transform_points
from pointserve_placerec.compressor.codes import Codes
from pointserve_placerec.preprocessing.bev import rotate_xy
from pointserve_placerec.preprocessing.ground import MAX_GROUND_HEIGHT_M, MAX_VISUAL_HEIGHT_M, GroundAlignedCloud
from pointserve_placerec.search.descriptor import DESCRIPTOR_RADIUS_M

ROW_COUNT = 256


def select_non_ground_codes(codes: Codes, scene: GroundAlignedCloud) -> Array:
    """Return rows of x, y, height and features. Ground codes are the majority, and are not distinctive."""
    ground_z = (scene.xyz[::8, 2] - scene.heights[::8])[np.isfinite(scene.heights[::8])]
    xyz = transform_points(codes.xyz, scene.frame)
    xyz[:, 2] -= np.median(ground_z) if len(ground_z) else 0
    return np.column_stack([xyz, codes.features]).compress(
        (xyz[:, 2] > MAX_GROUND_HEIGHT_M) & (xyz[:, 2] < MAX_VISUAL_HEIGHT_M), axis=0
    )


def build_aggregator_input(non_ground_codes: Array, wall_yaw: float) -> Array:
    """Return (2, ROW_COUNT, 3 + F) resampled codes: rotated by -`wall_yaw`, and by a further 180°."""
    rows = non_ground_codes[np.hypot(non_ground_codes[:, 0], non_ground_codes[:, 1]) < DESCRIPTOR_RADIUS_M]
    if not len(rows):
        rows = np.zeros((1, non_ground_codes.shape[1]))
    orientations = np.stack([rows[np.arange(ROW_COUNT) * len(rows) // ROW_COUNT]] * 2).astype(np.float32)
    orientations[0, :, :2] = rotate_xy(orientations[0], -wall_yaw)[:, :2] / 10
    orientations[1, :, :2] = -orientations[0, :, :2]
    return orientations
