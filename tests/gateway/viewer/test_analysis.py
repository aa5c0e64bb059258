"""/v1/inspect and /v1/analyze, on both protocols."""

import csv
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from pointserve.errors import InvalidInput, NotFound, TooLarge, Unauthenticated
from pointserve_placerec.synthetic import generate_cloud
from tests.gateway.viewer.conftest import encode_npy
from tests.support.servers import Server, wait_until


def post_cloud(server, route, points, **query):
    return server.http.post(f"/v1/{route}", content=encode_npy(points), params=query)


def test_inspect_reports_settings_that_segment_uses(all_tasks_server, client, scan):
    points = np.vstack([scan[:, [0, 2, 1, 3]] * np.float32([1, 1, -1, 255]), np.float32([[np.nan] * 4, [0] * 4])])
    inspection = post_cloud(all_tasks_server, "inspect", points).json()
    assert (inspection["points"], inspection["finite_points"], inspection["origin_points"]) == (
        len(points),
        len(points) - 1,
        1,
    )
    assert (inspection["min"], inspection["max"]) == (
        np.nanmin(points, 0)[:3].tolist(),
        np.nanmax(points, 0)[:3].tolist(),
    )
    assert inspection["fields"] == ["x", "y", "z", "intensity"]
    assumed, result = inspection["assumed"]["segment"], client.segment(points)
    assert (assumed["units"], assumed["up"], assumed["intensity_scale"]) == ("m", "y", 255)
    assert result.settings.items() <= assumed.items() and assumed["warnings"] == result.warnings
    assert {
        name: client.inspect(points).details[name] for name in ("points", "min", "assumed")
    }.items() <= inspection.items()


def test_inspect_reports_indoor_units_and_rejection_reason(client):
    from pointserve.synthetic.room import generate_cloud as generate_room

    xyz = generate_room(0.3).xyz * 1000
    assumed = client.inspect(xyz).assumed
    assert (assumed["instances"]["units"], assumed["instances"]["up"]) == ("mm", "z")
    assert "millimetres" in assumed["segment"]["error"]
    assert client.inspect(xyz, units="mm").assumed["segment"]["units"] == "mm"


@pytest.mark.parametrize(
    "points",
    [np.zeros((1, 3)), np.ones((5, 4)), np.full((9, 4), np.nan), [[1e300, -1e300, 1], [1, 2, 3]]],
)
@pytest.mark.parametrize("output", ["json", "view"])
def test_inspect_accepts_degenerate_clouds(all_tasks_server, points, output):
    assert post_cloud(all_tasks_server, "inspect", np.array(points), output=output).status_code == 200


def test_inspect_reports_counts_and_bounds_of_sample_files(all_tasks_server, data):
    with (data / "formats/EXPECTED.tsv").open() as table:
        for row in csv.DictReader(table, delimiter="\t"):
            inspection = all_tasks_server.http.post(
                "/v1/inspect", files={"file": (row["file"], (data / "formats" / row["file"]).read_bytes())}
            ).json()
            assert (inspection["points"], inspection["finite_points"]) == (
                int(row["points"]),
                int(row["finite_points"]),
            ), row
            for bound in ("min", "max"):
                expected = [float(row[f"{bound}_{axis}"]) for axis in "xyz"] if inspection["points"] else None
                assert inspection[bound] == pytest.approx(expected, abs=1e-4), row


def test_analyze_matches_single_task_results(all_tasks_server, client):
    points = generate_cloud(1.0, 1).to_array()
    options = {"map": "town", "confidence": True, "classify.top": 2}
    rest_results = post_cloud(all_tasks_server, "analyze", points, tasks="segment,Classify, locate", **options).json()
    grpc_results = client.analyze(points, ["segment", "classify", "locate"], **options)
    assert list(rest_results) == ["segment", "classify", "locate"] and set(grpc_results) == set(rest_results)
    assert (
        rest_results["segment"]["labels"]
        == grpc_results["segment"].labels.tolist()
        == client.segment(points).labels.tolist()
    )
    assert len(rest_results["segment"]["confidence"]) == len(points)
    assert [entry["class"] for entry in rest_results["classify"]["top"]] == [
        entry["class"] for entry in grpc_results["classify"].top
    ]
    assert len(grpc_results["classify"].top) == 2
    assert rest_results["locate"]["matches"][0]["submap"] == grpc_results["locate"].matches[0]["submap"] == "submap-1"
    assert len({response["timings_ms"]["decode"] for response in rest_results.values()}) == 1
    assert all_tasks_server.get_points_in_flight() == 0


