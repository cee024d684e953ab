"""Probabilities, confidence intervals and calibration."""

import math
from collections.abc import Sequence
from statistics import NormalDist
from typing import Any

import numpy as np

_Z_SCORE_95 = NormalDist().inv_cdf(0.975)


def softmax(logits: Any) -> Any:
    """Along the last axis. Importing SciPy's takes longer than most runs spend in it."""
    weights = np.exp(logits - logits.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def compute_wilson_interval(success_count: int, count: int) -> tuple[float, float]:
    """Wilson's 95% interval for the rate `success_count / count`."""
    center = success_count + _Z_SCORE_95**2 / 2
    half_width = _Z_SCORE_95 * math.sqrt(success_count * (count - success_count) / count + _Z_SCORE_95**2 / 4)
    denominator = count + _Z_SCORE_95**2
    return max((center - half_width) / denominator, 0.0), min((center + half_width) / denominator, 1.0)


def summarize_accuracy(is_correct: Sequence[bool]) -> dict[str, float]:
    """Return `accuracy`, `accuracy_low` and `accuracy_high`, the last two by Wilson's interval."""
    correct_count = int(sum(is_correct))
    low, high = compute_wilson_interval(correct_count, len(is_correct))
    return {"accuracy": correct_count / len(is_correct), "accuracy_low": low, "accuracy_high": high}


def bootstrap_mean_interval(values: Sequence[float]) -> tuple[float, float]:
    """A 95% bootstrap interval for the mean."""
    means = np.random.default_rng(0).choice(values, (2000, len(values))).mean(axis=1)
    low, high = np.quantile(means, [0.025, 0.975])
    return float(low), float(high)


def summarize_mean(key: str, values: list[float]) -> dict[str, float]:
    """Return the mean of `values` and its bootstrap interval, as `key`, `{key}_low` and `{key}_high`."""
    low, high = bootstrap_mean_interval(values)
    return {key: sum(values) / len(values), f"{key}_low": low, f"{key}_high": high}


def compute_calibration_error(confidences: Sequence[float], is_correct: Sequence[bool]) -> float:
    """The mean gap between confidence and accuracy, over ten bins of confidence."""
    bins = np.minimum(np.multiply(confidences, 10).astype(int), 9)
    return float(np.abs(np.bincount(bins, np.subtract(confidences, is_correct))).sum() / len(is_correct))
