"""Resolving a cloud's declared units, up axis and CRS.

A request option takes precedence over the file's metadata. Each task estimates whatever neither declares.
"""

from typing import NamedTuple

import numpy as np

from pointserve.cloud import Array, Cloud
from pointserve.geometry.crs import compute_local_transform, get_unit_length_m
from pointserve.geometry.transforms import METRES_PER_UNIT


class DeclaredFrame(NamedTuple):
    """A field is None if neither the request nor the file declares it."""

    units: str | None
    up: str | None
    height_units: str | None  # of z, if they differ
    crs: str | None = None
    repeatable_units: str | None = None  # the `units` option that gives the same frame; None if there is none

    def compute_transform(self, centre: Array, default_units: str = "m") -> Array:
        """Return the 3×3 matrix from the cloud's offsets near `centre` to metres.

        `default_units` applies if no units are declared. A geocentric cloud is also rotated, so that z is up.
        """
        units = self.units or default_units
        horizontal_m = 1.0 if units == "degrees" else get_unit_length_m(units)
        vertical_m = get_unit_length_m(self.height_units) if self.height_units else horizontal_m
        unit_lengths_m = np.array([horizontal_m, horizontal_m, vertical_m])
        return compute_local_transform(self.crs, centre, unit_lengths_m) if self.crs else np.diag(unit_lengths_m)

    def is_plain_scale(self, xyz: Array) -> bool:
        """Return whether `compute_transform` only scales every axis by one of the values in `METRES_PER_UNIT`."""
        if self.height_units or (self.units or "m") not in METRES_PER_UNIT:
            return False
        if not self.crs:
            return True
        return np.array_equal(
            self.compute_transform(estimate_centre(xyz)), np.eye(3) * METRES_PER_UNIT[self.units or "m"]
        )


def resolve_declared_frame(cloud: Cloud, units: str | None, up: str | None) -> DeclaredFrame:
    """Combine the `units` and `up` options with the cloud's metadata.

    A linear `units` sets all three axes, or only z if the cloud's x and y are in fact degrees.
    """
    declared_units, height_units, crs = cloud.units, cloud.height_units, cloud.crs
    if cloud.units == "degrees" and units not in (None, "degrees") and _has_geographic_extent(cloud.xyz):
        height_units = units
    elif units and not units == cloud.units == "degrees":
        declared_units, height_units, crs = units, None, crs if units == cloud.units else None
    if declared_units == "degrees":
        crs = crs or "EPSG:4326"
    is_repeatable = declared_units == "degrees" or (declared_units in METRES_PER_UNIT and not height_units)
    up = "z" if crs and not up else up or cloud.up
    return DeclaredFrame(declared_units, up, height_units, crs, units or (declared_units if is_repeatable else None))


def estimate_centre(xyz: Array) -> Array:
    """Return the float64 median of a sample of the finite points other than (0, 0, 0), or the origin if none."""
    sample = xyz[:: len(xyz) // 1000 + 1]
    sample = sample[np.isfinite(sample).all(axis=1) & sample.any(axis=1)]
    return np.asarray(np.median(sample.astype(float), axis=0)) if len(sample) else np.zeros(3)


def _has_geographic_extent(xyz: Array) -> bool:
    sample, centre = xyz[:: len(xyz) // 1000 + 1, :2], estimate_centre(xyz)[:2]
    return bool(abs(centre[0]) <= 360 and abs(centre[1]) <= 90 and np.mean(np.abs(sample - centre) < 0.1) > 0.5)
