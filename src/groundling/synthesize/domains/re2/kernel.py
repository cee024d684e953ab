"""The compiled evaluator of the `re2` domain.

A string is a span of heap cells, packed as `start << 8 | length`. Each cell is a bit set of the letters
that it matches, so a string is its own pattern. A list is a span of packed strings. A pattern that has no
such form, such as `either` of two strings longer than one letter, fails in this evaluator.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from groundling.core.domain import Batch
from groundling.data.array_types import IntArray
from groundling.runtime.jit import int64, jit_inline, jit_no_alloc
from groundling.synthesize.domains.re2.functions import FUNCTIONS
from groundling.synthesize.programs.domain import (
    DEPENDS_ON_INPUT,
    DEPENDS_ON_NOTHING,
    MAX_NODES,
    MIN_MISMATCH_LOSS,
    Evaluator,
    Example,
)
from groundling.synthesize.programs.evaluators import (
    CONSTANT,
    DEPENDENCY,
    END_OFFSET,
    FAILED,
    FIRST_FUNCTION,
    INPUT,
    MEMO_STAMP,
    MEMO_VALUE,
    NODE_STRIDE,
    OPCODE,
    OPERAND,
    VARIABLE,
    ArrayPointer,
    build_instruction_table,
    get_data_pointer,
    load_program,
    should_stop_early,
)
from groundling.synthesize.programs.terms import Symbol

(
    IF,
    EACH,
    NONE_OF,
    EITHER,
    CONCAT,
    MATCH,
    SPLIT,
    FLATTEN,
    FIRST,
    LAST,
    DROP_FIRST,
    DROP_LAST,
    PREPEND,
    APPEND,
) = range(FIRST_FUNCTION, FIRST_FUNCTION + 14)
LETTER_MASK = (1 << 26) - 1
SPECIAL_FLAG = 1 << 26  # marks "." and a negation, which have another meaning inside a character class
MAX_LENGTH = 255
SPARE_HEAP_CELLS = 1 << 15
TOP, WORD, EXAMPLE, END_OF_HEAP, RESERVED = range(5)  # the heap's first cells


def build_evaluator(symbols: Sequence[Symbol], examples: Sequence[Example]) -> Evaluator:
    cells = [0] * RESERVED

    def store_text(text: str) -> int:
        cells.extend(
            LETTER_MASK | SPECIAL_FLAG if letter == "." else 1 << (ord(letter) - ord("a")) for letter in text
        )
        return (len(cells) - len(text)) << 8 | len(text)

    table = build_instruction_table(
        symbols,
        FUNCTIONS,
        lambda symbol: store_text(symbol.value) if symbol.kind == "constant" else symbol.name == "1",
    )
    pairs = np.array([[*map(store_text, example)] for example in examples])
    heap = np.concatenate([cells, np.zeros(SPARE_HEAP_CELLS + 1000 * len(examples), np.int64)])
    nodes = np.zeros(MAX_NODES * NODE_STRIDE, np.int64)
    return lambda batch, limits, losses: _evaluate_batch(
        batch, limits, losses, table, pairs, heap, len(cells), nodes
    )


@jit_no_alloc
def _evaluate_batch(
    batch: Batch,
    limits: Any,
    losses: Any,
    table: IntArray,
    pairs: IntArray,
    heap_buffer: IntArray,
    heap_start: int,
    node_buffer: IntArray,
) -> None:
    nodes, heap = get_data_pointer(node_buffer), get_data_pointer(heap_buffer)
    heap[END_OF_HEAP] = len(heap_buffer)
    for program in range(len(limits)):
        if not load_program(batch, program, table, nodes):
            continue
        heap[TOP] = heap_start
        loss_sum = 0.0
        for example in range(len(pairs)):
            heap[WORD], heap[EXAMPLE] = pairs[example, 0], example + 1
            word = _evaluate_node(nodes, heap, int64(0), int64(0), int64(0))
            if word == FAILED:
                break
            losses[program, example] = _compute_loss(heap, word, pairs[example, 1])
            loss_sum += losses[program, example]
            if should_stop_early(loss_sum, example + 1, len(pairs), limits[program]):
                break


@jit_inline
def _evaluate_node(
    nodes: ArrayPointer, heap: ArrayPointer, node: int, inner_variable: int, outer_variable: int
) -> int:
    """Return the value of `node`, or FAILED. The last two arguments are the values of the bound variables."""
    opcode, depends = nodes[node + OPCODE], nodes[node + DEPENDENCY]
    value: int = nodes[node + OPERAND]
    if opcode == CONSTANT:
        return value
    if opcode == VARIABLE:
        return outer_variable if value else inner_variable
    if opcode == INPUT:
        return int64(heap[WORD])
    stamp = nodes[node + MEMO_STAMP]
    if (depends == DEPENDS_ON_NOTHING and stamp) or (depends == DEPENDS_ON_INPUT and stamp == heap[EXAMPLE]):
        return int64(nodes[node + MEMO_VALUE])
    second_argument = nodes[node + NODE_STRIDE + END_OFFSET]
    value = _evaluate_node(
        nodes, heap, second_argument if opcode == EACH else node + NODE_STRIDE, inner_variable, outer_variable
    )
    if value == FAILED or heap[TOP] + 3 * MAX_LENGTH > heap[END_OF_HEAP]:
        return FAILED
    if opcode == IF:
        value = _evaluate_node(
            nodes,
            heap,
            second_argument if value else nodes[second_argument + END_OFFSET],
            inner_variable,
            outer_variable,
        )
    elif opcode == EACH:
        source, count = value >> 8, value & MAX_LENGTH
        target = heap[TOP]
        heap[TOP] += count
        for offset in range(count):
            heap[target + offset] = _evaluate_node(
                nodes, heap, node + NODE_STRIDE, heap[source + offset], inner_variable
            )
            if heap[target + offset] == FAILED:
                return FAILED
        value = target << 8 | count
    elif second_argument == nodes[node + END_OFFSET]:
        value = _apply_unary(heap, opcode, value)
    else:
        second_value = _evaluate_node(nodes, heap, second_argument, inner_variable, outer_variable)
        if second_value == FAILED or heap[TOP] + 3 * MAX_LENGTH > heap[END_OF_HEAP]:
            return FAILED
        value = _apply_binary(heap, opcode, value, second_value)
    nodes[node + MEMO_VALUE], nodes[node + MEMO_STAMP] = value, heap[EXAMPLE]
    return value


@jit_inline
def _push_cell(heap: ArrayPointer, cell: int) -> None:
    heap[heap[TOP]] = cell
    heap[TOP] += 1


@jit_inline
def _copy_span(heap: ArrayPointer, span: int) -> None:
    start, count = span >> 8, span & MAX_LENGTH
    top = heap[TOP]
    for offset in range(count):
        heap[top + offset] = heap[start + offset]
    heap[TOP] = top + count


@jit_inline
def _pack_span(heap: ArrayPointer, top: int) -> int:
    return top << 8 | heap[TOP] - top if heap[TOP] - top <= MAX_LENGTH else FAILED


@jit_inline
def _apply_unary(heap: ArrayPointer, opcode: int, span: int) -> int:
    start, count = span >> 8, span & MAX_LENGTH
    top = heap[TOP]
    if opcode == FLATTEN:
        for offset in range(count):
            _copy_span(heap, heap[start + offset])
            if heap[TOP] - top > MAX_LENGTH:
                break
        return _pack_span(heap, top)
    if not count:
        return FAILED
    if opcode == NONE_OF:
        letters = 0
        for offset in range(count):
            letters |= heap[start + offset]
        _push_cell(heap, LETTER_MASK ^ letters | SPECIAL_FLAG)
        return FAILED if letters & SPECIAL_FLAG else _pack_span(heap, top)
    if opcode in (FIRST, LAST):
        return int64(heap[start if opcode == FIRST else start + count - 1])
    return (start + (opcode == DROP_FIRST)) << 8 | count - 1


@jit_inline
def _matches_at(heap: ArrayPointer, pattern: int, start: int) -> bool:
    for offset in range(pattern & MAX_LENGTH):  # noqa: SIM110 (numba has no `all`)
        if not heap[(pattern >> 8) + offset] & heap[start + offset]:
            return False
    return True


@jit_inline
def _has_only_letters(heap: ArrayPointer, span: int) -> bool:
    extra_bits = 0
    for cell in range(span >> 8, (span >> 8) + (span & MAX_LENGTH)):
        extra_bits |= heap[cell] & (heap[cell] - 1 | SPECIAL_FLAG)
    return extra_bits == 0


@jit_inline
def _apply_binary(heap: ArrayPointer, opcode: int, left: int, right: int) -> int:
    start, count = right >> 8, right & MAX_LENGTH
    width = left & MAX_LENGTH
    top = heap[TOP]
    if opcode in (MATCH, SPLIT) and not _has_only_letters(heap, right):
        return FAILED
    if opcode == MATCH:
        return int64(width == count and _matches_at(heap, left, start))
    if opcode == SPLIT:
        gap_start = position = start
        width = max(width, 1)
        while position + width <= start + count:
            if _matches_at(heap, left, position):
                if gap_start < position:
                    _push_cell(heap, gap_start << 8 | position - gap_start)
                _push_cell(heap, position << 8 | width)
                gap_start = position + width
            position = max(position + 1, gap_start)
        if gap_start < start + count:
            _push_cell(heap, gap_start << 8 | start + count - gap_start)
    elif opcode == EITHER:
        if width != 1 or count != 1 or heap[left >> 8] == heap[start]:
            return FAILED
        _push_cell(heap, heap[left >> 8] | heap[start])
    elif opcode == CONCAT:
        _copy_span(heap, left)
        _copy_span(heap, right)
    elif opcode == PREPEND:
        _push_cell(heap, left)
        _copy_span(heap, right)
    else:
        _copy_span(heap, right)
        _push_cell(heap, left)
    return _pack_span(heap, top)


@jit_inline
def _compute_loss(heap: ArrayPointer, actual: int, expected: int) -> float:
    """Return a loss that rises with the Levenshtein distance and with the difference in length."""
    actual_start, rows = actual >> 8, actual & MAX_LENGTH
    expected_start, columns = expected >> 8, expected & MAX_LENGTH
    while rows and columns and heap[actual_start] == heap[expected_start]:
        actual_start, expected_start = actual_start + 1, expected_start + 1
        rows, columns = rows - 1, columns - 1
    while rows and columns and heap[actual_start + rows - 1] == heap[expected_start + columns - 1]:
        rows, columns = rows - 1, columns - 1
    if not (rows or columns):
        return 0.0
    distance_row = heap[TOP]
    if distance_row + columns >= heap[END_OF_HEAP]:
        return 1.0
    for column in range(columns + 1):
        heap[distance_row + column] = column
    for row in range(rows):
        diagonal, left = row, row + 1
        for column in range(1, columns + 1):
            above = heap[distance_row + column]
            left = min(
                diagonal + (heap[actual_start + row] != heap[expected_start + column - 1]),
                above + 1,
                left + 1,
            )
            heap[distance_row + column], diagonal = left, above
        heap[distance_row] = row + 1
    distance = heap[distance_row + columns] + abs(rows - columns) / 2
    return float(MIN_MISMATCH_LOSS + (1 - MIN_MISMATCH_LOSS) * (distance - 1) / (distance + 2))
