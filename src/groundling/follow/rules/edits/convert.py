"""Edits that map each selected cell to a new value.

They cover arithmetic, letter case, toggling, copying, record fields and grid rotation.
"""

import json
from collections.abc import Callable, Iterator
from decimal import Decimal
from functools import lru_cache
from typing import Any

from groundling.follow.rules.edits.base import Edit, EditCandidate, LineChanges, ViewDiff, overwrite_sites
from groundling.follow.state.values import FIRST, LAST, is_number, resolve_position, to_symbol
from groundling.follow.state.views import Line, StateView, iter_sites

_DESCRIPTION_TEMPLATES = {
    "add": "add {} to @",
    "subtract": "subtract {} from @",
    "multiply": "multiply @ by {}",
    "upper": "put @ in upper case",
    "lower": "put @ in lower case",
    "capitalize": "capitalize @",
    "toggle": "toggle @",
    "exchange": "exchange {} and {} in @",
    "copy": "overwrite @ with the cell at position {}",
    "drop": "drop field {} from @",
    "transpose": "transpose @",
    "clockwise": "turn @ clockwise",
    "anticlockwise": "turn @ anticlockwise",
}
_ARITHMETIC_OPERATIONS = {"add": Decimal.__add__, "subtract": Decimal.__sub__, "multiply": Decimal.__mul__}
_CASE_CONVERSIONS = {"upper": str.upper, "lower": str.lower, "capitalize": str.capitalize}
_GRID_TRANSFORMS: dict[str, Callable[[list[list[Any]]], list[tuple[Any, ...]]]] = {
    "transpose": lambda grid: [*zip(*grid, strict=True)],
    "clockwise": lambda grid: [*zip(*grid[::-1], strict=True)],
    "anticlockwise": lambda grid: [*zip(*grid, strict=True)][::-1],
}
_MAX_FIELDS = 6
_MAX_DIGITS = 20  # decimal arithmetic is exact for numbers of up to this length


def _is_exact_decimal(symbol: str) -> bool:
    return is_number(symbol) and len(symbol) <= _MAX_DIGITS and "e" not in symbol


def _decimal_to_symbol(number: Decimal) -> str:
    return to_symbol(int(number) if number == number.to_integral_value() else float(number))


@lru_cache(maxsize=1 << 14)
def _convert_symbol(edit: Edit, symbol: str) -> str:
    form, values = edit.form, edit.values
    if form in _ARITHMETIC_OPERATIONS and _is_exact_decimal(symbol) and _is_exact_decimal(values[0]):
        return _decimal_to_symbol(_ARITHMETIC_OPERATIONS[form](Decimal(symbol), Decimal(values[0])))
    if form in _CASE_CONVERSIONS and symbol[0] == '"':
        return to_symbol(_CASE_CONVERSIONS[form](json.loads(symbol)))
    if form in _GRID_TRANSFORMS and symbol.startswith("[["):
        grid = json.loads(symbol)
        if all(isinstance(row, list) and len(row) == len(grid[0]) > 0 for row in grid):
            return to_symbol([*map(list, _GRID_TRANSFORMS[form](grid))])
    if form in ("toggle", "exchange"):
        first, second = values or ("true", "false")
        return {first: second, second: first}.get(symbol, symbol)
    if form.startswith(("set", "drop")) and symbol[0] == "{":
        record, parsed = json.loads(symbol), [json.loads(value) for value in values]
        if form == "drop":
            record.pop(str(parsed[0]), None)
        else:
            record.update(zip(map(str, parsed[::2]), parsed[1::2], strict=True))
        return to_symbol(record)
    return symbol


def _get_cell_at(line: Line, position: str) -> str | None:
    if line.keys is not None:
        return line.cells[line.keys.index(position)] if position in line.keys else None
    index = resolve_position(position, len(line.cells))
    return None if index is None else line.cells[index]


