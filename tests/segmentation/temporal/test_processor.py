"""The session's work on a generated drive. Its true labels, with noise, take the place of a model's."""

import tracemalloc
from dataclasses import replace

import numpy as np
import pytest

from pointserve.cloud import Cloud
from pointserve.geometry.transforms import TO_Z_UP, make_rigid_transform, make_yaw_rotation
from pointserve.models.card import Card
from pointserve.result import Result
from pointserve.sessions import create_frame_context
from pointserve.synthetic.drive import SURFACE_CLASSES, LidarModel, SyntheticDrive
from pointserve_segmentation.schemas import SegmentOptions
from pointserve_segmentation.temporal.fusion import LabelFusion
from pointserve_segmentation.temporal.processor import TemporalProcessor

CARD = Card.model_construct(classes=[*SURFACE_CLASSES, "truck", "person"])
CAR, TRUCK = CARD.classes.index("car"), CARD.classes.index("truck")
DRIVE = SyntheticDrive(moving_car_count=2)
TO_UTM = make_rigid_transform(TO_Z_UP["-y"] @ make_yaw_rotation(1.0), np.array([456_000, 5_430_000, 110]))


@pytest.fixture(scope="module")
def scans():
    return list(DRIVE.generate_scans(9))


def create_processor(**options):
    return TemporalProcessor(CARD, SegmentOptions(temporal=True, instances=True, **options))


def process_scan(processor, scan, pose=None, labels=None, settings=None, confidence=0.9):
    fields = {} if scan.point_times is None else {"time": scan.point_times}
    arrays = {"labels": scan.labels if labels is None else labels, "confidence": np.full(len(scan.xyz), confidence)}
    result = Result(arrays=arrays, details={"settings": settings or {}})
    frame = create_frame_context(0, scan.timestamp, pose)
    return processor.process_frame(Cloud(scan.xyz, fields=fields), frame, result)


def find_instance(result, mask):
    return result.instances[np.bincount(result.instance_ids[mask] + 1)[1:].argmax()]


def assert_motion_is_correct(scans, results, to_cloud_axes=TO_Z_UP["z"]):
    assert not any(result.restarted or result.warnings for result in results)
    for index, speed in enumerate((-6, 14)):
        track = [
            find_instance(result, scan.object_ids == len(DRIVE.boxes) + index)
            for scan, result in zip(scans, results, strict=True)
        ]
        assert len({instance["id"] for instance in track}) == 1 and track[0]["velocity"] is None
        np.testing.assert_allclose(track[-1]["velocity"], to_cloud_axes @ (speed, 0, 0), atol=1)
    assert results[-1].moving[scans[-1].is_moving].mean() > 0.95
    assert results[-1].moving[~scans[-1].is_moving].mean() < 0.002


@pytest.mark.parametrize("frame_indices", [range(9), (0, 1, 2, 3, 7, 8)], ids=["10 Hz", "dropped frames"])
@pytest.mark.parametrize("source", ["odometry", "sender", "sender, with gaps"])
def test_poses_and_motion(scans, source, frame_indices):
    scans, processor = [scans[index] for index in frame_indices], create_processor()
    to_fixed_frame = np.linalg.inv(scans[0].pose) if source == "odometry" else TO_UTM
    poses = [to_fixed_frame @ scan.pose for scan in scans]
    unposed_indices = {"odometry": range(9), "sender": (), "sender, with gaps": (2, 3)}[source]
    results = [
        process_scan(processor, scan, None if i in unposed_indices else poses[i]) for i, scan in enumerate(scans)
    ]
    np.testing.assert_allclose([result.pose for result in results], poses, atol=0.1, rtol=0)
    assert_motion_is_correct(scans, results)


def test_millimetres_with_y_up(scans):
    processor, to_cloud_axes = create_processor(units="mm", up="y"), TO_Z_UP["y"].T
    results = [process_scan(processor, replace(scan, xyz=1000 * scan.xyz @ to_cloud_axes.T)) for scan in scans]
    assert_motion_is_correct(scans, results, to_cloud_axes)
    np.testing.assert_allclose(np.array(results[-1].pose)[:3, 3], (8, 0, 0), atol=0.1)


def test_scans_in_a_world_frame(scans):
    processor, offset = create_processor(), TO_UTM[:3, 3]
    world_scans = [replace(scan, xyz=scan.xyz @ scan.pose[:3, :3].T + scan.pose[:3, 3] + offset) for scan in scans]
    results = [process_scan(processor, scan, settings={"frame": "world"}) for scan in world_scans]
    assert_motion_is_correct(scans, results)
    np.testing.assert_allclose(results[-1].pose, np.eye(4), atol=1e-6)


