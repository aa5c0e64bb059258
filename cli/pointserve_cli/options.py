"""Flags that several commands share, and functions that normalize flag values."""

from pathlib import Path
from typing import Annotated, Any

from typer import BadParameter, Option

Models = Annotated[
    list[Path] | None,
    Option(
        "--models", envvar="POINTSERVE_MODELS", metavar="DIR", help="A directory of models to add to the bundled ones."
    ),
]
OutputModels = Annotated[
    Path, Option("--models", envvar="POINTSERVE_MODELS", metavar="DIR", help="The directory to write the model into.")
]
NewModelName = Annotated[str, Option(help="The new model's name.")]
Engine = Annotated[
    str,
    Option(
        envvar="POINTSERVE_ENGINE",
        help="auto, cpu, cpu-float32, cuda, onnx-cpu, onnx-cuda or onnx-tensorrt; "
        "in Triton, also triton-onnx or triton-tensorrt.",
    ),
]
Threads = Annotated[
    int | None, Option(envvar="POINTSERVE_THREADS", min=1, metavar="N", help="CPU threads. Default: one per core.")
]
Split = Annotated[str | None, Option(help="Comma-separated sequences or subdirectories of DATA to use.")]
ApiKey = Annotated[str | None, Option(envvar="POINTSERVE_API_KEY", help="The server's API key.")]
TlsCa = Annotated[
    Path | None, Option(exists=True, dir_okay=False, help="Use TLS, and trust this certificate authority.")
]
Tls = Annotated[bool, Option("--tls", help="Use TLS, and trust the system's certificate authorities.")]
Server = Annotated[str | None, Option(envvar="POINTSERVE_SERVER", metavar="HOST:PORT", help="A server's gRPC address.")]
Tasks = Annotated[
    list[str] | None,
    Option(envvar="POINTSERVE_TASKS", metavar="TASK,...", help="Comma-separated tasks to serve. Default: all."),
]
NoBundled = Annotated[bool, Option("--no-bundled", envvar="POINTSERVE_NO_BUNDLED", help="Exclude the bundled models.")]
CommercialOnly = Annotated[
    bool,
    Option(
        "--commercial-only",
        envvar="POINTSERVE_COMMERCIAL_ONLY",
        help="Use only the models whose terms allow commercial use.",
    ),
]
Data = Annotated[
    Path | None, Option(envvar="POINTSERVE_DATA", help="The data directory. Default: ~/.local/share/pointserve.")
]
Redis = Annotated[
    str | None,
    Option(envvar="POINTSERVE_REDIS", metavar="URL", help="Store maps in Redis, instead of SQLite under --data."),
]
Model = Annotated[str | None, Option(help="A model name from `models list`.")]
Columns = Annotated[int | None, Option(help="Float32 values per point in a headerless .bin file.")]
Topic = Annotated[str | None, Option(help="The bag topic to read, if several contain point clouds.")]
Units = Annotated[str | None, Option(help="The coordinate unit: m, cm, mm or ft. Estimated if omitted.")]
Up = Annotated[str | None, Option(help="The up axis: x, y, z, -x, -y or -z. Estimated if omitted.")]
IgnorePoses = Annotated[
    bool,
    Option("--ignore-poses", help="With --temporal: estimate the poses from the scans, even if the input has them."),
]
Votes = Annotated[int | None, Option(help="Test-time augmentation: the number of rotated copies to average.")]
Json = Annotated[bool, Option("--json", help="Print JSON.")]


def drop_unset(**flags: Any) -> dict[str, Any]:
    return {name: value for name, value in flags.items() if value is not None and value is not False}


def split_commas(values: list[str] | None) -> tuple[str, ...]:
    """Flatten the values of a flag that may be repeated or comma-separated."""
    return tuple(item.strip() for value in values or () for item in value.split(","))


def validate_grpc_address(server: str) -> str:
    if server.lower().startswith(("http://", "https://")):
        raise BadParameter("expected a gRPC address as HOST:PORT, such as localhost:50051", param_hint="--server")
    return server
