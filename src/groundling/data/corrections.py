"""Detection of a user's corrections to predicted cells.

A filled row records its prediction in the column `written`. If the two differ when the row is read again,
the user has edited the prediction, and the row is a training example. A filled row with no record may hold
either a prediction or a correction, so it is neither learned from nor overwritten.
"""

import json
from collections.abc import Iterable, Iterator, Mapping
from copy import copy
from itertools import repeat
from typing import Any

from groundling.data.cell_values import is_blank, is_missing
from groundling.data.column_table import format_normalized_cell
from groundling.data.display_text import get_stored_value
from groundling.data.json_encoding import format_json
from groundling.data.rows import Column, RowSource, iterate_values
from groundling.data.schema import Row

BLANK_RECORD = "(blank)"  # the record of a filled row whose prediction is empty
# Each job's prediction columns. A row's prediction is in the first of them that has a value.
PREDICTION_COLUMNS = {
    "follow": ("after",),
    "match": ("label",),
    "rescore": ("label",),
    "segment": ("spans", "subtask", "plan"),
    "synthesize": ("output", "outputs", "program"),
    "translate": ("text", "message"),
}
_SELECTOR_COLUMNS = ("translated", "inputs", "examples")


def _get_prediction(row: Mapping[str, Any], job: str) -> Any:
    names: Iterable[Any] = PREDICTION_COLUMNS[job]
    if job == "translate":
        names = [name for name in names if name == row.get("translated")]
    elif job == "synthesize":
        if not is_missing(row.get("inputs")):
            names = ["outputs"]
        else:
            names = ["output" if is_missing(row.get("examples")) else "program"]
    for name in names:
        if not is_missing(prediction := row.get(name)):
            return prediction
    return None


def format_record(prediction: Any) -> str:
    """Return the text that the column `written` holds for `prediction`."""
    return text if (text := format_normalized_cell(prediction)).strip() else BLANK_RECORD


def _is_equivalent(prediction: Any, recorded: Any) -> bool:
    """Compare JSON values, allowing for a file that stores 32-bit floats or pads records with nulls."""
    if isinstance(prediction, list) and isinstance(recorded, list):
        return len(prediction) == len(recorded) and all(
            map(_is_equivalent, prediction, recorded, strict=True)
        )
    if isinstance(prediction, dict) and isinstance(recorded, dict):
        return all(
            _is_equivalent(prediction.get(key), recorded.get(key)) for key in prediction.keys() | recorded
        )
    if isinstance(prediction, float) and isinstance(recorded, float):
        return abs(prediction - recorded) <= 1e-7 * abs(recorded)
    return bool(prediction == recorded)


def _parse_prediction(text: str) -> Any:
    """Parse `text` as JSON, or else as a vector of numbers separated by spaces."""
    try:
        return json.loads(text)
    except ValueError:
        return [*map(float, text.split())]


def _matches_record(prediction: Any, record: Any, job: str) -> bool:
    """Whether `prediction` equals `record`, however a file or a spreadsheet program has stored them."""
    record_text = format_normalized_cell(record)
    if format_record(prediction).replace("\r\n", "\n") == record_text.replace("\r\n", "\n"):
        return True
    prediction, record = get_stored_value(prediction), get_stored_value(record)
    if not isinstance(record, str) and prediction == record:
        return True
    if isinstance(prediction, str) and job == "synthesize":  # its outputs are strings, so 7.0 differs from 7
        return False
    try:
        value = (
            _parse_prediction(prediction)
            if isinstance(prediction, str)
            else json.loads(format_json(prediction))
        )
        return value == record_text or _is_equivalent(value, json.loads(record_text))
    except ValueError, RecursionError:
        return False


def _lacks_record(row: Mapping[str, Any]) -> bool:
    return is_missing(record := row.get("written")) or is_blank(record)


def is_corrected(row: Mapping[str, Any], job: str) -> bool:
    """Whether `row` is filled and its prediction differs from its record. A cleared cell does not count."""
    if (
        row.get("filled") is not True
        or _lacks_record(row)
        or (prediction := _get_prediction(row, job)) is None
    ):
        return False
    return not _matches_record(prediction, row["written"], job)


