"""ros2 run pointserve_ros node --ros-args -r points:=/ouster/points -p server:=localhost:50051"""

import dataclasses
from contextlib import closing, suppress

import rclpy
import tf2_ros
from rclpy.duration import Duration
from rclpy.executors import ExternalShutdownException
from rclpy.qos import qos_profile_sensor_data
from rclpy.time import Time
from rosidl_runtime_py.utilities import get_message

from pointserve_ros.bridge import Bridge, Parameters
from pointserve_ros.conversion import convert_transform_to_matrix

OUTPUT_TYPES = {
    "points_labelled": "sensor_msgs/msg/PointCloud2",
    "detections": "vision_msgs/msg/Detection3DArray",
    "pose": "geometry_msgs/msg/PoseWithCovarianceStamped",
}
PUBLISHER_DEPTH = 10
TF_TIMEOUT_S = 0.05
LOG_INTERVAL_S = 2.0


def create_bridge(node):
    defaults = dataclasses.asdict(Parameters())
    parameters = Parameters(**{name: node.declare_parameter(name, value).value for name, value in defaults.items()})
    publishers = {
        topic: node.create_publisher(get_message(type_name), topic, PUBLISHER_DEPTH)
        for topic, type_name in OUTPUT_TYPES.items()
    }
    tf_listener = tf2_ros.TransformListener(tf2_ros.Buffer(), node) if parameters.odom_frame else None

    def log_warning(text):
        node.get_logger().warning(text, throttle_duration_sec=LOG_INTERVAL_S)

    def lookup_pose(header):
        if tf_listener is None:
            return None
        try:
            stamped = tf_listener.buffer.lookup_transform(
                parameters.odom_frame, header.frame_id, Time.from_msg(header.stamp), Duration(seconds=TF_TIMEOUT_S)
            )
        except tf2_ros.TransformException as error:
            log_warning(f"a cloud is sent without a pose: {error}")
            return None
        return convert_transform_to_matrix(stamped.transform)

    bridge = Bridge(
        parameters, get_message, lambda topic, message: publishers[topic].publish(message), log_warning, lookup_pose
    )
    cloud_type = get_message("sensor_msgs/msg/PointCloud2")
    node.create_subscription(cloud_type, "points", bridge.submit_cloud, qos_profile_sensor_data)
    return bridge


def main():
    """The main thread spins, since rclpy handles SIGINT and SIGTERM by ending `spin`."""
    rclpy.init()
    node = rclpy.create_node("pointserve")
    try:
        with closing(create_bridge(node)), suppress(KeyboardInterrupt, ExternalShutdownException):
            rclpy.spin(node)
    finally:
        node.destroy_node()
        rclpy.try_shutdown()


if __name__ == "__main__":
    main()
