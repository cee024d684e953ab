"""Output rows, linked to their sources so that an input file can be written back with edits."""

import gzip
import io
import logging
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import batched, chain
from operator import is_
from os import PathLike
from pathlib import Path
from typing import Any, BinaryIO

from groundling.data.cell_values import is_missing
from groundling.data.column_table import BATCH_SIZE, transpose_rows
from groundling.data.formats import get_format_module, is_compressed
from groundling.data.rows import Column, Rows, RowSource, StoredTable, iterate_values
from groundling.data.safe_writes import check_output, replace_file
from groundling.data.schema import ColumnMapper, Row


class FilledRows(list[Row]):
    """One row for each row of `sources`. `write` uses those as templates while the list is unmodified."""

    def __init__(self, rows: Iterable[Row], sources: Sequence[RowSource]) -> None:
        super().__init__(rows)
        self._sources = sources
        self._initial_rows = [*self]

    def split_by_source(self) -> list[SourceOutput] | None:
        """Return each source's rows, or None if rows were added, removed, replaced or reordered."""
        is_aligned = len(self) == len(self._initial_rows) == sum(map(len, self._sources))
        if not (is_aligned and all(map(is_, self, self._initial_rows, strict=True))):
            return None
        parts = []
        start = 0
        for source in self._sources:
            parts.append(SourceOutput(source, self[start : start + len(source)]))
            start += len(source)
        return parts

    def __reduce__(self) -> tuple[Any, ...]:
        return list, ([*self],)


def _is_same_value(old: Any, new: Any) -> bool:
    if old is None or is_missing(new):
        return old is None and is_missing(new)
    return (old == new) is True and isinstance(old, bool) == isinstance(new, bool)


def _find_changes(old_cells: Iterable[Any], new_cells: Iterable[Any]) -> Iterator[tuple[int, Any]]:
    """Yield the index and the new value of each cell that differs."""
    batches = (batched(cells, BATCH_SIZE, strict=False) for cells in (old_cells, new_cells))
    for batch_index, (old_batch, new_batch) in enumerate(zip(*batches, strict=True)):
        if [*map(type, old_batch)] != [*map(type, new_batch)] or old_batch != new_batch:
            for index, (old, new) in enumerate(
                zip(old_batch, new_batch, strict=True), batch_index * BATCH_SIZE
            ):
                if old is not new and not _is_same_value(old, new):
                    yield index, new


@dataclass
class SourceOutput:
    """The output for one source. Column names are the job's."""

    source: RowSource
    rows: Iterable[Row] | None = None  # one for each row of `source`; None means the rows of `source`
    writable_names: Collection[str] | None = None  # if set, `rows` change no other stored column
    only_filled: bool = False
    restores_names: bool = False  # whether to undo `--column` in a file of another format

    def get_stored_table(self, layout_type: type) -> StoredTable | None:
        """Return the source's stored table, if its layout is a `layout_type` and no column was deleted."""
        stored = self.source.stored_table
        if stored is None or not isinstance(stored.layout, layout_type):
            return None
        if self.writable_names is None and (self.rows is not None or not self.source.is_table):
            deleted_names = set(stored.indices)
            for row in self.source.iterate_rows() if self.rows is None else self.rows:
                if not (deleted_names := deleted_names - row.keys()):
                    break
            return None if deleted_names else stored
        return stored

    @cached_property
    def columns(self) -> dict[str, Column]:
        """The columns that are new or may differ from the stored ones."""
        source = self.source
        if self.rows is None:
            return source.get_columns(source.edited_names if source.is_table else None)
        assert source.stored_table
        fixed_names = (
            () if self.writable_names is None else source.stored_table.indices.keys() - self.writable_names
        )
        return transpose_rows(self.rows, fixed_names)

    def get_new_columns(self, stored: StoredTable) -> dict[str, Column]:
        return {name: cells for name, cells in self.columns.items() if name not in stored.indices}

    def find_changed_cells(self, stored: StoredTable) -> dict[str, dict[int, Any]]:
        """Return the new value of each stored cell that changed, by column name and row index."""
        changes: dict[str, dict[int, Any]] = {}
        for name in (name for name in self.columns if name in stored.indices):
            cells = dict(_find_changes(stored.read_column(name), iterate_values(self.columns[name])))
            if cells:
                changes[name] = cells
        return changes

    def get_row_mask(self) -> list[bool] | None:
        """Return whether to write each row, or None for all of them."""
        return [*map(bool, iterate_values(self.columns["filled"]))] if self.only_filled else None

    def get_file_column_name(self, name: str) -> str:
        """Return the name that the job's column `name` has in the file, with aliases reversed."""
        return str(next(iter(self.source.restore_names({name: None}))))

    def iterate_rows(self) -> Iterator[Row]:
        """Yield whole rows, for a file that is not written from the stored table."""
        source = self.source
        rows = source.restore_values(source.iterate_rows() if self.rows is None else self.rows)
        rows = (row for row in rows if row["filled"]) if self.only_filled else rows
        return map(source.restore_names, rows) if self.restores_names and source.aliases else iter(rows)


