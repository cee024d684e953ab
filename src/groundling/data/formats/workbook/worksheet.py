"""A worksheet's cells.

openpyxl's streaming reader reports neither merged ranges nor a formula's lack of a stored value, and its
full reader holds an object for each cell.
"""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from typing import Any
from xml.etree.ElementTree import Element, iterparse

from openpyxl.styles.numbers import is_date_format, is_timedelta_format
from openpyxl.utils.cell import column_index_from_string
from openpyxl.utils.datetime import MAC_EPOCH, WINDOWS_EPOCH, from_excel, from_ISO8601
from openpyxl.utils.escape import unescape

from groundling.data.formats.workbook.markup import parse_range
from groundling.data.formats.workbook.package import Package
from groundling.data.formats.workbook.styles import Styles


@dataclass
class Worksheet:
    """Cells are stored by column number and then by row number. Both count from 1."""

    values: dict[int, dict[int, Any]] = field(default_factory=lambda: defaultdict(dict))
    # Of the numbers and dates whose style is not the default.
    styles: dict[int, dict[int, int]] = field(default_factory=lambda: defaultdict(dict))
    # Whether each formula has a stored value.
    formulas: dict[int, dict[int, bool]] = field(default_factory=lambda: defaultdict(dict))
    error_rows: dict[int, set[int]] = field(default_factory=lambda: defaultdict(set))  # of #N/A and the like
    merged_ranges: list[tuple[range, range]] = field(default_factory=list)
    totals_rows: set[int] = field(default_factory=set)  # of its Excel tables


def get_epoch(package: Package) -> Any:
    properties = package.parse_part(package.workbook_part).find("{*}workbookPr")
    is_1904 = properties is not None and properties.get("date1904") in ("1", "true")
    return MAC_EPOCH if is_1904 else WINDOWS_EPOCH


def _read_rich_text(element: Element, namespace: str) -> str:
    """Join the text runs of a string item. Phonetic hints are not part of the text."""
    if len(element) == 1 and element[0].tag == f"{namespace}t":
        text = element[0].text or ""
    else:
        runs = (element, *element.iterfind(f"{namespace}r"))
        text = "".join(run.findtext(f"{namespace}t", "") for run in runs)
    return str(unescape(text)) if "_x" in text else text


class WorksheetReader:
    def __init__(self, package: Package, styles: Styles) -> None:
        self._package = package
        self._styles = styles
        self._epoch = get_epoch(package)
        self._namespace = package.parse_part(package.workbook_part).tag.removesuffix("workbook")
        self._shared_strings: list[str] = []
        for relationship in package.get_relationships(package.workbook_part, "sharedStrings"):
            with package.archive.open(relationship.target) as part:
                for _, element in iterparse(part):
                    if element.tag == f"{self._namespace}si":
                        self._shared_strings.append(_read_rich_text(element, self._namespace))
                        element.clear()

    def _build_number_parser(self, style: str | None) -> Callable[[str], Any]:
        number_format = self._styles.get_number_format(int(style or 0))
        is_duration = is_timedelta_format(number_format)

        def parse_number(text: str) -> float:
            number = int(text) if text.lstrip("-").isdecimal() else float(text)
            if not math.isfinite(number):
                raise ValueError(f"{text} is not finite")
            return number

        def parse_date(text: str) -> Any:
            try:
                return from_excel(parse_number(text), self._epoch, timedelta=is_duration)
            except OverflowError:
                return parse_number(text)

        return parse_date if is_date_format(number_format) else parse_number

    def read_worksheet(self, part_name: str, row_limit: int | None = None) -> Worksheet:
        """Read the sheet in `part_name`, or stop once `row_limit` of its rows have had a value."""
        sheet = Worksheet()
        row_number = 0
        row_count = 0
        get_number_parser = cache(self._build_number_parser)
        row_tag, merge_tag = f"{self._namespace}row", f"{self._namespace}mergeCell"
        with self._package.archive.open(part_name) as part:
            for _, element in iterparse(part):
                if element.tag == row_tag:
                    row_number = int(float(element.get("r", row_number + 1)))
                    row_count += self._read_row(element, row_number, sheet, get_number_parser)
                    element.clear()
                    if row_count == row_limit:
                        break
                elif element.tag == merge_tag:
                    sheet.merged_ranges.append(parse_range(element.attrib["ref"]))
        for relationship in self._package.get_relationships(part_name, "table"):
            table = self._package.parse_part(relationship.target)
            rows, _ = parse_range(table.attrib["ref"])
            sheet.totals_rows.update(rows[len(rows) - int(table.get("totalsRowCount", 0)) :])
        return sheet

    def _read_row(
        self,
        row: Element,
        row_number: int,
        sheet: Worksheet,
        get_number_parser: Callable[[str | None], Callable[[str], Any]],
    ) -> bool:
        """Add the cells of `row` to `sheet`, and return whether any has a value."""
        namespace = self._namespace
        column = 0
        has_value = False
        value_tag, formula_tag = f"{namespace}v", f"{namespace}f"
        for cell in row:
            reference = cell.get("r")
            cell_type = cell.get("t", "n")
            text = cell.findtext(value_tag)
            column = column_index_from_string(reference.rstrip("0123456789")) if reference else column + 1
            if cell.find(formula_tag) is not None:
                sheet.formulas[column][row_number] = bool(text) or (cell_type == "str" and text is not None)
            value: Any
            if cell_type == "inlineStr":
                item = cell.find(f"{namespace}is")
                value = "" if item is None else _read_rich_text(item, namespace)
            elif not text:
                continue
            elif cell_type == "s":
                value = self._shared_strings[int(text)]
            elif cell_type in ("n", "d"):
                style = cell.get("s")
                value = get_number_parser(style)(text) if cell_type == "n" else from_ISO8601(text)
                if style and style != "0":
                    sheet.styles[column][row_number] = int(style)
            elif cell_type == "e":
                value = text
                sheet.error_rows[column].add(row_number)
            else:
                value = text in ("1", "true") if cell_type == "b" else unescape(text)
            if value != "":
                sheet.values[column][row_number] = value
                has_value = True
        return has_value
