"""The meanings of a log's messages, theories of those meanings, and logical operators, with controls."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from groundling.data.array_types import BoolArray, Float32Array, IntArray
from groundling.data.schema import Row
from groundling.reporting.sections import Heatmap, Section
from groundling.runtime.progress import track_progress
from groundling.translate.logs import Cells, compute_cell_keys, take_cells, to_list
from groundling.translate.message_encoders import to_vectors
from groundling.translate.overlap import compute_squared_distances
from groundling.translate.structure import operators
from groundling.translate.structure.derivations import (
    OPERATORS,
    Tree,
    evaluate_derivation,
    format_derivation,
    iterate_leaves,
)
from groundling.translate.structure.meanings import FittedFormula, Listener, SceneIndex, compute_agreement

type Measures = dict[str, float]

MAX_MESSAGES = 2000
MAX_TEST_SCENES = 10
RANDOM_ASSIGNMENT_COUNT = 512
MAX_DISPLAYED_MESSAGES = 40
MIN_FORMULA_IOU = 0.8
THEORIES = ("random", "literal", "logical")
LEVELS = ("objects", "scenes", "tables")


class ListenerChoices(NamedTuple):
    scenes: list[IntArray]
    choices: list[BoolArray]

    def concatenate_scenes(self) -> tuple[IntArray, BoolArray]:
        return np.concatenate(self.scenes), np.concatenate(self.choices)


@dataclass
class LogicAnalyzer:
    """Analyzes messages as logical formulas over the objects that a listener accepts.

    `trees` and `choices` have one item per row of `messages`. A `message_index` refers to
    `unique_messages`.
    """

    messages: Cells
    trees: Sequence[Tree] | None
    scenes: SceneIndex | None
    choices: Sequence[BoolArray] | None
    listener: Listener | None
    seed: int

    @cached_property
    def rows_by_message(self) -> list[list[int]]:
        """The shuffled row indices of each distinct message, with the most frequent message first."""
        rows = defaultdict(list)
        keys = compute_cell_keys(self.messages)
        for row_index in np.random.default_rng(self.seed).permutation(len(keys)).tolist():
            rows[keys[row_index]].append(row_index)
        return sorted(rows.values(), key=len, reverse=True)[:MAX_MESSAGES]

    @cached_property
    def unique_messages(self) -> Cells:
        return take_cells(self.messages, np.array([rows[0] for rows in self.rows_by_message]))

    @property
    def has_meanings(self) -> bool:
        return self.scenes is not None and (self.choices is not None or self.listener is not None)

    @cached_property
    def _listener_scores(self) -> tuple[list[Float32Array], float]:
        """The listener's object scores for each message, and the threshold for probabilities or logits."""
        assert self.scenes and self.listener
        scores = [
            self.scenes.query_listener(self.listener, message)
            for message in track_progress(self.unique_messages, "Listening")
        ]
        return scores, 0.5 if np.min(scores) >= 0 and np.max(scores) <= 1 else 0

    @cached_property
    def _listener_acceptances(self) -> list[BoolArray] | None:
        return (
            [scores > self._listener_scores[1] for scores in self._listener_scores[0]]
            if self.listener
            else None
        )

    def _collect_choices(self, message_index: int, rows: Sequence[int]) -> ListenerChoices:
        assert self.scenes
        scenes = [self.scenes.object_ids_by_row[row] for row in rows]
        if self._listener_acceptances:
            return ListenerChoices(
                scenes, [self._listener_acceptances[message_index][scene] for scene in scenes]
            )
        assert self.choices
        return ListenerChoices(scenes, [self.choices[row] for row in rows])

    def _collect_acceptances(self, message_index: int) -> tuple[IntArray, BoolArray]:
        """Return the id of every object that was presented with a message, and whether it was accepted."""
        if self._listener_acceptances:
            return np.arange(len(self._listener_acceptances[message_index])), self._listener_acceptances[
                message_index
            ]
        return self._collect_choices(message_index, self.rows_by_message[message_index]).concatenate_scenes()

    @cached_property
    def formulas(self) -> list[FittedFormula]:
        assert self.scenes
        return [
            self.scenes.fit_formula(*self._collect_acceptances(message_index))
            for message_index in track_progress(range(len(self.rows_by_message)), "Formulas")
        ]

    def _iterate_acceptance_rates(self) -> Iterator[Float32Array]:
        """Yield each message's acceptance rate for each object, or NaN if it was never presented."""
        assert self.scenes
        for object_ids, is_accepted in map(self._collect_acceptances, range(len(self.rows_by_message))):
            presentation_counts, acceptance_counts = (
                np.bincount(object_ids, weights, len(self.scenes.objects)) for weights in (None, is_accepted)
            )
            yield (acceptance_counts / np.where(presentation_counts, presentation_counts, np.nan)).astype("f")

    def build_meaning_rows(self) -> list[Row]:
        assert self.scenes
        return [
            {
                "message": message,
                "count": len(rows),
                "formula": formula.text,
                "iou": round(formula.iou, 3),
                "accepts": take_cells(self.scenes.objects, np.flatnonzero(acceptance_rates > 0.5)),
                "rejects": take_cells(self.scenes.objects, np.flatnonzero(acceptance_rates <= 0.5)),
            }
            for message, rows, formula, acceptance_rates in zip(
                to_list(self.unique_messages),
                self.rows_by_message,
                self.formulas,
                self._iterate_acceptance_rates(),
                strict=True,
            )
        ]

    def plot_truth_tables(self) -> Section:
        heatmap_rows = [
            np.nan_to_num(2 * acceptance_rates[:400] - 1)
            for acceptance_rates, _ in zip(
                self._iterate_acceptance_rates(), range(MAX_DISPLAYED_MESSAGES), strict=False
            )
        ]
        labels = [formula.text for formula in self.formulas[:MAX_DISPLAYED_MESSAGES]]
        caption = "A row for each message, named by its formula, and a column for each object. Red is yes."
        return Heatmap("Truth tables", caption, labels, [False] * len(labels), np.array(heatmap_rows))

    @cached_property
    def _derivation_tables(self) -> BoolArray | None:
        """The truth table of each message's derivation, or None if a primitive is not an attribute.

        The tables are over the objects, or over random assignments if the log has no scenes.
        """
        if self.trees is None:
            return None
        trees = [self.trees[rows[0]] for rows in self.rows_by_message]
        rng = np.random.default_rng(0)
        names = sorted({leaf for tree in trees for leaf in iterate_leaves(tree)} - {*OPERATORS})
        primitives = (
            self.scenes.primitives
            if self.scenes
            else {name: rng.random(RANDOM_ASSIGNMENT_COUNT) < 0.5 for name in names}
        )
        try:
            return np.array([evaluate_derivation(tree, primitives) for tree in trees])
        except KeyError:
            return None

    def evaluate_theories(self, shuffled: bool) -> Measures:
        """Fit each theory on half of a message's scenes, and return its agreement on other scenes.

        With `shuffled`, it is tested on the scenes of another message, as a control.
        """
        assert self.scenes
        rng = np.random.default_rng(self.seed)
        object_count = len(self.scenes.objects)
        theories = []
        test_choices = []
        for message_index, rows in enumerate(self.rows_by_message):
            train_count = (len(rows) + 1) // 2
            test_rows = (
                rng.integers(len(self.messages), size=MAX_TEST_SCENES).tolist()
                if self._listener_acceptances
                else rows[train_count:]
            )
            if test_rows:
                object_ids, is_accepted = self._collect_choices(
                    message_index, rows[:train_count]
                ).concatenate_scenes()
                logical_theory = (
                    self.scenes.fit_formula(object_ids, is_accepted).truth_table
                    if self._derivation_tables is None
                    else self._derivation_tables[message_index]
                )
                theories.append(
                    (
                        rng.random(object_count) < 0.5,
                        np.isin(range(object_count), object_ids[is_accepted]),
                        logical_theory,
                    )
                )
                test_choices.append(self._collect_choices(message_index, test_rows[:MAX_TEST_SCENES]))
        order = rng.permutation(len(test_choices)) if shuffled else range(len(test_choices))
        scores = [
            [compute_agreement(theory, *choices) for theory in theories[message_index]]
            for message_index, choices in zip(order, test_choices, strict=True)
        ]
        names = [f"{theory}_theory_{level}" for theory in THEORIES for level in LEVELS]
        return dict(zip(names, np.mean(scores, 0).ravel().tolist(), strict=True)) if scores else {}

    def _compute_accuracy(
        self, predicted: Float32Array, vectors: Float32Array, tables: BoolArray, expected_indices: IntArray
    ) -> float:
        """Return the fraction of `predicted` messages whose meaning is `tables[expected_indices]`.

        A message's meaning comes from the listener, or else from the nearest of `vectors`.
        """
        if self.scenes and self.listener:
            predicted_tables = (
                np.array([self.scenes.query_listener(self.listener, message) for message in predicted])
                > self._listener_scores[1]
            )
        else:
            predicted_tables = tables[compute_squared_distances(predicted, vectors).argmin(1)]
        return float((predicted_tables == tables[expected_indices]).all(1).mean())

    def evaluate_operators(self) -> Iterator[tuple[Measures, Measures, Section]]:
        """Yield the measures, controls and plot of each operator that has enough examples."""
        vectors = to_vectors(self.unique_messages)
        if self._derivation_tables is not None and self.trees:
            tables = self._derivation_tables
            names = [format_derivation(self.trees[rows[0]]) for rows in self.rows_by_message]
        elif self.has_meanings:
            retained_indices = [
                index for index, formula in enumerate(self.formulas) if formula.iou >= MIN_FORMULA_IOU
            ]
            vectors = vectors[retained_indices]
            tables = np.array([self.formulas[index].truth_table for index in retained_indices])
            names = [self.formulas[index].text for index in retained_indices]
        else:
            return
        rng = np.random.default_rng(self.seed)
        for operator, name in operators.OPERATOR_NAMES.items():
            if (examples := operators.sample_operator_examples(operator, tables, rng)) is None:
                continue
            first, second, result, cases = examples
            inputs = (vectors[first] + vectors[second]) / 2
            predicted = operators.predict_held_out(vectors, examples)
            permutation = rng.permutation(len(first))
            control_predictions = operators.predict_held_out(
                vectors, examples._replace(result=result[permutation])
            )
            scores, controls = (
                {
                    key: self._compute_accuracy(outputs, vectors, tables, result)
                    for key, outputs in zip((name, f"{name}_identity"), pair, strict=True)
                }
                for pair in ((predicted, inputs), (control_predictions, inputs[permutation]))
            )
            plotted_cases = [
                np.flatnonzero(cases == case) for case in np.unique(cases)[: operators.MAX_PLOTTED_CASES]
            ]
            labels = [
                (
                    ", ".join(dict.fromkeys([names[first[case_rows[0]]], names[second[case_rows[0]]]])),
                    names[result[case_rows[0]]],
                )
                for case_rows in plotted_cases
            ]
            yield (
                scores,
                controls,
                operators.plot_operator(
                    operator,
                    labels,
                    [
                        (inputs[case_rows], vectors[result[case_rows]], predicted[case_rows])
                        for case_rows in plotted_cases
                    ],
                ),
            )
