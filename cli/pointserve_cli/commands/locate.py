"""`pointserve locate`."""

import json
import math
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import aclosing
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

from typer import Argument, Option

from pointserve.errors import InvalidInput, NotFound, TooLarge
from pointserve_cli import options
from pointserve_cli.console import escape_unprintable, print_stderr
from pointserve_cli.map_access import MAX_CONCURRENCY, MapClient, MapName, inject_client, print_new_warnings

if TYPE_CHECKING:
    from pointserve.result import Result


class Query(NamedTuple):
    file: Path
    cloud_index: int | None  # within a bag
    read_scan: Callable[[], Any]  # returns a path or an array

    def __str__(self) -> str:
        return str(self.file) if self.cloud_index is None else f"{self.file}, cloud {self.cloud_index}"


@inject_client
async def locate(
    client: MapClient,
    name: MapName,
    inputs: Annotated[
        list[Path],
        Argument(metavar="INPUT...", help="Clouds, bags, or one clip's images, oldest first; or their directory."),
    ],
    as_json: Annotated[bool, Option("--json", help="Print each result as a line of JSON.")] = False,
    top: Annotated[int | None, Option(help="The maximum number of matches. Default: 5.")] = None,
    near: Annotated[str | None, Option(metavar="X,Y", help="A position prior in the map's frame.")] = None,
    radius: Annotated[float | None, Option(help="Maximum distance from --near, in metres. Default: 100.")] = None,
    intrinsics: Annotated[
        str | None, Option(metavar="FX,FY,CX,CY", help="The clip's camera intrinsics, in pixels.")
    ] = None,
    camera_height: Annotated[float | None, Option(help="Metres above the ground; sets a clip's scale.")] = None,
    poses: Annotated[Path | None, Option(help="Instead of --camera-height: a file of 12 numbers per image.")] = None,
    source: Annotated[str | None, Option(help="lidar, or visual from a camera's SLAM.")] = None,
    columns: options.Columns = None,
    topic: options.Topic = None,
    units: options.Units = None,
    up: options.Up = None,
    descriptor: Annotated[str | None, Option(help="The retrieval descriptor: spectrum, learnt or both.")] = None,
    model: options.Model = None,
    temporal: Annotated[
        bool, Option("--temporal", help="Track the pose from each scan of a directory or a bag to the next.")
    ] = False,
    ignore_poses: options.IgnorePoses = False,
) -> None:
    """Find LiDAR scans or a camera clip in a map."""
    from pointserve.formats.ordering import IMAGE_SUFFIXES, sort_naturally
    from pointserve.formats.readers import bags
    from pointserve_placerec.mapping.parsers import read_text

    locate_options = options.drop_unset(
        model=model, top=top, near=near, radius=radius, source=source, descriptor=descriptor
    )
    locate_options |= options.drop_unset(units=units, up=up, columns=columns, topic=topic, intrinsics=intrinsics)
    locate_options |= options.drop_unset(camera_height=camera_height, poses=poses and read_text(poses))
    if inputs == sorted(inputs):  # a shell's glob sorts as text, which puts 10.jpg before 2.jpg
        inputs = sort_naturally(inputs)
    files, printed_warnings = (
        [file for path in inputs for file in _list_input_files(path, bool(intrinsics))],
        set[str](),
    )
    is_clip = all(file.suffix.lower() in IMAGE_SUFFIXES for file in files)
    if temporal and (is_clip or (len(files) == 1 and not bags.list_bag_files(files[0]))):
        raise InvalidInput("--temporal needs a sequence of LiDAR scans: a directory, several files or a bag")
    if is_clip:
        if not intrinsics:
            raise InvalidInput("images need --intrinsics FX,FY,CX,CY, in pixels, and --camera-height or --poses")
        _print_result(
            Query(files[-1], None, list),
            await client.locate(name, images=files, **locate_options),
            as_json,
            printed_warnings,
        )
        return
    query_count = failure_count = 0
    async for query, outcome in (
        _iter_tracked_results(client, files, not ignore_poses, {"map": name, "temporal": True, **locate_options})
        if temporal
        else _iter_results(_iter_queries(files, topic), partial(client.locate, name, **locate_options))
    ):
        query_count += 1
        if not isinstance(outcome, Exception):
            _print_result(query, outcome, as_json, printed_warnings)
        elif len(files) == 1 and query.cloud_index is None:
            raise outcome
        else:
            failure_count += 1
            print_stderr(f"error: {query}: {outcome}")
    if failure_count:
        raise InvalidInput(f"{failure_count} of {query_count} clouds failed")


