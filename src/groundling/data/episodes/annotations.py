"""Annotation tables, with a row for each span: reading a user's labels, and writing editable predictions."""

import re
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import replace
from datetime import time, timedelta
from decimal import Decimal
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from groundling.data.cell_values import is_blank, is_missing
from groundling.data.column_table import format_normalized_cell
from groundling.data.episodes.episode import Episode, EpisodePrediction, Span
from groundling.data.episodes.span_trimming import get_tolerance
from groundling.data.episodes.time_columns import parse_time_columns
from groundling.data.reading import Data, to_rows
from groundling.data.rows import Rows
from groundling.data.schema import Row, truncate_repr
from groundling.errors import InputError

_TIME_PATTERN = re.compile(r"(?:(?:(\d+):)?(\d+):)?((?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d+)?)\s*s?")
_SIMILAR_NAME_PATTERNS = {
    "start": re.compile(r".*(start|begin|onset).*|from|time.*|frame", re.IGNORECASE),
    "end": re.compile(r"(.*[\W_])?(end|stop|finish|offset).*|to|until|duration.*", re.IGNORECASE),
}
_RECORD_PATTERN = re.compile(r"(\d+) to (\d+): (.*)", re.DOTALL)


def _has_value(cell: Any) -> bool:
    return not (is_missing(cell) or is_blank(cell))


def is_unnamed(row: Row) -> bool:
    """Whether `row` only records the bounds of a span: `unnamed` is true, and `text` is still blank."""
    return row.get("unnamed") is True and not _has_value(row.get("text"))


def _parse_seconds(cell: Any, duration: float) -> float:
    if isinstance(cell, time | timedelta):
        seconds = (
            cell.total_seconds()
            if isinstance(cell, timedelta)
            else _parse_seconds(cell.isoformat(), duration)
        )
        is_minutes = seconds > duration + 1 and not seconds % 60  # a spreadsheet parses m:ss as h:mm
        return seconds / 60 if is_minutes else seconds
    if not (parts := _TIME_PATTERN.fullmatch(str(cell).strip().replace(",", "."))):
        raise InputError(f"{truncate_repr(cell, 40)} is not a time; use seconds, or m:ss")
    return sum(float(part or 0) * unit for part, unit in zip(parts.groups(), (3600, 60, 1), strict=True))


def _convert_time_to_step(cell: Any, episode: Episode) -> int:
    if (boundary_times := episode.boundary_times) is None:
        raise InputError("the frame rate is unknown; set `start` and `end` in steps, or add an `fps` column")
    seconds = _parse_seconds(cell, boundary_times[-1])
    if seconds <= boundary_times[-1]:
        return int(np.abs(boundary_times - seconds).argmin())
    excess_steps = (seconds - float(boundary_times[-1])) * (episode.fps or 1)
    if excess_steps > get_tolerance(episode.fps):
        raise InputError(
            f"{cell} is past the episode's end at {boundary_times[-1]:.2f} s; use an earlier time"
        )
    return len(episode) + round(excess_steps)


def _parse_bound(row: Row, name: str, episode: Episode, recorded_span: Span | None) -> int | None:
    """Return the step of the bound `name` (`start` or `end`), or None if `row` has none.

    If the values in steps and in seconds differ, the one that differs from `recorded_span` is used.
    """
    if not {name, f"{name}_s"} & row.keys() and (
        similar_names := [*filter(_SIMILAR_NAME_PATTERNS[name].fullmatch, map(str, row))]
    ):
        raise InputError(
            f"there is no `{name}`, but there is {similar_names[0]!r}; "
            f"pass --column {shlex.quote(f'{name}={similar_names[0]}')} "
            "if it counts steps, "
            f"or --column {shlex.quote(f'{name}_s={similar_names[0]}')} if it holds seconds"
        )
    steps = []
    if _has_value(cell := row.get(name)):
        if not (isinstance(cell, Real | Decimal) and float(cell) >= 0 and float(cell).is_integer()):
            raise InputError(
                f"`{name}` is {truncate_repr(cell, 40)}; use an integer step, or a time in `{name}_s`"
            )
        steps.append(int(float(cell)))
    if _has_value(row.get(f"{name}_s")):
        steps.append(_convert_time_to_step(row[f"{name}_s"], episode))
    edited_steps = [
        step for step in steps if not recorded_span or step != getattr(recorded_span, name)
    ] or steps
    if edited_steps and min(max(edited_steps), len(episode)) - min(edited_steps) > 1:
        raise InputError(f"`{name}` is step {steps[0]}, and `{name}_s` step {steps[1]}; clear one of them")
    return edited_steps[0] if edited_steps else None


class _Annotation(NamedTuple):
    start: int | None
    end: int | None
    text: str
    recorded_span: Span | None
    is_predicted: bool


def _parse_annotation(row: Row, episode: Episode) -> _Annotation:
    if not _has_value(row.get("text")):
        raise InputError("`text` is blank; label the span, or remove its row")
    match = _RECORD_PATTERN.fullmatch(str(row.get("written")))
    recorded_span = Span(int(match[1]), int(match[2]), match[3]) if match else None
    start, end = (_parse_bound(row, name, episode, recorded_span) for name in ("start", "end"))
    text = format_normalized_cell(row["text"])
    is_predicted = row.get("filled") is True and recorded_span in (None, (start, end, text))
    return _Annotation(start, end, text, recorded_span, is_predicted)


