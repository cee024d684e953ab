"""The tree kernels, compared with their Python equivalents."""

import numpy as np
import pytest
from lists_domain import lists
from synthesis_helpers import build_trained_prior, sample_terms

from groundling.core.domain import Batch
from groundling.synthesize.domains import scenes
from groundling.synthesize.programs import tree_kernels
from groundling.synthesize.programs.domain import DEPENDS_ON_VARIABLE, MAX_NODES
from groundling.synthesize.programs.terms import (
    find_free_variables,
    flatten_term,
    iter_subterms,
)
from groundling.synthesize.tasks import Task


@pytest.mark.parametrize(("domain", "type"), [(lists, "list[int]"), (scenes.DOMAIN, "Things")])
def test_kernel_costs_and_inlining_match_python_reference(domain, type):
    search_prior = build_trained_prior(domain, type)
    grammar, workspace = search_prior.grammar, tree_kernels.allocate_workspace()
    batch = Batch(np.zeros(2, np.int64), *np.zeros((3, MAX_NODES), np.int64))
    task_prior = search_prior.build_task_prior(Task([], "each plus first", type, []), grammar)
    terms = sample_terms(search_prior, type, 250, seed=2)
    rows, costs = grammar.pack_terms(terms), np.empty(len(terms))
    tree_kernels.compute_program_costs(grammar.tables, task_prior, rows, costs, workspace)
    assert costs == pytest.approx([task_prior.compute_cost(grammar, term) for term in terms])
    assert any(symbol.kind == "entry" for term in terms for symbol in flatten_term(term))
    for term, row in zip(terms, rows, strict=True):
        inlined = search_prior.library.expand_term(term)
        assert not find_free_variables(inlined)
        assert all(
            [parameter.type for parameter in subterm.head.parameters]
            == [argument.head.type for argument in subterm.arguments]
            for subterm in iter_subterms(inlined)
        )
        tree_kernels.lower_to_batch(grammar.tables, row[None], np.ones(1), batch, workspace)
        assert grammar.decode_term(batch.symbols[: batch.starts[1]]) == inlined
        assert [dependency == DEPENDS_ON_VARIABLE for dependency in batch.depends[: batch.starts[1]]] == [
            bool(find_free_variables(subterm)) for subterm in iter_subterms(inlined)
        ]
        assert search_prior.library.expand_term(search_prior.library.rewrite_term(inlined)) == inlined
