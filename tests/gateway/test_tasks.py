"""The indoor and object tasks over REST and gRPC, on the embedded backend and on a real Triton."""

from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np
import pytest

from pointserve import errors
from pointserve.engines import EngineConfig
from pointserve.models.repository import ModelRepository
from pointserve.schemas import parse_options
from pointserve.synthetic.room import generate_cloud as generate_room
from pointserve.task import RequestContext
from pointserve_gateway.registry import TASKS
from pointserve_partseg.synthetic import generate_cloud as generate_chair
from tests.support.servers import Server, Triton, wait_until

TASK_FLAGS = "--tasks", "segment,instances,classify,parts"
CASES = [
    ("instances", "hais-starter", generate_room(0.5), {"confidence": True}),
    ("segment", "pct-indoor", generate_room(0.2), {"model": "pct-indoor"}),
    ("classify", "pct-classify", generate_chair(0.2), {"top": 3, "up": "z"}),
    ("parts", "pct-parts", generate_chair(0.2), {"category": "chair", "up": "z"}),
]


@pytest.fixture(scope="module", params=["embedded", "triton"])
def gateway(request):
    if request.param == "embedded":
        with Server(*TASK_FLAGS) as server:
            yield server
        return
    request.getfixturevalue("has_triton")
    with Triton(*TASK_FLAGS, "--instances", 1) as triton, Server(*TASK_FLAGS, "--triton", triton.address) as server:
        wait_until(server.is_ready)
        yield server
        assert "Traceback" not in triton.log


@cache
def load_pipeline(task, name):
    return TASKS[task].load_model(ModelRepository().get_model(name), EngineConfig()).pipeline


@pytest.mark.parametrize(("task", "name", "cloud", "options"), CASES, ids=[case[1] for case in CASES])
def test_both_protocols_match_pipeline(gateway, tmp_path, task, name, cloud, options):
    expected = load_pipeline(task, name)(cloud, parse_options(TASKS[task].options, options), RequestContext())
    np.save(tmp_path / "a.npy", np.rec.fromarrays([*cloud.xyz.T, *cloud.rgb.T], names="x,y,z,red,green,blue"))
    rest_response = gateway.http.post(f"/v1/{task}", content=(tmp_path / "a.npy").read_bytes(), params=options).json()
    TASKS[task].response_schema.model_validate(rest_response)
    with gateway.create_client() as client:
        grpc_result = getattr(client, task)(cloud.xyz, rgb=cloud.rgb, **options)
    for response in (rest_response, {"model": grpc_result.model, **grpc_result.arrays, **grpc_result.details}):
        assert response["model"] == name
        assert all(np.allclose(response[key], values, atol=1e-3) for key, values in expected.arrays.items())
        assert response.get("instances") == expected.details.get("instances")
        assert [guess["class"] for guess in response.get("top", ())] == [
            guess["class"] for guess in expected.details.get("top", ())
        ]


def test_instances_of_a_street_scan_are_those_of_segment(gateway, scan):
    with gateway.create_client() as client:
        expected = client.segment(scan, instances=True)
        settings = {name: value for name, value in expected.settings.items() if value is not None}
        results = [
            client.instances(scan),
            client.instances(scan, model=expected.model, **settings),
            client.analyze(scan, tasks="instances")["instances"],
            *client.stream([scan], task="instances"),
        ]
        assert client.inspect(scan).assumed["instances"]["sensor_height"] == settings["sensor_height"]
        with pytest.raises(errors.InvalidInput, match="`min_range` is for LiDAR models"):
            client.instances(generate_room(0.2).xyz, min_range=1)
        with pytest.raises(errors.InvalidInput, match="`instances` is for street models"):
            client.segment(generate_room(0.2).xyz, instances=True)
        with pytest.raises(errors.InvalidInput, match="`height_above_ground` is for airborne models"):
            client.segment(scan, height_above_ground=True)
    assert expected.instances
    for result in results:
        assert (result.model, result.instances) == (expected.model, expected.instances)
        assert np.array_equal(result.instance_ids, expected.instance_ids)
    response = gateway.http.post("/v1/instances", content=scan.tobytes(), params={"columns": 4, "output": "label"})
    words = np.frombuffer(response.content, "<u4").astype(int)
    assert np.array_equal(words >> 16, expected.instance_ids + 1)
    assert set(words[expected.labels == expected.classes.index("car")] & 0xFFFF) == {10}


def test_concurrent_requests_are_batched_with_unchanged_results(gateway):
    clouds = [generate_chair(0.05).xyz * [1, 1 + i / 8, 1] for i in range(16)]
    with gateway.create_client() as client, ThreadPoolExecutor(16) as pool:

        def classify_points(xyz):
            return client.classify(xyz, up="z", top=1)

        sequential_scores, max_batch_size = [classify_points(xyz).top[0]["score"] for xyz in clouds], 1
        for _ in range(50):
            concurrent_results = list(pool.map(classify_points, clouds))
            assert np.allclose([result.top[0]["score"] for result in concurrent_results], sequential_scores, atol=1e-5)
            if (max_batch_size := max(result.batch for result in concurrent_results)) > 1:
                break
    assert max_batch_size > 1


def test_invalid_cloud_does_not_fail_its_batch(gateway):
    with gateway.create_client() as client, ThreadPoolExecutor(8) as pool:
        futures = [
            pool.submit(client.parts, generate_chair(0.05).xyz[: 10 if i == 3 else None], up="z") for i in range(8)
        ]
    assert isinstance(futures.pop(3).exception(), errors.InvalidInput)
    assert {future.result().category for future in futures} == {"Chair"}
