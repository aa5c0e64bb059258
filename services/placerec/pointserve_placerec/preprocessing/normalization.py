"""Converting an input cloud to metres with z up."""

from typing import Any, NamedTuple

import numpy as np

from pointserve.cloud import Array, Cloud
from pointserve.errors import InvalidInput
from pointserve.geometry.coordinate_frame import resolve_declared_frame
from pointserve.geometry.sampling import sample_indices_by_hash
from pointserve.geometry.transforms import TO_Z_UP, compute_finite_mask, transform_points
from pointserve_placerec.compressor.codes import MAX_COORDINATE_M
from pointserve_placerec.preprocessing.ground import MATCH_RADIUS_M, find_ground
from pointserve_placerec.preprocessing.orientation import compute_levelling, estimate_up_direction, find_nearest_axis
from pointserve_placerec.schemas import LocateOptions

SAMPLE_SIZE, MIN_POINT_COUNT = 8000, 10
TYPICAL_RANGE_M = 12.0  # the median range of a vehicle's scan


class NormalizedCloud(NamedTuple):
    xyz: Array  # (N, 3) float32, finite and within MAX_COORDINATE_M
    settings: dict[str, Any]  # units and up
    warnings: list[str]
    rotation: Array  # 3×3, from the input axes to those of `xyz`


def estimate_units(spread: float) -> str:
    """Return the units implied by `spread`, the median distance of a scan's points from their median."""
    return "mm" if spread > 1500 else "cm" if spread > 150 else "m"


def normalize_cloud(
    cloud: Cloud, options: LocateOptions, camera_height: float | None = None, is_query: bool = False
) -> NormalizedCloud:
    """Return the valid points of `cloud` in metres with z up.

    If `camera_height` is set, the scale is estimated from the ground plane. A query is levelled at any tilt. A submap
    is only rotated to its nearest axis, since its codes store only that axis.
    """
    x, y, z = cloud.xyz.T
    # Sensors write (0, 0, 0) for a missing return.
    is_valid = compute_finite_mask(cloud.xyz) & ((x != 0) | (y != 0) | (z != 0))
    xyz, warnings = cloud.xyz if is_valid.all() else cloud.xyz[is_valid], list(cloud.warnings)
    sample = xyz[sample_indices_by_hash(xyz, SAMPLE_SIZE)].astype(float).clip(-1e30, 1e30)
    if len(sample) < MIN_POINT_COUNT:
        raise InvalidInput(
            f"the cloud has {len(sample)} usable points and the minimum is {MIN_POINT_COUNT}; send a full scan"
        )
    centre = np.median(sample, axis=0)
    spread = float(np.median(np.linalg.norm(sample - centre, axis=1)))
    declared = resolve_declared_frame(cloud, options.units, options.up)
    units = declared.units or estimate_units(spread)
    to_metres = (
        np.eye(3) * TYPICAL_RANGE_M / max(spread, 1e-9) if camera_height else declared.compute_transform(centre, units)
    )
    if (offset_m := np.linalg.norm(to_metres @ centre)) > 2 * MATCH_RADIUS_M:
        raise InvalidInput(
            f"the cloud is centred {offset_m:,.0f} m from its origin; send points in the sensor's own frame, "
            "and give a submap's position in the map as its pose"
        )
    metric_sample = sample @ to_metres.T
    direction = None if camera_height or options.source == "visual" else estimate_up_direction(metric_sample[:3000])
    up = declared.up or (_estimate_up_axis(metric_sample) if direction is None else find_nearest_axis(direction))
    rotation = TO_Z_UP[up]
    if is_query and direction is not None and rotation[2] @ direction > -0.5:
        rotation = compute_levelling(direction, up)
    if camera_height:
        to_metres *= _estimate_scale(transform_points(sample, TO_Z_UP[up] @ to_metres), camera_height)
    elif units != "m" and not declared.units:
        warnings.append(f"the points seem to be in {units}; if they are not, send units")
    if up != "z" and not declared.up:
        warnings.append(f"the cloud's up axis seems to be {up}; if it is not, send up")
    xyz = transform_points(xyz, rotation @ to_metres)
    max_coordinates = np.maximum(np.maximum(np.abs(xyz[:, 0]), np.abs(xyz[:, 1])), np.abs(xyz[:, 2]))
    if (far_count := int((max_coordinates >= MAX_COORDINATE_M).sum())) > len(xyz) - MIN_POINT_COUNT:
        raise InvalidInput(
            f"{far_count:,} of {len(xyz):,} points are more than {MAX_COORDINATE_M:.0f} m from the sensor; check units"
        )
    if far_count:
        warnings.append(f"{far_count:,} points more than {MAX_COORDINATE_M:.0f} m from the sensor were dropped")
    return NormalizedCloud(
        xyz.compress(max_coordinates < MAX_COORDINATE_M, axis=0),
        {"units": declared.repeatable_units if declared.units else units, "up": up},
        warnings,
        rotation,
    )


def _estimate_up_axis(sample: Array) -> str:
    """Return z, unless `sample` is much flatter along x or y. The ground plane then decides the sign."""
    low, high = np.percentile(sample, [5, 95], axis=0)
    axis = int(np.argmin(high - low))
    if (high - low)[axis] > 0.4 * (high - low)[2]:
        return "z"
    inlier_fractions = {}
    for up in ("xy"[axis], "-" + "xy"[axis]) if axis < 2 else ():
        if (ground := find_ground(transform_points(sample, TO_Z_UP[up]))) and ground.height > 0:
            inlier_fractions[up] = ground.inlier_fraction
    return max(inlier_fractions, key=inlier_fractions.__getitem__, default="z")


def _estimate_scale(xyz: Array, camera_height: float) -> float:
    """Return the factor that puts the ground plane `camera_height` metres below the origin."""
    ground = find_ground(xyz)
    if not ground or ground.height < 0.1:
        raise InvalidInput(
            "no road plane was found below the camera, so camera_height gives no scale; send a cloud in metres"
        )
    return camera_height / ground.height
