"""Utterance logs and their column reader. Numeric cells of one shape are kept as one array."""

import json
from collections.abc import Hashable, Sequence
from itertools import chain
from typing import Any, NamedTuple, SupportsInt

import numpy as np
from numpy.typing import NDArray

from groundling.data.array_types import BoolArray, IntArray
from groundling.data.cell_values import is_blank, is_missing, to_json
from groundling.data.rows import Column, RowLocation, RowSource, iterate_values
from groundling.data.schema import truncate_repr
from groundling.data.serialization import PlainJson, serializable
from groundling.errors import InputError

type Cells = NDArray[Any] | list[Any]

LANGUAGES = ("message", "text")
MAX_ROWS = 5_000_000
MAX_NUMBERS = 20_000
MAX_CHARACTERS = 5_000
MAX_OUTLIER_FRACTION = 0.05


@serializable(
    "translate.log", {"utterances": "said", "situations": "situations", "distractors": "distractors"}
)
class UtteranceLog(NamedTuple):
    """The utterances of one language, with the situation and distractor of each."""

    utterances: Cells
    situations: Cells
    distractors: Cells  # empty if no row has one; otherwise a row without one repeats its situation

    @property
    def row_count(self) -> int:
        return len(self.utterances)

    def select_rows(self, indices: IntArray) -> UtteranceLog:
        return UtteranceLog(*(take_cells(cells, indices) if len(cells) else cells for cells in self))

    def to_stored(self) -> dict[str, Any]:
        return {name: PlainJson(cells) for name, cells in self._asdict().items() if isinstance(cells, list)}


def is_outlier_count(count: int, row_count: int) -> bool:
    """Return whether `count` of `row_count` rows are too few to affect their column's detected type."""
    return count == 0 or (count <= max(1, MAX_OUTLIER_FRACTION * row_count) and count < row_count / 4)


def take_cells(cells: Cells, indices: IntArray) -> Cells:
    return [cells[index] for index in indices.tolist()] if isinstance(cells, list) else cells[indices]


def to_list(cells: Cells) -> list[Any]:
    return cells if isinstance(cells, list) else cells.tolist()


def compute_cell_keys(cells: Cells) -> list[Hashable]:
    """Return a hashable key for each cell, such that equal cells have equal keys."""
    if isinstance(cells, list):
        return [json.dumps(cell, sort_keys=True) for cell in cells]
    return [cell.tobytes() for cell in cells]


def concatenate_cells(parts: Sequence[Cells]) -> Cells:
    parts = [part for part in parts if len(part)]
    shapes = {None if isinstance(part, list) else part.shape[1:] for part in parts}
    if len(shapes) == 1 and None not in shapes:
        return np.concatenate(parts)
    return [*chain.from_iterable(map(to_list, parts))]


def concatenate_logs(logs: Sequence[UtteranceLog]) -> UtteranceLog:
    has_distractors = any(len(log.distractors) for log in logs)
    distractors = [
        log.distractors if len(log.distractors) else log.situations for log in logs if has_distractors
    ]
    return UtteranceLog(
        concatenate_cells([log.utterances for log in logs]),
        concatenate_cells([log.situations for log in logs]),
        concatenate_cells(distractors),
    )


def to_numeric_array(cells: Any) -> NDArray[Any] | None:
    """Return `cells` as an array if they are numbers or numeric lists of one shape, and otherwise None."""
    first_value = cells[0] if len(cells) else None
    while isinstance(first_value, list | tuple) and first_value:
        first_value = first_value[0]
    try:
        array = None if isinstance(first_value, str | dict) else np.asarray(cells)
    except ValueError:
        return None
    return array if array is not None and array.dtype.kind in "biuf" and array.size else None


def _convert_arrow_column(column: Any) -> NDArray[Any] | None:
    import pyarrow as pa

    from groundling.data.arrow_columns import is_list_type, to_numeric_array

    value_type = column.type
    while is_list_type(value_type):
        value_type = value_type.value_type
    numbers = to_numeric_array(column, np.float32 if value_type == pa.float32() else np.float64)
    if numbers is not None and not pa.types.is_floating(value_type) and np.isfinite(numbers).all():
        return numbers.astype(bool if value_type == pa.bool_() else np.int64)
    return numbers


def describe_shape(cell: Any) -> str:
    if isinstance(cell, dict):
        return "a record"
    if not isinstance(cell, list | np.ndarray):
        return "a single value"
    array = to_numeric_array([cell])
    return f"a list of {' x '.join(map(str, [len(cell)] if array is None else array.shape[1:]))}"


