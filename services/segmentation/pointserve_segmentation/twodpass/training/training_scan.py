"""A scan during augmentation. Its columns share one array, so that selecting points keeps them aligned."""

import numpy as np

from pointserve.cloud import Array

X, Y, Z, INTENSITY, LABEL, BEAM, INSTANCE, PIXEL_ROW, PIXEL_COLUMN = range(9)


def make_training_scan(points: Array, labels: Array, instances: Array | None = None) -> Array:
    """Return an (N, 9) training scan whose pixel columns are -1."""
    missing = np.full(len(points), -1)
    # Consecutive ids, since float32 cannot hold large ones.
    ids = missing if instances is None else np.where(instances < 0, -1, np.unique(instances, return_inverse=True)[1])
    return np.column_stack([points, labels, _estimate_beam_indices(points), ids, missing, missing]).astype(np.float32)


def _estimate_beam_indices(points: Array) -> Array:
    """Estimate each point's beam from the unwrapped azimuth if the scan is ordered by beam, else from elevation."""
    revolutions = np.abs(np.unwrap(np.arctan2(points[:, Y], points[:, X])) / (2 * np.pi))
    is_ordered = len(points) and 12 < revolutions[-1] < 140
    beams: Array = np.floor(revolutions if is_ordered else np.degrees(compute_elevation(points)) / 0.4 + 225)
    return beams


def compute_elevation(points: Array) -> Array:
    angle: Array = np.arctan2(points[:, Z], np.hypot(points[:, X], points[:, Y]))
    return angle


def rotate_about_z(xyz: Array, angle: float) -> Array:
    """Return a copy of `xyz` with its first two columns rotated by `angle`."""
    rotated, cos, sin = xyz.copy(), float(np.cos(angle)), float(np.sin(angle))
    rotated[:, X], rotated[:, Y] = cos * xyz[:, X] - sin * xyz[:, Y], sin * xyz[:, X] + cos * xyz[:, Y]
    return rotated
