"""`--commercial-only` on both backends. The commercial models are copies of bundled ones with an edited card."""

import json

import pytest

from pointserve.errors import NotFound
from pointserve.models.repository import ModelRepository
from pointserve_cli.loading import check_server_is_commercial
from tests.support.servers import Server, Triton, run_pointserve_cli, wait_until

STARTER = ModelRepository().get_model("2dpass-starter")
CAUSE = "--commercial-only excludes the non-commercial weights of"


def write_model_copy(directory, source=STARTER, **changes):
    directory.mkdir()
    content = source.card.model_dump(exclude={"commercial_use"}) | changes
    (directory / "card.json").write_text(json.dumps(content))
    (directory / "1").symlink_to(source.path / "1")


@pytest.fixture
def model_flags(tmp_path):
    """A commercial model for airborne clouds, a non-commercial one for streets, and only such ones for two tasks."""
    write_model_copy(tmp_path / "survey", commercial_use=True, scene_types=["airborne"])
    write_model_copy(tmp_path / "street")
    for name in ("pct-classify", "voloc-starter"):
        write_model_copy(tmp_path / name, ModelRepository().get_model(name))
    return "--no-bundled", "--models", tmp_path


def check_only_survey_is_served(server, scan):
    models = server.http.get("/v1/models").json()["models"]
    assert [(model["name"], model["commercial_use"]) for model in models] == [("survey", True)]
    assert server.post(scan, model="survey").is_success
    for response in (server.post(scan), server.post(scan, model="street")):
        assert response.status_code == 404 and f"{CAUSE} street" in response.json()["detail"]


def test_embedded_server_names_the_cause_of_each_exclusion(model_flags, scan):
    with Server(*model_flags, env={"POINTSERVE_TASKS": "", "POINTSERVE_COMMERCIAL_ONLY": "1"}) as server:
        check_only_survey_is_served(server, scan)
        assert f"{CAUSE} pct-classify" in server.http.post("/v1/classify").json()["detail"]
        assert f"{CAUSE} voloc-starter" in server.http.get("/v1/maps").json()["detail"]
        with server.create_client() as client, pytest.raises(NotFound, match=f"{CAUSE} pct-classify"):
            client.classify(scan)


@pytest.mark.usefixtures("has_triton")
def test_gateway_excludes_the_non_commercial_models_of_triton(model_flags, scan):
    with (
        Triton(*model_flags, "--instances", 1) as triton,
        Server("--triton", triton.address, "--no-bundled", "--commercial-only") as server,
    ):
        wait_until(server.is_ready)
        check_only_survey_is_served(server, scan)


def test_triton_command_fails_if_every_model_is_excluded():
    assert CAUSE in run_pointserve_cli("triton", "--tasks", "classify", "--commercial-only", ok=False).stderr


def test_model_is_non_commercial_if_a_dependency_is(tmp_path):
    write_model_copy(tmp_path / "own", commercial_use=True)
    write_model_copy(tmp_path / "tuned-own", commercial_use=True, base="own")
    write_model_copy(tmp_path / "undeclared", licence="Apache-2.0; commercial use is allowed")
    write_model_copy(tmp_path / "tuned-undeclared", commercial_use=True, base="undeclared")
    write_model_copy(tmp_path / "shared-up-axis", commercial_use=True, up_estimator="shared")
    assert list(ModelRepository([tmp_path], False, commercial_only=True).models) == ["own", "tuned-own"]
    with pytest.raises(NotFound, match=f"{CAUSE} undeclared"):
        ModelRepository([tmp_path], False, {"segment": "undeclared"}, commercial_only=True)


def test_bundled_cards_declare_commercial_use():
    for model in ModelRepository().models.values():
        assert json.loads((model.path / "card.json").read_text())["commercial_use"] == model.card.commercial_use


def test_command_rejects_a_server_that_could_select_non_commercial_weights():
    card = STARTER.card.model_dump()
    served_models = [card | {"name": "street"}, card | {"name": "own", "commercial_use": True}]
    check_server_is_commercial(served_models, "segment", "own")
    with pytest.raises(NotFound, match=f"{CAUSE} street"):
        check_server_is_commercial(served_models, "segment", None)