@pytest.mark.parametrize("has_poses", [False, True])
def test_skewed_scans(has_poses):
    scans = list(SyntheticDrive(moving_car_count=2, lidar=LidarModel(is_skewed=True)).generate_scans(9))
    processor = create_processor()
    results = [process_scan(processor, scan, scan.pose if has_poses else None) for scan in scans]
    assert_motion_is_correct(scans, results)


def test_fusion_removes_label_noise_and_a_track_votes_its_class(scans):
    processor, rng = create_processor(), np.random.default_rng(0)
    for scan in scans:
        is_noise = (rng.random(len(scan.xyz)) < 0.2) & (scan.labels != CAR)
        labels = np.where(is_noise, rng.integers(CAR, size=len(scan.xyz)), scan.labels)
        if scan is scans[-1]:
            labels[scan.is_moving] = TRUCK
        result = process_scan(processor, scan, scan.pose, labels, confidence=0.75)
    assert (result.labels != scan.labels).mean() < (labels != scan.labels).mean() / 3
    assert find_instance(result, scan.object_ids == len(DRIVE.boxes))["class"] == "car"


@pytest.mark.parametrize("has_poses", [False, True])
def test_late_and_repeated_frames_change_no_state(scans, has_poses):
    def run_frames(indices):
        processor = create_processor()
        return [process_scan(processor, scans[i], scans[i].pose if has_poses else None) for i in indices]

    expected, results = run_frames([0, 1, 2, 4, 5]), run_frames([0, 1, 2, 4, 4, 3, 5])
    assert not any(result.restarted or result.warnings for result in results)
    assert results[-1].pose == expected[-1].pose
    assert [entry["velocity"] for entry in results[-1].instances] == [e["velocity"] for e in expected[-1].instances]
    assert [entry["id"] for entry in results[4].instances] == [entry["id"] for entry in results[3].instances]
    late, newest = (find_instance(results[i], scans[j].object_ids == len(DRIVE.boxes)) for i, j in ((5, 3), (3, 4)))
    assert late["id"] == newest["id"] and late["moving"]


@pytest.mark.parametrize("fault", ["stale pose", "turned pose", "another street", "clock jump", "long gap"])
def test_fault_restarts_the_session(scans, fault):
    processor, scan = create_processor(), scans[3]
    earlier_results = [process_scan(processor, scan, scan.pose) for scan in scans[:3]]
    scan, pose = {
        "stale pose": (scan, scans[2].pose),
        "turned pose": (scan, scan.pose @ make_rigid_transform(make_yaw_rotation(0.05))),
        "another street": (SyntheticDrive(seed=5).generate_scan(0.3), None),
        "clock jump": (replace(scan, timestamp=-5.0), scan.pose),
        "long gap": (replace(scan, timestamp=5.0), scan.pose),
    }[fault]
    result = process_scan(processor, scan, pose)
    assert result.restarted and result.warnings[0].startswith("the session restarted, because")
    assert np.array_equal(result.labels, process_scan(create_processor(), scan, pose).labels)
    earlier_ids = {instance["id"] for earlier in earlier_results for instance in earlier.instances}
    assert result.instances and earlier_ids.isdisjoint(instance["id"] for instance in result.instances)


def test_late_frame_with_a_wrong_pose_is_labelled_alone(scans):
    processor = create_processor()
    results = [process_scan(processor, scans[i], scans[j].pose) for i, j in ((0, 0), (2, 2), (1, 2), (3, 3))]
    assert results[2].pose is None and "labelled alone" in results[2].warnings[0]
    assert not any(result.restarted for result in results)


def test_sessions_share_no_id(scans):
    first, second = ({entry["id"] for entry in process_scan(create_processor(), scans[0]).instances} for _ in range(2))
    assert first and first.isdisjoint(second) and max(first | second) < 2**53


def test_full_voxel_cache_evicts_the_oldest(scans):
    fusion, xyz = LabelFusion(np.zeros(2, bool)), scans[0].xyz
    poses = np.array([make_rigid_transform(np.eye(3), np.array([2500.0 * i, 0, 0])) for i in range(40)])
    for i, pose in enumerate(poses):
        labels = np.zeros(len(xyz), np.int16)
        fusion.add_frame(xyz, pose, i / 100, labels, np.ones(len(xyz), np.float32), labels + 1)
    oldest, newest = fusion.measure_overlaps(xyz, poses[[0, -1]], 0.4)
    assert oldest < 0.01 and newest > 0.99


def test_memory_is_flat():
    processor, byte_counts = create_processor(), []
    drive = SyntheticDrive(length_m=600, speed=25, lidar=LidarModel(column_count=256))
    process_scan(create_processor(), drive.generate_scan(0))
    tracemalloc.start()
    for scan in drive.generate_scans(100, time_step=0.2):
        assert not process_scan(processor, scan, scan.pose).restarted
        byte_counts.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert np.mean(byte_counts[-20:]) - np.mean(byte_counts[30:50]) < 100_000
