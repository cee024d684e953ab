"""Tables with a row for each step: `episode`, numeric columns, and optionally `subtask`."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any
from unicodedata import normalize

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from groundling.data.array_types import IntArray
from groundling.data.arrow_columns import factorize_column, group_row_indices, is_text_type, to_numeric_array
from groundling.data.cell_values import is_missing
from groundling.data.column_table import format_normalized_cell
from groundling.data.corrections import format_record, record_predictions
from groundling.data.episodes.auxiliary_signals import is_auxiliary
from groundling.data.episodes.episode import (
    Episode,
    EpisodePrediction,
    TimeSeries,
    find_label_spans,
    is_counter_column,
    matches_any_pattern,
)
from groundling.data.episodes.episode_rows import parse_fps
from groundling.data.episodes.signal_columns import (
    TimeSeriesBuilder,
    parse_signal,
    select_steps,
    to_arrow_array,
)
from groundling.data.rows import Column, RowSource, iterate_values
from groundling.data.schema import OUTPUT_COLUMNS, truncate_repr
from groundling.errors import InputError

Timestamps = NDArray[np.float64] | None

NON_SIGNAL_COLUMNS = ("episode", "subtask", "goal", "plan", "fps")
_TIME_COLUMN = re.compile(r"(t|ts|time|time ?stamp|datetime|elapsed|seconds)( (s|secs?|seconds|ms|us|ns))?")
_SECONDS_PER_UNIT = {"ms": 1e-3, "us": 1e-6, "ns": 1e-9}
_FRAME_INDEX_COLUMN = re.compile(r"(frame|step|timestep)s?( (index|idx|id|number))?")
_ACTION_COLUMN = re.compile(r"actions?([ \d].*)?")
_SYMBOLIC_COLUMN = re.compile(r"actions?|states?|observations?|obs|steps")  # other text is not a signal


def _normalize_name(name: object) -> str:
    return " ".join(re.findall(r"[^\W_]+", str(name).casefold()))


def _get_first_value(source: RowSource, name: str) -> Any:
    cells = (row.get(name) for row in source.iterate_rows()) if name in source.all_columns else ()
    return next((cell for cell in cells if not is_missing(cell)), None)


def _is_sequence(cell: Any) -> bool:
    return isinstance(cell, list | tuple | TimeSeries) or bool(getattr(cell, "shape", ()))


def is_step_table(source: RowSource) -> bool:
    """Whether each row is a step, rather than a list of steps, a separate episode or a goal."""
    names = set(source.all_columns)
    if "episode" not in names or "spans" in names or _is_sequence(_get_first_value(source, "steps")):
        return False
    actions = _get_first_value(source, "actions")
    if _is_sequence(actions) and not (len(actions) and isinstance(actions[0], Real)):
        return False
    if "subtask" in names or not (_is_sequence(actions) or (actions is None and "goal" in names)):
        return True
    return 2 * len(factorize_column(source.get_columns(["episode"])["episode"])[1]) <= len(source)


def _parse_timestamps(column: Any, name: str) -> Timestamps:
    if pa.types.is_timestamp(column.type) or pa.types.is_duration(column.type):
        column, name = column.cast(pa.int64()), column.type.unit
    values = to_numeric_array(column, np.float64)
    return (
        values * _SECONDS_PER_UNIT.get(_normalize_name(name).split()[-1], 1.0)
        if values is not None and values.ndim == 1
        else None
    )


def _parse_series(
    source: RowSource, table: dict[str, Column], features: Sequence[str]
) -> tuple[TimeSeries | None, TimeSeries | None, Timestamps, Timestamps]:
    """Return the steps, the actions, and each row's time and frame index."""
    steps = TimeSeriesBuilder(source.get_location)
    actions = TimeSeriesBuilder(source.get_location)
    times = None
    frame_indices = None
    for name, cells in table.items():
        normalized_name = _normalize_name(name)
        is_time = _TIME_COLUMN.fullmatch(normalized_name)
        is_frame_index = _FRAME_INDEX_COLUMN.fullmatch(normalized_name)
        is_unused = (
            name in NON_SIGNAL_COLUMNS
            or (name in OUTPUT_COLUMNS and "filled" in table)
            or is_counter_column(str(name))
        )
        if is_unused and not (is_time or is_frame_index):
            continue
        is_requested = any(
            matches_any_pattern(str(name), [pattern, pattern.rpartition(".")[0]]) for pattern in features
        )
        try:
            column, unit = parse_signal(cells, name, source.decimal_hints, source.get_location)
            has_values = column.null_count < len(column)
            if is_requested or (has_values and not is_text_type(column.type)):
                source.check_computed([name])
        except InputError:
            if is_time or is_frame_index or is_requested or not (features or is_auxiliary(str(name))):
                raise
            continue
        if is_time:
            times = _parse_timestamps(column, f"{name} {unit}") if times is None else times
        elif is_frame_index:
            frame_indices = _parse_timestamps(column, name) if frame_indices is None else frame_indices
        else:
            include_text = bool(_SYMBOLIC_COLUMN.fullmatch(normalized_name)) or matches_any_pattern(
                str(name), features
            )
            builder = actions if _ACTION_COLUMN.fullmatch(normalized_name) else steps
            builder.add_column(
                str(name), column, include_text, is_discrete=normalized_name in ("action", "actions")
            )
    return steps.build_series(), actions.build_series(), times, frame_indices


