"""The approximate surface area of an indoor scan, for cost estimates."""

import numpy as np

from pointserve.cloud import Cloud
from pointserve.geometry.density import estimate_surface_area, sample_in_metres
from pointserve.indoor.units import guess_unit_length_m


def estimate_indoor_area(cloud: Cloud, units: str | None) -> float:
    """Return the area of the scan's surfaces in square metres. Undeclared units are guessed from its height."""
    sample = sample_in_metres(cloud, units)
    if len(sample) and not (units or cloud.units):
        thinnest_extent = np.ptp(np.percentile(sample, [5, 95], axis=0), axis=0).min()
        sample = sample * guess_unit_length_m(thinnest_extent)
    return estimate_surface_area(sample)
