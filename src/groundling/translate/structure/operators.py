"""Test whether negation, disjunction and conjunction are linear maps (Andreas and Klein, 2017)."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from groundling.data.array_types import BoolArray, Float32Array, IntArray
from groundling.reporting.sections import ScatterPlot
from groundling.translate.reporting import project_to_2d

OPERATOR_NAMES = {"not": "negation", "or": "disjunction", "and": "conjunction"}
OPERATOR_FUNCTIONS: dict[str, Callable[[Any, Any], Any]] = {
    "not": lambda operand, _: ~operand,
    "or": np.logical_or,
    "and": np.logical_and,
}
MAX_MEANINGS = 300
MAX_EXAMPLES = 1000
FOLD_COUNT = 10
MAX_PLOTTED_CASES = 2
MAX_POINTS_PER_CASE = 20


class OperatorExamples(NamedTuple):
    """Message indices of operands and results. For negation, `first` and `second` are equal."""

    first: IntArray
    second: IntArray
    result: IntArray
    cases: IntArray  # equal for examples whose operands have the same meanings


def fit_least_squares(inputs: Float32Array, outputs: Float32Array, ridge: float = 0.0) -> Float32Array:
    """Return the matrix that maps `inputs` to `outputs`. `ridge` is relative to the inputs' mean square."""
    gram = inputs.T.astype(float) @ inputs
    gram += ridge * np.trace(gram) / len(gram) * np.eye(len(gram))
    return (np.linalg.pinv(gram, 1e-10, hermitian=True) @ inputs.T @ outputs).astype("f")  # type: ignore[no-any-return]


def sample_operator_examples(
    operator: str, tables: BoolArray, rng: np.random.Generator
) -> OperatorExamples | None:
    """Sample messages whose truth `tables` are related by `operator`, or None with under four cases."""
    messages_by_meaning: dict[bytes, list[int]] = {}
    for index, table in enumerate(tables):
        messages_by_meaning.setdefault(table.tobytes(), []).append(index)
    frequent_groups = sorted(messages_by_meaning.values(), key=len, reverse=True)[:MAX_MEANINGS]
    cases = [
        (first_group, second_group, result)
        for index, first_group in enumerate(frequent_groups)
        for second_group in ([first_group] if operator == "not" else frequent_groups[:index])
        if (
            result_table := OPERATOR_FUNCTIONS[operator](tables[first_group[0]], tables[second_group[0]])
        ).any()
        and (result := messages_by_meaning.get(result_table.tobytes()))
        not in (None, first_group, second_group)
    ]
    if len(cases) < 4:
        return None
    case_indices = np.resize(rng.permutation(len(cases)), MAX_EXAMPLES)
    first, second, result = np.array(
        [[group[rng.integers(len(group))] for group in cases[index]] for index in case_indices]
    ).T
    return OperatorExamples(first, first if operator == "not" else second, result, case_indices)


def predict_held_out(messages: Float32Array, examples: OperatorExamples) -> Float32Array:
    """Predict each example's result with a linear map that was fitted on other meanings."""
    inputs = (messages[examples.first] + messages[examples.second]) / 2
    folds = examples.cases % FOLD_COUNT
    predicted = np.empty_like(inputs)
    for is_test in (folds == fold for fold in np.unique(folds)):
        predicted[is_test] = inputs[is_test] @ fit_least_squares(
            inputs[~is_test], messages[examples.result[~is_test]], 1e-3
        )
    return predicted


def plot_operator(
    operator: str, names: Sequence[Sequence[str]], groups: Sequence[Sequence[Float32Array]]
) -> ScatterPlot:
    """Plot the input, true result and predicted messages, which are the three arrays of each group."""
    series = [
        (points[:MAX_POINTS_PER_CASE], label, series_id)
        for (input_name, result_name), group in zip(names, groups, strict=True)
        for series_id, (points, label) in enumerate(
            zip(group, (input_name, result_name, f"predicted: {result_name}"), strict=True)
        )
    ]
    labels = [label if index == 0 else "" for points, label, _ in series for index in range(len(points))]
    series_ids = [series_id for points, _, series_id in series for _ in points]
    caption = "On two principal components: inputs in blue, true results in orange, predictions in green."
    points = project_to_2d(np.vstack([points for points, _, _ in series]))
    return ScatterPlot(
        OPERATOR_NAMES[operator].capitalize(), caption, labels, [False] * len(labels), points, series_ids
    )
