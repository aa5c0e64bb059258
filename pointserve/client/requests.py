"""Serializes scans, images and options as request messages."""

import io
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from pointserve import errors
from pointserve.cloud import Array, Cloud
from pointserve.v1 import compact
from pointserve.v1 import pointserve_pb2 as pb
from pointserve.v1.wire import MessageParts, encode_field

Scan = Array | str | os.PathLike[str]
Images = Sequence[Array | bytes | str | os.PathLike[str]]


def format_options(options: Mapping[str, Any]) -> dict[str, str]:
    """Format `options` as query parameter values. A matrix becomes comma-separated numbers in row-major order."""
    explicit_options = {name: value for name, value in options.items() if value is not None and name != "rgb"}
    return {name: ",".join(map(str, np.ravel(value).tolist())) for name, value in explicit_options.items()}


def _read_file(path: str | os.PathLike[str]) -> bytes:
    try:
        return Path(path).read_bytes()
    except OSError as error:
        raise errors.InvalidInput(f"cannot read {os.fspath(path)}: {error.strerror}") from None


def encode_scan_request(scan: Scan, options: Mapping[str, Any], use_compact: bool) -> MessageParts:
    content, filename = _encode_scan(scan, options.get("rgb"), use_compact)
    other_fields = pb.Request(filename=filename, options=format_options(options))
    return [*encode_field(pb.Request.CLOUD_FIELD_NUMBER, content), other_fields.SerializeToString()]


def encode_submap_request(map: str, id: str, scan: Scan, options: Mapping[str, Any], use_compact: bool) -> MessageParts:
    content, filename = _encode_scan(scan, options.get("rgb"), use_compact)
    other_fields = pb.MapRequest(map=map, submap=str(id), filename=filename, options=format_options(options))
    return [*encode_field(pb.MapRequest.FILE_FIELD_NUMBER, content), other_fields.SerializeToString()]


def encode_clip_request(images: Any, options: Mapping[str, Any]) -> MessageParts:
    if not isinstance(images, Iterable) or isinstance(images, str | bytes):
        raise errors.InvalidInput("`images` must be a list of paths, encoded images or pixel arrays")
    parts = [part for image in images for part in encode_field(pb.Request.IMAGES_FIELD_NUMBER, [_encode_image(image)])]
    if not parts:
        raise errors.InvalidInput("too few frames: the clip has no images")
    return [*parts, pb.Request(options=format_options(options)).SerializeToString()]


def _encode_image(image: Any) -> bytes:
    """Return the content of an image file. A pixel array is encoded as PGM or PPM."""
    if isinstance(image, bytes | str | os.PathLike):
        return image if isinstance(image, bytes) else _read_file(image)
    if isinstance(image, np.ndarray) and image.dtype == np.uint8 and image.ndim > 1 and image.shape[2:] in ((), (3,)):
        return b"P%d %d %d 255\n" % (image.ndim + 3, *image.shape[1::-1]) + image.tobytes()
    raise errors.InvalidInput("an image must be a path, a file's bytes, or a uint8 array of shape (H, W) or (H, W, 3)")


def _encode_scan(scan: Scan, rgb: Array | None, use_compact: bool) -> tuple[MessageParts, str]:
    """Return the file content to upload, and a filename that reveals only the suffix."""
    if rgb is not None:
        scan = _attach_colours(scan, rgb)
    if isinstance(scan, str | os.PathLike):
        return [_read_file(scan)], "scan" + "".join(Path(scan).suffixes[-2:]).encode("ascii", "replace").decode()
    try:
        points = np.asarray(scan)
    except ValueError as error:
        raise errors.InvalidInput(f"the scan is not an array: {error}") from None
    if use_compact and not points.dtype.names:
        cloud = Cloud.from_array(points.reshape(-1, points.shape[2]) if points.ndim == 3 else points)
        return [compact.encode_cloud(cloud)], ""
    if points.dtype.hasobject:
        raise errors.InvalidInput(f"got a {type(scan).__name__} of objects; send an (N, 4) array of numbers, or a path")
    header, points = io.BytesIO(), np.ascontiguousarray(points)
    np.lib.format.write_array_header_1_0(header, np.lib.format.header_data_from_array_1_0(points))
    return [header.getvalue(), points.reshape(-1).view(np.uint8).data], ""


def _attach_colours(scan: Scan, rgb: Array) -> Array:
    """Merge `scan` and `rgb` into a structured array. `rgb` keeps its dtype, and the server infers its scale."""
    try:
        points, colours = np.asarray(scan), np.asarray(rgb)
    except ValueError as error:
        raise errors.InvalidInput(f"the points and rgb must be arrays: {error}") from None
    is_numeric = points.dtype.kind in "fiu" and colours.dtype.kind in "fiu"
    if not is_numeric or points.ndim < 2 or points.shape[-1] < 3 or colours.shape != (*points.shape[:-1], 3):
        raise errors.InvalidInput(
            f"got points of shape {points.shape} and rgb of shape {colours.shape}; both must be numeric (N, 3) arrays"
        )
    columns = dict(zip(("x", "y", "z", "intensity"), np.moveaxis(points, -1, 0), strict=False))
    columns |= dict(zip(("red", "green", "blue"), np.moveaxis(colours, -1, 0), strict=True))
    return np.rec.fromarrays(list(columns.values()), [(name, values.dtype) for name, values in columns.items()])
