"""Writer for binary little-endian PLY."""

from collections.abc import Iterable, Mapping

import numpy as np

from pointserve.cloud import Array
from pointserve.formats.columns import ColumnLimits
from pointserve.formats.metadata import escape_comment
from pointserve.formats.readers.ply import (
    GRID_KEYS,
    TYPE_NAMES,
)
from pointserve.formats.structured_arrays import (
    pack_records,
)

LIMITS = ColumnLimits(has_arrays=False, has_int64=False)


def encode_ply(
    columns: Mapping[str, Array],
    comments: Iterable[str] = (),
    faces: Array | None = None,
    grid_shape: tuple[int, int] | None = None,
    elements: tuple[list[str], list[Array]] | None = None,
) -> bytes:
    """Encode vertex `columns` as PLY. `elements`, from `SourceData.load_ply_elements`, replaces `faces`."""
    other_lines, bodies = elements or ([], [])
    if faces is not None and elements is None:
        other_lines = [f"element face {len(faces)}", "property list uchar int vertex_indices"]
        bodies = [pack_records({"count": np.full(len(faces), 3, np.uint8), "corners": faces.astype(np.int32)})]
    header = ["ply", "format binary_little_endian 1.0"]
    header += [f"comment {escape_comment(comment)}" for comment in comments]
    header += [f"obj_info {key} {size}" for key, size in zip(GRID_KEYS, grid_shape or (), strict=False)]
    header += [line for line in other_lines if line.startswith("obj_info")]
    header += [f"element vertex {len(columns['x'])}"]
    header += [f"property {TYPE_NAMES[values.dtype.str[1:]]} {name}" for name, values in columns.items()]
    header += [line for line in other_lines if not line.startswith("obj_info")]
    text = "\n".join([*header, "end_header\n"]).encode()
    return b"".join([text, pack_records(columns).data, *(rows.data for rows in bodies)])
