"""The same calls on an embedded server with SQLite, and on one with Triton and Redis."""

import asyncio
import io
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from http.client import HTTPConnection
from urllib.parse import quote

import numpy as np
import pytest
from scipy.spatial import KDTree

from pointserve import AsyncClient, errors
from pointserve.formats import read_cloud
from pointserve.geometry.poses import compute_pose_error
from pointserve.geometry.transforms import make_rigid_transform
from pointserve_placerec.visual_odometry import synthetic as camera
from tests.support.servers import ROOT, wait_until
from tests.support.synthetic_map import (
    assert_located,
    format_pose,
    generate_query,
    generate_submap,
    get_submap_pose,
    populate_map,
)

pytest_plugins = ["tests.support.map_fixtures"]

IDENTITY = format_pose(np.eye(4))


def encode_npy(points):
    np.save(file := io.BytesIO(), points)
    return file.getvalue()


def test_locate_over_rest_grpc_and_stream(map_server, map_client):
    assert_located(map_client.locate("town", generate_query(1)), 1)
    rest_result = map_server.http.post(
        "/v1/maps/town/locate?top=2", files={"file": ("scan.npy", encode_npy(generate_query(2)))}
    ).json()
    assert_located(rest_result, 2)
    assert rest_result["matches"][0]["submap"] == "s2" and len(rest_result["matches"]) <= 2
    assert {"model", "warnings", "timings_ms"} < rest_result.keys()
    first, invalid, unmapped, last = map_client.stream(
        [generate_query(0), generate_query(0)[:, :2], generate_query(9), generate_query(3)], task="locate", map="town"
    )
    assert_located(first, 0)
    assert isinstance(invalid.error, errors.InvalidInput)
    assert not unmapped.located
    assert_located(last, 3)


def test_locate_accepts_clip_as_files_bytes_and_pixels(map_server, map_client, map_name):
    import cv2

    clip = camera.generate_clip(12)
    submap_pose = make_rigid_transform(np.eye(3), np.array([15.0, 0, 1.7]))
    map_client.put_submap(map_name, "street", camera.generate_scene() - submap_pose[:3, 3], submap_pose)
    options = {"intrinsics": ",".join(map(str, clip.intrinsics)), "camera_height": clip.camera_height}
    form = [("images", (f"{i}.jpg", image)) for i, image in enumerate(clip.images)]
    pixels = [cv2.imdecode(np.frombuffer(image, np.uint8), cv2.IMREAD_COLOR) for image in clip.images]
    results = [
        map_server.http.post(f"/v1/maps/{quote(map_name)}/locate", files=form, params=options).json(),
        map_client.locate(map_name, images=pixels, **options).details,
        next(map_client.stream([clip.images], task="locate", map=map_name, **options)).details,
    ]
    for response in results:
        assert compute_pose_error(np.array(response["matches"][0]["pose"]), clip.poses[-1])[0] < 1
    for files, cause in [
        (form[:2], "too few frames"),
        (form[:1] * 201, "too many frames"),
        ([("images", ("a.png", b"not an image"))] * 6, "image"),
        ([*form, ("file", ("a.npy", encode_npy(generate_query(0))))], "both"),
    ]:
        rejection = map_server.http.post("/v1/maps/town/locate", files=files, params=options)
        assert rejection.is_client_error and cause in rejection.json()["detail"]
    assert "not images" in map_server.http.put(f"/v1/maps/a/submaps/b?pose={IDENTITY}", files=form).json()["detail"]


