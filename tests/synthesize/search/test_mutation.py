"""The programs that the mutation kernels propose."""

from itertools import pairwise

import numpy as np
from synthesis_helpers import EMPTY_TASK, build_trained_prior, sample_terms

from groundling.synthesize.domains import scenes
from groundling.synthesize.programs import tree_kernels
from groundling.synthesize.programs.grammar import ROW_WIDTH, SIZE_COLUMN, pack_programs
from groundling.synthesize.programs.terms import (
    iter_subterms,
)
from groundling.synthesize.search import mutation


def test_completed_conditionals_are_well_typed():
    search_prior = build_trained_prior(scenes.DOMAIN, "Things")
    grammar, root = search_prior.grammar, search_prior.grammar.type_ids["Things"]
    terms = sample_terms(search_prior, "Things", 20)
    rows = np.zeros((5000, ROW_WIDTH), np.int64)
    conditionals = pack_programs(
        [
            [grammar.conditionals[root], *grammar.encode_term(a), *grammar.encode_term(b)]
            for a, b in pairwise(terms)
        ]
    )
    pool = mutation.MutationPool(root, *[grammar.pack_terms(terms)] * 3, conditionals, 0.2, 0.3)
    task_prior = search_prior.build_task_prior(EMPTY_TASK, grammar)
    scratch = np.zeros(1 << 14, np.int64), np.ones(1, np.int64)
    assert mutation.propose_programs(
        grammar.tables,
        task_prior,
        pool,
        *scratch,
        rows,
        np.empty(len(rows)),
        tree_kernels.allocate_workspace(),
    ) == len(rows)
    for subterm in (
        subterm for row in rows for subterm in iter_subterms(grammar.decode_term(row[: row[SIZE_COLUMN]]))
    ):
        assert [parameter.type for parameter in subterm.head.parameters] == [
            a.head.type for a in subterm.arguments
        ]
