"""A SIMD vector of `LANES` (16) floats for Numba, and the small matrix operations that are built on it.

Numba's own vectorizer cannot keep a tile of a matrix in registers, so the vector's operations are written
as LLVM intrinsics. A vector is loaded from part of a matrix's row, so every width is a multiple of `LANES`.

A kernel is a compiled function that Python calls. Kernels cast indices to `np.uintp` in their inner loops,
which spares Numba's check for a negative index.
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

Array = Any

_LLVM_VECTOR = ir.VectorType(ir.FloatType(), LANES)
_INT32 = ir.IntType(32)
_FAST_MATH = ("contract", "reassoc")  # These allow fused multiply-adds and reordered sums.

# A tile has this many rows of a matrix, which are held in registers at once. Only AVX-512 has room for eight.
TILE = 8 if get_host_cpu_features().get("avx512f") else 4
# A loop over row indices prefetches the row that it will use this many iterations later. It is empirical.
PREFETCH_DISTANCE = 12

# This decorates a kernel's helpers. They keep no reference counts, which would cost more than their work.
inlined = njit(error_model="numpy", _nrt=False, forceinline=True, fastmath=set(_FAST_MATH))


def kernel(function: Any) -> Any:
    """Compile a function so that it releases the GIL, and cache it on disk if possible."""
    compiled = njit(function, nogil=True, error_model="numpy", fastmath=set(_FAST_MATH))
    with suppress(RuntimeError):  # No folder is writable.
        compiled.enable_caching()
    return compiled


class _VectorType(types.Type):
    """Numba's type for the vector."""


_VECTOR = _VectorType("lanes")
register_model(_VectorType)(
    lambda manager, numba_type: models.PrimitiveModel(manager, numba_type, _LLVM_VECTOR)
)


def _address(context: Any, builder: Any, array_type: Any, arguments: Sequence[Any]) -> Any:
    """Emit a vector's pointer to one element. `arguments` start with the array and the element's indices."""
    array = context.make_array(array_type)(context, builder, arguments[0])
    indices = arguments[1 : 1 + array_type.ndim]
    pointer = cgutils.get_item_pointer(context, builder, array_type, array, indices)
    return builder.bitcast(pointer, _LLVM_VECTOR.as_pointer())


def _shuffled(builder: Any, vector: Any, source_lanes: list[int]) -> Any:
    """Emit the vector whose lane i is `vector[source_lanes[i]]`."""
    return builder.shuffle_vector(vector, vector, ir.Constant(ir.VectorType(_INT32, LANES), source_lanes))


# An intrinsic receives the types of its arguments. It returns its signature and a function that emits its
# code. A kernel calls it without the first argument.


@intrinsic
def load(typing_context: Any, matrix: Any, row: Any, column: Any) -> Any:
    """Return `matrix[row, column : column + LANES]` as a vector."""

    def emit(context: Any, builder: Any, _: Any, arguments: Sequence[Any]) -> Any:
        return builder.load(_address(context, builder, matrix, arguments), align=4)

    return _VECTOR(matrix, types.intp, types.intp), emit


@intrinsic
def store(typing_context: Any, matrix: Any, row: Any, column: Any, vector: Any) -> Any:
    """Write a vector to `matrix[row, column : column + LANES]`."""

    def emit(context: Any, builder: Any, _: Any, arguments: Sequence[Any]) -> None:
        builder.store(arguments[3], _address(context, builder, matrix, arguments), align=4)

    return types.void(matrix, types.intp, types.intp, _VECTOR), emit


@intrinsic
def splat(typing_context: Any, number: Any) -> Any:
    """Return the vector that has `number` in every lane."""

    def emit(context: Any, builder: Any, _: Any, arguments: Sequence[Any]) -> Any:
        in_first_lane = builder.insert_element(_LLVM_VECTOR(None), arguments[0], _INT32(0))
        return _shuffled(builder, in_first_lane, [0] * LANES)

    return _VECTOR(types.float32), emit


@intrinsic
def add_product(typing_context: Any, addend: Any, left: Any, right: Any) -> Any:
    """Return `addend + left * right`, for three vectors."""

    def emit(context: Any, builder: Any, _: Any, arguments: Sequence[Any]) -> Any:
        product = builder.fmul(*arguments[1:], flags=_FAST_MATH)
        return builder.fadd(arguments[0], product, flags=_FAST_MATH)

    return _VECTOR(_VECTOR, _VECTOR, _VECTOR), emit


@intrinsic
def sum_lanes(typing_context: Any, vector: Any) -> Any:
    """Return the sum of a vector's lanes."""

    def emit(context: Any, builder: Any, _: Any, arguments: Sequence[Any]) -> Any:
        sums = arguments[0]
        for shift in 8, 4, 2, 1:  # Each step halves the number of partial sums, from 16 to 1.
            rotated = _shuffled(builder, sums, [(lane + shift) % LANES for lane in range(LANES)])
            sums = builder.fadd(sums, rotated)
        return builder.extract_element(sums, _INT32(0))

    return types.float32(_VECTOR), emit


