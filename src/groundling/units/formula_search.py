"""Search for the formula with the highest IoU: beam search (Mu and Andreas, 2020), or exact search.

A unit is represented by its hits: the number of pixels or rows of each cell on which it is active. With
`hits` of them inside a formula of some `area`, and `total` in all, IoU = hits / (area + total - hits).
"""

from typing import NamedTuple

import numpy as np

from groundling.data.array_types import IntArray
from groundling.runtime.jit import jit
from groundling.units.formulas import (
    AND,
    OR,
    CellIndex,
    Formula,
    accumulate_cell,
    combine_sums,
    list_formula_cells,
    update_concept_sums,
)


class SearchAreas(NamedTuple):
    """The areas of the cells and concepts, over the examples that a search may use."""

    cell_areas: IntArray  # the number of pixels or rows in each cell
    concept_areas: IntArray


@jit
def _compute_concept_sums(
    cells: CellIndex, cell_indices: IntArray, first_weights: IntArray, second_weights: IntArray
) -> IntArray:
    """Sum two per-cell weights over each concept's cells among `cell_indices`. The shape is (2, concepts)."""
    sums = np.zeros((2, len(cells.cell_starts) - 1), np.int64)
    for cell in cell_indices:
        accumulate_cell(cells, cell, first_weights[cell], second_weights[cell], sums)
    return sums


def compute_search_areas(cells: CellIndex, areas: IntArray) -> SearchAreas:
    return SearchAreas(areas, _compute_concept_sums(cells, np.arange(len(areas)), areas, areas)[0])


@jit
def _insert_into_beam(
    beam: IntArray, scores: IntArray, entry: tuple[int, int, int, int], score: float, distinct: bool
) -> None:
    """Insert `entry` (parent, term, hits and area) in rank order, after any entries of equal `score`."""
    if distinct:
        for rank in range(len(scores)):
            if beam[rank, 2] == entry[2] and beam[rank, 3] == entry[3]:
                return
    rank = len(scores) - 1
    while rank and scores[rank - 1] < score:
        scores[rank] = scores[rank - 1]
        for field in range(4):
            beam[rank, field] = beam[rank - 1, field]
        rank -= 1
    scores[rank] = score
    for field in range(4):
        beam[rank, field] = entry[field]


@jit
def beam_search(
    cells: CellIndex,
    areas: SearchAreas,
    active_cells: IntArray,
    hits: IntArray,
    length: int,
    width: int,
    distinct: bool,
) -> IntArray:
    """Return the best formula of at most each length up to `length`, one per row, padded with -1.

    `hits` must be zero outside `active_cells`. The published search fills its beam with equivalent
    formulas; `distinct` keeps only one of each.
    """
    total_hits = 0
    concept_count = len(areas.concept_areas)
    for cell in active_cells:
        total_hits += hits[cell]
    concept_hits = _compute_concept_sums(cells, active_cells, hits, hits)[0]
    concept_areas = areas.concept_areas
    best = np.full((length, length), -1)
    # Every formula that enters the beam has a slot here. Slot 0 is the empty formula.
    capacity = 1 + width * length
    formulas = np.full((capacity, length), -1)
    sizes = np.zeros(capacity, np.int64)
    concept_sums = np.empty((1 + width * (length - 1), 2, concept_count), np.int64)
    concept_sums[0].fill(0)
    beam = np.zeros((width, 4), np.int64)  # parent slot, term, hits and area
    scores = np.zeros(width)
    next_slot = 1
    beam[:, 1].fill(-1)
    for step in range(length):
        parents = beam.copy()
        for rank in range(width if step else 1):
            slot, _, parent_hits, parent_area = parents[rank]
            if step and (not parent_hits or (distinct and sizes[slot] < step)):
                continue
            for concept in range(concept_count):
                shared_hits, shared_area = concept_sums[slot, 0, concept], concept_sums[slot, 1, concept]
                if distinct and not (concept_hits[concept] or shared_area):
                    continue
                for operator in range(3 if step else 1):
                    new_hits = combine_sums(operator, parent_hits, concept_hits[concept], shared_hits)
                    new_area = combine_sums(operator, parent_area, concept_areas[concept], shared_area)
                    union = new_area + total_hits - new_hits
                    if new_hits > 0.999999 * scores[-1] * union and new_hits / union > scores[-1]:
                        entry = (slot, 3 * concept + operator, new_hits, new_area)
                        _insert_into_beam(beam, scores, entry, new_hits / union, distinct)
        for rank in range(width):
            parent, term = beam[rank, 0], beam[rank, 1]
            if term < 0:
                continue
            for index in range(sizes[parent]):
                formulas[next_slot, index] = formulas[parent, index]
            formulas[next_slot, sizes[parent]], sizes[next_slot] = term, sizes[parent] + 1
            if step < length - 1:
                formula = formulas[next_slot, : sizes[next_slot]]
                update_concept_sums(
                    cells, formula, hits, areas.cell_areas, concept_sums[parent], concept_sums[next_slot]
                )
            beam[rank, 0], beam[rank, 1] = next_slot, -1
            next_slot += 1
        for index in range(length):
            best[step, index] = formulas[beam[0, 0], index]
    return best


