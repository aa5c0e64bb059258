"""The poses of a bag's sensor, from its TF tree and its nav_msgs/Odometry topics."""

import re
from array import array
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from pointserve.cloud import Array
from pointserve.errors import quote_truncated
from pointserve.formats.readers.bags.containers import Container
from pointserve.formats.readers.source import wrap_library_errors
from pointserve.geometry.poses import invert_pose, parse_pose
from pointserve.geometry.trajectory import MAX_INTERPOLATION_GAP_S, TIME_TOLERANCE_S, interpolate_poses

ODOMETRY_TYPE = "nav_msgs/msg/Odometry"
TF_TYPES = ("tf2_msgs/msg/TFMessage", "tf/msg/tfMessage")
# REP 105's names and their usual variants. A tree with another root, such as base_link, may move with the vehicle.
_FIXED_FRAME = re.compile(r"(?i)(.*[/_])?(odom(_combined|_frame)?|map|world|earth|utm|enu|camera_init)")


class Transform(NamedTuple):
    """One frame's pose in another over time."""

    samples: Array  # (N, 8) by increasing time: seconds, position and quaternion
    is_static: bool

    @classmethod
    def from_values(cls, values: "array[float]", is_static: bool = False) -> "Transform | None":
        """Drop the samples that are not rigid transforms, as an estimator publishes before it is initialized."""
        samples = np.frombuffer(values).reshape(-1, 8)
        samples = samples[np.isfinite(samples).all(axis=1) & (np.abs(samples[:, 1:]) < 1e9).all(axis=1)]
        samples = samples[np.abs(np.linalg.norm(samples[:, 4:], axis=1) - 1) < 0.01]
        if not len(samples):
            return None
        if is_static or (samples[:, 1:] == samples[0, 1:]).all():  # ROS 1 repeats a static transform on /tf
            return cls(samples[-1:], True)
        return cls(np.asfortranarray(samples[np.unique(samples[:, 0], return_index=True)[1]]), False)

    def interpolate_pose(self, timestamp: float) -> Array | None:
        """Return None outside the samples' times, and in a gap between them."""
        if self.is_static:
            return parse_pose(self.samples[0])
        first = max(int(np.searchsorted(self.samples[:, 0], timestamp)) - 1, 0)
        pair = self.samples[first : first + 2]
        if (offsets_s := np.abs(pair[:, 0] - timestamp)).min() <= 1e-6:
            return parse_pose(pair[offsets_s.argmin()])
        start_s, end_s = pair[0, 0], pair[-1, 0]
        if start_s < timestamp < end_s <= start_s + MAX_INTERPOLATION_GAP_S:
            fraction = (timestamp - start_s) / (end_s - start_s)
            pose: Array = interpolate_poses(np.array(list(map(parse_pose, pair))), np.array([fraction]))[0]
            return pose
        return parse_pose(pair[offsets_s.argmin()]) if offsets_s.min() <= TIME_TOLERANCE_S else None


class PoseChain(NamedTuple):
    """The transforms from a sensor to a fixed frame. It is empty if the bag does not give the sensor's motion."""

    transforms: list[Transform]
    mounting: Array  # from the sensor to the child frame of `transforms[0]`
    warning: str | None = None  # why the bag's odometry is not used

    def interpolate_pose(self, timestamp: float) -> Array | None:
        pose = self.mounting
        for transform in self.transforms:
            if (step := transform.interpolate_pose(timestamp)) is None:
                return None
            pose = step @ pose
        return pose if self.transforms else None


class _OdometryTopic(NamedTuple):
    name: str
    child_frame: str
    transform: Transform


