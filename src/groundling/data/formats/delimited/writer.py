"""Writing CSV and TSV: a new file, or the file that was read with only the changed fields replaced."""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import batched, chain, islice, repeat
from pathlib import Path
from typing import BinaryIO

import numpy as np
import pyarrow.compute as pc

from groundling.data.column_table import ColumnTable, build_format_error
from groundling.data.formats import get_suffix
from groundling.data.formats.delimited.dialect import BYTE_ORDER_MARK, Dialect, needs_formula_escape
from groundling.data.formats.delimited.reader import DelimitedLayout
from groundling.data.formats.text_edits import TextEdits, collect_text_edits
from groundling.data.number_parsing import detect_decimal_mark
from groundling.data.output import Output
from groundling.data.read_options import DecimalHints
from groundling.data.rows import Column

_BATCH_CELLS = 1 << 18
_BATCH_LINES = 4096


def _choose_decimal_mark(hints: DecimalHints) -> str:
    """Choose the decimal mark of the numbers that are added to a table: its own, or its format's."""
    if hints.explicit_mark or hints.default_mark == ".":
        return hints.explicit_mark or "."
    return detect_decimal_mark(hints.get_table_columns()) or hints.default_mark or "."


def _join_fields(columns: Sequence[Column], dialect: Dialect, decimal_mark: str) -> Iterator[str]:
    """Yield the fields of each row of `columns`, joined by the delimiter."""
    batch_size = max(_BATCH_CELLS // len(columns), 1024)
    for start in range(0, len(columns[0]), batch_size):
        fields = [dialect.encode_fields(cells[start : start + batch_size], decimal_mark) for cells in columns]
        yield from pc.binary_join_element_wise(*fields, dialect.delimiter).to_pylist()


def _format_new_file(table: ColumnTable, dialect: Dialect, decimal_mark: str, path: Path) -> Iterator[str]:
    if table.has_only_scalar_states:
        raise build_format_error(f"{path}: states that are bare numbers would read back as text")
    table.encode_ambiguous_states()
    yield dialect.delimiter.join(dialect.encode_fields([*table.columns]).to_pylist()) + dialect.line_end
    for record in _join_fields([*table.columns.values()], dialect, decimal_mark) if table.columns else ():
        yield (record or '""') + dialect.line_end


def _encode_replacements(
    layout: DelimitedLayout, changed_cells: dict[int, dict[int, object]], decimal_mark: str
) -> list[tuple[int, list[str | None]]]:
    """Return each column's index and new fields, with None for a field that stays as it is.

    Besides the changed cells, those that a spreadsheet would run as a formula are replaced, escaped.
    """
    replacements = []
    for column_index, column in enumerate(layout.columns):
        unescaped_rows = np.flatnonzero(pc.fill_null(needs_formula_escape(column), False))
        cells = dict(zip(unescaped_rows.tolist(), column.take(unescaped_rows).to_pylist(), strict=True))
        if cells := cells | changed_cells.get(column_index, {}):
            fields: list[str | None] = [None] * len(column)
            padding = " " if layout.dialect.has_spaces and column_index > 0 else ""
            encoded = _join_fields([[*cells.values()]], layout.dialect, decimal_mark)
            for row_index, text in zip(cells, encoded, strict=True):
                fields[row_index] = padding + text
            replacements.append((column_index, fields))
    return replacements


def _format_edited_file(
    layout: DelimitedLayout, edits: TextEdits, row_mask: Iterable[bool] | None, decimal_mark: str
) -> Iterator[str]:
    """Yield the file's own lines, with changed fields replaced and new ones appended."""
    dialect = layout.dialect
    separator = dialect.separator
    column_count = len(layout.columns)
    replacements = _encode_replacements(layout, edits.changed_cells, decimal_mark)
    escaped = re.escape(separator)
    padding = " *" if dialect.has_spaces else ""
    field_pattern = re.compile(rf'({padding}"[^"]*(?:""[^"]*)*"|[^{escaped}]*){escaped}')
    delimiter = dialect.delimiter if edits.new_columns else ""
    new_names = delimiter + delimiter.join(dialect.encode_fields([*edits.new_columns]).to_pylist())
    new_fields = (
        _join_fields([*edits.new_columns.values()], dialect, decimal_mark) if delimiter else repeat("")
    )
    is_edited = np.zeros(len(layout.first_lines), bool)
    is_edited[layout.short_rows] = True
    for _, fields in replacements:
        is_edited |= np.array([text is not None for text in fields], bool)
    lines = dialect.open_lines(layout.data)
    line_number = 1

    def copy_other_lines(stop: int | None) -> Iterator[str]:
        """Copy titles and empty rows up to the line `stop`, and extend each header among them."""
        number = line_number
        while number != stop and (line := next(lines, None)) is not None:
            if line_count := layout.header_lines.get(number, 0):
                line += "".join(islice(lines, line_count - 1))
                record = line.rstrip("\r\n")
                line = record + new_names + line[len(record) :]
            number += line_count or 1
            yield line

    rows = zip(layout.first_lines, is_edited.tolist(), new_fields, row_mask or repeat(True), strict=False)
    for row_index, (first_line, needs_split, appended, is_included) in enumerate(rows):
        if first_line != line_number:
            yield from copy_other_lines(first_line)
        line_count = layout.line_counts.get(row_index, 1)
        line = next(lines) if line_count == 1 else "".join(islice(lines, line_count))
        line_number = first_line + line_count
        record = line.rstrip("\r\n")
        line_end = line[len(record) :]
        if needs_split:
            cells = field_pattern.findall(record + separator) if '"' in record else record.split(separator)
            cells += [""] * (column_count - len(cells))
            for column_index, fields in replacements:
                if (text := fields[row_index]) is not None:
                    cells[column_index] = text
            record = separator.join(cells)
        if is_included:
            yield f"{record}{delimiter}{appended}{line_end}"
    yield from copy_other_lines(None)


def write(output: Output, file: BinaryIO, path: Path) -> None:
    suffix = get_suffix(path)
    dialect = Dialect("," if suffix == ".csv" else "\t")
    decimal_mark = "."
    template = None
    for source in (part.source for part in reversed(output.parts)):
        layout = source.stored_table and source.stored_table.layout
        if isinstance(layout, DelimitedLayout) and (layout.suffix or ".csv") == suffix:
            dialect = layout.dialect
            decimal_mark = _choose_decimal_mark(source.decimal_hints)
            template = output.get_template(DelimitedLayout)
    if template:
        part, stored = template
        edits = collect_text_edits(part, stored, output.column_mapper, has_types=False)
        lines = _format_edited_file(stored.layout, edits, part.get_row_mask(), decimal_mark)
    else:
        lines = _format_new_file(
            ColumnTable.from_rows(output.get_rows(path), output.column_mapper), dialect, decimal_mark, path
        )
    if dialect.has_byte_order_mark:
        lines = chain([BYTE_ORDER_MARK], lines)
    try:
        for batch in batched(lines, _BATCH_LINES, strict=False):
            file.write("".join(batch).encode(dialect.codec))
    except UnicodeEncodeError as error:
        character = error.object[error.start : error.end]
        raise build_format_error(
            f"{path}: the input's encoding, {dialect.codec}, cannot hold {character!r}"
        ) from None
