"""Validation of labelled spans from any source: rounding errors are trimmed, and conflicts are errors."""

from collections import Counter
from collections.abc import Iterable, Sequence
from enum import Enum
from math import ceil
from typing import TYPE_CHECKING

from groundling.data.schema import truncate_repr
from groundling.errors import InputError

if TYPE_CHECKING:
    from groundling.data.episodes.episode import Span

MIN_TOLERANCE_STEPS = 5


class TrimReason(Enum):
    OVERLAP = "overlapped the next span"
    PAST_END = "ended past the episode"
    EMPTY = "had no step (removed)"


def get_tolerance(fps: float | None) -> int:
    """Return the largest rounding error in steps: one second, the resolution of SARM's annotations."""
    return max(MIN_TOLERANCE_STEPS, ceil(fps or 0))


def _check_bounds(span: Span, step_count: int, tolerance: int) -> None:
    if span.end < span.start:
        raise InputError(
            f"the span {truncate_repr(list(span))} ends before it starts; correct its start or end"
        )
    if span.start < 0 or span.end > step_count + tolerance or not step_count:
        raise InputError(
            f"the span {truncate_repr(list(span))} is outside its {step_count:,} steps; "
            "count from 0, and end after the last step"
        )


def _check_overlap(first: Span, second: Span, tolerance: int) -> None:
    """Accept an overlap within `tolerance` that is under half of each span, or an inclusive end index."""
    overlap = min(first.end, second.end) - second.start
    shorter_length = min(first.end - first.start, second.end - second.start)
    if not (overlap == 1 < shorter_length or (overlap <= tolerance and 2 * overlap < shorter_length)):
        raise InputError(
            f"the spans {truncate_repr(list(first))} and {truncate_repr(list(second))} "
            f"overlap in {overlap:,} of their steps, "
            "too many for a rounding error; end each where the next starts"
        )


def trim_spans(
    spans: Iterable[Span], step_count: int, fps: float | None
) -> tuple[list[Span], list[TrimReason]]:
    """Return `spans` sorted, disjoint and within `step_count`, and one reason for each span that changed.

    Only ends move: where spans overlap, the later start wins, as in LeRobot's `active_at`.
    Raises `InputError` for a span that is wrong by more than a rounding error.
    """
    ordered = sorted(spans)
    tolerance = get_tolerance(fps)
    for span in ordered:
        _check_bounds(span, step_count, tolerance)
    nonempty = [span for span in ordered if span.start < min(span.end, step_count)]
    trimmed = []
    reasons = [TrimReason.EMPTY] * (len(ordered) - len(nonempty))
    for span, next_span in zip(nonempty, [*nonempty[1:], None], strict=False):
        if next_span and span.end > next_span.start:
            _check_overlap(span, next_span, tolerance)
            span = span._replace(end=next_span.start)
            reasons.append(TrimReason.OVERLAP)
        elif span.end > step_count:
            span = span._replace(end=step_count)
            reasons.append(TrimReason.PAST_END)
        trimmed.append(span)
    return trimmed, reasons


def format_trim_notes(reasons: Sequence[TrimReason]) -> list[str]:
    """Return a note that counts the trimmed spans by reason, or no note if `reasons` is empty."""
    if not reasons:
        return []
    counts = Counter(reasons)
    details = ", ".join(f"{counts[reason]:,} {reason.value}" for reason in TrimReason if reason in counts)
    return [f"{len(reasons):,} {'span' if len(reasons) == 1 else 'spans'} trimmed: {details}"]
