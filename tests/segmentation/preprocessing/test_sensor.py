"""Sensor estimation: tilt, viewpoint, ego-vehicle returns, and reuse of a stream's previous settings."""

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from pointserve.cloud import Cloud
from pointserve.errors import InvalidInput
from pointserve.formats import read_file
from pointserve_segmentation.preprocessing.preprocessor import ScanPreprocessor
from pointserve_segmentation.schemas import SegmentOptions
from pointserve_segmentation.twodpass.config import NETWORK_CONFIGS


def estimate_settings(points, previous_settings=None, **options):
    cloud = points if isinstance(points, Cloud) else Cloud.from_array(points)
    return (
        ScanPreprocessor.create_default()
        .preprocess(cloud, SegmentOptions(**options), previous_settings=previous_settings)
        .settings
    )


def transform_points(points, rotation, translation=(0, 0, 0)):
    return np.column_stack([points[:, :3] @ rotation.as_matrix().T + translation, points[:, 3]])


def rotate_about_y(points, degrees):
    return transform_points(points, Rotation.from_euler("y", degrees, degrees=True))


def create_pedestrian(distance, azimuth, height=1.7):
    """Return the visible side of a cylinder, within the field of view of a 64-beam sensor 1.73 m up."""
    angles, elevations = np.meshgrid(np.linspace(-1.4, 1.4, 40), np.radians(np.linspace(-24.8, 2, 64)))
    x, y = distance + 0.2 - 0.2 * np.cos(angles.ravel()), 0.2 * np.sin(angles.ravel())
    points = np.column_stack([x, y, np.hypot(x, y) * np.tan(elevations.ravel()), np.full(len(x), 0.3)])
    points = points[(points[:, 2] > -1.73) & (points[:, 2] < height - 1.73)]
    return transform_points(points, Rotation.from_euler("z", azimuth, degrees=True))


@pytest.fixture(scope="module")
def nuscenes_scan(data):
    cloud = read_file(data / "sensors/nuscenes_hdl32.pcd.bin")
    return np.column_stack([cloud.xyz, cloud.intensity])


def test_default_preprocessor_has_the_starter_bounds():
    assert np.array_equal(ScanPreprocessor.create_default().bounds, NETWORK_CONFIGS["starter"].bounds)


def test_ego_vehicle_returns_get_no_label(segment, nuscenes_scan):
    result, ranges = segment(nuscenes_scan), np.linalg.norm(nuscenes_scan[:, :3], axis=1)
    assert np.array_equal(ranges < result.settings["min_range"], ranges < 2.5)
    assert (result.labels[ranges < 2.5] == -1).all() and sum(result.counts.values()) == len(ranges)
    assert result.counts["invalid"] == np.sum(ranges == 0)
    assert np.array_equal(result.labels[ranges > 2.5], segment(nuscenes_scan[ranges > 2.5]).labels)
    assert np.array_equal(result.labels, segment(nuscenes_scan, **result.settings).labels)
    assert (segment(nuscenes_scan, min_range=0).labels[(ranges > 0) & (ranges < 2.5)] >= 0).all()


def test_min_range_is_estimated_for_other_sensors_tilts_and_units(data, nuscenes_scan):
    assert 1.8 < estimate_settings(read_file(data / "sensors/pandaset_pandar64.pcd"))["min_range"] < 2.5
    assert 2 < estimate_settings(rotate_about_y(nuscenes_scan, 60))["min_range"] < 2.5
    assert 2 < estimate_settings(nuscenes_scan * [1000, 1000, 1000, 1], units="mm")["min_range"] < 2.5


@pytest.mark.parametrize("distance", [0.45, 0.7, 1.0, 1.5, 2.4])
def test_min_range_excludes_pedestrians(scan, nuscenes_scan, distance):
    for azimuths in ([90], range(0, 360, 60)):
        pedestrians = [create_pedestrian(distance, azimuth) for azimuth in azimuths]
        assert estimate_settings(np.vstack([scan, *pedestrians]))["min_range"] == 0
    if distance >= 1:
        min_range = estimate_settings(np.vstack([nuscenes_scan, create_pedestrian(distance, 0)]))["min_range"]
        assert 0.8 < min_range < distance + 0.01


