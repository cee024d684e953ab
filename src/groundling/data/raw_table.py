"""A table of unparsed cells from any file format: header detection and column type conversion."""

import json
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from groundling.data.cell_values import JsonText, format_json_error, is_blank, looks_like_json
from groundling.data.read_options import DecimalHints
from groundling.data.rows import Column, RowLocation, RowSource, StoredTable, iterate_values
from groundling.data.schema import ColumnMapper, ColumnType, Row, truncate_repr
from groundling.errors import InputError

CellParser = Callable[[Any], Any]

MAX_HEADER_LINES = 20
_BARE_JSON = re.compile(r"|true|false|null|-?(0|[1-9]\d*)(\.\d+)?([eE][+-]?\d+)?")
# A spreadsheet program saves TRUE and FALSE to CSV in its user's language.
_TRUE_WORDS = "true 1 wahr vrai verdadero vero verdadeiro waar prawda pravda sant sand tosi igaz истина"
_FALSE_WORDS = "false 0 falsch faux falso onwaar fałsz nepravda falskt falsk usann epätosi hamis ложь"
_BOOLEAN_BY_TEXT = dict.fromkeys(_TRUE_WORDS.split(), True) | dict.fromkeys(_FALSE_WORDS.split(), False)


def find_header_index(candidates: Sequence[Sequence[Any]], column_mapper: ColumnMapper) -> int | None:
    """Return the index of the first candidate with the most schema columns, or None if none has any."""
    counts = [
        column_mapper.count_schema_columns([cell for cell in cells if cell is not None])
        for cells in candidates
    ]
    if not any(counts) and column_mapper.job == "probe":
        # Concept columns are user-defined, so the header is the row with most cells above the first 0 or 1.
        data_row_indices = (
            index
            for index, cells in enumerate(candidates)
            if _BOOLEAN_BY_TEXT.keys() & {str(cell).casefold() for cell in cells}
        )
        counts = [
            max(sum(not is_blank(cell) for cell in cells) - 1, 0)
            for cells in candidates[: next(data_row_indices, 0)]
        ]
    return counts.index(max(counts)) if any(counts) else None


def format_skipped_notes(unit: str, count: int) -> list[str]:
    span = f"{unit} 1" if count == 1 else f"{unit}s 1 to {count}"
    return [f"skipped {span}, above the header"] if count else []


