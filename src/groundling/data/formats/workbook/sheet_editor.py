"""Editing one table in a worksheet's XML. Every other cell and part of the workbook stays as it is."""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import repeat
from pathlib import Path
from typing import Any
from xml.sax.saxutils import quoteattr

from openpyxl.utils.cell import column_index_from_string, get_column_letter

from groundling.data.column_table import build_format_error
from groundling.data.formats.text_edits import TextEdits
from groundling.data.formats.workbook import markup
from groundling.data.formats.workbook.cell_encoding import CellEncoder
from groundling.data.formats.workbook.formulas import clear_stale_values, unshare_formulas
from groundling.data.formats.workbook.markup import MAX_COLUMNS, compile_element, get_attribute, set_attribute
from groundling.data.formats.workbook.package import Package
from groundling.data.formats.workbook.reader import WorkbookLayout, select_within
from groundling.data.formats.workbook.styles import Styles
from groundling.data.formats.workbook.worksheet import get_epoch
from groundling.data.rows import StoredTable, iterate_values
from groundling.errors import InputError

_MAX_EXAMPLE_STYLES = 8


def _get_style(element: str) -> int:
    return int(get_attribute(element.partition(">")[0], "s") or 0)


def _split_cells(content: str, row_number: int) -> dict[int, str]:
    """Return the cell elements in a row's `content` by column number, each with an explicit reference."""
    cells, column = {}, 0
    for match in compile_element("c").finditer(content):
        if reference := get_attribute(match["attributes"], "r"):
            column = column_index_from_string(reference.rstrip("0123456789"))
            cells[column] = match[0]
        else:
            column += 1
            cells[column] = set_attribute(match[0], "r", f"{get_column_letter(column)}{row_number}")
    return cells


