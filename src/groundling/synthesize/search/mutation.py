"""Compiled kernels that propose programs by well-typed random mutation and crossover.

The program being mutated is `workspace[PARENT]`, and a replacement subtree is built in
`workspace[SUBTREE]`. A function that builds a subtree returns its size, or INVALID_SIZE on failure.
"""

from typing import NamedTuple

import numpy as np

from groundling.data.array_types import Float64Array, IntArray
from groundling.runtime.jit import int64, jit_inline, jit_no_alloc
from groundling.synthesize.programs.grammar import (
    GUIDED,
    MAX_SIZE,
    SIZE_COLUMN,
    UNIFORM,
    UNIFORM_LEAVES,
    WORDS_ONLY,
    GrammarTables,
    TaskPrior,
)
from groundling.synthesize.programs.tree_kernels import (
    CHILD,
    ENDS,
    PARENT,
    PROPOSAL_MODES,
    SCOPES,
    SLOTS,
    STACK_0,
    STACK_1,
    SUBTREE,
    compute_program_cost,
    enter_scope,
    find_subtree_end,
    index_nodes,
    inline_entries,
    is_in_scope,
)

# Cumulative probabilities of the mutation operators. The remainder inlines an entry, to mutate its body.
RELABEL = 0.27
REGROW = 0.36
WRAP = 0.62
ADD_CONDITIONAL = 0.72
CROSSOVER = 0.87
HOIST = 0.96

REPLACE_ALL_RATE = 0.6
REPEAT_MUTATION_RATE = 0.35
SUBTREE_REUSE_RATE = 0.2
ARGUMENT_SWAP_RATE = 0.2
NEW_PROGRAM_RATE = 0.04
CONDITIONAL_RATE = 0.1
MAX_GROWTH = 14  # new symbols in one mutation
ATTEMPTS_PER_PROGRAM = 8
INVALID_SIZE = 1 << 20  # marks a failure; it remains above MAX_SIZE when sizes are added to it


class MutationPool(NamedTuple):
    """The packed programs that proposals are derived from. Each array is ordered best first."""

    root_slot: int
    parents: IntArray
    templates: IntArray
    donors: IntArray  # of any type
    conditionals: IntArray  # `if_` programs that lack their condition
    resample_rate: float  # fraction of proposals that are templates with resampled constants
    inline_rate: float  # fraction of proposals whose library entries are inlined first


@jit_inline
def sample_uniform(rng_state: IntArray) -> float:
    """Advance a linear congruential generator with Knuth's constants, and return a float in [0, 1)."""
    rng_state[0] = np.uint64(rng_state[0]) * np.uint64(6364136223846793005) + np.uint64(1442695040888963407)
    return float((rng_state[0] >> 11 & (1 << 53) - 1) / (1 << 53))


@jit_inline
def _sample_symbol(
    tables: GrammarTables, task_prior: TaskPrior, mode: int, slot: int, scope: int, rng_state: IntArray
) -> int:
    """Sample an in-scope symbol for `slot` from the proposal distribution `mode`, or return -1."""
    weights, count = task_prior.proposal_cdfs[mode, slot], task_prior.proposal_cdfs.shape[2]
    for _ in range(4 if weights[count - 1] else 0):
        target = sample_uniform(rng_state) * weights[count - 1]
        symbol, span = 0, count  # branchless binary search
        while span > 1:
            symbol += span // 2 * (weights[symbol + span // 2 - 1] <= target)
            span -= span // 2
        if is_in_scope(tables, symbol, scope):
            return symbol
    return -1


@jit_inline
def _sample_node(
    tables: GrammarTables, code: IntArray, start: int, end: int, type: int, rng_state: IntArray
) -> int:
    """Sample uniformly a node of `type` in `code[start:end]`, or return -1 if there is none."""
    count = 0
    for node in range(start, end):
        count += tables.types[code[node]] == type
    count = int(sample_uniform(rng_state) * count)
    for node in range(start, end):
        count -= tables.types[code[node]] == type
        if count < 0:
            return node
    return -1


