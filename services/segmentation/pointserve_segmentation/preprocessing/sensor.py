"""Estimates a sensor's extrinsics, height and intensity scale, and transforms its scan to the model's frame."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from pointserve.cloud import Array, Cloud
from pointserve.geometry.ground import LOWEST_POINT_BIAS_M
from pointserve.geometry.transforms import METRES_PER_UNIT, TO_Z_UP, transform_points
from pointserve.runtime.compute_pool import ComputePool
from pointserve_segmentation.preprocessing import kernels, orientation
from pointserve_segmentation.preprocessing.device_cloud import DeviceCloud
from pointserve_segmentation.preprocessing.scan_statistics import (
    TILT_TOLERANCE_DEG,
    ScanStatistics,
    compute_scan_statistics,
    sample_near_origin,
)
from pointserve_segmentation.schemas import SegmentOptions

if TYPE_CHECKING:
    from pointserve.engines.cuda.scans import DevicePartition

HEIGHT_TOLERANCE_M = 0.15  # from the model's training height, within which a scan is not translated
MAX_DECLARED_TILT_DEG = 75.0  # between a declared `up` axis and the ground normal
MAX_LEVER_ARM_M = 5.0  # `extrinsics` with a longer translation start from a frame other than the sensor's
FAR_GROUND_SCALE = 0.3  # shrinks the scan for a second fit, if there is no ground within `kernels.GROUND_RADIUS_M`
MIN_FAR_HEIGHT_M = 3.0  # for accepting that fit: a lower sensor would have ground returns within the radius
MIN_REUSABLE_AREA_M2 = 100  # an estimate from less ground applies to its own frame only
MAX_CLEARANCE_M = 3.0  # from a reused ground plane up to a frame's lowest point
MIN_INTENSITY_COUNT = 200  # fewer values may all be low, and underestimate the scale


@dataclass(frozen=True)
class SensorConfig:
    """A sensor's declared or estimated parameters. None means that neither the scan nor its stream determines one."""

    units: str
    up: str
    extrinsics: Array  # 3×4, from the scan's frame in metres to a level frame
    height_m: float | None  # of the level frame's origin above the ground
    intensity_scale: float | None
    warnings: tuple[str, ...] = ()
    mounting_warnings: tuple[str, ...] = ()  # relevant only if the origin is at a sensor
    min_range_m: float = 0.0
    position: Array = field(default_factory=lambda: np.zeros(3))  # in the level frame
    residual_tilt_deg: float = 0.0  # of a scan with no ground, from its principal axes
    is_low_confidence: bool = False  # if so, `to_settings` omits the extrinsics and height, so no frame reuses them

    def to_settings(self) -> dict[str, Any]:
        """Return the options that reproduce this configuration."""
        is_unknown = self.is_low_confidence or (
            self.height_m is None and np.array_equal(self.extrinsics, _make_z_up_extrinsics("z"))
        )
        return {
            "units": self.units,
            "extrinsics": None if is_unknown else self.extrinsics.ravel().tolist(),
            "sensor_height": None if is_unknown else self.height_m,
            "intensity_scale": self.intensity_scale,
            "min_range": self.min_range_m,
        }


class CroppedScan(NamedTuple):
    """Points in the model's frame and on its intensity scale, partitioned by the model's bounds."""

    points: Array  # (N, 4): those inside the bounds first, the other valid ones last, and unused rows between
    inverse_indices: Array  # each input point's index in `points`; -1 if invalid or within `min_range`
    inside_count: int
    outside_count: int
    near_count: int  # points within `kernels.NEAR_RADIUS_M` of the origin, horizontally
    roof_count: int  # points within `kernels.ROOF_RADIUS_M` of the sensor, horizontally
    excluded_count: int  # points within `min_range`
    device_partition: "DevicePartition | None" = None  # the same points on the GPU, for a `DeviceCloud`

    @property
    def inside_points(self) -> Array:
        return self.points[: self.inside_count]

    @property
    def outside_points(self) -> Array:
        return self.points[len(self.points) - self.outside_count :]

    def compute_inside_mask(self) -> Array:
        """Return the mask of the input points that are among `inside_points`."""
        return (self.inverse_indices >= 0) & (self.inverse_indices < self.inside_count)