def test_submap_lifecycle_over_rest(map_server):
    http, name = map_server.http, "a:b *{}%2F? Zürich"
    url = f"/v1/maps/{quote(name)}"
    for _ in range(2):
        put_response = http.put(
            f"{url}/submaps/{quote('#1')}",
            content=encode_npy(generate_submap(5)),
            params={"pose": format_pose(get_submap_pose(5))},
        )
    assert http.get(url).json() == {"name": name, "format": 1, "submaps": 1, "indexed": 1}
    assert http.get(url).json() in http.get("/v1/maps").json()["maps"]
    expected_page = {"submaps": [{"id": "#1", "position": get_submap_pose(5)[:3, 3].tolist()}], "next": None}
    assert http.get(f"{url}/submaps").json() == expected_page
    metadata = {"map": name, "id": "#1", "pose": get_submap_pose(5).tolist(), "bytes": put_response.json()["bytes"]}
    assert http.get(f"{url}/submaps/%231").json() == metadata
    submap_xyz = read_cloud(http.get(f"{url}/submaps/%231?output=npy").content).xyz
    map_xyz = read_cloud(http.get(f"{url}/submaps/%231?output=ply&frame=map").content).xyz
    assert KDTree(submap_xyz).query(generate_submap(5))[0].mean() < 0.3
    assert np.abs(map_xyz - submap_xyz @ get_submap_pose(5)[:3, :3].T - get_submap_pose(5)[:3, 3]).max() < 1e-3
    assert [http.delete(f"{url}/submaps/%231").status_code for _ in range(2)] == [204, 404]
    assert not http.post(f"{url}/locate", content=encode_npy(generate_query(5))).json()["located"]
    assert [http.delete(url).status_code, http.get(url).status_code] == [204, 404]


def test_pagination_lists_every_submap_once(map_server):
    ids, after = [], 0
    while after is not None:
        page = map_server.http.get("/v1/maps/town/submaps", params={"after": after, "limit": 3}).json()
        ids, after = ids + [submap["id"] for submap in page["submaps"]], page["next"]
    assert ids == ["s0", "s1", "s2", "s3"]


@pytest.mark.parametrize(
    ("method", "path", "status", "cause"),
    [
        ("PUT", "new/submaps/a", 400, "12 numbers"),
        ("PUT", "new/submaps/a?pose=1,0,0,0,0,1,0,0", 400, "12 numbers"),
        ("PUT", "new/submaps/a?pose=2,0,0,0,0,2,0,0,0,0,2,0", 400, "rotation"),
        ("PUT", "new/submaps/a?pose=1,0,0,nan,0,1,0,0,0,0,1,0", 400, "finite"),
        ("PUT", f"new/submaps/a?pose={IDENTITY}&top=3", 400, "no option 'top'"),
        ("PUT", f"new/submaps/a?pose={IDENTITY}&filename=a.ply", 400, "named .ply"),
        ("PUT", f"new/submaps/a%0A?pose={IDENTITY}", 400, "cannot name a submap"),
        ("PUT", f"{'n' * 201}/submaps/a?pose={IDENTITY}", 400, "cannot name a map"),
        ("PUT", "new", 400, "not a map file"),
        ("PUT", "town", 400, "already a map"),
        ("DELETE", "town%2Fsubmaps%2Fs0", 400, "cannot have a '/'"),
        ("DELETE", "town?submap=s0", 400, "no option 'submap'"),
        ("POST", "new/locate", 404, "no map 'new'"),
        ("GET", "new/export", 404, "no map 'new'"),
        ("GET", "town/submaps/a", 404, "no submap 'a'"),
        ("GET", "town/submaps/s0?output=obj", 400, "output"),
    ],
)
def test_invalid_request_reports_cause_and_changes_nothing(map_server, method, path, status, cause):
    original_maps = map_server.http.get("/v1/maps").json()
    response = map_server.http.request(method, f"/v1/maps/{path}", content=encode_npy(generate_submap(0)[:100]))
    assert (response.status_code, cause in response.json()["detail"]) == (status, True), response.text
    assert map_server.http.get("/v1/maps").json() == original_maps


def test_failed_first_put_creates_no_map(map_client, map_name):
    with pytest.raises(errors.InvalidInput):
        map_client.put_submap(map_name, "a", np.full((100, 3), np.nan), np.eye(4))
    with pytest.raises(errors.NotFound):
        map_client.map(map_name)


def test_concurrent_first_writes_create_one_map(map_server, map_name):
    with map_server.create_client("writer") as client, ThreadPoolExecutor() as executor:
        list(executor.map(lambda seed: populate_map(client, map_name, [seed]), range(4)))
        assert sorted(client.submaps(map_name)) == ["s0", "s1", "s2", "s3"]