@jit
def _find_max_sum_formula(cells: CellIndex, values: IntArray, lower_bound: int, length: int) -> Formula:
    """The formula whose cells' values have the highest sum, if that sum exceeds `lower_bound`.

    Write P for a set's sum of positive values. A last term `AND c` or `AND NOT c` leaves at most P of the
    formula before it. `OR c` leaves at most that P plus the sum of c, and at most that sum plus P of c.
    """
    gains = np.maximum(values, 0)
    concept_totals = _compute_concept_sums(cells, np.arange(len(values)), values, gains)
    max_value, max_gain = max(concept_totals[0].max(), 0), concept_totals[1].max()
    concept_sums = np.zeros((length, 2, concept_totals.shape[1]), np.int64)
    sums = np.zeros((length, 2), np.int64)
    formula = np.full(length, -1)
    best = np.empty(0, np.int64)
    depth = 0
    while depth >= 0:
        value, gain = sums[depth, 0], sums[depth, 1]
        remaining_terms = length - 1 - depth
        descends = False
        for term in range(formula[depth] + 1, 3 * concept_totals.shape[1]):
            concept, operator = term // 3, term % 3
            new_gain = combine_sums(
                operator, gain, concept_totals[1, concept], concept_sums[depth, 1, concept]
            )
            if not new_gain or (operator == OR and new_gain == gain):
                continue  # this term, or all the terms so far, would be redundant
            new_value = combine_sums(
                operator, value, concept_totals[0, concept], concept_sums[depth, 0, concept]
            )
            if operator >= AND and new_gain - new_value == gain - value:
                continue  # the term removes nothing of negative value
            if depth and (operator == OR) == (formula[depth - 1] % 3 == OR) and term < formula[depth - 1]:
                continue  # the two terms commute
            formula[depth] = term
            if new_value > lower_bound:
                lower_bound, best = new_value, formula[: depth + 1].copy()
            gain_bound = new_gain + (remaining_terms - 1) * max_gain
            or_bound = min(
                gain_bound + max_value, (new_value if remaining_terms == 1 else gain_bound) + max_gain
            )
            if remaining_terms and max(gain_bound, or_bound) > lower_bound:
                update_concept_sums(
                    cells, formula[: depth + 1], values, gains, concept_sums[depth], concept_sums[depth + 1]
                )
                sums[depth + 1, 0], sums[depth + 1, 1] = new_value, new_gain
                formula[depth + 1] = -1
                descends = True
                break
        depth += 1 if descends else -1
    return best


def optimal_search(
    cells: CellIndex, areas: SearchAreas, hits: IntArray, start: Formula, length: int
) -> Formula:
    """Return the formula of at most `length` terms with the highest IoU, starting from the formula `start`.

    A formula exceeds the IoU I/U exactly when U hits - I misses > I total, and the left side is a sum over
    its cells. So the best such sum gives a better formula, or proves that there is none
    (Dinkelbach, 1967).
    """
    total_hits = int(hits.sum())
    misses = areas.cell_areas - hits
    while True:
        formula_cells = list_formula_cells(cells, start)
        intersection = int(hits[formula_cells].sum())
        union = total_hits + int(misses[formula_cells].sum())
        improved = _find_max_sum_formula(
            cells, union * hits - intersection * misses, intersection * total_hits, length
        )
        if not len(improved):
            return start
        start = improved
