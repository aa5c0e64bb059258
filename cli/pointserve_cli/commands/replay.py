"""`pointserve replay`."""

import json
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import islice
from pathlib import Path
from threading import Event
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from pointserve.errors import InvalidInput
from pointserve_cli import options

if TYPE_CHECKING:
    from pointserve import Frame

MAX_PRELOADED_SCANS = 200  # kept in memory, so that disk reads do not limit the rate; a longer replay loops over them


def replay_sequence(
    drive: Annotated[Path, Argument(help="A bag, or a directory of scans to play in numeric name order.")],
    server: options.Server = "localhost:50051",
    vehicles: Annotated[int, Option(min=1, max=1000, help="The number of streams, each on its own connection.")] = 1,
    rate: Annotated[float, Option(min=0.1, help="Scans per second, for each vehicle.")] = 10,
    seconds: Annotated[float | None, Option(min=0.1, help="The duration. Default: one pass over the scans.")] = None,
    latest_only: Annotated[
        bool, Option("--latest-only/--every-frame", help="Drop stale scans, as a vehicle would.")
    ] = True,
    compact: Annotated[bool, Option("--compact", help="Use the compact encoding, for slow links.")] = False,
    temporal: Annotated[
        bool, Option("--temporal", help="Give each stream a session, with the recording's times and poses.")
    ] = False,
    ignore_poses: options.IgnorePoses = False,
    instances: Annotated[bool, Option("--instances", help="Also request objects, or with --temporal tracks.")] = False,
    map_name: Annotated[
        str | None, Option("--map", metavar="NAME", help="Locate the scans in this map, instead of labelling them.")
    ] = None,
    model: options.Model = None,
    topic: options.Topic = None,
    api_key: options.ApiKey = None,
    tls: options.Tls = False,
    tls_ca: options.TlsCa = None,
    as_json: options.Json = False,
) -> None:
    """Stream recorded scans to a server at sensor rate, and measure the latency."""
    import numpy as np

    from pointserve import Client

    scans, scan_count = _preload_frames(drive, topic, temporal, not ignore_poses)
    if not scans:
        raise InvalidInput(f"no point clouds in {drive}")
    frame_count, start_time = max(1, round(seconds * rate)) if seconds else scan_count, time.monotonic() + 0.2
    stop_event, timestamps = Event(), [scan.timestamp or 0.0 for scan in scans]
    loop_duration_s = max(timestamps) - min(timestamps) + 1 / rate
    stream_options = options.drop_unset(model=model, temporal=temporal, instances=instances, map=map_name)
    stream_options["task"] = "locate" if map_name else "segment"

    def iter_frames(vehicle_index: int) -> Iterator["Frame"]:
        """Yield scans with their scheduled time as the frame id, so that a late send counts as latency."""
        for frame_index in range(frame_count):
            scheduled_time = start_time + (frame_index + vehicle_index / vehicles) / rate
            if stop_event.wait(scheduled_time - time.monotonic()):
                return
            loop_count, scan_index = divmod(frame_index, len(scans))
            timestamp = timestamps[scan_index] + loop_count * loop_duration_s if temporal else None
            yield replace(scans[scan_index], timestamp=timestamp, id=scheduled_time)

    def run_stream(vehicle_index: int) -> list[tuple[str, float]]:
        """Return each frame's status code and latency in seconds."""
        with Client(options.validate_grpc_address(str(server)), api_key, tls=tls_ca or tls, compact=compact) as client:
            results = client.stream(iter_frames(vehicle_index), latest_only=latest_only, **stream_options)
            return [
                (result.error.code if result.error else "ok", time.monotonic() - result.frame_id) for result in results
            ]

    with ThreadPoolExecutor(vehicles) as executor:
        try:
            outcomes = [outcome for stream in executor.map(run_stream, range(vehicles)) for outcome in stream]
        finally:
            stop_event.set()  # otherwise Ctrl-C, or one stream's failure, would wait for the other streams to end
    code_counts = Counter(code for code, _ in outcomes)
    counts = {
        "frames": len(outcomes),
        "answered": code_counts.pop("ok", 0),
        "dropped": code_counts.pop("dropped", 0),
        "failed": code_counts.total(),
    }
    latencies_ms = [1000 * latency_s for code, latency_s in outcomes if code == "ok"]
    percentiles = {f"p{q}": round(float(np.percentile(latencies_ms, q)), 1) for q in (50, 90, 99, 100) if latencies_ms}
    if as_json:
        print(json.dumps({"vehicles": vehicles, **counts, "errors": code_counts, "latency_ms": percentiles}))
    else:
        print(f"{vehicles} × {rate:g} Hz:", ", ".join(f"{count} {name}" for name, count in counts.items()))
        print("latency, ms:", ", ".join(f"{name} {value}" for name, value in percentiles.items()))
    if code_counts:
        raise InvalidInput("frames failed with: " + ", ".join(code_counts))


def _preload_frames(path: Path, topic: str | None, temporal: bool, read_poses: bool) -> tuple[list["Frame"], int]:
    """Return the first `MAX_PRELOADED_SCANS` frames, and the total frame count."""
    from pointserve import Frame
    from pointserve.formats import list_cloud_files, read_file
    from pointserve.formats.ordering import sort_naturally
    from pointserve.formats.readers import bags
    from pointserve.formats.sequences import list_scan_files
    from pointserve_cli.recordings import open_group

    if not (is_bag := bool(bags.list_bag_files(path))) and not temporal:  # any clouds will do, in any directories
        files = sort_naturally(list_cloud_files(path)) if path.is_dir() else [path]
        return [Frame(read_file(file, topic=topic).to_array()) for file in files[:MAX_PRELOADED_SCANS]], len(files)
    with open_group([path] if is_bag else list_scan_files(path), topic, None, temporal and read_poses) as recording:
        frames = islice(recording.frames, MAX_PRELOADED_SCANS)
        return [
            Frame(item.read_cloud().to_array(), item.timestamp, item.pose) for item in frames
        ], recording.frame_count
