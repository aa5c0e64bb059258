"""A stream's scan, with the time and the pose at which it was taken."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from pointserve import errors
from pointserve.client.requests import Images, Scan
from pointserve.cloud import Array
from pointserve.v1 import pointserve_pb2 as pb


@dataclass(frozen=True, eq=False)
class Frame:
    """An item of `Client.stream`.

    `timestamp` is in seconds, on any clock that the whole stream shares. Without it, frames are 0.1 s apart.
    `pose` is a rigid 4×4 matrix in metres, from the sensor to a fixed frame. Without it, the server estimates it.
    `id` can be any object, and becomes the result's `frame_id`. The default is the frame's index.
    """

    points: Scan | Images = field(repr=False)
    timestamp: float | None = None
    pose: Array | None = field(default=None, repr=False)
    id: Any = None


StreamItem = Scan | Frame | tuple[Any, Scan | Frame]


def encode_time_and_pose(frame: Frame) -> pb.Frame:
    """Check only the types and the shape. The server validates the values."""
    message = pb.Frame()
    if frame.timestamp is not None:
        try:
            message.timestamp = float(frame.timestamp)
        except (TypeError, ValueError, OverflowError):
            raise errors.InvalidInput(
                f"a frame's timestamp must be a number of seconds; got a {type(frame.timestamp).__name__}"
            ) from None
    if frame.pose is not None:
        try:
            pose = np.asarray(frame.pose, np.float64)
        except (TypeError, ValueError):
            raise errors.InvalidInput(
                f"a frame's pose must be a 4×4 matrix of numbers; got a {type(frame.pose).__name__}"
            ) from None
        if pose.shape not in ((4, 4), (3, 4), (16,), (12,)):
            raise errors.InvalidInput(f"a frame's pose must be a 4×4 or 3×4 matrix; got the shape {pose.shape}")
        message.pose.matrix.extend(pose.ravel().tolist())
    return message