def test_read_only_key_cannot_write(embedded_map_server, tmp_path):
    with embedded_map_server.create_client("reader") as client:
        assert_located(client.locate("town", generate_query(0)), 0)
        client.export_map("town", tmp_path / "town")
        for write in (
            lambda: populate_map(client, "town", [5]),
            lambda: client.delete_submap("town", "s0"),
            lambda: client.delete_map("town"),
            lambda: client.reindex("town"),
            lambda: client.import_map("town", tmp_path / "town", replace=True),
        ):
            with pytest.raises(errors.Forbidden):
                write()
    paths = embedded_map_server.http.get("/openapi.json").json()["paths"]
    routes = [(method, path) for path in paths for method in paths[path] if path.startswith("/v1/maps")]
    assert len(routes) == 11
    for method, path in routes:
        url = path.format(map="town", id="s0")
        assert embedded_map_server.http.request(method, url, headers={"Authorization": ""}).status_code == 401
        status = embedded_map_server.http.request(method, url, headers={"Authorization": "Bearer reader"}).status_code
        assert status == {"get": 200, "post": 400}.get(method, 403)


def test_async_client_supports_every_map_call(embedded_map_server, map_name, tmp_path):
    async def run_calls():
        async with AsyncClient(embedded_map_server.address, "writer") as client:
            for seed in (6, 7):
                await client.put_submap(map_name, seed, generate_submap(seed), get_submap_pose(seed)[:3])
            await client.delete_submap(map_name, 7)
            await client.export_map(map_name, tmp_path / "file")
            await client.delete_map(map_name)
            assert (await client.import_map(map_name, tmp_path / "file"))["submaps"] == 1
            assert await client.reindex(map_name) == await client.map(map_name) in await client.maps()
            assert list(await client.submaps(map_name)) == ["6"]
            assert np.array_equal((await client.submap(map_name, 6))["pose"], get_submap_pose(6))
            assert_located(await client.locate(map_name, generate_query(6)), 6)
            async for result in client.stream([generate_query(6)], task="locate", map=map_name):
                assert_located(result, 6)

    asyncio.run(run_calls())


def test_compact_client_sends_rgb(embedded_map_server):
    points = generate_submap(0)
    with embedded_map_server.create_client("reader", compact=True) as client:
        assert {"red", "green", "blue"} <= {*client.inspect(points, rgb=np.full(points.shape, 0.5)).fields}
        with pytest.raises(errors.InvalidInput, match="rgb of shape"):
            client.inspect(points, rgb=points[1:])


def test_documented_client_example_runs(embedded_map_server, tmp_path, monkeypatch):
    code = re.search(r"```python\n(.*?)```", (ROOT / "docs/maps.md").read_text(), re.DOTALL)[1]
    monkeypatch.chdir(tmp_path)
    np.pad(generate_query(0), ((0, 0), (0, 1))).tofile("scan.bin")
    exec(code.replace('"localhost:50051"', f'"{embedded_map_server.address}", "writer"'), namespace := {})
    assert_located(namespace["result"], 0)


def test_transfer_quota_limits_each_caller(embedded_map_server):
    def start_import():
        connection = HTTPConnection("127.0.0.1", embedded_map_server.port)
        headers = {"Authorization": "Bearer writer", "Content-Length": "99", "Expect": "100-continue"}
        connection.request("PUT", "/v1/maps/slow", headers=headers)
        assert b"100 Continue" in connection.sock.recv(99)  # it holds a transfer slot, and the server awaits the body
        return connection

    def get_export_status(key):
        return embedded_map_server.http.get(
            "/v1/maps/town/export", headers={"Authorization": f"Bearer {key}"}
        ).status_code

    with ExitStack() as stack:
        for _ in range(3):
            stack.enter_context(closing(start_import()))
        assert get_export_status("writer") == 429
        assert get_export_status("reader") == 200
    wait_until(lambda: get_export_status("writer") == 200, 5)


def test_admission_rejects_excess_writes_and_queries(embedded_map_server, map_name):
    def send_request(seed):
        if seed % 2:
            return embedded_map_server.http.post("/v1/maps/town/locate", content=body)
        return embedded_map_server.http.put(f"/v1/maps/{map_name}/submaps/{seed}?pose={IDENTITY}", content=body)

    body = encode_npy(np.tile(generate_submap(0), (4, 1)))
    with ThreadPoolExecutor(12) as executor:
        results = list(executor.map(send_request, range(12)))
    assert {response.status_code for response in results} == {200, 429}
    assert 429 in {response.status_code for response in results[::2]} & {
        response.status_code for response in results[1::2]
    }
    assert embedded_map_server.get_metric("pointserve_points_in_flight", task="locate") == 0
