"""The ROS 2 package, except its calls to rclpy, of which no registry here has the makers' build.

Messages are rosbags' classes for ROS 2 Humble's definitions, and each is checked by a round trip through CDR.
"""

import array
import queue
import subprocess
import sys
from dataclasses import replace
from importlib import import_module

import numpy as np
import pytest
from rosbags.typesys import get_types_from_msg
from scipy.spatial.transform import Rotation

from pointserve.formats.readers.bags.messages import Message
from pointserve.result import Result
from tests.formats.recordings import POINT_CLOUD_TYPE, ROS2, build_cloud_message, build_header
from tests.support.servers import ROOT, find_free_port

PACKAGE_DIRECTORY = ROOT / "examples/ros2/pointserve_ros"
# The fields of vision_msgs 4, which rosbags does not include.
VISION_DEFINITIONS = {
    "ObjectHypothesis": "string class_id\nfloat64 score",
    "ObjectHypothesisWithPose": "ObjectHypothesis hypothesis\ngeometry_msgs/PoseWithCovariance pose",
    "BoundingBox3D": "geometry_msgs/Pose center\ngeometry_msgs/Vector3 size",
    "Detection3D": "std_msgs/Header header\nObjectHypothesisWithPose[] results\nBoundingBox3D bbox\nstring id",
    "Detection3DArray": "std_msgs/Header header\nDetection3D[] detections",
}
for _name, _definition in VISION_DEFINITIONS.items():
    ROS2.register(get_types_from_msg(_definition, f"vision_msgs/msg/{_name}"))


@pytest.fixture(autouse=True)
def package_on_path(monkeypatch):
    monkeypatch.syspath_prepend(PACKAGE_DIRECTORY)


@pytest.fixture
def conversion():
    return import_module("pointserve_ros.conversion")


def create_bridge(publish, log_warning, **parameters):
    module = import_module("pointserve_ros.bridge")
    return module.Bridge(module.Parameters(**parameters), ROS2.types.__getitem__, publish, log_warning)


def serialize_message(message):
    if message.__msgtype__ == POINT_CLOUD_TYPE:
        assert isinstance(message.data, array.array)  # the only type that rclpy does not check byte by byte
        message = replace(message, data=np.frombuffer(message.data, np.uint8))
    return Message(bytes(ROS2.serialize_cdr(message, message.__msgtype__)), "cdr", message.__msgtype__)


def reparse_message(message):
    return ROS2.deserialize_cdr(serialize_message(message).content, message.__msgtype__)


def to_array(vector):
    return np.array([getattr(vector, name) for name in "xyzw" if hasattr(vector, name)])


