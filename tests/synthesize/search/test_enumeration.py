"""The enumeration kernel, compared with a recursive reference implementation."""

import numpy as np
from lists_domain import lists
from synthesis_helpers import EMPTY_TASK, build_untrained_prior

from groundling.synthesize.programs.grammar import SIZE_COLUMN
from groundling.synthesize.programs.terms import (
    Term,
    find_free_variables,
)
from groundling.synthesize.search.enumeration import enumerate_programs


def test_enumeration_yields_each_program_once_in_cost_bands():
    search_prior = build_untrained_prior(lists)
    grammar = search_prior.grammar
    max_cost = 9.0
    task_prior = search_prior.build_task_prior(EMPTY_TASK, grammar)

    def enumerate_reference(slot, budget):
        for symbol_id in np.flatnonzero(task_prior.costs[slot] < budget):
            partial = [((), task_prior.costs[slot, symbol_id])]
            for argument_index in range(grammar.arities[symbol_id]):
                child = grammar.first_slots[symbol_id] + argument_index
                partial = [
                    ((*arguments, argument), cost + argument_cost)
                    for arguments, cost in partial
                    for argument, argument_cost in enumerate_reference(child, budget - cost)
                ]
            yield from ((Term(grammar.symbols[symbol_id], arguments), cost) for arguments, cost in partial)

    root = grammar.type_ids["list[int]"]
    enumerated = []
    for rows in enumerate_programs(grammar.tables, task_prior, root, 7):
        enumerated += [grammar.decode_term(row[: row[SIZE_COLUMN]]) for row in rows]
        if enumerated and task_prior.compute_cost(grammar, enumerated[-1]) >= max_cost:
            break
    below_max_cost = [term for term in enumerated if task_prior.compute_cost(grammar, term) < max_cost]
    assert sorted(below_max_cost) == sorted(
        term for term, _ in enumerate_reference(root, max_cost) if not find_free_variables(term)
    )
    bands = [task_prior.compute_cost(grammar, term) // 1.5 for term in enumerated]
    assert len(below_max_cost) > 20
    assert bands == sorted(bands)
