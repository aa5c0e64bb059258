"""Prompts through both backends and both protocols, and from the command line."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from types import SimpleNamespace

import httpx
import numpy as np
import pytest

from pointserve.cloud import Cloud
from pointserve.errors import NotFound
from pointserve.models.folder import Model
from pointserve_gateway.backends import ModelInfo
from pointserve_gateway.backends.triton.backend import _rank_replica
from tests.support.servers import Server, Triton, run_pointserve_cli, wait_until


@pytest.fixture(scope="module", params=["embedded", "triton"])
def parts_server(request, pulled_models, tuned_models):
    flags = "--tasks", "parts", "--models", pulled_models, "--models", tuned_models
    if request.param == "embedded":
        with Server(*flags) as server:
            yield server
    else:
        request.getfixturevalue("has_triton")
        with Triton(*flags, "--instances", 2) as triton, Server(*flags[:2], "--triton", triton.address) as server:
            wait_until(lambda: {"partslip", "chairs"} <= {model["name"] for model in server.create_client().models()})
            yield server


def post_points(server, points, timeout=120, **query):
    return server.http.post("/v1/parts", content=points.tobytes(), params={"columns": 3, **query}, timeout=timeout)


def test_rest_and_grpc_match_pipeline(parts_server, run_prompt, chair, chair_file):
    expected = run_prompt(chair, "wheel,扶手,arm")
    rest_response = parts_server.http.post(
        "/v1/parts", content=chair_file.read_bytes(), params={"prompt": "wheel,扶手,arm"}
    ).json()
    assert (rest_response["model"], rest_response["cached"], rest_response["labels"]) == (
        "partslip",
        False,
        expected.labels.tolist(),
    )
    assert (rest_response["instances"], rest_response["parts"]) == (expected.instances, expected.parts)
    with parts_server.create_client() as client:
        for _ in range(3):  # another Triton instance would miss the cache
            result = client.parts(chair_file, prompt=["wheel", "扶手", "arm"], views=True)
            assert result.cached and np.array_equal(result.instance_ids, expected.instance_ids) and result.views
        result = client.parts(chair_file, model="chairs")
        assert (result.model, result.cached) == ("chairs", True)
        assert np.mean(result.labels == chair.fields["label"]) > 0.85
        assert client.parts(chair_file, category="chair").model == "pct-parts"


def test_invalid_requests_are_rejected(parts_server, chair):
    for query in ({"prompt": ""}, {"prompt": "x" * 65}, {"model": "partslip"}, {"model": "pct-parts", "prompt": "leg"}):
        response = post_points(parts_server, chair.xyz[:500], **query)
        assert response.json()["code"] == "invalid_input" and "prompt" in response.json()["detail"]


def test_prompts_do_not_block_category_requests_and_stop_on_disconnect(parts_server, chair):
    def post_and_disconnect(step):
        with suppress(httpx.TimeoutException):
            post_points(parts_server, chair.xyz[::step], 0.8, prompt="leg")

    steps = range(11, 19)  # as many requests as the slow queue admits
    with ThreadPoolExecutor(len(steps)) as pool:
        futures = [pool.submit(post_and_disconnect, step) for step in steps]
        wait_until(parts_server.get_points_in_flight)
        assert post_points(parts_server, chair.xyz[::50], category="chair").status_code == 200
    assert not any(future.exception() for future in futures)
    wait_until(lambda: not parts_server.get_points_in_flight())
    assert not all(
        post_points(parts_server, chair.xyz[::step], prompt="leg").json()["cached"] for step in reversed(steps)
    )


def test_cloud_is_routed_to_same_replica_while_healthy(pulled_models):
    model_infos = {"partslip": ModelInfo(Model.open(pulled_models / "partslip").card, "onnx-cpu")}
    replicas = [SimpleNamespace(address=f"triton-{n}:8001", models=model_infos, healthy={"partslip"}) for n in range(3)]
    clouds = list(map(Cloud, np.random.default_rng(0).random((90, 2000, 3))))

    def select_addresses():
        return [
            min(replicas, key=lambda replica: _rank_replica(replica, "partslip", cloud, False)).address
            for cloud in clouds
        ]

    before = select_addresses()
    assert min(Counter(before).values()) > 15 and len(set(before)) == 3
    replicas[0].healthy = set()
    assert all((old == new) == (old != "triton-0:8001") for old, new in zip(before, select_addresses(), strict=True))


def test_server_without_detector_is_ready_and_reports_pull_command(chair, chair_file):
    with Server("--tasks", "parts") as server, server.create_client() as client:
        assert server.is_ready()
        response = post_points(server, chair.xyz, prompt="leg")
        assert response.status_code == 404 and "pointserve models pull partslip" in response.json()["detail"]
        with pytest.raises(NotFound, match="models pull partslip"):
            client.parts(chair.xyz, prompt="leg", model="partslip")
    assert (
        "pointserve models pull partslip" in run_pointserve_cli("parts", chair_file, "--prompt", "leg", ok=False).stderr
    )


def test_cli_writes_labels_and_views(pulled_models, run_prompt, chair, chair_file, tmp_path):
    flags = "--prompt", "wheel,arm", "--models", pulled_models, "--views", tmp_path / "views"
    run_pointserve_cli("parts", chair_file, "-o", tmp_path / "labels.npy", *flags)
    assert np.array_equal(np.load(tmp_path / "labels.npy")["labels"], run_prompt(chair, "wheel,arm").labels)
    assert len(list(tmp_path.glob("views/*.jpg"))) == 14
