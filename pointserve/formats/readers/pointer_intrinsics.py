"""numba intrinsics that read memory by address. They do not check bounds, so each caller must.

Passing an array between compiled functions updates its reference count, which would dominate the tokenizer's time.
"""

from collections.abc import Callable
from typing import Any, cast

import numba
from llvmlite import ir
from numba.extending import intrinsic

WINDOW_BYTES = 64  # bytes that `match_byte_range` reads


def _emit_load(builder: Any, address: Any, llvm_type: Any) -> Any:
    return builder.load(builder.inttoptr(address, llvm_type.as_pointer()), align=1)


def _make_loader(bits: int) -> Callable[[int], int]:
    def load_integer(_: Any, address: Any) -> Any:
        def generate_code(_: Any, builder: Any, __: Any, arguments: Any) -> Any:
            return builder.zext(_emit_load(builder, arguments[0], ir.IntType(bits)), ir.IntType(64))

        return numba.int64(numba.int64), generate_code

    return cast(Callable[[int], int], intrinsic(load_integer))


def _match_byte_range(_: Any, address: Any, low: Any, high: Any) -> Any:
    """Return a mask with one bit per byte of the window at `address`, set if `low` <= byte <= `high`."""

    def generate_code(_: Any, builder: Any, __: Any, arguments: Any) -> Any:
        llvm_type = ir.VectorType(ir.IntType(8), WINDOW_BYTES)
        first_lane = ir.Constant(ir.VectorType(ir.IntType(32), WINDOW_BYTES), None)

        def broadcast_byte(byte: Any) -> Any:
            vector = builder.insert_element(llvm_type(None), builder.trunc(byte, ir.IntType(8)), ir.IntType(32)(0))
            return builder.shuffle_vector(vector, vector, first_lane)

        address, low, high = arguments
        relative = builder.sub(_emit_load(builder, address, llvm_type), broadcast_byte(low))
        return builder.bitcast(
            builder.icmp_unsigned("<=", relative, broadcast_byte(builder.sub(high, low))), ir.IntType(64)
        )

    return numba.int64(numba.int64, numba.int64, numba.int64), generate_code


def _count_trailing_zeros(_: Any, bits: Any) -> Any:
    return numba.int64(numba.int64), lambda _, builder, __, arguments: builder.cttz(arguments[0], ir.IntType(1)(0))


load_byte, load_word = _make_loader(8), _make_loader(64)
match_byte_range: Callable[[int, int, int], int] = intrinsic(_match_byte_range)
count_trailing_zeros: Callable[[int], int] = intrinsic(_count_trailing_zeros)
