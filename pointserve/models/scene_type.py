"""Estimating a cloud's scene type, so that it is routed only to a model that was trained on that type.

Each rule requires positive evidence. A cloud that matches none has no scene type, and any model may process it.
"""

from collections.abc import Collection
from dataclasses import replace

import numpy as np

from pointserve.cloud import Cloud
from pointserve.geometry.coordinate_frame import resolve_declared_frame
from pointserve.geometry.sampling import sample_points_by_hash
from pointserve.geometry.shape_statistics import ShapeStatistics
from pointserve.models.card import SceneType

SAMPLE_SIZE = 3000
MIN_SAMPLE_SIZE = 300
MAX_OBJECT_WIDTH_M = 2.5  # models of objects are often normalised to a width of 2
MIN_OUTDOOR_WIDTH_M = 22.0
MIN_OBJECT_SYMMETRY = 0.9  # three in four objects reach it; real scenes do not
MIN_SURVEY_POINT_COUNT = 10_000
MIN_GEOREFERENCED_OFFSET_M = 10_000

# Thresholds on `ShapeStatistics`. Every room or storey, except a small coloured room:
MIN_INDOOR_HEIGHT_M, MAX_INDOOR_HEIGHT_M = 1, 6
MIN_INDOOR_WIDTH_M, MAX_INDOOR_WIDTH_M = 3, 200
MIN_INDOOR_DEPTH_M, MIN_INDOOR_FLOOR_COVERAGE = 2, 0.25
# A ceiling:
MIN_CEILING_COVERAGE, MIN_FLOOR_COVERAGE_WITH_CEILING, MAX_BEV_DIMENSION_WITH_CEILING = 0.22, 0.4, 1.75
# A small coloured room:
MIN_SMALL_ROOM_HEIGHT_M, MAX_SMALL_ROOM_WIDTH_M = 0.5, 14
MIN_SMALL_ROOM_FLOOR_COVERAGE, MAX_SMALL_ROOM_SYMMETRY = 0.15, 0.85
# A storey:
MAX_STOREY_RANGE_FALLOFF, MIN_STOREY_FLOOR_COVERAGE, MAX_STOREY_BEV_DIMENSION = 1.75, 0.33, 1.6
# Any other room:
MAX_ROOM_WIDTH_TO_HEIGHT, MAX_ROOM_BEV_DIMENSION, MAX_SCENE_SYMMETRY = 5, 1.86, 0.8
# An empty room, which may be symmetric:
MIN_EMPTY_ROOM_HEIGHT_M, MAX_EMPTY_ROOM_HEIGHT_M, MIN_EMPTY_ROOM_DEPTH_M = 1.9, 4.5, 2.8
MIN_EMPTY_ROOM_FLOOR_COVERAGE, MAX_EMPTY_ROOM_BEV_DIMENSION = 0.5, 1.5
# A room that could also be an object:
MAX_ROOM_HEIGHT_TO_WIDTH, MAX_CABINET_WIDTH_M, MIN_TOP_COVERAGE = 0.6, 4, 0.1
MAX_AMBIGUOUS_SYMMETRY, MAX_CM_BEV_DIMENSION = 0.7, 1.7
# An airborne survey:
MIN_AIRBORNE_EVENNESS, MIN_MULTI_RETURN_EVENNESS, MIN_AIRBORNE_BEV_DIMENSION = 0.62, 0.45, 1.78
# A corridor or another clipped part of one. Mobile mapping is far denser along its track, in points per square metre:
MIN_MULTI_RETURN_FRACTION, MAX_AIRBORNE_DENSITY = 0.1, 200
MAX_HIGH_TO_LOW_DENSITY, MAX_HIGH_TO_MEDIAN_DENSITY = 15, 2.5


