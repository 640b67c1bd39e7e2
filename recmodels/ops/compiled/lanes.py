"""What the kernels are made of: a vector of 16 floats, since Numba's own vectorizer cannot keep a tile of a
matrix in registers. A vector is a row of a matrix here, and every width is a multiple of `LANES`.
"""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from llvmlite import ir
from llvmlite.binding import get_host_cpu_features
from numba import njit, types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model

from recmodels.ops.compiled import LANES

_VECTOR, _INDEX = ir.VectorType(ir.FloatType(), LANES), ir.IntType(32)
_FAST = ("contract", "reassoc")

# Rows of a matrix whose lanes are held in registers at once. Only AVX-512 has room for eight.
TILE = 8 if get_host_cpu_features().get("avx512f") else 4
AHEAD = 12  # entries between asking for a row and using it

Array = Any
# Without reference counts, which would cost more than these small steps do.
step = njit(error_model="numpy", _nrt=False, forceinline=True, fastmath=set(_FAST))


def kernel(function: Any) -> Any:
    compiled = njit(function, nogil=True, error_model="numpy", fastmath=set(_FAST))
    with suppress(RuntimeError):  # no folder is writable
        compiled.enable_caching()
    return compiled


class _Lanes(types.Type):
    pass


_LANES = _Lanes("lanes")
register_model(_Lanes)(lambda manager, kind: models.PrimitiveModel(manager, kind, _VECTOR))


def _address(context: Any, builder: Any, kind: Any, arguments: Sequence[Any]) -> Any:
    matrix = context.make_array(kind)(context, builder, arguments[0])
    return builder.bitcast(
        cgutils.get_item_pointer(context, builder, kind, matrix, arguments[1 : 1 + kind.ndim]),
        _VECTOR.as_pointer(),
    )


def _shuffled(builder: Any, vector: Any, places: list[int]) -> Any:
    return builder.shuffle_vector(vector, vector, ir.Constant(ir.VectorType(_INDEX, LANES), places))


@intrinsic
def load(typing: Any, matrix: Any, row: Any, column: Any) -> Any:
    """matrix[row, column : column + 16]"""
    return _LANES(matrix, types.intp, types.intp), lambda context, builder, _, arguments: builder.load(
        _address(context, builder, matrix, arguments), align=4
    )


@intrinsic
def store(typing: Any, matrix: Any, row: Any, column: Any, value: Any) -> Any:
    def emit(context: Any, builder: Any, _: Any, arguments: Sequence[Any]) -> None:
        builder.store(arguments[3], _address(context, builder, matrix, arguments), align=4)

    return types.void(matrix, types.intp, types.intp, _LANES), emit


@intrinsic
def spread(typing: Any, number: Any) -> Any:
    """The number in every lane."""
    return _LANES(types.float32), lambda _, builder, __, arguments: _shuffled(
        builder, builder.insert_element(_VECTOR(None), arguments[0], _INDEX(0)), [0] * LANES
    )


@intrinsic
def add_product(typing: Any, start: Any, left: Any, right: Any) -> Any:
    """start + left * right"""
    return _LANES(_LANES, _LANES, _LANES), lambda _, builder, __, arguments: builder.fadd(
        arguments[0], builder.fmul(*arguments[1:], flags=_FAST), flags=_FAST
    )


@intrinsic
def total(typing: Any, value: Any) -> Any:
    def emit(context: Any, builder: Any, _: Any, arguments: Sequence[Any]) -> Any:
        sums = arguments[0]
        for shift in 8, 4, 2, 1:
            sums = builder.fadd(
                sums, _shuffled(builder, sums, [(lane + shift) % LANES for lane in range(LANES)])
            )
        return builder.extract_element(sums, _INDEX(0))

    return types.float32(_LANES), emit


@intrinsic
def exceeds(typing: Any, left: Any, right: Any) -> Any:
    """Whether left > right in any lane."""

    def emit(context: Any, builder: Any, _: Any, arguments: Sequence[Any]) -> Any:
        flags = builder.bitcast(builder.fcmp_ordered(">", *arguments), ir.IntType(LANES))
        return builder.icmp_unsigned("!=", flags, flags.type(0))

    return types.boolean(_LANES, _LANES), emit


