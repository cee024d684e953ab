"""Parsers for LeRobot's three representations of sub-tasks: language rows, indices and SARM lists."""

from itertools import pairwise
from math import ceil, isfinite
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import NDArray

from groundling.data.episodes.episode import Span, find_label_spans
from groundling.data.schema import Row
from groundling.errors import InputError

PERSISTENT_COLUMN = "language_persistent"
EVENTS_COLUMN = "language_events"
INDEX_COLUMN = "subtask_index"
TOLERANCE_SECONDS = 1e-4  # what LeRobot allows between a frame and its timestamp


def is_subtask(row: Row) -> bool:
    return row.get("style") == "subtask"


def get_start_frame(timestamp: float, timestamps: NDArray[np.float64], fps: float | None) -> int:
    """Return the first frame at or after `timestamp`, extrapolating past the last frame at `fps`."""
    if timestamp - TOLERANCE_SECONDS > timestamps[-1]:
        return (
            len(timestamps) - 1 + ceil((timestamp - TOLERANCE_SECONDS - float(timestamps[-1])) * (fps or 1))
        )
    return int(np.searchsorted(timestamps, timestamp - TOLERANCE_SECONDS))


def parse_language_spans(
    rows: list[Row] | None, timestamps: NDArray[np.float64], fps: float | None
) -> list[Span]:
    """Return the sub-tasks in `rows` as spans. Each lasts until the next timestamp, so it may be empty."""
    if not all(isinstance(row.get("timestamp"), Real) and isfinite(row["timestamp"]) for row in rows or ()):
        raise InputError(
            f"a row of {PERSISTENT_COLUMN} has no finite timestamp; set one in every row, in seconds"
        )
    entries = sorted({(row["timestamp"], row.get("content") or "") for row in rows or () if is_subtask(row)})
    for (time, text), (next_time, next_text) in pairwise(entries):
        if time == next_time:
            raise InputError(
                f"the sub-tasks {text!r} and {next_text!r} both start at {time:g} s; remove or move one"
            )
    starts = [get_start_frame(time, timestamps, fps) for time, _ in entries]
    return [
        Span(start, max(start, min(end, len(timestamps))), text)
        for start, end, (_, text) in zip(starts, [*starts[1:], len(timestamps)], entries, strict=False)
        if text.strip()
    ]


def parse_index_spans(indices: NDArray[np.int64], texts: dict[int, str], name: str) -> list[Span]:
    """Return the runs in `indices` as spans with their `texts`. `name` is `task` or `subtask`, for errors.

    A negative index is unlabeled, although LeRobot's own lookup would return the last text.
    """
    distinct, codes = np.unique(indices, return_inverse=True)
    if unknown_indices := [index for index in distinct.tolist() if index >= 0 and index not in texts]:
        raise InputError(
            f"its {name}_index {unknown_indices[0]} has no text in meta/{name}s; restore that table"
        )
    return find_label_spans(codes, [texts.get(index) for index in distinct.tolist()])


def parse_sarm_spans(row: Row, length: int) -> list[Span]:
    """Return the spans of the most detailed SARM lists in `row`, for an episode of `length` frames.

    SARM reads an end frame as inclusive, but writes it as `int(seconds * fps)`, which is usually the next
    start. So the end frame is included only if no other span has it, and equal bounds before a gap are empty.
    """
    for prefix in ("dense_", "sparse_", ""):
        names, starts, ends = (
            row.get(f"{prefix}subtask_{part}") for part in ("names", "start_frames", "end_frames")
        )
        if names and names != ["task"]:  # SARM's placeholder for an entire episode
            if not len(names) == len(starts or ()) == len(ends or ()):
                raise InputError(
                    f"its lists of {prefix}subtask names and frames differ in length; correct them"
                )
            entries: list[Any] = sorted(zip(starts or (), ends or (), names, strict=True))
            limits = [start for start, _, _ in entries[1:]] + [length]
            return [
                Span(int(start), int(end) + (start < end < limit or end + 1 == limit), name)
                for (start, end, name), limit in zip(entries, limits, strict=True)
            ]
    return []


def _merge_adjacent_spans(spans: list[Span]) -> list[Span]:
    merged: list[Span] = []
    for span in spans:
        if merged and (merged[-1].end, merged[-1].text) == (span.start, span.text):
            span = span._replace(start=merged.pop().start)
        merged.append(span)
    return merged


def drop_predicted_spans(spans: list[Span], record: list[Row]) -> list[Span]:
    """Return a labelled copy's `spans`, without those that `record` marks as predicted."""
    recorded = [Span(row["start"], row["end"], row["text"]) for row in record]
    predicted = {span for span, row in zip(recorded, record, strict=True) if row["filled"]}
    is_unedited = _merge_adjacent_spans(recorded) == _merge_adjacent_spans(spans)
    return [span for span in (recorded if is_unedited else spans) if span not in predicted]
