"""`pointserve triton`."""

import os
from typing import Annotated

from typer import Option

from pointserve_cli import options


def start_triton(
    models: options.Models = None,
    tasks: options.Tasks = None,
    no_bundled: options.NoBundled = False,
    commercial_only: options.CommercialOnly = False,
    # The host and ports read no environment variables: one set for the gateway must not expose Triton.
    host: Annotated[str, Option(help="The bind address. Triton has no authentication.")] = "127.0.0.1",
    grpc_port: Annotated[int, Option(min=1, max=65535, help="The gRPC port.")] = 8001,
    http_port: Annotated[int | None, Option(min=1, max=65535, help="The HTTP port. Disabled if omitted.")] = None,
    metrics_port: Annotated[int | None, Option(min=1, max=65535, help="The metrics port. Disabled if omitted.")] = None,
    instances: Annotated[int, Option(min=1, max=16, help="Processes per model and GPU.")] = 2,
    engine: options.Engine = "auto",
    threads: options.Threads = None,
    data: options.Data = None,
    probe: Annotated[bool, Option("--probe", help="Only check a running server, and fail unless it responds.")] = False,
) -> None:
    """Start a Triton server with the same models, for `serve --triton`."""
    from pointserve.engines import DEFAULT_DATA_DIRECTORY, parse_engine_name
    from pointserve.models.repository import ModelRepository, create_exclusion_error
    from pointserve_gateway.backends.triton.server import ListenConfig, exec_triton, probe_triton
    from pointserve_gateway.registry import TASKS, get_task

    if probe:
        probe_triton(host, grpc_port)
        return
    task_names = [get_task(task).name for task in options.split_commas(tasks)] or None
    repository = ModelRepository(models or (), not no_bundled, tasks=task_names, commercial_only=commercial_only)
    if not repository.models and (task_name := next(filter(repository.get_excluded_cards, task_names or TASKS), None)):
        raise create_exclusion_error(task_name, repository.get_excluded_cards(task_name))
    for name, value in options.drop_unset(ENGINE=parse_engine_name(engine), THREADS=threads, DATA=data).items():
        os.environ[f"POINTSERVE_{name}"] = str(value)
    listen_config = ListenConfig(host, grpc_port, http_port, metrics_port)
    exec_triton([*repository.models.values()], listen_config, instances, data or DEFAULT_DATA_DIRECTORY)
