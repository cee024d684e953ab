"""Reading a workbook's table as a spreadsheet program displays it."""

import re
import zlib
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any
from xml.etree.ElementTree import ParseError
from zipfile import BadZipFile

from openpyxl.utils.cell import get_column_letter

from groundling.data.cell_values import is_blank
from groundling.data.column_table import format_normalized_cell
from groundling.data.display_text import DisplayText
from groundling.data.formats import check_archive
from groundling.data.formats.workbook.number_formats import GENERAL, format_value, parse_display_text
from groundling.data.formats.workbook.package import Package, SheetEntry, list_sheets
from groundling.data.formats.workbook.styles import Styles
from groundling.data.formats.workbook.worksheet import Worksheet, WorksheetReader
from groundling.data.raw_table import MAX_HEADER_LINES, RawTable, find_header_index, format_skipped_notes
from groundling.data.read_options import DecimalHints, ReadOptions
from groundling.data.rows import RowLocation, RowSource
from groundling.data.schema import ColumnMapper, Row
from groundling.errors import InputError

MAX_CELLS = 200_000_000
_IDENTIFIER_FORMAT = re.compile(r'00[0\\" -]*')  # postal codes and the like, whose leading zeros matter
_PARSE_ERRORS = (
    BadZipFile,
    EOFError,
    LookupError,
    ParseError,
    RuntimeError,
    StopIteration,
    ValueError,
    zlib.error,
)


@dataclass
class WorkbookLayout:
    """Where a table is in its workbook. Rows and columns count from 1."""

    data: bytes = field(repr=False)
    part_name: str
    sheet: Worksheet = field(repr=False)
    header_rows: list[int]  # the first has the names, and any others repeat them
    row_numbers: list[int]
    column_numbers: list[int]


def _list_rows(sheet: Worksheet) -> list[int]:
    """Return the numbers of the rows that are not blank."""
    numbers: set[int] = set()
    for cells in sheet.values.values():
        numbers.update(row for row in cells.keys() - numbers if not is_blank(cells[row]))
    return sorted(numbers)


def _find_header(sheet: Worksheet, rows: Sequence[int], column_mapper: ColumnMapper) -> int | None:
    """Return the index among `rows` of the header that holds a job's columns, if there is one."""
    columns = [sheet.values[column] for column in sorted(sheet.values)]
    return find_header_index(
        [[cells.get(row) for cells in columns] for row in rows[:MAX_HEADER_LINES]], column_mapper
    )


def _choose_sheet(
    reader: WorksheetReader, entries: list[SheetEntry], column_mapper: ColumnMapper
) -> tuple[SheetEntry | None, list[str]]:
    """Return the first visible sheet with a job's columns, or else with any rows, and notes on the rest."""
    ranks = {}
    notes = {}
    for entry in entries:
        sheet = reader.read_worksheet(entry.part_name, MAX_HEADER_LINES + 1)
        if rows := _list_rows(sheet):
            header_index = _find_header(sheet, rows, column_mapper)
            notes[entry] = f"skipped the {'sheet' if entry.is_visible else 'hidden sheet'} {entry.title!r}"
            if entry.is_visible:
                has_only_header = (header_index or 0) == len(rows) - 1
                ranks[entry] = (has_only_header, header_index is None)
    chosen = min(ranks, key=ranks.__getitem__, default=None)
    return chosen, [note for entry, note in notes.items() if entry != chosen]


def select_within(numbers: Sequence[int], bounds: range) -> Sequence[int]:
    """Return those of the sorted `numbers` that lie in `bounds`."""
    return numbers[bisect_left(numbers, bounds.start) : bisect_left(numbers, bounds.stop)]


def _copy_merged_value(
    sheet: Worksheet, merged: tuple[range, range], rows: Iterable[int], column: int
) -> None:
    first_row, first_column = merged[0][0], merged[1][0]
    tables: list[dict[int, dict[int, Any]]] = [sheet.values, sheet.styles, sheet.formulas]
    for cells in tables:
        if first_row in cells.get(first_column, ()):
            cells[column].update(dict.fromkeys(rows, cells[first_column][first_row]))


def _locate_table(
    data: bytes, entry: SheetEntry, sheet: Worksheet, column_mapper: ColumnMapper
) -> tuple[WorkbookLayout, list[str]]:
    """Find the header and the rows, and give each cell of a merged range the range's value."""
    rows = _list_rows(sheet)
    for merged in sheet.merged_ranges:
        _copy_merged_value(sheet, merged, select_within(rows, merged[0]), merged[1][0])
    first_header_row = rows[_find_header(sheet, rows, column_mapper) or 0]
    header_ends = [span[-1] for span, _ in sheet.merged_ranges if first_header_row in span]
    header_row = rows[bisect_left(rows, max(header_ends, default=first_header_row) + 1) - 1]
    names: dict[int, Any] = {}
    for column, cells in sorted(sheet.values.items()):
        if not is_blank(name := cells.get(header_row, cells.get(first_header_row))):
            # Under a header of two rows, several groups may have a column of one name.
            is_repeated = header_row != first_header_row and name in names.values()
            cells[header_row] = names[column] = f"{name} {get_column_letter(column)}" if is_repeated else name
    header_columns = sorted(names)
    rows = rows[bisect_left(rows, header_row + 1) :]
    notes = format_skipped_notes("row", first_header_row - 1)
    heading_rows: set[int] = set()
    for merged in sheet.merged_ranges:
        columns, merged_rows = select_within(header_columns, merged[1]), select_within(rows, merged[0])
        if len(columns) == len(names) > 1:
            heading_rows.update(merged_rows)
        for column in columns:
            _copy_merged_value(sheet, merged, merged_rows, column)
    notes += [f"skipped row {row}, which is merged across the table" for row in sorted(heading_rows)]
    repeated_header_rows = rows if len(names) > 1 else []
    for column, name in names.items():
        repeated_header_rows = [row for row in repeated_header_rows if sheet.values[column].get(row) == name]
    notes += [f"skipped row {row}, which repeats the header" for row in repeated_header_rows]
    totals_rows = sheet.totals_rows.intersection(rows)
    notes += [f"skipped row {row}, which holds a table's totals" for row in sorted(totals_rows)]
    excluded = heading_rows.union(repeated_header_rows, totals_rows)
    rows = [row for row in rows if row not in excluded]
    columns = sorted(column for column, cells in sheet.values.items() if cells)
    return WorkbookLayout(
        data, entry.part_name, sheet, [header_row, *repeated_header_rows], rows, columns
    ), notes


