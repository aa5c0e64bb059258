"""Classifies a cloud as one scan or a map, and transforms it to the model's frame. /v1/inspect also runs this."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from pointserve.cloud import Array, Cloud
from pointserve.errors import InvalidInput
from pointserve.geometry.coordinate_frame import DeclaredFrame, resolve_declared_frame
from pointserve.geometry.transforms import TO_Z_UP, transform_points
from pointserve.models.card import Card
from pointserve.runtime.compute_pool import ComputePool
from pointserve.task import RequestContext
from pointserve_segmentation.preprocessing import terrain, tiling, validation, world_frame
from pointserve_segmentation.preprocessing.device_cloud import upload_cloud
from pointserve_segmentation.preprocessing.ego_vehicle import estimate_min_range
from pointserve_segmentation.preprocessing.orientation import MAX_RESIDUAL_TILT_DEG
from pointserve_segmentation.preprocessing.scan_statistics import sample_cloud
from pointserve_segmentation.preprocessing.sensor import (
    CroppedScan,
    SensorConfig,
    compute_height_offset,
    compute_sensor_position,
    estimate_sensor_config,
    transform_and_crop,
)
from pointserve_segmentation.schemas import SegmentOptions

if TYPE_CHECKING:
    from pointserve.engines.cuda.scans import ScanDevice

DEFAULT_BOUNDS_M = (-64.0, -64.0, -4.8), (64.0, 64.0, 8.0)  # the bundled model's
DEFAULT_SENSOR_HEIGHT_M = 1.73  # KITTI's; also used for a model whose card has no `sensor_height`
MAX_TERRAIN_SLOPE_DEG = 35.0  # a steeper ground at a map's centre means that the map's frame is tilted
MAX_MAP_TILT_DEG = 45.0  # with no visible ground, a smaller tilt may be a forested hillside
TERRAIN_SAMPLE_SIZE = 5000  # points at which a ground plane is compared with the terrain
MAX_PLANE_ERROR_M = 1.5  # between the plane and the terrain
MAX_OFF_PLANE_FRACTION = 0.1  # of points that may exceed `MAX_PLANE_ERROR_M`
MAX_HEIGHT_ABOVE_BOUNDS_M = 100.0  # higher points get no label
MAX_ABOVE_BOUNDS_FRACTION = 0.02  # of a tile's points; with more, its heights are compressed
COMPRESSED_DEPTH_M = 4.0  # of the layer at the top of the bounds into which they are compressed


class PreprocessedCloud(NamedTuple):
    sensor: SensorConfig
    settings: dict[str, Any]  # options that reproduce the result
    warnings: list[str]
    valid_count: int
    content: CroppedScan | tiling.Tiling  # one scan, or a map


@dataclass(frozen=True)
class ScanPreprocessor:
    """Matches clouds to one model's input bounds and training sensor."""

    bounds: Array  # (2, 3) float32: the minimum and maximum x, y and z, in metres around the sensor
    sensor_height_m: float | None
    max_intensity: float
    training_spacing_m: float | None
    compute_pool: ComputePool
    scan_device: "ScanDevice | None" = None  # set if the `scans` GPU path is enabled

    @classmethod
    def from_card(cls, card: Card, bounds: Array, compute_pool: ComputePool) -> "ScanPreprocessor":
        return cls(bounds, card.sensor_height, card.intensity_scale, card.spacing, compute_pool)

    @classmethod
    def create_default(cls) -> "ScanPreprocessor":
        """Return a single-threaded preprocessor for the bundled model, without opening that model."""
        bounds = np.array(DEFAULT_BOUNDS_M, np.float32)
        return cls(bounds, DEFAULT_SENSOR_HEIGHT_M, 1.0, world_frame.DEFAULT_SPACING_M, ComputePool())

    def preprocess(
        self,
        cloud: Cloud,
        options: SegmentOptions,
        context: RequestContext | None = None,
        previous_settings: Mapping[str, Any] | None = None,
    ) -> PreprocessedCloud:
        """Try `cloud` as a scan in its sensor's frame, and otherwise treat it as being in a world frame.

        `previous_settings` are the `settings` of a stream's previous frame; see `estimate_sensor_config`.
        """
        context = context or RequestContext()
        with context.time_stage("prepare"):
            declared = resolve_declared_frame(cloud, options.units, options.up)
            options = options.model_copy(update={"units": declared.units, "up": declared.up})
            may_be_sensor_frame = options.frame != "world" and declared.is_plain_scale(cloud.xyz)
        if may_be_sensor_frame:
            if preprocessed := self._try_sensor_frame(cloud, options, previous_settings, context):
                return preprocessed
            declared = declared._replace(units=declared.units or "m", repeatable_units=declared.units or "m")
        return self._preprocess_world_frame(cloud, options, declared, context)

    def _try_sensor_frame(
        self,
        cloud: Cloud,
        options: SegmentOptions,
        previous_settings: Mapping[str, Any] | None,
        context: RequestContext,
    ) -> PreprocessedCloud | None:
        """Preprocess `cloud` with its origin as the sensor, or return None if it should be re-centred."""
        with context.time_stage("prepare"):
            cloud = upload_cloud(cloud, self.scan_device) if self.scan_device else cloud
            sample = _sample_for_estimation(cloud)
        with context.time_stage("prepare"):
            sensor = estimate_sensor_config(sample, options, self.compute_pool, previous_settings)
            scan = transform_and_crop(sample, sensor, self.sensor_height_m, self.max_intensity, self.bounds)
            is_sensor_frame = bool(options.frame) or world_frame.is_sensor_frame(scan, bool(options.extrinsics))
        if options.units is None and not options.extrinsics:
            with context.time_stage("prepare"):
                if not is_sensor_frame or sensor.height_m is None:
                    validation.check_units(cloud.xyz)
                if options.sensor_height is None:
                    validation.check_not_in_feet(scan, sensor, self.sensor_height_m)
        is_centred = is_sensor_frame or world_frame.is_dense_at_origin(scan)
        validation.check_tilt(sensor, MAX_RESIDUAL_TILT_DEG if is_centred else MAX_MAP_TILT_DEG)
        if not is_sensor_frame and world_frame.should_recentre(scan):
            return None
        with context.time_stage("prepare"):
            height_offset_m = compute_height_offset(sensor, self.sensor_height_m)
            if options.min_range is None and sensor.height_m is not None:
                position = compute_sensor_position(sensor, self.sensor_height_m)
                ground_z = height_offset_m - sensor.height_m
                sensor = replace(sensor, min_range_m=estimate_min_range(scan, position, ground_z))
            if sample is not cloud or sensor.min_range_m != (options.min_range or 0):
                scan = transform_and_crop(cloud, sensor, self.sensor_height_m, self.max_intensity, self.bounds)
        if not scan.inside_count:
            raise InvalidInput(validation.format_out_of_range_error(scan, self.bounds))
        warnings = [*sensor.warnings, *sensor.mounting_warnings]
        if options.sensor_height is None and height_offset_m:
            warnings.append(
                f"the sensor height is {sensor.height_m} m, "
                f"so the scan was moved by {height_offset_m:+.2f} m to match the model's"
            )
        valid_count = scan.inside_count + scan.outside_count + scan.excluded_count
        return PreprocessedCloud(sensor, sensor.to_settings(), warnings, valid_count, scan)

    def _preprocess_world_frame(
        self, cloud: Cloud, options: SegmentOptions, declared: DeclaredFrame, context: RequestContext
    ) -> PreprocessedCloud:
        """Re-centre `cloud`, and tile it unless it fits the bounds. Only the rotation of `extrinsics` is used."""
        if options.extrinsics and declared.units == "degrees":
            raise InvalidInput("`extrinsics` is a transform in metres, and this cloud is in degrees; omit it")
        if declared.units is None:
            with context.time_stage("prepare"):
                validation.check_units(cloud.xyz)
        rotation = np.reshape(options.extrinsics, (3, 4))[:, :3] if options.extrinsics else np.eye(3)
        recentred, valid_count = world_frame.recentre_cloud(cloud, declared, rotation, context)
        with context.time_stage("prepare"):
            sample = _sample_for_estimation(recentred)
        with context.time_stage("prepare"):
            up = "z" if options.extrinsics else declared.up
            sensor = self._estimate_virtual_sensor(sample, up, options.intensity_scale)
            validation.check_tilt(sensor, MAX_MAP_TILT_DEG)
            scan = self._transform_to_model_frame(sample, sensor)
            is_single_scan = self._is_single_planar_scan(scan)
        warnings = [
            "the origin is not at a sensor, so the cloud was "
            + ("re-centred" if is_single_scan else f"labelled in tiles of {tiling.TILE_SIDE_M:g} m")
            + "; `frame` overrides this",
            *sensor.warnings,
        ]
        if options.min_range:
            warnings.append(f"min_range={options.min_range:g} was not applied, since the sensor's position is unknown")
        is_tilted = up is None and sensor.extrinsics[2, 2] < np.cos(np.radians(MAX_TERRAIN_SLOPE_DEG))
        is_tilted = is_tilted and not np.array_equal(sensor.extrinsics[:, :3], TO_Z_UP[sensor.up])
        settings = {
            "units": declared.repeatable_units if declared.units else "m",
            "frame": "world",
            "up": None if is_tilted else sensor.up,
            "extrinsics": list(options.extrinsics) if options.extrinsics else None,
            "sensor_height": None,
            "intensity_scale": sensor.intensity_scale,
            "min_range": None,
        }
        if is_tilted:
            warnings += sensor.mounting_warnings
        if is_single_scan:
            with context.time_stage("prepare"):
                scan = scan if sample is recentred else self._transform_to_model_frame(recentred, sensor)
            return PreprocessedCloud(sensor, settings, warnings, valid_count, scan)
        del scan, sample  # lowers the peak memory of tiling
        to_z_up = sensor.extrinsics[:, :3] if is_tilted else TO_Z_UP[sensor.up]
        tiles = tiling.create_tiling(recentred, to_z_up, self.training_spacing_m, context)
        return PreprocessedCloud(sensor, settings, warnings + tiles.warnings, valid_count, tiles)

    def align_tile(self, tile: tiling.MapTile, intensity_scale: float, context: RequestContext) -> CroppedScan:
        """Level `tile` on its ground plane if that fits the terrain, and otherwise subtract the terrain's height.

        Modifies `tile.cloud.xyz` in place.
        """
        xyz = tile.cloud.xyz
        with context.time_stage("prepare"):
            sensor = self._estimate_virtual_sensor(_sample_for_estimation(tile.cloud), "z", intensity_scale)
            sample = sample_cloud(tile.cloud, TERRAIN_SAMPLE_SIZE).xyz
            ground = np.column_stack([sample[:, :2], tile.terrain.interpolate_heights(sample)])
            is_planar = _is_on_plane(transform_points(ground, sensor.extrinsics)[:, 2] + (sensor.height_m or 0))
            if not is_planar:
                sensor = SensorConfig("m", "z", np.eye(3, 4), 0.0, intensity_scale)
            max_height_m = self.bounds[1, 2] + (self.sensor_height_m or DEFAULT_SENSOR_HEIGHT_M)  # above the ground
            above_count = np.count_nonzero(sample[:, 2] - ground[:, 2] > max_height_m)
            needs_compression = above_count > MAX_ABOVE_BOUNDS_FRACTION * len(sample)
        for batch in world_frame.split_rows(0 if is_planar else len(xyz)):
            with context.time_stage("prepare"):
                xyz[batch, 2] -= tile.terrain.interpolate_heights(xyz[batch])
                world_frame.offset_zero_heights(xyz[batch])
        for batch in world_frame.split_rows(len(xyz) if needs_compression else 0):
            with context.time_stage("prepare"):
                heights = transform_points(xyz[batch], sensor.extrinsics)[:, 2] + (sensor.height_m or 0)
                xyz[batch] -= np.outer(_compute_compression(heights, max_height_m), sensor.extrinsics[2, :3])
        with context.time_stage("prepare"):
            return self._transform_to_model_frame(tile.cloud, sensor)

    def _estimate_virtual_sensor(self, cloud: Cloud, up: str | None, intensity_scale: float | None) -> SensorConfig:
        """Treat a re-centred cloud's origin as a sensor. Without a ground plane, the 5th percentile of z is used."""
        options = SegmentOptions.model_validate({"frame": "world", "up": up, "intensity_scale": intensity_scale})
        sensor = estimate_sensor_config(cloud, options, self.compute_pool)
        if sensor.height_m is None:
            heights = transform_points(cloud.xyz, sensor.extrinsics)[:, 2]
            sensor = replace(sensor, height_m=-float(np.nanpercentile(heights, 5, method="nearest")))
        return sensor

    def _transform_to_model_frame(self, cloud: Cloud, sensor: SensorConfig) -> CroppedScan:
        return transform_and_crop(
            cloud, sensor, self.sensor_height_m or DEFAULT_SENSOR_HEIGHT_M, self.max_intensity, self.bounds
        )

    def _is_single_planar_scan(self, scan: CroppedScan) -> bool:
        """Return whether a re-centred cloud fits the bounds, and the plane that it was levelled on is its terrain."""
        if not world_frame.is_mostly_in_bounds(scan):
            return False
        xyz, corner = scan.inside_points[:, :3], self.bounds[0, :2].astype(float)
        raster_shape = np.ceil((self.bounds[1, :2] - corner) / terrain.CELL_SIZE_M).astype(int)
        min_heights = np.full(raster_shape, np.inf, np.float32)
        terrain.rasterize_min_height(xyz, corner, min_heights)
        sample = sample_cloud(Cloud(xyz), TERRAIN_SAMPLE_SIZE).xyz
        heights = terrain.estimate_terrain(min_heights, corner).interpolate_heights(sample)
        # Only terrain below the plane is an error: a scan's distant returns are on walls, which biases it upwards.
        return _is_on_plane(np.minimum(heights + (self.sensor_height_m or DEFAULT_SENSOR_HEIGHT_M), 0))


def _sample_for_estimation(cloud: Cloud) -> Cloud:
    """Return `cloud` itself or, if it is large, a sample with the same metadata."""
    sample = sample_cloud(cloud, world_frame.ESTIMATION_SAMPLE_SIZE)
    if sample is cloud or len(sample) < world_frame.MIN_WORLD_POINT_COUNT:
        return cloud
    return replace(cloud, xyz=sample.xyz, intensity=sample.intensity, _rows=None)


def _is_on_plane(errors_m: Array) -> bool:
    return bool(np.count_nonzero(np.abs(errors_m) > MAX_PLANE_ERROR_M) <= MAX_OFF_PLANE_FRACTION * len(errors_m))


def _compute_compression(heights: Array, max_height_m: float) -> Array:
    """Return the distance by which to lower each point to bring it below `max_height_m`.

    Label propagation cannot reach a high roof in an airborne cloud, which has no wall points below it.
    """
    excess = np.maximum(heights - (max_height_m - COMPRESSED_DEPTH_M), 0)
    compressed = 0.95 * COMPRESSED_DEPTH_M * excess / (excess + COMPRESSED_DEPTH_M)
    return np.where(heights < max_height_m + MAX_HEIGHT_ABOVE_BOUNDS_M, excess - compressed, 0)