@jit_inline
def _append_symbols(output: IntArray, size: int, code: IntArray, start: int, end: int) -> int:
    if size + end - start > MAX_SIZE or start < 0:
        return INVALID_SIZE
    for node in range(start, end):
        output[size + node - start] = code[node]
    return size + end - start


@jit_inline
def _append_term(tables: GrammarTables, output: IntArray, size: int, code: IntArray, node: int) -> int:
    return (
        _append_symbols(output, size, code, node, find_subtree_end(tables, code, node))
        if node >= 0
        else INVALID_SIZE
    )


@jit_inline
def grow_term(
    tables: GrammarTables,
    task_prior: TaskPrior,
    slot: int,
    scope: int,
    size: int,
    wrapped_node: int,
    donor: IntArray,
    rng_state: IntArray,
    workspace: IntArray,
) -> int:
    """Append a random term for `slot` to the first `size` symbols of `workspace[SUBTREE]`.

    The term may contain subtrees of the parent or of `donor`, and the parent's subtree at `wrapped_node`
    unless that is -1.
    """
    subtree, parent = workspace[SUBTREE], workspace[PARENT]
    workspace[STACK_0, 0], workspace[STACK_1, 0] = slot, scope
    depth = 1
    new_symbol_count = 0
    wrap_probability = 0.6
    while depth and size < MAX_SIZE:
        depth -= 1
        slot, scope = workspace[STACK_0, depth], workspace[STACK_1, depth]
        can_wrap = (
            new_symbol_count > 0
            and wrapped_node >= 0
            and tables.types[parent[wrapped_node]] == tables.slot_types[slot]
        )
        if can_wrap and (
            sample_uniform(rng_state) < wrap_probability or (wrap_probability > 0.5 and not depth)
        ):
            size = _append_term(tables, subtree, size, parent, wrapped_node)
            wrap_probability = 0.15
            continue
        if size and sample_uniform(rng_state) < SUBTREE_REUSE_RATE:
            source = parent if sample_uniform(rng_state) < 0.6 else donor
            node = _sample_node(
                tables, source, int64(0), source[SIZE_COLUMN], tables.slot_types[slot], rng_state
            )
            if node >= 0:
                size = _append_term(tables, subtree, size, source, node)
                continue
        symbol = -1
        # Wrapping needs a function as the root.
        for _ in range(8 if wrapped_node >= 0 and not new_symbol_count else 1):
            symbol = _sample_symbol(
                tables, task_prior, workspace[PROPOSAL_MODES, min(size, 1)], slot, scope, rng_state
            )
            if symbol < 0 or tables.arities[symbol]:
                break
        if symbol < 0 or new_symbol_count + depth >= MAX_GROWTH:
            return INVALID_SIZE
        subtree[size] = symbol
        size += 1
        new_symbol_count += 1
        for child_slot in range(
            tables.first_slots[symbol] + tables.arities[symbol] - 1, tables.first_slots[symbol] - 1, -1
        ):
            workspace[STACK_0, depth] = child_slot
            workspace[STACK_1, depth] = enter_scope(tables, child_slot, scope)
            depth += 1
    return INVALID_SIZE if depth else size