@dataclass
class RawTable:
    """A header and columns of cells, in which None is a blank."""

    header_location: RowLocation
    column_names: Sequence[Any]
    row_numbers: Sequence[int]
    columns: Sequence[Column]
    notes: Sequence[str] = ()
    json_columns: Collection[str] = ()  # those that the file's metadata declares to be JSON
    decimal_hints: DecimalHints = field(default_factory=DecimalHints)
    layout: Any = None  # as in `StoredTable`
    format_column: Callable[[int], list[Any]] | None = None
    uncomputed_rows: Mapping[int, int] = field(default_factory=dict)  # a row number, by column index

    def to_source(self, column_mapper: ColumnMapper) -> RowSource:
        """Map and validate the column names, and return a source that parses the cells on access."""
        header_names = ["" if name is None else str(name) for name in self.column_names]
        # Spreadsheets pad a table with columns that have neither a name nor a value.
        used_indices = [
            index
            for index, name in enumerate(header_names)
            if name.strip() or not all(map(is_blank, self._iterate_cells(index)))
        ]
        for index in [index for index in used_indices if not header_names[index].strip()][1:]:
            header_names[index] = f"Unnamed: {index}"
        aliases = column_mapper.resolve_aliases(header_names)
        names = column_mapper.map_names([header_names[index] for index in used_indices], aliases)
        column_mapper.check_names(names, self.header_location)
        column_types = column_mapper.get_column_types(names)
        indices = dict(zip(names, used_indices, strict=True))
        declared_names = {name for name, index in indices.items() if header_names[index] in self.json_columns}
        stored_columns = self.columns
        self.columns = [*stored_columns]
        for name in (name for name in column_types if name not in declared_names):
            self.columns[indices[name]] = self._prepare_column(name, indices[name], column_types[name])
        parsers = self._choose_parsers(indices, column_types, declared_names, column_mapper)

        def iterate_parsed_cells(name: str, row_range: range | None = None) -> Iterator[Any]:
            parse = parsers[name]
            column = self.columns[indices[name]]
            cells = iterate_values(column, row_range)
            if isinstance(column, list) or str(column.type) in ("double", "float", "halffloat"):
                cells = (None if isinstance(cell, float) and cell != cell else cell for cell in cells)
            return (cell if cell is None else parse(cell) for cell in cells) if parse else cells

        def unpack_rows(row_range: range) -> Iterator[Row]:
            rows = zip(*(iterate_parsed_cells(name, row_range) for name in names), strict=True)
            return (dict(zip(names, cells, strict=True)) for cells in rows)

        def read_column(name: str) -> Column:
            needs_parsing = parsers[name] is str or (parsers[name] and self._may_hold_text(indices[name]))
            return list(iterate_parsed_cells(name)) if needs_parsing else self.columns[indices[name]]

        uncomputed_rows = {
            name: self.header_location._replace(number=self.uncomputed_rows[index])
            for name, index in indices.items()
            if index in self.uncomputed_rows
        }
        notes = [
            *self.notes,
            *(
                f"column {name!r} has formulas with no stored value, which are not read"
                for name in uncomputed_rows
            ),
        ]
        json_names = {name for name, parse in parsers.items() if parse is _parse_json_cell}
        stored = StoredTable(
            self.layout,
            stored_columns,
            indices,
            iterate_parsed_cells,
            json_names,
            self.format_column,
            uncomputed_rows,
        )
        file_name, unit, _ = self.header_location
        source = RowSource(
            file_name,
            unit,
            self.row_numbers,
            unpack_rows,
            names,
            aliases,
            notes,
            self.decimal_hints,
            read_column=read_column,
        )
        source.stored_table = stored
        source.check_computed(column_types if column_mapper.job else ())
        return source

    def _prepare_column(self, name: str, index: int, column_type: ColumnType) -> Column:
        """Return a job's column, with displayed text, parsed numbers, and None for a cell of spaces."""
        if not self._may_hold_text(index):
            return self.columns[index]
        column = (
            self.format_column(index)
            if column_type is ColumnType.TEXT and self.format_column
            else self.columns[index]
        )
        if column_type is not ColumnType.NUMBER:
            return _clear_whitespace(column)
        from groundling.data.number_parsing import is_mostly_numeric, parse_number_cells

        def locate_row(row_index: int) -> RowLocation:
            return self.header_location._replace(number=self.row_numbers[row_index])

        if is_mostly_numeric(column):
            return parse_number_cells(column, name, self.decimal_hints, locate_row)
        return _clear_whitespace(column)

    def _choose_parsers(
        self,
        indices: Mapping[str, int],
        column_types: Mapping[str, ColumnType],
        declared_names: Collection[str],
        column_mapper: ColumnMapper,
    ) -> dict[str, CellParser | None]:
        """Return each column's cell parser, or None if it needs none, and validate the JSON columns."""
        state_indices = [
            indices[name]
            for name in column_types
            if column_types[name] is ColumnType.STATE and name not in declared_names
        ]
        parser_by_type: dict[ColumnType | None, CellParser | None] = {
            ColumnType.STATE: self._choose_state_parser(state_indices),
            ColumnType.JSON: _parse_json_cell,
            ColumnType.BOOLEAN: lambda cell: _BOOLEAN_BY_TEXT.get(str(cell).strip().casefold(), cell),
        }
        parsers: dict[str, CellParser | None] = {}
        schema = column_mapper.find_schema(indices)
        allows_mixed_states = schema is not None and schema.allows_mixed_states
        for name, index in indices.items():
            column_type = column_types.get(name)
            if name in declared_names:
                column_type = ColumnType.JSON
            elif column_type is ColumnType.STEPS and self._may_hold_text(index):
                column_type = (
                    ColumnType.JSON if any(map(looks_like_json, self._iterate_cells(index))) else None
                )
            parsers[name] = (
                parser_by_type.get(column_type)
                if column_type is ColumnType.STATE or self._may_hold_text(index)
                else None
            )
            if (
                parsers[name] is _parse_json_cell
                and column_type is ColumnType.STATE
                and allows_mixed_states
                and self._is_plain_text(index)
            ):
                parsers[name] = str
            if parsers[name] is _parse_json_cell:
                self._check_json_column(name, index)
        return parsers

    def _iterate_cells(self, index: int) -> Iterator[Any]:
        return (cell for cell in iterate_values(self.columns[index]) if cell is not None)

    def _may_hold_text(self, index: int) -> bool:
        if isinstance(column := self.columns[index], list):
            return True
        is_scalar = not column.type.num_fields and not str(column.type).startswith("extension")
        return is_scalar and "string" in str(column.type) and column.null_count < len(column)

    def _is_plain_text(self, index: int) -> bool:
        """Whether the column at `index` holds non-JSON text, and no cell that starts like JSON."""
        if not self._may_hold_text(index) or any(map(looks_like_json, self._iterate_cells(index))):
            return False
        return not all(_BARE_JSON.fullmatch(str(cell).strip()) for cell in self._iterate_cells(index))

    def _choose_state_parser(self, indices: list[int]) -> CellParser:
        text_indices = [index for index in indices if self._may_hold_text(index)]
        types = {type(cell) for index in text_indices for cell in self._iterate_cells(index)}
        types |= {type(next(self._iterate_cells(index), None)) for index in indices}
        if str not in types or types & {JsonText, list, dict}:
            return lambda cell: json.loads(cell) if isinstance(cell, JsonText) else cell
        is_json = any(looks_like_json(cell) for index in text_indices for cell in self._iterate_cells(index))
        return _parse_json_cell if is_json else str

    def _check_json_column(self, name: str, index: int) -> None:
        for row_number, cell in zip(self.row_numbers, iterate_values(self.columns[index]), strict=True):
            try:
                _parse_json_cell(cell)
            except (ValueError, RecursionError) as error:
                raise InputError(
                    f"{self.header_location._replace(number=row_number)}: column {name!r} holds JSON, but "
                    f"{truncate_repr(cell, 40)} is not valid ({format_json_error(error)}); "
                    'write every cell of it as JSON, with text in "double quotes"'
                ) from None


def _clear_whitespace(column: Column) -> Column:
    """Return a column of text with None for each cell that holds only whitespace."""
    if isinstance(column, list):
        return [None if isinstance(cell, str) and cell.isspace() else cell for cell in column]
    import pyarrow as pa
    import pyarrow.compute as pc

    texts = column if column.type in (pa.string(), pa.large_string()) else column.cast(pa.large_string())
    is_whitespace = pc.utf8_is_space(texts)
    return pc.if_else(is_whitespace, None, texts) if pc.any(is_whitespace).as_py() else column


def _parse_json_cell(cell: Any) -> Any:
    if not isinstance(cell, str):
        return cell
    return json.loads(cell) if cell.strip() else None