def estimate_scene_type(
    cloud: Cloud, units: str | None = None, expected: Collection[SceneType] = ()
) -> SceneType | None:
    """Return the scene type, or None. `units` is the request's option.

    If `expected` includes "object" or "indoor", a matching size is sufficient evidence for it.
    """
    if "object" in expected and units in (None, "m") and cloud.units in (None, "m") and len(cloud):
        stride = len(cloud) // MIN_SAMPLE_SIZE + 1  # cheaper than the hash, which reads every point
        with np.errstate(all="ignore"):
            extent = np.ptp(np.ascontiguousarray(cloud.xyz[::stride].T), axis=1).max()
        if extent < MAX_OBJECT_WIDTH_M:
            return "object"
    sample = sample_points_by_hash(cloud.xyz, SAMPLE_SIZE)
    if len(sample) < MIN_SAMPLE_SIZE:
        return None
    frame, shape = resolve_declared_frame(cloud, units, None), ShapeStatistics.from_sample(sample)
    is_georeferenced = bool(frame.crs) or np.abs(shape.centre[:2]).min() > MIN_GEOREFERENCED_OFFSET_M
    if frame.units:
        shape = replace(shape, points=frame.compute_transform(shape.centre) @ shape.points)
    _, depth, width = shape.extents
    if width < MAX_OBJECT_WIDTH_M and "object" in expected:
        return "object"
    if depth <= width / 500:  # a line, or degrees that are not declared
        return None
    if width < MAX_OBJECT_WIDTH_M:
        may_be_room = width >= 1 and (not expected or "indoor" in expected)  # an alcove, or one depth image
        return None if may_be_room and shape.symmetry < MIN_OBJECT_SYMMETRY else "object"
    if width < MIN_OUTDOOR_WIDTH_M and "indoor" in expected:
        return "indoor"
    if is_georeferenced and width >= MIN_OUTDOOR_WIDTH_M and _is_multi_return_survey(cloud, shape):
        return "airborne"
    is_measured = is_georeferenced or cloud.intensity is not None
    is_sweep = width >= MIN_OUTDOOR_WIDTH_M and _is_lidar_sweep(shape, is_measured)
    # A room in centimetres would be more than 100 units high.
    if is_sweep and "street" in expected and cloud.rgb is None and shape.extents[0] < 100:
        return "street"
    unit_lengths_m = [1] if frame.units else [1, 0.01, 0.001]
    if any(_is_indoor(cloud, shape, unit_m, "object" in expected) for unit_m in unit_lengths_m):
        return "indoor"
    if _has_ceiling(shape) and shape.planes.height < 8:  # a tunnel, a car park or a hall
        return None
    if is_sweep:
        return "street"
    if width >= MIN_OUTDOOR_WIDTH_M:
        if _is_airborne(cloud, shape, is_measured):
            return "airborne"
        if _is_street_map(shape, is_measured):
            return "street"
    is_compact = shape.extents[0] > width / 4
    return "object" if is_compact and not is_measured and shape.symmetry >= 0.96 else None


def _has_ceiling(shape: ShapeStatistics) -> bool:
    return (
        shape.planes.floor_coverage >= MIN_FLOOR_COVERAGE_WITH_CEILING
        and shape.planes.ceiling_coverage >= MIN_CEILING_COVERAGE
        and shape.bev_dimension < MAX_BEV_DIMENSION_WITH_CEILING
    )


def _is_indoor(cloud: Cloud, shape: ShapeStatistics, unit_m: float, expects_object: bool) -> bool:
    """Return whether the cloud is a room or a storey, if its unit is `unit_m` metres long."""
    is_coloured_in_metres = cloud.rgb is not None and unit_m == 1
    if is_coloured_in_metres and _is_small_room(shape, expects_object):
        return True
    if not _has_indoor_size_and_floor(shape, unit_m):
        return False
    if shape.extents[2] * unit_m >= MIN_OUTDOOR_WIDTH_M:  # a vehicle's LiDAR in a tunnel has no colour
        return is_coloured_in_metres and (_is_storey(shape) or _has_ceiling(shape))
    return _is_enclosed(cloud, shape, unit_m) and _is_room_not_object(shape, unit_m, expects_object)


def _is_small_room(shape: ShapeStatistics, expects_object: bool) -> bool:
    """`shape` is in metres. It is too small for a street and larger than most objects, so a small floor suffices."""
    thickness_m, _, width_m = shape.extents
    return bool(
        thickness_m >= MIN_SMALL_ROOM_HEIGHT_M
        and width_m < MAX_SMALL_ROOM_WIDTH_M
        and shape.planes.floor_coverage >= MIN_SMALL_ROOM_FLOOR_COVERAGE
        and (not expects_object or shape.symmetry < MAX_SMALL_ROOM_SYMMETRY)
    )


def _has_indoor_size_and_floor(shape: ShapeStatistics, unit_m: float) -> bool:
    thickness_m, depth_m, width_m = shape.extents * unit_m
    return bool(
        MIN_INDOOR_HEIGHT_M <= thickness_m <= MAX_INDOOR_HEIGHT_M
        and depth_m >= MIN_INDOOR_DEPTH_M
        and MIN_INDOOR_WIDTH_M <= width_m <= MAX_INDOOR_WIDTH_M
        and shape.planes.floor_coverage >= MIN_INDOOR_FLOOR_COVERAGE
    )


def _is_storey(shape: ShapeStatistics) -> bool:
    return (
        shape.range_falloff < MAX_STOREY_RANGE_FALLOFF
        and shape.planes.floor_coverage >= MIN_STOREY_FLOOR_COVERAGE
        and shape.bev_dimension < MAX_STOREY_BEV_DIMENSION
    )


