"""Compares a sequence with the submaps that an earlier `map build` stored for it."""

import re
from collections.abc import Collection
from typing import TYPE_CHECKING

from pointserve.errors import InvalidInput, NotFound, quote_truncated
from pointserve_cli.map_access import MapClient

if TYPE_CHECKING:
    from pointserve.cloud import Array
    from pointserve_cli.map_drives import Drive

POSE_TOLERANCE = 1e-3  # for each element of a pose matrix
ROTATION_SAMPLE_COUNT = 4  # submaps of each sequence; listing a map returns positions only


async def fetch_positions(client: MapClient, map_name: str) -> dict[str, "Array"]:
    try:
        return dict(await client.submaps(map_name))
    except NotFound:
        return {}


def find_sequence_submap_ids(stored_ids: Collection[str], sequence: "Drive", prefix: str) -> set[str]:
    """Return the stored ids of the form PREFIX + SEQUENCE-SCAN, including those of deleted scans.

    Matching the start of an id is not enough: `north-2-000120` belongs to the sequence `north-2`, not to `north`.
    """
    id_prefix = f"{prefix}{sequence.name}-"
    scan_names = {id.removeprefix(id_prefix) for id in stored_ids if id.startswith(id_prefix)}
    patterns = {_mask_numbers(name) for name in sequence.compute_submap_poses()}
    matches = {name for name in scan_names if _mask_numbers(name) in patterns}
    if not matches:  # the scans were renamed since the earlier build
        matches = {name for name in scan_names if "-" not in name and re.search(r"\d", name)}
    return {id_prefix + name for name in matches}


def _mask_numbers(name: str) -> str:
    return re.sub(r"\d+", "0", name)


async def check_poses_unchanged(
    client: MapClient,
    map_name: str,
    positions: dict[str, "Array"],
    sequence: "Drive",
    prefix: str,
    model: str | None,
) -> None:
    """Check every scan's id, since the earlier build may have used another --spacing."""
    poses = {f"{prefix}{sequence.name}-{name}": pose for name, pose in sequence.compute_submap_poses().items()}
    ids = [id for id in poses if id in positions]
    advice = "pass --prefix if this is another drive, or --replace if its poses have changed"
    for id in ids:
        if abs(positions[id] - poses[id][:3, 3]).max() > POSE_TOLERANCE:
            raise InvalidInput(f"the map has a submap {quote_truncated(id)} at another position; {advice}")
    for id in ids[:: -(len(ids) // ROTATION_SAMPLE_COUNT + 1)]:
        if not await _has_pose(client, map_name, id, poses[id], model):
            raise InvalidInput(f"the map has a submap {quote_truncated(id)} with another rotation; {advice}")


async def delete_stale_submaps(
    client: MapClient,
    map_name: str,
    old_ids: set[str],
    poses: dict[str, "Array"],
    written_ids: set[str],
    model: str | None,
) -> int:
    """Delete the `old_ids` that were not rewritten. One whose rewrite failed is kept if its pose is unchanged."""
    deleted_count = 0
    for id in sorted(old_ids - written_ids):
        try:
            if id not in poses or not await _has_pose(client, map_name, id, poses[id], model):
                await client.delete_submap(map_name, id)
                deleted_count += 1
        except NotFound:  # deleted by another caller, or by a retry of this call
            continue
    return deleted_count


async def _has_pose(client: MapClient, map_name: str, id: str, pose: "Array", model: str | None) -> bool:
    return bool(abs((await client.submap(map_name, id, model=model))["pose"] - pose).max() <= POSE_TOLERANCE)
