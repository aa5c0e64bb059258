"""The order, timestamps and poses of a recording's frames."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from pointserve.errors import InvalidInput
from pointserve.formats.sequences import open_recording
from pointserve.geometry.transforms import make_rigid_transform, make_yaw_rotation
from tests.formats.recordings import build_cloud_message, build_header, write_bag

SCAN = np.random.default_rng(0).normal(size=(40, 4)).astype(np.float32)
START_S = 1_700_000_000
CLOUD_TIMES_S = (0.03, 0.13, 0.33)
POSE_TIMES_S = np.arange(9) * 0.05
MOUNTING = make_rigid_transform(Rotation.from_euler("yz", [0.2, 1.0]).as_matrix(), np.array([1.2, 0, 1.7]))


def compute_base_pose(time_s):
    return make_rigid_transform(make_yaw_rotation(0.5 * time_s), np.array([10 * time_s, 500, 0]))


def build_stamped_header(store, time_s, frame_id):
    stamp = store.types["builtin_interfaces/msg/Time"](START_S, round(time_s * 1e9))
    return replace(build_header(store, frame_id), stamp=stamp)


def make_cloud(time_s, scan=SCAN):
    return lambda store: replace(build_cloud_message(store, scan), header=build_stamped_header(store, time_s, "lidar"))


def build_geometry(store, type_name, position_type, pose):
    position = store.types[f"geometry_msgs/msg/{position_type}"](*pose[:3, 3])
    rotation = store.types["geometry_msgs/msg/Quaternion"](*Rotation.from_matrix(pose[:3, :3]).as_quat())
    return store.types[f"geometry_msgs/msg/{type_name}"](position, rotation)


def make_tf(time_s, parent, child, pose):
    def build_message(store):
        header, transform = (
            build_stamped_header(store, time_s, parent),
            build_geometry(store, "Transform", "Vector3", pose),
        )
        stamped = store.types["geometry_msgs/msg/TransformStamped"](header, child, transform)
        return store.types["tf2_msgs/msg/TFMessage"]([stamped])

    return build_message


def make_odometry(time_s):
    def build_message(store):
        types, zeros = store.types, store.types["geometry_msgs/msg/Vector3"](0, 0, 0)
        pose = build_geometry(store, "Pose", "Point", compute_base_pose(time_s))
        return types["nav_msgs/msg/Odometry"](
            build_stamped_header(store, time_s, "odom"),
            "base_link",
            types["geometry_msgs/msg/PoseWithCovariance"](pose, np.zeros(36)),
            types["geometry_msgs/msg/TwistWithCovariance"](
                types["geometry_msgs/msg/Twist"](zeros, zeros), np.zeros(36)
            ),
        )

    return build_message


def make_motion_tf(parent="odom", child="base_link", times_s=POSE_TIMES_S):
    return [make_tf(time_s, parent, child, compute_base_pose(time_s)) for time_s in times_s]


CLOUDS = {"/points": list(map(make_cloud, CLOUD_TIMES_S))}
STATIC_TF = {"/tf_static": [make_tf(0, "base_link", "lidar", MOUNTING)]}
ODOMETRY = list(map(make_odometry, POSE_TIMES_S))
REPEATED_MOUNTING = [make_tf(time_s, "/base_link", "/lidar", MOUNTING) for time_s in (0, 0.9)]


def read_frames(path, **arguments):
    with open_recording(path, **arguments) as recording:
        frames = list(recording.frames)
    assert len(frames) == recording.frame_count
    return frames


def read_bag_frames(path, topics, **arguments):
    return read_frames(write_bag(path, topics, lambda store, build: build(store)), **arguments)


@pytest.mark.parametrize("container", ["lz4.bag", "sqlite", "mcap"])
@pytest.mark.parametrize(
    "topics",
    [
        STATIC_TF | {"/tf": make_motion_tf() + make_motion_tf("map", "odom")},
        STATIC_TF | {"/odom": ODOMETRY},
        {"/tf": REPEATED_MOUNTING + make_motion_tf()[::-1]},
        STATIC_TF | {"/tf": make_motion_tf(), "/other/tf": [make_tf(0.02, "odom", "base_link", np.eye(4))]},
    ],
    ids=["tf", "odometry", "unordered tf with repeated mounting", "another robot"],
)
def test_bag_poses_are_interpolated_at_header_stamps(tmp_path, container, topics):
    frames = read_bag_frames(tmp_path / container, CLOUDS | topics)
    assert [frame.timestamp - START_S for frame in frames] == pytest.approx(CLOUD_TIMES_S, abs=1e-6)
    for frame, time_s in zip(frames, CLOUD_TIMES_S, strict=True):
        np.testing.assert_allclose(frame.pose, compute_base_pose(time_s) @ MOUNTING, atol=1e-4)
        assert frame.warning is None and np.array_equal(frame.read_cloud().to_array(), SCAN)


@pytest.mark.parametrize(
    ("topics", "expected_warning"),
    [
        (STATIC_TF, None),
        ({"/tf": [make_tf(time_s, "map", "lidar", np.eye(4)) for time_s in POSE_TIMES_S]}, None),
        ({"/tf": make_motion_tf("base_link", "lidar")}, None),
        ({"/odom": ODOMETRY}, "no static transform links"),
        (STATIC_TF | {"/wheel_odom": ODOMETRY, "/gps_odom": ODOMETRY}, "several odometry topics"),
        (STATIC_TF | {"/tf": make_motion_tf(times_s=[0, 0.9])}, "does not cover"),
        (STATIC_TF | {"/tf": make_motion_tf(times_s=[0.5, 0.6])}, "does not cover"),
    ],
    ids=["static", "constant", "pan and tilt", "no mounting", "ambiguous", "gap", "later"],
)
def test_bag_without_sensor_motion_gives_no_poses(tmp_path, topics, expected_warning):
    for frame in read_bag_frames(tmp_path / "mcap", CLOUDS | topics):
        assert frame.pose is None
        assert expected_warning in frame.warning if expected_warning else frame.warning is None


def test_bag_poses_can_be_ignored(tmp_path):
    frames = read_bag_frames(tmp_path / "mcap", CLOUDS | STATIC_TF | {"/odom": ODOMETRY}, read_poses=False)
    assert [frame.pose for frame in frames] == [None] * 3


def test_unstamped_bag_is_at_default_rate(tmp_path):
    def build_message(store):
        header = replace(build_header(store), stamp=store.types["builtin_interfaces/msg/Time"](0, 0))
        return replace(build_cloud_message(store, SCAN), header=header)

    frames = read_bag_frames(tmp_path / "plain.bag", {"/points": [build_message] * 3})
    assert [frame.timestamp for frame in frames] == pytest.approx([0, 0.1, 0.2])


def write_drive(directory, stems, times=None):
    (directory / "velodyne").mkdir()
    for stem in stems:
        SCAN.tofile(directory / f"velodyne/{stem}.bin")
    if times is not None:
        (directory / "times.txt").write_bytes(times)
    return directory


@pytest.mark.parametrize(
    ("stems", "times", "expected_offsets_s"),
    [
        (["scan_9", "scan_10", "scan_13"], None, [0, 0.1, 0.4]),
        (["a", "b", "c"], None, [0, 0.1, 0.2]),
        (["1700000000.95", "1700000001.0", "1700000001.15"], None, [0, 0.05, 0.2]),
        (["1700000000950000", "1700000001000000", "1700000001150000"], None, [0, 0.05, 0.2]),
        (["20270110115959900", "20270110120000000", "20270110120000100"], None, [0, 0.1, 0.2]),
        (["0", "1", "2"], b"0.000000e+00\n1.036000e-01\n2.1e-01\n", [0, 0.1036, 0.21]),
        (["0", "2", "3"], b"0\n0.05\n0.1\n0.15\n0.2", [0, 0.1, 0.15]),
        (["0", "1", "2"], "time\r\n0,5\r\n0,55\r\n0,6\r\n\r\n".encode("utf-16"), [0, 0.05, 0.1]),
        (["0", "1"], b"2011-09-26 13:02:25.951199337\n2011-09-26 13:02:26.051199337\n", [0, 0.1]),
    ],
)
def test_directory_timestamps_come_from_times_file_or_names(tmp_path, stems, times, expected_offsets_s):
    for path in (write_drive(tmp_path, stems, times), tmp_path / "velodyne"):
        frames = read_frames(path)
        assert [frame.name for frame in frames] == stems
        assert [frame.timestamp - frames[0].timestamp for frame in frames] == pytest.approx(
            expected_offsets_s, abs=1e-5
        )


@pytest.mark.parametrize(("times", "message"), [(b"0\n0.1\n", "2 times for 3 scans"), (b"0\nnan\n1", "line 2")])
def test_invalid_times_file_is_rejected(tmp_path, times, message):
    with pytest.raises(InvalidInput, match=message):
        read_frames(write_drive(tmp_path, ["0", "1", "2"], times))


def test_directory_with_several_drives_is_rejected(tmp_path):
    for name in ("00", "01"):
        (tmp_path / name).mkdir()
        write_drive(tmp_path / name, ["0"])
    with pytest.raises(InvalidInput, match="several recordings"):
        read_frames(tmp_path)
