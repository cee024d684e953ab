"""The node layout and helpers that the compiled evaluators of the built-in domains share."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numba import types
from numba.extending import intrinsic
from numpy.typing import NDArray

from groundling.core.domain import Batch
from groundling.runtime.jit import jit_inline
from groundling.synthesize.programs.terms import Symbol

type ArrayPointer = Any

FAILED = -1
CONSTANT, INPUT, VARIABLE, FIRST_FUNCTION = range(4)
OPCODE, OPERAND, END_OFFSET, DEPENDENCY, MEMO_STAMP, MEMO_VALUE = range(6)  # the first cells of a node
NODE_STRIDE = 8  # cells from one node to the next


def build_instruction_table(
    symbols: Sequence[Symbol],
    functions: Sequence[Callable[..., Any]],
    encode_operand: Callable[[Symbol], float],
) -> NDArray[Any]:
    """Return an (opcode, operand) row per symbol. `functions` are numbered in order from FIRST_FUNCTION."""
    opcodes = {function.__name__: code for code, function in enumerate(functions, FIRST_FUNCTION)}
    leaf_opcodes = {"constant": CONSTANT, "input": INPUT, "variable": VARIABLE}
    return np.array(
        [
            (leaf_opcodes[symbol.kind], encode_operand(symbol))
            if symbol.kind in leaf_opcodes
            else (opcodes[symbol.name], 0)
            for symbol in symbols
        ]
    )


def _get_data_pointer(_: Any, array: Any) -> Any:
    """Return a raw pointer to the data of `array`. Passing it halves the cost of a recursive call."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return context.make_array(array)(context, builder, arguments[0]).data

    return types.CPointer(array.dtype)(array), generate_code  # type: ignore[no-untyped-call]


get_data_pointer: Callable[[NDArray[Any]], ArrayPointer] = intrinsic(_get_data_pointer)  # type: ignore[assignment]


@jit_inline
def load_program(batch: Batch, program: int, table: NDArray[Any], nodes: ArrayPointer) -> bool:
    """Write row `program` of `batch` to `nodes`, and return False if it is empty and must be skipped.

    A node is identified by the offset of its first cell in `nodes`.
    """
    start, end = batch.starts[program], batch.starts[program + 1]
    for position in range(start, end):
        node = NODE_STRIDE * (position - start)
        nodes[node + OPCODE] = table[batch.symbols[position], 0]
        nodes[node + OPERAND] = table[batch.symbols[position], 1]
        nodes[node + END_OFFSET] = NODE_STRIDE * (batch.ends[position] - start)
        nodes[node + DEPENDENCY] = batch.depends[position]
        nodes[node + MEMO_STAMP] = 0
    return bool(start < end)


@jit_inline
def should_stop_early(loss_sum: float, evaluated_count: int, example_count: int, limit: float) -> bool:
    """Return whether `loss_sum`, over `evaluated_count` examples, makes a mean within `limit` unlikely."""
    return loss_sum > limit * evaluated_count + math.sqrt(
        limit * evaluated_count * (example_count - evaluated_count) / example_count
    )
