"""Top-down enumeration of all programs, in bands of increasing cost (Ellis et al. 2021)."""

from collections.abc import Iterator

import numpy as np

from groundling.data.array_types import Float64Array, IntArray
from groundling.runtime.jit import jit_no_alloc
from groundling.synthesize.programs.grammar import MAX_SIZE, ROW_WIDTH, SIZE_COLUMN, GrammarTables, TaskPrior
from groundling.synthesize.programs.tree_kernels import enter_scope, is_in_scope

COST_BAND_WIDTH = 1.5
MAX_COST = 99.0
MAX_STEPS_PER_CALL = 1 << 20  # the kernel then returns, so that the caller can check its deadline
SYMBOL, RANK, TOP, SLOT, SCOPE, BELOW = range(6)  # the columns of the enumeration state


def enumerate_programs(
    tables: GrammarTables, task_prior: TaskPrior, root_slot: int, batch_size: int
) -> Iterator[IntArray]:
    """Yield packed programs for `root_slot`, at most `batch_size` at a time."""
    symbol_order = np.argsort(task_prior.costs, axis=1, kind="stable")
    min_costs = np.minimum(task_prior.costs.min(axis=1), MAX_COST)
    for band_start in np.arange(0, MAX_COST, COST_BAND_WIDTH):
        # `state` has a row per chosen symbol and per slot that it opened. Open slots form linked stacks.
        state = np.zeros((MAX_SIZE * 10, 6), np.int64)
        partial_costs = np.zeros(ROW_WIDTH)
        state[0, [TOP, SLOT, BELOW]] = 0, root_slot, -1
        partial_costs[0] = min_costs[root_slot]
        depth = 0
        while depth >= 0:
            programs = np.zeros((batch_size, ROW_WIDTH), np.int64)
            count, depth = _advance_enumeration(
                tables,
                task_prior.costs,
                symbol_order,
                min_costs,
                band_start,
                state,
                partial_costs,
                depth,
                programs,
            )
            yield programs[:count]


@jit_no_alloc
def _advance_enumeration(
    tables: GrammarTables,
    costs: Float64Array,
    symbol_order: IntArray,
    min_costs: Float64Array,
    band_start: float,
    state: IntArray,
    partial_costs: Float64Array,
    depth: int,
    programs: IntArray,
) -> tuple[int, int]:
    """Resume the depth-first search of one cost band, and return the count of `programs` and the new depth.

    `partial_costs[depth]` includes the cheapest symbol for each open slot. The depth is -1 once the band
    is exhausted.
    """
    count = 0
    for _ in range(MAX_STEPS_PER_CALL):
        if depth < 0 or count == len(programs):
            break
        top, rank = state[depth, TOP], state[depth, RANK]
        slot, scope = state[top, SLOT], state[top, SCOPE]
        symbol = symbol_order[slot, min(rank, symbol_order.shape[1] - 1)]
        cost = partial_costs[depth] - min_costs[slot] + costs[slot, symbol]
        if rank == symbol_order.shape[1] or cost >= band_start + COST_BAND_WIDTH or depth == MAX_SIZE:
            depth -= 1
            continue
        state[depth, SYMBOL], state[depth, RANK] = symbol, rank + 1
        top = state[top, BELOW]
        if not is_in_scope(tables, symbol, scope):
            continue
        for argument_index in range(tables.arities[symbol] - 1, -1, -1):
            child_slot = tables.first_slots[symbol] + argument_index
            state_row = 9 * depth + argument_index + 1
            state[state_row, SLOT] = child_slot
            state[state_row, SCOPE] = enter_scope(tables, child_slot, scope)
            state[state_row, BELOW] = top
            top = state_row
            cost += min_costs[child_slot]
        if top >= 0:
            depth += 1
            state[depth, TOP], state[depth, RANK], partial_costs[depth] = top, 0, cost
        elif cost >= band_start:
            for node in range(depth + 1):
                programs[count, node] = state[node, SYMBOL]
            programs[count, SIZE_COLUMN] = depth + 1
            count += 1
    return count, depth
