"""The settings that a stream's session passes from one frame to the next."""

import asyncio

import numpy as np
import pytest

from pointserve.cloud import Cloud
from pointserve.errors import InvalidInput
from pointserve.result import Result
from pointserve.sessions import create_frame_context
from pointserve.task import Service
from pointserve_segmentation.task import SEGMENT


class RecordingModelClient:
    """Records each call's `session_state`, and returns the cloud's size as its settings. Rejects an empty cloud."""

    def __init__(self):
        self.session_states = []

    async def call_method(self, method, arguments):
        self.session_states.append(arguments.session_state)
        if not len(arguments.cloud):
            raise InvalidInput("the cloud is empty")
        return Result(details={"settings": {"point_count": len(arguments.cloud)}})


def test_session_keeps_settings_of_highest_successful_frame_index():
    session, model = SEGMENT.create_session(SEGMENT.options()), RecordingModelClient()

    def send_frame(frame_index, point_count):
        asyncio.run(
            session.handle_frame(Service(), model, Cloud(np.ones((point_count, 3))), create_frame_context(frame_index))
        )

    send_frame(1, point_count=5)
    send_frame(0, point_count=7)
    with pytest.raises(InvalidInput):
        send_frame(2, point_count=0)
    send_frame(3, point_count=9)
    assert model.session_states == [{}, *[{"point_count": 5}] * 3]
