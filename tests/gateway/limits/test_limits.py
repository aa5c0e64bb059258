"""Each limit is enforced on both protocols under a memory limit, and the server stays available."""

import threading

import grpc
import numpy as np
import pytest

from pointserve.errors import InvalidInput
from pointserve.v1 import pointserve_pb2 as pb
from pointserve.v1.wire import CODE_TRAILER, SERVICE
from pointserve_gateway.registry import TASKS
from pointserve_gateway.rest.problems import STATUS_BY_CODE
from tests.formats.samples import encode_npy
from tests.gateway.limits.cases import BYTE_LIMIT_TEXT, CASES, MAP_NAME, MAX_BYTES, METRIC_Z_UP, POSE_OPTIONS
from tests.gateway.limits.degenerate_clouds import DEGENERATE_CLOUDS, make_degenerate_cloud

MAP_ROUTES = {
    "Locate": ("POST", "maps/{}/locate"),
    "PutSubmap": ("PUT", "maps/{}/submaps/{}"),
    "ListSubmaps": ("GET", "maps/{}/submaps"),
    "ImportMap": ("PUT", "maps/{}"),
}


def send_over_rest(server, case, body):
    method, path = MAP_ROUTES.get(case.rpc, ("POST", case.rpc.lower()))
    content = {"files": [("images", image) for image in body]} if isinstance(body, list) else {"content": body}
    response = server.http.request(method, "/v1/" + path.format(*case.names), params={**case.options}, **content)
    assert response.status_code == STATUS_BY_CODE[case.code], response.text[:300]
    return response.json()["code"], response.json()["detail"]


def send_over_grpc(server, case, body):
    if case.rpc in MAP_ROUTES and case.rpc != "Locate":
        request = pb.MapRequest(map=case.names[0], submap=case.names[1], options={**case.options}, file=body)
    else:
        options = case.options | ({"map": MAP_NAME} if case.rpc == "Locate" else {})
        request = pb.Request(options=options, **{"images" if isinstance(body, list) else "cloud": body})
    return get_grpc_error(server, case.rpc, request.SerializeToString())


def get_grpc_error(server, call, message, **options):
    with grpc.insecure_channel(server.address) as channel, pytest.raises(grpc.RpcError) as failure:
        channel.unary_unary(f"/{SERVICE}/{call}")(message, **options)
    return dict(failure.value.trailing_metadata()).get(CODE_TRAILER, failure.value.code()), failure.value.details()


@pytest.fixture(autouse=True)
def check_server_responds(limited_server, scan):
    yield
    assert len(limited_server.post(scan[::10]).json()["labels"]) == len(scan[::10])


@pytest.mark.parametrize("name", CASES)
def test_limit_rejects_input(limited_server, name):
    case = CASES[name]
    body = case.body()
    for send in (send_over_rest, send_over_grpc):
        code, detail = send(limited_server, case, body)
        assert code == case.code and case.message in detail, (send.__name__, code, detail)


def test_chunked_body_is_rejected_at_byte_limit(limited_server):
    response = limited_server.http.post("/v1/segment", content=(bytes(1 << 20) for _ in range(2 * MAX_BYTES >> 20)))
    assert response.status_code == 413 and BYTE_LIMIT_TEXT in response.json()["detail"]


@pytest.mark.parametrize("compression", [None, grpc.Compression.Gzip])
def test_message_far_above_limit_is_rejected(limited_server, compression):
    code, detail = get_grpc_error(limited_server, "Segment", bytes(2 * MAX_BYTES), compression=compression)
    assert code == ("too_large" if compression else grpc.StatusCode.RESOURCE_EXHAUSTED) and "larger than max" in detail


OVERSIZED_TEXT_FIELDS = {
    "a long option": ("Segment", lambda: pb.Request(options={"extrinsics": "x," * 2_000_000})),
    "many options": ("Inspect", lambda: pb.Request(options=dict.fromkeys(map(str, range(100_000)), ""))),
    "a long filename": ("Segment", lambda: pb.Request(cloud=b"a", filename="a/" * 100_000)),
    "a map's option": (
        "PutSubmap",
        lambda: pb.MapRequest(map=MAP_NAME, submap="a", options={"pose": "x," * 2_000_000}),
    ),
}


@pytest.mark.parametrize("name", OVERSIZED_TEXT_FIELDS)
def test_text_fields_are_limited(limited_server, name):
    call, message = OVERSIZED_TEXT_FIELDS[name]
    code, detail = get_grpc_error(limited_server, call, message().SerializeToString())
    assert code == "too_large" and "131,072" in detail


def test_frame_id_length_is_limited(limited_server, scan):
    with grpc.insecure_channel(limited_server.address) as channel:
        stream = channel.stream_stream(f"/{SERVICE}/Stream", pb.Frame.SerializeToString, pb.FrameAnswer.FromString)
        (response,) = stream(iter([pb.Frame(id="a" * 257, request=pb.Request(cloud=encode_npy(scan)))]))
    assert response.error.code == "invalid_input" and "256" in response.error.detail


def test_open_calls_are_limited(limited_server, scan):
    frame, end_of_input = (
        pb.Frame(request=pb.Request(cloud=encode_npy(scan[::10]))).SerializeToString(),
        threading.Event(),
    )

    def generate_frames():
        yield frame
        end_of_input.wait()

    with grpc.insecure_channel(limited_server.address) as channel:
        streams = [channel.stream_stream(f"/{SERVICE}/Stream")(generate_frames()) for _ in range(3)]
        assert all(map(next, streams))
        code, detail = get_grpc_error(limited_server, "ListModels", b"")
        end_of_input.set()
        assert [list(stream) for stream in streams] == [[]] * 3
    assert code == "busy" and "open calls" in detail


@pytest.mark.parametrize("call", ["classify", "analyze", "stream"])
def test_rejected_clouds_are_freed(limited_server, call):
    """Together the clouds exceed the memory limit."""
    clouds = [np.full((MAX_BYTES // 25, 3), np.nan)] * 20
    with limited_server.create_client(retries=0) as client:
        if call == "classify":
            for cloud in clouds:
                with pytest.raises(InvalidInput):
                    client.classify(cloud)
            return
        analyses = (client.analyze(cloud, "classify")["classify"] for cloud in clouds)
        results = analyses if call == "analyze" else client.stream(clouds, task="classify")
        assert [result.error.code for result in results] == ["invalid_input"] * len(clouds)


@pytest.mark.parametrize("task", TASKS)
def test_degenerate_clouds_get_result_or_client_error(limited_server, task):
    rng, xyz = np.random.default_rng(0), TASKS[task].generate_cloud(0.1).xyz
    xyz = rng.permutation(xyz)[:1500]
    for name in DEGENERATE_CLOUDS:
        with np.errstate(all="ignore"):
            points = make_degenerate_cloud(name, xyz, rng)
        if task == "locate":
            stored = limited_server.http.put(
                "/v1/maps/odd/submaps/a", content=encode_npy(points), params=POSE_OPTIONS | METRIC_Z_UP
            )
            assert stored.status_code in (200, 400, 413), name
        if task == "instances":
            assert limited_server.http.post("/v1/inspect", content=encode_npy(points)).status_code == 200, name
        path = f"/v1/maps/{MAP_NAME}/locate" if task == "locate" else f"/v1/{task}"
        response = limited_server.http.post(path, content=encode_npy(points))
        assert response.status_code in (200, 400, 413), name
        assert len(response.json().get("labels", points)) == len(points), name
