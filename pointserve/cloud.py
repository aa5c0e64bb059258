"""The point cloud container, and the input size limits."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pointserve.errors import InvalidInput, TooLarge

Array = NDArray[Any]

MAX_BYTES = 512 * 2**20
MAX_POINTS = 16_000_000
MAX_IMAGES = 200
CONTEXT_FIELD = "is_context"  # nonzero for a point in a tile's margin, which a model may leave unlabelled
# Velodyne, Ouster, Livox, Hesai and RoboSense, and Autoware. Offsets precede absolute times, whose clock may differ.
POINT_TIME_FIELDS = ("time", "t", "offset_time", "timestamp", "time_stamp")
_SIZE_REMEDY = (
    "downsample or split it or, for a survey, save it as LAS or LAZ and run `pointserve segment INPUT -o OUTPUT.laz`, "
    "which takes any size, with or without --server"
)


def check_point_count(point_count: int, limit: int = MAX_POINTS) -> None:
    if point_count > limit:
        raise TooLarge(f"the cloud has {point_count:,} points and the limit is {limit:,}; {_SIZE_REMEDY}")


def check_byte_count(byte_count: int, limit: int = MAX_BYTES) -> None:
    if byte_count > limit:
        raise TooLarge(f"the cloud has {byte_count:,} bytes or more, and the limit is {limit:,}; {_SIZE_REMEDY}")


def check_image_count(image_count: int) -> None:
    if image_count > MAX_IMAGES:
        raise TooLarge(f"too many frames: got {image_count:,} and the limit is {MAX_IMAGES}; send the last 20 or so")


@dataclass(frozen=True)
class SourceData:
    """What an input holds that only the writers need. Loading is deferred, since most requests write no cloud."""

    format: str = ""
    # Every column under the input's own name and dtype, shaped (N,) or (N, count). If None, `Cloud.fields` is written.
    load_columns: Callable[[], dict[str, Array]] | None = None
    comments: tuple[str, ...] = ()  # of a PLY or PCD header
    metadata: dict[str, Any] = field(default_factory=dict)  # if the input is one of our outputs: see formats.metadata
    load_ply_elements: Callable[[], tuple[list[str], list[Array]]] | None = None  # header lines, and binary rows
    waveform_record: Array | None = None  # the bytes after a LAS 1.3 file's points


def get_grid_shape(shape: tuple[int, ...]) -> tuple[int, int] | None:
    """Return `shape` if it is that of an organised cloud: two dimensions, with several rows."""
    return (shape[0], shape[1]) if len(shape) == 2 and shape[0] > 1 and shape[1] > 0 else None


def split_columns(rows: Array, names: Sequence[str] = ()) -> dict[str, Array]:
    """View the numeric fields of a structured array, or the columns of a 2D one. `names` names the first of those."""
    if rows.dtype.names:
        columns = {name: rows[name] for name in rows.dtype.names if name.split(" ")[0] != "_"}  # PCL's padding
        return {name: values for name, values in columns.items() if values.dtype.kind in "fiub" and values.size}
    return {names[i] if i < len(names) else f"column{i + 1}": values for i, values in enumerate(rows.T)}


@dataclass(frozen=True)
class Cloud:
    """Points in their input order, units and coordinate frame, including non-finite rows."""

    xyz: Array  # (N, 3) float32 or float64; may be a read-only view of the upload
    intensity: Array | None = None  # (N,) float32, on the sensor's own scale
    fields: dict[str, Array] = field(default_factory=dict)  # every other column, by its lower-case name
    warnings: tuple[str, ...] = ()  # the reader's assumptions
    rgb: Array | None = None  # (N, 3) uint8, rescaled from the file's own range
    faces: Array | None = None  # (F, 3) int32 rows of xyz, if it is a mesh
    units: str | None = None  # m, cm, mm, ft or degrees, if the file declares them
    up: str | None = None  # the up axis, if the file declares it
    height_units: str | None = None  # of z, only if the CRS declares that they differ from `units`
    crs: str | None = None  # WKT, if the file declares one that pyproj parses
    grid_shape: tuple[int, int] | None = None  # (height, width), if the points are organised in several rows
    viewpoint: tuple[float, ...] | None = None  # the sensor's pose as x, y, z, qw, qx, qy, qz; None for the identity
    images: tuple[bytes, ...] = ()  # a camera clip's encoded images, oldest first; such a cloud has no points
    original: Any = field(default=None, repr=False)  # a LAS file's header and records, which its writer keeps
    source: SourceData = field(default_factory=SourceData, repr=False)
    _rows: Array | None = field(default=None, repr=False)  # the array that xyz and intensity are columns of

    def __len__(self) -> int:
        return len(self.xyz)

    @classmethod
    def from_array(cls, rows: Array, warnings: tuple[str, ...] = ()) -> "Cloud":
        """View rows of x, y, z and, if there is a fourth column, intensity."""
        if rows.ndim != 2 or rows.shape[1] < 3 or rows.dtype.kind not in "fiu":
            raise InvalidInput(
                f"got a {rows.dtype} array of shape {rows.shape}; send numbers shaped (N, 3) or (N, 4): "
                "x, y, z and intensity"
            )
        intensity = as_intensity(rows[:, 3]) if rows.shape[1] > 3 else None
        is_packed = rows.dtype == np.float32 and rows.shape[1] <= 4 and rows.flags.c_contiguous
        source = SourceData("array", partial(split_columns, rows, ("x", "y", "z", "intensity")))
        return cls(
            as_coordinates(rows[:, :3]), intensity, {}, warnings, source=source, _rows=rows if is_packed else None
        )

    @classmethod
    def from_images(cls, images: Sequence[bytes | memoryview]) -> "Cloud":
        return cls(np.zeros((0, 3), np.float32), images=tuple(map(bytes, images)))

    def to_array(self) -> Array:
        """Return the contiguous (N, 3) or (N, 4) array that `from_array` takes."""
        if self._rows is not None:
            return self._rows
        if self.intensity is None and self.xyz.flags.c_contiguous:
            return self.xyz
        # By columns, since NumPy copies short rows several times slower.
        return np.column_stack([*self.xyz.T, *([] if self.intensity is None else [self.intensity])])


def select_rows(values: Array, mask: Array) -> Array:
    """Return the rows of `values` in `mask`, without a copy if that is all of them."""
    return values if mask.all() else values.compress(mask, axis=0)


def scatter_to_input_order(values: Array, valid: Array) -> Array:
    """Scatter `values` to the true entries of `valid`. The others get -1, or 0 unless `values` is signed integer."""
    scattered = np.full(len(valid), -1 if values.dtype.kind == "i" else 0, values.dtype)
    scattered[valid] = values
    return scattered


def as_coordinates(values: Array) -> Array:
    """Convert to native float32 if that is lossless for the dtype, and otherwise to float64."""
    return values.astype(np.float32 if np.can_cast(values.dtype, np.float32) else np.float64, copy=False)


def as_intensity(values: Array) -> Array:
    with np.errstate(over="ignore", invalid="ignore"):
        return values.astype(np.float32, copy=False)
