"""Launches a Triton server on a set of model directories."""

import asyncio
import fcntl
import os
import secrets
import shutil
import subprocess
import sys
import sysconfig
from contextlib import suppress
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import NoReturn

from pointserve.errors import NotFound, Unavailable
from pointserve.models.folder import Model
from pointserve.models.triton_files import write_triton_files
from pointserve_gateway.settings import join_address

TRITON_ENVIRONMENT = Path(sys.prefix, "triton")  # the Python 3.12 environment that `make install-triton` creates
WHEEL_DIRECTORY = "tritonserver"  # inside an environment: the --target of NVIDIA's wheel
SHARED_MEMORY = Path("/dev/shm")
STUB = "triton_python_backend_stub"


@dataclass(frozen=True)
class ListenConfig:
    host: str
    grpc_port: int
    http_port: int | None
    metrics_port: int | None

    def to_flags(self) -> list[str]:
        flags = []
        for name, port in (("grpc", self.grpc_port), ("http", self.http_port), ("metrics", self.metrics_port)):
            # For gRPC, Triton joins the address and the port as they are, so an IPv6 address needs its brackets.
            host = f"[{self.host}]" if name == "grpc" and ":" in self.host else self.host
            enabled_flags = [f"--allow-{name}=true", f"--{name}-address={host}", f"--{name}-port={port}"]
            flags += enabled_flags if port else [f"--allow-{name}=false"]
        return flags


@dataclass(frozen=True)
class BackendPython:
    """The interpreter that Triton's Python backend embeds."""

    executable: Path
    version: str
    library_directory: str  # holds libpython
    wheel_package: Path  # `pytriton`, from NVIDIA's wheel; it may not exist


def find_backend_python() -> BackendPython:
    """The interpreter of `TRITON_ENVIRONMENT` if that exists, and otherwise the running one."""
    if (executable := TRITON_ENVIRONMENT / "bin/python").exists():
        query = "import sysconfig as s; print(s.get_python_version(), s.get_config_var('LIBDIR'), end='')"
        version, library_directory = subprocess.check_output([executable, "-c", query], text=True).split(" ", 1)
        return BackendPython(executable, version, library_directory, TRITON_ENVIRONMENT / WHEEL_DIRECTORY / "pytriton")
    spec = find_spec("pytriton")
    package = Path(spec.origin).parent if spec and spec.origin else Path(sys.prefix, WHEEL_DIRECTORY, "pytriton")
    return BackendPython(
        Path(sys.executable), sysconfig.get_python_version(), sysconfig.get_config_var("LIBDIR"), package
    )


def exec_triton(models: list[Model], listen_config: ListenConfig, instance_count: int, data: Path) -> NoReturn:
    """Replace this process with Triton, so that signals and exit codes are Triton's own."""
    staging_directory = (
        data.expanduser() / "triton" / f"{listen_config.host}-{listen_config.grpc_port}".replace(":", "_")
    )
    shutil.rmtree(staging_directory, ignore_errors=True)
    _stage_model_repository(models, staging_directory / "models", instance_count)
    python = find_backend_python()
    # The Python backend finds its environment through PATH.
    environment = os.environ | {"PATH": os.pathsep.join([str(python.executable.parent), os.environ.get("PATH", "")])}
    if thread_count := os.environ.get("POINTSERVE_THREADS"):  # torch and OpenCV otherwise start one for each core
        environment = dict.fromkeys(("OMP_NUM_THREADS", "OPENCV_FOR_THREADS_NUM"), thread_count) | environment
    # As `configure_malloc` does for our own processes.
    environment |= {"MALLOC_MMAP_THRESHOLD_": str(32 << 20), "MALLOC_TRIM_THRESHOLD_": str(256 << 20)}
    flags = [
        f"--model-repository={staging_directory / 'models'}",
        "--disable-auto-complete-config",
        "--exit-timeout-secs=20",
        *listen_config.to_flags(),
    ]
    if not (program := shutil.which("tritonserver")):
        program = _link_wheel_backend(python, staging_directory / "backends")
        flags.append(f"--backend-directory={staging_directory / 'backends'}")
        libraries = [python.library_directory, os.environ.get("LD_LIBRARY_PATH")]  # for libpython
        environment["LD_LIBRARY_PATH"] = os.pathsep.join(filter(None, libraries))
    if (engine_name := environment.get("POINTSERVE_ENGINE", "")).startswith("triton-"):
        if (staging_directory / "backends").exists() and not (staging_directory / "backends/onnxruntime").exists():
            raise Unavailable(
                f"the {engine_name} engine needs Triton's onnxruntime backend, which NVIDIA's wheel lacks; "
                "use the Triton image, or put its tritonserver on PATH"
            )
        _stage_native_models(models, staging_directory / "models", engine_name, data.expanduser() / "tensorrt")
        environment["NVIDIA_TF32_OVERRIDE"] = "0"  # TF32 would round raw coordinates as coarsely as float16 does
    flags.append(f"--backend-config=python,shm-region-prefix-name={_reserve_shared_memory_prefix()}")
    os.execve(program, [program, *flags], environment)