@jit_inline
def _relabel_node(
    tables: GrammarTables,
    task_prior: TaskPrior,
    node: int,
    donor: IntArray,
    rng_state: IntArray,
    workspace: IntArray,
) -> int:
    """Build the subtree at `node` with a resampled root symbol, reusing its arguments where types match."""
    subtree, parent, scope = workspace[SUBTREE], workspace[PARENT], workspace[SCOPES, node]
    symbol = _sample_symbol(
        tables, task_prior, workspace[PROPOSAL_MODES, 0], workspace[SLOTS, node], scope, rng_state
    )
    swaps_arguments = tables.arities[parent[node]] > 1 and sample_uniform(rng_state) < ARGUMENT_SWAP_RATE
    symbol = parent[node] if swaps_arguments else symbol
    if symbol < 0:
        return INVALID_SIZE
    subtree[0] = symbol
    size = 1
    used_mask = 0
    for slot in range(tables.first_slots[symbol], tables.first_slots[symbol] + tables.arities[symbol]):
        child = node + 1
        reused_node, reused_index = -1, 0
        for argument_index in range(tables.arities[parent[node]]):
            is_reusable = (
                tables.types[parent[child]] == tables.slot_types[slot] and not used_mask >> argument_index & 1
            )
            if is_reusable and (reused_node < 0 or swaps_arguments or sample_uniform(rng_state) < 0.3):
                reused_node, reused_index = child, argument_index
            child = workspace[ENDS, child]
        if reused_node >= 0:
            size = _append_term(tables, subtree, size, parent, reused_node)
            used_mask |= 1 << reused_index
        else:
            size = grow_term(
                tables,
                task_prior,
                slot,
                enter_scope(tables, slot, scope),
                size,
                int64(-1),
                donor,
                rng_state,
                workspace,
            )
    return size


@jit_inline
def _add_conditional(
    tables: GrammarTables,
    task_prior: TaskPrior,
    node: int,
    donor: IntArray,
    rng_state: IntArray,
    workspace: IntArray,
) -> int:
    """Build a conditional with the subtree at `node` as one branch.

    The other branch is often the input or the innermost variable, which leaves that value unchanged.
    """
    default_argument = tables.default_arguments[tables.types[workspace[PARENT, node]]]
    uses_default = (
        default_argument >= 0
        and is_in_scope(tables, default_argument, workspace[SCOPES, node])
        and sample_uniform(rng_state) < 0.6
    )
    parent = workspace[PARENT]
    size = 1
    branch = 1 + int(2 * sample_uniform(rng_state))
    workspace[SUBTREE, 0] = tables.conditionals[tables.types[parent[node]]]
    for argument_index in range(3):
        if argument_index == branch:
            size = _append_term(tables, workspace[SUBTREE], size, parent, node)
        elif argument_index and uses_default and size < MAX_SIZE:
            workspace[SUBTREE, size] = default_argument
            size += 1
        else:
            slot = tables.first_slots[workspace[SUBTREE, 0]] + argument_index
            size = grow_term(
                tables,
                task_prior,
                slot,
                workspace[SCOPES, node],
                size,
                int64(-1),
                donor,
                rng_state,
                workspace,
            )
    return size


@jit_inline
def _apply_crossover(
    tables: GrammarTables, node: int, donor: IntArray, rng_state: IntArray, workspace: IntArray
) -> int:
    """Build a copy of a subtree of `donor`, which may get all or part of the subtree at `node` inserted."""
    subtree, parent, zero = workspace[SUBTREE], workspace[PARENT], int64(0)
    start = _sample_node(tables, donor, zero, donor[SIZE_COLUMN], tables.types[parent[node]], rng_state)
    if start < 0:
        return INVALID_SIZE
    end = find_subtree_end(tables, donor, start)
    retained_node = (
        node
        if sample_uniform(rng_state) < 0.6
        else node + int(sample_uniform(rng_state) * (workspace[ENDS, node] - node))
    )
    hole = _sample_node(tables, donor, start + 1, end, tables.types[parent[retained_node]], rng_state)
    if hole < 0 or sample_uniform(rng_state) < 0.35:
        return _append_symbols(subtree, zero, donor, start, end)
    size = _append_term(
        tables, subtree, _append_symbols(subtree, zero, donor, start, hole), parent, retained_node
    )
    return _append_symbols(subtree, size, donor, find_subtree_end(tables, donor, hole), end)


