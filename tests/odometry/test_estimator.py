import tracemalloc

import numpy as np
import pytest

from benchmarks.odometry import iter_stretches, run_pointserve, score_estimates
from pointserve.geometry.poses import compute_pose_error, invert_pose
from pointserve.geometry.transforms import TO_Z_UP, make_rigid_transform, transform_points
from pointserve.odometry import LidarOdometry, RegistrationError, estimator
from pointserve.odometry.motion import deskew_points
from pointserve.synthetic.drive import LidarModel, SyntheticDrive

RECORDED_DRIFT_PERCENT, DRIFT_TOLERANCE = 0.49, 0.1


def measure_errors(scans, uses_point_times=True):
    odometry, errors = LidarOdometry(), []
    for scan in scans:
        step = odometry.register_scan(scan.xyz, scan.timestamp, scan.point_times if uses_point_times else None)
        assert not step.restarted, step.restart_reason
        errors.append(compute_pose_error(step.pose, invert_pose(scans[0].pose) @ scan.pose)[0])
    return errors, step


@pytest.mark.parametrize(
    ("speed", "lidar", "times"),
    [
        (35, LidarModel(), [0, 0.1, 0.2, 0.3]),
        (-10, LidarModel(16, 900, (-15, 15)), [0, 0.1, 0.2, 0.3]),
        (10, LidarModel(64, 256, (-15, 15), 80), [0, 0.1, 0.2, 0.3]),
        (10, LidarModel(), [0, 0.1, 0.4, 0.45, 1.45, 1.55]),
    ],
    ids=["start-at-speed", "16-beams-in-reverse", "narrow-field-of-view", "dropped-frames"],
)
def test_poses_follow_a_curved_drive_in_traffic(speed, lidar, times):
    drive = SyntheticDrive(400, speed, is_closed=True, moving_car_count=4, lidar=lidar)
    assert max(measure_errors([drive.generate_scan(time) for time in times])[0]) < 0.05


def test_point_times_correct_the_pose_and_the_points():
    drive = SyntheticDrive(200, 15, is_closed=True, lidar=LidarModel(is_skewed=True))
    scans = [drive.generate_scan(1.2 + index / 10) for index in range(6)]
    errors, step = measure_errors(scans)
    assert errors[-1] < 0.08 < measure_errors(scans, uses_point_times=False)[0][-1]
    scan = scans[-1]
    poses = invert_pose(scan.pose) @ drive.compute_poses(scan.timestamp + scan.point_times.astype(float))
    expected = np.einsum("nij,nj->ni", poses[:, :3, :3], scan.xyz) + poses[:, :3, 3]
    assert np.median(np.linalg.norm(scan.xyz - expected, axis=1)) > 0.5
    deskewed = deskew_points(scan.xyz, scan.point_times, step.velocity)
    assert np.median(np.linalg.norm(deskewed - expected, axis=1)) < 0.08


@pytest.mark.parametrize(("scale", "up"), [(1, "-z"), (0.2, "z")], ids=["inverted", "room-sized"])
def test_mounting_scale_and_invalid_rows_do_not_matter(scale, up):
    first, second = SyntheticDrive(speed=20).generate_scans(2)
    odometry, mounting = LidarOdometry(), make_rigid_transform(TO_Z_UP[up])
    for scan in (first, second):
        invalid_rows = [[np.nan] * 3, [np.inf, 0, 0], [0, 0, 0], [1e300, 0, 0]]
        step = odometry.register_scan(
            np.vstack([invalid_rows, scale * transform_points(scan.xyz, mounting)]), scan.timestamp
        )
    expected = mounting @ invert_pose(first.pose) @ second.pose @ mounting.T
    np.testing.assert_allclose(step.pose[:3, 3], scale * expected[:3, 3], atol=0.03)