def _sort_rows(rows: IntArray, sort_keys: Timestamps) -> IntArray:
    """Sort `rows` by `sort_keys`, a time or a frame index, if those are finite and distinct."""
    if sort_keys is None or not np.isfinite(sort_keys[rows]).all():
        return rows
    ordered = rows[np.argsort(sort_keys[rows], kind="stable")]
    return ordered if (np.diff(sort_keys[ordered]) > 0).all() else rows


def attach_timestamps(episode: Episode, times: Timestamps) -> Episode:
    """Return `episode` with `times`, in seconds, and with a frame rate inferred from them if it has none.

    Missing times are interpolated. Times that are constant or ever decrease are ignored.
    """
    if times is not None and 1 < len(finite_indices := np.flatnonzero(np.isfinite(times))) < len(times):
        uniform_times = np.arange(len(times)) * np.median(
            np.diff(times[finite_indices]) / np.diff(finite_indices)
        )
        times = uniform_times + np.interp(
            np.arange(len(times)), finite_indices, (times - uniform_times)[finite_indices]
        )
    if times is None or not ((np.diff(times) >= 0).all() and times[-1] > times[0]):
        return episode
    median_interval = float(np.median(np.diff(times)) or (times[-1] - times[0]) / (len(times) - 1))
    return replace(episode, fps=episode.fps or 1 / median_interval, times=times - times[0])


def _get_episode_value(column: Column | None, rows: IntArray) -> Any:
    """Return the first cell of `column` among `rows` that is not missing."""
    if column is None:
        return None
    cells = (
        (column[row] for row in rows)
        if isinstance(column, list)
        else column.take(rows).drop_null()[:1].to_pylist()
    )
    return next((cell for cell in cells if not is_missing(cell)), None)


def _factorize_labels(table: dict[str, Column]) -> tuple[IntArray, list[str]]:
    """Return each row's label code, which is -1 for a blank or a predicted label, and the label texts."""
    labels, texts = factorize_column(table.get("subtask", []))
    if texts and "filled" in table:
        flags, spellings = factorize_column(table["filled"])
        labels[np.isin(flags, [code for code, text in enumerate(spellings) if text == "true"])] = -1
    return labels, texts


def _unify_spellings(texts: Sequence[str]) -> list[str]:
    """Replace labels that differ only in case, spacing or a final period with the first such label."""
    first_spelling_by_key: dict[str, str] = {}
    keys = (" ".join(normalize("NFKC", text).casefold().split()).rstrip(".") for text in texts)
    return [first_spelling_by_key.setdefault(key, text) for key, text in zip(keys, texts, strict=True)]


