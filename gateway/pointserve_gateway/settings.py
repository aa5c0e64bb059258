"""The gateway's settings, built once at start-up. `pointserve serve` generates its flags from these fields."""

import ipaddress
import re
from pathlib import Path
from typing import Annotated, NamedTuple

from pydantic import BeforeValidator, ConfigDict, Field
from pydantic.dataclasses import dataclass

from pointserve.cloud import MAX_BYTES, MAX_POINTS
from pointserve.engines import DEFAULT_DATA_DIRECTORY, EngineName, parse_engine_name
from pointserve.errors import InvalidInput, quote_truncated
from pointserve.runtime.compute_pool import get_cpu_limit
from pointserve_gateway.registry import get_task


def is_loopback(host: str) -> bool:
    try:
        return host.lower() == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def split_address(address: str) -> tuple[str, int]:
    match = re.fullmatch(r"(?:\[([0-9a-fA-F:.]+)\]|([\w.-]+)):(\d{1,5})", address)
    if not match or int(match[3]) > 65535:
        raise InvalidInput(f"{quote_truncated(address)} is not HOST:PORT")
    return match[1] or match[2], int(match[3])


class Flag(NamedTuple):
    """Customizes a field's flag. By default `grpc_port` is `--grpc-port`, and its variable `POINTSERVE_GRPC_PORT`."""

    name: str | None = None  # replaces the field's name in both
    metavar: str | None = None
    fallback_variables: tuple[str, ...] = ()
    is_input_file: bool = False  # must exist


@dataclass(frozen=True, config=ConfigDict(extra="forbid", use_attribute_docstrings=True))
class Settings:
    """Each field's docstring is the help text of its flag."""

    host: str = "127.0.0.1"
    """The bind address. Any but loopback requires an API key."""
    port: Annotated[int, Field(ge=0, le=65535)] = 8080
    """The REST port."""
    grpc_port: Annotated[int, Field(ge=0, le=65535)] = 50051
    """The gRPC port."""
    metrics_port: Annotated[int | None, Field(ge=0, le=65535)] = None
    """Also serve metrics on this port, with no API key."""
    otlp_endpoint: Annotated[str | None, Flag(fallback_variables=("OTEL_EXPORTER_OTLP_ENDPOINT",))] = None
    """Export traces to this OTLP gRPC endpoint."""

    tasks: Annotated[tuple[str, ...], Flag(metavar="TASK,...")] = ()
    """The tasks to serve. Default: all that have a model."""
    models: Annotated[tuple[Path, ...], Flag(metavar="DIR")] = ()
    """Directories of models to add to the bundled ones."""
    bundled: Annotated[bool, Flag("no_bundled")] = True
    """The bundled models are served unless --no-bundled is passed."""
    commercial_only: bool = False
    """Serve only the models whose terms allow commercial use."""
    defaults: Annotated[dict[str, str], Flag("default", "TASK=NAME")] = Field(default_factory=dict)
    """A task's default model; repeat for several tasks."""
    triton: Annotated[tuple[str, ...], Flag(metavar="[TASK=]HOST:PORT")] = ()
    """Run the models on this Triton server; repeat for replicas."""
    engine: Annotated[EngineName, BeforeValidator(parse_engine_name)] = "auto"
    """The inference engine."""
    threads: Annotated[int, Field(ge=1)] = Field(default_factory=get_cpu_limit)
    """CPU threads. Default: one per core."""
    data: Path = DEFAULT_DATA_DIRECTORY
    """The directory for maps and engine caches."""
    redis: Annotated[str | None, Flag(metavar="URL")] = Field(default=None, repr=False)  # may contain a password
    """Store maps in Redis, instead of SQLite under --data."""

    api_keys: Annotated[tuple[str, ...], Flag("api_key", "KEY")] = Field(default=(), repr=False)
    """A read-write API key; repeat for several."""
    read_keys: Annotated[tuple[str, ...], Flag("read_key", "KEY")] = Field(default=(), repr=False)
    """A read-only API key; repeat for several."""
    allow_keyless: bool = False
    """Allow a non-loopback --host with no API key."""
    tls_cert: Annotated[Path | None, Flag(is_input_file=True)] = None
    """A PEM certificate chain, for REST and gRPC."""
    tls_key: Annotated[Path | None, Flag(is_input_file=True)] = None
    """The private key of --tls-cert."""

    max_bytes: Annotated[int, Field(ge=1, le=2**30)] = MAX_BYTES
    """The maximum size of a cloud, in bytes."""
    max_points: Annotated[int, Field(ge=1, le=2**25)] = MAX_POINTS
    """The maximum point count of a cloud."""
    max_points_in_flight: Annotated[int | None, Field(ge=1)] = None
    """The admission limit of each task. Default: derived from the backend's capacity."""
    max_calls: Annotated[int, Field(ge=1)] = 128
    """The maximum number of open gRPC calls and streams."""
    timeout: Annotated[float, Field(ge=0.1)] = 300.0
    """Seconds allowed for an upload, and for inference."""
    stall_timeout: Annotated[float, Field(ge=0.1, le=3600)] = 10.0
    """Seconds for which a transfer may make no progress."""
    drain_timeout: Annotated[float, Field(ge=1)] = 25.0
    """Seconds allowed for open requests after SIGTERM."""

    def __post_init__(self) -> None:
        for task in (*self.tasks, *self.defaults, *(entry.split("=")[0] for entry in self.triton if "=" in entry)):
            get_task(task)
        for entry in self.triton:
            split_address(entry.split("=")[-1])
        keys = (*self.api_keys, *self.read_keys)
        if not all(re.fullmatch(r"[!-~]+", key) for key in keys):
            raise InvalidInput("--api-key and --read-key must be printable ASCII with no spaces, and not empty")
        if not keys and not is_loopback(self.host) and not self.allow_keyless:
            raise InvalidInput(
                f"--host {quote_truncated(self.host)} is not a loopback address, and no API key is set: "
                "pass --api-key, or --allow-keyless to serve unauthenticated clients"
            )
        if bool(self.tls_cert) != bool(self.tls_key):
            raise InvalidInput("TLS needs both --tls-cert and --tls-key")

    def is_task_required(self, task: str) -> bool:
        """Return whether a flag names `task`, in which case having no model for it is an error."""
        return task in self.tasks or task in self.defaults or any(entry.startswith(f"{task}=") for entry in self.triton)

    def get_triton_addresses(self, task: str) -> list[tuple[str, int]]:
        """Return the `--triton` servers listed for `task`, or else those listed without a task."""
        task_addresses = [entry.split("=")[-1] for entry in self.triton if entry.startswith(f"{task}=")]
        shared_addresses = [entry for entry in self.triton if "=" not in entry]
        return [split_address(address) for address in task_addresses or shared_addresses]
