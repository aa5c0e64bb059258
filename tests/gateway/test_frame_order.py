"""A temporal stream's frames overlap, yet leave `wait_for_earlier_frames` in order."""

import asyncio
from dataclasses import replace

import numpy as np
import pytest

from pointserve.errors import InvalidInput
from pointserve.result import Result
from pointserve_gateway.inference.gateway import Gateway
from pointserve_gateway.inference.request import Upload
from pointserve_gateway.inference.streams import FrameStream, StreamFrame
from pointserve_gateway.settings import Settings
from pointserve_gateway.telemetry import RequestRecord
from tests.gateway.test_task_contract import MODEL_OPTIONS, STUB_TASK

OPTIONS = MODEL_OPTIONS | {"temporal": "true", "columns": "4"}


class TemporalOptions(STUB_TASK.options):
    temporal: bool = False


class OrderedSession:
    """A frame with a lower index takes longer to reach `wait_for_earlier_frames`, unless `delays_s` has its index."""

    def __init__(self, delays_s=None):
        self.delays_s, self.frames, self.active_count, self.max_active_count = delays_s or {}, [], 0, 0

    async def handle_frame(self, service, model, cloud, frame):
        self.active_count += 1
        self.max_active_count = max(self.max_active_count, self.active_count)
        try:
            await asyncio.sleep(self.delays_s.get(frame.index, 0.02 / (1 + frame.index)))
            await frame.wait_for_earlier_frames()
            self.frames.append(frame)
            return Result()
        finally:
            self.active_count -= 1


def make_frame(point_count=100, timeout_s=None, **fields):
    return StreamFrame("", Upload(np.ones((point_count, 4), np.float32).tobytes()), OPTIONS, timeout_s, **fields)


@pytest.fixture
def run_frames(tmp_path):
    """A function that returns each frame's error code, or None. A deadlock gives `deadline_exceeded`."""

    async def run_stream(session, frames, latest_only=False, **settings):
        async def read_frame():
            await asyncio.sleep(0.001)
            return next(frames, None)

        task = replace(STUB_TASK, options=TemporalOptions, create_session=lambda options: session)
        gateway = Gateway(Settings(tasks=(task.name,), data=tmp_path, timeout=20, **settings), {task.name: task})
        await gateway.start_tasks()
        with pytest.raises(InvalidInput, match="`temporal` needs a sequence of frames"):
            gateway.resolve_request(task.name, OPTIONS)
        stream = FrameStream(gateway, RequestRecord("stream", "segment", ""), {}, next(frames), latest_only)
        codes = [result.error and result.error.code async for result in stream.iter_results(read_frame)]
        await gateway.close()
        return codes

    return lambda session, frames, **arguments: asyncio.run(run_stream(session, iter(frames), **arguments))


def test_frames_overlap_and_finish_in_order_despite_failures(run_frames):
    session = OrderedSession({2: 60})
    frames = [make_frame(), make_frame(), make_frame(timeout_s=0.5), make_frame(0), make_frame(), make_frame()]
    assert run_frames(session, frames) == [None, None, "deadline_exceeded", "invalid_input", None, None]
    assert [(frame.index, frame.timestamp) for frame in session.frames] == [(0, 0), (1, 0.1), (4, 0.4), (5, 0.5)]
    assert session.max_active_count > 1


@pytest.mark.parametrize("large_point_count", [30_000, 600_000])
def test_frame_that_needs_readmission_is_not_blocked_by_later_frames(run_frames, large_point_count):
    session, counts = (
        OrderedSession(),
        [100, 100, 100, large_point_count, 100, 100, large_point_count, large_point_count],
    )
    assert run_frames(session, list(map(make_frame, counts)), max_points_in_flight=30_000) == [None] * len(counts)
    assert [frame.index for frame in session.frames] == list(range(len(counts)))


def test_dropped_frames_do_not_block_later_ones(run_frames):
    session = OrderedSession({0: 0.2})
    codes = run_frames(session, [make_frame() for _ in range(8)], latest_only=True)
    assert set(codes) == {None, "dropped"} and codes[-1] is None
    assert [frame.index for frame in session.frames] == [index for index, code in enumerate(codes) if code is None]


def test_invalid_timestamp_or_pose_fails_only_its_frame(run_frames):
    rounded_pose = (0.71, -0.71, 0, 5e6, 0.71, 0.71, 0, 0, 0, 0, 1, 0)
    invalid_poses = [(), (1,) * 8, (np.nan,) * 12, tuple(np.diag([1, 1, -1, 1]).flat), tuple(2 * np.eye(4).ravel())]
    frames = [make_frame(timestamp=value) for value in (np.inf, 1.7e18)] + [
        make_frame(pose=pose) for pose in invalid_poses
    ]
    codes = run_frames(session := OrderedSession(), [*frames, make_frame(timestamp=0.0, pose=rounded_pose)])
    assert codes == ["invalid_input"] * len(frames) + [None]
    (frame,) = session.frames
    assert (frame.timestamp, frame.pose[0, 3]) == (0, 5e6)
    np.testing.assert_allclose(frame.pose[:3, :3] @ frame.pose[:3, :3].T, np.eye(3), atol=1e-12)
