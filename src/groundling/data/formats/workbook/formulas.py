"""The formulas of a workbook in which some cells change.

A formula's stored value is what pandas reads, and what LibreOffice shows without recalculating. So the value
of each formula that depends on a changed cell is removed, and every other value stays.
"""

import re
from bisect import bisect_left, insort
from collections.abc import Iterable, Iterator, Mapping
from html import unescape
from typing import NamedTuple
from xml.sax.saxutils import escape

from openpyxl.formula.tokenizer import TokenizerError
from openpyxl.formula.translate import Translator, TranslatorError

from groundling.data.formats.workbook.markup import compile_element, get_attribute, parse_range
from groundling.data.formats.workbook.package import Package, list_sheets

MAX_PASSES = 32  # over the formulas, in alternating directions
MAX_NAME_DEPTH = 8
_HAS_FORMULA = re.compile(r"[<:]f[ >]")
_COMPUTED_REFERENCE = re.compile(r"\b(INDIRECT|OFFSET)\(")  # which may read any cell
_COLUMN = r"\$?[A-Z]{1,3}"
_ROW = r"\$?\d{1,7}"
_OPERAND = re.compile(
    r'"[^"]*"'
    r"|(?:(?P<sheet>'(?:[^']|'')+'|[\w.]+(?::[\w.]+)?)!)?"
    rf"(?P<range>{_COLUMN}{_ROW}(?::{_COLUMN}{_ROW})?|{_COLUMN}:{_COLUMN}|{_ROW}:{_ROW})(?![\w(\[!])"
    r"|(?P<name>[\w.\\]++)(?![(!])(?P<selector>\[(?:[^\[\]]|\[[^\[\]]*\])*\])?"
)
# These describe a cell's stored value.
_VALUE_ATTRIBUTES = re.compile(r"""\s(t|vm)=["'][^"']*["']""")


class _CellRange(NamedTuple):
    part_name: str
    rows: range
    columns: range


class _Formula(NamedTuple):
    reference: str
    target: _CellRange
    inputs: list[_CellRange]


def _iterate_formulas(xml: str) -> Iterator[tuple[re.Match[str], re.Match[str], str]]:
    """Yield each formula's cell element, its own element, and its text, with shared formulas expanded."""
    translators: dict[str | None, Translator] = {}
    for cell in compile_element("c").finditer(xml if _HAS_FORMULA.search(xml) else ""):
        reference = get_attribute(cell["attributes"], "r")
        if reference and (formula := compile_element("f").search(cell["content"] or "")):
            text = unescape(formula["content"] or "")
            if get_attribute(formula["attributes"], "t") == "shared":
                group = get_attribute(formula["attributes"], "si")
                try:
                    if text:
                        translators[group] = Translator(f"={text}", reference)
                    else:
                        text = translators[group].translate_formula(reference)[1:]
                except KeyError, TokenizerError, TranslatorError:
                    continue
            yield cell, formula, text


def _replace_cells(xml: str, replacements: Iterable[tuple[re.Match[str], str]]) -> str:
    chunks = []
    position = 0
    for cell, element in replacements:
        chunks += [xml[position : cell.start()], element]
        position = cell.end()
    return "".join([*chunks, xml[position:]])


def unshare_formulas(xml: str) -> str:
    """Give each cell of a shared formula its own copy, so that the cell that defines it can be replaced."""
    replacements = (
        (cell, cell[0].replace(formula[0], "<{0}f>{1}</{0}f>".format(formula["prefix"], escape(text))))
        for cell, formula, text in _iterate_formulas(xml)
        if get_attribute(formula["attributes"], "t") == "shared"
    )
    return _replace_cells(xml, replacements)


