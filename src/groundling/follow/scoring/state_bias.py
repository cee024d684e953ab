"""A log-linear, state-dependent correction to the rule prior, invariant to the identity of symbols."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from groundling.data.array_types import Float64Array
from groundling.follow.scoring.hash_table import KeyArray, WeightArray, combine_hashes
from groundling.follow.scoring.kernels import compute_score_gradients
from groundling.follow.state.views import StateView
from groundling.runtime.jit import jit

WEIGHT_COUNT = 1 << 16
EPOCHS = 3
LEARNING_RATE = 0.1
_FORM_DEPENDENT_DESCRIPTORS = (5, 6, 8)  # descriptor columns that are also hashed with the edit's form


def extract_state_features(view: StateView) -> KeyArray:
    """Return nine categorical features of the sizes, diversity and periodicity of the lines in `view`."""
    lines = [line.cells for line in view.lines]
    lengths = [len(cells) for cells in lines] or [0]
    period = next((shift for shift in (1, 2, 3) if shift < len(lines) and lines[shift:] == lines[:-shift]), 0)
    sizes = len(lines), min(lengths), max(lengths), len(view.get_masks("symbol")), len(set(lines))
    line_count, min_length, max_length, symbol_count, distinct_line_count = (
        size if size < 8 else size.bit_length() + 4 for size in sizes
    )
    length_range = min_length << 8 | max_length
    crossed_features = (
        period << 16 | length_range,
        symbol_count << 8 | max_length,
        line_count << 8 | max_length,
    )
    return np.array(
        [0, line_count, length_range, symbol_count, distinct_line_count, period, *crossed_features], np.int64
    )


@jit
def _compute_weight_indices(state_features: KeyArray, descriptors: KeyArray) -> NDArray[np.int32]:
    """Return each candidate's hashed weight indices, one per pair of a descriptor and a state feature."""
    weight_indices = np.empty((len(descriptors), descriptors.shape[1] * len(state_features)), np.int32)
    for row in range(len(descriptors)):
        for column in range(descriptors.shape[1]):
            descriptor_hash = combine_hashes(
                descriptors[row, 0] + column,
                descriptors[row, column]
                + (descriptors[row, 1] if column in _FORM_DEPENDENT_DESCRIPTORS else 0),
            )
            for feature_index in range(len(state_features)):
                weight_indices[row, column * len(state_features) + feature_index] = (
                    combine_hashes(descriptor_hash, state_features[feature_index] * 16 + feature_index) >> 16
                    & WEIGHT_COUNT - 1
                )
    return weight_indices


@jit
def _sum_weights(weights: WeightArray, weight_indices: NDArray[np.int32]) -> Float64Array:
    sums = np.zeros(len(weight_indices))
    for row in range(len(weight_indices)):
        for index in weight_indices[row]:
            sums[row] += weights[index]
    return sums


@jit
def _take_adagrad_step(
    weights: WeightArray,
    squared_gradient_sums: Float64Array,
    gradient_buffer: Float64Array,
    weight_indices: NDArray[np.int32],
    score_gradients: Float64Array,
) -> None:
    """Update `weights` in place. `gradient_buffer` is scratch space, all zero on entry and on return."""
    for row in range(len(weight_indices)):
        for index in weight_indices[row]:
            gradient_buffer[index] += score_gradients[row]
    for index in weight_indices.ravel():
        if gradient_buffer[index]:
            squared_gradient_sums[index] += gradient_buffer[index] ** 2
            weights[index] += LEARNING_RATE * gradient_buffer[index] / np.sqrt(squared_gradient_sums[index])
            gradient_buffer[index] = 0


def compute_bias(weights: WeightArray, state_features: KeyArray, descriptors: KeyArray) -> Float64Array:
    return _sum_weights(weights, _compute_weight_indices(state_features, descriptors))


def fit_bias_weights(
    examples: Sequence[tuple[KeyArray, KeyArray, Float64Array, NDArray[np.bool_]]],
) -> WeightArray:
    """Fit the weights by AdaGrad. Each example is (state features, descriptors, log priors, correct mask)."""
    weights = np.zeros(WEIGHT_COUNT, np.float32)
    squared_gradient_sums = np.ones(WEIGHT_COUNT)
    gradient_buffer = np.zeros(WEIGHT_COUNT)
    for _ in range(EPOCHS):
        for state_features, descriptors, log_priors, correct_mask in examples:
            weight_indices = _compute_weight_indices(state_features, descriptors)
            score_gradients = compute_score_gradients(
                log_priors + _sum_weights(weights, weight_indices), correct_mask, 1e-9
            )
            _take_adagrad_step(
                weights, squared_gradient_sums, gradient_buffer, weight_indices, score_gradients
            )
    return weights
