"""numba kernels for the readers. Their signatures accept any file layout, so none compiles during a request."""

import numba
import numpy as np

from pointserve.cloud import Array
from pointserve.runtime.jit import jit_with_signatures, make_strided_array_type

_BYTES = numba.types.Array(numba.uint8, 1, "C", readonly=True)
_INT, _INTS, _DOUBLES, _WORDS = numba.int64, numba.int64[::1], numba.float64[::1], numba.uint16[:, ::1]
_FIELDS = [
    numba.types.Array(numba.from_dtype(np.dtype(code)), 1, "A", aligned=False)
    for code in ("i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "f4", "f8")
]


@jit_with_signatures(*((numba.float64[:], field, numba.float64, numba.float64) for field in _FIELDS))
def store_column(values: Array, field: Array, low: float, high: float) -> bool:
    """Copy `values` to `field`. Return False at the first value that it cannot hold.

    An integer field holds [`low`, `high`). For a float field, pass 0 for both.
    """
    for i in range(len(values)):
        value = values[i]
        if high and not (low <= value < high and value == np.floor(value)):
            return False
        field[i] = value
    return True


@jit_with_signatures((_BYTES, _INTS, _INTS, _INT, numba.boolean, _INTS))
def scan_list_rows(
    body: Array, count_sizes: Array, item_sizes: Array, property_index: int, big_endian: bool, starts: Array
) -> int:
    """Scan binary PLY rows that hold lists. Fill `starts` with each row's byte offset of property `property_index`.

    Return the end offset of the rows, which exceeds `len(body)` if they are truncated. A property whose `count_sizes`
    entry is 0 is a scalar.
    """
    offset = 0
    for row in range(len(starts)):
        for k in range(len(count_sizes)):
            if k == property_index:
                starts[row] = offset
            size, count = count_sizes[k], int(count_sizes[k] == 0)
            if offset + size > len(body):
                return len(body) + 1
            for byte in range(size):
                count = count << 8 | body[offset + (byte if big_endian else size - 1 - byte)]
            offset += size + count * item_sizes[k]
    return offset


@jit_with_signatures(
    (
        make_strided_array_type(numba.int32, 2),
        make_strided_array_type(numba.uint16, 2),
        _DOUBLES,
        _DOUBLES,
        numba.float64[:, ::1],
        _WORDS,
    )
)
def unpack_las(raw_xyz: Array, colours: Array, scales: Array, offsets: Array, xyz: Array, channels: Array) -> None:
    """Fill `xyz` and the colour `channels` in one pass over the records, where NumPy needs one pass per column.

    `channels` is empty if the point format has no colour.
    """
    for i in range(len(raw_xyz)):
        for axis in range(3):
            xyz[i, axis] = raw_xyz[i, axis] * scales[axis] + offsets[axis]
        if len(channels):
            for channel in range(3):
                channels[channel, i] = colours[i, channel]