def _is_enclosed(cloud: Cloud, shape: ShapeStatistics, unit_m: float) -> bool:
    """Require walls, and either a ceiling or, unless the cloud is from a LiDAR, a room's proportions."""
    thickness_m, _, width_m = shape.extents * unit_m
    has_colour = cloud.rgb is not None
    is_lidar = cloud.intensity is not None and not has_colour
    is_room_shaped = thickness_m > width_m / MAX_ROOM_WIDTH_TO_HEIGHT or (
        has_colour and width_m < MAX_SMALL_ROOM_WIDTH_M
    )
    return bool(
        (_has_ceiling(shape) or (not is_lidar and is_room_shaped)) and shape.bev_dimension <= MAX_ROOM_BEV_DIMENSION
    )


def _is_room_not_object(shape: ShapeStatistics, unit_m: float, expects_object: bool) -> bool:
    """Distinguish a room from an object of a similar size, which is usually more symmetric."""
    thickness_m, depth_m, width_m = shape.extents * unit_m
    if expects_object and thickness_m > MAX_ROOM_HEIGHT_TO_WIDTH * width_m:
        return False
    has_top = shape.planes.ceiling_coverage >= MIN_TOP_COVERAGE
    if unit_m == 0.01:  # an object in millimetres has this size too
        return shape.symmetry < MAX_AMBIGUOUS_SYMMETRY and shape.bev_dimension < MAX_CM_BEV_DIMENSION and not has_top
    if expects_object and has_top:  # a cabinet has a floor, walls and a top too
        return bool(width_m >= MAX_CABINET_WIDTH_M and shape.symmetry < MAX_AMBIGUOUS_SYMMETRY)
    is_empty_room = (
        MIN_EMPTY_ROOM_HEIGHT_M <= shape.planes.height * unit_m <= MAX_EMPTY_ROOM_HEIGHT_M
        and depth_m >= MIN_EMPTY_ROOM_DEPTH_M
        and shape.bev_dimension < MAX_EMPTY_ROOM_BEV_DIMENSION
        and shape.planes.floor_coverage >= MIN_EMPTY_ROOM_FLOOR_COVERAGE
    )
    return bool(is_empty_room or shape.symmetry < MAX_SCENE_SYMMETRY)


def _is_lidar_sweep(shape: ShapeStatistics, is_measured: bool) -> bool:
    """A LiDAR sweep is flat, and far denser near its centre."""
    thickness, depth, width = shape.extents
    is_flat = thickness < width / 5 if is_measured else thickness < width / 14 and thickness < depth / 3
    return bool(is_flat and shape.range_falloff >= 2.5 and shape.evenness < 0.4 and depth > width / 12)


def _has_multiple_returns(cloud: Cloud) -> bool:
    if (return_counts := cloud.fields.get("number_of_returns")) is None:
        return False
    return bool(np.mean(return_counts[:: len(cloud) // SAMPLE_SIZE + 1] > 1) > MIN_MULTI_RETURN_FRACTION)


def _is_multi_return_survey(cloud: Cloud, shape: ShapeStatistics) -> bool:
    """Unlike `_is_airborne`, this depends only on the local density, and so accepts a footprint of any shape."""
    if not _has_multiple_returns(cloud):
        return False
    low, median, high = shape.bev_densities * len(cloud)
    is_even = high < MAX_HIGH_TO_LOW_DENSITY * low or high < MAX_HIGH_TO_MEDIAN_DENSITY * median
    return bool(is_even and median < MAX_AIRBORNE_DENSITY)


def _is_airborne(cloud: Cloud, shape: ShapeStatistics, is_measured: bool) -> bool:
    """An airborne survey's BEV is evenly covered, with no concentration of points on walls."""
    min_evenness = MIN_MULTI_RETURN_EVENNESS if _has_multiple_returns(cloud) else MIN_AIRBORNE_EVENNESS
    if shape.evenness < min_evenness or shape.bev_dimension < MIN_AIRBORNE_BEV_DIMENSION:
        return False
    return is_measured or (cloud.faces is None and len(cloud) >= MIN_SURVEY_POINT_COUNT and shape.symmetry < 0.88)


def _is_street_map(shape: ShapeStatistics, is_measured: bool) -> bool:
    """A street map is flat, and denser along a road. A storey is flat too, but is lower and evenly covered."""
    thickness, _, width = shape.extents
    is_storey_like = thickness < MAX_INDOOR_HEIGHT_M and shape.range_falloff < MAX_STOREY_RANGE_FALLOFF
    is_uneven = shape.evenness < MIN_AIRBORNE_EVENNESS or shape.bev_dimension < MIN_AIRBORNE_BEV_DIMENSION
    return bool(
        thickness < width / 8
        and is_uneven
        and not is_storey_like
        and (is_measured or shape.symmetry < MAX_SCENE_SYMMETRY)
    )
