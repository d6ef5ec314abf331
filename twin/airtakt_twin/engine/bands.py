"""SIMD vectors with one value per sub-band.

In plain Python a `Bands` is a NumPy array, and each function here is the reference implementation. In a
kernel it is an LLVM vector with the same arithmetic operators. Numba does not auto-vectorize loops this
short.
"""

import math
import operator
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
from llvmlite import ir  # type: ignore[import-untyped]
from numba.core import cgutils, types
from numba.core.types.misc import VarArg
from numba.extending import lower_builtin, models, register_model, type_callable

from airtakt.core.arrays import Floats
from airtakt_twin.radio.channel import SUB_BANDS

Bands: TypeAlias = Floats


def load_bands(table: Floats, row: int) -> Bands:
    """Return one row of a contiguous float32 table with `SUB_BANDS` columns."""
    return np.array(table[row])


def store_bands(table: Floats, row: int, values: Bands) -> None:
    """Write one row of a table for `load_bands`."""
    table[row] = values


def prefetch_bands(table: Floats, row: int) -> None:
    """Start loading one row into the CPU cache. It has no effect in plain Python."""


def fill_bands(value: float) -> Bands:
    """Broadcast `value` to all sub-bands."""
    return np.full(SUB_BANDS, value, np.float32)


def compute_minimum(first: Bands, second: Bands | float) -> Bands:
    """Return the element-wise minimum."""
    return np.minimum(first, second)


def compute_maximum(first: Bands, second: Bands | float) -> Bands:
    """Return the element-wise maximum."""
    return np.maximum(first, second)


def sum_bands(values: Bands) -> float:
    """Return the sum over all sub-bands."""
    return float(values.sum())


def count_up_to(values: Bands, limit: float) -> int:
    """Return the number of elements less than or equal to `limit`."""
    return int(np.count_nonzero(values <= np.float32(limit)))


def compute_exp(values: Bands) -> Bands:
    """Return the element-wise exponential. Valid for `values` in [-80, 80]."""
    return np.exp(values)


_FLOATS = ir.VectorType(ir.FloatType(), SUB_BANDS)
_INTS = ir.VectorType(ir.IntType(32), SUB_BANDS)
_FUSED = ("contract",)  # Permits fused multiply-add.
_BandsType: Any = type("BandsType", (types.Type,), {})
_BANDS = _BandsType("Bands")
register_model(_BandsType)(lambda manager, kind: models.PrimitiveModel(manager, kind, _FLOATS))


def _compile_as(function: Callable[..., Any], emit: Callable[..., Any], result: Any = _BANDS) -> None:
    """Register `emit` as the kernel implementation of `function`. Scalar operands are broadcast."""
    unary = emit.__code__.co_argcount == 2

    def infer_binary_type(first: Any, second: Any) -> Any:
        return result if _BANDS in (first, second) else None

    def lower_call(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        operands = zip(values, signature.args, strict=True)
        return emit(builder, *(_as_vector(context, builder, *operand) for operand in operands))

    type_callable(function)(lambda _: (lambda values: result) if unary else infer_binary_type)
    pairs = [(_BANDS, _BANDS), (_BANDS, types.Number), (types.Number, _BANDS)]
    for arguments in [(types.Any,)] if unary else pairs:
        lower_builtin(function, *arguments)(lower_call)


def _as_vector(context: Any, builder: Any, value: Any, kind: Any) -> Any:
    if kind == _BANDS:
        return value
    single = context.cast(builder, value, kind, types.float32)
    first = builder.insert_element(_FLOATS(None), single, cgutils.int32_t(0))
    return builder.shuffle_vector(first, first, _INTS(None))


def _emit_total(builder: Any, values: Any) -> Any:
    for half in (8, 4, 2, 1):
        swapped = _INTS([lane ^ half for lane in range(SUB_BANDS)])
        values = builder.fadd(values, builder.shuffle_vector(values, values, swapped))
    return builder.fpext(builder.extract_element(values, cgutils.int32_t(0)), ir.DoubleType())


def _emit_count(builder: Any, values: Any, limit: Any) -> Any:
    mask = builder.bitcast(builder.fcmp_ordered("<=", values, limit), ir.IntType(SUB_BANDS))
    return builder.ctpop(builder.zext(mask, ir.IntType(64)))


def _emit_exp(builder: Any, values: Any) -> Any:
    """Emit exp as 2^k, written into the exponent bits, times a Taylor series of the remainder."""
    powers = builder.fmul(values, _FLOATS(1 / math.log(2)))
    exponent = builder.fptosi(builder.fadd(powers, _FLOATS(127.5)), _INTS)
    remainder = builder.fsub(powers, builder.sitofp(builder.sub(exponent, _INTS(127)), _FLOATS))
    series, *terms = (_FLOATS(math.log(2) ** order / math.factorial(order)) for order in range(5, -1, -1))
    for term in terms:
        series = builder.fadd(builder.fmul(series, remainder, flags=_FUSED), term, flags=_FUSED)
    return builder.fmul(series, builder.bitcast(builder.shl(exponent, _INTS(23)), _FLOATS))


def _emit_store(builder: Any, pointer: Any, values: Any) -> None:
    builder.store(values, pointer, align=4)


def _emit_prefetch(builder: Any, pointer: Any) -> None:
    int32 = cgutils.int32_t
    kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, int32, int32, int32])
    prefetch = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
    # The operands select a read, into all cache levels, of data.
    builder.call(prefetch, [builder.bitcast(pointer, cgutils.voidptr_t), int32(0), int32(3), int32(1)])


def _compile_row_access(function: Callable[..., Any], emit: Callable[..., Any], result: Any) -> None:
    """Register `emit` as the kernel implementation of `function`. It gets a pointer to the table's row."""

    def infer_type(table: Any, row: Any, values: Any = None) -> Any:
        return result if table == types.float32[:, ::1] else None

    def lower_call(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        table = context.make_array(signature.args[0])(context, builder, values[0])
        row = context.cast(builder, values[1], signature.args[1], types.intp)
        pointer = builder.gep(builder.bitcast(table.data, _FLOATS.as_pointer()), [row])
        return emit(builder, pointer, *values[2:]) or context.get_dummy_value()

    type_callable(function)(lambda _: infer_type)
    lower_builtin(function, types.Array, types.Integer, VarArg(types.Any))(lower_call)


_compile_row_access(load_bands, lambda builder, pointer: builder.load(pointer, align=4), _BANDS)
_compile_row_access(store_bands, _emit_store, types.none)
_compile_row_access(prefetch_bands, _emit_prefetch, types.none)
_compile_as(fill_bands, lambda builder, value: value)
_compile_as(operator.add, lambda builder, a, b: builder.fadd(a, b, flags=_FUSED))
_compile_as(operator.sub, lambda builder, a, b: builder.fsub(a, b))
_compile_as(operator.mul, lambda builder, a, b: builder.fmul(a, b, flags=_FUSED))
_compile_as(operator.truediv, lambda builder, a, b: builder.fdiv(a, b))
_compile_as(compute_minimum, lambda builder, a, b: builder.select(builder.fcmp_ordered("<", a, b), a, b))
_compile_as(compute_maximum, lambda builder, a, b: builder.select(builder.fcmp_ordered(">", a, b), a, b))
_compile_as(sum_bands, _emit_total, types.float64)
_compile_as(count_up_to, _emit_count, types.int64)
_compile_as(compute_exp, _emit_exp)
