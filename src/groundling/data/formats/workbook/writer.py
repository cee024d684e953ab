"""Writing a workbook: a new one, or the one that was read with only the changed cells replaced."""

import io
import json
import re
from collections.abc import Callable, Iterator
from itertools import chain
from pathlib import Path
from typing import BinaryIO

import openpyxl
from openpyxl.utils.cell import get_column_letter
from openpyxl.xml.constants import XLSM, XLSX

from groundling.data.column_table import ColumnTable, build_format_error
from groundling.data.formats import get_suffix
from groundling.data.formats.text_edits import collect_text_edits
from groundling.data.formats.workbook.cell_encoding import CellEncoder
from groundling.data.formats.workbook.markup import (
    MAX_COLUMNS,
    MAX_ROWS,
    compile_element,
    format_range,
    set_attribute,
)
from groundling.data.formats.workbook.package import CONTENT_TYPES, Package, list_sheets
from groundling.data.formats.workbook.reader import WorkbookLayout
from groundling.data.formats.workbook.sheet_editor import SheetEditor
from groundling.data.formats.workbook.styles import Styles
from groundling.data.formats.workbook.worksheet import get_epoch
from groundling.data.output import Output

# The elements of a workbook part that may come directly before calcPr.
_BEFORE_CALCULATION = re.compile(
    r".*(</(?P<prefix>\w+:|)(sheets|functionGroups|externalReferences|definedNames)>)", re.DOTALL
)


def _create_package(table: ColumnTable, path: Path) -> tuple[Package, str]:
    """Return a new workbook with the columns of `table`, and the name of its worksheet's part."""
    if table.has_only_scalar_states:
        table.columns |= {
            name: [cell and json.loads(cell) for cell in table.columns[name]] for name in table.state_columns
        }
    else:
        table.encode_ambiguous_states()
    row_count = 1 + len(next(iter(table.columns.values()), ()))
    if row_count > MAX_ROWS or len(table.columns) > MAX_COLUMNS:
        raise build_format_error(
            f"{path}: a sheet holds at most {MAX_ROWS:,} rows and {MAX_COLUMNS:,} columns"
        )
    workbook = openpyxl.Workbook()
    workbook.active.title = "rows"
    workbook.save(buffer := io.BytesIO())
    package = Package(buffer.getvalue())
    part_name = list_sheets(package)[0].part_name
    letters = [get_column_letter(number) for number in range(1, len(table.columns) + 1)]
    extent = format_range(range(1, row_count + 1), range(1, max(len(letters), 1) + 1))
    xml = compile_element("dimension").sub(f'<dimension ref="{extent}"/>', package.read_text(part_name))
    head, _, tail = compile_element("sheetData").sub("\0", xml).partition("\0")
    encode_cell = CellEncoder(Styles(package), get_epoch(package), "", str(path)).encode_cell

    def encode_rows() -> Iterator[str]:
        for number, values in enumerate(chain([tuple(table.columns)], table.iterate_rows()), 1):
            cells = [
                encode_cell(f"{letter}{number}", value, 0)
                for letter, value in zip(letters, values, strict=True)
            ]
            yield f'<row r="{number}">{"".join(cells)}</row>'

    package.stream_part(part_name, chain([head, "<sheetData>"], encode_rows(), ["</sheetData>", tail]))
    return package, part_name


def _request_recalculation(package: Package) -> None:
    """Have Excel calculate every formula on opening."""
    xml = package.read_text(package.workbook_part)
    if not compile_element("calcPr").search(xml):
        xml = _BEFORE_CALCULATION.sub(r"\g<0><\g<prefix>calcPr/>", xml, count=1)
    xml = compile_element("calcPr").sub(lambda match: set_attribute(match[0], "fullCalcOnLoad", "1"), xml)
    package.replace_part(package.workbook_part, xml)


def _match_extension(package: Package, path: Path, report_loss: Callable[[str], None]) -> None:
    """Excel opens a workbook only if its content type, and any macros, suit its extension."""
    has_macros = get_suffix(path) == ".xlsm"
    if not has_macros and package.remove_related_parts(package.workbook_part, "vbaProject"):
        report_loss(f"{path} will not hold the workbook's macros; write .xlsm to keep them")
    old_type, new_type = (XLSX, XLSM) if has_macros else (XLSM, XLSX)
    package.replace_part(CONTENT_TYPES, package.read_text(CONTENT_TYPES).replace(old_type, new_type))


def write(output: Output, file: BinaryIO, path: Path) -> None:
    template = output.get_template(WorkbookLayout)
    if template and not template[0].only_filled:
        part, stored = template
        package = Package(stored.layout.data)
        part_name = stored.layout.part_name
        edits = collect_text_edits(part, stored, output.column_mapper, has_types=True)
        SheetEditor(package, stored, edits, path).apply_edits(output.report_loss)
        _request_recalculation(package)
        if package.remove_related_parts("", "origin"):
            output.report_loss(f"{path} will not hold the workbook's digital signature; sign it again")
    else:
        package, part_name = _create_package(
            ColumnTable.from_rows(output.get_rows(path), output.column_mapper), path
        )
    _match_extension(package, path, output.report_loss)
    try:
        package.save(file, part_name)
    except RuntimeError:  # from zipfile, which needs ZIP64 for such a part
        raise build_format_error(f"{path}: the sheet's XML would be over 2 GB") from None