def _apply_to_episode(episode: Episode, annotations: Sequence[_Annotation]) -> Episode:
    """Return `episode` with the spans of `annotations`, or with them as its plan if none has a time.

    A span with no start or no end extends to its neighbor. An annotation replaces the episode's span with
    the same start and text, which may be its own trimmed copy.
    """
    if all(annotation.start is None and annotation.end is None for annotation in annotations):
        return replace(
            episode,
            plan=[annotation.text for annotation in annotations if not annotation.is_predicted]
            or episode.plan,
        )
    starts = sorted(annotation.start for annotation in annotations if annotation.start is not None)
    ends = sorted(annotation.end for annotation in annotations if annotation.end is not None)
    spans = set[Span]()
    for start, end, text, _, is_predicted in annotations:
        if start is None and end is None:
            raise episode.build_error(
                f"{text!r} has no time, and other rows have; set times in all rows or in none"
            )
        start = (
            max([0, *(other_end for other_end in ends if other_end < (end or 0))]) if start is None else start
        )
        end = (
            min([max(len(episode), start), *(other_start for other_start in starts if other_start > start)])
            if end is None
            else end
        )
        if not is_predicted:
            spans.add(Span(start, end, text))
    replaced = {(span.start, span.text) for span in spans if span.start < span.end}
    retained = set(episode.spans) - {annotation.recorded_span for annotation in annotations}
    spans |= {span for span in retained if (span.start, span.text) not in replaced}
    return replace(episode, spans=sorted(spans))


def apply_annotations(episodes: Sequence[Episode], table: Data) -> list[Episode]:
    """Return `episodes` with the labels in `table` added. A filled row is a label only if it was edited.

    An unnamed span is not a label. Raises `InputError` if there are unnamed spans and no label at all.
    """
    indices_by_name: dict[str, list[int]] = {}
    for index, episode in enumerate(episodes):
        indices_by_name.setdefault(episode.name, []).append(index)
    indices_by_normalized_name = {
        _normalize_episode_name(name): indices for name, indices in indices_by_name.items()
    }
    annotations: dict[int, list[_Annotation]] = {}
    source_names: dict[int, str] = {}
    unnamed_location = None
    for row, location in Rows(map(parse_time_columns, to_rows(table, "annotations").sources)).stream_rows():
        if is_unnamed(row):
            unnamed_location = unnamed_location or location
            continue
        name = format_normalized_cell(row.get("episode")).strip()
        matches = indices_by_name.get(name) or (
            indices_by_normalized_name.get(_normalize_episode_name(name), [])
            if len(indices_by_normalized_name) == len(indices_by_name)
            else []
        )
        if not name:
            raise InputError(f"{location}: `episode` is missing; set it in every row")
        if len(matches) != 1:
            problem = "several episodes are" if matches else "no episode is"
            raise InputError(
                f"{location}: {problem} called {name!r}; "
                f"the data has {truncate_repr(list(indices_by_name), 60)}"
            )
        source_names.setdefault(matches[0], location.source_name or "the annotations")
        try:
            annotations.setdefault(matches[0], []).append(_parse_annotation(row, episodes[matches[0]]))
        except InputError as error:
            raise Episode(name, location=str(location)).build_error(str(error)) from None
    results = [
        _apply_to_episode(
            replace(episode, location=source_names[index]), annotations[index]
        ).validate_and_trim()
        if index in annotations
        else episode
        for index, episode in enumerate(episodes)
    ]
    if unnamed_location and not any(episode.sentences for episode in results):
        raise InputError(f"{unnamed_location}: the span is unnamed, and no other has a label; set its `text`")
    return results


def _normalize_episode_name(name: str) -> str:
    """Map the spellings of one episode, such as 7, 7.0, 007 and episode_000007, to the same key."""
    return re.sub(r"^(episode[_ ]?)?0*(?=\d+$)", "", name.casefold().removesuffix(".0"))


def diff_annotations(original: Sequence[Episode], edited: Sequence[Episode]) -> Iterator[Row]:
    """Yield the rows of the table for which `apply_annotations(original, table)` gives `edited`."""
    for old, new in zip(original, edited, strict=True):
        changed = {*old.spans} ^ {*new.spans}
        for span in sorted(changed):
            row = {"episode": new.name, "text": span.text, "start": span.start, "end": span.end}
            removal_fields = {"filled": True, "written": _format_span_record(span)}
            yield row | removal_fields if span in old.spans else row
        if not changed and new.plan != old.plan:
            yield from ({"episode": new.name, "text": text} for text in new.plan)


def _format_span_record(span: Span) -> str:
    return f"{span.start} to {span.end}: {span.text}"


def build_span_rows(episodes: Sequence[Episode], predictions: Sequence[EpisodePrediction]) -> Iterator[Row]:
    """Yield a row for each span. `written` records the span, so that a later edit can be detected."""
    for episode, prediction in zip(episodes, predictions, strict=True):
        boundary_times = episode.boundary_times
        for index, (start, end, text) in enumerate(prediction.spans):
            row: Row = {"episode": episode.name, "text": text, "start": start, "end": end}
            if boundary_times is not None:
                row |= {
                    "start_s": round(float(boundary_times[start]), 4),
                    "end_s": round(float(boundary_times[end]), 4),
                }
            row["confidence"] = prediction.confidences[index]
            if prediction.alternatives:
                row["alternatives"] = prediction.alternatives[index]
            yield row | {
                "filled": row["confidence"] < 1,
                "written": _format_span_record(Span(start, end, text)),
            }
