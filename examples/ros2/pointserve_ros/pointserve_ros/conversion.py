"""Conversions between ROS 2 messages and pointserve's arrays and results."""

import array

import numpy as np

from pointserve.cloud import POINT_TIME_FIELDS

FIELD_DTYPES = dict(enumerate(("i1", "u1", "i2", "u2", "i4", "u4", "f4", "f8"), 1))  # by PointField.datatype
INTENSITY_FIELDS = ("intensity", "reflectivity")
# By the result's array: the PointField's name and datatype. Each field takes four bytes of a point.
OUTPUT_FIELDS = {"labels": ("label", 5), "instance_ids": ("detection", 5), "moving": ("moving", 2)}


def view_point_bytes(message):
    """Return the (height, width, point_step) bytes of a PointCloud2. Raises ValueError if its data is too short."""
    row_bytes, data = message.width * message.point_step, np.frombuffer(message.data, np.uint8)
    # Some drivers set row_step to 0 or to the size of the whole cloud, so the data's size takes precedence.
    row_step = row_bytes if len(data) == row_bytes * message.height else max(message.row_step, row_bytes)
    if row_step * (message.height - 1) + row_bytes > len(data):
        raise ValueError(f"the cloud has {len(data)} bytes, too few for {message.height} rows of {row_step}")
    shape = message.height, message.width, message.point_step
    return np.ndarray(shape, np.uint8, data, 0, (row_step, message.point_step, 1))


def read_points(message, include_times=True):
    """Return the coordinates, intensity and times of a PointCloud2: a structured array, or without times a 2D one."""
    fields = {field.name: field for field in message.fields if field.datatype in FIELD_DTYPES}
    if not fields.keys() >= set("xyz"):
        raise ValueError(f"the cloud needs the fields x, y and z, and has: {', '.join(fields)}")
    names = [*"xyz", *[name for name in INTENSITY_FIELDS if name in fields][:1]]
    names += [name for name in POINT_TIME_FIELDS if name in fields and include_times]
    layout = {
        "names": names,
        "formats": [_get_dtype(message, fields[name].datatype) for name in names],
        "offsets": [fields[name].offset for name in names],
        "itemsize": message.point_step,
    }
    records = np.ascontiguousarray(view_point_bytes(message)).reshape(-1).view(np.dtype(layout))
    columns = [records[name] for name in names]
    return np.rec.fromarrays(columns, names=names) if include_times else np.column_stack(columns)


def read_timestamp(header):
    """Return None for the zero stamp of a driver that sets none."""
    return header.stamp.sec + header.stamp.nanosec * 1e-9 or None


def convert_transform_to_matrix(transform):
    """Return the 4×4 matrix of a geometry_msgs/Transform."""
    x, y, z, w = (getattr(transform.rotation, name) for name in "xyzw")
    skew, matrix = np.array([[0, -z, y], [z, 0, -x], [-y, x, 0]]), np.eye(4)
    matrix[:3, :3] += 2 * (w * skew + skew @ skew)
    matrix[:3, 3] = [getattr(transform.translation, name) for name in "xyz"]
    return matrix


def convert_rotation_to_quaternion(rotation):
    """Return x, y, z and w. The quaternion is the principal eigenvector of this matrix, at any angle."""
    products, trace = np.empty((4, 4)), np.trace(rotation)
    products[:3, :3], products[3, 3] = rotation + rotation.T - trace * np.eye(3), trace
    products[3, :3] = products[:3, 3] = (rotation - rotation.T)[[2, 0, 1], [1, 2, 0]]
    quaternion = np.linalg.eigh(products)[1][:, -1]
    return quaternion if quaternion[3] >= 0 else -quaternion


def _get_dtype(message, datatype):
    return np.dtype((">" if message.is_bigendian else "<") + FIELD_DTYPES[datatype])


class MessageBuilder:
    """`get_message_type` returns the class of a name such as "sensor_msgs/msg/PointCloud2"."""

    def __init__(self, get_message_type):
        self._get_message_type = get_message_type

    def build_labelled_cloud(self, message, result):
        """Return `message` with the result's arrays as further fields. Its other fields and its layout are kept."""
        outputs = {field: result.arrays[name] for name, field in OUTPUT_FIELDS.items() if name in result.arrays}
        fields = [field for field in message.fields if field.name not in {name for name, _ in outputs}]
        first_offset = message.point_step + -message.point_step % 4
        point_step = first_offset + 4 * len(outputs)
        # rclpy checks any type other than array.array byte by byte, which takes longer than the inference.
        data = array.array("B", bytes(message.height * message.width * point_step))
        points = np.frombuffer(data, np.uint8).reshape(message.height, message.width, point_step)
        points[..., : message.point_step] = view_point_bytes(message)
        for index, ((name, datatype), values) in enumerate(outputs.items()):
            offset = first_offset + 4 * index
            np.ndarray(len(values), _get_dtype(message, datatype), data, offset, (point_step,))[:] = values
            fields.append(self._build("sensor_msgs/PointField", name=name, offset=offset, datatype=datatype, count=1))
        return self._build(
            "sensor_msgs/PointCloud2",
            header=message.header,
            height=message.height,
            width=message.width,
            fields=fields,
            is_bigendian=message.is_bigendian,
            point_step=point_step,
            row_step=point_step * message.width,
            data=data,
            is_dense=message.is_dense,
        )

    def build_detections(self, header, result):
        """Return the result's instances in its order, which the cloud's `detection` field indexes."""
        detections = [self._build_detection(header, instance) for instance in result.instances]
        return self._build("vision_msgs/Detection3DArray", header=header, detections=detections)

    def build_located_pose(self, header, match, map_frame):
        matrix = np.array(match["pose"], float)
        return self._build(
            "geometry_msgs/PoseWithCovarianceStamped",
            header=self._build("std_msgs/Header", stamp=header.stamp, frame_id=map_frame),
            pose=self._add_covariance(self._build_pose(matrix[:3, :3], matrix[:3, 3]), match["covariance"]),
        )

    def _build_detection(self, header, instance):
        box = instance["box"]
        long_side, _, up = np.array(box["axes"], float)
        pose = self._build_pose(np.column_stack([long_side, np.cross(up, long_side), up]), box["centre"])
        hypothesis = self._build(
            "vision_msgs/ObjectHypothesisWithPose",
            hypothesis=self._build(
                "vision_msgs/ObjectHypothesis", class_id=instance["class"], score=float(instance["score"])
            ),
            pose=self._add_covariance(pose, np.zeros(36)),
        )
        size = self._build_vector("geometry_msgs/Vector3", box["size"])
        return self._build(
            "vision_msgs/Detection3D",
            header=header,
            results=[hypothesis],
            bbox=self._build("vision_msgs/BoundingBox3D", center=pose, size=size),
            id=str(instance["id"]),
        )

    def _build_pose(self, rotation, position):
        return self._build(
            "geometry_msgs/Pose",
            position=self._build_vector("geometry_msgs/Point", position),
            orientation=self._build_vector("geometry_msgs/Quaternion", convert_rotation_to_quaternion(rotation)),
        )

    def _add_covariance(self, pose, covariance):
        return self._build(
            "geometry_msgs/PoseWithCovariance", pose=pose, covariance=np.array(covariance, float).ravel()
        )

    def _build_vector(self, type_name, values):
        return self._build(type_name, **dict(zip("xyzw", map(float, values), strict=False)))

    def _build(self, type_name, **fields):
        return self._get_message_type(type_name.replace("/", "/msg/"))(**fields)
