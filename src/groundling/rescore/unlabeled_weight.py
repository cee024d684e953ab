"""The prior's weight, estimated from the scores when there are too few labels to fit it.

The model is: logits = temperature * (evidence that ignores the context) + included weight * lift.
The weight to add is that which the evidence supports, on the scale of the logits, less the included weight.
"""

from typing import Any

import numpy as np
from scipy import sparse

from groundling.core.metrics import softmax
from groundling.data.array_types import BoolArray, Float32Array
from groundling.rescore.score_table import MIN_LOG_SCORE

MAX_WEIGHT = 0.5
WEIGHT_GRID = np.linspace(0, 1, 11, dtype="f")
LOG_SCALE_GRID = np.linspace(-1, 1, 7, dtype="f")
LOG_SCALE_VARIANCE = 0.25  # the variance of the Gaussian prior on the log scale
CONFOUNDING_VARIANCE = 0.09  # of a slope, where labels' base rates and similarities are not controlled
MAX_SPURIOUS_WEIGHT = 0.15  # the included weight that a classifier may show without using the context
ZERO_LOGIT = MIN_LOG_SCORE + 1  # a lower logit represents a score of 0
MAX_LOGIT = 12.0  # a sigmoid score of exactly 1 is rounded, and would be an outlier


def _center_rows(values: Float32Array, mask: BoolArray) -> Float32Array:
    means = values.sum(1, keepdims=True, where=mask) / mask.sum(1, keepdims=True, dtype="f").clip(1)
    return np.where(mask, values - means, 0)


def _center_strata(values: Float32Array, strata: Any) -> Float32Array:
    """Return `values` minus each row's mean, and minus each label's mean in each of `strata`."""
    membership = sparse.csr_array((np.ones(len(strata), "f"), (strata, np.arange(len(strata)))))
    values = values - values.mean(1, keepdims=True)
    means = membership @ values / membership.sum(1).clip(1)[:, None]
    residuals: Float32Array = values - means[strata]
    return residuals


def _fit_slope(
    logits: Float32Array, lifts: Float32Array, is_uncensored: BoolArray, row_weights: Any
) -> tuple[float, float]:
    """Regress centred `logits` on centred `lifts`, and return the slope and its row-clustered variance.

    A censored logit does not respond to its lift, so only the others count in the denominator.
    """
    squares = row_weights * np.vecdot(lifts, lifts * is_uncensored)
    products = row_weights * np.vecdot(lifts, logits)
    if (total := squares.sum()) < 1e-3:
        return 0, np.inf
    slope = products.sum() / total
    # The second term is a floor, since few rows understate their own error, and one row shows none.
    errors = (products - slope * squares) ** 2 / row_weights + squares**2 / 10
    return float(slope), float(errors.sum() / total**2)


def estimate_included_weight(logits: Float32Array, lifts: Float32Array, row_weights: Any) -> float:
    """Estimate the weight at which `logits` already include `lifts`.

    A classifier that uses the context shifts every label's logit by its lift, even where the label is
    improbable. One that ignores it does not, among rows with the same best label. Where few such rows differ
    in their context, the slope among each row's other labels decides. A score that is unlisted or zero is
    censored at its row's lowest other score.
    """
    is_measured = logits > ZERO_LOGIT
    thresholds = logits.min(1, keepdims=True, where=is_measured, initial=MAX_LOGIT)
    is_uncensored = (logits > thresholds) | is_measured.all(1, keepdims=True)
    logits = logits.clip(thresholds, MAX_LOGIT)
    weight = 0.0
    for _ in range(2):  # the best labels depend on the context until the first estimate is removed
        best_labels = np.where(is_measured, logits - weight * lifts, -np.inf).argmax(1)
        within_slope, within_variance = _fit_slope(
            _center_strata(logits, best_labels),
            _center_strata(lifts, best_labels),
            is_uncensored,
            row_weights,
        )
        # Two other labels fit any slope exactly.
        is_other = (np.arange(logits.shape[1]) != best_labels[:, None]) & (logits.shape[1] > 3)
        pooled_slope, pooled_variance = _fit_slope(
            _center_rows(logits, is_other), _center_rows(lifts, is_other), is_uncensored, row_weights
        )
        precisions = 1 / np.array([within_variance, pooled_variance + CONFOUNDING_VARIANCE, 1])
        weight = max(float(np.average([within_slope, pooled_slope, 0], weights=precisions)), 0)
    return weight


def _find_matching_weight(logits: Float32Array, lifts: Float32Array, row_weights: Any) -> float:
    """Return the lowest weight at which the best labels depend on the context as the prior predicts."""
    base_rates = row_weights @ softmax(logits)
    expected_lift = row_weights @ np.vecdot(softmax(np.log(base_rates.clip(1e-30)) + lifts), lifts)
    for weight in WEIGHT_GRID * MAX_WEIGHT:
        best_labels = (logits + weight * lifts).argmax(1)
        if row_weights @ lifts[np.arange(len(lifts)), best_labels] >= expected_lift:
            return float(weight)
    return MAX_WEIGHT


def estimate_missing_weight(
    logits: Float32Array, lifts: Float32Array, targets: BoolArray, row_weights: Any, included_weight: float
) -> float:
    """Estimate the prior weight that `logits` lack, from how well the prior predicts each context's scores.

    The likelihood of the contexts identifies the weight and the temperature together. For a row with any
    of `targets`, those replace its scores.
    """
    is_labeled = targets.any(1)
    label_probabilities = targets[is_labeled] / targets[is_labeled].sum(1, keepdims=True)
    log_posterior = np.empty((len(LOG_SCALE_GRID), len(WEIGHT_GRID)))
    for row, log_scale in enumerate(LOG_SCALE_GRID):
        probabilities = softmax(np.exp(log_scale) * (logits - included_weight * lifts))
        base_rates = (row_weights @ probabilities / row_weights.sum()).astype("f")
        probabilities[is_labeled] = label_probabilities
        for column, weight in enumerate(WEIGHT_GRID):
            ratios = np.exp(weight * lifts)
            likelihood = row_weights @ np.log(np.vecdot(probabilities, ratios) / (ratios @ base_rates))
            log_posterior[row, column] = likelihood - log_scale**2 / (2 * LOG_SCALE_VARIANCE)
    posterior = softmax(log_posterior.ravel()).reshape(log_posterior.shape)
    supported_weight = posterior.sum(0) @ WEIGHT_GRID
    scale = np.exp(posterior.sum(1) @ LOG_SCALE_GRID)
    # A low scale flattens the likelihood, so a wrong prior must also pass with the scores as they are.
    untempered_weight = softmax(log_posterior[np.abs(LOG_SCALE_GRID).argmin()]) @ WEIGHT_GRID
    max_weight = min(supported_weight, untempered_weight, MAX_WEIGHT)
    if included_weight > MAX_SPURIOUS_WEIGHT and (logits <= ZERO_LOGIT).any(1).mean() > 0.5:
        # Which labels a top-k list holds depends on the context, and subtracting the lifts cannot undo that.
        max_weight = min(max_weight, _find_matching_weight(logits, lifts, row_weights))
    return float(np.clip(supported_weight / scale - included_weight, 0, max_weight))
