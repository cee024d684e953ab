"""Selection of a unit's threshold and formula on training examples, and its test on held-out ones.

The training examples form `FOLD_COUNT` folds, on which the threshold and length are cross-validated. The
fold with index `FOLD_COUNT` is held out.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from groundling.data.activations import UnitActivations
from groundling.data.array_types import IntArray
from groundling.explain.concepts import ConceptMatrix
from groundling.explain.permutation import count_shuffled_hits, plan_shuffles
from groundling.explain.thresholding import (
    build_pixel_cell_map,
    compute_cell_areas,
    count_active_pixels,
    propose_thresholds,
)
from groundling.runtime.jit import jit
from groundling.units.formula_search import SearchAreas, beam_search, compute_search_areas, optimal_search
from groundling.units.formulas import (
    CellIndex,
    Formula,
    build_cell_index,
    list_formula_cells,
    simplify_formula,
)

FOLD_COUNT = 4
DEFAULT_LENGTH = 3
MAX_AUTO_LENGTH = 6
MAX_OPTIMAL_LENGTH = 4
MIN_GAIN_PER_TERM = 0.01  # the minimum gain in cross-validated kappa
MAX_SAMPLED_POINTS = 1024  # the permutation test uses a sample of a unit's held-out hits


class SearchOptions(NamedTuple):
    method: str
    length: int | None
    beam_width: int
    quantile: float | None


class PermutationTestResult(NamedTuple):
    iou: float
    shuffled_iou: float
    p_value: float


class FormulaResult(NamedTuple):
    threshold: float
    formula: Formula
    iou: float
    test_result: PermutationTestResult | None
    ious_by_length: list[tuple[float, float]]  # the training and the held-out IoU


@jit
def _compute_overlap(cells: CellIndex, formula: Formula, areas: IntArray, hits: IntArray) -> tuple[int, int]:
    """Return the number of `hits` inside `formula`, and its area."""
    intersection, area = 0, 0
    for cell in list_formula_cells(cells, formula[formula >= 0]):
        intersection += hits[cell]
        area += areas[cell]
    return intersection, area


@jit
def _compute_fold_scores(
    cells: CellIndex,
    train_areas: SearchAreas,
    fold_areas: IntArray,
    active_cells: IntArray,
    counts: IntArray,
    fold: int,
    hit_buffer: IntArray,
    length: int,
    width: int,
) -> IntArray:
    """Return the hits and area in `fold` of the formulas found on the other folds, with shape (2, length)."""
    for index, cell in enumerate(active_cells):
        hit_buffer[cell] = counts[:-1, index].sum() - counts[fold, index]
    formulas = beam_search(cells, train_areas, active_cells, hit_buffer, length, width, True)
    for index, cell in enumerate(active_cells):
        hit_buffer[cell] = counts[fold, index]
    scores = np.empty((2, length), np.int64)
    for step in range(length):
        scores[0, step], scores[1, step] = _compute_overlap(cells, formulas[step], fold_areas, hit_buffer)
    for cell in active_cells:
        hit_buffer[cell] = 0
    return scores


class ConceptFolds:
    """The probe's concepts as cells, with each cell's area in each fold."""

    def __init__(
        self,
        concepts: ConceptMatrix,
        example_folds: IntArray,
        map_shape: tuple[int, int],
        groups: IntArray,
        seed: int,
    ) -> None:
        self.cell_index, region_cells = build_cell_index(concepts.matrix)
        self.pixel_map = build_pixel_cell_map(concepts, region_cells, example_folds, map_shape)
        self.fold_areas = compute_cell_areas(
            self.pixel_map, FOLD_COUNT + 1, len(self.cell_index.concept_starts) - 1
        )
        self.train_mask = example_folds < FOLD_COUNT
        self.train_areas = compute_search_areas(self.cell_index, self.fold_areas[:FOLD_COUNT].sum(0))
        self.fold_train_areas = [
            compute_search_areas(self.cell_index, self.train_areas.cell_areas - areas)
            for areas in self.fold_areas[:FOLD_COUNT]
        ]
        self.total_train_area = int(self.train_areas.cell_areas.sum())
        self.shuffle_plan = None if self.train_mask.all() else plan_shuffles(~self.train_mask, groups, seed)


class ActiveCells(NamedTuple):
    """The cells in which a unit exceeds its threshold, and a sample of its held-out hits."""

    cells: IntArray
    counts: IntArray  # folds x those cells
    sampled_points: IntArray


@dataclass
class FormulaSelector:
    """Explains one unit at a time. It has scratch buffers, so each thread needs its own instance."""

    folds: ConceptFolds

    def __post_init__(self) -> None:
        cell_count = self.folds.fold_areas.shape[1]
        self._count_buffer = np.zeros((cell_count, FOLD_COUNT + 1), np.int64)
        self._hit_buffer = np.zeros(cell_count, np.int64)
        self._membership_buffer = np.zeros(cell_count, bool)

    def find_active_cells(self, unit: UnitActivations, threshold: float) -> ActiveCells:
        points = np.empty((MAX_SAMPLED_POINTS, 3), np.int64)
        cells, counts, point_count = count_active_pixels(
            self.folds.pixel_map, *unit, np.float32(threshold), self._count_buffer, points
        )
        return ActiveCells(cells, counts, points[:point_count])

    @contextmanager
    def _scatter_counts(self, cells: IntArray, counts: IntArray) -> Iterator[IntArray]:
        """Yield `counts` as a dense array over all cells."""
        self._hit_buffer[cells] = counts
        yield self._hit_buffer
        self._hit_buffer[cells] = 0

    def _compute_ious(self, formulas: Any, areas: IntArray, hits: IntArray, counts: IntArray) -> list[float]:
        total = int(counts.sum())
        overlaps = (_compute_overlap(self.folds.cell_index, formula, areas, hits) for formula in formulas)
        return [intersection / max(area + total - intersection, 1) for intersection, area in overlaps]

    def _compute_kappas(self, hits: ActiveCells, length: int, width: int) -> NDArray[np.float64]:
        """Return the cross-validated Cohen's kappa of each length. IoU would favor a low threshold."""
        folds = self.folds
        intersection, area = np.sum(
            [
                _compute_fold_scores(
                    folds.cell_index,
                    train_areas,
                    folds.fold_areas[fold],
                    *hits[:2],
                    fold,
                    self._hit_buffer,
                    length,
                    width,
                )
                for fold, train_areas in enumerate(folds.fold_train_areas)
            ],
            0,
        )
        total = int(hits.counts[:FOLD_COUNT].sum())
        expected_intersection = area * (total / folds.total_train_area)
        kappas: NDArray[np.float64] = (intersection - expected_intersection) / np.maximum(
            (area + total) / 2 - expected_intersection, 1e-9
        )
        return kappas

    def _select_length(self, hits: ActiveCells, options: SearchOptions) -> tuple[float, int]:
        """Return the cross-validated kappa of the best length, and that length."""
        if options.length:
            return self._compute_kappas(hits, options.length, options.beam_width)[-1], options.length
        for max_length in (
            DEFAULT_LENGTH,
            MAX_OPTIMAL_LENGTH if options.method == "optimal" else MAX_AUTO_LENGTH,
        ):
            penalties = MIN_GAIN_PER_TERM * np.arange(max_length)
            scores = self._compute_kappas(hits, max_length, options.beam_width) - penalties
            if (length := int(scores.argmax()) + 1) < max_length:
                break
        return scores[length - 1] + MIN_GAIN_PER_TERM * (length - 1), length

    def _select_threshold(
        self, unit: UnitActivations, thresholds: list[float], options: SearchOptions
    ) -> tuple[float, ActiveCells, int]:
        """Return the best of `thresholds`, its active cells, and its formula length."""
        hits_by_threshold = {
            threshold: self.find_active_cells(unit, threshold) for threshold in sorted(thresholds)
        }
        if len(hits_by_threshold) == 1 and (options.length or options.method == "compexp"):
            return *hits_by_threshold.popitem(), options.length or DEFAULT_LENGTH
        choices = {
            threshold: self._select_length(hits, options) for threshold, hits in hits_by_threshold.items()
        }
        # Among near ties, the lowest threshold explains the most activations.
        min_kappa = max(choices.values())[0] - MIN_GAIN_PER_TERM
        threshold = next(threshold for threshold, (kappa, _) in choices.items() if kappa >= min_kappa)
        return threshold, hits_by_threshold[threshold], choices[threshold][1]

    def explain_unit(self, unit: UnitActivations, options: SearchOptions) -> FormulaResult | None:
        """Select and test a formula for `unit`. Return None if its activation is constant."""
        folds = self.folds
        is_published = options.method == "compexp"
        if not (thresholds := propose_thresholds(unit, folds.train_mask, options.quantile, is_published)):
            return None
        threshold, hits, length = self._select_threshold(unit, thresholds, options)
        counts = hits.counts[:FOLD_COUNT].sum(0)
        curve_length = options.length or DEFAULT_LENGTH
        with self._scatter_counts(hits.cells, counts) as dense_hits:
            search_inputs = folds.cell_index, folds.train_areas, hits.cells, dense_hits
            formulas = beam_search(
                *search_inputs, max(length, curve_length), options.beam_width, not is_published
            )
            train_ious = self._compute_ious(formulas, folds.train_areas.cell_areas, dense_hits, counts)
            if not options.length and train_ious[-1] == 1:
                length = len(formulas)  # accept an exact fit, even on a concept too rare to span two folds
            formula = formulas[length - 1][formulas[length - 1] >= 0]
            if options.method == "optimal" and len(formula):
                formula = optimal_search(folds.cell_index, folds.train_areas, dense_hits, formula, length)
            formula = simplify_formula(folds.cell_index, formula)
            [iou] = self._compute_ious([formula], folds.train_areas.cell_areas, dense_hits, counts)
        with self._scatter_counts(hits.cells, hits.counts[FOLD_COUNT]) as dense_hits:
            held_out_ious = self._compute_ious(
                formulas[:curve_length], folds.fold_areas[FOLD_COUNT], dense_hits, hits.counts[FOLD_COUNT]
            )
        return FormulaResult(
            threshold,
            formula,
            iou,
            self.run_permutation_test(hits, formula),
            [*zip(train_ious, held_out_ious, strict=False)],
        )

    def run_permutation_test(self, hits: ActiveCells, formula: Formula) -> PermutationTestResult | None:
        """Compare the held-out IoU with that of shuffled examples. Return None if nothing is held out."""
        folds = self.folds
        if folds.shuffle_plan is None:
            return None
        with self._scatter_counts(hits.cells, hits.counts[FOLD_COUNT]) as dense_hits:
            [iou] = self._compute_ious(
                [formula], folds.fold_areas[FOLD_COUNT], dense_hits, hits.counts[FOLD_COUNT]
            )
        formula_cells = list_formula_cells(folds.cell_index, formula)
        area = int(folds.fold_areas[FOLD_COUNT][formula_cells].sum())
        total = int(hits.counts[FOLD_COUNT].sum())
        if not area or not total:
            return PermutationTestResult(0.0, 0.0, 1.0)
        self._membership_buffer[formula_cells] = True
        counts = count_shuffled_hits(
            folds.pixel_map, self._membership_buffer, hits.sampled_points, folds.shuffle_plan
        )
        self._membership_buffer[formula_cells] = False
        intersections = np.minimum(counts[1:] * (total / len(hits.sampled_points)), area)
        return PermutationTestResult(
            iou,
            float(np.mean(intersections / (area + total - intersections))),
            float(np.mean(counts >= counts[0])),
        )
