"""The Explainer: a formula over concepts for each unit (Mu and Andreas, 2020), tested on held-out data."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, Self

import numpy as np

from groundling.core.unit_job import ActivationsByLayer, UnitJob
from groundling.data.activations import UnitActivations, UnitBlock
from groundling.data.array_types import IntArray
from groundling.data.schema import Row
from groundling.errors import InputError
from groundling.explain.concept_sources import ConceptSources
from groundling.explain.concepts import ConceptMatrix
from groundling.explain.formula_selection import (
    FOLD_COUNT,
    MAX_OPTIMAL_LENGTH,
    ConceptFolds,
    FormulaResult,
    FormulaSelector,
    PermutationTestResult,
    SearchOptions,
)
from groundling.explain.text_concepts import extract_concept_word
from groundling.reporting.report import Report
from groundling.reporting.sections import LineChart, Section
from groundling.runtime.progress import Deadline
from groundling.units.formulas import AND_NOT, Formula, NamedTerms, format_formula
from groundling.units.probe_dataset import LayerActivations, split_held_out
from groundling.units.significance import SIGNIFICANCE_LEVEL
from groundling.units.unit_blocks import map_unit_blocks

MAX_FORMULA_LENGTH = 20
MAX_BEAM_WIDTH = 1_000
OUTPUT_DECIMALS = 6


def _format_test_columns(test_result: PermutationTestResult | None) -> Row:
    values = [round(value, OUTPUT_DECIMALS) for value in test_result] if test_result else [None] * 3
    return dict(zip(("iou_held_out", "iou_shuffled", "p_value"), values, strict=True))


def _is_insignificant(test_result: PermutationTestResult | None) -> bool:
    return test_result is not None and (
        test_result.p_value > SIGNIFICANCE_LEVEL or test_result.iou <= test_result.shuffled_iou
    )


def encode_formula(terms: NamedTerms, concept_indices: Mapping[str, int]) -> Formula:
    return np.array([3 * concept_indices[name] + operator for operator, name in terms], np.int64)


def _test_saved_formula(
    saved_formulas: Sequence[tuple[float, Formula]],
    selector: FormulaSelector,
    index: int,
    unit: UnitActivations,
) -> PermutationTestResult | None:
    threshold, formula = saved_formulas[index]
    return (
        selector.run_permutation_test(selector.find_active_cells(unit, threshold), formula)
        if len(formula)
        else None
    )


@dataclass(kw_only=True, eq=False)
class Explainer(UnitJob):
    """Explain each unit of a network by a logical formula over concepts.

    It also takes the settings of `UnitJob` and `Learner`.

    Args:
        method: `"beam"` chooses each unit's threshold and formula length by cross-validation. `"optimal"`
            also proves that no formula of that length fits better. `"compexp"` is the published search,
            with its threshold and length.
        top: The number of top-activating examples to list for each unit.
        length: The maximum number of concepts in a formula. None chooses it for each unit.
        beam: The width of the beam search.
        quantile: The quantile of a unit's activations above which it is active. None chooses a threshold
            for each unit.
    """

    name: ClassVar[str] = "explain"
    methods: ClassVar[tuple[str, ...]] = ("beam", "optimal", "compexp")
    scores: ClassVar[tuple[str, ...]] = ("iou_held_out", "iou_shuffled", "iou")
    _has_distinct_concepts: ClassVar[bool] = True

    method: str = "beam"
    top: int = 5
    length: int | None = None
    beam: int = 5
    quantile: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        max_length = MAX_OPTIMAL_LENGTH if self.method == "optimal" else MAX_FORMULA_LENGTH
        if self.length is not None and not 1 <= self.length <= max_length:
            raise InputError(f"length is {self.length}; give 1 to {max_length} for the method {self.method}")
        if not 1 <= self.beam <= MAX_BEAM_WIDTH:
            raise InputError(f"beam must be between 1 and {MAX_BEAM_WIDTH:,}, got {self.beam}")
        if self.quantile is not None and not 0 < self.quantile < 1:
            raise InputError(f"quantile must be strictly between 0 and 1, got {self.quantile}")

    def fit(self, probe: Any, concepts: Any = None, activations: Any = None) -> Self:
        """Find a formula for every unit, and test it on held-out examples.

        Args:
            probe: Images, rows of text, a table of concepts, or a generator's input vectors.
            concepts: One or more COCO files, directories of label maps, or tables.
            activations: Precomputed activations on `probe`, used instead of `network`.

        Returns:
            This explainer, whose `rows` hold the results.

        Raises:
            InputError: If an input is invalid. The explainer is then unchanged.
        """
        return self._fit_atomically(probe, concepts=concepts, activations=activations)

    def analyse(self, probe: Any, concepts: Any = None) -> Report:
        """Correlate IoU with accuracy, and attack the network with edits built from the formulas.

        Args:
            probe: The examples, as for `fit`. The correlation needs their class labels.
            concepts: Their concepts, as for `fit`.

        Returns:
            A report of the correlation, and of each attack's success beside a random control.
        """
        from groundling.explain.analysis import build_analysis_report

        sources, layers = self._load_inputs(probe, {"concepts": concepts}, Deadline())
        formulas = {
            index: terms
            for index, terms in enumerate(self._metadata["formulas"])
            if self._results.phrase_weights[index]
        }
        return build_analysis_report(self, formulas, sources, layers)

    def _load_inputs(
        self, probe_data: Any, data: Mapping[str, Any], deadline: Deadline
    ) -> tuple[ConceptSources, ActivationsByLayer]:
        activations = data.get("activations")
        sources = ConceptSources(
            data.get("concepts"), self.encoding, self.workers, self._metadata.get("definitions")
        )
        sources.uses_paper_settings = self.method == "compexp"
        probe = self._load_probe(probe_data)
        probe = sources.filter_annotated_images(
            self._shuffle_if_time_limited(probe) if activations is None else probe, activations is None
        )
        layers, network = self._load_activations(probe, activations, deadline.take_fraction(0.4))
        sources.encoder = self._create_sentence_encoder()
        if sources.needs_image_text_encoder(next(iter(layers.values())).probe):
            model = self._load_image_text_encoder()
            sources.detect_concepts(
                model,
                self._list_candidate_phrases(model, network),
                next(iter(layers.values())).probe,
                deadline.take_fraction(0.7),
            )
        return sources, layers

    def _map_units[Result](
        self,
        layer: LayerActivations,
        concepts: ConceptMatrix,
        example_folds: IntArray,
        function: Callable[[FormulaSelector, int, UnitActivations], Result],
    ) -> list[Result]:
        """Call `function` on each unit of `layer` in parallel. The fold `FOLD_COUNT` is held out."""
        probe, activations, _ = layer
        shape = activations.map_shape if probe.images else (1, 1)
        if shape != activations.map_shape:
            raise InputError("these activations are maps, and the probe has no photos; give examples x units")
        groups = probe.get_group_ids() if probe.is_sequential else np.arange(len(probe))
        folds = ConceptFolds(concepts, example_folds, shape, groups, self.seed)

        def process_block(block: UnitBlock) -> list[Result]:
            selector = FormulaSelector(folds)
            return [function(selector, index, unit) for index, unit in block]

        return map_unit_blocks(process_block, activations, self.workers, "Blocks of units")

    def _fit_units(self, probe_data: Any, data: Mapping[str, Any]) -> None:
        deadline = Deadline.from_minutes(self.minutes)
        sources, layers = self._load_inputs(probe_data, data, deadline)
        options = SearchOptions(self.method, self.length, self.beam, self.quantile)
        curves = []
        self._metadata |= {"formulas": []}

        def explain_unit(selector: FormulaSelector, index: int, unit: UnitActivations) -> FormulaResult | str:
            if index and deadline.is_expired:
                return "there was no time for it"
            return selector.explain_unit(unit, options) or "it never changes"

        for name, layer in layers.items():
            concepts = sources.get_concepts(layer)
            is_held_out, group_ranks = split_held_out(
                layer.probe.get_group_ids(), self.held_out, self.seed, self._fold_index
            )
            results = self._map_units(
                layer, concepts, np.where(is_held_out, FOLD_COUNT, group_ranks % FOLD_COUNT), explain_unit
            )
            curves += [result.ious_by_length for result in results if isinstance(result, FormulaResult)]
            self._results.add_layer(
                name, layer, [*self._build_rows(results, concepts.names)], self.top, self.workers
            )
        self._results.add_thumbnails(layer, "iou_held_out", self.workers)
        used_concepts = {name for terms in self._metadata["formulas"] for _, name in terms}
        self._metadata["definitions"] = sources.export_definitions(used_concepts)
        self._metadata["revisions"]["encoder"] = sources.encoder.revision
        unit_count = len(self._results.rows)  # as in `summary`, a unit with no formula counts as 0
        self._metadata["by_length"] = (np.sum(curves, 0) / unit_count).T.tolist() if curves else []
        self._metadata["notes"] = [*dict.fromkeys(layer.probe.notes + sources.notes)]
        if not self.held_out:
            self._metadata["notes"].append("Nothing was held out, so these formulas are untested.")

    def _build_rows(
        self, results: Sequence[FormulaResult | str], names: Sequence[str]
    ) -> Iterator[tuple[Row, dict[str, float]]]:
        """Yield each unit's row and phrase weights, and record its formula. A string result is a `note`."""
        for result in results:
            if isinstance(result, str):
                self._metadata["formulas"].append([])
                test_columns = _format_test_columns(
                    PermutationTestResult(0.0, 0.0, 1.0) if self.held_out else None
                )
                yield {"formula": None, "iou": 0.0, **test_columns, "threshold": None, "note": result}, {}
                continue
            terms = [(term % 3, names[term // 3]) for term in result.formula.tolist()]
            self._metadata["formulas"].append(terms)
            note = None
            words = []
            if not terms:
                note = "it is above its threshold in no concept"
            elif _is_insignificant(result.test_result):
                note = "it does not beat its control beyond chance"
            else:
                words = [extract_concept_word(name) for operator, name in terms if operator != AND_NOT]
            row = {
                "formula": None if note else format_formula(result.formula, names),
                "iou": round(result.iou, OUTPUT_DECIMALS),
            }
            row |= _format_test_columns(result.test_result) | {"threshold": result.threshold, "note": note}
            yield row, dict.fromkeys(words, 1 / max(len(words), 1))

    def _score_units(self, probe_data: Any, data: Mapping[str, Any]) -> tuple[list[Row], ActivationsByLayer]:
        rows = self.rows
        formulas = self._metadata["formulas"]
        start = 0
        sources, layers = self._load_inputs(probe_data, data, Deadline())
        for layer in layers.values():
            concepts = sources.get_concepts(layer)
            concept_indices = {name: index for index, name in enumerate(concepts.names)}

            layer_slice = slice(start, start + layer.activations.unit_count)
            saved_formulas = [
                (row["threshold"], encode_formula(terms, concept_indices))
                for row, terms in zip(rows[layer_slice], formulas[layer_slice], strict=True)
            ]
            example_folds = np.full(len(layer.probe), FOLD_COUNT)
            test_results = self._map_units(
                layer, concepts, example_folds, partial(_test_saved_formula, saved_formulas)
            )
            for row, test_result in zip(rows[layer_slice], test_results, strict=True):
                row |= _format_test_columns(test_result) if test_result else {}
            start += layer.activations.unit_count
        return rows, layers

    def _is_validated(self, row: Row) -> bool:
        return row["formula"] is not None and (row["p_value"] or 1) <= SIGNIFICANCE_LEVEL

    def _build_charts(self) -> list[Section]:
        if len(curves := self._metadata["by_length"]) < 2 or len(curves[0]) < 2:
            return []
        lines = {"fitted": curves[0]}
        if self.held_out:
            lines["held out"] = curves[1]
        caption = (
            "The mean over all units, with 0 for one that never changes. "
            "A longer formula always fits better, so judge by the held-out line."
        )
        lengths = range(1, len(curves[0]) + 1)
        return [
            LineChart("IoU against length", caption, "concepts", lengths, lines, None, is_percentage=False)
        ]
