"""The gateway and the Triton codec honour what a task declares: methods, input fields and sessions."""

import asyncio
from dataclasses import dataclass, replace

import numpy as np
import pytest

from pointserve.cloud import Array, Cloud
from pointserve.errors import Unavailable
from pointserve.formats.writers import ply
from pointserve.result import Result
from pointserve.schemas import FloatTuple, Options
from pointserve.task import INFER, Architecture, LoadedModel, Method, RequestContext
from pointserve_gateway.backends.triton import codec
from pointserve_gateway.backends.triton.shared_memory import SharedRegion
from pointserve_gateway.inference.gateway import Gateway
from pointserve_gateway.inference.request import Upload
from pointserve_gateway.inference.streams import FrameStream, StreamFrame
from pointserve_gateway.registry import TASKS
from pointserve_gateway.settings import Settings
from pointserve_gateway.telemetry import RequestRecord

POINTS = np.random.default_rng(0).random((101, 4), np.float32)
RINGS = np.arange(len(POINTS), dtype=np.uint16)
UPLOAD = Upload(ply.encode_ply(dict(zip("xyz", POINTS.T, strict=False)) | {"ring": RINGS, "time": POINTS[:, 3]}))
MODEL_OPTIONS = {"model": "2dpass-starter"}  # so that the scene type is not checked


class EchoOptions(Options):
    near: FloatTuple = None
    top: int = 5


@dataclass(frozen=True)
class Block:
    codes: bytes
    pose: Array | None


@dataclass(frozen=True)
class EchoMessage:
    cloud: Cloud
    options: EchoOptions
    blocks: list[Block]
    features: dict[str, Array]


ECHO = Method("echo", EchoMessage, EchoMessage)


def load_model(model, config):
    """Return a stub, whose result is the fields that it receives. `STUB_TASK` imports this by name."""

    def echo_fields(cloud, options, context):
        return Result(model.name, dict(cloud.fields))

    return LoadedModel(echo_fields, "cpu", lambda size_fraction: None)


STUB_TASK = replace(
    TASKS["segment"],
    architectures=dict.fromkeys(TASKS["segment"].architectures, Architecture.from_module(__name__)),
    methods=(INFER, ECHO),
    create_session=lambda options: None,
)


def call_through_codec(task, method, arguments, call_method, use_shared_memory=False):
    payload = codec.serialize_arguments(method, arguments)
    region = SharedRegion(payload.byte_count) if use_shared_memory else None
    header, body = payload.encode_shared(region) if region else payload.encode_inline()
    response = codec.handle_call(task, codec.decode_header(header), body, call_method)
    assert (len(body) == len(response[1]) == 1) == use_shared_memory
    return codec.decode_result(method, response, region)


async def start_gateway(task, data_directory):
    gateway = Gateway(Settings(tasks=(task.name,), data=data_directory), {task.name: task})
    await gateway.start_tasks()
    return gateway


async def run_stream(gateway, uploads):
    frames = iter([StreamFrame("", upload, MODEL_OPTIONS, None) for upload in uploads])

    async def read_frame():
        return next(frames, None)

    stream = FrameStream(gateway, RequestRecord("stream", "segment", ""), {}, next(frames), latest_only=False)
    return [result async for result in stream.iter_results(read_frame)]


@pytest.mark.parametrize("use_shared_memory", [False, True], ids=["inline", "shared memory"])
def test_codec_round_trips_typed_method(use_shared_memory):
    cloud = replace(Cloud.from_array(POINTS), fields={"ring": RINGS}, images=(b"abc", b"de"), units="cm")
    blocks = [Block(b"\x00\x01\x02", np.eye(4)), Block(b"", None)]
    features = {"strided": POINTS[::2, 1:], "empty": np.zeros((0, 3), np.int64)}
    sent = EchoMessage(cloud, EchoOptions(near="1,2.5"), blocks, features)

    received = call_through_codec(STUB_TASK, ECHO, sent, lambda method, arguments: arguments, use_shared_memory)

    assert (received.cloud.images, received.cloud.units) == (cloud.images, "cm")
    assert (received.options, received.options.model_fields_set) == (sent.options, {"near"})
    assert (received.blocks[0].codes, received.blocks[1]) == (blocks[0].codes, blocks[1])
    assert (received.cloud.fields.keys(), received.features.keys()) == ({"ring"}, features.keys())
    for actual, expected in [
        (received.cloud.to_array(), POINTS),
        (received.cloud.fields["ring"], RINGS),
        (received.blocks[0].pose, np.eye(4)),
        *((received.features[name], values) for name, values in features.items()),
    ]:
        np.testing.assert_array_equal(actual, expected, strict=True)


def test_codec_rejects_unknown_method_as_unavailable():
    arguments = EchoMessage(Cloud.from_array(POINTS), EchoOptions(), [], {})
    with pytest.raises(Unavailable, match="different versions"):
        call_through_codec(replace(STUB_TASK, methods=(INFER,)), ECHO, arguments, pytest.fail)


@pytest.mark.parametrize("backend", ["embedded", "codec"])
@pytest.mark.parametrize(("input_fields", "expected"), [((), []), (("ring", "absent"), ["ring"])])
def test_model_receives_only_declared_input_fields(tmp_path, starter, backend, input_fields, expected):
    task, loaded_model = replace(STUB_TASK, input_fields=input_fields), load_model(starter, None)

    async def call_remote_method(model, method, arguments, options):
        return call_through_codec(
            task, method, arguments, lambda *call: loaded_model.call_method(*call, RequestContext())
        )

    async def run_request():
        gateway = await start_gateway(task, tmp_path)
        if backend == "codec":
            gateway.get_task_handle(task.name).backend.call_method = call_remote_method
        request = gateway.resolve_request(task.name, MODEL_OPTIONS)
        with request.reserve_capacity("", UPLOAD.size) as reservation:
            response = await gateway.decode_and_infer(
                RequestRecord("rest", task.name, ""), request, UPLOAD, reservation
            )
        await gateway.close()
        return response

    result, cloud = asyncio.run(run_request())
    assert list(result.arrays) == expected
    assert all(np.array_equal(values, RINGS) for values in result.arrays.values())
    assert {"ring", "time"} <= cloud.fields.keys()  # the writers still get every field


def test_each_stream_has_one_session_that_receives_frame_indices(tmp_path):
    sessions = []

    class RecordingSession:
        def __init__(self, options):
            self.options, self.frame_indices = options, []
            sessions.append(self)

        async def handle_frame(self, service, model, cloud, frame):
            self.frame_indices.append(frame.index)
            return await service.handle_request(model, cloud, self.options)

    async def run_streams():
        gateway = await start_gateway(replace(STUB_TASK, create_session=RecordingSession), tmp_path)
        results = await run_stream(gateway, [UPLOAD, UPLOAD, Upload(b""), UPLOAD])
        results += await run_stream(gateway, [UPLOAD])
        await gateway.close()
        return results

    assert [result.error is None for result in asyncio.run(run_streams())] == [True, True, False, True, True]
    assert [sorted(session.frame_indices) for session in sessions] == [[0, 1, 3], [0]]  # frame 2 cannot be decoded
    assert sessions[0].options.model == MODEL_OPTIONS["model"]
