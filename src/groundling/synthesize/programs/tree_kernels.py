"""Compiled kernels on programs that are encoded as symbol ids in prefix order."""

import math

import numpy as np

from groundling.core.domain import Batch
from groundling.data.array_types import Float64Array, IntArray
from groundling.runtime.jit import int64, jit_inline, jit_no_alloc
from groundling.synthesize.programs.domain import (
    DEPENDS_ON_INPUT,
    DEPENDS_ON_NOTHING,
    DEPENDS_ON_VARIABLE,
    MAX_NODES,
)
from groundling.synthesize.programs.grammar import (
    SCOPE_BITS,
    SIZE_COLUMN,
    UNALIGNED_WORD_WEIGHT,
    GrammarTables,
    TaskPrior,
)

# The rows of a workspace.
ENDS, SLOTS, SCOPES, PARENTS, STACK_0, STACK_1, STACK_2, PARENT, SUBTREE, CHILD, PROPOSAL_MODES = range(11)


def allocate_workspace() -> IntArray:
    """Return scratch rows for the kernels, which do not allocate."""
    return np.zeros((11, 2 * MAX_NODES), np.int64)


@jit_inline
def find_subtree_end(tables: GrammarTables, code: IntArray, node: int) -> int:
    open_slots = 1
    while open_slots:
        open_slots += tables.arities[code[node]] - 1
        node += 1
    return node


@jit_inline
def is_in_scope(tables: GrammarTables, symbol: int, scope: int) -> bool:
    shift = tables.scope_shifts[symbol]
    return bool(shift < 0 or tables.variable_indices[symbol] < scope >> shift & (1 << SCOPE_BITS) - 1)


@jit_inline
def enter_scope(tables: GrammarTables, slot: int, scope: int) -> int:
    return int64((scope & tables.slot_scope_masks[slot]) + tables.slot_binds[slot])


@jit_inline
def index_nodes(tables: GrammarTables, code: IntArray, size: int, workspace: IntArray) -> bool:
    """Write each node's end, slot, scope and parent to `workspace`.

    Return False if a variable is out of scope.
    """
    for node in range(size - 1, -1, -1):
        end = node + 1
        for _ in range(tables.arities[code[node]]):
            end = workspace[ENDS, end]
        workspace[ENDS, node] = end
    workspace[SLOTS, 0], workspace[SCOPES, 0], workspace[PARENTS, 0] = tables.types[code[0]], 0, 0
    for node in range(size):
        symbol, scope, child = code[node], workspace[SCOPES, node], node + 1
        if not is_in_scope(tables, symbol, scope):
            return False
        for slot in range(tables.first_slots[symbol], tables.first_slots[symbol] + tables.arities[symbol]):
            workspace[SLOTS, child], workspace[SCOPES, child] = slot, enter_scope(tables, slot, scope)
            workspace[PARENTS, child] = node
            child = workspace[ENDS, child]
    return True


@jit_inline
def compute_program_cost(task_prior: TaskPrior, code: IntArray, size: int, workspace: IntArray) -> float:
    """Compute `TaskPrior.compute_cost` for a program that `index_nodes` has indexed in `workspace`."""
    cost, lift = 0.0, 1.0
    for node in range(size):
        cost += task_prior.costs[workspace[SLOTS, node], code[node]]
    for word in range(task_prior.word_lifts.shape[1]):
        max_lift = 0.0
        for node in range(size):
            max_lift = max(max_lift, task_prior.word_lifts[code[node], word])
        lift *= UNALIGNED_WORD_WEIGHT + max_lift
    return cost - task_prior.language_weight * math.log(lift)


@jit_no_alloc
def compute_program_costs(
    tables: GrammarTables, task_prior: TaskPrior, programs: IntArray, costs: Float64Array, workspace: IntArray
) -> None:
    for row in range(len(programs)):
        index_nodes(tables, programs[row], programs[row, SIZE_COLUMN], workspace)
        costs[row] = compute_program_cost(task_prior, programs[row], programs[row, SIZE_COLUMN], workspace)


@jit_inline
def inline_entries(
    tables: GrammarTables,
    code: IntArray,
    start: int,
    end: int,
    target_node: int,
    output: IntArray,
    capacity: int,
    workspace: IntArray,
) -> int:
    """Copy `code[start:end]` to `output`, inlining the entry at `target_node`, or all entries if it is -1.

    Return the size of the result, or 0 if it would exceed `capacity`.
    """
    size = depth = 0
    owner = -1  # the node whose entry body is being read, or -1
    while start < end or depth:
        if start == end:
            depth -= 1
            start, end, owner = (
                workspace[STACK_0, depth],
                workspace[STACK_1, depth],
                workspace[STACK_2, depth],
            )
            continue
        symbol = code[start] if owner < 0 else tables.bodies[start]
        is_entry = owner < 0 and tables.body_spans[symbol, 0, 1] > 0 and target_node in (-1, start)
        if symbol >= 0 and not is_entry:
            if size == capacity:
                return 0
            output[size] = symbol
            size += 1
            start += 1
            continue
        workspace[STACK_0, depth] = find_subtree_end(tables, code, start) if is_entry else start + 1
        workspace[STACK_1, depth], workspace[STACK_2, depth] = end, owner
        depth += 1
        if is_entry:
            version = int64(target_node < 0)
            owner = start
            start, end = tables.body_spans[symbol, version, 0], tables.body_spans[symbol, version, 1]
        else:
            end = owner + 1
            for _ in range(-symbol):
                start, end = end, find_subtree_end(tables, code, end)
            owner = -1
    return size


@jit_no_alloc
def lower_to_batch(
    tables: GrammarTables, programs: IntArray, limits: Float64Array, batch: Batch, workspace: IntArray
) -> None:
    """Write `programs` to `batch` with all entries inlined. One with a negative limit is left empty."""
    start = 0
    for row in range(len(programs)):
        code, size = batch.symbols[start:], 0
        if limits[row] >= 0:
            size = inline_entries(
                tables,
                programs[row],
                int64(0),
                programs[row, SIZE_COLUMN],
                int64(-1),
                code,
                MAX_NODES,
                workspace,
            )
        if size and not index_nodes(tables, code, size, workspace):
            size = 0
        if size:
            _mark_dependencies(tables, code, size, batch.depends[start:], workspace)
            for node in range(size):
                batch.ends[start + node] = start + workspace[ENDS, node]
        start += size
        batch.starts[row + 1] = start


@jit_inline
def _mark_dependencies(
    tables: GrammarTables, code: IntArray, size: int, depends: IntArray, workspace: IntArray
) -> None:
    """Write each node's DEPENDS_ON_* value to `depends`."""
    for node in range(size):
        depends[node] = DEPENDS_ON_INPUT if tables.variable_indices[code[node]] < 0 else DEPENDS_ON_NOTHING
    for node in range(size - 1, 0, -1):
        shift, mask = tables.scope_shifts[code[node]], (1 << SCOPE_BITS) - 1
        if shift >= 0:
            level = (workspace[SCOPES, node] >> shift & mask) - tables.variable_indices[code[node]]
            ancestor = node
            while workspace[SCOPES, ancestor] >> shift & mask >= level:
                depends[ancestor] = DEPENDS_ON_VARIABLE
                ancestor = workspace[PARENTS, ancestor]
        depends[workspace[PARENTS, node]] = max(
            depends[workspace[PARENTS, node]], min(depends[node], DEPENDS_ON_INPUT)
        )