def _format_cells(
    cells: list[Any], rows: Iterable[int], cell_styles: dict[int, int], styles: Styles
) -> list[Any]:
    """Return `cells`, with a `DisplayText` for each number or date whose display differs from `str`."""
    formats = {style: styles.get_number_format(style) for style in {0, *cell_styles.values()}}

    def format_cell(cell: Any, row: int) -> Any:
        number_format = formats[cell_styles.get(row, 0)]
        if number_format == GENERAL and not isinstance(cell, float):
            return cell
        text = format_value(cell, number_format)
        is_plain = number_format == GENERAL and text == format_normalized_cell(cell)
        return cell if is_plain else DisplayText.from_value(text, cell, number_format)

    return [
        cell if cell is None or isinstance(cell, str | bool) else format_cell(cell, row)
        for cell, row in zip(cells, rows, strict=True)
    ]


def _restore_value(cell: Any) -> Any:
    if not isinstance(cell, DisplayText):
        return cell
    return str(cell) if parse_display_text(cell, cell.number_format) == cell.value else cell.value


def _build_source(
    layout: WorkbookLayout,
    styles: Styles,
    notes: list[str],
    name: str,
    column_mapper: ColumnMapper,
    options: ReadOptions,
) -> RowSource:
    sheet = layout.sheet
    rows = layout.row_numbers
    header_row = layout.header_rows[0]
    if len(rows) * len(layout.column_numbers) > MAX_CELLS:
        raise InputError(f"{name}: its table has over {MAX_CELLS:,} cells; split it, or save it as Parquet")
    names = []
    columns = []
    uncomputed_rows: dict[int, int] = {}
    for index, column_number in enumerate(layout.column_numbers):
        values = sheet.values.pop(column_number)
        cell_styles = sheet.styles.get(column_number, {})
        formats = {style: styles.get_number_format(style) for style in {*cell_styles.values()}}
        if identifier_styles := {
            style for style, code in formats.items() if _IDENTIFIER_FORMAT.fullmatch(code)
        }:
            for row, style in cell_styles.items():
                if style in identifier_styles and isinstance(values[row], int):
                    values[row] = format_value(values[row], formats[style])
        names += _format_cells([values.get(header_row)], [header_row], cell_styles, styles)
        columns.append([*map(values.get, rows)])
        uncomputed = {
            row for row, has_value in sheet.formulas.get(column_number, {}).items() if not has_value
        }
        if uncomputed and (uncomputed_table_rows := uncomputed.intersection(rows)):
            uncomputed_rows[index] = min(uncomputed_table_rows)

    def format_column(index: int) -> list[Any]:
        column_number = layout.column_numbers[index]
        cells = columns[index]
        if error_rows := sheet.error_rows.get(column_number):  # an error value such as #N/A is read as blank
            cells = [None if row in error_rows else cell for row, cell in zip(rows, cells, strict=True)]
        return _format_cells(cells, rows, sheet.styles.get(column_number, {}), styles)

    hints = DecimalHints(options.decimal, None, lambda: columns)
    raw_table = RawTable(
        RowLocation(name, "row", header_row), names, rows, columns, notes, decimal_hints=hints, layout=layout
    )
    raw_table.format_column = format_column
    raw_table.uncomputed_rows = uncomputed_rows
    return raw_table.to_source(column_mapper)


def _restore_values(rows: Iterable[Row]) -> Iterable[Row]:
    """Replace displayed text by the stored value wherever the text shows fewer digits."""
    for row in rows:
        has_display_text = DisplayText in map(type, row.values())
        yield {name: _restore_value(cell) for name, cell in row.items()} if has_display_text else row


def read(data: bytes, name: str, column_mapper: ColumnMapper, options: ReadOptions) -> RowSource:
    try:
        check_archive(data, name)
        package = Package(data)
        styles = Styles(package)
        entries = list_sheets(package)
        reader = WorksheetReader(package, styles)
        entry, sheet_notes = _choose_sheet(reader, entries, column_mapper)
        sheet = reader.read_worksheet(entry.part_name) if entry else None
    except InputError:
        raise
    except _PARSE_ERRORS:
        raise InputError(f"{name}: this is not a complete .xlsx workbook; save it again as one") from None
    if entry is None or sheet is None:
        if sheet_notes:
            raise InputError(f"{name}: only hidden sheets have rows; unhide the one to read")
        return RowSource.from_rows([], name)
    layout, notes = _locate_table(data, entry, sheet, column_mapper)
    source = _build_source(layout, styles, notes + sheet_notes, name, column_mapper, options)
    contents = {"other sheets": sheet_notes, "formulas": any(sheet.formulas.values()), "formatting": True}
    source.extra_contents = " and ".join(content for content, is_present in contents.items() if is_present)
    source.restore_values = _restore_values
    return source
