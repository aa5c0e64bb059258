"""The session of a stream with `temporal=true`, and the warm-up of its kernels."""

from functools import partial

import numpy as np

from pointserve.cloud import Cloud
from pointserve.errors import InvalidInput
from pointserve.models.card import Card
from pointserve.odometry import warm_up_odometry
from pointserve.result import Result
from pointserve.runtime.async_utils import run_in_thread
from pointserve.sessions import create_frame_context
from pointserve.task import FrameContext, ModelClient, Service
from pointserve_segmentation.objects.sizes import check_has_countable_class
from pointserve_segmentation.schemas import SegmentOptions
from pointserve_segmentation.sessions import SegmentSession
from pointserve_segmentation.temporal import VIEW_INDEX_KEY
from pointserve_segmentation.temporal.processor import TemporalProcessor


class TemporalSession:
    """The frames' model calls overlap. The rest of their work runs in order, on a thread."""

    def __init__(self, options: SegmentOptions) -> None:
        self._options = options
        self._scan_session = SegmentSession(options.model_copy(update={"confidence": True, "instances": False}))
        self._processor: TemporalProcessor | None = None
        self._classes: list[str] = []

    async def handle_frame(self, service: Service, model: ModelClient, cloud: Cloud, frame: FrameContext) -> Result:
        if (scene_types := model.card.scene_types) and "street" not in scene_types:
            raise InvalidInput(f"`temporal` is for street models, and {model.name} is for {scene_types[0]} clouds")
        if self._options.instances:
            check_has_countable_class(model.name, model.card)
        result = await self._scan_session.call_model(model, cloud, frame, {VIEW_INDEX_KEY: frame.index})
        await frame.wait_for_earlier_frames()
        return await run_in_thread(partial(self._process_frame, model.card, cloud, frame, result))

    def _process_frame(self, card: Card, cloud: Cloud, frame: FrameContext, result: Result) -> Result:
        if self._processor is None or card.classes != self._classes:
            self._processor = TemporalProcessor(card, self._options)
            if self._classes:
                self._processor.schedule_restart("the model's classes changed")
            self._classes = card.classes
        return self._processor.process_frame(cloud, frame, result)


def warm_up_session() -> None:
    """Load or compile the session's kernels, on a wall with a car in front of it."""
    xyz = np.random.default_rng(0).uniform((6, -6, -2), (6.1, 6, 2), (600, 3))
    labels = np.arange(len(xyz)) < 50
    xyz[labels] /= 6
    card = Card.model_construct(task="segment", architecture="", training_data="", licence="", classes=["wall", "car"])
    processor = TemporalProcessor(card, SegmentOptions(instances=True))
    for index, timestamp in enumerate((0.0, 0.1, 0.1)):
        frame = create_frame_context(index, timestamp, np.eye(4))
        processor.process_frame(Cloud(xyz), frame, Result(arrays={"labels": labels}))
    warm_up_odometry()
