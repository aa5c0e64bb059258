"""The `segment` task's request handler, and its streams' sessions. Importing it loads no numba kernels."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from pointserve.cloud import POINT_TIME_FIELDS, Cloud
from pointserve.result import Result
from pointserve.task import INFER, FrameContext, InferArguments, ModelClient, Service, Session
from pointserve_segmentation.schemas import SegmentOptions

SESSION_COST_RATIO = 0.5  # of a temporal session's processor time for a point to the network's


class SegmentService(Service):
    async def warm_up(self) -> None:
        from pointserve_segmentation.temporal.session import warm_up_session

        warm_up_session()

    async def handle_request(self, model: ModelClient, cloud: Cloud, options: Any) -> Result:
        return await super().handle_request(model, _drop_point_times(cloud), options)


class SegmentSession:
    """Passes the latest frame's `settings` to the next, as the fallback for what that frame cannot estimate."""

    def __init__(self, options: SegmentOptions) -> None:
        self._options = options
        self._settings: dict[str, Any] = {}
        self._settings_frame_index = -1

    async def handle_frame(self, service: Service, model: ModelClient, cloud: Cloud, frame: FrameContext) -> Result:
        return await self.call_model(model, cloud, frame, {})

    async def call_model(
        self, model: ModelClient, cloud: Cloud, frame: FrameContext, extra_state: Mapping[str, Any]
    ) -> Result:
        arguments = InferArguments(_drop_point_times(cloud), self._options, {**self._settings, **extra_state})
        result = await model.call_method(INFER, arguments)
        if frame.index > self._settings_frame_index:  # pipelined frames can finish out of order
            self._settings, self._settings_frame_index = result.details.get("settings", {}), frame.index
        return result


def create_session(options: SegmentOptions) -> Session:
    if not options.temporal:
        return SegmentSession(options)
    from pointserve_segmentation.temporal.session import TemporalSession

    return TemporalSession(options)


def estimate_session_cost(point_count: int, options: SegmentOptions) -> int:
    return int(SESSION_COST_RATIO * point_count) if options.temporal else 0


def _drop_point_times(cloud: Cloud) -> Cloud:
    """Only a temporal session reads them, so they are not sent to the model."""
    fields = {name: values for name, values in cloud.fields.items() if name not in POINT_TIME_FIELDS}
    return cloud if len(fields) == len(cloud.fields) else replace(cloud, fields=fields)
