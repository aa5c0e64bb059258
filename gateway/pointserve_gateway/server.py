"""Runs REST and gRPC on one event loop, and drains both on SIGTERM."""

import asyncio
import gc
import signal
import socket
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import cast

import uvicorn
import uvloop
from prometheus_client import start_http_server

from pointserve import formats
from pointserve.errors import Unavailable
from pointserve.runtime.malloc import configure_malloc
from pointserve.task import Task
from pointserve_gateway.grpc.server import GrpcServer
from pointserve_gateway.inference import inspection
from pointserve_gateway.inference.gateway import Gateway
from pointserve_gateway.maps import MapEndpoints
from pointserve_gateway.registry import TASKS
from pointserve_gateway.rest.app import create_app
from pointserve_gateway.rest.connection import BoundedConnection
from pointserve_gateway.settings import Settings, join_address
from pointserve_gateway.telemetry import configure_json_logging, log


class _RestServer(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # the gateway drains both servers together


def run_server(settings: Settings, tasks: Mapping[str, Task] = TASKS) -> None:
    configure_malloc()
    configure_json_logging()
    uvloop.run(_serve_until_drained(settings, tasks))


def _bind_rest_socket(settings: Settings) -> socket.socket:
    """Bind the REST port, so that a conflict is reported before the models load. Uvicorn listens on it later."""
    listener = socket.socket(socket.AF_INET6 if ":" in settings.host else socket.AF_INET)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((settings.host, settings.port))
    except OSError as error:
        address = join_address(settings.host, settings.port)
        raise Unavailable(f"cannot listen for REST on {address} ({error.strerror}); check --host and --port") from None
    return listener


async def _serve_until_drained(settings: Settings, tasks: Mapping[str, Task]) -> None:
    listener, gateway = _bind_rest_socket(settings), Gateway(settings, tasks)
    maps = MapEndpoints(gateway)
    connection = partial(BoundedConnection, upload_timeout=settings.timeout, stall_timeout=settings.stall_timeout)
    config = uvicorn.Config(
        create_app(gateway, maps),
        http=cast(type[BoundedConnection], connection),
        lifespan="off",
        ws="none",
        log_config=None,
        access_log=False,
        server_header=False,
        proxy_headers=False,  # otherwise a client could choose its own address, and with it its quota
        timeout_keep_alive=75,  # longer than a load balancer's, which must be the one to close
        timeout_graceful_shutdown=round(settings.drain_timeout),
        ssl_certfile=settings.tls_cert,
        ssl_keyfile=settings.tls_key,
    )
    config.load()
    log.info("loading the models; the first start also compiles their kernels")
    formats.preload_modules()
    inspection.warm_up()
    await gateway.start_tasks()
    gc.freeze()  # a full collection would walk every module, during a request
    rest, grpc = _RestServer(config), GrpcServer(gateway, maps)
    if settings.metrics_port is not None:
        start_http_server(settings.metrics_port, settings.host, gateway.telemetry.registry)

    def start_draining() -> None:
        log.info("draining")
        gateway.draining.set()
        rest.should_exit = True

    for signal_number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(signal_number, start_draining)
    listener.listen(config.backlog)
    scheme = "https" if settings.tls_cert else "http"
    addresses = {
        "rest": f"{scheme}://{join_address(settings.host, listener.getsockname()[1])}",
        "grpc": join_address(settings.host, grpc.port),
    }
    log.info(
        "listening",
        extra={"fields": addresses | {"models": {model["name"]: model["engine"] for model in gateway.list_models()}}},
    )
    if sys.stderr.isatty():
        print(f"\nReady. Open {addresses['rest']} for the viewer; gRPC is on {addresses['grpc']}.\n", file=sys.stderr)
    await asyncio.gather(grpc.serve_until_drained(), rest.serve([listener]))
    await gateway.close()
