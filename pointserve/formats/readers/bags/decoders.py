"""The rosbags deserializer for each message encoding. They are slow to build, so this module is imported lazily."""

from typing import Any

from rosbags.typesys import Stores, get_types_from_msg, get_typestore

_COMPRESSED_CLOUD = """
std_msgs/Header header
uint32 height
uint32 width
sensor_msgs/PointField[] fields
bool is_bigendian
uint32 point_step
uint32 row_step
uint8[] compressed_data
bool is_dense
"""
_DEFINITIONS = {
    "pointserve/msg/CompressedPointCloud2": _COMPRESSED_CLOUD + "string format",
    "pointserve/msg/DracoPointCloud2": _COMPRESSED_CLOUD,
    "pointserve/msg/PacketMsg": "uint8[] buf",
    "pointserve/msg/TFMessage": "geometry_msgs/TransformStamped[] transforms",
}


def build_typestore(distribution: Any) -> Any:
    store = get_typestore(distribution)
    for name, definition in _DEFINITIONS.items():
        store.register(get_types_from_msg(definition, name))
    return store


DECODERS = {
    "ros1": build_typestore(Stores.ROS1_NOETIC).deserialize_ros1,
    "cdr": build_typestore(Stores.ROS2_HUMBLE).deserialize_cdr,
}
