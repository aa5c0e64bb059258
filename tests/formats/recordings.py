"""Builders for ROS messages and bags, written by rosbags and mcap."""

import io
import struct
import zlib

import numpy as np
import zstandard
from mcap.writer import CompressionType, IndexType
from mcap.writer import Writer as McapWriter
from rosbags import rosbag1, rosbag2
from rosbags.typesys import Stores, get_types_from_msg, get_typestore

ROS1, ROS2 = get_typestore(Stores.ROS1_NOETIC), get_typestore(Stores.ROS2_HUMBLE)
POINT_CLOUD_TYPE, STRING_TYPE = "sensor_msgs/msg/PointCloud2", "std_msgs/msg/String"
LIVOX, LIVOX_POINT = "livox_ros_driver2/msg/CustomMsg", "livox_ros_driver2/msg/CustomPoint"
COMPRESSED = "point_cloud_interfaces/msg/CompressedPointCloud2"
ROS1_DRACO = "draco_point_cloud_transport/msg/CompressedPointCloud2"
PACKET = "ouster_ros/msg/PacketMsg"
_COMPRESSED_FIELDS = (
    "std_msgs/Header header;uint32 height;uint32 width;sensor_msgs/PointField[] fields;bool is_bigendian;"
    "uint32 point_step;uint32 row_step;uint8[] compressed_data;bool is_dense"
)
_DEFINITIONS = {
    LIVOX_POINT: "uint32 offset_time;float32 x;float32 y;float32 z;uint8 reflectivity;uint8 tag;uint8 line",
    LIVOX: "std_msgs/Header header;uint64 timebase;uint32 point_num;uint8 lidar_id;uint8[3] rsvd;CustomPoint[] points",
    COMPRESSED: _COMPRESSED_FIELDS + ";string format",
    ROS1_DRACO: _COMPRESSED_FIELDS,
    PACKET: "uint8[] buf",
}
for _store in (ROS1, ROS2):
    for _name, _definition in _DEFINITIONS.items():
        _store.register(get_types_from_msg(_definition.replace(";", "\n"), _name))
ROS1.register(get_types_from_msg("geometry_msgs/TransformStamped[] transforms", "tf2_msgs/msg/TFMessage"))


def build_header(store, frame_id="lidar"):
    stamp = store.types["builtin_interfaces/msg/Time"](1, 0)
    return store.types["std_msgs/msg/Header"](*[0] * (store is ROS1), stamp, frame_id)


def build_cloud_message(store, scan):
    """Build a PointCloud2 of two rows, with padding after each point and each row."""
    types, offsets = store.types, {"x": 0, "y": 4, "z": 8, "intensity": 16}
    fields = [types["sensor_msgs/msg/PointField"](name, offset, 7, 1) for name, offset in offsets.items()]
    rows = np.pad(np.insert(scan, 3, 0, axis=1).reshape(2, -1), ((0, 0), (0, 2))).view(np.uint8)
    return types[POINT_CLOUD_TYPE](
        build_header(store), 2, len(scan) // 2, fields, False, 20, rows.shape[1], rows.ravel(), True
    )


def build_livox_message(store, scan, frame_id="livox"):
    points = [
        store.types[LIVOX_POINT](1000 * index, x, y, z, round(intensity * 252), 16, index % 4)
        for index, (x, y, z, intensity) in enumerate(scan.tolist())
    ]
    return store.types[LIVOX](build_header(store, frame_id), 7, len(points), 0, np.zeros(3, np.uint8), points)


def encode_draco_columns(columns):
    """Encode one attribute per field, even for x, y and z, as draco_point_cloud_transport does in sequential mode.

    DracoPy's encoder cannot write that layout.
    """
    data_types = {"uint8": 2, "uint16": 4, "float32": 9, "float64": 10}
    header = b"DRACO" + struct.pack("<BBBBHiBB", 2, 3, 0, 0, 0, len(columns[0]), 1, len(columns))
    table = [
        bytes([4 * (index > 2), data_types[values.dtype.name], values[0].size, 0, index])
        for index, values in enumerate(columns)
    ]
    return b"".join([header, *table, bytes(len(columns)), *(values.tobytes() for values in columns)])


def build_compressed_message(store, scan, codec):
    cloud = build_cloud_message(store, scan)
    encoders = {
        "zstd": zstandard.compress,
        "zlib": zlib.compress,
        "gzip": lambda data: zlib.compress(data, wbits=31),
        "draco": lambda _: encode_draco_columns(list(scan.T)),
    }
    data = np.frombuffer(encoders.get(codec, bytes)(cloud.data.tobytes()), np.uint8)
    values = cloud.header, cloud.height, cloud.width, cloud.fields, False, cloud.point_step, cloud.row_step, data, True
    if store is ROS1 and codec == "draco":
        return store.types[ROS1_DRACO](*values)
    return store.types[COMPRESSED](*values, codec.replace("gzip", "zlib"))


def write_bag(path, topics, build_message=build_cloud_message):
    """Write a bag whose container and compression follow from `path.name`. `build_message` takes a typestore and a
    scan.
    """
    if path.suffix == ".bag":
        writer, store, encode = rosbag1.Writer(path), ROS1, ROS1.serialize_ros1
        if path.stem.upper() in writer.CompressionFormat.__members__:
            writer.set_compression(writer.CompressionFormat[path.stem.upper()])
    else:
        storage = rosbag2.StoragePlugin.MCAP if path.name == "mcap" else rosbag2.StoragePlugin.SQLITE3
        writer, store, encode = rosbag2.Writer(path, version=9, storage_plugin=storage), ROS2, ROS2.serialize_cdr
        if path.name.endswith("zstd"):
            writer.set_compression(rosbag2.CompressionMode.MESSAGE, rosbag2.CompressionFormat.ZSTD)
    with writer:
        writer.write(
            writer.add_connection("/status", STRING_TYPE, typestore=store),
            1,
            encode(store.types[STRING_TYPE]("ok"), STRING_TYPE),
        )
        for topic, scans in topics.items():
            messages = [build_message(store, scan) for scan in scans]
            connection = writer.add_connection(topic, messages[0].__msgtype__, typestore=store)
            for i, message in enumerate(messages):
                writer.write(connection, 10 + i, encode(message, message.__msgtype__))
    return path


def encode_unindexed_mcap(scan):
    """Encode an MCAP file without the optional summary section."""
    options = {
        "use_statistics": False,
        "repeat_channels": False,
        "repeat_schemas": False,
        "index_types": IndexType.NONE,
    }
    writer = McapWriter(file := io.BytesIO(), compression=CompressionType.LZ4, **options)
    writer.start("ros2")
    channel = writer.register_channel("/points", "cdr", writer.register_schema(POINT_CLOUD_TYPE, "ros2msg", b""))
    writer.add_message(channel, 1, bytes(ROS2.serialize_cdr(build_cloud_message(ROS2, scan), POINT_CLOUD_TYPE)), 1)
    writer.finish()
    return file.getvalue()