class _ReferenceResolver:
    """Finds the cells that a formula reads: by address, by a defined name, or by a table's column."""

    def __init__(self, package: Package) -> None:
        self._part_names = {entry.title.casefold(): entry.part_name for entry in list_sheets(package)}
        self._definitions: dict[str, list[str]] = {}
        for entry in package.parse_part(package.workbook_part).iterfind("{*}definedNames/{*}definedName"):
            self._definitions.setdefault(entry.get("name", "").casefold(), []).append(entry.text or "")
        self._tables: dict[str, tuple[_CellRange, list[str]]] = {}
        for part_name in self._part_names.values():
            for relationship in package.get_relationships(part_name, "table"):
                table = package.parse_part(relationship.target)
                names = [
                    f"[{column.get('name')}]".casefold() for column in table.iterfind(".//{*}tableColumn")
                ]
                cell_range = _CellRange(part_name, *parse_range(table.get("ref", "A1")))
                self._tables[table.get("displayName", "").casefold()] = cell_range, names

    def find_inputs(self, text: str, cell: _CellRange, depth: int = 0) -> Iterator[_CellRange]:
        if _COMPUTED_REFERENCE.search(text):
            yield from (_CellRange(name, *parse_range("A:XFD")) for name in self._part_names.values())
        for operand in _OPERAND.finditer(text):
            name = (operand["name"] or "").casefold()
            if operand["range"]:
                title = (operand["sheet"] or "").strip("'").replace("''", "'").casefold()
                part_names = [self._part_names.get(title, "") if title else cell.part_name]
                for part_name in self._part_names.values() if ":" in title else part_names:
                    yield _CellRange(part_name, *parse_range(operand["range"]))
            elif name in self._tables:
                (part_name, rows, columns), names = self._tables[name]
                selector = (operand["selector"] or "").casefold()
                if selected_columns := [
                    column
                    for column, column_name in zip(columns, names, strict=False)
                    if column_name in selector
                ]:
                    columns = range(selected_columns[0], selected_columns[-1] + 1)
                yield _CellRange(part_name, cell.rows if "#this row" in selector else rows, columns)
            elif depth < MAX_NAME_DEPTH:
                for definition in self._definitions.get(name, ()):
                    yield from self.find_inputs(definition, cell, depth + 1)


def _find_dependents(
    formulas: list[_Formula], changed: dict[str, dict[int, list[int]]]
) -> set[tuple[str, str]]:
    """Return the part and reference of each formula that depends on `changed`: rows, by part and column."""

    def has_changed(cell_range: _CellRange) -> bool:
        return any(
            column in cell_range.columns
            and bisect_left(rows, cell_range.rows.start) < bisect_left(rows, cell_range.rows.stop)
            for column, rows in changed.get(cell_range.part_name, {}).items()
        )

    dependents = set()
    for _ in range(MAX_PASSES):
        remaining = []
        for formula in formulas:
            if not any(map(has_changed, formula.inputs)):
                remaining.append(formula)
                continue
            part_name, rows, columns = formula.target
            dependents.add((part_name, formula.reference))
            for column in columns:
                for row in rows:
                    insort(changed.setdefault(part_name, {}).setdefault(column, []), row)
        if len(remaining) == len(formulas):
            break
        formulas = remaining[::-1]
    return dependents


def _remove_value(cell: re.Match[str], formula: re.Match[str]) -> str:
    prefix = cell["prefix"]
    return f"<{prefix}c{_VALUE_ATTRIBUTES.sub('', cell['attributes'])}>{formula[0]}</{prefix}c>"


def clear_stale_values(package: Package, part_name: str, changed_rows: Mapping[int, Iterable[int]]) -> None:
    """Remove the stored values that depend on `changed_rows`: row numbers by column, in `part_name`."""
    resolver = _ReferenceResolver(package)
    formulas = []
    for entry in list_sheets(package) if changed_rows else ():
        for cell, formula, text in _iterate_formulas(package.read_text(entry.part_name)):
            reference = get_attribute(cell["attributes"], "r") or ""
            is_array = get_attribute(formula["attributes"], "t") == "array"
            extent = get_attribute(formula["attributes"], "ref") if is_array else None
            target = _CellRange(entry.part_name, *parse_range(extent or reference))
            formulas.append(_Formula(reference, target, [*resolver.find_inputs(text, target)]))
    changed = {part_name: {column: sorted(rows) for column, rows in changed_rows.items()}}
    dependents = _find_dependents(formulas, changed)
    for name in {name for name, _ in dependents}:
        xml = package.read_text(name)
        replacements = (
            (cell, _remove_value(cell, formula))
            for cell, formula, _ in _iterate_formulas(xml)
            if (name, get_attribute(cell["attributes"], "r")) in dependents
        )
        package.replace_part(name, _replace_cells(xml, replacements))