@jit_inline
def _replace_subtree(node: int, replacement_size: int, replaces_all: bool, workspace: IntArray) -> int:
    """Write the parent to `workspace[CHILD]`, with `workspace[SUBTREE]` in place of the subtree at `node`.

    If `replaces_all`, every equal subtree is replaced too. Return the child's size.
    """
    parent, child, original_size = workspace[PARENT], workspace[CHILD], workspace[ENDS, node] - node
    size = position = 0
    while position < parent[SIZE_COLUMN] and size < MAX_SIZE:
        match_length = 0
        while (
            (position == node or replaces_all)
            and match_length < original_size
            and parent[position + match_length] == parent[node + match_length]
        ):
            match_length += 1
        if match_length == original_size:
            size = _append_symbols(child, size, workspace[SUBTREE], int64(0), replacement_size)
            position += original_size
        else:
            child[size] = parent[position]
            size += 1
            position += 1
    return size if position == parent[SIZE_COLUMN] else INVALID_SIZE


@jit_inline
def _mutate_parent(
    tables: GrammarTables, task_prior: TaskPrior, donor: IntArray, rng_state: IntArray, workspace: IntArray
) -> bool:
    """Mutate the indexed parent in place, index it again, and return whether it is valid."""
    parent, zero = workspace[PARENT], int64(0)
    operator_draw = sample_uniform(rng_state)
    node = int(sample_uniform(rng_state) * parent[SIZE_COLUMN])
    # Prefer to relabel a symbol that is improbable under the task's prior.
    for _ in range(2 if operator_draw < RELABEL and workspace[PROPOSAL_MODES, 0] == GUIDED else 0):
        other_node = int(sample_uniform(rng_state) * parent[SIZE_COLUMN])
        if (
            task_prior.costs[workspace[SLOTS, other_node], parent[other_node]]
            > task_prior.costs[workspace[SLOTS, node], parent[node]]
        ):
            node = other_node
    # Prefer to add a conditional at the root of a lambda's body.
    for _ in range(6 if WRAP <= operator_draw < ADD_CONDITIONAL else 0):
        other_node = int(sample_uniform(rng_state) * parent[SIZE_COLUMN])
        node = other_node if tables.slot_binds[workspace[SLOTS, other_node]] else node
    if operator_draw >= HOIST and tables.body_spans[parent[node], 0, 1]:
        size = (
            inline_entries(
                tables, parent, zero, parent[SIZE_COLUMN], node, workspace[CHILD], int64(MAX_SIZE), workspace
            )
            or INVALID_SIZE
        )
    else:
        if operator_draw < RELABEL or operator_draw >= HOIST:
            size = _relabel_node(tables, task_prior, node, donor, rng_state, workspace)
        elif operator_draw < WRAP:
            wrapped_node = -1 if operator_draw < REGROW else node
            size = grow_term(
                tables,
                task_prior,
                workspace[SLOTS, node],
                workspace[SCOPES, node],
                zero,
                wrapped_node,
                donor,
                rng_state,
                workspace,
            )
        elif operator_draw < ADD_CONDITIONAL and tables.conditionals[tables.types[parent[node]]] >= 0:
            size = _add_conditional(tables, task_prior, node, donor, rng_state, workspace)
        elif operator_draw < CROSSOVER:
            size = _apply_crossover(tables, node, donor, rng_state, workspace)
        else:
            other_node = _sample_node(
                tables, parent, node + 1, workspace[ENDS, node], tables.types[parent[node]], rng_state
            )
            if other_node < 0:
                other_node = _sample_node(
                    tables, parent, zero, parent[SIZE_COLUMN], tables.types[parent[node]], rng_state
                )
            size = _append_term(tables, workspace[SUBTREE], zero, parent, other_node)
        if size > MAX_SIZE:
            return False
        is_variable_or_input = (
            tables.scope_shifts[parent[node]] >= 0 or tables.variable_indices[parent[node]] < 0
        )
        size = _replace_subtree(
            node, size, not is_variable_or_input and sample_uniform(rng_state) < REPLACE_ALL_RATE, workspace
        )
    if size > MAX_SIZE:
        return False
    parent[SIZE_COLUMN] = _append_symbols(parent, zero, workspace[CHILD], zero, size)
    return index_nodes(tables, parent, size, workspace)