@dataclass
class StepTable:
    source: RowSource
    episodes: list[Episode]
    row_indices: list[IntArray]  # of each episode, in the order of its steps
    spelling_codes: IntArray | None  # each row's index into `spellings`, if any label has several
    spellings: list[str]

    @staticmethod
    def from_source(source: RowSource, features: Sequence[str]) -> StepTable:
        table = source.get_columns()
        episode_codes, names = factorize_column(table["episode"])
        if (episode_codes < 0).any():
            raise InputError(
                f"{source.get_location(int(episode_codes.argmin()))}: `episode` is blank; set it in every row"
            )
        steps, actions, times, frame_indices = _parse_series(source, table, features)
        if not (steps or actions):
            raise InputError(
                f"{source.get_location(0)}: there are no steps, "
                f"and no column of numbers among {truncate_repr(list(table))}; "
                "add one, or map the column of steps with columns= or --column steps=NAME"
            )
        labels, spellings = _factorize_labels(table)
        texts = _unify_spellings(spellings)
        sort_keys = times if frame_indices is None else frame_indices
        row_indices = [_sort_rows(rows, sort_keys) for rows in group_row_indices(episode_codes)]
        episodes = []
        for name, rows in zip(names, row_indices, strict=True):
            episode = Episode(
                name,
                select_steps(steps, rows),
                select_steps(actions, rows),
                location=str(source.get_location(rows[0])),
            )
            goal, plan, fps = (
                _get_episode_value(table.get(column), rows) for column in ("goal", "plan", "fps")
            )
            try:
                episode = replace(
                    episode,
                    goal=format_normalized_cell(goal).strip(),
                    plan=[*map(format_normalized_cell, plan)] if isinstance(plan, list) else [],
                    spans=find_label_spans(labels[rows], texts) if texts else [],
                    fps=parse_fps(fps),
                )
            except InputError as error:
                raise episode.build_error(str(error)) from None
            episodes.append(
                attach_timestamps(episode, None if times is None else times[rows]).validate_and_trim()
            )
        return StepTable(source, episodes, row_indices, labels if texts != spellings else None, spellings)

    def attach_predictions(
        self, episodes: Sequence[Episode], predictions: Sequence[EpisodePrediction], top: int
    ) -> RowSource:
        """Return the source, with the text and the confidence of each step's span."""
        span_indices = np.full(len(self.source), -1, np.int32)
        texts: list[str] = []
        confidences = []
        alternatives: list[Any] = []
        for rows, prediction in zip(self.row_indices, predictions, strict=True):
            for (start, end, text), confidence in zip(prediction.spans, prediction.confidences, strict=True):
                span_indices[rows[start:end]] = len(texts)
                texts.append(text)
                confidences.append(confidence if confidence < 1 else None)
            alternatives += prediction.alternatives or [None] * len(prediction.spans)
        span_index_array = pa.array(span_indices, mask=span_indices < 0)
        text_index_array = span_index_array
        if self.spelling_codes is not None:
            text_index_array = pa.array(
                np.where(self.spelling_codes < 0, span_indices, len(texts) + self.spelling_codes),
                mask=span_indices < 0,
            )
            texts = texts + self.spellings
        added_columns = {
            "subtask": self._to_input_type(texts).take(text_index_array),
            "confidence": pa.array(confidences, pa.float64()).take(span_index_array),
        }
        if top:
            added_columns["alternatives"] = pa.array(alternatives).take(span_index_array)
        added_columns["filled"] = added_columns["confidence"].is_valid()
        records = [
            None if confidence is None else format_record(text)
            for text, confidence in zip(texts, confidences, strict=False)
        ]
        return record_predictions(
            self.source, added_columns, pa.array(records, pa.string()).take(span_index_array), "segment"
        )

    def _to_input_type(self, texts: list[str]) -> Any:
        """Return `texts` as an Arrow array. Labels that were numbers in the input remain numbers."""
        input_labels = to_arrow_array(self.source.get_columns(["subtask"]).get("subtask", []))
        value_by_text = (
            {}
            if is_text_type(input_labels.type)
            else {format_normalized_cell(value): value for value in iterate_values(input_labels.unique())}
        )
        if texts and value_by_text.keys() >= set(texts):
            return pa.array([value_by_text[text] for text in texts], input_labels.type)
        return pa.array(texts, pa.large_string())
