"""Reader for NumPy's .npy: an (N, 3 or more) array, an organised (H, W, C) array, or a structured array."""

import io
import math
from dataclasses import replace

from numpy.lib import format as npy_format

from pointserve.cloud import Cloud, get_grid_shape
from pointserve.errors import InvalidInput
from pointserve.formats.readers.headers import MAX_HEADER_BYTES
from pointserve.formats.readers.source import Source
from pointserve.formats.structured_arrays import build_cloud_from_array, build_cloud_from_records, view_records

MAX_COLUMN_COUNT = 64


def read_npy(source: Source) -> Cloud:
    head = io.BytesIO(source.data[:MAX_HEADER_BYTES])
    try:
        is_version_1 = npy_format.read_magic(head) == (1, 0)
        shape, is_fortran_order, dtype = (
            npy_format.read_array_header_1_0 if is_version_1 else npy_format.read_array_header_2_0
        )(head)
    except Exception:  # the header is a Python literal, and its parser fails in many ways
        raise InvalidInput("the .npy header is truncated or damaged") from None
    if dtype.hasobject or not dtype.itemsize or dtype.subdtype or min(shape, default=-1) < 0:
        raise InvalidInput("the .npy file does not hold an array of numbers; pickled objects are never loaded")
    if not dtype.names and (len(shape) < 2 or not 3 <= shape[-1] <= MAX_COLUMN_COUNT):
        raise InvalidInput(f"the array has shape {shape}; send one row for each point, shaped (N, 3) or (N, 4)")
    if 0 in shape:
        raise InvalidInput(f"the cloud is empty: the array has shape {shape}")
    source.check_limits(math.prod(shape if dtype.names else shape[:-1]))
    values = view_records(source.data[head.tell() :], dtype, math.prod(shape), ".npy")
    values = values.reshape(shape, order="F" if is_fortran_order else "C")
    if dtype.names:
        return build_cloud_from_records(values, ".npy")
    return replace(build_cloud_from_array(values.reshape(-1, shape[-1])), grid_shape=get_grid_shape(shape[:-1]))