@jit_inline
def _resample_constants(
    tables: GrammarTables, task_prior: TaskPrior, size: int, rng_state: IntArray, workspace: IntArray
) -> None:
    """Resample some constants among the first `size` symbols of the indexed parent. Equal ones stay equal."""
    parent, original = workspace[PARENT], workspace[CHILD]
    _append_symbols(original, int64(0), parent, int64(0), size)
    for node in range(size):
        if original[node] >= 0 and task_prior.resample_probabilities[original[node]]:
            old_symbol = symbol = original[node]
            for _ in range(
                6 if sample_uniform(rng_state) < task_prior.resample_probabilities[old_symbol] else 0
            ):
                sampled = _sample_symbol(
                    tables,
                    task_prior,
                    int64(GUIDED),
                    workspace[SLOTS, node],
                    workspace[SCOPES, node],
                    rng_state,
                )
                if sampled >= 0 and task_prior.resample_probabilities[sampled]:
                    symbol = sampled
                    break
            for other_node in range(node, size):
                if original[other_node] == old_symbol:
                    parent[other_node], original[other_node] = symbol, -1


@jit_inline
def _mark_if_new(code: IntArray, visited_hashes: IntArray) -> bool:
    """Record the hash of `code` in `visited_hashes`, and return whether it was absent.

    `visited_hashes` is a direct-mapped cache, whose length is a power of two.
    """
    key = np.uint64(1)
    for node in range(code[SIZE_COLUMN]):
        key = (key ^ key >> np.uint64(29) ^ np.uint64(code[node])) * np.uint64(0x2545F4914F6CDD1D)
    bucket = int64(key >> np.uint64(32)) & len(visited_hashes) - 1
    is_new = visited_hashes[bucket] != int64(key)
    visited_hashes[bucket] = int64(key)
    return bool(is_new)


@jit_inline
def _sample_rank(count: int, rng_state: IntArray) -> int:
    """Sample a rank below `count`, approximately log-uniformly."""
    return min(int(3 * (count / 3 + 1) ** sample_uniform(rng_state)) - 3, count - 1)


