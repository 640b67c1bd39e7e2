"""A vector of 16 floats for Numba. Its own vectorizer cannot keep a tile of a matrix in registers."""

from collections.abc import Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model

from recmodels.ops.compiled import LANES

_VECTOR, _INDEX = ir.VectorType(ir.FloatType(), LANES), ir.IntType(32)
_FAST = ("contract", "reassoc")


class _Lanes(types.Type):
    pass


_LANES = _Lanes("lanes")
register_model(_Lanes)(lambda manager, kind: models.PrimitiveModel(manager, kind, _VECTOR))


def _address(context: Any, builder: Any, kind: Any, arguments: Sequence[Any]) -> Any:
    matrix = context.make_array(kind)(context, builder, arguments[0])
    return builder.bitcast(
        cgutils.get_item_pointer(context, builder, kind, matrix, arguments[1:3]), _VECTOR.as_pointer()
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
