"""Agreement between predicted and annotated spans. Unannotated steps are not scored."""

from collections.abc import Hashable, Sequence
from itertools import pairwise

import numpy as np

LabeledSpans = Sequence[tuple[int, int, Hashable]]  # start, end and label, in order

BOUNDARY_TOLERANCE = 0.1  # the allowed boundary error, as a fraction of the median span length


def _find_overlaps(expected: LabeledSpans, predicted: LabeledSpans) -> list[tuple[int, int, int]]:
    """Return (index in `expected`, index in `predicted`, common step count) for each overlapping pair."""
    overlaps = []
    first = 0
    for i, (start, end, _) in enumerate(expected):
        while first < len(predicted) and predicted[first][1] <= start:
            first += 1
        for j in range(first, len(predicted)):
            if predicted[j][0] >= end:
                break
            overlaps.append((i, j, min(end, predicted[j][1]) - max(start, predicted[j][0])))
    return overlaps


def split_evenly(labels: Sequence[Hashable], step_count: int) -> LabeledSpans:
    """Divide `step_count` steps into spans of equal length, one for each of `labels`."""
    boundaries = np.linspace(0, step_count, len(labels) + 1).round().astype(int).tolist()
    return [
        (start, end, label)
        for (start, end), label in zip(pairwise(boundaries), labels, strict=True)
        if start < end
    ]


def _list_boundaries(spans: LabeledSpans) -> list[int]:
    return [end for (_, end, _), (start, _, _) in pairwise(spans) if end == start]


def _match_boundaries(expected: LabeledSpans, predicted: LabeledSpans) -> tuple[int, int]:
    """Return the number of one-to-one boundary matches, and the total number of boundaries on both sides."""
    tolerance = BOUNDARY_TOLERANCE * float(np.median([end - start for start, end, _ in expected]))
    expected_boundaries = _list_boundaries(expected)
    match_count = 0
    predicted_boundaries = [
        boundary
        for boundary in _list_boundaries(predicted)
        if any(a + tolerance < boundary < b - tolerance for a, b, _ in expected)
        or any(abs(boundary - target) <= tolerance for target in expected_boundaries)
    ]
    unmatched = list(predicted_boundaries)
    for boundary in expected_boundaries:
        if (
            match := next(
                (candidate for candidate in unmatched if abs(candidate - boundary) <= tolerance), None
            )
        ) is not None:
            unmatched.remove(match)
            match_count += 1
    return match_count, len(expected_boundaries) + len(predicted_boundaries)


def compute_span_metrics(pairs: Sequence[tuple[LabeledSpans, LabeledSpans]]) -> dict[str, float]:
    """Return metrics pooled over `pairs`, which holds each episode's expected and predicted spans.

    `f1` matches spans that have the same label and an intersection over union of at least 0.5.
    """
    correct_steps = scored_steps = span_matches = span_count = 0
    boundary_matches = boundary_count = exact_count = 0
    for expected, predicted in pairs:
        overlaps = _find_overlaps(expected, predicted)
        scored_lengths = [0] * len(predicted)  # the annotated steps in each predicted span
        for _, j, overlap in overlaps:
            scored_lengths[j] += overlap
        scored_span_count = sum(map(bool, scored_lengths))
        same_label = [(i, j, overlap) for i, j, overlap in overlaps if expected[i][2] == predicted[j][2]]
        matches = [
            (i, j)
            for i, j, overlap in same_label
            if 3 * overlap >= expected[i][1] - expected[i][0] + scored_lengths[j]
        ]
        correct_steps += sum(overlap for *_, overlap in same_label)
        scored_steps += sum(scored_lengths)
        span_matches += min(len({i for i, _ in matches}), len({j for _, j in matches}))
        span_count += len(expected) + scored_span_count
        match_count, total_count = _match_boundaries(expected, predicted)
        boundary_matches += match_count
        boundary_count += total_count
        exact_count += len(overlaps) == len(expected) == scored_span_count
    return {
        "accuracy": correct_steps / max(scored_steps, 1),
        "f1": 2 * span_matches / span_count,
        "boundary_f1": 2 * boundary_matches / boundary_count if boundary_count else 1.0,
        "exact_parses": exact_count / len(pairs),
    }
