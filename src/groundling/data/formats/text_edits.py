"""Edits of a CSV file or a workbook, in which states are either plain text or JSON text throughout."""

from typing import Any, NamedTuple

from groundling.data.cell_values import is_missing, looks_like_json, to_json
from groundling.data.output import SourceOutput
from groundling.data.rows import Column, StoredTable, iterate_values
from groundling.data.schema import ColumnMapper


class TextEdits(NamedTuple):
    changed_cells: dict[int, dict[int, Any]]  # by stored column index, then by row index
    new_columns: dict[str, Column]  # by their names in the file


def _encode_state(state: Any) -> str | None:
    return None if is_missing(state) else to_json(state)


def _format_vector(state: Any) -> Any:
    """Format a vector of floats as numbers separated by spaces. Return any other `state` unchanged."""
    is_vector = isinstance(state, list) and set(map(type, state)) == {float}
    return " ".join(map(str, state)) if is_vector else state


def collect_text_edits(
    part: SourceOutput, stored: StoredTable, column_mapper: ColumnMapper, has_types: bool
) -> TextEdits:
    """Collect the edits of `part`, with each state encoded so that it reads back the same.

    If a new state cannot be plain text, every state in the table becomes JSON. `has_types` says that a cell
    of the format can hold a number.
    """
    changed_cells = part.find_changed_cells(stored)
    new_columns = part.get_new_columns(stored)
    job_mapper = ColumnMapper(column_mapper.job)  # without aliases, since these are already the job's names
    state_names = job_mapper.find_state_columns([*stored.indices, *new_columns])
    json_names = {name for name in state_names if name in stored.json_names}
    if json_names:
        json_names |= new_columns.keys() & state_names

    def round_trips_as_text(state: Any) -> bool:
        if isinstance(state, str):
            return bool(state.strip()) and not looks_like_json(state)
        return is_missing(state) or (has_types and isinstance(state, int | float))

    text_names = [name for name in state_names if name not in json_names]
    if (schema := job_mapper.find_schema(stored.indices)) and schema.allows_mixed_states:
        for name in changed_cells.keys() & text_names:
            changed_cells[name] = {
                index: _format_vector(state) for index, state in changed_cells[name].items()
            }
    new_states = (
        iterate_values(new_columns[name]) if name in new_columns else changed_cells.get(name, {}).values()
        for name in text_names
    )
    if not all(all(map(round_trips_as_text, states)) for states in new_states):
        json_names = set(state_names)
        for name in (name for name in text_names if name in stored.indices):
            changed_cells[name] = dict(enumerate(stored.read_column(name))) | changed_cells.get(name, {})
    for name in json_names & changed_cells.keys():
        changed_cells[name] = {index: _encode_state(state) for index, state in changed_cells[name].items()}
    for name in json_names & new_columns.keys():
        new_columns[name] = [*map(_encode_state, iterate_values(new_columns[name]))]
    return TextEdits(
        {stored.indices[name]: cells for name, cells in changed_cells.items()},
        {part.get_file_column_name(name): cells for name, cells in new_columns.items()},
    )
