"""numba intrinsics for a float32 vector that is two SIMD registers wide.

LLVM's auto-vectoriser does not keep a tile of accumulators in registers, so the kernels use explicit vectors.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import intrinsic, models, register_model

_, _, CPU_FEATURES = cpu_target.target_context.codegen().magic_tuple()
LANES = 32 if "+avx512f" in CPU_FEATURES else 16

_FLOAT_VECTOR, _DOUBLE_VECTOR = ir.VectorType(ir.FloatType(), LANES), ir.VectorType(ir.DoubleType(), LANES)
_INT16_VECTOR, _INT32_VECTOR = ir.VectorType(ir.IntType(16), LANES), ir.VectorType(ir.IntType(32), LANES)
_ROUNDING_OFFSET = 1.5 * 2**23  # adding it to a float32 leaves the nearest integer in the low bits


class _VectorType(types.Type):  # type: ignore[misc]
    pass


register_model(_VectorType)(lambda manager, numba_type: models.PrimitiveModel(manager, numba_type, _FLOAT_VECTOR))
_vector_type = _VectorType(f"float32x{LANES}")


def _emit_address(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    data = context.make_array(signature.args[0])(context, builder, args[0]).data
    return builder.gep(data, [args[1]])


def emit_call(builder: Any, name: str, return_type: Any, *args: Any, fastmath: tuple[str, ...] = ()) -> Any:
    """Emit a call to the LLVM intrinsic `name`."""
    function_type = ir.FunctionType(return_type, [argument.type for argument in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, function_type, name), args, fastmath=fastmath)


def emit_broadcast(builder: Any, value: Any, lane_count: int = LANES) -> Any:
    first = builder.insert_element(ir.VectorType(value.type, lane_count)(ir.Undefined), value, ir.IntType(32)(0))
    return builder.shuffle_vector(first, first, ir.VectorType(ir.IntType(32), lane_count)(None))


def _define_load_vector(_: Any, array: Any, offset: Any) -> Any:
    def emit_ir(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(
            builder.bitcast(_emit_address(context, builder, signature, args), _FLOAT_VECTOR.as_pointer()), align=4
        )

    return _vector_type(array, types.intp), emit_ir


def _define_load_int16_vector(_: Any, array: Any, offset: Any) -> Any:
    def emit_ir(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address = builder.bitcast(_emit_address(context, builder, signature, args), _INT16_VECTOR.as_pointer())
        return builder.sitofp(builder.load(address, align=2), _FLOAT_VECTOR)

    return _vector_type(array, types.intp), emit_ir


def _define_broadcast_element(_: Any, array: Any, offset: Any) -> Any:
    def emit_ir(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return emit_broadcast(builder, builder.load(_emit_address(context, builder, signature, args)))

    return _vector_type(array, types.intp), emit_ir


def _define_store_vector(_: Any, array: Any, offset: Any, value: Any) -> Any:
    def emit_ir(context: Any, builder: Any, signature: Any, args: Any) -> None:
        address = builder.bitcast(_emit_address(context, builder, signature, args), _FLOAT_VECTOR.as_pointer())
        builder.store(args[2], address, align=4)

    return types.none(array, types.intp, _vector_type), emit_ir


def _define_accumulate_float64(_: Any, sums: Any, offset: Any, value: Any, reset: Any) -> Any:
    def emit_ir(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address = builder.bitcast(_emit_address(context, builder, signature, args), _DOUBLE_VECTOR.as_pointer())
        previous = builder.select(args[3], _DOUBLE_VECTOR(None), builder.load(address, align=8))
        total = builder.fadd(previous, builder.fpext(args[2], _DOUBLE_VECTOR))
        builder.store(total, address, align=8)
        return builder.fptrunc(total, _FLOAT_VECTOR)

    return _vector_type(sums, types.intp, _vector_type, types.boolean), emit_ir


def _define_broadcast_scalar(_: Any, value: Any) -> Any:
    return _vector_type(types.float32), lambda _context, builder, _signature, args: emit_broadcast(builder, args[0])


def _define_multiply_add(_: Any, a: Any, b: Any, c: Any) -> Any:
    def emit_ir(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        return emit_call(builder, f"llvm.fmuladd.v{LANES}f32", _FLOAT_VECTOR, *args)

    return _vector_type(_vector_type, _vector_type, _vector_type), emit_ir


def _define_leaky_relu(_: Any, value: Any, negative_slope: Any) -> Any:
    def emit_ir(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        # Avoids a select: LLVM turns an in-place select into a masked store, which is slow on AMD processors.
        scaled = builder.fmul(args[0], emit_broadcast(builder, args[1]))
        return emit_call(builder, f"llvm.maxnum.v{LANES}f32", _FLOAT_VECTOR, args[0], scaled, fastmath=("nnan", "nsz"))

    return _vector_type(_vector_type, types.float32), emit_ir


def _define_minimum(_: Any, a: Any, b: Any) -> Any:
    def emit_ir(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        # Compares as integers to avoid a select; see `_define_leaky_relu`.
        bits = (builder.bitcast(vector, _INT32_VECTOR) for vector in args)
        return builder.bitcast(emit_call(builder, f"llvm.umin.v{LANES}i32", _INT32_VECTOR, *bits), _FLOAT_VECTOR)

    return _vector_type(_vector_type, _vector_type), emit_ir


def _define_max_magnitude(_: Any, magnitudes: Any, values: Any) -> Any:
    def emit_ir(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        # Compares as integers, so that a NaN is the maximum.
        first, second = (builder.bitcast(vector, _INT32_VECTOR) for vector in args)
        second = builder.and_(second, _INT32_VECTOR([0x7FFFFFFF] * LANES))
        maximum = emit_call(builder, f"llvm.umax.v{LANES}i32", _INT32_VECTOR, first, second)
        return builder.bitcast(maximum, _FLOAT_VECTOR)

    return _vector_type(_vector_type, _vector_type), emit_ir


def _define_reduce_maximum(_: Any, values: Any) -> Any:
    def emit_ir(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        bits = builder.bitcast(args[0], _INT32_VECTOR)
        maximum = emit_call(builder, f"llvm.vector.reduce.umax.v{LANES}i32", ir.IntType(32), bits)
        return builder.bitcast(maximum, ir.FloatType())

    return types.float32(_vector_type), emit_ir


def _define_store_rounded_int16(_: Any, array: Any, offset: Any, a: Any, b: Any) -> Any:
    def emit_ir(context: Any, builder: Any, signature: Any, args: Any) -> None:
        rounding_offset = _FLOAT_VECTOR([_ROUNDING_OFFSET] * LANES)
        shifted = emit_call(builder, f"llvm.fmuladd.v{LANES}f32", _FLOAT_VECTOR, args[2], args[3], rounding_offset)
        address = builder.bitcast(_emit_address(context, builder, signature, args), _INT16_VECTOR.as_pointer())
        builder.store(builder.trunc(builder.bitcast(shifted, _INT32_VECTOR), _INT16_VECTOR), address, align=2)

    return types.none(array, types.intp, _vector_type, _vector_type), emit_ir


def _define_less_equal(_: Any, values: Any, bound: Any) -> Any:
    def emit_ir(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        flags = builder.fcmp_ordered("<=", args[0], emit_broadcast(builder, args[1]))
        return builder.zext(builder.bitcast(flags, ir.IntType(LANES)), ir.IntType(64))

    return types.int64(_vector_type, types.float32), emit_ir


# An offset is in elements from the start of a contiguous array, and is not bounds-checked.
load_vector: Callable[[Any, int], Any] = intrinsic(_define_load_vector)
load_int16_vector: Callable[[Any, int], Any] = intrinsic(_define_load_int16_vector)  # converts to float32
broadcast_element: Callable[[Any, int], Any] = intrinsic(_define_broadcast_element)
store_vector: Callable[[Any, int, Any], None] = intrinsic(_define_store_vector)
# Adds a vector to the float64 `sums` at `offset`, zeroing them first if `reset`. Returns the new sums as float32.
accumulate_float64: Callable[[Any, int, Any, bool], Any] = intrinsic(_define_accumulate_float64)
broadcast_scalar: Callable[[Any], Any] = intrinsic(_define_broadcast_scalar)
multiply_add: Callable[[Any, Any, Any], Any] = intrinsic(_define_multiply_add)
apply_leaky_relu: Callable[[Any, float], Any] = intrinsic(_define_leaky_relu)
compute_minimum: Callable[[Any, Any], Any] = intrinsic(_define_minimum)  # both inputs must be non-negative
compute_max_magnitude: Callable[[Any, Any], Any] = intrinsic(_define_max_magnitude)  # max(a, abs(b)), for a >= 0
reduce_maximum: Callable[[Any], np.float32] = intrinsic(_define_reduce_maximum)  # the input must be non-negative
# Stores the product of two vectors, rounded to the nearest integer, in an int16 array.
store_rounded_int16: Callable[[Any, int, Any, Any], None] = intrinsic(_define_store_rounded_int16)
compare_less_equal: Callable[[Any, Any], int] = intrinsic(_define_less_equal)  # returns a bit mask of lanes
