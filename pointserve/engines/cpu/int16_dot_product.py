"""The inner loops of the int16 convolution, as a numba intrinsic that emits LLVM IR for x86.

`vpmaddwd` does twice the multiplications of a float32 FMA. Where the processor has VNNI, `vpdpwssd` replaces it and
the addition that follows. Both give the same integers.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from pointserve.cloud import Array
from pointserve.engines.cpu.kernels import PAIR_PADDING
from pointserve.runtime.simd import CPU_FEATURES, LANES, emit_broadcast, emit_call

IS_SUPPORTED = ("+avx512bw" if LANES == 32 else "+avx2") in CPU_FEATURES
PAIRS_PER_GROUP = 6  # their 12 accumulators leave AVX2 four registers for the operands and the product
PREFETCH_DISTANCE = PAIR_PADDING - PAIRS_PER_GROUP  # in pairs

_REGISTER_LANES = LANES // 2
_INT32, _INT64 = ir.IntType(32), ir.IntType(64)
_INT32_REGISTER = ir.VectorType(_INT32, _REGISTER_LANES)
_INT16_REGISTER = ir.VectorType(ir.IntType(16), 2 * _REGISTER_LANES)
_FLOAT_REGISTER = ir.VectorType(ir.FloatType(), _REGISTER_LANES)


def _emit_element_address(builder: Any, pointer: Any, element_type: Any, index: int) -> Any:
    return builder.gep(builder.bitcast(pointer, element_type.as_pointer()), [_INT64(index)])


def _emit_dot_product(builder: Any, total: Any, inputs: Any, weights: Any) -> Any:
    """Add the products of two adjacent int16 lanes to each int32 lane of `total`."""
    name = "llvm.x86.avx512.pmaddw.d.512" if LANES == 32 else "llvm.x86.avx2.pmadd.wd"
    return builder.add(total, emit_call(builder, name, _INT32_REGISTER, inputs, weights))


def _emit_pair_load(builder: Any, pairs: Any, index: Any, column: int) -> Any:
    address = builder.gep(pairs, [builder.add(builder.mul(index, _INT64(2)), _INT64(column))])
    return builder.sext(builder.load(address), _INT64)


def _emit_prefetch(builder: Any, x: Any, stride: Any, pairs: Any, index: Any) -> None:
    address = builder.gep(x, [builder.mul(_emit_pair_load(builder, pairs, index, 0), stride)])
    emit_call(builder, "llvm.prefetch.p0", ir.VoidType(), address, _INT32(0), _INT32(3), _INT32(1))  # read, into L1


def _emit_panel_product(builder: Any, input_rows: list[Any], panel: Any, in_channels: Any) -> list[list[Any]]:
    """Return two int32 registers for each of `input_rows`: its product with one (in_channels / 2, LANES, 2) panel."""
    totals = [[cgutils.alloca_once_value(builder, _INT32_REGISTER(None)) for _ in range(2)] for _ in input_rows]
    with cgutils.for_range_slice(builder, _INT64(0), in_channels, _INT64(2)) as (channel, _):
        address = builder.gep(panel, [builder.mul(channel, _INT64(LANES))])
        weights = [builder.load(_emit_element_address(builder, address, _INT16_REGISTER, i), align=2) for i in range(2)]
        for input_row, row_totals in zip(input_rows, totals, strict=True):
            channel_pair = builder.load(
                builder.bitcast(builder.gep(input_row, [channel]), _INT32.as_pointer()), align=2
            )
            inputs = builder.bitcast(emit_broadcast(builder, channel_pair, _REGISTER_LANES), _INT16_REGISTER)
            for total, half_weights in zip(row_totals, weights, strict=True):
                builder.store(_emit_dot_product(builder, builder.load(total), inputs, half_weights), total)
    return [[builder.load(total) for total in row_totals] for row_totals in totals]


def _emit_accumulation(builder: Any, output_rows: list[Any], products: list[list[Any]], scales: list[Any]) -> None:
    """Add `products` times `scales` to `output_rows`. Every load precedes every store, so a row may repeat."""
    stores = []
    for output_row, row_products, scale_address in zip(output_rows, products, scales, strict=True):
        scale = emit_broadcast(builder, builder.load(scale_address), _REGISTER_LANES)
        for half, product in enumerate(row_products):
            address = _emit_element_address(builder, output_row, _FLOAT_REGISTER, half)
            operands = builder.sitofp(product, _FLOAT_REGISTER), scale, builder.load(address, align=4)
            total = emit_call(builder, f"llvm.fmuladd.v{_REGISTER_LANES}f32", _FLOAT_REGISTER, *operands)
            stores.append((total, address))
    for total, address in stores:
        builder.store(total, address, align=4)


def _define_accumulate_pairs(_: Any, sums: Any, first_row: Any, x: Any, scales: Any, panels: Any, pairs: Any) -> Any:
    def emit_ir(context: Any, builder: Any, signature: Any, args: Any) -> None:
        sums, x, scales, panels, pairs = (
            context.make_array(signature.args[i])(context, builder, args[i]) for i in (0, 2, 3, 4, 5)
        )
        width, stride = (builder.extract_value(array.shape, 1) for array in (sums, x))
        in_channels, pair_count = builder.extract_value(panels.shape, 1), builder.extract_value(pairs.shape, 0)
        last_pair = builder.sub(pair_count, _INT64(1))
        with cgutils.for_range_slice(builder, _INT64(0), pair_count, _INT64(PAIRS_PER_GROUP)) as (first_pair, _):
            input_rows, scale_addresses, output_rows = [], [], []
            for i in range(PAIRS_PER_GROUP):  # a last group that is not full repeats its last pair
                index = emit_call(builder, "llvm.smin.i64", _INT64, builder.add(first_pair, _INT64(i)), last_pair)
                _emit_prefetch(
                    builder, x.data, stride, pairs.data, builder.add(first_pair, _INT64(i + PREFETCH_DISTANCE))
                )
                source, target = (_emit_pair_load(builder, pairs.data, index, column) for column in range(2))
                input_rows.append(builder.gep(x.data, [builder.mul(source, stride)]))
                scale_addresses.append(builder.gep(scales.data, [source]))
                output_rows.append(builder.gep(sums.data, [builder.mul(builder.sub(target, args[1]), width)]))
            with cgutils.for_range_slice(builder, _INT64(0), width, _INT64(LANES)) as (column, _):
                panel = builder.gep(panels.data, [builder.mul(column, in_channels)])
                products = _emit_panel_product(builder, input_rows, panel, in_channels)
                _emit_accumulation(
                    builder, [builder.gep(row, [column]) for row in output_rows], products, scale_addresses
                )

    return types.none(sums, types.intp, x, scales, panels, pairs), emit_ir


# accumulate_pairs(sums, first_row, x, scales, panels, pairs) adds `scales[source] * (x[source] @ weight)` to
# `sums[target - first_row]` for each (source, target) in `pairs`. `panels` holds one kernel offset.
# `PAIR_PADDING` more pairs must be readable after the end of `pairs`; they are only prefetched.
accumulate_pairs: Callable[[Array, int, Array, Array, Array, Array], None] = intrinsic(_define_accumulate_pairs)