@dataclass
class Output:
    """The argument of a format's `write`: rows from `parts`, or else `sourceless_rows`."""

    parts: Sequence[SourceOutput] = ()
    sourceless_rows: Iterable[Row] = ()
    column_mapper: ColumnMapper = field(default_factory=ColumnMapper)
    # Called before writing, with a message for each feature of an input file that the output loses.
    report_loss: Callable[[str], None] = logging.getLogger("groundling").warning

    @staticmethod
    def from_rows(rows: Iterable[Row]) -> Output:
        if isinstance(rows, Rows):
            return Output([SourceOutput(source) for source in rows.sources])
        parts = rows.split_by_source() if isinstance(rows, FilledRows) else None
        return Output(parts) if parts else Output(sourceless_rows=rows)

    def get_layouts[Layout](self, layout_type: type[Layout]) -> list[Layout]:
        tables = (part.source.stored_table for part in self.parts)
        return [table.layout for table in tables if table and isinstance(table.layout, layout_type)]

    def get_template(self, layout_type: type) -> tuple[SourceOutput, StoredTable] | None:
        """Return the only part and its stored table, if the output can be that file with edits."""
        stored = self.parts[0].get_stored_table(layout_type) if len(self.parts) == 1 else None
        return (self.parts[0], stored) if stored else None

    def get_rows(self, path: Path) -> Iterable[Row]:
        """Return whole rows for a new file at `path`, and report what else their sources' files hold."""
        for source in (part.source for part in self.parts if part.source.extra_contents):
            self.report_loss(
                f"{path} will hold values only, without the {source.extra_contents} of {source.name}; "
                "to keep those, write all the rows of that one file in its own format"
            )
        if len(self.parts) == 1 and (part := self.parts[0]).rows is None and not part.only_filled:
            source = part.source
            if source.is_table and source.restore_values is iter:
                return Rows([source.with_original_names() if part.restores_names else source])
        return chain(self.sourceless_rows, *(part.iterate_rows() for part in self.parts))

    def write_file(self, file: BinaryIO, path: Path) -> None:
        """Write to `file` in the format that the extension of `path` names."""
        if not is_compressed(path):
            get_format_module(path).write(self, file, path)
            return
        get_format_module(path).write(self, buffer := io.BytesIO(), path)  # a workbook's writer seeks
        file.write(gzip.compress(buffer.getbuffer(), compresslevel=6))


def write(rows: Iterable[Row], path: str | PathLike[str], *, force: bool = False) -> None:
    """Write rows to a file, atomically.

    Rows from `read`, and the list that a job's `predict` returns for them, are written into a copy of
    their input file if the format is the same. That preserves a workbook's other sheets, a CSV's dialect
    and Parquet's types.

    Args:
        rows: The rows, as dicts.
        path: The output file. Its extension selects the format: `.jsonl`, `.ndjson`, `.json`, `.csv`,
            `.tsv`, `.txt`, `.parquet`, `.xlsx` or `.xlsm`, optionally followed by `.gz`.
        force: Whether to replace an existing file.

    Raises:
        InputError: If the extension is unknown, `path` is not writable, `path` exists and `force` is
            false, or the format cannot represent the rows.
    """
    path = Path(path)
    get_format_module(path)
    check_output(path, force)
    with replace_file(path) as file:
        Output.from_rows(rows).write_file(file, path)