@intrinsic
def prefetch_line(typing: Any, vector: Any, position: Any) -> Any:
    """Start to fetch the cache line of vector[position]. A position out of bounds does no harm."""

    def emit(context: Any, builder: Any, _: Any, arguments: Sequence[Any]) -> None:
        address = builder.bitcast(_address(context, builder, vector, arguments), cgutils.voidptr_t)
        kind = ir.FunctionType(ir.VoidType(), [address.type, _INDEX, _INDEX, _INDEX])
        hint = builder.module.declare_intrinsic("llvm.prefetch", [address.type], kind)
        builder.call(hint, [address, _INDEX(0), _INDEX(3), _INDEX(1)])  # to read, into every cache of data

    return types.void(vector, types.intp), emit


@step
def prefetch(matrix: Array, picks: Array, entry: int, start: int, stop: int) -> None:
    """Start to fetch matrix[picks[entry], start:stop], which a later step will want."""
    if entry < len(picks):
        for lane in range(start, stop, LANES):
            prefetch_line(matrix[np.uintp(picks[entry])], lane)


@step
def dot(left: Array, i: int, right: Array, j: int, start: int, stop: int) -> Any:
    sums = spread(0)
    for lane in range(start, stop, LANES):
        sums = add_product(sums, load(left, i, lane), load(right, j, lane))
    return total(sums)


@step
def add(target: Array, i: int, factor: Any, source: Array, j: int, start: int, stop: int) -> None:
    for lane in range(start, stop, LANES):
        store(target, i, lane, add_product(load(target, i, lane), spread(factor), load(source, j, lane)))


@step
def tile_products(
    base: Any, left: Array, top: int, right: Array, lane: int, picks: Array, start: int, stop: int
) -> Any:
    """`TILE` rows from `top`, and the lanes from `lane`, of base + left^T right over picks[start:stop]."""
    a = b = c = d = e = f = g = h = base
    for entry in range(start, stop):
        row = np.uintp(picks[np.uintp(entry)])
        x, own = load(right, row, lane), left[row, np.uintp(top) :]
        a, b = add_product(a, spread(own[0]), x), add_product(b, spread(own[1]), x)
        c, d = add_product(c, spread(own[2]), x), add_product(d, spread(own[3]), x)
        if TILE == 8:
            e, f = add_product(e, spread(own[4]), x), add_product(f, spread(own[5]), x)
            g, h = add_product(g, spread(own[6]), x), add_product(h, spread(own[7]), x)
    return a, b, c, d, e, f, g, h


@step
def double_tile_products(source: Array, top: int, lane: int, picks: Array, start: int, stop: int) -> Any:
    """Eight rows from `top` of source^T source, of two vectors each, which share their loads."""
    a0 = b0 = c0 = d0 = e0 = f0 = g0 = h0 = a1 = b1 = c1 = d1 = e1 = f1 = g1 = h1 = spread(0)
    for entry in range(start, stop):
        row = np.uintp(picks[np.uintp(entry)])
        x, y, own = load(source, row, lane), load(source, row, lane + LANES), source[row, np.uintp(top) :]
        a0, a1 = add_product(a0, spread(own[0]), x), add_product(a1, spread(own[0]), y)
        b0, b1 = add_product(b0, spread(own[1]), x), add_product(b1, spread(own[1]), y)
        c0, c1 = add_product(c0, spread(own[2]), x), add_product(c1, spread(own[2]), y)
        d0, d1 = add_product(d0, spread(own[3]), x), add_product(d1, spread(own[3]), y)
        e0, e1 = add_product(e0, spread(own[4]), x), add_product(e1, spread(own[4]), y)
        f0, f1 = add_product(f0, spread(own[5]), x), add_product(f1, spread(own[5]), y)
        g0, g1 = add_product(g0, spread(own[6]), x), add_product(g1, spread(own[6]), y)
        h0, h1 = add_product(h0, spread(own[7]), x), add_product(h1, spread(own[7]), y)
    return (a0, b0, c0, d0, e0, f0, g0, h0), (a1, b1, c1, d1, e1, f1, g1, h1)
