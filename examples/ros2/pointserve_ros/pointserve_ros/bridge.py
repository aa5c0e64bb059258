"""The node's streams to the server. They run on their own threads, so that no callback waits for the network."""

import dataclasses
import os
import queue
import threading

from pointserve import Client, Frame
from pointserve.errors import Dropped, PointserveError
from pointserve_ros import conversion

RECONNECT_DELAY_S = 5.0
SHUTDOWN_TIMEOUT_S = 1.0
MAX_QUEUED_CLOUDS = 2


@dataclasses.dataclass(frozen=True)
class Parameters:
    """The node's ROS parameters."""

    server: str = "localhost:50051"
    tls: bool = False
    tls_ca: str = ""
    compact: bool = False
    segment: bool = True
    instances: bool = True
    temporal: bool = True
    model: str = ""
    map: str = ""
    map_frame: str = "map"
    odom_frame: str = ""


@dataclasses.dataclass
class _FrameId:
    """Only its repr is sent, for the server's log."""

    timestamp: float | None
    message: object = dataclasses.field(repr=False)


class Bridge:
    """`publish` takes a topic and a message. `lookup_pose` takes a header, and returns a 4×4 pose or None."""

    def __init__(self, parameters, get_message_type, publish, log_warning, lookup_pose=lambda header: None):
        self._parameters, self._builder = parameters, conversion.MessageBuilder(get_message_type)
        self._publish, self._log_warning, self._lookup_pose = publish, log_warning, lookup_pose
        api_key, tls = os.environ.get("POINTSERVE_API_KEY"), parameters.tls_ca or parameters.tls
        self._client = Client(parameters.server, api_key, tls=tls, compact=parameters.compact)
        self._closed, self._queues, self._threads = threading.Event(), {}, []
        if parameters.segment:
            options = {"instances": parameters.instances, "model": parameters.model or None}
            self._start_stream("segment", options, self._publish_segmentation)
        if parameters.map:
            self._start_stream("locate", {"map": parameters.map, "top": 1}, self._publish_location)

    def submit_cloud(self, message):
        """Never blocks. A cloud is dropped if a stream has not read the earlier ones."""
        for message_queue in list(self._queues.values()):
            if message.width * message.height and message_queue.qsize() < MAX_QUEUED_CLOUDS:
                message_queue.put(message)

    def close(self):
        """Return promptly, even if no cloud arrives or the server does not respond. Nothing is published afterwards."""
        self._closed.set()
        for message_queue in list(self._queues.values()):
            message_queue.put(None)
        self._client.close()
        for thread in self._threads:
            thread.join(SHUTDOWN_TIMEOUT_S)

    def _start_stream(self, task, options, publish_result):
        self._queues[task] = queue.SimpleQueue()
        self._threads.append(
            threading.Thread(target=self._run_stream, args=(task, options, publish_result), daemon=True)
        )
        self._threads[-1].start()

    def _run_stream(self, task, options, publish_result):
        """The client reconnects by itself. This opens another stream if it gives up, as before the server starts."""
        while not self._closed.is_set():
            frames = self._iter_frames(self._queues[task])
            try:
                for result in self._client.stream(
                    frames, task=task, latest_only=True, temporal=self._parameters.temporal, **options
                ):
                    if self._closed.is_set():
                        return
                    if not result.error:
                        publish_result(result.frame_id.message, result)
                    elif not isinstance(result.error, Dropped):
                        self._log_warning(f"{task}: {result.error}")
            except Exception as error:
                if not self._closed.is_set():
                    cause = error if isinstance(error, PointserveError) else repr(error)
                    self._log_warning(f"{task}: {cause}; retrying in {RECONNECT_DELAY_S:g} s")
            self._queues[task].put(None)  # ends the thread that reads `frames`
            self._closed.wait(RECONNECT_DELAY_S)
            self._queues[task] = queue.SimpleQueue()

    def _iter_frames(self, message_queue):
        while (message := message_queue.get()) is not None:
            try:
                points = conversion.read_points(message, include_times=not self._parameters.compact)
            except ValueError as error:
                self._log_warning(f"a cloud is skipped: {error}")
                continue
            timestamp = conversion.read_timestamp(message.header)
            yield Frame(points, timestamp, self._lookup_pose(message.header), _FrameId(timestamp, message))

    def _publish_segmentation(self, message, result):
        self._publish("points_labelled", self._builder.build_labelled_cloud(message, result))
        if self._parameters.instances:
            self._publish("detections", self._builder.build_detections(message.header, result))

    def _publish_location(self, message, result):
        if result.located:
            pose = self._builder.build_located_pose(message.header, result.matches[0], self._parameters.map_frame)
            self._publish("pose", pose)
        else:
            self._log_warning(f"not located: {result.reason}")
