"""The task `instances` hands a street scan to `segment`."""

import asyncio

import numpy as np
import pytest

from pointserve.errors import Busy, InvalidInput
from pointserve.synthetic.room import generate_cloud as generate_room
from pointserve.v1 import pointserve_pb2 as pb
from pointserve.v1.wire import encode_result
from pointserve_gateway.inference.gateway import Gateway
from pointserve_gateway.inference.request import Upload
from pointserve_gateway.inference.streams import FrameStream, StreamFrame
from pointserve_gateway.registry import TASKS
from pointserve_gateway.settings import Settings
from pointserve_gateway.telemetry import RequestRecord

OPTIONS = {"columns": "4"}


@pytest.fixture(scope="module")
def gateway(tmp_path_factory):
    """An in-process gateway whose tasks each have capacity for one request."""
    settings = Settings(tasks=("segment", "instances"), data=tmp_path_factory.mktemp("data"), max_points_in_flight=1)
    gateway = Gateway(settings)
    asyncio.run(gateway.start_tasks())
    yield gateway
    asyncio.run(gateway.close())


async def run_instances(gateway, points):
    request, upload = gateway.resolve_request("instances", OPTIONS), Upload(points.tobytes())
    with request.reserve_capacity("caller", upload.size) as reservation:
        result, _ = await gateway.decode_and_infer(RequestRecord("rest", "instances", ""), request, upload, reservation)
        return result, count_points_in_flight(gateway)


def count_points_in_flight(gateway):
    return {name: handle.admission.count_points_in_flight() for name, handle in gateway.task_handles.items()}


def test_delegate_accepts_every_option_of_the_delegating_task():
    for task in (task for task in TASKS.values() if task.delegation):
        names = {*task.options.model_fields, *task.delegation.options}
        assert names <= TASKS[task.delegation.task_name].options.model_fields.keys()


def test_delegated_request_is_admitted_against_the_delegate(gateway, scan):
    with gateway.task_handles["segment"].admission.reserve_capacity("caller", len(scan)), pytest.raises(Busy):
        asyncio.run(run_instances(gateway, scan))
    result, points_in_flight = asyncio.run(run_instances(gateway, scan))
    assert (result.model, points_in_flight) == ("2dpass-starter", {"segment": len(scan), "instances": 0})
    assert count_points_in_flight(gateway) == {"segment": 0, "instances": 0}


def test_stream_waits_for_the_delegate_and_can_return_to_its_own_task(gateway, scan):
    room = np.pad(generate_room(0.1).xyz, ((0, 0), (0, 1))).astype(np.float32)
    frames = iter([StreamFrame("", Upload(points.tobytes()), OPTIONS, None) for points in (scan, room, scan)])

    async def read_frame():
        return next(frames, None)

    async def run_stream():
        blocker = gateway.task_handles["segment"].admission.reserve_capacity("", len(scan))
        asyncio.get_running_loop().call_later(0.2, blocker.__exit__)
        stream = FrameStream(gateway, RequestRecord("stream", "instances", ""), {}, next(frames), latest_only=False)
        return [result async for result in stream.iter_results(read_frame)]

    assert [result.model for result in asyncio.run(run_stream())] == [
        "2dpass-starter",
        "hais-starter",
        "2dpass-starter",
    ]
    assert count_points_in_flight(gateway) == {"segment": 0, "instances": 0}


def test_temporal_stream_tracks_a_street_and_rejects_a_room(gateway, scan):
    room, options = np.pad(generate_room(0.1).xyz, ((0, 0), (0, 1))).astype(np.float32), OPTIONS | {"temporal": "true"}
    frames = iter([StreamFrame("", Upload(points.tobytes()), options, None) for points in (scan, room, scan)])

    async def read_frame():
        return next(frames, None)

    async def run_stream():
        stream = FrameStream(gateway, RequestRecord("stream", "instances", ""), {}, next(frames), latest_only=False)
        return [result async for result in stream.iter_results(read_frame)]

    first, rejected, last = asyncio.run(run_stream())
    assert isinstance(rejected.error, InvalidInput) and "`temporal` is for" in str(rejected.error)
    assert not last.restarted and last.instances[0]["id"] in [instance["id"] for instance in first.instances]


def test_street_scan_is_rejected_where_the_delegate_is_not_served(gateway, scan, monkeypatch):
    monkeypatch.delitem(gateway.task_handles, "segment")
    with pytest.raises(InvalidInput, match="scene type is street"):
        asyncio.run(run_instances(gateway, scan))


def test_grpc_response_has_typed_instances(segment, scan):
    result = segment(scan, instances=True)
    message = pb.Answer.FromString(encode_result(result, pb.Answer()).SerializeToString())
    assert len(message.instances) > 3
    for typed, expected in zip(message.instances, result.instances, strict=True):
        centre, size, *axes = ([v.x, v.y, v.z] for v in (typed.box.centre, typed.box.size, *typed.box.axes))
        fields = {"id": typed.id, "class": typed.class_name, "score": typed.score, "points": typed.points}
        assert fields | {"box": {"centre": centre, "size": size, "axes": axes}} == expected
