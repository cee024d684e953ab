"""Formula operations and searches, against reference implementations on Boolean masks."""

from itertools import product

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse

from groundling.bench.explain.formulas import run_reference_search
from groundling.units.formula_search import beam_search, compute_search_areas, optimal_search
from groundling.units.formulas import (
    AND,
    AND_NOT,
    OR,
    build_cell_index,
    format_formula,
    list_formula_cells,
    simplify_formula,
)

SEEDS = st.integers(0, 10**6)


class SearchProblem:
    def __init__(self, seed, concept_count=5):
        rng = np.random.default_rng(seed)
        self.masks = rng.random((concept_count, 60)) < rng.uniform(0.05, 0.7, (concept_count, 1))
        self.unit = rng.random(60) < rng.uniform(0.1, 0.6)
        self.cells, self.row_cells = build_cell_index(sparse.csr_array(self.masks.T))
        self.areas = compute_search_areas(self.cells, np.bincount(self.row_cells))
        self.hits = np.bincount(self.row_cells, self.unit).astype(np.int64)

    def compute_mask(self, formula):
        mask = np.zeros(60, bool)
        for term in formula:
            concept = self.masks[term // 3]
            mask = [mask | concept, mask & concept, mask & ~concept][term % 3]
        return mask

    def compute_iou(self, formula):
        return (self.compute_mask(formula) & self.unit).sum() / max(
            (self.compute_mask(formula) | self.unit).sum(), 1
        )

    def run_beam_search(self, length, width, distinct):
        formulas = beam_search(
            self.cells, self.areas, np.flatnonzero(self.hits), self.hits, length, width, distinct
        )
        return formulas[-1][formulas[-1] >= 0]


@given(SEEDS, st.integers(1, 6), st.integers(1, 5))
def test_beam_search_matches_reference_search_on_masks(seed, length, width):
    problem = SearchProblem(seed, 8)
    assert problem.compute_iou(problem.run_beam_search(length, width, False)) == run_reference_search(
        problem.masks, problem.unit, length, width
    )


@given(SEEDS, st.integers(1, 4))
def test_optimal_search_matches_exhaustive_search(seed, length):
    problem = SearchProblem(seed, 5 if length < 4 else 3)
    terms = range(3 * len(problem.masks))
    all_formulas = (formula for size in range(length) for formula in product(terms[::3], *[terms] * size))
    optimum = optimal_search(
        problem.cells, problem.areas, problem.hits, problem.run_beam_search(1, 1, True), length
    )
    assert len(optimum) <= length
    assert problem.compute_iou(optimum) == max(map(problem.compute_iou, all_formulas))


@given(SEEDS)
def test_a_wide_distinct_beam_finds_the_best_pair(seed):
    problem = SearchProblem(seed)
    best = max(problem.compute_iou(formula) for formula in product(range(0, 15, 3), range(15)))
    counts = {((mask & problem.unit).sum(), mask.sum()) for mask in problem.masks}
    assert problem.compute_iou(problem.run_beam_search(2, 20, True)) == best or len(counts) < len(
        problem.masks
    )


@given(SEEDS, st.lists(st.integers(0, 14), max_size=5))
def test_formula_cells_match_masks_before_and_after_simplification(seed, terms):
    problem = SearchProblem(seed)
    formula = np.array([0, *terms])
    for variant in (formula, simplify_formula(problem.cells, formula)):
        formula_cells = list_formula_cells(problem.cells, variant)
        assert len(formula_cells) == len(set(formula_cells))
        assert (np.isin(problem.row_cells, formula_cells) == problem.compute_mask(formula)).all()


def test_format_formula_adds_parentheses_and_quotes():
    cells, _ = build_cell_index(sparse.csr_array([[1, 1, 0, 0], [0, 1, 0, 0], [0, 0, 1, 0], [0, 0, 1, 1]]))
    names = ["water", "river", "blue", "a (b) OR c"]
    assert format_formula(np.array([OR, 3 + OR, 6 + AND_NOT]), names) == "(water OR river) AND NOT blue"
    assert (
        format_formula(np.array([OR, 3 + AND, 6 + AND_NOT, 9 + OR]), names)
        == '(water AND river AND NOT blue) OR "a (b) OR c"'
    )
    assert format_formula(simplify_formula(cells, np.array([OR, 3 + OR, 6 + AND_NOT])), names) == "river"
