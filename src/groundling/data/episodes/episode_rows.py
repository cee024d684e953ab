"""Tables with a row for each episode."""

from collections.abc import Iterator, Mapping, Sequence
from numbers import Real
from typing import Any

import pyarrow as pa

from groundling.data.arrow_columns import is_list_type, to_numeric_array
from groundling.data.cell_values import is_blank, is_missing
from groundling.data.column_table import format_normalized_cell
from groundling.data.corrections import format_record, record_predictions
from groundling.data.episodes.episode import Episode, EpisodePrediction, Span, TimeSeries
from groundling.data.episodes.span_trimming import trim_spans
from groundling.data.nested_numbers import has_mostly_typed_numbers, parse_nested_numbers
from groundling.data.read_options import DecimalHints
from groundling.data.rows import Column, RowSource, iterate_values
from groundling.data.schema import JOB_SCHEMAS, Row, truncate_repr
from groundling.errors import InputError

INPUT_COLUMNS = (*JOB_SCHEMAS["segment"][0].columns, "filled", "span_confidence")
SERIES_COLUMNS = ("steps", "actions")


def _convert_steps(array: Any, is_discrete: bool) -> Any:
    """Convert an Arrow array with one item per step to an argument of `TimeSeries.from_steps`."""
    numbers = None if is_discrete and pa.types.is_integer(array.type) else to_numeric_array(array)
    return array.to_pylist() if numbers is None or not len(array) else TimeSeries.from_numbers(numbers)


def _iterate_cells(name: str, column: Column) -> Iterator[Any]:
    if name in SERIES_COLUMNS and not isinstance(column, list) and is_list_type(column.type):
        return (_convert_steps(cell.values, name == "actions") if cell.is_valid else None for cell in column)
    return iterate_values(column)


def _iterate_rows(source: RowSource) -> Iterator[Row]:
    if not source.is_table:
        return source.iterate_rows()
    table = source.get_columns(INPUT_COLUMNS)
    rows = zip(*(_iterate_cells(name, column) for name, column in table.items()), strict=True)
    return (dict(zip(table, cells, strict=True)) for cells in rows)


def _parse_list(name: str, value: Any) -> list[Any]:
    if is_missing(value) or is_blank(value):
        return []
    if isinstance(value, str | Mapping) or not hasattr(value, "__len__"):
        raise InputError(f"`{name}` is {truncate_repr(value, 40)}; it must be a list")
    return list(value)


def _parse_label(value: Any) -> str:
    if is_missing(value) or is_blank(value) or not isinstance(value, str | Real):
        raise InputError(
            f"the label {truncate_repr(value, 40)} has no sentence; set a text for each span and plan item"
        )
    return format_normalized_cell(value)


def _parse_span(value: Any) -> Span:
    try:
        start, end, text = [value[key] for key in Span._fields] if isinstance(value, Mapping) else value
        if isinstance(value, str) or not (float(start).is_integer() and float(end).is_integer()):
            raise ValueError
    except TypeError, ValueError, LookupError:
        raise InputError(
            f"{truncate_repr(value, 60)} is not a span; use [start, end, text], in whole steps"
        ) from None
    return Span(int(float(start)), int(float(end)), _parse_label(text))


def parse_fps(value: Any) -> float | None:
    if is_missing(value) or is_blank(value):
        return None
    if not (isinstance(value, Real) and 0 < float(value) <= 1e9):
        raise InputError(f"fps is {truncate_repr(value, 40)}; use a number above 0 and at most 1e9")
    return float(value)


def _parse_series(name: str, value: Any, hints: DecimalHints) -> TimeSeries | None:
    if isinstance(value, list) and value and isinstance(value[0], dict | list | float):
        value = parse_nested_numbers(value, name, hints, "step {}".format, has_mostly_typed_numbers)
    try:
        return None if is_missing(value) else TimeSeries.from_steps(value, is_discrete=name == "actions")
    except InputError as error:
        raise InputError(f"`{name}` {error}") from None