class SheetEditor:
    def __init__(self, package: Package, stored: StoredTable, edits: TextEdits, path: Path) -> None:
        self._package = package
        self._stored = stored
        self._path = path
        self._layout: WorkbookLayout = stored.layout
        self._new_columns = edits.new_columns
        layout = self._layout
        self._unextended_ranges: set[str] = set()
        # By column number, then by row number.
        self._changes = {
            layout.column_numbers[index]: {layout.row_numbers[row]: value for row, value in cells.items()}
            for index, cells in edits.changed_cells.items()
        }
        header_row = layout.header_rows[0]
        sheet = layout.sheet
        self._last_column = max(
            0,
            *layout.column_numbers,
            *(column for column, cells in sheet.formulas.items() if cells),
            *(columns[-1] for rows, columns in sheet.merged_ranges if rows[-1] >= header_row),
        )
        if self._last_column + len(edits.new_columns) > MAX_COLUMNS:
            raise build_format_error(f"{path}: a sheet holds at most {MAX_COLUMNS:,} columns")

    def apply_edits(self, report_loss: Callable[[str], None]) -> None:
        """Replace the sheet's part. `report_loss` is called for each merge or formula that is removed."""
        package = self._package
        part_name = self._layout.part_name
        clear_stale_values(package, part_name, self._changes)
        xml = self._prepare_formulas(package.read_text(part_name), report_loss)
        sheet_data = compile_element("sheetData").search(xml)
        assert sheet_data
        head, tail = xml[: sheet_data.start("content")], xml[sheet_data.end("content") :]
        tail = self._split_merged_ranges(tail, report_loss)
        if self._new_columns:
            head = compile_element("dimension").sub(self._extend_dimension, head)
            tail = self._extend_filter(tail)
            for relationship in package.get_relationships(part_name, "table"):
                package.replace_part(
                    relationship.target, self._extend_table(package.read_text(relationship.target))
                )
        for reference in sorted(self._unextended_ranges):
            report_loss(
                f"{self._path}: the added columns will lie outside the table or filter {reference}; "
                "include them when you sort"
            )
        package.stream_part(part_name, self._edit_rows(head, sheet_data, tail))

    def _prepare_formulas(self, xml: str, report_loss: Callable[[str], None]) -> str:
        formulas = self._layout.sheet.formulas
        replaced = [
            (column, row)
            for column, cells in self._changes.items()
            for row in cells.keys() & formulas.get(column, {})
        ]
        for formula in compile_element("f").finditer(xml if formulas and self._changes else ""):
            if get_attribute(formula["attributes"], "t") in ("array", "dataTable"):
                reference = get_attribute(formula["attributes"], "ref") or "A1"
                rows, columns = markup.parse_range(reference)
                if any(
                    row in rows for column in self._changes.keys() & columns for row in self._changes[column]
                ):
                    raise InputError(
                        f"{self._path}: predictions belong in {reference}, which an array formula fills; "
                        "paste that column as values, and run again"
                    )
        if not replaced:
            return xml
        column, row = min(replaced)
        report_loss(
            f"{self._path}: predictions will replace formulas that give no value: {len(replaced):,}, "
            f"from {get_column_letter(column)}{row}"
        )
        self._package.remove_related_parts(self._package.workbook_part, "calcChain")
        return unshare_formulas(xml)

    def _split_merged_ranges(self, tail: str, report_loss: Callable[[str], None]) -> str:
        """Unmerge each range whose cells no longer have one value."""
        layout = self._layout
        removed = set()
        names = {layout.column_numbers[index]: name for name, index in self._stored.indices.items()}
        old_values: dict[int, dict[int, Any]] = {}
        for rows, columns in layout.sheet.merged_ranges:
            cells = [
                (column, row)
                for column in select_within(sorted(names), columns)
                for row in select_within(layout.row_numbers, rows)
            ]
            values = [
                self._changes[column][row] for column, row in cells if row in self._changes.get(column, ())
            ]
            if not values or (
                len(values) == len(cells) == values.count(values[0]) and cells[0] == (columns[0], rows[0])
            ):
                continue
            removed.add((rows, columns))
            for column, row in cells:
                if column not in old_values:
                    old_values[column] = dict(
                        zip(layout.row_numbers, self._stored.read_column(names[column]), strict=True)
                    )
                self._changes.setdefault(column, {}).setdefault(row, old_values[column][row])
        if not removed:
            return tail
        references = sorted(markup.format_range(*merged) for merged in removed)
        report_loss(
            f"{self._path}: merged cells that get different predictions will be split: "
            + ", ".join(references[:20])
        )

        def keep_unless_removed(match: re.Match[str]) -> str:
            return (
                ""
                if markup.parse_range(get_attribute(match["attributes"], "ref") or "") in removed
                else match[0]
            )

        tail = compile_element("mergeCell").sub(keep_unless_removed, tail)
        if len(removed) == len(layout.sheet.merged_ranges):
            return compile_element("mergeCells").sub("", tail)
        return markup.append_children(tail, "mergeCells", "mergeCell", lambda _: "")

    def _extend_dimension(self, match: re.Match[str]) -> str:
        rows, columns = markup.parse_range(get_attribute(match["attributes"], "ref") or "A1")
        last_column = max(columns[-1], self._last_column + len(self._new_columns))
        rows = range(rows[0], max(rows[-1], self._layout.row_numbers[-1]) + 1)
        return set_attribute(match[0], "ref", markup.format_range(rows, range(columns[0], last_column + 1)))

    def _extend_range(self, element: re.Match[str]) -> str:
        """Widen the element's `ref` if the new columns adjoin it, so that sorting moves them too."""
        rows, columns = markup.parse_range(get_attribute(element["attributes"], "ref") or "A1")
        if rows[0] != self._layout.header_rows[0]:
            return element[0]
        if columns[-1] != self._last_column:
            self._unextended_ranges.add(markup.format_range(rows, columns))
            return element[0]
        columns = range(columns[0], columns.stop + len(self._new_columns))
        return set_attribute(element[0], "ref", markup.format_range(rows, columns))

    def _extend_filter(self, xml: str) -> str:
        return compile_element("autoFilter").sub(self._extend_range, xml)

    def _extend_table(self, xml: str) -> str:
        extended = compile_element("table").sub(self._extend_range, xml)
        if extended == xml or get_attribute(xml, "headerRowCount") == "0":
            return xml
        identifiers = (
            get_attribute(match["attributes"], "id") for match in compile_element("tableColumn").finditer(xml)
        )
        first_id = max(int(identifier or 0) for identifier in identifiers) + 1

        def build_columns(prefix: str) -> str:
            return "".join(
                f'<{prefix}tableColumn id="{identifier}" name={quoteattr(name)}/>'
                for identifier, name in enumerate(self._new_columns, first_id)
            )

        return markup.append_children(
            self._extend_filter(extended), "tableColumns", "tableColumn", build_columns
        )

    def _find_example_styles(self, column: int) -> list[int]:
        """Return the styles of the numbers and dates in a column, the most common first.

        A column that has only text has none. An empty column has the default style, as when a user types.
        """
        layout = self._layout
        cells = self._stored.columns[layout.column_numbers.index(column)]
        styles = layout.sheet.styles.get(column, {})
        counts = Counter[int]()
        for row, cell in zip(layout.row_numbers, cells, strict=True):
            if row in styles or not (cell is None or isinstance(cell, str | bool)):
                counts[styles.get(row, 0)] += 1
        if counts:
            return [style for style, _ in counts.most_common(_MAX_EXAMPLE_STYLES)]
        has_text = any(isinstance(cell, str) and cell.strip() for cell in cells)
        return [] if has_text else [0]

    def _edit_rows(self, head: str, sheet_data: re.Match[str], tail: str) -> Iterator[str]:
        layout = self._layout
        prefix = sheet_data["prefix"]
        encoder = CellEncoder(Styles(self._package), get_epoch(self._package), prefix, str(self._path))
        new_column_numbers = range(self._last_column + 1, self._last_column + 1 + len(self._new_columns))
        letters = {column: get_column_letter(column) for column in (*self._changes, *new_column_numbers)}
        column_styles = dict.fromkeys(letters, 0)
        for entry in compile_element("col").finditer(head):
            first, last, style = (
                int(get_attribute(entry["attributes"], key) or 0) for key in ("min", "max", "style")
            )
            column_styles |= {column: style for column in self._changes if first <= column <= last}
        example_styles = {column: self._find_example_styles(column) for column in self._changes}
        new_rows = (
            zip(*map(iterate_values, self._new_columns.values()), strict=True)
            if new_column_numbers
            else repeat(())
        )
        record_column = self._find_record_column(new_column_numbers)
        table_rows = {*layout.row_numbers}
        header_rows = {*layout.header_rows}
        row_number = 0
        yield head
        for row in compile_element("row").finditer(sheet_data.string, *sheet_data.span("content")):
            attributes = row["attributes"]
            row_number = int(float(get_attribute(attributes, "r") or row_number + 1))
            if row_number not in table_rows and row_number not in header_rows:
                yield row[0]
                continue
            cells = _split_cells(row["content"] or "", row_number)
            is_header = row_number in header_rows
            has_row_style = "customFormat" in attributes and get_attribute(attributes, "customFormat") in (
                "1",
                "true",
            )
            row_style = _get_style(attributes) if has_row_style else 0
            new_style = _get_style(cells.get(self._last_column, "")) if is_header else 0
            new_values = zip(
                new_column_numbers, self._new_columns if is_header else next(new_rows), strict=True
            )
            edits = {column: (value, new_style) for column, value in new_values}
            typed_predictions: dict[str, tuple[Any, int]] = {}
            for column, changes in self._changes.items():
                if row_number in changes:
                    value = changes[row_number]
                    style = (
                        _get_style(cells[column]) if column in cells else row_style or column_styles[column]
                    )
                    if column != record_column:
                        edits[column] = encoder.infer_type(value, style, example_styles[column])
                        if edits[column][0] is not value:
                            typed_predictions[value] = edits[column]
                    else:
                        edits[column] = value, style
            # `written` takes its prediction's type and format, so both stay equal if another program saves.
            if typed_predictions and record_column in edits:
                edits[record_column] = typed_predictions.get(edits[record_column][0], edits[record_column])
            for column, (value, style) in edits.items():
                cells[column] = encoder.encode_cell(f"{letters[column]}{row_number}", value, style)
            content = "".join([cells[column] for column in sorted(cells)])
            yield f"<{prefix}row{markup.remove_attribute(attributes, 'spans')}>{content}</{prefix}row>"
        yield tail

    def _find_record_column(self, new_column_numbers: range) -> int:
        """Return the number of the column `written`, or 0 if there is none."""
        numbers = {name: self._layout.column_numbers[index] for name, index in self._stored.indices.items()}
        return (numbers | dict(zip(self._new_columns, new_column_numbers, strict=True))).get("written", 0)