def is_unverifiable(row: Mapping[str, Any], job: str) -> bool:
    """Whether `row` is filled and has a prediction, but no record in `written`."""
    return row.get("filled") is True and _lacks_record(row) and _get_prediction(row, job) is not None


def accept_correction(row: Row, job: str) -> Row:
    """Return `row`, with `filled` set to false if it holds a correction."""
    return (
        row | {"filled": False}
        if "written" in row and job in PREDICTION_COLUMNS and is_corrected(row, job)
        else row
    )


def _iterate_candidates(source: RowSource, job: str) -> Iterator[tuple[int, Row]]:
    """Yield the index and the cells of each filled row, skipping some whose record equals the prediction."""
    if "filled" not in source.all_columns:
        return
    if not source.is_table:
        yield from (
            (index, row) for index, row in enumerate(source.iterate_rows()) if row.get("filled") is True
        )
        return
    table = source.get_columns([*PREDICTION_COLUMNS[job], "written", "filled", *_SELECTOR_COLUMNS])
    names = [*table]
    prediction_column_count = len(table.keys() & PREDICTION_COLUMNS[job])
    filled_index = names.index("filled")
    has_records = "written" in table
    for index, cells in enumerate(zip(*map(iterate_values, table.values()), strict=True)):
        record = cells[prediction_column_count] if has_records else None
        texts = [cell for cell in cells[:prediction_column_count] if isinstance(cell, str)]
        if cells[filled_index] is True and not (record and record in texts):
            yield index, dict(zip(names, cells, strict=True))


def accept_corrections(source: RowSource, job: str) -> RowSource:
    """Return `source`, with `filled` set to false in each corrected row, and notes that count such rows."""
    is_checked = source.has_checked_corrections and not source.materialized_rows
    if is_checked or job not in PREDICTION_COLUMNS or "filled" not in source.all_columns:
        return source
    corrected_rows: set[int] = set()
    unverifiable_count = 0
    for index, row in _iterate_candidates(source, job):
        if is_corrected(row, job):
            corrected_rows.add(index)
        unverifiable_count += is_unverifiable(row, job)
    checked = copy(source)
    if corrected_rows:
        flags = enumerate(iterate_values(source.get_columns(["filled"])["filled"]))
        checked = source.with_columns(
            {"filled": [index not in corrected_rows and flag for index, flag in flags]}
        )
    counts = {
        "corrected rows, which now count as given": len(corrected_rows),
        "filled rows with no `written`, which are kept but not learned from "
        "(set `filled` to false to accept one, or clear its answer to refill it)": unverifiable_count,
    }
    checked.notes = [*source.notes, *(f"{note}: {count:,}" for note, count in counts.items() if count)]
    checked.has_checked_corrections = True
    return checked


def record_prediction(input_row: Row, output_row: Row, job: str) -> Row:
    """Return `output_row` with its prediction recorded in `written`, or else an unverifiable `input_row`."""
    if is_unverifiable(input_row, job):
        return dict.fromkeys(output_row) | input_row | {"written": None}
    output_row["written"] = format_record(_get_prediction(output_row, job)) if output_row["filled"] else None
    return output_row


def record_predictions(
    source: RowSource, added_columns: Mapping[str, Column], records: Column, job: str
) -> RowSource:
    """As `record_prediction`, for columns: add `added_columns` to `source`, and `records` as `written`."""
    added_columns = {**added_columns, "written": records}
    if unverifiable_rows := {
        index for index, row in _iterate_candidates(source, job) if is_unverifiable(row, job)
    }:
        input_columns = source.get_columns(added_columns)
        for name, column in added_columns.items():
            old_cells = iterate_values(input_columns[name]) if name in input_columns else repeat(None)
            cells = enumerate(zip(old_cells, iterate_values(column), strict=False))
            added_columns[name] = [old if index in unverifiable_rows else new for index, (old, new) in cells]
    return source.with_columns(added_columns)
