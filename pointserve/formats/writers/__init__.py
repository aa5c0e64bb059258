"""The table of output formats, and the function that encodes a result in each."""

import io
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import orjson

from pointserve.cloud import Cloud
from pointserve.errors import InvalidInput, quote_truncated
from pointserve.formats.colours import CHANNELS
from pointserve.formats.columns import (
    PACKED_COLOUR_NAMES,
    ColumnLimits,
    Columns,
    compute_checksums,
    convert_dtype,
    encode_columns,
    has_colour_columns,
    load_input_columns,
    pop_coordinates,
)
from pointserve.formats.metadata import Metadata, format_comments, get_cloud_metadata
from pointserve.formats.readers.headers import MAX_HEADER_BYTES
from pointserve.formats.writers import pcd, ply
from pointserve.formats.writers.colour_map import compute_point_colours
from pointserve.formats.writers.label import encode_labels
from pointserve.models.card import Card
from pointserve.result import Result
from pointserve.task import Task

MAX_INSTANCE_COMMENT_BYTES = MAX_HEADER_BYTES // 2  # so that the output can be read back

CloudLoader = Callable[[], Cloud]  # called only by formats that store the points


def to_response_fields(result: Result) -> dict[str, Any]:
    """Return the fields of the JSON response, except the per-point arrays."""
    return {"model": result.model, **result.details, "warnings": result.warnings, "timings_ms": result.timings_ms}


def _encode_json(result: Result, *_: object) -> bytes:
    return orjson.dumps(to_response_fields(result) | result.arrays, option=orjson.OPT_SERIALIZE_NUMPY)


def _encode_npy(result: Result, *_: object) -> bytes:
    """Encode the labels; with any other per-point array, a structured array of them all."""
    arrays, file = result.arrays, io.BytesIO()
    fields = [(name, values.dtype) for name, values in arrays.items()]
    np.save(file, arrays["labels"] if len(arrays) == 1 else np.rec.fromarrays(list(arrays.values()), fields))
    return file.getvalue()


def _build_columns(
    result: Result, cloud: Cloud, colour: Columns, format_name: str, limits: ColumnLimits
) -> tuple[Columns, Metadata]:
    """Return the output columns (coordinates, `colour`, input columns, predictions) and their metadata."""
    columns = load_input_columns(cloud)
    axes, input_axes = dict(zip("xyz", cloud.xyz.T, strict=True)), pop_coordinates(columns)
    # A withheld LAS point has coordinates in the file, and NaN in `cloud.xyz`.
    if cloud.source.format in (format_name, "LAS"):
        axes |= {axis: values for axis, values in input_axes.items() if values.dtype.str[1:] not in ("i8", "u8")}
    if format_name == "PCD" != cloud.source.format:
        axes = pcd.narrow_coordinates(axes)
    if cloud.rgb is not None and not has_colour_columns(columns):
        columns |= dict(zip(CHANNELS[0], cloud.rgb.T, strict=True))
    predictions = {"label": result.labels.astype(np.int32)}
    predictions |= {name: convert_dtype(values) for name, values in result.arrays.items() if name != "labels"}
    columns, storage = encode_columns(columns, [*axes, *CHANNELS[0], *PACKED_COLOUR_NAMES, *predictions], limits)
    metadata = {"checksums": compute_checksums(colour | predictions), "columns": storage}
    return axes | colour | columns | predictions, metadata


def _build_comments(result: Result, cloud: Cloud, metadata: Metadata) -> list[str]:
    class_names = [f"class {i} {name.encode('unicode_escape').decode()}" for i, name in enumerate(result.classes)]
    instances = format_comments({"instances": result.details.get("instances")})
    instances = instances if sum(map(len, instances)) <= MAX_INSTANCE_COMMENT_BYTES else []
    return [*cloud.source.comments, *class_names, *format_comments(metadata), *instances]


def _encode_ply(result: Result, card: Card, load_cloud: CloudLoader) -> bytes:
    cloud, colour = load_cloud(), dict(zip(CHANNELS[0], compute_point_colours(result, card).T, strict=True))
    columns, metadata = _build_columns(result, cloud, colour, "PLY", ply.LIMITS)
    comments = _build_comments(result, cloud, get_cloud_metadata(cloud, omit=("grid_shape",)) | metadata)
    elements = cloud.source.load_ply_elements() if cloud.source.load_ply_elements else None
    return ply.encode_ply(columns, comments, cloud.faces, cloud.grid_shape, elements)


def _encode_pcd(result: Result, card: Card, load_cloud: CloudLoader) -> bytes:
    cloud, colour = load_cloud(), {"rgb": pcd.pack_rgb(compute_point_colours(result, card))}
    columns, metadata = _build_columns(result, cloud, colour, "PCD", pcd.LIMITS)
    comments = _build_comments(result, cloud, get_cloud_metadata(cloud, omit=("grid_shape", "viewpoint")) | metadata)
    return pcd.encode_pcd(columns, comments, cloud.grid_shape, cloud.viewpoint)


def _encode_las(result: Result, card: Card, load_cloud: CloudLoader, compress: bool = False) -> bytes:
    from pointserve.formats.writers import las

    return las.encode_las(result, load_cloud(), compress, card)


def _encode_png(result: Result, card: Card, load_cloud: CloudLoader) -> bytes:
    from pointserve.formats.writers import png

    return png.render_png(result, card, load_cloud())


class OutputFormat(NamedTuple):
    write: Callable[[Result, Card, CloudLoader], bytes]
    media_type: str = "application/octet-stream"
    needs_labels: bool = True
    lazy_imports: tuple[str, ...] = ()  # slow modules that `write` imports on first use

    @property
    def is_cheap(self) -> bool:
        """Whether writing costs only a copy or two of the points."""
        return not self.lazy_imports


OUTPUT_FORMATS = {
    "json": OutputFormat(_encode_json, "application/json", needs_labels=False),
    "npy": OutputFormat(_encode_npy),
    "label": OutputFormat(encode_labels),
    "ply": OutputFormat(_encode_ply),
    "pcd": OutputFormat(_encode_pcd),
    "las": OutputFormat(_encode_las, "application/vnd.las", lazy_imports=("pointserve.formats.writers.las",)),
    "laz": OutputFormat(
        partial(_encode_las, compress=True), "application/vnd.laszip", lazy_imports=("pointserve.formats.writers.las",)
    ),
    "png": OutputFormat(_encode_png, "image/png", needs_labels=False, lazy_imports=("pointserve.formats.writers.png",)),
}


def list_output_formats(task: Task) -> list[str]:
    has_labels = "labels" in task.response_schema.model_fields
    return [name for name, output in OUTPUT_FORMATS.items() if has_labels or not output.needs_labels]


def check_output_format(name: str, available: list[str], task: str) -> None:
    if name not in available:
        problem = f"{task} has no label for each point to write as {name}" if name in OUTPUT_FORMATS else ""
        raise InvalidInput(
            f"{problem or f'there is no output {quote_truncated(name)}'}; the outputs are: {', '.join(available)}"
        )