class _Mounting(NamedTuple):
    up: str
    extrinsics: Array
    height_m: float | None = None
    ground_area_m2: int = 0  # from which this frame estimated `height_m`
    residual_tilt_deg: float = 0.0


def estimate_sensor_config(
    cloud: Cloud,
    options: SegmentOptions,
    pool: ComputePool | None = None,
    previous_settings: Mapping[str, Any] | None = None,
) -> SensorConfig:
    """Estimate the parameters that `options` leaves unset.

    `previous_settings`, from a stream's previous frame, are only a fallback for what `cloud` cannot determine, so a
    frame with its own estimates gets the same labels as when it is sent alone.
    """
    pool, units, intensity_scale = pool or ComputePool(), options.units or "m", options.intensity_scale
    previous_settings = previous_settings or {}
    warnings, mounting_warnings = [], []
    initial, position = _get_declared_mounting(cloud, options, pool)
    mounting = initial
    if options.extrinsics is None or options.sensor_height is None or intensity_scale is None:
        statistics = compute_scan_statistics(cloud, _compose_unit_scale(initial.extrinsics, units), pool)
        mounting = _estimate_mounting(cloud, options, pool, initial, statistics, previous_settings)
        rotation = mounting.extrinsics[:, :3] @ initial.extrinsics[:, :3].T
        if not options.extrinsics and np.abs(rotation[2]).max() < np.cos(np.radians(1)):
            tilt_deg = np.degrees(np.arccos(np.clip(rotation[2, 2], -1, 1)))
            mounting_warnings.append(
                f"the ground is tilted by {tilt_deg:.0f}°, so the scan was levelled; `extrinsics` overrides this"
            )
        elif mounting.up != initial.up:
            warnings.append(f"the ground shows that {mounting.up} is up, so the scan was rotated; `up` overrides this")
        if intensity_scale is None:
            intensity_scale = _select_intensity_scale(statistics, previous_settings.get("intensity_scale"))
            if statistics.intensity_scale is None:
                warnings.append("intensity is missing, constant or signed, so only geometry is used")
    height_m = mounting.height_m if options.sensor_height is None else options.sensor_height
    if height_m is None:
        mounting_warnings.append("no ground was found near the origin, so the model's sensor height is assumed")
    is_estimated = options.extrinsics is None and options.sensor_height is None and options.up is None
    return SensorConfig(
        units,
        mounting.up,
        mounting.extrinsics,
        height_m,
        intensity_scale,
        tuple(warnings),
        tuple(mounting_warnings),
        options.min_range or 0.0,
        position,
        mounting.residual_tilt_deg,
        is_estimated and 0 < mounting.ground_area_m2 < MIN_REUSABLE_AREA_M2,
    )


def _get_declared_mounting(cloud: Cloud, options: SegmentOptions, pool: ComputePool) -> tuple[_Mounting, Array]:
    """Return the mounting that `options` and a verified viewpoint declare, and the sensor's position in its frame."""
    up = options.up or "z"
    is_sensor_frame = options.frame != "world"
    viewpoint = (
        orientation.verify_viewpoint(cloud, METRES_PER_UNIT[options.units or "m"], pool) if is_sensor_frame else None
    )
    if options.extrinsics:
        extrinsics = np.reshape(options.extrinsics, (3, 4))
        is_from_sensor = viewpoint is None and np.abs(extrinsics[:, 3]).max() < MAX_LEVER_ARM_M
        return _Mounting(up, extrinsics), extrinsics[:, 3] if is_from_sensor else np.zeros(3)
    if viewpoint is None:
        return _Mounting(up, _make_z_up_extrinsics(up)), np.zeros(3)
    extrinsics = _rotate_extrinsics(TO_Z_UP[up] @ viewpoint[:, :3].T, viewpoint) if options.up else viewpoint
    return _Mounting(up, extrinsics), np.zeros(3)


