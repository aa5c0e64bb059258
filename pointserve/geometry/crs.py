"""The linear map from a coordinate reference system (CRS) to local metres. pyproj loads only for clouds with a CRS."""

import re
from functools import cache, lru_cache
from typing import Any

import numpy as np

from pointserve.cloud import Array
from pointserve.errors import InvalidInput

MAX_WKT_LENGTH = 1 << 16
SCALE_TOLERANCE = 0.01  # a projection's scale error that is ignored. UTM's is under 0.001
EARTH_RADIUS_RANGE_M = 6.3e6, 6.45e6


@cache
def get_unit_lengths_m() -> dict[str, float]:
    """Return metres per unit for the names in `METRES_PER_UNIT`, then for EPSG's linear units in lower case."""
    from pyproj.database import get_units_map

    from pointserve.geometry.transforms import METRES_PER_UNIT

    return METRES_PER_UNIT | {name.lower(): unit.conv_factor for name, unit in get_units_map("EPSG", "linear").items()}


def get_unit_length_m(units: str) -> float:
    from pointserve.geometry.transforms import METRES_PER_UNIT  # here, so that `pointserve.formats` imports no numba

    return METRES_PER_UNIT[units] if units in METRES_PER_UNIT else get_unit_lengths_m()[units]


@lru_cache(32)
def parse_crs(text: str) -> Any:
    """Parse WKT or an EPSG code into a `pyproj.CRS`, or return None. PROJ strings are not parsed."""
    import pyproj

    text = text.strip("\0 \t\r\n")
    try:
        if re.fullmatch(r"EPSG:\d{1,6}(\+\d{1,6})?", text, re.IGNORECASE):
            return pyproj.CRS(text)
        if len(text) > MAX_WKT_LENGTH or "+init=" in text:
            return None
        crs = pyproj.CRS.from_wkt(text)
    except (pyproj.exceptions.CRSError, ValueError):
        return None
    return crs.source_crs if crs.is_bound else crs


def compute_local_transform(crs_text: str, centre: Array, unit_lengths_m: Array) -> Array:
    """Return the 3×3 matrix from offsets near `centre` to metres on the ground, with z up.

    `unit_lengths_m` is the nominal length of each axis's unit. It is used as is if `centre` is outside the CRS's
    domain.
    """
    crs, transform = parse_crs(crs_text), np.diag(unit_lengths_m)
    if crs.is_geocentric:
        is_on_earth = EARTH_RADIUS_RANGE_M[0] < np.linalg.norm(centre * unit_lengths_m) < EARTH_RADIUS_RANGE_M[1]
        return _compute_enu_rotation(centre * unit_lengths_m) @ transform if is_on_earth else transform
    if crs.is_geographic and not np.isfinite(jacobian := _compute_jacobian(crs_text, centre, 1e-6)).all():
        raise InvalidInput(f"x {centre[0]:.6g} and y {centre[1]:.6g} are not a longitude and a latitude; check `units`")
    if crs.is_geographic:
        transform[:2, :2] = np.diag(np.linalg.norm(jacobian, axis=0))
    elif crs.is_projected and np.isfinite(jacobian := _compute_jacobian(crs_text, centre, 1.0)).all():
        # The symmetric factor alone, so that the axes keep the grid's directions.
        _, scales, directions = np.linalg.svd(jacobian)
        if scales.min() > 0 and np.abs(scales / unit_lengths_m[0] - 1).max() > SCALE_TOLERANCE:
            transform[:2, :2] = directions.T * scales @ directions
    return transform


def _compute_jacobian(crs_text: str, centre: Array, step: float) -> Array:
    """Return metres east and north (rows) per unit of x and y (columns), or NaN if `centre` is outside the domain."""
    import pyproj

    try:
        to_geodetic, geod, degrees_per_unit = _create_geodetic_transformer(crs_text)
    except pyproj.exceptions.ProjError:  # a projection that PROJ does not implement
        return np.full((2, 2), np.nan)
    x, y = centre[0] + np.array([0, step, 0]), centre[1] + np.array([0, 0, step])
    longitudes, latitudes = np.array(to_geodetic.transform(x, y)) * degrees_per_unit
    if not (np.abs(longitudes) <= 360).all():
        return np.full((2, 2), np.nan)
    azimuths, _, distances_m = geod.inv(longitudes[[0, 0]], latitudes[[0, 0]], longitudes[1:], latitudes[1:])
    return np.asarray(np.array([np.sin(np.radians(azimuths)), np.cos(np.radians(azimuths))]) * distances_m / step)


@lru_cache(32)
def _create_geodetic_transformer(crs_text: str) -> tuple[Any, Any, float]:
    import pyproj

    crs = parse_crs(crs_text)
    horizontal_crs = crs.sub_crs_list[0] if crs.is_compound else crs
    horizontal_crs = horizontal_crs.source_crs if horizontal_crs.is_bound else horizontal_crs
    geodetic_crs = horizontal_crs.geodetic_crs
    transformer = pyproj.Transformer.from_crs(horizontal_crs, geodetic_crs, always_xy=True)
    return transformer, crs.get_geod(), float(np.degrees(geodetic_crs.axis_info[0].unit_conversion_factor))


def _compute_enu_rotation(position_m: Array) -> Array:
    """Return the rotation whose rows are east, north and up at a geocentric position."""
    longitude, latitude, _ = _create_geocentric_transformer().transform(*position_m, radians=True)
    east = np.array([-np.sin(longitude), np.cos(longitude), 0])
    up = np.array([np.cos(latitude) * np.cos(longitude), np.cos(latitude) * np.sin(longitude), np.sin(latitude)])
    return np.array([east, np.cross(up, east), up])


@cache
def _create_geocentric_transformer() -> Any:
    import pyproj

    return pyproj.Transformer.from_crs("EPSG:4978", "EPSG:4979", always_xy=True)
