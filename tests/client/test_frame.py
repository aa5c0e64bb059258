"""`Frame`, and the typed messages of an answer."""

import asyncio

import numpy as np
import pytest

from pointserve import AsyncClient, Frame, errors
from pointserve.client.stream_state import StreamState
from pointserve.result import Result
from pointserve.v1 import pointserve_pb2 as pb
from pointserve.v1.wire import encode_result

POSE = np.array([[0, -1, 0, 4e5], [1, 0, 0, 5e6], [0, 0, 1, 2], [0, 0, 0, 1]])


def test_resent_frame_keeps_its_timestamp_and_pose(scan):
    state, pose = StreamState("segment", {"temporal": True}, False, None, False), POSE.copy()
    for item in (Frame(scan[:5], 0.0, pose), scan[:5]):
        state.enqueue_frame(state.encode_frame(item))
    pose[:] = 0  # the caller may reuse its buffer
    for connection_id in range(2):
        first, second = (pb.Frame.FromString(state.pop_next_payload(connection_id)) for _ in range(2))
        assert first.HasField("timestamp") and list(first.pose.matrix) == POSE.ravel().tolist()
        assert not second.HasField("timestamp") and not second.HasField("pose")
        state.handle_disconnect()


def test_both_clients_report_ids_and_invalid_frames(server, scan):
    points = scan[:2000]
    frames = [
        Frame(points, id="first"),
        Frame(points, timestamp="noon"),
        Frame(points, pose=np.eye(3)),
        Frame(points, pose=POSE.T),
        ("paired", Frame(points, np.float32(1), POSE[:3])),
    ]

    async def collect_results():
        async with AsyncClient(server.address) as client:
            return [result async for result in client.stream(frames)]

    with server.create_client() as client:
        for results in (list(client.stream(frames)), asyncio.run(collect_results())):
            assert [result.frame_id for result in results] == ["first", 1, 2, 3, "paired"]
            assert results[0].error is None is results[4].error
            for result, cause in zip(results[1:], ("timestamp", "shape", "pose is not valid"), strict=False):
                assert isinstance(result.error, errors.InvalidInput) and cause in str(result.error)


def test_temporal_stream_returns_given_pose_and_unary_call_is_rejected(server, scan):
    with server.create_client() as client:
        (result,) = client.stream([Frame(scan, 1.7e9, POSE)], temporal=True)
        with pytest.raises(errors.InvalidInput, match="`temporal` needs a sequence"):
            client.segment(scan, temporal=True)
    np.testing.assert_allclose(result.pose, POSE, atol=1e-4, rtol=0)
    assert result.moving.dtype == bool and len(result.moving) == len(scan)


def test_answer_has_typed_poses_and_tracks():
    box = {"centre": [0, 0, 0], "size": [1, 1, 1], "axes": np.eye(3).tolist()}
    track = {
        "id": 2**53 - 1,
        "class": "car",
        "score": 1,
        "points": 9,
        "box": box,
        "velocity": [3, 0, 0],
        "moving": True,
    }
    match = {"submap": "a", "score": 0.5, "pose": POSE.tolist(), "covariance": np.arange(36.0).reshape(6, 6).tolist()}
    details = {"pose": POSE.tolist(), "instances": [track], "located": True, "matches": [match]}
    answer = encode_result(Result(details=details | {"tracking_state": "tracked"}), pb.Answer())
    assert list(answer.pose.matrix) == list(answer.matches[0].pose.matrix) == POSE.ravel().tolist()
    assert (answer.located, answer.tracking_state, list(answer.matches[0].covariance)) == (
        True,
        "tracked",
        [*range(36)],
    )
    assert (answer.instances[0].id, answer.instances[0].velocity.x, answer.instances[0].moving) == (2**53 - 1, 3, True)