def _estimate_mounting(
    cloud: Cloud,
    options: SegmentOptions,
    pool: ComputePool,
    initial: _Mounting,
    statistics: ScanStatistics,
    previous_settings: Mapping[str, Any],
) -> _Mounting:
    """Verify the ground in `statistics`, which are in the `initial` frame, or fall back on another estimate.

    The fallbacks, in order: another orientation, a more distant ground, and the stream's previous mounting.
    """
    is_sensor_frame, units = options.frame != "world", options.units or "m"
    may_rotate = options.extrinsics is None
    if orientation.has_reliable_ground(statistics) or (not is_sensor_frame and options.up):
        return _align_to_ground(initial, statistics, may_rotate)
    transform = _compose_unit_scale(initial.extrinsics, units)
    sample = sample_near_origin(cloud, transform, orientation.SAMPLE_SIZE / max(statistics.point_count, 1))
    max_tilt_deg = MAX_DECLARED_TILT_DEG if options.up else 180.0
    if may_rotate and (candidate := orientation.find_orientation(sample, statistics, is_sensor_frame, max_tilt_deg)):
        rotated = _Mounting(options.up or candidate.up, _rotate_extrinsics(candidate.rotation, initial.extrinsics))
        rotated_statistics = compute_scan_statistics(cloud, _compose_unit_scale(rotated.extrinsics, units), pool)
        if rotated_statistics.ground:
            is_axis = np.array_equal(candidate.rotation, TO_Z_UP[candidate.up])
            return _align_to_ground(rotated, rotated_statistics, True, TILT_TOLERANCE_DEG if is_axis else 0)
    if (statistics.ground and not is_sensor_frame) or _has_ground_surface(
        statistics, sample, orientation.MIN_GROUND_AREA_M2
    ):
        return _align_to_ground(initial, statistics, may_rotate)
    far_statistics = compute_scan_statistics(cloud, transform * FAR_GROUND_SCALE, pool)
    if is_sensor_frame and far_statistics.ground and far_statistics.is_upright:
        far_height_m = (far_statistics.ground.height + LOWEST_POINT_BIAS_M) / FAR_GROUND_SCALE - LOWEST_POINT_BIAS_M
        far_statistics = far_statistics._replace(ground=far_statistics.ground._replace(height=far_height_m))
        if far_height_m > MIN_FAR_HEIGHT_M and _has_ground_surface(far_statistics, sample, MIN_REUSABLE_AREA_M2):
            return _align_to_ground(initial, far_statistics, may_rotate)
    if previous_mounting := _try_previous_mounting(previous_settings, options, initial, sample):
        return previous_mounting
    return initial._replace(
        residual_tilt_deg=orientation.measure_tilt(sample) if may_rotate and not options.up else 0.0
    )


def _has_ground_surface(statistics: ScanStatistics, sample: Array, min_area_m2: int) -> bool:
    return bool(
        statistics.ground
        and statistics.ground_area_m2 >= min_area_m2
        and orientation.is_surface(sample, statistics.ground)
    )


def _align_to_ground(
    mounting: _Mounting, statistics: ScanStatistics, may_rotate: bool, tolerance_deg: float = TILT_TOLERANCE_DEG
) -> _Mounting:
    if (ground := statistics.ground) is None:
        return mounting
    extrinsics = (
        _rotate_extrinsics(ground.compute_levelling_rotation(), mounting.extrinsics)
        if may_rotate and ground.tilt_deg > tolerance_deg
        else mounting.extrinsics
    )
    return _Mounting(mounting.up, extrinsics, round(ground.height, 2), statistics.ground_area_m2)


