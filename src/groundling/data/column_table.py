"""Rows transposed to columns, for the formats that must know every column before the first row."""

from base64 import b64encode
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from itertools import batched
from typing import Any

from groundling.data.cell_values import JsonText, clear_nan, is_missing, looks_like_json, to_json
from groundling.data.json_encoding import format_json
from groundling.data.rows import Column, Rows, iterate_uncached, iterate_values
from groundling.data.schema import ColumnMapper, Row
from groundling.errors import InputError

BATCH_SIZE = 1024  # the number of rows held as dicts at once


def transpose_rows(
    rows: Iterable[Row],
    excluded_names: Collection[str] = (),
    on_new_columns: Callable[[Sequence[str]], None] = lambda row_keys: None,
    convert_cells: Callable[[str, list[Any]], list[Any]] = lambda name, cells: cells,
) -> dict[str, list[Any]]:
    """Return the columns of `rows` in order of appearance, with None where a row lacks a key.

    Args:
        rows: Consumed once, `BATCH_SIZE` rows at a time.
        excluded_names: Keys that get no column.
        on_new_columns: Called with all the keys of each row that introduces a column.
        convert_cells: Maps a column's name and one batch of its cells to the cells to store.
    """
    columns: dict[str, list[Any]] = {}
    for batch_index, batch in enumerate(batched(rows, BATCH_SIZE, strict=False)):
        for row_keys in dict.fromkeys(map(tuple, batch)):
            if new_names := [name for name in row_keys if name not in columns and name not in excluded_names]:
                columns |= {name: [None] * (batch_index * BATCH_SIZE) for name in new_names}
                on_new_columns(row_keys)
        for name, cells in columns.items():
            cells += convert_cells(name, [row.get(name) for row in batch])
    return columns


@dataclass
class ColumnTable:
    columns: dict[str, Column]  # None is a blank; a state other than a string is `JsonText`
    state_columns: list[str]

    @staticmethod
    def from_rows(rows: Iterable[Row], column_mapper: ColumnMapper) -> ColumnTable:
        if isinstance(rows, Rows) and len(rows.sources) == 1:
            [source] = rows.sources
            if source.is_table and not column_mapper.find_state_columns(source.all_columns):
                return ColumnTable(source.get_columns(), [])
        state_names: set[str] = set()

        def record_state_names(row_keys: Sequence[str]) -> None:
            state_names.update(column_mapper.find_state_columns(row_keys))

        def encode_cells(name: str, cells: list[Any]) -> list[Any]:
            cells = clear_nan(cells)
            if name not in state_names:
                return cells
            # As JSON text, states take a tenth of the memory.
            return [
                cell if cell is None or isinstance(cell, str) else JsonText(to_json(cell)) for cell in cells
            ]

        columns = transpose_rows(iterate_uncached(rows), (), record_state_names, encode_cells)
        return ColumnTable(columns, [name for name in columns if name in state_names])

    def iterate_state_cells(self) -> Iterable[str]:
        return (cell for name in self.state_columns for cell in self.columns[name] if cell is not None)

    def encode_states(self) -> None:
        for name in self.state_columns:
            cells = self.columns[name]
            cells[:] = [
                cell if cell is None or isinstance(cell, JsonText) else JsonText(to_json(cell))
                for cell in cells
            ]

    def encode_ambiguous_states(self) -> None:
        """Encode all states as JSON if any would not round-trip as plain text."""
        if any(
            isinstance(cell, JsonText) or looks_like_json(cell) or not cell.strip()
            for cell in self.iterate_state_cells()
        ):
            self.encode_states()

    @property
    def has_only_scalar_states(self) -> bool:
        """Whether all states are numbers or Booleans, which a text format cannot distinguish from strings."""
        encodings = {
            (isinstance(cell, JsonText), looks_like_json(cell)) for cell in self.iterate_state_cells()
        }
        return encodings == {(True, False)}

    def iterate_rows(self) -> Iterable[tuple[Any, ...]]:
        return zip(*map(iterate_values, self.columns.values()), strict=True)


def format_cell(value: Any) -> str:
    """Return `value` as the text of a cell: JSON for a container, Base64 for bytes, empty if missing."""
    if isinstance(value, str):
        return value
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, list | dict | tuple) or hasattr(value, "tolist"):
        return format_json(value)
    if isinstance(value, bytes):
        return b64encode(value).decode()
    return "" if is_missing(value) else str(value)


def format_normalized_cell(cell: Any) -> str:
    """As `format_cell`, but format an integral float as an integer: a data frame may hold 7 as 7.0."""
    return format_cell(int(cell) if isinstance(cell, float) and cell.is_integer() else cell)


def build_format_error(cause: str) -> InputError:
    """Build the error for data that the output format cannot represent."""
    return InputError(f"{cause}; write .jsonl or .parquet instead")