@jit_inline
def _initialize_candidate(
    tables: GrammarTables,
    task_prior: TaskPrior,
    pool: MutationPool,
    donor: IntArray,
    rng_state: IntArray,
    workspace: IntArray,
) -> bool:
    """Write a new indexed program to `workspace[PARENT]`, and return whether it is valid.

    It is sampled from the grammar, or is a completed conditional, a template with resampled constants, or
    a mutated parent.
    """
    parent, zero = workspace[PARENT], int64(0)
    strategy_draw = sample_uniform(rng_state)
    adds_condition = len(pool.conditionals) > 0 and strategy_draw > 1 - CONDITIONAL_RATE
    uses_template = (
        len(pool.templates) > 0 and not adds_condition and sample_uniform(rng_state) < pool.resample_rate
    )
    source = pool.conditionals if adds_condition else pool.templates if uses_template else pool.parents
    if strategy_draw < NEW_PROGRAM_RATE or not len(source):
        parent[SIZE_COLUMN] = 0
        size = grow_term(
            tables, task_prior, pool.root_slot, zero, zero, int64(-1), donor, rng_state, workspace
        )
        parent[SIZE_COLUMN] = _append_symbols(parent, zero, workspace[SUBTREE], zero, size)
        return size <= MAX_SIZE and index_nodes(tables, parent, size, workspace)
    is_local_search = (
        workspace[PROPOSAL_MODES, 0] == UNIFORM and not uses_template and sample_uniform(rng_state) < 0.7
    )
    base_program = source[_sample_rank(min(len(source), 4) if is_local_search else len(source), rng_state)]
    # The root of an incomplete conditional lacks an argument, so it must not be reused as a subtree.
    parent[SIZE_COLUMN] = _append_symbols(
        parent, zero, base_program, int64(adds_condition), base_program[SIZE_COLUMN]
    )
    if adds_condition:
        workspace[SUBTREE, 0] = base_program[0]
        size = grow_term(
            tables,
            task_prior,
            tables.first_slots[base_program[0]],
            zero,
            int64(1),
            int64(-1),
            donor,
            rng_state,
            workspace,
        )
        size = _append_symbols(workspace[SUBTREE], size, base_program, int64(1), base_program[SIZE_COLUMN])
        parent[SIZE_COLUMN] = _append_symbols(parent, zero, workspace[SUBTREE], zero, size)
    elif sample_uniform(rng_state) < pool.inline_rate:
        parent[SIZE_COLUMN] = inline_entries(
            tables,
            base_program,
            zero,
            base_program[SIZE_COLUMN],
            int64(-1),
            parent,
            int64(MAX_SIZE),
            workspace,
        )
    if not (
        0 < parent[SIZE_COLUMN] <= MAX_SIZE and index_nodes(tables, parent, parent[SIZE_COLUMN], workspace)
    ):
        return False
    if uses_template or (adds_condition and sample_uniform(rng_state) < 0.5):
        _resample_constants(
            tables,
            task_prior,
            parent[SIZE_COLUMN] - (base_program[SIZE_COLUMN] - 1) * adds_condition,
            rng_state,
            workspace,
        )
    return adds_condition or uses_template or _mutate_parent(tables, task_prior, donor, rng_state, workspace)


@jit_no_alloc
def propose_programs(
    tables: GrammarTables,
    task_prior: TaskPrior,
    pool: MutationPool,
    visited_hashes: IntArray,
    rng_state: IntArray,
    children: IntArray,
    costs: Float64Array,
    workspace: IntArray,
) -> int:
    """Write unvisited programs to `children` and their costs to `costs`, and return how many were written."""
    count = 0
    parent, zero = workspace[PARENT], int64(0)
    for _ in range(ATTEMPTS_PER_PROGRAM * len(children)):
        uses_donors = len(pool.donors) > 0 and (sample_uniform(rng_state) < 0.6 or not len(pool.parents))
        donor_source = pool.donors if uses_donors else pool.parents
        donor = donor_source[_sample_rank(len(donor_source), rng_state)] if len(donor_source) else parent
        mode_draw = sample_uniform(rng_state)
        # One proposal mode is for the root of a new subtree, and one for its other nodes.
        if mode_draw < 0.4:
            workspace[PROPOSAL_MODES, 0], workspace[PROPOSAL_MODES, 1] = UNIFORM, UNIFORM_LEAVES
        else:
            workspace[PROPOSAL_MODES, 0] = workspace[PROPOSAL_MODES, 1] = (
                WORDS_ONLY if mode_draw < 0.6 else GUIDED
            )
        is_valid = _initialize_candidate(tables, task_prior, pool, donor, rng_state, workspace)
        while is_valid:
            is_new = _mark_if_new(parent, visited_hashes)
            if is_new:
                children[count, SIZE_COLUMN] = _append_symbols(
                    children[count], zero, parent, zero, parent[SIZE_COLUMN]
                )
                costs[count] = compute_program_cost(task_prior, parent, parent[SIZE_COLUMN], workspace)
                count += 1
                if count == len(children):
                    return count
            # A program that was already visited may still mutate into a new one.
            mutates_again = sample_uniform(rng_state) < (REPEAT_MUTATION_RATE if is_new else 0.7)
            is_valid = mutates_again and _mutate_parent(tables, task_prior, donor, rng_state, workspace)
    return count
