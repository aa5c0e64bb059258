"""Reading the coordinate reference system (CRS) that a file declares, from WKT, an EPSG code or GeoTIFF keys."""

import re
from dataclasses import replace
from functools import cache, lru_cache
from typing import Any, NamedTuple

from pointserve.cloud import Cloud
from pointserve.geometry.crs import get_unit_lengths_m, parse_crs

# GeoTIFF keys, and values of the model key.
_MODEL, _GEODETIC_CRS, _PROJECTED_CRS, _LINEAR_UNITS = 1024, 2048, 3072, 3076
_VERTICAL_CRS, _VERTICAL_UNITS = 4096, 4099
_GEOGRAPHIC, _GEOCENTRIC = 2, 3
_WKT_RECORD_ID = 2112  # not 2111, a transform
# Tags of a unit in WKT, and of the vertical part. PROJ drops an ESRI VERTCS that is nested in its PROJCS.
_WKT_UNIT = re.compile(r'(?<!SCALE)UNIT\s*\[\s*"([^"]{0,99})"\s*,\s*(\d+\.?\d*(?:E[-+]?\d+)?)', re.I)
_WKT_VERTICAL = re.compile(r"VERT(?:_CS|CRS|CS)\s*\[", re.I)


class DeclaredCrs(NamedTuple):
    wkt: str | None = None
    units: str | None = None  # of x and y
    height_units: str | None = None
    is_geocentric: bool = False

    def apply_to(self, cloud: Cloud) -> Cloud:
        """Return `cloud` with this CRS, its units and its up axis."""
        if not self.units:
            return cloud
        mixed_units = self.height_units not in (None, self.units)
        warnings = [f"the file's CRS has x and y in {self.units} and z in {self.height_units}"] * mixed_units
        return replace(
            cloud,
            crs=self.wkt,
            units=self.units,
            height_units=self.height_units if mixed_units else None,
            up=None if self.is_geocentric else "z",
            warnings=(*cloud.warnings, *warnings),
        )


def read_las_crs(records: list[Any], prefers_wkt: bool) -> DeclaredCrs:
    """Read the CRS from LAS `records`.

    `prefers_wkt` is the header's WKT flag. Writers often leave it unset, so the other record type is the fallback.
    """
    texts = [record.string for record in records if record.record_id == _WKT_RECORD_ID and hasattr(record, "string")]
    from_wkt = [read_crs_text(text) for text in texts[:1]]
    from_keys = [_read_geotiff_keys(record.geo_keys) for record in records if hasattr(record, "geo_keys")][:1]
    candidates = from_wkt + from_keys if prefers_wkt else from_keys + from_wkt
    return next((candidate for candidate in candidates if candidate.units), DeclaredCrs())


@lru_cache(32)
def read_crs_text(text: str) -> DeclaredCrs:
    """Parse `text`, which is WKT or a code such as `EPSG:25832`."""
    horizontal_text, *vertical_text = _WKT_VERTICAL.split(text, maxsplit=1)
    if crs := parse_crs(text):
        declared = _to_declared_crs(crs, text if "[" in text else None)
    else:  # malformed WKT may still name its unit
        declared = DeclaredCrs(units=_find_wkt_unit(horizontal_text.partition("TARGETCRS")[0], -1))
    return declared._replace(height_units=declared.height_units or _find_wkt_unit("".join(vertical_text), 0))


def _to_declared_crs(crs: Any, wkt: str | None = None) -> DeclaredCrs:
    units = {
        axis.direction == "up": _resolve_unit(axis.unit_name, axis.unit_conversion_factor) for axis in crs.axis_info
    }
    horizontal_units = "degrees" if crs.is_geographic else units.get(False)
    # LAS 1.4 and its readers expect WKT 1, which cannot express a 3D CRS.
    wkt = wkt or crs.to_wkt("WKT2_2019" if len(crs.axis_info) > 2 and not crs.is_compound else "WKT1_GDAL")
    return DeclaredCrs(wkt, horizontal_units, units.get(True), crs.is_geocentric)


def _read_geotiff_keys(entries: list[Any]) -> DeclaredCrs:
    keys = {entry.id: entry.value_offset for entry in entries if not entry.tiff_tag_location}
    is_geodetic = keys.get(_MODEL) in (_GEOGRAPHIC, _GEOCENTRIC) or not keys.keys() & {_MODEL, _PROJECTED_CRS}
    code, vertical_code = keys.get(_GEODETIC_CRS if is_geodetic else _PROJECTED_CRS), keys.get(_VERTICAL_CRS)
    if keys.get(_MODEL) == _GEOCENTRIC and not ((crs := parse_crs(f"EPSG:{code}")) and crs.is_geocentric):
        code = 4978  # the key may name only the datum
    declared = read_crs_text(f"EPSG:{code}+{vertical_code}") if code and vertical_code else DeclaredCrs()
    declared = declared if declared.units else read_crs_text(f"EPSG:{code}")
    if is_geodetic and not declared.units and keys.keys() & {_MODEL, _GEODETIC_CRS}:
        declared = DeclaredCrs(units="degrees")
    # A unit key overrides the unit of its CRS, which then no longer describes the coordinates.
    if (units := _get_epsg_units().get(keys.get(_LINEAR_UNITS))) not in (None, declared.units) and not is_geodetic:
        declared = DeclaredCrs(None, units, declared.height_units)
    height_units = _get_epsg_units().get(keys.get(_VERTICAL_UNITS))
    return declared._replace(height_units=height_units or read_crs_text(f"EPSG:{vertical_code}").height_units)


@cache
def _get_epsg_units() -> dict[int | None, str | None]:
    from pyproj.database import get_units_map

    return {
        int(unit.code): _resolve_unit(name, unit.conv_factor) for name, unit in get_units_map("EPSG", "linear").items()
    }


def _find_wkt_unit(text: str, index: int) -> str | None:
    if not (units := _WKT_UNIT.findall(text)):
        return None
    name, factor = units[index]
    return "degrees" if name.lower().startswith("degree") else _resolve_unit(name, float(factor))


def _resolve_unit(name: str, length_m: float) -> str | None:
    """Return the short name of a linear unit, or None if it is unknown.

    A known `name` takes precedence over `length_m`, since some writers give the foot a length of 1. All variants of the
    foot, such as the US survey foot, are `ft`: they differ by a few parts per million.
    """
    lengths_m = get_unit_lengths_m()
    length_m = 0.3048 if re.search("f(oo|ee)t", name, re.I) else lengths_m.get(name.lower(), length_m)
    return next((unit for unit, known_m in lengths_m.items() if abs(known_m - length_m) < 1e-4 * known_m), None)
