"""Reading CSV and TSV."""

import csv
import re
from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from groundling.data.formats import decode_text, get_suffix
from groundling.data.formats.delimited.dialect import Dialect, remove_formula_escapes, resolve_codec
from groundling.data.raw_table import MAX_HEADER_LINES, RawTable, find_header_index, format_skipped_notes
from groundling.data.read_options import DecimalHints, ReadOptions
from groundling.data.rows import Column, RowLocation, RowSource
from groundling.data.schema import ColumnMapper
from groundling.errors import InputError

SEPARATORS = ",;\t"
MAX_CELL_LENGTH = 1 << 26  # characters
BLOCK_CELLS = 200_000  # held as Python strings at once

_SEPARATOR_LINE = re.compile(r'("?)sep=([^\r\n"])\1\2*[\r\n]*', re.IGNORECASE)
_DEFAULT_DECIMAL_MARKS = {",": ".", ";": ","}


@dataclass
class DelimitedLayout:
    """Where the records of a file are. Lines count from 1."""

    data: bytes = field(repr=False)
    suffix: str
    dialect: Dialect
    header_lines: dict[int, int] = field(default_factory=dict)  # the line count of each, by its first line
    first_lines: array[int] = field(default_factory=lambda: array("q"))  # of each row
    line_counts: dict[int, int] = field(default_factory=dict)  # by row index, where over 1
    short_rows: list[int] = field(default_factory=list)
    columns: Sequence[Column] = ()


def _pack_cells(cells: Iterable[str]) -> Column:
    """Return an Arrow array of `cells`, without formula escapes, and with null for an empty cell."""
    column = remove_formula_escapes(pa.array(cells, pa.string()))
    return pc.if_else(pc.equal(column, ""), None, column)


def _find_header(lines: list[str], column_mapper: ColumnMapper) -> tuple[int, str]:
    """Return the index of the header among `lines`, and the separator."""
    declared = _SEPARATOR_LINE.fullmatch(lines[0]) if lines else None
    separators = declared[2] if declared else SEPARATORS
    candidates = [
        (index, separator, next(csv.reader([line], delimiter=separator, skipinitialspace=separator != " ")))
        for index, line in enumerate(lines)
        for separator in separators
        if line.strip(separators + " \r\n") and (index or not declared)
    ]
    if not candidates:
        return len(lines), separators[0]
    best_index = find_header_index([cells for _, _, cells in candidates], column_mapper)
    first_line_candidates = candidates[: len(separators)]
    return (
        max(first_line_candidates, key=lambda candidate: len(candidate[2]))
        if best_index is None
        else candidates[best_index]
    )[:2]


def _detect_dialect(data: bytes, column_mapper: ColumnMapper, encoding: str) -> tuple[Dialect, int]:
    """Return the dialect of `data`, and the count of lines above its header."""
    codec, has_byte_order_mark = resolve_codec(data, encoding)
    dialect = Dialect(",", codec=codec, has_byte_order_mark=has_byte_order_mark)
    lines = list(islice(dialect.open_lines(data), MAX_HEADER_LINES))
    header_index, separator = _find_header(lines, column_mapper)
    header = "".join(lines[header_index : header_index + 1])
    has_spaces = header.count(f"{separator} ") == header.count(separator) > 0
    line_end = header[len(header.rstrip("\r\n")) :] or dialect.line_end
    return replace(dialect, separator=separator, has_spaces=has_spaces, line_end=line_end), header_index


def read(data: bytes, name: str, column_mapper: ColumnMapper, options: ReadOptions) -> RowSource:
    decode_text(data, name, options.encoding)
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CELL_LENGTH))
    line = 1
    rows = []
    blocks = []
    try:
        dialect, skipped_line_count = _detect_dialect(data, column_mapper, options.encoding)
        layout = DelimitedLayout(data, get_suffix(Path(name)), dialect)
        notes = format_skipped_notes("line", skipped_line_count)
        lines = islice(dialect.open_lines(data), skipped_line_count, None)
        reader = csv.reader(
            lines, delimiter=dialect.separator, skipinitialspace=dialect.has_spaces, strict=True
        )
        names = next(reader, [])
        header_location = RowLocation(name, "line", skipped_line_count + 1)
        column_count = len(names)
        if any(names):
            column_mapper.check_names(
                column_mapper.map_names(
                    [column_name for column_name in names if column_name.strip()],
                    column_mapper.resolve_aliases(names),
                ),
                header_location,
            )
        layout.header_lines[skipped_line_count + 1] = reader.line_num
        line = skipped_line_count + reader.line_num + 1
        first_lines = layout.first_lines
        block_size = BLOCK_CELLS // max(column_count, 1)
        for cells in reader:
            next_line = skipped_line_count + reader.line_num + 1
            if cells == names and column_count > 1:
                notes.append(f"skipped line {line}, which repeats the header")
                layout.header_lines[line] = next_line - line
            elif "".join(cells).strip():
                if len(cells) != column_count:
                    if len(cells) > column_count:
                        raise InputError(
                            f"{name}, "
                            f"line {line}: this row has {len(cells)} cells and the header {column_count}; "
                            "name every column, or put double quotes around a cell that holds "
                            f"{dialect.separator!r}"
                        )
                    layout.short_rows.append(len(first_lines))
                    cells += [""] * (column_count - len(cells))
                if next_line - line > 1:
                    layout.line_counts[len(first_lines)] = next_line - line
                first_lines.append(line)
                rows.append(cells)
                if len(rows) > block_size:
                    blocks.append([*map(_pack_cells, zip(*rows, strict=True))])
                    rows.clear()
            line = next_line
    except csv.Error as error:
        raise InputError(
            f'{name}, line {line}: {error}; close each quoted cell, and write a quote inside one as ""'
        ) from None
    blocks.append([_pack_cells([cells[index] for cells in rows]) for index in range(column_count)])
    layout.columns = [*map(pa.chunked_array, zip(*blocks, strict=True))]
    if layout.short_rows:
        notes.append(
            f"short rows, whose last cells were read as blank: {len(layout.short_rows):,}, "
            f"from line {first_lines[layout.short_rows[0]]}"
        )
    hints = DecimalHints(
        options.decimal, _DEFAULT_DECIMAL_MARKS.get(dialect.separator), lambda: layout.columns
    )
    names = _pack_cells(names).to_pylist()
    return RawTable(
        header_location, names, first_lines, layout.columns, notes, decimal_hints=hints, layout=layout
    ).to_source(column_mapper)
