"""Tests and conversions of single cells: missing values, blanks and JSON text."""

import json
import math
import re
from collections.abc import Iterable
from datetime import date, time
from decimal import Decimal
from typing import Any

_STARTS_JSON = re.compile(r'\s*[\[{"]')


class JsonText(str):
    """A cell that is known to be JSON text."""

    __slots__ = ()


def _to_json_compatible(value: Any) -> Any:
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, date | time):
        return value.isoformat()
    if isinstance(value, Decimal):
        return float(value)
    raise TypeError(f"a {type(value).__name__} is not JSON")


to_json = json.JSONEncoder(ensure_ascii=False, allow_nan=False, default=_to_json_compatible).encode


def is_missing(value: object) -> bool:
    return value is None or (isinstance(value, float) and math.isnan(value))


def clear_nan(cells: list[Any]) -> list[Any]:
    """Return `cells`, with None for each NaN."""
    if not any(issubclass(cell_type, float) for cell_type in set(map(type, cells))):
        return cells
    return [None if isinstance(cell, float) and cell != cell else cell for cell in cells]


def is_blank(cell: object) -> bool:
    return cell is None or (isinstance(cell, str) and not cell.strip())


def looks_like_json(cell: object) -> bool:
    return isinstance(cell, str) and _STARTS_JSON.match(cell) is not None


def format_json_error(error: Exception) -> str:
    if isinstance(error, RecursionError):
        return "nested too deeply"
    message = error.msg if isinstance(error, json.JSONDecodeError) else str(error).partition(";")[0]
    return message[0].lower() + message[1:].removesuffix(" at").removesuffix(" starting")


def pack_cells(values: Iterable[Any], is_state: bool) -> list[Any]:
    """Return `values` with None for each NaN.

    With `is_state`, nested values become `JsonText`, which takes a tenth of the memory.
    """
    cells = clear_nan([*values])
    return [_pack_cell(cell) for cell in cells] if is_state else cells


def _pack_cell(cell: Any) -> Any:
    if cell is None or isinstance(cell, str | int | float):
        return cell
    try:
        return JsonText(to_json(cell))
    except TypeError, ValueError, RecursionError:
        return cell  # the job rejects it later, with its row's location
