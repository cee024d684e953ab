"""Row containers that record each row's location, and build a row's dict only on access."""

from bisect import bisect_right
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, chain, islice
from pathlib import Path
from typing import Any, NamedTuple, overload

from groundling.data.read_options import DecimalHints
from groundling.data.schema import Row
from groundling.errors import InputError

Column = Any  # a list, or an Arrow array
BLOCK_BYTES = 1 << 20  # the size of an Arrow slice that is converted to Python values at once


class RowLocation(NamedTuple):
    """A row's position for error messages. `unit` is a word such as `line` or `row`."""

    source_name: str
    unit: str
    number: int

    def __str__(self) -> str:
        return (
            f"{self.source_name}, {self.unit} {self.number}"
            if self.source_name
            else f"{self.unit} {self.number}"
        )


def iterate_values(column: Column, row_range: range | None = None) -> Iterator[Any]:
    """Iterate over the cells of `column` in `row_range` (default all) as Python values, in blocks."""
    if isinstance(column, list):
        return iter(column) if row_range is None else map(column.__getitem__, row_range)
    from groundling.data.arrow_values import convert_to_python

    row_range = range(len(column)) if row_range is None else row_range
    block_length = (
        max(1, min(4096, BLOCK_BYTES * len(column) // (column.nbytes + 1))) if len(row_range) > 1 else 1
    )
    blocks = (
        column[start : min(start + block_length, row_range.stop)] for start in row_range[::block_length]
    )
    return chain.from_iterable(map(convert_to_python, blocks))


@dataclass(frozen=True)
class StoredTable:
    """A table as its file stores it. Names are the job's."""

    layout: Any  # the format-specific positions of the cells
    columns: Sequence[Column]  # unparsed, in the file's order
    indices: Mapping[str, int]  # into `columns`
    read_column: Callable[[str], Iterator[Any]]  # a column's values, as rows hold them
    json_names: Collection[str]  # of the columns whose text is JSON
    format_column: Callable[[int], list[Any]] | None  # a column as a spreadsheet displays it, by index
    uncomputed_rows: Mapping[str, RowLocation]  # each column's first formula that has no stored value


@dataclass
class RowSource:
    """One file's rows. Those in `materialized_rows` were returned to the caller, who may have edited them."""

    name: str
    location_unit: str
    row_numbers: Sequence[int]
    unpack_rows: Callable[[range], Iterable[Row]]
    columns: list[str]
    aliases: dict[str, str] = field(default_factory=dict)  # from the job's name to the user's
    notes: list[str] = field(default_factory=list)
    decimal_hints: DecimalHints = field(default_factory=DecimalHints)
    materialized_rows: dict[int, Row] = field(default_factory=dict)
    read_column: Callable[[str], Column] | None = None  # a table's column, without unpacking the others
    directory: Path | None = None  # of a data set
    stored_table: StoredTable | None = None
    edited_names: tuple[str, ...] = ()  # of the columns that `with_columns` has set
    extra_contents: str = ""  # what the file holds besides values, which a new file would lack
    # Given one row for each row of this source, it restores the digits that reading rounded off.
    restore_values: Callable[[Iterable[Row]], Iterable[Row]] = iter
    has_checked_corrections: bool = False

    def __len__(self) -> int:
        return len(self.row_numbers)

    def get_location(self, index: int) -> RowLocation:
        return RowLocation(self.name, self.location_unit, self.row_numbers[index])

    def check_computed(self, names: Iterable[str]) -> None:
        """Raise `InputError` for a formula that has no stored value in any of the columns `names`."""
        for name in names:
            if self.stored_table and (location := self.stored_table.uncomputed_rows.get(name)):
                raise InputError(
                    f"{location}: column {name!r} has a formula with no stored value; "
                    "open the workbook in a spreadsheet program, and save it again"
                )

    def iterate_rows(self) -> Iterator[Row]:
        for index, row in enumerate(self.unpack_rows(range(len(self)))):
            yield self.materialized_rows.get(index, row)

    def stream_rows(self) -> Iterator[tuple[Row, RowLocation]]:
        for row, number in zip(self.iterate_rows(), self.row_numbers, strict=True):
            yield row, RowLocation(self.name, self.location_unit, number)

    @property
    def is_table(self) -> bool:
        """Whether columns can be read directly, without unpacking rows."""
        return self.read_column is not None and not self.materialized_rows

    @property
    def all_columns(self) -> list[str]:
        """The column names, including any that the caller added to a materialized row."""
        return list(
            dict.fromkeys([*self.columns, *(name for row in self.materialized_rows.values() for name in row)])
        )

    def get_columns(self, names: Iterable[str] | None = None) -> dict[str, Column]:
        """Return the columns in `names` that exist, or all columns. Arrow arrays are not converted."""
        available_names = self.all_columns
        selected_names = (
            available_names if names is None else [name for name in names if name in available_names]
        )
        if self.read_column and self.is_table:
            return {name: self.read_column(name) for name in selected_names}
        columns: dict[str, Column] = {name: [] for name in selected_names}
        for row in self.iterate_rows() if selected_names else ():
            for name, cells in columns.items():
                cells.append(row.get(name))
        return columns

    def with_columns(self, added_columns: Mapping[str, Column]) -> RowSource:
        """Return a copy with `added_columns` appended, or replacing the columns of the same names."""

        def unpack_rows(row_range: range) -> Iterator[Row]:
            cells = zip(
                *(iterate_values(column, row_range) for column in added_columns.values()), strict=True
            )
            for index, row, values in zip(row_range, self.unpack_rows(row_range), cells, strict=True):
                yield self.materialized_rows.get(index, row) | dict(zip(added_columns, values, strict=True))

        def read_column(name: str) -> Column:
            return added_columns[name] if name in added_columns else self.get_columns([name])[name]

        names = list(dict.fromkeys([*self.all_columns, *added_columns]))
        return replace(
            self,
            unpack_rows=unpack_rows,
            columns=names,
            materialized_rows={},
            read_column=read_column if self.is_table else None,
            edited_names=(*self.edited_names, *added_columns),
        )

    def _get_name_swaps(self) -> dict[str, str]:
        """Return the mapping that exchanges the job's and the user's name of each aliased column."""
        return {user_name: job_name for job_name, user_name in self.aliases.items()} | self.aliases

    def with_original_names(self) -> RowSource:
        """Return a view with the user's original column names."""
        if not self.aliases:
            return self
        name_swaps = self._get_name_swaps()

        def unpack_rows(row_range: range) -> Iterator[Row]:
            return (
                self.restore_names(row)
                for row in islice(self.iterate_rows(), row_range.start, row_range.stop)
            )

        def read_column(name: str) -> Column:
            return self.get_columns([name_swaps.get(name, name)])[name_swaps.get(name, name)]

        names = [name_swaps.get(name, name) for name in self.all_columns]
        return RowSource(
            self.name,
            self.location_unit,
            self.row_numbers,
            unpack_rows,
            names,
            read_column=read_column if self.is_table else None,
        )

    def restore_names(self, row: Row) -> Row:
        """Return `row` with the user's original column names."""
        if not self.aliases:
            return row
        name_swaps = self._get_name_swaps()
        return {name_swaps.get(name, name): value for name, value in row.items()}

    @staticmethod
    def from_rows(rows: Sequence[Row], name: str = "", unit: str = "row") -> RowSource:
        names = list(dict.fromkeys(column for row in rows for column in row))
        return RowSource(
            name,
            unit,
            range(1, len(rows) + 1),
            lambda row_range: (dict(rows[index]) for index in row_range),
            names,
        )


class Rows(Sequence[Row]):
    """A sequence of dicts. Jobs stream it, so a million rows never exist as dicts at once."""

    def __init__(self, sources: Iterable[RowSource]) -> None:
        self.sources = list(sources)
        self._source_offsets = list(accumulate(map(len, self.sources), initial=0))

    @property
    def notes(self) -> list[str]:
        """Messages about what was skipped or adjusted while reading."""
        return [f"{source.name}: {note}" for source in self.sources for note in source.notes]

    def iterate_uncached(self) -> Iterator[Row]:
        """Iterate over the rows without materializing them. The caller must neither retain nor edit them."""
        return (row for source in self.sources for row in source.iterate_rows())

    def stream_rows(self) -> Iterator[tuple[Row, RowLocation]]:
        return (pair for source in self.sources for pair in source.stream_rows())

    def __len__(self) -> int:
        return self._source_offsets[-1]

    def __iter__(self) -> Iterator[Row]:
        for source in self.sources:
            for index, row in enumerate(source.iterate_rows()):
                yield source.materialized_rows.setdefault(index, row)

    @overload
    def __getitem__(self, index: int) -> Row: ...
    @overload
    def __getitem__(self, index: slice) -> list[Row]: ...
    def __getitem__(self, index: int | slice) -> Row | list[Row]:
        position = range(len(self))[index]
        if isinstance(position, range):
            return [self[row_index] for row_index in position]
        source_index = bisect_right(self._source_offsets, position) - 1
        source = self.sources[source_index]
        offset = position - self._source_offsets[source_index]
        if offset not in source.materialized_rows:
            [source.materialized_rows[offset]] = source.unpack_rows(range(offset, offset + 1))
        return source.materialized_rows[offset]

    def __add__(self, other: Iterable[Row]) -> Sequence[Row]:
        return Rows(self.sources + other.sources) if isinstance(other, Rows) else [*self, *other]

    def __radd__(self, other: Iterable[Row]) -> list[Row]:
        return [*other, *self]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and list(self) == list(other)

    def __repr__(self) -> str:
        return f"<{len(self):,} rows from {', '.join(source.name for source in self.sources)}>"


def iterate_uncached(rows: Iterable[Row]) -> Iterable[Row]:
    return rows.iterate_uncached() if isinstance(rows, Rows) else rows
