"""Gives the map commands a client: of `--server`, or else of the map service in this process."""

import signal
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import wraps
from inspect import signature
from typing import Annotated, Any

from typer import Argument

from pointserve_cli import options
from pointserve_cli.console import print_stderr
from pointserve_cli.loading import check_server_is_commercial, create_runtime, open_model_repository

MapName = Annotated[str, Argument(metavar="NAME", help="The map's name.")]
MapClient = Any  # `AsyncClient | LocalMapClient`; typer evaluates annotations, and both are slow to import
MAX_CONCURRENCY = 2  # clouds, so that reading one overlaps inference on another


@dataclass(frozen=True)
class ConnectionOptions:
    """The flags that every map command takes."""

    server: options.Server = None
    api_key: options.ApiKey = None
    tls: options.Tls = False
    tls_ca: options.TlsCa = None
    redis: options.Redis = None
    data: options.Data = None
    models: options.Models = None
    commercial_only: options.CommercialOnly = False
    engine: options.Engine = "auto"
    threads: options.Threads = None


def inject_client(command: Callable[..., Awaitable[None]]) -> Callable[..., None]:
    """Make a typer command of a coroutine whose first parameter is a client, adding `ConnectionOptions`' flags."""
    command_parameters = [*signature(command).parameters.values()][1:]
    connection_parameters = signature(ConnectionOptions).parameters

    async def connect_and_run(connection: ConnectionOptions, flags: dict[str, Any]) -> None:
        async with _open_client(connection) as client:
            if connection.server and connection.commercial_only and "model" in flags:
                check_server_is_commercial(await client.models(), "locate", flags["model"])
            await command(client, **flags)

    @wraps(command, assigned=("__name__", "__doc__"))
    def run_command(**flags: Any) -> None:
        connection = ConnectionOptions(**{name: flags.pop(name) for name in connection_parameters})
        _run_until_terminated(connect_and_run(connection, flags))

    parameters = [*command_parameters, *connection_parameters.values()]
    run_command.__signature__ = signature(run_command).replace(parameters=parameters)  # type: ignore[attr-defined]
    del run_command.__wrapped__
    return run_command


def print_new_warnings(warnings: list[str], printed_warnings: set[str]) -> None:
    for warning in warnings:
        if warning not in printed_warnings:
            print_stderr(f"warning: {warning}")
            printed_warnings.add(warning)


def _run_until_terminated(coroutine: Coroutine[Any, Any, None]) -> None:
    """SIGTERM cancels the command as Ctrl-C does, so that the store is checkpointed at exit. A second one kills it."""
    import asyncio

    with asyncio.Runner() as runner:
        task = runner.get_loop().create_task(coroutine)

        def cancel_task(*_: object) -> None:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            if not task.done():
                task.get_loop().call_soon_threadsafe(task.cancel)

        signal.signal(signal.SIGTERM, cancel_task)
        try:
            runner.run(asyncio.wait_for(task, None))
        except asyncio.CancelledError:
            raise SystemExit(128 + signal.SIGTERM) from None
        finally:
            # Closing the loop would cancel the clean-up of interrupted calls: deleting a staging map, or gRPC's tasks.
            if task.cancelled() and (pending := asyncio.all_tasks(runner.get_loop())):
                runner.get_loop().run_until_complete(asyncio.wait(pending, timeout=10))


@asynccontextmanager
async def _open_client(connection: ConnectionOptions) -> AsyncIterator[MapClient]:
    if connection.server:
        from pointserve import AsyncClient

        address = options.validate_grpc_address(connection.server)
        async with AsyncClient(address, connection.api_key, tls=connection.tls_ca or connection.tls) as client:
            yield client
    else:
        from pointserve_cli.local_maps import LocalMapClient

        engine_config = create_runtime(connection.engine, connection.threads)
        repository = open_model_repository(connection.models, connection.commercial_only)
        yield LocalMapClient(repository, engine_config, connection.redis, connection.data)
