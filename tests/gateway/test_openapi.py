"""The OpenAPI document is valid, lists every route, and matches the actual responses."""

import pytest
import schemathesis

from pointserve_gateway.registry import TASKS
from tests.formats.samples import encode_npy
from tests.support.servers import Server

AUTH_HEADER = {"Authorization": "Bearer a-key"}
MAP_PATH, SUBMAP_PATH = "/v1/maps/{map}", "/v1/maps/{map}/submaps/{id}"
# In an order in which each succeeds: the method, the path, its options, and the task that generates the body.
CALLS = [
    ("POST", "/v1/segment", {"confidence": True}, "segment"),
    ("POST", "/v1/segment", {"output": "laz"}, "segment"),
    ("POST", "/v1/segment", {"model": "pct-indoor"}, "instances"),
    ("POST", "/v1/instances", {"confidence": True}, "instances"),
    ("POST", "/v1/classify", {}, "classify"),
    ("POST", "/v1/parts", {"confidence": True}, "parts"),
    ("POST", "/v1/inspect", {}, "segment"),
    ("POST", "/v1/inspect", {"output": "view"}, "segment"),
    ("PUT", SUBMAP_PATH, {"pose": "1,0,0,0,0,1,0,0,0,0,1,0"}, "locate"),
    ("POST", MAP_PATH + "/locate", {}, "locate"),
    ("POST", "/v1/analyze", {"tasks": ",".join([*TASKS, "unknown"]), "map": "town"}, "locate"),
    ("GET", "/v1/maps", {}, None),
    ("GET", MAP_PATH, {}, None),
    ("GET", MAP_PATH + "/submaps", {}, None),
    ("GET", SUBMAP_PATH, {}, None),
    ("GET", SUBMAP_PATH, {"output": "ply"}, None),
    ("PUT", MAP_PATH + "/index", {}, None),
    ("GET", MAP_PATH + "/export", {}, None),
    ("PUT", MAP_PATH, {"replace": True}, "previous response"),
    ("DELETE", SUBMAP_PATH, {}, None),
    ("DELETE", MAP_PATH, {}, None),
    *[("GET", path, {}, None) for path in ("/v1/models", "/healthz", "/readyz", "/metrics")],
]


def forbid_additional_properties(document):
    """Make an undocumented response field a validation failure."""
    for schema in document["components"]["schemas"].values():
        schema["additionalProperties"] = False
    return document


@pytest.fixture(scope="module")
def all_tasks_server():
    with Server("--api-key", "a-key", env={"POINTSERVE_TASKS": ""}) as server:
        yield server


@pytest.fixture
def document(all_tasks_server):
    return all_tasks_server.http.get("/openapi.json").json()


def test_document_is_valid(document):
    schemathesis.openapi.from_dict(document).validate()
    names = [operation["operationId"] for path in document["paths"].values() for operation in path.values()]
    assert len(names) == len(set(names))


def test_responses_and_errors_match_document(all_tasks_server, document):
    documented_routes = {(method.upper(), path) for path, methods in document["paths"].items() for method in methods}
    assert documented_routes == {call[:2] for call in CALLS}
    schema, response = schemathesis.openapi.from_dict(forbid_additional_properties(document)), None
    for method, path, options, body in CALLS:
        content = encode_npy(TASKS[body].generate_cloud(0.3).to_array()) if body in TASKS else body and response.content
        url, operation = path.format(map="town", id="a"), schema[path][method]
        response = all_tasks_server.http.request(method, url, params=options, content=content, headers=AUTH_HEADER)
        assert response.is_success, response.text
        operation.validate_response(response)
        definition = operation.definition.raw
        assert {*options} <= {parameter["name"] for parameter in definition["parameters"]}
        media_types = definition["responses"][str(response.status_code)].get("content", [""])
        assert response.headers.get("content-type", "").partition(";")[0] in media_types
        unauthenticated = all_tasks_server.http.request(method, url)
        assert (unauthenticated.status_code == 401) == bool(definition["security"])
        operation.validate_response(unauthenticated)


def test_required_options_are_marked(document):
    required = {
        (operation["operationId"], parameter["name"])
        for path in document["paths"].values()
        for operation in path.values()
        for parameter in operation["parameters"]
        if parameter["in"] == "query" and parameter["required"]
    }
    assert required == {("put_submap", "pose"), ("analyze", "tasks")}


def test_wrong_method_gets_all_allowed_methods(all_tasks_server):
    response = all_tasks_server.http.post("/v1/maps/town", headers=AUTH_HEADER)
    assert (response.status_code, response.headers["allow"]) == (405, "DELETE, GET, PUT")
    assert response.json()["detail"] == "'/v1/maps/town' takes DELETE, GET, PUT, not POST"


def test_query_parameters_are_comma_separated_and_not_nullable(document):
    parameters = {
        (item["in"], item["name"]): item for item in document["paths"][MAP_PATH + "/locate"]["post"]["parameters"]
    }
    near = parameters["query", "near"]
    assert (near["explode"], near["schema"]) == (False, {"type": "array", "items": {"type": "number"}})
    assert ("path", "map") in parameters and not {("query", "map"), ("query", "output")} & parameters.keys()


def test_task_route_rejects_escaped_slash_and_undeclared_output(all_tasks_server):
    for path, cause in [("town%2Flocate", "cannot have a '/'"), ("town/locate?output=png", "no option 'output'")]:
        response = all_tasks_server.http.post(f"/v1/maps/{path}", headers=AUTH_HEADER)
        assert response.status_code == 400 and cause in response.json()["detail"]
