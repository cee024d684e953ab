"""Building a `TimeSeries` from columns that have one cell per step."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from groundling.data.array_types import IntArray
from groundling.data.arrow_columns import factorize_column, is_list_type, is_text_type, to_numeric_array
from groundling.data.cell_values import is_blank, is_missing, looks_like_json, to_json
from groundling.data.episodes.episode import TimeSeries, concatenate_channels
from groundling.data.nested_numbers import has_mostly_typed_numbers, parse_nested_numbers
from groundling.data.number_parsing import is_mostly_numeric, parse_numbers, sample_cells
from groundling.data.read_options import DecimalHints
from groundling.data.rows import Column, iterate_values
from groundling.data.schema import truncate_repr
from groundling.errors import InputError

RowLocator = Callable[[int], object]  # from a row index to its location in a file


def to_arrow_array(column: Column) -> Any:
    """Convert `column` to an Arrow array. Cells of mixed types, as in a spreadsheet, become text."""
    if not isinstance(column, list):
        return column.cast(column.type.value_type) if pa.types.is_dictionary(column.type) else column
    try:
        return pa.array(column, from_pandas=True)
    except pa.ArrowException, OverflowError, TypeError:
        cells = (
            None if is_missing(cell) else cell if isinstance(cell, str) else to_json(cell) for cell in column
        )
        return pa.array(cells, pa.string())


def _build_cell_error(
    column: Any, name: str, index: int, content_type: str, locate_row: RowLocator
) -> InputError:
    return InputError(
        f"{locate_row(index)}: column {name!r} holds {content_type}, "
        f"but has {truncate_repr(column[index].as_py(), 40)}; "
        "correct the cell, or leave it blank"
    )


def _parse_json_column(column: Any, name: str, locate_row: RowLocator) -> Any:
    values = []
    for index, cell in enumerate(iterate_values(column)):
        try:
            values.append(None if is_blank(cell) else json.loads(cell))
        except ValueError, RecursionError:
            if not any(values):
                return column
            raise _build_cell_error(column, name, index, "JSON", locate_row) from None
    return to_arrow_array(values)


def parse_signal(column: Column, name: str, hints: DecimalHints, locate_row: RowLocator) -> tuple[Any, str]:
    """Return `column` as an Arrow array, and its unit. Text becomes numbers or JSON if most of it is."""
    has_text = (
        str in map(type, column) if isinstance(column, list) else is_text_type(to_arrow_array(column).type)
    )
    if has_text:
        column = column if isinstance(column, list) else to_arrow_array(column).cast(pa.string())
        sample = [cell for cell in iterate_values(sample_cells(column)) if not is_blank(cell)]
        if sample and all(map(looks_like_json, sample)):
            return _parse_json_column(to_arrow_array(column), name, locate_row), ""
        if is_mostly_numeric(column):
            values, unit = parse_numbers(column, name, hints, locate_row)
            return pa.array(values, from_pandas=True), unit
    elif isinstance(column, list):
        column = parse_nested_numbers(column, name, hints, locate_row, has_mostly_typed_numbers)
    return to_arrow_array(column), ""


def _build_ragged_error(column: Any, name: str, locate_row: RowLocator) -> InputError:
    lengths = pc.fill_null(pc.list_value_length(column), 0).to_numpy()
    ragged_rows = np.flatnonzero((lengths > 0) & (lengths != np.bincount(lengths).argmax()))
    return InputError(
        f"{locate_row(int(ragged_rows[0]) if len(ragged_rows) else 0)}: column {name!r} has lists of "
        "different lengths; "
        "give every step the same count of numbers"
    )


@dataclass
class TimeSeriesBuilder:
    locate_row: RowLocator
    numeric_columns: dict[str, NDArray[Any]] = field(default_factory=dict)
    # Each column's codes, and the JSON texts that they index.
    symbolic_columns: dict[str, tuple[IntArray, list[str]]] = field(default_factory=dict)

    def add_column(
        self, name: str, column: Any, include_text: bool = False, is_discrete: bool = False
    ) -> None:
        """Add the Arrow array `column`. Images are omitted, and so is text unless `include_text` is true.

        With `is_discrete`, integers become symbols, as discrete actions need.
        """
        data_type = column.type
        if pa.types.is_struct(data_type):
            for child_field, cells in zip(data_type, column.flatten(), strict=True):
                self.add_column(f"{name}.{child_field.name}".lstrip("."), cells, include_text, is_discrete)
        elif (numbers := to_numeric_array(column)) is not None:
            if is_discrete and numbers.ndim == 1 and (numbers == np.rint(numbers)).all():
                self.symbolic_columns[name] = factorize_column(column)
            else:
                self.numeric_columns[name] = numbers
        elif is_list_type(data_type) and to_numeric_array(pc.list_flatten(column)) is not None:
            raise _build_ragged_error(column, name, self.locate_row)
        elif include_text and is_text_type(data_type):
            codes, texts = factorize_column(column)
            self.symbolic_columns[name] = codes, [*map(to_json, texts)]
        elif include_text and is_list_type(data_type) and is_text_type(data_type.value_type):
            self.symbolic_columns[name] = factorize_column(column)

    def build_series(self) -> TimeSeries | None:
        """Return the series, or None if it is empty.

        A sole symbolic column gives bare symbols, and several columns give records.
        """
        if not self.symbolic_columns:
            series = concatenate_channels(
                self.numeric_columns, None, len(next(iter(self.numeric_columns.values()), ()))
            )
            return series if series.channels else None
        combinations, codes = np.unique(
            [codes for codes, _ in self.symbolic_columns.values()], axis=1, return_inverse=True
        )
        vocabularies = [[*texts, "null"] for _, texts in self.symbolic_columns.values()]
        steps = [
            [texts[code] for texts, code in zip(vocabularies, combination, strict=True)]
            for combination in combinations.T.tolist()
        ]
        if len(self.symbolic_columns) == 1 and not self.numeric_columns:
            symbols = [symbol for [symbol] in steps]
        else:
            symbols = [
                to_json(dict(zip(self.symbolic_columns, map(json.loads, step), strict=True)))
                for step in steps
            ]
        symbolic_series = TimeSeries(
            np.zeros((len(codes), 0), np.float32), (), codes.astype(np.int32), symbols
        )
        return concatenate_channels(self.numeric_columns, symbolic_series, len(codes))


def select_steps(series: TimeSeries | None, rows: IntArray) -> TimeSeries | None:
    """Return the steps of `series` at the indices `rows`."""
    if series is None or (np.diff(rows) == 1).all():  # consecutive rows need no copy
        return series and series[int(rows[0]) : int(rows[-1]) + 1]
    return TimeSeries(
        series.numbers[rows],
        series.channels,
        series.codes[rows if series.symbols else slice(0)],
        series.symbols,
    )
