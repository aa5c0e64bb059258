"""Approximate point spacing and surface area from a fixed-size sample, for cost estimates only."""

import numpy as np
from scipy.spatial import KDTree

from pointserve.cloud import Array, Cloud
from pointserve.geometry.coordinate_frame import resolve_declared_frame
from pointserve.geometry.sampling import RANDOM_SAMPLE_SIZE, sample_random_indices

MEDIAN_SPACING_FACTOR = 0.47  # the median nearest-neighbour distance of a 2D Poisson process of unit density
MAX_COORDINATE = 1e12


def is_valid_point(xyz: Array) -> Array:
    """Return False for NaN, overflowing coordinates and a sensor's (0, 0, 0). The last axis holds x, y and z."""
    with np.errstate(over="ignore", invalid="ignore"):
        l1_norm = np.abs(xyz) @ np.ones(3, xyz.dtype)
    is_valid: Array = (l1_norm > 0) & (l1_norm < MAX_COORDINATE)
    return is_valid


def compute_metric_transform(cloud: Cloud, units: str | None, sample: Array) -> Array:
    """Return the matrix that right-multiplies offsets near `sample` into metres, which are the default units."""
    if not (units or cloud.units or cloud.crs or cloud.height_units):
        return np.eye(3)
    return resolve_declared_frame(cloud, units, None).compute_transform(sample[0].astype(float)).T


def sample_in_metres(cloud: Cloud, units: str | None) -> Array:
    """Return up to `RANDOM_SAMPLE_SIZE` distinct valid points, relative to the first of them."""
    sample = cloud.xyz[sample_random_indices(len(cloud))] if len(cloud) > RANDOM_SAMPLE_SIZE else cloud.xyz
    sample = sample[is_valid_point(sample)].astype(float)
    if not len(sample):
        return sample
    sample = sample[np.unique(sample @ [1, np.e, np.pi], return_index=True)[1]]
    offsets: Array = (sample - sample[0]) @ compute_metric_transform(cloud, units, sample)
    return offsets[np.isfinite(offsets).all(axis=1)]


def estimate_surface_area(sample: Array) -> float:
    """Return the area of the surfaces from which `sample` was drawn, assuming a uniform density."""
    if len(sample) < 2:
        return 0.0
    distances = KDTree(sample, balanced_tree=False, compact_nodes=False).query(sample[::4], 2)[0]
    return len(sample) * float(np.median(distances[:, 1]) / MEDIAN_SPACING_FACTOR) ** 2
