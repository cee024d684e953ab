"""Numba intrinsics for a vector of 16 floats, which LLVM maps to the processor's SIMD registers."""

from typing import Any

from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic, models, register_model

SIMD_WIDTH = 16
_VECTOR_TYPE = ir.VectorType(ir.FloatType(), SIMD_WIDTH)
_INDEX_TYPE = ir.IntType(32)


class _SimdVectorType(types.Type):
    def __init__(self) -> None:
        super().__init__("SimdVector")


register_model(_SimdVectorType)(
    lambda manager, numba_type: models.PrimitiveModel(manager, numba_type, _VECTOR_TYPE)  # type: ignore[no-untyped-call]
)


def _get_row_pointer(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    """Return a vector pointer to `array[row]`, where `arguments` starts with (array, row)."""
    array_type = signature.args[0]
    array = context.make_array(array_type)(context, builder, arguments[0])
    row = arguments[1]
    row_pointer = cgutils.get_item_pointer(context, builder, array_type, array, [row, row.type(0)])  # type: ignore[no-untyped-call]
    return builder.bitcast(row_pointer, _VECTOR_TYPE.as_pointer())


def _load_vector(typing_context: Any, array: Any, row: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(_get_row_pointer(context, builder, signature, arguments), align=4)

    return _SimdVectorType()(array, types.intp), generate_code


def _store_vector(typing_context: Any, array: Any, row: Any, vector: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        builder.store(arguments[2], _get_row_pointer(context, builder, signature, arguments), align=4)

    return types.void(array, types.intp, vector), generate_code


def _add_scaled(typing_context: Any, total: Any, factor: Any, vector: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        factor_vector = builder.insert_element(_VECTOR_TYPE(None), arguments[1], _INDEX_TYPE(0))
        broadcast = builder.shuffle_vector(
            factor_vector, factor_vector, ir.VectorType(_INDEX_TYPE, SIMD_WIDTH)(None)
        )
        return builder.fadd(
            arguments[0], builder.fmul(broadcast, arguments[2], flags=["contract"]), flags=["contract"]
        )

    return total(total, types.float32, vector), generate_code


load_vector: Any = intrinsic(_load_vector)  # load_vector(array, row)
store_vector: Any = intrinsic(_store_vector)  # store_vector(array, row, vector)
add_scaled: Any = intrinsic(_add_scaled)  # add_scaled(total, factor, vector) is total + factor * vector