def _parse_episode(row: Row, name: str, location: str, hints: DecimalHints) -> Episode:
    steps, actions = (_parse_series(column, row.get(column), hints) for column in SERIES_COLUMNS)
    if not (steps or actions) and (steps is not None or actions is not None) and is_blank(row.get("goal")):
        raise InputError("it has no steps; add steps, or remove the episode")
    plan = [*map(_parse_label, _parse_list("plan", row.get("plan")))]
    spans = [*map(_parse_span, _parse_list("spans", row.get("spans")))]
    if row.get("filled") is True:
        confidences = _parse_list("span_confidence", row.get("span_confidence"))
        spans = [span for span, confidence in zip(spans, confidences, strict=False) if confidence == 1]
        plan = plan if steps or actions else []
    goal = "" if is_missing(row.get("goal")) else format_normalized_cell(row["goal"]).strip()
    times = steps.times if steps else actions.times if actions else None
    return Episode(
        name, steps, actions, goal, plan, sorted(spans), parse_fps(row.get("fps")), times, location
    )


def read_episodes(source: RowSource) -> list[Episode]:
    episodes = []
    for index, row in enumerate(_iterate_rows(source)):
        episode_id = row.get("episode")
        location = str(source.get_location(index))
        name = str(index) if is_missing(episode_id) else format_normalized_cell(episode_id)
        try:
            episode = _parse_episode(row, name, location, source.decimal_hints)
        except InputError as error:
            raise Episode(name, location=location).build_error(str(error)) from None
        episodes.append(episode.validate_and_trim())
    return episodes


def _matches_prediction(input_spans: Sequence[Span], episode: Episode, prediction: EpisodePrediction) -> bool:
    """Whether `prediction` holds the `input_spans` spans and no other, apart from trimmed ends."""
    trimmed, _ = trim_spans(input_spans, len(episode), episode.fps)
    return len(input_spans) == len(trimmed) and trimmed == list(prediction.spans)


def attach_predictions(
    source: RowSource, episodes: Sequence[Episode], predictions: Sequence[EpisodePrediction], top: int
) -> RowSource:
    """Return `source` with `predictions`. An input value changes only if a prediction completes it."""
    input_columns = source.get_columns(["spans", "plan", "filled"])
    was_filled = [flag is True for flag in iterate_values(input_columns.pop("filled", [None] * len(source)))]
    spans, plans = (
        list(iterate_values(input_columns.get(name, [None] * len(source)))) for name in ("spans", "plan")
    )
    for index, (episode, prediction) in enumerate(zip(episodes, predictions, strict=True)):
        input_spans = [] if was_filled[index] else [*map(_parse_span, _parse_list("spans", spans[index]))]
        is_same = not was_filled[index] and _matches_prediction(input_spans, episode, prediction)
        if len(episode) and not is_same:
            spans[index] = [list(span) for span in prediction.spans] or None
        elif not len(episode) and (was_filled[index] or prediction.plan):
            plans[index] = list(prediction.plan) or None
    added_columns: dict[str, Column] = {}
    if any(map(len, episodes)):
        added_columns |= {
            "spans": spans,
            "span_confidence": [list(prediction.confidences) or None for prediction in predictions],
        }
    if not all(map(len, episodes)):
        added_columns["plan"] = plans
    added_columns["confidence"] = [prediction.confidence for prediction in predictions]
    if top or ("alternatives" in source.all_columns and any(was_filled)):
        added_columns["alternatives"] = [list(prediction.alternatives) or None for prediction in predictions]
    added_columns["filled"] = [prediction.confidence is not None for prediction in predictions]
    records = [
        format_record(spans[index] if len(episode) else plans[index]) if is_filled else None
        for index, (episode, is_filled) in enumerate(zip(episodes, added_columns["filled"], strict=True))
    ]
    return record_predictions(source, added_columns, records, "segment")
