"""`pointserve map`."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option, Typer

from pointserve.errors import InvalidInput, TooLarge
from pointserve_cli import options
from pointserve_cli.console import print_stderr
from pointserve_cli.map_access import MAX_CONCURRENCY, MapClient, MapName, inject_client, print_new_warnings
from pointserve_cli.map_replacement import (
    check_poses_unchanged,
    delete_stale_submaps,
    fetch_positions,
    find_sequence_submap_ids,
)
from pointserve_cli.progress import show_progress_bar

if TYPE_CHECKING:
    from pointserve.cloud import Array
    from pointserve_cli.map_drives import Drive
    from pointserve_placerec.mapping.recordings import RecordedSubmapSpec
    from pointserve_placerec.mapping.sequences import SubmapSpec

app = Typer(help="Build and manage maps: on a --server, in --redis or in --data.", no_args_is_help=True)


@app.command("build")
@inject_client
async def build_map(
    client: MapClient,
    name: MapName,
    drive: Annotated[
        Path,
        Argument(metavar="DRIVE_OR_BAG", help="A directory of scans, a bag, or a directory of drives with poses."),
    ],
    spacing: Annotated[float, Option(min=1, max=40, help="Metres between submaps.")] = 10,
    prefix: Annotated[str, Option(help="A prefix for submap ids, for drives with the same directory name.")] = "",
    replace: Annotated[bool, Option("--replace", help="Replace this drive's earlier build.")] = False,
    trajectory: Annotated[
        Path | None, Option(metavar="FILE", help="Write each scan's pose to this file, in TUM format.")
    ] = None,
    topic: options.Topic = None,
    model: options.Model = None,
) -> None:
    """Merge a drive's scans into submaps, and add them to a map.

    With no poses.txt, the poses are estimated from the scans. Run it again to resume after an interruption.
    """
    from pointserve_cli.map_drives import open_drives

    positions = await fetch_positions(client, name)
    async with open_drives(drive, topic, trajectory, positions, prefix, replace) as sequences:
        specs = [spec._replace(id=prefix + spec.id) for item in sequences for spec in item.iter_submaps(spacing)]
        if not specs:
            raise InvalidInput(f"there are no scans in {drive}")
        await _put_submaps(client, name, positions, sequences, specs, prefix, replace, model)


async def _put_submaps(
    client: MapClient,
    name: str,
    positions: dict[str, "Array"],
    sequences: Sequence["Drive"],
    specs: Sequence["SubmapSpec | RecordedSubmapSpec"],
    prefix: str,
    replace: bool,
    model: str | None,
) -> None:
    import asyncio

    if not replace:
        for sequence in sequences:
            await check_poses_unchanged(client, name, positions, sequence, prefix, model)
    new_specs = [spec for spec in specs if replace or spec.id not in positions]
    pending_specs, byte_counts, printed_warnings = iter(new_specs), dict[str, int](), set[str]()

    async def put_pending_submaps() -> None:
        for spec in pending_specs:
            try:
                points = await asyncio.to_thread(spec.read_points)
                result = await client.put_submap(name, spec.id, points, spec.pose, model=model)
            except (InvalidInput, TooLarge) as error:
                print_stderr(f"error: {spec.id}: {error}")
            else:
                byte_counts[spec.id] = result.bytes
                print_new_warnings(result.warnings, printed_warnings)
            update_progress(advance=1)

    with show_progress_bar("submaps", len(new_specs)) as update_progress:
        try:
            await asyncio.gather(*(put_pending_submaps() for _ in range(MAX_CONCURRENCY)))
        finally:
            total_bytes, skipped_count = sum(byte_counts.values()), len(specs) - len(new_specs)
            print(f"added {len(byte_counts):,} submaps ({total_bytes:,} bytes); {skipped_count:,} were there already")
    if replace and byte_counts:  # last, so that a failed or interrupted build never leaves the sequence unmapped
        old_ids = {id for sequence in sequences for id in find_sequence_submap_ids(positions, sequence, prefix)}
        poses = {spec.id: spec.pose for spec in specs}
        deleted_count = await delete_stale_submaps(client, name, old_ids, poses, set(byte_counts), model)
        print(f"deleted {deleted_count:,} submaps of the earlier build")
    if len(byte_counts) < len(new_specs):
        raise InvalidInput(f"{len(new_specs) - len(byte_counts):,} of {len(specs):,} submaps failed")


@app.command("list")
@inject_client
async def list_maps(client: MapClient, as_json: options.Json = False, model: options.Model = None) -> None:
    """List the maps, with their submap counts."""
    summaries = await client.maps(model=model)
    if as_json:
        print(json.dumps(summaries))
        return
    for summary in summaries:
        missing_count = 0 if summary["indexed"] is None else summary["submaps"] - summary["indexed"]
        suffix = f", {missing_count:,} to reindex" if missing_count else ""
        print(f"{summary['name']:<30}{summary['submaps']:>10,} submaps{suffix}")
    if not summaries:
        print("there are no maps")


@app.command("export")
@inject_client
async def export_map(
    client: MapClient,
    name: MapName,
    file: Annotated[Path | None, Argument(metavar="FILE", help="The file to write, such as town.psmap.")] = None,
    output: Annotated[Path | None, Option("--output", "-o", help="The same as FILE.")] = None,
) -> None:
    """Write a map as one file."""
    if (path := file or output) is None or path.is_dir():
        raise InvalidInput("name the file to write, as in: pointserve map export town town.psmap")
    with show_progress_bar("exporting"):
        await client.export_map(name, path)
    print(f"wrote {path} ({path.stat().st_size:,} bytes)")


@app.command("import")
@inject_client
async def import_map(
    client: MapClient,
    name: MapName,
    file: Annotated[Path, Argument(metavar="FILE", help="A file that `map export` wrote.")],
    replace: Annotated[bool, Option("--replace", help="Replace an existing map with this name.")] = False,
    model: options.Model = None,
) -> None:
    """Import a map file atomically, and reindex it if necessary."""
    with show_progress_bar("importing"):
        summary = await client.import_map(name, file, replace=replace, model=model)
    print_new_warnings(summary["warnings"], set())
    print(f"imported {summary['submaps']:,} submaps", flush=True)
    if summary["indexed"] < summary["submaps"]:
        await _reindex_with_progress(client, name, model=model)


@app.command("delete")
@inject_client
async def delete_map(
    client: MapClient,
    name: MapName,
    submap: Annotated[str | None, Option(help="Delete only the submap with this id.")] = None,
) -> None:
    """Delete a map, or one submap."""
    await (client.delete_map(name) if submap is None else client.delete_submap(name, submap))
    print(f"deleted {name if submap is None else submap}")


@app.command("reindex")
@inject_client
async def reindex_map(
    client: MapClient,
    name: MapName,
    model: options.Model = None,
    prune: Annotated[bool, Option("--prune", help="Then delete the descriptors of every other model.")] = False,
) -> None:
    """Compute a map's descriptors for a new model, from its codes.

    Run it again to resume after an interruption.
    """
    await _reindex_with_progress(client, name, **options.drop_unset(model=model, prune=prune))


async def _reindex_with_progress(client: MapClient, name: str, **reindex_options: Any) -> None:
    with show_progress_bar("reindexing") as update_progress:
        summary = await client.reindex(
            name, lambda state: update_progress(completed=state["indexed"], total=state["submaps"]), **reindex_options
        )
    print(f"all {summary['submaps']:,} submaps are indexed")
