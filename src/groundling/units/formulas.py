"""Formulas over concepts, and the cells that they are made of.

Pixels or rows with the same concepts form a cell. A formula is a set of cells, so searches never read pixels.
A formula is an array of terms, applied from the left to the empty set. A term is `3 * concept + operator`.
"""

import json
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from groundling.data.array_types import IntArray
from groundling.runtime.jit import jit

type Formula = NDArray[np.int64]
type NamedTerms = list[tuple[int, str]]  # a formula as it is saved: operators, and concepts by name

OR = 0
AND = 1
AND_NOT = 2
_OPERATOR_NAMES = ("OR", "AND", "AND NOT")
_UNQUOTED_NAME_PATTERN = re.compile(
    r'(\w+:)?NEIGHBORS\([^()"\s]+\)|(?!.*\b(AND|OR|NOT)\b)[^()"\s]([^()"\n]*[^()"\s])?'
)


class CellIndex(NamedTuple):
    """The cell-concept matrix in both compressed forms: each cell's concepts (ascending), and the reverse."""

    concept_starts: IntArray
    concepts: NDArray[np.int32]
    cell_starts: IntArray
    cells: NDArray[np.int32]


def build_cell_index(matrix: Any) -> tuple[CellIndex, IntArray]:
    """Return the distinct rows of a sparse binary `matrix` as cells, and the cell of each row."""
    matrix = sparse.csr_array(matrix)
    matrix.sum_duplicates()
    # Each row is hashed to a sum of random 64-bit numbers, which collides once in 10^19 pairs.
    column_hashes = np.random.default_rng(0).integers(2**64, size=matrix.shape[1], dtype=np.uint64)
    row_hashes = np.diff(
        np.cumulative_sum(column_hashes[matrix.indices], include_initial=True)[matrix.indptr]
    )
    _, first_rows, row_cells = np.unique(row_hashes, return_index=True, return_inverse=True)
    rows = matrix[first_rows]
    columns = rows.tocsc()
    cells = CellIndex(
        rows.indptr.astype(np.int64),
        rows.indices.astype(np.int32),
        columns.indptr.astype(np.int64),
        columns.indices.astype(np.int32),
    )
    return cells, row_cells


def format_formula(formula: Formula, names: Sequence[str]) -> str:
    """Format `formula` with the concepts' `names`, as in `(water OR river) AND NOT blue`."""
    text = ""
    for index, term in enumerate(formula):
        name = names[term // 3]
        name = name if _UNQUOTED_NAME_PATTERN.fullmatch(name) else json.dumps(name, ensure_ascii=False)
        if index > 1 and (term % 3 == OR) != (formula[index - 1] % 3 == OR):
            text = f"({text})"
        text += f" {_OPERATOR_NAMES[term % 3]} {name}" if index else name
    return text


@jit
def _has_concept(cells: CellIndex, cell: int, concept: int) -> bool:
    for index in range(cells.concept_starts[cell], cells.concept_starts[cell + 1]):
        if cells.concepts[index] >= concept:
            return bool(cells.concepts[index] == concept)
    return False


@jit
def find_including_term(cells: CellIndex, formula: Formula, cell: int) -> int:
    """Return the index of the last OR term that includes `cell`, or -1 if `formula` excludes it."""
    for index in range(len(formula) - 1, -1, -1):
        operator = formula[index] % 3
        has_concept = _has_concept(cells, cell, formula[index] // 3)
        if operator == OR and has_concept:
            return index
        if operator != OR and has_concept == (operator == AND_NOT):
            break
    return -1


@jit
def get_concept_cells(cells: CellIndex, concept: int) -> NDArray[np.int32]:
    return cells.cells[cells.cell_starts[concept] : cells.cell_starts[concept + 1]]


@jit
def _count_candidate_cells(cells: CellIndex, formula: Formula) -> int:
    count = 0
    for term in formula:
        if term % 3 == OR:
            count += len(get_concept_cells(cells, term // 3))
    return count


@jit
def list_formula_cells(cells: CellIndex, formula: Formula) -> IntArray:
    result = np.empty(_count_candidate_cells(cells, formula), np.int64)
    count = 0
    for index, term in enumerate(formula):
        if term % 3 == OR:
            for cell in get_concept_cells(cells, term // 3):
                if find_including_term(cells, formula, cell) == index:
                    result[count] = cell
                    count += 1
    return result[:count]


@jit
def accumulate_cell(
    cells: CellIndex, cell: int, first_weight: int, second_weight: int, sums: IntArray
) -> None:
    """Add the two weights to `sums`, of shape (2, concepts), for each concept of `cell`."""
    if first_weight or second_weight:
        for index in range(cells.concept_starts[cell], cells.concept_starts[cell + 1]):
            sums[0, cells.concepts[index]] += first_weight
            sums[1, cells.concepts[index]] += second_weight


@jit
def update_concept_sums(
    cells: CellIndex,
    formula: Formula,
    first_weights: IntArray,
    second_weights: IntArray,
    prefix_sums: IntArray,
    sums: IntArray,
) -> None:
    """Write to `sums` both weights' totals over the cells that `formula` shares with each concept.

    `prefix_sums` holds the same for `formula[:-1]`, so only the cells that the last term changes are
    visited.
    """
    prefix = formula[:-1]
    concept, operator = formula[-1] // 3, formula[-1] % 3
    for row in range(2):
        for index in range(prefix_sums.shape[1]):
            sums[row, index] = 0 if operator == AND else prefix_sums[row, index]
    sign = -1 if operator == AND_NOT else 1
    if operator != OR and _count_candidate_cells(cells, prefix) < len(get_concept_cells(cells, concept)):
        for cell in list_formula_cells(cells, prefix):
            if _has_concept(cells, cell, concept):
                accumulate_cell(cells, cell, sign * first_weights[cell], sign * second_weights[cell], sums)
    else:
        for cell in get_concept_cells(cells, concept):
            if (find_including_term(cells, prefix, cell) < 0) == (operator == OR):
                accumulate_cell(cells, cell, sign * first_weights[cell], sign * second_weights[cell], sums)


@jit
def combine_sums(operator: int, formula_sum: int, concept_sum: int, intersection_sum: int) -> int:
    """Return the sum over `formula operator concept`, from the sums over each and their intersection."""
    if operator == OR:
        return formula_sum + concept_sum - intersection_sum
    return intersection_sum if operator == AND else formula_sum - intersection_sum


def simplify_formula(cells: CellIndex, formula: Formula) -> Formula:
    """Remove the terms of `formula` that do not change its set of cells."""
    if len(formula) <= 1:
        return formula
    formula_cells = np.sort(list_formula_cells(cells, formula))
    for index in range(len(formula)):
        shorter = np.delete(formula, index)
        if shorter[0] % 3 != AND_NOT:
            shorter[0] -= shorter[0] % 3
            if np.array_equal(np.sort(list_formula_cells(cells, shorter)), formula_cells):
                return simplify_formula(cells, shorter)
    return formula
