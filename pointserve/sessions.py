"""The rules that every stream follows, and a stream that runs in this process, without a gateway."""

import asyncio
import math
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from contextlib import closing
from itertools import count

import numpy as np

from pointserve.cloud import Array, Cloud
from pointserve.errors import InvalidInput
from pointserve.geometry.poses import compute_nearest_rotation, parse_pose
from pointserve.result import Result
from pointserve.schemas import Options
from pointserve.task import FrameContext, ModelClient, Service, Task

DEFAULT_FRAME_RATE_HZ = 10
MAX_TIMESTAMP_S = 1e11  # Unix time in milliseconds exceeds it


def is_temporal(options: Options) -> bool:
    return bool(getattr(options, "temporal", False))


def reject_temporal(options: Options) -> None:
    """Raise `InvalidInput` if a request that is not a stream's frame has `temporal=true`."""
    if is_temporal(options):
        raise InvalidInput(
            "`temporal` needs a sequence of frames, and this request has one cloud; use gRPC's Stream, "
            "`client.stream`, or the command line with a directory or a bag"
        )


async def _return_immediately() -> None:
    pass


def create_frame_context(
    index: int,
    timestamp: float | None = None,
    pose: Array | Sequence[float] | None = None,
    wait_for_earlier_frames: Callable[[], Awaitable[None]] = _return_immediately,
) -> FrameContext:
    """Validate the sender's `timestamp` and `pose`, which is a matrix or its 12 or 16 row-major values."""
    if timestamp is None:
        timestamp = index / DEFAULT_FRAME_RATE_HZ
    elif not math.isfinite(timestamp) or abs(timestamp) > MAX_TIMESTAMP_S:
        raise InvalidInput(f"the frame's timestamp must be in seconds, up to {MAX_TIMESTAMP_S:g}; got {timestamp:g}")
    return FrameContext(index, timestamp, None if pose is None else _validate_pose(pose), wait_for_earlier_frames)


def _validate_pose(values: Array | Sequence[float]) -> Array:
    """Return the 4×4 pose with the nearest exact rotation, so that its transpose is its inverse."""
    numbers = np.ravel(values).tolist()
    if len(numbers) not in (12, 16):
        raise InvalidInput(f"the frame's pose must be a row-major 4×4 or 3×4 matrix; got {len(numbers)} values")
    try:
        pose = parse_pose(numbers)
    except ValueError as error:
        raise InvalidInput(f"the frame's pose is not valid: {error}") from None
    pose[:3, :3] = compute_nearest_rotation(pose[:3, :3])
    return pose


class LocalStream:
    """One session of `task`. The caller awaits each frame before it passes the next."""

    def __init__(self, task: Task, model: ModelClient, options: Options, service: Service | None = None) -> None:
        self._task, self._model, self._options, self._service = task, model, options, service or Service()
        self._session, self._indices = task.create_session(options), count()

    async def handle_frame(self, cloud: Cloud, timestamp: float | None = None, pose: Array | None = None) -> Result:
        """The stream remains usable after a frame raises."""
        frame = create_frame_context(next(self._indices), timestamp, pose)
        cloud = self._task.select_input_fields(cloud)
        if self._session is None:
            return await self._service.handle_request(self._model, cloud, self._options)
        return await self._session.handle_frame(self._service, self._model, cloud, frame)

    def iter_results(self, frames: Iterable[tuple[Cloud, float | None, Array | None]]) -> Iterator[Result]:
        """Run each cloud with its timestamp and pose, for callers that have no event loop."""
        with closing(asyncio.new_event_loop()) as loop:
            for cloud, timestamp, pose in frames:
                yield loop.run_until_complete(self.handle_frame(cloud, timestamp, pose))
