"""The client-side state of a stream. Pending frames outlive a connection, so that the next one can resend them."""

from collections import deque
from dataclasses import dataclass
from typing import Any, cast

from pointserve import errors
from pointserve.client.frame import Frame, encode_time_and_pose
from pointserve.client.requests import Scan, encode_clip_request, encode_scan_request, format_options
from pointserve.client.result_queue import ResultQueue
from pointserve.result import Result
from pointserve.v1 import pointserve_pb2 as pb
from pointserve.v1.wire import decode_result, encode_field

WINDOW_SIZE = 6  # pending frames plus unread results at which reading the source pauses
LATEST_ONLY_WINDOW_SIZE = 1000  # much larger, because dropped frames have no payload and a live source must not block


@dataclass
class PendingFrame:
    frame_id: Any
    payload: bytes  # a serialized `pb.Frame`, without the header fields of a connection's first frame
    error: errors.PointserveError | None = None

    def mark_failed(self, error: errors.PointserveError) -> None:
        self.payload, self.error = b"", self.error or error

    @property
    def should_send(self) -> bool:
        """False for a dropped frame, whose result precedes the next frame's.

        An invalid frame may have no successor, so it is sent with an empty payload to keep the results in order.
        """
        return not isinstance(self.error, errors.Dropped)


class StreamState:
    """Never blocks and is not thread-safe; each client adds its own synchronization."""

    def __init__(
        self, task: str, options: dict[str, Any], latest_only: bool, timeout: float | None, compact: bool
    ) -> None:
        self.task, self.options, self.latest_only, self.compact = task, format_options(options), latest_only, compact
        self.rgb, self.is_clip_stream = options.get("rgb"), "intrinsics" in self.options
        self.timeout_ms = min(max(1, round(timeout * 1000)), 2**32 - 1) if timeout else 0
        self.sent: deque[PendingFrame] = deque()
        self.unsent: deque[PendingFrame] = deque()
        self.results = ResultQueue(latest_only)
        self.connection_id = 0
        self.is_source_exhausted = self.is_closed = self._is_header_sent = False
        self.is_finished = False  # no more results will be queued
        self.source_error: Exception | None = None
        self.call_error: Exception | None = None
        self._frame_count = 0

    def encode_frame(self, item: Any) -> PendingFrame:
        """Serialize a scan, a `Frame` or a (frame id, either) pair. It is copied, so its buffer may be reused."""
        frame_id, scan = item if isinstance(item, tuple) and len(item) == 2 else (self._frame_count, item)
        frame = scan if isinstance(scan, Frame) else Frame(scan)
        frame_id, scan = frame_id if frame.id is None else frame.id, frame.points
        self._frame_count += 1
        try:
            request = (
                encode_clip_request(scan, {})
                if self.is_clip_stream
                else encode_scan_request(cast(Scan, scan), {"rgb": self.rgb}, self.compact)
            )
            metadata = encode_time_and_pose(frame)
        except errors.PointserveError as error:
            return PendingFrame(frame_id, b"", error)
        metadata.id, metadata.timeout_ms = ascii(frame_id).strip("'")[:256], self.timeout_ms
        payload = b"".join([*encode_field(pb.Frame.REQUEST_FIELD_NUMBER, request), metadata.SerializeToString()])
        return PendingFrame(frame_id, payload)

    def can_read_source(self) -> bool:
        pending_count = len(self.sent) + len(self.unsent)
        if self.latest_only:
            return self.is_closed or pending_count < LATEST_ONLY_WINDOW_SIZE
        return self.is_closed or pending_count + len(self.results) < WINDOW_SIZE

    def enqueue_frame(self, frame: PendingFrame) -> None:
        if self.latest_only and self.unsent:
            self.unsent[-1].mark_failed(errors.Dropped("a newer frame arrived before this one could be sent"))
        self.unsent.append(frame)
        while not self.sent and not self.unsent[0].should_send:  # so that an outage does not fill the window
            dropped = self.unsent.popleft()
            self.results.push_result(Result(frame_id=dropped.frame_id, error=dropped.error))

    def can_pop_result(self) -> bool:
        return bool(self.results) or self.is_finished

    def pop_result(self) -> Result | None:
        """Return the next result. After the last one, raise the stream's error if it has one, or return None."""
        if self.results:
            return self.results.pop_result()
        if error := self.call_error or self.source_error:
            raise error
        return None

    def can_send(self, connection_id: int) -> bool:
        """Return whether the sender of `connection_id` has a frame to send, or must stop."""
        return bool(self.unsent) or self.is_source_exhausted or self.is_closed or connection_id != self.connection_id

    def get_next_frame_size(self) -> int:
        return len(self.unsent[-1].payload) if self.unsent else 0

    def pop_next_payload(self, connection_id: int) -> bytes | None:
        """Mark the next frame as sent and return its message, or None if `connection_id` has no more to send."""
        if connection_id != self.connection_id or not self.unsent:
            return None
        self.sent.append(self.unsent.popleft())
        while not self.sent[-1].should_send:
            self.sent.append(self.unsent.popleft())
        if self._is_header_sent:
            return self.sent[-1].payload
        self._is_header_sent = True
        header = pb.Frame(task=self.task, latest_only=self.latest_only, request=pb.Request(options=self.options))
        return self.sent[-1].payload + header.SerializeToString()  # protobuf merges concatenated messages

    def handle_response(self, response: pb.FrameAnswer) -> None:
        """Queue the result of `response`, after those of any dropped frames that precede it."""
        while not (frame := self.sent.popleft()).should_send:
            self.results.push_result(Result(frame_id=frame.frame_id, error=frame.error))
        if response.HasField("error"):
            result = Result(error=frame.error or errors.create_error(response.error.code, response.error.detail))
        else:
            result = decode_result(response.answer)
        result.frame_id = frame.frame_id
        self.results.push_result(result)

    def handle_disconnect(self) -> None:
        """Requeue every pending frame for the next connection."""
        pending_frames = [*self.sent, *self.unsent]
        self.sent, self.unsent = deque(), deque()
        self.connection_id, self._is_header_sent = self.connection_id + 1, False
        for frame in pending_frames:
            self.enqueue_frame(frame)
