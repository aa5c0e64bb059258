"""Time building a map from sequences, and exporting and importing maps of three sizes through each interface."""

import tempfile
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.common import measure_seconds, read_peak_mb
from pointserve_placerec.store import open_store
from pointserve_placerec.store.base import Store
from tests.support.redis_server import RedisServer
from tests.support.servers import Server, Triton, run_pointserve_cli

SUBMAP_COUNTS = 100, 1000, 10_000


def measure_maps(data_directory: Path) -> dict[str, Any]:
    metrics = {}
    for name in ("embedded, SQLite", "Triton, Redis"):
        with ExitStack() as exit_stack:
            directory, url, flags = Path(exit_stack.enter_context(tempfile.TemporaryDirectory())), None, []
            if "Triton" in name:
                url = exit_stack.enter_context(RedisServer(directory)).url
                flags = ["--redis", url, "--triton", exit_stack.enter_context(Triton("--tasks", "locate")).address]
            server = exit_stack.enter_context(Server("--tasks", "locate", "--data", directory, *flags))
            metrics[name] = _measure_server(
                server, open_store(url, directory), data_directory / "drives", directory / "map.psmap"
            )
    return metrics


def _measure_server(server: Server, store: Store, sequences_directory: Path, file: Path) -> dict[str, Any]:
    def run_map_command(*arguments: object) -> None:
        run_pointserve_cli("map", *arguments, "--server", server.address)

    def download_map() -> None:
        with server.http.stream("GET", "/v1/maps/copies/export") as response, file.open("wb") as out:
            out.writelines(response.raise_for_status().iter_raw())

    def upload_map() -> None:
        with file.open("rb") as content:
            server.http.put("/v1/maps/REST", content=content).raise_for_status()

    metrics: dict[str, Any] = {"CLI startup, s": measure_seconds(partial(run_map_command, "list"))}
    with server.create_client() as client:
        for name, sequence_directory in (("one", sequences_directory / "kitti08"), ("all", sequences_directory)):
            seconds = measure_seconds(partial(run_map_command, "build", name, sequence_directory))
            metrics[f"build {client.map(name)['submaps']} submaps, s"] = seconds
        exports = {"REST": download_map, "Client": partial(client.export_map, "copies", file)}
        exports["CLI"] = partial(run_map_command, "export", "copies", file)
        imports = {"REST": upload_map, "Client": partial(client.import_map, "Client", file)}
        imports["CLI"] = partial(run_map_command, "import", "CLI", file)
        for size in SUBMAP_COUNTS:
            _replicate_map(store, "all", "copies", size)
            metrics[f"{size:,} submaps"] = {
                "export, s": str({name: measure_seconds(function) for name, function in exports.items()}),
                "import, s": str({name: measure_seconds(function) for name, function in imports.items()}),
                "the file's MB; the gateway's peak": (file.stat().st_size >> 20, read_peak_mb(server)),
            }
            for name in ("copies", *imports):
                client.delete_map(name)
    return metrics


def _replicate_map(store: Store, source: str, name: str, size: int) -> None:
    """Create the map `name` with `size` submaps, by repeating those of `source`."""
    key = store.get_metadata(source).key
    submaps = store.read_submaps(
        key, [change.id for change in store.read_changes(key, 0, size)], list(store.count_descriptors(key))
    )
    staging_key = store.create_staging_map(store.get_compressor(key))
    for start in range(0, size, 100):
        store.write_submaps(
            staging_key, [submaps[i % len(submaps)]._replace(id=str(i)) for i in range(start, start + 100)]
        )
    store.publish_map(staging_key, name)
