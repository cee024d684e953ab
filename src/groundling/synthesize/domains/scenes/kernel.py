"""The compiled evaluator of the `scenes` domain.

An object is an integer: six bits for its index in the scene, from 1, and four bits for each attribute.
Index 0 is the null object. A list is a row of the heap: a bit mask of the indices that it contains,
followed by the object at each index.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numba.cpython.unsafe import numbers

from groundling.core.domain import Batch
from groundling.data.array_types import IntArray
from groundling.runtime.jit import int64, jit_inline, jit_no_alloc
from groundling.synthesize.domains.scenes.functions import ATTRIBUTES, FUNCTIONS, Relation
from groundling.synthesize.programs.domain import (
    DEPENDS_ON_VARIABLE,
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
from groundling.synthesize.programs.type_annotations import get_literal_values

IF, EMPTY, EACH, FOLD, FIRST, COUNT, ADD, UNION, INTERSECT, DIFFERENCE, RELATE, MORE, FEWER, QUERY = range(
    FIRST_FUNCTION, FIRST_FUNCTION + 14
)
# QUERY, SAME and WITH each start a range of four opcodes, one per attribute.
SAME = QUERY + 4
WITH = QUERY + 8
leading_zeros: Any = numbers.leading_zeros
trailing_zeros: Any = numbers.trailing_zeros

INDEX_MASK = 63
# The heap's first cells. EMPTY_LIST starts the row of the empty list.
TOP, SCENE, EXAMPLE, ROW_WIDTH, STEPS_LEFT, END_OF_HEAP, EMPTY_LIST = range(7)
SPARE_HEAP_CELLS = 1 << 16
MAX_ITERATIONS_PER_OBJECT = 60
VALUE_CODES = {
    value: code
    for type in (*ATTRIBUTES.values(), Relation)
    for code, value in enumerate(get_literal_values(type), 1)
}


def _encode_operand(symbol: Symbol) -> int:
    if symbol.kind == "variable":
        return int(symbol.name) + 2 * (symbol.type == "Things")
    return 0 if symbol.kind == "input" else int(VALUE_CODES.get(symbol.value, symbol.value))


def build_evaluator(symbols: Sequence[Symbol], examples: Sequence[Example]) -> Evaluator:
    width = 2 + max(len(scene) for scene, _ in examples)
    cells = [0, 0, 0, width, 0, 0] + [0] * width
    pairs = []

    def store_list(objects: Sequence[dict[str, Any]], index_by_id: dict[int, int]) -> int:
        row = [0] * width
        for scene_object in objects:
            index = index_by_id.get(scene_object["id"], 0)
            row[0] |= 1 << index
            row[1 + index] = index + sum(
                VALUE_CODES[scene_object[name]] << 6 + 4 * attribute
                for attribute, name in enumerate(ATTRIBUTES)
            )
        cells.extend(row)
        return len(cells) - width

    for scene, output in examples:
        index_by_id = {scene_object.id: index for index, scene_object in enumerate(scene, 1)}
        scene_row = store_list([scene_object._asdict() for scene_object in scene], index_by_id)
        for relation in get_literal_values(Relation):  # the scene is followed by a row of masks per relation
            masks = [
                sum(
                    1 << index_by_id[id]
                    for neighbor_relation, id in scene_object.neighbors
                    if neighbor_relation == relation
                )
                for scene_object in scene
            ]
            cells += [0, *masks, *[0] * width][:width]
        is_list = isinstance(output, list)
        pairs.append(
            [
                scene_row,
                store_list(output, index_by_id)
                if is_list
                else min(abs(int(VALUE_CODES.get(output) or output)), 1 << 20),
            ]
        )
    heap = np.array(cells + [0] * SPARE_HEAP_CELLS)
    nodes = np.zeros(MAX_NODES * NODE_STRIDE, np.int64)
    task_arguments = (
        build_instruction_table(symbols, FUNCTIONS, _encode_operand),
        np.array(pairs),
        is_list,
        heap,
        len(cells),
        nodes,
    )
    return lambda batch, limits, losses: _evaluate_batch(batch, limits, losses, *task_arguments)


@jit_no_alloc
def _evaluate_batch(
    batch: Batch,
    limits: Any,
    losses: Any,
    table: IntArray,
    pairs: IntArray,
    is_list: bool,
    heap_buffer: IntArray,
    heap_start: int,
    node_buffer: IntArray,
) -> None:
    nodes, heap = get_data_pointer(node_buffer), get_data_pointer(heap_buffer)
    heap[END_OF_HEAP] = len(heap_buffer)
    zero = int64(0)
    for program in range(len(limits)):
        if not load_program(batch, program, table, nodes):
            continue
        loss_sum = 0.0
        for example in range(len(pairs)):
            heap[TOP], heap[SCENE], heap[EXAMPLE] = heap_start, pairs[example, 0], example + 1
            heap[STEPS_LEFT] = MAX_ITERATIONS_PER_OBJECT * heap[ROW_WIDTH]
            actual = _evaluate_node(nodes, heap, zero, (zero, zero, zero, zero))
            expected = pairs[example, 1]
            if actual == FAILED:
                break
            distance = _count_differences(heap, actual, expected) if is_list else abs(actual - expected)
            if distance and not is_list and nodes[OPCODE] != COUNT:
                distance = 2  # categorical values are all equally distant
            losses[program, example] = (
                MIN_MISMATCH_LOSS + (1 - MIN_MISMATCH_LOSS) * (distance - 1) / (distance + 1)
                if distance
                else 0.0
            )
            loss_sum += losses[program, example]
            if should_stop_early(loss_sum, example + 1, len(pairs), limits[program]):
                break


@jit_inline
def _count_differences(heap: ArrayPointer, actual: int, expected: int) -> int:
    count = 0
    for index in range(heap[ROW_WIDTH] - 1):
        if (heap[actual] & heap[expected]) >> index & 1:
            for attribute in range(4):
                count += (
                    heap[actual + 1 + index] ^ heap[expected + 1 + index]
                ) >> 6 + 4 * attribute & 15 != 0
        else:
            count += (heap[actual] ^ heap[expected]) >> index & 1
    return count


@jit_inline
def _evaluate_node(
    nodes: ArrayPointer, heap: ArrayPointer, node: int, variables: tuple[int, int, int, int]
) -> int:
    """Return the value of `node`, or FAILED.

    `variables` holds the inner and outer object variables, followed by the inner and outer list variables.
    """
    opcode = nodes[node + OPCODE]
    value: int = nodes[node + OPERAND]
    if opcode == CONSTANT:
        return value
    if opcode == VARIABLE:
        return variables[value]
    if opcode in (INPUT, EMPTY):
        return int64(heap[SCENE] if opcode == INPUT else EMPTY_LIST)
    if nodes[node + DEPENDENCY] != DEPENDS_ON_VARIABLE and nodes[node + MEMO_STAMP] == heap[EXAMPLE]:
        return int64(nodes[node + MEMO_VALUE])
    second_argument, end = nodes[node + NODE_STRIDE + END_OFFSET], nodes[node + END_OFFSET]
    value = _evaluate_node(
        nodes, heap, second_argument if opcode in (EACH, FOLD) else node + NODE_STRIDE, variables
    )
    if value == FAILED or heap[STEPS_LEFT] < 0 or heap[TOP] + heap[ROW_WIDTH] > heap[END_OF_HEAP]:
        return FAILED
    inner_object, _, inner_list, outer_list = variables
    if opcode == IF:
        value = _evaluate_node(
            nodes, heap, second_argument if value else nodes[second_argument + END_OFFSET], variables
        )
    elif opcode == EACH:
        source, mask = value, heap[value]
        value = _copy_list(heap, EMPTY_LIST, 0)
        while mask:
            element = heap[source + 1 + trailing_zeros(mask)]
            mapped = _evaluate_node(
                nodes, heap, node + NODE_STRIDE, (element, inner_object, inner_list, outer_list)
            )
            if mapped == FAILED:
                return FAILED
            if not heap[value] >> (mapped & INDEX_MASK) & 1:
                _insert_object(heap, value, mapped)
            mask &= mask - 1
            heap[STEPS_LEFT] -= 1
    elif opcode == FOLD:
        source, mask = value, heap[value]
        value = _evaluate_node(nodes, heap, nodes[second_argument + END_OFFSET], variables)
        while mask and value != FAILED:
            index = 63 - leading_zeros(mask)
            value = _evaluate_node(
                nodes, heap, node + NODE_STRIDE, (heap[source + 1 + index], inner_object, value, inner_list)
            )
            mask ^= 1 << index
            heap[STEPS_LEFT] -= 1
    else:
        second_value = _evaluate_node(nodes, heap, second_argument, variables) if second_argument < end else 0
        third_value = (
            _evaluate_node(nodes, heap, nodes[second_argument + END_OFFSET], variables)
            if opcode == RELATE
            else 0
        )
        if second_value == FAILED or third_value == FAILED or heap[TOP] + heap[ROW_WIDTH] > heap[END_OF_HEAP]:
            return FAILED
        value = _apply_operation(heap, opcode, value, second_value, third_value)
    nodes[node + MEMO_VALUE], nodes[node + MEMO_STAMP] = value, heap[EXAMPLE]
    return value


@jit_inline
def _copy_list(heap: ArrayPointer, source: int, mask: int) -> int:
    row: int = heap[TOP]
    heap[TOP] += heap[ROW_WIDTH]
    heap[row] = mask
    while mask:
        heap[row + 1 + trailing_zeros(mask)] = heap[source + 1 + trailing_zeros(mask)]
        mask &= mask - 1
    return row


@jit_inline
def _insert_object(heap: ArrayPointer, row: int, scene_object: int) -> None:
    heap[row] |= 1 << (scene_object & INDEX_MASK)
    heap[row + 1 + (scene_object & INDEX_MASK)] = scene_object


@jit_inline
def _apply_operation(heap: ArrayPointer, opcode: int, first: int, second: int, third: int) -> int:
    if opcode >= WITH:
        shift = 6 + 4 * (opcode - WITH)
        return second & ~(15 << shift) | first << shift
    if opcode >= SAME:
        return int64(first == second)
    if opcode >= QUERY:
        return first >> 6 + 4 * (opcode - QUERY) & 15
    if opcode in (MORE, FEWER):
        return int64(first > second if opcode == MORE else first < second)
    if opcode == ADD:
        row = _copy_list(heap, second, heap[second])
        _insert_object(heap, row, first)
        return row
    if opcode == RELATE:
        neighbors = heap[heap[SCENE] + second * heap[ROW_WIDTH] + (first & INDEX_MASK)]
        return _copy_list(
            heap, third, heap[third] & neighbors if heap[third] >> (first & INDEX_MASK) & 1 else 0
        )
    mask = heap[first]
    if opcode == FIRST:
        return int64(heap[first + 1 + trailing_zeros(mask)] if mask else 0)
    if opcode == COUNT:
        count = 0
        while mask:
            count += 1
            mask &= mask - 1
        return count
    if opcode != UNION:
        return _copy_list(heap, first, mask & (heap[second] if opcode == INTERSECT else ~heap[second]))
    row = _copy_list(heap, second, heap[second])
    while mask:
        _insert_object(heap, row, heap[first + 1 + trailing_zeros(mask)])
        mask &= mask - 1
    return row
