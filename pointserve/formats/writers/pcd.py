"""Writer for binary PCD."""

import math
from collections.abc import Iterable, Mapping

import numpy as np

from pointserve.cloud import Array
from pointserve.formats.columns import ColumnLimits
from pointserve.formats.metadata import (
    IDENTITY_VIEWPOINT,
    escape_comment,
)
from pointserve.formats.structured_arrays import (
    pack_records,
)

LIMITS = ColumnLimits(has_arrays=True, has_int64=True)


def pack_rgb(rgb: Array) -> Array:
    """Pack (N, 3) uint8 `rgb` into the float32 field that PCL, Open3D and CloudCompare read as colour."""
    red, green, blue = rgb.astype(np.uint32).T
    return np.asarray(red << 16 | green << 8 | blue).view(np.float32)


def encode_pcd(
    columns: Mapping[str, Array],
    comments: Iterable[str] = (),
    grid_shape: tuple[int, int] | None = None,
    viewpoint: tuple[float, ...] | None = None,
) -> bytes:
    """Encode `columns`, each shaped (N,) or (N, count), as binary PCD."""
    rows = pack_records(columns)
    height, width = grid_shape or (1, len(rows))
    header = [
        "# .PCD v0.7 - Point Cloud Data file format",
        "VERSION 0.7",
        *(f"# {escape_comment(comment)}" for comment in comments),
        f"FIELDS {' '.join(columns)}",
        f"SIZE {' '.join(str(values.itemsize) for values in columns.values())}",
        f"TYPE {' '.join(values.dtype.kind.upper() for values in columns.values())}",
        f"COUNT {' '.join(str(math.prod(values.shape[1:])) for values in columns.values())}",
        f"WIDTH {width}\nHEIGHT {height}",
        f"VIEWPOINT {' '.join(str(value).removesuffix('.0') for value in viewpoint or IDENTITY_VIEWPOINT)}",
        f"POINTS {len(rows)}\nDATA binary\n",
    ]
    return b"".join(["\n".join(header).encode(), rows.data])


def narrow_coordinates(axes: dict[str, Array]) -> dict[str, Array]:
    """Return `axes` as float32, which PCL's point types require, unless that moves a point measurably.

    The tolerance is 1e-6 of the extent, and at most 1e-5. Map coordinates exceed it, and stay float64.
    """
    with np.errstate(over="ignore", invalid="ignore"):
        narrow = {name: values.astype(np.float32, copy=False) for name, values in axes.items()}
        for name, values in axes.items():
            if values.itemsize > 4 and len(finite := values[np.isfinite(values)]):
                tolerance = min(1e-6 * max(np.ptp(finite), 1e-3), 1e-5)
                if (np.abs(narrow[name] - values) > tolerance).any():
                    return axes
    return narrow