def _reserve_shared_memory_prefix() -> str:
    """Remove dead servers' regions from /dev/shm, which outlives a container, and return a prefix for this server's.

    Each server holds a file lock while it runs, which distinguishes a dead one from one in another container.
    """
    for lock in SHARED_MEMORY.glob("pointserve_*_lock"):
        with suppress(OSError), lock.open() as file:  # held, or another user's
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            for region in SHARED_MEMORY.glob(lock.name.removesuffix("lock") + "*"):
                region.unlink()
    prefix = f"pointserve_{os.getpid()}_{secrets.token_hex(4)}_"
    fcntl.flock(lock_descriptor := os.open(SHARED_MEMORY / f"{prefix}lock", os.O_CREAT, 0o600), fcntl.LOCK_EX)
    os.set_inheritable(lock_descriptor, True)
    return prefix


def _stage_model_repository(models: list[Model], repository: Path, instance_count: int) -> None:
    """Link the models' files. Configs and entry points are generated, so that a model directory runs no code."""
    if not models:
        raise NotFound("there is no model for those tasks")
    for model in models:
        model_directory = repository / model.name
        (model_directory / "1").mkdir(parents=True)
        write_triton_files(model_directory, model.card, instance_count)
        for path in (model.path / "card.json", *(model.path / "1").iterdir()):
            if path.suffix in (".json", ".safetensors", ".onnx"):
                (model_directory / path.relative_to(model.path)).symlink_to(path)


def _stage_native_models(models: list[Model], repository: Path, engine_name: str, cache_directory: Path) -> None:
    from pointserve_gateway.backends.triton.native_models import export_native_models

    cache_directory.mkdir(exist_ok=True)
    for model in models:
        list(export_native_models(model, repository, [engine_name], cache_directory.absolute()))


def _link_wheel_backend(python: BackendPython, backends: Path) -> str:
    """Link the wheel's Python backend into `backends`, with the stub for `python`. Returns the server's path."""
    root = python.wheel_package / "tritonserver"
    stub = root / "python_backend_stubs" / python.version / STUB
    if not stub.exists():
        raise Unavailable(
            f"tritonserver is not on PATH, and there is no Triton stub for Python {python.version} in "
            f"{python.wheel_package}. Triton needs its own Python 3.12 environment, {TRITON_ENVIRONMENT}; "
            f"on Linux, run in a clone: make install-triton TRITON_ENVIRONMENT={TRITON_ENVIRONMENT}"
        )
    (backends / "python").mkdir(parents=True)
    for path in (stub, *(root / "backends/python").glob("*.*")):
        (backends / "python" / path.name).symlink_to(path)
    return str(root / "bin/tritonserver")


def probe_triton(host: str, port: int) -> None:
    """Raise unless every model of a running server responds to a small request, or is busy with others."""
    from pointserve_gateway.backends.triton.replica import Replica

    async def probe_replica() -> str | None:
        replica = Replica(join_address({"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host), port))
        async with replica.client:
            return await replica.probe_models()

    if problem := asyncio.run(probe_replica()):
        raise Unavailable(problem)