def test_bridge_publishes_labels_and_tracks(server, scan):
    scan, published, warnings = scan[: len(scan) // 2 * 2], queue.SimpleQueue(), []
    bridge = create_bridge(lambda *item: published.put(item), warnings.append, server=server.address)
    message = build_cloud_message(ROS2, scan)
    bridge.submit_cloud(replace(message, data=message.data[:100]))
    bridge.submit_cloud(message)
    outputs = dict(published.get(timeout=120) for _ in range(2))
    bridge.close()
    with server.create_client() as client:
        (expected,) = client.stream([scan], temporal=True, instances=True)

    assert len(warnings) == 1 and "too few" in warnings[0]
    cloud, detections = (
        serialize_message(outputs["points_labelled"]).decode_cloud(),
        reparse_message(outputs["detections"]),
    )
    assert outputs["points_labelled"].header == detections.header == message.header
    assert np.array_equal(cloud.to_array(), scan) and cloud.grid_shape == (2, len(scan) // 2)
    for field_name, array_name in [("label", "labels"), ("detection", "instance_ids"), ("moving", "moving")]:
        assert np.array_equal(cloud.fields[field_name], expected.arrays[array_name])
    assert len({detection.id for detection in detections.detections}) == len(expected.instances) > 0
    for index, detection in enumerate(detections.detections):
        centre, rotation = (
            detection.bbox.center.position,
            Rotation.from_quat(to_array(detection.bbox.center.orientation)),
        )
        local_xyz = rotation.inv().apply(cloud.xyz[cloud.fields["detection"] == index] - to_array(centre))
        assert (np.abs(local_xyz) <= to_array(detection.bbox.size) / 2 + 0.01).all()
        assert detection.results[0].hypothesis.class_id == expected.instances[index]["class"]


def test_bridge_closes_while_server_is_unreachable(scan):
    bridge = create_bridge(pytest.fail, pytest.fail, server=f"127.0.0.1:{find_free_port()}", map="town")
    bridge.submit_cloud(build_cloud_message(ROS2, scan[:10]))
    bridge.close()
    for thread in bridge._threads:
        thread.join(60)
    assert [thread.is_alive() for thread in bridge._threads] == [False, False]


@pytest.mark.parametrize("rotation_vector", [(0, 0, 0), (0, 0, np.pi), (np.pi, 0, 0), (0.3, -2, 1)])
def test_located_pose_keeps_rotation_and_covariance(conversion, rotation_vector):
    matrix, covariance = np.eye(4), np.arange(36.0).reshape(6, 6)
    matrix[:3] = np.column_stack([Rotation.from_rotvec(rotation_vector).as_matrix(), [4e5, 5e6, 2]])
    match, header = {"pose": matrix.tolist(), "covariance": covariance.tolist()}, build_header(ROS2)
    message = reparse_message(
        conversion.MessageBuilder(ROS2.types.__getitem__).build_located_pose(header, match, "map")
    )
    assert (message.header.stamp, message.header.frame_id) == (header.stamp, "map")
    assert np.array_equal(message.pose.covariance, covariance.ravel())
    position, orientation = message.pose.pose.position, message.pose.pose.orientation
    np.testing.assert_allclose(Rotation.from_quat(to_array(orientation)).as_matrix(), matrix[:3, :3], atol=1e-9)
    transform = ROS2.types["geometry_msgs/msg/Transform"](position, orientation)
    np.testing.assert_allclose(conversion.convert_transform_to_matrix(transform), matrix, atol=1e-9)


def test_big_endian_cloud_keeps_point_times_and_replaces_label(conversion):
    records = np.zeros(3, [("x", ">f4"), ("y", ">f4"), ("z", ">f4"), ("t", ">u4"), ("label", "u1")])
    records["x"], records["t"] = [1, 2, 3], [0, 50, 99]
    point_field = ROS2.types["sensor_msgs/msg/PointField"]
    fields = [point_field(name, 4 * i, [7, 7, 7, 6, 2][i], 1) for i, name in enumerate(records.dtype.names)]
    message = ROS2.types[POINT_CLOUD_TYPE](build_header(ROS2), 1, 3, fields, True, 17, 0, records.view(np.uint8), True)
    assert conversion.read_points(message).tolist() == records[["x", "y", "z", "t"]].tolist()
    result = Result(arrays={"labels": np.int16([-1, 0, 300])})
    output = conversion.MessageBuilder(ROS2.types.__getitem__).build_labelled_cloud(message, result)
    cloud = serialize_message(output).decode_cloud()
    assert (cloud.fields["label"].tolist(), cloud.fields["t"].tolist()) == ([-1, 0, 300], [0, 50, 99])


def test_package_installs_where_ros_finds_it(tmp_path):
    """colcon builds an ament_python package with these commands."""
    command = ["egg_info", "--egg-base", tmp_path, "build", "--build-base", tmp_path / "build", "install"]
    command += ["--prefix", tmp_path, "--record", tmp_path / "record", "--single-version-externally-managed"]
    subprocess.run([sys.executable, "setup.py", "-q", *command], cwd=PACKAGE_DIRECTORY, check=True, capture_output=True)
    for path in ["lib/pointserve_ros/node", "share/ament_index/resource_index/packages/pointserve_ros"]:
        assert (tmp_path / path).is_file()
