"""The unary methods of both clients, as generators that do no I/O.

Each yields a `UnaryRequest`, is sent the response, and returns the method's result.
"""

import json
from collections.abc import Callable, Generator, Iterable
from typing import Any, TypeVar

import numpy as np

from pointserve.client.base import BaseClient, UnaryRequest
from pointserve.client.maps import Json, decode_json_reply, decode_submap, encode_map_request
from pointserve.client.requests import Images, Scan, encode_clip_request, encode_scan_request, encode_submap_request
from pointserve.cloud import Array
from pointserve.errors import InvalidInput
from pointserve.result import Result
from pointserve.v1 import pointserve_pb2 as pb
from pointserve.v1.wire import MessageParts, decode_analysis, decode_result

T = TypeVar("T")
Call = Generator[UnaryRequest, Any, T]
REINDEX_BATCH_SIZE = 32  # submaps per request


def segment(client: BaseClient, /, scan: Scan, *, timeout: float | None = None, **options: Any) -> Call[Result]:
    """Label each point of an (N, 4) or (N, 3) array, or of a file. `options` are as in REST, such as `model`."""
    return _call_inference_rpc("Segment", encode_scan_request(scan, options, client.compact), timeout)


def instances(client: BaseClient, /, scan: Scan, *, timeout: float | None = None, **options: Any) -> Call[Result]:
    """Find the objects in a room or a street scan. The result has `labels`, `instance_ids` and `instances`."""
    return _call_inference_rpc("Instances", encode_scan_request(scan, options, client.compact), timeout)


def classify(client: BaseClient, /, scan: Scan, *, timeout: float | None = None, **options: Any) -> Call[Result]:
    """Classify an object. The result's `top` lists the most probable classes."""
    return _call_inference_rpc("Classify", encode_scan_request(scan, options, client.compact), timeout)


def parts(client: BaseClient, /, scan: Scan, *, timeout: float | None = None, **options: Any) -> Call[Result]:
    """Label an object's parts, by `category` or by `prompt`."""
    return _call_inference_rpc("Parts", encode_scan_request(scan, options, client.compact), timeout)


def inspect(client: BaseClient, /, scan: Scan, *, timeout: float | None = None, **options: Any) -> Call[Result]:
    """Report a cloud's fields and bounds, and the settings that the tasks would estimate for it."""
    return _call_inference_rpc("Inspect", encode_scan_request(scan, options, client.compact), timeout)


def analyze(
    client: BaseClient, /, scan: Scan, tasks: Iterable[str] | str, *, timeout: float | None = None, **options: Any
) -> Call[dict[str, Result]]:
    """Run several tasks on one upload. The result of a task that failed has `error` set."""
    task_names = tasks if isinstance(tasks, str) else list(tasks)
    request = encode_scan_request(scan, {"tasks": task_names, **options}, client.compact)
    return decode_analysis((yield UnaryRequest("Analyze", b"".join(request), pb.Analysis, timeout)))


def models(_: BaseClient, /) -> Call[list[Json]]:
    """Return the card of each served model."""
    return list(json.loads((yield UnaryRequest("ListModels", b"", pb.ListModelsResponse)).models_json))


def locate(
    client: BaseClient,
    /,
    map: str,
    scan: Scan | None = None,
    *,
    images: Images | None = None,
    timeout: float | None = None,
    **options: Any,
) -> Call[Result]:
    """Localize `scan` in a map, or `images` with their `intrinsics` and `camera_height`.

    The result has `located` and `matches`.
    """
    if (scan is None) == (images is None):
        raise InvalidInput("pass exactly one of `scan` and `images`")
    options["map"] = map
    request = (
        encode_clip_request(images, options) if scan is None else encode_scan_request(scan, options, client.compact)
    )
    return _call_inference_rpc("Locate", request, timeout)


def put_submap(
    client: BaseClient, /, map: str, id: str, scan: Scan, pose: Any, *, timeout: float | None = None, **options: Any
) -> Call[Result]:
    """Add or replace a submap, creating the map if needed. `scan` is in the sensor frame; `pose` is 3×4 or 4×4."""
    request = encode_submap_request(map, id, scan, {"pose": pose, **options}, client.compact)
    return _call_inference_rpc("PutSubmap", request, timeout)


def submap(_: BaseClient, /, map: str, id: str, **options: Any) -> Call[Json]:
    """Return a submap's `pose` and decoded `points`, in the sensor frame or, with frame="map", in the map frame."""
    payload = encode_map_request(map, id, output="npy", **options)
    return decode_submap((yield UnaryRequest("GetSubmap", payload, pb.MapReply)))


def delete_submap(_: BaseClient, /, map: str, id: str) -> Call[None]:
    yield from _call_map_rpc("DeleteSubmap", map, id)


def submaps(_: BaseClient, /, map: str) -> Call[dict[str, Array]]:
    """Return each submap's position, keyed by its id."""
    positions, cursor = dict[str, Array](), 0
    while cursor is not None:
        page = yield from _call_map_rpc("ListSubmaps", map, after=cursor)
        positions |= {entry["id"]: np.array(entry["position"]) for entry in page["submaps"]}
        cursor = page["next"]
    return positions


def maps(_: BaseClient, /, **options: Any) -> Call[list[Json]]:
    """Return the summary of every map."""
    return list((yield from _call_map_rpc("ListMaps", **options))["maps"])


def map(_: BaseClient, /, name: str, **options: Any) -> Call[Json]:
    """Return a map's summary: `submaps` counts its submaps, and `indexed` those with a descriptor for the model."""
    return _call_map_rpc("GetMap", name, **options)


def delete_map(_: BaseClient, /, name: str) -> Call[None]:
    yield from _call_map_rpc("DeleteMap", name)


def reindex(
    _: BaseClient, /, name: str, progress: Callable[[Json], object] = lambda _: None, **options: Any
) -> Call[Json]:
    """Compute the model's missing descriptors, passing the map's summary to `progress` after each batch.

    If it is interrupted, the next call resumes.
    """
    while True:
        progress(summary := (yield from _call_map_rpc("Reindex", name, limit=REINDEX_BATCH_SIZE, **options)))
        if summary["indexed"] == summary["submaps"]:
            return summary


def _call_inference_rpc(method: str, request: MessageParts, timeout: float | None) -> Call[Result]:
    return decode_result((yield UnaryRequest(method, b"".join(request), pb.Answer, timeout)))


def _call_map_rpc(method: str, /, *names: str, **options: Any) -> Call[Json]:
    return decode_json_reply((yield UnaryRequest(method, encode_map_request(*names, **options), pb.MapReply)))
