"""Mapping without poses. Every drive here is generated, since the real ones have no closed loop."""

from contextlib import nullcontext
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from scipy.spatial import cKDTree

from pointserve.cloud import Cloud
from pointserve.errors import InvalidInput
from pointserve.formats.sequences import RecordedFrame, Recording
from pointserve.geometry.poses import invert_pose
from pointserve.geometry.transforms import TO_Z_UP, make_rigid_transform, transform_points
from pointserve.synthetic.drive import LidarModel, SyntheticDrive
from pointserve_placerec.mapping.recordings import RecordedSequence
from pointserve_placerec.mapping.segments import track_frames
from pointserve_placerec.mapping.sequences import PosedScan, ScanSequence
from pointserve_placerec.mapping.trajectory import estimate_trajectory


def make_frames(scans, distort_points=lambda xyz: xyz):
    return [
        RecordedFrame(f"{index:03}", scan.timestamp, None, partial(Cloud, distort_points(scan.xyz)))
        for index, scan in enumerate(scans)
    ]


def measure_errors(tracked_scans, scans):
    expected = invert_pose(scans[0].pose) @ [scans[scan.frame_index].pose for scan in tracked_scans]
    return np.linalg.norm(([scan.pose for scan in tracked_scans] - expected)[:, :3, 3], axis=1)


def test_a_loop_closure_removes_the_drift_of_a_miscalibrated_sensor():
    def distort_points(xyz):  # bends a straight street, so that the heading drifts
        return xyz + np.outer(xyz[:, 0] ** 2, np.float32([0, 1e-4, 0]))

    scans = list(SyntheticDrive(200, 10, is_closed=True).generate_scans(66, 0.32))
    frames = make_frames(scans, distort_points)
    trajectory, odometry_scans = estimate_trajectory(frames), [scan for scan, _ in track_frames(frames, [])]
    errors, odometry_errors = measure_errors(trajectory.scans, scans), measure_errors(odometry_scans, scans)
    assert trajectory.closure_count >= 2
    assert errors[-1] < 0.1 and odometry_errors[-1] > 0.5 and errors.max() < odometry_errors.max() / 2


def test_a_gap_is_bridged_only_by_loop_closures():
    drive = SyntheticDrive(600)
    positions_m = [*range(0, 24, 4), *range(300, 312, 4), *range(2, 26, 4)]
    scans = [drive.generate_scan(position / 10) for position in positions_m]
    frames = make_frames(scans)
    frames[9:] = [frame._replace(timestamp=frame.timestamp + 100) for frame in frames[9:]]
    trajectory = estimate_trajectory(frames)
    assert [[scan.frame_index for scan in segment] for segment in trajectory.detached_segments] == [[6, 7, 8]]
    assert [scan.frame_index for scan in trajectory.scans] == [*range(6), *range(9, 15)]
    assert measure_errors(trajectory.scans, scans).max() < 0.1


def test_bad_scans_are_skipped_without_a_gap():
    scans = list(SyntheticDrive().generate_scans(8))
    frames = make_frames(scans)
    frames[0] = frames[0]._replace(read_cloud=partial(Cloud, np.zeros((0, 3), np.float32)))
    frames[3] = frames[3]._replace(read_cloud=partial(Cloud.from_array, np.zeros(3)))
    frames[4] = frames[4]._replace(read_cloud=partial(Cloud, SyntheticDrive(seed=1).generate_scan(0).xyz))
    frames[6] = frames[5]._replace(name="006")
    trajectory = estimate_trajectory(frames)
    assert sorted(scan.name for scan in trajectory.skipped) == ["000", "003", "004", "006"]
    assert len(trajectory.segments) == 1 and trajectory.scans[-1].pose[0, 3] == pytest.approx(6, abs=0.05)
    with pytest.raises(InvalidInput, match="cannot register any two"):
        estimate_trajectory(frames[:2])


def test_moving_cars_stay_out_of_a_submap():
    scans = list(SyntheticDrive(moving_car_count=4, lidar=LidarModel(48, 720)).generate_scans(11, 0.21))
    frames = make_frames(scans)
    sequence = RecordedSequence("drive", estimate_trajectory(frames), lambda: nullcontext(Recording(11, iter(frames))))
    specs = list(sequence.iter_submaps(10))
    assert [spec.id for spec in specs] == ["drive-000", "drive-005", "drive-010"]
    tree = cKDTree(transform_points(specs[1].read_points(), scans[0].pose @ specs[1].pose))
    xyz = np.vstack([transform_points(scan.xyz, scan.pose) for scan in scans[1:-1]])
    is_moving = np.concatenate([scan.is_moving for scan in scans[1:-1]])
    is_near = np.linalg.norm(xyz - scans[5].pose[:3, 3], axis=1) < 35
    moving, static = xyz[is_near & is_moving & (xyz[:, 2] > 0.4)], xyz[is_near & ~is_moving][::20]
    moving_kept, static_kept = (np.mean(tree.query(points)[0] < 0.1) for points in (moving, static))
    assert len(moving) > 1000 and moving_kept < 0.1 and static_kept > 0.98


def test_a_tilted_sensor_has_the_same_level_poses_when_a_build_resumes():
    pose = make_rigid_transform(TO_Z_UP["x"])
    sequence = ScanSequence("drive", [PosedScan(Path("0.bin"), pose)], up=np.array([0, 0, 1.0]))
    (spec,) = sequence.iter_submaps()
    assert spec.pose[2, 2] == pytest.approx(1)
    np.testing.assert_array_equal(sequence.compute_submap_poses()["0"], spec.pose)