def test_analyze_isolates_task_errors(all_tasks_server, client, scan):
    options = {"tasks": "locate,segment,parts,sing,classify", "map": "nowhere", "category": "sky", "classify.top": 0}
    rest_results = post_cloud(all_tasks_server, "analyze", scan, **options).json()
    assert len(rest_results.pop("segment")["labels"]) == len(scan)
    statuses = {task: response["error"]["status"] for task, response in rest_results.items()}
    assert statuses == {"locate": 404, "parts": 400, "sing": 404, "classify": 400}
    grpc_results = client.analyze(scan, **options)
    assert grpc_results["segment"].error is None and isinstance(grpc_results["locate"].error, NotFound)
    assert str(grpc_results["parts"].error) == rest_results["parts"]["error"]["detail"]


def test_analyze_routes_model_option_to_its_task(client, scan):
    results = client.analyze(scan, "segment,classify", model="2dpass-starter")
    assert results["segment"].model == "2dpass-starter" and "scene type is street" in str(results["classify"].error)


@pytest.mark.parametrize(
    "options",
    [
        {"tasks": ""},
        {"tasks": ",".join("abcdefghi")},
        {"tasks": "segment", "vote": 2},
        {"tasks": "segment", "model": "none"},
        {"tasks": "segment", "parts.category": "chair"},
        {"tasks": "segment", "segment.columns": 4},
    ],
)
def test_analyze_rejects_invalid_options(all_tasks_server, client, scan, options):
    assert post_cloud(all_tasks_server, "analyze", scan, **options).json()["code"] == "invalid_input"
    with pytest.raises(InvalidInput):
        client.analyze(scan, **options)


@pytest.mark.parametrize("route", ["inspect?", "inspect?output=view", "analyze?tasks=segment"])
def test_routes_reject_missing_key_and_invalid_files(all_tasks_server, scan, route):
    assert (
        all_tasks_server.http.post(f"/v1/{route}", content=encode_npy(scan), headers={"Authorization": ""}).status_code
        == 401
    )
    assert all_tasks_server.http.post(f"/v1/{route}", content=encode_npy(scan)[:-5]).status_code == 400
    assert all_tasks_server.http.post(f"/v1/{route}", files={"images": ("a.png", b"a")}).status_code == 400
    with all_tasks_server.create_client() as anonymous_client, pytest.raises(Unauthenticated):
        anonymous_client.inspect(scan)


def test_routes_enforce_limits_and_admission(scan):
    limits = {"POINTSERVE_MAX_POINTS": "30000", "POINTSERVE_MAX_POINTS_IN_FLIGHT": "1"}
    with Server(env=limits) as server, server.create_client() as client, ThreadPoolExecutor() as pool:
        oversized_points = np.tile(scan, (2, 1))
        assert post_cloud(server, "inspect", oversized_points).status_code == 413
        assert post_cloud(server, "analyze", oversized_points, tasks="segment").status_code == 413
        with pytest.raises(TooLarge):
            client.analyze(oversized_points, "segment")
        unserved = post_cloud(server, "analyze", scan, tasks="segment,locate", map="town").json()
        assert "labels" in unserved["segment"] and unserved["locate"]["error"]["code"] == "not_found"

        slow_request = pool.submit(
            post_cloud, server, "analyze", scan, tasks="segment", votes=6
        )  # still a small request
        wait_until(lambda: server.get_points_in_flight() or slow_request.done())
        assert post_cloud(server, "analyze", scan, tasks="segment").status_code == 429
        assert "labels" in slow_request.result().json()["segment"] and server.get_points_in_flight() == 0