@intrinsic
def any_greater(typing_context: Any, left: Any, right: Any) -> Any:
    """Return whether left > right in any lane of two vectors."""

    def emit(context: Any, builder: Any, _: Any, arguments: Sequence[Any]) -> Any:
        bits = builder.bitcast(builder.fcmp_ordered(">", *arguments), ir.IntType(LANES))
        return builder.icmp_unsigned("!=", bits, bits.type(0))

    return types.boolean(_VECTOR, _VECTOR), emit


@intrinsic
def prefetch_line(typing_context: Any, array: Any, position: Any) -> Any:
    """Start to fetch the cache line of `array[position]`. A position out of bounds does no harm."""

    def emit(context: Any, builder: Any, _: Any, arguments: Sequence[Any]) -> None:
        address = builder.bitcast(_address(context, builder, array, arguments), cgutils.voidptr_t)
        function_type = ir.FunctionType(ir.VoidType(), [address.type, _INT32, _INT32, _INT32])
        llvm_prefetch = builder.module.declare_intrinsic("llvm.prefetch", [address.type], function_type)
        # The three flags mean: for reading, into every level of the cache, and as data.
        builder.call(llvm_prefetch, [address, _INT32(0), _INT32(3), _INT32(1)])

    return types.void(array, types.intp), emit


@inlined
def prefetch(matrix: Array, indices: Array, entry: int, start: int, stop: int) -> None:
    """Start to fetch `matrix[indices[entry], start:stop]`, if there is such an entry."""
    if entry < len(indices):
        for column in range(start, stop, LANES):
            prefetch_line(matrix[np.uintp(indices[entry])], column)


@inlined
def dot(left: Array, i: int, right: Array, j: int, start: int, stop: int) -> Any:
    """Return the dot product of `left[i, start:stop]` and `right[j, start:stop]`."""
    sums = splat(0)
    for column in range(start, stop, LANES):
        sums = add_product(sums, load(left, i, column), load(right, j, column))
    return sum_lanes(sums)


@inlined
def add_scaled(target: Array, i: int, factor: Any, source: Array, j: int, start: int, stop: int) -> None:
    """Add `factor * source[j, start:stop]` to `target[i, start:stop]`."""
    for column in range(start, stop, LANES):
        store(target, i, column, add_product(load(target, i, column), splat(factor), load(source, j, column)))


@inlined
def tile_products(
    addend: Any, left: Array, top: int, right: Array, column: int, indices: Array, start: int, stop: int
) -> Any:
    """Return the (TILE, LANES) block at (top, column) of `left[rows].T @ right[rows]`, plus `addend`.

    `rows` is `indices[start:stop]`, and the vector `addend` is added to each row of the block. The result is
    always eight vectors, of which the first `TILE` count.
    """
    sum0 = sum1 = sum2 = sum3 = sum4 = sum5 = sum6 = sum7 = addend
    for entry in range(start, stop):
        row = np.uintp(indices[np.uintp(entry)])
        vector = load(right, row, column)
        factors = left[row, np.uintp(top) :]
        sum0 = add_product(sum0, splat(factors[0]), vector)
        sum1 = add_product(sum1, splat(factors[1]), vector)
        sum2 = add_product(sum2, splat(factors[2]), vector)
        sum3 = add_product(sum3, splat(factors[3]), vector)
        if TILE == 8:
            sum4 = add_product(sum4, splat(factors[4]), vector)
            sum5 = add_product(sum5, splat(factors[5]), vector)
            sum6 = add_product(sum6, splat(factors[6]), vector)
            sum7 = add_product(sum7, splat(factors[7]), vector)
    return sum0, sum1, sum2, sum3, sum4, sum5, sum6, sum7


@inlined
def double_tile_products(source: Array, top: int, column: int, indices: Array, start: int, stop: int) -> Any:
    """Return the (8, 2 LANES) block at (top, column) of X^T X, where X is `source[indices[start:stop]]`.

    The result is the block's left half a and its right half b, of eight vectors each. Computing them together
    loads each of the eight scalar `factors` only once.
    """
    a0 = a1 = a2 = a3 = a4 = a5 = a6 = a7 = b0 = b1 = b2 = b3 = b4 = b5 = b6 = b7 = splat(0)
    for entry in range(start, stop):
        row = np.uintp(indices[np.uintp(entry)])
        left = load(source, row, column)
        right = load(source, row, column + LANES)
        factors = source[row, np.uintp(top) :]
        a0 = add_product(a0, splat(factors[0]), left)
        b0 = add_product(b0, splat(factors[0]), right)
        a1 = add_product(a1, splat(factors[1]), left)
        b1 = add_product(b1, splat(factors[1]), right)
        a2 = add_product(a2, splat(factors[2]), left)
        b2 = add_product(b2, splat(factors[2]), right)
        a3 = add_product(a3, splat(factors[3]), left)
        b3 = add_product(b3, splat(factors[3]), right)
        a4 = add_product(a4, splat(factors[4]), left)
        b4 = add_product(b4, splat(factors[4]), right)
        a5 = add_product(a5, splat(factors[5]), left)
        b5 = add_product(b5, splat(factors[5]), right)
        a6 = add_product(a6, splat(factors[6]), left)
        b6 = add_product(b6, splat(factors[6]), right)
        a7 = add_product(a7, splat(factors[7]), left)
        b7 = add_product(b7, splat(factors[7]), right)
    return (a0, a1, a2, a3, a4, a5, a6, a7), (b0, b1, b2, b3, b4, b5, b6, b7)