def _list_input_files(path: Path, prefer_images: bool) -> list[Path]:
    from pointserve.formats import list_cloud_files
    from pointserve.formats.ordering import list_images, sort_naturally
    from pointserve.formats.readers import bags

    if not path.exists():
        raise NotFound(f"there is no file or directory at {path}")
    if not path.is_dir() or bags.list_bag_files(path):
        return [path]
    if files := (prefer_images and list_images(path)) or sort_naturally(list_cloud_files(path)) or list_images(path):
        return list(dict.fromkeys(file.parent if file in bags.list_bag_files(file.parent) else file for file in files))
    raise InvalidInput(f"there are no images or clouds in {path}")


def _iter_queries(files: list[Path], topic: str | None) -> Iterator[Query]:
    from pointserve.formats.readers import bags

    def raise_error(error: Exception) -> None:
        raise error

    for file in files:
        if not bags.list_bag_files(file):
            yield Query(file, None, partial(Path, file))
            continue
        try:
            with bags.open_bag(file, topic) as bag:
                for cloud_index, message in enumerate(bag.messages):
                    yield Query(file, cloud_index, partial(lambda message: message.decode_cloud().xyz, message))
        except (InvalidInput, TooLarge) as error:
            yield Query(file, None, partial(raise_error, error))


async def _iter_results(
    queries: Iterator[Query], locate_scan: Any
) -> AsyncIterator[tuple[Query, "Result | Exception"]]:
    """Yield each query's result or input error, in input order."""
    import asyncio

    async def run_query(query: Query) -> tuple[Query, "Result | Exception"]:
        try:
            return query, await locate_scan(query.read_scan())
        except (InvalidInput, TooLarge) as error:
            return query, error

    pending = deque[asyncio.Task[Any]]()
    try:
        for query in queries:
            pending.append(asyncio.create_task(run_query(query)))
            if len(pending) == MAX_CONCURRENCY:
                yield await pending.popleft()
        while pending:
            yield await pending.popleft()
    finally:
        for task in pending:
            task.cancel()
        await asyncio.gather(*pending, return_exceptions=True)


async def _iter_tracked_results(
    client: MapClient, files: list[Path], read_poses: bool, stream_options: dict[str, Any]
) -> AsyncIterator[tuple[Query, "Result | Exception"]]:
    """Run each recording among `files` as one stream, and yield each frame's result or input error."""
    from pointserve_cli import recordings

    async def iter_frame_results(frames: Iterator[Any]) -> AsyncIterator[recordings.FrameResult]:
        if hasattr(client, "create_stream"):
            stream = client.create_stream(**stream_options)
            for frame in frames:
                yield await recordings.run_local_frame(lambda _: stream, frame)
            return
        results = client.stream(map(recordings.to_client_frame, frames), task="locate", **stream_options)
        async with aclosing(results):
            async for result in results:
                yield recordings.to_frame_result(result)

    topic, columns = stream_options.get("topic"), stream_options.get("columns")
    for paths in recordings.group_recordings(files):
        with recordings.open_group(paths, topic, columns, read_poses) as recording:
            async for frame, result in iter_frame_results(recording.frames):
                if result.error and not isinstance(result.error, InvalidInput | TooLarge):
                    raise result.error
                yield (
                    Query(frame.path or paths[0], None if frame.path else int(frame.name), list),
                    result.error or result,
                )


def _print_result(query: Query, result: "Result", as_json: bool, printed_warnings: set[str]) -> None:
    print_new_warnings(result.warnings, printed_warnings)
    if as_json:
        source = {"input": str(query.file), **options.drop_unset(cloud=query.cloud_index), "model": result.model}
        details = {name: value for name, value in result.details.items() if name != "classes"}
        print(json.dumps({**source, **details, "warnings": result.warnings, "timings_ms": result.timings_ms}))
        return
    state = f" ({result.tracking_state})" if result.details.get("tracking_state") else ""
    status = f"located{state}" if result.located else f"not located{state}: {result.reason}"
    print(escape_unprintable(f"{query}: {status}"))
    for match in result.matches:
        position = ", ".join(f"{row[3]:.2f}" for row in match["pose"][:3])
        heading = _compute_heading_deg(match["pose"], result.settings["up"])
        print(f"  {match['submap']:<24} score {match['score']:.2f}  at {position}  heading {heading:.1f}")


def _compute_heading_deg(pose: list[list[float]], up: str) -> float:
    """Return the yaw, anticlockwise from above. Any map axis may point up: KITTI's is -y."""
    up_index = "xyz".index(up[-1])
    up_in_map = [-row[up_index] if up[0] == "-" else row[up_index] for row in pose[:3]]
    axis, forward = max(range(3), key=lambda i: abs(up_in_map[i])), [row[(up_index + 1) % 3] for row in pose[:3]]
    return math.degrees(
        math.atan2(math.copysign(1, up_in_map[axis]) * forward[(axis + 2) % 3], forward[(axis + 1) % 3])
    )
