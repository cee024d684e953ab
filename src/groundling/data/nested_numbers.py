"""Number columns inside JSON values: the same field of many records, or the same element of many lists."""

from collections.abc import Callable
from itertools import chain
from numbers import Real
from typing import Any

from groundling.data.number_parsing import Locator, is_mostly_numeric, parse_number_cells
from groundling.data.read_options import DecimalHints

MAX_DEPTH = 32


def has_mostly_typed_numbers(cells: list[Any]) -> bool:
    """Whether `cells` is mostly numeric, and holds at least one number that is not text."""
    return any(isinstance(cell, Real) and not isinstance(cell, bool) for cell in cells) and (
        is_mostly_numeric(cells)
    )


def parse_nested_numbers(
    cells: list[Any],
    name: str,
    hints: DecimalHints,
    locate: Locator,
    is_number_field: Callable[[list[Any]], bool],
    depth: int = 0,
) -> list[Any]:
    """Return `cells`, with the text in each field that `is_number_field` accepts parsed as numbers.

    A missing marker becomes None. `cells` is never modified, and is returned itself if nothing changes.
    """
    types = set(map(type, cells)) - {type(None)}
    if str in types and not types & {dict, list} and is_number_field(cells):
        return parse_number_cells(cells, name, hints, locate)
    if types not in ({dict}, {list}) or depth > MAX_DEPTH:
        return cells
    containers = (cell.values() if isinstance(cell, dict) else cell for cell in cells if cell)
    children = chain.from_iterable(containers)
    if not {str, dict, list} & set(map(type, children)):
        return cells
    row_indices: dict[Any, list[int]] = {}
    for index, cell in enumerate(cells):
        for key in (cell if isinstance(cell, dict) else range(len(cell))) if cell else ():
            row_indices.setdefault(key, []).append(index)
    result = cells
    for key, indices in row_indices.items():
        values = [cells[index][key] for index in indices]

        def locate_value(position: int, indices: list[int] = indices) -> object:
            return locate(indices[position])

        path = f"{name}.{key}"
        parsed = parse_nested_numbers(values, path, hints, locate_value, is_number_field, depth + 1)
        if parsed is not values:
            result = [cell and cell.copy() for cell in cells] if result is cells else result
            for index, value in zip(indices, parsed, strict=True):
                result[index][key] = value
    return result
