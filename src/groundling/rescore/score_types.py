"""The type of a classifier's scores, detected from all of its rows, and their conversion to one scale.

- `exclusive`: probabilities of labels of which one is true. What a row leaves of 1, as a top-k list does,
  belongs to labels that it does not list.
- `independent`: a probability for each label, as from sigmoids. Any number of labels may be true.
- `relative`: only the ratios within a row are meaningful, as for a softmax's logits.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from groundling.data.array_types import Float32Array
from groundling.errors import InputError
from groundling.rescore.score_table import MIN_LOG_SCORE, ScoreTable

SCORE_TYPES = ("auto", "exclusive", "independent", "relative")
BLOCK_SIZE = 8192
MAX_OUTLIER_FRACTION = 0.01  # of rows, which may contradict a type without changing it
MIN_REMAINDER = 1e-3  # a smaller one is a rounding error
LOW_LOGIT = -2.0
MIN_PLAUSIBLE_LOG_TOTAL = -12.0  # lower log-probabilities are treated as unnormalized log-likelihoods


class _RowStatistics(NamedTuple):
    """Statistics of the rows that have scores, which are unconverted log-probabilities or logits."""

    label_counts: Any
    maxima: Any
    minima: Any
    sums: Any
    log_totals: Any


def _iterate_blocks(scores: Float32Array) -> Iterator[Float32Array]:
    return (scores[start : start + BLOCK_SIZE] for start in range(0, len(scores), BLOCK_SIZE))


def _compute_log_totals(scores: Float32Array) -> Any:
    """Return the log-sum-exp of each row, or 0 for a row with no scores."""
    maxima = np.nan_to_num(scores.max(1, initial=-np.inf), neginf=0)
    return maxima + np.log(np.exp(scores - maxima[:, None]).sum(1).clip(1))


def _compute_row_statistics(block: Float32Array) -> _RowStatistics:
    is_listed = block > -np.inf
    statistics = _RowStatistics(
        is_listed.sum(1),
        block.max(1),
        block.min(1, where=is_listed, initial=np.inf),
        block.sum(1, where=is_listed),
        _compute_log_totals(block),
    )
    return _RowStatistics(*(column[statistics.label_counts > 0] for column in statistics))


def _detect_logit_type(rows: _RowStatistics, tolerances: Any, has_labels: bool) -> str:
    if (rows.minima >= 0).all() and np.mean(np.abs(rows.sums - 100) < 100 * tolerances) > 0.9:
        raise InputError(
            "the scores are percentages and not logits, since each row sums to 100; "
            "divide them by 100, and do not set logits (--logits)"
        )
    # A softmax of one logit is 1, whatever its value.
    default_type = "independent" if np.median(rows.label_counts) == 1 else "relative"
    if (rows.log_totals < tolerances).all():
        # A labelled row shows that a listed label was true, however low the scores are.
        threshold = np.log(0.5) if has_labels else MIN_PLAUSIBLE_LOG_TOTAL
        return "exclusive" if np.median(rows.log_totals) > threshold else default_type
    # A softmax that was trained by Adam also has mostly negative logits, but rarely a row of only low ones.
    is_negative = rows.sums.sum() < -rows.label_counts.sum()
    return (
        "independent"
        if is_negative and np.mean(rows.maxima < LOW_LOGIT) > MAX_OUTLIER_FRACTION
        else default_type
    )


def get_default_score_type(are_logits: bool) -> str:
    return "relative" if are_logits else "exclusive"


def detect_score_type(score_tables: Sequence[ScoreTable], are_logits: bool) -> str:
    """Detect the single type of all the unconverted scores in `score_tables`."""
    score_tables = [score_table for score_table in score_tables if score_table.has_scores.any()]
    if not score_tables:
        return get_default_score_type(are_logits)
    if any(len(names) != 1 for score_table in score_tables for names in score_table.true_labels.label_sets):
        return "independent"
    blocks = [
        _compute_row_statistics(block)
        for score_table in score_tables
        for block in _iterate_blocks(score_table.scores)
    ]
    rows = _RowStatistics(*map(np.concatenate, zip(*blocks, strict=True)))
    tolerances = 0.01 * (1 + np.sqrt(rows.label_counts))  # for scores that were rounded to two decimals
    if are_logits:
        return _detect_logit_type(
            rows, tolerances, any((score_table.true_labels.codes >= 0).any() for score_table in score_tables)
        )
    totals = np.exp(rows.log_totals)
    is_complete = (rows.label_counts == max(len(score_table.labels) for score_table in score_tables)).all()
    exceeds_one = np.mean(totals > 1 + tolerances) > MAX_OUTLIER_FRACTION
    is_below_one = np.mean(totals < 1 - tolerances) > 0.5
    return "independent" if exceeds_one or (is_complete and is_below_one) else "exclusive"


def convert_scores(scores: Float32Array, score_type: str, are_logits: bool) -> None:
    """Convert `scores` in place to log-probabilities of at least `MIN_LOG_SCORE`; -inf is unchanged."""
    for block in _iterate_blocks(scores):
        is_listed = block > -np.inf
        if score_type == "independent":
            block[:] = -np.logaddexp(0, -block) if are_logits else block.clip(max=0)
        else:
            log_totals = _compute_log_totals(block)
            if score_type == "exclusive":
                log_totals[log_totals < -MIN_REMAINDER] = 0
            if not are_logits:
                log_totals[block.max(1, initial=-np.inf) <= MIN_LOG_SCORE] = 0  # a row of zeros
            block -= log_totals[:, None]
        np.maximum(block, MIN_LOG_SCORE, out=block, where=is_listed)


def compute_remainders(scores: Float32Array) -> Any:
    """Return 1 minus the total probability in each row of converted `scores`."""
    remainders = 1 - np.exp(scores).sum(1)
    return np.where(remainders > MIN_REMAINDER / 2, remainders, 0)


def convert_to_logits(scores: Float32Array, is_independent: bool) -> Float32Array:
    """Convert log-probabilities to sigmoid inputs if `is_independent`, and otherwise to softmax inputs."""
    if not is_independent:
        return scores
    logits: Float32Array = scores - np.log((-np.expm1(scores)).clip(np.exp(MIN_LOG_SCORE, dtype="f")))
    return logits


def describe_score_type(score_type: str, scores: Float32Array, are_logits: bool) -> list[str]:
    """Return a note on `score_type`, unless `scores` are probabilities that sum to 1 in every row."""
    if score_type == "exclusive" and not are_logits and not compute_remainders(scores).any():
        return []
    meaning = {
        "exclusive": "one label is true, and what a row leaves of 1 belongs to labels that it does not list",
        "independent": "each label has its own probability, as from a sigmoid, so a row need not sum to 1",
        "relative": "one of the listed labels is true, and each row is normalized, as by a softmax",
    }[score_type]
    return [f"The scores are read as {score_type}: {meaning}. --score-type changes that."]