@pytest.mark.parametrize("fault", ["unrelated", "gap", "clock-reset", "tiny", "empty"])
def test_a_scan_that_cannot_be_registered_restarts(fault):
    drive, odometry = SyntheticDrive(), LidarOdometry()
    for scan in drive.generate_scans(2):
        odometry.register_scan(scan.xyz, scan.timestamp)
    xyz, timestamp = {
        "unrelated": (SyntheticDrive(seed=1).generate_scan(0.2).xyz, 0.2),
        "gap": (drive.generate_scan(9).xyz, 9),
        "clock-reset": (scan.xyz, -100),
        "tiny": (scan.xyz[:50], 0.2),
        "empty": (scan.xyz[:0], 0.2),
    }[fault]
    step = odometry.register_scan(xyz, timestamp)
    assert step.restarted and np.array_equal(step.pose, np.eye(4))
    # A scan with too few points cannot be the origin of a frame of reference.
    assert odometry.register_scan(scan.xyz if len(xyz) < 99 else xyz, timestamp + 0.1).restarted == (len(xyz) < 99)


@pytest.mark.parametrize(("half_width", "car_count"), [(1.2, 0), (5, 0), (6, 2), (500, 0)])
def test_a_corridor_or_a_plain_never_gives_a_pose(half_width, car_count):
    drive, odometry = SyntheticDrive(moving_car_count=car_count), LidarOdometry()
    drive.boxes = np.array([[0, side * (half_width + 0.5), 2, 2000, 1, 4, 0] for side in (-1, 1)])
    drive.box_labels = np.ones(2, int)
    steps = [odometry.register_scan(scan.xyz, scan.timestamp) for scan in drive.generate_scans(4)]
    assert all(step.restarted for step in steps[1:])


def test_late_repeated_and_failed_scans_change_no_state():
    scans, plain, disturbed = list(SyntheticDrive().generate_scans(4)), LidarOdometry(), LidarOdometry()
    for odometry in (plain, disturbed):
        for scan in (scans[0], scans[2]):
            odometry.register_scan(scan.xyz, scan.timestamp)
    for scan in scans[1:3]:
        pose = disturbed.register_scan(scan.xyz, scan.timestamp).pose
        assert compute_pose_error(pose, invert_pose(scans[0].pose) @ scan.pose)[0] < 0.03
    with pytest.raises(RegistrationError, match="does not fit"):
        disturbed.track_scan(SyntheticDrive(seed=1).generate_scan(0).xyz, 0.25)
    np.testing.assert_array_equal(*(item.register_scan(scans[3].xyz, 0.3).pose for item in (plain, disturbed)))


def test_moving_the_local_map_keeps_the_frame_of_reference(monkeypatch):
    monkeypatch.setattr(estimator, "MAX_MAP_OFFSET_M", 1.5)
    assert max(measure_errors(list(SyntheticDrive().generate_scans(6)))[0]) < 0.03


def test_memory_does_not_grow_with_the_distance():
    drive, odometry, byte_counts = SyntheticDrive(700, 50, lidar=LidarModel(24, 300)), LidarOdometry(), []
    try:
        for index, scan in enumerate(drive.generate_scans(130)):
            assert not odometry.register_scan(scan.xyz, scan.timestamp).restarted
            if index % 40 == 38:  # the map is reallocated by the next eviction, so tracing it alone is enough
                tracemalloc.start()
            if index % 40 == 1 and tracemalloc.is_tracing():
                byte_counts.append(tracemalloc.get_traced_memory()[0])
                tracemalloc.stop()
    finally:
        tracemalloc.stop()
    assert len(byte_counts) == 3 and max(byte_counts) < 1.5 * byte_counts[0]  # a table's capacity is a power of two


def test_drift_on_real_drives(unpacked_set):
    stretches = list(iter_stretches(unpacked_set("drives")))
    scores = score_estimates(stretches, [run_pointserve(stretch) for stretch in stretches])
    assert scores["median drift, %"] <= RECORDED_DRIFT_PERCENT + DRIFT_TOLERANCE
    assert scores["steps over 0.5 m wrong"] == 0
