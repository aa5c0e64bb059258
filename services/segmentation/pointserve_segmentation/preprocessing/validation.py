"""Rejects clouds whose units, tilt or range would give wrong labels."""

import numpy as np

from pointserve.cloud import Array, Cloud
from pointserve.errors import InvalidInput
from pointserve.geometry.sampling import sample_indices_by_hash
from pointserve.geometry.transforms import transform_points
from pointserve.geometry.voxel_grid import voxelize
from pointserve_segmentation.preprocessing.scan_statistics import sample_cloud
from pointserve_segmentation.preprocessing.sensor import CroppedScan, SensorConfig
from pointserve_segmentation.preprocessing.world_frame import ESTIMATION_SAMPLE_SIZE, find_valid_indices

UNITS_SAMPLE_SIZE = 20_000
MIN_VEHICLE_SENSOR_HEIGHT_FT, MAX_VEHICLE_SENSOR_HEIGHT_FT = 4.0, 8.5


def check_units(xyz: Array) -> None:
    """Reject `xyz` if its extent cannot be a street's in metres, naming the probable unit."""
    sample = sample_cloud(Cloud(xyz), ESTIMATION_SAMPLE_SIZE).xyz
    sample = sample[find_valid_indices(sample)]
    if len(sample) < 100:
        return
    sample = sample[sample_indices_by_hash(sample, UNITS_SAMPLE_SIZE)].astype(float).clip(-1e30, 1e30)
    low, median, high = np.percentile(sample, [1, 50, 99], axis=0)
    extent = high - low
    prefix = f"the cloud spans {' × '.join(f'{side:.3g}' for side in extent)}"
    if extent[:2].max() < min(0.1, extent[2] / 100) and np.abs(median[:2]).max() <= 180:
        raise InvalidInput(
            f"{prefix}, so x and y seem to be degrees; pass units=degrees if they are longitude and latitude, in that "
            "order, or project the cloud to metres"
        )
    # No street is over 150 m high. A hillside can be, but in metres it has many points per unit voxel.
    if extent.min() <= 150:
        return
    if len(xyz) > ESTIMATION_SAMPLE_SIZE:  # take a strip, since a random sample would lower the density
        start, stop = np.quantile(sample[:, 0], 0.5 + np.array([-0.5, 0.5]) * ESTIMATION_SAMPLE_SIZE / len(xyz))
        xyz = xyz[(xyz[:, 0] >= start) & (xyz[:, 0] <= stop)]
    xyz = xyz[find_valid_indices(xyz)]
    if len(voxelize(transform_points(xyz, np.eye(3), median), 1.0)) > 0.4 * len(xyz):
        name, unit = ("millimetres", "mm") if extent.min() > 1800 else ("centimetres", "cm")
        raise InvalidInput(f"{prefix}, so it seems to be in {name}; pass units={unit}, or its actual `units`")


def check_not_in_feet(scan: CroppedScan, sensor: SensorConfig, training_height_m: float | None) -> None:
    """Reject a scan whose height and ranges fit both a vehicle's sensor in feet and one on a mast in metres."""
    if sensor.height_m is None or not MIN_VEHICLE_SENSOR_HEIGHT_FT < sensor.height_m < MAX_VEHICLE_SENSOR_HEIGHT_FT:
        return
    if training_height_m and training_height_m > MIN_VEHICLE_SENSOR_HEIGHT_FT:  # trained on scans from a mast
        return
    xy = np.concatenate([scan.inside_points[:, :2], scan.outside_points[:, :2]])
    distances = np.hypot(*xy.T.astype(float)) / sensor.height_m
    # Most of a vehicle's returns are several sensor heights away. Unlike a map's, their density falls with distance.
    inner_count, outer_count = np.histogram(distances, [1.5, 6, 10.5])[0]
    is_centred = np.hypot(*np.median(xy, axis=0)) < 0.6 * sensor.height_m * np.median(distances)
    if is_centred and np.median(distances) > 2.5 and inner_count > outer_count:
        raise InvalidInput(
            f"the sensor height is {sensor.height_m} and no units are declared, so this is either a vehicle's scan in "
            "feet or a mast's in metres; pass units=ft or units=m"
        )


def check_tilt(sensor: SensorConfig, max_tilt_deg: float) -> None:
    if sensor.residual_tilt_deg > max_tilt_deg:
        raise InvalidInput(
            f"the cloud seems to be tilted by {sensor.residual_tilt_deg:.0f}°, and has no ground plane to level it on; "
            "pass `extrinsics`, or the `up` axis if it is not tilted"
        )


def format_out_of_range_error(scan: CroppedScan, bounds: Array) -> str:
    """Explain why no point of `scan` is inside `bounds`."""
    point_count, outside = len(scan.inverse_indices), scan.outside_points[:, :3]
    if not point_count:
        return "the cloud is empty: it has 0 points"
    if scan.excluded_count:
        return f"no point is in range: {scan.excluded_count:,} of the {point_count:,} are within `min_range`"
    if not len(outside):
        return f"none of the {point_count:,} points is valid: all are NaN, infinite or (0, 0, 0)"

    def format_bounds(low: Array, high: Array) -> str:
        return ", ".join(f"{axis} {a:.6g} to {b:.6g}" for axis, a, b in zip("xyz", low, high, strict=True))

    return (
        f"no point is in range: the model's bounds are {format_bounds(*bounds)} metres around the sensor, and the "
        f"cloud spans {format_bounds(outside.min(axis=0), outside.max(axis=0))}. Pass `units` if it is in mm or cm, "
        "or frame=world or `extrinsics` if its origin is not the sensor"
    )