def test_min_range_excludes_short_pedestrian(nuscenes_scan):
    child = create_pedestrian(1.5, 0, height=1.2)
    assert (
        estimate_settings(np.vstack([nuscenes_scan, child]))["min_range"] < np.linalg.norm(child[:, :3], axis=1).min()
    )


def test_explicit_min_range_is_measured_from_sensor(segment, scan):
    ranges = np.linalg.norm(scan[:, :3], axis=1)
    for options in ({}, {"extrinsics": "1,0,0,1,0,1,0,0,0,0,1,1.73"}):
        labels = segment(scan, min_range=6, **options).labels
        assert np.array_equal(labels[ranges < 30] == -1, ranges[ranges < 30] < 6)
    with pytest.raises(InvalidInput, match="min_range"):
        segment(scan, min_range=500)


@pytest.mark.parametrize("source", ["real_scan", "nuscenes_scan"])
def test_any_orientation_is_levelled(request, source):
    points = request.getfixturevalue(source)[::3]
    expected_height = estimate_settings(points)["sensor_height"]
    for rotation in Rotation.random(12, random_state=0):
        settings = estimate_settings(transform_points(points, rotation))
        assert np.dot(settings["extrinsics"][8:11], rotation.apply([0, 0, 1])) > np.cos(np.radians(5))
        assert settings["sensor_height"] == pytest.approx(expected_height, abs=0.1)


def test_scan_without_ground_is_accepted_if_level_and_rejected_if_tilted(scan):
    obstacles = scan[scan[:, 2] > -1.0]
    settings = estimate_settings(obstacles)
    assert (settings["extrinsics"], settings["sensor_height"]) == (None, None)
    with pytest.raises(InvalidInput, match="tilted by 60°"):
        estimate_settings(rotate_about_y(obstacles, 60))


@pytest.mark.parametrize("position", [(2, -1, 1.73), (500_000, 5_000_000, 80)])
def test_viewpoint_is_used_only_if_consistent_with_points(segment, scan, position):
    rotation, expected = Rotation.from_euler("z", 30, degrees=True), segment(scan)
    viewpoint = (*position, *rotation.as_quat(scalar_first=True))
    for points in (transform_points(scan, rotation, position), scan):
        cloud = Cloud(points[:, :3], scan[:, 3], viewpoint=viewpoint)
        result = segment(cloud)
        assert result.settings["sensor_height"] == pytest.approx(expected.settings["sensor_height"], abs=0.02)
        assert np.mean(result.labels == expected.labels) > 0.98
        assert np.array_equal(segment(cloud, **result.settings).labels, result.labels)


def test_frame_with_ground_ignores_previous_settings(scan):
    frames = [
        scan,
        scan[scan[:, 1] > 4],
        scan[:300],
        rotate_about_y(scan, 15),
        rotate_about_y(scan, 17),
        scan * np.float32([1, 1, 1, 255]),
        scan + np.float32([0, 0, -0.6, 0]),
        Cloud(scan[:, :3] * 1000, scan[:, 3], units="mm"),
    ]
    standalone_settings = [estimate_settings(frame) for frame in frames]
    for frame, expected in zip(frames, standalone_settings, strict=True):
        if expected["sensor_height"] is not None:
            assert all(estimate_settings(frame, previous) == expected for previous in standalone_settings)


def test_frame_without_ground_or_intensity_reuses_consistent_previous_settings(scan):
    mounted = scan * np.float32([1, 1, 1, 255]) + np.float32([0, 0, -0.6, 0])
    previous = estimate_settings(rotate_about_y(mounted, 30))
    obstacles = mounted[scan[:, 2] > -1.0] * np.float32([1, 1, 1, 0])
    assert estimate_settings(rotate_about_y(obstacles, 30), previous) == previous
    assert estimate_settings(obstacles, previous)["extrinsics"] is None


def test_low_confidence_estimate_is_omitted_from_settings(segment, scan):
    partial_scan = rotate_about_y(scan[(scan[:, 0] > 0) & (np.hypot(scan[:, 0], scan[:, 1]) < 8)], 15)
    result = segment(partial_scan)
    assert "tilted by 15°" in result.warnings[0]
    assert (result.settings["extrinsics"], result.settings["sensor_height"]) == (None, None)
    assert np.array_equal(segment(partial_scan, **result.settings).labels, result.labels)