class BagTransforms:
    """Holds every transform of a bag in memory, at 64 bytes each."""

    def __init__(self, container: Container, cloud_topic: str) -> None:
        with wrap_library_errors("bag"):
            self._parents = _read_tf_tree(container, cloud_topic)
            self._odometry_topics = list(_iter_odometry_topics(container))

    def find_chain(self, sensor_frame: str) -> PoseChain:
        """Prefer TF to an odometry topic, and the nearest fixed frame, since `odom` is continuous and `map` jumps."""
        sensor_frame, transforms = sensor_frame.lstrip("/"), []
        if _FIXED_FRAME.fullmatch(sensor_frame):  # the clouds are already registered
            return PoseChain([], np.eye(4))
        for parent, transform in self._iter_ancestors(sensor_frame):
            transforms.append(transform)
            if _FIXED_FRAME.fullmatch(parent) and not all(transform.is_static for transform in transforms):
                return PoseChain(transforms, np.eye(4))
        chains = {
            topic.name: PoseChain([topic.transform], mounting)
            for topic in self._odometry_topics
            if (mounting := self._find_static_pose(sensor_frame, topic.child_frame)) is not None
        }
        if len(chains) == 1:
            return chains.popitem()[1]
        if not self._odometry_topics:
            return PoseChain([], np.eye(4))
        topic = self._odometry_topics[0]
        cause = (
            f"it has several odometry topics, {', '.join(map(quote_truncated, chains))}, and no TF to a fixed frame"
            if chains
            else f"no static transform links the clouds' frame {quote_truncated(sensor_frame)} to "
            f"{quote_truncated(topic.child_frame)}, the child frame of {quote_truncated(topic.name)}"
        )
        return PoseChain([], np.eye(4), f"the bag's odometry is not used, since {cause}; poses come from the scans")

    def _iter_ancestors(self, frame: str) -> Iterator[tuple[str, Transform]]:
        visited = set()
        while frame in self._parents and frame not in visited:
            visited.add(frame)
            frame, transform = self._parents[frame]
            yield frame, transform

    def _find_static_pose(self, source_frame: str, target_frame: str) -> Array | None:
        source_poses, target_poses = map(self._get_static_ancestors, (source_frame, target_frame))
        common = next((frame for frame in source_poses if frame in target_poses), None)
        return None if common is None else invert_pose(target_poses[common]) @ source_poses[common]

    def _get_static_ancestors(self, frame: str) -> dict[str, Array]:
        """Return the pose of `frame` in itself and in each ancestor that it is rigidly attached to."""
        poses = {frame: (pose := np.eye(4))}
        for parent, transform in self._iter_ancestors(frame):
            if not transform.is_static:
                break
            poses[parent] = pose = parse_pose(transform.samples[0]) @ pose
        return poses


def _read_tf_tree(container: Container, cloud_topic: str) -> dict[str, tuple[str, Transform]]:
    """Return each frame's parent, and its pose there. A frame with several parents keeps the most frequent."""
    topics = {topic[:2]: topic.name.rpartition("/")[0] for topic in container.topics if topic.message_type in TF_TYPES}
    # Robots in separate namespaces use the same frame names.
    namespaces = [namespace for namespace in topics.values() if cloud_topic.startswith(namespace + "/")]
    namespaces = namespaces or [*topics.values()] * (len(set(topics.values())) == 1)
    values, static_edges = defaultdict[tuple[str, str], "array[float]"](lambda: array("d")), set()
    for name, message_type in (topic for topic, namespace in topics.items() if namespace in namespaces):
        for message in container.iter_messages(name, message_type):
            for item in message.deserialize_as("pointserve/msg/TFMessage").transforms:
                edge = item.child_frame_id.lstrip("/"), item.header.frame_id.lstrip("/")
                values[edge].extend(_to_sample(item.header, item.transform.translation, item.transform.rotation))
                if name.endswith("tf_static"):
                    static_edges.add(edge)
    return {
        edge[0]: (edge[1], transform)
        for edge in sorted(values, key=lambda edge: len(values[edge]))
        if (transform := Transform.from_values(values[edge], edge in static_edges))
    }


def _iter_odometry_topics(container: Container) -> Iterator[_OdometryTopic]:
    """Skip a topic whose pose never changes: its publisher fills in only the twist."""
    for name in sorted({topic.name for topic in container.topics if topic.message_type == ODOMETRY_TYPE}):
        values, child_frame = array("d"), ""
        for message in container.iter_messages(name, ODOMETRY_TYPE):
            odometry = message.deserialize_as(ODOMETRY_TYPE)
            values.extend(_to_sample(odometry.header, odometry.pose.pose.position, odometry.pose.pose.orientation))
            child_frame = odometry.child_frame_id.lstrip("/")
        if (transform := Transform.from_values(values)) and not transform.is_static:
            yield _OdometryTopic(name, child_frame, transform)


def _to_sample(header: Any, position: Any, rotation: Any) -> tuple[float, ...]:
    timestamp = header.stamp.sec + header.stamp.nanosec * 1e-9
    return timestamp, position.x, position.y, position.z, rotation.x, rotation.y, rotation.z, rotation.w