def _try_previous_mounting(
    previous: Mapping[str, Any], options: SegmentOptions, initial: _Mounting, sample: Array
) -> _Mounting | None:
    """Return the `previous` frame's mounting, unless `sample`, which is in the `initial` frame, contradicts it."""
    flat_extrinsics, height_m = previous.get("extrinsics"), previous.get("sensor_height")
    if (
        flat_extrinsics is None
        or height_m is None
        or previous.get("units") != (options.units or "m")
        or not len(sample)
    ):
        return None
    extrinsics = np.reshape(flat_extrinsics, (3, 4))
    xyz = transform_points(transform_points(sample, initial.extrinsics[:, :3].T, initial.extrinsics[:, 3]), extrinsics)
    heights = xyz[:, 2] + height_m
    is_underground = np.mean(heights < -0.5 - 0.05 * np.hypot(xyz[:, 0], xyz[:, 1])) > 0.02
    is_tilted = orientation.measure_tilt(xyz) > orientation.MAX_RESIDUAL_TILT_DEG
    if is_underground or is_tilted or heights.min() > MAX_CLEARANCE_M:
        return None
    return _Mounting(initial.up, extrinsics, height_m)


def _select_intensity_scale(statistics: ScanStatistics, previous: float | None) -> float | None:
    """Keep the stream's `previous` scale through frames whose intensity is missing, zero, or too few values."""
    if statistics.intensity_scale is None:
        return previous if statistics.is_intensity_zero else None
    if previous and statistics.intensity_count < MIN_INTENSITY_COUNT:
        return max(previous, statistics.intensity_scale)
    return statistics.intensity_scale


def _rotate_extrinsics(rotation: Array, extrinsics: Array) -> Array:
    """Return `rotation` @ `extrinsics`, rounded for `settings`. The origin stays at the same point of the cloud."""
    rotated = (rotation @ extrinsics[:, :3]).round(5)
    origin = np.linalg.solve(extrinsics[:, :3], -extrinsics[:, 3])
    return np.column_stack([rotated, 0.0 - rotated @ origin])


def compute_height_offset(sensor: SensorConfig, training_height_m: float | None) -> float:
    """Return the z translation that moves the scan's ground to that of the model's training scans."""
    if (
        sensor.height_m is None
        or training_height_m is None
        or round(abs(sensor.height_m - training_height_m), 6) <= HEIGHT_TOLERANCE_M
    ):
        return 0.0
    return sensor.height_m - training_height_m


def transform_and_crop(
    cloud: Cloud, sensor: SensorConfig, training_height_m: float | None, max_intensity: float, bounds: Array
) -> CroppedScan:
    """Transform `cloud` to the model's frame, rescale its intensity, and partition it by `bounds` (2, 3)."""
    extrinsics = _compose_unit_scale(sensor.extrinsics, sensor.units)
    extrinsics[2, 3] += compute_height_offset(sensor, training_height_m)
    intensity_scale = sensor.intensity_scale or 0.0
    exclusion_sphere = np.append(compute_sensor_position(sensor, training_height_m), sensor.min_range_m)
    if isinstance(cloud, DeviceCloud):
        gain = max_intensity / intensity_scale if intensity_scale else 0.0
        partition, points, inverse_indices, counts = cloud.device_scan.partition_by_bounds(
            extrinsics, bounds, exclusion_sphere, gain, max_intensity, (kernels.NEAR_RADIUS_M, kernels.ROOF_RADIUS_M)
        )
        return CroppedScan(points, inverse_indices, *counts, partition)
    points, inverse_indices = np.empty((len(cloud), 4), np.float32), np.empty(len(cloud), np.int32)
    counts = kernels.partition_by_bounds(
        kernels.to_scan_arrays(cloud),
        extrinsics,
        intensity_scale,
        max_intensity,
        bounds,
        exclusion_sphere,
        points,
        inverse_indices,
    )
    return CroppedScan(points, inverse_indices, *counts)


def compute_sensor_position(sensor: SensorConfig, training_height_m: float | None) -> Array:
    """Return the sensor's position in the model's frame."""
    position: Array = sensor.position + np.array([0, 0, compute_height_offset(sensor, training_height_m)])
    return position


def _make_z_up_extrinsics(up: str) -> Array:
    return np.column_stack([TO_Z_UP[up], np.zeros(3)])


def _compose_unit_scale(extrinsics: Array, units: str) -> Array:
    """Return the 3×4 transform that converts from `units` to metres and then applies `extrinsics`."""
    return np.ascontiguousarray(extrinsics * [*[METRES_PER_UNIT[units]] * 3, 1.0])