class ColumnReader:
    """Reads the columns `names` of `source`, and validates each one when it is read."""

    def __init__(self, source: RowSource, names: Sequence[str], message_type: str = "auto") -> None:
        if len(source) > MAX_ROWS:
            raise InputError(f"{source.name}: there are over {MAX_ROWS:,} rows; give a sample, or split it")
        self.source = source
        self._columns = source.get_columns([*names, "filled", "translated"])
        self.message_type = message_type
        self.is_predicted = self._match_value("filled", True)

    def _match_value(self, name: str, value: object) -> BoolArray:
        cells = iterate_values(self._columns[name]) if name in self._columns else [None] * len(self.source)
        return np.array([type(cell) is type(value) and cell == value for cell in cells], bool)

    def has_value(self, name: str) -> BoolArray:
        """Return a mask of the rows with a user-provided value in column `name`, excluding predictions."""
        if name not in self._columns:
            return np.zeros(len(self.source), bool)
        column = self._columns[name]
        is_present: BoolArray
        if isinstance(column, list) or not column.type.num_fields:
            is_present = np.array(
                [not (is_missing(cell) or is_blank(cell)) for cell in iterate_values(column)], bool
            )
        else:
            is_present = column.is_valid().to_numpy(zero_copy_only=False)
        return is_present & ~(self.is_predicted & self._match_value("translated", name))

    def build_error(self, row: SupportsInt, message: str) -> InputError:
        return InputError(f"{self.source.get_location(int(row))}: {message}")

    def read_cells(self, name: str, row_mask: BoolArray) -> Cells:
        rows = np.flatnonzero(row_mask)
        if not len(rows):
            return []
        column: Column = self._columns[name]
        column = take_cells(column, rows) if isinstance(column, list) else column.take(rows)
        if name == "text":
            return [
                self._parse_text(cell, row) for cell, row in zip(iterate_values(column), rows, strict=True)
            ]
        array = to_numeric_array(column) if isinstance(column, list) else _convert_arrow_column(column)
        if array is None:
            column = self._parse_numbers(name, [*iterate_values(column)], rows)
            array = to_numeric_array(column)
        if array is None:
            return [
                self._parse_json(name, cell, row)
                for cell, row in zip(iterate_values(column), rows, strict=True)
            ]
        if array[0].size > MAX_NUMBERS:
            raise self.build_error(
                rows[0], f"{name!r} has over {MAX_NUMBERS:,} numbers; reduce it to features"
            )
        if not (is_finite := (np.abs(array) < 1e30).reshape(len(rows), -1).all(1)).all():
            raise self._build_non_finite_error(name, rows[is_finite.argmin()])
        return array

    def _parse_numbers(self, name: str, cells: list[Any], rows: IntArray) -> list[Any]:
        """Parse numeric text in situations, and in messages that are vectors of real numbers."""
        is_situation = name in ("situation", "distractor")
        if not is_situation:
            # In a message, a comma may separate symbols, so only a decimal point shows a real number.
            point_count = sum(isinstance(cell, str) and "." in cell for cell in cells)
            if self.message_type != "auto" or is_outlier_count(point_count, len(cells)):
                return cells
        from groundling.translate.number_cells import parse_situations, parse_vectors

        def get_location(index: int) -> RowLocation:
            return self.source.get_location(int(rows[index]))

        parse = parse_situations if is_situation else parse_vectors
        return parse(cells, name, self.source.decimal_hints, get_location) or cells

    def _build_non_finite_error(self, name: str, row: SupportsInt) -> InputError:
        return self.build_error(row, f"{name!r} holds NaN, a null or an infinity; correct or remove the row")

    def _parse_text(self, cell: Any, row: SupportsInt) -> str:
        if isinstance(cell, list | tuple | dict | bytes) or len(text := str(cell)) > MAX_CHARACTERS:
            raise self.build_error(row, f"'text' must be a string of at most {MAX_CHARACTERS:,} characters")
        return text

    def _parse_json(self, name: str, cell: Any, row: SupportsInt) -> Any:
        try:
            value = cell if type(cell) is str else json.loads(to_json(cell))
        except ValueError:
            raise self._build_non_finite_error(name, row) from None
        except TypeError, RecursionError:
            raise self.build_error(row, f"{name!r} is {truncate_repr(cell, 40)}; give a JSON value") from None
        if value is None or (isinstance(value, list) and None in value):
            raise self._build_non_finite_error(name, row)
        return value

    def read_situations(self, name: str, row_mask: BoolArray, reference_situations: Cells) -> Cells:
        """Read cells that must all have the shape of `reference_situations`, or else of the first cell."""
        cells = self.read_cells(name, row_mask)
        shapes = [describe_shape(cell) for cell in (cells if isinstance(cells, list) else cells[:1])]
        expected_shape = (
            describe_shape(reference_situations[0]) if len(reference_situations) else next(iter(shapes), "")
        )
        for row, shape in zip(np.flatnonzero(row_mask), shapes, strict=False):
            if shape != expected_shape:
                raise self.build_error(
                    row,
                    f"{name!r} is {shape}, where other situations are {expected_shape}; give all one shape",
                )
        return cells
