import io
import json
import socket

import numpy as np
import pytest

from pointserve.formats import read_cloud
from tests.support.servers import run_pointserve_cli


def test_multipart_raw_and_chunked_bodies_agree(server, segment, scan):
    content, expected = scan.tobytes(), segment(scan).labels.tolist()
    chunks = (content[start : start + 9999] for start in range(0, len(content), 9999))
    assert server.http.post("/v1/segment", files={"file": ("Scan 1.BIN", content)}).json()["labels"] == expected
    assert server.http.post("/v1/segment?filename=a.bin", content=chunks).json()["labels"] == expected


def test_each_output_format_contains_labels(server, segment, scan, starter):
    points = np.vstack([scan, np.full((1, 4), np.nan, np.float32)])
    labels = segment(points).labels
    assert np.array_equal(np.load(io.BytesIO(server.post(points, output="npy").content)), labels)
    labels_and_confidence = np.load(io.BytesIO(server.post(points, output="npy", confidence=True).content))
    assert np.array_equal(labels_and_confidence["labels"], labels)
    assert (labels_and_confidence["confidence"][labels >= 0] > 0).all()

    ids = np.frombuffer(server.post(points, output="label").content, "<u4")
    assert set(ids[labels == starter.card.classes.index("road")]) == {40}
    assert ids[-1] == 0

    response = server.post(points, output="ply")
    cloud = read_cloud(response.content)
    assert np.array_equal(cloud.to_array(), points, equal_nan=True)
    assert np.array_equal(cloud.fields["label"], labels)
    assert (
        tuple(cloud.fields[channel][9000] for channel in ("red", "green", "blue")) == starter.card.colours[labels[9000]]
    )
    assert json.loads(response.headers["pointserve-result"])["counts"]["invalid"] == 1


@pytest.mark.parametrize(
    ("request_arguments", "cause"),
    [
        ({"files": {"cloud": ("a.bin", b"x")}}, "0 fields named file"),
        ({"files": [("file", ("a.bin", b"x")), ("file", ("b.bin", b"x"))]}, "2 fields named file"),
        ({"files": {"file": ("a.bin", b"x")}, "data": {"votes": "3"}}, "query string"),
        ({"content": b"--b\r\n", "headers": {"content-type": "multipart/form-data; boundary=b"}}, "truncated"),
        ({"content": b"junk", "headers": {"content-type": "multipart/form-data"}}, "multipart"),
        ({"content": b"x", "params": {"output": "dxf"}}, "no output 'dxf'"),
    ],
)
def test_invalid_request_is_rejected_with_cause(server, request_arguments, cause):
    response = server.http.post("/v1/segment", **request_arguments)
    assert response.status_code == 400
    assert cause in response.json()["detail"]


def test_oversized_body_is_rejected_before_upload(server):
    assert server.http.get("/v1/models").json()["limits"] == {"bytes": 512 * 2**20, "points": 16_000_000}
    with socket.create_connection(("127.0.0.1", server.port)) as connection:
        connection.sendall(b"POST /v1/segment HTTP/1.1\r\nHost: localhost\r\nContent-Length: 536870913\r\n\r\n")
        assert connection.recv(100).startswith(b"HTTP/1.1 413")


def test_unknown_route_and_method_return_problem_details(server):
    assert server.http.get("/v1/nope").json()["code"] == "not_found"
    response = server.http.get("/v1/segment")
    assert (response.status_code, response.headers["allow"]) == (405, "POST")


def test_openapi_lists_every_option(server):
    route = server.http.get("/openapi.json").json()["paths"]["/v1/segment"]["post"]
    expected = "model output confidence votes units up sensor_height extrinsics intensity_scale columns filename"
    expected += " frame topic min_range instances height_above_ground temporal"
    assert {parameter["name"] for parameter in route["parameters"]} == set(expected.split())
    assert server.http.get("/docs").status_code == 200


def test_server_listens_on_loopback_and_never_loads_torch(server):
    import psutil

    process = psutil.Process(server.process.pid)
    listening = {connection.laddr.ip for connection in process.net_connections() if connection.status == "LISTEN"}
    assert listening <= {"127.0.0.1", "::ffff:127.0.0.1"}
    if server.http.get("/v1/models").json()["models"][0]["engine"] == "cpu":
        assert not any("libtorch" in mapped.path for mapped in process.memory_maps())


def test_port_in_use_is_reported(server):
    assert "--port" in run_pointserve_cli("serve", "--port", server.port, "--grpc-port", 0, ok=False).stderr
    assert (
        "--grpc-port"
        in run_pointserve_cli("serve", "--port", 0, "--grpc-port", server.address.split(":")[1], ok=False).stderr
    )
