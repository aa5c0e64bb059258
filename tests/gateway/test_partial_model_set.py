"""With no --tasks, a server serves the tasks that have a model."""

from pointserve.models.repository import ModelRepository
from tests.support.servers import Server, run_pointserve_cli, wait_until

pytest_plugins = ["tests.support.map_fixtures"]

NO_TASKS_ENVIRONMENT = {"POINTSERVE_TASKS": ""}


def test_server_omits_tasks_without_a_local_model(scan):
    flags = "--no-bundled", "--models", ModelRepository().select_model("segment").path
    with Server(*flags, env=NO_TASKS_ENVIRONMENT) as server:
        assert server.is_ready() and server.post(scan).is_success
        assert server.http.get("/v1/maps").status_code == 404
    assert (
        "no model for 'locate'"
        in run_pointserve_cli("serve", "--port", 0, *flags, "--tasks", "segment,locate", ok=False).stderr
    )


def test_gateway_is_ready_if_triton_lacks_optional_models(locate_triton, scan):
    with Server("--triton", locate_triton.address, env=NO_TASKS_ENVIRONMENT) as server:
        wait_until(server.is_ready)
        assert "no model for segment" in server.post(scan).json()["detail"]
    with Server("--triton", locate_triton.address, "--tasks", "segment,locate") as server:
        wait_until(lambda: server.http.get("/readyz?any=true").is_success)
        assert not server.is_ready() and server.post(scan).status_code == 503