def get_active_sites(edit: Edit, view: StateView, selected: int) -> int:
    symbol_masks = view.get_masks("symbol")
    changeable_mask = 0
    if edit.form == "copy":
        for line, line_mask in zip(view.lines, view.line_masks, strict=True):
            if line_mask & selected and (source := _get_cell_at(line, edit.values[0])):
                changeable_mask |= line_mask & ~symbol_masks[source]
    else:
        changeable_mask = sum(
            mask
            for symbol, mask in symbol_masks.items()
            if mask & selected and _convert_symbol(edit, symbol) != symbol
        )
    return selected & changeable_mask & view.occupied_mask


def apply_edit(edit: Edit, view: StateView, sites: int) -> LineChanges:
    replacements = {}
    for site in iter_sites(sites):
        symbol = view.symbols[site]
        if edit.form == "copy":
            line = view.lines[view.site_coordinates[site][0]]
            replacements[site] = _get_cell_at(line, edit.values[0]) or symbol
        else:
            replacements[site] = _convert_symbol(edit, symbol)
    return overwrite_sites(view, replacements)


def could_explain(edit: Edit, sites: int, diff: ViewDiff) -> bool:
    return sites == diff.changed_mask


def propose_edits(diff: ViewDiff) -> Iterator[EditCandidate]:
    if not diff.replacements:
        return
    view = diff.view
    site, new_symbol = next(iter(diff.replacements.items()))
    line = view.lines[view.site_coordinates[site][0]]
    conversions = list(_propose_conversions(view.symbols[site], new_symbol))
    if len(set(diff.replacements.values())) == 2:
        conversions.append(("exchange", tuple(sorted((view.symbols[site], new_symbol)))))
    if line.keys is not None:
        conversions += [
            ("copy", (key,)) for key, cell in zip(line.keys, line.cells, strict=True) if cell == new_symbol
        ]
    else:
        conversions += [
            ("copy", (position,)) for position in (FIRST, LAST) if _get_cell_at(line, position) == new_symbol
        ]
    for form, values in conversions:
        edit = Edit("convert", form, values)
        if apply_edit(edit, view, diff.changed_mask) == diff.changed_lines:
            allowed_mask = diff.changed_mask | ~get_active_sites(edit, view, view.full_mask)
            yield EditCandidate(edit, diff.changed_mask, allowed_mask)


def _propose_conversions(old: str, new: str) -> Iterator[tuple[str, tuple[str, ...]]]:
    """Yield the (form, values) of each conversion that might map the symbol `old` to `new`."""
    if _is_exact_decimal(old) and _is_exact_decimal(new):
        old_number, new_number = Decimal(old), Decimal(new)
        yield (
            "add" if new_number > old_number else "subtract",
            (_decimal_to_symbol(abs(new_number - old_number)),),
        )
        if (
            old_number
            and new_number
            and _is_exact_decimal(factor := _decimal_to_symbol(new_number / old_number))
            and len(factor) < 5
        ):
            yield "multiply", (factor,)
    elif old[0] == new[0] == '"' and old.casefold() == new.casefold():
        yield from ((case, ()) for case in _CASE_CONVERSIONS)
    elif {old, new} == {"true", "false"}:
        yield "toggle", ()
    elif old[:2] == new[:2] == "[[" and old.count(",") == new.count(","):
        yield from ((transform, ()) for transform in _GRID_TRANSFORMS)
    elif old[0] == new[0] == "{":
        before, after = (
            {to_symbol(key): to_symbol(value) for key, value in json.loads(symbol).items()}
            for symbol in (old, new)
        )
        yield from (("drop", (key,)) for key in sorted(before.keys() - after.keys())[:1])
        fields = [(key, value) for key, value in after.items() if before.get(key) != value]
        # A change to a single existing field is explained by an edit at the next depth.
        if fields and len(fields) <= _MAX_FIELDS and (len(fields) > 1 or fields[0][0] not in before):
            yield f"set {len(fields)}", tuple(part for field in fields for part in field)


def describe_edit(edit: Edit) -> str:
    if edit.form.startswith("set"):
        return f"set {', '.join(['{} to {}'] * (len(edit.values) // 2))} in @"
    return _DESCRIPTION_TEMPLATES[edit.form]


def get_tags(edit: Edit) -> list[str]:
    return edit.form.split()[:1]
