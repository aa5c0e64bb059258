"""Output metadata that the format has no field for: a JSON object, stored in header comments or in a LAS record."""

import json
import re
from contextlib import suppress
from dataclasses import replace
from typing import Any

from pointserve.cloud import Cloud, get_grid_shape
from pointserve.formats.colours import find_rgb
from pointserve.formats.columns import load_input_columns
from pointserve.formats.structured_arrays import normalize_field_name
from pointserve.geometry.crs import parse_crs

Metadata = dict[str, Any]

CLOUD_KEYS = ("crs", "units", "height_units", "up", "viewpoint", "grid_shape")
IDENTITY_VIEWPOINT = (0.0, 0.0, 0.0, 1.0, 0.0, 0.0, 0.0)
MAX_COMMENT_LENGTH = 200  # RPly, which Open3D and CloudCompare use, rejects a line of 1,024 bytes
_METADATA_COMMENT = re.compile(rf"pointserve ({'|'.join(CLOUD_KEYS)}|checksums|columns|instances) (.*)")
_CLASS_COMMENT = re.compile(r"class \d+ ")


def get_cloud_metadata(cloud: Cloud, omit: tuple[str, ...] = ()) -> Metadata:
    """Return the `CLOUD_KEYS` that `cloud` sets, except those in `omit`, which the format stores itself."""
    return {key: value for key in CLOUD_KEYS if key not in omit and (value := getattr(cloud, key)) is not None}


def format_comments(metadata: Metadata) -> list[str]:
    """Return comments of the form `pointserve KEY JSON`. A long value continues in more comments with the same key."""
    texts = {key: json.dumps(value, separators=(",", ":")) for key, value in metadata.items() if value}
    return [
        f"pointserve {key} {text[start : start + MAX_COMMENT_LENGTH]}"
        for key, text in texts.items()
        for start in range(0, len(text), MAX_COMMENT_LENGTH)
    ]


def escape_comment(comment: str) -> str:
    """Escape the characters that could end the line."""
    return "".join(char if char.isprintable() or char == "\t" else ascii(char)[1:-1] for char in comment)


def apply_comments(cloud: Cloud, comments: list[str]) -> Cloud:
    """Return `cloud` with the metadata in a PLY or PCD header's `comments`. Other comments are kept for outputs."""
    texts, other_comments, metadata = dict[str, str](), [], {}
    for comment in comments:
        if match := _METADATA_COMMENT.fullmatch(comment):
            texts[match[1]] = texts.get(match[1], "") + match[2]
        else:
            other_comments.append(comment)
    for key, text in texts.items():
        with suppress(ValueError, RecursionError):
            metadata[key] = json.loads(text)
    # Class names in a pointserve output describe the labels that the next output replaces.
    kept_comments = tuple(
        f"original_{comment}" if _CLASS_COMMENT.match(comment) else comment
        for comment in other_comments
        if not (metadata and _CLASS_COMMENT.match(comment))
    )
    cloud = apply_metadata(replace(cloud, source=replace(cloud.source, comments=kept_comments)), metadata)
    if "checksums" not in metadata:
        return cloud
    # A model must get the scanned colours, and not those that an earlier run gave each class.
    columns = load_input_columns(cloud)
    return replace(
        cloud, rgb=find_rgb({normalize_field_name(n): values for n, values in columns.items() if values.ndim == 1})
    )


def apply_metadata(cloud: Cloud, metadata: Metadata) -> Cloud:
    """Set the `CLOUD_KEYS` that `cloud` lacks. `metadata` comes from a file, so invalid values are ignored."""
    if not metadata:
        return cloud
    from pointserve.geometry.transforms import METRES_PER_UNIT, TO_Z_UP  # here, so that this module imports no numba

    values: Metadata = {
        "viewpoint": parse_viewpoint(metadata.get("viewpoint")),
        "grid_shape": parse_grid_shape(metadata.get("grid_shape"), len(cloud)),
    }
    if cloud.units in (None, metadata.get("units")):
        choices = {"units": (*METRES_PER_UNIT, "degrees"), "height_units": tuple(METRES_PER_UNIT), "up": tuple(TO_Z_UP)}
        values |= {key: metadata[key] for key, valid in choices.items() if metadata.get(key) in valid}
        if "units" in values and isinstance(crs := metadata.get("crs"), str) and parse_crs(crs):
            values["crs"] = crs
    values = {key: value for key, value in values.items() if getattr(cloud, key) is None}
    return replace(cloud, source=replace(cloud.source, metadata=metadata), **values)


def parse_viewpoint(values: Any) -> tuple[float, ...] | None:
    """Return x, y, z, qw, qx, qy, qz; or None if `values` is the identity, or is not seven finite numbers."""
    with suppress(TypeError, ValueError, OverflowError):
        viewpoint = tuple(map(float, values))
        if len(viewpoint) == 7 and all(abs(value) < 1e30 for value in viewpoint):
            viewpoint = viewpoint if any(viewpoint[3:]) else viewpoint[:3] + IDENTITY_VIEWPOINT[3:]
            return None if viewpoint == IDENTITY_VIEWPOINT else viewpoint
    return None


def parse_grid_shape(values: Any, point_count: int) -> tuple[int, int] | None:
    """Return (height, width); or None if `values` is not a grid of `point_count` points with several rows."""
    with suppress(TypeError, ValueError, OverflowError):
        height, width = map(int, values)
        if height * width == point_count:
            return get_grid_shape((height, width))
    return None
